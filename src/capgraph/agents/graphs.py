"""Caches of assembled graphs. Every input of `assemble` is immutable, so a few identities tell that nothing changed."""

import operator
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from capgraph.agents.setup import NO_TOOLS, graph_of
from capgraph.assembly.deferral import load
from capgraph.core.graph import ToolGraph
from capgraph.core.tools import Catalogue
from capgraph.policy.context import AgentContext

__all__ = ["NO_TOOLS", "AgentGraph", "SharedGraphs", "graph_of"]

_KEPT = 16


class SharedGraphs:
    """A session's latest graphs, so that a thousand agents of one kind assemble once."""

    def __init__(self) -> None:
        self._catalogue: Catalogue | None = None
        self._graphs: dict[Hashable, tuple[ToolGraph, tuple[object, ...]]] = {}
        """The key holds `id()`s, so the inputs are kept alive to stop those ids being reused."""

    def graph(self, context: AgentContext, catalogue: Catalogue, own: Catalogue, *, deferring: bool) -> ToolGraph:
        if catalogue is not self._catalogue:
            self._catalogue, self._graphs = catalogue, {}
        inputs = (*_inputs(context), own, context.launch.parent)
        key = (*map(id, inputs), context.model.abilities, replace(context.launch, parent=None), deferring)
        if key not in self._graphs:
            if len(self._graphs) >= _KEPT:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = graph_of(context, catalogue, own, deferring=deferring), inputs
        return self._graphs[key][0]


def _inputs(context: AgentContext) -> tuple[object, ...]:
    return context.policy, context.environment, context.definition, context.principal


class AgentGraph:
    """One agent's graph, with the tools that it has loaded."""

    def __init__(self, shared: SharedGraphs) -> None:
        self._shared = shared
        self._loaded: dict[str, None] = {}
        self._inputs: tuple[object, ...] = ()
        self._asked: tuple[object, object, object] = None, None, None
        self._unloaded = ToolGraph()
        self._graph: ToolGraph | None = None
        self._deferring = False

    def load(self, names: Iterable[str]) -> None:
        wanted, graph = dict.fromkeys(names), self._graph
        if graph and any(name in self._loaded and graph.state(name) == "deferred" for name in wanted):
            # The model's limit on tools pushed one out, so these become the newest finds.
            self._loaded = {name: None for name in self._loaded if name not in wanted}
        if not wanted.keys() <= self._loaded.keys():
            self._loaded |= wanted
            self._graph = None

    def current(self, context: AgentContext, catalogue: Catalogue, own: Catalogue) -> ToolGraph:
        last_context, last_catalogue, last_own = self._asked
        if self._graph and context is last_context and catalogue is last_catalogue and own is last_own:
            return self._graph
        abilities = context.model.abilities
        inputs = (*_inputs(context), catalogue, own, abilities, context.mode == "plan")
        if not self._inputs or not all(map(operator.is_, inputs, self._inputs)):
            self._unloaded = self._shared.graph(context, catalogue, own, deferring=self._deferring)
            last = self._unloaded.deferrable[-1:]  # built-ins come first
            self._deferring |= any(tool.origin != "builtin" for tool in last)
            self._inputs, self._graph = inputs, None
        if self._graph is None:
            frozen = context.role == "fork"  # R22
            self._graph = self._unloaded if frozen else load(self._unloaded, list(self._loaded), abilities.max_tools)
        self._asked = context, catalogue, own
        return self._graph
