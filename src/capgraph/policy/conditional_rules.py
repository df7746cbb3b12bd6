"""`[[rules]]`: rules that hold only while a condition does.

The conditions are evaluated first. The rules whose conditions hold then join the policy's three lists, and the call is
judged as any other is. So every kind of rule can have a condition, and no judge needs to know.
"""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

from msgspec.structs import replace

from capgraph.core.calls import PreparedCall
from capgraph.core.rules import Reason, Rule
from capgraph.core.tables import UNTRUSTED, ConditionalRule
from capgraph.core.tools import Json, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.expressions import Batch, Bindings, Compiled, Failed, compiled
from capgraph.policy.policy import Policy
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parse import kind_of

_STATIC = frozenset({"principal", "agent"})
"""The variables that keep their values throughout a conversation."""


class _Parsed:
    def __init__(self, conditional: ConditionalRule) -> None:
        self.verdict, self.why = conditional.verdict, conditional.why
        self.when: Compiled | None = None if conditional.when is None else compiled(conditional.when)
        self.uses = self.when.uses if self.when else frozenset()
        rule = replace(conditional.rule, why=conditional.why)
        self.rule = replace(rule, text=f"{rule} when {self.when.text}") if self.when else rule
        self.kind = kind_of(rule)

    def applies(self, bindings: Bindings) -> bool:
        """A condition that fails counts against the call."""
        try:
            return self.when is None or self.when.holds(bindings)
        except Failed:
            return self.verdict != "allow"

    def explained(self, why: str, bindings: Bindings) -> str:
        if self.when:
            try:
                self.when.holds(bindings)
                evidence = self.when.evidence(bindings)
            except Failed as error:
                evidence = f"the condition failed, so it counts as met: {error}"
            why += f", as {evidence}" if evidence else ""
        return f"{why}. {self.why.rstrip('.')}" if self.why else why


class _Index:
    def __init__(self, policy: Policy) -> None:
        self.parsed = [_Parsed(each) for each in policy.rules]
        self._unconditional = policy.replace(rules=())
        self._names = ToolNames(each.rule for each in self.parsed)
        self._by_tool: dict[tuple[str, str | None], tuple[list[_Parsed], Batch]] = {}
        self.with_rules = lru_cache(maxsize=256)(self._with_rules)

    def active(self, tool: ToolInfo, bindings: Bindings) -> tuple[_Parsed, ...]:
        """Rules on paths, hosts and agents bind every tool, as do a bare `Read` and `Edit`."""
        key = (tool.name, tool.server)
        if key not in self._by_tool:
            naming = set(self._names.matching(tool))
            relevant = [each for each in self.parsed if each.rule in naming or _binds_every_tool(each, tool)]
            self._by_tool[key] = relevant, Batch([each.when for each in relevant])
        relevant, batch = self._by_tool[key]
        unmet = batch.unmet(bindings)
        return tuple(each for each in relevant if each.when not in unmet and each.applies(bindings))

    def _with_rules(self, active: tuple[_Parsed, ...]) -> Policy:
        lists = {
            verdict: [each.rule for each in active if each.verdict == verdict] for verdict in ("allow", "ask", "deny")
        }
        return self._unconditional | Policy(allow=lists["allow"], ask=lists["ask"], deny=lists["deny"])


_index = lru_cache(maxsize=64)(_Index)


def _binds_every_tool(parsed: _Parsed, tool: ToolInfo) -> bool:
    if parsed.kind == "whole":  # a rule on a server also holds for its resources and prompts
        is_wide = parsed.rule.tool in ("Read", "Edit") or tool.name in ("Resource", "Prompt")
        return is_wide and "input" not in parsed.uses  # a condition on one tool's input says nothing of another's
    return parsed.kind not in ("command", "parameter")


def bindings_of(arguments: Json, context: AgentContext) -> Bindings:
    return Bindings(arguments, context.principal, context.definition.name, context.facts.labels)


def judged_input(call: PreparedCall) -> Json:
    """The input, with each decimal as a number. Its schema also takes one as text, and models send either."""
    fields = call.tool.spec.input_schema.get("properties")
    numbers = {}
    for name, value in call.arguments.items() if isinstance(fields, dict) else ():
        if isinstance(value, Decimal) or (isinstance(value, str) and fields and _is_decimal(fields.get(name))):
            with suppress(ValueError):
                numbers[name] = float(value)
    return call.arguments | numbers if numbers else call.arguments


def _is_decimal(schema: object) -> bool:
    """A number, or text with a pattern. Free text is no decimal: it may be an id such as `007`."""
    choices = schema.get("anyOf") if isinstance(schema, dict) else None
    kinds = [each for each in choices if isinstance(each, dict)] if isinstance(choices, list) else []
    is_number = any(each.get("type") == "number" for each in kinds) and any("pattern" in each for each in kinds)
    return is_number or any(map(_is_decimal, kinds))


class Conditions:
    """The conditional rules that hold for one call, and the policy that they make."""

    def __init__(self, call: PreparedCall, context: AgentContext) -> None:
        self.policy = context.policy
        self._active: dict[Rule, _Parsed] = {}
        if context.policy.rules:
            index, self._bindings = _index(context.policy), bindings_of(judged_input(call), context)
            active = index.active(call.tool, self._bindings)
            self._active = {each.rule: each for each in active}
            self.policy = index.with_rules(active)

    def asking(self, tool: ToolInfo) -> Rule | None:
        """An ask on the whole tool. The sandbox's auto-allow passes over one in the ask list, and not over this."""
        asks = (
            rule for rule, each in self._active.items() if each.when and (each.verdict, each.kind) == ("ask", "whole")
        )
        return ToolNames(asks).match(tool) if self._active else None

    def explained(self, reason: Reason) -> Reason:
        """With the values that met the condition, and the rule's `why`."""
        parsed = self._active.get(reason.rule) if reason.rule and self._active else None
        return replace(reason, why=parsed.explained(reason.why, self._bindings)) if parsed else reason


def policy_for_visibility(context: AgentContext) -> Policy:
    """With the denies that need neither the input nor the labels. Only those hide a tool, so `tools[]` holds still."""
    if not context.policy.rules:
        return context.policy
    index, bindings = _index(context.policy), bindings_of({}, context)
    static = (each for each in index.parsed if each.verdict == "deny" and each.uses <= _STATIC)
    return index.with_rules(tuple(each for each in static if each.applies(bindings)))


def policy_for_sandbox(context: AgentContext) -> Policy:
    """With the conditional rules on paths and hosts. One that depends on the input restricts, and never grants."""
    policy = context.policy
    if policy.rules:
        index = _index(policy)
        policy = index.with_rules(tuple(_confining(index, bindings_of({}, context))))
    return _without_any_host(policy) if policy.flow.enabled and UNTRUSTED in context.facts.labels else policy


@lru_cache(maxsize=64)
def _without_any_host(policy: Policy) -> Policy:
    """Less `WebFetch(domain:*)`, so that the sandbox's proxy has `[flow]` judge each host that no rule names."""
    any_host = [rule for rule in policy.allowing.of_kind("domain") if not DomainMatcher.of(rule).host.strip("*.")]
    return policy.replace(allow=[rule for rule in policy.allow if rule not in any_host]) if any_host else policy


def _confining(index: _Index, bindings: Bindings) -> Iterator[_Parsed]:
    for each in index.parsed:
        if each.kind in ("read", "edit", "domain") and (
            each.verdict != "allow" if "input" in each.uses else each.applies(bindings)
        ):
            yield each
