"""How often tool search finds a relevant tool, beside fastmcp's BM25 search.

As a program, `python -m benchmarks.retrieval`, it prints the fuller tables of docs/benchmarks.md.
"""

import argparse
import asyncio
from pathlib import Path

from benchmarks.measure import Row, Skip
from benchmarks.search import DATA, data_sets, fastmcp, ours, records, tool_of
from capgraph.core.settings import SearchSettings


def split(queries):
    """The queries that the weights were chosen on, and those that they were not."""
    if len(queries) > 5_000:
        return {"tuning": queries[1_000:5_000], "held out": queries[:1_000] + queries[5_000:], "first": queries[:1_000]}
    return {"tuning": queries[::2], "held out": queries[1::2], "all": queries}


def hit_rate(queries, results, depth):
    def hit(query):
        return any(f"{tool.server}/{tool.raw_name}" in query["relevant"] for tool in results[query["query"]][:depth])

    return 100 * sum(map(hit, queries)) / len(queries)


async def searched(folder, queries, methods):
    """What fastmcp and each of our methods find, by the text of the query."""
    tools = [tool_of(row) for row in records(folder / "tools.jsonl")]
    texts = list({query["query"]: None for query in queries})
    results = {"fastmcp": [[tools[place] for place in found] for found in fastmcp(tools, texts)["results"]]}
    for name, settings in methods.items():
        results[name] = (await ours(settings, tools, texts))["results"]
    return {name: dict(zip(texts, found, strict=True)) for name, found in results.items()}


async def rows():
    for folder in data_sets():
        queries = split(records(folder / "queries.jsonl"))["held out"]
        peer, mine = (await searched(folder, queries, {"default": SearchSettings()})).values()
        measure = f"Hit@5 on {folder.name}, {len(queries):,} held-out queries"
        yield Row(measure, "%", hit_rate(queries, mine, 5), "fastmcp", hit_rate(queries, peer, 5))


async def print_table(folder, methods):
    queries = records(folder / "queries.jsonl")
    parts = split(queries)
    print(f"\n{folder.name}: hit@1 / hit@5 in percent")
    print(" " * 10 + "".join(f"{f'{name} ({len(part):,})':>20}" for name, part in parts.items()))
    for name, found in (await searched(folder, queries, methods)).items():
        cells = [f"{hit_rate(part, found, 1):.1f} / {hit_rate(part, found, 5):.1f}" for part in parts.values()]
        print(f"{name:10}" + "".join(f"{cell:>20}" for cell in cells))


async def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?", default=DATA, help="has a folder for each data set")
    parser.add_argument("--semantic", action="store_true", help="also measure the semantic extra")
    parser.add_argument("--model", help="its embedding model, in place of the default")
    options = parser.parse_args()
    methods = {"default": SearchSettings()}
    if options.semantic or options.model:
        methods["semantic"] = SearchSettings(semantic=True, embedding_model=options.model)
    try:
        for folder in data_sets(options.data):
            await print_table(folder, methods)
    except Skip as skip:
        parser.error(str(skip))


if __name__ == "__main__":
    asyncio.run(main())
