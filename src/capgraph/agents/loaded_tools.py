"""The deferred tools that one agent has loaded, and its graph with those tools in it."""

from collections.abc import Iterable
from operator import is_

from capgraph.agents.setup import Setup
from capgraph.assembly.deferral import load
from capgraph.core.graph import ToolGraph
from capgraph.policy.context import AgentContext


class ToolLoader:
    """`graph` returns the same object until an input changes, so that callers can detect a change with `is`."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._context: AgentContext | None = None
        self._inputs: tuple[object, ...] = ()
        self._unloaded = ToolGraph()
        self._graph: ToolGraph | None = None
        self._deferring = False
        """Once MCP tools have been deferred they stay deferred, even if a server leaves and the rest would fit."""

    def add(self, names: Iterable[str]) -> None:
        wanted, graph = dict.fromkeys(names), self._graph
        if graph and any(name in self._names and graph.state(name) == "deferred" for name in wanted):
            # The model's limit on tools evicted a wanted tool, so move the wanted tools to the newest end.
            self._names = {name: None for name in self._names if name not in wanted}
        if not wanted.keys() <= self._names.keys():
            self._names |= wanted
            self._graph = None

    def graph(self, setup: Setup, context: AgentContext) -> ToolGraph:
        if self._graph and context is self._context:
            return self._graph
        abilities = context.model.abilities
        inputs = setup, context.policy, context.definition, context.principal, abilities, context.mode == "plan"
        if not self._inputs or not all(map(is_, inputs, self._inputs)):
            self._unloaded = setup.graph(context, deferring=self._deferring)
            last = self._unloaded.deferrable[-1:]  # built-ins come first
            self._deferring |= any(tool.origin != "builtin" for tool in last)
            self._inputs, self._graph = inputs, None
        if self._graph is None:
            frozen = context.role == "fork"  # R22
            self._graph = self._unloaded if frozen else load(self._unloaded, list(self._names), abilities.max_tools)
        self._context = context
        return self._graph
