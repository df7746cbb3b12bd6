"""The verdict on a host's call: translated into ours, then prepared and decided like any other. Nothing is changed."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.config.load import Config
from capgraph.core.actions import Reads, Writes
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.facts import Facts
from capgraph.core.graph import prefix_of
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.paths import within
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.rules import Decision, Reason, Rule, stricter_mode
from capgraph.core.tables import ToolTraits
from capgraph.core.tools import Json, Platform, ToolInfo
from capgraph.executor.prepare import AgentView, Unavailable, prepare
from capgraph.hosts.host import GATEWAY, Call, Event, Host
from capgraph.mcp.fetch import FETCHES
from capgraph.policy.conditions import Conditions, policy_for_sandbox
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide, decision_of
from capgraph.policy.defaults import BUILT_IN
from capgraph.policy.names import tool_named
from capgraph.policy.policy import Policy
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.host import AgentSandbox, SandboxHost
from capgraph.session import inspect

if TYPE_CHECKING:
    from capgraph.executor.history import History

UNSANDBOXED = "# dangerouslyDisableSandbox"
"""Most hosts' shell tools have no such field, so a command asks to leave the sandbox by starting with this line."""

_PLATFORMS: dict[str, Platform] = {"Bash": "linux", "PowerShell": "windows"}
"""The host has the shell that it calls, wherever it runs."""
_LEFT_TO_HOSTS = ("WebSearch", "Skill")
"""Tools that several hosts have and we lack. One rule names them in all."""
_CLAUDE_SETTINGS = ("settings.json", "settings.local.json")


class Judgement(Struct, frozen=True):
    context: AgentContext
    call: PreparedCall
    """The host's call as one of ours. That of a patch has the actions of all its files."""
    decision: Decision | None
    """None leaves the call to the host's own rules."""
    backend: str = ""
    """The sandbox that a command was judged to run in."""


class _HostTool(Tool):
    """A tool of which only the name is known."""

    def __init__(self, info: ToolInfo) -> None:
        self.info = info

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        raise ToolError(f"Only its host can run {self.info.name}.")


class _HostsSandbox(AgentSandbox):
    """The host's own file tools run outside, so a path means for them what it says."""

    def locate(self, path: str) -> str:
        return path


def judge(
    host: Host, event: Event, config: Config, facts: Facts, *, confines: bool, history: "History | None" = None
) -> Judgement:
    """`confines` says that commands will run in our sandbox. Raises `CapgraphError` if the call cannot be judged."""
    translate = host.tools.get(event.tool)
    calls = (translate(event.input) if translate else ()) or [Call(_as_in_rules(event.tool, config), event.input)]
    name = calls[0].tool
    if name == "Bash" and str(calls[0].arguments.get("command")).startswith(UNSANDBOXED):
        calls = [Call(name, calls[0].arguments | {"dangerouslyDisableSandbox": True})]
    is_passive = event.tool in host.harmless or name in _LEFT_TO_HOSTS or is_for_gateway(event)
    if host.name == "claude":  # it runs the hooks in its own settings itself, so none of them is missing
        ours = (hook for hook in config.hooks if not (hook.source and hook.source.file.endswith(".json")))
        config = replace(config, hooks=tuple(ours))
    view = _view(event, config, facts, calls, is_ours=bool(translate))

    def recalling(view: AgentView, call: PreparedCall) -> AgentView:
        return replace(view, context=history.recall(call, view.context)) if history else view

    if is_passive:
        call = _by_name(name, calls[0].arguments)
        view = recalling(view, call)
        return Judgement(view.context, call, _by_rules_alone(view.context, call, _by_name(event.tool, event.input)))
    view = recalling(view, _by_name(name, {}))  # labels bear on the sandbox, and so on how the call is prepared
    if confines and name != "PowerShell":
        view = replace(view, open_sandbox=cache(partial(_sandbox, config, view.context, event.conversation)))

    try:
        parts = [prepare(ToolCall("", call.tool, call.arguments), view, hypothetical=True)[1] for call in calls]
    except Unavailable as error:
        return Judgement(view.context, _by_name(name, event.input), error.decision)
    view = reduce(recalling, parts, view)
    decisions = [decide(part, view.context) for part in parts]
    if fault := next((each for each in decisions if each.fault), None):
        raise ToolError(fault.reasons[0].why)
    if event.tool != name and (named := _by_rules_alone(view.context, _by_name(event.tool, event.input))):
        decisions += [named] if named.verdict != "allow" else []
    if name == "Grep" and host.matches is None:
        decisions += _unfiltered_search(parts[0], view.context)
    decision = decision_of(reason for each in decisions for reason in each.reasons)
    actions = tuple(action for part in parts for action in part.actions)
    call = parts[0] if len(parts) == 1 else PreparedCall(parts[0].tool, event.input, actions)
    backend = sandbox.backend.name if name == "Bash" and isinstance(sandbox := view.sandbox, AgentSandbox) else ""
    return Judgement(view.context, call, None if _is_hosts_affair(event, call, decision) else decision, backend)


def is_for_gateway(event: Event) -> bool:
    """The gateway judges, asks about, counts and logs these calls, so the hook must not."""
    if not event.tool.startswith("mcp__"):
        return "mcp" in event.tool.lower() and event.input.get("server") == GATEWAY  # one of its resources
    return event.server == GATEWAY if event.server else event.tool.startswith(prefix_of(GATEWAY))


def _sandbox(config: Config, context: AgentContext, conversation: str) -> AgentSandbox:
    read_only = context.launch.refuses_writes
    boundary = Boundary(
        config.sandbox,
        config.workspace,
        policy_for_sandbox(context),
        context.definition.disallowed,
        read_only=read_only,
    )
    return _HostsSandbox(SandboxHost(config.sandbox, config.workspace, session=conversation), boundary)


def _view(event: Event, config: Config, facts: Facts, calls: Sequence[Call], *, is_ours: bool) -> AgentView:
    name = calls[0].tool
    agent = _agent(event, config, name)
    mode = event.mode or config.mode
    servers = [*(server.name for server in config.servers), *agent.shared_servers, *filter(None, [event.server])]
    unknown = [_HostTool(tool_named(name, servers))]

    def seen_with(tools: Sequence[Tool]) -> AgentView:
        own_mode = stricter_mode(mode, agent.mode or mode)
        return inspect(config, agent, mode=own_mode, facts=facts, tools=tools, platform=_PLATFORMS.get(name))

    view = seen_with(()) if is_ours else seen_with(unknown)
    if view.resolve(name) is None and name not in FETCHES:
        view = seen_with(unknown)
    launch = replace(view.launch, never_asks="dontAsk" in (mode, agent.mode))
    return replace(view, context=replace(view.context, launch=launch))


def _agent(event: Event, config: Config, name: str) -> AgentDefinition:
    """Its own lists apply. Which tools a role has is the host's affair, and so is an agent that we do not know."""
    agent = {**BUILTIN_AGENTS, **config.agents}.get(event.agent or "", MAIN)
    aliased = tuple(replace(rule, tool=name) for rule in agent.tools or () if rule.tool == event.tool != name)
    declared = (*agent.shared_servers, *(server.name for server in agent.inline_servers))
    return replace(agent, tools=agent.tools and (*agent.tools, *aliased), shared_servers=declared, inline_servers=())


def _as_in_rules(name: str, config: Config) -> str:
    """Codex writes `_` for each `-` in the name of a server or its tool, and the rules do not."""
    policy = config.policy
    rules = (*policy.deny, *policy.ask, *policy.allow, *(each.rule for each in policy.rules))
    written = (*(rule.tool for rule in rules), *(quota.tool.tool for quota in policy.quotas), *dict(policy.tools))
    named = [each for each in written if each.startswith("mcp__")]
    starts = [*(each.rstrip("*") for each in named), *(prefix_of(server.name) for server in config.servers)]
    fitting = (start for start in starts if "-" in start and name.startswith(start.replace("-", "_")))
    if name in named or (start := max(fitting, key=len, default=None)) is None:
        return name
    is_whole = start not in named or name[len(start) :][:2] in ("", "__")
    return start + name[len(start) :] if is_whole else name


def _by_name(name: str, arguments: Json) -> PreparedCall:
    """Of the tools that we leave to the host, only its web search brings in a stranger's text."""
    traits = None if name == "WebSearch" else ToolTraits(returns=())
    return PreparedCall(replace(tool_named(name), access="free", traits=traits), arguments)


def _by_rules_alone(context: AgentContext, *calls: PreparedCall) -> Decision | None:
    """What the rules that name the tool say. An allow does not count where writes are refused: it might write."""
    reasons = [reason for call in calls for reason in decide(call, context).reasons if reason.rule]
    decision = decision_of(reasons)
    return decision if reasons and not (decision.verdict == "allow" and context.launch.refuses_writes) else None


def _unfiltered_search(search: PreparedCall, context: AgentContext) -> Iterator[Decision]:
    """Claude Code withholds what its own settings deny, but knows nothing of the rules in our files."""

    def unseen(rules: Sequence[Rule]) -> list[Rule]:
        return [rule for rule in rules if not (rule.source and rule.source.file.endswith(_CLAUDE_SETTINGS))]

    policy = Conditions(search, context).policy
    ours = Policy(allow=["Read", *policy.allow], ask=policy.ask, deny=unseen(policy.deny))
    if (decision := whole_search(search, replace(context, policy=ours, definition=MAIN))).verdict != "allow":
        yield decision


def whole_search(search: PreparedCall, context: AgentContext) -> Decision:
    """The verdict on a search from which nobody withholds any file."""
    return decide(replace(search, actions=[Reads(search.arguments["path"], recursive=True)]), context)


def _is_hosts_affair(event: Event, call: PreparedCall, decision: Decision) -> bool:
    if decision.verdict == "allow":  # an allow would skip the host's question about leaving its own sandbox
        return bool(event.input.get("dangerouslyDisableSandbox"))
    scratch = [os.path.realpath(folder) for folder in event.scratch]
    return (
        bool(call.actions)
        and not any(map(_cites_users_rule, decision.deciding))
        and all(
            isinstance(action, Reads | Writes) and any(within(os.path.realpath(action.path), at) for at in scratch)
            for action in call.actions
        )
    )


def _cites_users_rule(reason: Reason) -> bool:
    return reason.rule is not None and reason.rule.source != BUILT_IN
