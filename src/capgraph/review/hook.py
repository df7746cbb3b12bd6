"""Judging a call that another product is about to run: a Claude Code PreToolUse event."""

import os
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.config.load import Config
from capgraph.core.actions import Reads
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Facts
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.rules import MODES, VERDICTS, Decision, Mode, stricter_mode
from capgraph.core.tools import Json, Platform, ToolInfo
from capgraph.executor.prepare import AgentView, check
from capgraph.policy.decide import decide
from capgraph.policy.names import tool_named
from capgraph.policy.policy import Policy
from capgraph.session import inspect

_MODES: Mapping[str, Mode] = {**{mode: mode for mode in MODES}, "manual": "default", "auto": "default"}
_PLATFORMS: Mapping[str, Platform] = {"Bash": "linux", "PowerShell": "windows"}
"""The host has the shell that it calls, wherever it runs."""
_HOSTS_FILES = ("settings.json", "settings.local.json")
_ALIASES: Mapping[str, tuple[str, Callable[[Json], Json]]] = {
    "MultiEdit": ("Edit", lambda given: {"file_path": given.get("file_path")}),
    "NotebookRead": ("Read", lambda given: {"file_path": given.get("notebook_path")}),
    "LS": ("Glob", lambda given: {"pattern": "*", "path": given.get("path", "")}),
    "Task": ("Agent", dict),
}


class HookEvent(Struct, frozen=True):
    """The fields that bear on a verdict. The host sends more."""

    tool_name: str
    tool_input: Json
    hook_event_name: str = "PreToolUse"
    cwd: str | None = None
    permission_mode: str | None = None
    agent_type: str | None = None
    host: str | None = None
    """capgraph reads the same settings, so it too runs the hook, and says so here."""


class _Theirs(Tool):
    """A tool of the host's, known only by name."""

    def __init__(self, info: ToolInfo) -> None:
        self.info = info

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        raise ToolError(f"Only its host can run {self.info.name}.")


def opinion(event: HookEvent, config: Config) -> Decision | None:
    """None leaves the call to the host's own rules. Raises `CapgraphError` if the call cannot be judged."""
    decision = _judged(event, config)
    if decision and event.host == "capgraph":  # it knows more than we do: its sandbox, its options, its approvals
        cited = {reason.rule.text for reason in decision.reasons if reason.rule and reason.verdict == "deny"}
        return decision if any(rule.text in cited for rule in config.policy.deny) else None
    return decision


def _judged(event: HookEvent, config: Config) -> Decision | None:
    name, translate = _ALIASES.get(event.tool_name, (event.tool_name, dict))
    # The host runs the call, so our sandbox confines nothing, and our servers are not needed.
    agent = _agent(config, event, name)
    servers = [*(server.name for server in config.servers), *agent.shared_servers]
    view = inspect(
        config,
        agent,
        mode=_mode(config, event),
        facts=Facts(cwd=event.cwd and os.path.realpath(event.cwd)),
        tools=[_Theirs(tool_named(name, servers))] if name.startswith("mcp__") else (),
        platform=_PLATFORMS.get(name),
    )
    tool = view.resolve(name)
    if not name.startswith("mcp__") and (tool is None or tool.info.access != "actions"):
        return _by_name(view, event)

    decision = check(view, name, translate(event.tool_input))
    if decision.fault:
        raise CapgraphError(decision.reasons[0].why)
    others = (_by_name(view, event) if name != event.tool_name else None, _unfiltered(view, event))
    decision = min((decision, *filter(None, others)), key=lambda each: VERDICTS.index(each.verdict))
    # An allow from a hook would skip the host's question about leaving its own sandbox.
    return None if decision.verdict == "allow" and event.tool_input.get("dangerouslyDisableSandbox") else decision


def _agent(config: Config, event: HookEvent, name: str) -> AgentDefinition:
    """Its own lists apply. Which tools a role has is the host's affair, and so is an agent that we do not know."""
    agent = {**BUILTIN_AGENTS, **config.agents}.get(event.agent_type or "", MAIN)
    aliased = tuple(replace(rule, tool=name) for rule in agent.tools or () if rule.tool == event.tool_name != name)
    declared = (*agent.shared_servers, *(server.name for server in agent.inline_servers))
    return replace(agent, tools=agent.tools and (*agent.tools, *aliased), shared_servers=declared, inline_servers=())


def _mode(config: Config, event: HookEvent) -> Mode:
    if event.permission_mode is not None and event.permission_mode not in _MODES:
        raise CapgraphError(f"unknown permission_mode {event.permission_mode!r}; the modes are {', '.join(_MODES)}")
    mode = _MODES.get(event.permission_mode or "", config.mode)
    own = {**BUILTIN_AGENTS, **config.agents}.get(event.agent_type or "", MAIN).mode
    return stricter_mode(mode, own or mode)


def _by_name(view: AgentView, event: HookEvent) -> Decision | None:
    """What a rule that names the tool says. We do not know what it does, so nothing else counts."""
    tool = _Theirs(replace(tool_named(event.tool_name), access="free"))
    decision = decide(PreparedCall(tool.info, event.tool_input), view.context)
    is_unsure = decision.verdict == "allow" and view.launch.refuses_writes
    return decision if any(reason.rule for reason in decision.deciding) and not is_unsure else None


def _unfiltered(view: AgentView, event: HookEvent) -> Decision | None:
    """Our Grep withholds denied files from its result. The host's cannot, for rules in files that it does not read."""
    if event.tool_name != "Grep":
        return None
    unseen = [
        rule for rule in view.context.policy.deny if not (rule.source and rule.source.file.endswith(_HOSTS_FILES))
    ]
    folder = os.path.normpath(os.path.join(view.cwd, os.path.expanduser(event.tool_input.get("path") or ".")))
    search = PreparedCall(view.graph.explain("Grep").tool or tool_named("Grep"), {}, [Reads(folder, recursive=True)])
    decision = decide(search, replace(view.context, policy=Policy(allow="Read", deny=unseen), definition=MAIN))
    return None if decision.verdict == "allow" else decision
