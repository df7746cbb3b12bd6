"""What Write, Edit and NotebookEdit share: the guards before a change, its preview, and the write."""

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from capgraph.core.actions import Writes
from capgraph.core.encoding import Encoding, decode
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, ToolError
from capgraph.core.text import shared_start
from capgraph.core.tools import Json
from capgraph.system.files import locked, rewrite, write_atomic
from capgraph.system.folders import user_folder
from capgraph.tools.files.disk import explained, fingerprint, open_regular, read_up_to, read_whole, shown

_CONTEXT = 3
_MAX_COMPARED = 2_000**2
_MAX_PREVIEWED = 5_000

_changing = threading.Lock()
"""Agents run side by side, so each change holds this lock from its read to its write."""


class NewContent(Struct, frozen=True):
    data: bytes
    summary: str
    whole: bool = False
    """The agent supplied the whole content, so the file counts as read."""


class FileChanger(ABC):
    """Replaces the content of one file. A subclass says what the new content is."""

    field = "file_path"
    """The input field that names the file."""

    @abstractmethod
    def change(self, arguments: Json, before: bytes | None) -> NewContent:
        """The new content, given the old. None is a file that does not exist."""

    def check_seen(self, arguments: Json, *, changed: bool, context: Context) -> None:
        """Guard content that the agent has not seen: the file `changed` after its Read, or was not all read."""
        if changed:
            raise ToolError(f"{arguments[self.field]} has changed since it was read. Read it again, then redo this.")

    def preview(self, arguments: Json, context: Context) -> str | None:
        path = arguments[self.field]
        try:
            with explained("read", path):
                before, _ = self._current(arguments, context)
            after = self.change(arguments, before).data
        except ToolError:
            return None
        return _diff(shown(path, context.workspace.root), before, after)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return await asyncio.to_thread(self._apply, arguments, context)

    def _apply(self, arguments: Json, context: Context) -> ToolResult:
        path = arguments[self.field]
        with _exclusively(), explained("write", path):
            before, known = self._current(arguments, context)
            change = self.change(arguments, before)
            if change.data != before:
                with _pinned(path, context) as pinned:
                    _save(pinned, before, change.data)
        real = os.path.realpath(path)
        if known or change.whole:
            context.report(Effects(seen={real: fingerprint(change.data)}))
        elif context.facts.seen.get(real, b"").startswith(fingerprint(before or b"")):
            # The file was partly read, and the change may have moved its lines. So count all lines as unread.
            context.report(Effects(seen={real: read_up_to(fingerprint(change.data), 1)}))
        return ToolResult.of(f"{shown(path, context.cwd)}: {change.summary}")

    def _current(self, arguments: Json, context: Context) -> tuple[bytes | None, bool]:
        """The content of a file that may be changed, and whether the agent has seen all of it."""
        path = arguments[self.field]
        if os.path.islink(path):
            raise ToolError(f"{path} is a symbolic link. To change its target, name that: {os.path.realpath(path)}")
        try:
            with open_regular(path) as file:
                data = read_whole(file)
        except FileNotFoundError:
            return None, True
        seen = context.facts.seen.get(os.path.realpath(path))
        content = fingerprint(data)
        known = seen == content or (seen is None and not data)
        if not known:
            self.check_seen(arguments, changed=seen is not None and not seen.startswith(content), context=context)
        return data, known


def encoded(text: str, encoding: Encoding) -> bytes:
    try:
        return text.encode(encoding.name, "surrogateescape")
    except UnicodeEncodeError as error:
        raise ToolError(
            f"The file's encoding, {encoding.name}, has no {text[error.start]!a}. "
            "Use an escape sequence, or convert the file first. Nothing was written."
        ) from None


def saved_like(text: str, old: bytes, encoding: Encoding) -> bytes:
    """The text with the encoding, the byte order mark and the usual line end of the old content."""
    before = old.decode(encoding.name, "replace")
    if before.startswith("\ufeff"):
        text = "\ufeff" + text.removeprefix("\ufeff")
    return encoded(with_line_end(text, line_end(before)), encoding)


def line_end(text: str) -> str:
    """The line end that most lines have."""
    if "\n" not in text and "\r" in text:
        return "\r"
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def with_line_end(text: str, end: str) -> str:
    """The text with `end` for each bare newline. A CRLF that it spells out stays."""
    return text if end == "\n" else text.replace("\r\n", "\n").replace("\n", end)


@contextmanager
def _exclusively() -> Iterator[None]:
    """Lock out other changes: those of other processes too, unless the state folder cannot be written."""
    with _changing, ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(locked(user_folder("state", "editing.lock")))
        yield


@contextmanager
def _pinned(path: str, context: Context) -> Iterator[str]:
    """A race-free name for the path, if the write was allowed only because the sandbox permits it.

    A sandboxed command that is still running could swap a folder for a link after the path was judged. So the folder
    is opened, judged again, and reached through its descriptor. Missing folders are made.
    """
    sandbox = any(isinstance(each, Writes) and each.in_sandbox for each in context.actions) and context.sandbox
    if not sandbox:
        yield path
        return
    folder, names = os.path.dirname(path), [os.path.basename(path)]
    while not os.path.exists(folder):
        folder, names = os.path.dirname(folder), [os.path.basename(folder), *names]
    with ExitStack() as stack:
        stack.callback(os.close, held := os.open(folder, os.O_PATH))
        if not sandbox.permits(Writes(os.path.join(os.readlink(f"/proc/self/fd/{held}"), *names))):
            raise ToolError(f"{path} no longer leads where it did when this call was allowed. Try again.")
        for name in names[:-1]:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=held)
            stack.callback(os.close, held := os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=held))
        try:
            yield (name := f"/proc/self/fd/{held}/{names[-1]}")
        except ToolError as error:
            raise ToolError(str(error).replace(name, path)) from None


def _save(path: str, before: bytes | None, data: bytes) -> None:
    if before is None:
        write_atomic(path, data)
        return
    with open_regular(path, follow=False) as file:
        if read_whole(file) != before:
            raise ToolError(f"{path} changed while it was being edited. Read it again, then redo this.")
    # Check write permission ourselves, since renaming over a read-only file would succeed.
    if not os.stat(path).st_mode & 0o222 or not os.access(path, os.W_OK):
        raise ToolError(f"{path} is read-only.")
    rewrite(path, data)


def _diff(name: str, before: bytes | None, after: bytes) -> str:
    old, new = _lines(before or b""), _lines(after)
    lines = ["--- /dev/null" if before is None else f"--- a/{name}", f"+++ b/{name}", *_hunks(old, new)]
    if len(lines) > _MAX_PREVIEWED:
        lines[_MAX_PREVIEWED:] = [f"[{len(lines) - _MAX_PREVIEWED:,} more lines]"]
    return "\n".join(lines) + "\n"


def _lines(data: bytes) -> list[str]:
    lines = decode(data).replace("\r\n", "\n").split("\n")
    last = lines.pop()
    return [*lines, last + "\n\\ No newline at end of file"] if last else lines


def _hunks(old: list[str], new: list[str]) -> list[str]:
    """Comparing is quadratic, so equal ends are set aside first, and a vast rest is shown as one replacement."""
    from difflib import SequenceMatcher  # only a preview needs it

    start = max(shared_start(old, new) - _CONTEXT, 0)
    end = max(shared_start(old[start:][::-1], new[start:][::-1]) - _CONTEXT, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    groups: list[Sequence[tuple[str, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    if len(old) * len(new) <= _MAX_COMPARED:
        groups = list(SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT))
    lines = []
    for group in groups:
        (_, old_from, _, new_from, _), (_, _, old_to, _, new_to) = group[0], group[-1]
        lines.append(
            f"@@ -{_span(start + old_from, old_to - old_from)} +{_span(start + new_from, new_to - new_from)} @@"
        )
        for kind, old_from, old_to, new_from, new_to in group:
            lines += [(" " if kind == "equal" else "-") + line for line in old[old_from:old_to]]
            lines += ["+" + line for line in new[new_from:new_to] if kind != "equal"]
    return lines


def _span(start: int, length: int) -> str:
    """A diff counts lines from 1, and names an empty range by the line before it."""
    return f"{start + 1 if length else start},{length}"
