"""BM25F over the words of each tool, forgiving of synonyms, unfinished words and typing errors."""

import math
from collections import defaultdict
from collections.abc import Iterator
from string import ascii_lowercase
from typing import NamedTuple

from capgraph.core.tools import ToolInfo
from capgraph.search.fields import fields_of
from capgraph.search.terms import plain_words, spellings, synonyms, terms, weighted_terms
from capgraph.search.words import stem, words

Scores = dict[int, float]
"""By each tool's place in the order of adding. A tool that does not match is absent."""


class _Field(NamedTuple):
    weight: float
    usual_length: int
    """In terms. BM25 takes the catalogue's mean; a constant lets tools be added one by one, in a single pass."""
    length_penalty: float


_FIELDS = (_Field(3, 3, 0.6), _Field(2, 2, 0.3), _Field(1, 12, 0.6), _Field(0.25, 12, 0.6))
"""Name, server, description and parameters."""
_SATURATION = 1.5

# What another term is worth beside the one that was asked for.
_SYNONYM = 0.5
_SHARED_START = 0.4

_MIN_INEXACT = 4
"""A shorter term is close to too many others to be matched loosely."""
_MAX_INEXACT = 20
_MAX_REMEMBERED = 1_000_000


class Lexicon:
    def __init__(self) -> None:
        self.size = 0
        self._postings: dict[str, Scores] = defaultdict(dict)
        self._by_start: dict[str, list[str]] = defaultdict(list)
        self._described: dict[str, list[int]] = defaultdict(list)
        self._words: set[str] = set()
        self._remembered: dict[str, Scores] = {}
        self._remembered_size = 0

    def add(self, tool: ToolInfo) -> None:
        """Every tool must be added before the first query."""
        written = [words(text) for text in fields_of(tool)]
        self._words.update(*map(plain_words, set().union(*written)))
        fields = [terms(field) for field in written]
        counts: dict[str, float] = {}
        for found, (weight, usual_length, penalty) in zip(fields, _FIELDS, strict=True):
            share = weight / (1 - penalty + penalty * len(found) / usual_length)
            for term in found:
                counts[term] = counts.get(term, 0) + share
        for term, count in counts.items():
            if term not in self._postings and len(term) >= _MIN_INEXACT:
                self._by_start[term[:_MIN_INEXACT]].append(term)
            self._postings[term][self.size] = count / (count + _SATURATION)
        for term in set().union(*fields[:-1]):
            self._described[term].append(self.size)
        self.size += 1

    def scores(self, query: str) -> Scores:
        total: Scores = {}
        so_far = total.get
        for term, weight in weighted_terms(query, self._corrections).items():
            for place, score in self._matches(term).items():
                total[place] = so_far(place, 0.0) + weight * score
        return total

    def having(self, word: str) -> set[int]:
        """The tools with this word in their name, server or description."""
        return set().union(*map(self._with_all, spellings(word)))

    def _with_all(self, wanted: list[str]) -> set[int]:
        return set.intersection(*(set(self._described.get(term, ())) for term in wanted))

    def _matches(self, term: str) -> Scores:
        if term not in self._remembered:
            if self._remembered_size > _MAX_REMEMBERED:
                self._remembered, self._remembered_size = {}, 0
            self._remembered[term] = self._best_reading(term)
            self._remembered_size += len(self._remembered[term]) + 1
        return self._remembered[term]

    def _best_reading(self, term: str) -> Scores:
        """A tool scores by its best reading of the term alone, so that listing synonyms gains it nothing."""
        best: Scores = {}
        frequency = len(self._postings.get(term, ()))
        for reading, worth in self._readings(term):
            postings = self._postings.get(reading, {})
            # A rare synonym of a common word is no more telling than that word.
            weight = worth * self._rarity(max(frequency, len(postings)))
            for place, score in postings.items():
                if weight * score > best.get(place, 0.0):
                    best[place] = weight * score
        return best

    def _rarity(self, frequency: int) -> float:
        return math.log(1 + (self.size - frequency + 0.5) / (frequency + 0.5))

    def _readings(self, term: str) -> Iterator[tuple[str, float]]:
        yield term, 1
        yield from ((synonym, _SYNONYM) for synonym in synonyms().get(term, ()))
        if len(term) < _MIN_INEXACT or not (term.isascii() and term.isalpha()):
            return
        for other in self._by_start.get(term[:_MIN_INEXACT], ()):
            if other != term and (other.startswith(term) or term.startswith(other)):
                yield other, _SHARED_START

    def _corrections(self, word: str) -> list[str]:
        """The terms that a word may be a misspelling of. Whole words are compared: a typing error can hide a suffix."""
        if not _MIN_INEXACT <= len(word) <= _MAX_INEXACT or stem(word) in self._postings or stem(word) in synonyms():
            return []
        return sorted({stem(edit) for edit in self._words.intersection(_edits(word))})


def _edits(word: str) -> Iterator[str]:
    """The word with one letter dropped, swapped with the next, added or replaced."""
    for cut in range(len(word) + 1):
        head, tail = word[:cut], word[cut:]
        yield head + tail[1:]
        yield head + tail[1:2] + tail[:1] + tail[2:]
        for letter in ascii_lowercase:
            yield head + letter + tail
            yield head + letter + tail[1:]
