"""What Write, Edit and NotebookEdit share: the guards before a change, its preview, and the atomic write."""

import os
import sys
from _thread import allocate_lock
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from capgraph.core.actions import Action, Writes
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.tools import Json
from capgraph.system.files import locked, write_atomic
from capgraph.system.folders import user_folder
from capgraph.tools.disk import explained, fingerprint, in_thread, open_regular, read_whole
from capgraph.tools.encodings import detect
from capgraph.tools.inputs import shown, with_absolute, without_nulls

_CONTEXT = 3
_MAX_COMPARED = 2_000
_MAX_PREVIEWED = 5_000

_changing = allocate_lock()
"""Agents run side by side, and no change may land between another's read and its write."""


class Change(Struct, frozen=True):
    data: bytes
    summary: str


class FileChanger(Tool):
    """A tool that replaces the content of the one file that its main field names."""

    @abstractmethod
    def change(self, arguments: Json, before: bytes | None) -> Change:
        """The new content, given the old. None is a file that does not exist."""

    @property
    def _field(self) -> str:
        assert self.info.main_field
        return self.info.main_field

    def normalise(self, arguments: Json, context: Context) -> Json:
        path = arguments.get(self._field)
        if isinstance(path, str) and path.endswith(("/", os.sep)):
            raise ToolError(f"{path} names a folder. Give the path of a file.")
        return with_absolute(without_nulls(arguments), self._field, context)

    def actions(self, arguments: Json, context: Context) -> Sequence[Action]:
        return (Writes(arguments[self._field]),)

    def preview(self, arguments: Json, context: Context) -> str | None:
        path = arguments[self._field]
        try:
            with explained("read", path):
                before = _current(path, context)
            after = self.change(arguments, before).data
        except ToolError:
            return None
        return _diff(shown(path, context.workspace.root), before, after)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return await in_thread(self._apply, arguments, context)

    def _apply(self, arguments: Json, context: Context) -> ToolResult:
        path = arguments[self._field]
        with _alone(), explained("write", path):
            before = _current(path, context)
            change = self.change(arguments, before)
            if before is None:
                write_atomic(path, change.data)
            elif change.data != before:
                _replace(path, change.data)
            context.report(Effects(seen={os.path.realpath(path): fingerprint(change.data)}))
        return ToolResult.of(f"{shown(path, context.cwd)}: {change.summary}")


@contextmanager
def _alone() -> Iterator[None]:
    """Against the agents of other processes too, unless the state folder cannot be written."""
    with _changing, ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(locked(user_folder("state", "editing.lock")))
        yield


def _current(path: str, context: Context) -> bytes | None:
    """The content of a file that may be changed."""
    if os.path.islink(path):
        raise ToolError(f"{path} is a symbolic link. To change its target, name that: {os.path.realpath(path)}")
    try:
        with open_regular(path) as file:
            data = read_whole(file)
    except FileNotFoundError:
        return None
    if context.facts.seen.get(os.path.realpath(path)) not in (None, fingerprint(data)):
        raise ToolError(f"{path} has changed since it was read. Read it again, then redo the change.")
    return data


def _replace(path: str, data: bytes) -> None:
    old = os.stat(path)
    # Renaming over a file needs no permission on it, so that is checked here.
    if not old.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise ToolError(f"{path} is read-only.")
    write_atomic(path, data)
    new = os.stat(path)
    if sys.platform != "win32" and (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        with suppress(PermissionError):
            os.chown(path, old.st_uid, old.st_gid, follow_symlinks=False)


def _diff(name: str, before: bytes | None, after: bytes) -> str:
    old, new = _lines(before or b""), _lines(after)
    lines = ["--- /dev/null" if before is None else f"--- a/{name}", f"+++ b/{name}", *_hunks(old, new)]
    if len(lines) > _MAX_PREVIEWED:
        lines[_MAX_PREVIEWED:] = [f"[{len(lines) - _MAX_PREVIEWED:,} more lines]"]
    return "\n".join(lines) + "\n"


def _lines(data: bytes) -> list[str]:
    encoding = detect(data)
    text = data[len(encoding.mark) :].decode(encoding.name, "replace").replace("\r\n", "\n")
    lines = text.split("\n")
    last = lines.pop()
    return [*lines, last + "\n\\ No newline at end of file"] if last else lines


def _hunks(old: list[str], new: list[str]) -> list[str]:
    """Comparing is quadratic, so equal ends are set aside first, and a vast rest is shown as one replacement."""
    from difflib import SequenceMatcher

    start = max(_common(old, new) - _CONTEXT, 0)
    end = max(_common(old[start:][::-1], new[start:][::-1]) - _CONTEXT, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    groups: list[Sequence[tuple[str, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    if min(len(old), len(new)) <= _MAX_COMPARED:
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
