"""What a call costs through `capgraph serve`, beside fastmcp's shared-client proxy.

Both stand on stdio in front of the same scripted server, and a bare client drives them, so that no SDK's cost is
counted. capgraph has 300 rules, validates each input, writes its audit log and looks for edits before each call.
"""

import asyncio
import itertools
import json
import subprocess
import time
from statistics import median

from benchmarks.measure import DRIVERS, Row, new_folder, peer_python
from tests.support.gateway import LEGACY, MODERN, envelope, greeting
from tests.support.project import Project
from tests.support.servers import command, definition

SECONDS = 2
AT_ONCE = 32
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


class Wire:
    def __init__(self, process, version):
        self._process, self._ids, self._waiting = process, itertools.count(1), {}
        self._meta = {"_meta": envelope()} if version == MODERN else {}
        self._reader = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self._process.stdout:
            if "method" not in (message := json.loads(line)):
                self._waiting.pop(message["id"]).set_result(message)
        for reply in self._waiting.values():
            reply.set_exception(EOFError("the gateway closed its output"))

    def send(self, **message):
        self._process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def request(self, method, **params):
        self._waiting[id := next(self._ids)] = reply = asyncio.get_running_loop().create_future()
        self.send(id=id, method=method, params=params | self._meta)
        return (await reply)["result"]


async def latencies(wire, name, seconds):
    taken, deadline = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline:
        result = await wire.request("tools/call", name=name, arguments={"text": "hello there"})
        taken.append(time.perf_counter() - began)
        assert result["content"][0]["text"] == "hello there", result
    return taken


async def measure(argv, name, version, tools):
    """The milliseconds of the median call alone, and the calls a second of many at once."""
    process = await asyncio.create_subprocess_exec(*argv, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, limit=2**28)
    try:
        wire = Wire(process, version)
        if version == LEGACY:
            await wire.request("initialize", **greeting())
            wire.send(method="notifications/initialized")
        assert len((await wire.request("tools/list"))["tools"]) == tools
        await latencies(wire, name, SECONDS / 5)
        alone = await latencies(wire, name, SECONDS)
        began = time.perf_counter()
        together = await asyncio.gather(*(latencies(wire, name, SECONDS) for _ in range(AT_ONCE)))
        rate = sum(map(len, together)) / (time.perf_counter() - began)
        return median(alone) * 1e3, rate
    finally:
        process.stdin.close()
        await process.wait()


def contenders(project, version, tools):
    listed = [definition("echo" if n == 0 else f"tool_{n}", schema=SCHEMA) for n in range(tools)]
    protocol = "modern" if version == MODERN else "legacy"
    server = command(tools_file=project.write("tools.json", listed), protocol=protocol)
    config = {"mcpServers": {"a": {"command": server[0], "args": server[1:]}}}
    project.write(".mcp.json", config)
    project.permissions(
        allow=[*(f"mcp__a__tool_{n}" for n in range(99)), "mcp__a__echo"],
        ask=[f"mcp__b{n}__*" for n in range(100)],
        deny=[f"mcp__*__drop_{n}" for n in range(100)],
    )
    return (
        (project.command("serve", "--tool-search", "off"), "a__echo"),
        ([peer_python("fastmcp"), DRIVERS / "fastmcp_proxy.py", json.dumps(config)], "echo"),
    )


async def rows():
    project = Project(new_folder())
    for version, tools in itertools.product((LEGACY, MODERN), (10, 1_000)):
        ours, theirs = [await measure(*gateway, version, tools) for gateway in contenders(project, version, tools)]
        case = f"{tools:,} tools, MCP {version}"
        yield Row(f"Median call, {case}", "ms", ours[0], "fastmcp", theirs[0], at_most=1 / 2)
        yield Row(f"{AT_ONCE} callers, {case}", "calls/s", ours[1], "fastmcp", theirs[1], at_least=2)
