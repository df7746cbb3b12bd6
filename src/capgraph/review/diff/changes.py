"""The result of a comparison, as values."""

from typing import Literal

from msgspec import Struct

from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.graph import State

Effect = Literal["widens", "narrows", "neutral"]
"""What cannot be shown to be harmless `widens`."""

Kind = Literal["agent", "rule", "setting", "server", "definition", "hook", "file"]


class Change(Struct, frozen=True):
    """One difference in what is configured. With no `before` it is new, and with no `after` it is gone."""

    kind: Kind
    subject: str
    before: str | None
    after: str | None
    effect: Effect
    source: Source | None = None
    """In the working tree, or for what is gone, in the ref."""
    note: str | None = None
    agent: str | None = None
    """None is every agent."""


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
