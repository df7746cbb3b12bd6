"""Calls that write, create, move or remove a file, and the start of a git command."""

import _socket
import errno
import os
import struct
import time

from .contexts import suppress
from .kernel import CONTINUE, TrappedCall
from .protocol import BUSY_SECONDS, Instructions, record, request

# Where a call has each of its paths: the index of the folder's descriptor, if it takes one, and that of the name.
_PLAIN, _AT = ((None, 0),), ((0, 1),)
_TWO, _TWO_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_PATHS: dict[str, tuple[tuple[int | None, int], ...]] = {
    **dict.fromkeys(("open", "creat", "truncate", "mkdir", "mknod", "unlink", "rmdir"), _PLAIN),
    **dict.fromkeys(("openat", "mkdirat", "mknodat", "unlinkat"), _AT),
    **dict.fromkeys(("link", "rename"), _TWO),
    **dict.fromkeys(("linkat", "renameat", "renameat2"), _TWO_AT),
    "symlink": ((None, 1),),
    "symlinkat": ((1, 2),),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_SYMLINK_FOLLOW, _RENAME_EXCHANGE = 0x400, 2
_MOST_ARGUMENTS = 64


class FileCalls:
    def __init__(self, given: Instructions, channel: _socket.socket, proc: int) -> None:
        self._given, self._channel = given, channel
        self._zones, self._pinned, self._sealed = given.zones, set(given.pinned), set(given.sealed)
        self._absent, self._refused = set(given.absent), set[tuple[str, str]]()
        self._busy_until = 0.0
        self._streams = {os.readlink(f"self/fd/{number}", dir_fd=proc) for number in (1, 2)}
        """What /dev/stdout and /dev/stderr lead to, which may be a file anywhere."""

    def handle(self, call: TrappedCall) -> int:
        result = self._check(call)
        creates_nothing = (
            call.name.startswith("open") and not call.integer(2 if call.name == "openat" else 1) & os.O_CREAT
        )
        if result == CONTINUE and not creates_nothing and (now := time.time()) > self._busy_until:
            # Another thread may swap the path after our check. The time, at least, is then in the journal.
            self._busy_until = now + BUSY_SECONDS
            record(self._given.journal, "busy", str(now))
        return result

    def _check(self, call: TrappedCall) -> int:
        name = call.name
        if name in ("open", "openat", "creat", "truncate"):
            fixed = {"creat": os.O_WRONLY | os.O_CREAT, "truncate": os.O_WRONLY}
            flags = fixed.get(name) or call.integer(2 if name == "openat" else 1)
            return self._open(self._path(call, 0, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL)), flags)
        if name.startswith("rename"):
            swaps = name == "renameat2" and bool(call.integer(4) & _RENAME_EXCHANGE)
            return self._rename(self._path(call, 0), self._path(call, 1), swaps=swaps)
        if name.startswith("link"):
            source = self._path(call, 0, follow=name == "linkat" and bool(call.integer(4) & _AT_SYMLINK_FOLLOW))
            if self._access(source) != "write" and os.path.lexists(source):
                return errno.EXDEV  # as across mounts, so that the program makes a copy
            return self._create(self._path(call, 1))
        path = self._path(call, 0)
        return self._remove(path) if name in ("unlink", "unlinkat", "rmdir") else self._create(path)

    def git_arguments(self, call: TrappedCall) -> list[str]:
        """For an `execve` of git with a subcommand that capgraph wants to see: its folder, and then its arguments."""
        program = call.text(call.arguments[0])
        if not program.endswith("/git") or not os.path.exists(call.resolve(program)):
            return []
        table, words = call.read(call.arguments[1], 8 * _MOST_ARGUMENTS), []
        for (address,) in struct.iter_unpack("P", table[: len(table) // 8 * 8]):
            if not address:
                break
            words.append(call.text(address))
        return [call.resolve("."), *words] if set(words) & set(self._given.git_commands) else []

    def _path(self, call: TrappedCall, which: int, *, follow: bool = False) -> str:
        folder, name = _PATHS[call.name][which]
        text = call.text(call.arguments[name])
        if folder is None:
            return call.resolve(text, follow=follow)
        return call.resolve(text, call.integer(folder), follow=follow)

    def _open(self, path: str, flags: int) -> int:
        if not flags & _WRITING:
            return self._refuse("read", path, errno.EACCES) if self._access(path) == "none" else CONTINUE
        if not os.path.lexists(path):
            return self._create(path) if flags & os.O_CREAT else CONTINUE
        if flags & os.O_EXCL or path in self._streams or os.path.isdir(path):
            return CONTINUE
        return self._write_refusal(path) or self._record("made", path)

    def _create(self, path: str) -> int:
        if os.path.lexists(path) or not (os.path.isdir(os.path.dirname(path)) or self._access(path) == "none"):
            return CONTINUE  # it fails by itself, with the error that the program expects
        return self._write_refusal(path) or self._entry_refusal(path) or self._record("made", path)

    def _remove(self, path: str) -> int:
        if not os.path.lexists(path):
            return CONTINUE
        if path in self._pinned:
            return errno.ENOTEMPTY  # which is true: git tries this on the folders above each file that it deletes
        refusal = self._write_refusal(path) or self._entry_refusal(path)
        return refusal or (self._record("removed", path) if os.path.islink(path) else CONTINUE)

    def _rename(self, source: str, target: str, *, swaps: bool) -> int:
        if target in self._given.git_configs and source == f"{target}.lock":
            # This is how git saves its config. capgraph applies the change itself, if the change can run no program.
            return 0 if request(self._channel, "git-config", target)[0] else errno.EROFS
        if not os.path.lexists(source):
            return CONTINUE
        for path in (source, target):
            if refusal := self._write_refusal(path) or self._entry_refusal(path):
                return refusal
        self._record("removed", source)
        self._record_move(source, target)
        if swaps:
            self._record_move(target, source)
        return CONTINUE

    def _write_refusal(self, path: str) -> int:
        """The `errno` for a path that may not be written, or else 0."""
        access = self._access(path)
        if access == "none":
            return self._refuse("read", path, errno.EACCES)
        return self._refuse("write", path, errno.EROFS) if access == "read" else 0

    def _entry_refusal(self, path: str) -> int:
        """The `errno` for a path that may not be added to its folder or removed from it, or else 0."""
        if path in self._pinned:
            return self._refuse("pinned", path, errno.EBUSY)
        return self._refuse("sealed", path, errno.EACCES) if os.path.dirname(path) in self._sealed else 0

    def _access(self, path: str) -> str:
        place = path
        while place:
            if place in self._zones:
                return self._zones[place]
            if place in self._absent and os.path.lexists(place):  # somebody else has made it since
                return "read"
            if place in ("/dev", "/proc"):
                return "write"  # the kernel decides
            place = place.rpartition("/")[0]
        return self._zones.get("/", "read")

    def _refuse(self, kind: str, path: str, error: int) -> int:
        if (kind, path) not in self._refused:
            self._refused.add((kind, path))
            record(self._given.journal, kind, path)
        return error

    def _record(self, kind: str, path: str) -> int:
        if not path.startswith(("/dev/", "/proc/")) or path.startswith("/dev/shm/"):
            self._absent.discard(path)
            record(self._given.journal, kind, path)
        return CONTINUE

    def _record_move(self, source: str, target: str) -> None:
        """A folder that moves brings everything in it."""
        self._record("made", target)
        pending = [""] if os.path.isdir(source) and not os.path.islink(source) else []
        while pending:
            inside = pending.pop()
            try:
                with os.scandir(source + inside) as entries:
                    for entry in entries:
                        self._record("made", f"{target}{inside}/{entry.name}")
                        with suppress(OSError):
                            pending += [f"{inside}/{entry.name}"] * entry.is_dir(follow_symlinks=False)
            except OSError:
                self._record("made-tree", target + inside)
