"""The one stream that the terminal, `stream-json` and library users all read."""

from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from capgraph.core.agents import Role
from capgraph.core.calls import PendingApproval
from capgraph.core.messages import Reply, ToolCall, ToolResult, Usage
from capgraph.core.rules import Decision, Mode
from capgraph.core.tools import Json

Ending = Literal["done", "limit", "error", "cancelled", "paused"]


class RequestInfo(Struct, frozen=True):
    """One request to a model."""

    provider: str
    model: str
    seconds: float
    usage: Usage = Usage()


class Event(Struct, frozen=True, tag_field="type"):
    agent: str
    """The id of the agent that the event belongs to."""

    def as_json(self) -> Json:
        """Plain dicts and lists, as `--output-format stream-json` prints them."""
        plain: Json = json.decode(json.encode(self))
        return plain


class AgentStarted(Event, frozen=True, tag="agent_started"):
    name: str
    role: Role
    parent: str | None = None
    description: str = ""


class TextDelta(Event, frozen=True, tag="text_delta"):
    text: str


class RequestFailed(Event, frozen=True, tag="request_failed"):
    """One attempt gave no reply. A retry, a repair, a compaction or the agent's end follows."""

    cause: str
    request: RequestInfo


class Retrying(Event, frozen=True, tag="retrying"):
    """The request is made again. Text streamed since the last `Replied` is void."""

    cause: str
    delay: float


class Replied(Event, frozen=True, tag="replied"):
    reply: Reply
    request: RequestInfo | None = None


class CallStarted(Event, frozen=True, tag="call_started"):
    call: ToolCall


class CallProgress(Event, frozen=True, tag="call_progress"):
    call_id: str
    message: str | None = None
    done: float | None = None
    total: float | None = None


class CallFinished(Event, frozen=True, tag="call_finished"):
    call: ToolCall
    result: ToolResult
    decision: Decision | None = None
    """The final decision, after any approval. None if the call was never judged."""

    def as_json(self) -> Json:
        plain = Event.as_json(replace(self, decision=None))
        plain["result"]["is_error"] = self.result.is_error
        return plain | {"decision": self.decision.as_json() if self.decision else None}


class CallPaused(Event, frozen=True, tag="call_paused"):
    """In place of `CallFinished`: the call waits, and starts again when the conversation is resumed."""

    call: ToolCall
    approvals: tuple[PendingApproval, ...] = ()


class ModeChanged(Event, frozen=True, tag="mode_changed"):
    mode: Mode


class PrefixBroken(Event, frozen=True, tag="prefix_broken"):
    """This request cannot reuse the provider's cache of the one before."""

    cause: str


class Compacted(Event, frozen=True, tag="compacted"):
    tokens_before: int
    request: RequestInfo | None = None
    """The model request that produced the summary."""


class Warned(Event, frozen=True, tag="warned"):
    message: str


class AgentFinished(Event, frozen=True, tag="agent_finished"):
    outcome: Ending
    text: str
    turns: int = 0
    usage: Usage = Usage()
    """The agent's usage, with that of its descendants."""
    refused: tuple[str, ...] = ()
    approvals: tuple[PendingApproval, ...] = ()
    """What a paused run waits for."""
