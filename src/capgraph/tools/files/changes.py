"""What Write, Edit and NotebookEdit share: the guards before a change, its preview, and the write."""

import os
from _thread import allocate_lock
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from msgspec import Struct

from capgraph.core.actions import Action, Writes
from capgraph.core.encoding import Encoding, decode
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool, ToolError
from capgraph.core.tools import Json
from capgraph.system.files import locked, rewrite, write_atomic
from capgraph.system.folders import user_folder
from capgraph.tools.disk import explained, fingerprint, in_thread, open_regular, pinned, read_up_to, read_whole
from capgraph.tools.inputs import file_action, shown, with_absolute, without_nulls

_CONTEXT = 3
_MAX_COMPARED = 2_000**2
_MAX_PREVIEWED = 5_000

_changing = allocate_lock()
"""Agents run side by side, and no change may land between another's read and its write."""


class NewContent(Struct, frozen=True):
    data: bytes
    summary: str
    whole: bool = False
    """The agent gave all of the content, and so knows it."""


class FileChanger(Tool):
    """A tool that replaces the content of the one file that its main field names."""

    @abstractmethod
    def change(self, arguments: Json, before: bytes | None) -> NewContent:
        """The new content, given the old. None is a file that does not exist."""

    def check_seen(self, arguments: Json, *, changed: bool, context: Context) -> None:
        """Refuse, if need be, to change content that the agent has not seen. Unless `changed`, it read part or none."""
        if changed:
            raise ToolError(f"{arguments[self._field]} has changed since it was read. Read it again, then redo this.")

    @property
    def _field(self) -> str:
        assert self.info.main_field
        return self.info.main_field

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        path = arguments.get(self._field)
        if isinstance(path, str) and path.endswith(("/", os.sep)):
            raise ToolError(f"{path} names a folder. Give the path of a file.")
        return with_absolute(without_nulls(arguments), self._field, context, creates=self.info.name == "Write")

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return file_action(Writes, arguments[self._field], context)

    def preview(self, arguments: Json, context: Context) -> str | None:
        path = arguments[self._field]
        try:
            with explained("read", path):
                before, _ = self._current(arguments, context)
            after = self.change(arguments, before).data
        except ToolError:
            return None
        return _diff(shown(path, context.workspace.root), before, after)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return await in_thread(self._apply, arguments, context)

    def _apply(self, arguments: Json, context: Context) -> ToolResult:
        path = arguments[self._field]
        with _alone(), explained("write", path):
            before, known = self._current(arguments, context)
            change = self.change(arguments, before)
            if change.data != before:
                with _held(path, context) as held:
                    _save(held, before, change.data)
        real = os.path.realpath(path)
        if known or change.whole:
            context.report(Effects(seen={real: fingerprint(change.data)}))
        elif context.facts.seen.get(real, b"").startswith(fingerprint(before or b"")):  # read in part; lines have moved
            context.report(Effects(seen={real: read_up_to(fingerprint(change.data), 1)}))
        return ToolResult.of(f"{shown(path, context.cwd)}: {change.summary}")

    def _current(self, arguments: Json, context: Context) -> tuple[bytes | None, bool]:
        """The content of a file that may be changed, and whether the agent has seen all of it."""
        path = arguments[self._field]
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
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def with_line_end(text: str, end: str) -> str:
    """The text with `end` for each bare newline. A CRLF that it spells out stays."""
    return text if end == "\n" else text.replace("\r\n", "\n").replace("\n", end)


@contextmanager
def _alone() -> Iterator[None]:
    """Against the agents of other processes too, unless the state folder cannot be written."""
    with _changing, ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(locked(user_folder("state", "editing.lock")))
        yield


def _held(path: str, context: Context) -> AbstractContextManager[str]:
    """A write that is allowed because a sandboxed command could make it must not get any further than one."""
    if sandbox := any(isinstance(each, Writes) and each.in_sandbox for each in context.actions) and context.sandbox:
        return pinned(path, lambda real: sandbox.permits(Writes(real)))
    return nullcontext(path)


def _save(path: str, before: bytes | None, data: bytes) -> None:
    if before is None:
        write_atomic(path, data)
        return
    with open_regular(path, follow=False) as file:
        if read_whole(file) != before:
            raise ToolError(f"{path} changed while it was being edited. Read it again, then redo this.")
    # Renaming over a file needs no permission on it, so that is checked here.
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
    from difflib import SequenceMatcher

    start = max(_common(old, new) - _CONTEXT, 0)
    end = max(_common(old[start:][::-1], new[start:][::-1]) - _CONTEXT, 0)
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


def _common(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(old), len(new)))


def _span(start: int, length: int) -> str:
    """A diff counts lines from 1, and names an empty range by the line before it."""
    return f"{start + 1 if length else start},{length}"
