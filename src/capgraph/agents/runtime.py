"""What the agents of one session share: configuration, tools, connections and the executor."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS, find_definition
from capgraph.agents.graphs import NO_TOOLS, SharedGraphs
from capgraph.agents.services import Services
from capgraph.assembly.servers import unoffered
from capgraph.config.spelling import Corrections
from capgraph.config.trust import remember
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.core.events import Event
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Approver, Elicitor, Sandbox, Tool, User
from capgraph.core.rules import Rule
from capgraph.core.settings import Environment, ServerConfig
from capgraph.core.tools import BUILTIN_NAMES, SEARCH_TOOL, Catalogue, Origin
from capgraph.core.workspace import Workspace
from capgraph.policy.conditional_rules import policy_for_sandbox
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.system.folders import project_folder
from capgraph.tools.builtins import ToolSearch

if TYPE_CHECKING:
    from capgraph.config.load import Config
    from capgraph.config.snapshot import Snapshot
    from capgraph.executor.audit import AuditLog
    from capgraph.executor.executor import Executor
    from capgraph.mcp.pool import ServerPool
    from capgraph.store.store import Store
    from capgraph.undo.checkpoints import Checkpoints

_PARALLEL_CALLS = 32
_RELIST_GRACE_SECONDS = 30
"""Many servers say that their list is stale at once, and fetching it on every turn would cost more than it finds."""


class _Closeable(Protocol):
    async def aclose(self) -> None: ...


class Runtime:
    """Nothing is started or imported before it is needed, so that `check` and `hook` stay quick."""

    def __init__(
        self,
        config: Config,
        environment: Environment,
        spawn: Callable[..., Awaitable[ToolResult]],
        *,
        offline: bool = False,
        snapshot: Snapshot | None = None,
    ) -> None:
        """A `snapshot` takes the place of the configured file."""
        self.id = os.urandom(6).hex()
        self.config = config
        self.environment = environment
        self.spawn = spawn
        self.approver: Approver | None = None
        self.background_approver: Approver | None = None
        self.user: User | None = None
        self.elicitor: Elicitor | None = None
        self.tools: dict[str, Tool] = {}
        self.actors: dict[_Closeable, None] = {}
        """The open agents, oldest first."""
        self.graphs = SharedGraphs()
        self.services = Services()
        self.watchers: list[Callable[[], None]] = []
        """Called when a server's state or tools change."""
        self.listeners: list[Callable[[Event], None]] = []
        """They get the events of every agent."""
        self._snapshot_faults: tuple[Diagnostic, ...] = ()
        self.closed = False
        self._offline = offline
        self._given_snapshot = snapshot
        self._remembered: dict[str, tuple[Rule, ...]] = {}
        self._corrections = Corrections(NO_TOOLS)
        self._catalogue: tuple[Catalogue, Catalogue] | None = None

    def set_responders(
        self,
        *,
        approver: Approver | None = None,
        background_approver: Approver | None = None,
        user: User | None = None,
        elicitor: Elicitor | None = None,
    ) -> None:
        """Say who answers the agents' questions."""
        self.approver, self.background_approver = approver, background_approver
        self.user, self.elicitor = user, elicitor

    @property
    def has_builtins(self) -> bool:
        return "Read" in self.tools

    def offer(self, tools: Iterable[Tool]) -> None:
        for tool in tools:
            if self.tools.setdefault(tool.info.name, tool) is not tool:
                raise CapgraphError(f"Two tools are named {tool.info.name}. Rename one with @tool(name=...).")
        self._catalogue = None

    @property
    def catalogue(self) -> Catalogue:
        """The built-ins and what the session's servers offer now (R03)."""
        served = self.pool.catalogue if self.pool else NO_TOOLS
        if self._catalogue is None or self._catalogue[0] is not served:
            tools = (*(tool.info for tool in self.tools.values()), *served.tools)
            self._catalogue = served, Catalogue(tools, served.servers)
        return self._catalogue[1]

    @property
    def corrections(self) -> Corrections:
        if self._corrections.catalogue is not (catalogue := self.catalogue):
            self._corrections = Corrections(catalogue)
        return self._corrections

    @cached_property
    def definitions(self) -> Mapping[str, AgentDefinition]:
        return {**BUILTIN_AGENTS, **self.config.agents}

    def definition(self, name: str | None) -> AgentDefinition:
        return find_definition(self.definitions, name)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        policy, pool = self.config.policy, self.pool
        of_servers = (*pool.diagnostics, *unoffered((*policy.deny, *policy.ask), pool.catalogue)) if pool else ()
        return (*self.config.diagnostics, *self._snapshot_faults, *of_servers)

    def remember(self, rules: Sequence[Rule], principal: str | None) -> None:
        """Allow these from now on, in this session and later ones: for one principal, or else for the project."""
        if principal is None:
            remember(self.config.workspace.root, rules)
            self.config = replace(self.config, policy=self.config.policy | Policy(allow=rules))
            return
        self.store.remembered.add(principal, [rule.text for rule in rules])
        self.recall(principal)

    def recall(self, principal: str) -> None:
        """Read a principal's remembered approvals from the store, where another worker may have added to them."""
        if texts := self.store.remembered.of(principal):
            self._remembered[principal] = tuple(map(parse_rule, texts))
        else:
            self._remembered.pop(principal, None)

    def remembered(self, principal: str) -> tuple[Rule, ...]:
        return self._remembered.get(principal, ())

    def reconfigure(self, config: Config) -> None:
        """Go by an edited configuration from the next decision on. Servers that it adds or changes wait for `start`."""
        self.config = config
        self.environment = replace(self.environment, flags=config.flags, search=config.search, roles=config.roles)
        self._forget("snapshot")
        self._forget("definitions")
        self._snapshot_faults = ()
        if pool := self._if_made("pool"):
            pool.configure(config.servers, self.snapshot.of(None), self.snapshot.items_of(None))
        else:
            self._forget("pool")

    def use_environment(self, environment: Environment) -> None:
        self.environment = environment

    def _if_made(self, part: str) -> Any:
        """A cached property's value, or None where reading it would make one."""
        return vars(self).get(part)

    def _forget(self, part: str) -> None:
        vars(self).pop(part, None)

    @cached_property
    def store(self) -> Store:
        from capgraph.store.store import Store

        return Store(self.config.workspace.root, self.config.store_url, self.config.store.prefix)

    @cached_property
    def audit(self) -> AuditLog | None:
        from capgraph.executor.audit import AuditLog

        return AuditLog(project_folder(self.config.workspace.root, "audit.jsonl")) if self.config.audit else None

    @cached_property
    def executor(self) -> Executor:
        from capgraph.executor.executor import CallServices, Executor

        services = CallServices(self.id, self.audit, self.store, self.config.limits.approval_seconds, self.checkpoints)
        parallel = max(_PARALLEL_CALLS, self.config.limits.live_agents)  # each foreground agent is one call
        return Executor(services, parallel=parallel)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        from capgraph.undo.checkpoints import Checkpoints

        return Checkpoints(self.config.workspace.root, self.config.workspace.home)

    @cached_property
    def snapshot(self) -> Snapshot:
        """Offline, one that cannot be read is fatal. Else it counts as empty, so a pinned server offers nothing."""
        from capgraph.config.snapshot import Snapshot, read_snapshot

        if self._given_snapshot is not None:
            return self._given_snapshot
        try:
            return read_snapshot(self.config.snapshot) if self.config.snapshot else Snapshot()
        except ConfigError as error:
            if self._offline:
                raise
            self._snapshot_faults = tuple(replace(fault, level="warning") for fault in error.diagnostics)
            return Snapshot()

    @cached_property
    def pool(self) -> ServerPool | None:
        return self.new_pool(self.config.servers, "mcp") if self.config.servers else None

    def new_pool(self, servers: Sequence[ServerConfig], origin: Origin, agent: str = "") -> ServerPool:
        """`agent` names the one whose inline servers these are."""
        from capgraph.mcp.pool import ServerPool

        shared = [tool.name for tool in self.catalogue.tools] if origin == "agent-mcp" else []
        owner = agent if origin == "agent-mcp" else None
        return ServerPool(
            servers,
            origin=origin,
            taken={*BUILTIN_NAMES, *self.tools, *shared},
            recorded=self.snapshot.of(owner),
            recorded_items=self.snapshot.items_of(owner),
            offline=self._offline,
            sandbox=lambda: self.sandbox(self._servers_policy, MAIN, read_only=False),
            on_change=self._changed,
        )

    @property
    def _servers_policy(self) -> Policy:
        return policy_for_sandbox(AgentContext(policy=self.config.policy, workspace=self.config.workspace))

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    def sandbox(
        self,
        policy: Policy,
        agent: AgentDefinition,
        *,
        read_only: bool,
        principal: str | None = None,
        workspace: Workspace | None = None,
    ) -> Sandbox:
        host = self.services.sandbox_host(self.config.sandbox, self.config.workspace)
        return host.sandbox(policy, agent=agent, read_only=read_only, principal=principal, workspace=workspace)

    def warm(self, graph: ToolGraph) -> None:
        """Have the graph's deferred tools indexed, and expired tool lists fetched again, while the model thinks."""
        if self.pool:
            self.pool.refresh(["tools"], grace=_RELIST_GRACE_SECONDS)
        if isinstance(search := self.tools.get(SEARCH_TOOL), ToolSearch):
            search.warm(graph)

    def start(self, only: Collection[str] | None = None) -> None:
        """Begin connecting to the session's servers, and return at once."""
        if self.pool:
            self.pool.start(only)

    async def ready(self, names: Collection[str] | None = None) -> None:
        if self.pool:
            await self.pool.ready(names)

    async def aclose(self) -> None:
        """End the agents first and what they use after them. One step's failure skips no other."""
        from contextlib import AsyncExitStack

        self.closed = True
        async with AsyncExitStack() as stack:
            for part in filter(None, map(self._if_made, ("store", "audit", "checkpoints"))):
                stack.callback(part.close)
            for part in (*self.services, self._if_made("pool"), *self.tools.values()):
                if close := getattr(part, "aclose", None):
                    stack.push_async_callback(close)
            for actor in self.actors:
                stack.push_async_callback(actor.aclose)
