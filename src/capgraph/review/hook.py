"""Judging a call that another product is about to run: a Claude Code PreToolUse event."""

import os
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents import calls
from capgraph.agents.actor import Actor
from capgraph.agents.runtime import Runtime
from capgraph.config.load import Config
from capgraph.core.actions import Reads
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.rules import MODES, VERDICTS, Decision, Mode, stricter_mode
from capgraph.core.settings import SandboxSettings
from capgraph.core.tools import Json, Platform, ToolInfo
from capgraph.policy.decide import decide
from capgraph.policy.names import tool_named
from capgraph.policy.policy import Policy
from capgraph.session import wire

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
    runtime = wire(replace(config, servers=(), sandbox=SandboxSettings()), platform=_PLATFORMS.get(name))
    actor = Actor.main(runtime, _agent(runtime, event, name), mode=_mode(runtime, event))
    actor.apply(Effects(cwd=event.cwd and os.path.realpath(event.cwd)))
    if name.startswith("mcp__"):
        servers = [*(server.name for server in config.servers), *actor.definition.shared_servers]
        runtime.offer([_Theirs(tool_named(name, servers))])
    elif name not in runtime.tools or runtime.tools[name].info.access != "actions":
        return _by_name(actor, event)

    decision = calls.check(actor, name, translate(event.tool_input))
    if decision.fault:
        raise CapgraphError(decision.reasons[0].why)
    others = (_by_name(actor, event) if name != event.tool_name else None, _unfiltered(actor, event))
    decision = min((decision, *filter(None, others)), key=lambda each: VERDICTS.index(each.verdict))
    # An allow from a hook would skip the host's question about leaving its own sandbox.
    return None if decision.verdict == "allow" and event.tool_input.get("dangerouslyDisableSandbox") else decision


def _agent(runtime: Runtime, event: HookEvent, name: str) -> AgentDefinition:
    """Its own lists apply. Which tools a role has is the host's affair, and so is an agent that we do not know."""
    agent = runtime.definitions.get(event.agent_type or "", MAIN)
    aliased = tuple(replace(rule, tool=name) for rule in agent.tools or () if rule.tool == event.tool_name != name)
    declared = (*agent.shared_servers, *(server.name for server in agent.inline_servers))
    return replace(agent, tools=agent.tools and (*agent.tools, *aliased), shared_servers=declared, inline_servers=())


def _mode(runtime: Runtime, event: HookEvent) -> Mode:
    if event.permission_mode is not None and event.permission_mode not in _MODES:
        raise CapgraphError(f"unknown permission_mode {event.permission_mode!r}; the modes are {', '.join(_MODES)}")
    mode = _MODES.get(event.permission_mode or "", runtime.config.mode)
    own = runtime.definitions.get(event.agent_type or "", MAIN).mode
    return stricter_mode(mode, own or mode)


def _by_name(actor: Actor, event: HookEvent) -> Decision | None:
    """What a rule that names the tool says. We do not know what it does, so nothing else counts."""
    tool = _Theirs(replace(tool_named(event.tool_name), access="free"))
    decision = actor.runtime.executor.check(actor, tool, event.tool_input)
    is_unsure = decision.verdict == "allow" and actor.launch.refuses_writes
    return decision if any(reason.rule for reason in decision.deciding) and not is_unsure else None


def _unfiltered(actor: Actor, event: HookEvent) -> Decision | None:
    """Our Grep withholds denied files from its result. The host's cannot, for rules in files that it does not read."""
    if event.tool_name != "Grep":
        return None
    unseen = [rule for rule in actor.policy.deny if not (rule.source and rule.source.file.endswith(_HOSTS_FILES))]
    folder = os.path.normpath(os.path.join(actor.cwd, os.path.expanduser(event.tool_input.get("path") or ".")))
    search = PreparedCall(actor.runtime.tools["Grep"].info, {}, [Reads(folder, recursive=True)])
    decision = decide(search, replace(actor.context, policy=Policy(allow="Read", deny=unseen), definition=MAIN))
    return None if decision.verdict == "allow" else decision
