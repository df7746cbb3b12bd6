"""Changes to what binds every agent, apart from rules and servers: modes, the sandbox, hooks, roles, limits."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.config.settings import SETTINGS
from capgraph.core.paths import within
from capgraph.core.settings import Hook, SandboxSettings
from capgraph.policy.comparison import Covering, table_changes
from capgraph.policy.rules.matcher import Entry, Listing
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.rules.paths import placements, shown
from capgraph.review.diff import fields
from capgraph.review.diff.changes import Change
from capgraph.review.diff.fields import field_changes
from capgraph.review.diff.rules import list_changes
from capgraph.sandbox.boundary import LISTS, as_rules

_COMPARED_BY_MEANING = {
    *(f"permissions.{name}" for name in ("allow", "ask", "deny", "default_mode", "additional_directories")),
    *(f"sandbox.{name}" for name in ("enabled", "excluded_commands", *LISTS)),
    *("rules", "quotas", "tools"),
}


def setting_changes(before: Config, after: Config, covering: Covering) -> Iterator[Change]:
    yield from _declared_changes("permissions.default_mode", before.mode, after.mode)
    for each in table_changes(before.policy, after.policy, covering):
        was, now = (text and fields.shown(text) for text in (each.before, each.after))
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


def hook_changes(before: Sequence[Hook], after: Sequence[Hook]) -> Iterator[Change]:
    """A hook that comes runs a command and may allow a call. One that goes may have been a guard."""
    old, new = ({_described(hook): hook for hook in hooks} for hooks in (before, after))
    for text in (text for text in new if text not in old):
        yield Change("hook", f"{new[text].event} hook", None, fields.shown(text), "widens", new[text].source)
    for text in (text for text in old if text not in new):
        note = "it may have refused calls"
        yield Change("hook", f"{old[text].event} hook", fields.shown(text), None, "widens", old[text].source, note)


def _described(hook: Hook) -> str:
    terms = (
        f"{hook.event} of {'every tool' if hook.matcher in ('', '*') else hook.matcher}",
        f"if {hook.condition}" if hook.condition else None,
        f"within {hook.timeout:g} s",
    )
    return f"{hook.command} ({', '.join(filter(None, terms))})"


def _directory_changes(before: Config, after: Config) -> Iterator[Change]:
    subject, workspace = "permissions.additional_directories", before.workspace
    for folder in _beyond(after, before):
        yield Change("setting", subject, None, shown(folder, workspace), "widens")
    for folder in _beyond(before, after):
        # `Read(.env)` holds in every working directory, and so no longer in this one.
        rules = (*after.policy.deny, *after.policy.ask, *(r for a in after.agents.values() for r in a.disallowed))
        paths = (rule for rule in rules if kind_of(rule) in ("read", "edit"))
        lapsed = [r for r in paths if any(at.folder == folder for at in placements(r, workspace, granting=False))]
        note = f"{lapsed[0]} no longer holds there" if lapsed else None
        yield Change("setting", subject, shown(folder, workspace), None, "widens" if lapsed else "narrows", note=note)


def _beyond(one: Config, other: Config) -> Iterator[str]:
    real = one.workspace.files.real
    for folder in dict.fromkeys(one.workspace.extra):
        if not any(within(real(folder), real(known)) for known in other.workspace.folders):
            yield folder


def _sandbox_changes(before: Config, after: Config, covering: Covering) -> Iterator[Change]:
    old, new = before.sandbox, after.sandbox
    if old.enabled != new.enabled:
        who = "commands then run unasked" if new.auto_allow else "read-only agents may then run commands"
        note = f"{who}, inside it" if new.enabled else "commands are no longer confined"
        values = fields.shown(old.enabled), fields.shown(new.enabled)
        yield Change("setting", "sandbox.enabled", *values, "widens", new.source, note)
    for name in LISTS:
        was, now = _entries(before, name), _entries(after, name)
        if name.endswith("_read") and new.allow_read:  # the deepest path decides, so none stands for those below it
            yield from _declared_changes(f"sandbox.{name}", [*map(str, was)], [*map(str, now)])
        else:
            yield from list_changes(f"sandbox.{name}", was, now, covering)
    for change in list_changes("sandbox.excluded_commands", _excluded(old), _excluded(new), covering):
        unasked = change.before and new.enabled and new.auto_allow
        yield replace(change, effect="widens", note="it then runs unasked, in the sandbox") if unasked else change


def _entries(config: Config, name: str) -> list[Entry]:
    listing: Listing = "allow" if name.startswith("allow") else "deny"
    rules = as_rules(config.sandbox, name).items()
    return [Entry(replace(rule, text=shown(value, config.workspace)), listing) for value, rule in rules]


def _excluded(sandbox: SandboxSettings) -> list[Entry]:
    return [Entry(rule, "allow") for rule in sandbox.excluded_commands]
