"""From renderables to lines for the terminal. Every line passes through here, so no untrusted escape gets out."""

import re
from collections.abc import Iterator

from rich.cells import chop_cells
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from capgraph.cli.output import has_colour, one_line, sanitize
from capgraph.core.text import escaped

_THEME = Theme({"markdown.code": "cyan", "markdown.h2": "bold underline", "markdown.h3": "bold"})
_BLANK_LETTERS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
"""Unicode calls these printable, and a terminal shows nothing for them."""
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class Painter:
    def __init__(self, *, stderr: bool) -> None:
        self._console = Console(theme=_THEME, markup=False, emoji=False, highlight=False)
        self._colours = ColorSystem.STANDARD if has_colour(stderr=stderr) else None

    def lines(self, width: int, *parts: RenderableType) -> list[str]:
        options = self._console.options.update_width(max(width, 10))
        return [self._line(line) for part in parts for line in self._console.render_lines(part, options, pad=False)]

    def _line(self, segments: list[Segment]) -> str:
        while segments and not segments[-1].text.strip(" "):
            segments.pop()
        if segments:
            segments[-1] = segments[-1]._replace(text=segments[-1].text.rstrip(" "))
        return "".join(self._styled(sanitize(segment.text), segment.style) for segment in segments)

    def _styled(self, text: str, style: Style | None) -> str:
        return style.update_link().render(text, color_system=self._colours) if style else text


def spelt_out(text: str) -> str:
    """One line in which every character can be seen. Stricter than `sanitize`, for what the user is to approve."""
    return _BLANK_LETTERS.sub(lambda found: ascii(found[0])[1:-1], escaped(text))


class Verbatim:
    """Text with nothing left out. A margin marks it as not capgraph's own words, and marks each folded line."""

    def __init__(self, text: str, *, diff: bool = False) -> None:
        self._text = text
        self._diff = diff

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        margin = Style(dim=True)
        for line in self._text.split("\n"):
            style = Style.parse(_DIFF_STYLES.get(line[:1], "none") if self._diff else "bold")
            shown = spelt_out(line.replace("\t", "    ") if self._diff else line)
            for at, piece in enumerate(chop_cells(shown, options.max_width - 4) or [""]):
                yield from (Segment("  ↪ " if at else "  │ ", margin), Segment(piece, style), Segment.line())


def hanging(mark: Text, body: RenderableType) -> Table:
    """A body that wraps beside its mark."""
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(mark, body)
    return table


def clipped(*parts: str | tuple[str, str]) -> Text:
    """One row of the screen, however long its parts are."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def remark(text: str, style: str = "dim", mark: str = "·") -> Table:
    return hanging(Text(mark, style), Text(sanitize(text), style))


def warning(text: str) -> Table:
    return remark(text, "yellow", "!")


def failure(text: str) -> Table:
    return remark(text, "red", "✗")


def brief(text: object) -> str:
    """Enough of an untrusted text to fill one row."""
    return one_line(str(text)[:500])
