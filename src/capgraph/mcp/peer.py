"""Our end of a JSON-RPC conversation, on plain values and over any transport."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from capgraph.core.tools import Json
from capgraph.mcp.faults import Fault, Refusal, Unsent
from capgraph.mcp.protocol import CANCELLED, INTERNAL_ERROR, PARSE_ERROR, PROGRESS, mapping

Headers = Mapping[str, str]
Progress = Callable[[str | None, float | None, float | None], None]
Send = Callable[[Json, Headers], None]
"""Queues a message without waiting. Only HTTP has a use for the headers."""

_NEVER_CANCELLED = ("initialize", "server/discover")


class RpcPeer:
    """A transport sets `send`, hands what arrives to `receive`, and calls `close` when it breaks."""

    send: Send

    def __init__(
        self, on_request: Callable[[str, Json], Awaitable[Json]], on_notification: Callable[[str, Json], None]
    ) -> None:
        self._on_request = on_request
        self._on_notification = on_notification
        self._loop = asyncio.get_running_loop()
        self._last_id = 0
        self._waiting: dict[int, tuple[asyncio.Future[Json | Fault], Progress | None]] = {}
        self._answering: dict[str, asyncio.Task[None]] = {}
        self.closed: asyncio.Future[Fault] = self._loop.create_future()
        self._expired: Fault | None = None
        self.has_received = False
        self.was_called = False
        """A tool was called, so the server may have something to save."""

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    async def request(self, method: str, params: Json, headers: Headers, progress: Progress | None = None) -> Json:
        """Raises `Fault`. If it is cancelled, the server is told."""
        if self.closed.done():
            raise Unsent(self.closed.result().detail)
        self._last_id = number = self._last_id + 1
        if progress:
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": number}}
        self.send({"jsonrpc": "2.0", "id": number, "method": method, "params": params}, headers)
        reply: asyncio.Future[Json | Fault] = self._loop.create_future()
        self._waiting[number] = reply, progress
        try:
            outcome = await reply
        except asyncio.CancelledError:
            if reply.cancelled() and method not in _NEVER_CANCELLED:
                self.notify(CANCELLED, {"requestId": number})
            raise
        finally:
            del self._waiting[number]
            if self._expired and not self._waiting:
                self.close(self._expired)
        if isinstance(outcome, Fault):
            raise outcome
        return outcome

    def request_and_forget(self, method: str, params: Json, headers: Headers) -> None:
        self._last_id += 1
        self._post({"id": self._last_id, "method": method, "params": params}, headers)

    def notify(self, method: str, params: Json, headers: Headers | None = None) -> None:
        self._post({"method": method, "params": params}, headers)

    def receive(self, message: Json) -> None:
        self.has_received = True
        method = message.get("method")
        if isinstance(method, str):
            params = mapping(message.get("params"))
            if message.get("id") is None:
                self._notified(method, params)
            else:
                self._asked(message["id"], method, params)
        elif (error := message.get("error")) is not None:
            self._refused(message.get("id"), mapping(error) or {"message": error})
        elif isinstance(result := message.get("result"), dict):
            self.settle(message.get("id"), result)
        else:
            self.settle(message.get("id"), Fault("answered with neither a result nor an error"))

    def settle(self, request_id: Any, outcome: Json | Fault) -> None:
        reply, _ = self._find(request_id)
        if reply and not reply.done():
            reply.set_result(outcome)

    def close(self, fault: Fault) -> None:
        """End the conversation. The first reason given is the one that everybody waiting gets."""
        if self.closed.done():
            return
        self.closed.set_result(fault)
        for number in self._waiting:
            self.settle(number, fault)
        self.stop_answering()

    def expire(self, fault: Fault) -> None:
        """Close once no request is waiting. Each learns from its own reply whether the server had begun it."""
        self._expired = fault
        if not self._waiting:
            self.close(fault)

    async def await_closing(self, symptom: Fault) -> None:
        """Give a transport that is failing a moment to name the cause, and close for the symptom if it does not."""
        await asyncio.wait([self.closed], timeout=1)
        self.close(symptom)

    def stop_answering(self) -> None:
        for task in self._answering.values():
            task.cancel()

    def _find(self, request_id: Any) -> tuple[asyncio.Future[Json | Fault] | None, Progress | None]:
        if isinstance(request_id, str) and request_id.isdecimal() and len(request_id) < 20:
            request_id = int(request_id)  # some servers echo a number as a string
        return self._waiting.get(request_id, (None, None)) if type(request_id) is int else (None, None)

    def _post(self, message: Json, headers: Headers | None = None) -> None:
        if not self.closed.done():
            with suppress(Fault):
                self.send({"jsonrpc": "2.0", **message}, headers or {})

    def _refused(self, request_id: Any, error: Json) -> None:
        if request_id is None and error.get("code") == PARSE_ERROR:
            # It could not read which request that was. With one call under way, there is no doubt.
            calls = [number for number, (_, progress) in self._waiting.items() if progress]
            request_id = calls[0] if len(calls) == 1 else None
        self.settle(request_id, Refusal(error.get("code"), error.get("message"), error.get("data")))

    def _notified(self, method: str, params: Json) -> None:
        if method == PROGRESS:
            if progress := self._find(params.get("progressToken"))[1]:
                text = params.get("message")
                done, total = (_number(params.get(key)) for key in ("progress", "total"))
                # Scheduled, so that a listener that raises cannot take the connection down.
                self._loop.call_soon(progress, text if isinstance(text, str) else None, done, total)
        elif method == CANCELLED:
            if task := self._answering.get(repr(params.get("requestId"))):
                task.cancel()
        else:
            self._on_notification(method, params)

    def _asked(self, request_id: Any, method: str, params: Json) -> None:
        key = repr(request_id)
        if key not in self._answering and not self.closed.done():
            self._answering[key] = task = self._loop.create_task(self._answer(request_id, method, params))
            task.add_done_callback(lambda _: self._answering.pop(key))

    async def _answer(self, request_id: Any, method: str, params: Json) -> None:
        try:
            self._post({"id": request_id, "result": await self._on_request(method, params)})
        except Refusal as refusal:
            self._post({"id": request_id, "error": {"code": refusal.code, "message": refusal.message}})
        except Exception:  # what went wrong on our side is not the server's to know
            self._post({"id": request_id, "error": {"code": INTERNAL_ERROR, "message": "The client could not answer"}})


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) else None
