"""The life of one call: `prepare`, `authorise`, `run`, and exactly one outcome. `batch` drives these steps."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

from msgspec.structs import replace

from capgraph.core.actions import Action
from capgraph.core.calls import Done, Outcome, Paused, Pending, PendingApproval, PreparedCall, Refused
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Text, ToolCall, ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.core.text import encodable
from capgraph.core.tools import SHELL_TOOLS
from capgraph.executor import hooks
from capgraph.executor.approvals import waiting_notice
from capgraph.executor.audit import AuditOutcome
from capgraph.executor.authorisation import Authorisation
from capgraph.executor.context import CallContext, Caller, RunOptions, running_call
from capgraph.executor.hook_matching import hooks_of
from capgraph.executor.prepare import Unavailable, prepare, unwrap
from capgraph.executor.spill import fit_result
from capgraph.executor.validation import WouldBlock
from capgraph.policy.context import AgentContext
from capgraph.store.backend import StoreDown
from capgraph.store.quotas import Reservation
from capgraph.system.cancellation import uninterrupted
from capgraph.system.failures import report_failure
from capgraph.undo.checkpoints import PlannedChange

_REASONS_SHOWN = 10
_ACTION_WIDTH = 500
_READERS = ("Read", "Grep", "Bash")
_HELD = ToolResult.error("The call did not run: an earlier one waits for approval.")


class Call:
    """No step raises, short of cancellation. A step that cannot go on sets `outcome`, and no other step follows."""

    def __init__(self, caller: Caller, graph: ToolGraph, proposed: ToolCall, options: RunOptions) -> None:
        self.proposed = proposed
        self.unwrapped = unwrap(proposed, graph)
        """The call inside a `CallTool`, or else `proposed` itself."""
        self.outcome: Outcome | None = None
        self.concurrent = True
        self._caller = caller
        self._runtime = caller.runtime
        self._graph = graph
        self._options = options
        self._auth: Authorisation | None = None
        """None until the call has been prepared."""
        self._has_started = False
        self._reservation: Reservation | None = None
        self._late_allows: dict[Action, Decision] = {}

    async def prepare(self) -> None:
        """Prepare against the agent's current state. The batch calls this again if the call has had to queue."""
        try:
            view = self._caller.view(self._graph)
            try:
                tool, prepared = prepare(self.proposed, view, may_block=False)
            except WouldBlock:
                tool, prepared = await asyncio.to_thread(prepare, self.proposed, view)
            context = CallContext(self._caller, tool, prepared, self._graph, self.proposed.id, self._options)
            self._auth = Authorisation(context, view.context)
            self.concurrent = tool.is_concurrent(prepared.arguments, prepared.actions)
        except Exception as error:
            if isinstance(error, Unavailable) and error.hidden:
                self._try_to_audit("refused", error.decision, tool=error.hidden.name)
                self.outcome = Refused(self.proposed, ToolResult.error(encodable(str(error))), error.decision)
            else:
                self._reject(error)

    async def authorise(self) -> None:
        """Reach the final verdict. An allowed call is left without an outcome, ready to `run`."""
        assert self._auth
        auth, context = self._auth, self._auth.context
        before_hooks = context.arguments
        try:
            decision = await auth.authorise()
            if decision.verdict == "allow" and self._caller.history and not auth.resumes_subagent:
                decision = await self._reserve(context.prepared) or decision
            context.decision = decision
            if context.arguments is not before_hooks:
                self.concurrent = context.tool.is_concurrent(context.arguments, context.actions)
        except Exception as error:
            self._reject(error)
            return
        if auth.pending:
            self._pause(auth, auth.pending, decision)
        elif decision.verdict != "allow":
            self._refuse(auth, decision)

    async def hold(self) -> None:
        """End as `Pending`, because this call must follow an earlier call that waits for approval."""
        self.outcome = Pending(self.proposed, _HELD)
        if (auth := self._auth) and not auth.resumes_subagent:
            with suppress(CapgraphError):  # the error will recur, and be reported, when the call is resumed
                decision = await auth.request_approval()
                if auth.pending:
                    self._pause(auth, auth.pending, decision)

    async def run(self) -> None:
        assert self._auth
        assert self._auth.context.decision
        context, decision = self._auth.context, self._auth.context.decision
        try:
            with self._caller.start_call(self.proposed.id):
                self._audit("allowed", decision)  # raises if the line cannot be written
                result = await self._run_tool(context, self._auth.agent)
                context.apply_effects()  # the agent's facts change before anyone sees the result
                if history := self._caller.history:
                    with suppress(StoreDown):  # a value that goes unrecorded only makes a later call ask
                        await self._runtime.store.run(history.finish, context.prepared, self._caller.context, result)
                self._try_to_audit("failed" if result.is_error else "succeeded")
                self.outcome = Done(self.proposed, result, decision, context.stop)
        except Paused as paused:  # a subagent waits
            self.outcome = Pending(self.proposed, ToolResult.error(str(paused)), decision, paused.approvals)
        except CapgraphError as error:
            self._reject(error)

    def cancel(self) -> None:
        self._try_to_audit("cancelled")
        if self._has_started and self._auth and (decision := self._auth.context.decision):
            self._auth.context.apply_effects()
            result = ToolResult.error("The call was cancelled while it ran, so it may have had some effect.")
            self.outcome = Done(self.proposed, result, decision)
        else:
            self._release_quotas()
            self.outcome = Refused(self.proposed, ToolResult.error("The call was cancelled before it ran."))

    def apply_loads_and_modes(self) -> None:
        """Load the tools and switch the mode as the call asked. The batch does this in call order (R46)."""
        if self.outcome and self.outcome.result.found:
            self._caller.load(self.outcome.result.found)
        for mode in self._auth.context.modes if self._auth else ():
            self._caller.switch_mode(mode)

    # Running

    async def _run_tool(self, context: CallContext, agent: AgentContext) -> ToolResult:
        context.authoriser, self._has_started = self._authorise_late, True
        tool = context.tool.info
        delegates = tool.name == "Agent"  # a subagent's loop is capgraph's own code, so `running_call` stays unset
        started, token = time.perf_counter(), running_call.set(None if delegates else context)
        try:
            # The checkpoint covers the PostToolUse hooks too, since a hook may reformat a file.
            change = PlannedChange.of(context.prepared, agent)
            async with _checkpointed(context, change.in_turn(_undo_group.get())) if change else nullcontext():
                result = await context.tool.run(context.arguments, context)
                if not isinstance(result, ToolResult):
                    raise TypeError(f"it gave {type(result).__name__}, not a ToolResult")
                # A command that failed has output too, which a hook may need to redact.
                if hooks_of(agent) and (not result.is_error or tool.name in SHELL_TOOLS):
                    result = await hooks.after_call(context, result, time.perf_counter() - started)
            return await fit_result(_with_notes(result, context), tool, self._spill_folder)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            is_cancelled = isinstance(error, asyncio.CancelledError) and _is_cancelling()
            if is_cancelled or (isinstance(error, Paused) and delegates):
                raise
            return await fit_result(self._failure(error), tool, self._spill_folder)
        finally:
            running_call.reset(token)
            if not context.has_task:  # break the reference cycle, which would keep a large result alive
                context.authoriser = None

    async def _authorise_late(self, action: Action) -> Decision:
        assert self._auth
        if action in self._late_allows:
            return self._late_allows[action]
        decision = await self._auth.authorise_late(action)
        if decision.verdict != "allow":
            self._try_to_audit("refused", decision)
        elif action not in self._late_allows:
            await self._reserve(self._auth.prepared(action))
            self._audit("allowed", decision)
            self._late_allows[action] = decision
        return decision

    def _spill_folder(self) -> str | None:
        """None when the model has no tool to read a saved result with."""
        has_reader = any(self._graph.state(name) != "removed" for name in _READERS)
        can_read = has_reader or self._options.direct or self._options.reads_files
        return self._caller.spill_folder if can_read else None

    # Quotas and labels

    async def _reserve(self, call: PreparedCall) -> Decision | None:
        """Reserve an allowed call's quotas and add its labels. Returns a denial if a quota has just run out."""
        if history := self._caller.history:
            reserved = await self._runtime.store.run(history.start, call, self._caller.context)
            if isinstance(reserved, Decision):
                return reserved
            self._reservation = reserved
        return None

    def _release_quotas(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation and not self._has_started:
            with suppress(StoreDown):
                self._runtime.store.quotas.release(reservation)

    # The outcomes of a call that does not run

    def _reject(self, error: Exception) -> None:
        """End a call that never came to a verdict: no such tool, bad input, or a failure of ours."""
        self._release_quotas()
        text = encodable(self._failure(error).text)
        self._try_to_audit("rejected", detail=text.partition(":")[0])  # what follows may quote a secret
        self.outcome = Refused(self.proposed, ToolResult.error(text))

    def _pause(self, auth: Authorisation, approval: PendingApproval, decision: Decision) -> None:
        self._try_to_audit("pending", decision)
        result = ToolResult.error(encodable(waiting_notice(approval)))
        self.outcome = Pending(self.proposed, result, decision, (approval,), auth.request)

    def _refuse(self, auth: Authorisation, decision: Decision) -> None:
        self._try_to_audit("unanswered" if auth.unanswered else "refused", decision)
        lines = ["Permission denied. The call did not run."]
        for reason in decision.deciding[:_REASONS_SHOWN]:
            lines.append(f"- {reason.action[:_ACTION_WIDTH]}: {reason.cited}")
        if auth.answer is None and not decision.fault and (rules := auth.suggested()):
            lines.append(f"The user can permit it by allowing: {', '.join(map(str, rules))}")
        lines.append("Do not try to get the same effect another way. If the task needs it, say so.")
        result = _with_notes(ToolResult.error(encodable("\n".join(lines))), auth.context)
        self.outcome = Refused(self.proposed, result, decision, auth.unanswered, auth.context.stop)

    def _failure(self, error: BaseException) -> ToolResult:
        if isinstance(error, CapgraphError):
            return ToolResult.error(str(error))
        return ToolResult.error(f"{self.unwrapped.name} failed: {report_failure(f'Tool {self.unwrapped.name}', error)}")

    # The audit log

    def _try_to_audit(self, outcome: AuditOutcome, decision: Decision | None = None, **more: str) -> None:
        try:
            self._audit(outcome, decision, **more)
        except ToolError:  # only a call that is about to run can still be stopped
            return

    def _audit(
        self, outcome: AuditOutcome, decision: Decision | None = None, tool: str = "", detail: str | None = None
    ) -> None:
        if (audit := self._runtime.audit) is None:
            return
        auth = self._auth
        arguments = auth.context.arguments if auth else self.unwrapped.arguments
        audit.record(
            outcome,
            auth.agent if auth else self._caller.context,
            session=self._runtime.id,
            conversation=self._caller.conversation_id,
            agent_id=self._caller.id,
            call_id=self.proposed.id,
            tool=tool or (auth.context.tool.info.name if auth else self.unwrapped.name),
            arguments=None if self._has_started and not decision else arguments,
            decision=decision,
            detail=detail,
            approval=auth.pending.id if auth and auth.pending else None,
            answer=auth.answer if auth and decision else None,
            host=self._options.host,
        )


def _with_notes(result: ToolResult, context: CallContext) -> ToolResult:
    return replace(result, content=(*result.content, *map(Text, context.notes))) if context.notes else result


def _is_cancelling() -> bool:
    """Whether the current task was cancelled, as opposed to a tool leaking a `CancelledError` of its own."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


# Checkpoints, from which `undo` restores the workspace

_undo_group: ContextVar[tuple[str, str] | None] = ContextVar("undo_group", default=None)
"""The id and the label of the user's current turn. Subagents' tasks inherit the value."""


@contextmanager
def undone_together(prompt: str | None) -> Iterator[None]:
    """Group the calls made inside as one turn for `undo`. A nested use joins the outer turn."""
    outer = _undo_group.get()
    _undo_group.set(outer or (os.urandom(6).hex(), f'the turn "{prompt}"' if prompt else "a continued turn"))
    try:
        yield
    finally:
        _undo_group.set(outer)


@asynccontextmanager
async def _checkpointed(context: CallContext, change: PlannedChange) -> AsyncIterator[None]:
    checkpoints = context.caller.runtime.checkpoints
    step = await asyncio.to_thread(checkpoints.before_call, change, context.notes.append)
    try:
        yield
    finally:
        if step and not context.arguments.get("run_in_background"):
            await uninterrupted(asyncio.to_thread(checkpoints.after_call, step, context.written))
