"""Questions from 2026-07-28, where a server asks in a result and the client repeats its call with the answer.

`requestState` is only a random name for a note in the store. The note's key also holds the client and a digest of
the call, and taking it removes it. So it cannot be forged, lent, moved to another call or used twice.

An approval is asked before anything runs, so any replica can judge the repeated call afresh. A question from a call
that is already running parks that call where it is, and the replica that gets the answer relays for it.
"""

import asyncio
import hashlib
import os

from msgspec import json

from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.tools import Json
from capgraph.gateway import asking
from capgraph.gateway.calls import Call
from capgraph.gateway.client import Client, ClientAbilities
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.results import failure
from capgraph.gateway.rpc import Message, RpcError, Send
from capgraph.mcp.vocabulary import ELICIT, INVALID_PARAMS, mapping

_KEY = "question"
_PARKED = "parked:"
_HEARTBEAT_SECONDS = 2
_LOST = "The call was waiting on a replica that no longer answers. It may have had some effect, and was not repeated."


class Round(Call):
    """One request of a call. The first runs it, and lives on for as long as it is parked."""

    _work: asyncio.Task[Json]
    """The call, in a task that can outlive this request. Only for a client that can be asked."""

    def __init__(
        self, gateway: Gateway, client: Client, request: Message, send: Send, abilities: ClientAbilities
    ) -> None:
        super().__init__(gateway, client, request, send, abilities)
        self._first: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        """The result of this request."""
        self._approved: tuple[str, Json] | None = None
        """The digest of a question, and the answer that this request brought to it."""
        self._unanswered: ApprovalRequest | None = None
        """What the policy asks about, which the client has yet to be asked."""
        self._asking = asyncio.Lock()
        self._relay: str | None = None
        """The topic of the later request that now stands for the client."""

    async def play(self) -> Json:
        if (state := self.request.params.get("requestState")) is not None:
            note = await self.gateway.store.take(self._note_key(state))
            if note is None:
                raise RpcError(INVALID_PARAMS, "This requestState is used, expired or not for this call. Call afresh.")
            answer = mapping(mapping(self.request.params.get("inputResponses")).get(_KEY)) or asking.CANCEL
            if note.startswith(_PARKED):
                return await self._follow(note, answer)
            self._approved = note, answer
        if not self.askable:
            return await self.run()
        self._work = asyncio.create_task(self._finish())
        self.client.requests.add(self._work)
        self._work.add_done_callback(self._ended)
        try:
            return await self._first
        except asyncio.CancelledError:
            self._work.cancel()
            raise

    async def approve(self, request: ApprovalRequest) -> Approval:
        if request.late:
            return await super().approve(request)
        if self._approved and self._approved[0] == _digest_of(request):
            return await self.approval(request, self._approved[1])
        self._unanswered = request
        return Approval(False, message="the client was asked, and is to repeat the call with the answer")

    async def ask(self, params: Json) -> Json:
        gateway, topic = self.gateway, f"{_PARKED}{os.urandom(16).hex()}"
        if gateway.parked >= gateway.settings.max_requests or self._asking.locked():
            return asking.CANCEL
        gateway.parked += 1
        try:
            async with self._asking:
                self._reply(await self._input_required(params, topic))
                news = await gateway.store.hear(topic, gateway.settings.answer_seconds)
        finally:
            gateway.parked -= 1
        if news is None:
            self._work.cancel()  # nobody is left to take its result
            return asking.CANCEL
        self._attach(news["relay"])
        return mapping(news["answer"])

    def report(self, progress: Json) -> None:
        if self._relay:
            self.gateway.store.tell(self._relay, {"progress": progress})
        elif not self._first.done():
            super().report(progress)

    # On the replica that runs the call

    async def _finish(self) -> Json:
        result = await self.run()
        if request := self._unanswered:
            question = asking.question(request, may_remember=self.may_remember)
            return await self._input_required(question, _digest_of(request))
        return result

    def _ended(self, work: asyncio.Task[Json]) -> None:
        self.client.requests.discard(work)
        if work.cancelled():
            self._reply(failure("The call was cancelled."))
        elif (error := work.exception()) and not self._first.done():
            self._first.set_exception(error)
        else:
            self._reply(failure(str(error)) if error else work.result())

    def _reply(self, result: Json) -> None:
        """Answer the request that stands for the client now."""
        relay, self._relay = self._relay, None
        if relay:
            self.gateway.store.unlisten(f"{relay}:cancel")
            self.gateway.store.tell(relay, {"result": result})
        elif not self._first.done():
            self._first.set_result(result)

    def _attach(self, relay: str) -> None:
        def cancel(news: Json) -> None:
            self._work.cancel()

        def beat() -> None:
            if self._relay == relay:
                self.gateway.store.tell(relay, {})
                asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, beat)

        self._relay = relay
        self.gateway.store.listen(f"{relay}:cancel", cancel)
        beat()

    async def _input_required(self, params: Json, note: str) -> Json:
        state = os.urandom(24).hex()
        await self.gateway.store.put(self._note_key(state), note, self.gateway.settings.answer_seconds)
        requests = {_KEY: {"method": ELICIT, "params": params}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": state}

    def _note_key(self, state: object) -> str:
        return f"{self.client.key}:state:{_digest(state, self.call.name, self.call.arguments)}"

    # On the replica that gets the answer

    async def _follow(self, parked: str, answer: Json) -> Json:
        store, topic = self.gateway.store, f"relay:{os.urandom(16).hex()}"
        inbox: asyncio.Queue[Json] = asyncio.Queue()
        store.listen(topic, inbox.put_nowait)
        store.tell(parked, {"relay": topic, "answer": answer})
        try:
            while "result" not in (news := await asyncio.wait_for(inbox.get(), 4 * _HEARTBEAT_SECONDS)):
                if "progress" in news:
                    super().report(news["progress"])
            return mapping(news["result"])
        except TimeoutError:
            return failure(_LOST)
        finally:
            store.unlisten(topic)
            store.tell(f"{topic}:cancel", {})  # nobody listens for it once the call has replied


def _digest_of(request: ApprovalRequest) -> str:
    """What was put to the user. If a hook or an edit changes it between the rounds, they are asked again."""
    return _digest(
        request.tool, request.arguments, [(reason.action, reason.why) for reason in request.decision.deciding]
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.encode(parts, order="sorted")).hexdigest()
