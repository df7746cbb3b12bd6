"""Adding up the settings of all files, short of those that wait for trust."""

from collections.abc import Iterable
from typing import Any

from capgraph.config.schema import S, Schema, Setting, build, combined
from capgraph.config.spelling import fold
from capgraph.config.trust import TrustGate
from capgraph.core.diagnostics import Source
from capgraph.core.rules import Rule
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.parse import kind_of


class Merged:
    """The settings in force, added lowest precedence first."""

    def __init__(self, gate: TrustGate, schema: Schema, subject: str = "") -> None:
        self._gate = gate
        self._schema = schema
        self._subject = subject
        self._by_key: dict[str, list[Setting]] = {}

    def add(self, settings: Iterable[Setting], *, trusted: bool = False) -> None:
        for setting in settings:
            if setting.field.declared.sticky and not setting.value:
                continue
            if trusted or not self._needs_trust(setting) or self._admitted(setting):
                self._by_key.setdefault(setting.field.key, []).append(setting)

    def all(self, key: str) -> list[Setting]:
        return self._by_key.get(key, [])

    def get(self, key: str) -> Any:
        return combined(settings) if (settings := self.all(key)) else self._schema[key].default

    def build(self, cls: type[S]) -> S:
        """The struct that these settings were declared in."""
        fields = (settings[0].field for settings in self._by_key.values())
        own = (field for field in fields if field.attributes[:1] and field.attributes[0] in cls.__struct_fields__)
        return build(cls, ((field, self.get(field.key)) for field in own))

    @property
    def sources(self) -> dict[str, Source]:
        return {key: settings[-1].source for key, settings in self._by_key.items()}

    def _needs_trust(self, setting: Setting) -> bool:
        field = setting.field
        if not setting.file.needs_trust or field.declared.looser == "never":
            return False
        if field.key == "permissions.ask":
            return self._opens_private_host(setting.value)
        return field.loosened_by(setting.value, None if field.each else self.get(field.key))

    def _opens_private_host(self, ask: Rule) -> bool:
        """A private host is denied until a rule names it, so an ask rule on one loosens the policy."""
        if kind_of(ask) != "domain" or not (asked := DomainMatcher.of(ask)).may_be_private:
            return False
        from capgraph.system.addresses import is_private  # it imports socket, which most loads never need

        in_force = (*self.get("permissions.allow"), *self.get("permissions.ask"))
        named = (DomainMatcher.of(rule) for rule in in_force if kind_of(rule) == "domain")
        return is_private(asked.host) and not any(each.host == asked.host for each in named)

    def _admitted(self, setting: Setting) -> bool:
        formerly = setting.field.declared.formerly
        key = formerly if formerly and fold(setting.written) == fold(formerly) else setting.field.key
        what = f"{key}.{setting.name}" if setting.name else key
        return self._gate.admits(self._subject + what, setting.node.plain(), setting.source)
