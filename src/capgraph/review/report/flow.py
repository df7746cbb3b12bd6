"""One graph as a flow: how many tools each stage adds, removes and hands on."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from capgraph.core.graph import STAGES, Stage, ToolGraph, ToolNode
from capgraph.wire.announce import tokens_saved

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
    """Each tool counts once, so one that the agent takes back by naming its server joins at `agent-mcp` only."""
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
