"""`show` and `explain`: an agent's tool graph, whole or for one tool."""

import sys

import click

from capgraph.assembly.assemble import with_every_obstacle
from capgraph.assembly.resources import explain_item
from capgraph.assembly.stages import StageContext
from capgraph.cli.inspection import inspect, listed
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, console, diagnostic_json, display, eprint, print_json
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.cli.render.graph_json import agent_json, item_json, matrix_json, node_json
from capgraph.cli.render.graph_text import agent_page, explanation, item_explanation
from capgraph.cli.render.matrix_text import matrix_page
from capgraph.core.graph import ToolGraph, ToolNode
from capgraph.core.tools import ServerStatus
from capgraph.policy.protections import BUILT_IN, summaries
from capgraph.review.reach import Reach
from capgraph.review.report.matrix import matrix_of
from capgraph.review.report.mermaid import mermaid


@click.command()
@click.option("--all", "unfolded", is_flag=True, help="Name every tool, however many there are.")
@click.option("--matrix", is_flag=True, help="Every agent against every tool.")
@click.option("--format", "form", type=click.Choice(("text", "json", "mermaid")), help="mermaid draws the stages.")
@json_option
@with_agent_options
def show(options: Options, unfolded: bool, matrix: bool, form: str | None, as_json: bool) -> None:
    """Show every candidate tool with its state, token cost and reason, then the servers and the agents."""
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"Choose one of --json and --format {form}.")
    if matrix and form == "mermaid":
        raise click.UsageError("--format mermaid draws one agent's stages. Leave out --matrix, and pass --agent NAME.")
    form = "json" if as_json else form
    if matrix:
        return _show_matrix(options, form, unfolded=unfolded)
    setup, view = inspect(options, quiet=True)
    if form == "json":
        return print_json(agent_json(setup, view))
    eprint(*setup.diagnostics)
    if form == "mermaid":
        return print(mermaid(view.graph, view.context.definition.name))
    return display(agent_page(view, setup.availability, console().width, unfolded=unfolded))


def _show_matrix(options: Options, form: str | None, *, unfolded: bool) -> None:
    reach = Reach(setup := listed(options, options.setup(), everyone=True))
    main, *others = reach.agents(options.agent, options.role, options.mode)
    matrix = matrix_of([main, *(each for each in others if options.agent in (None, each.definition.name))], reach)
    if form == "json":
        print_json(matrix_json(matrix) | {"diagnostics": [*map(diagnostic_json, setup.diagnostics)]})
    else:
        eprint(*setup.diagnostics)
        display(matrix_page(matrix, console().width, unfolded=unfolded))


@click.command()
@click.argument("tool")
@json_option
@with_agent_options
def explain(options: Options, tool: str, as_json: bool) -> None:
    """Follow one tool through the stages, with the rule, the file and line, and the remedy.

    A resource or a prompt is named as in a rule: 'Resource(SERVER:URI)', 'Prompt(SERVER:NAME)'.

    Exits 1 only for a name that no tool and no server accounts for.
    """
    _, view = inspect(options)
    graph, context = view.graph, view.context
    if item := explain_item(tool, graph, context):
        return print_json(item_json(item)) if as_json else display(item_explanation(item))
    stages = StageContext(context.environment, context.policy, context.definition, context.launch)
    node = with_every_obstacle(graph.explain(graph.wire_name(tool)), stages)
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
