"""Changes to what binds every agent, apart from servers: rules, modes, the sandbox, hooks, roles and limits.

Rules and paths are compared by what they cover, not by how or where they are written. Every other setting is judged by
the `looser` of its declaration.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.config.settings_file import SETTINGS
from capgraph.core.paths import within
from capgraph.core.settings import Hook, SandboxSettings
from capgraph.policy.comparison import Covering, listed, table_changes
from capgraph.policy.policy import Policy
from capgraph.policy.rules.matcher import Entry, Listing
from capgraph.policy.rules.parse import kind_of, may_open_private_host
from capgraph.policy.rules.paths import placements, shown
from capgraph.review.diff.changes import Change, Effect, field_changes, masked
from capgraph.sandbox.boundary import LISTS, as_rules

_COMPARED_BY_MEANING = {
    *(f"permissions.{name}" for name in ("allow", "ask", "deny", "default_mode", "additional_directories")),
    *(f"sandbox.{name}" for name in ("enabled", "excluded_commands", *LISTS)),
    *("rules", "quotas", "tools"),
}


def setting_changes(before: Config, after: Config, covering: Covering) -> Iterator[Change]:
    yield from _rule_changes(before.policy, after.policy, covering)
    yield from _declared_changes("permissions.default_mode", before.mode, after.mode)
    for each in table_changes(before.policy, after.policy, covering):
        was, now = (text and masked(text) for text in (each.before, each.after))
        yield Change("rule", each.table, was, now, "widens" if each.widens else "narrows", each.source)
    yield from _directory_changes(before, after)
    yield from _sandbox_changes(before, after, covering)
    for field, old, new in SETTINGS.changes(before, after):
        if field.key not in _COMPARED_BY_MEANING:
            yield from _declared_changes(field.key, old, new)
    yield from hook_changes(before.hooks, after.hooks)


def _declared_changes(key: str, old: Any, new: Any) -> Iterator[Change]:
    declared = SETTINGS[key].declared
    if SETTINGS[key].each == "entry" and not declared.secret:
        return field_changes(f"{key}.", old, new, dict.fromkeys((*old, *new), declared))
    return field_changes("", {key: old}, {key: new}, {key: declared})


def _rule_changes(before: Policy, after: Policy, covering: Covering) -> Iterator[Change]:
    old, new = listed(before), listed(after)
    yield from _list_changes("allow", old["allow"], new["allow"], covering)
    for change in _list_changes("deny", old["deny"], new["deny"], covering):
        yield replace(change, note=_what_became_of(change.before, old["deny"], new)) if change.before else change
    yield from entry_changes("ask", covering.uncovered(old["ask"], new["ask"] + new["deny"]), "widens", added=False)
    for entry in covering.uncovered(new["ask"], old["ask"] + old["deny"]):
        opens = may_open_private_host(entry.rule)
        for change in entry_changes("ask", [entry], "widens" if opens else "narrows", added=True):
            yield replace(change, note="a private address is refused until a rule names it") if opens else change


def _list_changes(subject: str, old: Sequence[Entry], new: Sequence[Entry], covering: Covering) -> Iterator[Change]:
    granting = any(entry.granting for entry in (*old, *new))
    yield from entry_changes(subject, covering.uncovered(new, old), "widens" if granting else "narrows", added=True)
    yield from entry_changes(subject, covering.uncovered(old, new), "narrows" if granting else "widens", added=False)


def _what_became_of(text: str, denies: Sequence[Entry], now: Mapping[Listing, Sequence[Entry]]) -> str | None:
    """What has become of a deny that no longer holds in full, if its rule is still there."""
    rule = next(entry.rule for entry in denies if str(entry) == text)
    for listing in ("deny", "ask"):
        if same := [entry for entry in now[listing] if entry.rule.text == rule.text]:
            return f"it is now: {listing} {same[0]}"
    return None


def entry_changes(subject: str, found: Iterable[Entry], effect: Effect, *, added: bool) -> Iterator[Change]:
    for entry in found:
        before, after = (None, str(entry)) if added else (str(entry), None)
        yield Change("rule", subject, before, after, effect, entry.rule.source)


def hook_changes(before: Sequence[Hook], after: Sequence[Hook]) -> Iterator[Change]:
    """Any change widens: a new hook runs a command and may allow a call, and a removed hook may have been a guard."""
    old, new = ({_described(hook): hook for hook in hooks} for hooks in (before, after))
    for text in (text for text in new if text not in old):
        yield Change("hook", f"{new[text].event} hook", None, masked(text), "widens", new[text].source)
    for text in (text for text in old if text not in new):
        note = "it may have refused calls"
        yield Change("hook", f"{old[text].event} hook", masked(text), None, "widens", old[text].source, note)


def _described(hook: Hook) -> str:
    terms = (
        f"{hook.event} of {'every tool' if hook.matcher in ('', '*') else hook.matcher}",
        f"if {hook.condition}" if hook.condition else None,
        f"within {hook.timeout:g} s",
    )
    return f"{hook.command} ({', '.join(filter(None, terms))})"


def _directory_changes(before: Config, after: Config) -> Iterator[Change]:
    subject, workspace = "permissions.additional_directories", before.workspace
    for folder in _folders_beyond(after, before):
        yield Change("setting", subject, None, shown(folder, workspace), "widens")
    for folder in _folders_beyond(before, after):
        # A rule such as `Read(.env)` applies in each working directory, so removing a directory can lift a deny.
        rules = (*after.policy.deny, *after.policy.ask, *(r for a in after.agents.values() for r in a.disallowed))
        paths = (rule for rule in rules if kind_of(rule) in ("read", "edit"))
        lapsed = [r for r in paths if any(at.folder == folder for at in placements(r, workspace, granting=False))]
        note = f"{lapsed[0]} no longer holds there" if lapsed else None
        yield Change("setting", subject, shown(folder, workspace), None, "widens" if lapsed else "narrows", note=note)


def _folders_beyond(one: Config, other: Config) -> Iterator[str]:
    real = one.workspace.files.real
    for folder in dict.fromkeys(one.workspace.extra):
        if not any(within(real(folder), real(known)) for known in other.workspace.folders):
            yield folder


def _sandbox_changes(before: Config, after: Config, covering: Covering) -> Iterator[Change]:
    old, new = before.sandbox, after.sandbox
    if old.enabled != new.enabled:
        who = "commands then run unasked" if new.auto_allow else "read-only agents may then run commands"
        note = f"{who}, inside it" if new.enabled else "commands are no longer confined"
        values = masked(old.enabled), masked(new.enabled)
        yield Change("setting", "sandbox.enabled", *values, "widens", new.source, note)
    for name in LISTS:
        was, now = _entries(before, name), _entries(after, name)
        if name.endswith("_read") and new.allow_read:  # a path may be reopened below, so compare as text
            yield from _declared_changes(f"sandbox.{name}", [*map(str, was)], [*map(str, now)])
        else:
            yield from _list_changes(f"sandbox.{name}", was, now, covering)
    for change in _list_changes("sandbox.excluded_commands", _excluded(old), _excluded(new), covering):
        unasked = change.before and new.enabled and new.auto_allow
        yield replace(change, effect="widens", note="it then runs unasked, in the sandbox") if unasked else change


def _entries(config: Config, name: str) -> list[Entry]:
    listing: Listing = "allow" if name.startswith("allow") else "deny"
    rules = as_rules(config.sandbox, name).items()
    return [Entry(replace(rule, text=shown(value, config.workspace)), listing) for value, rule in rules]


def _excluded(sandbox: SandboxSettings) -> list[Entry]:
    return [Entry(rule, "allow") for rule in sandbox.excluded_commands]
