"""What the executor needs of the agent that it works for, and what it hands back."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from capgraph.core.actions import Spawns
from capgraph.core.agents import AgentDefinition, Launch
from capgraph.core.events import Event
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.ports import Approver, Sandbox, Tool, User, Work
from capgraph.core.rules import Decision, Mode, Rule
from capgraph.core.settings import Hook
from capgraph.core.workspace import Workspace
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy


class Caller(Protocol):
    """Every property is read afresh for each decision, so a change of mode or policy binds the very next one."""

    @property
    def id(self) -> str: ...

    @property
    def definition(self) -> AgentDefinition: ...

    @property
    def launch(self) -> Launch: ...

    @property
    def policy(self) -> Policy: ...

    @property
    def workspace(self) -> Workspace: ...

    @property
    def context(self) -> AgentContext: ...

    def apply(self, effects: Effects) -> None: ...

    @property
    def hooks(self) -> Sequence[Hook]: ...

    @property
    def approver(self) -> Approver | None:
        """None when there is nobody to ask."""

    @property
    def user(self) -> User | None: ...

    @property
    def sandbox(self) -> Sandbox | None:
        """Raises `ToolError` when it is on and unavailable."""

    @property
    def transcript_path(self) -> str | None:
        """None unless capgraph holds the conversation."""

    def resolve(self, name: str) -> Tool | None: ...

    def cannot_start(self, spawn: Spawns) -> str | None:
        """Why its role or a flag rules out this child, or None."""

    def emit(self, event: Event) -> None: ...

    def load(self, names: Iterable[str]) -> None: ...

    def switch_mode(self, mode: Mode | None) -> None: ...

    def start_task(self, description: str, work: Work) -> str: ...

    def remember(self, rules: Sequence[Rule]) -> None: ...


class Outcome(Struct, frozen=True):
    call: ToolCall
    result: ToolResult
    decision: Decision | None = None
    """The last word on it. None when it never came to one: no such tool, bad input, or cancelled first."""
    unanswered: bool = False
    """It was denied only because nobody could be asked."""
