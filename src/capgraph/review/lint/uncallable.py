"""Entries in an agent's `tools` and `mcpServers` that give it nothing that it can call."""

from collections.abc import Collection, Iterator

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.graph import Step, ToolNode
from capgraph.core.text import some
from capgraph.policy.context import AgentContext
from capgraph.policy.rules.names import ToolNames
from capgraph.review.reach import Reach


def uncallable(reach: Reach, undecided: Collection[str]) -> Iterator[Diagnostic]:
    """Entries that an agent can never call. Servers in `undecided` are skipped: trust may change their verdicts."""
    for name, agent in reach.config.agents.items():
        context = reach.agent(name, mode="default")  # a session that only starts in plan mode is no obstacle
        faults: dict[tuple[bool, Step], list[str]] = {}
        for entry, nodes in _given(context, reach).items():
            obstacles = [_obstacle(context, node) for node in nodes]
            if obstacles[0] and all(obstacles) and not (nodes[0].tool and nodes[0].tool.server in undecided):
                faults.setdefault((nodes[0].state != "removed", obstacles[0]), []).append(entry)
        for (is_shown, step), entries in faults.items():
            yield Diagnostic(
                "warning" if is_shown else "note",
                f"agent {name} lists {some(entries)}, which it can never call: {step if step.rule else step.reason}",
                agent.tools_source or agent.source,
                f"{step.remedy}; or drop {'these entries' if len(entries) > 1 else 'the entry'}",
            )


def _given(context: AgentContext, reach: Reach) -> dict[str, list[ToolNode]]:
    """The tools that each entry stands for."""
    given: dict[str, list[ToolNode]] = {}
    names = ToolNames(context.definition.tools or ())
    for node in reach.graph(context).nodes:
        if node.tool and node.tool.origin == "agent-mcp":
            given.setdefault(f"server {node.tool.server}", []).append(node)
        elif node.tool and (node.trail[-1].stage != "agent" or node.trail[-1].rule):  # else no entry names it
            for rule in names.matching(node.tool):
                given.setdefault(rule.text, []).append(node)
    return given


def _obstacle(context: AgentContext, node: ToolNode) -> Step | None:
    """Why the tool can never be called. A platform, flag or role does not count, since another run may differ."""
    last = node.trail[-1]
    is_final = last.stage in ("deny", "agent", "agent-mcp") or (last.stage == "role" and context.definition.background)
    return last if node.state == "removed" and is_final else node.refused
