"""The life of one call: prepared, admitted, performed, and ended with exactly one outcome."""

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace

from capgraph.core.actions import Action
from capgraph.core.calls import Done, Outcome, Paused, Pending, PreparedCall, Refused
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Text, ToolCall, ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.core.text import encodable
from capgraph.core.tools import SHELL_TOOLS
from capgraph.executor.approvals import waiting_notice
from capgraph.executor.audit import AuditOutcome
from capgraph.executor.authorisation import Authorisation
from capgraph.executor.checkpointing import checkpointed
from capgraph.executor.context import CallContext, Caller, CallServices, RunOptions, running_call, view_of
from capgraph.executor.hook_matching import is_guard
from capgraph.executor.hook_results import as_response, with_output
from capgraph.executor.prepare import Unavailable, prepare, unwrap
from capgraph.executor.spill import fit_result
from capgraph.executor.validation import WouldBlock
from capgraph.store.backend import StoreDown
from capgraph.store.quotas import Reservation
from capgraph.system.failures import report_failure

_PARTS_SHOWN = 10
_PART_WIDTH = 500
_READERS = ("Read", "Grep", "Bash")
_HELD = ToolResult.error("The call did not run: an earlier one waits for approval.")


class Call:
    """No step raises, short of cancellation. A step that cannot go on sets `outcome`."""

    def __init__(
        self, services: CallServices, caller: Caller, graph: ToolGraph, given: ToolCall, options: RunOptions
    ) -> None:
        self.given = given
        self.meant = unwrap(given, graph)
        self.outcome: Outcome | None = None
        self.concurrent = True
        self._services = services
        self._caller = caller
        self._graph = graph
        self._options = options
        self._auth: Authorisation | None = None
        self._running = False
        self._reservation: Reservation | None = None
        self._approved: dict[Action, Decision] = {}
        if history := caller.history:
            history.is_new(given.id)

    async def prepare(self) -> None:
        """Read the input against the state of this moment. It may be done again."""
        try:
            view = view_of(self._caller, self._graph)
            try:
                tool, prepared = prepare(self.given, view, may_block=False)
            except WouldBlock:
                tool, prepared = await asyncio.to_thread(prepare, self.given, view)
            context = CallContext(self._caller, tool, prepared, self._graph, self.given.id, self._options)
            self._auth = Authorisation(context, view.context, self._services)
            self.concurrent = tool.is_concurrent(prepared.arguments, prepared.actions)
        except Unavailable as error:
            if error.hidden is None:
                self._reject(error)
            else:
                self._try_to_record("refused", error.decision, tool=error.hidden.name)
                self.outcome = Refused(self.given, ToolResult.error(encodable(str(error))), error.decision)
        except Exception as error:
            self._reject(error)

    async def admit(self) -> None:
        assert self._auth
        auth, context = self._auth, self._auth.context
        proposed = context.arguments
        try:
            context.decision = decision = await auth.authorise()
            if decision.verdict == "allow" and not self._options.resumed.get(self.given.id):
                context.decision = decision = await self._enter_in_history(context.prepared, decision)
            if context.arguments is not proposed:
                self.concurrent = context.tool.is_concurrent(context.arguments, context.actions)
        except Exception as error:
            self._reject(error)
            return
        if decision.verdict == "ask":
            self._wait(decision)
        elif decision.verdict == "deny":
            self._refuse(decision)

    async def hold(self) -> None:
        """Leave the call for when an earlier one, which it must follow, has its approval."""
        self.outcome = Pending(self.given, _HELD)
        if self._auth and not self._options.resumed.get(self.given.id):
            with suppress(CapgraphError):  # the call will report it in its turn
                decision = await self._auth.request_approval()
                if self._auth.pending:
                    self._wait(decision)

    async def perform(self) -> None:
        assert self._auth
        context = self._auth.context
        try:
            with self._caller.running(self.given.id):
                self._record("allowed", context.decision)  # raises if the line cannot be written
                await self._finish(context, await self._run(context))
        except Paused as paused:  # a subagent waits
            self.outcome = Pending(self.given, ToolResult.error(str(paused)), context.decision, paused.approvals)
        except CapgraphError as error:
            self._reject(error)

    def cancel(self) -> None:
        self._try_to_record("cancelled")
        context = self._auth.context if self._auth else None
        if self._running and context and context.decision:
            context.apply_effects()
            result = ToolResult.error("The call was cancelled while it ran, so it may have had some effect.")
            self.outcome = Done(self.given, result, context.decision)
        else:
            self._release_quotas()
            self.outcome = Refused(self.given, ToolResult.error("The call was cancelled before it ran."))

    def change_agent(self) -> None:
        """Load the tools and switch the mode as the call asked. The batch does this in call order (R46)."""
        assert self.outcome
        if self.outcome.result.found:
            self._caller.load(self.outcome.result.found)
        for mode in self._auth.context.modes if self._auth else ():
            self._caller.switch_mode(mode)

    async def _enter_in_history(self, call: PreparedCall, decision: Decision) -> Decision:
        """Reserve an allowed call's quotas and add its labels. Deny it if another call has just used up a quota."""
        if (history := self._caller.history) is None:
            return decision
        admitted = await self._services.store.run(history.admit, call, self._caller.context)
        if isinstance(admitted, Decision):
            return admitted
        self._reservation = admitted
        return decision

    def _release_quotas(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation and not self._running:
            with suppress(StoreDown):
                self._services.store.quotas.release(reservation)

    async def _run(self, context: CallContext) -> ToolResult:
        assert self._auth
        context.authoriser, self._running = self._authorise_late, True
        delegates = context.tool.info.name == "Agent"  # what runs inside it is our own loop
        started, token = time.perf_counter(), running_call.set(None if delegates else context)
        try:
            async with checkpointed(self._services.checkpoints, context, self._auth.notes):  # a hook may reformat
                result = await context.tool.run(context.arguments, context)
                if not isinstance(result, ToolResult):
                    raise TypeError(f"it gave {type(result).__name__}, not a ToolResult")
                # A command that failed has output too, which a hook may need to redact.
                if self._caller.hooks and (not result.is_error or context.tool.info.name in SHELL_TOOLS):
                    result = await self._after_hooks(result, time.perf_counter() - started)
            return await fit_result(self._with_notes(result), context.tool.info, self._spill_folder)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and is_cancelling():
                raise
            if isinstance(error, Paused) and delegates:
                raise
            return await fit_result(self._failure(error), context.tool.info, self._spill_folder)
        finally:
            running_call.reset(token)
            if not context.has_task:  # it closes a cycle, which would hold a large result until the next collection
                context.authoriser = None

    async def _finish(self, context: CallContext, result: ToolResult) -> None:
        """The first step after any call has run. The agent's facts change before anyone sees the result."""
        assert self._auth and context.decision
        context.apply_effects()
        if history := self._caller.history:
            with suppress(StoreDown):  # a value that goes unrecorded only makes a later call ask
                await self._services.store.run(history.finish, context.prepared, self._caller.context, result)
        self._try_to_record("failed" if result.is_error else "succeeded")
        self.outcome = Done(self.given, result, context.decision, self._auth.stop)

    async def _authorise_late(self, action: Action) -> Decision:
        assert self._auth
        decision = self._approved.get(action) or await self._auth.authorise_late(action)
        if decision.verdict == "allow" and action not in self._approved:
            await self._enter_in_history(replace(self._auth.context.prepared, late=action), decision)
            self._record("allowed", decision)
            self._approved[action] = decision
        elif decision.verdict != "allow":
            self._try_to_record("refused", decision)
        return decision

    async def _after_hooks(self, result: ToolResult, seconds: float) -> ToolResult:
        """The call has happened, so a hook that blocks only adds a note. One that fails may have meant to redact."""
        assert self._auth
        context, notes = self._auth.context, self._auth.notes
        tool = context.tool.info
        report = {"tool_response": as_response(result, tool, context.arguments), "duration_ms": int(seconds * 1e3)}
        replies = await self._auth.run_hooks("PostToolUse", report)
        for reply in replies:
            if reply.output is not None:
                result = with_output(result, tool, reply.output)
            if reply.verdict == "deny":
                notes.append(f"Feedback from {reply.name}: {reply.reason}")
            elif reply.fault:
                notes.append(f"This result was not checked: {reply.name} {reply.fault.partition(':')[0]}.")
        if any(reply.fault and is_guard(reply.hook, tool) for reply in replies):
            return with_output(result, tool, "The call ran, but its output is withheld until the user mends the hook.")
        return result

    def _spill_folder(self) -> str | None:
        """None when the model has no tool to read a saved result with."""
        has_reader = any(self._graph.state(name) != "removed" for name in _READERS)
        return self._caller.spill_folder if has_reader or self._options.direct or self._options.reads_files else None

    def _with_notes(self, result: ToolResult) -> ToolResult:
        notes = self._auth.notes if self._auth else ()
        return replace(result, content=(*result.content, *map(Text, notes))) if notes else result

    def _failure(self, error: BaseException) -> ToolResult:
        if isinstance(error, CapgraphError):
            return ToolResult.error(str(error))
        return ToolResult.error(f"{self.meant.name} failed: {report_failure(f'Tool {self.meant.name}', error)}")

    def _reject(self, error: Exception) -> None:
        self._release_quotas()
        text = encodable(self._failure(error).text)
        self._try_to_record("rejected", detail=text.partition(":")[0])  # what follows may quote a secret
        self.outcome = Refused(self.given, ToolResult.error(text))

    def _wait(self, decision: Decision) -> None:
        assert self._auth and self._auth.pending
        approval = self._auth.pending
        self._try_to_record("pending", decision)
        self.outcome = Pending(
            self.given, ToolResult.error(encodable(waiting_notice(approval))), decision, (approval,), self._auth.request
        )

    def _refuse(self, decision: Decision) -> None:
        assert self._auth
        self._release_quotas()
        auth = self._auth
        self._try_to_record("unanswered" if auth.unanswered else "refused", decision)
        lines = ["Permission denied. The call did not run."]
        for reason in decision.deciding[:_PARTS_SHOWN]:
            source = reason.rule.source if reason.rule else None
            lines.append(f"- {reason.action[:_PART_WIDTH]}: {reason.why}" + (f" ({source})" if source else ""))
        if auth.answer is None and not decision.fault and (rules := auth.suggested()):
            lines.append(f"The user can permit it by allowing: {', '.join(map(str, rules))}")
        lines.append("Do not try to get the same effect another way. If the task needs it, say so.")
        result = self._with_notes(ToolResult.error(encodable("\n".join(lines))))
        self.outcome = Refused(self.given, result, decision, auth.unanswered, auth.stop)

    def _try_to_record(self, outcome: AuditOutcome, decision: Decision | None = None, **more: str) -> None:
        try:
            self._record(outcome, decision, **more)
        except ToolError:  # only a call that is about to run can still be stopped
            return

    def _record(
        self, outcome: AuditOutcome, decision: Decision | None = None, tool: str = "", detail: str | None = None
    ) -> None:
        if (audit := self._services.audit) is None:
            return
        auth = self._auth
        arguments = auth.context.arguments if auth else self.meant.arguments
        try:
            audit.record(
                outcome,
                auth.agent if auth else self._caller.context,
                session=self._services.session_id,
                conversation=self._caller.conversation_id,
                agent_id=self._caller.id,
                call_id=self.given.id,
                tool=tool or (auth.context.tool.info.name if auth else self.meant.name),
                arguments=None if self._running and not decision else arguments,
                decision=decision,
                detail=detail,
                approval=auth.pending.id if auth and auth.pending else None,
                answer=auth.answer if auth and decision else None,
                host=self._options.host,
            )
        except OSError as error:
            cause = f"the audit log {audit.path} cannot be written: {error.strerror or error}"
            raise ToolError(f"Refused, because {cause}. The user can move it with XDG_STATE_HOME.") from None


def is_cancelling() -> bool:
    """Tells our own cancellation from a `CancelledError` that a tool let out by accident."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
