"""One call as its tool sees it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property

from msgspec import Struct

from capgraph.core.actions import Action
from capgraph.core.agents import Launch
from capgraph.core.calls import PreparedCall
from capgraph.core.events import CallProgress
from capgraph.core.facts import Effects, Facts
from capgraph.core.graph import ToolGraph
from capgraph.core.ports import Approver, Elicitor, Sandbox, Tool, User, Work
from capgraph.core.rules import Decision, Mode, Reason
from capgraph.core.tools import Json
from capgraph.core.workspace import Workspace
from capgraph.executor.caller import Caller
from capgraph.executor.screen import ReadScreen
from capgraph.policy.case import Case


class Attendants(Struct, frozen=True):
    """Who looks after one batch of calls, where that is not the agent's own user: a gateway's client, say."""

    approver: Approver | None = None
    elicitor: Elicitor | None = None
    on_progress: Callable[[CallProgress], None] | None = None
    await_turn: Callable[[bool], Awaitable[None]] | None = None
    """Holds a call back for those of other batches. It is told whether the call may run beside them."""


UNATTENDED = Attendants()


class CallContext:
    """The `Context` port. It also keeps what the executor has found out about the call so far."""

    def __init__(
        self, caller: Caller, tool: Tool, graph: ToolGraph, call_id: str, attendants: Attendants = UNATTENDED
    ) -> None:
        self.caller = caller
        self.tool = tool
        self.graph = graph
        self.call_id = call_id
        self.attendants = attendants
        self.arguments: Json = {}
        self.actions: Sequence[Action] = ()
        self.decision: Decision | None = None
        self.modes: list[Mode | None] = []
        """Switches that wait for the call's turn."""
        self.authoriser: Callable[[Action], Awaitable[Decision]] | None = None

    def case(self) -> Case:
        """The call under the rules and the mode of this moment."""
        return Case(PreparedCall(self.tool.info, self.arguments, self.actions), self.caller.context)

    @property
    def agent_id(self) -> str:
        return self.caller.id

    @property
    def workspace(self) -> Workspace:
        return self.caller.workspace

    @property
    def facts(self) -> Facts:
        return self.caller.context.facts

    @property
    def cwd(self) -> str:
        return self.caller.context.cwd

    def report(self, effects: Effects) -> None:
        self.caller.apply(effects)

    @property
    def launch(self) -> Launch:
        return self.caller.launch

    @property
    def sandbox(self) -> Sandbox | None:
        return self.caller.sandbox

    @property
    def user(self) -> User | None:
        return self.caller.user

    @property
    def elicitor(self) -> Elicitor | None:
        return self.attendants.elicitor

    def progress(self, message: str | None = None, done: float | None = None, total: float | None = None) -> None:
        event = CallProgress(self.caller.id, self.call_id, message, done, total)
        self.caller.emit(event)
        if self.attendants.on_progress:
            self.attendants.on_progress(event)

    def may_read(self, path: str) -> bool:
        return self._screen.passes(path)

    @cached_property
    def _screen(self) -> ReadScreen:
        return ReadScreen(self.case(), self.decision)

    async def authorise(self, action: Action) -> Decision:
        if self.authoriser is None:
            return Decision("deny", (Reason(self.tool.info.name, "deny", "the call is not running"),))
        return await self.authoriser(action)

    def switch_mode(self, mode: Mode | None) -> None:
        self.modes.append(mode)

    def start_task(self, description: str, work: Work) -> str:
        return self.caller.start_task(description, work)
