"""A graph in the JSON that scripts rely on."""

from capgraph.agents.setup import Setup
from capgraph.assembly.resources import ItemNode, item_nodes
from capgraph.cli.output import diagnostic_json, location
from capgraph.core.graph import Step, ToolNode
from capgraph.core.tools import Json, ServerStatus
from capgraph.executor.prepare import AgentView
from capgraph.review.report.matrix import Column, Matrix, cell_state, flow_of


def agent_json(setup: Setup, view: AgentView) -> Json:
    graph, context = view.graph, view.context
    flow, items = flow_of(graph), [*item_nodes(graph, context)]
    return {
        "viewpoint": {"agent": context.definition.name, "role": context.role, "mode": context.mode},
        "tools": [node_json(node) for node in graph.nodes],
        "estimated_tokens": {"loaded": flow.loaded.tokens, "deferred": flow.deferred.tokens, "saved": flow.saved},
        "resources": [item_json(item) for item in items if item.kind != "prompt"],
        "prompts": [item_json(item) for item in items if item.kind == "prompt"],
        "servers": [_server_json(server) for server in graph.servers],
        "agents": [
            {"name": name, "available": why is None, "reason": why, "source": location(setup.definitions[name].source)}
            for name, why in setup.availability.items()
        ],
        "diagnostics": [diagnostic_json(found) for found in setup.diagnostics],
    }


def node_json(node: ToolNode) -> Json:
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


def item_json(item: ItemNode) -> Json:
    return {
        "kind": item.kind,
        "server": item.server,
        "name": item.name,
        "state": "removed" if item.verdict == "deny" else "listed",
        "verdict": item.verdict,
        "trail": [_step_json(step) for step in item.node.trail],
    }


def _step_json(step: Step) -> Json:
    return {
        "stage": step.stage,
        "reason": step.reason,
        "source": location(step.source),
        "rule": step.rule,
        "remedy": step.remedy,
    }


def _server_json(server: ServerStatus) -> Json:
    return {
        "name": server.name,
        "status": server.state,
        "detail": server.detail,
        "remedy": server.remedy,
        "source": location(server.source),
        "recorded": server.recorded,
    }


def matrix_json(matrix: Matrix) -> Json:
    return {
        "agents": [_column_json(column) for column in matrix.columns],
        "tools": [
            {
                "name": row.tool.name,
                "server": row.tool.server,
                "owner": group.owner,
                "tokens": row.tool.spec.tokens,
                "states": [cell_state(cell) for cell in row.cells],
            }
            for group in matrix.groups
            for row in group.rows
        ],
        "servers": [_server_json(group.server) | {"owner": group.owner} for group in matrix.groups if group.server],
    }


def _column_json(column: Column) -> Json:
    return {
        "name": column.definition.name,
        "role": column.launch.role,
        "mode": column.launch.mode,
        "read_only": column.launch.read_only,
        "available": column.unavailable is None,
        "reason": column.unavailable,
        "source": location(column.definition.source),
        "flow": column.flow,
    }
