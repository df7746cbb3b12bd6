"""Everything about an agent that a verdict or a graph depends on, as one immutable value."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import Spawns
from capgraph.core.agents import FORK, MAIN, AgentDefinition, Launch, Role
from capgraph.core.facts import Facts, Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Mode, stricter_mode
from capgraph.core.settings import Environment, Hook, Model
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy


class AgentContext(Struct, frozen=True, kw_only=True):
    """`check` and `explain` need nothing else. A live agent makes a new context after any change."""

    policy: Policy
    workspace: Workspace
    definition: AgentDefinition = MAIN
    launch: Launch = Launch()
    principal: Principal | None = None
    facts: Facts = Facts()
    environment: Environment = Environment()
    model: Model = Model("anthropic", "")
    agent_types: Mapping[str, AgentDefinition] | None = None
    """The definitions that the agent could start. None under a host, which starts its own agents."""
    hooks: tuple[Hook, ...] = ()
    """The hooks of the settings files. The definition holds the agent's own."""
    has_background_approver: bool = False

    @property
    def cwd(self) -> str:
        return self.facts.cwd or self.workspace.root

    @property
    def role(self) -> Role:
        return self.launch.role

    @property
    def mode(self) -> Mode:
        return self.launch.mode

    def role_for(self, spawn: Spawns) -> Role:
        """The role of the child that an Agent call would start."""
        if spawn.agent_type == FORK:
            return "fork"
        if spawn.name and "teams" in self.environment.flags:
            return "teammate"
        definition = (self.agent_types or {}).get(spawn.agent_type)
        return "background" if spawn.background or (definition and definition.background) else "subagent"

    def child(
        self,
        definition: AgentDefinition,
        role: Role,
        model: Model,
        *,
        graph: ToolGraph | None = None,
        mode: Mode | None = None,
        detached: bool = False,
    ) -> AgentContext:
        """The context of a child agent, which is never looser than its parent's.

        `graph` is the parent's graph, for a fork or a confined child. `mode` replaces the definition's mode.
        """
        above = self.launch
        launch = Launch(
            role,
            stricter_mode(mode or definition.mode or above.mode, above.mode),
            read_only=above.read_only or definition.read_only,
            parent=graph if role == "fork" or self.environment.roles.confine_children else None,
            never_asks=above.never_asks or "dontAsk" in (above.mode, mode, definition.mode),
            in_background=above.in_background or detached or role in ("background", "teammate"),
        )
        facts = replace(self.facts, todos=(), seen=self.facts.seen if role == "fork" else {})
        return replace(self, definition=definition, launch=launch, model=model, facts=facts)
