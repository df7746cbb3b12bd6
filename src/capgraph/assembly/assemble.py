"""Building the graph. A tool is removed only on a stage's verdict, so every removal has a reason."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from capgraph.assembly import deferral
from capgraph.assembly.stages import (
    FOR_APPENDED,
    FOR_POOL,
    StageContext,
    StageFilter,
    out_of_reach,
    refusal,
    write_refusal,
)
from capgraph.core.agents import MAIN, AgentDefinition, Launch
from capgraph.core.graph import State, ToolGraph, ToolNode
from capgraph.core.settings import Environment
from capgraph.core.tools import Catalogue, ToolInfo
from capgraph.policy.policy import Policy

_AS_MAIN = Launch()
_NOTHING = Catalogue()


def assemble(
    catalogue: Catalogue,
    environment: Environment,
    policy: Policy,
    agent: AgentDefinition = MAIN,
    launch: Launch = _AS_MAIN,
    loaded: Sequence[str] = (),
    *,
    own: Catalogue = _NOTHING,
    deferring: bool = False,
) -> ToolGraph:
    """The tools that this agent's next request may show, and why each other candidate is left out.

    `loaded` is what its ToolSearch has found, and `own` what its inline servers offer. `deferring` says that an
    earlier request was past the `auto` threshold, so that this one does not flip back when a server leaves.
    """
    if launch.role == "fork":
        if launch.parent is None:
            raise ValueError("a fork repeats its parent's graph, so its launch needs one")
        return launch.parent

    context = StageContext(environment, policy, agent, launch)
    pool = sorted(catalogue.tools, key=lambda tool: (tool.origin != "builtin", tool.name))
    nodes = {tool.name: _through_stages(tool, FOR_POOL, context) for tool in pool}
    for tool in _declared(agent, pool, own):
        if tool.name not in nodes or nodes[tool.name].state == "removed":
            nodes.pop(tool.name, None)  # so that it joins at the end, unsorted (R09)
            nodes[tool.name] = _append(tool, context)

    graph = _defer(list(nodes.values()), environment, deferring)
    servers = (replace(server, hidden=out_of_reach(server.name, context)) for server in catalogue.servers)
    graph = replace(graph, servers=(*servers, *own.servers))
    return deferral.load(graph, loaded, environment.abilities.max_tools)


def with_every_obstacle(node: ToolNode, context: StageContext) -> ToolNode:
    """A removed tool's remedy, followed by that of each later stage that would stop it too. For showing to people."""
    if node.state != "removed" or node.tool is None or not (last := node.trail[-1]).remedy:
        return node
    later = FOR_POOL[len(node.trail) :] if node.tool.origin != "agent-mcp" else ()
    obstacles = [verdict.step for stage in later if not (verdict := stage(node.tool, context)).keep]
    obstacles += filter(None, [write_refusal(node.tool, context)])
    remedies = [last.remedy, *(f"{step.remedy} ({step.source})" if step.source else step.remedy for step in obstacles)]
    return replace(node, trail=(*node.trail[:-1], replace(last, remedy="; then ".join(map(str, remedies)))))


def _through_stages(tool: ToolInfo, stages: Sequence[StageFilter], context: StageContext) -> ToolNode:
    trail = []
    for stage in stages:
        verdict = stage(tool, context)
        trail.append(verdict.step)
        if not verdict.keep:
            return ToolNode(tool.name, "removed", tuple(trail), tool)
    return ToolNode(tool.name, "loaded", tuple(trail), tool, write_refusal(tool, context))


def _declared(agent: AgentDefinition, pool: Sequence[ToolInfo], own: Catalogue) -> Iterator[ToolInfo]:
    """The tools of the agent's `mcpServers`: the session's that it names, then its inline ones."""
    for server in agent.shared_servers:
        yield from (replace(tool, origin="agent-mcp") for tool in pool if tool.server == server)
    yield from own.tools


def _append(tool: ToolInfo, context: StageContext) -> ToolNode:
    node = _through_stages(tool, FOR_APPENDED, context)
    return node if node.state == "removed" else replace(node, refused=refusal(tool, context) or node.refused)


def _defer(nodes: Sequence[ToolNode], environment: Environment, deferring: bool) -> ToolGraph:
    passed = [node for node in nodes if node.state != "removed"]
    tools = _tools(passed, "loaded")
    strategy = deferral.strategy(tools, environment)
    states = deferral.settle(tools, environment, strategy, deferring=deferring)
    settled = [
        ToolNode(node.name, state, (*node.trail, step), node.tool, None if state == "removed" else node.refused)
        for node, (state, step) in zip(passed, states, strict=True)
    ]
    return ToolGraph(
        nodes=(
            *(node for node in settled if node.state != "removed"),
            *(node for node in (*nodes, *settled) if node.state == "removed"),
        ),
        resident=_tools(settled, "loaded"),
        deferrable=_tools(settled, "deferred"),
        deferral=strategy,
    )


def _tools(nodes: Sequence[ToolNode], state: State) -> tuple[ToolInfo, ...]:
    return tuple(node.tool for node in nodes if node.tool and node.state == state)
