"""BM25F over the words of each tool, forgiving of synonyms, unfinished words and typing errors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, starmap

from capgraph.core.tools import ToolInfo
from capgraph.search.english import stem
from capgraph.search.terms import fields_of, plain_words, spellings, synonyms, weighted_terms, words

Scores = dict[int, float]
"""By each tool's place in the order of adding. A tool that does not match is absent."""


_FIELDS = ((3, 3, 0.6), (2, 2, 0.3), (1, 12, 0.6), (0.25, 12, 0.6))
"""The weight, usual length in terms, and length penalty of the name, the server, the description and the parameters.

BM25 takes the catalogue's mean length. A constant lets tools be added one by one, in a single pass.
"""
_NORMS = [((1 - penalty) / weight, penalty / usual / weight) for weight, usual, penalty in _FIELDS]
_PARAMETERS = 3
_SATURATION = 1.5

# The worth of a match with another term, where a match with the query's own term is worth 1.
_SYNONYM = 0.5
_SHARED_START = 0.4

_MIN_INEXACT = 4
"""A shorter term is close to too many others to be matched loosely."""
_MAX_INEXACT = 20
_MAX_REMEMBERED = 1_000_000

_SEPARATORS = bytes(byte if byte > 127 or chr(byte).isalnum() or byte == ord("'") else 32 for byte in range(256))
"""Turns ASCII punctuation into spaces. Splitting bytes into tokens this way is several times faster than a regex."""


class Lexicon:
    """Adding a tool only records where its terms occur. A term is scored when a query first asks for it.

    A posting is one occurrence, as the number of its field: four times the tool's place, plus 0 to 3.
    """

    def __init__(self) -> None:
        self.size = 0
        self._postings: dict[str, list[int]] = {}
        self._lists: dict[bytes, tuple[list[int], ...]] = {}
        """For each token seen, the posting lists of its terms, so that a token is analysed only once."""
        self._by_start: dict[str, list[str]] = defaultdict(list)
        self._words: dict[str, list[int]] = {}
        """For each word seen, the posting list of its stem, so that a word is stemmed only once."""
        self._shares: list[float] = []
        """By the number of a field: what one occurrence in it counts for."""
        self._scored: dict[str, Scores] = {}
        self._remembered: dict[tuple[str, float], Scores] = {}
        self._remembered_size = 0

    def add(self, tools: Sequence[ToolInfo]) -> None:
        """Every tool must be added before the first query."""
        shares, known = self._shares, self._lists
        for number, text in enumerate(chain.from_iterable(map(fields_of, tools)), len(shares)):
            found: list[list[int]] = []
            for token in text.encode("utf-8", "replace").translate(_SEPARATORS).split():
                try:
                    found += known[token]
                except KeyError:
                    found += known.setdefault(token, self._analyse(token))
            for postings in found:
                postings.append(number)
            base, slope = _NORMS[number & 3]
            shares.append(1 / (base + slope * len(found)))
        self.size += len(tools)

    def scores(self, query: str) -> Scores:
        terms = weighted_terms(query, self._corrections)
        matches = sorted(starmap(self._matches, terms.items()), key=len)
        total = matches.pop().copy() if matches else {}  # copying the longest is far quicker than adding it up
        for each in matches:
            for place, score in each.items():
                total[place] = total[place] + score if place in total else score
        return total

    def having(self, word: str) -> set[int]:
        """The tools with this word in their name, server or description."""
        return set().union(*map(self._with_all, spellings(word)))

    def _analyse(self, token: bytes) -> tuple[list[int], ...]:
        text, lists = token.decode(), []
        is_word = token.isalnum() and len(token) <= _MAX_INEXACT
        plain = plain_words(text) if is_word else [each for word in words(text) for each in plain_words(word)]
        for word in plain:
            if (postings := self._words.get(word)) is None:
                if (postings := self._postings.get(term := stem(word))) is None:
                    postings = self._postings[term] = []
                    if len(term) >= _MIN_INEXACT:
                        self._by_start[term[:_MIN_INEXACT]].append(term)
                self._words[word] = postings
            lists.append(postings)
        return tuple(lists)

    def _with_all(self, wanted: list[str]) -> set[int]:
        fields = (self._postings.get(term, ()) for term in wanted)
        return set.intersection(*({number // 4 for number in each if number % 4 != _PARAMETERS} for each in fields))

    def _matches(self, term: str, weight: float) -> Scores:
        """`_best_reading`, cached within a bound, since queries can hold any number of different terms."""
        key = term, weight
        if key not in self._remembered:
            if self._remembered_size > _MAX_REMEMBERED:
                self._remembered, self._remembered_size = {}, 0
            self._remembered[key] = self._best_reading(term, weight)
            self._remembered_size += len(self._remembered[key]) + 1
        return self._remembered[key]

    def _best_reading(self, term: str, weight: float) -> Scores:
        """A tool scores by its best reading of the term alone, so that listing synonyms gains it nothing."""
        frequency = len(self._frequencies(term))
        # A rare synonym of a common word is no more telling than that word.
        readings = [
            (found, weight * worth * self._rarity(max(frequency, len(found))))
            for reading, worth in self._readings(term)
            if (found := self._frequencies(reading))
        ]
        readings.sort(key=lambda reading: len(reading[0]))
        found, factor = readings.pop() if readings else ({}, 0)
        best = {place: factor * each for place, each in found.items()}
        for found, factor in readings:
            for place, each in found.items():
                if place not in best or factor * each > best[place]:
                    best[place] = factor * each
        return best

    def _frequencies(self, term: str) -> Scores:
        """BM25's saturated term frequency, for each tool that has the term."""
        if term not in self._postings:
            return {}
        if term not in self._scored:
            scored: Scores = {}
            shares = self._shares
            last, count = -1, 0.0
            for number in self._postings[term]:  # in order, so a tool's occurrences are together
                place = number >> 2
                count = count + shares[number] if place == last else shares[number]
                scored[last := place] = count / (count + _SATURATION)
            self._scored[term] = scored
        return self._scored[term]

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
        return sorted({stem(edit) for edit in self._words.keys() & _edits(word)})


def _edits(word: str) -> Iterator[str]:
    """The word with one letter dropped, swapped with the next, added or replaced."""
    for cut in range(len(word) + 1):
        head, tail = word[:cut], word[cut:]
        yield head + tail[1:]
        yield head + tail[1:2] + tail[:1] + tail[2:]
        for letter in "abcdefghijklmnopqrstuvwxyz":
            yield head + letter + tail
            yield head + letter + tail[1:]
