"""Answering one event of a host: all that the executor does around a call, in a process that ends before it runs.

Before a call the hook judges it, settles an ask, takes a checkpoint and writes the audit line. The event after the call
reaches another process, so what that process needs waits in the store as a `_StartedCall`.
"""

import os
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import cached_property

from msgspec import Struct, ValidationError
from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.config.scopes import find_root
from capgraph.core.actions import Action
from capgraph.core.calls import PendingApproval, PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Facts
from capgraph.core.json_values import json_digest
from capgraph.core.messages import Text, ToolResult
from capgraph.core.ports import Approval
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Decision, Verdict
from capgraph.core.tables import UNTRUSTED
from capgraph.core.text import encodable, flattened, some
from capgraph.core.tools import Json
from capgraph.core.workspace import Workspace
from capgraph.executor.approvals import Ask, how_to_allow, settle, waiting_notice
from capgraph.executor.audit import AuditLog, AuditOutcome
from capgraph.executor.history import History, hand_over
from capgraph.hosts.host import HookAnswer, HookOptions, Host, HostEvent
from capgraph.hosts.judgement import Judgement, SearchFilter, is_for_gateway, judge
from capgraph.hosts.rewrite import HostShell, original_command
from capgraph.policy.conditional_rules import policy_for_sandbox
from capgraph.policy.decide import answered, decide, suggest_rules
from capgraph.policy.judges.steps import CallCheck
from capgraph.policy.policy import Policy
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from capgraph.undo.checkpoints import Checkpoints, PlannedChange

EXAMPLE = '{"tool_name": "Bash", "tool_input": {"command": "ls"}}'
_KEPT_SECONDS = 24 * 3600
_OUTCOMES: dict[Verdict, AuditOutcome] = {"allow": "allowed", "ask": "pending", "deny": "refused"}


def respond(host: Host, data: Json, options: HookOptions) -> Json:
    """The reply to one event. Raises `CapgraphError` when the call cannot be judged, which must block it."""
    event = _read_event(host, data)
    if options.root is None and not os.path.isdir(event.project):
        raise CapgraphError(f"the project's folder {event.project} does not exist. Pass -C DIR.")
    options = replace(options, root=options.root or os.path.realpath(find_root(event.project)))
    config = options.config(event)
    if data.get("host") == "capgraph":
        return host.reply(event, _answer_own_executor(host, event, config))
    with closing(EventHandler(host, event, config, options)) as handler:
        steps = {"prompt": handler.start_turn, "before": handler.before_call, "after": handler.after_call}
        return host.reply(event, steps[event.moment]())


def _read_event(host: Host, data: Json) -> HostEvent:
    default = next(name for name, moment in host.events.items() if moment == "before")
    name = data.get("hook_event_name", default)
    if not isinstance(name, str) or name not in host.events:
        known = ", ".join(host.events)
        raise CapgraphError(f"{name} is no event that the hook answers for {host.title}: {known}. Check --host.")
    try:
        event = host.read(data, host.events[name])
    except ValidationError as error:
        raise CapgraphError(f"stdin is not a {name} event: {error}. One looks like {EXAMPLE}.") from None
    if "\0" in "".join((event.project, event.cwd, *event.scratch)):
        raise CapgraphError("a folder in the event has a NUL character, which no path can hold")
    if event.moment != "prompt" and not (event.tool.strip() and "tool_input" in data):
        raise CapgraphError(f"the event lacks tool_name or tool_input. One looks like {EXAMPLE}.")
    if isinstance(command := event.input.get("command"), str) and event.tool in host.tools:
        return replace(event, input=event.input | {"command": original_command(command)})
    return event


def _answer_own_executor(host: Host, event: HostEvent, config: Config) -> HookAnswer:
    """Answer an event from capgraph's own executor, which runs the hooks in Claude Code's settings, ours included.

    The executor judges the call itself, and knows more. So answer only for a deny rule, which `hook --deny` may add.
    """
    if event.moment != "before":
        return HookAnswer()
    decision = judge(host, event, config, Facts(cwd=event.cwd or None), confines=False).decision
    cited = {reason.rule.text for reason in decision.deciding if reason.rule} if decision else set()
    if decision and decision.verdict == "deny" and any(rule.text in cited for rule in config.policy.deny):
        return HookAnswer("deny", _reason_text(decision))
    return HookAnswer()


class _StartedCall(Struct, frozen=True):
    step: str | None = None
    """The undo step that was begun for the call."""
    asked: Decision | None = None
    """The ask that the host was given. If an after event arrives, the call ran, so the host's user approved it."""


class EventHandler:
    """One event, with the project's store and audit log. `exec` also uses this, for the event in its ticket."""

    def __init__(self, host: Host, event: HostEvent, config: Config, options: HookOptions) -> None:
        self._host, self._event, self._config, self._options = host, event, config, options
        root = config.workspace.root
        self._store = Store(root, config.store_url, config.store.prefix)
        self._audit = AuditLog(project_folder(root, "audit.jsonl"))
        self._started = self._store.table("host_calls", _StartedCall)
        self._turns = self._store.table("host_turns", tuple[str, str])
        """The id and the label of each conversation's latest turn, whose calls are undone together."""
        self._conversation = event.conversation
        self._history = History(self._store, event.conversation) if config.policy.uses_history else None
        self._shell = HostShell(host, event, config)

    def close(self) -> None:
        self._store.close()
        self._audit.close()

    # The host's events

    def start_turn(self) -> HookAnswer:
        label = Redactor(os.environ).text(f'the turn "{self._event.text[:1000]}"')
        self._turns.put(self._conversation, (os.urandom(6).hex(), label), time.time() + _KEPT_SECONDS)
        # Claude Code also sends a background agent's report as a prompt, inside a tag.
        if self._history and not (self._event.agent or self._event.text.lstrip().startswith("<")):
            self._history.vouch(self._event.text)
        return HookAnswer()

    def before_call(self) -> HookAnswer:
        if self._event.parent_id and self._started.get(self._key):  # the same call, announced a second time
            return HookAnswer()
        judgement = self._judgement
        if is_for_gateway(self._event) and not (judgement.decision and judgement.decision.verdict == "deny"):
            return self._pass_to_gateway()
        if judgement.decision is None:
            refusal = self._reserve(judgement.call)
            return HookAnswer("deny", _reason_text(refusal)) if refusal else HookAnswer()

        decision, pending = self._settle(judgement.call, judgement.decision, can_ask=self._event.can_ask)
        if pending:
            return HookAnswer("deny", encodable(f"capgraph: {waiting_notice(pending)}"))
        if decision.verdict == "deny":
            return HookAnswer("deny", f"{_reason_text(decision)}. Do not try to get the same effect another way")
        return self._let_through(decision)

    def _let_through(self, decision: Decision) -> HookAnswer:
        """The host may run the call, perhaps after asking. Rewrite its input, and take the checkpoint for undo."""
        judgement = self._judgement
        if change := PlannedChange.of(judgement.call, judgement.context):
            change = change.in_turn(self._turns.get(self._conversation))
        changes = self._input_changes(change)
        step = None if judgement.sandboxed else begin_step(self._config.workspace, change)  # `exec` takes its own
        started = _StartedCall(step, decision if decision.verdict == "ask" else None)
        # Writing to the store is a fifth of the hook's work, so skip it when the next event will need nothing.
        if started != _StartedCall() or self._event.tool == "apply_patch":
            self._started.put(self._key, started, time.time() + _KEPT_SECONDS)
        return HookAnswer(decision.verdict, _reason_text(decision) + self._shell.note(judgement), changes)

    def after_call(self) -> HookAnswer:
        event = self._event
        started = self._started.get(self._key) and self._started.take(self._key)  # `get` takes no write lock
        end_step(self._config.workspace, started.step if started else None)
        with suppress(CapgraphError):  # the call has run, and blocking now would only hide its result
            if not is_for_gateway(event) and (started or self._judgement.decision):
                self._record_end(started.asked if started else None)
        # Judge only a search again. Any other call may have changed the files that its verdict depended on.
        split = None if event.failed else self._host.result_splitters.get(event.tool)
        if split and (search := SearchFilter(self._judgement)).is_needed:
            return HookAnswer(found=search.screened(split(event.text)))
        return HookAnswer()

    # What `exec` needs while it runs a rewritten command

    def sandbox_policy(self) -> Policy:
        return policy_for_sandbox(self._judgement.context)

    def count_approved(self) -> None:
        """Count a command against the quotas, now that the host's user has approved it."""
        if refusal := self._reserve(self._judgement.call):
            raise CapgraphError(str(refusal))

    def decide_late(self, action: Action) -> Decision:
        """Allow or deny what a running command tries. No host can ask now, so an ask waits for the command's retry."""
        call, context = replace(self._judgement.call, late=action), self._judgement.context
        decision = decide(call, self._history.recall(call, context) if self._history else context)
        decision, pending = self._settle(call, decision, can_ask=False)
        return answered(decision, allowed=False, why=how_to_allow(pending)) if pending else decision

    def label_fetch(self, hosts: Sequence[str]) -> None:
        """Mark the conversation untrusted: a script can connect to an allowed host without its command saying so."""
        if self._history:
            self._history.label({UNTRUSTED: f"a command that fetched from {some(hosts)}"})

    # Settling and recording

    def _record_end(self, asked: Decision | None) -> None:
        event = self._event
        if asked:
            answer = Approval(True, by=f"the user of {self._host.title}")
            self._record("allowed", self._with_answer(asked, answer), answer=answer)
        self._record("failed" if event.failed else "succeeded")
        if self._history and event.tool.startswith("mcp__"):
            result = ToolResult((Text(event.text),), is_error=event.failed)
            self._history.finish(self._judgement.call, self._judgement.context, result)

    def _pass_to_gateway(self) -> HookAnswer:
        if self._history:
            hand_over(self._store, self._conversation, self._event.tool.split("__", 2)[-1], self._event.input)
        is_planning = self._judgement.context.launch.refuses_writes  # the gateway cannot know this, so give no allow
        return HookAnswer(None if is_planning else "allow", "capgraph: the gateway decides")

    def _settle(
        self, call: PreparedCall, decision: Decision, *, can_ask: bool
    ) -> tuple[Decision, PendingApproval | None]:
        """Use the store for an ask that the host cannot show, then count and log. Also returns any pending approval."""
        answer = None
        if decision.verdict == "ask" and not can_ask:
            ask = self._ask(decision, call.late)
            settled = settle(self._store.approvals, ask, self._config.limits.approval_seconds)
            if isinstance(settled, PendingApproval):
                self._record("pending", decision, pending=settled)
                return decision, settled
            answer, decision = settled, self._with_answer(decision, settled, call.late)
        # No event tells a declined call from an interrupted one, so an ask counts now unless `exec` will count it.
        if decision.verdict == "allow" or (decision.verdict == "ask" and not self._judgement.sandboxed):
            decision = self._reserve(call) or decision
        self._record(_OUTCOMES[decision.verdict], decision, answer=answer)
        return decision, None

    def _input_changes(self, change: PlannedChange | None) -> Json:
        judgement, event, skip = self._judgement, self._event, self._host.skip_paths
        if command := self._shell.rewritten(judgement, self._options, change):
            return {"command": command}
        if skip and judgement.call.tool.name == "Grep" and (search := SearchFilter(judgement)).is_needed:
            return skip(event.input, list(search.withheld()))
        return judgement.relocated

    @cached_property
    def _judgement(self) -> Judgement:
        facts, confines = Facts(cwd=self._shell.cwd), self._shell.confines
        return judge(self._host, self._event, self._config, facts, confines=confines, history=self._history)

    def _reserve(self, call: PreparedCall) -> Decision | None:
        """Reserve the call's quotas and add its labels. Gives the refusal if another call has just used up a quota."""
        reserved = self._history.start(call, self._judgement.context) if self._history else None
        return reserved if isinstance(reserved, Decision) else None

    @property
    def _call_id(self) -> str:
        """Codex sends two events for a patch inside a command. The second names the first as its parent."""
        event = self._event
        return (event.parent_id if event.tool == "apply_patch" else "") or event.call_id

    @cached_property
    def _key(self) -> str:
        """Pairs the events before and after a call. Gemini CLI gives no ids, and a script may hold several patches."""
        event = self._event
        if event.call_id and event.tool != "apply_patch":
            return json_digest(self._conversation, event.call_id)
        return json_digest(self._conversation, self._call_id, event.tool, event.input)

    def _ask(self, decision: Decision, late: Action | None = None) -> Ask:
        """An approval is bound to the host's whole input but `description`, which a model rewords on a retry."""
        call, event = self._judgement.call, self._event
        is_described = not event.tool.startswith("mcp__")

        def bare(given: Json) -> Json:
            return {name: value for name, value in given.items() if not (is_described and name == "description")}

        bound = json_digest(event.tool, bare(event.input))
        shown = replace(call, arguments=bare(call.arguments), late=late)
        return Ask(shown, decision, self._judgement.context, self._conversation, bound)

    def _with_answer(self, decision: Decision, answer: Approval, late: Action | None = None) -> Decision:
        if answer.allowed and answer.remember and not self._config.managed_rules_only:
            rules = suggest_rules(CallCheck(self._judgement.call, self._judgement.context), late)
            self._config.trust.remember(rules)
        why = ("approved" if answer.allowed else "not approved") + (f" by {answer.by}" if answer.by else "")
        return answered(decision, allowed=answer.allowed, why=why + (f": {answer.message}" if answer.message else ""))

    def _record(
        self,
        outcome: AuditOutcome,
        decision: Decision | None = None,
        *,
        pending: PendingApproval | None = None,
        answer: Approval | None = None,
    ) -> None:
        if not self._config.audit:
            return
        call = self._judgement.call
        self._audit.record(
            outcome,
            self._judgement.context,
            session=self._event.session,
            conversation=self._conversation,
            call_id=self._call_id or self._key[:12],
            tool=call.tool.name,
            arguments=call.arguments if decision else None,
            decision=decision,
            approval=pending.id if pending else None,
            answer=answer,
            host=self._host.name,
        )


def begin_step(workspace: Workspace, change: PlannedChange | None) -> str | None:
    """Take the checkpoint before a call, and return its step's id. Only a deletion is blocked if that fails."""
    if change is None:
        return None
    with closing(Checkpoints(workspace.root, workspace.home)) as checkpoints:
        step = checkpoints.before_call(change, warn=lambda _: None)
    return step.id if step else None


def end_step(workspace: Workspace, step: str | None, written: Collection[str] | None = None) -> None:
    if step:
        with closing(Checkpoints(workspace.root, workspace.home)) as checkpoints:
            checkpoints.after_call(step, written)


def _reason_text(decision: Decision) -> str:
    return encodable(flattened(f"capgraph: {decision}"))
