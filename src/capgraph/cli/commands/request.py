"""`capgraph request`."""

import click

from capgraph.cli.decorators import with_agent_options
from capgraph.cli.options import Options
from capgraph.cli.output import print_bytes
from capgraph.cli.running import run_async
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import Format
from capgraph.wire.models import HTTP_FORMATS
from capgraph.wire.tool_list import tools_json


@click.command()
@click.option("--format", type=click.Choice(HTTP_FORMATS), help="Default: the configured provider's.")
@click.option("--load", metavar="TOOL", multiple=True, help="As if ToolSearch had found this tool.")
@with_agent_options
def command(options: Options, format: Format | None, load: tuple[str, ...]) -> None:
    """Print the tools[] array of a request: exactly the bytes that are sent."""
    print_bytes(run_async(_tools(options, format, load)))


async def _tools(options: Options, format: Format | None, load: tuple[str, ...]) -> bytes:
    async with options.opened() as actor:
        source = actor.parent if actor.role == "fork" and actor.parent else actor
        source.use_model(source.tree.models.named(source.model.id, format=format))
        load = tuple(map(source.graph.wire_name, load))
        for name in load:
            if source.graph.state(name) == "removed":
                raise CapgraphError(f"Cannot load {name}, which is {source.graph.explain(name)}.")
        source.load(load)
        return tools_json(source.graph, source.model.format, basic=source.model.abilities.basic_schemas)
