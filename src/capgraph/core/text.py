"""Text on its way in from files, and on its way out to people."""

import codecs
from collections.abc import Sequence

_MARKS = {  # UTF-32 first: its little-endian mark starts with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def byte_order_mark(data: bytes) -> tuple[str, bytes] | None:
    """The encoding that the data declares by its first bytes, and those bytes."""
    return next(((encoding, mark) for mark, encoding in _MARKS.items() if data.startswith(mark)), None)


def decode_document(data: bytes, legacy: str | None = None) -> str:
    """A file of settings or JSON, however an editor saved it, with `\\n` line ends. Raises `UnicodeDecodeError`.

    `legacy` is the encoding to assume for what is not Unicode.
    """
    encoding = _document_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if legacy is None or encoding != "utf-8":
            raise
        text = data.removeprefix(codecs.BOM_UTF8).decode(legacy, "replace")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _document_encoding(data: bytes) -> str:
    if marked := byte_order_mark(data):
        return marked[0]
    # A document starts with an ASCII character, whose other half is zero in UTF-16 without a mark.
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def encodable(text: str) -> str:
    """The text with `?` for each lone surrogate, which could be neither stored nor sent."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Sequence[str], most: int = 5) -> str:
    """`a, b, c and 4 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def escaped(text: str, keep: str = "") -> str:
    """A stranger's text with each character that cannot be seen, but those to `keep`, spelt as its escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def elided(text: str, limit: int) -> str:
    """Past the limit, the text loses its middle."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def printable(text: str, limit: int = 600) -> str:
    """A stranger's text, escaped and shortened for one line of a message."""
    return escaped(elided(text, limit))


def flattened(text: str, without: str = "") -> str:
    """A stranger's prose on one line, with a space for what cannot be seen and for the characters `without`."""
    return " ".join("".join(char if char.isprintable() and char not in without else " " for char in text).split())
