"""Moving away a protected file that a command has created, so that it never takes effect.

Only what the command's journal shows it made is moved. Any other new file is the user's, and stays. Where the journal
cannot tell, the file stays too, but is reported and disabled until the user has checked it.

Each running command has a record in the state folder, locked for as long as its capgraph lives. Any process can
`sweep` by those records, and a record that nobody has locked was left by a crash.
"""

import json  # a file's name need not be Unicode, and msgspec refuses such text
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from shlex import quote

import msgspec

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.ports import ToolError
from capgraph.core.text import escaped
from capgraph.core.workspace import Workspace
from capgraph.policy.protections import is_configuration
from capgraph.sandbox.boundary import PROTECTED_AT_ANY_DEPTH
from capgraph.sandbox.journal import CommandJournal
from capgraph.sandbox.protected import ProtectedPaths, policy_files
from capgraph.sandbox.state import mark_unverified, record_file, running_commands
from capgraph.system.files import Journal, LocalFiles, locked
from capgraph.system.folders import project_folder, user_folder
from capgraph.system.git import small_text
from capgraph.system.name_index import NameIndex

_VERSION = 1
_RUNS_A_PROGRAM = r"""(?i)(hooks?|command|helper|plugins?|servers|mcp|notify|env|entry)\b["']?\s*[]:=.]|\\[ux]|\0"""
"""The keys by which hosts and editors name a program, and the escapes and encodings that could spell such a key."""


def sweep() -> list[Diagnostic]:
    """Quarantine what running or crashed commands have created. Raises `ToolError` if a file cannot be moved."""
    notes = []
    for record in records():
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(record.file, wait=False))
            except OSError:
                notes += record.enforce()
            else:
                notes += record.enforce(_search(record.protected))
                record.discard()
    return [Diagnostic("warning", note) for note in notes]


def records() -> Iterator["CommandRecord"]:
    """The record of each command that has not been settled, in any process."""
    for name in running_commands():
        try:
            with open(path := record_file(name)) as file:
                stored = json.load(file)
            if stored["version"] > _VERSION:
                raise ToolError(
                    f"{path} was written by a newer capgraph. Upgrade this one, or end that one's commands."
                )
            protected = msgspec.convert(stored["guards"], ProtectedPaths)
        except FileNotFoundError:
            continue
        except (ValueError, LookupError, TypeError, msgspec.ValidationError):  # a power cut emptied the file
            with suppress(OSError):
                os.unlink(path)
            continue
        yield CommandRecord(protected, name)


class CommandRecord:
    """What one running command must leave alone, kept where other processes can enforce it too."""

    def __init__(self, protected: ProtectedPaths, name: str) -> None:
        self.protected, self.file = protected, record_file(name)
        self.journal = CommandJournal(user_folder("state", "sandbox", "journals", name))
        self._folder = project_folder(protected.root, "quarantine", name)
        self._report = os.path.join(self._folder, "report.txt")

    def publish(self, cleanup: ExitStack) -> None:
        """Write and lock a draft, then rename it, so no sweep sees half a record. `cleanup` releases the lock."""
        cleanup.enter_context(locked(draft := f"{self.file}.draft"))
        try:
            with open(draft, "w") as file:
                file.write(json.dumps({"version": _VERSION, "guards": msgspec.to_builtins(self.protected)}))
        except OSError:
            os.unlink(draft)
            raise
        os.rename(draft, self.file)

    def discard(self) -> None:
        for path in (self.file, self.journal.path):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def report(self) -> list[str]:
        """The notes on what any process has done about this command's files."""
        with suppress(FileNotFoundError), open(self._report, errors="replace") as file:
            return file.read().splitlines()
        return []

    def enforce(self, found: Iterable[str] = ()) -> list[str]:
        """Deal with every new protected path, and say what was done. `found` is a fresh search, if one was made."""
        notes, failures = [], []
        for path in self.journal.subjects("held").keys() - self.journal.subjects("held-again").keys():
            _disable(path)  # until a mount covered the file, the command could put its mode back
            self.journal.add("held-again", path)
        for path in self.protected.new_paths(found):
            try:
                notes += self.take_planted(path)
            except ToolError as failure:  # a file that is stuck must not shield the others
                failures.append(failure)
        for link, target in self.protected.links.items():
            was_removed = not os.path.lexists(link) and link in self.journal.subjects("removed")
            if was_removed and os.path.realpath(folder := os.path.dirname(link)) == folder:
                with suppress(OSError):
                    os.symlink(target, link)
                    notes.append(self._note(f"The protected link {link} was changed, and has been put back."))
        if failures:
            raise failures[0]
        return notes

    def take_planted(self, path: str, why: str = "is protected") -> list[str]:
        """Quarantine a path that has appeared, or as much of it as the command made."""
        planted = [path] if self.journal.made(path) else self.journal.made_inside(path)
        return [note for inside in planted for note in self._quarantine(inside, why)] + self.disable_if_doubtful(path)

    def disable_if_doubtful(self, path: str) -> list[str]:
        """For a new path that is not in the journal: disable it if the command may have made it. Runs once per path."""
        with suppress(OSError):
            if path not in self.journal.subjects("seen") and not self.journal.made(path):
                # Seatbelt can close a path that does not exist, so there the command cannot have made it.
                is_prevented = sys.platform == "darwin" and path in self.protected.absent
                is_doubtful = not is_prevented and self.journal.may_have_made(path)
                os.close(self.journal.open())  # a stored record need not have a journal
                self.journal.add("seen", path)
                return [self._note(self._disable_and_advise(path))] if is_doubtful else []
        return []

    def _disable_and_advise(self, path: str) -> str:
        """capgraph itself waits for trust. Git and the hosts do not, so `chmod 0` any file that they would run."""
        advice = [f"{path} appeared while a sandboxed command ran. Who made it is not known, so it stays"]
        advice += ["The user should check it"]
        if is_configuration(path, Workspace(self.protected.root, "/", LocalFiles())):
            advice += ["What it allows waits for `capgraph trust`"]
            mark_unverified(self.protected.root, path)
        self.journal.add("held", path)
        advice += (f"It could start a program, so it is closed until `{remedy}`" for remedy in _disable(path))
        return ". ".join(advice) + "."

    def _quarantine(self, path: str, why: str) -> list[str]:
        """Move a path into quarantine, or else the link that now leads to it."""
        try:
            with ExitStack() as stack:
                parent, path = _open_parent(path, self.protected.writable, stack)
                kept = self._move(parent, *os.path.split(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ToolError(
                f"{path} appeared while a sandboxed command ran, and cannot be quarantined ({error.strerror})."
                " Remove it by hand."
            ) from None
        self.journal.add("quarantined", path)
        note = (
            f"Quarantined {path}, which {why} and which a sandboxed command made. It is now {kept}."
            " A command that names it, as `touch -c` does, asks for approval and may then keep it."
        )
        return [self._note(note)]

    def _move(self, parent: int, folder: str, name: str) -> str:
        """Gives the file's new path. `parent` is an open descriptor of `folder`."""
        import shutil

        # Rename in place first: that cannot fail for want of space or across disks, and disarms the file at once.
        harmless = f"{name}.{os.urandom(3).hex()}.quarantined"
        os.rename(name, harmless, src_dir_fd=parent, dst_dir_fd=parent)
        opened = f"/proc/self/fd/{parent}"  # the very folder that was opened, wherever its path leads by now
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            if stat.S_ISDIR(_mode(harmless, parent)):  # moving a folder writes to it
                _unlock(harmless, parent)
            source = os.path.join(opened if os.path.isdir(opened) else folder, harmless)
            return shutil.move(source, os.path.join(self._folder, harmless))
        except (OSError, RecursionError):
            return os.path.join(folder, harmless)

    def _note(self, note: str) -> str:
        note = escaped(note)
        with suppress(OSError), closing(Journal(self._report)) as report:
            report.append(note.encode())
        return note


def _search(protected: ProtectedPaths) -> list[str]:
    with closing(NameIndex()) as index:
        return protected.search_unlocking(lambda: index.find(protected.searched, PROTECTED_AT_ANY_DEPTH)).paths


def _disable(path: str) -> list[str]:
    """`chmod 0` each file at or below the path that could start a program. Returns the commands that undo that."""
    remedies = []
    for file in (path, *policy_files(path)) if os.path.realpath(path) == path else ():
        with suppress(OSError, NotImplementedError):
            if stat.S_ISREG(mode := _mode(file, None)) and mode & 0o777 and _could_run(file, mode):
                os.chmod(file, 0, follow_symlinks=False)
                remedies.append(f"chmod {mode & 0o777:o} {quote(file)}")
    return remedies


def _could_run(file: str, mode: int) -> bool:
    """Prose cannot start a program, and settings can only by certain keys. capgraph's own settings wait for trust."""
    name, ending = os.path.splitext(os.path.basename(file))
    if ending == ".sample" or name.startswith("capgraph"):
        return False
    if mode & 0o111 or ending not in (".json", ".jsonc", ".toml", ".yaml", ".yml", ".md", ".txt", ".xml"):
        return True
    text = small_text(file)
    return text is None or bool(re.search(_RUNS_A_PROGRAM, text))


def _open_parent(path: str, writable: Iterable[str], stack: ExitStack) -> tuple[int, str]:
    """Open the folder that holds a path without following a link, which might lead to the user's own files.

    Gives that folder and the path. If a link is in the way, gives the link's folder and the link.
    """

    def enter(name: str, parent: int | None) -> int:
        _unlock(name, parent)
        stack.callback(os.close, folder := os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))
        return folder

    place = max((top for top in writable if path.startswith(top.rstrip("/") + "/")), key=len, default="/")
    *folders, last = os.path.relpath(path, place).split("/")
    parent = enter(place, None)
    for name in folders:
        if stat.S_ISLNK(_mode(name, parent)):
            return parent, os.path.join(place, name)
        parent, place = enter(name, parent), os.path.join(place, name)
    return parent, os.path.join(place, last)


def _unlock(name: str, parent: int | None) -> None:
    """Restore the owner's permissions on a folder, which a command may have removed to shield a planted file."""
    if not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent):
        with suppress(OSError, ValueError, NotImplementedError):
            os.chmod(name, _mode(name, parent) & 0o7777 | 0o700, dir_fd=parent, follow_symlinks=False)


def _mode(name: str, parent: int | None) -> int:
    return os.lstat(name, dir_fd=parent).st_mode
