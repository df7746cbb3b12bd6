"""The rules of every source, as one immutable value."""

from collections.abc import Iterable
from functools import cached_property
from typing import NoReturn

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import MODES, Mode, Rule, stricter_mode
from capgraph.core.tools import ToolInfo
from capgraph.policy.lists import RuleList
from capgraph.policy.rules import parse_rule, why_not_granting

Rules = Iterable[str | Rule] | str

_LISTS = ("allow", "ask", "deny")
_FLAGS = ("block_reads_outside", "block_writes_outside", "disable_bypass", "never_prompt")


class Policy:
    """What is allowed, what needs approval and what is denied. Deny beats ask, and ask beats allow.

    >>> Policy(allow=["Bash(git *)"]) | Policy(deny=["Bash(git push *)"])
    Policy(allow=['Bash(git *)'], deny=['Bash(git push *)'])
    """

    allow: tuple[Rule, ...]
    ask: tuple[Rule, ...]
    deny: tuple[Rule, ...]
    mode: Mode | None
    """The mode that a session starts in."""
    block_reads_outside: bool
    """Refuse to read outside the working directories, in every mode."""
    block_writes_outside: bool
    disable_bypass: bool
    """`bypassPermissions` acts as `default`."""
    never_prompt: bool
    """Whatever would ask is denied."""

    def __init__(
        self,
        *,
        allow: Rules = (),
        ask: Rules = (),
        deny: Rules = (),
        mode: Mode | None = None,
        block_reads_outside: bool = False,
        block_writes_outside: bool = False,
        disable_bypass: bool = False,
        never_prompt: bool = False,
    ) -> None:
        if mode is not None and mode not in MODES:
            raise CapgraphError(f"{mode!r} is not a mode; choose from {', '.join(MODES)}")
        vars(self).update(
            allow=_parsed(allow),
            ask=_parsed(ask),
            deny=_parsed(deny),
            mode=mode,
            block_reads_outside=block_reads_outside,
            block_writes_outside=block_writes_outside,
            disable_bypass=disable_bypass,
            never_prompt=never_prompt,
        )

    def hiding(self, tool: ToolInfo) -> Rule | None:
        """The rule that denies every call of the tool, and so keeps it from the model."""
        return self.denying.whole(tool)

    @cached_property
    def allowing(self) -> RuleList:
        return RuleList([rule for rule in self.allow if not why_not_granting(rule)], granting=True)

    @cached_property
    def asking(self) -> RuleList:
        return RuleList(self.ask)

    @cached_property
    def denying(self) -> RuleList:
        return RuleList(self.deny)

    def __or__(self, other: "Policy") -> "Policy":
        """The rules and restrictions of both. Of two modes, the stricter."""
        if not isinstance(other, Policy):
            return NotImplemented
        modes = [mode for mode in (self.mode, other.mode) if mode]
        lists = {name: getattr(self, name) + getattr(other, name) for name in _LISTS}
        flags = {name: getattr(self, name) or getattr(other, name) for name in _FLAGS}
        return Policy(mode=stricter_mode(*modes) if modes else None, **lists, **flags)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Policy cannot be changed; merge it with another: policy | Policy(...)")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Policy) and self._values() == other._values())

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        shown = {name: [rule.text for rule in getattr(self, name)] for name in _LISTS}
        shown |= {name: getattr(self, name) for name in ("mode", *_FLAGS)}
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in shown.items() if value)})"

    @cached_property
    def _hash(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in (*_LISTS, "mode", *_FLAGS))


def _parsed(rules: Rules) -> tuple[Rule, ...]:
    listed = [rules] if isinstance(rules, str) else rules
    return tuple(rule if isinstance(rule, Rule) else parse_rule(rule) for rule in listed)
