"""From a prepared call to a final verdict: the hooks, the policy, and whoever can approve."""

from copy import deepcopy

from msgspec.structs import replace

from capgraph.core.actions import Action
from capgraph.core.calls import PendingApproval, PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.ports import Approval, ApprovalRequest, Approver
from capgraph.core.rules import Decision, Reason, Rule
from capgraph.executor import approvals, hooks
from capgraph.executor.approvals import Ask
from capgraph.executor.context import CallContext, Caller, RunOptions
from capgraph.executor.hook_matching import hooks_of
from capgraph.executor.responders import answer_of
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import answered, decide, suggest_rules
from capgraph.policy.judges.steps import CallCheck
from capgraph.store.backend import StoreDown


class Authorisation:
    """Reaches the final verdict on one call, and on each `late` action that comes up as it runs, such as a redirect."""

    def __init__(self, context: CallContext, agent: AgentContext) -> None:
        self.context = context
        self.agent = agent
        """The agent's context at the latest verdict, for the audit log."""
        self.pending: PendingApproval | None = None
        self.request: ApprovalRequest | None = None
        """What an approver would be shown of the pending call."""
        self.answer: Approval | None = None
        """The approval or rejection behind the latest verdict."""
        self.unanswered = False
        """The call needed an approval, and there was nobody to ask."""
        self.resumes_subagent = context.options.resumed.get(context.call_id, False)
        """This is an Agent call that was allowed earlier, and then paused inside its subagent."""
        self._caller = context.caller
        self._runtime = self._caller.runtime
        self._store = self._runtime.store

    async def authorise(self) -> Decision:
        """The verdict is "ask" only when the call is now `pending`."""
        context = self.context
        if self._caller.history:
            await self._refresh_history()
        if hooks_of(self.agent):
            await self._consult_hooks()
        decision = self._decide()
        if self.resumes_subagent:
            asks = decision.verdict == "ask"
            return answered(decision, allowed=True, why="approved before it paused") if asks else decision
        if decision.verdict == "ask":
            return await self._settle(decision)
        return await self._unless_rejected(decision) if context.call_id in context.options.resumed else decision

    async def authorise_late(self, action: Action) -> Decision:
        """A running call cannot pause, so the verdict is allow or deny."""
        self.answer = None
        await self._refresh_history(action)
        decision = self._decide(action)
        return await self._settle(decision, action) if decision.verdict == "ask" else decision

    async def request_approval(self) -> Decision:
        """For a call held behind a paused call: store its request now, so that a single pause collects them all."""
        await self._refresh_history()
        if hooks_of(self.agent) and self._decide().verdict == "ask":
            await self._consult_hooks()
        if (decision := self._decide()).verdict == "ask":
            store, seconds = self._store, self._runtime.limits.approval_seconds
            stored = await store.run(approvals.request, store.approvals, self._as_ask(decision), seconds)
            self.pending = None if stored.answer else approvals.as_pending(stored)
        return decision

    def suggested(self, late: Action | None = None) -> tuple[Rule, ...]:
        """The rules that would have let the call through unasked. No rule overrides a hook's objection."""
        prepared = self.context.prepared
        if prepared.objections and not late:
            return ()
        return suggest_rules(CallCheck(prepared, self._caller.context), late)

    def prepared(self, late: Action | None = None) -> PreparedCall:
        return replace(self.context.prepared, late=late) if late else self.context.prepared

    def _decide(self, late: Action | None = None) -> Decision:
        self.agent = agent = self._caller.context
        if self.resumes_subagent and agent.policy.quotas:  # the call was counted when it began
            agent = replace(agent, policy=agent.policy.replace(quotas=()))
        return decide(self.prepared(late), agent)

    async def _refresh_history(self, late: Action | None = None) -> None:
        if history := self._caller.history:
            await self._store.run(history.recall, self.prepared(late), self._caller.context)

    async def _consult_hooks(self) -> None:
        await hooks.before_call(self.context)
        await self._refresh_history()  # a hook takes time, and may rewrite a destination
        if self._decide().verdict == "ask":
            await hooks.before_asking(self.context, self.suggested())

    # Approval

    async def _settle(self, decision: Decision, late: Action | None = None) -> Decision:
        """Turn an ask into allow or deny, by a stored answer or an approver, or else leave the call pending."""
        options, store, ask = self.context.options, self._store, self._as_ask(decision, late)
        # A running call cannot pause. Store a late request only if the client retries whole calls and has no dialog.
        uses_store = options.pause and not (late and (options.stable_ids or options.approver))
        if uses_store and not late:
            self.request = self._as_request(decision, None)
            ask = replace(ask, preview=self.request.preview)
        approver = None if uses_store else self.context.approver
        answer: Approval | PendingApproval | None = None
        try:
            if uses_store:
                answer = await store.run(approvals.settle, store.approvals, ask, self._runtime.limits.approval_seconds)
            else:
                answer = await store.run(approvals.take_answer, store.approvals, ask)
        except StoreDown as error:
            if approver is None:
                return answered(decision, allowed=False, why=f"that needs approval, and the store is down: {error}")
        match answer:
            case Approval():
                return self._with_answer(decision, answer, late)
            case PendingApproval() if late:
                return answered(decision, allowed=False, why=approvals.how_to_allow(answer))
            case PendingApproval():
                self.pending = answer
                return decision
        if approver:
            return await self._ask_approver(approver, late)
        self.unanswered = late is None
        return answered(decision, allowed=False, why="that needs approval, and there is nobody to ask")

    async def _unless_rejected(self, decision: Decision) -> Decision:
        """A resumed call may be allowed by now, through a new rule. If a person rejected it meanwhile, that wins."""
        answer = await self._store.run(approvals.take_answer, self._store.approvals, self._as_ask(decision))
        if answer is None or answer.allowed or decision.verdict == "deny":
            return decision
        asked = Decision("ask", (Reason(self.context.tool.info.name, "ask", "it waited for approval"),))
        return self._with_answer(asked, answer, None)

    async def _ask_approver(self, approver: Approver, late: Action | None) -> Decision:
        context = self.context
        if context.options.on_wait and not late:
            context.options.on_wait()
        async with self._runtime.approver_locks.turn(approver, context.conversation_id):
            decision = self._decide(late)  # an earlier answer may have added a rule, or changed the mode
            if decision.verdict != "ask":
                return decision
            answer = await answer_of(approver, self._as_request(decision, late))
        return self._with_answer(decision, answer, late)

    def _with_answer(self, decision: Decision, answer: Approval, late: Action | None) -> Decision:
        if (latest := self._decide(late)).verdict == "deny":
            return latest
        self.answer, by = answer, f" by {answer.by}" if answer.by else ""
        if not answer.allowed:
            because = f": {answer.message}" if answer.message else ""
            return answered(decision, allowed=False, why=f"not approved{by}{because}")
        if answer.remember and (rules := self.suggested(late)):
            try:
                self._caller.remember(rules)
            except (CapgraphError, OSError) as error:
                self.context.warn(f"The approval holds for this call only, because it could not be saved: {error}")
        if answer.message:
            self.context.notes.append(f"The approver adds: {answer.message}")
        return answered(decision, allowed=True, why=f"approved{by}")

    def _as_ask(self, decision: Decision, late: Action | None = None) -> Ask:
        context = self.context
        return ask_about(self._caller, context.call_id, self.prepared(late), decision, context.options)

    def _as_request(self, decision: Decision, late: Action | None) -> ApprovalRequest:
        context = self.context
        return ApprovalRequest(
            agent=self._caller.context.definition.name,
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

    def _preview(self) -> str | None:
        try:
            return self.context.tool.preview(self.context.arguments, self.context)
        except (CapgraphError, OSError):  # the run will report it
            return None


def ask_about(caller: Caller, call_id: str, call: PreparedCall, decision: Decision, options: RunOptions) -> Ask:
    if caller.context.role != "main":  # the models of two agents may choose the same id
        call_id = f"{caller.id}/{call_id}"
    bound_to = call_id if options.stable_ids else None
    return Ask(call, decision, caller.context, caller.conversation_id, bound_to, options.scope)
