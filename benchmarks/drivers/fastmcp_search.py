"""The fastmcp side of the search benchmarks, run in its own environment: a job on stdin, the answer on stdout."""

import asyncio
import json
import logging
import sys
import time

from fastmcp.server.transforms.search.bm25 import BM25SearchTransform
from fastmcp.tools.base import Tool


async def main():
    logging.disable(logging.WARNING)  # it warns about each of the many real names that have a space
    job = json.load(sys.stdin)
    tools = [
        Tool(name=tool["name"], description=tool["description"], parameters=tool["schema"]) for tool in job["tools"]
    ]
    search = BM25SearchTransform(max_results=5)
    started = time.perf_counter()
    await search._search(tools, "")
    answer = {"build": time.perf_counter() - started, "results": [], "query": [], "ranking": []}
    for query in job["queries"]:
        started = time.perf_counter()
        places = search._index.query(query, 5)
        answer["ranking"].append(time.perf_counter() - started)
        answer["results"].append(places)
        if job["timed"]:
            # What its search tool awaits for each query: a check that the catalogue is unchanged, then the ranking.
            started = time.perf_counter()
            await search._search(tools, query)
            answer["query"].append(time.perf_counter() - started)
    json.dump(answer, sys.stdout)


asyncio.run(main())
