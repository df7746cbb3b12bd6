"""Rules that have no effect because another rule covers them."""

from collections.abc import Iterator, Sequence

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.text import some
from capgraph.policy.comparison import Covering, listed
from capgraph.policy.policy import Policy
from capgraph.policy.rules.commands import CommandMatcher
from capgraph.policy.rules.matcher import Entry
from capgraph.policy.rules.parse import kind_of


def overruled(policy: Policy, covering: Covering) -> Iterator[Diagnostic]:
    """Deny beats ask, and ask beats allow, however specific the loser is."""
    lists = listed(policy)
    for losers, stricter in ((lists["allow"], lists["deny"] + lists["ask"]), (lists["ask"], lists["deny"])):
        winners = covering.among(stricter)
        for loser in losers if stricter else ():
            if winner := next(winners(loser), None):
                status = "dead" if winner.listing == "deny" else "shadowed"
                where = f" ({winner.rule.source})" if winner.rule.source else ""
                yield Diagnostic(
                    "warning",
                    f"{loser.listing} rule {loser} is {status}: "
                    f"{winner.listing} rule {winner}{where} catches all that it matches",
                    loser.rule.source,
                    f"remove it, or narrow the {winner.listing} rule, which wins however specific this one is",
                )


def redundant(policy: Policy, covering: Covering) -> Iterator[Diagnostic]:
    """Rules that a wider rule in the same file covers. Across files, each may serve a user who lacks the other."""
    files: dict[tuple[str, str | None], list[Entry]] = {}
    for entry in (entry for entries in listed(policy).values() for entry in entries):
        files.setdefault((entry.listing, entry.rule.source.file if entry.rule.source else None), []).append(entry)
    for entries in files.values():
        for wider, needless in _redundant_by_cover(entries, covering).items():
            source = wider.rule.source
            line = f" (line {source.line})" if source and source.line else ""
            message = f"{wider.listing} rule {wider}{line} shadows {some([str(entry) for entry in needless])}"
            remedy = f"remove {'them' if len(needless) > 1 else needless[0]}, or narrow the wider rule"
            if all(str(entry) == str(wider) for entry in needless):
                message, remedy = f"{wider.listing} rule {wider}{line} is repeated", "keep only the first"
            yield Diagnostic("note", message, needless[0].rule.source, remedy)


def _redundant_by_cover(entries: Sequence[Entry], covering: Covering) -> dict[Entry, list[Entry]]:
    """Removable entries, grouped by the kept entry that covers them. Of two equivalent entries the first is kept."""
    wider, staying = covering.among(entries), set(map(id, entries))

    def keeper(entry: Entry) -> Entry | None:
        others = (other for other in wider(entry) if other is not entry and id(other) in staying)
        return next((other for other in others if _is_plainly_wider(other, entry)), None)

    for entry in reversed(entries):
        if keeper(entry):
            staying.remove(id(entry))
    groups: dict[Entry, list[Entry]] = {}
    for entry in entries:
        if id(entry) not in staying and (kept := keeper(entry)):
            groups.setdefault(kept, []).append(entry)
    return groups


def _is_plainly_wider(wider: Entry, entry: Entry) -> bool:
    """Other products match the same file literally, so they need `push -f` even beside `push --force`."""
    return kind_of(wider.rule) != "command" or CommandMatcher.of(wider.rule).matches(
        CommandMatcher.of(entry.rule).words
    )
