"""Answering one event of a host: all that the executor does around a call, in a process that ends before it runs.

Before a call the hook judges it, settles an ask, takes a checkpoint and writes the audit line. The next process knows
nothing of that, so what the end of the call needs waits in the store as a `_Started`.
"""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from hashlib import sha256

from msgspec import Struct, ValidationError, json
from msgspec.structs import replace

from capgraph.config.load import Config, configure
from capgraph.config.scopes import find_root
from capgraph.config.trust import remember
from capgraph.core.actions import Action, Writes
from capgraph.core.calls import PendingApproval, PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Facts
from capgraph.core.messages import Text, ToolResult
from capgraph.core.ports import Approval
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Decision, Verdict
from capgraph.core.tables import UNTRUSTED
from capgraph.core.text import encodable, flattened, some
from capgraph.core.tools import Json
from capgraph.executor.approvals import Ask, how_to_allow, settle, waiting_notice
from capgraph.executor.audit import AuditLog, AuditOutcome
from capgraph.executor.history import History, hand_over
from capgraph.hosts import searches, tickets, undoing
from capgraph.hosts.commands import HostShell
from capgraph.hosts.host import HookAnswer, Host, HostEvent
from capgraph.hosts.judging import Judgement, is_for_gateway, judge
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.tickets import HookOptions, Ticket
from capgraph.hosts.undoing import PlannedChange
from capgraph.policy.conditional_rules import policy_for_sandbox
from capgraph.policy.decide import answered, decide, suggest_rules
from capgraph.policy.judges.check import CallCheck
from capgraph.policy.policy import Policy
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from capgraph.undo.coverage import paths_changed_by

EXAMPLE = '{"tool_name": "Bash", "tool_input": {"command": "ls"}}'
_KEPT_SECONDS = 24 * 3600
_OUTCOMES: dict[Verdict, AuditOutcome] = {"allow": "allowed", "ask": "pending", "deny": "refused"}


def respond(host: Host, data: Json, options: HookOptions) -> Json:
    """The reply to one event. Raises `CapgraphError` when the call cannot be judged, which must block it."""
    event = _event_of(host, data)
    if options.root is None and not os.path.isdir(event.project):
        raise CapgraphError(f"the project's folder {event.project} does not exist. Pass -C DIR.")
    options = replace(options, root=options.root or os.path.realpath(find_root(event.project)))
    config = configure(options.root or ".", options.overrides, trust=options.trust)
    if data.get("host") == "capgraph":
        return host.reply(event, _under_capgraph(host, event, config))
    with closing(EventHandler(host, event, config, options)) as hook:
        return host.reply(event, {"prompt": hook.prompt, "before": hook.before, "after": hook.after}[event.moment]())


def _event_of(host: Host, data: Json) -> HostEvent:
    first = next(name for name, moment in host.events.items() if moment == "before")
    name = data.get("hook_event_name", first)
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
        return replace(event, input=event.input | {"command": tickets.original(command)})
    return event


def _under_capgraph(host: Host, event: HostEvent, config: Config) -> HookAnswer:
    """capgraph reads Claude Code's settings, so it runs this hook too. It knows more than we do, but for our denies."""
    if event.moment != "before":
        return HookAnswer()
    decision = judge(host, event, config, Facts(cwd=event.cwd or None), confines=False).decision
    cited = {reason.rule.text for reason in decision.deciding if reason.rule} if decision else set()
    if decision and decision.verdict == "deny" and any(rule.text in cited for rule in config.policy.deny):
        return HookAnswer("deny", _worded(decision))
    return HookAnswer()


class _Started(Struct, frozen=True):
    step: str | None = None
    """The checkpoint that it began."""
    asked: Decision | None = None
    """What the host was told to ask. If the call ends, someone approved it."""


class EventHandler:
    """One event, with the project's store and log."""

    def __init__(self, host: Host, event: HostEvent, config: Config, options: HookOptions) -> None:
        self._host, self._event, self._config, self._options = host, event, config, options
        root = config.workspace.root
        self._store = Store(root, config.store_url, config.store.prefix)
        self._audit = AuditLog(project_folder(root, "audit.jsonl"))
        self._started = self._store.table("host_calls", _Started)
        self._turns = self._store.table("host_turns", tuple[str, str])
        """The id and the label of each conversation's latest turn, whose calls are undone together."""
        self._conversation = event.conversation
        self._history = History(self._store, event.conversation) if config.policy.uses_history else None
        self._shell = HostShell(host, event, config)

    @classmethod
    def of_ticket(cls, ticket: Ticket, config: Config) -> "EventHandler":
        return cls(HOSTS[ticket.event.host], ticket.event, config, ticket.options)

    def close(self) -> None:
        self._store.close()
        self._audit.close()

    def prompt(self) -> HookAnswer:
        label = Redactor(os.environ).text(f'the turn "{self._event.text[:1000]}"')
        self._turns.put(self._conversation, (os.urandom(6).hex(), label), time.time() + _KEPT_SECONDS)
        # Claude Code also sends a background agent's report as a prompt, inside a tag.
        if self._history and not (self._event.agent or self._event.text.lstrip().startswith("<")):
            self._history.vouch(self._event.text)
        return HookAnswer()

    def before(self) -> HookAnswer:
        if self._event.parent_id and self._started.get(self._key):  # the same call, announced a second time
            return HookAnswer()
        judged = self._judged
        if is_for_gateway(self._event) and not (judged.decision and judged.decision.verdict == "deny"):
            return self._pass_to_gateway()
        if judged.decision is None:
            refusal = self._admit(judged.call)
            return HookAnswer("deny", _worded(refusal)) if refusal else HookAnswer()

        decision, waits = self._settle(judged.call, judged.decision, can_ask=self._event.can_ask)
        if waits:
            return HookAnswer("deny", encodable(f"capgraph: {waiting_notice(waits)}"))
        if decision.verdict == "deny":
            return HookAnswer("deny", f"{_worded(decision)}. Do not try to get the same effect another way")
        change = self._change()
        changes = self._changed_input(change)
        step = None if judged.sandboxed else undoing.begin(self._config.workspace, change)  # `exec` takes its own
        started = _Started(step, decision if decision.verdict == "ask" else None)
        if started != _Started() or self._event.tool == "apply_patch":  # a write is a fifth of the hook's work
            self._started.put(self._key, started, time.time() + _KEPT_SECONDS)
        return HookAnswer(decision.verdict, _worded(decision) + self._shell.note(judged), changes)

    def start(self) -> None:
        """Count a command that the host's user has approved."""
        if refusal := self._admit(self._judged.call):
            raise CapgraphError(str(refusal))

    def meanwhile(self, action: Action) -> Decision:
        """Allow or deny what a running command tries. No host can ask now, so an ask waits for the command's retry."""
        call, context = replace(self._judged.call, late=action), self._judged.context
        decision = decide(call, self._history.recall(call, context) if self._history else context)
        decision, waits = self._settle(call, decision, can_ask=False)
        return answered(decision, allowed=False, why=how_to_allow(waits)) if waits else decision

    def fetched_from(self, hosts: Sequence[str]) -> None:
        """A script can connect to an allowed host without its command saying so."""
        if self._history:
            self._history.label({UNTRUSTED: f"a command that fetched from {some(hosts)}"})

    def after(self) -> HookAnswer:
        started = self._started.get(self._key) and self._started.take(self._key)  # reading takes no write lock
        undoing.end(self._config.workspace, started.step if started else None)
        with suppress(CapgraphError):  # the call has run, and blocking now would only hide its result
            if not is_for_gateway(self._event) and (started or self._judged.decision):
                self._record_end(started.asked if started else None)
        event = self._event
        # Only a search is judged again, since what a call has changed may alter the reading of any other.
        if (
            (split := self._host.matches.get(event.tool))
            and not event.failed
            and searches.reaches_withheld(self._judged)
        ):
            return HookAnswer(found=searches.screened(self._judged, split(event.text)))
        return HookAnswer()

    def _record_end(self, asked: Decision | None) -> None:
        event = self._event
        if asked:
            answer = Approval(True, by=f"the user of {self._host.title}")
            self._record("allowed", self._with_answer(asked, answer), answer=answer)
        self._record("failed" if event.failed else "succeeded")
        if self._history and event.tool.startswith("mcp__"):
            result = ToolResult((Text(event.text),), is_error=event.failed)
            self._history.finish(self._judged.call, self._judged.context, result)

    def _pass_to_gateway(self) -> HookAnswer:
        if self._history:
            hand_over(self._store, self._conversation, self._event.tool.split("__", 2)[-1], self._event.input)
        return HookAnswer(
            None if self._judged.context.launch.refuses_writes else "allow", "capgraph: the gateway decides"
        )

    def _settle(
        self, call: PreparedCall, decision: Decision, *, can_ask: bool
    ) -> tuple[Decision, PendingApproval | None]:
        """The final decision, counted and logged, and the approval that it waits for if there is one."""
        answer = None
        if decision.verdict == "ask" and not can_ask:
            ask = self._ask(decision, call.late)
            settled = settle(self._store.approvals, ask, self._config.limits.approval_seconds)
            if isinstance(settled, PendingApproval):
                self._record("pending", decision, waits=settled)
                return decision, settled
            answer, decision = settled, self._with_answer(decision, settled, call.late)
        # No event tells a declined call from an interrupted one, so an ask counts now unless `exec` will `start` it.
        if decision.verdict == "allow" or (decision.verdict == "ask" and not self._judged.sandboxed):
            decision = self._admit(call) or decision
        self._record(_OUTCOMES[decision.verdict], decision, answer=answer)
        return decision, None

    def _changed_input(self, change: PlannedChange | None) -> Json:
        judged, event = self._judged, self._event
        if command := self._shell.rewritten(judged, self._options, change):
            return {"command": command}
        if self._host.skipping and judged.call.tool.name == "Grep" and searches.reaches_withheld(judged):
            return self._host.skipping(event.input, list(searches.withheld_paths(judged)))
        return judged.relocated

    @cached_property
    def _judged(self) -> Judgement:
        facts, confines = Facts(cwd=self._shell.cwd), self._shell.confines
        return judge(self._host, self._event, self._config, facts, confines=confines, history=self._history)

    def _admit(self, call: PreparedCall) -> Decision | None:
        """Reserve the call's quotas and add its labels. Gives the refusal if another call has just used up a quota."""
        admitted = self._history.admit(call, self._judged.context) if self._history else None
        return admitted if isinstance(admitted, Decision) else None

    @property
    def sandbox_policy(self) -> Policy:
        return policy_for_sandbox(self._judged.context)

    def _change(self) -> PlannedChange | None:
        call, workspace = self._judged.call, self._config.workspace
        if not workspace.unheld or (paths := paths_changed_by(call.actions)) == ():
            return None
        subject = str(call.arguments.get(call.tool.main_field or "", "")).removeprefix(workspace.root + os.sep)
        turn, label = self._turns.get(self._conversation) or (None, f"{call.tool.name} {subject}")
        return PlannedChange(
            label, paths, turn, any(isinstance(each, Writes) and each.removes for each in call.actions)
        )

    @property
    def _call_id(self) -> str:
        """Codex announces a patch that was sent as a command twice, the second time as a part of the first."""
        event = self._event
        return (event.parent_id if event.tool == "apply_patch" else "") or event.call_id

    @cached_property
    def _key(self) -> str:
        """The same before and after a call. Gemini CLI gives no ids, and one script may hold several patches."""
        event = self._event
        if event.call_id and event.tool != "apply_patch":
            return _digest(self._conversation, event.call_id)
        return _digest(self._conversation, self._call_id, event.tool, event.input)

    def _ask(self, decision: Decision, late: Action | None = None) -> Ask:
        """The approval is bound to all of the host's input but the model's label for it, which it rewords."""
        call, event = self._judged.call, self._event
        is_labelled = not event.tool.startswith("mcp__")

        def bare(given: Json) -> Json:
            return {name: value for name, value in given.items() if not (is_labelled and name == "description")}

        bound = _digest(event.tool, bare(event.input))
        shown = replace(call, arguments=bare(call.arguments), late=late)
        return Ask(shown, decision, self._judged.context, self._conversation, bound)

    def _with_answer(self, decision: Decision, answer: Approval, late: Action | None = None) -> Decision:
        if answer.allowed and answer.remember and not self._config.managed_rules_only:
            remember(
                self._config.workspace.root, suggest_rules(CallCheck(self._judged.call, self._judged.context), late)
            )
        why = ("approved" if answer.allowed else "not approved") + (f" by {answer.by}" if answer.by else "")
        return answered(decision, allowed=answer.allowed, why=why + (f": {answer.message}" if answer.message else ""))

    def _record(
        self,
        outcome: AuditOutcome,
        decision: Decision | None = None,
        *,
        waits: PendingApproval | None = None,
        answer: Approval | None = None,
    ) -> None:
        if not self._config.audit:
            return
        call = self._judged.call
        try:
            self._audit.record(
                outcome,
                self._judged.context,
                session=self._event.session,
                conversation=self._conversation,
                call_id=self._call_id or self._key[:12],
                tool=call.tool.name,
                arguments=call.arguments if decision else None,
                decision=decision,
                approval=waits.id if waits else None,
                answer=answer,
                host=self._host.name,
            )
        except OSError as error:
            cause = f"the audit log {self._audit.path} cannot be written: {error.strerror or error}"
            raise CapgraphError(f"{cause}. Move it with XDG_STATE_HOME.") from None


def _worded(decision: Decision) -> str:
    return encodable(flattened(f"capgraph: {decision}"))


def _digest(*parts: object) -> str:
    return sha256(json.encode(parts, order="sorted")).hexdigest()
