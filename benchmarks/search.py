"""Quality and speed of tool search, beside fastmcp's BM25 search in the same run.

    python benchmarks/search.py DATA [--only quality|speed] [--semantic] [--model ID_OR_FOLDER]

DATA has a folder for each data set, with tools.jsonl and queries.jsonl. docs/tool-search.md describes them.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median, quantiles

from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.settings import SearchSettings
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.tools.search import ToolSearch

HERE = Path(__file__).resolve().parent
PEER = "fastmcp==4.2.10"
PEER_HOME = HERE.parent / ".tools/peers/fastmcp-search"
SPEED_TOOLS = 10_000
SPEED_QUERIES = 40
"""From each data set."""


def rows(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def tool_of(row, copy=0):
    server = f"{row['server']}-{copy}" if copy else row["server"]
    name = plain_name(f"mcp__{server}__{row['name']}")
    spec = ToolSpec(name, row["description"] or "", row["inputSchema"])
    return ToolInfo(spec=spec, origin="mcp", server=server, raw_name=row["name"])


def split(queries):
    """The queries that the weights were chosen on, and those that they were not."""
    if len(queries) > 5_000:
        return {"tuning": queries[1_000:5_000], "held out": queries[:1_000] + queries[5_000:], "first": queries[:1_000]}
    return {"tuning": queries[::2], "held out": queries[1::2], "all": queries}


def fastmcp(tools, queries, *, timed=False):
    python = PEER_HOME / "bin/python"
    if not (PEER_HOME / "bin/fastmcp").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", PEER_HOME], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEER], check=True)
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
    done = subprocess.run(
        [python, HERE / "search_fastmcp.py"], input=job, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout)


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


def hit_rate(queries, results, depth):
    def hit(query):
        return any(f"{tool.server}/{tool.raw_name}" in query["relevant"] for tool in results[query["query"]][:depth])

    return 100 * sum(map(hit, queries)) / len(queries)


async def quality(folder, methods):
    tools = [tool_of(row) for row in rows(folder / "tools.jsonl")]
    parts = split(rows(folder / "queries.jsonl"))
    texts = list({query["query"]: None for part in parts.values() for query in part})
    results = {"fastmcp": [[tools[place] for place in found] for found in fastmcp(tools, texts)["results"]]}
    for name, settings in methods.items():
        results[name] = (await ours(settings, tools, texts))["results"]

    print(f"\n{folder.name}: {len(tools):,} tools, hit@1 / hit@5 in percent")
    print(" " * 10 + "".join(f"{f'{name} ({len(part):,})':>20}" for name, part in parts.items()))
    for name, found in results.items():
        by_text = dict(zip(texts, found, strict=True))
        cells = [f"{hit_rate(part, by_text, 1):.1f} / {hit_rate(part, by_text, 5):.1f}" for part in parts.values()]
        print(f"{name:10}" + "".join(f"{cell:>20}" for cell in cells))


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


async def speed(folders):
    """The real tools of every data set, repeated under new server names. Each query is asked once."""
    real = [row for folder in folders for row in rows(folder / "tools.jsonl")]
    copies = (tool_of(row, copy) for copy in itertools.count() for row in real)
    tools = list(itertools.islice(copies, SPEED_TOOLS))
    queries = [row["query"] for folder in folders for row in rows(folder / "queries.jsonl")[:SPEED_QUERIES]]
    mine, peer = await ours(SearchSettings(), tools, queries), fastmcp(tools, queries, timed=True)

    print(f"\n{len(tools):,} tools, {len(queries)} queries, in ms{'capgraph':>18}{'fastmcp':>10}{'ratio':>8}")
    for title, ours_took, theirs_took in (
        ("query, median", median(mine["query"]), median(peer["query"])),
        ("query, 95th percentile", quantiles(mine["query"], n=20)[-1], quantiles(peer["query"], n=20)[-1]),
        ("query, median, against its ranking alone", median(mine["query"]), median(peer["ranking"])),
        ("building the index", mine["build"], peer["build"]),
    ):
        print(f"{title:42}{ours_took * 1e3:8.2f}{theirs_took * 1e3:10.2f}{theirs_took / ours_took:7.1f}x")
    delays = await stall_while_warming(tools)
    print(
        f"event loop delay during a background build: median {median(delays) * 1e3:.1f}, most {max(delays) * 1e3:.1f}"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--semantic", action="store_true", help="also measure the quality of the semantic extra")
    parser.add_argument("--model", help="its embedding model, in place of the default")
    options = parser.parse_args()
    folders = sorted(path.parent for path in options.data.glob("*/queries.jsonl"))
    if not folders:
        parser.error(f"{options.data} has no folder with a queries.jsonl")

    methods = {"default": SearchSettings()}
    if options.semantic or options.model:
        methods["semantic"] = SearchSettings(semantic=True, embedding_model=options.model)
    if options.only != "quality":
        await speed(folders)
    if options.only != "speed":
        for folder in folders:
            await quality(folder, methods)


if __name__ == "__main__":
    asyncio.run(main())
