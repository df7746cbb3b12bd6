"""`capgraph show`."""

import asyncio
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

import click

from capgraph.agents.actor import Actor
from capgraph.assembly.availability import unavailable
from capgraph.cli.output import console, diagnostic_json, display, one_line, place, print_json, tell
from capgraph.cli.render.graph_json import matrix_json, node_json, server_json
from capgraph.cli.running import run_async
from capgraph.cli.viewpoint import Viewpoint, json_option, with_viewpoint
from capgraph.core.tools import Json
from capgraph.review.reach import Reach
from capgraph.review.report.matrix import matrix_of
from capgraph.review.report.mermaid import mermaid

if TYPE_CHECKING:
    from rich.console import RenderableType

_SPAWNING = 0.05
"""Seconds in which the servers' processes are started. Only then is rich imported, while they get ready."""


@click.command()
@click.option("--all", "unfolded", is_flag=True, help="Name every tool, however many there are.")
@click.option("--matrix", is_flag=True, help="Every agent against every tool.")
@click.option("--format", "form", type=click.Choice(("text", "json", "mermaid")), help="mermaid draws the stages.")
@json_option
@with_viewpoint
def command(view: Viewpoint, unfolded: bool, matrix: bool, form: str | None, as_json: bool) -> None:
    """Show every candidate tool with its state, token cost and reason, then the servers and the agents."""
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"Choose one of --json and --format {form}.")
    if matrix and form == "mermaid":
        raise click.UsageError("--format mermaid draws one agent's stages. Leave out --matrix, and pass --agent NAME.")
    run_async((_show_matrix if matrix else _show_agent)(view, "json" if as_json else form, unfolded=unfolded))


async def _show_agent(view: Viewpoint, form: str | None, *, unfolded: bool) -> None:
    asyncio.get_running_loop().call_later(_SPAWNING, import_module, "capgraph.cli.render.graph_text")
    async with view.opened(quiet=True) as actor:
        if form == "json":
            print_json(_as_json(actor))
            return
        tell(*actor.diagnostics)
        if form == "mermaid":
            print(mermaid(actor.graph, actor.definition.name))
        else:
            screen = console()
            display(page(actor, screen.width, unfolded=unfolded), screen)


async def _show_matrix(view: Viewpoint, form: str | None, *, unfolded: bool) -> None:
    from capgraph.cli.render.matrix_text import matrix_page

    async with view.connected() as runtime:
        reach = await Reach.of(runtime)
    main, *others = reach.cast(view.agent, view.role, view.mode)
    matrix = matrix_of([main, *(actor for actor in others if view.agent in (None, actor.definition.name))], reach)
    if form == "json":
        print_json(matrix_json(matrix) | {"diagnostics": [diagnostic_json(found) for found in reach.diagnostics]})
    else:
        tell(*reach.diagnostics)
        screen = console()
        display(matrix_page(matrix, screen.width, unfolded=unfolded), screen)


def page(actor: Actor, width: int, *, unfolded: bool = False) -> Iterator["RenderableType"]:
    from rich.text import Text

    from capgraph.cli.render import graph_text

    graph, launch = actor.graph, actor.launch
    fold = not unfolded and len(graph.nodes) > graph_text.FOLD_ABOVE
    facts = [
        "main thread" if launch.role == "main" else f"as {launch.role}",
        f"{launch.mode} mode",
        "read-only" if launch.read_only else None,
        actor.runtime.environment.platform,
        actor.model.id,
    ]
    yield Text.assemble((one_line(actor.definition.name), "bold"), "  ", one_line(" · ".join(filter(None, facts))))
    yield from graph_text.tool_sections(graph, width, fold=fold)
    yield from graph_text.server_section(graph, fold=fold)
    yield from graph_text.agent_section(availability(actor))
    more = "; --all names every tool" if fold else ""
    yield Text(f"\nToken counts are estimates. `explain TOOL` says more{more}.", "dim")


def availability(actor: Actor) -> dict[str, str | None]:
    """Of all inline servers, only this agent's are running."""
    runtime = actor.runtime
    running = None if actor.role == "fork" else actor.definition
    return {
        name: unavailable(definition, runtime.catalogue, actor.own if definition is running else None)
        for name, definition in runtime.definitions.items()
    }


def _as_json(actor: Actor) -> Json:
    from capgraph.cli.render import graph_text

    graph, definitions = actor.graph, actor.runtime.definitions
    return {
        "viewpoint": {"agent": actor.definition.name, "role": actor.role, "mode": actor.mode},
        "tools": [node_json(node) for node in graph.nodes],
        "estimated_tokens": {
            state: graph_text.tokens(node for node in graph.nodes if node.state == state)
            for state in ("loaded", "deferred")
        },
        "servers": [server_json(server) for server in graph.servers],
        "agents": [
            {"name": name, "available": why is None, "reason": why, "source": place(definitions[name].source)}
            for name, why in availability(actor).items()
        ],
        "diagnostics": [diagnostic_json(diagnostic) for diagnostic in actor.diagnostics],
    }
