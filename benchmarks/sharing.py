"""The gateway over HTTP: the CPU that a call costs, and how the others fare while one server hangs.

It has 300 rules, validates each input, writes its audit log and looks for edits before each call. Bare keep-alive
clients drive it. CPU is the gateway process's own user and system time, beside that of the first release, which is
taken from git and run on h11 as it was installed. The two take turns, and the median turn counts.
"""

import asyncio
import gc
import itertools
import json
import random
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median, quantiles

import httpx2
import psutil

from benchmarks.gateway import SCHEMA
from benchmarks.measure import REPOSITORY, Row, Skip, new_folder
from tests.support.gateway import LEGACY, MODERN, envelope, greeting, over_http
from tests.support.project import Project
from tests.support.servers import definition, entry

RELEASE = "a3f3dda"
TURNS, CALLS = 7, 2_000
CLIENTS, ROUNDS, SECONDS, PAUSE = 200, 30, 2, 0.25
PLAIN = ("--tool-search", "off")
_IDS = itertools.count(1)


class Connection:
    def __init__(self, streams, version, name):
        (self._reader, self._writer), self._version, self._name = streams, version, name
        self.session = ""

    def send(self, method, **params):
        head = f"mcp-protocol-version: {self._version}\r\n{self.session}"
        if self._version == MODERN:
            params["_meta"] = envelope(name=self._name)
            head += f"mcp-method: {method}\r\nmcp-name: {params.get('name')}\r\n"
        body = json.dumps({"jsonrpc": "2.0", "id": next(_IDS), "method": method, "params": params})
        head += "accept: application/json, text/event-stream\r\ncontent-type: application/json\r\n"
        head += f"content-length: {len(body)}"
        self._writer.write(f"POST /mcp HTTP/1.1\r\nhost: localhost\r\n{head}\r\n\r\n{body}".encode())

    async def request(self, method, **params):
        self.send(method, **params)
        lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines[1:-2])
        if "mcp-session-id" in headers:
            self.session = f"mcp-session-id: {headers['mcp-session-id']}\r\n"
        return json.loads(await self._reader.readexactly(int(headers["content-length"])))["result"]

    async def echo(self):
        result = await self.request("tools/call", name="a__echo", arguments={"text": "hello there"})
        assert result["content"][0]["text"] == "hello there", result

    def close(self):
        self._writer.close()


async def connect(served, version, name="bench", session=None):
    port = int(served.url.rpartition(":")[2].removesuffix("/mcp"))
    connection = Connection(await asyncio.open_connection("127.0.0.1", port), version, name)
    if session:
        connection.session = session
    elif version == LEGACY:
        await connection.request("initialize", **greeting())
    return connection


def configured():
    project = Project(new_folder())
    tools = [definition("echo" if n == 0 else f"tool_{n}", schema=SCHEMA) for n in range(10)]
    project.write(".mcp.json", {"mcpServers": {"a": entry(tools), "hung": entry(["hang"])}})
    project.permissions(
        allow=[*(f"mcp__a__tool_{n}" for n in range(98)), "mcp__a__echo", "mcp__hung"],
        ask=[f"mcp__b{n}__*" for n in range(100)],
        deny=[f"mcp__*__drop_{n}" for n in range(100)],
    )
    return project


@asynccontextmanager
async def released(project):
    archive, folder = (
        subprocess.run(["git", "archive", RELEASE, "src"], cwd=REPOSITORY, capture_output=True),
        new_folder(),
    )
    if archive.returncode:
        raise Skip(f"it needs commit {RELEASE}; run `git fetch --unshallow`")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    patch = f"import sys; sys.path.insert(0, '{folder}/src'); sys.modules['httptools'] = None"
    patch += "; import gc; gc.set_threshold(100_000)"  # as its own entry point does
    async with over_http(project, *PLAIN, patch=patch) as served:
        yield served


async def microseconds(served, connections):
    """Of CPU, for one call."""

    async def work(connection):
        for _ in range(CALLS // len(connections)):
            await connection.echo()

    process = psutil.Process(served.process.pid)
    before = sum(process.cpu_times()[:2])
    await asyncio.gather(*map(work, connections))
    return (sum(process.cpu_times()[:2]) - before) / CALLS * 1e6


async def cpu_rows():
    async with over_http(configured(), *PLAIN) as ours, released(configured()) as theirs:
        for version, at_once in itertools.product((LEGACY, MODERN), (1, 16)):
            sides = [(served, [await connect(served, version) for _ in range(at_once)]) for served in (ours, theirs)]
            turns = [[await microseconds(*side) for side in sides] for _ in range(TURNS)]
            now, then = map(median, zip(*turns, strict=True))
            yield Row(f"CPU for a call, {at_once} at once, MCP {version}", "µs", now, RELEASE, then, at_most=0.6)
            for connection in (each for _, connections in sides for each in connections):
                connection.close()


async def percentile_99(served, clients, seed, *, hanging):
    """Each client calls about four times a second. One call in twenty is followed by another, which may be `hanging`.

    That one goes on a connection of its own, which is dropped at once. In a session that cancels nothing.
    """
    taken, deadline = [], time.perf_counter() + SECONDS

    async def work(client, rng):
        while time.perf_counter() + (pause := rng.expovariate(1 / PAUSE)) < deadline:
            await asyncio.sleep(pause)
            began = time.perf_counter()
            await client.echo()
            taken.append(time.perf_counter() - began)
            if rng.random() < 0.05:
                await abandon(served, client, "hung__hang" if hanging else "a__echo")

    gc.collect()
    gc.disable()  # a pause of the driver's own would count against the gateway
    try:
        await asyncio.gather(*(work(client, random.Random(f"{seed}.{n}")) for n, client in enumerate(clients)))
    finally:
        gc.enable()
    return quantiles(taken, n=100)[-1] * 1e3


async def abandon(served, client, tool):
    dropped = await connect(served, LEGACY, session=client.session)
    await dropped.request("ping")  # without tokens, the gateway refuses a peer that left before it was identified
    dropped.send("tools/call", name=tool, arguments={"text": ""} if tool == "a__echo" else {})
    dropped.close()


async def hung_rows():
    """Three gateways take short turns, in every order, and the server hangs behind one of them.

    In a round all three get the same arrivals. One stall of the machine decides a turn's 99th percentile, so the median
    turn counts. The third gateway is like the first: unless those two agree, the machine is too noisy to tell.
    """
    async with AsyncExitStack() as stack:
        sides, turns = {}, {"usual": [], "hung": [], "control": []}
        for name in turns:
            (project := configured()).write("capgraph.toml", "[gateway]\ndrain_seconds = 0.1")
            served = await stack.enter_async_context(over_http(project, *PLAIN))
            sides[name] = served, (clients := [await connect(served, LEGACY) for _ in range(CLIENTS)])
            for client in clients:
                stack.callback(client.close)
                await client.echo()
        served, clients = sides["hung"]
        for _ in range(256):
            await abandon(served, clients[0], "hung__hang")
        for number, order in enumerate(itertools.islice(itertools.cycle(itertools.permutations(turns)), 1 + ROUNDS)):
            for name in order:
                turns[name].append(await percentile_99(*sides[name], number, hanging=name == "hung"))
        async with httpx2.AsyncClient(trust_env=False) as http:
            health = (await http.get(served.url.replace("/mcp", "/health"))).json()
        assert health["requests"]["open"] >= 256, f"the server did not hang: {health}"
    usual, hung, control = (median(each[1:]) for each in turns.values())  # the first round warms up
    return (
        Row(f"99th percentile, {CLIENTS} clients, one server hung", "ms", hung, "none hung", usual, at_most=2),
        Row("The same with none hung, as a control", "ms", control, "none hung", usual, at_most=1.25, at_least=0.8),
    )


async def rows():
    async for row in cpu_rows():
        yield row
    for row in await hung_rows():
        yield row
