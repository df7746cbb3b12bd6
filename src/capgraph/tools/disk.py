"""Opening files without hanging, off the event loop, with errors that a model can act on."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, ParamSpec, TypeVar

from capgraph.core.ports import ToolError

P = ParamSpec("P")
T = TypeVar("T")

MAX_WHOLE = 64 << 20
"""The largest file that is ever held in memory."""
_SMALL = 16 << 10

_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    import asyncio

    return await asyncio.to_thread(work, *args, **kwargs)


async def in_place(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return work(*args, **kwargs)


def is_small(path: str) -> bool:
    """Whether reading the file costs the event loop less than a thread would. Files in /proc claim to be empty."""
    try:
        return 0 < os.stat(path).st_size <= _SMALL
    except (OSError, ValueError):
        return False


@contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    """Turn what the system says against `path` into a failed call."""
    if "\0" in path:
        raise ToolError("A path cannot contain a NUL character.")
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {verb} {path}: {error.strerror or error}.") from None


def open_regular(path: str) -> BinaryIO:
    """Open a file for reading. A pipe or a device could block or never end, so it is not even opened."""
    kind = stat.S_IFMT(os.stat(path).st_mode)
    if kind != stat.S_IFREG:
        raise ToolError(f"{path} is {_KINDS.get(kind, 'a device')}, not a regular file.")
    return open(path, "rb", opener=lambda at, flags: os.open(at, flags | getattr(os, "O_NONBLOCK", 0)))


def read_whole(file: BinaryIO) -> bytes:
    file.seek(0)
    data = file.read(MAX_WHOLE + 1)
    if len(data) > MAX_WHOLE:
        raise ToolError(f"{file.name} is over the limit of {MAX_WHOLE >> 20} MB for this tool.")
    return data


def fingerprint(data: bytes) -> bytes:
    """What `Facts.seen` holds. It goes by content: times are too coarse, and change when nothing else does."""
    from hashlib import sha256

    return sha256(data).digest()
