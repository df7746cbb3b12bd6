"""From a prepared call to a final verdict: the hooks, the policy, and whoever can approve."""

from collections.abc import Sequence
from copy import deepcopy

from msgspec.structs import replace

from capgraph.core.actions import Action
from capgraph.core.calls import PendingApproval, PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import Warned
from capgraph.core.ports import Approval, ApprovalRequest, Approver, ToolError
from capgraph.core.rules import Decision, Reason, Rule
from capgraph.core.settings import Hook
from capgraph.core.tools import Json
from capgraph.executor import approvals
from capgraph.executor.approvals import Ask
from capgraph.executor.context import CallContext, Caller, CallServices, RunOptions, view_of
from capgraph.executor.hooks import HookReply, run_hooks
from capgraph.executor.prepare import describe
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import answered, decide, suggest_rules
from capgraph.policy.judges.check import CallCheck
from capgraph.store.backend import StoreDown
from capgraph.system.failures import report_failure


class Authorisation:
    """Settles one call. `context.prepared` is always the input that was last judged, and so the one that runs (R45)."""

    def __init__(self, context: CallContext, agent: AgentContext, services: CallServices) -> None:
        self.context = context
        self.agent = agent
        """The agent as it was at the latest verdict, which is what the audit log records."""
        self.pending: PendingApproval | None = None
        self.request: ApprovalRequest | None = None
        """What an approver would be shown of the pending call."""
        self.answer: Approval | None = None
        """The approval or rejection behind the latest verdict."""
        self.unanswered = False
        self.notes: list[str] = []
        """For the model, from hooks and from the approver."""
        self.stop: str | None = None
        self._services = services

    async def authorise(self) -> Decision:
        """The verdict is "ask" only when the call is now `pending`."""
        context = self.context
        if context.caller.history:
            await self._recall()
        if context.caller.hooks:
            await self._consult_hooks()
        decision, underway = self._decide(), context.options.resumed.get(context.call_id)
        if underway and decision.verdict == "ask":
            return answered(decision, allowed=True, why="approved before it paused")
        if underway is False and decision.verdict != "ask":
            return await self._unless_rejected(decision)
        return await self._settle(decision) if decision.verdict == "ask" else decision

    async def authorise_late(self, action: Action) -> Decision:
        """A running call cannot pause, so the verdict is allow or deny."""
        self.answer = None
        await self._recall(action)
        return await self._settle(self._decide(action), action)

    async def request_approval(self) -> Decision:
        """Store the approval request of a call that waits behind another, so that one pause collects every request."""
        await self._recall()
        if self.context.caller.hooks and self._decide().verdict == "ask":
            await self._consult_hooks()
        if (decision := self._decide()).verdict == "ask":
            store, seconds = self._services.store, self._services.approval_seconds
            stored = await store.run(approvals.request, store.approvals, self._ask(decision), seconds)
            self.pending = None if stored.answer else approvals.as_pending(stored)
        return decision

    def suggested(self, late: Action | None = None) -> tuple[Rule, ...]:
        """The rules that would have let the call through unasked."""
        prepared = self.context.prepared
        return (
            ()
            if prepared.objections and not late
            else suggest_rules(CallCheck(prepared, self.context.caller.context), late)
        )

    def _decide(self, late: Action | None = None) -> Decision:
        self.agent = context = self.context.caller.context
        if self.context.options.resumed.get(self.context.call_id) and context.policy.quotas:
            context = replace(context, policy=context.policy.replace(quotas=()))  # it was counted when it began
        return decide(self._prepared(late), context)

    async def _recall(self, late: Action | None = None) -> None:
        caller = self.context.caller
        if history := caller.history:
            await self._services.store.run(history.recall, self._prepared(late), caller.context)

    def _prepared(self, late: Action | None) -> PreparedCall:
        return replace(self.context.prepared, late=late) if late else self.context.prepared

    # Hooks

    async def run_hooks(self, event: str, extra: Json | None = None, skip: Sequence[Hook] = ()) -> list[HookReply]:
        replies = await run_hooks(event, self.context, self._services.session_id, extra, skip=skip)
        for reply in replies:
            if reply.context and reply.context not in self.notes:
                self.notes.append(reply.context)
            if reply.notice:
                self._warn(reply.notice)
            if reply.fault:
                self._warn(f"{reply.name} {reply.fault}")
            if reply.stop:
                self.stop = f"Stopped by {reply.name}: {reply.stop}"
        return replies

    async def _consult_hooks(self) -> None:
        await self._consult_guards()
        await self._recall()  # a hook takes time, and may rewrite a destination
        if self._decide().verdict == "ask":
            await self._consult_permission_hooks()

    async def _consult_guards(self) -> None:
        """After a rewrite, every other hook sees the new input. Each may rewrite only once, so this ends."""
        rewriters: list[Hook] = []
        while True:
            replies = await self.run_hooks("PreToolUse", skip=rewriters[-1:])
            rewriter = next((reply for reply in replies if self._rewrites(reply) and reply.hook not in rewriters), None)
            if rewriter is None or any(reply.fault or reply.verdict == "deny" for reply in replies):
                break
            rewriters.append(rewriter.hook)
            self._rewrite(rewriter)
        for reply in replies:
            # Ignore a hook's allow if we discarded its rewrite: it approved different arguments.
            if reply.verdict != "allow" or not self._rewrites(reply):
                self._add_verdict(reply)

    async def _consult_permission_hooks(self) -> None:
        rules = [{"toolName": rule.tool, "ruleContent": rule.argument} for rule in self.suggested()]
        update = {"type": "addRules", "behavior": "allow", "destination": "localSettings", "rules": rules}
        replies = await self.run_hooks("PermissionRequest", {"permission_suggestions": [update] if rules else []})
        answers = [reply for reply in replies if reply.verdict in ("allow", "deny")]  # with none, the question stands
        for reply in answers:
            self._add_verdict(reply)
        rewriter = next(filter(self._rewrites, answers), None)
        if rewriter and all(reply.verdict == "allow" for reply in answers):
            self._rewrite(rewriter)
            await self._consult_guards()

    def _rewrites(self, reply: HookReply) -> bool:
        return reply.rewrite is not None and reply.rewrite != self.context.arguments

    def _rewrite(self, rewriter: HookReply) -> None:
        """Objections to the old input still stand. An allow of it does not."""
        context = self.context
        try:
            rewritten = describe(context.tool, rewriter.rewrite or {}, view_of(context.caller, context.graph))
        except ToolError as error:
            raise ToolError(f"The input was rewritten by {rewriter.name}. {error}") from None
        context.prepared = replace(rewritten, objections=(*context.prepared.objections, *rewritten.objections))
        self._add_verdict(rewriter)

    def _add_verdict(self, reply: HookReply) -> None:
        prepared = self.context.prepared
        name, because = prepared.tool.name, f": {reply.reason}" if reply.reason else ""
        if reply.fault:
            objection = Reason(name, "deny", f"{reply.name} {reply.fault}")
        elif reply.verdict == "deny":
            objection = Reason(name, "deny", f"blocked by {reply.name}{because}")
        elif reply.verdict == "ask":
            objection = Reason(name, "ask", f"{reply.name} asks first{because}", mandatory=True)
        else:
            self.context.prepared = replace(prepared, allowed_by=reply.name if reply.verdict else prepared.allowed_by)
            return
        self.context.prepared = replace(prepared, objections=(*prepared.objections, objection))

    # Approval

    def _ask(self, decision: Decision, late: Action | None = None) -> Ask:
        context = self.context
        return ask_about(context.caller, context.call_id, self._prepared(late), decision, context.options)

    async def _settle(self, decision: Decision, late: Action | None = None) -> Decision:
        if decision.verdict != "ask":
            return decision
        options, store, ask = self.context.options, self._services.store, self._ask(decision, late)
        # A running call cannot wait. Its question is worth storing only where the client will retry the whole call.
        waits = options.pause and not (late and (options.stable_ids or options.approver))
        if waits and not late:
            self.request = self._request(decision, None)
            ask = replace(ask, preview=self.request.preview)
        approver = None if waits else options.approver or self.context.caller.approver
        answer: Approval | PendingApproval | None = None
        try:
            if waits:
                answer = await store.run(approvals.settle, store.approvals, ask, self._services.approval_seconds)
            else:
                answer = await store.run(approvals.take_answer, store.approvals, ask)
        except StoreDown as error:
            if approver is None:
                return answered(decision, allowed=False, why=f"that needs approval, and the store is down: {error}")
        if isinstance(answer, PendingApproval):
            if late:
                return answered(decision, allowed=False, why=approvals.how_to_allow(answer))
            self.pending = answer
            return decision
        if answer is None and approver:
            return await self._put_to(approver, late)
        if answer is None:
            self.unanswered = late is None
            return answered(decision, allowed=False, why="that needs approval, and there is nobody to ask")
        return self._with_answer(decision, answer, late)

    async def _unless_rejected(self, decision: Decision) -> Decision:
        """A call that waited no longer asks, but a rejection of it still holds."""
        store, ask = self._services.store, self._ask(decision)
        answer = await store.run(approvals.take_answer, store.approvals, ask)
        if answer is None or answer.allowed or decision.verdict == "deny":
            return decision
        asked = Decision("ask", (Reason(self.context.tool.info.name, "ask", "it waited for approval"),))
        return self._with_answer(asked, answer, None)

    async def _put_to(self, approver: Approver, late: Action | None) -> Decision:
        context = self.context
        if context.options.on_wait and not late:
            context.options.on_wait()
        async with self._services.approver_locks.turn(approver, context.conversation_id):
            decision = self._decide(late)  # an earlier answer may have added a rule, or changed the mode
            if decision.verdict != "ask":
                return decision
            answer = await _answer_of(approver, self._request(decision, late))
        return self._with_answer(decision, answer, late)

    def _request(self, decision: Decision, late: Action | None) -> ApprovalRequest:
        context = self.context
        return ApprovalRequest(
            agent=context.caller.context.definition.name,
            agent_id=context.agent_id,
            call_id=context.call_id,
            tool=context.tool.info.name,
            arguments=deepcopy(context.arguments),  # an approver that edits its request must not change what runs
            decision=decision,
            suggested=self.suggested(late),
            preview=None if late else self._preview(),
            late=late is not None,
            principal=context.principal,
            conversation_id=context.conversation_id,
        )

    def _with_answer(self, decision: Decision, answer: Approval, late: Action | None) -> Decision:
        if (latest := self._decide(late)).verdict == "deny":
            return latest
        self.answer, by = answer, f" by {answer.by}" if answer.by else ""
        if not answer.allowed:
            because = f": {answer.message}" if answer.message else ""
            return answered(decision, allowed=False, why=f"not approved{by}{because}")
        if answer.remember and (rules := self.suggested(late)):
            self._remember(rules)
        if answer.message:
            self.notes.append(f"The approver adds: {answer.message}")
        return answered(decision, allowed=True, why=f"approved{by}")

    def _preview(self) -> str | None:
        try:
            return self.context.tool.preview(self.context.arguments, self.context)
        except (CapgraphError, OSError):  # the run will report it
            return None

    def _remember(self, rules: Sequence[Rule]) -> None:
        try:
            self.context.caller.remember(rules)
        except (CapgraphError, OSError) as error:
            self._warn(f"The approval holds for this call only, because it could not be saved: {error}")

    def _warn(self, message: str) -> None:
        self.context.caller.emit(Warned(self.context.agent_id, message))


def ask_about(caller: Caller, call_id: str, call: PreparedCall, decision: Decision, options: RunOptions) -> Ask:
    if caller.context.role != "main":  # the models of two agents may choose the same id
        call_id = f"{caller.id}/{call_id}"
    bound_to = call_id if options.stable_ids else None
    return Ask(call, decision, caller.context, caller.conversation_id, bound_to, options.scope)


async def _answer_of(approver: Approver, request: ApprovalRequest) -> Approval:
    try:
        answer = await approver(request)
    except Exception as error:
        return Approval(False, message=f"the approver failed ({report_failure('The approver', error)})")
    if not isinstance(answer, Approval) or not isinstance(answer.allowed, bool):
        return Approval(False, message=f"the approver gave {type(answer).__name__}, not Approval(True or False)")
    return answer
