"""What every kind of rule has in common. Each kind is a subclass of `Matcher`, in a module of its own."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from typing import Any, ClassVar, Literal, Self

from msgspec import Struct

from capgraph.core.actions import Action
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Rule, Verdict
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import is_glob, wildcard_matches

Listing = Literal["allow", "ask", "deny", "tools", "disallowedTools"]
Advice = tuple[str, str]
"""What is wrong with a rule, and the remedy."""
Key = tuple[str, ...]
"""A path in the index that `comparison.Covering` searches, such as a tool, a program and a subcommand."""

_MAIN_FIELDS = ("command:", "file_path:", "path:", "notebook_path:")


class RuleError(CapgraphError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class Entry(Struct, frozen=True):
    """A rule in its list. The list decides how the rule is read: narrowly if it grants, and widely if it restricts."""

    rule: Rule
    listing: Listing
    holes: tuple[str, ...] = ()
    """The `!` patterns that make exceptions to the rule."""

    @property
    def granting(self) -> bool:
        return self.listing in ("allow", "tools")

    def __str__(self) -> str:
        return str(self.rule) + (f" except {', '.join(self.holes)}" if self.holes else "")


class Matcher:
    """A rule's argument, parsed. The defaults suit a kind whose argument is a wildcard pattern for some name."""

    kind: ClassVar[str]
    action: ClassVar[type[Action] | None] = None
    """The type of action on which `RuleList.match` tries each rule. None for a kind that has an index of its own."""

    def __init__(self, tool: str, argument: str) -> None:
        self.tool = tool
        self.pattern = argument

    @classmethod
    def of(cls, rule: Rule) -> Self:
        """The rule's matcher, which is shared by all rules with the same text."""
        return cls.parse(rule.tool, rule.argument or "*")

    @classmethod
    @lru_cache(maxsize=100_000)
    def parse(cls, tool: str, argument: str) -> Self:
        return cls(tool, argument)

    def matches(self, subject: Any) -> bool:
        """Whether the rule applies to one subject of its kind: a name, a host, a command's words."""
        return wildcard_matches(self.pattern, subject)

    def applies_to(self, action: Any, *, granting: bool) -> bool:
        """Whether the rule applies to an action of this kind's type. A `granting` rule is read narrowly."""
        raise NotImplementedError

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        """Whether `wide` matches all that `narrow` does. True is certain; False may mean that we cannot tell."""
        return wildcard_matches(cls.of(wide.rule).pattern, cls.of(narrow.rule).pattern)

    @classmethod
    def suggest(cls, action: Action, workspace: Workspace) -> list[str]:
        """The narrowest rules of this kind that would allow the action. Empty for an action of another kind."""
        return []

    def syntax_error(self) -> Advice | None:
        """What makes the rule unusable in any list."""
        return None

    def why_not_granting(self) -> Advice | None:
        """Why the rule allows nothing when it stands in an allow list."""
        return None

    def warnings(self, rule: Rule, verdict: Verdict) -> Iterable[Advice]:
        """The ways in which the rule may not mean what it seems to."""
        return ()

    @classmethod
    def keys(cls, entry: Entry, workspace: Workspace) -> list[Key]:
        """Where `Covering` files the entry."""
        return [fixed_start(*entry.rule.tool.split("__"))]

    @classmethod
    def probes(cls, entry: Entry, workspace: Workspace) -> list[Key]:
        """Where `Covering` looks for rules that cover the entry: each has a key that is a prefix of a probe."""
        return cls.keys(entry, workspace)


def fixed_start(*parts: str) -> Key:
    """The parts up to the first that is empty or holds a wildcard."""
    return tuple(takewhile(lambda part: part and not is_glob(part), parts))


def without_field(argument: str) -> str:
    """A command or a path, less a needless `command:` or `file_path:` ahead of it."""
    if argument.startswith(_MAIN_FIELDS) and argument != "command:*":  # `command:*` is the shell's `command` builtin
        return argument.partition(":")[2].strip() or argument
    return argument


def unusual_spelling(rule: Rule, usual: str) -> Iterable[Advice]:
    if usual != f"{rule.tool}({rule.argument})":
        yield f"{rule} is read as {usual}; Claude Code never matches it", f"write {usual}"
