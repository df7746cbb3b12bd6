"""Checkpoints of the whole project that cost only as much as has changed.

Each folder's listing is remembered with a stamp of every entry, and kept on disk between processes. A scan reads again
only the folders that `FolderWatcher` calls stale.
"""

import marshal
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from capgraph.system.files import write_atomic
from capgraph.system.folder_watcher import FolderWatcher, has_settled
from capgraph.undo.coverage import NOT_SAVED, Coverage, file_mode
from capgraph.undo.tree_store import EMPTY_TREE, CheckpointError, TreeStore, Update

MOST_ENTRIES = 1_000_000
MOST_BYTES = 4 << 30

_Listing = tuple[list[str], list[int], list[int]]
"""Names, stamps and modes, with `.` first. Plain lists, because there are many to load."""
_NO_LISTING: _Listing = [], [], []


class Scanner:
    def __init__(self, coverage: Coverage, repository: TreeStore, *, watch_at_once: bool = False) -> None:
        self._coverage = coverage
        self._root = coverage.root
        self._repository = repository
        self._file = os.path.join(coverage.folder, f"listings.v{marshal.version}")
        self._watcher = FolderWatcher(f"{self._root}/", contents=True, at_once=watch_at_once)
        self._bytes = self._entries = 0
        self._unsaved = False
        self.tree = EMPTY_TREE
        self._listings: dict[str, _Listing] = {}
        self._left_out: set[str] = set()
        with suppress(OSError, EOFError, ValueError, TypeError), open(self._file, "rb") as file:
            self.tree, self._listings, self._left_out = marshal.loads(file.read())
        for top in ("", *(os.path.relpath(folder, self._root) for folder in coverage.main_git)):
            self._listings.setdefault(top, _NO_LISTING)

    def checkpoint(self) -> str:
        """The tree of the project as it is now. After an error, this scanner must not be used or saved."""
        stale = self._watcher.stale(self._listings, self._differs)
        if self._watcher.is_watching and self._differs(""):  # nothing watches the root's parent
            stale.add("")
        is_left_out = self._coverage.folder_filter()
        if stale or not self._watcher.is_watching:  # an ignore file may have changed
            stale |= {os.path.dirname(path) for path in self._left_out if not is_left_out(f"{self._root}/{path}")}
        self._bytes = self._entries = 0
        pending, updates = sorted(stale, reverse=True), list[Update]()  # parents come off first
        while pending:
            if (folder := pending.pop()) in self._listings:
                updates += self._read(folder, pending, is_left_out)
        if updates:
            disk = os.statvfs(self._coverage.folder)
            if self._bytes > disk.f_bavail * disk.f_frsize / 2:
                raise CheckpointError(f"the disk that holds {self._coverage.folder} is too full")
            self.tree, self._unsaved = self._repository.store(self.tree, updates), True
        return self.tree

    @property
    def polled_entries(self) -> int:
        """How many entries each scan looks at one by one."""
        return 0 if self._watcher.is_watching else sum(len(names) for names, _, _ in self._listings.values())

    def save(self) -> None:
        if self._unsaved:
            with suppress(OSError):  # it is only a cache
                write_atomic(self._file, marshal.dumps((self.tree, self._listings, self._left_out)), mode=0o600)
            self._unsaved = False

    def close(self) -> None:
        self._watcher.close()

    def _differs(self, folder: str) -> bool:
        """Whether the folder's entries changed. This loop is most of the cost of a process's first checkpoint."""
        names, stamps, _ = self._listings.get(folder, _NO_LISTING)
        try:
            descriptor = os.open(f"{self._root}/{folder}", os.O_RDONLY | os.O_DIRECTORY)
            try:
                now = [(state := os.lstat(name, dir_fd=descriptor)).st_ctime_ns + state.st_ino for name in names]
            finally:
                os.close(descriptor)
        except OSError:
            return True
        return not names or now != stamps

    def _read(self, folder: str, pending: list[str], is_left_out: Callable[[str], bool]) -> Iterator[Update]:
        """Bring one folder's listing up to date, and add the folders in it that must be read to `pending`."""
        self._watcher.add(folder)
        old = {name: (stamp, mode) for name, stamp, mode in zip(*self._listings.get(folder, _NO_LISTING), strict=True)}
        old.pop(".", None)
        names, stamps, modes = self._listings[folder] = list[str](), list[int](), list[int]()
        for name, state in _entries(f"{self._root}/{folder}"):
            path, (old_stamp, old_mode) = os.path.join(folder, name), old.pop(name, (0, None))
            stamp, mode, real = _stamp(state), state.st_mode, f"{self._root}/{path}"
            changed = not stamp or stamp != old_stamp
            if name != ".":
                self._left_out.discard(path)
                if not stat.S_ISDIR(mode):
                    mode = NOT_SAVED if _is_scratch(path) else file_mode(real, state)
                elif is_left_out(real) or not os.access(real, os.R_OK | os.X_OK):
                    mode = NOT_SAVED
                    self._left_out.add(path)
                if not stat.S_ISDIR(mode):
                    self._forget(path)
                elif changed or mode != old_mode:
                    self._listings.setdefault(path, _NO_LISTING)
                    pending.append(path)
                if mode != old_mode or (changed and mode != NOT_SAVED and not stat.S_ISDIR(mode)):
                    self._count(state.st_size if stat.S_ISREG(mode) else 0)
                    yield Update(path, old_mode, mode)
            names.append(name)
            stamps.append(stamp)
            modes.append(mode)
        for name, (_, old_mode) in old.items():
            self._forget(path := os.path.join(folder, name))
            self._left_out.discard(path)
            yield Update(path, old_mode, None)

    def _forget(self, top: str) -> None:
        folders = [top]
        while folders:
            if listing := self._listings.pop(folder := folders.pop(), None):
                inside = [os.path.join(folder, name) for name in listing[0][1:]]
                folders += inside
                self._left_out.difference_update(inside)
                self._watcher.remove(folder)

    def _count(self, size: int) -> None:
        self._bytes, self._entries = self._bytes + size, self._entries + 1
        if self._bytes > MOST_BYTES or self._entries > MOST_ENTRIES:
            limit = f"{MOST_BYTES >> 30} GB or {MOST_ENTRIES:,} files"
            raise CheckpointError(f"the project has over {limit} to save; list its data folders in .gitignore")


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, NotADirectoryError):
        yield ".", os.lstat(f"{folder}/.")
        for name in os.listdir(folder):
            with suppress(FileNotFoundError):
                yield name, os.lstat(f"{folder}/{name}")


def _stamp(state: os.stat_result) -> int:
    """A value that changes with the entry. 0 while its time is too recent to rely on, so that it is read again."""
    return state.st_ctime_ns + state.st_ino if has_settled(state.st_ctime_ns) else 0


def _is_scratch(path: str) -> bool:
    """Whether to skip a git file: a restored lock would block git, and background fetches rewrite FETCH_HEAD."""
    return ".git/" in path and path.endswith((".lock", "/FETCH_HEAD")) and "/.git/" in f"/{path}"
