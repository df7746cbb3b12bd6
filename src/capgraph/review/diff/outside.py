"""What a project's files say that takes effect only outside them: on a user's own configuration, or in Claude Code.

The `Config` of a project that is loaded alone shows none of it, so it is compared as it is written.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from capgraph.config.fields import Setting
from capgraph.config.files import Place
from capgraph.config.hooks import Event
from capgraph.config.load import Config
from capgraph.config.merge import Merged
from capgraph.config.scopes import Scopes
from capgraph.config.spelling import fold
from capgraph.config.trust import TrustGate
from capgraph.review.diff import fields
from capgraph.review.diff.changes import Change
from capgraph.review.diff.fields import Difference, Reading, field_changes


def _switched_off(old: bool | None, new: bool | None) -> Iterator[Difference]:
    """Off is the default, but to say so overrides a user who has it on."""
    if old is None and new is False:
        yield None, "false", "widens"


def _former_entries(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Difference]:
    """A new one is reported among the servers."""
    return fields.secret_table(old, {name: entry for name, entry in new.items() if name in old})


_FOR_USERS: Mapping[str, Reading] = {
    "disable_all_hooks": fields.permit,
    "sandbox.enabled": _switched_off,
    "allowed_mcp_servers": fields.allowlist,
    "denied_mcp_servers": fields.bans,
    "disabled_mcp_servers": fields.bans,
    "amended servers": _former_entries,
}
_FOR_OTHER_PRODUCTS: Mapping[str, Reading] = {"bypassPermissions": fields.grants, "hooks": fields.secret_table}


def read_outside(config: Config) -> dict[str, Any]:
    """A value for each name in the tables above. The files that `config` came from must still be there."""
    root = config.workspace.root
    scopes = Scopes(Place(root, config.workspace.home))
    scopes.read_project(upwards=False)
    settings = Merged(TrustGate(root, None), {})
    settings.add(scopes.settings, trusted=True)
    defined = {entry.name for entry in scopes.servers if not entry.amends}
    allowed = settings.all("allowed_mcp_servers")
    bypassing = (found.source for found in config.diagnostics if "`bypassPermissions`" in found.message)
    our_events = set(map(fold, get_args(Event)))
    other_hooks = (hook for hook in settings.all("hooks") if fold(hook.name) not in our_events)
    return {
        "disable_all_hooks": settings.get("disable_all_hooks", False),
        "sandbox.enabled": settings.get("sandbox.enabled"),
        "allowed_mcp_servers": _patterns(allowed) if allowed else None,
        "denied_mcp_servers": _patterns(settings.all("denied_mcp_servers")),
        "disabled_mcp_servers": set(settings.get("disabled_mcp_servers", ())) - defined,
        "amended servers": {entry.name: entry.node.plain() for entry in scopes.servers if entry.name not in defined},
        "bypassPermissions": {f"in {source.file}" for source in bypassing if source},
        "hooks": {f"{hook.name} in {hook.source.file}": hook.node.plain() for hook in other_hooks},
    }


def outside_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Change]:
    for table, note in (
        (_FOR_USERS, "it bears on each user's own configuration"),
        (_FOR_OTHER_PRODUCTS, "capgraph ignores it, but other products may not"),
    ):
        old, new = ({name: side.get(name) for name in table} for side in (before, after))
        yield from (replace(change, note=note) for change in field_changes("", old, new, table))


def _patterns(settings: Sequence[Setting]) -> frozenset[str]:
    return frozenset(" ".join((each.kind, *each.words)) for setting in settings for each in setting.value)
