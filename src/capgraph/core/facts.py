"""Who an agent works for, and what its conversation has established so far."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.core.tools import Json


class Principal(Struct, frozen=True):
    """The user or tenant that an agent acts for. The name is its identity; rules may also read the rest."""

    name: str
    groups: tuple[str, ...] = ()
    claims: Mapping[str, Any] = field(default_factory=dict)


class Effects(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="effects"):
    """How one finished call changes the facts. Transcripts store these, so fields are only ever added."""

    cwd: str | None = None
    seen: Mapping[str, bytes] | None = None
    todos: tuple[Json, ...] | None = None
    labels: Mapping[str, str] | None = None


class Facts(Struct, frozen=True, kw_only=True):
    """What one agent's calls have established. They change through `after`, so replaying effects restores them.

    `labels`, `quota_use` and `vouched` belong to the whole conversation, and the executor fills them from the store.
    """

    cwd: str | None = None
    """None is the project root."""
    seen: Mapping[str, bytes] = field(default_factory=dict)
    """A digest of each file as it was last read or written, by real path."""
    todos: tuple[Json, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    """Each label, with the call that first brought it. Labels only accumulate."""
    quota_use: Mapping[str, float] = field(default_factory=dict)
    vouched: frozenset[str] = frozenset()
    """Destinations that the user or a trusted tool has named."""

    def as_effects(self) -> Effects:
        """The effects that lead from no facts to these."""
        return Effects(**{name: getattr(self, name) or None for name in Effects.__struct_fields__})

    def after(self, effects: Effects) -> "Facts":
        return replace(
            self,
            cwd=effects.cwd or self.cwd,
            seen={**self.seen, **effects.seen} if effects.seen else self.seen,
            todos=self.todos if effects.todos is None else effects.todos,
            labels={**effects.labels, **self.labels} if effects.labels else self.labels,
        )
