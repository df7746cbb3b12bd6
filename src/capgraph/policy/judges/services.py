"""Verdicts on what a call asks of others: a host on the network, an MCP server, or a new agent."""

from capgraph.core.actions import Action, Connects, Fetches, Spawns
from capgraph.core.rules import Reason, Rule
from capgraph.core.tools import SHELL_TOOLS
from capgraph.policy.judges.steps import CallCheck, Steps
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.names import any_tool_of, reaches_server
from capgraph.policy.rules.parse import kinds_for


def judge_by_rules(check: CallCheck, action: Action) -> Reason:
    """The default judge: the usual steps, for an action that may change something."""
    steps = Steps(check, str(action), lambda rules: rules.match(action))
    return (
        steps.denied()
        or next(filter(None, map(steps.beyond_limits, kinds_for(type(action)))), None)
        or steps.not_read_only()
        or steps.asked()
        or steps.allowed(check.blanket)
        or steps.by_default()
    )


def judge_connect(check: CallCheck, connect: Connects) -> Reason:
    host, port, policy = connect.host, connect.port, check.policy
    place = host if port in (None, 80, 443) else f"{host}:{port}"
    steps = Steps(check, f"connect to {place}", lambda rules: rules.domains.match(host, port))
    by_command = check.tool.name in SHELL_TOOLS
    # WebFetch only reads, but a command might send anything.
    refusal = steps.denied() or steps.beyond_limits("domain") or (steps.not_read_only() if by_command else None)
    if refusal:
        return refusal
    if connect.private and not any(rules.domains.naming(host, port) for rules in (policy.allowing, policy.asking)):
        if by_command:  # a registry or a database is often on the user's own network
            return steps.must_ask("it is a private address, outside the sandbox, which no mode or wildcard allows")
        return steps.deny(f"it is a private address, which only WebFetch(domain:{host}) would allow")
    # Neither a rule on the command nor being sandboxed opens the sandbox's network.
    return (
        steps.asked()
        or steps.allowed(None if by_command else check.blanket)
        or (steps.by_default() if check.mode == "bypassPermissions" else steps.ask("no rule allows it"))
    )


def judge_fetch(check: CallCheck, fetch: Fetches) -> Reason:
    """A deny or ask on a whole server holds for its resources and prompts too. An allow speaks only of its tools."""

    def find(rules: RuleList) -> Rule | None:
        return rules.match(fetch) or (None if rules.granting else rules.whole(any_tool_of(fetch.server)))

    steps = Steps(check, str(fetch), find)
    return (
        steps.denied()
        or _server_out_of_reach(steps, fetch.server)
        or steps.beyond_limits(fetch.kind)
        or steps.asked()
        or steps.allowed(check.blanket)
        or steps.by_default()
    )


def _server_out_of_reach(steps: Steps, server: str) -> Reason | None:
    agent = steps.check.context.definition
    if agent.tools is None or server in (*agent.shared_servers, *(each.name for each in agent.inline_servers)):
        return None
    if reaches_server(agent.tools, server) or any(rule.tool == steps.check.tool.name for rule in agent.tools):
        return None
    return steps.deny(f"this agent's tools name nothing of server {server}")


def judge_spawn(check: CallCheck, spawn: Spawns) -> Reason:
    steps = Steps(check, f"start agent {spawn.agent_type}", lambda rules: rules.match(spawn))
    if check.context.role == "fork":  # a fork keeps the Agent tool, so that its prefix stays its parent's (R23)
        return steps.deny("a fork cannot start agents")
    return (
        steps.denied()
        or steps.beyond_limits("agent")
        or _cannot_start(steps, spawn)
        or steps.asked()
        or steps.allow("each of its calls is judged in turn")
    )


def _cannot_start(steps: Steps, spawn: Spawns) -> Reason | None:
    """Deny a child that the parent's role, the flags or the definitions rule out, whatever the rules say (R21, R28)."""
    check, context, name = steps.check, steps.check.context, spawn.agent_type
    if context.agent_types is None:
        return None
    match context.role_for(spawn):
        case "fork" if "fork" not in context.environment.flags:
            return steps.deny("the fork flag is off")
        case "fork" if context.role != "main":
            return steps.deny("only the main thread can fork")
        case role if role != "fork" and name not in context.agent_types:
            permitted = [each for each in context.agent_types if judge_spawn(check, Spawns(each)).verdict != "deny"]
            return steps.deny(f"there is no agent {name!r}; the agents are: {', '.join(permitted) or 'none'}")
        case "teammate" if context.role != "main":
            return steps.deny("only the lead can start teammates; leave out `name` to delegate in the foreground")
        case "background" if context.launch.in_background:
            cause = "run_in_background is set" if spawn.background else f"{name} is a background agent"
            return steps.deny(f"from the background you can delegate only in the foreground, and {cause}")
    return None
