"""Project settings that take effect only when combined with a user's configuration, or only in Claude Code.

`diff` loads a project alone, so its `Config` does not show these settings. They are compared as written.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from capgraph.config.hooks import EVENTS
from capgraph.config.load import Config
from capgraph.config.merge import Merged
from capgraph.config.scopes import Scopes
from capgraph.config.servers import ServerPattern
from capgraph.config.settings_file import CAPGRAPH
from capgraph.config.spelling import fold
from capgraph.config.trust import TrustGate
from capgraph.core.keys import Key
from capgraph.review.diff.changes import Change, field_changes

_NAMES_ONLY = Key("", "changed", secret=True)
_FOR_USERS = {
    **{
        key: CAPGRAPH[key].declared
        for key in ("disable_all_hooks", "allowed_mcp_servers", "denied_mcp_servers", "disabled_mcp_servers")
    },
    "amended servers": _NAMES_ONLY,
}
_FOR_OTHER_PRODUCTS = {"bypassPermissions": Key("", "more"), "hooks": _NAMES_ONLY}


def read_outside(config: Config, scopes: Scopes) -> dict[str, Any]:
    """A value for each name in the tables above. `scopes` is what `config` was made from."""
    settings = Merged(TrustGate(config.workspace.root, None), CAPGRAPH)
    settings.add(scopes.settings, trusted=True)
    defined = {entry.name for entry in scopes.servers if not entry.amends}
    allowed = settings.all("allowed_mcp_servers")
    bypassing = (found.source for found in config.diagnostics if "`bypassPermissions`" in found.message)
    other_hooks = (
        hook for hook in settings.all("hooks") if fold(hook.name) not in EVENTS or "capgraph" in str(hook.node.plain())
    )
    return {
        "disable_all_hooks": settings.get("disable_all_hooks"),
        "sandbox.enabled": settings.get("sandbox.enabled") if settings.all("sandbox.enabled") else None,
        "allowed_mcp_servers": _patterns(each for setting in allowed for each in setting.value) if allowed else None,
        "denied_mcp_servers": _patterns(settings.get("denied_mcp_servers")),
        "disabled_mcp_servers": set(settings.get("disabled_mcp_servers")) - defined,
        "amended servers": {entry.name: entry.node.plain() for entry in scopes.servers if entry.name not in defined},
        "bypassPermissions": {f"in {source.file}" for source in bypassing if source},
        "hooks": {f"{hook.name} in {hook.source.file}": hook.node.plain() for hook in other_hooks},
    }


def outside_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Change]:
    for_users = "it bears on each user's own configuration"
    if before.get("sandbox.enabled") is None and after.get("sandbox.enabled") is False:  # it overrides a user's `true`
        yield Change("setting", "sandbox.enabled", None, "false", "widens", note=for_users)
    # A new entry is reported among the servers.
    former, amended = (side.get("amended servers", {}) for side in (before, after))
    after = {**after, "amended servers": {name: entry for name, entry in amended.items() if name in former}}
    for table, note in (
        (_FOR_USERS, for_users),
        (_FOR_OTHER_PRODUCTS, "capgraph ignores it, but other products may not"),
    ):
        old, new = ({name: side.get(name) for name in table} for side in (before, after))
        yield from (replace(change, note=note) for change in field_changes("", old, new, table))


def _patterns(patterns: Iterable[ServerPattern]) -> frozenset[str]:
    return frozenset(" ".join((each.kind, *each.words)) for each in patterns)
