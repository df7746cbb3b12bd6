"""What a transcript holds besides the messages, and the state of one turn that those records restore."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field

from capgraph.core.agents import Role
from capgraph.core.messages import Answer, ToolCall, ToolResult
from capgraph.core.ports import TaskStatus
from capgraph.core.rules import Mode
from capgraph.core.settings import ModelSettings, ProviderName

INTERRUPTED = ToolResult.error(
    "This call was cut off before its result was recorded, and was not run again. It may have had some or all of "
    "its effect: check before you repeat it."
)


_NOT_STARTED = ToolResult.error("The call did not run: the turn ended while it waited for approval.")


class Restriction(Struct, frozen=True):
    verdict: Literal["ask", "deny"]
    rule: str
    base: str | None = None


class Header(Struct, frozen=True, tag="header"):
    version: int
    agent: str
    name: str | None
    """Of its definition. None is the plain main thread."""
    role: Role
    parent: str | None
    model: str
    provider: ProviderName | None = None
    base_url: str | None = None
    """With any secret masked."""
    cwd: str | None = None
    """Where the agent started, which its system prompt names."""
    instructions: str | None = None
    has_policy: bool = False
    """The program gave the conversation a policy of its own, and must give one again to resume it."""
    restrictions: tuple[Restriction, ...] = ()
    """The command line's deny and ask rules. A resume keeps them without being told again."""

    has_flow: bool = False
    """Whether `[flow]` labelled the calls that follow."""

    @property
    def settings(self) -> ModelSettings:
        return ModelSettings(provider=self.provider, id=self.model, base_url=self.base_url)


class ModeSet(Struct, frozen=True, tag="mode"):
    mode: Mode


class TaskStarted(Struct, frozen=True, tag="task"):
    id: str
    description: str


class SharedTask(Struct, frozen=True, tag="shared_task"):
    """An entry of a team's list, as it now stands."""

    id: str
    subject: str
    description: str
    status: TaskStatus = "pending"
    owner: str | None = None


class Posted(Struct, frozen=True, tag="posted"):
    text: str
    ended: str | None = None
    """The task whose end this is."""


class Delivered(Struct, frozen=True, tag="delivered"):
    """All that was posted so far is now in the conversation."""


class Waiting(Struct, frozen=True, tag="waiting"):
    """These calls of the latest reply wait for an approval, or behind one that does."""

    calls: Mapping[str, str | None]
    """By call id, the subagent that waits inside the call. None when the call has not started."""


class Asked(Struct, frozen=True, tag="asked"):
    """The ids of approvals that the latest reply's calls wait for."""

    approvals: tuple[str, ...]


class Released(Struct, frozen=True, tag="released"):
    """A call that waited is about to run."""

    call_id: str


class Turn(Struct):
    """The calls of one reply, and how far each has come."""

    calls: tuple[ToolCall, ...] = ()
    answers: dict[str, Answer] = field(default_factory=dict)
    waiting: dict[str, str | None] = field(default_factory=dict)
    """As in `Waiting`."""
    approvals: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)
    pause: bool = False
    """Whether a call that asks pauses, here and in the subagents that these calls run."""

    def answer(self, answer: Answer) -> None:
        self.answers[answer.call_id] = answer
        self.waiting.pop(answer.call_id, None)

    def in_order(self) -> list[Answer]:
        """An answer for every call, as if the turn ended now."""
        unstarted = {call_id for call_id, subagent in self.waiting.items() if subagent is None}
        return [
            self.answers.get(call.id) or Answer(call.id, _NOT_STARTED if call.id in unstarted else INTERRUPTED)
            for call in self.calls
        ]
