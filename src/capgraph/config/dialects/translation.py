"""The result of translating one file of another product, and the helpers that the dialects share."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from capgraph.config.syntax.nodes import Node

Restriction = Literal["deny", "ask"]


class Translation(Struct):
    servers: dict[str, Node] = {}
    rules: list[tuple[Restriction, Node]] = []
    gaps: list[Node] = []
    """A sentence for each restriction that the rules do not express exactly."""
    allowed: frozenset[str] | None = None
    """The only servers that the product may start, from this file or another."""
    excluded: frozenset[str] = frozenset()

    def admits(self, server: str) -> bool:
        return server not in self.excluded and (self.allowed is None or server in self.allowed)

    def restrict(self, verdict: Restriction, rule: str, line: int | None) -> None:
        self.rules.append((verdict, Node(rule, line)))

    def gap(self, what: str, line: int | None, why: str = "has no equivalent in capgraph's rules") -> None:
        self.gaps.append(Node(f"{what} {why}", line))


def texts(node: Node) -> list[str]:
    return [str(item.value) for item in node.items]


def with_texts(node: Node, change: Callable[[str], str]) -> Node:
    """A copy of the tree with `change` applied to every string."""
    if isinstance(node.value, tuple):
        return Node(tuple((key, with_texts(inner, change)) for key, inner in node.value), node.line)
    if isinstance(node.value, list):
        return Node([with_texts(item, change) for item in node.value], node.line)
    return Node(change(node.value), node.line) if isinstance(node.value, str) else node


def with_entries(entry: Node, translate: Callable[[str, Node], Iterable[tuple[str, Node]]]) -> Node:
    """A copy of the table with each entry translated. Any other value is left for the loader to report."""
    if not entry.is_table:
        return entry
    return Node(tuple(pair for key, node in entry.entries for pair in translate(key, node)), entry.line)


def literal(text: str) -> str:
    """Escape `${NAME}`, for a product that does not expand it."""
    return text.replace("${", "$${")


def in_seconds(key: str, milliseconds: Node) -> Iterator[tuple[str, Node]]:
    number = milliseconds.value
    yield key, Node(number / 1000, milliseconds.line) if isinstance(number, int | float) else milliseconds


def tool_rule(server: str, tool: str = "") -> str:
    return "__".join(filter(None, ("mcp", re.sub(r"[^\w*.-]", "_", server), tool)))


def command_rule(prefix: str) -> str:
    return f"Bash({prefix.strip()} *)"
