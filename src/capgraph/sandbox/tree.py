"""Where certain names are below a folder, kept true without reading the whole tree for each command.

A folder is read again only when its change time has moved, which no program can forge. From the second command on,
inotify says which folders are worth a look, and those that it cannot watch are still looked at every time. The
index is cached on disk, so a new process starts with one `lstat` a folder.
"""

import fnmatch
import os
import re
import stat
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

import msgspec

from capgraph.system.files import write_atomic
from capgraph.system.folders import user_folder
from capgraph.system.inotify import Watcher

_VERSION = 1
_NOT_FILES = frozenset({"/proc", "/sys", "/dev"})
_LOOKS_BEFORE_WATCHING = 2  # before and after one command: a process that runs no more is spared the watches
_WORTH_SAVING = 50


class _Listing(msgspec.Struct, array_like=True, gc=False):
    inode: int
    changed: int
    """0 when the folder changed so lately that its clock might not show the next change."""
    folders: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()
    readable: bool = True

    @property
    def is_notable(self) -> bool:
        return bool(self.wanted) or not self.readable


class _Saved(msgspec.Struct):
    globs: frozenset[str]
    listings: dict[str, _Listing]


class Found(msgspec.Struct, frozen=True):
    paths: list[str]
    """Every path with a wanted name, and perhaps others."""
    unreadable: list[str]
    """Folders that could hold anything."""


class FolderTree:
    def __init__(self, root: str) -> None:
        self._root = root
        self._file = user_folder("cache", "trees", f"{sha256(os.fsencode(root)).hexdigest()[:24]}.v{_VERSION}")
        self._lock = threading.Lock()
        self._watcher: Watcher | None = None
        self._looks = self._unsaved = 0
        self._start(_Saved(frozenset(), {}))
        with suppress(OSError, msgspec.DecodeError), open(self._file, "rb") as file:
            self._start(msgspec.msgpack.decode(file.read(), type=_Saved))

    def find(self, globs: Iterable[str]) -> Found:
        """What is there now. The globs are for single names, in which only `*` and `?` are special."""
        with self._lock:
            if not self._globs.issuperset(globs := frozenset(globs)):
                self._start(_Saved(self._globs | globs, {}))
            self._refresh()
            notable = [(folder, self._listings[folder]) for folder in self._notable]
            return Found(
                [os.path.join(folder, name) for folder, listing in notable for name in listing.wanted],
                [folder for folder, listing in notable if not listing.readable],
            )

    def close(self) -> None:
        with self._lock:
            self._stop_watching()
            if self._unsaved >= _WORTH_SAVING:
                with suppress(OSError, UnicodeError):  # it is only a cache
                    write_atomic(self._file, msgspec.msgpack.encode(_Saved(self._globs, self._listings)), mode=0o600)
                self._unsaved = 0

    def _start(self, saved: _Saved) -> None:
        self._stop_watching()
        self._globs, self._listings = saved.globs, saved.listings
        self._is_wanted = re.compile("|".join(map(fnmatch.translate, saved.globs)) or "(?!)", re.IGNORECASE).match
        self._notable = {folder for folder, one in saved.listings.items() if one.is_notable}
        self._unwatched = set(saved.listings)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher, self._unwatched = None, set(self._listings)

    def _refresh(self) -> None:
        self._looks += 1
        if self._watcher is None and self._looks > _LOOKS_BEFORE_WATCHING:
            with suppress(OSError):
                self._watcher = Watcher()
        suspects = self._unwatched | self._watcher.changed() if self._watcher else self._poll()
        new: list[str] = []
        for folder in sorted(suspects):  # parents first, so that a folder which has gone is forgotten whole
            if folder in self._listings:
                new += self._look_at(folder)
        new.append(self._root)  # nothing watches its parent
        while new:
            new += self._look_at(new.pop())

    def _poll(self) -> Iterable[str]:
        """The folders that are not as they were. This loop is most of the cost of a process's first command."""
        for folder, listing in self._listings.items():
            try:
                state = os.lstat(folder)
                if state.st_ctime_ns == listing.changed and state.st_ino == listing.inode:
                    continue
            except OSError:
                pass
            yield folder

    def _look_at(self, folder: str) -> list[str]:
        """Bring one folder up to date, and give those in it that are not yet known."""
        watched = self._watcher is not None and self._watcher.add(folder)  # first, so that no change slips between
        old = self._listings.get(folder)
        new = self._read(folder, old)
        if old and (new is None or new.inode != old.inode):
            self._forget(folder)
            return [folder] if new else []
        if new is None:
            return []
        if watched and new.readable:
            self._unwatched.discard(folder)
        else:
            self._unwatched.add(folder)
        if new is old:
            return []
        self._listings[folder] = new
        self._unsaved += 1
        if new.is_notable:
            self._notable.add(folder)
        else:
            self._notable.discard(folder)
        for name in set(old.folders if old else ()).difference(new.folders):
            self._forget(os.path.join(folder, name))
        inside = (os.path.join(folder, name) for name in new.folders)
        return [path for path in inside if path not in self._listings and path not in _NOT_FILES]

    def _read(self, folder: str, old: _Listing | None) -> _Listing | None:
        try:
            state = os.lstat(folder)
            if not stat.S_ISDIR(state.st_mode):
                return None
            if old and old.changed == state.st_ctime_ns and old.inode == state.st_ino:
                return old
            changed = state.st_ctime_ns if _has_settled(state.st_ctime_ns) else 0
            with os.scandir(folder) as listing:
                entries = list(listing)
            folders = tuple([entry.name for entry in entries if entry.is_dir(follow_symlinks=False)])
            wanted = tuple(filter(self._is_wanted, [entry.name for entry in entries]))
            if wanted and not os.access(folder, os.X_OK):
                raise PermissionError
            return _Listing(state.st_ino, changed, folders, wanted)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return _Listing(0, 0, readable=False)

    def _forget(self, top: str) -> None:
        folders = [top]
        while folders:
            folder = folders.pop()
            if self._watcher:
                self._watcher.remove(folder)
            self._unwatched.discard(folder)
            self._notable.discard(folder)
            if listing := self._listings.pop(folder, None):
                folders += (os.path.join(folder, name) for name in listing.folders)


def _has_settled(changed: int) -> bool:
    """File times move in ticks: of milliseconds, or of up to two seconds where they have no fraction."""
    return time.time_ns() - changed > (50_000_000 if changed % 1_000_000_000 else 3_000_000_000)


class Forest:
    """The trees of one session."""

    def __init__(self) -> None:
        self._trees: dict[str, FolderTree] = {}
        self._lock = threading.Lock()

    def find(self, roots: Iterable[str], globs: frozenset[str]) -> Found:
        with self._lock:
            trees = [self._trees.get(root) or self._trees.setdefault(root, FolderTree(root)) for root in roots]
        found = [tree.find(globs) for tree in trees]
        return Found([path for one in found for path in one.paths], [path for one in found for path in one.unreadable])

    def close(self) -> None:
        with self._lock:
            for tree in self._trees.values():
                tree.close()
