"""How two policies differ in `[[rules]]`, `[[quotas]]` and `[tools]`. A change widens unless it is provably tighter."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from msgspec import Struct

from capgraph.core.diagnostics import Source
from capgraph.core.rules import VERDICTS
from capgraph.core.tables import UNTRUSTED, ConditionalRule, Quota, ToolTraits
from capgraph.policy.covering import Covering, Entry, listed
from capgraph.policy.domains import DomainMatcher
from capgraph.policy.expressions import compiled
from capgraph.policy.policy import Policy
from capgraph.policy.quotas import key_of, limit_of
from capgraph.policy.rules import kind_of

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
    # A label can switch an allow on or a deny off, so where a condition reads labels, any change to them may widen.
    reads_labels = any(each.when and "labels" in compiled(each.when).uses for each in after.rules)

    def widens(old: ToolTraits | None, new: ToolTraits | None) -> bool:
        return _traits_widen(old, new) or (reads_labels and _labels(old) != _labels(new))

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


# Conditional rules


def describe_rule(rule: ConditionalRule) -> str:
    return f"{rule.verdict} {rule.rule}" + (f" when {compiled(rule.when).text}" if rule.when else "")


def _rule_changes(before: Policy, after: Policy, covering: Covering) -> Iterator[TableChange]:
    old, new = ({describe_rule(each): each for each in policy.rules} for policy in (before, after))
    for text, rule in new.items():
        if text not in old:
            opens = kind_of(rule.rule) == "domain" and rule.ask and DomainMatcher.of(rule.rule).may_be_private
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
    """It sees only through `&&` and through comparisons with a number."""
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


# Quotas


def _quotas(policy: Policy) -> dict[str, Quota]:
    return {key_of(quota): quota for quota in sorted(policy.quotas, key=lambda quota: -quota.max)}


def _describe_quota(_: str, quota: Quota) -> str:
    return f"{quota.tool}: {limit_of(quota)}"


def _quota_widens(old: Quota | None, new: Quota | None) -> bool:
    return old is not None and (new is None or new.max > old.max)


# Descriptions of tools


def _descriptions(policy: Policy) -> dict[str, ToolTraits]:
    """Several files may describe one name, and each is compared with itself."""
    described: dict[str, ToolTraits] = {}
    for name, traits in policy.tools:
        described[f"{name} ({traits.source.file})" if name in described and traits.source else name] = traits
    return described


def describe_traits(name: str, traits: ToolTraits) -> str:
    lists = {key: getattr(traits, key) for key in ("reads", "writes", "sends_to", "returns", "vouches")}
    said = [
        f"{key} [{', '.join(sorted(words))}]"
        for key, words in lists.items()
        if words or (key, words) == ("returns", ())
    ]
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
        or (bool(old.returns) and new.returns is None)  # a glob may then speak for it
    )
