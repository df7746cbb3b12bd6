"""Rules loosened and tightened. They are compared by what they cover, not by how or where they are written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from capgraph.core.agents import AgentDefinition
from capgraph.core.rules import Rule
from capgraph.policy.comparison import Covering, entries, listed
from capgraph.policy.policy import Policy
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.matcher import Entry, Listing
from capgraph.policy.rules.parse import kind_of
from capgraph.review.diff.changes import Change, Effect

_EVERY_TOOL = (Rule("every tool", "*"),)


def policy_changes(before: Policy, after: Policy, covering: Covering) -> Iterator[Change]:
    old, new = listed(before), listed(after)
    yield from list_changes("allow", old["allow"], new["allow"], covering)
    for change in list_changes("deny", old["deny"], new["deny"], covering):
        yield replace(change, note=_what_became_of(change.before, old["deny"], new)) if change.before else change
    yield from _changes("ask", covering.uncovered(old["ask"], new["ask"] + new["deny"]), "widens", added=False)
    for entry in covering.uncovered(new["ask"], old["ask"] + old["deny"]):
        opens = kind_of(entry.rule) == "domain" and DomainMatcher.of(entry.rule).may_be_private
        for change in _changes("ask", [entry], "widens" if opens else "narrows", added=True):
            yield replace(change, note="a private address is refused until a rule names it") if opens else change


def agent_changes(
    before: AgentDefinition, after: AgentDefinition, policies: tuple[Policy, Policy], covering: Covering
) -> Iterator[Change]:
    old, new = (entries(_EVERY_TOOL if agent.tools is None else agent.tools, "tools") for agent in (before, after))
    for change in _changes("tools", covering.uncovered(new, old), "widens", added=True):
        yield replace(change, source=change.source or after.source)
    for entry in covering.uncovered(old, new):
        # The tools of a server that the agent declares stay when their entry goes, and then nothing confines them.
        frees = _declares_servers(after) and kind_of(entry.rule) == "parameter"
        yield from _changes("tools", [entry], "widens" if frees else "narrows", added=False)
    old, new = (entries(agent.disallowed, "disallowedTools") for agent in (before, after))
    old_denies, new_denies = (entries(policy.deny, "deny") for policy in policies)
    gone = [entry for entry in covering.uncovered(old, new + new_denies) if _matters(entry, after, covering)]
    come = [entry for entry in covering.uncovered(new, old + old_denies) if _matters(entry, before, covering)]
    yield from _changes("disallowedTools", gone, "widens", added=False)
    yield from _changes("disallowedTools", come, "narrows", added=True)


def list_changes(subject: str, old: Sequence[Entry], new: Sequence[Entry], covering: Covering) -> Iterator[Change]:
    granting = any(entry.granting for entry in (*old, *new))
    yield from _changes(subject, covering.uncovered(new, old), "widens" if granting else "narrows", added=True)
    yield from _changes(subject, covering.uncovered(old, new), "narrows" if granting else "widens", added=False)


def _what_became_of(text: str, denies: Sequence[Entry], now: Mapping[Listing, Sequence[Entry]]) -> str | None:
    """What has become of a deny that no longer holds in full, if its rule is still there."""
    rule = next(entry.rule for entry in denies if str(entry) == text)
    for listing in ("deny", "ask"):
        if same := [entry for entry in now[listing] if entry.rule.text == rule.text]:
            return f"it is now: {listing} {same[0]}"
    return None


def _changes(subject: str, found: Iterable[Entry], effect: Effect, *, added: bool) -> Iterator[Change]:
    for entry in found:
        before, after = (None, str(entry)) if added else (str(entry), None)
        yield Change("rule", subject, before, after, effect, entry.rule.source)


def _declares_servers(agent: AgentDefinition) -> bool:
    return bool(agent.shared_servers or agent.inline_servers)


def _matters(disallowed: Entry, agent: AgentDefinition, covering: Covering) -> bool:
    """To disallow a tool is idle where `tools` leaves it out. A path or a domain binds other tools too."""
    rule = disallowed.rule
    if agent.tools is None or _declares_servers(agent) or kind_of(rule) in ("read", "edit", "domain"):
        return True
    return any(covering.overlap(rule.tool, own.tool) for own in agent.tools)
