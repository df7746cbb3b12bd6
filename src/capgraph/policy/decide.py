"""May this exact call happen? The call and each of its actions get a reason, and the strictest is the verdict."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from capgraph.core import actions
from capgraph.core.actions import Action
from capgraph.core.calls import PreparedCall
from capgraph.core.rules import Decision, Reason, Rule, strictest
from capgraph.policy.context import AgentContext
from capgraph.policy.flow import judge_flow
from capgraph.policy.judges import commands, files, services
from capgraph.policy.judges.steps import CallCheck, Steps
from capgraph.policy.policy import Policy
from capgraph.policy.protections import BUILT_IN
from capgraph.policy.quotas import judge_quotas
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import MATCHERS, parse_rule
from capgraph.policy.traits import declared_paths, guessed_paths, misdescribed

_JUDGES: dict[type[Action], Callable[[CallCheck, Any], Reason | None]] = {
    actions.Runs: commands.judge_run,
    actions.Unknown: commands.judge_unknown,
    actions.ReadsVariable: commands.judge_variable,
    actions.Sandboxed: commands.judge_openings,
    actions.LeavesSandbox: commands.judge_leaving,
    actions.Reads: files.judge_read,
    actions.Writes: files.judge_write,
    actions.ReadsCommitted: files.judge_committed,
    actions.Connects: services.judge_connect,
    actions.Fetches: services.judge_fetch,
    actions.Spawns: services.judge_spawn,
}

_MOST_SUGGESTED = 8
"""Nobody reads a longer list of rules before saying yes to it."""


def decide(call: PreparedCall, context: AgentContext) -> Decision:
    """Apply the rules, the hooks' answers and the mode. Never raises: an error while deciding is a deny."""
    try:
        check = CallCheck(call, context)
        decision = _judge_late(check, call.late) if call.late else _with_hooks(call, apply_rules(check))
        if context.policy.rules:
            decision = replace(decision, reasons=tuple(map(check.conditions.explained, decision.reasons)))
    except Exception as error:
        return undecided(call.tool.name, error)
    if decision.verdict == "ask" and (why := why_nobody_is_asked(context)):
        return answered(decision, allowed=False, why=why)
    return decision


def apply_rules(check: CallCheck) -> Decision:
    """The decision of the rules alone. It may be "ask" even where prompts are off."""
    call, context, policy, tool = check.call, check.context, check.policy, check.tool
    whole = _judge_whole_call(check)
    if whole and whole.verdict == "deny":
        return Decision("deny", (whole,))
    declared = declared_paths(call, context) if policy.tools or tool.traits else ()
    reasons = [whole]
    for action in (*call.actions, *declared, *guessed_paths(call, context)):
        reasons.append(_JUDGES.get(type(action), services.judge_by_rules)(check, action))
    if policy.uses_history:
        reasons += (*judge_quotas(call, context), *judge_flow(call, context, policy))
    return decision_of([*filter(None, reasons)] or [Reason(tool.readable_name, "allow", "it does nothing")])


def _judge_late(check: CallCheck, action: Action) -> Decision:
    """The decision on one action alone, such as a redirect that came up while the call ran."""
    reason = _JUDGES.get(type(action), services.judge_by_rules)(check, action)
    flow = judge_flow(replace(check.call, late=action), check.context, check.policy)
    return decision_of(filter(None, (reason, *flow)))


def _judge_whole_call(check: CallCheck) -> Reason | None:
    """Apply the rules on the tool and on its input's fields. None leaves the verdict to the call's actions."""
    tool, arguments = check.tool, check.call.arguments

    def asking(rules: RuleList) -> Rule | None:
        """The sandbox's auto-allow passes over an ask on the whole tool, unless that ask has a condition."""
        on_field = rules.parameter(tool, arguments)
        return on_field or (check.conditions.asking(tool) if check.auto_allowed else rules.whole(tool))

    steps = Steps(check, tool.readable_name, asking)
    objection = (
        steps.denied(lambda rules: rules.call(tool, arguments))
        or _broken_restriction(steps)
        or (next(misdescribed(tool, check.policy), None) if check.policy.tools else None)
        or (_beyond_parameter_limits(check, check.limits) if check.limits else None)
        or (steps.not_read_only() if tool.access == "unknown" else None)
        or steps.asked()
        or (steps.must_ask("this tool always asks") if tool.always_ask else None)
    )
    if objection or tool.access == "actions":
        return objection
    if check.blanket or tool.access == "unknown":
        return steps.allowed_by(check.blanket) or steps.by_default()
    return steps.allow("it only reads" if tool.access == "reads" else "it needs no permission")


def _broken_restriction(steps: Steps) -> Reason | None:
    """A deny or ask that can never match protects nothing, so the tool is refused until the rule is mended."""
    for rules in steps.check.restrictions:
        if broken := rules.broken(steps.check.tool):
            rule, (why, remedy) = broken
            return steps.deny(f"{rule} can never match: {why}; {remedy}", rule)
    return None


def _beyond_parameter_limits(check: CallCheck, limits: RuleList) -> Reason | None:
    """No field entry of the agent's `tools` matched. Deny, unless an entry on commands, paths or the like still may."""
    if any(limits.of_kind(matcher.kind) for matcher in MATCHERS.values()):
        return None
    return Steps(check, check.tool.name).beyond_limits("parameter")


def _with_hooks(call: PreparedCall, decision: Decision) -> Decision:
    """Hooks can always tighten a decision, but lift only an ask that is not mandatory."""
    if call.objections:
        decision = decision_of((*call.objections, *decision.reasons))
    if call.allowed_by and decision.verdict == "ask" and not any(reason.mandatory for reason in decision.deciding):
        return answered(decision, allowed=True, why=f"{call.allowed_by} allowed it")
    return decision


def why_nobody_is_asked(context: AgentContext) -> str | None:
    if context.mode == "dontAsk" or context.launch.never_asks:
        return "dontAsk mode refuses what would ask"
    if context.policy.never_prompt:
        return "the settings refuse what would ask"
    if context.launch.in_background and not context.has_background_approver:  # R24
        return "that needs approval, and a background agent cannot ask"
    return None


def answered(decision: Decision, *, allowed: bool, why: str) -> Decision:
    """The decision with every ask turned into an allow or a deny, and `why` added to its reason."""
    return decision_of(
        replace(reason, verdict="allow" if allowed else "deny", why=f"{reason.why}; {why}")
        if reason.verdict == "ask"
        else reason
        for reason in decision.reasons
    )


def undecided(tool: str, error: Exception) -> Decision:
    why = f"it could not be judged ({type(error).__name__}: {error})"
    return Decision("deny", (Reason(tool, "deny", why),), fault=True)


def decision_of(reasons: Iterable[Reason]) -> Decision:
    given = tuple(reasons)
    if len(given) == 1:  # the usual case, which need not pay for hashing
        return Decision(given[0].verdict, given)
    return Decision(strictest([reason.verdict for reason in given]), tuple(dict.fromkeys(given)))


def suggest_rules(check: CallCheck, late: Action | None = None) -> tuple[Rule, ...]:
    """What "always allow" would save: the narrowest rules that let the call, or its `late` action, through.

    The rules are tried on the call first. The result is empty unless they would suffice.
    """
    tool, texts = check.tool, []
    if late is None and tool.access == "unknown" and not check.blanket:
        # A server may put characters in a tool's name that a rule would read as syntax.
        texts.append(tool.readable_name if tool.readable_name.replace("-", "_").isidentifier() else tool.name)
    for action in [late] if late else check.call.actions:
        decision = _judge_late(check, action)
        by_default = any(reason.source == BUILT_IN for reason in decision.deciding)
        if by_default and not isinstance(action, actions.Reads):
            return ()  # one keypress must not open a protected path, or capgraph's own commands, for good
        if decision.verdict == "ask":
            texts += (text for kind in set(MATCHERS.values()) for text in kind.suggest(action, check.workspace))
    try:
        rules = tuple(map(parse_rule, dict.fromkeys(texts)))
    except RuleError:
        return ()
    if not 0 < len(rules) <= _MOST_SUGGESTED:
        return ()
    trial = CallCheck(check.call, replace(check.context, policy=check.policy | Policy(allow=rules)))
    return rules if (_judge_late(trial, late) if late else apply_rules(trial)).verdict == "allow" else ()
