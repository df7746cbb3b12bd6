"""The real file system: looking at it, and changing it so that a crash loses nothing."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, Literal

from capgraph.core.paths import ancestors
from capgraph.system.git import git_names, git_top

_WRITE_SECONDS = 0.002


class LocalFiles:
    """The `Files` port on this machine."""

    def real(self, path: str) -> str:
        try:
            return path if _is_real(path) else os.path.realpath(path)
        except (OSError, ValueError):
            return path

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        try:
            return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
        except (OSError, ValueError):
            return None

    def names(self, folder: str) -> Sequence[str]:
        try:
            return sorted(os.listdir(folder))
        except (OSError, ValueError):
            return ()

    def walk(self, folder: str) -> Iterator[tuple[str, bool]]:
        folders = [folder]
        while folders:
            with suppress(OSError, ValueError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    yield entry.path, entry.is_symlink()
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)

    def git_top(self, folder: str) -> str | None:
        top = git_top(self.real(folder))
        return next((above for above in ancestors(folder) if self.real(above) == top), top)

    def git_names(self, folder: str, arguments: Sequence[str]) -> Sequence[str] | None:
        return git_names(folder, arguments)

    def environment(self) -> Mapping[str, str]:
        return os.environ


def _is_real(path: str) -> bool:
    """Whether a path is absolute, normal and free of links. Most are, and this is much faster than `realpath`."""
    if not path.startswith("/") or path.startswith("//") or os.path.normpath(path) != path:
        return False
    if sys.platform == "linux":  # the kernel names an open file by its real path, in one step for any depth
        try:
            descriptor = os.open(path, os.O_PATH)
            try:
                return os.readlink(f"/proc/self/fd/{descriptor}") == path
            finally:
                os.close(descriptor)
        except OSError:  # no such file, or no /proc
            pass
    while path and not os.path.islink(path):
        path = path.rpartition("/")[0]
    return not path


def birth_time(path: str) -> float | None:
    """When the file was created, which a rename keeps and nothing can set. None if the file system does not say."""
    if sys.platform != "linux":
        return getattr(os.lstat(path), "st_birthtime", None)
    import ctypes
    import struct

    here, no_follow, wants_birth, answer = -100, 0x100, 0x800, ctypes.create_string_buffer(256)  # see statx(2)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if not statx or statx(here, os.fsencode(path), no_follow, wants_birth, answer):
        return None
    given, seconds, nanoseconds = struct.unpack_from("=I76xqI", answer)
    return seconds + nanoseconds / 1e9 if given & wants_birth else None


def write_atomic(path: str, data: bytes, *, mode: int | None = None) -> None:
    """Replace a file whole or not at all. Without `mode`, a file that exists keeps its own."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    if mode is None:
        with suppress(FileNotFoundError):
            mode = os.stat(path).st_mode & 0o7777
    with _replacing(path, data, 0o666 if mode is None else 0o600) as draft:
        if mode is not None and sys.platform == "linux":
            with open(draft, "rb", opener=no_link) as file:
                os.chmod(file.fileno(), mode)
        elif mode is not None:
            os.chmod(draft, mode)


def rewrite(path: str, data: bytes) -> None:
    """Change a file's content and nothing else: it keeps its hard links, owner, mode, attributes and ACL.

    The change is atomic where a new file can be given all of those. Otherwise the file is written in place.
    """
    old = os.stat(path)
    if sys.platform == "linux" and old.st_nlink == 1:
        with suppress(PermissionError), _replacing(path, data, 0o600) as name, open(name, "rb", opener=no_link) as new:
            os.chown(draft := new.fileno(), old.st_uid, old.st_gid)
            wanted, inherited = _attributes(path), _attributes(draft)
            for key in inherited.keys() - wanted.keys():
                os.removexattr(draft, key)
            for key, value in wanted.items() - inherited.items():
                os.setxattr(draft, key, value)
            os.chmod(draft, old.st_mode & 0o7777)
            return
    with open(path, "r+b", opener=no_link) as file:
        try:  # the file grows first, so that a full disk fails before any old byte is overwritten
            file.seek(old.st_size)
            _write_through(file, data[old.st_size :])
        except OSError:
            os.ftruncate(file.fileno(), old.st_size)
            raise
        file.seek(0)
        _write_through(file, data[: old.st_size])
        file.truncate(len(data))


def no_link(path: str, flags: int) -> int:
    """An opener that follows no link at the path's end, and does not wait on a pipe."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))


def _attributes(path: str | int) -> dict[str, bytes]:
    """A file's extended attributes, among which Linux keeps its ACL."""
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


@contextmanager
def _replacing(path: str, data: bytes, mode: int) -> Iterator[str]:
    """Give the path of a draft that holds `data`, and rename it over `path` when the block ends."""
    folder, name = os.path.split(os.path.abspath(path))
    draft = os.path.join(folder, f".{name[:40]}.{os.urandom(4).hex()}.tmp")  # within 255 bytes in any script
    try:
        _write_new(draft, data, mode)
        yield draft
        os.replace(draft, path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno:  # it names the draft, or for a full disk nothing
            raise OSError(error.errno, error.strerror, path) from None
        raise


def _write_new(path: str, data: bytes, mode: int) -> None:
    """Where it can, the file gets its name only once it is whole, so that a kill leaves no litter in a project."""
    if sys.platform == "linux":
        folder, name = os.path.split(path)
        with suppress(OSError), ExitStack() as stack:  # not every file system can, and a real fault will recur
            stack.callback(os.close, parent := os.open(folder, os.O_PATH))
            file = stack.enter_context(open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb"))
            _write_through(file, data)
            os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=parent)  # a dir_fd makes Python follow it
            return
    with open(path, "xb", opener=lambda at, flags: os.open(at, flags, mode)) as file:
        _write_through(file, data)


def _write_through(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def locked(path: str, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Hold the lock file at `path` against other processes. Without `wait`, raises `OSError` if it is held.

    Other `shared` holders are let in, except on Windows.
    """
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(path, "ab") as file:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield


class Journal:
    """An append-only file of lines, private to the user, that several processes may share.

    A line goes out in one write. If a crash or a full disk tore the last line, in any process, a newline is added
    first, so that only the torn line is lost. The file may be moved or deleted at any time: the next line then starts
    a new file.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._opened = os.stat_result((0,) * 10)
        self._whole_to = 0
        """The size of the file, if nothing has followed our last line."""

    def append(self, line: bytes) -> None:
        descriptor, size = self._current()
        data = b"\n" * (size not in (0, self._whole_to) and _is_torn(descriptor, size)) + line + b"\n"
        end = size + len(data)
        while data:
            data = data[os.write(descriptor, data) :]
        self._whole_to = end

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor, self._whole_to = None, 0

    def _current(self) -> tuple[int, int]:
        """The file that has the name now, and its size."""
        if self._descriptor is not None:
            try:
                if os.path.samestat(status := os.stat(self.path), self._opened):
                    return self._descriptor, status.st_size
            except FileNotFoundError:
                pass
            self.close()
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        self._opened = os.fstat(self._descriptor)
        return self._descriptor, self._opened.st_size


def _is_torn(descriptor: int, size: int) -> bool:
    """An unfinished last line may be one that another process is writing just now. Then the file grows."""
    while True:
        os.lseek(descriptor, max(size - 1, 0), os.SEEK_SET)
        if os.read(descriptor, 1) in b"\n":
            return False
        time.sleep(_WRITE_SECONDS)
        before, size = size, os.fstat(descriptor).st_size
        if size == before:
            return True
