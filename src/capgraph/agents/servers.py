"""The MCP servers of a session: one pool that all its agents share, and one for each agent's inline servers."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Self

from msgspec.structs import replace

from capgraph.agents.setup import Served, Setup
from capgraph.config.load import Config
from capgraph.config.snapshot import Snapshot, read_snapshot
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import ConfigError, Diagnostic
from capgraph.core.ports import Sandbox
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.mcp.pool import ServerPool
from capgraph.policy.context import AgentContext


class Servers:
    """Keeps a `Setup` up to date with what the servers offer. No server starts until its pool is started."""

    def __init__(self, setup: Setup, *, offline: bool = False, snapshot: Snapshot | None = None) -> None:
        """A `snapshot` takes the place of the configured file. With `offline`, no server is ever started."""
        self.watchers: list[Callable[[], None]] = []
        """Called when a server's state or tools change."""
        self.inline: dict[str, ServerPool] = {}
        """The pools that `listed` has started, by agent name."""
        self._setup = setup
        self._offline = offline
        self._snapshot = self._given_snapshot = snapshot
        self._snapshot_faults: tuple[Diagnostic, ...] = ()
        self.pool = self.new_pool(setup.config.servers)

    @property
    def setup(self) -> Setup:
        """The setup with the shared servers' current tools. It stays the same object until something changes."""
        if self._setup.served.catalogue is not self.pool.catalogue:
            self._setup = replace(self._setup, served=offered_by(self.pool, self._snapshot_faults))
        return self._setup

    def use(self, setup: Setup) -> None:
        """Take a changed setup that has the same servers."""
        self._setup = setup

    def reconfigure(self, config: Config) -> None:
        """Follow an edited configuration. Servers that it adds or changes wait for `pool.start`."""
        self._setup = self._setup.under(config)
        self._snapshot, self._snapshot_faults = self._given_snapshot, ()
        self.configure(self.pool, config.servers)

    async def listed(self, inline: Iterable[AgentDefinition] = (), *, only: Collection[str] | None = None) -> Setup:
        """Start the shared servers, or `only` some, and the `inline` agents' servers. Returns the listed setup."""
        self.pool.start(only)
        await self.pool.ready(only)
        for agent in inline:
            if agent.inline_servers and agent.name not in self.inline:
                self.inline[agent.name] = self.new_pool(agent.inline_servers, agent.name)
                self.inline[agent.name].start()
        await asyncio.gather(*(pool.ready() for pool in self.inline.values()))
        return replace(self.setup, inline={name: offered_by(pool) for name, pool in self.inline.items()})

    def new_pool(self, servers: Sequence[ServerConfig], agent: str | None = None) -> ServerPool:
        """`agent` names the agent whose inline servers these are. The caller closes the pool."""
        shared = () if agent is None else self.pool.catalogue.tools
        pool = ServerPool(
            (),
            origin="mcp" if agent is None else "agent-mcp",
            taken={*BUILTIN_NAMES, *self._setup.tools, *(tool.name for tool in shared)},
            offline=self._offline,
            sandbox=self._sandbox,
            on_change=self._changed,
        )
        self.configure(pool, servers, agent)
        return pool

    def configure(self, pool: ServerPool, servers: Sequence[ServerConfig], agent: str | None = None) -> None:
        """Give a pool these servers, with their records in the snapshot."""
        snapshot = self._read_snapshot() if servers else Snapshot()
        pool.configure(servers, snapshot.of(agent), snapshot.items_of(agent))

    def _read_snapshot(self) -> Snapshot:
        """Offline, an unreadable snapshot is fatal. Otherwise it counts as empty, so a pinned server offers nothing."""
        if self._snapshot is None:
            path = self._setup.config.snapshot
            try:
                self._snapshot = read_snapshot(path) if path else Snapshot()
            except ConfigError as error:
                if self._offline:
                    raise
                self._snapshot = Snapshot()
                self._snapshot_faults = tuple(replace(fault, level="warning") for fault in error.diagnostics)
                self._setup = replace(self._setup, served=Served())  # so that `setup` takes up the faults
        return self._snapshot

    def _sandbox(self) -> Sandbox:
        """A server serves every agent, so only the configured policy confines it."""
        config = self._setup.config
        return self._setup.sandboxes.to_run(config, AgentContext(policy=config.policy, workspace=config.workspace))

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._setup.sandboxes.close)
            for pool in (self.pool, *self.inline.values()):
                stack.push_async_callback(pool.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def offered_by(pool: ServerPool, faults: Sequence[Diagnostic] = ()) -> Served:
    return Served(pool.catalogue, pool.tool, (*faults, *pool.diagnostics))
