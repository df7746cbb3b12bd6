"""Words whose text is only partly known.

A word is a `str` in which one marker character stands for each computed part, so joining and slicing words keeps
what is known about them.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Self

from msgspec import Struct

from capgraph.core.actions import HOLE, HOLES, Filter

Argv = tuple[str, ...]

NAME = "\ufdd2"
"""Computed text without blanks that does not start with `-`, such as a branch."""
NUMBER = "\ufdd3"
"""Digits, or a date: it names no folder, option or variable."""
MARKER = re.compile(f"[{HOLE}-{NUMBER}]")


def without_markers(text: str) -> str:
    """Sanitise outside text: each marker character in it becomes `HOLES`, the marker that assumes the least."""
    return text if text.isascii() else MARKER.sub(HOLES, text)


class PathTree(Struct, frozen=True):
    """Some paths at or below a root, which is spelt as its producer would print it."""

    root: str
    filter: Filter | None = None
    files_only: bool = False


class Listed(str):
    """A word that is wholly computed, but known to be a path from these trees. Any edit gives a plain `str`."""

    trees: tuple[PathTree, ...]

    def __new__(cls, trees: Iterable[PathTree], marker: str = HOLE) -> Self:
        word = super().__new__(cls, marker)
        word.trees = tuple(trees)
        return word

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listed) and self.trees == other.trees and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Pipe(str):
    """The path that a process substitution turns into."""

    output: str

    def __new__(cls, output: str) -> Self:
        path = super().__new__(cls, "/dev/fd/63")
        path.output = output
        return path


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def known(word: str) -> bool:
    return word.isascii() or not MARKER.search(word)


def numeric(word: str) -> bool:
    return not word.strip(f"0123456789 \n+-{NUMBER}")


def may_be_option(word: str) -> bool:
    """Whether a computed word could turn out to be, or to hold, an option that cannot be seen."""
    if word.isascii() or isinstance(word, Listed):
        return False
    if word.startswith("--"):
        return HOLES in word or not known(word.partition("=")[0])
    return HOLES in word or word.startswith((HOLE, "-" + HOLE, "-" + NAME))


def single(word: str) -> str:
    """The word in a place where the shell does not split words, as between double quotes."""
    if isinstance(word, Listed):
        return Listed(word.trees)
    return word.replace(HOLES, HOLE) if HOLES in word else word  # `replace` would make a `Pipe` plain text


def several(word: str) -> str:
    """The word in a place where the shell splits its computed parts into several words."""
    return Listed(word.trees, HOLES) if isinstance(word, Listed) else word.replace(HOLE, HOLES)


def shown(word: str) -> str:
    return word if word.isascii() else MARKER.sub("…", word)


@lru_cache(maxsize=1024)
def program_name(word: str) -> str:
    """A program's base name in lower case, without `.exe` or a package's `@version`."""
    name = word.rpartition("/")[2].lower().removesuffix(".exe")
    return name[:1] + name[1:].partition("@")[0]
