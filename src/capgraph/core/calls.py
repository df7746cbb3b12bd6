"""A call on its way: ready to be judged, and then at one of its three outcomes."""

from collections.abc import Sequence

from msgspec import Struct

from capgraph.core.actions import Action
from capgraph.core.facts import Effects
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
    """The hook that allowed this input. It settles an ordinary ask, and nothing stricter."""
    late: Action | None = None
    """An action that came up while the call ran, such as a redirect. When set, it alone is judged."""


class Done(Struct, frozen=True):
    """The call was allowed and started. Its result may still be an error."""

    call: ToolCall
    result: ToolResult
    decision: Decision
    effects: tuple[Effects, ...] = ()


class Refused(Struct, frozen=True):
    """The call did not run, and will not."""

    call: ToolCall
    result: ToolResult
    decision: Decision | None = None
    """None when it was never judged: no such tool, invalid input, or cancelled first."""


class Pending(Struct, frozen=True):
    """The call needs an approval that nobody has given yet. Submit it again once someone has."""

    call: ToolCall
    result: ToolResult
    """What to tell the model if the caller does not wait."""
    decision: Decision
    digest: str = ""
    """Of what was judged: the tool, the exact input, the folder, the principal and the reasons to ask."""
    requests: tuple[ApprovalRequest, ...] = ()
    """What it waits for: its own approval, or those of the subagent that it runs."""


Outcome = Done | Refused | Pending
