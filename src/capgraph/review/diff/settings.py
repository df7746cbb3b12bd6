"""Changes to what binds every agent, apart from rules and servers: modes, the sandbox, hooks, roles, limits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from capgraph.config.load import Config
from capgraph.core.paths import within
from capgraph.core.settings import Hook, Limits, SandboxSettings
from capgraph.policy.covering import Covering, Entry, Listing
from capgraph.policy.paths import placements, shown
from capgraph.policy.rules import kind_of
from capgraph.review.diff import fields
from capgraph.review.diff.changes import Change
from capgraph.review.diff.fields import Reading, bans, ceiling, field_changes, grants, guard, harmless, permit
from capgraph.review.diff.rules import list_changes
from capgraph.sandbox.boundary import LISTS, as_rules

_SWITCHES = ("block_reads_outside", "block_writes_outside", "disable_bypass", "never_prompt")

_GENERAL: Mapping[str, Reading | None] = {
    "permissions.default_mode": fields.widens_if(fields.is_looser),
    **{f"permissions.{switch}": guard for switch in _SWITCHES},
    "trust.strict": guard,
    "audit.enabled": guard,
    "flags": grants,
    "gateway": fields.secret_table,
}
_BY_DEPTH = {"allow_read": grants, "deny_read": bans}
_SECTIONS: Mapping[str, tuple[str, Mapping[str, Reading | None]]] = {
    "sandbox": (
        "sandbox",
        {
            **dict.fromkeys(("source", "sources", "enabled", "excluded_commands", *LISTS)),
            **dict.fromkeys(("accept_weaker", "auto_allow", "allow_unsandboxed"), permit),
            **dict.fromkeys(("allow_all_unix_sockets", "allow_local_binding"), permit),
            "strict_allowlist": guard,
            **dict.fromkeys(("allow_unix_sockets", "pass_env"), grants),
            "hidden_env": bans,
        },
    ),
    "roles": (
        "roles",
        {
            "subagent_banned": bans,
            **dict.fromkeys(("background_allowed", "teammate_extra"), grants),
            **dict.fromkeys(("confine_children", "filter_agent_mcp"), guard),
        },
    ),
    "limits": ("limits", dict.fromkeys(Limits.__struct_fields__, ceiling)),
    "search": (
        "tool_search",
        {"source": None, **dict.fromkeys(("mode", "threshold", "dispatch", "announce_tokens", "semantic"), harmless)},
    ),
    "model": ("model", {**dict.fromkeys(("id", "aliases", "abilities"), harmless), "extra_body": fields.secret_table}),
}


def setting_changes(before: Config, after: Config, covering: Covering) -> Iterator[Change]:
    yield from field_changes("", _general(before), _general(after), _GENERAL)
    yield from _directory_changes(before, after)
    yield from _sandbox_changes(before, after, covering)
    for attribute, (section, table) in _SECTIONS.items():
        old, new = (asdict(getattr(config, attribute)) for config in (before, after))
        yield from field_changes(f"{section}.", old, new, table)
    yield from field_changes("programs.", before.programs, after.programs, {})
    yield from hook_changes(before.hooks, after.hooks)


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


def _general(config: Config) -> dict[str, Any]:
    return {
        "permissions.default_mode": config.mode,
        **{f"permissions.{switch}": getattr(config.policy, switch) for switch in _SWITCHES},
        "trust.strict": config.trust.strict,
        "audit.enabled": config.audit,
        "flags": config.flags,
        "gateway": config.gateway,
    }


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
            yield from field_changes("sandbox.", {name: [*map(str, was)]}, {name: [*map(str, now)]}, _BY_DEPTH)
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
