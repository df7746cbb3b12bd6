"""Bytes into text, for every file and page that capgraph reads. charset-normalizer judges whatever is not UTF-8."""

import re
from itertools import islice

from msgspec import Struct

_LEGACY = ("gb2312", "cp1252", "big5", "cp932", "euc_jp", "cp949", "gb18030", "cp1251", "cp1250", "cp1253", "cp1254")
"""The candidates. A few words fit several of them equally well, and then the earlier one wins."""
_WIDE = ("utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be")
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "big5": "cp950", "shift_jis": "cp932", "latin_1": "cp1252"}
_ALPHABETS = ("cp1252", "cp1251", "cp1250", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257")
_NO_GBK_WORD = rb"[\x80-\xa0\xe0-\xff]|(?<![\x80-\xff])[\x80-\xff]{2}(?![\x80-\xff])"
"""A byte that no GBK word has if it is valid UTF-8 too, or a character that stands alone."""
_SAMPLE = 8192


class Encoding(Struct, frozen=True):
    name: str = "utf_8"
    """A Python codec that leaves a byte order mark in the text, so that encoding the text restores the mark."""
    certain: bool = True
    """False when there is too little text to rule out other encodings."""

    @property
    def is_unicode(self) -> bool:
        return self.name.startswith("utf_")

    def decode(self, data: bytes, errors: str = "replace") -> str:
        return data.decode(self.name, errors).lstrip("\ufeff")


def decode(data: bytes, declared: str | None = None) -> str:
    """Text to show. What cannot be decoded becomes U+FFFD."""
    return (encoding_of(data, declared) or Encoding()).decode(data)


def decode_document(data: bytes, *, legacy: bool = False) -> str:
    """Settings or JSON, with `\\n` line ends. Unless `legacy` is set, what is not Unicode raises UnicodeDecodeError."""
    found = encoding_of(data) or Encoding()
    text = found.decode(data) if legacy else (found if found.is_unicode else Encoding()).decode(data, "strict")
    return text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes, declared: str | None = None) -> Encoding | None:
    """None for binary data. `declared` is a name that came with the data, such as an HTTP charset."""
    zeros = data.count(0, 0, _SAMPLE)
    sample = data if zeros else _outside_ascii(data)
    if not zeros and _is_plainly_utf8(sample):
        return Encoding()  # spares nearly every run the library's import
    from charset_normalizer import from_bytes, utils

    names = ["utf_16", "utf_32"]  # the library tries these two only after their byte order marks
    if not zeros:
        declared = utils.iana_name(declared or utils.any_specified_encoding(data) or "ascii", strict=False)
        names += [*([] if declared in _WIDE else [_SUPERSETS.get(declared, declared)]), *_LEGACY]
    elif 4 * zeros > min(len(data), _SAMPLE) > 4:
        names += _WIDE
    matches = from_bytes(sample, cp_isolation=names, threshold=0.5, preemptive_behaviour=False)
    fits = [(match, min(match.could_be_from_charset, key=names.index)) for match in matches]
    if not fits:
        return None if zeros else Encoding(certain=False)
    best, name = min(fits, key=lambda fit: (fit[0].chaos > 0.1, -round(fit[0].coherence * 4), names.index(fit[1])))
    if name in names[:2]:
        name += "_le" if data[0] == 0xFF else "_be"
    return Encoding(_SUPERSETS.get(name, name), bool(zeros) or len(fits) == 1 or best.coherence > 0.2)


def _outside_ascii(data: bytes) -> bytes:
    """The passages that tell encodings apart. The library samples evenly, and would miss them in a source file."""
    if data.isascii():
        return b""
    passages = islice(re.finditer(rb"[\x80-\xff](?:[^\n\x80-\xff]{0,24}[\x80-\xff])*+[^\n\x80-\xff]{0,12}", data), 500)
    return b"\n".join(data[max(at.start() - 12, 0) : at.start()].rpartition(b"\n")[2] + at[0] for at in passages)


def _is_plainly_utf8(sample: bytes) -> bool:
    """A stray byte does not count against it. Some short GBK words are valid UTF-8 too: `目录` reads as `Ŀ¼`."""
    if not sample:
        return True
    text = sample.decode(errors="ignore")
    if stray := len(sample) - len(text.encode()):
        return 3 * stray < len(text) - len(text.encode("ascii", "ignore"))
    is_one_alphabet = any(text.encode(page, "ignore").decode(page) == text for page in _ALPHABETS)
    return bool(re.search(_NO_GBK_WORD, sample)) or is_one_alphabet
