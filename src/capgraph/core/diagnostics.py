"""Where a value came from, and how we tell the user what is wrong with it."""

from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from capgraph.core.text import some

Scope = Literal["managed", "cli", "code", "local", "project", "user", "builtin"]
Level = Literal["error", "warning", "note"]


class Source(Struct, frozen=True):
    """A place in a file, named as the user would name it: relative to the project, or from `~`.

    The loader assigns the scope. No file can claim one for itself.
    """

    file: str
    line: int | None = None
    scope: Scope = "code"

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class Topic(Struct, frozen=True):
    """The one part of a configuration that a diagnostic bears on. Only commands that use the part show it."""

    kind: Literal["agent", "server", "trust"]
    name: str = ""


class Diagnostic(Struct, frozen=True):
    level: Level
    message: str
    source: Source | None = None
    remedy: str | None = None
    about: Topic | None = None
    """None when it may bear on anything."""

    def __str__(self) -> str:
        place = f"{self.source}: " if self.source else ""
        return f"{place}{self.message}" + (f" ({self.remedy})" if self.remedy else "")


class CapgraphError(Exception):
    """A fault that the user can mend. Its text says how, and it is shown without a traceback."""


class ConfigError(CapgraphError):
    """Configuration too broken to decide anything by."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__("\n".join(map(str, self.diagnostics)))


class MissingExtra(CapgraphError):
    def __init__(self, extra: str, feature: str) -> None:
        super().__init__(f"{feature} needs the {extra} extra. In a clone of capgraph, run: pip install '.[{extra}]'")


def cause_of(error: BaseException) -> str:
    """Some errors, such as timeouts, have no text."""
    return str(error) or type(error).__name__


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a misspelling of. A shared `mcp__server__` makes no two names alike."""
    from difflib import SequenceMatcher, get_close_matches

    by_folded, folded = {candidate.casefold(): candidate for candidate in known}, word.casefold()
    prefix, separator, rest = folded.rpartition("__")
    prefix += separator
    for close in get_close_matches(folded, by_folded, cutoff=0.75):
        if not close.startswith(prefix) or SequenceMatcher(None, close[len(prefix) :], rest).ratio() >= 0.6:
            return by_folded[close]
    return None


def suggestion(word: str, known: Collection[str], what: str) -> str:
    """The remedy for an unknown word: the one that was meant, or else the choices. `what` is such as `its fields`."""
    near = did_you_mean(word, known)
    return f"did you mean {near}?" if near else f"{what} are {some([*known], 30)}"
