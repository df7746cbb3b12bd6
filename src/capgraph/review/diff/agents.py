"""What each agent gained and lost: its tools as assembly gives them, their cost, and its own definition."""

from collections.abc import Iterator
from contextlib import aclosing

from msgspec import Struct
from msgspec.structs import asdict

from capgraph.config.agents import AGENT
from capgraph.core.agents import AgentDefinition
from capgraph.core.graph import State, ToolGraph
from capgraph.core.rules import MODES, Mode, is_looser
from capgraph.core.tools import SEARCH_TOOL
from capgraph.review.diff.changes import Change, Cost, Effect, ToolChange, declared, field_changes
from capgraph.review.diff.sides import Side
from capgraph.review.reach import Owner, Reach
from capgraph.wiring import wire


class AgentState(Struct, frozen=True):
    """An agent in the role that it is started in by default."""

    definition: AgentDefinition
    graph: ToolGraph
    mode: Mode
    session_mode: Mode

    @property
    def cost(self) -> Cost:
        return Cost(
            loaded=sum(tool.spec.tokens for tool in self.graph.resident),
            deferred=sum(tool.spec.tokens for tool in self.graph.deferrable),
        )


_TEXTS = ("description", "prompt")
_FIELDS = declared(
    AGENT,
    skip=(
        "name",
        "source",
        "tools",
        "tools_source",
        "read_only_source",
        "disallowed",
        "mode",
        "hooks",
        "inline_servers",
        *_TEXTS,
    ),
)


async def view_agents(side: Side) -> dict[Owner, AgentState]:
    """The main thread, under None, and every agent. Nothing is started."""
    runtime = wire(side.config, offline=True, snapshot=side.snapshot)
    async with aclosing(runtime):
        reach = await Reach.of(runtime)
    return {
        None if context.role == "main" else context.definition.name: AgentState(
            context.definition, reach.graph(context), context.mode, side.config.mode
        )
        for context in reach.agents()
    }


def tool_changes(agent: str, before: AgentState | None, after: AgentState | None) -> Iterator[ToolChange]:
    old, new = (seen.graph if seen else ToolGraph() for seen in (before, after))
    powerless = {SEARCH_TOOL}  # it finds only what the agent has
    if before and after and before.mode != "plan" and after.mode == "plan":
        powerless.add("ExitPlanMode")  # all that a subagent can do with it is to hand in its plan
    for name in sorted({*old.by_name, *new.by_name}):
        was, now = old.state(name), new.state(name)
        if was != now:
            is_idle = name in powerless and was == "removed"
            yield ToolChange(agent, name, was, now, "neutral" if is_idle else _effect(was, now))


def _effect(before: State, after: State) -> Effect:
    return "widens" if before == "removed" else "narrows" if after == "removed" else "neutral"


def definition_changes(before: AgentState, after: AgentState) -> Iterator[Change]:
    old, new = before.definition, after.definition
    source = new.source or old.source
    for name in _TEXTS:
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            sizes = f"{len(was):,} characters", f"other text, {len(now):,} characters"
            yield Change("setting", name, *sizes, "neutral", source)
    yield from field_changes("", asdict(old), asdict(new), _FIELDS, source=source)
    looser = any(map(is_looser, _modes(before), _modes(after)))
    if old.mode != new.mode:
        yield Change("setting", "mode", _mode(before), _mode(after), "widens" if looser else "narrows", source)
    elif new.mode and is_looser(before.mode, after.mode):
        yield Change("setting", "mode", before.mode, after.mode, "widens", note="it follows the main thread's")


def _modes(seen: AgentState) -> list[Mode]:
    """Its mode as it is launched, as the main thread, and below a parent that `--mode` has loosened."""
    own = seen.definition.mode
    return [seen.mode, own or seen.session_mode, own or MODES[-1]]


def _mode(seen: AgentState) -> str:
    return seen.definition.mode or f"inherited ({seen.session_mode})"


def introduction(agent: AgentDefinition) -> str:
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
