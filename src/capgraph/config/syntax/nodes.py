"""The tree that JSON, TOML and frontmatter are all read into."""

from typing import Any

from msgspec import Struct

from capgraph.core.diagnostics import CapgraphError, Diagnostic

MAX_DEPTH = 64
MAX_FIELD = 100_000


class Malformed(CapgraphError):
    """A file, or one value in it, that cannot be read."""

    def __init__(self, message: str, line: int | None = None, remedy: str | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.remedy = remedy

    @classmethod
    def of(cls, found: Diagnostic) -> "Malformed":
        return cls(found.message, found.source.line if found.source else None, found.remedy)


class Node(Struct, frozen=True):
    """A scalar, a list of nodes, or a table.

    A table is a tuple of (key, node) pairs and not a dict, so that a repeated key loses nothing. The line of a
    table's value is the line of its key.
    """

    value: "bool | int | float | str | list[Node] | tuple[tuple[str, Node], ...] | None"
    line: int | None = None

    @property
    def is_table(self) -> bool:
        return isinstance(self.value, tuple)

    @property
    def entries(self) -> "tuple[tuple[str, Node], ...]":
        """The pairs of a table. Anything else has none."""
        return self.value if isinstance(self.value, tuple) else ()

    @property
    def items(self) -> "list[Node]":
        """The items of a list. A lone value stands for a list of one, and null for an empty one."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]

    def get(self, key: str) -> "Node | None":
        return dict(self.entries).get(key)

    def at(self, *keys: str) -> "Node":
        """The value at a path of keys, or a null node if there is none."""
        node = self
        for key in keys:
            node = node.get(key) or Node(None)
        return node

    def mismatch(self, expected: str, remedy: str | None = None) -> Malformed:
        """The error for a value of the wrong type."""
        found = "a table" if self.is_table else "a list" if isinstance(self.value, list) else repr(self.value)
        return Malformed(f"expected {expected}, found {found}", self.line, remedy or f"write {expected}")

    def plain(self) -> Any:
        """The value as ordinary lists and dicts."""
        if isinstance(self.value, tuple):
            return {key: node.plain() for key, node in self.value}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


def check_depth(depth: int, line: int | None) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(line)


def too_deep(line: int | None) -> Malformed:
    return Malformed(f"nested deeper than the limit of {MAX_DEPTH} levels", line, "flatten it")


def check_length(text: str, line: int | None) -> None:
    """Refuse a value that is too long to hand to a slow parser."""
    if len(text) > MAX_FIELD:
        raise Malformed(f"the value is over the limit of {MAX_FIELD:,} characters", line, "shorten it")
