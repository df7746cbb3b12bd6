"""One graph's flow as a Mermaid chart, for a README or a pull request."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from capgraph.core.graph import ToolGraph, ToolNode
from capgraph.core.text import counted, printable
from capgraph.review.report.matrix import StageCount, Total, flow_of, last_stage

_NAMED = 5
_NAME_LENGTH = 40
_SPECIAL = re.compile(r"[^\w ,.+-]|(?<![^\W_])_|_(?![^\W_])|^[+-]|(?<=\d)\.(?= )")
"""Whatever Mermaid, its Markdown or HTML might read. An underscore is safe only within a word."""
_ENTITY = re.compile(r"[#&](?=#?\w+;)")
"""Mermaid decodes a label twice, so an entity in a name is broken up with a space."""


def mermaid(graph: ToolGraph, agent: str) -> str:
    return "\n".join(["flowchart TD", *(f"  {line}" for line in _lines(graph, agent))])


def _lines(graph: ToolGraph, agent: str) -> Iterator[str]:
    flow = flow_of(graph)
    for at in flow.stages:
        title = f"{at.label} of {_text(agent)}" if at.stage == "pool" else at.label
        yield f'{_id(at)}["{title}<br>{counted(at.left, "tool")}"]'
    yield " --> ".join(map(_id, flow.stages))
    for at in flow.stages[1:]:
        if at.added:
            own = (node for node in graph.nodes if any(step.stage == at.stage for step in node.trail))
            yield f'{_id(at)}_in("{_names(own)}") -- "{at.added:,} added" --> {_id(at)}'
    for at in flow.stages:
        if at.removed:
            lost = (node for node in graph.nodes if node.state == "removed" and last_stage(node) == at.stage)
            yield f'{_id(at)} -. "{at.removed:,} removed" .-> {_id(at)}_out("{_names(lost)}")'
    last = _id(flow.stages[-1])
    yield f'{last} ==> loaded(["Loaded<br>{_cost(flow.loaded)}"])'
    yield f'{last} --> deferred(["Deferred<br>{_cost(flow.deferred)}"])'
    if flow.refused.tools:
        refused = (node for node in graph.nodes if node.refused)
        yield f'{last} -. "{flow.refused.tools:,} of them always refused" .-> refused("{_names(refused)}")'


def _id(at: StageCount) -> str:
    return at.stage.replace("-", "_")


def _cost(total: Total) -> str:
    return f"{counted(total.tools, 'tool')}, about {total.tokens:,} tokens"


def _names(nodes: Iterable[ToolNode]) -> str:
    """Built-in tools by name, and a server's by their number unless there is only one."""
    tools = [node.tool for node in nodes if node.tool]
    labels = {tool.server: tool.raw_name for tool in tools}
    entries = [(tool.name, 1) for tool in tools if not tool.server]
    for server, number in Counter(tool.server for tool in tools if tool.server).most_common():
        entries.append((f"{labels[server] if number == 1 else counted(number, 'tool')} of {server}", number))
    lines = [line for line, _ in entries]
    if len(lines) > _NAMED + 1:
        lines[_NAMED:] = [f"and {sum(number for _, number in entries[_NAMED:]):,} more"]
    return "<br>".join(map(_text, lines))


def _text(name: str) -> str:
    shown = _ENTITY.sub(r"\g<0> ", printable(name, _NAME_LENGTH))
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", shown)
