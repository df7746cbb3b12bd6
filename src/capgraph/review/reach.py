"""Every agent of a session at once: its graph, and the agents that it can start. Lint, diff and the report use this.

A subagent assembles its tools afresh (R04), so by delegating an agent can reach tools that its own list leaves out.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.setup import Setup, graph_of
from capgraph.config.load import Config
from capgraph.core.actions import Action, Spawns
from capgraph.core.agents import Role
from capgraph.core.calls import PreparedCall
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Mode, Rule, Verdict
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Catalogue, ToolInfo
from capgraph.policy.comparison import Covering, entries
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.rules.names import ToolNames

Owner = str | None
"""Whose servers these are: the name of an agent for its inline servers, or None for the session's."""


class Delegation(Struct, frozen=True):
    """An agent that another can start, directly or through other agents."""

    path: tuple[str, ...]
    """The chain of agents that are started, ending with the agent reached."""
    context: AgentContext
    gains: tuple[ToolInfo, ...]
    """The tools that this agent has and the starting agent lacks, or has only within narrower limits."""


def servers_by_owner(config: Config) -> dict[Owner, tuple[ServerConfig, ...]]:
    return dict([(None, config.servers), *((name, agent.inline_servers) for name, agent in config.agents.items())])


def every_server(config: Config) -> list[ServerConfig]:
    return [server for servers in servers_by_owner(config).values() for server in servers]


def with_inline(setup: Setup, *agents: str) -> Catalogue:
    """The session's tools and servers, and those of these agents' inline servers."""
    parts = [setup.catalogue, *(setup.inline[name].catalogue for name in agents if name in setup.inline)]
    tools = tuple(tool for part in parts for tool in part.tools)
    return Catalogue(tools, tuple(server for part in parts for server in part.servers))


def covering_for(config: Config, *others: Config) -> Covering:
    """Compares rules as they would work under `config`. The rules may also name the servers of the `others`."""
    servers = [server for each in (config, *others) for server in every_server(each)]
    sandboxed = config.sandbox.enabled or any(server.sandbox for server in servers)
    return Covering(config.workspace, (server.name for server in servers), sandboxed=sandboxed)


class Reach:
    """A `Setup` with every agent's graph cached. It needs no running server."""

    def __init__(self, setup: Setup) -> None:
        """The setup must have every agent's inline servers listed."""
        self.setup = setup
        self.config = setup.config
        self._agent_tool = Catalogue(tuple(tool for tool in setup.catalogue.tools if tool.name == "Agent"))
        self._covering = covering_for(setup.config)
        self._graphs: dict[Hashable, tuple[ToolGraph, dict[str, ToolInfo], AgentContext]] = {}

    def agents(
        self, agent: str | None = None, role: Role | None = None, mode: Mode | None = None
    ) -> list[AgentContext]:
        """The main thread and every defined agent. `role` applies to `agent`, or to all if no agent is named."""
        names = dict.fromkeys((*self.config.agents, *self.setup.definitions))
        named = (self.setup.agent(name, role if agent in (None, name) else None, mode) for name in names)
        return [self.setup.agent(mode=mode), *named]

    def graph(self, agent: AgentContext) -> ToolGraph:
        return self._assembled(agent)[0]

    def tools(self, agent: AgentContext) -> Mapping[str, ToolInfo]:
        """The tools that the agent sees, loaded or deferred, except those that are always refused."""
        return self._assembled(agent)[1]

    def _assembled(self, agent: AgentContext) -> tuple[ToolGraph, dict[str, ToolInfo], AgentContext]:
        """The key holds the `id()` of the parent's graph, so the context is kept to stop that id being reused."""
        key = _identity(agent), id(agent.launch.parent)
        if key not in self._graphs:
            graph = graph_of(agent, self.setup.catalogue, self.setup.inline_of(agent.definition).catalogue)
            self._graphs[key] = graph, _callable(graph), agent
        return self._graphs[key]

    def delegations(self, agent: AgentContext) -> list[Delegation]:
        """Every agent that this one can reach, nearest first. An agent appears once for each role and mode."""
        found: dict[Hashable, Delegation] = {}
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
        """Each agent that the parent can start. A fork reaches nothing new, and is left out."""
        # Most agents lack the Agent tool, so assemble that tool alone before a whole graph.
        if tool := _callable(graph_of(parent, self._agent_tool)).get("Agent"):
            for name, definition in self.setup.definitions.items():
                if not self.setup.unavailable(definition) and verdict_on(parent, tool, Spawns(name)) != "deny":
                    yield self.setup.child(parent, definition, parent.role_for(Spawns(name)), graph=self.graph(parent))

    def _gains(self, agent: AgentContext, child: AgentContext) -> Iterator[ToolInfo]:
        """Wider limits on the Agent tool are left out: they show as further delegations."""
        ours, theirs, own = agent.definition, child.definition, self.tools(agent)
        refused = [entry for entry in entries(ours.disallowed, "disallowedTools") if entry.rule.argument is not None]
        binding = entries(theirs.disallowed, "disallowedTools") + entries(child.policy.deny, "deny") if refused else []
        lifted = ToolNames(entry.rule for entry in self._covering.uncovered(refused, binding))
        granted, granted_to_child = ToolNames(ours.tools or ()), ToolNames(theirs.tools or ())

        def has_wider_limits(tool: ToolInfo) -> bool:
            limits = granted.matching(tool)
            if not limits or any(rule.argument is None for rule in limits):
                return False
            wanted = granted_to_child.matching(tool) or (Rule(tool.name, tool.name),)
            return bool(self._covering.uncovered(entries(wanted, "tools"), entries(limits, "tools")))

        for name, tool in self.tools(child).items():
            if name not in own or (name != "Agent" and (lifted.match(tool) or has_wider_limits(tool))):
                yield tool


def verdict_on(agent: AgentContext, tool: ToolInfo, *actions: Action) -> Verdict:
    """The verdict on a call with these actions, outside any sandbox and with someone there to ask."""
    arguments = next(({"subagent_type": each.agent_type} for each in actions if isinstance(each, Spawns)), {})
    return decide(PreparedCall(tool, arguments, actions), replace(agent, has_background_approver=True)).verdict


def _callable(graph: ToolGraph) -> dict[str, ToolInfo]:
    return {node.name: node.tool for node in graph.nodes if node.tool and node.state != "removed" and not node.refused}


def _identity(agent: AgentContext) -> tuple[object, ...]:
    launch = agent.launch  # the plain main thread has no source, and so differs from an agent that is named main
    return agent.definition.name, agent.definition.source, launch.role, launch.mode, launch.read_only
