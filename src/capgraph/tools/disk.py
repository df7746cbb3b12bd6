"""Opening files without hanging, off the event loop, with errors that a model can act on."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, ParamSpec, TypeVar

from capgraph.core.ports import ToolError
from capgraph.system.files import no_link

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


def open_regular(path: str, *, follow: bool = True) -> BinaryIO:
    """Open a file for reading. A pipe or a device could block or never end, so it is not even opened."""
    kind = stat.S_IFMT(os.stat(path).st_mode)
    if kind != stat.S_IFREG:
        raise ToolError(f"{path} is {_KINDS.get(kind, 'a device')}, not a regular file.")
    if not follow:
        return open(path, "rb", opener=no_link)
    return open(path, "rb", opener=lambda at, flags: os.open(at, flags | getattr(os, "O_NONBLOCK", 0)))


@contextmanager
def pinned(path: str, is_permitted: Callable[[str], object]) -> Iterator[str]:
    """A name for a file that leads to one folder for as long as it is held, on Linux. Missing folders are made.

    A sandboxed command that is still running could otherwise swap a folder for a link after the path was judged.
    """
    folder, names = os.path.dirname(path), [os.path.basename(path)]
    while not os.path.exists(folder):
        folder, names = os.path.dirname(folder), [os.path.basename(folder), *names]
    with ExitStack() as stack:
        stack.callback(os.close, held := os.open(folder, os.O_PATH))
        if not is_permitted(os.path.join(os.readlink(f"/proc/self/fd/{held}"), *names)):
            raise ToolError(f"{path} no longer leads where it did when this call was allowed. Try again.")
        for name in names[:-1]:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=held)
            stack.callback(os.close, held := os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=held))
        try:
            yield (name := f"/proc/self/fd/{held}/{names[-1]}")
        except ToolError as error:
            raise ToolError(str(error).replace(name, path)) from None


def read_whole(file: BinaryIO) -> bytes:
    file.seek(0)
    data = file.read(MAX_WHOLE + 1)
    if len(data) > MAX_WHOLE:
        raise ToolError(f"{file.name} is over the limit of {MAX_WHOLE >> 20} MB for this tool.")
    return data


def fingerprint(data: bytes) -> bytes:
    """Whether a file changed goes by content: times are too coarse, and change when nothing else does."""
    from hashlib import sha256

    return sha256(data).digest()


def read_up_to(content: bytes, unread: int | None) -> bytes:
    """A fingerprint for `Facts.seen`, followed by the first line that was not read, if there is one."""
    return content if unread is None else b"%s%d" % (content, unread)


def first_unread(seen: bytes | None, content: bytes) -> int | None:
    """The first line of the content with this fingerprint that the agent has not read. None if it has read them all."""
    if seen is None or not seen.startswith(content):
        return 1
    return None if seen == content else int(seen.removeprefix(content))


def whole_characters(start: bytes) -> bytes:
    """The start of a file, less the character that the cut may have split, which would make it invalid text."""
    return start[: len(start) // 4 * 4] if b"\0" in start else start.rstrip(bytes(range(0x80, 0x100)))
