"""`capgraph show`."""

import asyncio
from importlib import import_module

import click

from capgraph.agents.actor import Actor
from capgraph.assembly.resources import item_nodes
from capgraph.cli.decorators import json_option, with_agent_options
from capgraph.cli.options import Options
from capgraph.cli.output import console, diagnostic_json, display, eprint, location, print_json
from capgraph.cli.render.graph_json import item_json, matrix_json, node_json, server_json
from capgraph.cli.running import run_async
from capgraph.core.tools import Json
from capgraph.review.reach import Reach
from capgraph.review.report.matrix import flow_of, matrix_of
from capgraph.review.report.mermaid import mermaid

_SPAWNING = 0.05
"""Seconds to wait before importing rich, so that the import overlaps the servers' start-up and does not delay it."""


@click.command()
@click.option("--all", "unfolded", is_flag=True, help="Name every tool, however many there are.")
@click.option("--matrix", is_flag=True, help="Every agent against every tool.")
@click.option("--format", "form", type=click.Choice(("text", "json", "mermaid")), help="mermaid draws the stages.")
@json_option
@with_agent_options
def command(options: Options, unfolded: bool, matrix: bool, form: str | None, as_json: bool) -> None:
    """Show every candidate tool with its state, token cost and reason, then the servers and the agents."""
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"Choose one of --json and --format {form}.")
    if matrix and form == "mermaid":
        raise click.UsageError("--format mermaid draws one agent's stages. Leave out --matrix, and pass --agent NAME.")
    run_async((_show_matrix if matrix else _show_agent)(options, "json" if as_json else form, unfolded=unfolded))


async def _show_agent(options: Options, form: str | None, *, unfolded: bool) -> None:
    asyncio.get_running_loop().call_later(_SPAWNING, import_module, "capgraph.cli.render.graph_text")
    async with options.opened(quiet=True) as actor:
        if form == "json":
            print_json(_as_json(actor))
            return
        eprint(*actor.diagnostics)
        if form == "mermaid":
            print(mermaid(actor.graph, actor.definition.name))
        else:
            from capgraph.cli.render.graph_text import agent_page

            screen = console()
            display(agent_page(actor, screen.width, unfolded=unfolded), screen)


async def _show_matrix(options: Options, form: str | None, *, unfolded: bool) -> None:
    from capgraph.cli.render.matrix_text import matrix_page

    async with options.connected() as runtime:
        reach = await Reach.of(runtime)
    main, *others = reach.agents(options.agent, options.role, options.mode)
    matrix = matrix_of([main, *(each for each in others if options.agent in (None, each.definition.name))], reach)
    if form == "json":
        print_json(matrix_json(matrix) | {"diagnostics": [diagnostic_json(found) for found in reach.diagnostics]})
    else:
        eprint(*reach.diagnostics)
        screen = console()
        display(matrix_page(matrix, screen.width, unfolded=unfolded), screen)


def _as_json(actor: Actor) -> Json:
    graph, definitions = actor.graph, actor.runtime.definitions
    flow, items = flow_of(graph), [*item_nodes(graph, actor.context)]
    return {
        "viewpoint": {"agent": actor.definition.name, "role": actor.role, "mode": actor.mode},
        "tools": [node_json(node) for node in graph.nodes],
        "estimated_tokens": {"loaded": flow.loaded.tokens, "deferred": flow.deferred.tokens, "saved": flow.saved},
        "resources": [item_json(item) for item in items if item.kind != "prompt"],
        "prompts": [item_json(item) for item in items if item.kind == "prompt"],
        "servers": [server_json(server) for server in graph.servers],
        "agents": [
            {"name": name, "available": why is None, "reason": why, "source": location(definitions[name].source)}
            for name, why in actor.availability.items()
        ],
        "diagnostics": [diagnostic_json(diagnostic) for diagnostic in actor.diagnostics],
    }
