"""Adding up the settings of all files. A project's value that loosens anything counts only once it is trusted."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from capgraph.config.schema import S, Schema, Setting, build, combined
from capgraph.config.spelling import fold
from capgraph.config.trust import TrustGate
from capgraph.core.diagnostics import Source
from capgraph.core.keys import loosens
from capgraph.core.rules import Rule
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.parse import kind_of, may_open_private_host


class Merged:
    """The settings in force. Add them lowest precedence first."""

    def __init__(self, gate: TrustGate, schema: Schema, subject: str = "") -> None:
        """`subject` is a prefix for the name of each claim, such as `mcp.git.`."""
        self._gate = gate
        self._schema = schema
        self._subject = subject
        self._by_key: dict[str, list[Setting]] = {}

    def add(self, settings: Iterable[Setting], *, trusted: bool = False) -> None:
        for setting in settings:
            if setting.field.declared.sticky and not setting.value:
                continue
            if trusted or not (setting.file.needs_trust and self._loosens(setting)) or self._is_approved(setting):
                self._by_key.setdefault(setting.field.key, []).append(setting)

    def all(self, key: str) -> list[Setting]:
        return self._by_key.get(key, [])

    def get(self, key: str) -> Any:
        return combined(settings) if (settings := self.all(key)) else self._schema[key].default

    def build(self, cls: type[S]) -> S:
        """One of the schema's structs, with the settings that it declares."""
        return build(cls, chain.from_iterable(self.all(field.key) for field in Schema(cls).fields))

    @property
    def sources(self) -> dict[str, Source]:
        """Where each key was last set."""
        return {key: settings[-1].source for key, settings in self._by_key.items()}

    def _loosens(self, setting: Setting) -> bool:
        """Whether a value allows more than the settings merged so far."""
        field = setting.field
        if field.key == "permissions.ask":
            return self._opens_private_host(setting.value)
        if field.declared.looser == "never":
            return False
        old, new = ((), (setting.value,)) if field.each else (self.get(field.key), setting.value)
        return loosens(field.declared.looser, old, new)

    def _opens_private_host(self, ask: Rule) -> bool:
        """Whether the rule is the first to name a host that really is private."""
        if not may_open_private_host(ask):
            return False
        from capgraph.system.addresses import is_private  # socket and ipaddress take 4 ms, and few loads get here

        asked, in_force = DomainMatcher.of(ask), (*self.get("permissions.allow"), *self.get("permissions.ask"))
        named = (DomainMatcher.of(rule) for rule in in_force if kind_of(rule) == "domain")
        return is_private(asked.host) and not any(each.host == asked.host for each in named)

    def _is_approved(self, setting: Setting) -> bool:
        formerly = setting.field.declared.formerly
        key = formerly if formerly and fold(setting.written) == fold(formerly) else setting.field.key
        what = f"{key}.{setting.name}" if setting.name else key
        return self._gate.admits(self._subject + what, setting.node.plain(), setting.source)
