"""`capgraph search`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing, nullcontext
from typing import Annotated

import click
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from capgraph.cli.event_loop import run_async
from capgraph.cli.inputs import read_lines
from capgraph.cli.inspection import inspect
from capgraph.cli.options import Options
from capgraph.cli.output import console, eprint, one_line, print_json
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.core.diagnostics import CapgraphError, Diagnostic, MissingExtra
from capgraph.core.graph import ToolGraph
from capgraph.core.settings import SearchSettings, ServerConfig
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.mcp.definitions import WireNames
from capgraph.search.terms import own_name
from capgraph.tools.builtins import DEFAULT_RESULTS, ToolSearch

_MAX_TOOLS = 50_000
_SUMMARY = 72
_QUERY_EXAMPLE = '{"query": "send a message"}'
_TOOL_EXAMPLE = '{"server": "git", "name": "git_log", "description": "...", "inputSchema": {}}'


class BatchQuery(Struct, frozen=True):
    query: str


class CatalogRow(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)]
    server: str | None = None
    description: str | None = None
    schema: Json | None = field(default=None, name="inputSchema")


@click.command()
@click.argument("words", metavar="QUERY", nargs=-1)
@click.option("-n", "limit", type=click.IntRange(min=1), default=DEFAULT_RESULTS, metavar="K", help="Default: 5.")
@click.option("--catalog", metavar="FILE", help='Search lines of {"server", "name", "description", "inputSchema"}.')
@click.option("--batch", metavar="FILE", help='Answer lines of {"query"}; - is stdin. One JSON line each.')
@click.option("--semantic", is_flag=True, help="Rank by meaning too, and wait until that index is built.")
@json_option
@with_agent_options
def search(
    options: Options,
    words: tuple[str, ...],
    limit: int,
    catalog: str | None,
    batch: str | None,
    semantic: bool,
    as_json: bool,
) -> None:
    """Print what ToolSearch would find, best first.

    QUERY is a tool's name, a server's name, select:NAME,NAME, or free text in which +WORD must match.
    """
    if bool(words) == (batch is not None):
        raise click.UsageError("Give either QUERY or --batch FILE.")
    if catalog == batch == "-":
        raise click.UsageError("Only one of --catalog and --batch can read stdin.")
    questions = [BatchQuery(" ".join(words))] if batch is None else read_lines(batch, BatchQuery, _QUERY_EXAMPLE)
    graph, settings = _searched(options, catalog)

    async def answer() -> None:
        async with aclosing(ToolSearch(replace(settings, semantic=semantic or settings.semantic))) as searcher:
            await _wait_for(searcher, graph, required=semantic)
            for question in questions:
                found = await searcher.find(graph, question.query, limit)
                if as_json or batch:
                    print_json({"results": [_result(tool) for tool in found]}, indent=not batch)
                else:
                    _print(found, graph)

    run_async(answer())


def _searched(options: Options, catalog: str | None) -> tuple[ToolGraph, SearchSettings]:
    if catalog is not None:
        if options != Options(options.project):
            eprint(Diagnostic("note", "--catalog is searched whole: no agent, rule or mode applies to it"))
        return ToolGraph(deferrable=_read_catalog(catalog)), options.config(sound=False).search
    setup, view = inspect(options)
    if not view.graph.deferrable:
        eprint(Diagnostic("note", "this agent has no deferred tools to find", remedy="`capgraph show` says why"))
    return view.graph, setup.config.search


def _read_catalog(file: str) -> tuple[ToolInfo, ...]:
    """The tools of a file, under the names that they would have in a session."""
    rows = read_lines(file, CatalogRow, _TOOL_EXAMPLE)
    if not rows:
        eprint(Diagnostic("warning", f"{file} has no tools", remedy=f"each line should look like {_TOOL_EXAMPLE}"))
    if len(rows) > _MAX_TOOLS:
        raise CapgraphError(f"{file} has {len(rows):,} tools, and the limit is {_MAX_TOOLS:,}. Split it.")
    servers: dict[str, dict[str, CatalogRow]] = defaultdict(dict)
    for row in rows:
        if servers[row.server or ""].setdefault(row.name, row) != row:
            message = f"{file} defines {row.name} twice for one server; the first definition counts"
            eprint(Diagnostic("warning", message))

    configs = [ServerConfig(name=server, prefix=bool(server)) for server in servers]
    names = WireNames(configs, taken=())
    tools = []
    for config in configs:
        for raw_name, name in names.assign(config, servers[config.name]).items():
            row = servers[config.name][raw_name]
            spec = ToolSpec(name, row.description or "", row.schema or {})
            tools.append(ToolInfo(spec=spec, origin="mcp", server=row.server, raw_name=raw_name))
    return tuple(tools)


async def _wait_for(searcher: ToolSearch, graph: ToolGraph, *, required: bool) -> None:
    """Wait for the semantic index. Unless it is `required`, a failure falls back to lexical search, as for an agent."""
    status = f"indexing {len(graph.deferrable):,} tools"
    try:
        with console(stderr=True).status(status) if sys.stderr.isatty() else nullcontext():
            await searcher.ready(graph)
    except CapgraphError as error:
        if required or isinstance(error, MissingExtra):
            raise
        eprint(Diagnostic("warning", f"{error} These results match words only."))


def _result(tool: ToolInfo) -> Json:
    return {"server": tool.server, "tool": own_name(tool), "name": tool.name}


def _print(found: Sequence[ToolInfo], graph: ToolGraph) -> None:
    if not found:
        eprint(f"No match among {len(graph.deferrable):,} deferred tools.")
    width = max((len(tool.name) for tool in found), default=0)
    for tool in found:
        print(f"{tool.name:{width}}  {_summary(tool)}".rstrip())


def _summary(tool: ToolInfo) -> str:
    text = one_line(tool.spec.description)
    return text if len(text) <= _SUMMARY else f"{text[: _SUMMARY - 3]}..."
