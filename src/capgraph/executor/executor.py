"""The one way from a proposed call to its result: normalise, validate, authorise, run that same value."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from capgraph.core.actions import Action, Spawns
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.core.ports import Approver, Elicitor, Tool
from capgraph.core.rules import Decision, Reason
from capgraph.core.tools import Json
from capgraph.executor.caller import Caller, Outcome
from capgraph.executor.context import Attendants, CallContext
from capgraph.executor.validation import validate, validate_given
from capgraph.policy.decide import decide, undecided

if TYPE_CHECKING:
    from capgraph.core.events import CallProgress
    from capgraph.executor.audit import AuditLog
    from capgraph.executor.call import CallServices

__all__ = ["Caller", "Executor", "Outcome"]

_NO_GRAPH = ToolGraph()


class Executor:
    """One for a session. `check` loads no event loop, which keeps the commands that only decide quick to start."""

    def __init__(self, *, session_id: str, audit: AuditLog | None, spill_folder: str, parallel: int = 32) -> None:
        self._session_id = session_id
        self._audit = audit
        self._spill_folder = spill_folder
        self._parallel = parallel

    def check(self, caller: Caller, tool: Tool, arguments: Json) -> Decision:
        """The policy's verdict. It runs nothing, no hook either, and fields with no bearing on it may be left out."""
        context = CallContext(caller, tool, _NO_GRAPH, "check")
        try:
            context.arguments = arguments = tool.normalise(arguments, context)
            validate_given(tool, arguments)
            try:
                context.actions = tool.actions(arguments, context)
            except (LookupError, TypeError, AttributeError):
                validate(tool, arguments)  # says what is wrong, if it is the input
                raise
            return _foreseen(caller, context.actions, decide(context.case().call, caller.context))
        except CapgraphError as error:
            return Decision("deny", (Reason(tool.info.name, "deny", str(error)),), fault=True)
        except Exception as error:
            return undecided(tool.info.name, error)

    async def run(
        self,
        caller: Caller,
        graph: ToolGraph,
        calls: Sequence[ToolCall],
        *,
        on_outcome: Callable[[Outcome], None] | None = None,
        approver: Approver | None = None,
        elicitor: Elicitor | None = None,
        on_progress: Callable[[CallProgress], None] | None = None,
        await_turn: Callable[[bool], Awaitable[None]] | None = None,
    ) -> list[Outcome]:
        """Run calls that were made against `graph`, and give their outcomes in call order.

        `on_outcome` hears of each call exactly once, as soon as it ends. That holds when this is cancelled too.
        """
        from capgraph.executor.batch import Batch

        attendants = Attendants(approver, elicitor, on_progress, await_turn)
        return await Batch(self._services, caller, graph, calls, attendants, on_outcome).run(self._parallel)

    def close(self) -> None:
        if self._audit:
            self._audit.close()

    @cached_property
    def _services(self) -> CallServices:
        from capgraph.executor.approvals import ApproverLocks
        from capgraph.executor.call import CallServices

        return CallServices(self._session_id, self._audit, self._spill_folder, ApproverLocks())


def _foreseen(caller: Caller, actions: Sequence[Action], decision: Decision) -> Decision:
    """The policy's decision, unless the caller's role is sure to have the call refused."""
    if decision.verdict == "deny":
        return decision
    for action in actions:
        if isinstance(action, Spawns) and (why := caller.cannot_start(action)):
            return Decision("deny", (Reason(f"start agent {action.agent_type}", "deny", why),))
    return decision
