"""A session as an immutable value, from which each agent's context and graph are made.

`check`, the hook and the review commands need nothing more: no runtime, no live agent and no event loop. A live agent
calls the same methods again whenever an input has changed.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, cached_property
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.agents.definitions import BUILTIN_AGENTS, choose_role, find_definition
from capgraph.agents.model_names import ModelNames
from capgraph.agents.sandboxes import Sandboxes
from capgraph.assembly.assemble import assemble
from capgraph.assembly.servers import unavailable, unoffered
from capgraph.config.load import Config
from capgraph.config.spelling import Corrections
from capgraph.core.agents import MAIN, AgentDefinition, Launch, Role
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.facts import Facts, Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.ports import Tool
from capgraph.core.rules import MODES, Mode
from capgraph.core.settings import Environment, Model
from capgraph.core.tools import Catalogue, Platform
from capgraph.executor.prepare import AgentView
from capgraph.policy.conditional_rules import policy_for_visibility
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.system.folders import this_platform
from capgraph.tools.builtins import CallTool, ToolSearch, builtin_tools

NO_TOOLS = Catalogue()
_NO_FACTS = Facts()
_GRAPHS_KEPT = 16


class Served(Struct, frozen=True):
    """What a set of MCP servers offered at one moment."""

    catalogue: Catalogue = NO_TOOLS
    tool: Callable[[str], Tool | None] = lambda name: None
    diagnostics: tuple[Diagnostic, ...] = ()


_NO_SERVERS = Served()


class Setup(Struct, frozen=True, eq=False, dict=True):
    """What all the agents of a session start from. A change makes a new `Setup`, so no cache is stale."""

    config: Config
    environment: Environment
    tools: Mapping[str, Tool]
    """The built-ins and the program's own tools."""
    served: Served = _NO_SERVERS
    """The session's servers."""
    inline: Mapping[str, Served] = field(default_factory=dict)
    """By agent name, the inline servers that have been listed."""
    has_background_approver: bool = False
    sandboxes: Sandboxes = field(default_factory=Sandboxes)

    @classmethod
    def of(
        cls,
        config: Config,
        *,
        tools: Iterable[Tool] = (),
        builtins: bool = True,
        platform: Platform | None = None,
        interactive: bool = True,
        simple: bool = False,
    ) -> Self:
        """A setup with no MCP tools yet. `Servers` adds each server's tools once it has connected."""
        by_name: dict[str, Tool] = {}
        standard = builtin_tools(config.programs) if builtins else []
        for tool in (ToolSearch(config.search), CallTool(), *standard, *tools):
            if by_name.setdefault(tool.info.name, tool) is not tool:
                raise CapgraphError(f"Two tools are named {tool.info.name}. Rename one with @tool(name=...).")
        environment = Environment(platform=platform or this_platform(), interactive=interactive, simple=simple)
        return cls(config, environment, by_name).under(config)

    def under(self, config: Config) -> Self:
        """The same tools and servers under another configuration."""
        environment = replace(self.environment, flags=config.flags, search=config.search, roles=config.roles)
        return replace(self, config=config, environment=environment)

    def without_servers(self) -> Self:
        """As if no server were configured, shared or inline, so that none can be started."""
        agents = {name: replace(agent, inline_servers=()) for name, agent in self.config.agents.items()}
        return replace(self, config=replace(self.config, servers=(), agents=agents))

    @cached_property
    def without_search(self) -> Self:
        """With no tool deferred, for a host that has a tool search of its own."""
        search = replace(self.environment.search, mode="off")
        return replace(self, environment=replace(self.environment, search=search))

    # Tools and definitions

    @property
    def has_builtins(self) -> bool:
        return "Read" in self.tools

    @cached_property
    def catalogue(self) -> Catalogue:
        """Every candidate tool but those of inline servers (R03)."""
        served = self.served.catalogue
        return Catalogue((*(tool.info for tool in self.tools.values()), *served.tools), served.servers)

    @cached_property
    def definitions(self) -> Mapping[str, AgentDefinition]:
        return {**BUILTIN_AGENTS, **self.config.agents}

    def definition(self, name: str | None) -> AgentDefinition:
        return find_definition(self.definitions, name)

    def inline_of(self, definition: AgentDefinition) -> Served:
        return self.inline.get(definition.name, _NO_SERVERS) if definition.inline_servers else _NO_SERVERS

    def tool(self, name: str, definition: AgentDefinition = MAIN) -> Tool | None:
        return self.tools.get(name) or self.inline_of(definition).tool(name) or self.served.tool(name)

    def unavailable(self, definition: AgentDefinition) -> str | None:
        """Why such an agent cannot start, if it cannot. Inline servers count once they have been listed (R33)."""
        listed = self.inline.get(definition.name)
        return unavailable(definition, self.catalogue, listed.catalogue if listed else None)

    def require_available(self, definition: AgentDefinition) -> None:
        if why := self.unavailable(definition):
            raise CapgraphError(f"Agent {definition.name} is not available: {why}. `capgraph show` says more.")

    @property
    def availability(self) -> dict[str, str | None]:
        return {name: self.unavailable(definition) for name, definition in self.definitions.items()}

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        policy, served = self.config.policy, self.served
        misnamed = unoffered((*policy.deny, *policy.ask), served.catalogue) if served.catalogue.tools else ()
        of_inline = (found for each in self.inline.values() for found in each.diagnostics)
        return (*self.config.diagnostics, *served.diagnostics, *misnamed, *of_inline)

    # Contexts

    def agent(
        self,
        name: str | None = None,
        role: Role | None = None,
        mode: Mode | None = None,
        *,
        principal: Principal | None = None,
        facts: Facts = _NO_FACTS,
    ) -> AgentContext:
        """The context of a named agent, by default in the role that the Agent tool would give it.

        `mode` is that of the main thread, which is the agent itself or else its parent.
        """
        main_definition, definition, role = self.choose(name, role, mode)
        main = self.main(main_definition, mode, principal=principal, facts=facts)
        return main if role == "main" else self.child(main, definition, role)

    def choose(
        self, name: str | None, role: Role | None, mode: Mode | None
    ) -> tuple[AgentDefinition, AgentDefinition, Role]:
        """Check a user's choice of agent. Gives the main thread's definition, the agent's, and the agent's role."""
        if mode is not None and mode not in MODES:
            raise CapgraphError(f"There is no mode {mode!r}. Choose from {', '.join(MODES)}.")
        definition = self.definition(name)
        role = choose_role(definition, role, self.environment.flags)
        return definition if role in ("main", "fork") else MAIN, definition, role

    def main(
        self,
        definition: AgentDefinition = MAIN,
        mode: Mode | None = None,
        *,
        policy: Policy | None = None,
        principal: Principal | None = None,
        facts: Facts = _NO_FACTS,
        model: Model | None = None,
    ) -> AgentContext:
        """The context of a main thread. `policy` replaces the configured policy."""
        config = self.config
        return AgentContext(
            policy=self._corrections.policy(policy or config.policy),
            workspace=self.sandboxes.workspace(config.workspace, principal),
            definition=self._corrections.definition(definition),
            launch=Launch("main", mode or definition.mode or config.mode, definition.read_only),
            principal=principal,
            facts=facts,
            environment=self.environment,
            model=model or self.models.named(definition.model),
            agent_types=self.definitions,
            hooks=config.hooks,
            has_background_approver=self.has_background_approver,
        )

    def child(
        self,
        parent: AgentContext,
        definition: AgentDefinition,
        role: Role,
        *,
        model: Model | None = None,
        graph: ToolGraph | None = None,
        mode: Mode | None = None,
        detached: bool = False,
    ) -> AgentContext:
        """The context of an agent below `parent`. Pass the parent's `graph` if the parent has loaded tools."""
        model = model or self.models.named(None if role == "fork" else definition.model, parent=parent.model)
        if graph is None and self.inherits_graph(role):
            graph = self.graph(parent)
        definition = self._corrections.definition(definition)
        return parent.child(definition, role, model, graph=graph, mode=mode, detached=detached)

    def inherits_graph(self, role: Role) -> bool:
        """Whether a child in this role repeats its parent's graph, or is confined to it."""
        return role == "fork" or self.environment.roles.confine_children

    @cached_property
    def models(self) -> ModelNames:
        return ModelNames(self.config.model, self.environment.search)

    @cached_property
    def _corrections(self) -> Corrections:
        return Corrections(self.catalogue)

    # Graphs and views

    def graph(self, context: AgentContext, *, deferring: bool = False) -> ToolGraph:
        """The agent's graph with nothing loaded. Recent graphs are cached, so identical agents assemble once."""
        launch, graphs = context.launch, self._graphs
        inputs = context.policy, context.environment, context.definition, context.principal, launch.parent
        key = *map(id, inputs), context.model.abilities, replace(launch, parent=None), deferring
        if key not in graphs:
            if len(graphs) >= _GRAPHS_KEPT:
                del graphs[next(iter(graphs))]
            own = self.inline_of(context.definition).catalogue
            graphs[key] = graph_of(context, self.catalogue, own, deferring=deferring), inputs
        return graphs[key][0]

    @cached_property
    def _graphs(self) -> dict[Hashable, tuple[ToolGraph, object]]:
        """The key holds `id()`s, so the inputs are kept alive to stop those ids being reused."""
        return {}

    def view(self, context: AgentContext) -> AgentView:
        """All that `prepare` and `check` need."""
        is_on = self.config.sandbox.enabled
        sandbox = cache(lambda: self.sandboxes.to_inspect(self.config, context) if is_on else None)
        return AgentView(context, self.graph(context), lambda name: self.tool(name, context.definition), sandbox)


def graph_of(
    context: AgentContext, catalogue: Catalogue, own: Catalogue = NO_TOOLS, *, deferring: bool = False
) -> ToolGraph:
    """Assemble afresh. `own` holds the tools of the agent's inline servers."""
    environment = replace(context.environment, abilities=context.model.abilities)
    policy = policy_for_visibility(context)
    return assemble(catalogue, environment, policy, context.definition, context.launch, own=own, deferring=deferring)
