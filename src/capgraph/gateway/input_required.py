"""Elicitation from 2026-07-28: a result says `input_required`, and the client repeats its request with the answer.

`requestState` is only a random name for a row in the store. The row's key also holds the client and a digest of the
request, and reading the row deletes it. So a state cannot be forged, lent, moved to another request or used twice.

An approval is asked before anything runs, so its row holds the approval's id, and any replica can judge the repeated
call afresh. A call that elicits while it runs is parked where it is. Its row holds a pub/sub topic, and the replica
that gets the repeated request relays between the client and the parked call.
"""

import asyncio
import os
import time

from capgraph.core.json_values import as_dict, json_digest
from capgraph.core.tools import Json
from capgraph.executor.approvals import as_pending, waiting_notice
from capgraph.gateway.calls import NOT_PERMITTED, ClientCall, InputRequired
from capgraph.gateway.limits import AtCapacity
from capgraph.gateway.messages import text_block
from capgraph.mcp.jsonrpc import RpcError
from capgraph.mcp.protocol import CANCEL, ELICIT, INTERNAL_ERROR, INVALID_PARAMS

_INPUT_KEY = "question"
_PARKED = "parked:"
_HEARTBEAT_SECONDS = 2
_LOST = "The call was waiting on a replica that no longer answers. It may have had some effect, and was not repeated."


class RoundTripCall(ClientCall):
    """One request of a multi-round-trip call. The first request runs the call, and lives on while it is parked."""

    _work: asyncio.Task[Json]
    """The call, in a task that can outlive this request. Only for a client that can elicit."""
    _first_result: asyncio.Future[Json]
    _is_parked = False
    _relay: str | None = None
    """The topic of the repeated request that now waits for this call's result."""

    async def answer(self) -> Json:
        state = self.request.message.params.get("requestState")
        if state is not None and (result := await self._take_input(state)):
            return result
        if not self.can_elicit:
            return await self.run()
        self._work = asyncio.create_task(self.run())
        self._first_result = self._work.get_loop().create_future()
        self.client.track(self._work)
        self._work.add_done_callback(self._ended)
        try:
            return await self._first_result
        except asyncio.CancelledError:
            self._work.cancel()
            raise

    async def _take_input(self, state: object) -> Json | None:
        """Use the answer in a repeated request. Returns the request's result, or None if the call is to run now."""
        store = self.gateway.runtime.store
        if (asker := await store.run(self.gateway.request_states.take, self._state_key(state))) is None:
            raise RpcError(INVALID_PARAMS, "This requestState is used, expired or not for this call. Call afresh.")
        answer = as_dict(as_dict(self.request.message.params.get("inputResponses")).get(_INPUT_KEY)) or CANCEL
        if asker.startswith(_PARKED):
            return await self._relay_to(asker, answer)
        if self.gateway.settings.self_approval != "never":
            await self.store_answer(asker, answer)
        if (stored := await store.run(store.approvals.get, asker)) is None or stored.answer:
            return None
        # Nobody answered. The audit log already has the call as pending, so it does not go to the executor again.
        notice = self.pending_notice(waiting_notice(as_pending(stored)))
        if self.method != "tools/call":
            raise RpcError(NOT_PERMITTED, notice)
        return {"content": [text_block(notice)], "isError": True}

    async def _input_required(self, params: Json, asker: str) -> Json:
        """`asker` is the id of an approval, or the topic of a parked call."""
        gateway, state = self.gateway, os.urandom(24).hex()
        expires = time.time() + gateway.settings.answer_seconds
        await gateway.runtime.store.run(gateway.request_states.put, self._state_key(state), asker, expires)
        requests = {_INPUT_KEY: {"method": ELICIT, "params": params}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": state}

    def _state_key(self, state: object) -> str:
        return json_digest(self.client.key, state, self.method, self.name, self.arguments)

    async def seek_approval(self, id: str, question: Json) -> None:
        raise InputRequired(await self._input_required(question, id))

    # On the replica that runs the call

    async def elicit(self, params: Json) -> Json:
        if self._is_parked:
            return CANCEL
        gateway, topic = self.gateway, f"{_PARKED}{os.urandom(16).hex()}"
        capacity = gateway.settings.max_requests + 1  # its request still holds a slot, until the reply below
        self._is_parked = True
        try:
            with gateway.requests.acquire(capacity, *self.client.holders):
                self._reply({"result": await self._input_required(params, topic)})
                repeated = await gateway.pubsub.receive(topic, gateway.settings.answer_seconds)
        except AtCapacity:
            return CANCEL
        finally:
            self._is_parked = False
        if repeated is None:
            self._work.cancel()  # nobody is left to take the result
            return CANCEL
        self._relay = relay = repeated["relay"]
        gateway.pubsub.subscribe(f"{relay}:cancel", lambda _: self._work.cancel())
        self._send_heartbeats(relay)
        return as_dict(repeated["answer"])

    def _send_heartbeats(self, relay: str) -> None:
        if self._relay == relay:
            self.gateway.pubsub.publish(relay, {})
            asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._send_heartbeats, relay)

    def send_progress(self, progress: Json) -> None:
        if self._relay:
            self.gateway.pubsub.publish(self._relay, {"progress": progress})
        elif not (self.can_elicit and self._first_result.done()):
            super().send_progress(progress)

    def _ended(self, work: asyncio.Task[Json]) -> None:
        error = RpcError(INTERNAL_ERROR, "The call was cancelled.") if work.cancelled() else work.exception()
        if error is None:
            self._reply({"result": work.result()})
        elif not self._first_result.done():
            self._first_result.set_exception(error)
        else:
            self._reply({"error": [error.code if isinstance(error, RpcError) else INTERNAL_ERROR, str(error)]})

    def _reply(self, reply: Json) -> None:
        """Answer whichever request is waiting for this call: the first, or a repeated one."""
        relay, self._relay = self._relay, None
        if relay:
            self.gateway.pubsub.unsubscribe(f"{relay}:cancel")
            self.gateway.pubsub.publish(relay, reply)
        elif not self._first_result.done():
            self._first_result.set_result(reply["result"])

    # On the replica that gets the repeated request

    async def _relay_to(self, parked: str, answer: Json) -> Json:
        pubsub, topic = self.gateway.pubsub, f"relay:{os.urandom(16).hex()}"
        try:
            with pubsub.inbox(topic) as inbox:
                pubsub.publish(parked, {"relay": topic, "answer": answer})
                while "result" not in (reply := await asyncio.wait_for(inbox.get(), 4 * _HEARTBEAT_SECONDS)):
                    if "error" in reply:
                        raise RpcError(*reply["error"])
                    if "progress" in reply:
                        super().send_progress(reply["progress"])
            return as_dict(reply["result"])
        except TimeoutError:
            raise RpcError(INTERNAL_ERROR, _LOST) from None
        finally:
            pubsub.publish(f"{topic}:cancel", {})  # harmless if the call has replied, as it has then unsubscribed
