"""What each agent gained and lost: its tools as assembly gives them, their cost, and its own definition."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.config.agents import AGENT
from capgraph.config.load import Config
from capgraph.core.agents import AgentDefinition
from capgraph.core.graph import State, ToolGraph
from capgraph.core.rules import MODES, Mode, Rule, is_looser
from capgraph.core.tools import SEARCH_TOOL
from capgraph.policy.comparison import Covering, entries
from capgraph.policy.rules.matcher import Entry
from capgraph.policy.rules.parse import kind_of
from capgraph.review.diff.changes import Change, Cost, Effect, ToolChange, declared, field_changes
from capgraph.review.diff.settings import entry_changes, hook_changes
from capgraph.review.diff.sides import Side
from capgraph.review.reach import Owner, Reach

_EVERY_TOOL = (Rule("every tool", "*"),)

_TEXTS = ("description", "prompt")
_COMPARED_APART = ("name", "tools", "disallowed", "mode", "hooks", "inline_servers", *_TEXTS)
_KEYS = declared(AGENT, skip=(*_COMPARED_APART, "source", "tools_source", "read_only_source"))


class AgentState(Struct, frozen=True):
    """An agent in the role that it is started in by default."""

    definition: AgentDefinition
    graph: ToolGraph
    mode: Mode
    config: Config

    @property
    def cost(self) -> Cost:
        return Cost(
            loaded=sum(tool.spec.tokens for tool in self.graph.resident),
            deferred=sum(tool.spec.tokens for tool in self.graph.deferrable),
        )


async def agent_states(side: Side) -> dict[Owner, AgentState]:
    """The main thread, under None, and every agent. No server is started."""
    setup = Setup.of(side.config)
    async with Servers(setup, offline=True, snapshot=side.snapshot) as servers:
        reach = Reach(await servers.listed(setup.definitions.values()))
    return {
        None if context.role == "main" else context.definition.name: AgentState(
            context.definition, reach.graph(context), context.mode, side.config
        )
        for context in reach.agents()
    }


def tool_changes(agent: str, before: AgentState | None, after: AgentState | None) -> Iterator[ToolChange]:
    old, new = (state.graph if state else ToolGraph() for state in (before, after))
    powerless = {SEARCH_TOOL}  # ToolSearch finds only what the agent has
    if before and after and before.mode != "plan" and after.mode == "plan":
        powerless.add("ExitPlanMode")  # it only lets a subagent hand in its plan
    for name in sorted({*old.by_name, *new.by_name}):
        was, now = old.state(name), new.state(name)
        if was != now:
            is_harmless = name in powerless and was == "removed"
            yield ToolChange(agent, name, was, now, "neutral" if is_harmless else _effect(was, now))


def _effect(before: State, after: State) -> Effect:
    return "widens" if before == "removed" else "narrows" if after == "removed" else "neutral"


def definition_changes(before: AgentState | None, after: AgentState | None, covering: Covering) -> Iterator[Change]:
    if before and after:
        yield from _field_changes(before, after)
        yield from _tool_list_changes(before, after, covering)
    elif after:
        yield Change("agent", "agent", None, _summary(after.definition), "widens", after.definition.source)
    elif before:
        yield Change("agent", "agent", _summary(before.definition), None, "narrows", before.definition.source)
    if after:
        yield from hook_changes(before.definition.hooks if before else (), after.definition.hooks)


def _summary(agent: AgentDefinition) -> str:
    """The limits of an agent that is new or gone, in a line."""
    traits = (
        "every tool" if agent.tools is None else f"tools {', '.join(map(str, agent.tools)) or 'none'}",
        "read-only" if agent.read_only else None,
        agent.mode and f"{agent.mode} mode",
        "in the background" if agent.background else None,
        f"without {', '.join(map(str, agent.disallowed))}" if agent.disallowed else None,
        f"declares {', '.join(agent.shared_servers)}" if agent.shared_servers else None,
    )
    return "; ".join(filter(None, traits))


def _field_changes(before: AgentState, after: AgentState) -> Iterator[Change]:
    old, new = before.definition, after.definition
    source = new.source or old.source
    for name in _TEXTS:
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            sizes = f"{len(was):,} characters", f"other text, {len(now):,} characters"
            yield Change("setting", name, *sizes, "neutral", source)
    yield from field_changes("", asdict(old), asdict(new), _KEYS, source=source)
    if old.mode != new.mode:
        is_wider = any(map(is_looser, _possible_modes(before), _possible_modes(after)))
        was, now = (state.definition.mode or f"inherited ({state.config.mode})" for state in (before, after))
        yield Change("setting", "mode", was, now, "widens" if is_wider else "narrows", source)
    elif new.mode and is_looser(before.mode, after.mode):
        yield Change("setting", "mode", before.mode, after.mode, "widens", note="it follows the main thread's")


def _possible_modes(state: AgentState) -> list[Mode]:
    """The agent's mode as it is launched, as the main thread, and below a parent that `--mode` has loosened."""
    own = state.definition.mode
    return [state.mode, own or state.config.mode, own or MODES[-1]]


def _tool_list_changes(was: AgentState, now: AgentState, covering: Covering) -> Iterator[Change]:
    before, after = was.definition, now.definition
    old, new = (entries(_EVERY_TOOL if agent.tools is None else agent.tools, "tools") for agent in (before, after))
    for change in entry_changes("tools", covering.uncovered(new, old), "widens", added=True):
        yield replace(change, source=change.source or after.source)
    for entry in covering.uncovered(old, new):
        # An agent keeps a declared server's tools without an entry in `tools`, so removing the entry lifts its limit.
        frees = _declares_servers(after) and kind_of(entry.rule) == "parameter"
        yield from entry_changes("tools", [entry], "widens" if frees else "narrows", added=False)
    old, new = (entries(agent.disallowed, "disallowedTools") for agent in (before, after))
    old_denies, new_denies = (entries(state.config.policy.deny, "deny") for state in (was, now))
    gone = [entry for entry in covering.uncovered(old, new + new_denies) if _matters(entry, after, covering)]
    come = [entry for entry in covering.uncovered(new, old + old_denies) if _matters(entry, before, covering)]
    yield from entry_changes("disallowedTools", gone, "widens", added=False)
    yield from entry_changes("disallowedTools", come, "narrows", added=True)


def _declares_servers(agent: AgentDefinition) -> bool:
    return bool(agent.shared_servers or agent.inline_servers)


def _matters(disallowed: Entry, agent: AgentDefinition, covering: Covering) -> bool:
    """Disallowing a tool changes nothing if `tools` leaves it out. A rule on a path or a domain always matters."""
    rule = disallowed.rule
    if agent.tools is None or _declares_servers(agent) or kind_of(rule) in ("read", "edit", "domain"):
        return True
    return any(covering.overlap(rule.tool, own.tool) for own in agent.tools)
