"""The interfaces between a tool and the world around its call. Higher layers implement them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

from msgspec import Struct

from capgraph.core.actions import Action, InSandbox, LeavesSandbox, Reads, Sandboxed, Writes
from capgraph.core.agents import Launch
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Effects, Facts, Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolResult
from capgraph.core.rules import Decision, Mode, Rule
from capgraph.core.tools import Json, ToolInfo
from capgraph.core.workspace import Workspace


class ToolError(CapgraphError):
    """Raised by a tool to fail its call. The model reads the text."""


class ApprovalRequest(Struct, frozen=True, kw_only=True):
    agent: str
    agent_id: str
    call_id: str
    tool: str
    arguments: Json
    decision: Decision
    suggested: tuple[Rule, ...] = ()
    """The narrowest rules that would allow this from now on. Empty when none is safe to offer."""
    preview: str | None = None
    """A unified diff, for a call that edits a file."""
    late: bool = False
    """The request is for an action, such as a redirect, that came up while the call was running."""
    principal: Principal | None = None
    conversation_id: str = ""


class Approval(Struct, frozen=True):
    allowed: bool
    remember: bool = False
    """Save the suggested rules."""
    message: str | None = None
    """Passed on to the model."""
    by: str | None = None
    """Who answered, for the audit log."""


Approver = Callable[[ApprovalRequest], Awaitable[Approval]]
Elicitor = Callable[[Json], Awaitable[Json]]
"""Takes the parameters of an MCP elicitation and gives its result, both in wire form."""


class Question(Struct, frozen=True):
    text: str
    options: tuple[tuple[str, str], ...] = ()
    """The choices, as pairs of a label and its description."""
    multiple: bool = False


class User(Protocol):
    """The person at the main thread."""

    async def answer(self, question: Question) -> str: ...

    async def review_plan(self, plan: str) -> Approval: ...


class Confined(Protocol):
    """One command, ready to start inside the sandbox."""

    @property
    def argv(self) -> Sequence[str]: ...

    @property
    def env(self) -> Mapping[str, str]: ...

    @property
    def pass_fds(self) -> Sequence[int]: ...

    @property
    def hosts(self) -> Sequence[str]:
        """The hosts outside the sandbox that the command has connected to."""

    @property
    def written(self) -> Collection[str] | None:
        """Every real path that the command created or opened for writing. None where the backend cannot see that."""

    def finish(self, status: int | None, output: str) -> Sequence[str]:
        """Call after the command has ended. Returns notes on what was blocked or quarantined, each with its remedy.

        Raises `ToolError` when it was the sandbox that failed, and not the command.
        """


class SandboxInfo(Protocol):
    """What one agent's sandbox would do with a call. It runs nothing, so `check` and the hook have it too."""

    def describe(self, actions: Sequence[Action], *, cwd: str, leave: bool) -> Sandboxed | LeavesSandbox | None:
        """How a command with these actions would run. None if the settings exclude it from the sandbox."""

    def permits(self, action: Reads | Writes) -> InSandbox:
        """Whether a command could do this without asking."""

    def locate(self, path: str) -> str:
        """Map a path inside the sandbox to the real path. The two differ under the session's private /tmp."""


class Sandbox(SandboxInfo, Protocol):
    """The sandbox of a live agent, which also runs its commands."""

    def confine(
        self,
        argv: Sequence[str],
        *,
        cwd: str,
        env: Mapping[str, str],
        sandboxed: Sandboxed | None = None,
        authorise: Callable[[Action], Awaitable[Decision]] | None = None,
        long_running: bool = False,
        passed: Collection[str] = (),
    ) -> AbstractAsyncContextManager[Confined]:
        """Prepare a command.

        `sandboxed` is the action from `describe` that was allowed. `authorise` is asked about hosts that no rule names.
        A `long_running` command runs while the user works. `passed` names secret variables to pass to the command.
        """


Work = Callable[[Callable[[str], None]], Awaitable[ToolResult]]
"""What a background task does. It is handed a function that takes its output."""


class BackgroundTasks(Protocol):
    """The commands and agents that one agent runs in the background."""

    def start(self, description: str, work: Work) -> str: ...

    async def output(self, task_id: str, wait: float) -> ToolResult: ...

    async def stop(self, task_id: str) -> ToolResult: ...


class SpawnRequest(Struct, frozen=True):
    """What an Agent call asks for."""

    description: str
    prompt: str
    agent_type: str
    model: str | None = None
    background: bool = False
    name: str | None = None


TaskStatus = Literal["pending", "in_progress", "completed"]


class TeamMember(Protocol):
    """A team, as one of its members acts on it. Each method gives the text of the result."""

    def send(self, to: str, message: str) -> str: ...

    def create(self, subject: str, description: str) -> str: ...

    def listing(self) -> str: ...

    def update(self, task_id: str, status: TaskStatus) -> str: ...


class InputContext(Protocol):
    """What a tool may use to read its input. `check` has this too, so nothing in it needs a live agent."""

    @property
    def workspace(self) -> Workspace: ...

    @property
    def facts(self) -> Facts: ...

    @property
    def cwd(self) -> str: ...

    @property
    def launch(self) -> Launch: ...

    @property
    def sandbox(self) -> SandboxInfo | None:
        """None if the sandbox is off. Raises `ToolError` if it is on but unavailable."""


class Context(InputContext, Protocol):
    """What a tool may use while it runs."""

    @property
    def sandbox(self) -> Sandbox | None: ...

    @property
    def call_id(self) -> str: ...

    @property
    def agent_id(self) -> str: ...

    @property
    def conversation_id(self) -> str: ...

    @property
    def principal(self) -> Principal | None: ...

    @property
    def deps(self) -> Any:
        """What the program gave this conversation for its tools."""

    @property
    def framework(self) -> Any:
        """The context object of the framework whose loop made the call, if one did."""

    @property
    def direct(self) -> bool:
        """Whether a program or a person made the call, rather than a model."""

    @property
    def graph(self) -> ToolGraph: ...

    @property
    def actions(self) -> Sequence[Action]:
        """What was authorised."""

    @property
    def user(self) -> User | None: ...

    @property
    def elicitor(self) -> Elicitor | None: ...

    @property
    def tasks(self) -> BackgroundTasks: ...

    @property
    def team(self) -> TeamMember: ...

    async def spawn(self, request: SpawnRequest) -> ToolResult:
        """Start a child agent. Gives its report, or its task id if it runs in the background."""

    def progress(self, message: str | None = None, done: float | None = None, total: float | None = None) -> None: ...

    def report(self, effects: Effects) -> None:
        """Change the facts when this call has finished, whether or not it succeeded."""

    def may_read(self, path: str) -> bool:
        """False when a rule keeps this path from the agent. For filtering the results of a search."""

    async def authorise(self, action: Action) -> Decision:
        """Judge an action that came up while running, such as a redirect. The verdict is allow or deny."""

    def switch_mode(self, mode: Mode | None) -> None:
        """Change this agent's own mode once the call's turn comes. None leaves plan mode."""

    def report_written(self, paths: Collection[str] | None) -> None:
        """The call wrote these paths and no others, so `undo` attributes any other write to the user."""

    def start_task(self, description: str, work: Work) -> str:
        """Run `work` in the background and give its task id. It may go on using `authorise` and `report`."""


class Tool(ABC):
    """A tool with its behaviour. The executor normalises, validates, authorises, and runs that same value."""

    info: ToolInfo

    @property
    def schema(self) -> Json:
        """The schema that input is validated against. This is the original, even if the model saw a fitted schema."""
        return self.info.spec.input_schema

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        """The canonical form of input that is not yet validated. It never changes its argument."""
        return arguments

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return ()

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        """Whether this input may run beside other such calls."""
        return self.info.access == "reads"

    def preview(self, arguments: Json, context: Context) -> str | None:
        """The change as a unified diff, for whoever approves it."""
        return None

    @abstractmethod
    async def run(self, arguments: Json, context: Context) -> ToolResult:
        """Cancellation arrives as `asyncio.CancelledError`, and must leave nothing running."""
