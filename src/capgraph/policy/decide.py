"""May this exact call happen? Each part gets a verdict of its own, and the strictest stands.

Every part goes the same way: deny rules, the agent's limits, plan mode, ask rules, protected paths, allow rules, mode.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from capgraph.core.actions import Action, Connects, LeavesSandbox, Reads, Runs, Sandboxed, Spawns, Unknown, Writes
from capgraph.core.agents import AgentDefinition, Launch
from capgraph.core.rules import Decision, Reason, Rule, strictest
from capgraph.core.tools import Json, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.policy.case import Case
from capgraph.policy.judge_commands import judge_run, judge_unknown
from capgraph.policy.judge_paths import judge_read, judge_write
from capgraph.policy.lists import RuleList
from capgraph.policy.policy import Policy

_SHELLS = ("Bash", "PowerShell")


def decide(
    tool: ToolInfo,
    arguments: Json,
    actions: Sequence[Action],
    *,
    policy: Policy,
    agent: AgentDefinition,
    launch: Launch,
    workspace: Workspace,
) -> Decision:
    """Never raises: an error while deciding denies."""
    try:
        case = Case(tool, arguments, actions, policy=policy, agent=agent, launch=launch, workspace=workspace)
        return unprompted(case, weigh(case))
    except Exception as error:
        return undecided(tool.name, error)


def weigh(case: Case) -> Decision:
    """The decision as it stands before anyone is asked, or found not to be there."""
    name = case.tool.readable_name
    refusal = (
        case.denied(name, lambda rules: rules.whole(case.tool) or rules.parameter(case.tool, case.arguments))
        or _beyond_parameter_limits(case)
        or (case.not_read_only(name) if case.tool.access == "unknown" else None)
    )
    if refusal:
        return Decision("deny", (refusal,))
    reasons = [*_judge_tool(case), *(_JUDGES[type(action)](case, action) for action in case.actions)]
    return decision_of([reason for reason in reasons if reason] or [Reason(name, "allow", "it does nothing")])


def weigh_action(case: Case, action: Action) -> Decision:
    """The decision on an action that came up while the call ran."""
    reason = _JUDGES[type(action)](case, action)
    return decision_of([reason] if reason else [])


def unprompted(case: Case, decision: Decision) -> Decision:
    """Turn an ask into a deny where prompts are off."""
    if decision.verdict == "ask" and case.mode == "dontAsk":
        return answered(decision, allowed=False, why="dontAsk mode refuses what would ask")
    if decision.verdict == "ask" and case.policy.never_prompt:
        return answered(decision, allowed=False, why="the settings refuse what would ask")
    return decision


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
    distinct = tuple(dict.fromkeys(reasons))
    return Decision(strictest(reason.verdict for reason in distinct), distinct)


def _beyond_parameter_limits(case: Case) -> Reason | None:
    """`Case.limits` is set only if no parameter entry matched, so what is left is to see whether any other could."""
    if case.limits and not any(case.limits.of_kind(kind) for kind in ("command", "read", "edit", "domain", "agent")):
        return case.beyond_limits(case.tool.name, "parameter", lambda _: None)
    return None


def _judge_tool(case: Case) -> Iterator[Reason | None]:
    """The verdict on the call as a whole. A tool that its actions describe fully needs none."""
    tool, name = case.tool, case.tool.readable_name

    def asking(rules: RuleList) -> Rule | None:
        return rules.parameter(tool, case.arguments) or (None if case.auto_allowed else rules.whole(tool))

    if asked := case.asked(name, asking):
        yield asked
    elif tool.always_ask:
        yield Reason(name, "ask", "this tool always asks", firm=True)
    elif tool.access == "unknown":
        yield case.allowed(name, case.blanket) or case.by_default(name)
    elif tool.access != "actions":
        why = "it only reads" if tool.access == "reads" else "it needs no permission"
        yield case.allowed(name, case.blanket) or Reason(name, "allow", why)


def _judge_connect(case: Case, connect: Connects) -> Reason:
    host, port = connect.host, connect.port
    action = f"connect to {host}" + (f":{port}" if port not in (None, 80, 443) else "")

    def find(rules: RuleList) -> Rule | None:
        return rules.domains.match(host, port)

    if refusal := case.denied(action, find) or case.beyond_limits(action, "domain", find):
        return refusal
    if connect.private and not any(r.domains.naming(host, port) for r in (case.policy.allowing, case.policy.asking)):
        return Reason(action, "deny", f"it is a private address, which only WebFetch(domain:{host}) would allow")
    by_command = case.tool.name in _SHELLS
    if by_command and (refusal := case.not_read_only(action)):  # unlike WebFetch, it might send anything
        return refusal
    blanket = None if by_command else case.blanket  # allowing a command does not open the sandbox's network to it
    if settled := case.asked(action, find) or case.allowed(action, find(case.policy.allowing) or blanket):
        return settled
    return Reason(action, "ask", "no rule allows it") if case.mode != "bypassPermissions" else case.by_default(action)


def _judge_spawn(case: Case, spawn: Spawns) -> Reason:
    action = f"start agent {spawn.agent_type}"

    def find(rules: RuleList) -> Rule | None:
        return rules.agent(spawn.agent_type)

    if case.launch.role == "fork":  # R23: the tool stays in its array
        return Reason(action, "deny", "a fork cannot start agents")
    return (
        case.denied(action, find)
        or case.beyond_limits(action, "agent", find)
        or case.asked(action, find)
        or Reason(action, "allow", "each of its calls is judged in turn")
    )


def _judge_leaving(case: Case, leaving: LeavesSandbox) -> Reason:
    if leaving.permitted:
        return Reason("leave the sandbox", "ask", "that always needs an approval of its own", firm=True)
    return Reason("leave the sandbox", "deny", "the sandbox settings do not permit that")


_JUDGES: dict[type[Action], Callable[[Case, Any], Reason | None]] = {
    Runs: judge_run,
    Unknown: judge_unknown,
    Reads: judge_read,
    Writes: judge_write,
    Connects: _judge_connect,
    Spawns: _judge_spawn,
    LeavesSandbox: _judge_leaving,
    Sandboxed: lambda case, sandboxed: None,  # it changes the verdicts on the others
}
