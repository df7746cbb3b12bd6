"""`capgraph show` with five stdio servers, against what no client could avoid waiting for."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.measure import CAPGRAPH, Row, finish, in_turn, milliseconds, need, new_folder
from tests.support.servers import command

ROUNDS = 3
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bare", "version": "1"}}
LISTING = (
    {"id": 1, "method": "initialize", "params": HELLO},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/list"},
)


def bare_listing(*commands):
    """Milliseconds until these servers, started together, have given their tools to a client that does nothing else."""
    started = time.perf_counter()
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        servers = [stack.enter_context(subprocess.Popen(argv, text=True, **pipes)) for argv in commands]
        for server in servers:
            stack.callback(server.kill)
        for message in LISTING:
            for server in servers:
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            for server in servers if "id" in message else ():
                next(line for line in server.stdout if json.loads(line).get("id") == message["id"])
        return (time.perf_counter() - started) * 1e3


def showing(commands):
    """A measure of the whole command, which ends when the servers have stopped again."""
    root = new_folder()
    servers = {f"s{number}": {"command": argv[0], "args": argv[1:]} for number, argv in enumerate(commands)}
    (root / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    show = [*CAPGRAPH, "-C", root, "--trust", "show"]
    states = [server["status"] for server in json.loads(finish([*show, "--json"]))["servers"]]
    assert states == ["connected"] * len(commands), states
    return partial(milliseconds, finish, show)


def compared(title, commands):
    importing = partial(milliseconds, finish, [sys.executable, "-c", "import mcp"])
    alone = (partial(bare_listing, argv) for argv in commands)
    ours, sdk, together, *singly = in_turn(
        ROUNDS, showing(commands), importing, partial(bare_listing, *commands), *alone
    )
    floor, against = max((sdk, "importing the MCP SDK"), (max(singly), "the slowest alone"))
    return Row(title, "ms", ours, against, floor, at_most=1.5), together


def rows():
    yield compared("`show`, 5 servers that answer at once", [command(20)] * 5)[0]
    yield compared("`show`, 5 servers that wait up to 1 s", [command(20, delay=n / 4) for n in range(5)])[0]
    real = [[need(f"mcp-server-{name}")] for name in ("time", "git", "memory", "everything")]
    row, together = compared("`show`, 5 real servers", [*real, [need("mcp-server-filesystem"), str(new_folder())]])
    yield row
    yield Row(row.measure, "ms", row.ours, "all 5 at once, bare client", together)
