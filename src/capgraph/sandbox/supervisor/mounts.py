"""The mounts that cover hidden and read-only paths, seen from inside the command's mount namespace."""

import ctypes
import errno
import os

from .kernel import libc
from .protocol import Instructions, record

_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND = 1, 2, 4, 8, 32, 4096
_EXPIRE, _NO_FOLLOW = 4, 8
_ESCAPES = ((b"\\040", b" "), (b"\\011", b"\t"), (b"\\012", b"\n"), (b"\\134", b"\\"))


class MountKeeper:
    """Mounts again what the kernel drops when a file is replaced from outside, which is how most editors save.

    It also marks each hidden path's mount for expiry. Any lookup that reaches a mount clears the mark, even a `stat`,
    so the marks show what the command looked at, at no cost to the command.
    """

    def __init__(self, given: Instructions, proc: int) -> None:
        self._zones, self._journal = given.zones, given.journal
        self.table = os.open("self/mountinfo", os.O_RDONLY, dir_fd=proc)
        """The mount table, which polls as urgent when a mount has gone."""
        self._marked: set[str] = set()
        for path, access in self._zones.items():
            if access == "none":
                self._mark(path)

    def restore(self) -> None:
        """Cover each closed path that has no mount. Read the table, since looking at a path would clear its mark."""
        mounted = self._mounted()
        for path, access in self._zones.items():
            if access != "write" and path not in mounted and os.path.lexists(path) and not os.path.islink(path):
                self._cover(path, hide=access == "none")

    def report_use(self) -> None:
        """Call only once every process has ended, since testing a mark removes a mount that was not used."""
        for path in sorted(self._marked & self._mounted(), reverse=True):
            if libc.umount2(os.fsencode(path), _EXPIRE | _NO_FOLLOW) and ctypes.get_errno() == errno.EAGAIN:
                record(self._journal, "looked", path)

    def _cover(self, path: str, *, hide: bool) -> None:
        target, flags = os.fsencode(path), _READ_ONLY | _NO_SUID | _NO_DEVICES
        if hide and os.path.isdir(path):
            libc.mount(b"tmpfs", target, b"tmpfs", flags, b"mode=0")
        elif not libc.mount(b"/dev/null" if hide else target, target, None, _BIND, None):
            libc.mount(None, target, None, _REMOUNT | _BIND | flags | os.statvfs(path).f_flag & _NO_EXEC, None)
        if hide:
            self._mark(path)

    def _mark(self, path: str) -> None:
        # A mount that holds another can never expire, so it would always look used.
        if not any(other.startswith(path + "/") for other in self._zones):
            libc.umount2(os.fsencode(path), _EXPIRE | _NO_FOLLOW)
            self._marked.add(path)

    def _mounted(self) -> set[str]:
        os.lseek(self.table, 0, os.SEEK_SET)
        with open(self.table, "rb", closefd=False) as table:
            return {_unescaped(line.split(b" ")[4]) for line in table}


def _unescaped(field: bytes) -> str:
    for escape, character in _ESCAPES if b"\\" in field else ():
        field = field.replace(escape, character)
    return os.fsdecode(field)
