"""The matrix for a terminal: a table of the agents, then a mark for each of them against each tool."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from string import ascii_uppercase

from msgspec import Struct
from rich.cells import cell_len
from rich.text import Text

from capgraph.cli.output import one_line
from capgraph.cli.render.graph_text import FOLD_ABOVE, MARKS
from capgraph.core.text import counted
from capgraph.review.report.matrix import CellState, Column, Group, Matrix, ToolRow, cell_state

_MARKS: Mapping[CellState, tuple[str, str]] = {
    "loaded": MARKS["loaded"],
    "deferred": MARKS["deferred"],
    "removed": MARKS["removed"],
    "refused": ("✗", "red"),
    "absent": (" ", ""),
}
_KEYS = ascii_uppercase + "123456789"
"""Column headings. More agents than these, or than fit, go in further bands."""
_LEAST_FOR_NAMES = 24
_CLUSTER = 5
_HEADING_EVERY = 40

RowStates = tuple[CellState, ...]


class GridLine(Struct, frozen=True):
    name: str
    note: str = ""
    pattern: RowStates | None = None
    """None for a title."""


def matrix_page(matrix: Matrix, width: int, *, unfolded: bool = False) -> Iterator[Text]:
    fold = not unfolded and len(matrix.rows) > FOLD_ABOVE
    lines = list(_folded(matrix.groups) if fold else _listed(matrix.groups))
    clusters = max(1, (width - _LEAST_FOR_NAMES) // (_CLUSTER + 1))
    size = min(len(_KEYS), clusters * _CLUSTER)
    for start in range(0, len(matrix.columns), size):
        band = slice(start, start + size)
        yield from _agents(matrix.columns[band], width)
        yield from _grid(lines, band, len(matrix.columns[band]), width)
        yield Text()
    yield from _server_problems(matrix.groups)
    legend = [(*_MARKS[state], state) for state in ("loaded", "deferred", "removed")]
    legend.append((*_MARKS["refused"], "visible, always refused"))
    yield Text("  ").join(Text.assemble((mark, colour), f" {meaning}") for mark, colour, meaning in legend)
    more = "; --all names each tool" if fold else ""
    yield Text(f"Tokens are estimates. `explain TOOL` says why{more}.", "dim")


def _server_problems(groups: Sequence[Group]) -> Iterator[Text]:
    for group in groups:
        if (server := group.server) and server.state != "connected":
            remedy = f" ({server.remedy})" if server.remedy else ""
            yield Text(one_line(f"server {server.name}: {server.detail or server.state}{remedy}"), "yellow")


def _agents(columns: Sequence[Column], width: int) -> Iterator[Text]:
    heading = f"{'loaded':>7}{'deferred':>9}{'refused':>8}{'~tokens':>9}"
    names = [one_line(column.definition.name) for column in columns]
    room = max(8, min(max(map(cell_len, names)), width - len(heading) - 14))
    yield Text(f"  {'agent':<{room}}  {'role':<10}{heading}", "dim")
    for key, name, column in zip(_KEYS, names, columns, strict=False):
        flow = column.flow
        tail = f"{flow.loaded.tools:>7,}{flow.deferred.tools:>9,}{flow.refused.tools:>8,}{flow.loaded.tokens:>9,}"
        yield Text.assemble((f"{key} ", "bold"), _fitted(Text(name), room), f"  {column.launch.role:<10}{tail}")
        if column.unavailable:
            yield Text(f"    unavailable: {one_line(column.unavailable)}", "yellow")


def _grid(lines: Sequence[GridLine], band: slice, agents: int, width: int) -> Iterator[Text]:
    longest = max((_caption(line, width).cell_len for line in lines if line.pattern), default=0)
    gap = " " if min(longest, _LEAST_FOR_NAMES) + 2 * agents + agents // _CLUSTER < width else ""
    keys = _spaced([(key, "bold") for key in _KEYS[:agents]], gap)
    room = min(max(longest + 1, _LEAST_FOR_NAMES), width - keys.cell_len)
    since_heading = _HEADING_EVERY

    @cache
    def marks(pattern: RowStates) -> Text:
        return _spaced([_MARKS[state] for state in pattern], gap)

    for line in lines:
        if line.pattern is not None:
            yield _fitted(_caption(line, room), room) + marks(line.pattern[band])
        else:
            yield Text()
            if since_heading >= _HEADING_EVERY:
                since_heading = 0
                yield Text(" " * room) + keys
            yield _fitted(_caption(line, width), width)
        since_heading += 1


def _spaced(marks: Sequence[tuple[str, str]], gap: str) -> Text:
    text = Text()
    for index, (mark, style) in enumerate(marks):
        text.append(gap + " " * (index % _CLUSTER == 0)).append(mark, style)
    return text


def _caption(line: GridLine, width: int) -> Text:
    """Truncate the name and keep the note, which may say that the line stands for many tools."""
    name = Text(one_line(line.name), "bold") if line.pattern is None else Text(f"  {one_line(line.name)}")
    note = f"  {one_line(line.note)}" if line.note else ""
    name.truncate(max(8, width - cell_len(note)), overflow="ellipsis")
    return Text.assemble(name, (note, "dim"))


def _fitted(text: Text, width: int) -> Text:
    text.truncate(width, overflow="ellipsis", pad=True)
    return text


def _pattern(row: ToolRow) -> RowStates:
    return tuple(map(cell_state, row.cells))


def _title(group: Group) -> GridLine:
    notes = (group.owner and f"of {group.owner}", group.state != "connected" and group.state)
    return GridLine(group.name, ", ".join(note for note in notes if note))


def _listed(groups: Sequence[Group]) -> Iterator[GridLine]:
    for group in groups:
        yield _title(group)
        yield from (GridLine(row.label, pattern=_pattern(row)) for row in group.rows)


def _folded(groups: Sequence[Group]) -> Iterator[GridLine]:
    """A server's tools share a line where every agent treats them alike, and so do whole servers."""
    alike: dict[tuple[RowStates, str | None], list[Group]] = {}
    for group in groups:
        rows: dict[RowStates, list[ToolRow]] = {}
        for row in group.rows:
            rows.setdefault(_pattern(row), []).append(row)
        if group.server is None:
            yield from _listed([group])
        elif len(rows) == 1 and not group.owner:
            alike.setdefault((next(iter(rows)), group.state), []).append(group)
        else:
            yield _title(group)
            yield from (GridLine(same[0].label, _more(same), pattern) for pattern, same in rows.items())
    for state in dict.fromkeys(state for _, state in alike):
        yield GridLine("Whole servers", "" if state == "connected" else state or "")
        for (pattern, of), servers in alike.items():
            if of == state:
                tools = counted(sum(len(group.rows) for group in servers), "tool")
                name = servers[0].name if len(servers) == 1 else counted(len(servers), "server")
                yield GridLine(name, tools, pattern)


def _more(rows: Sequence[ToolRow]) -> str:
    return f"and {len(rows) - 1:,} more" if len(rows) > 1 else ""
