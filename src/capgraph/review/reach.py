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

from capgraph.agents.actor import Actor, actor_for
from capgraph.agents.graphs import NO_TOOLS
from capgraph.agents.runtime import Runtime
from capgraph.assembly.assemble import assemble
from capgraph.assembly.availability import unavailable
from capgraph.config.load import Config
from capgraph.core.actions import Action, Spawns
from capgraph.core.agents import AgentDefinition, Role
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Decision, Mode, Rule
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Catalogue, ToolInfo
from capgraph.policy.conditions import policy_for_visibility
from capgraph.policy.covering import Covering, entries
from capgraph.policy.decide import decide
from capgraph.policy.names import ToolNames

if TYPE_CHECKING:
    from capgraph.mcp.pool import ServerPool

Owner = str | None
"""The agent whose inline servers these are. None is the session."""


class Delegation(Struct, frozen=True):
    """An agent that another can start, itself or through others."""

    path: tuple[str, ...]
    """The agents started, in order. The last is this one."""
    actor: Actor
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
    """A snapshot of every server's tools, from which any agent's graph can be assembled after the servers stop."""

    def __init__(self, runtime: Runtime, pools: Mapping[str, "ServerPool"]) -> None:
        self.runtime = runtime
        self.catalogue = runtime.catalogue
        self.inline = {name: pool.catalogue for name, pool in pools.items()}
        of_pools = (found for pool in pools.values() for found in pool.diagnostics)
        self.diagnostics: tuple[Diagnostic, ...] = (*runtime.diagnostics, *of_pools)
        self._delegating = Catalogue(tuple(tool for tool in self.catalogue.tools if tool.name == "Agent"))
        self._covering = covering_for(runtime.config)
        self._graphs: dict[tuple[object, ...], ToolGraph] = {}
        self._tools: dict[int, dict[str, ToolInfo]] = {}

    @classmethod
    async def of(cls, runtime: Runtime) -> "Reach":
        """For a runtime whose servers have connected. Inline servers are started, listed and stopped."""
        async with inline_pools(runtime) as pools:
            return cls(runtime, pools)

    def agents(self, agent: str | None = None, role: Role | None = None, mode: Mode | None = None) -> list[Actor]:
        """The main thread, the user's agents and the built-in ones, each in the role that the Agent tool would give it.

        `role` changes that of `agent`, or without one, of them all.
        """
        names = dict.fromkeys((*self.runtime.config.agents, *self.runtime.definitions))
        others = (actor_for(self.runtime, name, role if agent in (None, name) else None, mode) for name in names)
        return [actor_for(self.runtime, None, None, mode), *others]

    def unavailable(self, agent: AgentDefinition) -> str | None:
        return unavailable(agent, self.catalogue, self.inline.get(agent.name, NO_TOOLS))

    def graph(self, actor: Actor) -> ToolGraph:
        key = tuple(_identity(each) for each in (actor.lineage() if actor.launch.parent else [actor]))
        if key not in self._graphs:
            self._graphs[key] = _assembled(actor, self.catalogue, self.inline.get(actor.definition.name, NO_TOOLS))
        return self._graphs[key]

    def tools(self, actor: Actor) -> Mapping[str, ToolInfo]:
        """The tools that the agent sees, loaded or deferred, except those that are always refused."""
        graph = self.graph(actor)
        if id(graph) not in self._tools:
            self._tools[id(graph)] = _callable(graph)
        return self._tools[id(graph)]

    def _children(self, actor: Actor) -> Iterator[Actor]:
        """Each agent that it can start. A fork reaches nothing new, and is left out."""
        lineage = list(actor.lineage())
        tool = _callable(_assembled(actor, self._delegating)).get("Agent")  # most lack it, and then need no whole graph
        if tool is None or len(lineage) > actor.runtime.config.limits.depth:
            return
        for name, agent in actor.runtime.definitions.items():
            if agent.background and any(each.detached for each in lineage):  # R26
                continue
            if not self.unavailable(agent) and judge(actor, tool, Spawns(name)).verdict != "deny":
                yield actor.child(agent, "background" if agent.background else "subagent", graph=self.graph(actor))

    def delegations(self, actor: Actor) -> list[Delegation]:
        """Every agent that `actor` can reach, nearest first. An agent appears once for each role and mode."""
        found: dict[object, Delegation] = {}
        waiting = deque([Delegation((), actor, ())])
        while waiting:
            parent = waiting.popleft()
            for child in self._children(parent.actor):
                if (identity := _identity(child)) not in found:
                    gains = tuple(self._gains(actor, child))
                    found[identity] = Delegation((*parent.path, child.definition.name), child, gains)
                    waiting.append(found[identity])
        return list(found.values())

    def _gains(self, actor: Actor, child: Actor) -> Iterator[ToolInfo]:
        """Wider limits on the Agent tool are left out: they show as further delegations."""
        ours, theirs, own = actor.definition, child.definition, self.tools(actor)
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


def availability(actor: Actor) -> dict[str, str | None]:
    """Why each agent type is unavailable, or None. Only this agent's inline servers are running."""
    runtime = actor.runtime
    running = None if actor.role == "fork" else actor.definition
    return {
        name: unavailable(definition, runtime.catalogue, actor.own if definition is running else None)
        for name, definition in runtime.definitions.items()
    }


def judge(actor: Actor, tool: ToolInfo, *actions: Action) -> Decision:
    """The verdict on a call that would do these things, outside any sandbox."""
    arguments = next(({"subagent_type": each.agent_type} for each in actions if isinstance(each, Spawns)), {})
    return decide(PreparedCall(tool, arguments, actions), replace(actor.context, has_background_approver=True))


def _assembled(actor: Actor, catalogue: Catalogue, own: Catalogue = NO_TOOLS) -> ToolGraph:
    environment = replace(actor.runtime.environment, abilities=actor.model.abilities)
    return assemble(
        catalogue, environment, policy_for_visibility(actor.context), actor.definition, actor.launch, own=own
    )


def _callable(graph: ToolGraph) -> dict[str, ToolInfo]:
    return {node.name: node.tool for node in graph.nodes if node.tool and node.state != "removed" and not node.refused}


def _identity(actor: Actor) -> tuple[object, ...]:
    launch = actor.launch  # the plain main thread has no source, and so differs from an agent that is named main
    return actor.definition.name, actor.definition.source, launch.role, launch.mode, launch.read_only
