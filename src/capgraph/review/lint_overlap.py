"""Rules that other rules leave nothing to do."""

from collections.abc import Iterator, Sequence

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.rules import Rule
from capgraph.mcp.definitions import some
from capgraph.policy.command_patterns import Pattern
from capgraph.policy.lists import RuleList
from capgraph.policy.policy import Policy
from capgraph.policy.rules import kind_of, why_not_granting
from capgraph.review.specimens import Specimens, is_exemption


def overruled(policy: Policy, specimens: Specimens) -> Iterator[Diagnostic]:
    """Deny beats ask, and ask beats allow, however specific the loser is."""
    stricter = [("is dead", "deny", policy.denying), ("is shadowed", "ask", policy.asking)]
    for verdict, rules, above in (("allow", _granting(policy), stricter), ("ask", policy.ask, stricter[:1])):
        for rule in (rule for rule in rules if not is_exemption(rule)):
            for fate, other, others in above:
                if winner := specimens.covering(rule, others, grants=verdict == "allow", others_grant=False):
                    where = f" ({winner.source})" if winner.source else ""
                    message = f"{verdict} rule {rule} {fate}: {other} rule {winner}{where} catches all that it matches"
                    remedy = f"remove it, or narrow the {other} rule, which wins however specific this one is"
                    yield Diagnostic("warning", message, rule.source, remedy)
                    break


def redundant(policy: Policy, specimens: Specimens) -> Iterator[Diagnostic]:
    """Within one file only: a project's rule still serves those who lack this user's settings."""
    for verdict, rules in (("allow", _granting(policy)), ("ask", policy.ask), ("deny", policy.deny)):
        for listed in _by_file(rules):
            covered = dict(_under_earlier(listed, specimens, verdict == "allow"))
            rest = [rule for at, rule in enumerate(listed) if at not in covered][::-1]
            pairs = [(listed[at], wider) for at, wider in covered.items()]
            pairs += [(rest[at], wider) for at, wider in _under_earlier(rest, specimens, verdict == "allow")]
            yield from _grouped(verdict, pairs)


def _granting(policy: Policy) -> list[Rule]:
    return [rule for rule in policy.allow if not why_not_granting(rule)]


def _by_file(rules: Sequence[Rule]) -> Iterator[list[Rule]]:
    files: dict[str | None, list[Rule]] = {}
    for rule in rules:
        files.setdefault(rule.source.file if rule.source else None, []).append(rule)
    for listed in files.values():
        in_order = any(map(is_exemption, listed))  # then a path rule's effect depends on its neighbours
        yield [rule for rule in listed if not (in_order and kind_of(rule) in ("read", "edit"))]


def _under_earlier(rules: Sequence[Rule], specimens: Specimens, grants: bool) -> Iterator[tuple[int, Rule]]:
    """The position of each rule that an earlier one covers, and that one.

    An index cannot leave one rule out. Setting each block against the one before it takes n log n look-ups.
    """
    open_positions, size = set(range(len(rules))), 1
    while size < len(rules):
        for start in range(size, len(rules), 2 * size):
            earlier = RuleList(rules[start - size : start], granting=grants)
            for at in filter(open_positions.__contains__, range(start, start + size)):
                wider = specimens.covering(rules[at], earlier, grants=grants, others_grant=grants)
                if wider and _is_plainly_wider(wider, rules[at]):
                    open_positions.remove(at)
                    yield at, wider
        size *= 2


def _is_plainly_wider(wider: Rule, rule: Rule) -> bool:
    """Other products read the same file by the letter, and to them `push -f` beside `push --force` is not idle."""
    return kind_of(wider) != "command" or Pattern(wider).matches(Pattern(rule).words)


def _grouped(verdict: str, pairs: Sequence[tuple[Rule, Rule]]) -> Iterator[Diagnostic]:
    """One note for each rule that stays."""
    wider_than = {rule: wider for rule, wider in pairs if rule != wider}
    groups: dict[Rule, list[Rule]] = {}
    for rule, wider in sorted(pairs, key=lambda pair: (pair[0].source and pair[0].source.line) or 0):
        for _ in wider_than:
            if wider not in wider_than:
                break
            wider = wider_than[wider]
        groups.setdefault(wider, []).append(rule)
    for wider, rules in groups.items():
        line = f" (line {wider.source.line})" if wider.source and wider.source.line else ""
        message = f"{verdict} rule {wider}{line} shadows {some([rule.text for rule in rules])}"
        remedy = f"remove {'them' if len(rules) > 1 else 'it'}, or narrow the wider rule"
        yield Diagnostic("note", message, rules[0].source, remedy)
