"""The life of one call: prepared, admitted, performed, and ended with exactly one outcome."""

import asyncio
import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import Action
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Text, ToolCall, ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.core.text import encodable
from capgraph.executor.approvals import ApproverLocks
from capgraph.executor.audit import AuditLog, Fate
from capgraph.executor.caller import Caller, Outcome
from capgraph.executor.context import Attendants, CallContext
from capgraph.executor.gate import Gate
from capgraph.executor.lookup import find_tool, unwrap
from capgraph.executor.spill import fit_result

_PARTS_SHOWN = 10
_PART_WIDTH = 500


class CallServices(Struct, frozen=True):
    """What the calls of one session share."""

    session_id: str
    audit: AuditLog | None
    spill_folder: str
    approver_locks: ApproverLocks


class Call:
    """No step raises, short of cancellation: one that cannot go on sets `outcome`."""

    def __init__(
        self, services: CallServices, caller: Caller, graph: ToolGraph, given: ToolCall, attendants: Attendants
    ) -> None:
        self.given = given
        self.meant = unwrap(given, graph)
        self.outcome: Outcome | None = None
        self.concurrent = True
        self._services = services
        self._caller = caller
        self._graph = graph
        self._attendants = attendants
        self._gate: Gate | None = None
        self._running = False
        self._approved: dict[Action, Decision] = {}

    def prepare(self) -> None:
        """Find the tool and read the input against the state of this moment. It may be done again."""
        call, services = self.meant, self._services
        try:
            tool = find_tool(call.name, self._graph, self._caller)
            if call.malformed is not None or not isinstance(call.arguments, dict):
                sent = str(call.arguments if call.malformed is None else call.malformed)[:200]
                raise ToolError(f"The input for {call.name} must be one complete JSON object, not: {sent}")
            context = CallContext(self._caller, tool, self._graph, call.id, self._attendants)
            gate = Gate(context, services.session_id, services.approver_locks)
            gate.accept(call.arguments)
            self._gate, self.concurrent = gate, tool.is_concurrent(context.arguments, context.actions)
        except Exception as error:
            self._reject(error)

    async def admit(self) -> None:
        assert self._gate
        gate, context = self._gate, self._gate.context
        proposed = context.arguments
        try:
            context.decision = decision = await gate.authorise()
            if context.arguments is not proposed:
                self.concurrent = context.tool.is_concurrent(context.arguments, context.actions)
            if decision.verdict == "allow":
                self._record("allowed", decision)
        except Exception as error:
            context.decision = None
            self._reject(error)
            return
        if decision.verdict != "allow":
            self._try_to_record("unanswered" if gate.unanswered else "refused", decision)
            self._end(self._with_notes(ToolResult.error(_refusal(decision, gate))))

    async def perform(self) -> None:
        assert self._gate
        context = self._gate.context
        context.authoriser, self._running = self._authorise_late, True
        started = time.perf_counter()
        try:
            result = await context.tool.run(context.arguments, context)
            if not isinstance(result, ToolResult):
                raise TypeError(f"it gave {type(result).__name__}, not a ToolResult")
            if self._caller.hooks and not result.is_error:
                result = await self._after_hooks(result, time.perf_counter() - started)
            result = await fit_result(self._with_notes(result), context.tool.info, self._services.spill_folder)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and is_cancelling():
                raise
            result = await fit_result(self._failure(error), context.tool.info, self._services.spill_folder)
        finally:
            context.authoriser = None  # it closes a cycle, which would hold a large result until the next collection
        self._try_to_record("failed" if result.is_error else "succeeded")
        self._end(result)

    def cancel(self) -> None:
        self._try_to_record("cancelled")
        state = "while it ran, so it may have had some effect" if self._running else "before it ran"
        self._end(ToolResult.error(f"The call was cancelled {state}."))

    def apply_effects(self) -> None:
        """Change the agent as the call asked. The batch does this in call order (R46)."""
        assert self.outcome
        if self.outcome.result.found:
            self._caller.load(self.outcome.result.found)
        for mode in self._gate.context.modes if self._gate else ():
            self._caller.switch_mode(mode)

    async def _authorise_late(self, action: Action) -> Decision:
        assert self._gate
        decision = self._approved.get(action) or await self._gate.authorise_late(action)
        if decision.verdict == "allow" and action not in self._approved:
            self._record("allowed", decision)
            self._approved[action] = decision
        elif decision.verdict != "allow":
            self._try_to_record("refused", decision)
        return decision

    async def _after_hooks(self, result: ToolResult, seconds: float) -> ToolResult:
        """The call has happened, so a hook that blocks now only adds a word to the model."""
        assert self._gate
        response = result.text if result.structured is None else result.structured
        report = {"tool_response": response, "duration_ms": int(seconds * 1e3)}
        for reply in await self._gate.hear("PostToolUse", report):
            result = reply.applied_to(result, self._gate.context.tool.info)
            if reply.verdict == "deny":
                self._gate.notes.append(f"Feedback from {reply.name}: {reply.reason}")
        return result

    def _with_notes(self, result: ToolResult) -> ToolResult:
        notes = self._gate.notes if self._gate else ()
        return replace(result, content=(*result.content, *map(Text, notes))) if notes else result

    def _failure(self, error: BaseException) -> ToolResult:
        if isinstance(error, CapgraphError):
            return ToolResult.error(str(error))
        return ToolResult.error(f"{self.meant.name} failed: {type(error).__name__}: {error}")

    def _reject(self, error: Exception) -> None:
        text = encodable(self._failure(error).text)
        self._try_to_record("rejected", detail=text.partition(":")[0])  # what follows may quote a secret
        self._end(ToolResult.error(text))

    def _end(self, result: ToolResult) -> None:
        gate = self._gate
        decision, unanswered = (gate.context.decision, gate.unanswered) if gate else (None, False)
        self.outcome = Outcome(self.given, result, decision, unanswered)

    def _try_to_record(self, outcome: Fate, decision: Decision | None = None, detail: str | None = None) -> None:
        with suppress(ToolError):  # only a call that is about to run can still be stopped
            self._record(outcome, decision, detail)

    def _record(self, outcome: Fate, decision: Decision | None = None, detail: str | None = None) -> None:
        if (audit := self._services.audit) is None:
            return
        arguments = self._gate.context.arguments if self._gate else self.meant.arguments
        try:
            audit.record(
                outcome,
                session=self._services.session_id,
                caller=self._caller,
                call_id=self.given.id,
                tool=self._gate.context.tool.info.name if self._gate else self.meant.name,
                arguments=None if self._running and not decision else arguments,
                decision=decision,
                detail=detail,
            )
        except OSError as error:
            cause = f"the audit log {audit.path} cannot be written: {error.strerror or error}"
            raise ToolError(f"Refused, because {cause}. The user can move it with XDG_STATE_HOME.") from None


def is_cancelling() -> bool:
    """Tells our own cancellation from a `CancelledError` that a tool let out by accident."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _refusal(decision: Decision, gate: Gate) -> str:
    lines = ["Permission denied. The call did not run."]
    for reason in decision.deciding[:_PARTS_SHOWN]:
        source = reason.rule.source if reason.rule else None
        lines.append(f"- {reason.action[:_PART_WIDTH]}: {reason.why}" + (f" ({source})" if source else ""))
    if gate.suggested:
        lines.append(f"The user can permit it by allowing: {', '.join(map(str, gate.suggested))}")
    lines.append("Do not try to get the same effect another way. If the task needs it, say so.")
    return encodable("\n".join(lines))
