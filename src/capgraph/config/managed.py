"""Locks: the settings by which an administrator, or strict trust, restricts what the other scopes may set."""

from typing import get_args

from capgraph.config.agents import AgentDraft
from capgraph.config.merge import Merged
from capgraph.config.schema import Setting
from capgraph.config.scopes import Scopes
from capgraph.config.servers import Ban
from capgraph.core.diagnostics import Scope
from capgraph.policy.rules.parse import kind_of

_ASK_ADMINISTRATOR = "ask your administrator to provide it"
_CUSTOMIZATION = "strictPluginOnlyCustomization"


class Locks:
    """The locks in force. Each attribute holds the reason to show when it blocks something, or None if unlocked."""

    def __init__(self, scopes: Scopes) -> None:
        self._set = {setting.field.key: setting for setting in scopes.settings if setting.value}
        self._noted: set[tuple[str, str]] = set()
        self.rules = self._lock("managed_rules_only")
        self._domains = self._lock("managed_domains_only")
        self._hooks = self._lock("managed_hooks_only") or self._customization("hooks")
        self._agents = self._customization("agents")
        only_managed = self._customization("mcp")
        if scopes.managed_servers:
            only_managed = f"managed settings list the only servers ({scopes.managed_servers.at(None)})"
        self.servers = Ban(only_managed, _ASK_ADMINISTRATOR) if only_managed else None
        """If set, only managed session servers may start."""
        strict = self._set.get("trust.strict") or self._set.get(_CUSTOMIZATION)
        self.agent_servers = only_managed or (f"strict trust is on ({strict.source})" if strict else None)
        """If set, the reason why only managed agents may define servers."""

    def admits(self, setting: Setting) -> bool:
        """Whether no lock drops this setting. Deny and ask rules always pass, since a lock must never allow more."""
        key = setting.field.key
        reason = self._lock_on(setting)
        if not reason or setting.file.scope == "managed":
            return True
        if (key, setting.file.path) not in self._noted:
            self._noted.add((key, setting.file.path))
            setting.file.report("note", f"`{key}` is ignored here: {reason}", setting.node.line, _ASK_ADMINISTRATOR)
        return False

    def admits_agent(self, draft: AgentDraft) -> bool:
        if not self._agents or draft.file.scope == "managed":
            return True
        message = f"agent `{draft.name}` is not loaded: {self._agents}"
        draft.file.report("warning", message, draft.table.line, _ASK_ADMINISTRATOR)
        return False

    def hook_scopes(self, settings: Merged) -> frozenset[str]:
        """The scopes whose hooks run. Only managed settings can switch managed hooks off."""
        if settings.get("disable_all_hooks"):
            return frozenset(() if settings.all("disable_all_hooks")[-1].file.scope == "managed" else {"managed"})
        return frozenset({"managed"} if self._hooks else get_args(Scope))

    def _lock_on(self, setting: Setting) -> str | None:
        match setting.field.key:
            case "permissions.allow" if self._domains and kind_of(setting.value) == "domain":
                return self.rules or self._domains
            case "rules" if setting.value.grants:
                return self.rules or (self._domains if kind_of(setting.value.rule) == "domain" else None)
            case "permissions.allow" | "flow.trusted_destinations":
                return self.rules
            case "sandbox.allowed_domains":
                return self._domains
            case "sandbox.allow_read":
                return self._lock("managed_read_paths_only")
            case "hooks":
                return self._hooks
        return None

    def _lock(self, key: str) -> str | None:
        return f"managed settings admit only their own ({self._set[key].source})" if key in self._set else None

    def _customization(self, kind: str) -> str | None:
        locked = self._set.get(_CUSTOMIZATION)
        return self._lock(_CUSTOMIZATION) if locked and kind in locked.value else None
