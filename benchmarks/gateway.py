"""What a call costs through `capgraph serve`, beside fastmcp's shared-client proxy in the same run.

    python -m benchmarks.gateway [--seconds 3] [--tools 10 1000]

Both stand on stdio in front of the same scripted server, and a bare client drives them, so that no SDK's cost is
counted. capgraph has 300 rules, validates each input, writes its audit log and looks for edits before each call.
Exits 1 unless it has at least twice the proxy's calls a second and at most half its median latency.
"""

import argparse
import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.gateway import LEGACY, MODERN, envelope, greeting
from tests.support.project import Project
from tests.support.servers import command, definition

HERE = Path(__file__).resolve().parent
PEER = "fastmcp==4.2.10"
PEER_HOME = HERE.parent / ".tools/peers/fastmcp"
AT_ONCE = 32
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}

PROXY = """
import asyncio, json, sys
from fastmcp import Client
from fastmcp.server import create_proxy

async def main():
    async with Client(json.loads(sys.argv[1])) as client:
        await create_proxy(client).run_async(show_banner=False)

asyncio.run(main())
"""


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


async def measure(argv, name, version, tools, seconds):
    """Milliseconds to the first listing, the median and 99th percentile of a call, and calls a second."""
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(*argv, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, limit=2**28)
    try:
        wire = Wire(process, version)
        if version == LEGACY:
            await wire.request("initialize", **greeting())
            wire.send(method="notifications/initialized")
        assert len((await wire.request("tools/list"))["tools"]) == tools
        ready = time.perf_counter() - began
        await latencies(wire, name, seconds / 5)
        alone = sorted(await latencies(wire, name, seconds))
        began = time.perf_counter()
        together = await asyncio.gather(*(latencies(wire, name, seconds) for _ in range(AT_ONCE)))
        rate = sum(map(len, together)) / (time.perf_counter() - began)
        return ready * 1e3, median(alone) * 1e3, alone[len(alone) * 99 // 100] * 1e3, rate
    finally:
        process.stdin.close()
        await process.wait()


def peer_python():
    python = PEER_HOME / "bin/python"
    if not (PEER_HOME / "bin/fastmcp").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", PEER_HOME], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEER], check=True)
    return python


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
    return {
        "no gateway": (server, "echo"),
        "capgraph": (project.command("serve", "--tool-search", "off"), "a__echo"),
        "fastmcp": ([peer_python(), "-c", PROXY, json.dumps(config)], "echo"),
    }


async def main(project, seconds, sizes):
    met = True
    for version, tools in itertools.product((LEGACY, MODERN), sizes):
        print(f"\n{f'{version}, {tools:,} tools':26}{'ready ms':>10}{'p50 ms':>10}{'p99 ms':>10}{'calls/s':>10}")
        rows = {}
        for label, (argv, name) in contenders(project, version, tools).items():
            rows[label] = ready, p50, p99, rate = await measure(argv, name, version, tools, seconds)
            print(f"{label:26}{ready:10.0f}{p50:10.2f}{p99:10.2f}{rate:10.0f}")
        ratios = [ours / theirs for ours, theirs in zip(rows["capgraph"], rows["fastmcp"], strict=True)]
        print(f"{'capgraph / fastmcp':26}" + "".join(f"{ratio:10.2f}" for ratio in ratios))
        met &= ratios[1] <= 0.5 and ratios[3] >= 2
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    parser.add_argument("--tools", type=int, nargs="+", default=[10, 1_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOME"] = folder
        os.environ |= {f"XDG_{kind}_HOME": f"{folder}/{kind.lower()}" for kind in ("CONFIG", "STATE", "CACHE")}
        sys.exit(not asyncio.run(main(Project(Path(folder, "project")), options.seconds, options.tools)))
