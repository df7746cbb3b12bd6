"""What talking to stdio MCP servers costs, beside the official SDK's client."""

import asyncio
import time
from contextlib import asynccontextmanager
from functools import partial

from mcp import Client, StdioServerParameters

from benchmarks.measure import Row
from tests.support.pools import call, running
from tests.support.servers import config, entry

CALLS = 3_000
TOOLS = 10_000


@asynccontextmanager
async def ours(tools):
    async with running(config("s", tools)) as pool:
        yield partial(call, pool, "mcp__s__echo", text="hello")


@asynccontextmanager
async def theirs(tools):
    async with Client(StdioServerParameters(**entry(tools))) as client:
        await client.list_tools()
        yield partial(client.call_tool, "echo", {"text": "hello"})


async def call_cost(connect, callers):
    """Microseconds of this process's CPU for one call."""

    async def caller(echo):
        for _ in range(CALLS // callers):
            await echo()

    async with connect(["echo"]) as echo:
        began = time.process_time()
        await asyncio.gather(*(caller(echo) for _ in range(callers)))
        return (time.process_time() - began) / CALLS * 1e6


async def listing_time(connect):
    began = time.perf_counter()
    async with connect(TOOLS):
        return (time.perf_counter() - began) * 1e3


async def rows():
    for title, unit, measure in (
        ("CPU a call, 1 caller", "µs", partial(call_cost, callers=1)),
        ("CPU a call, 20 callers", "µs", partial(call_cost, callers=20)),
        (f"Starting a server and listing {TOOLS:,} tools", "ms", listing_time),
    ):
        yield Row(title, unit, await measure(ours), "MCP SDK client", await measure(theirs))
