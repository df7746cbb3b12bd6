"""The report's data, as `assets/model.js` reads it. A repeated value is stored once, and cited by index."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Generic, TypeVar

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, replace

from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.graph import Stage, Step, ToolNode, prefix_of
from capgraph.core.tools import Json
from capgraph.core.version import __version__
from capgraph.policy.comparison import describe_rule, describe_traits
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.policy.quotas import limit_of
from capgraph.review.reach import Delegation, Reach
from capgraph.review.report.calls import CallNote, CallNotes
from capgraph.review.report.matrix import CellState, Column, Group, Matrix, cell_state, matrix_of
from capgraph.review.report.page import Sanitizer

T = TypeVar("T", bound=Hashable)


class _Numbering(dict[T, int], Generic[T]):
    """Gives each new value the next number."""

    def __missing__(self, value: T) -> int:
        return self.setdefault(value, len(self))


class _PackedStep(Struct, frozen=True):
    stage: Stage
    reason: str
    source: str | None
    rule: str | None
    remedy: tuple[str, ...] | None
    """Split at the tool's name, so that "add Write to the agent's tools" is one step for all tools."""


class _PackedTrail(Struct, frozen=True):
    state: CellState
    deferred: bool = False
    steps: tuple[int, ...] = ()
    refused: int | None = None
    calls: tuple[int, ...] = ()


def content(
    contexts: Sequence[AgentContext],
    reach: Reach,
    findings: Sequence[Diagnostic],
    *,
    made: str,
    chosen: str | None = None,
) -> Json:
    """`contexts` are the columns, the main thread first. `made` says when and how. The page opens on `chosen`."""
    config, main = reach.config, contexts[0]
    notes = [CallNotes(context, config.sandbox) for context in contexts]
    graphs = [own.marked(reach.graph(context)) for context, own in zip(contexts, notes, strict=True)]
    matrix = matrix_of(contexts, reach, graphs)
    trails, delegations = _Trails(), _Delegations(matrix, reach)
    cells = zip(*(row.cells for row in matrix.rows), strict=True)
    recorded = any(group.state == "recorded" for group in matrix.groups)
    facts = [main.environment.platform, main.model.id, recorded and "recorded", f"capgraph {__version__}"]
    data = {
        "project": os.path.basename(config.workspace.root),
        "facts": [fact for fact in facts if fact],
        "made": made,
        "chosen": delegations.columns.get(chosen or "", 0),
        "agents": [
            _agent(column)
            | {"runs": _runs(trails.number(node, own) for node in nodes), "delegates": delegations.of(context)}
            for context, column, own, nodes in zip(contexts, matrix.columns, notes, cells, strict=True)
        ],
        "groups": [_group(group) for group in matrix.groups],
        "tools": [tool for number, group in enumerate(matrix.groups) for tool in _tools(group, number)],
        "steps": list(trails.steps),
        "trails": list(trails.trails),
        "calls": [asdict(note) | {"source": _place(note.source)} for note in trails.calls],
        "gains": list(delegations.gains),
        "tables": list(_tables(config.policy)),
        "findings": [_finding(found) for found in findings],
    }
    names = [*(row.tool.name for row in matrix.rows), *(each.definition.name for each in contexts), data["project"]]
    sanitized: Json = Sanitizer(config, map(str, names)).apply(to_builtins(data))
    return sanitized


class _Trails:
    def __init__(self) -> None:
        self.steps: _Numbering[_PackedStep] = _Numbering()
        self.trails: _Numbering[_PackedTrail] = _Numbering()
        self.calls: _Numbering[CallNote] = _Numbering()
        self._known: dict[Step, int] = {}

    def number(self, node: ToolNode | None, notes: CallNotes) -> int:
        if node is None:
            return self.trails[_PackedTrail("absent")]
        steps = tuple([self._step(step, node.name) for step in node.trail])
        refused = self._step(node.refused, node.name) if node.refused else None
        calls = tuple([self.calls[note] for note in notes.of(node)])
        return self.trails[_PackedTrail(cell_state(node), node.state == "deferred", steps, refused, calls)]

    def _step(self, step: Step, tool: str) -> int:
        if step.remedy and tool in step.remedy:
            return self._numbered(step, tuple(step.remedy.split(tool)))
        if step not in self._known:
            self._known[step] = self._numbered(step, (step.remedy,) if step.remedy else None)
        return self._known[step]

    def _numbered(self, step: Step, remedy: tuple[str, ...] | None) -> int:
        return self.steps[_PackedStep(step.stage, step.reason, _place(step.source), step.rule, remedy)]


class _Delegations:
    def __init__(self, matrix: Matrix, reach: Reach) -> None:
        self.columns = {column.definition.name: number for number, column in enumerate(matrix.columns) if number}
        self.gains: _Numbering[tuple[tuple[int, int], ...]] = _Numbering()
        """Sets of rows, each as spans from a start to an end."""
        self._reach = reach
        self._main_mode = matrix.columns[0].launch.mode
        self._callable: dict[int, set[str]] = {}
        named = ((group.owner, row.tool.name) for group in matrix.groups for row in group.rows)
        self._rows = {key: number for number, key in enumerate(named)}

    def of(self, context: AgentContext) -> Json:
        """The agent's delegations. If it has none in its role, use those that it would have as the main thread."""
        found = self._reach.delegations(context)
        if not found and context.role != "main":
            context = self._reach.setup.agent(
                context.definition.name, "main", context.definition.mode or self._main_mode
            )
            found = self._reach.delegations(context)
        return {"role": context.role, "to": [self._delegation(delegation) for delegation in found]}

    def _delegation(self, delegation: Delegation) -> Json:
        name, launch = delegation.path[-1], delegation.context.launch
        usable = self._callable_by(delegation.context)
        gains = (tool.name for tool in delegation.gains if tool.name in usable)
        rows = sorted(self._rows.get((name, tool)) or self._rows[None, tool] for tool in gains)
        return {
            "agent": self.columns[name],
            "through": delegation.path[:-1],
            "role": launch.role,
            "mode": launch.mode,
            "read_only": launch.read_only,
            "tools": len(usable),
            "gains": self.gains[tuple(_spans(rows))],
        }

    def _callable_by(self, context: AgentContext) -> set[str]:
        graph = self._reach.graph(context)
        if id(graph) not in self._callable:  # `Reach` keeps its graphs alive, so their ids are not reused
            notes = CallNotes(context, self._reach.config.sandbox)
            visible = replace(graph, nodes=tuple(node for node in graph.nodes if node.state != "removed"))
            self._callable[id(graph)] = {n.name for n in notes.marked(visible).nodes if not n.refused}
        return self._callable[id(graph)]


def _runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Run-length encoding: each number with its count."""
    return [(number, len(list(run))) for number, run in groupby(numbers)]


def _spans(ascending: Iterable[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(enumerate(ascending), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in run]
        yield numbers[0], numbers[-1] + 1


def _agent(column: Column) -> Json:
    agent, launch = column.definition, column.launch
    return {
        "name": agent.name,
        "description": agent.description,
        "source": _place(agent.source),
        "role": launch.role,
        "mode": launch.mode,
        "read_only": launch.read_only,
        "unavailable": column.unavailable,
        "flow": column.flow,
    }


def _group(group: Group) -> Json:
    known = {"name": group.name, "owner": group.owner, "state": group.state}
    if not (server := group.server):
        return known
    place = {"prefix": prefix_of(server.name), "source": _place(server.source)}
    return known | place | {"detail": server.detail, "remedy": server.remedy}


def _tools(group: Group, number: int) -> Iterator[Json]:
    for row in group.rows:
        spec = row.tool.spec
        yield {
            "name": spec.name,
            "label": row.label,
            "group": number,
            "tokens": spec.tokens,
            "description": spec.description,
        }


def _tables(policy: Policy) -> Iterator[Json]:
    """The conditional rules, the quotas and the `[flow]` and `[tools]` entries, each in a line."""

    def line(table: str, text: str, source: Source | None, why: str | None = None) -> Json:
        return {"table": table, "text": text, "why": why, "source": _place(source)}

    yield from (line("rules", describe_rule(each), each.source, each.why) for each in policy.rules)
    yield from (line("quotas", f"{each.tool}: {limit_of(each)}", each.source, each.why) for each in policy.quotas)
    if policy.flow.enabled:
        trusted = ", ".join(policy.flow.trusted_destinations) or "none"
        yield line("flow", f"on; trusted destinations: {trusted}", policy.flow.source)
    for name, traits in policy.tools:
        yield line("tools", describe_traits(name, traits), traits.source, None if traits.trusted else "waits for trust")


def _finding(found: Diagnostic) -> Json:
    return {"level": found.level, "message": found.message, "source": _place(found.source), "remedy": found.remedy}


def _place(source: Source | None) -> str | None:
    """A source for display. Hide the folder of a file outside the project, unless it is a managed file."""
    if source is None:
        return None
    is_private = os.path.isabs(source.file) and source.scope != "managed"
    return f"…/{os.path.basename(str(source))}" if is_private else str(source)
