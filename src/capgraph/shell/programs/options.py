"""Telling a program's options from its operands, the way getopt does."""

from collections.abc import Sequence

from msgspec import Struct

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell.programs.entries import VALUE_ROLES, Program
from capgraph.shell.words import NAME, Listed, may_be_option

NO_ROLES: frozenset[str] = frozenset()
NEVER_ABBREVIATED = {"only", "skip", "prune", "switches", "harmless", "dry", "command", "output", "fixes"}
"""Never assume that an unlisted option abbreviates one with these roles: they allow more, or are only guesses."""


class Option(Struct, frozen=True):
    name: str
    roles: frozenset[str]
    """The keys of the program's entry that list the option."""
    value: str | None = None

    def is_among(self, keys: Sequence[str]) -> bool:
        return self.name in keys or not self.roles.isdisjoint(keys)


def without_dashes(words: Sequence[str]) -> Sequence[str]:
    """The words less a leading `--`."""
    return words[1:] if words and words[0] == "--" else words


class Arguments:
    """With `ordered`, options end at the first operand, as they do ahead of a subcommand or another command."""

    def __init__(self, program: Program, words: Sequence[str], *, ordered: bool = False) -> None:
        self.options: list[Option] = []
        self.operands: list[str] = []
        self.words = list(words)
        """As given, except that a computed value of an option is marked as being no option itself."""
        self.computed = False
        """Whether a computed word might hold options that cannot be seen."""
        self._known = program.options
        self._ordered = ordered
        self._at = 0
        while (word := self._next()) is not None:
            if word == "--":
                break
            if (len(word) > 1 and word[0] == "-") or word in self._known:  # listed too: `cargo +nightly`
                self.computed |= may_be_option(word)
                self._option(word)
                self._note_splitting(word)
                if "command" in self.options[-1].roles:
                    break
                continue
            self.operands.append(word)
            self.computed |= may_be_option(word)
            if ordered:
                break
        self.operands += self.words[self._at :]

    def values(self, *keys: str) -> list[str]:
        """In the order given. Each key is the name of an option, or a key of the entry that lists some."""
        return [option.value for option in self.options if option.value is not None and option.is_among(keys)]

    def has(self, *keys: str) -> bool:
        for option in self.options:  # noqa: SIM110  (a generator costs more than the test, and this runs often)
            if option.is_among(keys):
                return True
        return False

    def only(self, names: str) -> bool:
        """Whether every option is certainly among these."""
        return not self.computed and {option.name for option in self.options}.issubset(names.split())

    @property
    def subjects(self) -> list[str]:
        """The operands after the pattern or script, which comes first unless an option stands in for it."""
        return self.operands[:] if self.has("instead") else self.operands[1:]

    @property
    def unlisted(self) -> bool:
        return any(not option.roles for option in self.options)

    def _next(self) -> str | None:
        self._at += 1
        return self.words[self._at - 1] if self._at <= len(self.words) else None

    def _note_splitting(self, word: str) -> None:
        """If an option or its value splits into several words, the later ones may be operands."""
        if HOLES in word:
            self.computed |= self._ordered or not isinstance(word, Listed)
            if not self._ordered:
                self.operands.append(word if isinstance(word, Listed) else HOLES)

    def _option(self, word: str) -> None:
        name, equals, value = word.partition("=")
        if name in self._known and (len(name) > 2 or not equals):
            self._add(name, value if equals else None)
        elif word.startswith("--"):
            self._abbreviation(name, value if equals else None)
        elif word[1:].isdigit():
            self.options.append(Option("-N", self._known.get("-#", NO_ROLES), word[1:]))
        else:
            self._cluster(word)

    def _abbreviation(self, name: str, value: str | None) -> None:
        """An unlisted long option may abbreviate a listed one, so the next word is read as a value and an operand."""
        following = self.words[self._at] if value is None and self._at < len(self.words) else value
        self.options.append(Option(name, NO_ROLES, value))
        for full, roles in self._known.items():
            if full.startswith(name) and not roles & NEVER_ABBREVIATED:
                self.options.append(Option(full, roles, value if roles.isdisjoint(VALUE_ROLES) else following))

    def _cluster(self, word: str) -> None:
        for at, letter in enumerate(word[1:], 2):
            roles = self._known.get("-" + letter, NO_ROLES)
            if "attached" in roles or not roles.isdisjoint(VALUE_ROLES):
                self._add("-" + letter, word[at:] or None)
                return
            self.computed |= letter in (HOLE, NAME)
            self.options.append(Option("-" + letter, roles))

    def _add(self, name: str, value: str | None) -> None:
        roles = self._known[name]
        if value is None and "attached" not in roles and not roles.isdisjoint(VALUE_ROLES):
            value = self._next()
            if value and HOLES in value:
                self._note_splitting(value)
            elif value and value[0] == HOLE:
                self.words[self._at - 1] = NAME + value[1:]
        self.options.append(Option(name, roles, value))
