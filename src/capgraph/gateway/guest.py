"""The agent that one client acts as."""

from collections.abc import Iterable
from contextvars import ContextVar

from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.runtime import Runtime
from capgraph.agents.tree import Tree
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.core.ports import Tool
from capgraph.core.rules import Mode, Rule
from capgraph.core.settings import Model
from capgraph.executor.prepare import unwrap
from capgraph.gateway.offer import Offer
from capgraph.gateway.results import Relay
from capgraph.mcp.server import ServerTool
from capgraph.policy.policy import Policy

relays: ContextVar[list[Relay]] = ContextVar("relays")
"""Receives the server's tool that the call in hand resolves to."""


class Guest(Actor):
    """A main thread that knows tools by their offered names, and whose approvals are its own."""

    def __init__(self, runtime: Runtime, offer: Offer, agent: str | None, mode: Mode | None, *, shared: bool) -> None:
        """One that is `shared` stands for clients that cannot be told apart, so it holds nothing loaded."""
        self._offer, self._agent, self._asked_mode, self._shared = offer, agent, mode, shared
        definition = runtime.definition(agent)
        self._given_mode = mode or definition.mode or runtime.config.mode
        tree = Tree(runtime)
        super().__init__(runtime, tree, definition, self._given_mode, _dispatching(tree.models.named(definition.model)))
        self.approved: tuple[Rule, ...] = ()
        self._merged: tuple[Policy, tuple[Rule, ...], Policy] = runtime.config.policy, (), runtime.config.policy
        self._offered: tuple[ToolGraph, ToolGraph] | None = None

    @property
    def offered(self) -> ToolGraph:
        graph = self.graph
        if self._offered is None or self._offered[0] is not graph:
            self._offered = graph, self._offer.graph(graph, super().resolve, all_loaded=self._shared)
        return self._offered[1]

    def meant_by(self, call: ToolCall) -> ToolCall:
        """The call inside a CallTool, under the offered name. Refusals quote the usual one, so models try that too."""
        graph = self.offered
        meant = unwrap(call, graph)
        if meant.name not in graph.by_name and (name := self._offer.offered_name(meant.name)) in graph.by_name:
            return replace(meant, name=name)
        return meant

    @property
    def policy(self) -> Policy:
        config = self.runtime.config
        if not self.approved or config.managed_rules_only:
            return config.policy
        if self._merged[0] is not config.policy or self._merged[1] is not self.approved:
            self._merged = config.policy, self.approved, config.policy | Policy(allow=self.approved)
        return self._merged[2]

    def resolve(self, name: str) -> Tool | None:
        tool = super().resolve(self._offer.usual_name(name))
        if isinstance(tool, ServerTool) and (found := relays.get(None)) is not None:
            found.append(tool := Relay(tool))
        return tool

    def load(self, names: Iterable[str]) -> None:
        if not self._shared:
            super().load(map(self._offer.usual_name, names))

    def follow_config(self) -> None:
        """Become what the agent's definition says now."""
        runtime = self.runtime
        self.definition = definition = runtime.definition(self._agent)
        self.model = _dispatching(self.tree.models.named(definition.model))
        if (mode := self._asked_mode or definition.mode or runtime.config.mode) != self._given_mode:
            self._given_mode = mode
            self.switch_mode(mode)
        if self._own_pool:
            self._own_pool.configure(definition.inline_servers, runtime.snapshot.of(definition.name))
        elif definition.inline_servers and self.is_open:
            self._own_pool = runtime.new_pool(definition.inline_servers, "agent-mcp", definition.name)
        if self._own_pool:
            self._own_pool.start()


def _dispatching(model: Model) -> Model:
    """No host says whether it will list again, or how soon its model will see the new list. CallTool works for all."""
    if model.abilities.deferral == "none":
        return model
    return replace(model, abilities=replace(model.abilities, deferral="dispatch"))
