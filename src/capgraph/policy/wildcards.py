"""Patterns in which `*` stands for any text: matched without backtracking, and indexed by their fixed ends."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


def wildcard_matches(pattern: str, text: str) -> bool:
    """Taking the first place where each fixed piece fits is never wrong, so nothing is tried twice."""
    if "*" not in pattern:
        return pattern == text
    head, *middle, tail = pattern.split("*")
    position, end = len(head), len(text) - len(tail)
    if position > end or not text.startswith(head) or not text.endswith(tail):
        return False
    for piece in middle:
        position = text.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True


class Ends(Generic[T]):
    """Values filed by how a text must start and end. A look-up costs one probe for each distinct pair of lengths."""

    def __init__(self) -> None:
        self._shelves: dict[tuple[int, int], dict[tuple[str, str], list[T]]] = {}

    def add(self, head: str, tail: str, value: T) -> None:
        self._shelves.setdefault((len(head), len(tail)), {}).setdefault((head, tail), []).append(value)

    def candidates(self, text: str) -> Iterator[T]:
        size = len(text)
        for (head, tail), shelf in self._shelves.items():
            if head + tail <= size:
                yield from shelf.get((text[:head], text[size - tail :]), ())


class Wildcards(Generic[T]):
    """Values filed by pattern."""

    def __init__(self) -> None:
        self._exact: dict[str, list[T]] = {}
        self._open: Ends[tuple[str, T]] = Ends()

    def add(self, pattern: str, value: T) -> None:
        if "*" in pattern:
            self._open.add(pattern.partition("*")[0], pattern.rpartition("*")[2], (pattern, value))
        else:
            self._exact.setdefault(pattern, []).append(value)

    def matching(self, text: str) -> Iterator[T]:
        """Exact patterns come first."""
        yield from self._exact.get(text, ())
        for pattern, value in self._open.candidates(text):
            if wildcard_matches(pattern, text):
                yield value
