"""Adding up the settings of all files, short of those that wait for trust."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from capgraph.config.fields import Setting
from capgraph.config.trust import TrustGate
from capgraph.core.diagnostics import Source


class Merged:
    """Settings given lowest precedence first. The last scalar wins, lists add up, and tables merge by key."""

    def __init__(self, gate: TrustGate, defaults: Mapping[str, Any], subject: str = "") -> None:
        self._gate = gate
        self._defaults = defaults
        self._subject = subject
        self._by_key: dict[str, list[Setting]] = defaultdict(list)

    def add(self, settings: Iterable[Setting], *, trusted: bool = False) -> None:
        for setting in settings:
            if setting.field.sticky and not setting.value:
                continue
            if trusted or not self._loosens(setting) or self._admitted(setting):
                self._by_key[setting.field.key].append(setting)

    def all(self, key: str) -> list[Setting]:
        return self._by_key.get(key, [])

    def get(self, key: str, default: Any = None) -> Any:
        settings = self.all(key)
        if not settings:
            return self._defaults.get(key, default)
        if settings[0].field.each == "item":
            return tuple(setting.value for setting in settings)
        if settings[0].field.each == "entry":
            return {setting.name: setting.value for setting in settings}
        return settings[-1].value

    def section(self, name: str) -> dict[str, Any]:
        """The values that were given under `name`, by their keys within it. No name means the keys without a dot."""
        paths = ((key, *key.rpartition(".")) for key in self._by_key)
        return {last: self.get(key) for key, section, _, last in paths if section == name}

    def source(self, key: str) -> Source | None:
        return settings[-1].source if (settings := self.all(key)) else None

    def _loosens(self, setting: Setting) -> bool:
        field = setting.field
        if not (field.loosens and setting.file.needs_trust):
            return False
        return field.loosens(setting.value, None if field.each else self.get(field.key))

    def _admitted(self, setting: Setting) -> bool:
        key = f"{setting.field.key}.{setting.name}" if setting.name else setting.field.key
        return self._gate.admits(self._subject + key, setting.node.plain(), setting.source)
