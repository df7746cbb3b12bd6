"""What all clients share: the session with its servers, the configuration in force, and the store."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.agents.runtime import Runtime, UnknownAgent
from capgraph.config.load import Config
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.core.events import Event, Warned
from capgraph.core.rules import Mode
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, Json
from capgraph.gateway.access import Access, Address, Grant
from capgraph.gateway.client import Client, Kind
from capgraph.gateway.edits import dropped_rules, not_applied
from capgraph.gateway.guest import Guest
from capgraph.gateway.offer import Offer
from capgraph.gateway.store import Store, StoreDown
from capgraph.gateway.watch import Watch
from capgraph.system.folders import project_folder

_SWEEP_SECONDS = 30
_ADD_TOKEN = "add one under [gateway.tokens], and run `capgraph trust` if that is in a project's file"


class Full(CapgraphError):
    """A limit is reached, for now."""


class Gateway:
    """Making one checks the settings, and starts nothing."""

    def __init__(
        self,
        runtime: Runtime,
        load: Callable[[], Config],
        tell: Callable[[Diagnostic | str], None],
        *,
        agent: str | None = None,
        mode: Mode | None = None,
        address: Address | None = None,
        dispatch: bool = False,
    ) -> None:
        """`load` reads the configuration again, sound or not. Without an `address` it serves on stdio."""
        config = runtime.config
        runtime.definition(agent)
        self.runtime, self.tell, self.agent = runtime, tell, agent
        self.settings = settings = config.gateway
        self.access = Access(address, config, settings, agent) if address else None
        self.dispatch = dispatch or settings.dispatch or config.search.dispatch
        self.has_builtins = bool(runtime.tools.keys() - {SEARCH_TOOL, DISPATCH_TOOL})
        self.traced: Callable[[Json], AbstractContextManager[object]] = nullcontext
        """Each call runs within what this makes of its `_meta`."""
        self.store = _store(config.store_url if address else None, config.store.prefix)
        self.watch = Watch(config.files, self._reload)
        self.spill_folder = project_folder(config.workspace.root, "results")
        self.connected = asyncio.Event()
        """Set once every server that is not lazy has connected or failed."""
        self.closing = asyncio.Event()
        self.stale = False
        """The files are broken, so an older configuration is in force."""
        self.parked = 0
        """Calls that wait for a client between two of its requests."""
        self._load, self._mode = load, mode
        self._offer = Offer(settings.max_name, settings.unprefixed)
        self._clients: dict[str, Client] = {}
        self._said: set[Diagnostic] = set()
        self._chores: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        runtime = self.runtime
        async with AsyncExitStack() as stack:
            stack.push_async_callback(runtime.aclose)
            stack.push_async_callback(self.store.aclose)
            stack.push_async_callback(self._close_clients)
            await self.store.open()
            runtime.watchers.append(self._changed)
            runtime.listeners.append(self._hear)
            runtime.start()
            for work in (self._connect(), self.watch.poll(), self._sweep()):
                stack.callback(asyncio.create_task(work).cancel)
            yield

    # Its clients

    def find(self, key: str) -> Client | None:
        return self._clients.get(key)

    def admit(self, key: str, kind: Kind, grant: Grant) -> Client:
        """A new client. At the limit an idle one makes way, and if none is idle this raises `Full`."""
        if len(self._clients) >= self.settings.max_sessions:
            idle = [client for client in self._clients.values() if not client.requests]
            if not idle:
                raise Full(f"The gateway is at its limit of {self.settings.max_sessions} sessions (max_sessions).")
            self._retire(min(idle, key=lambda client: (client.grant != grant, client.last_used)))
        by_list = kind in ("stdio", "session") and not self.dispatch
        guest = Guest(self.runtime, self._offer, grant.agent, self._mode, shared=kind == "anonymous")
        client = Client(key, kind, grant, guest, self.store, seconds=self.settings.idle_seconds, lists_found=by_list)
        self._clients[key] = client
        return client

    def dismiss(self, client: Client, *, forget: bool = False) -> None:
        """End its calls and its agent here. With `forget` its state goes too, for every replica."""

        async def close() -> None:
            if forget:
                with suppress(StoreDown):  # it expires by itself
                    await self.store.delete(client.key)
            await client.aclose()

        if self.find(client.key) is client:
            del self._clients[client.key]
            self._chores.add(chore := asyncio.create_task(close()))
            chore.add_done_callback(self._chores.discard)

    def _retire(self, client: Client) -> None:
        self.dismiss(client, forget=not self.store.shared)  # idle here, it may be busy on another replica

    async def finish_parked(self) -> None:
        """Wait for calls that no request holds open, if another replica can still bring their answers."""
        if self.store.shared and (calls := [call for client in self._clients.values() for call in client.requests]):
            await asyncio.wait(calls)

    async def _close_clients(self) -> None:
        for client in list(self._clients.values()):
            self.dismiss(client)
        await asyncio.gather(*self._chores)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, self.settings.idle_seconds))
            long_ago = time.monotonic() - self.settings.idle_seconds
            for client in list(self._clients.values()):
                if client.kind != "stdio" and not client.requests and client.last_used < long_ago:
                    self._retire(client)

    # What changes

    async def _connect(self) -> None:
        self._report()
        await self.runtime.ready()
        self.connected.set()
        self._changed()

    def _changed(self) -> None:
        self._report()
        if self.connected.is_set():
            for client in self._clients.values():
                client.announce()

    def _hear(self, event: Event) -> None:
        if isinstance(event, Warned):
            self.tell(Diagnostic("warning", event.message))

    def _report(self) -> None:
        """Say each thing once, for as long as it stays true."""
        notes = dict.fromkeys([*self.runtime.diagnostics, *self._server_notes()])
        for note in notes:
            if note not in self._said:
                self.tell(note)
        self._said = set(notes)

    def _server_notes(self) -> Iterator[Diagnostic]:
        own = (server for client in self._clients.values() for server in client.guest.own.servers)
        for server in (*self.runtime.catalogue.servers, *own):
            if server.state not in ("connected", "pending"):
                detail = f": {server.detail}" if server.detail else ""
                message = f"server {server.name} offers nothing ({server.state}){detail}"
                yield Diagnostic("warning", message, server.source, server.remedy)
            elif server.offers:
                message = f"server {server.name} declares {' and '.join(server.offers)}, which are not forwarded"
                yield Diagnostic("note", f"{message}, since no rule covers them", server.source)

    def _reload(self) -> Sequence[str]:
        files = self.runtime.config.files
        try:
            config = self._load()
            files = config.files
            self._apply(config.require_sound())
        except Exception as error:
            self.stale = True
            for fault in error.diagnostics if isinstance(error, ConfigError) else [Diagnostic("error", str(error))]:
                self.tell(fault)
            self.tell(Diagnostic("warning", "the edit is not applied, and the last good policy stays in force"))
        return files

    def _apply(self, config: Config) -> None:
        """Whatever can fail comes before the first change."""
        runtime, before, settings = self.runtime, self.runtime.config, config.gateway
        agents = {**BUILTIN_AGENTS, **config.agents}
        if self.agent is not None and self.agent not in agents:
            raise UnknownAgent(self.agent, agents)
        if self.access:
            self.access.follow(config, settings)
        self.tell(Diagnostic("note", "the configuration changed, and was reloaded"))
        for warning in (*dropped_rules(before, config), *not_applied(before, config)):
            self.tell(warning)
        if self.access and self.access.is_shut:
            self.tell(Diagnostic("warning", "no token is in force, so every request is refused", None, _ADD_TOKEN))
        self.stale, self.settings = False, settings
        runtime.reconfigure(config)
        runtime.start()
        for client in list(self._clients.values()):
            if self.access and not self.access.honours(client.grant):
                self.dismiss(client, forget=True)
            else:
                client.guest.follow_config()
        self._changed()


def _store(url: str | None, prefix: str) -> Store:
    if url is None:
        return Store()
    from capgraph.gateway.redis_store import RedisStore

    return RedisStore(url, prefix)
