"""The real file system: looking at it, and changing it so that a crash loses nothing."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal


class LocalFiles:
    """The `Files` port on this machine."""

    def real(self, path: str) -> str:
        try:
            return os.path.realpath(path)
        except (OSError, ValueError):
            return path

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else None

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


def write_atomic(path: str, data: bytes, *, mode: int | None = None) -> None:
    """Replace a file whole or not at all. Without `mode`, a file that exists keeps its own."""
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    if mode is None:
        with suppress(FileNotFoundError):
            mode = os.stat(path).st_mode & 0o7777
    draft = os.path.join(folder, f".{name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda at, flags: os.open(at, flags, 0o666 if mode is None else 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            os.chmod(draft, mode)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


@contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file at `path` against other processes. Without `wait`, raises `OSError` if one has it."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(path, "ab") as file:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


class Journal:
    """An append-only file of lines, private to the user, that several processes may share.

    A line goes out in one write. One that a crash or a full disk tore is closed off before the next, so that it
    costs only itself.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._torn = False

    def append(self, line: bytes) -> None:
        if self._descriptor is None:
            self._descriptor = self._open()
        data = b"\n" * self._torn + line + b"\n"
        self._torn = True
        while data:
            data = data[os.write(self._descriptor, data) :]
        self._torn = False

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        if os.fstat(descriptor).st_size:
            os.lseek(descriptor, -1, os.SEEK_END)
            self._torn = os.read(descriptor, 1) != b"\n"
        return descriptor
