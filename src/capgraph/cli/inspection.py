"""Inspecting an agent together with its servers' tools. The servers are only listed: no call runs."""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from msgspec.structs import replace

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.cli.event_loop import run_async
from capgraph.cli.options import Options
from capgraph.cli.output import console, one_line
from capgraph.config.load import Config
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.text import some
from capgraph.executor.history import History
from capgraph.executor.prepare import AgentView
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.store.store import Store

_SURE_PREFIX = 20
"""How much of `mcp__SERVER__` every wire name keeps, however long the server's name is."""


def listed(options: Options, setup: Setup, *, only: Collection[str] | None = None, everyone: bool = False) -> Setup:
    """Start the shared servers (or `only` those), and stop them again. Returns the setup with the tools they listed.

    It also has the inline servers of the chosen agent, or with `everyone` those of every agent.
    """
    chosen = setup.definition(options.agent)  # a misspelt name fails before any server starts

    async def work() -> Setup:
        async with Servers(setup, offline=options.offline) as servers:
            with showing_progress(servers, only):
                return await servers.listed(setup.definitions.values() if everyone else [chosen], only=only)

    return run_async(work())


@contextmanager
def inspected(
    options: Options, setup: Setup, *, tools: Iterable[str] | None = None, quiet: bool = False
) -> Iterator[tuple[Setup, AgentView]]:
    """The chosen agent's view, with what the store holds for its principal. Prints diagnostics unless `quiet`.

    To judge calls, name their `tools`: only the servers that might offer those are started, and quota use is read.
    The store is opened only if it is needed, since a shared one may be out of reach.
    """
    only = None if tools is None else servers_of(setup, tools)
    setup, config = listed(options, setup, only=only), setup.config
    if not quiet:
        options.print_relevant(setup.diagnostics, only)
    counts_quotas = tools is not None and bool(config.policy.quotas)
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(config))) if options.principal or counts_quotas else None
        if store and options.principal and not config.managed_rules_only:
            remembered = Policy(allow=map(parse_rule, store.remembered.of(options.principal)))
            config = replace(config, policy=config.policy | remembered)
        view = setup.view(options.context(setup.under(config)))
        yield setup, replace(view, history=History(store, "inspection") if store and counts_quotas else None)


def inspect(options: Options, *, quiet: bool = False) -> tuple[Setup, AgentView]:
    """For a command that reads the graph and judges no call."""
    with inspected(options, options.setup(), quiet=quiet) as seen:
        return seen


def open_store(config: Config) -> Store:
    return Store(config.workspace.root, config.store_url, config.store.prefix)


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
