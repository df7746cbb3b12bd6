"""Questions from 2026-07-28, where a server asks in a result and the client repeats its request with the answer.

`requestState` is only a random name for a note in the store. The note's key also holds the client and a digest of the
request, and taking the note removes it. So it cannot be forged, lent, moved to another request or used twice.

An approval is asked before anything runs, so its note holds the approval's id, and any replica can judge the repeated
call afresh. A question from a call that is already running parks that call where it is. Its note holds a topic on the
bus, and the replica that gets the answer relays between the client and the parked call.
"""

import asyncio
import hashlib
import os
import time
from contextlib import suppress

from msgspec import json

from capgraph.core.tools import Json
from capgraph.executor.approvals import as_pending, waiting_notice
from capgraph.gateway import elicitation
from capgraph.gateway.calls import NOT_PERMITTED, ClientCall
from capgraph.gateway.limits import Full
from capgraph.gateway.rpc import RpcError
from capgraph.mcp.protocol import ELICIT, INTERNAL_ERROR, INVALID_PARAMS, mapping
from capgraph.store.approvals import NotPending

_KEY = "question"
_PARKED = "parked:"
_HEARTBEAT_SECONDS = 2
_LOST = "The call was waiting on a replica that no longer answers. It may have had some effect, and was not repeated."


class Round(ClientCall):
    """One request of a call. The first round runs the call, and lives on while the call waits for an answer."""

    _work: asyncio.Task[Json]
    """The call, in a task that can outlive this request. Only for a client that can be asked."""
    _first: asyncio.Future[Json]
    """The result of this request."""
    _is_parked = False
    _relay: str | None = None
    """The topic of the later request that now stands for the client."""

    async def play(self) -> Json:
        if (state := self.request.params.get("requestState")) is not None:
            note = await self.gateway.runtime.store.run(self.gateway.questions.take, self._note_key(state))
            if note is None:
                raise RpcError(INVALID_PARAMS, "This requestState is used, expired or not for this call. Call afresh.")
            answer = mapping(mapping(self.request.params.get("inputResponses")).get(_KEY)) or elicitation.CANCEL
            if note.startswith(_PARKED):
                return await self._follow(note, answer)
            if self.gateway.settings.self_approval != "never":
                with suppress(NotPending):  # somebody else was quicker, and their answer stands
                    await self.store_answer(note, answer)
            store = self.gateway.runtime.store
            if (stored := await store.run(store.approvals.get, note)) and stored.answer is None:
                return self._still_waiting(self.notice(waiting_notice(as_pending(stored))).text)
        if not self.askable:
            return await self.run()
        self._work = asyncio.create_task(self.run())
        self._first = self._work.get_loop().create_future()
        self.client.requests.add(self._work)
        self._work.add_done_callback(self._ended)
        try:
            return await self._first
        except asyncio.CancelledError:
            self._work.cancel()
            raise

    def _still_waiting(self, notice: str) -> Json:
        """Nobody answered. The log already says that the call is pending, so it is not submitted again."""
        if self.request.method != "tools/call":
            raise RpcError(NOT_PERMITTED, notice)
        return {"content": [{"type": "text", "text": notice}], "isError": True}

    async def seek_approval(self, id: str, question: Json) -> Json:
        return await self._input_required(question, id)

    async def ask(self, params: Json) -> Json:
        gateway, topic = self.gateway, f"{_PARKED}{os.urandom(16).hex()}"
        if self._is_parked:
            return elicitation.CANCEL
        self._is_parked = True
        try:
            with gateway.requests.place(
                gateway.settings.max_requests + 1, *self.client.holders
            ):  # besides its request's
                self._reply({"result": await self._input_required(params, topic)})
                news = await gateway.bus.receive(topic, gateway.settings.answer_seconds)
        except Full:
            return elicitation.CANCEL
        finally:
            self._is_parked = False
        if news is None:
            self._work.cancel()  # nobody is left to take its result
            return elicitation.CANCEL
        self._attach(news["relay"])
        return mapping(news["answer"])

    def report(self, progress: Json) -> None:
        if self._relay:
            self.gateway.bus.send(self._relay, {"progress": progress})
        elif not (self.askable and self._first.done()):
            super().report(progress)

    # On the replica that runs the call

    def _ended(self, work: asyncio.Task[Json]) -> None:
        self.client.requests.discard(work)
        error = RpcError(INTERNAL_ERROR, "The call was cancelled.") if work.cancelled() else work.exception()
        if error is None:
            self._reply({"result": work.result()})
        elif not self._first.done():
            self._first.set_exception(error)
        else:
            self._reply({"error": [error.code if isinstance(error, RpcError) else INTERNAL_ERROR, str(error)]})

    def _reply(self, reply: Json) -> None:
        """Answer the request that stands for the client now."""
        relay, self._relay = self._relay, None
        if relay:
            self.gateway.bus.unlisten(f"{relay}:cancel")
            self.gateway.bus.send(relay, reply)
        elif not self._first.done():
            self._first.set_result(reply["result"])

    def _attach(self, relay: str) -> None:
        def beat() -> None:
            if self._relay == relay:
                self.gateway.bus.send(relay, {})
                asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, beat)

        self._relay = relay
        self.gateway.bus.listen(f"{relay}:cancel", lambda _: self._work.cancel())
        beat()

    async def _input_required(self, params: Json, note: str) -> Json:
        gateway, state = self.gateway, os.urandom(24).hex()
        expires = time.time() + gateway.settings.answer_seconds
        await gateway.runtime.store.run(gateway.questions.put, self._note_key(state), note, expires)
        requests = {_KEY: {"method": ELICIT, "params": params}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": state}

    def _note_key(self, state: object) -> str:
        parts = self.client.key, state, self.request.method, self.name, self.arguments
        return hashlib.sha256(json.encode(parts, order="sorted")).hexdigest()

    # On the replica that gets the answer

    async def _follow(self, parked: str, answer: Json) -> Json:
        bus, topic = self.gateway.bus, f"relay:{os.urandom(16).hex()}"
        inbox: asyncio.Queue[Json] = asyncio.Queue()
        bus.listen(topic, inbox.put_nowait)
        bus.send(parked, {"relay": topic, "answer": answer})
        try:
            while "result" not in (news := await asyncio.wait_for(inbox.get(), 4 * _HEARTBEAT_SECONDS)):
                if "error" in news:
                    raise RpcError(*news["error"])
                if "progress" in news:
                    super().report(news["progress"])
            return mapping(news["result"])
        except TimeoutError:
            raise RpcError(INTERNAL_ERROR, _LOST) from None
        finally:
            bus.unlisten(topic)
            bus.send(f"{topic}:cancel", {})  # nobody listens for it once the call has replied
