"""`capgraph request`."""

import click
from msgspec.structs import replace

from capgraph.assembly import deferral
from capgraph.cli.inspection import inspect
from capgraph.cli.options import Options
from capgraph.cli.output import print_bytes
from capgraph.cli.parameters import with_agent_options
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import Format
from capgraph.wire.models import HTTP_FORMATS
from capgraph.wire.tool_list import tools_json


@click.command()
@click.option("--format", type=click.Choice(HTTP_FORMATS), help="Default: the configured provider's.")
@click.option("--load", metavar="TOOL", multiple=True, help="As if ToolSearch had found this tool.")
@with_agent_options
def request(options: Options, format: Format | None, load: tuple[str, ...]) -> None:
    """Print the tools[] array of a request: exactly the bytes that are sent."""
    setup, view = inspect(options)
    context = view.context
    if context.role == "fork":  # a fork sends its parent's tools
        context = setup.main(context.definition, options.mode, principal=context.principal, facts=context.facts)
    model = setup.models.named(context.model.id, format=format)
    graph = setup.graph(replace(context, model=model))
    names = [graph.wire_name(name) for name in load]
    for name in names:
        if graph.state(name) == "removed":
            raise CapgraphError(f"Cannot load {name}, which is {graph.explain(name)}.")
    graph = deferral.load(graph, names, model.abilities.max_tools)
    print_bytes(tools_json(graph, model.format, basic=model.abilities.basic_schemas))
