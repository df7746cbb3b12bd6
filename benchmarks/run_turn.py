"""A turn of `capgraph run` with 10,000 deferred MCP tools, in which the model reads one file.

langchain has the same tools as Python functions, and its one call does nothing.
"""

import json
import sys
from statistics import median

from benchmarks.conversation import USE, converse, drive, each
from benchmarks.measure import CAPGRAPH, DRIVERS, Row, finish, new_folder
from tests.support.models import call

TOOLS = 10_000
TURNS = 40
ROUNDS = 3


def command_line():
    root = new_folder()
    (root / "a.txt").write_text("".join(f"This is line {number}.\n" for number in range(20)))
    server = {"command": sys.executable, "args": [str(DRIVERS / "many_tools_server.py"), str(TOOLS)]}
    (root / ".mcp.json").write_text(json.dumps({"mcpServers": {"many": server}}))
    shown = finish([*CAPGRAPH, "--trust", "search", "select:merge_cluster_09998"], cwd=root)
    if "mcp__many__merge_cluster_09998" not in shown:
        raise RuntimeError(f"the server's tools are not deferred:\n{shown}")
    command = [*CAPGRAPH, "--trust", "run", "Go.", "--model", "claude-opus-5", "--base-url"]
    return converse(lambda url: [*command, url], [call("Read", file_path="a.txt")] * TURNS, root)[0]


def rows():
    rounds = [(command_line(), drive("langchain", TOOLS, "deferred", [USE] * TURNS)) for _ in range(ROUNDS)]
    for clock, title, target in (("wall", "Time", 1 / 12), ("cpu", "CPU", None)):
        ours, theirs = (median(each(readings, clock) for readings in side) for side in zip(*rounds, strict=True))
        yield Row(
            f"{title} a turn of `run`, 10,000 MCP tools deferred", "ms", ours, "langchain", theirs, at_most=target
        )
