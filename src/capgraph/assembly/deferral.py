"""The last stage: of the tools that an agent may see, which wait for ToolSearch?"""

from collections.abc import Sequence

from msgspec.structs import replace

from capgraph.core.graph import State, Step, ToolGraph, ToolNode
from capgraph.core.settings import Deferral, Environment
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, ToolInfo

_RESIDENT = Step("deferral", "resident by default")
_ALWAYS = Step("deferral", "alwaysLoad keeps it resident")
_STRANDED = Step("deferral", f"loaded directly, as this agent has no {SEARCH_TOOL}")
_SMALL = Step("deferral", "loaded directly, as the definitions are under the auto threshold")
_FOUND = Step("deferral", f"loaded by {SEARCH_TOOL}")
_WAITING = Step(
    "deferral",
    f"only its name is announced until {SEARCH_TOOL} finds it",
    remedy="to keep it resident, set alwaysLoad on its server or pass --tool-search off",
)


def strategy(visible: Sequence[ToolInfo], environment: Environment) -> Deferral:
    """The model's way to defer, unless the agent lacks the tools to find and call a deferred tool (R40)."""
    wanted = environment.abilities.deferral
    needed = {SEARCH_TOOL, DISPATCH_TOOL} if wanted == "dispatch" else {SEARCH_TOOL}
    return wanted if needed <= {tool.name for tool in visible} else "none"


def settle(
    visible: Sequence[ToolInfo], environment: Environment, deferral: Deferral, *, deferring: bool
) -> list[tuple[State, Step]]:
    """The state of each visible tool before anything is loaded."""
    candidates = [tool for tool in visible if _deferrable(tool)]
    # Built-ins are weighed apart, so that no server can push one out of the prefix (R08).
    defers_builtins = _heavy([tool for tool in candidates if tool.origin == "builtin"], environment)
    defers_mcp = deferring or _heavy(candidates, environment)
    room = environment.abilities.max_tools or len(visible)

    def step_of(tool: ToolInfo) -> Step:
        if not _deferrable(tool):
            return _ALWAYS if tool.origin != "builtin" else _RESIDENT
        if deferral == "none":
            return _STRANDED
        return _WAITING if (defers_builtins if tool.origin == "builtin" else defers_mcp) else _SMALL

    settled: list[tuple[State, Step]] = []
    for step in map(step_of, visible):
        if step is _WAITING:
            settled.append(("deferred", step))
        elif room:
            room -= 1
            settled.append(("loaded", step))
        else:
            reason = f"past this model's limit of {environment.abilities.max_tools} tools"
            settled.append(("removed", Step("deferral", reason, remedy="pass --tool-search on")))
    return settled


def _deferrable(tool: ToolInfo) -> bool:
    return (tool.origin != "builtin" or tool.should_defer) and not tool.always_load


def _heavy(tools: Sequence[ToolInfo], environment: Environment) -> bool:
    if environment.search.mode != "auto":
        return True
    threshold = environment.abilities.context_window * environment.search.threshold / 100
    return sum(tool.spec.tokens for tool in tools) >= threshold


def load(graph: ToolGraph, names: Sequence[str], max_tools: int | None = None) -> ToolGraph:
    """The graph after ToolSearch has found these names, in this order. `graph` must have none loaded yet.

    A name that is not deferred is ignored. Past the model's limit on tools, the oldest finds are dropped.
    """
    wanted = [name for name in dict.fromkeys(names) if graph.state(name) == "deferred"]
    if max_tools is not None and graph.deferral != "dispatch":
        wanted = wanted[max(0, len(graph.resident) + len(wanted) - max_tools) :]
    if not wanted:
        return graph
    return graph.having_found({name: _found(graph.by_name[name]) for name in wanted})


def _found(node: ToolNode) -> ToolNode:
    return replace(node, state="loaded", trail=(*node.trail[:-1], _FOUND))
