"""How fast tool search is among 10,000 real tools, beside fastmcp's BM25 search."""

import asyncio
import itertools
import json
import time
from statistics import median, quantiles

from benchmarks.measure import DRIVERS, REPOSITORY, Row, Skip, finish, peer_python
from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.settings import SearchSettings
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.tools.builtins import ToolSearch

DATA = REPOSITORY.parent / "shared/data/tool-search"
TOOLS = 10_000
QUERIES = 40
"""From each data set."""


def data_sets(data=DATA):
    if folders := sorted(path.parent for path in data.glob("*/queries.jsonl")):
        return folders
    raise Skip("it needs public data that is not distributed with capgraph; see docs/benchmarks.md")


def records(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def tool_of(row, copy=0):
    server = f"{row['server']}-{copy}" if copy else row["server"]
    name = plain_name(f"mcp__{server}__{row['name']}")
    spec = ToolSpec(name, row["description"] or "", row["inputSchema"])
    return ToolInfo(spec=spec, origin="mcp", server=server, raw_name=row["name"])


def fastmcp(tools, queries, *, timed=False):
    # Named as fastmcp names the tools of a mounted server.
    definitions = [
        {
            "name": f"{tool.server}_{tool.raw_name}",
            "description": tool.spec.description,
            "schema": tool.spec.input_schema,
        }
        for tool in tools
    ]
    job = json.dumps({"tools": definitions, "queries": queries, "timed": timed})
    return json.loads(finish([peer_python("fastmcp"), DRIVERS / "fastmcp_search.py"], input=job))


async def ours(settings, tools, queries):
    search, graph = ToolSearch(settings), ToolGraph(deferrable=tuple(tools))
    started = time.perf_counter()
    await search.ready(graph)
    answer = {"build": time.perf_counter() - started, "results": [], "query": []}
    for query in queries:
        started = time.perf_counter()
        answer["results"].append(await search.find(graph, query, 5))
        answer["query"].append(time.perf_counter() - started)
    await search.aclose()
    return answer


async def stall_while_warming(tools):
    """How late the event loop wakes, in seconds, while the index is built in the background."""
    search, delays = ToolSearch(), []
    search.warm(ToolGraph(deferrable=tuple(tools)))
    while len(asyncio.all_tasks()) > 1:
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        delays.append(time.perf_counter() - started - 0.001)
    await search.aclose()
    return delays


async def rows():
    """The tools of every data set are repeated under new server names. Each query is asked once."""
    folders = data_sets()
    real = [row for folder in folders for row in records(folder / "tools.jsonl")]
    copies = (tool_of(row, copy) for copy in itertools.count() for row in real)
    tools = list(itertools.islice(copies, TOOLS))
    queries = [row["query"] for folder in folders for row in records(folder / "queries.jsonl")[:QUERIES]]
    mine, peer = await ours(SearchSettings(), tools, queries), fastmcp(tools, queries, timed=True)

    typical, slow = ([pick(side["query"]) * 1e3 for side in (mine, peer)] for pick in (median, _95th_percentile))
    yield Row("A query among 10,000 tools, median", "ms", typical[0], "fastmcp", typical[1], at_most=1 / 10)
    yield Row("A query, 95th percentile", "ms", slow[0], "fastmcp", slow[1])
    yield Row("A query, median", "ms", typical[0], "fastmcp's ranking alone", median(peer["ranking"]) * 1e3)
    yield Row("Building the index", "ms", mine["build"] * 1e3, "fastmcp", peer["build"] * 1e3, at_most=1)
    stall = max(await stall_while_warming(tools))
    yield Row("Longest stall of the event loop meanwhile", "ms", stall * 1e3, "fastmcp", peer["build"] * 1e3)


def _95th_percentile(values):
    return quantiles(values, n=20)[-1]
