"""`capgraph serve`."""

from contextlib import ExitStack
from functools import partial

import click
from msgspec.structs import replace

from capgraph.cli.event_loop import run_async
from capgraph.cli.live import new_runtime
from capgraph.cli.options import Options
from capgraph.cli.output import eprint
from capgraph.cli.parameters import with_agent_options
from capgraph.config.load import Config
from capgraph.core.settings import SearchSettings
from capgraph.gateway.access import Address
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.stdio import serve_stdio
from capgraph.mcp.stdio import started_us


@click.command()
@click.option("--http", metavar="HOST:PORT", help="Serve streamable HTTP at /mcp. Port 0 picks one. Default: stdio.")
@click.option("--builtins", is_flag=True, help="Offer Bash, Read, Edit and the other built-in tools too.")
@click.option("--dispatch", is_flag=True, help="Keep the tool list fixed: call found tools only through CallTool.")
@click.option("--otel", is_flag=True, help="Export calls and decisions as OpenTelemetry spans.")
@with_agent_options
def serve(options: Options, http: str | None, builtins: bool, dispatch: bool, otel: bool) -> None:
    """Be one MCP server in front of all the configured ones, showing one agent's tools and authorising each call.

    The agent is always a main thread. Edits to the configuration apply without a restart.
    """
    if options.role not in (None, "main"):
        raise click.UsageError("serve is always the main thread. Leave out --as.")
    address = None if http is None else Address.parse(http)
    options, config = replace(options, headless=True), options.config()
    if _is_its_own_server(config, options.agent):
        _serve_nothing(options)
        return
    runtime = new_runtime(options, options.setup(config, builtins=builtins))
    reload = partial(options.config, sound=False)
    make = partial(Gateway, runtime, reload, eprint, agent=options.agent, mode=options.mode, address=address)
    with ExitStack() as stack:
        if otel or config.gateway.otel:
            from capgraph.cli.tracing import continuing, exporting  # needs the otel extra

            runtime.listen(stack.enter_context(exporting()))
            make = partial(make, traced=continuing)
        gateway = make(dispatch=dispatch)
        if address:
            from capgraph.gateway.http import serve_http  # 25 ms and 5 MiB, which a gateway on stdio must not pay

            run_async(serve_http(gateway, address))
        else:
            run_async(serve_stdio(gateway))


def _is_its_own_server(config: Config, agent: str | None) -> bool:
    inline = config.agents[agent].inline_servers if agent and agent in config.agents else ()
    return any(map(started_us, (*config.servers, *inline)))


def _serve_nothing(options: Options) -> None:
    """Serve no tools: the parent capgraph already has these servers, and starting them again would recurse."""
    blank = replace(Config.empty(options.project.root), search=SearchSettings(mode="off"))
    run_async(serve_stdio(Gateway(new_runtime(options, options.setup(blank, builtins=False)), lambda: blank, eprint)))
