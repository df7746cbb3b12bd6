"""Comparing two values field by field, with a table that says which way each field loosens."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from msgspec import json

from capgraph.core.diagnostics import Source
from capgraph.core.rules import MODES, Mode
from capgraph.executor.secrets import Masker
from capgraph.review.diff.changes import Change, Effect, Kind

Difference = tuple[str | None, str | None, Effect]
Reading = Callable[[Any, Any], Iterator[Difference]]
"""Tells what it means that a field went from one value to another."""


def field_changes(
    prefix: str,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    table: Mapping[str, Reading | None],
    *,
    kind: Kind = "setting",
    source: Source | None = None,
) -> Iterator[Change]:
    """None in the table passes over a field. One that the table lacks widens whenever it changes."""
    for name in dict.fromkeys((*before, *after)):
        old, new, reading = before.get(name), after.get(name), table.get(name, risky)
        if reading and old != new:
            yield from (Change(kind, prefix + name, *difference, source) for difference in reading(old, new))


def shown(value: Any) -> str | None:
    """A diff is posted for all to read, so what looks like a credential is masked."""
    if value is None:
        return None
    masked = Masker().mask(sorted(value) if isinstance(value, frozenset) else value)
    return masked if isinstance(masked, str) else json.format(json.encode(masked), indent=0).decode()


def judged(effect: Callable[[Any, Any], Effect]) -> Reading:
    def reading(old: Any, new: Any) -> Iterator[Difference]:
        yield shown(old), shown(new), effect(old, new)

    return reading


def widens_if(test: Callable[[Any, Any], object]) -> Reading:
    return judged(lambda old, new: "widens" if test(old, new) else "narrows")


def listed(added: Effect, removed: Effect) -> Reading:
    def reading(old: Collection[str], new: Collection[str]) -> Iterator[Difference]:
        yield from ((None, item, added) for item in sorted(set(new) - set(old)))
        yield from ((item, None, removed) for item in sorted(set(old) - set(new)))

    return reading


def secret_table(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> Iterator[Difference]:
    """The names that changed, and never a value."""
    old, new = old or {}, new or {}
    for name in sorted({*old, *new}):
        if name not in old or name not in new:
            yield name if name in old else None, name if name in new else None, "widens"
        elif old[name] != new[name]:
            yield name, f"{name}, with another value", "widens"


def is_looser(old: Mode, new: Mode) -> bool:
    """Plan mode is the stricter on writes, but it asks about reads that dontAsk refuses."""
    return MODES.index(new) > MODES.index(old) or (old, new) == ("dontAsk", "plan")


risky = judged(lambda old, new: "widens")
harmless = judged(lambda old, new: "neutral")
permit = widens_if(lambda old, new: new)
"""A switch that allows more when it is on."""
guard = widens_if(lambda old, new: old)
"""A switch that allows less when it is on."""
ceiling = widens_if(lambda old, new: new is None or (old is not None and new > old))
allowlist = widens_if(lambda old, new: new is None or (old is not None and not new <= old))
"""A set outside which nothing is allowed. None allows everything."""
grants = listed("widens", "narrows")
bans = listed("narrows", "widens")
