"""The syntax tree of a bash script: only as much of it as decides what runs, and with which words."""

from __future__ import annotations

from msgspec import Struct

MAX_DEPTH = 32
"""How deep constructs may nest, counting scripts within scripts and function calls."""


class NotUnderstood(Exception):
    """The script is malformed, is too much to follow, or uses something that shells read in more than one way."""


class PastLimit(NotUnderstood):
    """The script is too long or nests too deeply, so no rule or mode allows it."""


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise PastLimit(f"it nests deeper than the limit of {MAX_DEPTH} levels")


class Quoted(Struct, frozen=True):
    """Text that the shell takes as it stands."""

    text: str


class Parameter(Struct, frozen=True):
    """`$name`, or `${` prefix name `[` index `]` operator operand `}`."""

    name: str
    quoted: bool
    braced: bool = False
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    operand: Word = ()
    bare: bool = True
    """Whether the operand has no quotes or backslashes of its own, so that its glob characters are all live."""


class Substitution(Struct, frozen=True):
    """`$(body)`, or the same in backticks."""

    body: Node
    quoted: bool


class ProcessSubstitution(Struct, frozen=True):
    """`<(body)` or `>(body)`."""

    body: Node


class Arithmetic(Struct, frozen=True):
    """`$((expression))` in a word, or `((expression))` as a command."""

    expression: Word


class Assignment(Struct, frozen=True):
    name: str
    value: Word = ()
    items: tuple[Word, ...] | None = None
    """The elements in `name=(a b)`."""
    index: Word | None = None
    appends: bool = False


Part = str | Quoted | Parameter | Substitution | ProcessSubstitution | Arithmetic
"""A plain `str` is unquoted text, in which braces, `~` and glob characters are live."""
Word = tuple[Part, ...]


class Redirect(Struct):
    """Not frozen, because the body of a here-document comes after the rest of its line."""

    descriptor: str
    operator: str
    target: Word


class Simple(Struct, frozen=True):
    assignments: tuple[Assignment, ...]
    words: tuple[Word | Assignment, ...]
    """Assignments stand here only as arguments of `export` and its like."""
    redirects: tuple[Redirect, ...]


class Pipeline(Struct, frozen=True):
    stages: tuple[Node, ...]


class Negation(Struct, frozen=True):
    body: Node


class Chain(Struct, frozen=True):
    """Commands joined by `&&` and `||`."""

    first: Node
    rest: tuple[tuple[str, Node], ...]


class Block(Struct, frozen=True):
    steps: tuple[Node, ...]


class Lines(Struct, frozen=True):
    """A script's top level. An error in an expansion abandons the rest of its line, and the next line still runs."""

    steps: tuple[Node, ...]


class Subshell(Struct, frozen=True):
    """`(body)`, or a command in the background."""

    body: Node


class If(Struct, frozen=True):
    branches: tuple[tuple[Node, Node], ...]
    otherwise: Node | None


class While(Struct, frozen=True):
    """`while`, `until` or an arithmetic `for`."""

    condition: Node
    body: Node


class For(Struct, frozen=True):
    name: str
    items: tuple[Word, ...]
    body: Node


class CaseStatement(Struct, frozen=True):
    subject: Word
    arms: tuple[tuple[tuple[Word, ...], Node], ...]


class Test(Struct, frozen=True):
    """`[[ words ]]`."""

    words: tuple[Word, ...]


class FunctionDefinition(Struct, frozen=True):
    name: str
    body: Node


class Redirected(Struct, frozen=True):
    body: Node
    redirects: tuple[Redirect, ...]


Node = (
    Simple | Pipeline | Negation | Chain | Block | Subshell | If | While | For | CaseStatement | Test | Arithmetic
    | FunctionDefinition | Redirected | Lines
)  # fmt: skip
