"""The terms that a tool is filed under, and the terms that a query asks for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import chain

from capgraph.search.chinese import gloss
from capgraph.search.english import ABBREVIATIONS, STOP_WORDS, SYNONYMS, WEAK_WORDS
from capgraph.search.words import is_unspaced, parts, stem, words

# How much a term of the query says, beside a plain word.
_CORRECTED = 0.6
_EXPANDED = 0.6
_PART = 0.5
_WEAK = 0.4


@lru_cache(maxsize=1 << 15)
def plain_words(word: str) -> tuple[str, ...]:
    """The lower-case words within one result of `words`, with the English of any Chinese."""
    pieces = parts(word)
    if is_unspaced(word):
        pieces += " ".join(gloss(word)).split()
    elif len(pieces) > 1:
        pieces.append(word.lower())  # GitHub is also asked for as github
    return tuple(piece for piece in pieces if piece not in STOP_WORDS)


@lru_cache(maxsize=1 << 15)
def _terms_of(word: str) -> tuple[str, ...]:
    return tuple(map(stem, plain_words(word)))


def terms(written: Iterable[str]) -> list[str]:
    return list(chain.from_iterable(map(_terms_of, written)))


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
        yield stem(plain), 1 if translated or plain == whole else _PART
        if plain == whole and plain.isascii() and plain.isalpha():
            yield from ((term, _CORRECTED) for term in corrections(plain))
    yield from ((term, _EXPANDED) for term in terms(ABBREVIATIONS.get(whole, "").split()))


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
