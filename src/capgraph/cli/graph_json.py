"""A graph in the JSON that scripts rely on."""

from capgraph.cli.output import place
from capgraph.core.graph import Node, Step
from capgraph.core.tools import Json, ServerStatus


def node_json(node: Node) -> Json:
    tool = node.tool
    return {
        "name": node.name,
        "state": node.state,
        "origin": tool.origin if tool else "mcp" if node.name.startswith("mcp__") else "builtin",
        "server": tool.server if tool else None,
        "tokens": tool.spec.tokens if tool else 0,
        "trail": [_step_json(step) for step in node.trail],
        "refused": _step_json(node.refused) if node.refused else None,
    }


def _step_json(step: Step) -> Json:
    return {
        "stage": step.stage,
        "reason": step.reason,
        "source": place(step.source),
        "rule": step.rule,
        "remedy": step.remedy,
    }


def server_json(server: ServerStatus) -> Json:
    return {
        "name": server.name,
        "status": server.state,
        "detail": server.detail,
        "remedy": server.remedy,
        "source": place(server.source),
        "recorded": server.recorded,
    }
