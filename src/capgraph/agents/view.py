"""One agent's graph, kept until something that it depends on changes."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from capgraph.assembly.assemble import assemble
from capgraph.assembly.deferral import load
from capgraph.core.graph import ToolGraph

if TYPE_CHECKING:
    from capgraph.agents.actor import Actor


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
        runtime, launch, abilities = actor.runtime, actor.launch, actor.model.abilities
        catalogue, own, policy = runtime.catalogue, actor.own, actor.policy
        inputs = (catalogue, own, policy, runtime.environment, actor.definition, abilities, launch.mode == "plan")
        if not self._inputs or not all(map(operator.is_, inputs, self._inputs)):
            environment = replace(runtime.environment, abilities=abilities)
            self._unloaded = assemble(
                catalogue, environment, policy, actor.definition, launch, own=own, deferring=self._deferring
            )
            self._deferring |= any(tool.origin != "builtin" for tool in self._unloaded.deferrable)
            self._inputs, self._graph = inputs, None
        if self._graph is None:
            frozen = launch.role == "fork"  # R22
            self._graph = self._unloaded if frozen else load(self._unloaded, list(self._loaded), abilities.max_tools)
        return self._graph
