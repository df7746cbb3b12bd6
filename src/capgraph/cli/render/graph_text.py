"""A graph for a person to read. Tools with the same reason stand together, and a long list folds by server."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from capgraph.assembly.resources import ItemNode, item_nodes
from capgraph.cli.output import one_line, sanitize
from capgraph.core.graph import STAGES, State, Step, ToolGraph, ToolNode
from capgraph.core.text import counted
from capgraph.core.tools import ServerStatus
from capgraph.executor.prepare import AgentView
from capgraph.wire.announcements import tokens_saved

MARKS: Mapping[State, tuple[str, str]] = {
    "loaded": ("●", "green"),
    "deferred": ("◐", "cyan"),
    "removed": ("○", "bright_black"),
}

FOLD_ABOVE = 60
"""With more candidates than this, a server's tools are counted and not named."""
_NAMED_WHEN_FOLDED = 3
_FOLDED_ROWS = 20
_ITEMS_WHEN_FOLDED = 8
_ITEM_MARKS = {"allow": MARKS["loaded"], "ask": ("?", "yellow"), "deny": MARKS["removed"]}
_INDENT = 4


def _tokens(nodes: Iterable[ToolNode]) -> int:
    return sum(node.tool.spec.tokens for node in nodes if node.tool)


def agent_page(
    view: AgentView, availability: Mapping[str, str | None], width: int, *, unfolded: bool = False
) -> Iterator[RenderableType]:
    graph, context, launch = view.graph, view.context, view.launch
    fold = not unfolded and len(graph.nodes) > FOLD_ABOVE
    facts = [
        "main thread" if launch.role == "main" else f"as {launch.role}",
        f"{launch.mode} mode",
        "read-only" if launch.read_only else None,
        context.environment.platform,
        context.model.id,
    ]
    yield Text.assemble((one_line(context.definition.name), "bold"), "  ", one_line(" · ".join(filter(None, facts))))
    yield from _tool_sections(graph, width, fold=fold)
    yield from _item_section([*item_nodes(graph, context)], fold=not unfolded)
    yield from _server_section(graph, fold=fold)
    yield from _agent_section(availability)
    more = "; --all names every tool" if fold else ""
    yield Text(f"\nToken counts are estimates. `explain TOOL` says more{more}.", "dim")


def _tool_sections(graph: ToolGraph, width: int, *, fold: bool) -> Iterator[RenderableType]:
    for state, (mark, colour) in MARKS.items():
        nodes = [node for node in graph.nodes if node.state == state]
        if not nodes:
            continue
        if state == "removed":  # what the agent's author chose comes first, and what the platform rules out last
            nodes.sort(key=lambda node: -STAGES.index(node.trail[-1].stage))
        cost = {"loaded": f", ~{_tokens(nodes):,} tokens in every request", "deferred": _saving(graph)}.get(state, "")
        yield Text.assemble("\n", (f"{mark} {state}", f"bold {colour}"), f"  {counted(len(nodes), 'tool')}{cost}")
        groups: dict[tuple[str, str], list[ToolNode]] = defaultdict(list)
        for node in nodes:
            groups[_heading(node)].append(node)
        for (reason, source), group in groups.items():
            style = "yellow" if group[0].refused else "italic"
            yield _indented(Text.assemble((reason, style), (f"  {source}" if source else "", "dim")))
            yield from (_folded if fold else _named)(group, width)


def _saving(graph: ToolGraph) -> str:
    saved = tokens_saved(graph)
    outcome = f"~{saved:,} tokens saved" if saved >= 0 else f"which costs ~{-saved:,} tokens more than loading them"
    return f", {outcome}, counting ToolSearch and the announcement"


def _heading(node: ToolNode) -> tuple[str, str]:
    step = node.refused or node.trail[-1]
    reason = f"visible, always refused: {step.reason}" if node.refused else step.reason
    if node.state != "removed" and not node.refused:
        # Head the group with what admitted the tool: an entry in the agent's list, or one of its own servers.
        admitted = node.trail[-2]
        if admitted.stage == "agent-mcp":
            step, reason = admitted, f"from the agent's mcpServers; {reason}"
        elif admitted.rule:
            step, reason = admitted, admitted.reason if node.state == "loaded" else f"{admitted.reason}; {reason}"
    return one_line(reason), one_line(step.source or "")


def _named(nodes: Sequence[ToolNode], width: int) -> Iterator[Text]:
    """Names with their token costs, in as many columns as fit."""
    if not nodes:
        return
    cells = [(one_line(node.tool.readable_name if node.tool else node.name), str(_tokens([node]))) for node in nodes]
    cell = max(cell_len(name) + 1 + len(cost) for name, cost in cells) + 3
    columns = max(1, (width - _INDENT + 3) // cell)
    for start in range(0, len(cells), columns):
        line = Text(" " * _INDENT)
        for name, cost in cells[start : start + columns]:
            line.append(f"{name} ").append(cost, "dim").append(" " * (cell - cell_len(name) - 1 - len(cost)))
        line.rstrip()
        yield line


def _folded(nodes: Sequence[ToolNode], width: int) -> Iterator[RenderableType]:
    by_server: dict[str, list[ToolNode]] = defaultdict(list)
    for node in nodes:
        by_server[(node.tool and node.tool.server) or ""].append(node)
    many = len(by_server) > _FOLDED_ROWS
    yield from _named(by_server.pop("", []), width)
    folded = {server: group for server, group in by_server.items() if many or len(group) > _NAMED_WHEN_FOLDED}
    yield from _named([node for server, group in by_server.items() if server not in folded for node in group], width)

    costliest = sorted(folded.items(), key=lambda item: -_tokens(item[1]))
    rows = [(server, group, ", ".join(map(_short_name, group[:12]))) for server, group in costliest[:_FOLDED_ROWS]]
    if rest := costliest[_FOLDED_ROWS:]:
        rows.append((f"{len(rest):,} more servers", [node for _, group in rest for node in group], ""))
    for_names = max((min(cell_len(one_line(server)), 24) for server, _, _ in rows), default=0)
    for server, group, sample in rows:
        line = Text(" " * _INDENT + one_line(server))
        line.truncate(_INDENT + for_names, overflow="ellipsis", pad=True)
        line.append(f" {counted(len(group), 'tool'):>11}").append(f" {_tokens(group):>7,}  {one_line(sample)}", "dim")
        line.truncate(width, overflow="ellipsis")
        yield line


def _short_name(node: ToolNode) -> str:
    return (node.tool and node.tool.raw_name) or node.name


def _item_section(items: Sequence[ItemNode], *, fold: bool) -> Iterator[RenderableType]:
    if items:
        yield Text.assemble(("\nresources and prompts", "bold"), "  passed on by `capgraph serve`")
    for verdict, (mark, colour) in _ITEM_MARKS.items():
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in (item.node for item in items if item.verdict == verdict):
            groups[one_line(node.trail[-1].reason), one_line(node.trail[-1].source or "")].append(one_line(node.name))
        for (reason, source), names in groups.items():
            yield _indented(Text.assemble((f"{mark} ", colour), (reason, "italic"), (f"  {source}".rstrip(), "dim")))
            shown = names[:_ITEMS_WHEN_FOLDED] if fold else names
            rest = [f"and {len(names) - len(shown):,} more; --all names them"] if shown != names else []
            yield Padding(Text("\n".join((*shown, *rest))), (0, 0, 0, _INDENT), expand=False)


def item_explanation(item: ItemNode) -> Iterator[RenderableType]:
    mark, colour = _ITEM_MARKS[item.verdict]
    state = {"allow": "listed, allowed", "ask": "listed, asks", "deny": "removed"}[item.verdict]
    yield Text.assemble((one_line(item.node.name), "bold"), "  ", (f"{mark} {state}", f"bold {colour}"))
    yield from _trail(item.node)


def _server_section(graph: ToolGraph, *, fold: bool) -> Iterator[RenderableType]:
    if not graph.servers:
        return
    offered = Counter(node.tool.server for node in graph.nodes if node.tool)
    sound = [server for server in graph.servers if server.state == "connected" and offered[server.name]]
    unnamed = {server.name for server in sound} if fold and len(sound) > _FOLDED_ROWS else set()
    table = _rows()
    named = [server for server in graph.servers if server.name not in unnamed]
    for server, following in zip_longest(named, named[1:]):
        good = server.state == "connected"
        state = Text("recorded" if server.recorded else server.state, "green" if good else "yellow")
        detail = _server_detail(server, offered[server.name])
        # Consecutive servers with the same remedy show it once, after the last.
        if server.remedy and not (following and following.remedy == server.remedy):
            detail.append(f"\n→ {one_line(server.remedy)}", "dim")
        table.add_row(one_line(server.name), state, detail)
    if unnamed:
        recorded = all(server.recorded for server in sound)
        state = Text("recorded" if recorded else "connected", "green")
        table.add_row(counted(len(unnamed), "server"), state, counted(sum(offered[name] for name in unnamed), "tool"))
    yield Text("\nservers", "bold")
    yield _indented(table)


def _server_detail(server: ServerStatus, tools: int) -> Text:
    parts = [counted(tools, "tool") if tools else None, server.detail and sanitize(server.detail)]
    return Text("; ".join(filter(None, parts)))


def _agent_section(unavailable: Mapping[str, str | None]) -> Iterator[RenderableType]:
    available = ", ".join(one_line(name) for name, why in unavailable.items() if why is None)
    yield Text("\nagents", "bold")
    yield _indented(Text(available))
    for name, why in unavailable.items():
        if why:
            yield _indented(Text.assemble(one_line(name), (f" is unavailable: {one_line(why)}", "yellow")))


def explanation(node: ToolNode) -> Iterator[RenderableType]:
    mark, colour = MARKS[node.state]
    state = f"{node.state}, always refused" if node.refused else node.state
    yield Text.assemble((one_line(node.name), "bold"), "  ", (f"{mark} {state}", f"bold {colour}"))
    if tool := node.tool:
        origin = f"{tool.raw_name} of server {tool.server}" if tool.server else "built in"
        yield Text(one_line(f"{origin}, ~{tool.spec.tokens:,} tokens"), "dim")
    yield from _trail(node)


def _trail(node: ToolNode) -> Iterator[RenderableType]:
    table = _rows()
    for step in node.trail:
        removes = node.state == "removed" and step is node.trail[-1]
        table.add_row(Text("✗", "red") if removes else Text("✓", "green"), step.stage, _step(step))
    if node.refused:
        table.add_row(Text("✗", "red"), "call", _step(node.refused))
    yield Text()
    yield _indented(table)


def _step(step: Step) -> Text:
    text = Text(sanitize(step.reason))
    if step.source:
        text.append(f"\n{one_line(step.source)}", "dim")
    return text.append(f"\n→ {one_line(step.remedy)}", "yellow") if step.remedy else text


def _indented(part: RenderableType) -> Padding:
    return Padding(part, (0, 0, 0, 2), expand=False)


def _rows() -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=28, no_wrap=True, overflow="ellipsis")
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    return table
