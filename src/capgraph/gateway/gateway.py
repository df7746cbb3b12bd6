"""What all clients share: the runtime with its servers, the configuration in force, the limits and the sessions."""

import asyncio
import gc
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from typing import Any

from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS, UnknownAgent
from capgraph.agents.runtime import Runtime
from capgraph.config.load import Config
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.events import Event, Warned
from capgraph.core.rules import Mode
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, Json
from capgraph.gateway.access import Access, Address, Grant
from capgraph.gateway.client import Client, ClientDefaults, ClientKind, ClientState
from capgraph.gateway.limits import AtCapacity, Limit, Slot
from capgraph.gateway.metrics import Metrics
from capgraph.gateway.pubsub import PubSub, RedisPubSub
from capgraph.gateway.reload import Reloader
from capgraph.gateway.token_exchange import UserServers, without_credentials
from capgraph.gateway.tools import OfferedNames
from capgraph.policy.rules.parse import kind_of
from capgraph.store.backend import Row, StoreDown

_SWEEP_SECONDS = 30
_GC_THRESHOLDS = 2_000, 5, 5
"""The CLI raises the GC threshold to speed up imports, which here would let closed connections pile up as cycles.
A low threshold costs calls nothing: a call makes no cycles, so it does not count towards a collection."""
_UNLIMITED = 2**62
_ADD_TOKEN = "add one under [gateway.tokens], and run `capgraph trust` if that is in a project's file"


class Gateway:
    """The constructor only checks the settings. `running` starts the servers."""

    def __init__(
        self,
        runtime: Runtime,
        load: Callable[[], Config],
        report: Callable[[Diagnostic | str], None],
        *,
        agent: str | None = None,
        mode: Mode | None = None,
        address: Address | None = None,
        dispatch: bool = False,
        traced: Callable[[Json], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`load` rereads the configuration, errors and all. Without an `address`, the gateway serves on stdio.

        Each call runs inside the context that `traced` makes of its `_meta`.
        """
        config, settings, store = runtime.config, runtime.config.gateway, runtime.store
        runtime.setup.definition(agent)  # raises if there is no such agent
        self.runtime, self.report, self.agent, self.traced = runtime, report, agent, traced
        self.access = Access(address, config, agent, report) if address else None
        self.issuer = self.access.issuer if self.access else None
        self.metrics = Metrics() if address else None
        self.has_builtins = bool(runtime.setup.tools.keys() - {SEARCH_TOOL, DISPATCH_TOOL})
        self.pubsub = RedisPubSub(store.url, store.prefix) if address and store.url else PubSub()
        self.request_states = store.table("questions", str)
        self.reloader = Reloader(config, load, self._apply, report, agent)
        self.connected = asyncio.Event()
        """Set once every server that is not lazy has connected or failed."""
        self.closing = asyncio.Event()
        self.requests = Limit("The gateway", "max_requests")
        self.streams = Limit("The gateway", "max_sessions")
        self.server_requests: dict[str, Limit] = defaultdict(lambda: Limit("Its server", "max_server_requests"))
        self.clients: dict[str, Client] = {}
        self._states = store.table("clients", ClientState)
        self._conversations = store.table("client_conversations", str)
        self._user_servers: dict[str, UserServers] = {}
        names = OfferedNames(settings.max_name, settings.unprefixed)
        self._defaults = ClientDefaults(runtime, names, mode, dispatch or settings.dispatch or config.search.dispatch)
        self._reported: set[Diagnostic] = set()
        self._background: set[asyncio.Task[None]] = set()
        self._configure(config)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        runtime = self.runtime
        async with AsyncExitStack() as stack:
            if self.issuer:
                stack.push_async_callback(self.issuer.aclose)
            stack.push_async_callback(runtime.aclose)
            await stack.enter_async_context(self.pubsub.running())
            stack.push_async_callback(self._close_clients)
            if self.access and runtime.store.shared:
                await self.check_store()
            runtime.servers.watchers.append(self._changed)
            runtime.listen(self._on_event)
            runtime.servers.pool.start()
            for work in (self._connect(), self.reloader.poll(), self._sweep()):
                stack.callback(asyncio.create_task(work).cancel)
            gc.freeze()  # so that a full collection, which holds up every client, skips all that start-up made
            gc.set_threshold(*_GC_THRESHOLDS)
            yield

    async def check_store(self) -> None:
        """Raises `StoreDown`."""
        await self.runtime.store.run(self.runtime.store.ping)
        await self.pubsub.connected()

    def server_slot(self, server: str, client: Client) -> Slot:
        """A slot among the requests that wait for that server. A client on stdio has nobody to share with."""
        capacity = _UNLIMITED if client.kind == "stdio" else self.settings.max_server_requests
        return self.server_requests[server].acquire(capacity, *client.holders)

    def server_states(self) -> dict[str, str]:
        """A server that each user reaches by a connection of their own counts as connected."""
        states: dict[str, str] = {}
        for server in self.runtime.setup.catalogue.servers:
            limit = self.server_requests[server.name]
            if limit.is_saturated(self.settings.max_server_requests):
                states[server.name] = "saturated"
            elif limit.is_stalled:
                states[server.name] = "stalled"
            else:
                states[server.name] = "connected" if server.name in self._per_user else server.state
        return states

    def visible_servers(self, grant: Grant) -> set[str]:
        """The names of the servers whose tools the grant's agent could see."""
        setup = self.runtime.setup
        definition = setup.definition(grant.agent)
        graph = setup.graph(setup.main(definition, self._defaults.mode, principal=grant.principal))
        shared = (server.name for server in graph.servers if not server.hidden)
        return {*shared, *(server.name for server in definition.inline_servers)}

    # Clients. A shared store holds each client's state, and `clients` is then only this replica's cache.

    def admit(self, key: str, kind: ClientKind, grant: Grant, conversation: str | None = None) -> Client:
        """Add a client. At the limit, evict an idle client, or raise `AtCapacity` if none is idle."""
        if len(self.clients) >= (limit := self.settings.max_sessions):
            if not (idle := [client for client in self.clients.values() if not client.requests]):
                raise AtCapacity(f"The gateway is at its limit of {limit} sessions (max_sessions).")
            self._dismiss(min(idle, key=lambda client: (client.grant.owner != grant.owner, client.last_used)))
        if self.issuer and grant.jwt and grant.identity not in self._user_servers:
            self._user_servers[grant.identity] = UserServers(self.runtime, self.issuer, grant, self._servers)
        states = self._states if self.runtime.store.shared and kind in ("session", "token") else None
        # The key holds a session's id, which is a secret, and the conversation's id goes into the log.
        conversation = conversation or hashlib.sha256(key.encode()).hexdigest()[:24]
        client = Client(key, kind, conversation, grant, self._defaults, self._user_servers.get(grant.identity), states)
        client.touch(grant)
        self.clients[key] = client
        if states:
            self.pubsub.subscribe(client.topic("state"), lambda _: self._spawn(self._catch_up(client)))
        return client

    async def find_client(self, key: str, kind: ClientKind, grant: Grant) -> Client | None:
        """None for a session that does not exist. A client of any other kind is admitted on its first request."""
        store, state = self.runtime.store, None
        if is_shared := store.shared:
            state = await store.run(self._states.get, key)
            await self.pubsub.connected()  # or the answer to an elicitation could never arrive
        client = self.clients.get(key)
        if kind == "session" and (state if is_shared else client) is None:
            if client:
                self._dismiss(client)
            return None
        if kind != "session" and self.runtime.config.policy.uses_history:
            client = await self._sessionless_client(key, kind, grant)
        client = client or self.admit(key, kind, grant)
        client.touch(grant)
        if state:
            client.adopt(state)
            if time.time() - state.saved > self.settings.idle_seconds / 100:
                await client.save(lambda state: state)  # so that the row does not expire
        return client

    async def _sessionless_client(self, key: str, kind: ClientKind, grant: Grant) -> Client:
        """A client without a session keeps its labels and quota use until it has been idle for `idle_seconds`."""
        client, now, idle_seconds = self.clients.get(key), time.monotonic(), self.settings.idle_seconds
        if client and now - client.renewed < idle_seconds / 100:
            return client
        own = client.agent.conversation_id if client and now - client.last_used < idle_seconds else os.urandom(12).hex()
        expires = time.time() + idle_seconds
        stored, _ = await self.runtime.store.run(self._conversations.update, key, lambda old: Row(old or own, expires))
        if (client := self.clients.get(key)) and client.agent.conversation_id != (stored or own):
            self._dismiss(client)
        client = self.clients.get(key) or self.admit(key, kind, grant, stored or own)
        client.renewed = now
        return client

    async def end_session(self, client: Client) -> None:
        if self.runtime.store.shared:
            await self.runtime.store.run(self._states.take, client.key)
            self.publish_state_change(client)
        self._dismiss(client)

    def publish_state_change(self, client: Client) -> None:
        self.pubsub.publish_to_others(client.topic("state"), {})

    async def _catch_up(self, client: Client) -> None:
        """Another replica has changed the client's subscriptions, or ended its session."""
        with suppress(StoreDown):
            if state := await self.runtime.store.run(self._states.get, client.key):
                client.adopt(state)
                client.wake_streams()
            else:
                self._dismiss(client)

    def _dismiss(self, client: Client) -> None:
        """End the client's calls and its agent on this replica. Its stored state stays: it may be busy on another."""
        if self.clients.get(client.key) is client:
            del self.clients[client.key]
            self.pubsub.unsubscribe(client.topic("state"))
            self._spawn(client.aclose())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    async def finish_parked(self) -> None:
        """At shutdown, wait for the calls parked on an elicitation, if another replica can still relay the answers."""
        calls = [call for client in self.clients.values() for call in client.requests]
        if calls and self.runtime.store.shared:
            await asyncio.wait(calls)

    async def _close_clients(self) -> None:
        for client in list(self.clients.values()):
            self._dismiss(client)
        await asyncio.gather(*self._background)
        await asyncio.gather(*(servers.pool.aclose() for servers in self._user_servers.values()))

    async def _sweep(self) -> None:
        """Drop the clients that have gone idle, and close their users' connections."""
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, self.settings.idle_seconds, self.settings.upstream_idle_seconds))
            long_ago = time.monotonic() - self.settings.idle_seconds
            for client in list(self.clients.values()):
                if client.kind != "stdio" and not client.requests and client.last_used < long_ago:
                    self._dismiss(client)
            present = {client.grant.identity for client in self.clients.values()}
            for identity, servers in list(self._user_servers.items()):
                if identity in present:
                    servers.pool.disconnect_idle(self.settings.upstream_idle_seconds)
                else:
                    self._spawn(self._user_servers.pop(identity).pool.aclose())

    # Changes to the servers and the configuration

    async def _connect(self) -> None:
        self._report_problems()
        await self.runtime.servers.pool.ready()
        self.connected.set()
        self._changed()

    def _changed(self) -> None:
        self._report_problems()
        for client in self.clients.values():
            client.wake_streams()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Warned):
            self.report(Diagnostic("warning", event.message))

    def _report_problems(self) -> None:
        """Report each problem once, for as long as it lasts."""
        servers = [server for server in self.runtime.setup.catalogue.servers if server.name not in self._per_user]
        inline = (client.agent.pool for client in self.clients.values() if client.agent.pool)
        servers += (server for pool in inline for server in pool.catalogue.servers)
        for own in self._user_servers.values():
            servers += (server for server in own.setup.catalogue.servers if server.name in self._per_user)
        problems = [*self.runtime.setup.diagnostics]
        for server in servers:
            if server.state not in ("connected", "pending"):
                detail = f": {server.detail}" if server.detail else ""
                message = f"server {server.name} offers nothing ({server.state}){detail}"
                problems.append(Diagnostic("warning", message, server.source, server.remedy))
        for problem in dict.fromkeys(problems):
            if problem not in self._reported:
                self.report(problem)
        self._reported = set(problems)

    def _configure(self, config: Config) -> None:
        self.settings, self._servers = config.gateway, config.servers
        self._per_user = {each.name for each in config.servers if each.oauth.exchange and not each.held and self.issuer}
        if self.access:
            config = replace(config, servers=tuple(map(without_credentials, config.servers)))
        self.runtime.reconfigure(config)

    def _apply(self, config: Config) -> None:
        """Apply an edited configuration. Every check that can raise comes before the first change."""
        agents = {**BUILTIN_AGENTS, **config.agents}
        if self.agent is not None and self.agent not in agents:
            raise UnknownAgent(self.agent, agents)
        if self.access:
            self.access.reconfigure(config)
            if self.access.admits_nobody:
                self.report(
                    Diagnostic("warning", "no token is in force, so every request is refused", None, _ADD_TOKEN)
                )
        has_new_sandbox = _sandbox_inputs(config) != _sandbox_inputs(self.runtime.config)
        self._configure(config)
        self.runtime.servers.pool.start()
        for servers in self._user_servers.values():
            servers.configure(self._servers)
        for client in list(self.clients.values()):
            if self.access and not self.access.honours(client.grant):
                self._dismiss(client)
            else:
                client.choose_search()
                client.agent.reconfigure()
        if has_new_sandbox:
            own = (pool for client in self.clients.values() for pool in client.agent.pools)
            for pool in {self.runtime.servers.pool, *own}:
                pool.restart_sandboxed()
        self._changed()


def _sandbox_inputs(config: Config) -> object:
    """What a server's sandbox is built from when the server starts."""
    restrictions = (*config.policy.deny, *config.policy.ask)
    rules = [rule.text for rule in restrictions if kind_of(rule) in ("read", "edit", "domain")]
    return rules, replace(config.sandbox, source=None, sources=(), excluded_commands=())
