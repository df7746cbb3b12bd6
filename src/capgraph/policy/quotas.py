"""`[[quotas]]`: what a call counts against each quota. The executor reserves that in the store before the call runs."""

import math
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct

from capgraph.core.actions import Action, Connects, Reads, Runs, Unknown, Writes
from capgraph.core.calls import PreparedCall
from capgraph.core.rules import Reason, Rule
from capgraph.core.tables import Quota
from capgraph.core.text import elided
from capgraph.core.workspace import Workspace
from capgraph.policy.conditional_rules import bindings_of
from capgraph.policy.context import AgentContext
from capgraph.policy.expressions import Failed, compiled
from capgraph.policy.rules.index import RuleList


class QuotaUse(Struct, frozen=True):
    quota: Quota
    amount: Decimal

    @property
    def key(self) -> str:
        return key_of(self.quota)

    def refusal(self, action: str, left: Decimal) -> Reason:
        return _refusal(self.quota, action, f"this call counts {_figure(self.amount)}, and {_figure(left)} is left")


def key_of(quota: Quota) -> str:
    """The key that a quota's use is stored under. It leaves out `max`, so that changing a limit forgets nothing."""
    code = getattr(quota.of, "__code__", None)
    counted = quota.of if isinstance(quota.of, str) else code.co_qualname if code else ""
    if code and code.co_name == "<lambda>":
        counted += f":{code.co_firstlineno}"
    return f"{quota.per}|{quota.tool}|{''.join(counted.split())}|{quota.seconds or ''}"


def uses_of(call: PreparedCall, context: AgentContext) -> list[QuotaUse]:
    """What to reserve for a call that `judge_quotas` allowed. If quotas share a key, use the lowest `max`."""
    uses = (use for use in _uses(call, context) if isinstance(use, QuotaUse))
    return list({use.key: use for use in sorted(uses, key=lambda use: -use.quota.max)}.values())


def judge_quotas(call: PreparedCall, context: AgentContext) -> Iterator[Reason]:
    for use in _uses(call, context):
        if isinstance(use, Reason):
            yield use
            continue
        left = max(Decimal(str(use.quota.max)) - Decimal(str(context.facts.quota_use.get(use.key, 0))), Decimal(0))
        if use.amount > left:
            yield use.refusal(call.tool.readable_name, left)


def _uses(call: PreparedCall, context: AgentContext) -> Iterator[QuotaUse | Reason]:
    """The call's use of each quota that it meets, or a reason to deny where the amount cannot be counted."""
    for quota in context.policy.quotas:
        rules = _list_of(quota.tool)
        if broken := rules.broken(call.tool):
            yield _refusal(quota, call.tool.readable_name, "it can never match: {}; {}".format(*broken[1]))
        elif count := _count(rules, call, context.workspace):
            try:
                yield QuotaUse(quota, Decimal(count) if quota.of is None else _amount(quota, call, context))
            except Failed as error:
                yield _refusal(quota, call.tool.readable_name, f"this call cannot be counted: {error}")


def _amount(quota: Quota, call: PreparedCall, context: AgentContext) -> Decimal:
    assert quota.of is not None
    value = compiled(quota.of, "amount").value(bindings_of(context, call))
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not 0 <= value < math.inf:
        raise Failed(f"the amount is {elided(repr(value), 60)}, and must be a number, 0 or more")
    return Decimal(str(value))


@lru_cache(maxsize=1024)
def _list_of(rule: Rule) -> RuleList:
    return RuleList([rule])


def _count(rules: RuleList, call: PreparedCall, workspace: Workspace) -> int:
    """How many times the call meets the rule, which is read as a deny is. Each command or file counts."""
    if rules.call(call.tool, call.arguments):
        return 1
    return sum(bool(_matching(rules, action, workspace)) for action in call.actions)


def _matching(rules: RuleList, action: Action, workspace: Workspace) -> object:
    match action:
        case Runs():
            return rules.command(action) or rules.commands(action.shell).might_catch(action)
        case Unknown(kind="run"):
            return rules.of_kind("command")
        case Reads():
            return rules.paths("read", workspace).match(action.path)
        case Writes():
            return rules.paths("edit", workspace).match(action.path) or (not action.guess and rules.every_path("edit"))
        case Connects():
            return rules.domains.match(action.host, action.port)
    return rules.match(action)


def limit_of(quota: Quota) -> str:
    calls = "call" if quota.max == 1 else "calls"
    counted = calls if quota.of is None else f"of {compiled(quota.of, 'amount').text}"
    return f"{_figure(quota.max)} {counted} per {quota.per}" + (f" in {quota.window}" if quota.window else "")


def _refusal(quota: Quota, action: str, why: str) -> Reason:
    note = f". {quota.why.rstrip('.')}" if quota.why else ""
    rule = Rule(f"quota on {quota.tool}", quota.tool.tool, quota.tool.argument, quota.source)
    return Reason(action, "deny", f"the {rule} is {limit_of(quota)}; {why}{note}", rule)


def _figure(number: float | Decimal) -> str:
    figure = Decimal(str(number)).normalize()
    return format(figure, "f" if abs(figure.adjusted()) < 20 else ".3g")
