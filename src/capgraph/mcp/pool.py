"""A set of MCP servers, as one catalogue of tools."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

from msgspec.structs import replace

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.ports import Sandbox, Tool
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Catalogue, Json, Origin, ServerItem
from capgraph.mcp.connection import ServerConnection
from capgraph.mcp.definitions import WireNames
from capgraph.mcp.drift import RecordedServer
from capgraph.mcp.protocol import MAX_TOOLS
from capgraph.mcp.server import PooledServer


class ServerPool:
    """Making one starts nothing. A server that fails costs only its own tools, and its status says why.

    `taken` holds names that no tool may be given. `recorded` is the snapshot: tool definitions by server. With
    `offline` the snapshot is all there is, and no server is ever started.
    """

    def __init__(
        self,
        configs: Iterable[ServerConfig],
        *,
        origin: Origin = "mcp",
        taken: Collection[str] = (),
        recorded: Mapping[str, Sequence[Json]] = MappingProxyType({}),
        offline: bool = False,
        sandbox: Callable[[], Sandbox] | None = None,
        on_change: Callable[[], None] | None = None,
    ) -> None:
        self._names = WireNames((), taken)
        self._new_server = partial(
            PooledServer,
            origin=origin,
            names=self._names,
            offline=offline,
            sandbox=sandbox,
            room=self._room,
            on_change=self._changed,
        )
        self._offline = offline
        self._on_change = on_change
        self._servers: dict[str, PooledServer] = {}
        self._settings: dict[str, object] = {}
        """For each server, the settings whose change requires a restart."""
        self._retired: list[ServerConnection] = []
        self._catalogue: Catalogue | None = None
        self._tools: dict[str, Tool] | None = None
        self.configure(configs, recorded, {})

    def configure(
        self,
        configs: Iterable[ServerConfig],
        recorded: Mapping[str, Sequence[Json]],
        recorded_items: Mapping[str, Sequence[ServerItem]],
    ) -> None:
        """Make these the servers. An unchanged server keeps its connection, and a new server waits for `start`."""
        configs = tuple(configs)
        self._names.configure(configs)
        before, old_settings = self._servers, self._settings
        self._servers, self._settings = {}, {}
        for config in configs:
            name, record, items = config.name, recorded.get(config.name), recorded_items.get(config.name, ())
            binding = (record, items) if config.pinned or self._offline else None
            self._settings[name] = replace(config, source=None), binding  # an edit above the entry moves its line
            unchanged = old_settings.get(name) == self._settings[name]
            self._servers[name] = (
                before.pop(name) if unchanged else self._new_server(config, RecordedServer(config, record, items))
            )
        for server in before.values():
            self._retire(server.connection)
        self._catalogue = self._tools = None

    def start(self, only: Collection[str] | None = None) -> None:
        """Begin to connect, and return at once. A lazy server that is in the snapshot waits for its first call."""
        for server in self._select(only):
            if server.may_start and not server.status.recorded:
                server.connection.start()

    async def ready(self, names: Collection[str] | None = None) -> None:
        """Wait until these servers, or all that were started, have connected or failed. Named ones are started."""
        if names is not None:
            self.start(names)
        for server in self._select(names):
            if server.connection.started:
                await server.connection.settled.wait()

    def refresh(self, features: Collection[str], grace: float = 0) -> None:
        """Begin to fetch the lists that the servers' `ttlMs` had made stale `grace` seconds ago."""
        for server in self._servers.values():
            server.connection.refresh(features, grace)

    async def refreshed(self, features: Collection[str]) -> None:
        """Fetch the lists that have expired, and wait a little for them."""
        connections = [server.connection for server in self._servers.values()]
        await asyncio.gather(*(each.relisted() for each in connections if each.refresh(features, 0)))

    def disconnect_idle(self, seconds: float) -> None:
        for server in self._servers.values():
            if server.connection.started and server.is_idle(seconds):
                self._retire(server.replace_connection())

    def retry_failed(self) -> None:
        """Try the servers that are down again now, rather than after their pause."""
        for server in self._servers.values():
            if server.may_start and server.status.state in ("failed", "needs-auth"):
                self._retire(server.replace_connection())
                server.connection.start()

    def restart_sandboxed(self) -> None:
        """Give each sandboxed server a new sandbox. Its calls under way fail."""
        for server in self._servers.values():
            if server.config.sandbox and server.connection.started:
                self._retire(server.replace_connection())
                server.connection.start()

    def _retire(self, connection: ServerConnection) -> None:
        connection.stop()
        self._retired = [*(each for each in self._retired if not each.has_ended), connection]

    async def aclose(self) -> None:
        """Stop every server. They go on stopping if this is cancelled."""
        connections = [*(server.connection for server in self._servers.values()), *self._retired]
        for connection in connections:
            connection.stop()
        await asyncio.gather(*(connection.stopped() for connection in connections))

    @property
    def catalogue(self) -> Catalogue:
        if self._catalogue is None:
            servers = self._servers.values()
            live = [server for server in servers if server.status.state == "connected"]
            tools = tuple(tool.info for server in live for tool in server.tools.values())
            self._catalogue = Catalogue(tools, tuple(server.status for server in servers))
        return self._catalogue

    def tool(self, name: str) -> Tool | None:
        """By its wire name. A tool whose server has gone is still found, and running it says so."""
        if self._tools is None:
            every = (tool for server in self._servers.values() for tool in server.tools.values())
            self._tools = {tool.info.name: tool for tool in every}
        return self._tools.get(name)

    def server(self, name: str) -> PooledServer | None:
        return self._servers.get(name)

    def listed(self, server: str) -> Sequence[Json]:
        """The definitions as the server gave them, withheld ones too. Nothing unless it is connected."""
        found = self._servers[server]
        return [tool.definition for tool in found.tools.values()] if found.status.state == "connected" else []

    def output(self, server: str) -> str:
        """The end of what the server's process printed besides its messages."""
        return str(self._servers[server].connection.output)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return tuple(diagnostic for server in self._servers.values() for diagnostic in server.diagnostics)

    def _select(self, names: Collection[str] | None) -> list[PooledServer]:
        return [server for name, server in self._servers.items() if names is None or name in names]

    def _room(self) -> int:
        return MAX_TOOLS - sum(len(server.tools) for server in self._servers.values())

    def _changed(self) -> None:
        self._catalogue = self._tools = None
        if self._on_change:
            # Scheduled, so that a listener that raises is not mistaken for a server that failed.
            asyncio.get_running_loop().call_soon(self._on_change)
