"""What the transcript keeps of a finished call: its line, and a preview of its result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import unified_diff

from rich.console import RenderableType
from rich.text import Text

from capgraph.cli.output import sanitize
from capgraph.cli.render.narration import call_detail
from capgraph.cli.terminal.paint import brief, clipped, hanging
from capgraph.core.events import CallFinished
from capgraph.core.messages import ToolCall
from capgraph.core.text import counted
from capgraph.core.tools import Json

_PREVIEW = 4
_DIFF_ROWS = 12
_TODO_STYLES = {"pending": ("☐", ""), "in_progress": ("▸", "bold"), "completed": ("☑", "dim")}


def title(call: ToolCall, root: str) -> tuple[tuple[str, str], str]:
    return (brief(call.name), "bold"), f" {call_detail(call, root=root)}"


def finished_call(event: CallFinished, root: str, *, who: str = "", seen: bool = False) -> Iterator[RenderableType]:
    """`who` names an agent other than the main thread. `seen` says that the user has had the change before them."""
    decision, failed = event.decision, event.result.is_error
    mark = ("✗ ", "red") if failed else ("✓ ", "green")
    yield clipped(mark, (f"{who}: " if who else "", "magenta"), *title(event.call, root))
    if decision and decision.verdict != "allow":
        for reason in () if seen else decision.deciding[:_PREVIEW]:
            source = f" ({reason.rule.source})" if reason.rule and reason.rule.source else ""
            yield hanging(Text(" "), Text(brief(f"refused: {reason.why}{source}"), "red"))
    elif failed:
        yield from _failure(event)
    elif not who:
        preview = _PREVIEWS.get(event.call.name, _head)
        yield from _head(event) if seen and preview is _change else preview(event)


def todo_list(todos: Sequence[Json]) -> Iterator[RenderableType]:
    for todo in todos:
        box, style = _TODO_STYLES[todo["status"]]
        yield hanging(Text(f"  {box}", style), Text(brief(todo["content"]), style))


def _lines(event: CallFinished) -> list[str]:
    return event.result.text.strip("\n").split("\n") if event.result.text.strip() else []


def _row(line: str, style: str = "dim") -> Text:
    return clipped((f"  {sanitize(line[:500].rstrip()).expandtabs(4)}", style))


def _rest(hidden: int) -> list[Text]:
    return [_row(f"… {counted(hidden, 'more line')}")] if hidden > 0 else []


def _head(event: CallFinished) -> list[Text]:
    lines = _lines(event)
    return [*map(_row, lines[:_PREVIEW]), *_rest(len(lines) - _PREVIEW)]


def _failure(event: CallFinished) -> list[RenderableType]:
    """The first line says what went wrong, and the last ones often say why."""
    lines = _lines(event)
    return [hanging(Text(" "), Text(brief(lines[0]), "red")), *_last(lines[1:])] if lines else []


def _tail(event: CallFinished) -> list[Text]:
    return _last(_lines(event))


def _last(lines: Sequence[str]) -> list[Text]:
    return [*_rest(len(lines) - _PREVIEW), *map(_row, lines[-_PREVIEW:])]


def _size(event: CallFinished) -> list[Text]:
    return [_row(counted(len(lines), "line"))] if (lines := _lines(event)) else []


def _change(event: CallFinished) -> list[Text]:
    before, after = (str(event.call.arguments.get(key, "")).split("\n") for key in ("old_string", "new_string"))
    lines = [line for line in list(unified_diff(before, after, n=1, lineterm=""))[2:] if not line.startswith("@@")]
    rows = (_row(line, {"+": "green", "-": "red"}.get(line[0], "dim")) for line in lines[:_DIFF_ROWS])
    return [*rows, *_rest(len(lines) - _DIFF_ROWS)]


def _found(event: CallFinished) -> list[Text]:
    return [_row(f"loaded {', '.join(event.result.found)}")] if event.result.found else _head(event)


_PREVIEWS: Mapping[str, Callable[[CallFinished], list[Text]]] = {
    "Bash": _tail,
    "PowerShell": _tail,
    "Read": _size,
    "WebFetch": _size,
    "Edit": _change,
    "ToolSearch": _found,
}
