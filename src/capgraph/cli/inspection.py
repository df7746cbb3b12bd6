"""Inspecting an agent together with its servers' tools. The servers are only listed: no call runs."""

import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import TypeVar

from msgspec.structs import replace

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.cli.options import Options
from capgraph.cli.output import console, one_line
from capgraph.cli.running import run_async
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.text import some
from capgraph.executor.history import History
from capgraph.executor.prepare import AgentView
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.store.store import Store

T = TypeVar("T")

_SURE_PREFIX = 20
"""How much of `mcp__SERVER__` every wire name keeps, however long the server's name is."""


@asynccontextmanager
async def connected(
    options: Options, setup: Setup | None = None, *, only: Collection[str] | None = None, everyone: bool = False
) -> AsyncIterator[Setup]:
    """The setup once the shared servers (or `only` those) have connected or failed.

    It has the inline servers of the chosen agent, or with `everyone` of every agent.
    """
    setup = setup or options.setup()
    chosen = setup.definition(options.agent)  # a misspelt name fails before any server starts
    async with Servers(setup, offline=options.offline) as servers:
        with showing_progress(servers, only):
            setup = await servers.listed(setup.definitions.values() if everyone else [chosen], only=only)
        yield setup


@asynccontextmanager
async def inspected(
    options: Options, setup: Setup | None = None, *, only: Collection[str] | None = None, quiet: bool = False
) -> AsyncIterator[tuple[Setup, AgentView]]:
    """The chosen agent's view, with what the store holds for its principal. Prints diagnostics unless `quiet`."""
    async with connected(options, setup, only=only) as setup:
        if not quiet:
            options.print_relevant(setup.diagnostics, only)
        config = setup.config
        if not (options.principal or config.policy.quotas):
            yield setup, setup.view(options.context(setup))
            return
        with closing(Store(config.workspace.root, config.store_url, config.store.prefix)) as store:
            remembered = store.remembered.of(options.principal) if options.principal else ()
            if remembered and not config.managed_rules_only:
                config = replace(config, policy=config.policy | Policy(allow=map(parse_rule, remembered)))
            view = setup.view(options.context(setup.under(config)))
            yield setup, replace(view, history=History(store, "inspection") if config.policy.quotas else None)


def inspect(options: Options, *, quiet: bool = False) -> tuple[Setup, AgentView]:
    """The setup and the chosen agent's view, for reading its graph after the servers have stopped."""

    async def work() -> tuple[Setup, AgentView]:
        async with inspected(options, quiet=quiet) as seen:
            return seen

    return run_async(work())


def with_view(options: Options, setup: Setup, tools: Iterable[str], use: Callable[[AgentView], T]) -> T:
    """Use the chosen agent's view, having started only the servers that might offer these tools."""

    async def work() -> T:
        async with inspected(options, setup, only=servers_of(setup, tools)) as (_, view):
            return use(view)

    return run_async(work())


def servers_of(setup: Setup, tools: Iterable[str]) -> set[str]:
    """The servers that might offer tools of these names."""
    names = set(map(plain_name, tools))
    return {
        server.name
        for server in setup.config.servers
        if any(name.startswith(prefix_of(server.name)[:_SURE_PREFIX]) for name in names)
    }


@contextmanager
def showing_progress(servers: Servers, only: Collection[str] | None = None) -> Iterator[None]:
    """On a terminal, name the servers that are still to connect."""
    if not servers.pool.catalogue.servers or not sys.stderr.isatty():
        yield
        return

    from rich.text import Text

    def waiting() -> Text:
        wanted = [server for server in servers.pool.catalogue.servers if only is None or server.name in only]
        pending = [one_line(server.name) for server in wanted if server.state == "pending"]
        return Text(f"connecting {len(wanted) - len(pending)}/{len(wanted)}: {some(pending)}", no_wrap=True)

    with console(stderr=True).status(waiting()) as status:
        servers.watchers.append(lambda: status.update(waiting()))
        try:
            yield
        finally:
            servers.watchers.pop()
