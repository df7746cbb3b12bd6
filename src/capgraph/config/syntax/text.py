"""From a path to clean text, however an editor saved it and whatever is really at that path."""

import codecs
import os
import stat

from capgraph.config.syntax.nodes import Malformed

MEGABYTE = 1024 * 1024
MAX_BYTES = 4 * MEGABYTE

_MARKS = (  # UTF-32 first, as its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str, *, limit: int = MAX_BYTES, legacy: str | None = None) -> str | None:
    """The file's text with `\\n` line ends, or None if there is no such file.

    `legacy` is the encoding to assume for what is not Unicode. Without one that is refused, since a wrong guess
    would change the paths that rules name.
    """
    data = _read_bytes(path, limit)
    if data is None:
        return None
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if legacy is None or encoding != "utf-8":
            line = data.count(b"\n", 0, error.start) + 1
            raise Malformed(f"the text is not valid {encoding.upper()}", line, "save the file as UTF-8") from None
        text = data.decode(legacy, "replace")
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise Malformed("the file holds NUL bytes", text.count("\n", 0, text.index("\0")) + 1, "save it as UTF-8 text")
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Every format here starts with an ASCII character, whose other half is zero in UTF-16 without a mark.
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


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
