"""The tables of a policy that go beyond its three lists: `[[rules]]`, `[[quotas]]`, `[tools]` and `[flow]`."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Struct

from capgraph.core.diagnostics import Source
from capgraph.core.keys import Key
from capgraph.core.rules import Rule, Verdict

Expression = str | Callable[..., Any]
"""CEL, or in Python a function."""

UNTRUSTED = "untrusted"
"""The label that `[flow]` acts on."""

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


class ConditionalRule(Struct, frozen=True, kw_only=True):
    allow: Annotated[Rule | None, Key("A rule that allows while the condition holds.", read="allow_rule")] = None
    ask: Annotated[Rule | None, Key("A rule that asks while it holds.", read="ask_rule")] = None
    deny: Annotated[Rule | None, Key("A rule that denies while it holds.", read="deny_rule")] = None
    when: Annotated[
        Expression | None, Key("CEL, over `input`, `principal`, `agent` and `labels`.", read="condition")
    ] = None
    why: Annotated[str | None, Key("What to tell whoever is asked or refused.")] = None
    source: Source | None = None

    def __post_init__(self) -> None:
        if [self.allow, self.ask, self.deny].count(None) != 2:
            raise ValueError("a rule needs exactly one of `allow`, `ask` and `deny`")

    @property
    def verdict(self) -> Verdict:
        return "allow" if self.allow else "ask" if self.ask else "deny"

    @property
    def rule(self) -> Rule:
        rule = self.allow or self.ask or self.deny
        assert rule
        return rule

    @property
    def grants(self) -> bool:
        return self.allow is not None


class Quota(Struct, frozen=True, kw_only=True):
    tool: Annotated[Rule, Key("The calls that count: a tool, or any rule.", read="deny_rule")]
    of: Annotated[Expression | None, Key("What each call counts, in CEL. By default 1.", read="amount")] = None
    max: Annotated[float, Key("The most that they may add up to.", read="number_or_zero")]
    per: Annotated[Literal["conversation", "principal"], Key("Whose use is added up.")] = "conversation"
    window: Annotated[str | None, Key("How long a use counts, such as `30m`, `24h` or `7d`. By default for ever.")] = (
        None
    )
    why: Annotated[str | None, Key("What to tell whoever is refused.")] = None
    source: Source | None = None

    def __post_init__(self) -> None:
        if isinstance(self.max, bool) or not isinstance(self.max, int | float) or not 0 <= self.max < float("inf"):
            raise ValueError(f"`max` must be a number, 0 or more, and not {self.max!r}")
        if self.per not in ("conversation", "principal"):
            raise ValueError(f"`per` is conversation or principal, and not {self.per!r}")
        if self.window is not None and not (
            re.fullmatch(r"(?:\d{1,9} ?[smhdw] ?)+", str(self.window)) and self.seconds
        ):
            raise ValueError(f"`window` must be a time such as 30m, 24h or 7d, and not {self.window!r}")

    @property
    def seconds(self) -> int | None:
        parts = re.findall(r"(\d+) ?([a-z])", self.window or "")
        return sum(int(count) * _SECONDS[unit] for count, unit in parts) or None


Words = tuple[str, ...]


class ToolTraits(Struct, frozen=True, kw_only=True):
    """What an MCP or Python tool does. A field of the input is named by its path, such as `message.to`."""

    reads: Annotated[Words, Key("Fields that hold paths which it reads.")] = ()
    writes: Annotated[Words, Key("Fields that hold paths which it writes.")] = ()
    sends_to: Annotated[Words, Key("Fields that name a destination.")] = ()
    returns: Annotated[
        Words | None, Key("The labels that its result puts on the conversation. By default `untrusted`.", replaces=True)
    ] = None
    vouches: Annotated[Words, Key("Fields of its result that no outsider can write, whatever it returns.")] = ()
    irreversible: Annotated[bool | None, Key("Its effect cannot be undone.")] = None
    source: Source | None = None
    trusted: bool = True
    """False for an entry that waits for trust. What it restricts holds, and the tool counts as undescribed."""

    @property
    def grants(self) -> bool:
        """An undescribed tool returns `untrusted` and asks after it, so nearly any description allows more."""
        return bool(self.vouches) or not (self.irreversible and (self.returns is None or UNTRUSTED in self.returns))


class FlowSettings(Struct, frozen=True, kw_only=True):
    enabled: Annotated[bool, Key("After untrusted text, ask before sending data anywhere new.", "off")] = False
    trusted_destinations: Annotated[Words, Key("Addresses and hosts that never ask. Globs count.", "more")] = ()
    source: Source | None = None
