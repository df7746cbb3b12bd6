"""One client: the agent that it acts as, the state that follows it between replicas, and its lists."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, Protocol

from msgspec import Raw, Struct
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.conversation import Conversation, Owner
from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.core.agents import AgentDefinition
from capgraph.core.facts import Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.json_values import as_dict, as_list
from capgraph.core.messages import ToolCall
from capgraph.core.ports import Tool
from capgraph.core.rules import Mode, Rule
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.executor.batch import CallOrder
from capgraph.executor.history import History, take_over
from capgraph.executor.prepare import unwrap
from capgraph.gateway.access import Grant
from capgraph.gateway.token_exchange import UserServers, without_credentials
from capgraph.gateway.tools import OfferedNames, list_entry
from capgraph.mcp.jsonrpc import encode
from capgraph.mcp.pool import ServerPool
from capgraph.mcp.protocol import LEGACY
from capgraph.mcp.server import PooledServer
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.store.backend import Row, Table

ClientKind = Literal["stdio", "session", "token", "anonymous"]
"""How a client is identified. `token` and `anonymous` clients have no session: they speak 2026-07-28 over HTTP."""

_HOSTS = {"claude-code": "claude", "codex-mcp-client": "codex", "gemini-cli-mcp-client": "gemini"}
"""Our name for each host, by the name that it gives in `clientInfo`."""
_SEARCHING_HOSTS = ("claude", "codex")
"""These hosts defer MCP tools themselves. They would defer our ToolSearch too, and then find nothing."""
_MAX_LINKS = 1_000


class CallScope(Protocol):
    """The part of a `ClientCall` that its client's actor reads while the call runs."""

    client: "Client"
    principal: Principal | None

    def tool_to_run(self, found: Tool | None) -> Tool | None:
        """`found` is the tool that the call's name resolved to."""


current_call: ContextVar[CallScope | None] = ContextVar("current_call", default=None)
"""A task that a call starts, such as a lazy server's, inherits this value. So compare `client` before using it."""


class NotificationStream(Protocol):
    def wake(self) -> None:
        """The client's lists may have changed."""

    async def resubscribe(self) -> None:
        """The resources that the client subscribes to may have changed."""


class ClientDefaults(Struct, frozen=True):
    """What is the same for all the clients of a gateway."""

    runtime: Runtime
    names: OfferedNames
    mode: Mode | None
    dispatch: bool
    """Found tools never join a client's list, and our search is used whatever the host."""


class ClientState(Struct, frozen=True, kw_only=True):
    """The part of a client that replicas share through the store."""

    version: str = LEGACY[-1]
    capabilities: Json = {}
    program: str | None = None
    loaded: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    subscriptions: tuple[str, ...] = ()
    saved: float = 0


class ClientActor(Actor):
    """A client's main thread. It resolves tools by their offered names, and keeps its remembered rules to itself."""

    def __init__(self, client: "Client", defaults: ClientDefaults, conversation: str) -> None:
        self._client, self._names, self._asked_mode, runtime = client, defaults.names, defaults.mode, defaults.runtime
        chosen = self._with_user_tokens(runtime.setup.definition(client.grant.agent))
        self._configured_mode = self._asked_mode or chosen.mode or runtime.config.mode
        owned = Conversation(runtime, conversation, Owner(client.grant.principal))
        super().__init__(owned, chosen, self._configured_mode, _with_dispatch(runtime.setup.models.named(chosen.model)))
        self._merged: tuple[Policy, tuple[str, ...], Policy] = runtime.config.policy, (), runtime.config.policy
        self._host_history: History | None = None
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
        """The host's history once its hook has named the conversation, and until then the client's own."""
        own = super().history if self.runtime.config.policy.uses_history else None  # the quicker test first
        return own and (self._host_history or own)

    async def join_host_conversation(self, tool: str, arguments: Json) -> None:
        """If the host's hook saw this call first, share labels and quotas with the conversation that the hook named."""
        store, own = self.runtime.store, super().history
        joined = await store.run(take_over, store, tool, arguments) if own else None
        if own and joined and not (self._host_history and self._host_history.conversation == joined):
            earlier = {} if self._host_history else await store.run(own.labels)
            self._host_history = History(store, joined)
            self._host_history.assume(earlier)

    @property
    def principal(self) -> Principal | None:
        """A call is judged by the claims of its own token, whatever the client has presented since."""
        call = current_call.get()
        return call.principal if call and call.client is self._client else self._client.grant.principal

    @property
    def shared_setup(self) -> Setup:
        user = self._client.user_servers
        shared = user.setup if user else self.runtime.servers.setup
        return shared.without_search if self._client.host_searches else shared

    @property
    def offered(self) -> ToolGraph:
        """The graph under the names that clients see. An anonymous client cannot load tools, so all count as loaded."""
        graph = self.graph
        if self._offered is None or self._offered[0] is not graph:
            is_anonymous = self._client.kind == "anonymous"
            self._offered = graph, self._names.graph(graph, super().resolve, all_loaded=is_anonymous)
        return self._offered[1]

    @property
    def pools(self) -> list[ServerPool]:
        """The agent's, the user's and the shared server pool, in the order in which a name is looked up."""
        user = self._client.user_servers
        return [pool for pool in (self.pool, user and user.pool, self.runtime.servers.pool) if pool]

    def server(self, name: str) -> PooledServer | None:
        found = (pool.server(name) for pool in self.pools)
        return next((server for server in found if server and server.status.state == "connected"), None)

    def can_call(self, name: str) -> bool:
        """Whether a server's tool of this name can be called now."""
        node = self.offered.by_name.get(name)
        return bool(node and node.state != "removed" and node.tool and node.tool.server)

    def unwrapped(self, call: ToolCall, graph: ToolGraph) -> ToolCall:
        """Unwrap a CallTool. Refusals quote a tool's usual name, so accept that as well as its offered name."""
        meant = unwrap(call, graph)
        if meant.name not in graph.by_name and (name := self._names.offered_name(meant.name)) in graph.by_name:
            return replace(meant, name=name)
        return meant

    def resolve(self, name: str) -> Tool | None:
        tool, call = super().resolve(self._names.usual_name(name)), current_call.get()
        return call.tool_to_run(tool) if call and call.client is self._client else tool

    def load(self, names: Iterable[str]) -> None:
        if self._client.kind != "anonymous":
            super().load(map(self._names.usual_name, names))

    def remember(self, rules: Sequence[Rule]) -> None:
        self._client.add(allowed=[rule.text for rule in rules])

    def reconfigure(self) -> None:
        """Take the agent's definition, model, mode and inline servers from the configuration now in force."""
        runtime = self.runtime
        self.definition = chosen = self._with_user_tokens(runtime.setup.definition(self._client.grant.agent))
        self.model = _with_dispatch(runtime.setup.models.named(chosen.model))
        if (mode := self._asked_mode or chosen.mode or runtime.config.mode) != self._configured_mode:
            self._configured_mode = mode
            self.switch_mode(mode)
        if self.pool:
            runtime.servers.configure(self.pool, chosen.inline_servers, chosen.name)
        elif chosen.inline_servers and self.is_open:
            self.pool = runtime.servers.new_pool(chosen.inline_servers, chosen.name)
        if self.pool:
            self.pool.start()

    def _with_user_tokens(self, agent: AgentDefinition) -> AgentDefinition:
        if self._client.kind == "stdio" or not any(server.oauth.exchange for server in agent.inline_servers):
            return agent
        user = self._client.user_servers
        own = user.with_token if user else without_credentials
        servers = (own(server) if server.oauth.exchange else server for server in agent.inline_servers)
        return replace(agent, inline_servers=tuple(servers))


def _with_dispatch(model: Model) -> Model:
    """Defer through CallTool, since no host says whether or when its model will see a changed tool list."""
    if model.abilities.deferral == "none":
        return model
    return replace(model, abilities=replace(model.abilities, deferral="dispatch"))


class Client:
    def __init__(
        self,
        key: str,
        kind: ClientKind,
        conversation: str,
        grant: Grant,
        defaults: ClientDefaults,
        user_servers: UserServers | None,
        states: Table[ClientState] | None,
    ) -> None:
        """`states` is the shared store's table, of which `state` caches one row. None keeps the state in memory."""
        self.key, self.kind, self.grant, self.user_servers = key, kind, grant, user_servers
        self._runtime, self._dispatch, self._states = defaults.runtime, defaults.dispatch, states
        self.state = ClientState()
        self.has_session = kind in ("stdio", "session")
        self.lists_found = self.has_session and not defaults.dispatch
        """Tools that a search finds join its `tools/list`."""
        self.host_searches = False
        """The host defers tools itself, so the client gets the plain list."""
        self.holders = key, grant.owner if grant.principal else None
        """The keys under which a `Limit` counts this client's requests: the client's, and its principal's."""
        self.call_order = CallOrder()
        """Orders its calls of built-ins, which share a working folder and files."""
        self.arrivals = asyncio.Lock()
        """A FIFO lock that keeps calls in arrival order while they wait for the servers to start."""
        self.searching = asyncio.Lock()
        """Held during a ToolSearch, so that a call sent right after the search finds its tool loaded."""
        self.requests: set[asyncio.Task[Any]] = set()
        self.streams: list[NotificationStream] = []
        self.approval_ids: dict[str, None] = {}
        """The ids of its latest approvals, oldest first."""
        self.links: dict[str, str] = {}
        """The server whose result linked to each URI."""
        self.known_lists: dict[str, bytes] = {}
        """For tools, resources and prompts: a digest of the list that the client last fetched or was notified of."""
        self.last_used = self.renewed = time.monotonic()
        """`renewed` is when its conversation was last extended in the store."""
        self._unsaved = False
        self._opening: asyncio.Task[None] | None = None
        self._listing: tuple[ToolGraph, bytes, bytes] | None = None
        self.agent = ClientActor(self, defaults, conversation)

    def topic(self, subject: Literal["state", "cancel", "answer"], id: object = None) -> str:
        """The pub/sub topic for changes to its state, or for the cancellation of or the answer to one request."""
        return f"{self.key}:state" if subject == "state" else f"{self.key}:{subject}:{id!r}"

    @property
    def may_remember(self) -> bool:
        return self.kind != "anonymous" and not self._runtime.config.managed_rules_only

    @property
    def host(self) -> str | None:
        program = self.state.program
        return program and _HOSTS.get(program, program)

    @property
    def approval_scope(self) -> str | None:
        """A host starts a new gateway for each run, so an approval must outlive this process's conversation."""
        return f"stdio {self.agent.definition.name} {self.state.program}" if self.kind == "stdio" else None

    @property
    def is_open(self) -> bool:
        return self._opening is not None and self._opening.done()

    async def ready(self) -> None:
        """Wait for the agent's inline servers. Raises `CapgraphError` while a server that it requires is missing."""
        agent = self.agent
        if self._opening is None:
            self._opening = asyncio.create_task(agent.open(require=False))
        if not self._opening.done():
            await asyncio.shield(self._opening)
        if required := agent.definition.required_servers:
            await asyncio.gather(*(pool.ready(required) for pool in agent.pools))
            agent.setup.require_available(agent.definition)

    def touch(self, grant: Grant) -> None:
        """Note a request, which may bear a refreshed token."""
        self.grant, self.last_used = grant, time.monotonic()
        if self.user_servers:
            self.user_servers.update_grant(grant)

    def track(self, task: asyncio.Task[Any]) -> None:
        """Count the client as busy until the task ends, and cancel the task if the client is dismissed."""
        self.requests.add(task)
        task.add_done_callback(self.requests.discard)

    async def aclose(self) -> None:
        tasks = [*self.requests, *filter(None, [self._opening])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.agent.aclose()

    # Its state

    def adopt(self, state: ClientState) -> None:
        """Replace the state, whether this replica or another changed it. Unsaved additions are kept."""
        if state != self.state:
            self.state = _joined(state, self.state) if self._unsaved else state
            self.agent.load(state.loaded)
            self.choose_search()

    def choose_search(self) -> None:
        is_chosen = self._dispatch or "tool_search.mode" in self._runtime.config.sources
        self.host_searches = self.host in _SEARCHING_HOSTS and not is_chosen

    def add(self, *, loaded: Iterable[str] = (), allowed: Iterable[str] = ()) -> None:
        """Add loaded tools or remembered rules to the state. `save` must follow."""
        if self.kind != "anonymous":
            self.state = _joined(self.state, ClientState(loaded=tuple(loaded), allowed=tuple(allowed)))
            self._unsaved = True

    async def save(self, change: Callable[[ClientState], ClientState] | None = None) -> None:
        """Store the unsaved additions, and apply `change`. This also keeps the row for `idle_seconds` more."""
        if not (self._unsaved or change):
            return
        own, self._unsaved = self.state, False
        edit = change or (lambda state: state)
        if self._states is None:
            self.adopt(edit(own))
            return

        def updated(stored: ClientState | None) -> Row[ClientState] | None:
            if stored is None and own.saved and self.has_session:  # the session was ended on another replica
                return None
            state = replace(edit(_joined(stored or own, own)), saved=time.time())
            return Row(state, state.saved + self._runtime.config.gateway.idle_seconds)

        _, saved = await self._runtime.store.run(self._states.update, self.key, updated)
        self.adopt(saved or own)

    # Its lists

    def tools(self) -> tuple[Raw, bytes]:
        """The entries of `tools/list`, and their digest."""
        graph = self.agent.offered
        if self._listing is None or self._listing[0] is not graph:
            tools = (*graph.resident, *graph.found) if self.lists_found else graph.resident
            tokens = self._runtime.config.search.announce_tokens
            entries = encode([list_entry(tool, graph, tokens) for tool in tools])
            self._listing = graph, entries, hashlib.sha256(entries).digest()
            self._runtime.warm(graph)
        return Raw(self._listing[1]), self._listing[2]

    def note_list(self, feature: str, digest: bytes) -> bool:
        """Record that the client knows this version of a list. Returns whether it knew a different version."""
        known, self.known_lists[feature] = self.known_lists.get(feature, digest), digest
        return known != digest

    def wake_streams(self) -> None:
        for stream in self.streams:
            stream.wake()

    def note_links(self, server: str, result: Json) -> None:
        """Remember which server a tool result's links came from, so that reading one goes back to that server."""
        for block in map(as_dict, as_list(result.get("content"))):
            if block.get("type") == "resource_link" and isinstance(uri := block.get("uri"), str):
                self.links[uri] = server
                if len(self.links) > _MAX_LINKS:
                    del self.links[next(iter(self.links))]


def _joined(state: ClientState, more: ClientState) -> ClientState:
    loaded, allowed = dict.fromkeys((*state.loaded, *more.loaded)), dict.fromkeys((*state.allowed, *more.allowed))
    return replace(state, loaded=tuple(loaded), allowed=tuple(allowed))
