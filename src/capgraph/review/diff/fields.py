"""The changes between two values of one setting, judged by its declaration."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict

from capgraph.config.schema import Schema
from capgraph.core.diagnostics import Source
from capgraph.core.keys import Key, Looser, loosens
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Rule
from capgraph.review.diff.changes import Change, Effect, Kind

_UNDECLARED = Key("", "changed")


def field_changes(
    prefix: str,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    keys: Mapping[str, Key | None],
    *,
    kind: Kind = "setting",
    source: Source | None = None,
) -> Iterator[Change]:
    """None in `keys` passes over a field. One that is not there widens whenever it changes."""
    for name in dict.fromkeys((*before, *after)):
        old, new, key = before.get(name), after.get(name), keys.get(name, _UNDECLARED)
        if key and old != new:
            yield from (Change(kind, prefix + name, *difference, source) for difference in _differences(key, old, new))


def declared(schema: Schema, *, skip: Iterable[str] = ()) -> dict[str, Key | None]:
    """A schema's declarations, by the name of the attribute that holds each value."""
    return {field.attributes[0]: field.declared for field in schema.fields if field.attributes} | dict.fromkeys(skip)


def shown(value: Any) -> str | None:
    """A diff is posted for all to read, so what looks like a credential is masked."""
    if value is None:
        return None
    masked = Redactor(for_review=True).value(_plain(value))
    return masked if isinstance(masked, str) else json.format(json.encode(masked), indent=0).decode()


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
        old, new = ({shown(item) or "": item for item in items} for items in (old, new))
        for text in sorted(new.keys() - old.keys()):
            yield None, text, _effect(key.looser, (), (new[text],))
        for text in sorted(old.keys() - new.keys()):
            yield text, None, _effect(key.looser, (old[text],), ())
    elif _plain(old) != _plain(new):
        yield shown(old), shown(new), _effect(key.looser, old, new)


def _effect(looser: Looser, old: Any, new: Any) -> Effect:
    return "neutral" if looser == "never" else "widens" if loosens(looser, old, new) else "narrows"


def _plain(value: Any) -> Any:
    """A value as a file would give it. Where it stands in that file is no part of it."""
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
