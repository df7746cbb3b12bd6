"""Finding the files with certain names below some folders, without reading the whole tree each time.

The index keeps a listing of every folder, and reads again only those that `FolderWatcher` calls stale. It is cached on
disk, so a new process starts with one `lstat` a folder.
"""

import fnmatch
import os
import re
import stat
from _thread import allocate_lock  # the hook does without `threading`
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

from msgspec import DecodeError, Struct, msgpack

from capgraph.system.files import write_atomic
from capgraph.system.folder_watcher import FolderWatcher, has_settled
from capgraph.system.folders import user_folder

LISTINGS_WORTH_SAVING = 50
_VERSION = 1
_NOT_FILES = frozenset({"/proc", "/sys", "/dev"})


class Found(Struct, frozen=True):
    paths: list[str]
    """Every path with a wanted name, and perhaps some with names that an earlier search wanted."""
    unreadable: list[str]
    """Folders that could hold anything."""


class NameIndex:
    """Safe across threads."""

    def __init__(self) -> None:
        self._trees: dict[str, _IndexedTree] = {}
        self._lock = allocate_lock()

    def find(self, roots: Iterable[str], globs: Iterable[str]) -> Found:
        """What is below these folders now. The globs are for single names, in which only `*` and `?` are special."""
        found, globs = Found([], []), frozenset(globs)
        with self._lock:
            for root in roots:
                if root not in self._trees:
                    self._trees[root] = _IndexedTree(root)
                for folder, listing in self._trees[root].refreshed(globs).items():
                    found.paths.extend(os.path.join(folder, name) for name in listing.wanted)
                    found.unreadable.extend([] if listing.readable else [folder])
        return found

    def close(self) -> None:
        """Save the index. It may still be used."""
        with self._lock:
            for tree in self._trees.values():
                tree.close()


class _FolderListing(Struct, array_like=True, gc=False):
    inode: int
    change_time: int
    """0 until the folder's time has settled, so that it is read again."""
    folders: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()
    readable: bool = True


class _CacheFile(Struct):
    globs: frozenset[str]
    listings: dict[str, _FolderListing]


class _IndexedTree:
    def __init__(self, root: str) -> None:
        self._root, self._watcher, self._unsaved = root, FolderWatcher(), 0
        self._file = user_folder("cache", "trees", f"{sha256(os.fsencode(root)).hexdigest()[:24]}.v{_VERSION}")
        self._reset(_CacheFile(frozenset(), {}))
        with suppress(OSError, DecodeError), open(self._file, "rb") as file:
            self._reset(msgpack.decode(file.read(), type=_CacheFile))

    def refreshed(self, globs: frozenset[str]) -> dict[str, _FolderListing]:
        """The listing of each folder that now holds a wanted name, or cannot be read."""
        if not globs <= self._globs:
            self._reset(_CacheFile(self._globs | globs, {}))
        unreadable = {folder for folder, listing in self._matches.items() if not listing.readable}
        new: list[str] = []
        # Parents come first, so that a folder which has gone is forgotten whole.
        for folder in sorted(self._watcher.stale(self._listings, self._differs) | unreadable):
            if folder in self._listings:
                new += self._update(folder)
        new.append(self._root)  # nothing watches its parent
        while new:
            new += self._update(new.pop())
        return self._matches

    def close(self) -> None:
        self._watcher.close()
        if self._unsaved >= LISTINGS_WORTH_SAVING:
            with suppress(OSError, UnicodeError):  # it is only a cache
                write_atomic(self._file, msgpack.encode(_CacheFile(self._globs, self._listings)), mode=0o600)
            self._unsaved = 0

    def _reset(self, saved: _CacheFile) -> None:
        self._watcher.close()
        self._globs, self._listings = saved.globs, saved.listings
        self._is_wanted = re.compile("|".join(map(fnmatch.translate, saved.globs)) or "(?!)", re.IGNORECASE).match
        self._matches = {folder: one for folder, one in saved.listings.items() if one.wanted or not one.readable}

    def _differs(self, folder: str) -> bool:
        try:
            state, listing = os.lstat(folder), self._listings[folder]
        except (OSError, KeyError):
            return True
        return state.st_ctime_ns != listing.change_time or state.st_ino != listing.inode

    def _update(self, folder: str) -> list[str]:
        """Bring one folder's listing up to date, and give the folders that must be read for the first time."""
        self._watcher.add(folder)
        if (old := self._listings.get(folder)) and not self._differs(folder):
            return []
        new = self._read(folder)
        if new is None or (old and new.inode != old.inode):
            self._forget(folder)
            return [folder] if new else []
        self._listings[folder] = new
        self._unsaved += 1
        self._matches.pop(folder, None)
        if new.wanted or not new.readable:
            self._matches[folder] = new
        for name in set(old.folders if old else ()).difference(new.folders):
            self._forget(os.path.join(folder, name))
        inside = (os.path.join(folder, name) for name in new.folders)
        return [path for path in inside if path not in self._listings and path not in _NOT_FILES]

    def _read(self, folder: str) -> _FolderListing | None:
        try:
            state = os.lstat(folder)
            if not stat.S_ISDIR(state.st_mode):
                return None
            change_time = state.st_ctime_ns if has_settled(state.st_ctime_ns) else 0
            with os.scandir(folder) as listing:
                entries = list(listing)
            folders = tuple([entry.name for entry in entries if entry.is_dir(follow_symlinks=False)])
            wanted = tuple(filter(self._is_wanted, [entry.name for entry in entries]))
            if wanted and not os.access(folder, os.X_OK):
                raise PermissionError
            return _FolderListing(state.st_ino, change_time, folders, wanted)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return _FolderListing(0, 0, readable=False)

    def _forget(self, top: str) -> None:
        folders = [top]
        while folders:
            self._watcher.remove(folder := folders.pop())
            self._matches.pop(folder, None)
            if listing := self._listings.pop(folder, None):
                folders += (os.path.join(folder, name) for name in listing.folders)
