"""Every agent of a session at once: its servers, its graph, and whom it can start. Lint, diff and the report use it.

A subagent assembles its tools afresh (R04), so an agent can have done for it what its own list forbids.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS, choose_role, find_definition
from capgraph.agents.graphs import NO_TOOLS, graph_of
from capgraph.agents.models import Models
from capgraph.agents.runtime import Runtime
from capgraph.assembly.servers import unavailable
from capgraph.config.load import Config
from capgraph.config.spelling import Corrections
from capgraph.core.actions import Action, Spawns
from capgraph.core.agents import MAIN, AgentDefinition, Launch, Role
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Decision, Mode, Rule
from capgraph.core.settings import Environment, ServerConfig
from capgraph.core.tools import Catalogue, ToolInfo
from capgraph.policy.comparison import Covering, entries
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.rules.names import ToolNames

if TYPE_CHECKING:
    from capgraph.mcp.pool import ServerPool

Owner = str | None
"""The agent whose inline servers these are. None is the session."""


class Delegation(Struct, frozen=True):
    """An agent that another can start, itself or through others."""

    path: tuple[str, ...]
    """The agents started, in order. The last is this one."""
    context: AgentContext
    gains: tuple[ToolInfo, ...]
    """The tools that it has and the first agent lacks, or has only within narrower limits."""


def servers_by_owner(config: Config) -> dict[Owner, tuple[ServerConfig, ...]]:
    return dict([(None, config.servers), *((name, agent.inline_servers) for name, agent in config.agents.items())])


def every_server(config: Config) -> list[ServerConfig]:
    return [server for servers in servers_by_owner(config).values() for server in servers]


def covering_for(config: Config, *others: Config) -> Covering:
    """Compares rules as they would work under `config`. They may also come from the `others`."""
    servers = [server for each in (config, *others) for server in every_server(each)]
    sandboxed = config.sandbox.enabled or any(server.sandbox for server in servers)
    return Covering(config.workspace, (server.name for server in servers), sandboxed=sandboxed)


@asynccontextmanager
async def inline_pools(runtime: Runtime) -> AsyncIterator[dict[str, "ServerPool"]]:
    """Each agent's own servers, once they have connected or failed."""
    async with AsyncExitStack() as stack:
        pools = {
            name: runtime.new_pool(agent.inline_servers, "agent-mcp", name)
            for name, agent in runtime.definitions.items()
            if agent.inline_servers
        }
        for pool in pools.values():
            stack.push_async_callback(pool.aclose)
            pool.start()
        await asyncio.gather(*(pool.ready() for pool in pools.values()))
        yield pools


class Reach:
    """Every server's tools as they once were, from which any agent's graph can be assembled after the servers stop."""

    def __init__(
        self,
        config: Config,
        environment: Environment,
        models: Models,
        catalogue: Catalogue,
        inline: Mapping[str, Catalogue],
        diagnostics: tuple[Diagnostic, ...],
    ) -> None:
        self.config = config
        self.definitions = {**BUILTIN_AGENTS, **config.agents}
        self.catalogue = catalogue
        self.inline = inline
        self.diagnostics = diagnostics
        self._environment = replace(environment, flags=config.flags, search=config.search, roles=config.roles)
        self._models = models
        self._corrections = Corrections(catalogue)
        self._delegating = Catalogue(tuple(tool for tool in catalogue.tools if tool.name == "Agent"))
        self._covering = covering_for(config)
        self._graphs: dict[tuple[object, ...], ToolGraph] = {}
        self._tools: dict[int, dict[str, ToolInfo]] = {}

    @classmethod
    async def of(cls, runtime: Runtime) -> "Reach":
        """For a runtime whose servers have connected. Inline servers are started, listed and stopped."""
        async with inline_pools(runtime) as pools:
            inline = {name: pool.catalogue for name, pool in pools.items()}
            diagnostics = (*runtime.diagnostics, *(found for pool in pools.values() for found in pool.diagnostics))
            return cls(runtime.config, runtime.environment, Models(runtime), runtime.catalogue, inline, diagnostics)

    def under(self, config: Config) -> "Reach":
        """The same tools, judged by another configuration."""
        if config is self.config:
            return self
        return Reach(config, self._environment, self._models, self.catalogue, self.inline, self.diagnostics)

    def agent(self, name: str | None, role: Role | None = None, mode: Mode | None = None) -> AgentContext:
        """Without a role, the one that the Agent tool would give it. `mode` is the main thread's."""
        definition, config = find_definition(self.definitions, name), self.config
        role = choose_role(definition, role, config.flags)
        top = definition if role in ("main", "fork") else MAIN
        main = AgentContext(
            policy=self._corrections.policy(config.policy),
            workspace=config.workspace,
            definition=self._corrections.definition(top),
            launch=Launch("main", mode or top.mode or config.mode, top.read_only),
            hooks=config.hooks,
            environment=self._environment,
            model=self._models.named(top.model),
            agent_types=self.definitions,
        )
        return main if role == "main" else self._child(main, definition, role)

    def agents(
        self, agent: str | None = None, role: Role | None = None, mode: Mode | None = None
    ) -> list[AgentContext]:
        """The main thread, the user's agents and the built-in ones. `role` is that of `agent`, or else of them all."""
        names = dict.fromkeys((*self.config.agents, *self.definitions))
        return [
            self.agent(None, None, mode),
            *(self.agent(name, role if agent in (None, name) else None, mode) for name in names),
        ]

    def unavailable(self, agent: AgentDefinition) -> str | None:
        return unavailable(agent, self.catalogue, self.inline.get(agent.name, NO_TOOLS))

    def graph(self, agent: AgentContext) -> ToolGraph:
        key = (
            *_identity(agent),
            id(agent.launch.parent),
        )  # the parent's graph is kept here too, so its id is not reused
        if key not in self._graphs:
            self._graphs[key] = graph_of(agent, self.catalogue, self.inline.get(agent.definition.name, NO_TOOLS))
        return self._graphs[key]

    def tools(self, agent: AgentContext) -> Mapping[str, ToolInfo]:
        """The tools that the agent sees, loaded or deferred, except those that are always refused."""
        graph = self.graph(agent)
        if id(graph) not in self._tools:
            self._tools[id(graph)] = _callable(graph)
        return self._tools[id(graph)]

    def delegations(self, agent: AgentContext) -> list[Delegation]:
        """Every agent that this one can reach, nearest first. An agent appears once for each role and mode."""
        found: dict[object, Delegation] = {}
        waiting = deque([Delegation((), agent, ())])
        deepest = self.config.limits.depth - (agent.role != "main")
        while waiting and len((parent := waiting.popleft()).path) < deepest:
            for child in self._children(parent.context):
                if (identity := _identity(child)) not in found:
                    gains = tuple(self._gains(agent, child))
                    found[identity] = Delegation((*parent.path, child.definition.name), child, gains)
                    waiting.append(found[identity])
        return list(found.values())

    def _children(self, parent: AgentContext) -> Iterator[AgentContext]:
        """Each agent that it can start. A fork reaches nothing new, and is left out."""
        # Most agents lack the Agent tool, and then need no whole graph.
        if tool := _callable(graph_of(parent, self._delegating)).get("Agent"):
            for name, definition in self.definitions.items():
                if not self.unavailable(definition) and judge(parent, tool, Spawns(name)).verdict != "deny":
                    yield self._child(parent, definition, parent.role_for(Spawns(name)))

    def _child(self, parent: AgentContext, definition: AgentDefinition, role: Role) -> AgentContext:
        model = self._models.named(None if role == "fork" else definition.model, parent=parent.model)
        return parent.child(self._corrections.definition(definition), role, model, graph=self.graph(parent))

    def _gains(self, agent: AgentContext, child: AgentContext) -> Iterator[ToolInfo]:
        """Wider limits on the Agent tool are left out: they show as further delegations."""
        ours, theirs, own = agent.definition, child.definition, self.tools(agent)
        refused = [entry for entry in entries(ours.disallowed, "disallowedTools") if entry.rule.argument is not None]
        binding = entries(theirs.disallowed, "disallowedTools") + entries(child.policy.deny, "deny") if refused else []
        lifted = ToolNames(entry.rule for entry in self._covering.uncovered(refused, binding))
        granted, granted_to_child = ToolNames(ours.tools or ()), ToolNames(theirs.tools or ())

        def is_freer(tool: ToolInfo) -> bool:
            limits = granted.matching(tool)
            if not limits or any(rule.argument is None for rule in limits):
                return False
            wanted = granted_to_child.matching(tool) or (Rule(tool.name, tool.name),)
            return bool(self._covering.uncovered(entries(wanted, "tools"), entries(limits, "tools")))

        for name, tool in self.tools(child).items():
            if name not in own or (name != "Agent" and (lifted.match(tool) or is_freer(tool))):
                yield tool


def judge(agent: AgentContext, tool: ToolInfo, *actions: Action) -> Decision:
    """The verdict on a call that would do these things, outside any sandbox."""
    arguments = next(({"subagent_type": each.agent_type} for each in actions if isinstance(each, Spawns)), {})
    return decide(PreparedCall(tool, arguments, actions), replace(agent, has_background_approver=True))


def _callable(graph: ToolGraph) -> dict[str, ToolInfo]:
    return {node.name: node.tool for node in graph.nodes if node.tool and node.state != "removed" and not node.refused}


def _identity(agent: AgentContext) -> tuple[object, ...]:
    launch = agent.launch  # the plain main thread has no source, and so differs from an agent that is named main
    return agent.definition.name, agent.definition.source, launch.role, launch.mode, launch.read_only
