"""The model behind `show --all`, the Mermaid chart and the report.

A `StageFlow` counts the tools that each stage adds to or removes from one graph. The `Matrix` sets every agent against
every tool.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from capgraph.core.agents import AgentDefinition, Launch
from capgraph.core.graph import STAGES, Stage, ToolGraph, ToolNode
from capgraph.core.tools import ServerStatus, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.review.reach import Reach
from capgraph.wire.announcements import tokens_saved

LABELS: Mapping[Stage, str] = {
    "pool": "Pool",
    "environment": "Environment",
    "deny": "Deny rules",
    "role": "Role",
    "agent": "Agent's lists",
    "agent-mcp": "Own servers",
    "deferral": "Deferral",
}


class StageCount(Struct, frozen=True):
    stage: Stage
    label: str
    added: int
    removed: int
    left: int


class Total(Struct, frozen=True):
    tools: int
    tokens: int


class StageFlow(Struct, frozen=True):
    stages: tuple[StageCount, ...]
    loaded: Total
    deferred: Total
    refused: Total
    """The loaded and deferred tools that can never be called."""
    saved: int
    """Tokens that deferral saves in each request, net of its own cost."""


def flow_of(graph: ToolGraph) -> StageFlow:
    """Count each tool once. A tool that the agent regains by declaring its server is added at `agent-mcp` only."""
    added = Counter(map(_first_stage, graph.nodes))
    removed = Counter(last_stage(node) for node in graph.nodes if node.state == "removed")
    stages, left = [], 0
    for stage in STAGES:
        left += added[stage] - removed[stage]
        stages.append(StageCount(stage, LABELS[stage], added[stage], removed[stage], left))
    return StageFlow(
        tuple(stages),
        loaded=_total(node for node in graph.nodes if node.state == "loaded"),
        deferred=_total(node for node in graph.nodes if node.state == "deferred"),
        refused=_total(node for node in graph.nodes if node.refused),
        saved=tokens_saved(graph),
    )


def _first_stage(node: ToolNode) -> Stage:
    return "agent-mcp" if any(step.stage == "agent-mcp" for step in node.trail) else "pool"


def last_stage(node: ToolNode) -> Stage:
    return node.trail[-1].stage


def _total(nodes: Iterable[ToolNode]) -> Total:
    tokens = [node.tool.spec.tokens for node in nodes if node.tool]
    return Total(len(tokens), sum(tokens))


CellState = Literal["loaded", "deferred", "refused", "removed", "absent"]
"""`refused` is a visible tool that can never be called, and `absent` a tool of another agent's inline server."""


class Column(Struct, frozen=True):
    definition: AgentDefinition
    launch: Launch
    unavailable: str | None
    flow: StageFlow


class ToolRow(Struct, frozen=True):
    tool: ToolInfo
    cells: tuple[ToolNode | None, ...]
    """One cell for each column."""

    @property
    def label(self) -> str:
        """The tool's name without its server's prefix."""
        return self.tool.raw_name or self.tool.name


class Group(Struct, frozen=True):
    """The built-in tools, or one server's."""

    server: ServerStatus | None
    owner: str | None
    """The agent that defines the server inline, if one does."""
    rows: tuple[ToolRow, ...]

    @property
    def name(self) -> str:
        return self.server.name if self.server else "Built in"

    @property
    def state(self) -> str | None:
        return None if self.server is None else "recorded" if self.server.recorded else self.server.state


class Matrix(Struct, frozen=True):
    columns: tuple[Column, ...]
    groups: tuple[Group, ...]

    @property
    def rows(self) -> list[ToolRow]:
        return [row for group in self.groups for row in group.rows]


def cell_state(cell: ToolNode | None) -> CellState:
    if cell is None:
        return "absent"
    return "refused" if cell.refused else cell.state


def matrix_of(contexts: Sequence[AgentContext], reach: Reach, graphs: Sequence[ToolGraph] = ()) -> Matrix:
    """One column for each context. `graphs`, if given, replace the graphs that `reach` would assemble."""
    graphs = graphs or [reach.graph(context) for context in contexts]
    columns = (
        Column(context.definition, context.launch, reach.setup.unavailable(context.definition), flow_of(graph))
        for context, graph in zip(contexts, graphs, strict=True)
    )
    return Matrix(tuple(columns), tuple(_groups(contexts, reach, [graph.by_name for graph in graphs])))


def _groups(
    contexts: Sequence[AgentContext], reach: Reach, everyone: Sequence[Mapping[str, ToolNode]]
) -> Iterator[Group]:
    tools = sorted(reach.setup.catalogue.tools, key=lambda tool: tool.name)
    servers = sorted(reach.setup.catalogue.servers, key=lambda server: server.name.casefold())
    yield from _grouped(tools, (None, *servers), None, everyone)
    for owner in contexts:
        if owner.definition.inline_servers:
            # Two agents may use one name for different servers, so each has rows of its own.
            own = reach.setup.inline_of(owner.definition).catalogue
            only = [nodes if context is owner else {} for context, nodes in zip(contexts, everyone, strict=True)]
            yield from _grouped(own.tools, own.servers, owner.definition.name, only)


def _grouped(
    tools: Sequence[ToolInfo],
    servers: Sequence[ServerStatus | None],
    owner: str | None,
    columns: Sequence[Mapping[str, ToolNode]],
) -> Iterator[Group]:
    rows: dict[str | None, list[ToolRow]] = {}
    for tool in tools:
        rows.setdefault(tool.server, []).append(ToolRow(tool, tuple(nodes.get(tool.name) for nodes in columns)))
    for server in servers:
        yield Group(server, owner, tuple(rows.get(server.name if server else None, ())))
