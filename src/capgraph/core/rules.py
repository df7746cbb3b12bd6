"""Permission rules, modes and decisions, as values. `capgraph.policy` parses and applies them."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from msgspec import Struct

from capgraph.core.diagnostics import Source

Verdict = Literal["allow", "ask", "deny"]
Mode = Literal["plan", "dontAsk", "default", "acceptEdits", "bypassPermissions"]

MODES: tuple[Mode, ...] = get_args(Mode)
"""Strictest first."""

VERDICTS: tuple[Verdict, ...] = ("deny", "ask", "allow")
"""Strictest first."""


def stricter_mode(*modes: Mode) -> Mode:
    return min(modes, key=MODES.index)


def is_looser(old: Mode, new: Mode) -> bool:
    """Whether `new` lets any call get further than `old`. Plan mode asks about some calls that dontAsk refuses."""
    return MODES.index(new) > MODES.index(old) or (old, new) == ("dontAsk", "plan")


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=VERDICTS.index, default="allow")


class Rule(Struct, frozen=True):
    """`Tool` or `Tool(argument)`, from a permission list or from an agent's tool lists."""

    text: str
    """As its author wrote it."""
    tool: str
    """A name, a server (`mcp__git`) or a glob."""
    argument: str | None = None
    """None when the rule covers every call, as `Bash` and `Bash(*)` do."""
    source: Source | None = None
    base: str | None = None
    """The folder that a `/path` argument is anchored at. None is the project root."""
    why: str | None = None
    """The author's explanation, from `why` in `[[rules]]`."""

    def __str__(self) -> str:
        return self.text


class Reason(Struct, frozen=True):
    """The verdict on one part of a call."""

    action: str
    verdict: Verdict
    why: str
    rule: Rule | None = None
    mandatory: bool = False
    """An ask that only an approver can answer: no allow rule or hook does."""

    @property
    def source(self) -> Source | None:
        return self.rule.source if self.rule else None

    @property
    def cited(self) -> str:
        """`why`, with the file and line of its rule."""
        return f"{self.why} ({self.source})" if self.source else self.why

    def as_json(self) -> dict[str, str | None]:
        rule, source = self.rule.text if self.rule else None, str(self.source) if self.source else None
        return {"action": self.action, "verdict": self.verdict, "rule": rule, "source": source, "why": self.why}


class Decision(Struct, frozen=True):
    """The verdict on a call, which is the strictest among its reasons."""

    verdict: Verdict
    reasons: tuple[Reason, ...] = ()
    fault: bool = False
    """The call is denied because it could not be judged: its input is invalid, or something failed."""

    @property
    def deciding(self) -> tuple[Reason, ...]:
        """The reasons that the verdict is due to."""
        return tuple(reason for reason in self.reasons if reason.verdict == self.verdict)

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "reasons": [reason.as_json() for reason in self.reasons]}

    def __str__(self) -> str:
        return f"{self.verdict}: " + "; ".join(f"{reason.action}: {reason.cited}" for reason in self.deciding)
