"""One agent's graph, kept until something that it depends on changes, and shared with the agents that are like it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from capgraph.assembly.assemble import assemble
from capgraph.assembly.deferral import load
from capgraph.core.graph import ToolGraph
from capgraph.core.tools import Catalogue

if TYPE_CHECKING:
    from capgraph.agents.actor import Actor

_KEPT = 16


class Assemblies:
    """A session's latest graphs with nothing loaded, so that a thousand agents of one kind assemble once."""

    def __init__(self) -> None:
        self._catalogue: Catalogue | None = None
        self._graphs: dict[Hashable, tuple[ToolGraph, tuple[object, ...]]] = {}
        """Each with the inputs that its key has the ids of, so that no other object can take one of those."""

    def graph(self, actor: Actor, *, deferring: bool) -> ToolGraph:
        runtime, launch, abilities = actor.runtime, actor.launch, actor.model.abilities
        if runtime.catalogue is not self._catalogue:
            self._catalogue, self._graphs = runtime.catalogue, {}
        inputs = (*_inputs(actor), launch.parent)
        key = (*map(id, inputs), abilities, replace(launch, parent=None), deferring)
        if key not in self._graphs:
            environment = replace(runtime.environment, abilities=abilities)
            graph = assemble(
                self._catalogue, environment, actor.policy, actor.definition, launch, own=actor.own, deferring=deferring
            )
            if len(self._graphs) >= _KEPT:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = graph, inputs
        return self._graphs[key][0]


def _inputs(actor: Actor) -> tuple[object, ...]:
    return actor.runtime.catalogue, actor.own, actor.policy, actor.runtime.environment, actor.definition


class View:
    """Every input of `assemble` is immutable, so comparing a few identities tells that a turn changed nothing."""

    def __init__(self) -> None:
        self._loaded: dict[str, None] = {}
        self._inputs: tuple[object, ...] = ()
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

    def graph(self, actor: Actor) -> ToolGraph:
        launch, abilities = actor.launch, actor.model.abilities
        inputs = (*_inputs(actor), abilities, launch.mode == "plan")
        if not self._inputs or not all(map(operator.is_, inputs, self._inputs)):
            self._unloaded = actor.runtime.assemblies.graph(actor, deferring=self._deferring)
            last = self._unloaded.deferrable[-1:]  # built-ins come first
            self._deferring |= any(tool.origin != "builtin" for tool in last)
            self._inputs, self._graph = inputs, None
        if self._graph is None:
            frozen = launch.role == "fork"  # R22
            self._graph = self._unloaded if frozen else load(self._unloaded, list(self._loaded), abilities.max_tools)
        return self._graph
