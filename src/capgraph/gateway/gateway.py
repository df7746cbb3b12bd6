"""What all clients share: the session with its servers, the configuration in force, the limits and the bus."""

import asyncio
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS, UnknownAgent
from capgraph.agents.runtime import Runtime
from capgraph.config.load import Config
from capgraph.core.diagnostics import Diagnostic, MissingExtra
from capgraph.core.events import Event, Warned
from capgraph.core.rules import Mode
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, Json
from capgraph.gateway.access import Access, Address, Grant, served_agents
from capgraph.gateway.client import Client, ClientState, Kind, without_credentials
from capgraph.gateway.limits import Full, Limit, Slot
from capgraph.gateway.offer import Offer
from capgraph.gateway.reload import Reloader
from capgraph.policy.rules.parse import kind_of
from capgraph.store.backend import Row, StoreDown
from capgraph.store.bus import Bus

if TYPE_CHECKING:
    from capgraph.gateway.metrics import Metrics
    from capgraph.gateway.oauth import Issuer
    from capgraph.gateway.people import Person

_SWEEP_SECONDS = 30
_CONFINING = ("read", "edit", "domain")
_ADD_TOKEN = "add one under [gateway.tokens], and run `capgraph trust` if that is in a project's file"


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
        traced: Callable[[Json], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`load` reads the configuration again, sound or not. Without an `address` it serves on stdio.

        Each call runs within what `traced` makes of its `_meta`.
        """
        config = runtime.config
        runtime.definition(agent)
        self.runtime, self.tell, self.agent, self.traced = runtime, tell, agent, traced
        self.settings = settings = config.gateway
        self.issuer = _issuer(config, tell) if address else None
        self.access = Access(address, config, agent, self.issuer) if address else None
        self.metrics = _metrics() if address else None
        self.has_builtins = bool(runtime.tools.keys() - {SEARCH_TOOL, DISPATCH_TOOL})
        self.bus = Bus.of(runtime.store) if address else Bus()
        self.states = runtime.store.table("clients", ClientState)
        self.questions = runtime.store.table("questions", str)
        self.reloader = Reloader(config, load, self._apply, tell, lambda: served_agents(runtime.config, agent))
        self.connected = asyncio.Event()
        """Set once every server that is not lazy has connected or failed."""
        self.closing = asyncio.Event()
        self.requests = Limit("The gateway", "max_requests")
        self.streams = Limit("The gateway", "max_sessions")
        self.server_requests: dict[str, Limit] = defaultdict(lambda: Limit("Its server", "max_server_requests"))
        self.clients: dict[str, Client] = {}
        self._people: dict[str, Person] = {}
        self._mode, self._dispatch = mode, dispatch or settings.dispatch or config.search.dispatch
        self._offer = Offer(settings.max_name, settings.unprefixed)
        self._said: set[Diagnostic] = set()
        self._background: set[asyncio.Task[None]] = set()
        self._configure(config)

    def _configure(self, config: Config) -> None:
        self.settings, self._servers = config.gateway, config.servers
        if self.access:
            config = replace(config, servers=tuple(map(without_credentials, config.servers)))
        self.runtime.reconfigure(config)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        runtime = self.runtime
        async with AsyncExitStack() as stack:
            if self.issuer:
                stack.push_async_callback(self.issuer.aclose)
            stack.push_async_callback(runtime.aclose)
            stack.push_async_callback(self.bus.aclose)
            stack.push_async_callback(self._close_clients)
            self.bus.start()
            if self.access and runtime.store.shared:
                await self.check_store()
            runtime.watchers.append(self._changed)
            runtime.listeners.append(self._on_event)
            runtime.start()
            for work in (self._connect(), self.reloader.poll(), self._sweep()):
                stack.callback(asyncio.create_task(work).cancel)
            yield

    async def check_store(self) -> None:
        """Raises `StoreDown`."""
        await self.runtime.store.run(self.runtime.store.ping)
        await self.bus.connected()

    def place_at(self, server: str, client: Client) -> Slot:
        """A place among the requests that wait for that server. A client on stdio has nobody to share with."""
        capacity = 2**62 if client.kind == "stdio" else self.settings.max_server_requests
        return self.server_requests[server].place(capacity, *client.holders)

    def server_states(self) -> dict[str, str]:
        """A server that each person reaches by a connection of their own counts as connected."""
        states: dict[str, str] = {}
        personal = {server.name for server in self._servers if server.oauth.exchange and not server.held}
        for server in self.runtime.catalogue.servers:
            limit, state = self.server_requests[server.name], "connected" if server.name in personal else server.state
            is_saturated = limit.is_saturated(self.settings.max_server_requests)
            states[server.name] = "saturated" if is_saturated else "stalled" if limit.is_stalled else state
        return states

    # Its clients

    def admit(self, key: str, kind: Kind, grant: Grant, conversation: str | None = None) -> Client:
        """A new client. At the limit an idle one makes way, and if none is idle this raises `Full`."""
        if len(self.clients) >= self.settings.max_sessions:
            idle = [client for client in self.clients.values() if not client.requests]
            if not idle:
                raise Full(f"The gateway is at its limit of {self.settings.max_sessions} sessions (max_sessions).")
            self.dismiss(min(idle, key=lambda client: (client.grant.owner != grant.owner, client.last_used)))
        states = self.states if self.runtime.store.shared and kind in ("session", "token") else None
        person = self._person(grant)
        # The key holds a session's id, which is a secret, and the conversation's id goes into the log.
        conversation = conversation or hashlib.sha256(key.encode()).hexdigest()[:24]
        client = Client(
            key, kind, conversation, grant, person, self.runtime, self._offer, states, self._mode, self._dispatch
        )
        self.clients[key] = client
        if states:
            self.bus.listen(client.topic, lambda _: self._spawn(self._catch_up(client)))
        return client

    async def conversation_of(self, key: str) -> str:
        """For a client without a session. Its labels and quotas last until it has been idle for `idle_seconds`."""
        store, expires, client = self.runtime.store, time.time() + self.settings.idle_seconds, self.clients.get(key)
        is_current = client and time.monotonic() - client.last_used < self.settings.idle_seconds
        new = client.agent.conversation_id if client and is_current else os.urandom(12).hex()
        table = store.table("client_conversations", str)
        return (await store.run(table.update, key, lambda old: Row(old or new, expires)))[1] or new

    def _person(self, grant: Grant) -> "Person | None":
        if not (self.issuer and grant.jwt):
            return None
        if grant.identity not in self._people:
            from capgraph.gateway.people import Person

            self._people[grant.identity] = Person(self.runtime, self.issuer, grant, self._servers)
        return self._people[grant.identity]

    async def _catch_up(self, client: Client) -> None:
        """Another replica has changed the client's subscriptions, or ended its session."""
        with suppress(StoreDown):
            if state := await self.runtime.store.run(self.states.get, client.key):
                client.adopt(state)
                client.announce()
            else:
                self.dismiss(client)

    def dismiss(self, client: Client) -> None:
        """End its calls and its agent here. In a shared store its state stays, since it may be busy elsewhere."""
        if self.clients.get(client.key) is client:
            del self.clients[client.key]
            self.bus.unlisten(client.topic)
            self._spawn(client.aclose())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    async def finish_parked(self) -> None:
        """Wait for calls that no request holds open, if another replica can still bring their answers."""
        calls = [call for client in self.clients.values() for call in client.requests]
        if calls and self.runtime.store.shared:
            await asyncio.wait(calls)

    async def _close_clients(self) -> None:
        for client in list(self.clients.values()):
            self.dismiss(client)
        await asyncio.gather(*self._background)
        await asyncio.gather(*(person.pool.aclose() for person in self._people.values()))

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, self.settings.idle_seconds, self.settings.upstream_idle_seconds))
            long_ago = time.monotonic() - self.settings.idle_seconds
            for client in list(self.clients.values()):
                if client.kind != "stdio" and not client.requests and client.last_used < long_ago:
                    self.dismiss(client)
            present = {client.grant.identity for client in self.clients.values()}
            for identity, person in list(self._people.items()):
                if identity in present:
                    person.pool.disconnect_idle(self.settings.upstream_idle_seconds)
                else:
                    self._spawn(self._people.pop(identity).pool.aclose())

    # What changes

    async def _connect(self) -> None:
        self._report()
        await self.runtime.ready()
        self.connected.set()
        self._changed()

    def _changed(self) -> None:
        self._report()
        for client in self.clients.values():
            client.announce()

    def _on_event(self, event: Event) -> None:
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
        personal = {
            server.name for server in self._servers if server.oauth.exchange and not server.held and self.issuer
        }
        shared = (server for server in self.runtime.catalogue.servers if server.name not in personal)
        own = (server for client in self.clients.values() for server in client.agent.own.servers)
        theirs = (
            each for person in self._people.values() for each in person.catalogue.servers if each.name in personal
        )
        for server in (*shared, *own, *theirs):
            if server.state not in ("connected", "pending"):
                detail = f": {server.detail}" if server.detail else ""
                message = f"server {server.name} offers nothing ({server.state}){detail}"
                yield Diagnostic("warning", message, server.source, server.remedy)

    def _apply(self, config: Config) -> None:
        """Whatever can fail comes before the first change."""
        agents = {**BUILTIN_AGENTS, **config.agents}
        if self.agent is not None and self.agent not in agents:
            raise UnknownAgent(self.agent, agents)
        if self.access:
            self.access.follow(config)
            if self.access.is_shut:
                self.tell(Diagnostic("warning", "no token is in force, so every request is refused", None, _ADD_TOKEN))
        is_confined_anew = _confinement(config) != _confinement(self.runtime.config)
        self._configure(config)
        self.runtime.start()
        for person in self._people.values():
            person.configure(self._servers)
        for client in list(self.clients.values()):
            if self.access and not self.access.honours(client.grant):
                self.dismiss(client)
            else:
                client.choose_search()
                client.agent.follow_config()
        if is_confined_anew:
            own = (pool for client in self.clients.values() for pool in client.agent.pools)
            for pool in filter(None, {self.runtime.pool, *own}):
                pool.restart_sandboxed()
        self._changed()


def _confinement(config: Config) -> object:
    """What a sandboxed server is held to. Its sandbox is built when it starts."""
    rules = [rule.text for rule in (*config.policy.deny, *config.policy.ask) if kind_of(rule) in _CONFINING]
    return rules, replace(config.sandbox, source=None, sources=(), excluded_commands=())


def _issuer(config: Config, tell: Callable[[Diagnostic], None]) -> "Issuer | None":
    if config.gateway.oauth.issuer is None:
        return None
    from capgraph.gateway.oauth import Issuer  # its libraries are slow to import

    return Issuer(config.gateway.oauth, tell)


def _metrics() -> "Metrics | None":
    try:
        from capgraph.gateway.metrics import Metrics
    except MissingExtra:
        return None
    return Metrics()
