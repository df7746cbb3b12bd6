"""What every adapter needs of an agent: the tools of a request, whether a call must ask, and its result.

A framework keeps its own paused runs, and only tells us yes or no. So a question is stored like any other approval, and
the framework's yes is recorded as its answer, which the executor then checks against the call as it stands. Each
question takes one answer, so replaying a framework's approved state runs nothing.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from msgspec import json
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.agent import Agent, actor_of, observe
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Effects
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.tools import SEARCH_TOOL, ToolSpec
from capgraph.executor import approvals
from capgraph.executor.approvals import Ask
from capgraph.executor.authorisation import ask_about
from capgraph.executor.batch import CallOrder, run_calls
from capgraph.executor.context import RunOptions
from capgraph.executor.prepare import prepare
from capgraph.policy.decide import answered, decide
from capgraph.store.approvals import NotPending, StoredApproval
from capgraph.store.backend import Row, StoreDown
from capgraph.wire.announcements import announcement
from capgraph.wire.formats.codec import sendable
from capgraph.wire.sdk_thread import with_receipt

_BRIDGES: WeakKeyDictionary[Agent, Bridge] = WeakKeyDictionary()
_ANSWERS_KEPT_SECONDS = 90 * 24 * 3600


class Bridge:
    def __init__(self, actor: Actor, host: str) -> None:
        self._actor = actor
        self._host = host
        self._store = actor.runtime.store
        self._answered = self._store.table("framework_answers", bool)
        self._bound = RunOptions(host=host, scope=host, stable_ids=True)
        """Binds an approval to the framework's call id, since the framework may resume the run in any conversation."""
        self._sent: ToolGraph | None = None
        self._order = CallOrder()
        self._waiting: dict[str, tuple[ToolCall, str]] = {}
        """Each call that this process has asked about, with the key of its approval, by call id."""
        self._expected_labels: dict[str, str] = {}
        """The labels that the reply's earlier calls will bring. A framework asks about all before it runs any."""

    @classmethod
    def of(cls, agent: Agent, host: str) -> Bridge:
        """One for each agent, so that its calls take turns however many adapters are made of it."""
        if not isinstance(agent, Agent):
            raise CapgraphError(f"Give the result of `await session.agent()`, not a {type(agent).__name__}.")
        return _BRIDGES.setdefault(agent, cls(actor_of(agent), host))

    @property
    def graph(self) -> ToolGraph:
        """What calls resolve against: the graph that the model was last sent (R01)."""
        return self._sent or self._actor.graph

    def observe(
        self,
        found: Iterable[str],
        user_messages: Iterable[str],
        finished: Iterable[ToolCall],
        *,
        has_unseen_part: bool = False,
    ) -> None:
        """Take in the framework's history. Of the tools that its searches `found`, the visible ones are loaded."""
        self._actor.load(found)
        observe(self._actor, user_messages, finished, has_unseen_part=has_unseen_part)

    def tools(self, *, beside: Collection[str] = ()) -> list[ToolSpec]:
        """The tools of the next request: the resident ones, then those loaded, in discovery order.

        `beside` names the framework's own tools. The schemas are copies, which it may change.
        """
        graph = self._sent = self._actor.graph
        self._expected_labels.clear()
        if clash := next((name for name in beside if graph.state(name) != "removed"), None):
            raise CapgraphError(f"capgraph and the framework both have a tool named {clash}. Rename one, or deny it.")
        self._actor.runtime.warm(graph)
        tools = graph.resident if graph.deferral == "dispatch" else (*graph.resident, *graph.found)
        return [self._with_announcement(json.decode(tool.spec.content, type=ToolSpec)) for tool in tools]

    async def reason_to_ask(self, call: ToolCall) -> str | None:
        """Why the call needs approval, if it does. Nothing runs, no hook either."""
        if (ask := self._question(call, ahead=True)) is None:
            return None
        self._waiting[call.id] = call, ask.key
        with suppress(StoreDown):  # the run will say so
            await self._store.run(self._answered.take, ask.key)  # a model may repeat a call, id and all
            await self._store.run(self._request, ask)
        return str(ask.decision)

    async def waiting_calls(self, *, elsewhere: bool) -> list[ToolCall]:
        """The calls that this process has asked about, or with `elsewhere` all that wait for the principal."""
        if not elsewhere:
            return [call for call, _ in self._waiting.values()]
        with suppress(StoreDown):  # the run will say so
            return [
                ToolCall(call_id, each.tool, each.input)
                for each in await self._store.run(self._store.approvals.pending)
                if (call_id := each.extra.get("call_id")) and each.principal == self._actor.conversation.owner.name
            ]
        return []

    async def is_waiting(self, call: ToolCall) -> bool:
        ask = self._question(call)
        return ask is not None and await self._store.run(self._store.approvals.peek, ask.key) is not None

    async def withdraw(self, call_ids: Iterable[str]) -> None:
        """Withdraw the questions about calls that have a result."""
        for call_id in self._waiting.keys() & call_ids if self._waiting else ():
            with suppress(StoreDown):  # it will expire
                await self._store.run(self._store.approvals.withdraw, self._waiting.pop(call_id)[1])

    async def reject(self, calls: Iterable[ToolCall]) -> None:
        """Withdraw the questions that the framework's user has said no to, and log each once."""
        for call in calls:
            if ask := self._question(call):
                with suppress(StoreDown, OSError):  # nothing runs either way
                    await self._store.run(self._reject, call.id, ask)
            await self.withdraw([call.id])

    async def run(self, call: ToolCall, *, approved: bool, framework: object) -> ToolResult:
        """Authorise and run it. A refusal is an error result."""
        actor = self._actor
        actor.require_open()
        if history := actor.history:
            history.submitted.add(call.id)
        async with self._order.take() as await_turn:
            options = self._bound if approved else RunOptions(host=self._host)
            if approved and (ask := self._question(call)):
                with suppress(StoreDown, NotPending):
                    if not await self._store.run(self._approve, ask):
                        options = RunOptions(host=self._host, approver=_refuse_replay)
            options = replace(options, await_turn=await_turn, framework=framework)
            [outcome] = await run_calls(actor, self.graph, [call], options)
        await self.withdraw([call.id])
        result = outcome.result
        if result.has_images:  # the framework sends them on as they are
            result = replace(result, content=tuple(await asyncio.to_thread(sendable, result.content)))
        return with_receipt(result)

    def _with_announcement(self, spec: ToolSpec) -> ToolSpec:
        """List the deferred tools in ToolSearch's description.

        Not every framework lets tools add a message, and servers' words must stay out of the system prompt.
        """
        if spec.name != SEARCH_TOOL:
            return spec
        names = announcement(self.graph, self._actor.context.environment.search.announce_tokens)
        return replace(spec, description=f"{spec.description}\n\n{names}".rstrip())

    def _question(self, call: ToolCall, *, ahead: bool = False) -> Ask | None:
        """None unless the call needs approval. With `ahead`, the reply's earlier calls count as having run."""
        view = self._actor.view(self.graph)
        try:
            _, prepared = prepare(call, view)
            context = view.context
            if ahead and self._expected_labels:
                context = replace(context, facts=context.facts.after(Effects(labels=self._expected_labels)))
            context = view.history.recall(prepared, context) if view.history else context
            decision = decide(prepared, context)
            if ahead and view.history and decision.verdict == "allow":
                self._expected_labels = view.history.new_labels(prepared, context) | self._expected_labels
        except CapgraphError:  # the run will say so
            return None
        return ask_about(self._actor, call.id, prepared, decision, self._bound) if decision.verdict == "ask" else None

    def _request(self, ask: Ask) -> StoredApproval:
        """An existing request is kept, since the user saw its reasons. Input that the user replaced has none yet."""
        seconds = self._actor.runtime.limits.approval_seconds
        return self._store.approvals.peek(ask.key) or approvals.request(self._store.approvals, ask, seconds)

    def _is_first_answer(self, ask: Ask) -> bool:
        was_answered, _ = self._answered.update(ask.key, lambda _: Row(True, time.time() + _ANSWERS_KEPT_SECONDS))
        return not was_answered

    def _approve(self, ask: Ask) -> bool:
        if is_first := self._is_first_answer(ask):
            self._store.approvals.answer(self._request(ask).id, True, by=self._host)
        return is_first

    def _reject(self, call_id: str, ask: Ask) -> None:
        runtime = self._actor.runtime
        if self._is_first_answer(ask):
            self._store.approvals.withdraw(ask.key)
            if runtime.audit:
                runtime.audit.record(
                    "refused",
                    ask.context,
                    session=runtime.id,
                    agent_id=self._actor.id,
                    conversation=ask.conversation,
                    call_id=call_id,
                    tool=ask.call.tool.name,
                    arguments=ask.call.arguments,
                    decision=answered(ask.decision, allowed=False, why=f"not approved by {self._host}"),
                    answer=Approval(False, by=self._host),
                    host=self._host,
                )


async def _refuse_replay(_: ApprovalRequest) -> Approval:
    return Approval(False, message="this call was answered before and may have run then, and an approval is good once")
