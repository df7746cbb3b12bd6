"""May this exact call happen? Each part gets a verdict of its own, and the strictest stands.

Every part goes the same way: deny rules, the agent's limits, plan mode, ask rules, protected paths, allow rules, mode.
"""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from capgraph.core.actions import (
    Action,
    Connects,
    Fetches,
    LeavesSandbox,
    Reads,
    ReadsCommitted,
    ReadsVariable,
    Runs,
    Sandboxed,
    Spawns,
    Unknown,
    Writes,
)
from capgraph.core.calls import PreparedCall
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.rules import Decision, Reason, Rule, strictest
from capgraph.core.text import some
from capgraph.core.tools import SHELL_TOOLS, ToolInfo, ToolSpec
from capgraph.policy.context import AgentContext
from capgraph.policy.flow import judge_flow
from capgraph.policy.judges.check import CallCheck
from capgraph.policy.judges.commands import judge_run, judge_unknown, judge_variable
from capgraph.policy.judges.files import judge_committed, judge_read, judge_write
from capgraph.policy.policy import Policy
from capgraph.policy.protections import BUILT_IN
from capgraph.policy.quotas import judge_quotas
from capgraph.policy.rules.agents import AgentMatcher
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parse import MATCHERS, parse_rule
from capgraph.policy.rules.paths import shown
from capgraph.policy.rules.resources import ResourceMatcher
from capgraph.policy.traits import declared_paths, misdescribed, named_paths


def decide(call: PreparedCall, context: AgentContext) -> Decision:
    """The only place where a verdict is made. It never raises: an error while deciding denies."""
    try:
        check = CallCheck(call, context)
        decision = apply_rules_to(check, call.late) if call.late else _with_hooks(call, apply_rules(check))
        if context.policy.rules:
            decision = replace(decision, reasons=tuple(map(check.conditions.explained, decision.reasons)))
    except Exception as error:
        return undecided(call.tool.name, error)
    if decision.verdict == "ask" and (why := why_nobody_is_asked(context)):
        return answered(decision, allowed=False, why=why)
    return decision


def apply_rules(check: CallCheck) -> Decision:
    """Apply the rules. The result may be "ask", even where prompts are off."""
    call, context, policy, tool = check.call, check.context, check.policy, check.tool
    name, is_described = tool.readable_name, bool(policy.tools or tool.traits)
    refusal = (
        check.denied(name, lambda rules: rules.whole(tool) or rules.parameter(tool, check.arguments))
        or _broken_restriction(check)
        or (next(misdescribed(tool, policy), None) if is_described else None)
        or _beyond_parameter_limits(check)
        or (check.not_read_only(name) if tool.access == "unknown" else None)
    )
    if refusal:
        return Decision("deny", (refusal,))
    declared = declared_paths(call, context) if is_described else ()
    reasons = [_judge_tool(check, name)]
    for action in (*check.actions, *declared, *named_paths(tool, check.arguments, check.workspace, context.cwd)):
        reasons.append(_JUDGES[type(action)](check, action))
    if policy.uses_history:
        reasons += (*judge_quotas(call, context), *judge_flow(call, context, policy))
    return decision_of([*filter(None, reasons)] or [Reason(name, "allow", "it does nothing")])


def apply_rules_to(check: CallCheck, action: Action) -> Decision:
    """The decision on an action that came up while the call ran."""
    reason = _JUDGES[type(action)](check, action)
    flow = judge_flow(replace(check.call, late=action), check.context, check.policy)
    return decision_of(filter(None, (reason, *flow)))


def _with_hooks(call: PreparedCall, decision: Decision) -> Decision:
    """Hooks can always tighten a decision, but lift only an ordinary ask."""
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
    """The decision once its asks have an answer."""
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
    distinct = tuple(reasons)
    if len(distinct) == 1:
        return Decision(distinct[0].verdict, distinct)
    return Decision(strictest([reason.verdict for reason in distinct]), tuple(dict.fromkeys(distinct)))


def _broken_restriction(check: CallCheck) -> Reason | None:
    """A deny or ask that can never match protects nothing, so the tool is refused until the rule is mended."""
    for rules in (*check.denies, check.policy.asking):
        if broken := rules.broken(check.tool):
            rule, (why, remedy) = broken
            return Reason(check.tool.readable_name, "deny", f"{rule} can never match: {why}; {remedy}", rule)
    return None


def _beyond_parameter_limits(check: CallCheck) -> Reason | None:
    """`limits` is set only if no parameter entry matched. Refuse the call unless an entry of another kind could."""
    if check.limits and not any(check.limits.of_kind(matcher.kind) for matcher in MATCHERS.values()):
        return check.beyond_limits(check.tool.name, "parameter", lambda _: None)
    return None


def _judge_tool(check: CallCheck, name: str) -> Reason | None:
    """The verdict on the call as a whole. A tool that its actions describe fully needs none."""
    tool = check.tool

    def asking(rules: RuleList) -> Rule | None:
        return rules.parameter(tool, check.arguments) or (
            check.conditions.asking(tool) if check.auto_allowed else rules.whole(tool)
        )

    if asked := check.asked(name, asking):
        return asked
    if tool.always_ask:
        return Reason(name, "ask", "this tool always asks", mandatory=True)
    if tool.access == "actions":
        return None
    if allowed := check.allowed(name, check.blanket):
        return allowed
    if tool.access == "unknown":
        return check.by_default(name)
    return Reason(name, "allow", "it only reads" if tool.access == "reads" else "it needs no permission")


def _judge_connect(check: CallCheck, connect: Connects) -> Reason:
    host, port = connect.host, connect.port
    action = f"connect to {host}" + (f":{port}" if port not in (None, 80, 443) else "")

    def find(rules: RuleList) -> Rule | None:
        return rules.domains.match(host, port)

    if refusal := check.denied(action, find) or check.beyond_limits(action, "domain", find):
        return refusal
    by_command = check.tool.name in SHELL_TOOLS
    if connect.private and not any(r.domains.naming(host, port) for r in (check.policy.allowing, check.policy.asking)):
        if by_command:  # a registry or a database is often on the user's own network
            why = "it is a private address, outside the sandbox, which no mode or wildcard allows"
            return check.not_read_only(action) or Reason(action, "ask", why, mandatory=True)
        return Reason(action, "deny", f"it is a private address, which only WebFetch(domain:{host}) would allow")
    if by_command and (refusal := check.not_read_only(action)):  # unlike WebFetch, it might send anything
        return refusal
    blanket = None if by_command else check.blanket  # allowing a command does not open the sandbox's network to it
    if settled := check.asked(action, find) or check.allowed(action, find(check.policy.allowing) or blanket):
        return settled
    return Reason(action, "ask", "no rule allows it") if check.mode != "bypassPermissions" else check.by_default(action)


def _judge_spawn(check: CallCheck, spawn: Spawns) -> Reason:
    action = f"start agent {spawn.agent_type}"

    def find(rules: RuleList) -> Rule | None:
        return rules.first(AgentMatcher, spawn.agent_type)

    if check.launch.role == "fork":  # R23: the tool stays in its array
        return Reason(action, "deny", "a fork cannot start agents")
    return (
        check.denied(action, find)
        or check.beyond_limits(action, "agent", find)
        or _cannot_start(check, spawn, action)
        or check.asked(action, find)
        or Reason(action, "allow", "each of its calls is judged in turn")
    )


def _cannot_start(check: CallCheck, spawn: Spawns, action: str) -> Reason | None:
    """What the parent's role, the flags and the definitions have against a child, whatever the rules say (R21, R28)."""
    context, name = check.context, spawn.agent_type
    if context.agent_types is None:
        return None
    match context.role_for(spawn):
        case "fork" if "fork" not in context.environment.flags:
            why = "the fork flag is off"
        case "fork" if context.role != "main":
            why = "only the main thread can fork"
        case role if role != "fork" and name not in context.agent_types:
            permitted = [each for each in context.agent_types if _judge_spawn(check, Spawns(each)).verdict != "deny"]
            why = f"there is no agent {name!r}; the agents are: {', '.join(permitted) or 'none'}"
        case "teammate" if context.role != "main":
            why = "only the lead can start teammates; leave out `name` to delegate in the foreground"
        case "background" if context.launch.in_background:
            cause = "run_in_background is set" if spawn.background else f"{name} is a background agent"
            why = f"from the background you can delegate only in the foreground, and {cause}"
        case _:
            return None
    return Reason(action, "deny", why)


def _judge_fetch(check: CallCheck, fetch: Fetches) -> Reason:
    """A rule that denies a whole server holds here too. One that allows a server speaks only of its tools."""
    action, server, name = str(fetch), fetch.server, fetch.name
    any_tool = ToolInfo(spec=ToolSpec(prefix_of(server), "", {}), origin="mcp", server=server, raw_name="")

    def restricting(rules: RuleList) -> Rule | None:
        named = (rule for rule in rules.of_kind(fetch.kind) if ResourceMatcher.of(rule).restricts(server, name))
        return next(named, None) or rules.whole(any_tool)

    def granting(rules: RuleList) -> Rule | None:
        return next((rule for rule in rules.of_kind(fetch.kind) if ResourceMatcher.of(rule).grants(server, name)), None)

    return (
        check.denied(action, restricting)
        or _server_out_of_reach(check, any_tool, action)
        or check.beyond_limits(action, fetch.kind, granting)
        or check.asked(action, restricting)
        or check.allowed(action, granting(check.policy.allowing) or check.blanket)
        or check.by_default(action)
    )


def _server_out_of_reach(check: CallCheck, any_tool: ToolInfo, action: str) -> Reason | None:
    agent = check.agent
    if agent.tools is None or any_tool.server in (*agent.shared_servers, *(each.name for each in agent.inline_servers)):
        return None
    named = (rule.tool == check.tool.name or plain_name(rule.tool).startswith(any_tool.name) for rule in agent.tools)
    if any(named) or ToolNames(agent.tools).match(any_tool):
        return None
    return Reason(action, "deny", f"this agent's tools name nothing of server {any_tool.server}")


def _judge_leaving(check: CallCheck, leaving: LeavesSandbox) -> Reason:
    if leaving.permitted:
        return Reason("leave the sandbox", "ask", leaving.why, mandatory=True)
    cause = "" if leaving.why == LeavesSandbox().why else f"{leaving.why}; "
    return Reason("leave the sandbox", "deny", f"{cause}the sandbox settings do not permit that")


def _judge_openings(check: CallCheck, sandboxed: Sandboxed) -> Reason | None:
    """For the rest, being sandboxed only changes the verdicts on the call's other actions."""
    asking = [each for each in sandboxed.opens if each.why and not check.defaults.lifting_write(each.path)]
    if not asking:
        return None
    paths = some([*dict.fromkeys(shown(each.path, check.workspace) for each in asking)])
    return Reason(
        f"open {paths} to the command",
        "ask",
        "; ".join(dict.fromkeys(str(each.why) for each in asking)),
        mandatory=True,
    )


_JUDGES: dict[type[Action], Callable[[CallCheck, Any], Reason | None]] = {
    Runs: judge_run,
    Unknown: judge_unknown,
    Reads: judge_read,
    ReadsCommitted: judge_committed,
    ReadsVariable: judge_variable,
    Writes: judge_write,
    Connects: _judge_connect,
    Spawns: _judge_spawn,
    Fetches: _judge_fetch,
    LeavesSandbox: _judge_leaving,
    Sandboxed: _judge_openings,
}


_MOST_RULES = 8
"""Nobody reads a longer list before saying yes to it."""


def suggest_rules(check: CallCheck, late: Action | None = None) -> tuple[Rule, ...]:
    """Rules for the call, or for an action that came up `late` in it. Empty unless they parse and would suffice."""
    texts = [_name_of(check.tool)] if late is None and check.tool.access == "unknown" and not check.blanket else []
    for action in [late] if late else check.actions:
        decision = apply_rules_to(check, action)
        if not isinstance(action, Reads) and any(
            each.rule and each.rule.source == BUILT_IN for each in decision.deciding
        ):
            return ()  # one keypress must not open a protected path, or capgraph's own commands, for good
        if decision.verdict == "ask":
            texts += (text for kind in set(MATCHERS.values()) for text in kind.suggest(action, check.workspace))
    try:
        rules = tuple(map(parse_rule, dict.fromkeys(texts)))
    except RuleError:
        return ()
    if not 0 < len(rules) <= _MOST_RULES:
        return ()
    trial = check.under(check.policy | Policy(allow=rules))
    return rules if (apply_rules_to(trial, late) if late else apply_rules(trial)).verdict == "allow" else ()


def _name_of(tool: ToolInfo) -> str:
    """As a person would write it, unless its server has put something in the name that a rule would read as syntax."""
    return tool.readable_name if tool.readable_name.replace("-", "_").isidentifier() else tool.name
