"""Who can delegate to whom, and what that reaches.

A subagent assembles its tools afresh (R04), so an agent can have done for it what its own list forbids.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.runtime import NO_TOOLS, Runtime
from capgraph.assembly.assemble import assemble
from capgraph.assembly.availability import unavailable
from capgraph.core.actions import Action, Spawns
from capgraph.core.agents import AgentDefinition
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Decision
from capgraph.core.tools import Catalogue, ToolInfo
from capgraph.policy.decide import decide


class Delegation(Struct, frozen=True):
    """An agent that another can start, itself or through others."""

    path: tuple[str, ...]
    """The agents started, in order. The last is this one."""
    actor: Actor
    gains: tuple[ToolInfo, ...]
    """What it sees, and the first agent does not."""


async def inline_catalogues(runtime: Runtime) -> dict[str, Catalogue]:
    """What each agent's own servers offer. They run only for as long as it takes to ask."""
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
        return {name: pool.catalogue for name, pool in pools.items()}


class Reach:
    """Answers for any actor, opened or not, from the catalogues that it is given."""

    def __init__(self, catalogue: Catalogue, inline: Mapping[str, Catalogue]) -> None:
        self.catalogue = catalogue
        self.inline = inline
        self._graphs: dict[tuple[object, ...], ToolGraph] = {}

    @classmethod
    async def of(cls, runtime: Runtime) -> "Reach":
        """For a runtime whose servers have connected."""
        return cls(runtime.catalogue, await inline_catalogues(runtime))

    def is_available(self, agent: AgentDefinition) -> bool:
        return not unavailable(agent, self.catalogue, self.inline.get(agent.name, NO_TOOLS))

    def graph(self, actor: Actor) -> ToolGraph:
        key = tuple(_standing(each) for each in (actor.lineage() if actor.launch.parent else [actor]))
        if key not in self._graphs:
            environment = replace(actor.runtime.environment, abilities=actor.model.abilities)
            own = self.inline.get(actor.definition.name, NO_TOOLS)
            self._graphs[key] = assemble(
                self.catalogue, environment, actor.policy, actor.definition, actor.launch, own=own
            )
        return self._graphs[key]

    def tools(self, actor: Actor) -> dict[str, ToolInfo]:
        """Those that it sees, loaded or deferred, less any that is always refused."""
        nodes = self.graph(actor).nodes
        return {node.name: node.tool for node in nodes if node.tool and node.state != "removed" and not node.refused}

    def children(self, actor: Actor) -> Iterator[Actor]:
        """Each agent that it can start. A fork reaches nothing new, and is left out."""
        lineage = list(actor.lineage())
        tool = self.tools(actor).get("Agent")
        if tool is None or len(lineage) > actor.runtime.config.limits.depth:
            return
        for name, agent in actor.runtime.definitions.items():
            if agent.background and any(each.detached for each in lineage):  # R26
                continue
            if self.is_available(agent) and judge(actor, tool, Spawns(name)).verdict != "deny":
                yield actor.child(agent, "background" if agent.background else "subagent", graph=self.graph(actor))

    def delegations(self, actor: Actor) -> list[Delegation]:
        """Every agent within its reach, nearest first. One that a longer path leaves freer is given again."""
        own = self.tools(actor)
        found: dict[object, Delegation] = {}
        waiting = deque([Delegation((), actor, ())])
        while waiting:
            parent = waiting.popleft()
            for child in self.children(parent.actor):
                if (standing := _standing(child)) not in found:
                    gains = tuple(tool for name, tool in self.tools(child).items() if name not in own)
                    found[standing] = Delegation((*parent.path, child.definition.name), child, gains)
                    waiting.append(found[standing])
        return list(found.values())


def judge(actor: Actor, tool: ToolInfo, *actions: Action) -> Decision:
    """The verdict on a call that would do these things, outside any sandbox."""
    agent, launch, workspace = actor.definition, actor.launch, actor.workspace
    arguments = next(({"subagent_type": each.agent_type} for each in actions if isinstance(each, Spawns)), {})
    return decide(tool, arguments, actions, policy=actor.policy, agent=agent, launch=launch, workspace=workspace)


def _standing(actor: Actor) -> tuple[object, ...]:
    launch = actor.launch
    return actor.definition.name, launch.role, launch.mode, launch.read_only
