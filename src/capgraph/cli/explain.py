"""`capgraph explain`."""

import sys

import click

from capgraph.cli.graph_json import node_json
from capgraph.cli.graph_text import explanation
from capgraph.cli.output import FAILED, display, print_json
from capgraph.cli.running import run_async
from capgraph.cli.viewpoint import Viewpoint, json_option, with_viewpoint
from capgraph.core.graph import ToolGraph


@click.command()
@click.argument("tool")
@json_option
@with_viewpoint
def command(view: Viewpoint, tool: str, as_json: bool) -> None:
    """Follow one tool through the stages, with the rule, the file and line, and the remedy.

    Exits 1 only for a name that no tool and no server accounts for.
    """

    async def look() -> ToolGraph:
        async with view.opened() as actor:
            return actor.graph

    graph = run_async(look())
    node = graph.explain(graph.wire_name(tool))
    recorded = any(server.recorded and node.tool and server.name == node.tool.server for server in graph.servers)
    if as_json:
        print_json(node_json(node) | ({"recorded": True} if recorded else {}))
    else:
        display(explanation(node))
        if recorded:
            print("\nAs recorded in the snapshot. Its server was not started.")
    server = graph.server_of(tool)
    sys.exit(0 if node.tool or (server and server.state != "connected") else FAILED)
