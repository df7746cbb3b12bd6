"""What the file tools share: opening a file without hanging, and errors that a model can act on."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import BinaryIO

from capgraph.core.ports import ToolError
from capgraph.system.files import no_link

MAX_WHOLE = 64 << 20
"""The largest file that is ever held in memory."""

_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}


@contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    """Turn an OSError about `path` into a failed call."""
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


def read_whole(file: BinaryIO) -> bytes:
    file.seek(0)
    data = file.read(MAX_WHOLE + 1)
    if len(data) > MAX_WHOLE:
        raise ToolError(f"{file.name} is over the limit of {MAX_WHOLE >> 20} MB for this tool.")
    return data


def shown(path: str, folder: str) -> str:
    """A path as results name it: relative when it is below `folder`, and always valid Unicode."""
    return os.fsencode(path.removeprefix(os.path.join(folder, ""))).decode(errors="replace")


def whole_characters(start: bytes) -> bytes:
    """The start of a file, less the character that the cut may have split, which would make it invalid text."""
    return start[: len(start) // 4 * 4] if b"\0" in start else start.rstrip(bytes(range(0x80, 0x100)))


def fingerprint(data: bytes) -> bytes:
    """Change is detected by content: modification times are too coarse, and can move while the content stays."""
    return sha256(data).digest()


def read_up_to(content: bytes, unread: int | None) -> bytes:
    """An entry of `Facts.seen`: the content's fingerprint, followed by the first unread line if there is one."""
    return content if unread is None else b"%s%d" % (content, unread)


def first_unread(seen: bytes | None, content: bytes) -> int | None:
    """The first line that the agent has not read of the content with this fingerprint. None if it has read all."""
    if seen is None or not seen.startswith(content):
        return 1
    return None if seen == content else int(seen.removeprefix(content))
