"""`capgraph show`."""

from collections.abc import Iterator

import click
from rich.console import RenderableType
from rich.text import Text

from capgraph.agents.actor import Actor
from capgraph.assembly.availability import unavailable
from capgraph.cli import graph_text
from capgraph.cli.graph_json import node_json, server_json
from capgraph.cli.output import console, diagnostic_json, display, one_line, place, print_json
from capgraph.cli.running import run_async
from capgraph.cli.viewpoint import Viewpoint, json_option, with_viewpoint
from capgraph.core.tools import Json


@click.command()
@click.option("--all", "unfolded", is_flag=True, help="Name every tool, however many there are.")
@json_option
@with_viewpoint
def command(view: Viewpoint, unfolded: bool, as_json: bool) -> None:
    """Show every candidate tool with its state, token cost and reason, then the servers and the agents."""

    async def show() -> None:
        async with view.opened(quiet=as_json) as actor:
            if as_json:
                print_json(_as_json(actor))
            else:
                screen = console()
                display(page(actor, screen.width, unfolded=unfolded), screen)

    run_async(show())


def page(actor: Actor, width: int, *, unfolded: bool = False) -> Iterator[RenderableType]:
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
    runtime = actor.runtime
    return {name: unavailable(definition, runtime.catalogue) for name, definition in runtime.definitions.items()}


def _as_json(actor: Actor) -> Json:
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
