"""From text to terms: identifiers are split, English is stemmed, and scripts without spaces are cut into pairs."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise

from capgraph.search.chinese import gloss
from capgraph.search.english import ABBREVIATIONS, STOP_WORDS, SYNONYMS, WEAK_WORDS, stem

_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]{{1,64}}")
_PART = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ACCENT = re.compile("[\u0300-\u036f]")
_CONTRACTION = re.compile(r"['’](?<=[a-zA-Z].)(?:s|m|d|t|re|ve|ll)\b")

# How much a term of the query says, beside a plain word.
_CORRECTED = 0.6
_EXPANDED = 0.6
_FRAGMENT = 0.5
_WEAK = 0.4


def words(text: str) -> list[str]:
    """The runs of letters and digits, in their own case but without accents."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    return _WORD.findall(_CONTRACTION.sub("", text))


def is_unspaced(word: str) -> bool:
    """Whether a result of `words` is Chinese, Japanese or Korean, and so may be a whole sentence."""
    return "\u3040" <= word[0] <= "\ud7af"


def parts(word: str) -> list[str]:
    """`getHTTPStatus` as get, http and status. Unspaced text as each pair of neighbours."""
    if is_unspaced(word):
        return [first + second for first, second in pairwise(word)] or [word]
    return [part.lower() for part in _PART.findall(word)] if word.isascii() else [word.casefold()]


def plain_words(word: str) -> list[str]:
    """The lower-case words within one result of `words`, with the English of any Chinese."""
    if word.isascii() and word.isalpha() and word[1:].islower():  # most words, and they need no splitting
        return [] if (word := word.lower()) in STOP_WORDS else [word]
    if is_unspaced(word):
        pieces = parts(word) + " ".join(gloss(word)).split()
    elif len(pieces := parts(word)) > 1:
        pieces.append(word.lower())  # GitHub is also asked for as github
    return [piece for piece in pieces if piece not in STOP_WORDS]


def weighted_terms(query: str, corrections: Callable[[str], Iterable[str]]) -> dict[str, float]:
    """The terms of a query, each with how much it says about what is wanted."""
    weights: dict[str, float] = {}
    for word in words(query):
        for term, weight in _weigh(word, corrections):
            weights[term] = max(weights.get(term, 0), weight * (_WEAK if term in _weak_terms() else 1))
    return weights


def _weigh(word: str, corrections: Callable[[str], Iterable[str]]) -> Iterator[tuple[str, float]]:
    whole = word.casefold()
    for plain in plain_words(word):
        translated = is_unspaced(word) and plain.isascii()
        yield stem(plain), 1 if translated or plain == whole else _FRAGMENT
        if plain == whole and plain.isascii() and plain.isalpha():
            yield from ((term, _CORRECTED) for term in corrections(plain))
    yield from ((stem(each), _EXPANDED) for each in ABBREVIATIONS.get(whole, "").split())


def spellings(required: str) -> list[list[str]]:
    """The ways in which a tool can have a required word, each as the terms that it must have together."""
    written = words(required)
    ways = (
        ["".join(written).casefold()],
        [part for word in written for part in parts(word)],
        " ".join(meaning for word in written for meaning in gloss(word) or [word.casefold()]).split(),
    )
    return [found for way in ways if (found := [stem(word) for word in way if word not in STOP_WORDS])]


@cache
def _weak_terms() -> frozenset[str]:
    return frozenset(map(stem, WEAK_WORDS))


@cache
def synonyms() -> Mapping[str, frozenset[str]]:
    related: dict[str, frozenset[str]] = {}
    for line in SYNONYMS.splitlines():
        group = frozenset(map(stem, line.split()))
        for term in group:
            related[term] = related.get(term, frozenset()) | group - {term}
    return related
