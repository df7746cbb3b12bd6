"""What a call needs of its session (`Services`), its agent (`Caller`) and its submitter, and what its tool is given."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol

from msgspec import Struct

from capgraph.core.actions import Action
from capgraph.core.agents import Launch
from capgraph.core.calls import Outcome, PreparedCall
from capgraph.core.events import CallProgress, Event, Warned
from capgraph.core.facts import Effects, Facts, Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Approver, BackgroundTasks, Elicitor, Sandbox, SpawnRequest, TeamMember, Tool, User, Work
from capgraph.core.rules import Decision, Mode, Reason, Rule
from capgraph.core.settings import Limits
from capgraph.core.tools import Json
from capgraph.core.workspace import Workspace
from capgraph.executor.audit import AuditLog
from capgraph.executor.history import History
from capgraph.executor.prepare import AgentView
from capgraph.executor.read_filter import ReadFilter
from capgraph.executor.responders import ApproverLocks, Responders
from capgraph.policy.context import AgentContext
from capgraph.policy.judges.steps import CallCheck
from capgraph.store.store import Store
from capgraph.undo.checkpoints import Checkpoints

Spawner = Callable[[SpawnRequest, "CallContext"], Awaitable[ToolResult]]


class Services(Protocol):
    """What all the calls of one session share."""

    id: str
    limits: Limits
    store: Store
    audit: AuditLog | None
    checkpoints: Checkpoints
    responders: Responders
    approver_locks: ApproverLocks
    spawn: Spawner


class Caller(Protocol):
    """The live agent. Each decision reads `context` afresh, so a new mode or policy applies at once."""

    id: str
    conversation_id: str
    deps: Any

    @property
    def runtime(self) -> Services: ...

    @property
    def context(self) -> AgentContext: ...

    @property
    def history(self) -> History | None:
        """None unless the policy has quotas or uses labels."""

    @property
    def sandbox(self) -> Sandbox | None:
        """None when the sandbox is off. Raises `ToolError` when it is on and unavailable."""

    @property
    def tasks(self) -> BackgroundTasks: ...

    @property
    def team(self) -> TeamMember: ...

    @property
    def transcript_path(self) -> str | None: ...

    @property
    def spill_folder(self) -> str: ...

    def view(self, graph: ToolGraph) -> AgentView: ...

    def emit(self, event: Event) -> None: ...

    def start_call(self, call_id: str) -> AbstractContextManager[object]:
        """Record that a call starts, or raise `CapgraphError` to stop it. Hold the result while the tool runs."""

    def apply(self, effects: Effects) -> None: ...

    def load(self, names: Iterable[str]) -> None: ...

    def switch_mode(self, mode: Mode | None) -> None: ...

    def remember(self, rules: Sequence[Rule]) -> None: ...


class RunOptions(Struct, frozen=True, kw_only=True):
    """How one batch of calls reaches whoever submitted it."""

    approver: Approver | None = None
    """Replaces the session's approver."""
    elicitor: Elicitor | None = None
    """Replaces the session's elicitor."""
    pause: bool = False
    """A call that asks is stored and ends as `Pending`. No approver is asked."""
    scope: str | None = None
    """What approvals are bound to in place of the agent's conversation."""
    stable_ids: bool = False
    """A call that is submitted again keeps its id, so an approval is bound to the id too."""
    resumed: Mapping[str, bool] = {}
    """The ids of the calls that paused earlier. True marks an Agent call that paused inside its subagent."""
    direct: bool = False
    """A program or a person made the calls, not a model."""
    reads_files: bool = False
    """Whoever made the calls has file tools of its own, and so can read a large result that was saved."""
    host: str | None = None
    """The product that the calls came through, for the audit log."""
    framework: Any = None
    """The context object of the framework whose loop made the calls."""
    await_turn: Callable[[bool], Awaitable[None]] | None = None
    """Awaited before a call runs, to order it among other batches' calls. Its argument is "may run concurrently"."""
    on_progress: Callable[[CallProgress], None] | None = None
    on_wait: Callable[[], None] | None = None
    """Called before an approver is asked about a call that has not started."""
    on_outcome: Callable[[Outcome], None] | None = None
    """Called exactly once for each call, as soon as it ends, even when the batch is cancelled."""


class CallContext:
    """The `Context` port, with what the executor knows of the call so far."""

    def __init__(
        self, caller: Caller, tool: Tool, prepared: PreparedCall, graph: ToolGraph, call_id: str, options: RunOptions
    ) -> None:
        self.caller = caller
        self.tool = tool
        self.prepared = prepared
        """Always the input that was last judged, and so the input that runs (R45)."""
        self.graph = graph
        self.call_id = call_id
        self.options = options
        self.agent_id = caller.id
        self.conversation_id = caller.conversation_id
        self.deps = caller.deps
        self.tasks = caller.tasks
        self.framework = options.framework
        self.direct = options.direct

        self.decision: Decision | None = None
        self.notes: list[str] = []
        """For the model, from hooks and from the approver."""
        self.stop: str | None = None
        """Why the agent must end its run, when a hook says so."""
        self.modes: list[Mode | None] = []
        """Mode switches, which the batch applies in call order."""
        self.written: Collection[str] | None = None
        self.authoriser: Callable[[Action], Awaitable[Decision]] | None = None
        """Judges late actions. Set only while the tool, or a background task that it started, is running."""
        self.has_task = False
        self._effects: list[Effects] | None = []
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    @property
    def arguments(self) -> Json:
        return self.prepared.arguments

    @property
    def actions(self) -> Sequence[Action]:
        return self.prepared.actions

    # The agent, which may change while the call waits or runs

    @property
    def principal(self) -> Principal | None:
        return self.caller.context.principal

    @property
    def workspace(self) -> Workspace:
        return self.caller.context.workspace

    @property
    def facts(self) -> Facts:
        return self.caller.context.facts

    @property
    def cwd(self) -> str:
        return self.caller.context.cwd

    @property
    def launch(self) -> Launch:
        return self.caller.context.launch

    @property
    def sandbox(self) -> Sandbox | None:
        return self.caller.sandbox

    @property
    def team(self) -> TeamMember:
        return self.caller.team

    @property
    def user(self) -> User | None:
        return self.caller.runtime.responders.user if self.launch.role == "main" else None

    @property
    def approver(self) -> Approver | None:
        return self.options.approver or self.caller.runtime.responders.approver_for(self.launch)

    @property
    def elicitor(self) -> Elicitor | None:
        """The session's elicitor opens a dialog, so an agent that may not prompt gets only `options.elicitor`."""
        if self.options.elicitor or not (elicitor := self.caller.runtime.responders.elicitor):
            return self.options.elicitor
        launch = self.launch
        return None if launch.never_asks or launch.mode == "dontAsk" or launch.in_background else elicitor

    # What a tool does through its context

    def progress(self, message: str | None = None, done: float | None = None, total: float | None = None) -> None:
        event = CallProgress(self.agent_id, self.call_id, message, done, total)
        if threading.get_ident() == self._thread:
            self._emit(event)
        else:  # listeners expect the loop's thread
            self._loop.call_soon_threadsafe(self._emit, event)

    def _emit(self, event: CallProgress) -> None:
        self.caller.emit(event)
        if self.options.on_progress:
            self.options.on_progress(event)

    def warn(self, message: str) -> None:
        self.caller.emit(Warned(self.agent_id, message))

    def report(self, effects: Effects) -> None:
        if self._effects is None:  # a background task has outlived the call
            self.caller.apply(effects)
        else:
            self._effects.append(effects)

    def apply_effects(self) -> None:
        """Tools report from their own threads, so the agent changes only here, when the call has ended."""
        reported, self._effects = self._effects, None
        for effects in reported or ():
            self.caller.apply(effects)

    def may_read(self, path: str) -> bool:
        return self._read_filter.passes(path)

    @cached_property
    def _read_filter(self) -> ReadFilter:
        return ReadFilter(CallCheck(self.prepared, self.caller.context), self.decision)

    async def authorise(self, action: Action) -> Decision:
        if self.authoriser is None:
            return Decision("deny", (Reason(self.tool.info.name, "deny", "the call is not running"),))
        return await self.authoriser(action)

    def switch_mode(self, mode: Mode | None) -> None:
        self.modes.append(mode)

    def report_written(self, paths: Collection[str] | None) -> None:
        self.written = paths

    def start_task(self, description: str, work: Work) -> str:
        self.has_task = True
        return self.tasks.start(description, work)

    async def spawn(self, request: SpawnRequest) -> ToolResult:
        return await self.caller.runtime.spawn(request, self)


running_call: ContextVar[CallContext | None] = ContextVar("running_call", default=None)
"""The call whose tool is running in this task or thread."""
