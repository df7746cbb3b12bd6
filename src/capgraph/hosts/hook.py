"""Answering one event of a host: all that the executor does around a call, in a process that ends before it runs.

Before a call the hook judges it, settles an ask, takes a checkpoint and writes the audit line. The next process knows
nothing of that, so what the end of the call needs waits in the store as a `_Started`.
"""

import os
import re
import shlex
import time
from contextlib import closing, suppress
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec import Struct, ValidationError, json
from msgspec.structs import replace

from capgraph.config.approvals import remember
from capgraph.config.current import configure
from capgraph.config.load import Config, Overrides
from capgraph.config.scopes import find_root
from capgraph.core.actions import Action, Sandboxed, Writes
from capgraph.core.calls import PendingApproval, PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Facts
from capgraph.core.messages import Text, ToolResult
from capgraph.core.paths import within_any
from capgraph.core.ports import Approval
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Decision
from capgraph.core.text import encodable, flattened
from capgraph.core.tools import Json
from capgraph.executor.approvals import Ask, how_to_allow, settle, waiting_notice
from capgraph.executor.audit import AuditLog, AuditOutcome
from capgraph.executor.screen import ReadScreen
from capgraph.hosts import tickets, undoing
from capgraph.hosts.host import Answer, Event, Host, OwnSandbox
from capgraph.hosts.judging import Judgement, is_for_gateway, judge, whole_search
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.tickets import Ticket
from capgraph.hosts.undoing import Change
from capgraph.policy.case import Case
from capgraph.policy.conditions import policy_for_sandbox
from capgraph.policy.decide import answered, decide
from capgraph.policy.policy import Policy
from capgraph.policy.suggest import suggest_rules
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from capgraph.undo.checkpoints import paths_changed_by

if TYPE_CHECKING:
    from capgraph.executor.history import History

EXAMPLE = '{"tool_name": "Bash", "tool_input": {"command": "ls"}}'
_KEPT_SECONDS = 24 * 3600
_MAY_MOVE = r"\b(cd|pushd|popd|source|eval)\b|(^|[\s;&(])\.\s"


class HookOptions(Struct, frozen=True):
    """What the hook's command line adds to the event."""

    root: str | None = None
    trust: bool = False
    overrides: Overrides = Overrides()


def respond(host: Host, data: Json, options: HookOptions) -> Json:
    """The reply to one event. Raises `CapgraphError` when the call cannot be judged, which must block it."""
    event = _event_of(host, data)
    if options.root is None and not os.path.isdir(event.project):
        raise CapgraphError(f"the project's folder {event.project} does not exist. Pass -C DIR.")
    options = replace(options, root=options.root or os.path.realpath(find_root(event.project)))
    config = configure(options.root or ".", options.overrides, trust=options.trust)
    if data.get("host") == "capgraph":
        return host.reply(event, _under_capgraph(host, event, config))
    with closing(Hook(host, event, config, options)) as hook:
        return host.reply(event, {"prompt": hook.prompt, "before": hook.before, "after": hook.after}[event.moment]())


def _event_of(host: Host, data: Json) -> Event:
    first = next(name for name, moment in host.events.items() if moment == "before")
    name = data.get("hook_event_name", first)
    if not isinstance(name, str) or name not in host.events:
        known = ", ".join(host.events)
        raise CapgraphError(f"{name} is no event that the hook answers for {host.title}: {known}. Check --host.")
    try:
        event = host.read(data, host.events[name])
    except ValidationError as error:
        raise CapgraphError(f"stdin is not a {name} event: {error}. One looks like {EXAMPLE}.") from None
    if event.moment != "prompt" and not (event.tool.strip() and "tool_input" in data):
        raise CapgraphError(f"the event lacks tool_name or tool_input. One looks like {EXAMPLE}.")
    if isinstance(command := event.input.get("command"), str) and event.tool in host.tools:
        return replace(event, input=event.input | {"command": tickets.original(command)})
    return event


def _under_capgraph(host: Host, event: Event, config: Config) -> Answer:
    """capgraph reads Claude Code's settings, so it runs this hook too. It knows more than we do, but for our denies."""
    decision = judge(host, event, config, _facts(event), confines=False).decision if event.moment == "before" else None
    cited = {reason.rule.text for reason in decision.deciding if reason.rule} if decision else set()
    if decision and decision.verdict == "deny" and any(rule.text in cited for rule in config.policy.deny):
        return Answer("deny", _worded(decision))
    return Answer()


class _Started(Struct, frozen=True):
    step: str | None = None
    """The checkpoint that it began."""
    asked: Decision | None = None
    """What the host was told to ask. If the call ends, someone approved it."""


class Hook:
    """One event, with the project's store and log."""

    def __init__(self, host: Host, event: Event, config: Config, options: HookOptions) -> None:
        self._host, self._event, self._config, self._options = host, event, config, options
        root = config.workspace.root
        self._store = Store(root, config.store_url, config.store.prefix)
        self._audit = AuditLog(project_folder(root, "audit.jsonl"))
        self._started = self._store.table("host_calls", _Started)
        self._turns = self._store.table("host_turns", tuple[str, str])
        """The id and the label of each conversation's latest turn, whose calls are undone together."""
        self._conversation = event.conversation

    @classmethod
    def of_ticket(cls, ticket: Ticket, config: Config) -> "Hook":
        return cls(
            HOSTS[ticket.event.host], ticket.event, config, HookOptions(ticket.root, ticket.trust, ticket.overrides)
        )

    def close(self) -> None:
        self._store.close()
        self._audit.close()

    def prompt(self) -> Answer:
        label = Redactor(os.environ).text(f'the turn "{self._event.text[:1000]}"')
        self._turns.put(self._conversation, (os.urandom(6).hex(), label), time.time() + _KEPT_SECONDS)
        # Claude Code also sends a background agent's report as a prompt, inside a tag.
        if self._history and not (self._event.agent or self._event.text.lstrip().startswith("<")):
            self._history.vouch(self._event.text)
        return Answer()

    def before(self) -> Answer:
        if (
            self._event.parent_id and self._event.tool == "apply_patch" and self._started.get(self._key)
        ):  # the same call, announced again by its host
            return Answer()
        decision = self._judged.decision
        if is_for_gateway(self._event) and not (decision and decision.verdict == "deny"):
            if self._history:
                from capgraph.executor.history import hand_over

                hand_over(self._store, self._conversation, self._event.tool.split("__", 2)[-1], self._event.input)
            return Answer(
                None if self._judged.context.launch.refuses_writes else "allow", "capgraph: the gateway decides"
            )
        if decision is None:
            refusal = self._admit(self._judged.call)
            return Answer("deny", _worded(refusal)) if refusal else Answer()
        approval = None
        if decision.verdict == "ask" and not self._event.can_ask:
            settled = settle(self._store.approvals, self._ask(decision), self._config.limits.approval_seconds)
            if isinstance(settled, PendingApproval):
                self._record("pending", decision, waits=settled)
                return Answer("deny", encodable(f"capgraph: {waiting_notice(settled)}"))
            approval, decision = settled, self._with_answer(decision, settled)
        if decision.verdict != "deny":  # an ask counts too, since no event tells us that the host's user said yes
            decision = self._admit(self._judged.call) or decision
        if decision.verdict == "deny":
            self._record("refused", decision, answer=approval)
            return Answer("deny", f"{_worded(decision)}. Do not try to get the same effect another way")
        asked = decision if decision.verdict == "ask" else None
        self._record("pending" if asked else "allowed", decision, answer=approval)
        is_confined = any(isinstance(action, Sandboxed) for action in self._judged.call.actions)
        step = None if is_confined else undoing.begin(self._config.workspace, self._change())
        self._started.put(self._key, _Started(step, asked), time.time() + _KEPT_SECONDS)
        return Answer(decision.verdict, _worded(decision) + self._note(is_confined), self._rewritten())

    def meanwhile(self, action: Action) -> Decision:
        """Allow or deny what a running command tries. No host can ask now, so an ask waits for the command's retry."""
        call, approval = replace(self._judged.call, late=action), None
        context = self._judged.context
        decision = decide(call, self._history.recall(call, context) if self._history else context)
        if decision.verdict == "ask":
            settled = settle(self._store.approvals, self._ask(decision, action), self._config.limits.approval_seconds)
            if isinstance(settled, PendingApproval):
                self._record("pending", decision, waits=settled)
                return answered(decision, allowed=False, why=how_to_allow(settled))
            approval, decision = settled, self._with_answer(decision, settled, action)
        if decision.verdict == "allow":
            self._admit(call)
        self._record("allowed" if decision.verdict == "allow" else "refused", decision, answer=approval)
        return decision

    def after(self) -> Answer:
        if started := self._started.take(self._key):
            undoing.end(self._config.workspace, started.step)
            with suppress(CapgraphError):  # the call has run, and blocking now would only hide its result
                if started.asked:
                    answer = Approval(True, by=f"the user of {self._host.title}")
                    self._record("allowed", self._with_answer(started.asked, answer), answer=answer)
                self._record("failed" if self._event.failed else "succeeded")
                if self._history and self._event.tool.startswith("mcp__"):
                    result = ToolResult((Text(self._event.text),), is_error=self._event.failed)
                    self._history.finish(self._judged.call, self._judged.context, result)
        return Answer(result=self._screened_search())

    @cached_property
    def _judged(self) -> Judgement:
        confines = self._config.sandbox.enabled and self._own_sandbox != "holds exec"
        facts = Facts(cwd=folder) if (folder := self._remembered_cwd()) else _facts(self._event)
        return judge(self._host, self._event, self._config, facts, confines=confines, history=self._history)

    @cached_property
    def _history(self) -> "History | None":
        if not self._config.policy.uses_history:
            return None
        from capgraph.executor.history import History  # most policies need none, and the hook must start quickly

        return History(self._store, self._conversation)

    def _admit(self, call: PreparedCall) -> Decision | None:
        """Reserve the call's quotas and add its labels. Gives the refusal if another call has just used up a quota."""
        admitted = self._history.admit(call, self._judged.context) if self._history else None
        return admitted if isinstance(admitted, Decision) else None

    @property
    def sandbox_policy(self) -> Policy:
        return policy_for_sandbox(self._judged.context)

    @cached_property
    def _own_sandbox(self) -> OwnSandbox:
        return self._host.own_sandbox(self._event) if self._config.sandbox.enabled else "off"

    @cached_property
    def _cwd_link(self) -> str:
        """Where this agent's latest command ended, for as long as the host's own folder stays the same."""
        return tickets.link_named(_digest(self._conversation, self._event.agent, self._event.cwd)[:24])

    @property
    def _keeps_cwd_for_host(self) -> bool:
        """A host's sandbox exempts only a lone `exec`, so no `cd` can follow it, and the hook has to remember."""
        is_command = "command" in self._event.input and self._event.tool in self._host.tools
        return is_command and self._host.keeps_cwd and self._own_sandbox == "exempts exec"

    def _remembered_cwd(self) -> str | None:
        """As in the host, a folder outside the workspace is not kept."""
        if not (self._keeps_cwd_for_host and os.path.isdir(self._cwd_link)):
            return None
        folder = os.path.realpath(self._cwd_link)
        return folder if within_any(folder, self._config.workspace.folders) else None

    def _rewritten(self) -> str | None:
        """The command that the host is to run in place of the model's, if any."""
        call, context = self._judged.call, self._judged.context
        sandboxed = next((action for action in call.actions if isinstance(action, Sandboxed)), None)
        if sandboxed is None:
            return (
                f"cd {shlex.quote(context.cwd)} || exit\n{call.arguments['command']}"
                if self._remembered_cwd()
                else None
            )
        script = call.arguments["command"]
        is_foreground = not call.arguments.get("run_in_background")
        may_move = self._host.keeps_cwd and is_foreground and re.search(_MAY_MOVE, script) is not None
        ticket = Ticket(
            event=self._event,
            root=self._config.workspace.root,
            trust=self._options.trust,
            overrides=self._options.overrides,
            script=script,
            cwd=context.cwd,
            sandboxed=sandboxed,
            backend=self._judged.backend,
            disallowed=context.definition.disallowed,
            change=self._change(),
            cwd_link=self._cwd_link if may_move else None,
        )
        command = tickets.issue(ticket)
        return (
            f"{command} && cd -P {shlex.quote(self._cwd_link)}"
            if may_move and not self._keeps_cwd_for_host
            else command
        )

    def _note(self, is_confined: bool) -> str:
        if self._own_sandbox == "holds exec" and self._judged.call.tool.name == "Bash":
            return (
                f". capgraph's sandbox cannot run inside {self._host.title}'s until `capgraph install` has exempted it"
            )
        return ". It runs in capgraph's sandbox" if is_confined else ""

    def _change(self) -> Change | None:
        call, workspace = self._judged.call, self._config.workspace
        if not workspace.unheld or (paths := paths_changed_by(call.actions)) == ():
            return None
        subject = str(call.arguments.get(call.tool.main_field or "", "")).removeprefix(workspace.root + os.sep)
        turn, label = self._turns.get(self._conversation) or (None, f"{call.tool.name} {subject}")
        return Change(label, paths, turn, any(isinstance(each, Writes) and each.removes for each in call.actions))

    @cached_property
    def _key(self) -> str:
        """The same before and after a call. Gemini CLI gives no ids, and Codex gives a patch in a command two."""
        event = self._event
        if event.call_id and event.tool != "apply_patch":
            return _digest(self._conversation, event.call_id)
        return _digest(self._conversation, event.parent_id or event.call_id, event.tool, event.input)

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
            remember(self._config.workspace.root, suggest_rules(Case(self._judged.call, self._judged.context), late))
        why = ("approved" if answer.allowed else "not approved") + (f" by {answer.by}" if answer.by else "")
        return answered(decision, allowed=answer.allowed, why=why + (f": {answer.message}" if answer.message else ""))

    def _screened_search(self) -> str | None:
        """The result of a search without the files that the rules withhold, if it could have reached any.

        It is rebuilt even when nothing is dropped, so that its wording does not tell whether a denied file matched.
        """
        split, event = self._host.matches, self._event
        if split is None or event.failed or event.tool not in self._host.tools:
            return None
        call, context = self._judged.call, self._judged.context
        if call.tool.name != "Grep" or whole_search(call, context).verdict == "allow":
            return None
        screen, searched = ReadScreen(Case(call, context), self._judged.decision), call.arguments["path"]
        folder = searched if os.path.isdir(searched) else os.path.dirname(searched)
        found = [(os.path.normpath(os.path.join(folder, path)), text) for path, text in split(event.text)]
        kept = [text for path, text in found if os.path.lexists(path) and screen.passes(path)]
        note = "(The search ran. Files that the policy withholds are left out, and a long list may be cut short.)"
        return "\n\n".join([*(kept or ["No matches found."]), note])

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
                call_id=self._event.call_id or self._key[:12],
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


def _facts(event: Event) -> Facts:
    return Facts(cwd=os.path.realpath(event.cwd) if event.cwd else None)


def _worded(decision: Decision) -> str:
    return encodable(flattened(f"capgraph: {decision}"))


def _digest(*parts: object) -> str:
    return sha256(json.encode(parts, order="sorted")).hexdigest()
