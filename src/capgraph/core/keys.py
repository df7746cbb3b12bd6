"""How a setting is declared.

A setting is one field of a frozen struct: its type says how it is read, its default is the struct's, and a `Key` says
the rest.

    max_body: Annotated[int, Key("Bytes in one request.", looser="higher")] = 4 * 2**20

The loader, trust, `diff`, the gateway's reload and the reference page all read that declaration.

    a struct with a default     a table, such as [sandbox], whose fields are settings too
    tuple[X, ...]               a list to which every file adds
    Mapping[str, X]             a table of names, merged by name
    frozenset[str]              a set of names, which the highest file replaces
    a struct in one of those    a record, read whole: `[[quotas]]`, or `[gateway.tokens.NAME]`

A record's fields without a default are required. A field `source` is given its file and line, and a `ValueError` from
its `__post_init__` is reported there.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from capgraph.core.rules import is_looser

Looser = Literal["never", "on", "off", "higher", "more", "fewer", "mode", "changed", "grants"]
"""Which change to a setting lets an agent do more. `diff` reports such a change as widening.

In a project's file the change waits for trust, unless it is to a key of an agent (see `capgraph.config`).

`on` and `off` are for switches, `higher` for limits, and `more` and `fewer` for lists. `changed` is for what cannot be
ranked. `grants` is for a list of records that may each allow or restrict, and say which by a `grants` property.
"""


class Key(Struct, frozen=True):
    """All that a declaration says beyond the field's type and default."""

    help: str
    looser: Looser = "never"
    name: str = ""
    """The key in a file, where that is not the field's name."""
    also: str = ""
    """Aliases, as full paths separated by spaces. Case, `_` and `-` never matter."""
    formerly: str = ""
    """The setting's path in an earlier release. That path is still read, and trust given under it still holds."""
    read: str | Callable[..., Any] | None = None
    """The reader of one value, where the type does not say: a function, or the name of one in `config.readers`."""
    replaces: bool = False
    """The highest file's list or table replaces the others'."""
    strict: bool | None = None
    """Whether a bad value is an error or a warning. By default, an error if ignoring it could lose a restriction.
    On a table, True makes every fault inside the table an error, an unknown key included."""
    sticky: bool = False
    """Once any file turns the setting on, no other file can turn it off."""
    managed_only: bool = False
    restart: bool = False
    """The gateway reads the setting only at start-up, and warns when a reload finds it changed."""
    secret: bool = False
    """`diff` reports a change without showing the value."""


def loosens(looser: Looser, old: Any, new: Any) -> bool:
    """Whether a setting that goes from `old` to `new` allows more. None is no limit, or no list."""
    match looser:
        case "never":
            return False
        case "on":
            return bool(new) and not old
        case "off":
            return bool(old) and not new
        case "higher":
            return old is not None and (new is None or new > old)
        case "more":
            return old is not None and (new is None or any(item not in old for item in new))
        case "fewer":
            return loosens("more", new, old)
        case "mode":
            return is_looser(old or "default", new or "default")
        case "changed":
            return bool(old != new)
        case "grants":
            added, removed = [item for item in new if item not in old], [item for item in old if item not in new]
            return any(item.grants for item in added) or not all(item.grants for item in removed)
