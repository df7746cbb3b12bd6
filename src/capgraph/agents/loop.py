"""The loop: tell the model what is new, ask it, run its calls, and repeat until it has no more."""

import asyncio
from typing import Self

from capgraph.agents.actor import Actor
from capgraph.agents.calls import finish_turn
from capgraph.agents.compaction import Compactor
from capgraph.agents.conversation import LimitReached
from capgraph.agents.prompts import Briefing, system_prompt
from capgraph.agents.requests import Requests
from capgraph.agents.resume import write_header
from capgraph.agents.transcript import Turn
from capgraph.core.calls import Paused, PendingApproval
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import AgentFinished, AgentStarted, Ending, Replied, Warned
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer, Notice, Prompt, Reply, Text, ToolResult
from capgraph.core.redaction import MASK
from capgraph.core.text import counted, encodable
from capgraph.executor.call import undone_together
from capgraph.providers.errors import ContextFull
from capgraph.system.cancellation import uninterrupted
from capgraph.wire.message_thread import Thread

_CUT_OFF = "The reply was cut off at the limit on output tokens."
_GO_ON = f"{_CUT_OFF} Go on from exactly where it stopped, without repeating anything, and think more briefly."
_CONTINUATIONS = 3
_BOOKKEEPING = ("TodoWrite", "TaskUpdate")
"""Models often give their answer in the reply that ticks off the last item, and then end with an empty reply."""
_LEFT_TO_PARENT = ToolResult.of("This call is the original agent's to see through.")


class AgentLoop:
    """One agent's exchange with its model. Each `run` continues where the previous run ended."""

    def __init__(self, actor: Actor, thread: Thread, description: str = "") -> None:
        self.actor = actor
        self.thread = actor.thread = thread
        self._description = description
        self._turns = 0
        self._text = ""
        """The model's latest text, which is the report of a run that is cut short."""
        self._answer = ""
        """The latest text of a reply with no work left to do. Text beside a call only announces the call."""
        self._briefing = Briefing(thread.messages)
        self._requests = Requests(actor)
        self._compactor = Compactor(actor, thread, self._requests)
        self._cut_off: list[str] = []
        """The text of each reply in a row that was cut off."""
        self._pause = False
        self._approvals: tuple[PendingApproval, ...] = ()

    @classmethod
    def begin(cls, actor: Actor, description: str = "") -> Self:
        """A loop with the agent's own system prompt, after whatever the agent has said before."""
        settings = actor.conversation.models.settings
        if MASK in (settings.base_url or ""):
            raise CapgraphError(f"The secret in {settings.base_url} was not stored. Give the base URL again.")
        write_header(actor)
        thread = Thread.restore(
            actor.model,
            system_prompt(actor),
            actor.entries,
            extra_body=settings.extra_body,
            announce_tokens=actor.context.environment.search.announce_tokens,
            record=actor.transcript.write,
        )
        actor.load(thread.found)
        return cls(actor, thread, description)

    @classmethod
    def fork(cls, actor: Actor, original: Thread, description: str) -> Self:
        """Give every call of the parent's current turn the same fixed answer, so that sibling forks share a prefix."""
        write_header(actor)
        thread = original.fork(record=actor.transcript.write)
        last = thread.messages[-1] if thread.messages else None
        for call in last.calls if isinstance(last, Reply) else ():
            thread.append(Answer(call.id, _LEFT_TO_PARENT))
        return cls(actor, thread, description)

    async def run(
        self, prompt: str | None, *, max_turns: int | None = None, wait: bool = True, pause: bool = False
    ) -> AgentFinished:
        """Work until the model stops. With `pause`, a call that asks ends the run as `paused`.

        With `wait`, the run is not done until its background agents have reported, and any other ending stops them,
        since nobody is left to read their reports. Cancelling always stops them.
        """
        actor = self.actor
        parent = actor.parent.id if actor.parent else None
        actor.emit(AgentStarted(actor.id, actor.definition.name, actor.role, parent, self._description))
        self._turns, self._text, self._answer, self._cut_off = 0, "", "", []
        self._pause, self._approvals = pause, ()
        try:
            with undone_together(prompt):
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
            if actor.turn.waiting:  # a new prompt cannot queue behind waiting calls, so with a prompt they do not pause
                await actor.runtime.servers.pool.ready()
                await self._run_calls(actor.graph, pause=self._pause and not prompt)
            if prompt:
                self.thread.append(Prompt((Text(encodable(prompt)),)))  # an argument may not be valid UTF-8
                if actor.call_id is None and (history := actor.history):  # a model wrote a delegated agent's prompt
                    await actor.runtime.store.run(history.vouch, prompt)
            await actor.require_servers()
            while True:
                if max_turns is not None and self._turns >= max_turns:
                    raise _out_of_turns(max_turns)
                self._turns += 1
                if await self._turn():
                    continue
                if self._turns == max_turns and awaits_reports():  # no turn would be left to read the reports
                    raise _out_of_turns(self._turns)
                if not await actor.inbox.wait(awaits_reports):
                    return "done", self._answer
        except Paused as paused:
            await actor.inbox.until(lambda: not awaits_reports())  # store the agents' reports for the resumed run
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

    async def _turn(self) -> bool:
        """One request and its calls. Says whether the model has more to do."""
        if await self._compactor.is_due():
            await self.compact()
        try:
            graph, reply = await self._ask()
        except ContextFull:
            await self.compact()
            graph, reply = await self._ask()
        if text := "".join((*self._cut_off, reply.text)):
            self._text = text
            if all(call.name in _BOOKKEEPING for call in reply.calls):
                self._answer = text
        if reply.stop == "length":
            self.actor.emit(Warned(self.actor.id, _CUT_OFF))
        if reply.stop == "length" and not reply.calls:
            return self._ask_to_continue(reply.text)
        self._cut_off = []
        if reply.stop == "refusal" and not reply.calls:
            raise CapgraphError(f"The model declined, or the provider's filter stopped it. {reply.text}".rstrip())
        if reply.calls:
            self.actor.turn = Turn(reply.calls)
            await self._run_calls(graph, pause=self._pause)
        if reply.stop == "context":
            await self.compact()
        return bool(reply.calls) or reply.stop in ("pause", "context")

    def _ask_to_continue(self, text: str) -> bool:
        self._cut_off.append(text)
        if len(self._cut_off) > _CONTINUATIONS:
            self._text = "".join(self._cut_off)  # even if empty, since an earlier remark is no part of this reply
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

    async def _run_calls(self, graph: ToolGraph, *, pause: bool) -> None:
        """Short of a pause, every call gets its answer, even on cancel, so that the conversation can always go on."""
        turn = self.actor.turn
        try:
            stop = await finish_turn(self.actor, graph, pause=pause)
        except Paused:
            turn = Turn()  # the thread gets no answers until the whole turn has them
            raise
        finally:
            for answer in turn.in_order():
                turn.answer(answer)
                self.thread.append(answer)
        if stop:
            raise CapgraphError(stop)

    async def compact(self) -> None:
        await self._compactor.compact()
        self._briefing = Briefing(self.thread.messages)


def _out_of_turns(limit: int) -> LimitReached:
    return LimitReached(f"It was stopped at its limit of {counted(limit, 'turn')}.")
