"""Moving away a guarded file that a command has planted, so that it never takes effect.

Only what the command's journal shows it made is moved. Anything else is the user's, and stays. Where the journal
cannot tell, a new file stays too, and is reported and held out of force.

Each running command has a record in the state folder, locked for as long as its capgraph lives. Any process can
`sweep` by those records, and one that nobody holds was left by a crash.
"""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from shlex import quote
from typing import TYPE_CHECKING

import msgspec

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.ports import ToolError
from capgraph.core.text import escaped
from capgraph.core.workspace import Workspace
from capgraph.policy.protections import is_configuration
from capgraph.sandbox.state import mark_unverified
from capgraph.system.files import Journal, LocalFiles, locked
from capgraph.system.folders import project_folder, user_folder
from capgraph.system.git import small_text

if TYPE_CHECKING:
    from capgraph.sandbox.guards import Guards

_VERSION = 1
_REPORT = "report.txt"
_RUNS_A_PROGRAM = r"""(?i)(hooks?|command|helper|plugins?|servers|mcp|notify|env|entry)\b["']?\s*[]:=.]|\\[ux]|\0"""
"""The keys by which hosts and editors name a program, and the escapes and encodings that could spell one."""


def sweep() -> list[Diagnostic]:
    """Quarantine what running or crashed commands have created. Call it before loading configuration.

    With no such command it costs one `listdir`. Raises `ToolError` if an intruder cannot be moved.
    """
    notes = []
    for record in _records():
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(record.file, wait=False))
            except OSError:
                notes += record.enforce()
            else:
                notes += record.enforce(_search(record.guards))
                record.discard()
    return [Diagnostic("warning", note) for note in notes]


def running() -> list[Guards]:
    """How things stood before each command that has not been settled, in any process."""
    return [record.guards for record in _records()]


class Record:
    """What one running command must leave alone, kept where other processes can enforce it too."""

    def __init__(self, guards: Guards, name: str | None = None) -> None:
        from capgraph.sandbox.journal import CommandJournal

        self.guards = guards
        name = name or os.urandom(6).hex()
        self.file = user_folder("state", "sandbox", "running", name)
        self._folder = project_folder(guards.root, "quarantine", name)
        self.journal = CommandJournal(user_folder("state", "sandbox", "journals", name))

    def publish(self, cleanup: ExitStack) -> int:
        """Gives a descriptor for the journal. The record takes its name only once it is whole and locked."""
        import json  # a file's name need not be Unicode, and msgspec refuses such text

        cleanup.callback(os.close, journal := self.journal.open())
        if not self.guards.tops:
            return journal
        draft = f"{self.file}.draft"
        cleanup.enter_context(locked(draft))
        try:
            with open(draft, "w") as file:
                file.write(json.dumps({"version": _VERSION, "guards": msgspec.to_builtins(self.guards)}))
        except OSError:
            os.unlink(draft)
            raise
        os.rename(draft, self.file)
        return journal

    def discard(self) -> None:
        for path in (self.file, self.journal.path):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def enforce(self, found: Iterable[str] = ()) -> list[str]:
        notes, failures = [], []
        for path in self.journal.subjects("held").keys() - self.journal.subjects("held-again").keys():
            _disable(path)  # until a mount covered it, the command could put the mode back
            self.journal.add("held-again", path)
        for path in sorted(set(self.guards.intruders(found))):
            try:
                notes += self.take_planted(path)
            except ToolError as failure:  # one that is stuck must not shield the others
                failures.append(failure)
        for link, text in self.guards.links.items():
            is_theirs = not os.path.lexists(link) and link in self.journal.subjects("removed")
            if is_theirs and os.path.realpath(folder := os.path.dirname(link)) == folder:
                with suppress(OSError):
                    os.symlink(text, link)
                    notes.append(self._note(f"The protected link {link} was changed, and has been put back."))
        if failures:
            raise failures[0]
        return notes

    def take_planted(self, path: str, why: str = "is protected") -> list[str]:
        """Quarantine a path that has appeared, or as much of it as the command made."""
        planted = [path] if self.journal.made(path) else self.journal.made_inside(path)
        notes = [note for inside in planted for note in self._seize(inside, why)]
        return notes + self.hold_if_doubtful(path)

    def hold_if_doubtful(self, path: str) -> list[str]:
        """Decide, once, about a path that has appeared and that the journal does not show the command making."""
        with suppress(OSError):
            if path not in self.journal.subjects("seen") and not self.journal.made(path):
                is_prevented = sys.platform == "darwin" and path in self.guards.absent  # Seatbelt closes absent paths
                is_doubtful = not is_prevented and self.journal.may_have_made(path)
                os.close(self.journal.open())
                self.journal.add("seen", path)
                return [self._note(self._hold(path))] if is_doubtful else []
        return []

    def _hold(self, path: str) -> str:
        """capgraph waits for trust. Git and the hosts know nothing of that, so what they would run loses its mode."""
        advice = ["The user should check it"]
        if is_configuration(path, Workspace(self.guards.root, "/", LocalFiles())):
            advice += ["What it allows waits for `capgraph trust`"]
            mark_unverified(self.guards.root, path)
        self.journal.add("held", path)
        advice += (f"It could start a program, so it is closed until `{remedy}`" for remedy in _disable(path))
        unknown = f"{path} appeared while a sandboxed command ran. Who made it is not known, so it stays"
        return ". ".join([unknown, *advice]) + "."

    def _seize(self, path: str, why: str) -> list[str]:
        """Move a path into quarantine, or else the link that now leads to it."""
        try:
            with ExitStack() as stack:
                parent, path = _open_parent(path, self.guards.writable, stack)
                kept = self._move(parent, os.path.basename(path), os.path.dirname(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ToolError(
                f"{path} appeared while a sandboxed command ran, and cannot be quarantined ({error.strerror})."
                " Remove it by hand."
            ) from None
        note = (
            f"Quarantined {path}, which {why} and which a sandboxed command made. It is now {kept}."
            " A command that names it, as `touch -c` does, asks for approval and may then keep it."
        )
        self.journal.add("quarantined", path)
        return [self._note(note)]

    def report(self) -> list[str]:
        """All that was done under this record, by whichever process."""
        with suppress(FileNotFoundError), open(os.path.join(self._folder, _REPORT), errors="replace") as file:
            return file.read().splitlines()
        return []

    def _move(self, parent: int, name: str, place: str) -> str:
        # Renaming it where it is cannot fail for want of space or for being on another disk, and disarms it at once.
        harmless = f"{name}.{os.urandom(3).hex()}.quarantined"
        os.rename(name, harmless, src_dir_fd=parent, dst_dir_fd=parent)
        kept = os.path.join(self._folder, harmless)
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            _move_out(parent, harmless, place, kept)
        except (OSError, RecursionError):
            return os.path.join(place, harmless)
        return kept

    def _note(self, note: str) -> str:
        note = escaped(note)
        with suppress(OSError):
            journal = Journal(os.path.join(self._folder, _REPORT))
            journal.append(note.encode())
            journal.close()
        return note


def _disable(path: str) -> list[str]:
    """Take the mode off each file here that could start a program. Gives the commands that restore the modes."""
    from capgraph.sandbox.guards import policy_files

    remedies = []
    for file in (path, *policy_files(path)) if os.path.realpath(path) == path else ():
        with suppress(OSError, NotImplementedError):
            if stat.S_ISREG(mode := _mode(file, None)) and mode & 0o777 and _could_run(file, mode):
                os.chmod(file, 0, follow_symlinks=False)
                remedies.append(f"chmod {mode & 0o777:o} {quote(file)}")
    return remedies


def _could_run(file: str, mode: int) -> bool:
    """Prose cannot, and settings can only through certain keys. capgraph's own wait for trust instead."""
    name, ending = os.path.splitext(os.path.basename(file))
    if ending == ".sample" or name.startswith("capgraph"):
        return False
    if mode & 0o111 or ending not in (".json", ".jsonc", ".toml", ".yaml", ".yml", ".md", ".txt", ".xml"):
        return True
    text = small_text(file)
    return text is None or bool(re.search(_RUNS_A_PROGRAM, text))


def _move_out(parent: int, name: str, place: str, target: str) -> None:
    import shutil

    if stat.S_ISDIR(_mode(name, parent)):  # moving a folder writes to it
        _unlock(name, parent)
    held = f"/proc/self/fd/{parent}"  # the very folder that was opened, whatever its path leads to by now
    shutil.move(os.path.join(held if os.path.isdir(held) else place, name), target)


def _open_parent(path: str, writable: Iterable[str], stack: ExitStack) -> tuple[int, str]:
    """Open the folder that holds a path without following a link, which might lead to the user's own files.

    Gives that folder and the path. If a link is in the way, it is the link that is given.
    """
    place = max((top for top in writable if path.startswith(top.rstrip("/") + "/")), key=len, default="/")
    *folders, last = os.path.relpath(path, place).split("/")
    parent = _open_folder(place, None, stack)
    for name in folders:
        if stat.S_ISLNK(_mode(name, parent)):
            return parent, os.path.join(place, name)
        parent, place = _open_folder(name, parent, stack), os.path.join(place, name)
    return parent, os.path.join(place, last)


def _open_folder(name: str, parent: int | None, stack: ExitStack) -> int:
    _unlock(name, parent)
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    stack.callback(os.close, descriptor)
    return descriptor


def _unlock(name: str, parent: int | None) -> None:
    """A command may have locked a folder behind itself."""
    if not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent):
        with suppress(OSError, ValueError, NotImplementedError):
            os.chmod(name, _mode(name, parent) & 0o7777 | 0o700, dir_fd=parent, follow_symlinks=False)


def _mode(name: str, parent: int | None) -> int:
    return os.lstat(name, dir_fd=parent).st_mode


def _records() -> Iterator[Record]:
    folder = user_folder("state", "sandbox", "running")
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if not name.endswith(".draft") and (guards := _load(os.path.join(folder, name))):
            yield Record(guards, name)


def _load(path: str) -> Guards | None:
    import json

    from capgraph.sandbox.guards import Guards

    try:
        with open(path) as file:
            stored = json.load(file)
        if stored["version"] > _VERSION:
            raise ToolError(f"{path} was written by a newer capgraph. Upgrade this one, or end that one's commands.")
        return msgspec.convert(stored["guards"], Guards)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, msgspec.ValidationError):  # a power cut emptied it
        with suppress(OSError):
            os.unlink(path)
        return None


def _search(guards: Guards) -> list[str]:
    from capgraph.sandbox.boundary import AT_ANY_DEPTH
    from capgraph.sandbox.guards import search_unlocking
    from capgraph.system.name_index import NameIndex

    with closing(NameIndex()) as forest:
        return search_unlocking(lambda: forest.find(guards.searched, AT_ANY_DEPTH), guards).paths
