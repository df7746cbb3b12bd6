"""Which folders of a tree must be read again, for whoever keeps a listing of each.

A folder is stale if its change times differ from those in the listing: no program can forge them. Comparing them costs
a system call for each, so a process that scans repeatedly switches to Linux's inotify, and polls only the folders that
inotify cannot watch.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from capgraph.system.linux import libc_call

SCANS_BEFORE_WATCHING = 2
"""One command takes a scan before it and one after. Most processes run no more, and so never pay for watches."""
TICK_NANOSECONDS = 50_000_000
"""A safe bound on the tick of file times, where they have a fraction of a second."""

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 64, 128, 256, 512
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED, _ONLY_FOLDER, _NO_FOLLOW = 1024, 2048, 0x4000, 0x8000, 1 << 24, 1 << 25
_MASK = _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER | _NO_FOLLOW

_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"})
"""On any other file system, another machine may make changes that this kernel never reports."""


def has_settled(change_time: int) -> bool:
    """Whether the next change to a file is sure to get a later time. Without a fraction, a tick may be two seconds."""
    return time.time_ns() - change_time > (TICK_NANOSECONDS if change_time % 1_000_000_000 else 3_000_000_000)


class FolderWatcher:
    def __init__(self, prefix: str = "", *, contents: bool = False, at_once: bool = False) -> None:
        """Folders are named without `prefix`. With `contents`, writing to a file makes its folder stale."""
        self._prefix, self._mask = prefix, _MASK | (_MODIFY | _CLOSE_WRITE if contents else 0)
        self._scans_to_poll = 0 if at_once else SCANS_BEFORE_WATCHING
        self._inotify: int | None = None
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._polled: set[str] = set()

    @property
    def is_watching(self) -> bool:
        return self._inotify is not None

    def stale(self, known: Collection[str], differs: Callable[[str], bool]) -> set[str]:
        """The known folders that may have changed since the last call. `differs` compares one with its listing."""
        if self._inotify is not None:
            return {*self._reported(self._inotify), *filter(differs, self._polled)}
        self._scans_to_poll -= 1
        if self._scans_to_poll < 0:
            with suppress(OSError):  # there is no inotify to be had
                self._start()
                for folder in known:
                    self.add(folder)
        return set(filter(differs, known))

    def add(self, folder: str) -> None:
        """Call before reading a folder, so that no change slips in between."""
        if self._inotify is None:
            return
        self._polled.add(folder)
        path = self._prefix + folder
        if len(self._folders) >= self._most_watches or f"{path}/".startswith(self._remote_mounts):
            return
        with suppress(OSError):
            watch = libc_call("inotify_add_watch", self._inotify, os.fsencode(path), self._mask)
            if self._folders.setdefault(watch, folder) == folder:  # otherwise one folder has two paths
                if self._watches.get(folder, watch) != watch:  # another folder has taken this name
                    self.remove(folder)
                self._watches[folder] = watch
                self._polled.discard(folder)

    def remove(self, folder: str) -> None:
        self._polled.discard(folder)
        if (watch := self._watches.pop(folder, None)) is not None:
            self._folders.pop(watch, None)
            with suppress(OSError):  # the kernel drops the watch of a deleted folder by itself
                libc_call("inotify_rm_watch", self._inotify, watch)

    def close(self) -> None:
        if self._inotify is not None:
            os.close(self._inotify)
        self._inotify, self._folders, self._watches, self._polled = None, {}, {}, set()

    def _start(self) -> None:
        with open("/proc/sys/fs/inotify/max_user_watches") as limit:
            self._most_watches = int(limit.read()) // 3  # the sandbox and undo each have a watcher, and so do editors
        with open("/proc/self/mountinfo", errors="surrogateescape") as table:
            remote = [line.split()[4] for line in table if line.partition(" - ")[2].split()[0] not in _LOCAL]
        self._remote_mounts = tuple(point.replace("\\040", " ").rstrip("/") + "/" for point in remote)
        self._inotify = libc_call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def _reported(self, inotify: int) -> Iterator[str]:
        with suppress(BlockingIOError):
            while words := memoryview(os.read(inotify, 1 << 18)).cast("i"):
                while words:
                    watch, mask, _, name_bytes = words[:4]
                    words = words[4 + name_bytes // 4 :]  # a name is padded to whole words
                    if mask & _OVERFLOW:
                        yield from self._watches
                    elif watch in self._folders:
                        yield self._folders.pop(watch) if mask & _IGNORED else self._folders[watch]
