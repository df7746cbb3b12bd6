"""The terms that a tool is filed under, and the terms that a query asks for."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache

from capgraph.search.chinese import gloss
from capgraph.search.english import ABBREVIATIONS, STOP_WORDS, SYNONYMS, WEAK_WORDS
from capgraph.search.words import is_unspaced, parts, stem, words

WEAK = 0.4
ABBR = 0.6
GLOSS = 1.0
PAIR = 0.5
PART = 0.5


def terms(text: str) -> list[str]:
    return [term for word in words(text) for term in _terms_of(word)]


@lru_cache(maxsize=1 << 16)
def _terms_of(word: str) -> tuple[str, ...]:
    pieces = parts(word)
    if is_unspaced(word):
        return (*pieces, *terms(" ".join(gloss(word))))
    if len(pieces) > 1:
        pieces.append(word.lower())  # GitHub is also asked for as github
    return tuple(stem(piece) for piece in pieces if piece not in STOP_WORDS)


def weighted_terms(query: str) -> dict[str, float]:
    """The terms of a query, each with how much it says about what is wanted."""
    weights: dict[str, float] = {}
    for term, weight in _weigh(query):
        weights[term] = max(weights.get(term, 0), weight * (WEAK if term in _weak_terms() else 1))
    return weights


def _weigh(query: str) -> Iterator[tuple[str, float]]:
    for word in words(query):
        found = _terms_of(word)
        for term in found:
            if is_unspaced(word):
                yield term, PAIR if is_unspaced(term) else GLOSS
            else:
                yield term, 1 if term == found[-1] else PART
        for term in terms(ABBREVIATIONS.get(word.lower(), "")):
            yield term, ABBR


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


def in_english(text: str) -> str:
    """The text as plain words, for a model that reads English only: identifiers split, and Chinese glossed."""
    return " ".join(piece for word in words(text) for piece in (gloss(word) if is_unspaced(word) else parts(word)))
