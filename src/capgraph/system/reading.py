"""Reading files that may be absent, torn by a crash, of a newer format, or not regular files at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from msgspec import DecodeError, Struct, json

from capgraph.core.diagnostics import CapgraphError

T = TypeVar("T")


def start_of(path: str, size: int) -> bytes | None:
    """Up to `size` bytes. None unless it is a regular file that can be read: a pipe would keep us waiting for ever."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb", opener=_without_waiting) as file:
                return file.read(size)
    return None


def _without_waiting(path: str, flags: int) -> int:
    """A command may have put a pipe there since we looked."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def stamp_of(path: str) -> tuple[int, int, int] | None:
    """A value that changes whenever the file does. None if there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


class NewerFormat(CapgraphError):
    pass


class _Versioned(Struct):
    version: int


def read_versioned(path: str, kind: type[T], version: int) -> T | None:
    """A JSON file of ours, if there is one. Raises `NewerFormat`, or for damage `DecodeError` or `UnicodeError`."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return _decoded(file.read(), kind, version, path)
    return None


def versioned_lines(path: str, kind: type[T], version: int) -> Iterator[T]:
    """The JSON lines of a `Journal`, less any that a crash tore. Raises `NewerFormat`."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(DecodeError, UnicodeError):
                yield _decoded(line, kind, version, path)


def _decoded(data: bytes, kind: type[T], version: int, path: str) -> T:
    if json.decode(data, type=_Versioned).version > version:  # first, since a newer format may have any shape
        raise NewerFormat(f"{path} was written by a newer capgraph; upgrade to read it")
    return json.decode(data, type=kind)
