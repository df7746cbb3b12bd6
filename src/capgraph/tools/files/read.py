"""Read: numbered lines of a text file of any size, an image, a notebook's cells or a PDF's text."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import BinaryIO

from capgraph.core.actions import Action, Reads
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.encoding import encoding_of
from capgraph.core.facts import Effects
from capgraph.core.messages import Content, Text, ToolResult
from capgraph.core.ports import Context, InputContext, Tool, ToolError
from capgraph.core.text import counted
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.disk import (
    MAX_WHOLE,
    explained,
    fingerprint,
    first_unread,
    in_place,
    in_thread,
    is_small,
    open_regular,
    read_up_to,
    read_whole,
    whole_characters,
)
from capgraph.tools.files import notebooks
from capgraph.tools.images import as_image
from capgraph.tools.inputs import fields, file_action, integer, string, with_absolute, without_nulls
from capgraph.wire.images import MAX_BYTES

_LINES = 2_000
_LINE_WIDTH = 2_000
_BUDGET = 45_000
"""Characters in one result. It is under the size at which a result goes to a file, which would need reading in turn."""
_IMAGE_COST = 4_000


class Read(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "Read",
            f"Read a file. Text comes as numbered lines, up to {_LINES} at a time. "
            "Also shows images, the cells of a Jupyter notebook and the text of a PDF.",
            fields(
                "file_path",
                file_path=string("Absolute, or relative to the working directory."),
                offset=integer("The first line (or cell) to show, from 1."),
                limit=integer("How many to show.", 1),
                pages=string('The pages of a PDF, such as "3" or "1-5".', empty=True),
            ),
        ),
        simple=True,
        access="actions",
        main_field="file_path",
    )

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return with_absolute(without_nulls(arguments), "file_path", context)

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return file_action(Reads, arguments["file_path"], context)

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        path = arguments["file_path"]
        first, limit = max(int(arguments.get("offset", 1)), 1), int(arguments.get("limit", _LINES))
        step = in_place if is_small(path) else in_thread
        with explained("read", path), await step(_open, path, context) as file:
            # Closing the file on cancellation also stops the thread that is reading it.
            head, content = await step(_content, file)
            shown, following = (
                (None, None) if head.startswith(b"%PDF-") else await step(_show, file, head, first, limit)
            )
        real = context.workspace.files.real(path)
        unread = first_unread(context.facts.seen.get(real), content)
        if unread is not None and first <= unread:  # a page counts only if it leaves no gap before it
            unread = following and max(unread, following)
        context.report(Effects(seen={real: read_up_to(content, unread)}))
        if shown:
            return shown
        from capgraph.tools.files.pdf import pdf_text

        return await pdf_text(path, arguments.get("pages"))


def _open(path: str, context: Context) -> BinaryIO:
    if os.path.isdir(path):
        raise ToolError(f"{path} is a folder, not a regular file. Glob lists what is in it.")
    try:
        return open_regular(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise ToolError(f"{path} is a link to {os.readlink(path)}, which does not exist.") from None
        folder, name = os.path.split(path)
        near = did_you_mean(name, context.workspace.files.names(folder)[:5_000])
        hint = f" Did you mean {near}?" if near and context.may_read(os.path.join(folder, near)) else ""
        raise ToolError(f"{path} does not exist.{hint}") from None


def _content(file: BinaryIO) -> tuple[bytes, bytes]:
    """The file's content, or the start of one that is too large to hold, with its fingerprint."""
    editable = os.fstat(file.fileno()).st_size <= MAX_WHOLE
    data = file.read(MAX_WHOLE if editable else MAX_BYTES + 1)
    return data, fingerprint(data)


def _show(file: BinaryIO, head: bytes, first: int, limit: int) -> tuple[ToolResult, int | None]:
    """One page, and the offset of the next if the file goes on."""
    if not head:
        return ToolResult.of("[The file is empty.]"), None
    if image := as_image(head):
        return ToolResult((image,)), None
    size = os.fstat(file.fileno()).st_size
    if not (encoding := encoding_of(head if len(head) == size else whole_characters(head))):
        problem = f"{file.name} is a binary file of {counted(size, 'byte')}, which cannot be shown as text."
        return ToolResult.error(problem), None
    if file.name.lower().endswith(".ipynb"):
        with suppress(ToolError):  # a broken notebook is shown as text, so that it can be mended
            return _show_cells(notebooks.parse(read_whole(file))["cells"], first, limit)
    file.seek(0)
    with io.TextIOWrapper(file, encoding.name, "replace", newline="\n") as text:
        shown, following = _numbered(_lines(text, _BUDGET if limit == 1 else _LINE_WIDTH), first, limit)
    if not encoding.is_unicode:
        shown += f"\n[The file is not UTF-8, and was read as {encoding.name}. If it looks garbled, that is wrong.]"
    return ToolResult.of(shown), following


def _lines(text: io.TextIOBase, width: int) -> Iterator[str]:
    """Each line, cut to `width`. No more than that of one is ever in memory."""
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
