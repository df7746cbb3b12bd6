"""From text to terms: identifiers are split, English is stemmed, and scripts without spaces are cut into pairs."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]{{1,64}}")
_PART = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ACCENT = re.compile("[\u0300-\u036f]")
_CONTRACTION = re.compile(r"(?<=[a-zA-Z])['’](?:s|m|d|t|re|ve|ll)\b")

_PLURAL = re.compile(r"(?<=..[^su])(?<!si)s$")
_INFLECTION = re.compile(r"^(.*[aeiouy].*?)(?:ing|(?<!e)ed)$")
_DERIVATION = re.compile(r"(?<=....)(?:ment|ness|ful|abl[ey]|(?<=[st])(?:ion|ive|or)|(?<!pp)ly|er|(?<=ic|on)al)$")
_ENDING = re.compile(r"(?<=.....)(?:at|i[sz]|i[sz]at|icat|ic)e?$|(?<=...)(?:e|(?<=([^aeious]))\1)$")
_SILENT_E = re.compile(r"[^aeiou]*[aeiouy][^aeiouwxy]e")
"""One short syllable, whose e is all that tells state from stat, and must come back in stating."""
_UNSTEMMED = frozenset({"news", "canvas", "alias", "series", "string", "spring", "notion", "docker", "redis"})


def words(text: str) -> list[str]:
    """The runs of letters and digits, in their own case but without accents."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    return _WORD.findall(_CONTRACTION.sub("", text) if "'" in text or "’" in text else text)


def is_unspaced(word: str) -> bool:
    """Whether a result of `words` is Chinese, Japanese or Korean, and so may be a whole sentence."""
    return "\u3040" <= word[0] <= "\ud7af"


def parts(word: str) -> list[str]:
    """`getHTTPStatus` as get, http and status. Unspaced text as each pair of neighbours."""
    if is_unspaced(word):
        return [first + second for first, second in pairwise(word)] or [word]
    return [part.lower() for part in _PART.findall(word)] if word.isascii() else [word.casefold()]


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    """What the forms of a lower-case English word have in common. It need not be a word itself."""
    if word in _UNSTEMMED or not (word.isascii() and word.isalpha()):
        return word
    singular = _PLURAL.sub("", word)
    if singular in _UNSTEMMED:
        return singular
    root = _DERIVATION.sub("", _INFLECTION.sub(r"\1", singular))
    if root != singular and _SILENT_E.fullmatch(f"{root}e"):
        return f"{root}e"
    word = root if _SILENT_E.fullmatch(root) else _ENDING.sub("", root)
    return word[:-1] + "i" if len(word) > 3 and word.endswith("y") else word
