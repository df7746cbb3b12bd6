"""One agent's requests to its model: sending, accounting, and repairing a history that the provider refuses."""

import asyncio
import time

from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.core.events import PrefixBroken, RequestFailed, RequestInfo, Retrying, TextDelta, Warned
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Notice, Reply, Usage
from capgraph.core.tools import estimate_tokens
from capgraph.providers.errors import ContextFull, ProviderError, RequestRejected
from capgraph.wire import request_repairs
from capgraph.wire.encoded_history import content_of
from capgraph.wire.images import fit_image
from capgraph.wire.message_thread import Thread
from capgraph.wire.models import served_by


class Requests:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._answered = False
        """The latest request of this loop succeeded."""

    async def ask(self, thread: Thread, graph: ToolGraph) -> tuple[Reply, RequestInfo]:
        """The model's next reply. Raises `ContextFull` if only a summary of the history can help.

        A refusal normally gets only the repairs that its text points to. If no request has just succeeded, as on a
        resume or a retry, the history may be unusable for good, so every repair is tried.
        """
        may_be_stuck, self._answered = not self._answered, False
        try:
            answer = await self.send(thread, graph)
        except RequestRejected as refusal:
            has_past = sum(not isinstance(message, Notice) for message in thread.messages) > 1
            answer = await self._repaired(thread, graph, refusal, every=may_be_stuck and has_past)
        self._answered = True
        return answer

    async def send(self, thread: Thread, graph: ToolGraph, *, quiet: bool = False) -> tuple[Reply, RequestInfo]:
        """One request, with its retries. With `quiet` its text is not shown."""
        actor, models = self._actor, self._actor.conversation.models
        actor.conversation.budget.take_turn()
        for at, number in thread.images:
            if at >= thread.tail:  # scaling would stall the event loop, and `prepare` then finds it cached
                await asyncio.to_thread(fit_image, content_of(thread.messages[at])[number])
        request = thread.prepare(graph)
        actor.transcript.require_writable()
        if request.broke:
            actor.emit(PrefixBroken(actor.id, request.broke))
        actor.runtime.warm(graph)
        started = time.monotonic()

        async def ended(usage: Usage) -> RequestInfo:
            """Price an attempt, and charge it to this agent, its ancestors and the budget."""
            seconds = round(time.monotonic() - started, 6)
            if usage.input and (prices := (await models.learn(actor.model)).prices):
                usage = usage.priced(prices)
            actor.conversation.budget.spend(usage.input + usage.output)
            for spender in actor.lineage():
                spender.usage += usage
            return RequestInfo(*served_by(actor.model), seconds, usage)

        async def on_failure(error: ProviderError, delay: float | None) -> None:
            nonlocal started
            actor.emit(RequestFailed(actor.id, str(error), await ended(error.usage)))
            if delay is not None:
                actor.emit(Retrying(actor.id, str(error), delay))
                started = time.monotonic() + delay

        on_text = None if quiet else lambda text: actor.emit(TextDelta(actor.id, text))
        reply = await models.client(actor.model).complete(request, on_text=on_text, on_failure=on_failure)
        if warning := await models.check_server(actor.model):
            actor.emit(Warned(actor.id, warning))
        if not reply.usage.input:  # a server that reports no usage must not lift the bound on tokens
            actor.conversation.budget.spend(estimate_tokens(request.body))
        sent = await ended(reply.usage)
        return replace(reply, usage=sent.usage), sent

    async def _repaired(
        self, thread: Thread, graph: ToolGraph, first: RequestRejected, *, every: bool
    ) -> tuple[Reply, RequestInfo]:
        """Try repairs of the history until the provider accepts it. On failure or cancellation, undo them all.

        A repair that changes the refusal is kept for the next try, since two things may be wrong at once.
        """
        actor, refusal, original = self._actor, first, thread.baseline
        kept: list[str] = []
        tried: set[str] = set()
        try:
            while attempt := request_repairs.next_repair(thread, refusal.reason, tried, every=every):
                before = thread.baseline
                tried.add(attempt.action)
                thread.rebase(attempt.baseline)
                try:
                    answer = await self.send(thread, graph)
                except RequestRejected as again:
                    if request_repairs.is_same(again.reason, refusal.reason):
                        thread.rebase(before)
                    else:
                        kept.append(attempt.action)
                    refusal = again
                    continue
                original = thread.baseline
                actions = " and ".join((*kept, attempt.action))
                actor.emit(Warned(actor.id, f"The request was refused, and sent again {actions}: {first.reason[:300]}"))
                return answer
        finally:
            if thread.baseline != original:
                thread.rebase(original)
        if not request_repairs.needs_summary(thread, refusal.reason, every=every):
            raise first
        actor.emit(Warned(actor.id, f"The history was refused, so a summary is to replace it: {first.reason[:300]}"))
        raise ContextFull(str(first))
