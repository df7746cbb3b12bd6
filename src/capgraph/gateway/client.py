"""One client: the agent that it acts as, the state that follows it between replicas, and its lists."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Raw, Struct
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.runtime import Runtime
from capgraph.agents.tree import Owner, Tree
from capgraph.assembly.servers import unavailable
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.core.ports import Tool
from capgraph.core.rules import Mode, Rule
from capgraph.core.settings import Environment, Model, ServerConfig
from capgraph.core.tools import Catalogue, Json
from capgraph.executor.history import History, take_over
from capgraph.executor.prepare import unwrap
from capgraph.executor.turns import CallOrder
from capgraph.gateway.access import Grant
from capgraph.gateway.offer import Offer, definition
from capgraph.gateway.rpc import encode
from capgraph.mcp.pool import ServerPool
from capgraph.mcp.protocol import LEGACY
from capgraph.mcp.server import PooledServer
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.store.backend import Row, Table

if TYPE_CHECKING:
    from capgraph.gateway.people import Person

Kind = Literal["stdio", "session", "token", "anonymous"]
"""How a client is identified. The last two kinds have no session: they speak 2026-07-28 over HTTP."""

_HOSTS = {"claude-code": "claude", "codex-mcp-client": "codex", "gemini-cli-mcp-client": "gemini"}
"""By the name that each gives in `clientInfo`."""
_SEARCHING_HOSTS = ("claude", "codex")
"""These defer an MCP server's tools themselves. They would defer our ToolSearch too, and then find nothing."""


class CallScope(Protocol):
    """What the call in hand adds to its client's agent."""

    @property
    def client(self) -> "Client": ...

    @property
    def principal(self) -> Principal | None: ...

    def tool(self, name: str, found: Tool | None) -> Tool | None:
        """What to run for a name that resolved to `found`."""


current_call: ContextVar[CallScope | None] = ContextVar("current_call", default=None)
"""A task that a call starts, such as a lazy server's, inherits it. So it counts only for that call's own client."""


class Notified(Protocol):
    def wake(self) -> None:
        """What the client sees may have changed."""

    async def subscribe(self) -> None:
        """The resources that it subscribes to may have changed."""


class ClientState(Struct, frozen=True, kw_only=True):
    version: str = LEGACY[-1]
    capabilities: Json = {}
    program: str | None = None
    loaded: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    subscriptions: tuple[str, ...] = ()
    saved: float = 0


def without_credentials(server: ServerConfig) -> ServerConfig:
    """A server that takes each person's own token is never reached with the gateway's."""
    if not server.oauth.exchange or server.held:
        return server
    reason, remedy = "it takes each person's own token", "sign in through the issuer under [gateway.oauth]"
    return replace(server, held="blocked", held_reason=reason, held_remedy=remedy)


class ClientAgent(Actor):
    """A main thread that knows tools by their offered names, and whose remembered approvals are its own."""

    def __init__(self, client: "Client", runtime: Runtime, offer: Offer, mode: Mode | None, conversation: str) -> None:
        self._client, self._offer, self._asked_mode = client, offer, mode
        chosen = self._personalised(runtime.definition(client.grant.agent))
        self._given_mode = mode or chosen.mode or runtime.config.mode
        tree = Tree(runtime, conversation, Owner(client.grant.principal))
        super().__init__(runtime, tree, chosen, self._given_mode, _dispatching(tree.models.named(chosen.model)))
        self._merged: tuple[Policy, tuple[str, ...], Policy] = runtime.config.policy, (), runtime.config.policy
        self._hosts_history: History | None = None
        self._undeferred: tuple[Environment, Environment] | None = None
        self._offered: tuple[ToolGraph, ToolGraph] | None = None

    @property
    def written_policy(self) -> Policy:
        policy, allowed = self.runtime.config.policy, self._client.state.allowed
        if not allowed or self.runtime.config.managed_rules_only:
            return policy
        if self._merged[0] is not policy or self._merged[1] != allowed:
            self._merged = policy, allowed, policy | Policy(allow=map(parse_rule, allowed))
        return self._merged[2]

    @property
    def history(self) -> History | None:
        own = super().history if self.runtime.config.policy.uses_history else None
        return own and (self._hosts_history or own)

    async def join_host(self, tool: str, arguments: Json) -> None:
        """Share labels, quotas and the user's words with the host's conversation, if its hook has named one."""
        store, own = self.runtime.store, super().history
        joined = await store.run(take_over, store, tool, arguments) if own else None
        if own and joined and not (self._hosts_history and self._hosts_history.conversation == joined):
            earlier = {} if self._hosts_history else await store.run(own.labels)
            self._hosts_history = History(store, joined)
            self._hosts_history.assume(earlier)

    @property
    def principal(self) -> Principal | None:
        """A call is judged by the claims of its own token, whatever the client has presented since."""
        call = current_call.get()
        return call.principal if call and call.client is self._client else self._client.grant.principal

    @property
    def environment(self) -> Environment:
        shared = self.runtime.environment
        if not self._client.host_searches:
            return shared
        if self._undeferred is None or self._undeferred[0] is not shared:
            self._undeferred = shared, replace(shared, search=replace(shared.search, mode="off"))
        return self._undeferred[1]

    @property
    def catalogue(self) -> Catalogue:
        person = self._client.person
        return person.catalogue if person else self.runtime.catalogue

    @property
    def offered(self) -> ToolGraph:
        """Clients that cannot be told apart hold nothing loaded, so they may call a deferred tool without a search."""
        graph = self.graph
        if self._offered is None or self._offered[0] is not graph:
            self._offered = graph, self._offer.graph(graph, self._find, all_loaded=self._client.kind == "anonymous")
        return self._offered[1]

    @property
    def pools(self) -> list[ServerPool]:
        """In the order in which a name is looked up."""
        person = self._client.person
        return [pool for pool in (self._own_pool, person and person.pool, self.runtime.pool) if pool]

    def server(self, name: str) -> PooledServer | None:
        found = (pool.server(name) for pool in self.pools)
        return next((server for server in found if server and server.status.state == "connected"), None)

    def has(self, name: str) -> bool:
        """Whether a server's tool of this name can be called now."""
        node = self.offered.by_name.get(name)
        return bool(node and node.state != "removed" and node.tool and node.tool.server)

    def meant_by(self, call: ToolCall, graph: ToolGraph) -> ToolCall:
        """The call inside a CallTool, under the offered name. Refusals quote the usual one, so models try that too."""
        meant = unwrap(call, graph)
        if meant.name not in graph.by_name and (name := self._offer.offered_name(meant.name)) in graph.by_name:
            return replace(meant, name=name)
        return meant

    def resolve(self, name: str) -> Tool | None:
        tool, call = self._find(self._offer.usual_name(name)), current_call.get()
        return call.tool(name, tool) if call and call.client is self._client else tool

    def _find(self, name: str) -> Tool | None:
        person = self._client.person
        return super().resolve(name) or (person.pool.tool(name) if person else None)

    def load(self, names: Iterable[str]) -> None:
        if self._client.kind != "anonymous":
            super().load(map(self._offer.usual_name, names))

    def remember(self, rules: Sequence[Rule]) -> None:
        self._client.add(allowed=[rule.text for rule in rules])

    def follow_config(self) -> None:
        """Become what the agent's definition says now."""
        runtime, snapshot = self.runtime, self.runtime.snapshot
        self.definition = chosen = self._personalised(runtime.definition(self._client.grant.agent))
        self.model = _dispatching(self.tree.models.named(chosen.model))
        if (mode := self._asked_mode or chosen.mode or runtime.config.mode) != self._given_mode:
            self._given_mode = mode
            self.switch_mode(mode)
        if self._own_pool:
            self._own_pool.configure(chosen.inline_servers, snapshot.of(chosen.name), snapshot.items_of(chosen.name))
        elif chosen.inline_servers and self.is_open:
            self._own_pool = runtime.new_pool(chosen.inline_servers, "agent-mcp", chosen.name)
        if self._own_pool:
            self._own_pool.start()

    def _personalised(self, agent: AgentDefinition) -> AgentDefinition:
        if self._client.kind == "stdio" or not any(server.oauth.exchange for server in agent.inline_servers):
            return agent
        own = self._client.person.own if self._client.person else without_credentials
        servers = (own(server) if server.oauth.exchange else server for server in agent.inline_servers)
        return replace(agent, inline_servers=tuple(servers))


def _dispatching(model: Model) -> Model:
    """No host says whether it will list again, or how soon its model will see the new list. CallTool works for all."""
    if model.abilities.deferral == "none":
        return model
    return replace(model, abilities=replace(model.abilities, deferral="dispatch"))


class Client:
    """With a shared store, `state` is this replica's copy of a row there. Otherwise there is no other copy."""

    def __init__(
        self,
        key: str,
        kind: Kind,
        conversation: str,
        grant: Grant,
        person: "Person | None",
        runtime: Runtime,
        offer: Offer,
        states: Table[ClientState] | None,
        mode: Mode | None,
        dispatch: bool,
    ) -> None:
        """With `dispatch`, found tools never join its list, and our search is used whatever the host."""
        self.key, self.kind, self.grant, self.person = key, kind, grant, person
        self.holders = key, grant.owner if grant.principal else None
        """Whose shares of a limit its requests count against."""
        self.topic = f"{key}:state"
        self.state = ClientState()
        self.has_session = kind in ("stdio", "session")
        self.lists_found = self.has_session and not dispatch
        self.host_searches = False
        self.turns = CallOrder()
        """For its calls of built-ins, which share a working folder and files."""
        self.arriving = asyncio.Lock()
        """A FIFO lock, so that no call overtakes an earlier one while the servers start."""
        self.searching = asyncio.Lock()
        self.streams: list[Notified] = []
        self.approvals: dict[str, None] = {}
        """The ids of its latest approvals, oldest first."""
        self.requests: set[asyncio.Task[Any]] = set()
        self.last_used = time.monotonic()
        self.renewed = self.last_used
        """When its conversation was last extended in the store."""
        self.links: dict[str, str] = {}
        """The server whose result linked to each URI."""
        self.told: dict[str, bytes] = {}
        """A digest of each feature's lists as the client last fetched them, or was told to."""
        self._runtime, self._dispatch = runtime, dispatch
        self._table = states
        self._unsaved = False
        self._opening: asyncio.Task[None] | None = None
        self._listing: tuple[ToolGraph, bytes, bytes] | None = None
        self.agent = ClientAgent(self, runtime, offer, mode, conversation)

    @property
    def host(self) -> str | None:
        program = self.state.program
        return program and _HOSTS.get(program, program)

    @property
    def approval_scope(self) -> str | None:
        """A host starts a new gateway for each run, and an approval must hold for the retry in its next one."""
        return f"stdio {self.agent.definition.name} {self.state.program}" if self.kind == "stdio" else None

    @property
    def is_ready(self) -> bool:
        return self._opening is not None and self._opening.done()

    async def ready(self) -> None:
        """Wait for its agent's own servers. Raises `CapgraphError` while one that the agent requires is missing."""
        agent = self.agent
        if self._opening is None:
            self._opening = asyncio.create_task(agent.open(require=False))
        if not self._opening.done():
            await asyncio.shield(self._opening)
        if required := agent.definition.required_servers:
            await asyncio.gather(*(pool.ready(required) for pool in agent.pools))
            if why := unavailable(agent.definition, agent.catalogue, agent.own):
                raise CapgraphError(
                    f"Agent {agent.definition.name} is not available: {why}. `capgraph show` says more."
                )

    def present(self, grant: Grant) -> None:
        """Note a request, which may bear a refreshed token."""
        self.grant, self.last_used = grant, time.monotonic()
        if self.person:
            self.person.present(grant)

    async def aclose(self) -> None:
        tasks = [*self.requests, *filter(None, [self._opening])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.agent.aclose()

    # Its state

    def adopt(self, state: ClientState) -> None:
        """Take the state that it has greeted with, or that another replica has saved."""
        if state != self.state:
            self.state = _joined(state, self.state) if self._unsaved else state
            self.agent.load(state.loaded)
            self.choose_search()

    def choose_search(self) -> None:
        is_chosen = self._dispatch or "tool_search.mode" in self._runtime.config.sources
        self.host_searches = self.host in _SEARCHING_HOSTS and not is_chosen

    def add(self, *, loaded: Iterable[str] = (), allowed: Iterable[str] = ()) -> None:
        """`save` must follow."""
        if self.kind != "anonymous":
            self.state = _joined(self.state, ClientState(loaded=tuple(loaded), allowed=tuple(allowed)))
            self._unsaved = True

    async def save(self, change: Callable[[ClientState], ClientState] | None = None) -> None:
        """Store what was added, and make a change. The row is then kept for `idle_seconds` more."""
        if not (self._unsaved or change):
            return
        own, self._unsaved = self.state, False
        edit = change or (lambda state: state)
        if self._table is None:
            self.adopt(edit(own))
            return

        def updated(stored: ClientState | None) -> Row[ClientState] | None:
            if stored is None and own.saved and self.has_session:  # it was ended on another replica
                return None
            state = replace(edit(_joined(stored or own, own)), saved=time.time())
            return Row(state, state.saved + self._runtime.config.gateway.idle_seconds)

        _, saved = await self._runtime.store.run(self._table.update, self.key, updated)
        self.adopt(saved or own)

    # Its tools

    def tools(self) -> tuple[Raw, bytes]:
        """The entries of `tools/list`, and their digest."""
        graph = self.agent.offered
        if self._listing is None or self._listing[0] is not graph:
            tools = (*graph.resident, *graph.found) if self.lists_found else graph.resident
            tokens = self._runtime.config.search.announce_tokens
            entries = encode([definition(tool, graph, tokens) for tool in tools])
            self._listing = graph, entries, hashlib.sha256(entries).digest()
            self._runtime.warm(graph)
        return Raw(self._listing[1]), self._listing[2]

    def announce(self) -> None:
        for stream in self.streams:
            stream.wake()


def _joined(state: ClientState, more: ClientState) -> ClientState:
    loaded, allowed = dict.fromkeys((*state.loaded, *more.loaded)), dict.fromkeys((*state.allowed, *more.allowed))
    return replace(state, loaded=tuple(loaded), allowed=tuple(allowed))
