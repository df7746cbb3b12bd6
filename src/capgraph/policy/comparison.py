"""Whether one policy is looser than another, for `diff`, `lint` and the gateway's reload.

A rule *covers* another if it matches all that the other does. The test is sound but incomplete, so a change counts as
widening unless it is provably tighter. Two rules of the same kind are compared by their `Matcher`. This
module compares across kinds and across tools' names, and then the tables `[[rules]]`, `[[quotas]]` and `[tools]`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct

from capgraph.core.diagnostics import Source
from capgraph.core.rules import VERDICTS, Rule
from capgraph.core.tables import UNTRUSTED, ConditionalRule, Quota, ToolTraits
from capgraph.core.workspace import Workspace
from capgraph.policy.expressions import compiled
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.policy import Policy
from capgraph.policy.protections import names_a_default
from capgraph.policy.quotas import key_of, limit_of
from capgraph.policy.rules.matcher import Entry, Key, Listing
from capgraph.policy.rules.parse import kind_of, matcher_of, may_open_private_host, pattern_of, why_not_granting
from capgraph.policy.rules.paths import stays_in_project

_LARGEST_UNINDEXED = 32
"""A bucket with more rules than this is indexed by word. A smaller bucket is searched rule by rule."""
_RESPELT = r"(?<!\S)-[A-Za-z-]+(?!\S)|\S*[\[\\]\S*"
"""Text that a covered rule may write another way: an option, or a word with a character class or an escape."""


def entries(rules: Sequence[Rule], listing: Listing) -> list[Entry]:
    """The rules that have an effect. A `!` rule becomes a hole in the path rules above it in its file."""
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


class Covering:
    def __init__(self, workspace: Workspace, servers: Iterable[str], *, sandboxed: bool) -> None:
        self._workspace = workspace
        self._sandboxed = sandboxed
        self._ambiguous = any("__" in f"_{server}_" for server in servers)
        """With a server named `a__b`, the shape of a name does not tell whose tools it means."""

    def uncovered(self, narrow: Iterable[Entry], wide: Sequence[Entry]) -> list[Entry]:
        """The entries of `narrow` that no single entry of `wide` covers. Each text is given once."""
        unchanged = {(entry.listing, str(entry)) for entry in wide}
        others = {str(entry): entry for entry in narrow if (entry.listing, str(entry)) not in unchanged}
        wider = self.among(wide if others else ())
        return [entry for entry in others.values() if next(wider(entry), None) is None]

    def among(self, wide: Sequence[Entry]) -> Callable[[Entry], Iterator[Entry]]:
        """A look-up of the entries of `wide` that cover an entry, in order. Long lists are not tried pair by pair."""
        filed: dict[Key, list[int]] = {}
        for at, entry in enumerate(wide):
            for key in matcher_of(entry.rule).keys(entry, self._workspace):
                filed.setdefault(key, []).append(at)
        buckets = {key: _Bucket({at: wide[at] for at in places}) for key, places in filed.items()}

        def wider(narrow: Entry) -> Iterator[Entry]:
            matcher = matcher_of(narrow.rule)
            probes = [*matcher.probes(narrow, self._workspace), (narrow.rule.tool,), (matcher.kind.title(),)]
            prefixes = {probe[:end] for probe in probes for end in range(len(probe) + 1)}
            text = " ".join((narrow.rule.text, *(part for probe in probes for part in probe))).casefold()
            candidates = sorted({at for key in prefixes & buckets.keys() for at in buckets[key].candidates(text)})
            return (wide[at] for at in candidates if self.covers(wide[at], narrow))

        return wider

    def covers(self, wide: Entry, narrow: Entry) -> bool:
        kind, wide_kind = kind_of(narrow.rule), kind_of(wide.rule)
        if wide.listing == narrow.listing == "allow" and names_a_default(narrow.rule, self._workspace):
            # Only the same rule lifts the same default protection.
            return all(getattr(wide.rule, key) == getattr(narrow.rule, key) for key in ("tool", "argument", "base"))
        if wide_kind == "whole":
            return self._whole(wide, narrow)
        if narrow.listing == "tools" and not self.names(wide.rule.tool, narrow.rule.tool):
            return False
        if {kind, wide_kind} <= {"read", "edit"}:
            unreadable = wide_kind == "read" and wide.listing in ("deny", "disallowedTools")  # so it cannot be edited
            comparable = kind == wide_kind or unreadable
        else:
            comparable = kind == wide_kind and self.names(wide.rule.tool, narrow.rule.tool)
        return comparable and matcher_of(wide.rule).covers(wide, narrow, self._workspace)

    def names(self, wide: str, narrow: str) -> bool:
        """Whether one name reaches every tool that another does."""
        if self._ambiguous and narrow.startswith("mcp__"):
            return wide in (narrow, "*")
        return wildcard_matches(_as_glob(wide), _as_glob(narrow))

    def overlap(self, one: str, other: str) -> bool:
        """Whether two names might reach the same tool."""
        heads = [re.sub(r"[^A-Za-z0-9]", "_", _as_glob(name).partition("*")[0]) for name in (one, other)]
        return self._ambiguous or heads[0].startswith(heads[1]) or heads[1].startswith(heads[0])

    def _whole(self, wide: Entry, narrow: Entry) -> bool:
        """Whether a rule with no argument covers another rule.

        It may not: the sandbox enforces path and domain rules but no bare tool name, and auto-allow skips a bare ask.
        """
        name, rule, kind = wide.rule.tool, narrow.rule, kind_of(narrow.rule)
        of_agent = wide.listing in ("tools", "disallowedTools")
        if narrow.listing == "tools" or (name == "*" and wide.listing != "ask"):
            return self.names(name, rule.tool)
        if kind in ("read", "edit"):
            inside = narrow.granting and stays_in_project(narrow, self._workspace)
            return name == kind.title() and not of_agent and (inside or not self._sandboxed)
        if kind == "domain":  # a domain rule binds commands too
            return False
        if kind == "command" and wide.listing == "ask" and self._sandboxed:
            return False
        if kind == "whole" and rule.tool in ("Read", "Edit") and not of_agent:  # these speak for every path
            return name == rule.tool
        return self.names(name, rule.tool)


class _Bucket:
    """The entries under one key. In a large bucket, each rule is indexed by its rarest word.

    A rule covers only text that holds its literal words, so a rule whose word is absent need not be tried.
    """

    def __init__(self, entries: dict[int, Entry]) -> None:
        words = {
            at: _literal_words(entry.rule) if len(entries) > _LARGEST_UNINDEXED else [] for at, entry in entries.items()
        }
        counts = Counter(word for each in words.values() for word in each)
        self._by_word: dict[str, list[int]] = {}
        for at, each in words.items():
            self._by_word.setdefault(min(each, key=counts.__getitem__, default=""), []).append(at)
        self._lengths = {len(word) for word in self._by_word if word}

    def candidates(self, text: str) -> Iterator[int]:
        parts = {"", *(text[start : start + length] for length in self._lengths for start in range(len(text)))}
        return (at for part in parts for at in self._by_word.get(part, ()))


def _literal_words(rule: Rule) -> list[str]:
    text = rule.tool if rule.argument is None else pattern_of(rule)
    return re.findall("[a-z0-9]+", re.sub(_RESPELT, " ", text).lower()) if text.isascii() else []


def _as_glob(name: str) -> str:
    is_server = name.startswith("mcp__") and "__" not in name[5:] and "*" not in name
    return f"{name}__*" if is_server else name


# Tables

T = TypeVar("T", Quota, ToolTraits)

_THRESHOLD = r"([\w.]+) ?([<>])(=?) ?(-?\d+(?:\.\d+)?)"


class TableChange(Struct, frozen=True):
    table: str
    before: str | None
    after: str | None
    widens: bool
    source: Source | None


def table_changes(before: Policy, after: Policy, covering: Covering) -> Iterator[TableChange]:
    yield from _rule_changes(before, after, covering)
    yield from _changes("quotas", _quotas(before), _quotas(after), _describe_quota, _quota_widens)

    def widens(old: ToolTraits | None, new: ToolTraits | None) -> bool:
        """A label can switch an allow on or a deny off, so where a condition reads labels, any change may widen."""
        return _traits_widen(old, new) or (after.reads_labels and _labels(old) != _labels(new))

    yield from _changes("tools", _descriptions(before), _descriptions(after), describe_traits, widens)


def _changes(
    table: str,
    before: Mapping[str, T],
    after: Mapping[str, T],
    describe: Callable[[str, T], str],
    widens: Callable[[T | None, T | None], bool],
) -> Iterator[TableChange]:
    for key, latest in {**before, **after}.items():
        old, new = before.get(key), after.get(key)
        was, now = (None if each is None else describe(key, each) for each in (old, new))
        if was != now:
            yield TableChange(table, was, now, widens(old, new), latest.source)


def describe_rule(rule: ConditionalRule) -> str:
    return f"{rule.verdict} {rule.rule}" + (f" when {compiled(rule.when).text}" if rule.when else "")


def _rule_changes(before: Policy, after: Policy, covering: Covering) -> Iterator[TableChange]:
    old, new = ({describe_rule(each): each for each in policy.rules} for policy in (before, after))
    for text, rule in new.items():
        if text not in old:
            opens = rule.ask and may_open_private_host(rule.ask)
            widens = (rule.grants or opens) and not _is_covered(rule, before, covering)
            yield TableChange("rules", None, text, bool(widens), rule.source)
    for text, rule in old.items():
        if text not in new:
            yield TableChange("rules", text, None, not (rule.grants or _is_covered(rule, after, covering)), rule.source)


def _is_covered(rule: ConditionalRule, policy: Policy, covering: Covering) -> bool:
    """Whether the policy allows all that this allow does, or restricts all that this restriction does."""
    verdicts = ("allow",) if rule.grants else VERDICTS[: VERDICTS.index(rule.verdict) + 1]
    always = [entry for entries in listed(policy).values() for entry in entries]
    then = [Entry(each.rule, each.verdict) for each in policy.rules if _implies(rule, each)]
    narrow = Entry(rule.rule, rule.verdict)
    return any(wide.listing in verdicts and covering.covers(wide, narrow) for wide in (*always, *then))


def _implies(narrow: ConditionalRule, wide: ConditionalRule) -> bool:
    """Whether `wide` holds whenever `narrow` does. Only `&&` and comparisons with a number are understood."""
    if wide.when is None or wide.when == narrow.when:
        return True
    if not (isinstance(wide.when, str) and isinstance(narrow.when, str)):
        return False
    return all(any(_term_implies(given, wanted) for given in _terms(narrow.when)) for wanted in _terms(wide.when))


def _terms(condition: str) -> list[str]:
    """The operands of a top-level `&&`. A condition with any looser operator at the top is one term."""
    terms, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|&&|\|\||//|\S""", condition):
        depth += (token in "([{") - (token in ")]}")
        if token == "//" or (depth == 0 and token in ("||", "?")):
            return [condition.strip()]
        if depth == 0 and token == "&&":
            terms.append("")
        else:
            terms[-1] += token
    return terms


def _term_implies(given: str, wanted: str) -> bool:
    one, other = re.fullmatch(_THRESHOLD, given), re.fullmatch(_THRESHOLD, wanted)
    if not (one and other and one.group(1, 2) == other.group(1, 2)):
        return given == wanted
    margin = (float(one[4]) - float(other[4])) * (1 if one[2] == ">" else -1)
    return margin > 0 or (margin == 0 and len(one[3]) <= len(other[3]))


def _quotas(policy: Policy) -> dict[str, Quota]:
    return {key_of(quota): quota for quota in sorted(policy.quotas, key=lambda quota: -quota.max)}


def _describe_quota(_: str, quota: Quota) -> str:
    return f"{quota.tool}: {limit_of(quota)}"


def _quota_widens(old: Quota | None, new: Quota | None) -> bool:
    return old is not None and (new is None or new.max > old.max)


def _descriptions(policy: Policy) -> dict[str, ToolTraits]:
    """Several files may describe one name, so each file's description gets a key of its own."""
    described: dict[str, ToolTraits] = {}
    for name, traits in policy.tools:
        described[f"{name} ({traits.source.file})" if name in described and traits.source else name] = traits
    return described


def describe_traits(name: str, traits: ToolTraits) -> str:
    lists = {key: getattr(traits, key) for key in ("reads", "writes", "sends_to", "returns", "vouches")}
    given = {key: words for key, words in lists.items() if words or (key, words) == ("returns", ())}
    said = [f"{key} [{', '.join(sorted(words))}]" for key, words in given.items()]
    said += [] if traits.irreversible is None else ["irreversible" if traits.irreversible else "reversible"]
    return f"{name}: {', '.join(said) or 'described'}"


def _labels(traits: ToolTraits | None) -> set[str]:
    return {UNTRUSTED} if traits is None or traits.returns is None else set(traits.returns)


def _traits_widen(old: ToolTraits | None, new: ToolTraits | None) -> bool:
    if old is None:
        return new is not None and new.grants
    new = new or ToolTraits()
    caution = (False, None, True)
    return (
        not all(set(getattr(old, key)) <= set(getattr(new, key)) for key in ("reads", "writes", "sends_to"))
        or not set(new.vouches) <= set(old.vouches)
        or caution.index(new.irreversible) < caution.index(old.irreversible)
        or not _labels(old) <= _labels(new)
        or (bool(old.returns) and new.returns is None)  # a glob's description may then apply
    )
