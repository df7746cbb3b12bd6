"""Which folders have changed, by Linux's inotify."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress

_ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 4, 64, 128, 256, 512, 1024, 2048
_OVERFLOW, _IGNORED, _ONLY_FOLDER, _NO_FOLLOW = 0x4000, 0x8000, 1 << 24, 1 << 25
_MASK = _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER | _NO_FOLLOW
_MODIFY, _CLOSE_WRITE = 2, 8
_EVENT = struct.Struct("iIII")

_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"})
"""On any other file system, another machine may make changes that this kernel never reports."""


class Watcher:
    """Raises `OSError` where there is no inotify to be had. With `contents`, writing to a file changes its folder."""

    def __init__(self, *, contents: bool = False) -> None:
        import ctypes  # slow to import, and a process that looks only once makes no watcher

        self._mask = _MASK | (_MODIFY | _CLOSE_WRITE if contents else 0)
        with open("/proc/sys/fs/inotify/max_user_watches") as limit:
            self._most = int(limit.read()) // 3  # the sandbox and undo each have a watcher, and so do editors
        with open("/proc/self/mountinfo", errors="surrogateescape") as table:
            mounts = [(line.split()[4], line.partition(" - ")[2].split()[0]) for line in table]
        self._remote = tuple(
            point.replace("\\040", " ").rstrip("/") + "/" for point, kind in mounts if kind not in _LOCAL
        )
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "inotify")
        self._folders: dict[int, str] = {}
        self._numbers: dict[str, int] = {}

    def add(self, folder: str) -> bool:
        """False when changes to this folder will not be reported."""
        if len(self._folders) >= self._most or (folder + "/").startswith(self._remote):
            return False
        number = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), self._mask)
        if number < 0 or self._folders.setdefault(number, folder) != folder:  # one folder may have two paths
            return False
        if self._numbers.get(folder, number) != number:  # another folder has taken its name
            self.remove(folder)
        self._numbers[folder] = number
        return True

    def remove(self, folder: str) -> None:
        if (number := self._numbers.pop(folder, None)) is not None:
            self._folders.pop(number, None)
            self._libc.inotify_rm_watch(self._descriptor, number)

    def changed(self) -> set[str]:
        """The folders that may have changed since the last call."""
        folders: set[str] = set()
        for number, mask in self._events():
            if mask & _OVERFLOW:
                folders.update(self._numbers)
            elif number in self._folders:
                folders.add(self._folders.pop(number) if mask & _IGNORED else self._folders[number])
        return folders

    def close(self) -> None:
        os.close(self._descriptor)

    def _events(self) -> Iterator[tuple[int, int]]:
        with suppress(BlockingIOError):
            while data := os.read(self._descriptor, 1 << 18):
                offset = 0
                while offset < len(data):
                    number, mask, _, name_length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + name_length
                    yield number, mask
