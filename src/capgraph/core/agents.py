"""What an agent is (its definition), and how it was started (its launch). The role belongs to the launch."""

from typing import Literal, get_args

from msgspec import Struct

from capgraph.core.diagnostics import Source
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Mode, Rule
from capgraph.core.settings import Hook, ServerConfig

Role = Literal["main", "subagent", "background", "teammate", "fork"]

ROLES: tuple[Role, ...] = get_args(Role)


class AgentDefinition(Struct, frozen=True, kw_only=True):
    name: str
    description: str = ""
    prompt: str = ""
    source: Source | None = None

    tools: tuple[Rule, ...] | None = None
    """None is every tool, and empty is none. A rule with an argument shows its tool and confines it."""
    tools_source: Source | None = None
    disallowed: tuple[Rule, ...] = ()

    mode: Mode | None = None
    read_only: bool = False
    read_only_source: Source | None = None
    model: str | None = None
    """None is the parent's model."""
    max_turns: int | None = None
    background: bool = False
    hooks: tuple[Hook, ...] = ()

    required_servers: tuple[str, ...] = ()
    shared_servers: tuple[str, ...] = ()
    """The session's servers that the agent declares by name."""
    inline_servers: tuple[ServerConfig, ...] = ()


MAIN = AgentDefinition(name="main")
"""The plain main thread."""

AGENT_VARIABLE = "CAPGRAPH_AGENT"
"""Set for every command that an agent runs, so that a script cannot answer an approval by accident or on request."""

FORK = "fork"
"""The agent type that asks for a fork. No definition stands behind it."""


class Launch(Struct, frozen=True):
    role: Role = "main"
    mode: Mode = "default"
    """The mode that the agent runs under, already no looser than its parent's."""
    read_only: bool = False
    """Set by the agent's definition or by an ancestor's."""
    parent: ToolGraph | None = None
    """The parent's graph. A fork repeats it, and `confine_children` keeps a child within it."""
    never_asks: bool = False
    """The agent or an ancestor has `dontAsk`. That holds even where the stricter `plan` is the mode in effect."""
    in_background: bool = False
    """The agent is a background task or works for one, so it may never wait on a dialog (R24)."""

    @property
    def refuses_writes(self) -> bool:
        return self.read_only or self.mode == "plan"
