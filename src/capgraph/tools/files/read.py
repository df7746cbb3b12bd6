"""Read: numbered lines of a text file of any size, an image, a notebook's cells or a PDF's text."""

import asyncio
import io
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from capgraph.core.diagnostics import did_you_mean
from capgraph.core.encoding import encoding_of
from capgraph.core.facts import Effects
from capgraph.core.messages import Content, Text, ToolResult
from capgraph.core.ports import Context, ToolError
from capgraph.core.text import counted
from capgraph.core.tools import Json
from capgraph.system.programs import find_program
from capgraph.tools.capture import Capture, run_captured
from capgraph.tools.files import notebooks
from capgraph.tools.files.disk import (
    MAX_WHOLE,
    explained,
    fingerprint,
    first_unread,
    open_regular,
    read_up_to,
    read_whole,
    whole_characters,
)
from capgraph.tools.inputs import READ_LINES
from capgraph.wire.images import MAX_BYTES, as_image

_SMALL = 16 << 10
"""Reading a file of up to this size costs the event loop less than starting a thread would."""
_PIECE = 64 << 10
_LINE_WIDTH = 2_000
_BUDGET = 45_000
"""Characters in one result. A longer result would be saved to a file, which would need a Read of its own."""
_IMAGE_COST = 4_000
_PDF_PAGES = 20
_PDF_SECONDS = 60


async def read(arguments: Json, context: Context) -> ToolResult:
    path = arguments["file_path"]
    first, limit = max(int(arguments.get("offset", 1)), 1), int(arguments.get("limit", READ_LINES))
    with explained("read", path), await _open(path, context) as file:
        if 0 < os.fstat(file.fileno()).st_size <= _SMALL:  # files in /proc claim to be empty
            content, page, following = _page(file, first, limit)
        else:  # on cancellation, closing the file also stops this thread
            content, page, following = await asyncio.to_thread(_page, file, first, limit)
    real = context.workspace.files.real(path)
    unread = first_unread(context.facts.seen.get(real), content)
    if unread is not None and first <= unread:  # a page counts only if it leaves no gap before it
        unread = following and max(unread, following)
    context.report(Effects(seen={real: read_up_to(content, unread)}))
    return page or await _pdf_text(path, arguments.get("pages"), context)


async def _open(path: str, context: Context) -> BinaryIO:
    if os.path.isdir(path):
        raise ToolError(f"{path} is a folder, not a regular file. Glob lists what is in it.")
    try:
        return open_regular(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise ToolError(f"{path} is a link to {os.readlink(path)}, which does not exist.") from None
        folder, name = os.path.split(path)
        near = await asyncio.to_thread(lambda: did_you_mean(name, context.workspace.files.names(folder)[:5_000]))
        hint = f" Did you mean {near}?" if near and context.may_read(os.path.join(folder, near)) else ""
        raise ToolError(f"{path} does not exist.{hint}") from None


def _page(file: BinaryIO, first: int, limit: int) -> tuple[bytes, ToolResult | None, int | None]:
    """The file's fingerprint, one page, and the offset of the next page. A PDF gives no page here."""
    fits = os.fstat(file.fileno()).st_size <= MAX_WHOLE
    head = file.read(MAX_WHOLE if fits else MAX_BYTES + 1)
    page, following = (None, None) if head.startswith(b"%PDF-") else _show(file, head, first, limit)
    return fingerprint(head), page, following


def _show(file: BinaryIO, head: bytes, first: int, limit: int) -> tuple[ToolResult, int | None]:
    if not head:
        return ToolResult.of("[The file is empty.]"), None
    if image := as_image(head):
        return ToolResult((image,)), None
    size = os.fstat(file.fileno()).st_size
    if not (encoding := encoding_of(head if len(head) == size else whole_characters(head))):
        problem = f"{file.name} is a binary file of {counted(size, 'byte')}, which cannot be shown as text."
        return ToolResult.error(problem), None
    notes = []
    if file.name.lower().endswith(".ipynb"):
        try:
            return _show_cells(notebooks.parse(read_whole(file))["cells"], first, limit)
        except ToolError as error:
            notes.append(f"[{str(error).removesuffix('.')}. So it is shown as text.]")
    if not encoding.is_unicode:
        notes.append(f"[The file is not UTF-8, and was read as {encoding.name}. If it looks garbled, that is wrong.]")
    file.seek(0)
    # A lone CR ends a line only in a file with no LF. Elsewhere it would put our numbers out of step with Grep's.
    pieces = (encoding.decode(head[at : at + _PIECE]) for at in range(0, len(head), _PIECE))
    newline = "\n" if any("\n" in piece for piece in pieces) else None
    with io.TextIOWrapper(file, encoding.name, "replace", newline=newline) as text:
        shown, following = _numbered(_lines(text, _BUDGET if limit == 1 else _LINE_WIDTH), first, limit)
    return ToolResult.of("\n".join([shown, *notes])), following


def _lines(text: io.TextIOBase, width: int) -> Iterator[str]:
    """Each line, cut to `width`. The rest of a long line is counted, and never held whole."""
    while piece := text.readline(width + 3):
        line = piece.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
        length = len(line)
        while piece and not piece.endswith("\n"):
            piece = text.readline(1 << 20)
            length += len(piece.rstrip("\r\n"))
        if length > width:
            remedy = "; limit 1 shows more" if width < _BUDGET else ""
            line = f"{line[:width]} [cut: the line has {length:,} characters{remedy}]"
        yield line


def _numbered(lines: Iterator[str], first: int, limit: int) -> tuple[str, int | None]:
    rows: list[str] = []
    number = spent = 0
    for number, line in enumerate(lines, 1):
        if number < first:
            continue
        row = f"{number:6}\t{line}"
        spent += len(row) + 1
        if len(rows) == limit or (rows and spent > _BUDGET):
            return "\n".join([*rows, f"[The file goes on. Continue with offset {number}.]"]), number
        rows.append(row)
    if number and not rows:
        raise ToolError(f"offset {first} is past the end: the file has {counted(number, 'line')}.")
    return "\n".join(rows) or "[The file is empty.]", None


def _show_cells(cells: list[Json], first: int, limit: int) -> tuple[ToolResult, int | None]:
    content: list[Content] = []
    spent = 0
    for index, cell in islice(enumerate(cells), min(first - 1, len(cells)), None):
        parts = list(notebooks.render(cell, index))
        spent += sum(len(part.text) if isinstance(part, Text) else _IMAGE_COST for part in parts)
        if index + 1 - first == limit or (content and spent > _BUDGET):
            content.append(Text(f"[The notebook goes on. Continue with offset {index + 1}.]"))
            return ToolResult(tuple(content)), index + 1
        content += parts
    return ToolResult(tuple(content) or (Text(f"[The notebook has {counted(len(cells), 'cell')}.]"),)), None


async def _pdf_text(path: str, pages: str | None, context: Context) -> ToolResult:
    program = find_program("pdftotext", outside=context.workspace.folders)
    if program is None:
        raise ToolError("Reading a PDF needs the pdftotext program, which is part of poppler, and it is not installed.")
    first, last = _page_range(pages or f"1-{_PDF_PAGES}")
    output = Capture()
    argv = [program, "-q", "-layout", "-enc", "UTF-8", "-f", str(first), "-l", str(last), path, "-"]
    if await run_captured(argv, output, cwd=None, env=os.environ, timeout=_PDF_SECONDS) != 0:
        raise ToolError(f"Cannot read {path}: it is damaged or encrypted, or has no page {first}.")
    texts = output.text().removesuffix("\f").split("\f")
    parts = [f"[page {number}]\n{text.rstrip() or '(no text)'}" for number, text in enumerate(texts, first)]
    if not pages and len(texts) == _PDF_PAGES:
        parts.append(f'[There may be more. Continue with pages "{_PDF_PAGES + 1}-{2 * _PDF_PAGES}".]')
    return ToolResult.of("\n\n".join(parts))


def _page_range(pages: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,5})(?:-([0-9]{1,6}))?", pages.replace(" ", ""))
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ToolError(f'pages is {pages!r}. Give one page or a range, such as "3" or "1-5".')
    return int(match[1]), int(match[2] or match[1])
