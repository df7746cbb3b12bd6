"""Whether one rule does all that another does. A yes is certain, and a no may only mean that we cannot tell."""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from capgraph.core.actions import Runs
from capgraph.core.paths import posix, within
from capgraph.core.rules import Rule
from capgraph.core.workspace import Workspace
from capgraph.policy import globs
from capgraph.policy.command_patterns import Command, Pattern
from capgraph.policy.commands import CommandRules
from capgraph.policy.domains import canonical_host, domain_matches
from capgraph.policy.paths import placements
from capgraph.policy.policy import Policy
from capgraph.policy.rules import host_of, kind_of, parameter_of, pattern_of, why_not_granting
from capgraph.policy.wildcards import wildcard_matches
from capgraph.shell.analysis import analyse
from capgraph.shell.programs import program_name

Listing = Literal["allow", "ask", "deny", "tools", "disallowedTools"]
_Stem = tuple[str, ...]
"""How all that a rule matches begins: a tool's name, then a program and a word, or a host's labels; or a path."""

_PUBLIC_HOST = re.compile(r"(?:[\w*-]+\.)+(?!(?:localhost|local|internal|lan|home|arpa)$)[a-z][a-z0-9-]+")


class Entry(Struct, frozen=True):
    """A rule in its list."""

    rule: Rule
    listing: Listing
    holes: tuple[str, ...] = ()
    """The `!` patterns that lift it."""

    @property
    def granting(self) -> bool:
        return self.listing in ("allow", "tools")

    def __str__(self) -> str:
        return self.rule.text + (f" except {', '.join(self.holes)}" if self.holes else "")


def entries(rules: Sequence[Rule], listing: Listing) -> list[Entry]:
    """The rules that have an effect. A `!` rule has one only on the path rules above it in its file."""
    found: list[Entry] = []
    exemptions: list[Rule] = []
    for rule in reversed([rule for rule in rules if listing != "allow" or not why_not_granting(rule)]):
        if kind_of(rule) in ("read", "edit") and pattern_of(rule).startswith("!"):
            exemptions.append(rule)
        else:
            holes = {pattern_of(other)[1:] for other in exemptions if _lifts(other, rule, listing)}
            found.append(Entry(rule, listing, tuple(sorted(holes))))
    return found[::-1]


def listed(policy: Policy) -> dict[Listing, list[Entry]]:
    names: tuple[Listing, ...] = ("allow", "ask", "deny")
    return {name: entries(getattr(policy, name), name) for name in names}


def _lifts(exemption: Rule, rule: Rule, listing: Listing) -> bool:
    files = {each.source.file if each.source else None for each in (exemption, rule)}
    alike = kind_of(exemption) == kind_of(rule) and (listing != "tools" or exemption.tool == rule.tool)
    return alike and len(files) == 1


def may_be_private(rule: Rule) -> bool:
    """Whether a domain rule names a host that is refused unless a rule names it."""
    host = canonical_host(re.sub(r":(?:\d+|\*)$", "", host_of(rule)))
    return host != "*" and not _PUBLIC_HOST.fullmatch(host)


class Covering:
    def __init__(self, workspace: Workspace, servers: Iterable[str], *, sandboxed: bool) -> None:
        self._workspace = workspace
        self._sandboxed = sandboxed
        self._ambiguous = any("__" in f"_{server}_" for server in servers)
        """With a server named `a__b`, the shape of a name does not tell whose tools it means."""
        self._paths = cache(self._read_paths)
        self._pattern = cache(_command_pattern)
        self._runs = cache(self._read_runs)

    def uncovered(self, narrow: Iterable[Entry], wide: Sequence[Entry]) -> list[Entry]:
        """Those of `narrow` that no one entry of `wide` stands for. Each text is given once."""
        unchanged = {(entry.listing, str(entry)) for entry in wide}
        others = {str(entry): entry for entry in narrow if (entry.listing, str(entry)) not in unchanged}
        wider = self.among(wide if others else ())
        return [entry for entry in others.values() if next(wider(entry), None) is None]

    def among(self, wide: Sequence[Entry]) -> Callable[[Entry], Iterator[Entry]]:
        """A look-up of those that cover an entry, in their order. Long lists are not tried pair by pair."""
        filed: dict[_Stem, list[int]] = {}
        for at, entry in enumerate(wide):
            for stem in self._stems(entry):
                filed.setdefault(stem, []).append(at)

        def wider(narrow: Entry) -> Iterator[Entry]:
            starts = {stem[:end] for stem in self._sought(narrow) for end in range(len(stem) + 1)}
            candidates = sorted({at for start in starts for at in filed.get(start, ())})
            return (wide[at] for at in candidates if self.covers(wide[at], narrow))

        return wider

    def covers(self, wide: Entry, narrow: Entry) -> bool:
        kind, wide_kind = kind_of(narrow.rule), kind_of(wide.rule)
        if wide_kind == "whole":
            return self._whole(wide, narrow)
        if narrow.listing == "tools" and not self.names(wide.rule.tool, narrow.rule.tool):
            return False
        if {kind, wide_kind} <= {"read", "edit"}:
            unreadable = wide_kind == "read" and wide.listing in ("deny", "disallowedTools")  # so it cannot be edited
            return (kind == wide_kind or unreadable) and self._path(wide, narrow)
        if kind != wide_kind or not self.names(wide.rule.tool, narrow.rule.tool):
            return False
        judges = {"command": self._command, "domain": _domain, "agent": _agent, "parameter": _parameter}
        return judges[kind](wide, narrow)

    def names(self, wide: str, narrow: str) -> bool:
        """Whether one name reaches every tool that another does."""
        if self._ambiguous and narrow.startswith("mcp__"):
            return wide in (narrow, "*")
        return wildcard_matches(_as_glob(wide), _as_glob(narrow))

    def overlap(self, one: str, other: str) -> bool:
        """Whether two names might reach the same tool."""
        heads = [re.sub(r"[^A-Za-z0-9]", "_", _as_glob(name).partition("*")[0]) for name in (one, other)]
        return self._ambiguous or heads[0].startswith(heads[1]) or heads[1].startswith(heads[0])

    def _stems(self, entry: Entry) -> list[_Stem]:
        rule, kind = entry.rule, kind_of(entry.rule)
        if kind in ("read", "edit"):
            return [_fixed("/", *names) for names in self._paths(entry)]
        if kind == "command":
            return [_fixed(rule.tool, self._pattern(rule).program, self._pattern(rule).key)]
        if kind == "domain":
            return [_fixed(rule.tool, *reversed(canonical_host(host_of(rule)).partition(":")[0].split(".")))]
        return [_fixed(*rule.tool.split("__"))]

    def _sought(self, entry: Entry) -> list[_Stem]:
        """The stem of any rule that covers it is a start of one of these."""
        rule, kind = entry.rule, kind_of(entry.rule)
        stems = [*self._stems(entry), (rule.tool,), (kind.title(),)]
        if kind == "command":
            pattern = self._pattern(rule)
            runs = self._runs(pattern) if entry.granting else ()
            for words in filter(None, (pattern.words, *(run.argv for run in runs))):
                stems += ((rule.tool, program_name(words[0]), word) for word in words)
        return stems

    def _whole(self, wide: Entry, narrow: Entry) -> bool:
        """A bare name says less to the sandbox than a path or a domain does, and auto-allow passes over its ask."""
        name, rule, kind = wide.rule.tool, narrow.rule, kind_of(narrow.rule)
        of_agent = wide.listing in ("tools", "disallowedTools")
        if narrow.listing == "tools" or (name == "*" and wide.listing != "ask"):
            return self.names(name, rule.tool)
        if kind in ("read", "edit"):
            inside = narrow.granting and all(within(path, self._workspace.root) for path in self._starts(narrow))
            return name == kind.title() and not of_agent and (inside or not self._sandboxed)
        if kind == "domain":  # it binds commands too
            return False
        if kind == "command" and wide.listing == "ask" and self._sandboxed:
            return False
        if kind == "whole" and rule.tool in ("Read", "Edit") and not of_agent:  # they speak for every path
            return name == rule.tool
        return self.names(name, rule.tool)

    def _command(self, wide: Entry, narrow: Entry) -> bool:
        outer, inner = self._pattern(wide.rule), self._pattern(narrow.rule)
        if not (outer.words and inner.words):
            return not inner.words
        forms = list(_forms(inner))
        if forms == list(_forms(outer)):
            return True
        literal = all(map(outer.matches, forms))
        if wide.granting:
            return literal and not self._needs_spelling_out(inner)
        if literal and narrow.granting:
            return True
        if "*" in "".join(outer.words)[:-1] or outer.is_exact:
            return False
        # An open-ended deny also catches by meaning: `rm -r *` catches whatever starts with `rm -fr`.
        if narrow.granting:
            return any(map(CommandRules([outer.rule]).catching, self._runs(inner)))
        start = inner.words[: inner.fixed]
        return literal or (bool(start) and outer.program in ("", inner.program) and outer.catches(Command(start)))

    def _needs_spelling_out(self, pattern: Pattern) -> bool:
        """An exact rule allows a command with a risky option, and one with `X=1` that setting. No wildcard does."""
        if "=" in pattern.words[0] or not pattern.is_exact or pattern.rule.tool != "Bash":
            return "=" in pattern.words[0] or pattern.is_exact
        return any(run.caveat or run.prefix for run in self._runs(pattern))

    def _read_runs(self, pattern: Pattern) -> list[Runs]:
        """What the words ahead of its first wildcard run: `timeout 5 rm *` runs rm too."""
        if pattern.rule.tool != "Bash":
            return []
        command = pattern_of(pattern.rule) if pattern.is_exact else shlex.join(pattern.words[: pattern.fixed])
        actions = analyse(command, cwd=self._workspace.root, workspace=self._workspace)
        return [action for action in actions if isinstance(action, Runs)]

    def _path(self, wide: Entry, narrow: Entry) -> bool:
        outer, inner = self._paths(wide), self._paths(narrow)
        if wide.holes:
            return outer == inner and set(wide.holes) <= set(narrow.holes)
        return all(any(_includes(one, other) for one in outer) for other in inner)

    def _starts(self, entry: Entry) -> Iterator[str]:
        return ("/" + "/".join(names) for names in self._paths(entry))

    def _read_paths(self, entry: Entry) -> frozenset[tuple[str, ...]]:
        """Each reading of a path rule, as patterns for the names from the root of the disk."""
        readings = set()
        for placed in placements(entry.rule, self._workspace, granting=entry.granting):
            count = next((at for at, name in enumerate(placed.names) if globs.is_glob(name)), len(placed.names))
            start = posixpath.normpath(posixpath.join(posix(placed.folder), *placed.names[:count]))
            rest = placed.names[count:]
            if pattern_of(entry.rule).endswith("/") and rest[-1:] != ("**",):
                rest += ("**",)
            follows_links = not (entry.granting and within(start, self._workspace.root))
            for folder in {start, posix(self._workspace.files.real(start)) if follows_links else start}:
                readings.add((*(globs.escape(name) for name in folder.split("/") if name), *rest))
        return frozenset(readings)


def _fixed(*parts: str) -> _Stem:
    return tuple(takewhile(lambda part: part and not globs.is_glob(part), parts))


def _as_glob(name: str) -> str:
    is_server = name.startswith("mcp__") and "__" not in name[5:] and "*" not in name
    return f"{name}__*" if is_server else name


def _command_pattern(rule: Rule) -> Pattern:
    return Pattern(Rule(rule.text, rule.tool, pattern_of(rule)))


def _forms(pattern: Pattern) -> Iterator[tuple[str, ...]]:
    """What a rule matches, as patterns in which `*` has no further meaning."""
    words = tuple(pattern.words)
    yield words
    if len(words) > 1 and words[-1] == "*" and pattern.fixed == len(words) - 1:
        yield words[:-1]


def _includes(wide: tuple[str, ...], narrow: tuple[str, ...]) -> bool:
    """A pattern that matches a folder covers all that is in it."""
    reached = {0}
    for position, name in enumerate(wide):
        if name == "**" and position == len(wide) - 1:
            return any(at < len(narrow) for at in reached)
        if name == "**":
            reached = set(range(min(reached, default=len(narrow) + 1), len(narrow) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(narrow) and _name_includes(name, narrow[at])}
    return bool(reached)


def _name_includes(wide: str, narrow: str) -> bool:
    plain = not globs.is_glob(wide.replace("*", "")) and not set(narrow) & set("[\\")
    return wide == narrow or (plain and narrow != "**" and wildcard_matches(wide, narrow))


def _domain(wide: Entry, narrow: Entry) -> bool:
    outer, inner = (canonical_host(host_of(entry.rule)) for entry in (wide, narrow))
    if outer == inner:
        return True
    host, _, port = inner.partition(":")
    if outer == "*":
        return not (narrow.listing == "allow" and may_be_private(narrow.rule))
    # A leading `*` of its own stands for many labels, so only another can cover it.
    spans = host.split(".")[0] != "*" or outer.startswith("*.")
    return spans and host != "*" and domain_matches(outer, host, int(port) if port.isdecimal() else None)


def _agent(wide: Entry, narrow: Entry) -> bool:
    outer, inner = ([name.strip() for name in pattern_of(each.rule).casefold().split(",")] for each in (wide, narrow))
    return all(any(wildcard_matches(pattern, name) for pattern in outer) for name in inner)


def _parameter(wide: Entry, narrow: Entry) -> bool:
    (field, outer), (other_field, inner) = parameter_of(wide.rule), parameter_of(narrow.rule)
    return field == other_field and wildcard_matches(outer, inner)
