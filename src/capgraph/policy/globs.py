"""The two kinds of pattern in rules, each with an index that does not slow down as patterns are added.

In a wildcard pattern, for a command or a name, `*` stands for any text. A gitignore pattern is for paths. Neither is
matched by backtracking, so no pattern can take exponential time.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")


_SPECIAL = re.compile(r"[*?\[\]\\]")
_TOKEN = r"(?s)\\.|\[[!^]?+\]?+(?:\[:[a-z]+:\]|\\.|[^\]])*+\]|."
"""One character of a glob: an escape, a bracket expression, or any other."""
_MEMBER = r"(?s)\[:([a-z]+):\]|\\?(.)(?:-\\?(.))?"
"""Within brackets: a class, a character or a range."""
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


def wildcard_matches(pattern: str, text: str) -> bool:
    """Each fixed piece is taken at the first place where it fits, which leaves the most room for the rest."""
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


class AffixIndex(Generic[T]):
    """Values filed by the prefix and suffix that a text must have. A look-up probes each distinct pair of lengths."""

    def __init__(self) -> None:
        self._by_lengths: dict[tuple[int, int], dict[tuple[str, str], list[T]]] = {}

    def add(self, head: str, tail: str, value: T) -> None:
        self._by_lengths.setdefault((len(head), len(tail)), {}).setdefault((head, tail), []).append(value)

    def candidates(self, text: str) -> list[T]:
        size = len(text)
        found: list[T] = []
        for (head, tail), values in self._by_lengths.items():
            if head + tail <= size:
                found += values.get((text[:head], text[size - tail :]), ())
        return found


class WildcardIndex(Generic[T]):
    """Values filed by wildcard pattern."""

    def __init__(self) -> None:
        self._exact: dict[str, list[T]] = {}
        self._open: AffixIndex[tuple[str, T]] = AffixIndex()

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


def is_glob(name: str) -> bool:
    return _SPECIAL.search(name) is not None


def escape(name: str) -> str:
    """The pattern that matches just this text."""
    return _SPECIAL.sub(r"\\\g<0>", name)


class GlobNode(Generic[T]):
    """Many gitignore patterns as one automaton: a tree with one name of a path on each edge.

    Matching carries the set of nodes that the path so far can have reached, so it takes one `step` a name, however
    many patterns there are. `values` belong to the patterns that end at this node. `deep` is its child for `**`, and
    that child `repeats`.
    """

    __slots__ = ("children", "deep", "globs", "repeats", "values")

    def __init__(self, *, repeats: bool = False) -> None:
        self.repeats = repeats
        self.children: dict[tuple[str, bool], GlobNode[T]] = {}
        self.globs: AffixIndex[tuple[str, GlobNode[T]]] | None = None
        self.deep: GlobNode[T] | None = None
        self.values: list[T] = []

    def literal(self, name: str) -> "GlobNode[T]":
        return self.children.get((name, False)) or self.children.setdefault((name, False), GlobNode())

    def pattern(self, name: str) -> "GlobNode[T]":
        if name == "**":
            self.deep = self.deep or (None if self.repeats else GlobNode(repeats=True))
            return self.deep or self
        if not is_glob(name):
            return self.literal(name)
        if (name, True) not in self.children:
            child = self.children[name, True] = GlobNode()
            fixed = _SPECIAL.split(name)
            self.globs = self.globs or AffixIndex()
            self.globs.add(fixed[0], fixed[-1], (name, child))
        return self.children[name, True]


def start(root: GlobNode[T]) -> Sequence[GlobNode[T]]:
    return [root, root.deep] if root.deep else [root]


def step(nodes: Iterable[GlobNode[T]], name: str) -> Sequence[GlobNode[T]]:
    """The nodes that one more name leads to."""
    reached: list[GlobNode[T]] = []
    for node in nodes:
        if node.repeats:
            reached.append(node)
        if child := node.children.get((name, False)):
            reached.append(child)
        for glob, child in node.globs.candidates(name) if node.globs else ():
            if glob == name or _compiled(glob).match(name):  # a rule that spells out a folder such as `[id]` means it
                reached.append(child)
    reached += [node.deep for node in reached if node.deep]
    return list(dict.fromkeys(reached)) if len(reached) > 1 else reached


@cache
def _compiled(glob: str) -> re.Pattern[str]:
    """The pieces between stars have fixed lengths, so each is taken at its first fit and never reconsidered."""
    pieces = [""]
    for token in re.findall(_TOKEN, glob):
        if token == "*":
            pieces.append("")
        else:
            pieces[-1] += _one_character(token)
    middle = "".join(f"(?>.*?{piece})" for piece in pieces[1:-1])
    tail = f".*{pieces[-1]}" if len(pieces) > 1 else ""
    return re.compile(rf"{pieces[0]}{middle}{tail}\Z", re.DOTALL)


def _one_character(token: str) -> str:
    if token == "?":
        return "."
    if len(token) == 1 or token[0] == "\\":
        return re.escape(token[-1])
    negated = token[1] in "!^"
    members = "".join(
        _CLASSES.get(named, "") if named else re.escape(low) + (f"-{re.escape(high)}" if high > low else "")
        for named, low, high in re.findall(_MEMBER, token[2:-1] if negated else token[1:-1])
    )
    if not members:
        return "(?!)"
    return f"[^{members}]" if negated else f"[{members}]"
