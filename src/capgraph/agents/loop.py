"""The loop: tell the model what is new, ask it, run its calls, and repeat until it has no more."""

import asyncio

from capgraph.agents import calls, compaction
from capgraph.agents.actor import Actor
from capgraph.agents.briefing import Briefing
from capgraph.agents.budget import LimitReached
from capgraph.agents.records import Turn
from capgraph.agents.requests import Requests
from capgraph.core.calls import Paused, PendingApproval
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import (
    AgentFinished,
    AgentStarted,
    Compacted,
    Ending,
    Replied,
    Warned,
)
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Notice, Prompt, Reply, Text
from capgraph.core.text import counted, encodable
from capgraph.executor.checkpointing import one_turn
from capgraph.providers.errors import ContextFull
from capgraph.system.cancellation import uninterrupted
from capgraph.wire.message_thread import Thread

_CUT_OFF = "The reply was cut off at the limit on output tokens."
_GO_ON = f"{_CUT_OFF} Go on from exactly where it stopped, without repeating anything, and think more briefly."
_CONTINUATIONS = 3


class AgentLoop:
    """One agent's exchange with its model. Each `run` goes on from where the last one ended."""

    def __init__(self, actor: Actor, thread: Thread, description: str = "") -> None:
        self.actor = actor
        self.thread = actor.thread = thread
        self._description = description
        self._turns = 0
        self._text = ""
        self._briefing = Briefing(thread.messages)
        self._requests = Requests(actor)
        self._cut_off: list[str] = []
        """The text of each reply in a row that was cut off."""
        self._compacted_at = 0
        self._pause = False
        self._approvals: tuple[PendingApproval, ...] = ()

    async def run(
        self, prompt: str | None, *, max_turns: int | None = None, wait: bool = True, pause: bool = False
    ) -> AgentFinished:
        """Work until the model stops.

        With `wait`, that is not before its background agents have reported, and any other end stops them: nobody is
        left to read their reports. Cancelling always does. With `pause`, a call that asks ends the run as `paused`.
        """
        actor = self.actor
        parent = actor.parent.id if actor.parent else None
        actor.emit(AgentStarted(actor.id, actor.definition.name, actor.role, parent, self._description))
        self._turns, self._text, self._pause, self._approvals = 0, "", pause, ()
        self._cut_off = []
        try:
            with one_turn(prompt):
                outcome, text = await self._work(prompt, max_turns, wait)
            if wait and outcome != "done":
                await uninterrupted(actor.tasks.stop_all(commands=False))
        except asyncio.CancelledError:
            try:
                await uninterrupted(actor.tasks.stop_all(commands=False))
            finally:
                self._finish("cancelled", self._text)
            raise
        return self._finish(outcome, text)

    async def _work(self, prompt: str | None, max_turns: int | None, wait: bool) -> tuple[Ending, str]:
        actor = self.actor

        def awaits_reports() -> bool:
            return wait and actor.tasks.busy()

        try:
            if actor.turn.waiting:  # a new prompt cannot wait behind it, so then what is unanswered is refused
                await actor.runtime.ready()
                await self._answer(actor.graph, pause=self._pause and not prompt)
            if prompt:  # which may hold lone surrogates, as an argument that is not UTF-8 does
                self.thread.append(Prompt((Text(encodable(prompt)),)))
                if actor.call_id is None and (history := actor.history):  # a model wrote a delegated agent's prompt
                    await actor.runtime.store.run(history.vouch, prompt)
            await actor.require_servers()
            while True:
                self._count_turn(max_turns)
                if await self._turn():
                    continue
                if self._turns == max_turns and awaits_reports():  # it would have no turn left to read them
                    raise _out_of_turns(self._turns)
                if not await actor.inbox.wait(awaits_reports):
                    return "done", self._text
        except Paused as paused:
            await actor.inbox.until(lambda: not awaits_reports())  # their reports are stored for the resumed run
            self._approvals = paused.approvals
            return "paused", str(paused)
        except LimitReached as limit:
            return "limit", f"{self._text}\n\n{limit}".lstrip()
        except CapgraphError as error:
            return "error", str(error)

    def _finish(self, outcome: Ending, text: str) -> AgentFinished:
        actor = self.actor
        finished = AgentFinished(
            actor.id, outcome, text, self._turns, actor.usage, tuple(actor.refused), self._approvals
        )
        actor.refused.clear()
        actor.emit(finished)
        return finished

    def _count_turn(self, max_turns: int | None) -> None:
        if max_turns is not None and self._turns >= max_turns:
            raise _out_of_turns(max_turns)
        self._turns += 1

    async def _turn(self) -> bool:
        """One request and its calls. Says whether the model has more to do."""
        if await self._is_full():
            await self.compact()
        try:
            graph, reply = await self._ask()
        except ContextFull:
            await self.compact()
            graph, reply = await self._ask()
        self._text = "".join((*self._cut_off, reply.text)) or self._text
        if reply.stop == "length":
            self.actor.emit(Warned(self.actor.id, _CUT_OFF))
        if reply.stop == "length" and not reply.calls:
            return self._continue(reply.text)
        self._cut_off = []
        if reply.stop == "refusal" and not reply.calls:
            raise CapgraphError(f"The model declined, or the provider's filter stopped it. {reply.text}".rstrip())
        if reply.calls:
            self.actor.turn = Turn(reply.calls)
            await self._answer(graph, pause=self._pause)
        if reply.stop == "context":
            await self.compact()
        return bool(reply.calls) or reply.stop in ("pause", "context")

    def _continue(self, text: str) -> bool:
        self._cut_off.append(text)
        if len(self._cut_off) > _CONTINUATIONS:
            self._text = "".join(self._cut_off)
            raise LimitReached(f"{len(self._cut_off)} replies in a row were cut off at the limit on output tokens.")
        self._tell(_GO_ON)
        return True

    async def _ask(self) -> tuple[ToolGraph, Reply]:
        actor = self.actor
        graph = actor.graph
        for notice in self._briefing.news(actor, graph):
            self._tell(notice)
        actor.inbox.deliver(self._tell)
        reply, request = await self._requests.ask(self.thread, graph)
        self.thread.append(reply)
        actor.emit(Replied(actor.id, reply, request))
        return graph, reply

    def _tell(self, text: str) -> None:
        self.thread.append(Notice(text))

    async def _answer(self, graph: ToolGraph, *, pause: bool) -> None:
        """Short of a pause, every call gets its answer, even on cancel, so that the conversation can always go on."""
        turn = self.actor.turn
        try:
            stop = await calls.finish_turn(self.actor, graph, pause=pause)
        except Paused:
            turn = Turn()
            raise
        finally:
            for answer in turn.in_order():
                turn.answer(answer)
                self.thread.append(answer)
        if stop:
            raise CapgraphError(stop)

    async def _is_full(self) -> bool:
        """False if tools and the system prompt fill most of the context window, since compacting would not help."""
        if len(self.thread.messages) <= 2:
            return False
        window = (await self.actor.tree.models.learn(self.actor.model)).context_window
        if self.thread.tokens < window * compaction.FULL_AT:
            return False
        return self.thread.tokens > self._compacted_at + window * (1 - compaction.FULL_AT) / 2

    async def compact(self) -> None:
        actor, before, request = self.actor, self.thread.tokens, None

        async def summarise(record: str) -> str:
            nonlocal request
            aside = Thread(actor.model, compaction.SUMMARISER, extra_body=actor.tree.models.settings.extra_body)
            aside.append(Prompt((Text(record),)))
            reply, request = await self._requests.send(aside, ToolGraph(), quiet=True)
            return reply.text

        window = (await actor.tree.models.learn(actor.model)).context_window
        self.thread.restart([await compaction.compacted(self.thread.sent_messages, window, summarise)])
        if running := [f"{task.id} ({task.description})" for task in actor.tasks.running.values()]:
            self._tell(f"Still running in the background: {', '.join(running)}")
        self._briefing = Briefing(self.thread.messages)
        self._compacted_at = self.thread.tokens
        actor.emit(Compacted(actor.id, before, request))


def _out_of_turns(limit: int) -> LimitReached:
    return LimitReached(f"It was stopped at its limit of {counted(limit, 'turn')}.")
