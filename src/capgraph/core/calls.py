"""A call that is ready to be judged, and the three outcomes that a call can have."""

from collections.abc import Sequence

from msgspec import Struct

from capgraph.core.actions import Action
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.ports import ApprovalRequest
from capgraph.core.rules import Decision, Reason
from capgraph.core.tools import Json, ToolInfo


class PreparedCall(Struct, frozen=True):
    """A call that is resolved, normalised, validated and described as actions. The value judged is the value run."""

    tool: ToolInfo
    arguments: Json
    actions: Sequence[Action] = ()
    objections: tuple[Reason, ...] = ()
    """The denies and asks of the hooks that saw this input."""
    allowed_by: str | None = None
    """The hook that allowed this input. Its allow answers an ask, unless the ask is mandatory."""
    late: Action | None = None
    """An action that came up while the call ran, such as a redirect. When set, it alone is judged."""


class PendingApproval(Struct, frozen=True, kw_only=True):
    """A question that waits in the store for somebody to answer it."""

    id: str
    tool: str
    input: Json
    agent: str | None
    principal: str | None
    conversation: str | None
    reasons: tuple[str, ...]
    expires: float
    """In seconds since the epoch."""


class Paused(CapgraphError):
    """The work cannot go on until these approvals are answered. Repeat it then, in any process."""

    def __init__(self, approvals: Sequence[PendingApproval]) -> None:
        waiting = ", ".join(f"{approval.id} ({approval.tool})" for approval in approvals)
        super().__init__(f"Waiting for approval: {waiting}.")
        self.approvals = tuple(approvals)


class Done(Struct, frozen=True):
    """The call was allowed and started. Its result may still be an error."""

    call: ToolCall
    result: ToolResult
    decision: Decision
    stop: str | None = None
    """Why the agent must end its run now, when a hook says so."""


class Refused(Struct, frozen=True):
    """The call did not run, and will not."""

    call: ToolCall
    result: ToolResult
    decision: Decision | None = None
    """None when the call was never judged: no such tool, invalid input, or cancelled first."""
    unanswered: bool = False
    """The call needed an approval, and there was nobody to ask."""
    stop: str | None = None


class Pending(Struct, frozen=True):
    """The call waits. Submit it again once its approvals are answered, and it is judged afresh."""

    call: ToolCall
    result: ToolResult
    """What to tell the model if the caller cannot wait. It gives the ids."""
    decision: Decision | None = None
    approvals: tuple[PendingApproval, ...] = ()
    """The approvals that the call, or the subagent it runs, waits for. Empty if it only waits behind another call."""
    request: ApprovalRequest | None = None
    """The approval request, for a caller that can show it to a person and store the answer."""


Outcome = Done | Refused | Pending
