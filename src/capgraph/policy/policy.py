"""The rules of every source, as one immutable value."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from msgspec import Struct

from capgraph.core.diagnostics import CapgraphError, suggestion
from capgraph.core.rules import MODES, Mode, Rule, stricter_mode
from capgraph.core.tables import ConditionalRule, FlowSettings, Quota, ToolTraits
from capgraph.core.tools import ToolInfo
from capgraph.policy.expressions import compiled
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import parse_rule, why_not_granting

Rules = Iterable[str | Rule] | str
Table = Mapping[str, Any]
"""A dict with the keys of the TOML table."""
S = TypeVar("S", bound=Struct)

_LISTS = ("allow", "ask", "deny")
_TABLES = ("rules", "quotas", "tools")
_FLAGS = ("block_reads_outside", "block_writes_outside", "disable_bypass", "never_prompt")
_FIELDS = (*_LISTS, *_TABLES, "flow", "mode", *_FLAGS)


class Policy:
    """What is allowed, what needs approval and what is denied. Deny beats ask, and ask beats allow.

    >>> Policy(allow=["Bash(git *)"]) | Policy(deny=["Bash(git push *)"])
    Policy(allow=['Bash(git *)'], deny=['Bash(git push *)'])

    `rules`, `quotas`, `tools` and `flow` take dicts in the shape of the tables of those names in `capgraph.toml`. A
    `when` or an `of` may also be a function, whose parameters are among `input`, `principal`, `agent` and `labels`.
    """

    allow: tuple[Rule, ...]
    ask: tuple[Rule, ...]
    deny: tuple[Rule, ...]
    rules: tuple[ConditionalRule, ...]
    quotas: tuple[Quota, ...]
    tools: tuple[tuple[str, ToolTraits], ...]
    """Each description, with the name or glob of the tools that it is for."""
    flow: FlowSettings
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
        rules: Iterable[Table | ConditionalRule] = (),
        quotas: Iterable[Table | Quota] = (),
        tools: Mapping[str, Table | ToolTraits] | Iterable[tuple[str, ToolTraits]] = (),
        flow: Table | FlowSettings | bool = False,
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
            rules=tuple(map(_conditional, _listed(rules, "rules"))),
            quotas=tuple(map(_quota, _listed(quotas, "quotas"))),
            tools=tuple(
                (described_name(name), traits_from(traits, f"tools[{name!r}]"))
                for name, traits in (tools.items() if isinstance(tools, Mapping) else tools)
            ),
            flow=_record(FlowSettings, {"enabled": flow} if isinstance(flow, bool) else flow, "flow"),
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
    def reads_labels(self) -> bool:
        return any(each.when and "labels" in compiled(each.when).uses for each in self.rules)

    @cached_property
    def uses_history(self) -> bool:
        """Whether a verdict can depend on what the conversation has done so far."""
        return bool(self.reads_labels or self.quotas or self.tools or self.flow.enabled)

    def replace(self, **changes: Any) -> "Policy":
        return Policy(**{name: getattr(self, name) for name in _FIELDS} | changes)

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
        lists = {name: getattr(self, name) + getattr(other, name) for name in (*_LISTS, *_TABLES)}
        flags = {name: getattr(self, name) or getattr(other, name) for name in _FLAGS}
        flow = FlowSettings(
            enabled=self.flow.enabled or other.flow.enabled,
            trusted_destinations=self.flow.trusted_destinations + other.flow.trusted_destinations,
            source=self.flow.source or other.flow.source,
        )
        return Policy(mode=stricter_mode(*modes) if modes else None, flow=flow, **lists, **flags)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Policy cannot be changed; merge it with another: policy | Policy(...)")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Policy) and self._values() == other._values())

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        shown: dict[str, object] = {name: [rule.text for rule in getattr(self, name)] for name in _LISTS}
        shown |= {name: getattr(self, name) for name in (*_TABLES, "mode", *_FLAGS)}
        shown["flow"] = self.flow.enabled and self.flow
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in shown.items() if value)})"

    @cached_property
    def _hash(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in _FIELDS)


def _parsed(rules: Rules) -> tuple[Rule, ...]:
    listed = [rules] if isinstance(rules, str) else rules
    return tuple(rule if isinstance(rule, Rule) else parse_rule(rule) for rule in listed)


def described_name(name: str) -> str:
    """Check a key of `[tools]`, and give the name or glob that it stands for."""
    rule = parse_rule(name)
    if rule.argument is not None:
        raise RuleError(f"{name!r} is a rule, and a description is of a whole tool", f"write {rule.tool}")
    return rule.tool


def traits_from(given: Table | ToolTraits, where: str) -> ToolTraits:
    return _record(ToolTraits, given, where)


def _conditional(given: Table | ConditionalRule) -> ConditionalRule:
    rule = _record(ConditionalRule, given, "rules")
    if rule.when is not None:
        compiled(rule.when)
    return rule


def _quota(given: Table | Quota) -> Quota:
    quota = _record(Quota, given, "quotas")
    if quota.of is not None:
        compiled(quota.of, "amount")
    return quota


def _listed(given: Iterable[Any], where: str) -> Iterable[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise CapgraphError(f"{where} takes a list of dicts. Write {where}=[{{...}}].")
    return given


def _record(cls: type[S], given: object, where: str) -> S:
    """The struct for a table that a program gave as a dict. Tables from files come as structs already."""
    if isinstance(given, cls):
        return given
    keys = [key for key in cls.__struct_fields__ if key not in ("source", "trusted")]
    if not isinstance(given, Mapping):
        raise CapgraphError(f"{where}: {given!r} is not a dict. Its keys are {', '.join(keys)}.")
    try:
        return cls(**{key: _field(key, value, keys) for key, value in given.items() if value is not None})
    except (TypeError, ValueError) as error:
        raise CapgraphError(f"{where}: {error}") from None


def _field(key: str, value: Any, keys: list[str]) -> object:
    if key not in keys:
        raise ValueError(f"unknown key {key!r}; {suggestion(str(key), keys, 'the keys')}")
    if key in (*_LISTS, "tool"):
        return value if isinstance(value, Rule) else parse_rule(value)
    if key in ("enabled", "irreversible") and not isinstance(value, bool):
        raise ValueError(f"`{key}` must be True or False, and not {value!r}")
    if key in ("reads", "writes", "sends_to", "returns", "vouches", "trusted_destinations"):
        words = (value,) if isinstance(value, str) else tuple(value)
        if not all(isinstance(word, str) for word in words):
            raise ValueError(f"`{key}` must be a list of strings")
        return words
    return value
