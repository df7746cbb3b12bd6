"""From a path to clean text, however an editor saved it and whatever is really at that path."""

import os
import stat

from capgraph.config.syntax.nodes import Malformed
from capgraph.core.encoding import decode_document

MEGABYTE = 1024 * 1024
MAX_BYTES = 4 * MEGABYTE


def read_text(path: str, *, limit: int = MAX_BYTES, legacy: bool = False) -> str | None:
    """The file's text with `\\n` line ends, or None if there is no such file.

    Unless `legacy` is set, what is not Unicode is refused: a wrong guess would change the paths that rules name.
    """
    data = _read_bytes(path, limit)
    if data is None:
        return None
    try:
        text = decode_document(data, legacy=legacy)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Malformed(f"the text is not valid {error.encoding.upper()}", line, "save the file as UTF-8") from None
    if "\0" in text:
        raise Malformed("the file holds NUL bytes", text.count("\n", 0, text.index("\0")) + 1, "save it as UTF-8 text")
    return text


def _read_bytes(path: str, limit: int) -> bytes | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise Malformed("this is not a regular file", remedy="replace it with a file, or remove it")
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        refuse_dangling(path)
        return None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Malformed(f"the file cannot be read: {reason}", remedy="make it readable, or remove it") from None
    if len(data) > limit:
        raise Malformed(f"the file is over the limit of {limit // MEGABYTE} MB", remedy="make it smaller")
    return data


def refuse_dangling(path: str) -> None:
    """A link to nothing, at the path or at its folder, is a file gone missing and not one that never was."""
    for link in (path, os.path.dirname(path)):
        if os.path.islink(link) and not os.path.exists(link):
            message = f"{os.path.basename(link)} is a link to {os.readlink(link)}, which does not exist"
            raise Malformed(message, remedy="mend the link, or remove it")
