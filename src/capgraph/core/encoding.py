"""Bytes into text. charset-normalizer judges the encoding of every file and page that people write."""

import json
import math

from msgspec import Struct

_CANDIDATES = (
    *("utf_8", "utf_16", "utf_32", "gb2312", "big5", "cp932", "euc_jp", "cp949", "cp1252", "gb18030"),
    *("cp1251", "cp1250", "cp1253", "cp1254", "latin_1"),
)
"""Short text may fit several encodings equally. A tie goes to the earlier, so the strictest encodings come first."""
_UNMARKED = ("utf_16_le", "utf_16_be")
"""Almost any bytes are valid in these, so they win only if the text reads as a language and nothing else is left."""
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "big5": "cp950", "shift_jis": "cp932", "latin_1": "cp1252"}
"""What editors and browsers really write under these names."""


class Encoding(Struct, frozen=True):
    name: str = "utf_8"
    """A Python codec that leaves a byte order mark in the text, so that encoding the text restores the mark."""

    @property
    def is_unicode(self) -> bool:
        return self.name.startswith("utf_")

    def decode(self, data: bytes, errors: str = "replace") -> str:
        return data.decode(self.name, errors).lstrip("\ufeff")


def encoding_of(data: bytes, declared: str | None = None) -> Encoding | None:
    """None for binary data. `declared` is a name that came with the data, such as an HTTP charset."""
    from charset_normalizer import from_bytes, utils  # slow to import, and most runs of `check` read no prose

    declared = utils.iana_name(declared or utils.any_specified_encoding(data) or "utf_8", strict=False)
    preferred = ["utf_8", _SUPERSETS.get(declared, declared)]
    names = [*preferred, *_CANDIDATES, *_UNMARKED]
    # The threshold is lifted because odd text, such as a table drawn with boxes, is still text.
    matches = from_bytes(data, cp_isolation=names, threshold=math.inf, preemptive_behaviour=False)
    ranked = [
        (name not in preferred, name in _UNMARKED, match.chaos > 0.1, names.index(name))
        for match in matches
        if "\0" not in str(match)
        for name in match.could_be_from_charset
        if name not in _UNMARKED or match.coherence
    ]
    if not ranked:
        return None
    name = names[min(ranked)[-1]]
    if name in ("utf_16", "utf_32"):  # these codecs would drop the mark, and write this machine's byte order
        name += "_le" if data[0] == 0xFF else "_be"
    return Encoding(_SUPERSETS.get(name, name))


def decode(data: bytes) -> str:
    """Text to show. What cannot be decoded becomes U+FFFD."""
    return (encoding_of(data) or Encoding()).decode(data)


def decode_document(data: bytes, *, legacy: bool = False) -> str:
    """Settings or JSON, with `\\n` line ends. Unless `legacy` is set, what is not Unicode raises UnicodeDecodeError."""
    text = decode(data) if legacy else data.decode(json.detect_encoding(data))
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
