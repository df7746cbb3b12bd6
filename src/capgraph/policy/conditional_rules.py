"""`[[rules]]`: rules that hold only while a condition does.

The conditions are evaluated first. The rules whose conditions hold then join the policy's three lists, and the call is
judged as any other is. So every kind of rule can have a condition, and no judge needs to know.
"""

from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

from msgspec.structs import replace

from capgraph.core.calls import PreparedCall
from capgraph.core.rules import VERDICTS, Reason, Rule
from capgraph.core.tables import UNTRUSTED, ConditionalRule
from capgraph.core.tools import ITEM_TOOLS, Json, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.expressions import Bindings, Compiled, ConditionBatch, Failed, compiled
from capgraph.policy.policy import Policy
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parse import kind_of

_STATIC = frozenset({"principal", "agent"})
"""The variables that keep their values throughout a conversation."""


class Conditions:
    """The conditional rules that hold for one call, and the policy that they make."""

    def __init__(self, call: PreparedCall, context: AgentContext) -> None:
        self.policy = context.policy
        self._active: dict[Rule, _CompiledRule] = {}
        if context.policy.rules:
            index, self._bindings = _compiled_rules(context.policy), bindings_of(context, call)
            active = index.active(call.tool, self._bindings)
            self._active = {each.rule: each for each in active}
            self.policy = index.with_rules(active)

    def asking(self, tool: ToolInfo) -> Rule | None:
        """An ask on the whole tool whose condition holds."""
        asks = [each for each in self._active.values() if each.when and (each.verdict, each.kind) == ("ask", "whole")]
        return ToolNames(each.rule for each in asks).match(tool) if asks else None

    def explained(self, reason: Reason) -> Reason:
        """The reason, with the values that met its rule's condition, and the rule's `why`."""
        conditional = self._active.get(reason.rule) if reason.rule and self._active else None
        return replace(reason, why=conditional.explained(reason.why, self._bindings)) if conditional else reason


def policy_for_visibility(context: AgentContext) -> Policy:
    """The policy that assembly uses. A deny on the input or on labels hides no tool, so `tools[]` holds still."""
    if not context.policy.rules:
        return context.policy
    index, bindings = _compiled_rules(context.policy), bindings_of(context)
    static = (each for each in index.all if each.verdict == "deny" and each.uses <= _STATIC)
    return index.with_rules(tuple(each for each in static if each.applies(bindings)))


def policy_for_sandbox(context: AgentContext) -> Policy:
    """The policy that the sandbox enforces. It sees no input, so a rule that reads the input can only restrict."""
    policy = context.policy
    if policy.rules:
        index, bindings = _compiled_rules(policy), bindings_of(context)
        enforced = (each for each in index.all if each.kind in ("read", "edit", "domain"))
        policy = index.with_rules(tuple(each for each in enforced if each.applies_without_input(bindings)))
    return _without_any_host(policy) if policy.flow.enabled and UNTRUSTED in context.facts.labels else policy


@lru_cache(maxsize=64)
def _without_any_host(policy: Policy) -> Policy:
    """Drop `WebFetch(domain:*)`, so that the sandbox's proxy has `[flow]` judge each host that no rule names."""
    any_host = [rule for rule in policy.allowing.of_kind("domain") if not DomainMatcher.of(rule).host.strip("*.")]
    return policy.replace(allow=[rule for rule in policy.allow if rule not in any_host]) if any_host else policy


class _CompiledRule:
    def __init__(self, conditional: ConditionalRule) -> None:
        self.verdict, self.why = conditional.verdict, conditional.why
        self.when: Compiled | None = None if conditional.when is None else compiled(conditional.when)
        self.uses = self.when.uses if self.when else frozenset()
        rule = replace(conditional.rule, why=conditional.why)
        self.rule = replace(rule, text=f"{rule} when {self.when.text}") if self.when else rule
        self.kind = kind_of(rule)

    def applies(self, bindings: Bindings) -> bool:
        """Fail closed: a condition that cannot be evaluated holds for a deny or an ask, and not for an allow."""
        try:
            return self.when is None or self.when.holds(bindings)
        except Failed:
            return self.verdict != "allow"

    def applies_without_input(self, bindings: Bindings) -> bool:
        return self.verdict != "allow" if "input" in self.uses else self.applies(bindings)

    def explained(self, why: str, bindings: Bindings) -> str:
        if self.when:
            try:
                self.when.holds(bindings)
                evidence = self.when.evidence(bindings)
            except Failed as error:
                evidence = f"the condition failed, so it counts as met: {error}"
            why += f", as {evidence}" if evidence else ""
        return f"{why}. {self.why.rstrip('.')}" if self.why else why


class _CompiledRules:
    """One policy's `[[rules]]`. Each set of active rules has its policy cached, since indexing is slow."""

    def __init__(self, policy: Policy) -> None:
        self.all = [_CompiledRule(each) for each in policy.rules]
        self._unconditional = policy.replace(rules=())
        self._names = ToolNames(each.rule for each in self.all)
        self._by_tool: dict[tuple[str, str | None], tuple[list[_CompiledRule], ConditionBatch]] = {}
        self.with_rules = lru_cache(maxsize=256)(self._with_rules)

    def active(self, tool: ToolInfo, bindings: Bindings) -> tuple[_CompiledRule, ...]:
        """The rules that bear on this tool and whose conditions hold."""
        key = (tool.name, tool.server)
        if key not in self._by_tool:
            naming = set(self._names.matching(tool))
            relevant = [each for each in self.all if each.rule in naming or _binds_every_tool(each, tool)]
            self._by_tool[key] = relevant, ConditionBatch([each.when for each in relevant])
        relevant, batch = self._by_tool[key]
        unmet = batch.unmet(bindings)
        return tuple(each for each in relevant if each.when not in unmet and each.applies(bindings))

    def _with_rules(self, active: tuple[_CompiledRule, ...]) -> Policy:
        deny, ask, allow = ([each.rule for each in active if each.verdict == verdict] for verdict in VERDICTS)
        return self._unconditional | Policy(allow=allow, ask=ask, deny=deny)


_compiled_rules = lru_cache(maxsize=64)(_CompiledRules)


def _binds_every_tool(conditional: _CompiledRule, tool: ToolInfo) -> bool:
    """Whether a rule applies to a tool that it does not name, as those on paths, hosts, agents and resources do."""
    if conditional.kind == "whole":
        is_wide = conditional.rule.tool in ("Read", "Edit") or tool.name in ITEM_TOOLS
        return is_wide and "input" not in conditional.uses  # a condition on one tool's input says nothing of another's
    return conditional.kind not in ("command", "parameter")


def bindings_of(context: AgentContext, call: PreparedCall | None = None) -> Bindings:
    arguments = _with_numbers(call) if call else {}
    return Bindings(arguments, context.principal, context.definition.name, context.facts.labels)


def _with_numbers(call: PreparedCall) -> Json:
    """The input, with each decimal as a number. A decimal's schema also accepts text, and models send either."""
    fields = call.tool.spec.input_schema.get("properties")
    numbers = {}
    for name, value in call.arguments.items() if isinstance(fields, dict) else ():
        if isinstance(value, Decimal) or (isinstance(value, str) and fields and _is_decimal(fields.get(name))):
            with suppress(ValueError):
                numbers[name] = float(value)
    return call.arguments | numbers if numbers else call.arguments


def _is_decimal(schema: object) -> bool:
    """Whether a schema takes a number or patterned text. Free text is no decimal: it may be an id such as `007`."""
    choices = schema.get("anyOf") if isinstance(schema, dict) else None
    kinds = [each for each in choices if isinstance(each, dict)] if isinstance(choices, list) else []
    is_number = any(each.get("type") == "number" for each in kinds) and any("pattern" in each for each in kinds)
    return is_number or any(map(_is_decimal, kinds))
