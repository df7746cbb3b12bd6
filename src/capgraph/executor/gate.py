"""From proposed input to a final yes or no: the policy, the hooks, and whoever can be asked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from capgraph.core.actions import Action
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import Warned
from capgraph.core.ports import Approval, ApprovalRequest, Approver, ToolError
from capgraph.core.rules import Decision, Reason, Rule
from capgraph.core.settings import Hook
from capgraph.core.tools import Json
from capgraph.executor.approvals import ApproverLocks
from capgraph.executor.context import CallContext
from capgraph.executor.validation import validate
from capgraph.policy.decide import answered, decision_of, undecided, weigh, weigh_action, why_nobody_is_asked
from capgraph.policy.suggest import suggest_rules

if TYPE_CHECKING:
    from capgraph.executor.hooks import HookReply


class Gate:
    """Whatever input it last accepted is what was judged, and is what `context.arguments` holds for the run (R45)."""

    def __init__(self, context: CallContext, session_id: str, approver_locks: ApproverLocks) -> None:
        self.context = context
        self.unanswered = False
        self.suggested: tuple[Rule, ...] = ()
        """What would have allowed the last thing that had to ask."""
        self.notes: list[str] = []
        """For the model, from hooks and from the approver."""
        self._session_id = session_id
        self._approver_locks = approver_locks
        self._objections: list[Reason] = []
        self._vouching: str | None = None

    def accept(self, arguments: Json) -> None:
        """Raises `ToolError` for input that the tool does not take."""
        context, tool = self.context, self.context.tool
        arguments = tool.normalise(arguments, context)
        validate(tool, arguments)
        context.arguments, context.actions = arguments, tuple(tool.actions(arguments, context))

    async def authorise(self) -> Decision:
        """The verdict is allow or deny."""
        if self.context.caller.hooks:
            await self._consult_guards()
        decision = self._weigh()
        if decision.verdict != "ask":
            return decision
        if self.context.caller.hooks and self._unprompted(decision).verdict == "ask":
            await self._consult_permission_hooks()
        return await self._settle(self._weigh, None)

    async def authorise_late(self, action: Action) -> Decision:
        def judge() -> Decision:
            try:
                return weigh_action(self.context.case(), action)
            except Exception as error:
                return undecided(self.context.tool.info.name, error)

        return await self._settle(judge, action)

    async def hear(self, event: str, extra: Json | None = None, skip: Sequence[Hook] = ()) -> list[HookReply]:
        from capgraph.executor.hooks import run_hooks

        replies = await run_hooks(event, self.context, self._session_id, extra, skip=skip)
        for reply in replies:
            if reply.context and reply.context not in self.notes:
                self.notes.append(reply.context)
            if reply.notice:
                self._warn(reply.notice)
            if reply.fault:
                self._warn(f"{reply.name} {reply.fault}")
        return replies

    def _unprompted(self, decision: Decision) -> Decision:
        why = why_nobody_is_asked(self.context.caller.context)
        return answered(decision, allowed=False, why=why) if why else decision

    def _weigh(self) -> Decision:
        """The policy's word at this moment, with the hooks'. They can always tighten it, but lift only a plain ask."""
        try:
            decision = weigh(self.context.case())
        except Exception as error:
            return undecided(self.context.tool.info.name, error)
        if self._objections:
            decision = decision_of((*self._objections, *decision.reasons))
        if self._vouching and decision.verdict == "ask" and not any(reason.firm for reason in decision.deciding):
            return answered(decision, allowed=True, why=f"{self._vouching} allowed it")
        return decision

    async def _consult_guards(self) -> None:
        """After a rewrite, every other hook sees the new input. Each may rewrite only once, so this ends."""
        rewriters: list[Hook] = []
        while True:
            replies = await self.hear("PreToolUse", skip=rewriters[-1:])
            rewriter = next((reply for reply in replies if self._rewrites(reply) and reply.hook not in rewriters), None)
            if rewriter is None or any(reply.fault or reply.verdict == "deny" for reply in replies):
                break
            rewriters.append(rewriter.hook)
            self._start_over(rewriter)
        for reply in replies:
            if reply.verdict != "allow" or not self._rewrites(reply):  # or its allow is for input that will not run
                self._heed(reply)

    async def _consult_permission_hooks(self) -> None:
        rules = [{"toolName": rule.tool, "ruleContent": rule.argument} for rule in self._suggest(None)]
        update = {"type": "addRules", "behavior": "allow", "destination": "localSettings", "rules": rules}
        replies = await self.hear("PermissionRequest", {"permission_suggestions": [update] if rules else []})
        answers = [reply for reply in replies if reply.verdict in ("allow", "deny")]  # with none, the question stands
        for reply in answers:
            self._heed(reply)
        rewriter = next(filter(self._rewrites, answers), None)
        if rewriter and all(reply.verdict == "allow" for reply in answers):
            self._start_over(rewriter)
            await self._consult_guards()

    def _rewrites(self, reply: HookReply) -> bool:
        return reply.rewrite is not None and reply.rewrite != self.context.arguments

    def _start_over(self, rewriter: HookReply) -> None:
        self._vouching = None  # that was for other input
        self._heed(rewriter)
        try:
            self.accept(rewriter.rewrite or {})
        except ToolError as error:
            raise ToolError(f"The input was rewritten by {rewriter.name}. {error}") from None

    def _heed(self, reply: HookReply) -> None:
        name, because = self.context.tool.info.name, f": {reply.reason}" if reply.reason else ""
        if reply.fault:
            self._objections.append(Reason(name, "deny", f"{reply.name} {reply.fault}"))
        elif reply.verdict == "deny":
            self._objections.append(Reason(name, "deny", f"blocked by {reply.name}{because}"))
        elif reply.verdict == "ask":
            self._objections.append(Reason(name, "ask", f"{reply.name} asks first{because}", firm=True))
        elif reply.verdict == "allow":
            self._vouching = reply.name

    async def _settle(self, judge: Callable[[], Decision], late: Action | None) -> Decision:
        decision = judge()
        if decision.verdict != "ask":
            return decision
        approver = self.context.attendants.approver or self.context.caller.approver
        silenced = self._unprompted(decision)
        if silenced.verdict == "deny":
            self.suggested = self._suggest(late)
            return silenced
        if approver is None:
            self.suggested, self.unanswered = self._suggest(late), late is None
            return answered(decision, allowed=False, why="that needs approval, and there is nobody to ask")
        async with self._approver_locks.turn(approver):
            # Rules and mode can change during either wait: an earlier "always allow", or plan mode.
            decision = judge()
            if decision.verdict != "ask":
                return decision
            approval = await self._ask(approver, decision, late)
        if (latest := judge()).verdict == "deny":
            return latest
        why = "approved" if approval.allowed else "not approved" + (f": {approval.message}" if approval.message else "")
        return answered(decision, allowed=approval.allowed, why=why)

    async def _ask(self, approver: Approver, decision: Decision, late: Action | None) -> Approval:
        context = self.context
        request = ApprovalRequest(
            agent=context.caller.definition.name,
            agent_id=context.caller.id,
            call_id=context.call_id,
            tool=context.tool.info.name,
            arguments=_copy(context.arguments),
            decision=decision,
            suggested=self._suggest(late),
            preview=None if late else self._preview(),
            late=late is not None,
        )
        try:
            approval = await approver(request)
        except Exception as error:
            return Approval(False, message=f"the approver failed ({type(error).__name__}: {error})")
        if not isinstance(approval, Approval) or not isinstance(approval.allowed, bool):
            return Approval(False, message=f"the approver gave {type(approval).__name__}, not Approval(True or False)")
        if approval.allowed and approval.remember and request.suggested:
            self._remember(request.suggested)
        if approval.allowed and approval.message:
            self.notes.append(f"The approver adds: {approval.message}")
        return approval

    def _suggest(self, late: Action | None) -> tuple[Rule, ...]:
        return () if self._objections and late is None else suggest_rules(self.context.case(), late)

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
        self.context.caller.emit(Warned(self.context.caller.id, message))


def _copy(arguments: Json) -> Json:
    """An approver that edits its request must not change what runs."""
    from copy import deepcopy

    return deepcopy(arguments)
