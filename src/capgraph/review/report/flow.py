"""One graph as a flow: how many tools each stage adds, removes and hands on."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from capgraph.core.graph import STAGES, Node, Stage, ToolGraph

LABELS: Mapping[Stage, str] = {
    "pool": "Pool",
    "environment": "Environment",
    "deny": "Deny rules",
    "role": "Role",
    "agent": "Agent's lists",
    "agent-mcp": "Own servers",
    "deferral": "Deferral",
}


class Passage(Struct, frozen=True):
    stage: Stage
    label: str
    added: int
    removed: int
    left: int


class Share(Struct, frozen=True):
    tools: int
    tokens: int


class Flow(Struct, frozen=True):
    stages: tuple[Passage, ...]
    loaded: Share
    deferred: Share
    refused: Share
    """Those of the loaded and the deferred that can never be called."""


def flow_of(graph: ToolGraph) -> Flow:
    """Each tool counts once, so one that the agent takes back by naming its server joins at `agent-mcp` only."""
    added = Counter(map(_entrance, graph.nodes))
    removed = Counter(exit_of(node) for node in graph.nodes if node.state == "removed")
    stages, left = [], 0
    for stage in STAGES:
        left += added[stage] - removed[stage]
        stages.append(Passage(stage, LABELS[stage], added[stage], removed[stage], left))
    return Flow(
        tuple(stages),
        loaded=_share(node for node in graph.nodes if node.state == "loaded"),
        deferred=_share(node for node in graph.nodes if node.state == "deferred"),
        refused=_share(node for node in graph.nodes if node.refused),
    )


def _entrance(node: Node) -> Stage:
    return "agent-mcp" if any(step.stage == "agent-mcp" for step in node.trail) else "pool"


def exit_of(node: Node) -> Stage:
    return node.trail[-1].stage


def _share(nodes: Iterable[Node]) -> Share:
    tokens = [node.tool.spec.tokens for node in nodes if node.tool]
    return Share(len(tokens), sum(tokens))
