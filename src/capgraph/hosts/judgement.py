"""The verdict on a host's call, which is translated to our tools, prepared and decided. Nothing is stored here.

A host's own search knows nothing of our rules, and asking would stop nearly every search of a project that has a
`.env`. So a search is allowed, and `SearchFilter` finds the denied files, to skip them or drop them from the result.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.agents.sandboxes import Sandboxes
from capgraph.agents.setup import Setup
from capgraph.config.load import Config
from capgraph.config.mcp_files import GATEWAY
from capgraph.config.spelling import Corrections
from capgraph.core.actions import Reads, Sandboxed, Writes
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.facts import Facts
from capgraph.core.graph import prefix_of
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.paths import within
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.rules import Decision, Reason, stricter_mode
from capgraph.core.settings import Model
from capgraph.core.tables import ToolTraits
from capgraph.core.tools import Catalogue, Json, Platform, ToolInfo
from capgraph.executor.history import History
from capgraph.executor.prepare import AgentView, Unavailable, prepare
from capgraph.executor.read_filter import ReadFilter
from capgraph.hosts.host import Host, HostEvent, SearchMatches, TranslatedCall
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide, decision_of
from capgraph.policy.judges.steps import CallCheck
from capgraph.policy.protections import BUILT_IN
from capgraph.policy.rules.names import tool_named
from capgraph.policy.rules.resources import FETCHES
from capgraph.sandbox.layout import TEMP
from capgraph.system.files import LocalFiles

_UNSANDBOXED = "# dangerouslyDisableSandbox"
"""Most hosts' shell tools have no such field, so a command asks to leave the sandbox by starting with this line."""

_PLATFORMS: dict[str, Platform] = {"Bash": "linux", "PowerShell": "windows"}
"""The platform to assemble for, so that the shell which a host calls is in the graph on any system."""
_ANY_MODEL = Model("anthropic", "")
_LEFT_TO_HOSTS = ("WebSearch", "Skill")
"""Tools that several hosts have and we lack. Each host's name for them is translated, so one rule covers all hosts."""


class Judgement(Struct, frozen=True):
    context: AgentContext
    call: PreparedCall
    """The host's call as a call of our tool. For a patch, one call with the actions on all its files."""
    decision: Decision | None
    """None leaves the call to the host's own rules."""
    backend: str = ""
    """The sandbox that a command was judged to run in."""
    relocated: Json = {}
    """New values for the input's paths in /tmp, which were judged as paths in the sandbox's private /tmp."""

    @property
    def sandboxed(self) -> Sandboxed | None:
        return next((action for action in self.call.actions if isinstance(action, Sandboxed)), None)


class _HostTool(Tool):
    """A tool of which only the name is known."""

    def __init__(self, info: ToolInfo) -> None:
        self.info = info

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        raise ToolError(f"Only its host can run {self.info.name}.")


def judge(
    host: Host, event: HostEvent, config: Config, facts: Facts, *, confines: bool, history: History | None = None
) -> Judgement:
    """`confines` says that commands will run in our sandbox. Raises `CapgraphError` if the call cannot be judged."""
    calls = _translated(host, event, config)
    name = calls[0].tool
    view = _view(host, event, config, facts, name)

    def with_history(view: AgentView, call: PreparedCall) -> AgentView:
        return replace(view, context=history.recall(call, view.context)) if history else view

    if event.tool in host.harmless or name in _LEFT_TO_HOSTS or is_for_gateway(event):
        call = _name_only(name, calls[0].arguments)
        context = with_history(view, call).context
        return Judgement(context, call, _by_rules_alone(context, call, _name_only(event.tool, event.input)))

    view = with_history(view, _name_only(name, {}))  # labels bear on the sandbox, and so on how the call is prepared
    sandboxes = Sandboxes(config.workspace.root, event.conversation)
    open_sandbox = cache(partial(sandboxes.to_inspect, config, view.context, relocates=host.redirects_paths))
    if confines and name != "PowerShell":
        view = replace(view, open_sandbox=open_sandbox)
    try:
        parts = [prepare(ToolCall("", call.tool, call.arguments), view, hypothetical=True)[1] for call in calls]
    except Unavailable as error:
        return Judgement(view.context, _name_only(name, event.input), error.decision)

    context = reduce(with_history, parts, view).context
    call, decision = _joined(parts, event), _decide_all(parts, context, event if event.tool != name else None)
    # An allow would skip the host's question about leaving its own sandbox.
    leaves_sandbox = decision.verdict == "allow" and not confines and event.input.get("dangerouslyDisableSandbox")
    return Judgement(
        context,
        call,
        None if leaves_sandbox or _is_only_in_scratch(event, call, decision) else decision,
        backend=open_sandbox().backend.name if confines and name == "Bash" else "",
        relocated=_relocated(event, call) if confines and host.redirects_paths and event.tool == name else {},
    )


def _decide_all(parts: Sequence[PreparedCall], context: AgentContext, renamed: HostEvent | None) -> Decision:
    """One decision for all the parts. If the tool was `renamed`, a deny or ask on the host's name counts too."""
    decisions = [decide(part, context) for part in parts]
    if fault := next((each for each in decisions if each.fault), None):
        raise ToolError(fault.reasons[0].why)
    named = _by_rules_alone(context, _name_only(renamed.tool, renamed.input)) if renamed else None
    if named and named.verdict != "allow":
        decisions.append(named)
    return decision_of(reason for each in decisions for reason in each.reasons)


def _translated(host: Host, event: HostEvent, config: Config) -> Sequence[TranslatedCall]:
    """Calls of our tools, or else the host's call under its own name."""
    translate = host.tools.get(event.tool)
    if not (calls := translate(event.input) if translate else ()):
        return [TranslatedCall(_spelt_as_in_rules(event.tool, config), event.input)]
    if calls[0].tool == "Bash" and str(calls[0].arguments.get("command")).startswith(_UNSANDBOXED):
        return [TranslatedCall("Bash", calls[0].arguments | {"dangerouslyDisableSandbox": True})]
    return calls


def _joined(parts: Sequence[PreparedCall], event: HostEvent) -> PreparedCall:
    """One call for the audit log and the checkpoint. It lists a patch's files, since the log cuts a long text."""
    if len(parts) == 1:
        return parts[0]
    actions = tuple(action for part in parts for action in part.actions)
    files = [action.path for action in actions if isinstance(action, Writes)]
    return PreparedCall(parts[0].tool, event.input | {"files": files} if files else event.input, actions)


def _relocated(event: HostEvent, call: PreparedCall) -> Json:
    """The paths in /tmp that preparing has moved into the sandbox's own."""
    given = ((field, event.input.get(field)) for field in ("file_path", "notebook_path", "path"))
    in_temp = (field for field, path in given if isinstance(path, str) and within(os.path.normpath(path), TEMP))
    return {field: call.arguments[field] for field in in_temp if call.arguments[field] != event.input[field]}


def is_for_gateway(event: HostEvent) -> bool:
    """The gateway judges, asks about, counts and logs these calls, so the hook must not."""
    if not event.tool.startswith("mcp__"):  # a host reads MCP resources with a tool of its own
        return "mcp" in event.tool.lower() and event.input.get("server") == GATEWAY
    return event.server == GATEWAY if event.server else event.tool.startswith(prefix_of(GATEWAY))


def _view(host: Host, event: HostEvent, config: Config, facts: Facts, name: str) -> AgentView:
    """The calling agent's view, with our built-ins. A tool that we lack is added as a stand-in with just its name."""
    agent, mode = _agent(event, config, name), event.mode or config.mode
    servers = [*(server.name for server in config.servers), *agent.shared_servers, *filter(None, [event.server])]
    stand_in = _HostTool(tool_named(name, servers))
    is_direct = name.startswith("mcp__") and not is_for_gateway(event)
    if is_direct and all(rule.tool != name for rule in config.policy.allow):  # a restriction may have misspelt it
        config = replace(config, policy=Corrections(Catalogue((stand_in.info,))).doubts(config.policy))
    if host.name == "claude":  # Claude Code runs the hooks in its own settings, so we need not ask in their place
        ours = (hook for hook in config.hooks if not (hook.source and hook.source.file.endswith(".json")))
        config = replace(config, hooks=tuple(ours))
    setup = Setup.of(config, platform=_PLATFORMS.get(name))
    context = setup.main(agent, stricter_mode(mode, agent.mode or mode), facts=facts, model=_ANY_MODEL)
    context = replace(context, definition=agent, agent_types=None)  # the host has tools and agents that we do not know
    if not (event.tool in host.tools and (name in setup.tools or name in FETCHES)):
        setup = replace(setup, tools={**setup.tools, stand_in.info.name: stand_in})
    launch = replace(context.launch, never_asks="dontAsk" in (mode, agent.mode))
    return AgentView(replace(context, launch=launch), setup.graph(context), setup.tools.get)


def _agent(event: HostEvent, config: Config, name: str) -> AgentDefinition:
    """The calling agent's definition, for its tool lists. An unknown agent counts as the main thread."""
    agent = {**BUILTIN_AGENTS, **config.agents}.get(event.agent or "", MAIN)
    aliased = tuple(replace(rule, tool=name) for rule in agent.tools or () if rule.tool == event.tool != name)
    declared = (*agent.shared_servers, *(server.name for server in agent.inline_servers))
    return replace(agent, tools=agent.tools and (*agent.tools, *aliased), shared_servers=declared, inline_servers=())


def _spelt_as_in_rules(name: str, config: Config) -> str:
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


def _name_only(name: str, arguments: Json) -> PreparedCall:
    """A call with no actions, which only a rule on its name can match. Only a web search brings untrusted text."""
    traits = None if name == "WebSearch" else ToolTraits(returns=())
    return PreparedCall(replace(tool_named(name), access="free", traits=traits), arguments)


def _by_rules_alone(context: AgentContext, *calls: PreparedCall) -> Decision | None:
    """The decision of the rules that name the tool, if any. Where writes are refused, ignore an allow: it may write."""
    reasons = [reason for call in calls for reason in decide(call, context).reasons if reason.rule]
    decision = decision_of(reasons)
    return decision if reasons and not (decision.verdict == "allow" and context.launch.refuses_writes) else None


def _is_only_in_scratch(event: HostEvent, call: PreparedCall, decision: Decision) -> bool:
    """Whether only our defaults object, to a call that touches nothing but the host's own folders."""
    real = LocalFiles().real
    scratch = [real(folder) for folder in event.scratch]
    return (
        decision.verdict != "allow"
        and bool(call.actions)
        and not any(map(_cites_users_rule, decision.deciding))
        and all(
            isinstance(action, Reads | Writes) and any(within(real(action.path), at) for at in scratch)
            for action in call.actions
        )
    )


def _cites_users_rule(reason: Reason) -> bool:
    return reason.rule is not None and reason.rule.source != BUILT_IN


class SearchFilter:
    """The files that the policy withholds from one search."""

    def __init__(self, judgement: Judgement) -> None:
        self._judgement, self._top = judgement, judgement.call.arguments["path"]
        self._filter = ReadFilter(CallCheck(judgement.call, judgement.context), judgement.decision)

    @property
    def is_needed(self) -> bool:
        read_everything = replace(self._judgement.call, actions=[Reads(self._top, recursive=True)])
        return decide(read_everything, self._judgement.context).verdict != "allow"

    def withheld(self) -> Iterator[str]:
        """The files and folders to skip, relative to the folder that is searched. Searches follow no links."""
        for folder, folders, files in os.walk(self._top):
            closed = [name for name in (*folders, *files) if not self._filter.passes(os.path.join(folder, name))]
            yield from (os.path.relpath(os.path.join(folder, name), self._top) for name in closed)
            folders[:] = [name for name in folders if name not in closed and name != ".git"]

    def screened(self, matches: SearchMatches) -> list[str]:
        """Rebuild the result even when nothing is dropped, so its wording never shows that a denied file matched."""
        folder = self._top if os.path.isdir(self._top) else os.path.dirname(self._top)
        found = ((os.path.normpath(os.path.join(folder, path)), text) for path, text in matches)
        return [text for path, text in found if os.path.lexists(path) and self._filter.passes(path)]
