"""Telling text from other data, and finding the form to write it back in."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from capgraph.core.ports import ToolError
from capgraph.core.text import byte_order_mark

SAMPLE = 1 << 20
"""How much of a file its encoding is judged by."""
_START = 8192
"""How much of a file tells text from other data."""


class Encoding(Struct, frozen=True):
    name: str = "utf-8"
    mark: bytes = b""

    @property
    def is_unicode(self) -> bool:
        return self.name.startswith("utf-")

    def decode(self, data: bytes) -> str:
        """Text that encodes to the same bytes again, stray ones included."""
        with suppress(UnicodeError):
            text = data[len(self.mark) :].decode(self.name, "surrogateescape")
            if self.mark + text.encode(self.name, "surrogateescape") == data:
                return text
        raise ToolError(f"The file is not valid {self.name}, so editing it as text would damage it.")

    def encode(self, text: str) -> bytes:
        try:
            return self.mark + text.encode(self.name, "surrogateescape")
        except UnicodeEncodeError as error:
            raise ToolError(
                f"The file's encoding, {self.name}, has no {text[error.start]!a}. "
                "Use an escape sequence, or convert the file first. Nothing was written."
            ) from None


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:_START] and not byte_order_mark(data) and not _unmarked_utf16(data)


def detect(data: bytes) -> Encoding:
    """The encoding of a text that starts with `data`."""
    if marked := byte_order_mark(data):
        return Encoding(*marked)
    return Encoding(_unmarked_utf16(data) or next(_likely(data[:SAMPLE])))


def _unmarked_utf16(data: bytes) -> str | None:
    """Text that is mostly ASCII has a zero in every other byte, and no control character but white space."""
    start = data[:_START]
    if len(start) < 8 or len(start) % 2:
        return None
    for name, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > 0.75 * len(high_bytes):
            return None if re.search("[\0-\b\x0e-\x1f]", start.decode(name, "replace")) else name
    return None


def _likely(data: bytes) -> Iterator[str]:
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final=len(data) < SAMPLE)
    if "\ufffd" not in text or _share(text, "\ufffd") < 0.25 or _decoded(data, "utf-8"):
        yield "utf-8"
    declared = re.search(rb"(?:coding[:=]|charset=)\s*[\"']?([\w.-]+)", data[:512])
    if declared and _decoded(data, name := declared[1].decode()) and _decoded(b"a\n", name) == "a\n":
        yield name
    for name in ("cp932", "euc-jp"):
        if _share(_decoded(data, name), "[\u3041-\u30ff]") > 0.3:  # kana
            yield name
    # Accented Latin often decodes as GB18030 too, but to characters outside the everyday set of GB2312.
    wide = re.sub("[\0-\x7f]+", "", _decoded(data, "gb18030"))
    if len(wide) > 1 and len(wide.encode("gb2312", "ignore")) / 2 > 0.8 * len(wide):
        yield "gb18030"
    yield "cp1252" if _decoded(data, "cp1252") else "latin-1"


def _decoded(data: bytes, name: str) -> str:
    """Empty when the data is not in that encoding. A sample may end inside a character."""
    try:
        b"a".decode(name, "ignore")  # refuses codecs that are not text encodings
        return codecs.getincrementaldecoder(name)().decode(data, final=len(data) < SAMPLE)
    except (LookupError, ValueError):
        return ""


def _share(text: str, characters: str) -> float:
    """How much of the text outside ASCII is made of these characters."""
    wide = len(text) - len(text.encode("ascii", "ignore"))
    return len(re.findall(characters, text)) / max(wide, 1)


def line_end(text: str) -> str:
    """The line end that most lines have."""
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def with_line_end(text: str, end: str) -> str:
    """The text with `end` for each bare newline. A CRLF that it spells out stays."""
    return text if end == "\n" else text.replace("\r\n", "\n").replace("\n", end)
