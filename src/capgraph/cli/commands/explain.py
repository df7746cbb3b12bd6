"""`capgraph explain`."""

import sys

import click

from capgraph.assembly.assemble import with_every_obstacle
from capgraph.assembly.resources import explain_item
from capgraph.assembly.stages import StageContext
from capgraph.cli.decorators import json_option, with_agent_options
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, display, print_json
from capgraph.cli.render.graph_json import item_json, node_json
from capgraph.cli.render.graph_text import explanation, item_explanation
from capgraph.cli.running import run_async
from capgraph.core.graph import ToolGraph, ToolNode
from capgraph.core.tools import ServerStatus
from capgraph.policy.context import AgentContext
from capgraph.policy.protections import BUILT_IN, summaries


@click.command()
@click.argument("tool")
@json_option
@with_agent_options
def command(options: Options, tool: str, as_json: bool) -> None:
    """Follow one tool through the stages, with the rule, the file and line, and the remedy.

    A resource or a prompt is named as in a rule: 'Resource(SERVER:URI)', 'Prompt(SERVER:NAME)'.

    Exits 1 only for a name that no tool and no server accounts for.
    """

    async def look() -> tuple[ToolGraph, AgentContext]:
        async with options.opened() as actor:
            return actor.graph, actor.context

    graph, context = run_async(look())
    item = explain_item(tool, graph, context)
    if item:
        return print_json(item_json(item)) if as_json else display(item_explanation(item))
    view = StageContext(context.environment, context.policy, context.definition, context.launch)
    node = with_every_obstacle(graph.explain(graph.wire_name(tool)), view)
    server = _server_of(node, graph)
    recorded = bool(node.tool and server and server.recorded)
    defaults = summaries(node.tool) if node.tool and node.state != "removed" else []
    if as_json:
        entry = node_json(node) | {"server": server.name if server else None}
        if defaults:
            entry["defaults"] = [{"verdict": each, "what": what, "source": str(BUILT_IN)} for each, what in defaults]
        print_json(entry | {"recorded": True} if recorded else entry)
    else:
        display(explanation(node))
        if defaults:
            print(f"\nIts calls are also held to each {BUILT_IN}, unless an allow rule names the thing:")
            print(*(f"  {verdict:6}{what}" for verdict, what in defaults), sep="\n")
        if recorded:
            print("\nAs recorded in the snapshot. Its server was not started.")
    sys.exit(0 if node.tool or (server and server.state != "connected") else FAILED)


def _server_of(node: ToolNode, graph: ToolGraph) -> ServerStatus | None:
    if node.tool is None:
        return graph.server_of(node.name)
    return next((server for server in graph.servers if server.name == node.tool.server), None)
