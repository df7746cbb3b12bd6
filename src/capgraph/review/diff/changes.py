"""The result of a comparison as values, and the changes between two values of a setting, judged by its declaration."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct, json
from msgspec.structs import asdict

from capgraph.config.schema import Schema
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.graph import State
from capgraph.core.keys import Key, Looser, loosens
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Rule

Effect = Literal["widens", "narrows", "neutral"]
"""A change `widens` unless it can be shown to be harmless."""

Kind = Literal["agent", "rule", "setting", "server", "definition", "hook", "file"]


_UNDECLARED = Key("", "changed")


class Change(Struct, frozen=True):
    """One difference in what is configured. With no `before` it is new, and with no `after` it is gone."""

    kind: Kind
    subject: str
    before: str | None
    after: str | None
    effect: Effect
    source: Source | None = None
    """The place in the working tree or, for something removed, in the ref."""
    note: str | None = None
    agent: str | None = None
    """None if the change bears on every agent."""


class ToolChange(Struct, frozen=True):
    """A tool that an agent does not have, for whatever reason, is `removed`."""

    agent: str
    tool: str
    before: State
    after: State
    effect: Effect


class Cost(Struct, frozen=True):
    """Estimated tokens of tool definitions."""

    loaded: int = 0
    deferred: int = 0


class CostChange(Struct, frozen=True):
    agent: str
    before: Cost
    after: Cost


class Diff(Struct, frozen=True):
    ref: str
    commit: str
    tools: tuple[ToolChange, ...]
    settings: tuple[Change, ...]
    costs: tuple[CostChange, ...]
    diagnostics: tuple[Diagnostic, ...]

    @property
    def effects(self) -> set[Effect]:
        return {change.effect for change in self.tools} | {change.effect for change in self.settings}

    @property
    def widens(self) -> bool:
        return "widens" in self.effects


def field_changes(
    prefix: str,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    keys: Mapping[str, Key | None],
    *,
    kind: Kind = "setting",
    source: Source | None = None,
) -> Iterator[Change]:
    """A field whose key is None is skipped. A field that is missing from `keys` widens whenever it changes."""
    for name in dict.fromkeys((*before, *after)):
        old, new, key = before.get(name), after.get(name), keys.get(name, _UNDECLARED)
        if key and old != new:
            yield from (Change(kind, prefix + name, *difference, source) for difference in _differences(key, old, new))


def declared(schema: Schema, *, skip: Iterable[str] = ()) -> dict[str, Key | None]:
    """A schema's declarations, by the name of the attribute that holds each value."""
    return {field.attributes[0]: field.declared for field in schema.fields if field.attributes} | dict.fromkeys(skip)


def masked(value: Any) -> str | None:
    """A diff is posted for all to read, so what looks like a credential is masked."""
    if value is None:
        return None
    safe = Redactor(for_review=True).value(_plain(value))
    return safe if isinstance(safe, str) else json.format(json.encode(safe), indent=0).decode()


def _differences(key: Key, old: Any, new: Any) -> Iterator[tuple[str | None, str | None, Effect]]:
    if key.secret and isinstance(old or new, Mapping):
        old, new = old or {}, new or {}
        for name in sorted({*old, *new}):
            if name not in old or name not in new:
                yield name if name in old else None, name if name in new else None, "widens"
            elif old[name] != new[name]:
                yield name, f"{name}, with another value", "widens"
    elif key.secret:
        yield old and "a value", new and ("another value" if old else "a value"), _effect(key.looser, old, new)
    elif key.looser in ("more", "fewer", "grants") and old is not None and new is not None:
        old, new = ({masked(item) or "": item for item in items} for items in (old, new))
        for text in sorted(new.keys() - old.keys()):
            yield None, text, _effect(key.looser, (), (new[text],))
        for text in sorted(old.keys() - new.keys()):
            yield text, None, _effect(key.looser, (old[text],), ())
    elif _plain(old) != _plain(new):
        yield masked(old), masked(new), _effect(key.looser, old, new)


def _effect(looser: Looser, old: Any, new: Any) -> Effect:
    return "neutral" if looser == "never" else "widens" if loosens(looser, old, new) else "narrows"


def _plain(value: Any) -> Any:
    """A value as a file would give it, without its file and line."""
    if isinstance(value, Rule):
        return value.text
    if isinstance(value, Struct):
        given = ((name, item) for name, item in asdict(value).items() if name != "source" and item not in (None, ()))
        return {name: _plain(item) for name, item in given}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, frozenset | tuple):
        return [_plain(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    return value
