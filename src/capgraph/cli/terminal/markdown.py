"""Markdown that arrives in pieces. A finished block is drawn once, and only the unfinished block is redrawn."""

import re
from collections.abc import Iterator
from typing import ClassVar

from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table

from capgraph.cli.output import sanitize

LONGEST_BLOCK = 4000
"""Characters. A longer block or line is cut, which bounds the work for one frame."""

_FENCE = re.compile(r"\s*(?:[-*+] +|\d+[.)] +)?(`{3,}(?=[^`]*$)|~{3,})")
_TABLE_RULE = re.compile(r"[ |:]*-[-|: ]*\n")
_LINK_DEFINITION = re.compile(r"^( {0,3})(?=\[[^]]+\]:)")
"""A link definition is shown as text: the renderer would drop it, and its links are in other streamed pieces."""
_AS_WRITTEN = {"html_inline": "text", "html_block": "code_block", "softbreak": "hardbreak"}
"""rich would drop the `<T>` of `List<T>`, and join lines that a model means to keep apart."""


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        code = self.text.plain.removesuffix("\n")
        yield Padding(Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True), (0, 0, 0, 2))


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Markdown(markdown.Markdown):
    """A link shows its address, and HTML is text."""

    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__(sanitize(text), hyperlinks=False)
        for block in self.parsed:
            for token in (block, *(block.children or ())):
                token.type = _AS_WRITTEN.get(token.type, token.type)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        """Without the blank lines that rich puts around some blocks."""
        lines = list(Segment.split_lines(Segment.simplify(self._segments(console, options))))
        filled = [at for at, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
        for line in lines[filled[0] : filled[-1] + 1] if filled else ():
            yield from (*line, Segment.line())

    def _segments(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for part in super().__rich_console__(console, options):
            yield from (part,) if isinstance(part, Segment) else console.render(part, options)


class Blocks:
    """Cuts a stream into pieces that can each be drawn alone. A leading newline asks for a blank line above."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0
        self._partial = ""
        self._fence = ""
        self._reopening: list[str] = []
        """If the current block is cut, its remainder must start with these: its fence, or its table's head."""
        self._apart = True

    @property
    def unfinished(self) -> str:
        text = "".join(self._lines) + self._partial
        if not text.strip():
            return ""
        return ("\n" if self._apart else "") + text.lstrip("\n")

    def feed(self, text: str) -> Iterator[str]:
        """Yields the pieces that this text finishes."""
        *whole, rest = (self._partial + text).split("\n")
        self._partial = ""
        for line in whole:
            for piece in _folded(line):
                yield from self._add(piece + "\n")
        *pieces, rest = _folded(rest)
        for piece in pieces:
            yield from self._add(piece + "\n")
        self._partial = rest

    def _add(self, line: str) -> Iterator[str]:
        after_gap = bool(self._lines) and self._lines[-1].isspace()
        if not self._fence and after_gap and not line[0].isspace():
            yield from self._cut(apart=True)
        elif self._size > LONGEST_BLOCK and (after_gap or not line.isspace()):
            yield from self._cut(apart=False)
        self._lines.append(line if self._fence else _LINK_DEFINITION.sub(r"\1\\", line))
        self._size += len(line)
        self._follow(line)

    def _follow(self, line: str) -> None:
        if self._fence:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._fence, self._reopening = "", []
        elif opening := _FENCE.match(line):
            self._fence, self._reopening = opening[1], [line[opening.start(1) :][:100].rstrip() + "\n"]
        elif "|" in line and _TABLE_RULE.fullmatch(line):
            self._reopening = self._lines[-2:]
        elif line.isspace():
            self._reopening = []

    def _cut(self, *, apart: bool) -> Iterator[str]:
        if piece := self.unfinished:
            yield piece
        self._lines, self._size, self._apart = list(self._reopening), 0, apart


def _folded(line: str) -> Iterator[str]:
    start = 0
    while len(line) - start > LONGEST_BLOCK:
        end = line.rfind(" ", start + LONGEST_BLOCK // 2, start + LONGEST_BLOCK) + 1 or start + LONGEST_BLOCK
        yield line[start:end]
        start = end
    yield line[start:]


def drawn(piece: str) -> list[RenderableType]:
    if not piece:
        return []
    return ["", Markdown(piece)] if piece.startswith("\n") else [Markdown(piece)]


def whole(text: str) -> list[RenderableType]:
    blocks = Blocks()
    return [part for piece in (*blocks.feed(text), blocks.unfinished) for part in drawn(piece)]
