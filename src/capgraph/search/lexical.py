"""BM25F over the words of each tool, forgiving of synonyms, typing errors and words run together."""

import math
from collections import defaultdict
from collections.abc import Iterator

from capgraph.core.tools import ToolInfo
from capgraph.search.fields import fields_of
from capgraph.search.terms import synonyms, terms, weighted_terms

W = [3.0, 2.0, 1.0, 0.25]
B = [0.6, 0.3, 0.6, 0.6]
L = [3, 2, 12, 12]
K1 = 1.5
SYN = 0.5
TYPO = 0.7
PREFIX = 0.4
INSIDE = 0.4
POW = 1.0

Scores = dict[int, float]


class Lexicon:
    def __init__(self) -> None:
        self.size = 0
        self._postings: dict[str, Scores] = defaultdict(dict)
        self._cache: dict[str, Scores] = {}
        self._names: set[str] = set()

    def add(self, tool: ToolInfo) -> None:
        counts: dict[str, float] = defaultdict(float)
        for i, (text, weight, b, usual) in enumerate(zip(fields_of(tool), W, B, L)):
            found = terms(text)
            if i < 2:
                self._names.update(found)
            share = weight / (1 - b + b * len(found) / usual)
            for term in found:
                counts[term] += share
        for term, count in counts.items():
            self._postings[term][self.size] = count / (count + K1)
        self.size += 1

    def scores(self, query: str) -> Scores:
        total: Scores = {}
        for term, weight in weighted_terms(query).items():
            if term not in self._cache:
                self._cache[term] = self._matches(term)
            for place, score in self._cache[term].items():
                total[place] = total.get(place, 0) + weight * score
        return total

    def having(self, word: str) -> set[int]:
        found = terms(word)
        return set(self._postings.get(found[-1], ())) if found else set(range(self.size))

    def _idf(self, n: int) -> float:
        return math.log(1 + (self.size - n + 0.5) / (n + 0.5)) ** POW

    def _matches(self, term: str) -> Scores:
        best: Scores = {}
        own = len(self._postings.get(term, ()))
        for other, likeness in self._readings(term):
            postings = self._postings.get(other, {})
            weight = likeness * self._idf(max(own, len(postings)))
            for place, score in postings.items():
                best[place] = max(best.get(place, 0), weight * score)
        return best

    def _readings(self, term: str) -> Iterator[tuple[str, float]]:
        yield term, 1
        for other in synonyms().get(term, ()):
            yield other, SYN
        if len(term) < 4 or not term.isascii():
            return
        if term not in self._postings and term not in synonyms():
            for other in _edits(term):
                if other in self._postings:
                    yield other, TYPO
        for other in self._postings:
            if other.startswith(term) or (len(other) > 3 and term.startswith(other)):
                yield other, PREFIX
        for other in self._names:
            if term in other:
                yield other, INSIDE


def _edits(word: str) -> Iterator[str]:
    for cut in range(len(word) + 1):
        head, tail = word[:cut], word[cut:]
        yield head + tail[1:]
        yield head + tail[1:2] + tail[:1] + tail[2:]
        for letter in "abcdefghijklmnopqrstuvwxyz":
            yield head + letter + tail
            yield head + letter + tail[1:]
