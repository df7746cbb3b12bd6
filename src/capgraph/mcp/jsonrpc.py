"""JSON-RPC on plain values: messages and line framing for both sides, and the client's end of a conversation."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from capgraph.core.json_values import as_dict
from capgraph.core.tools import Json
from capgraph.mcp.errors import ErrorResponse, NotSent, ServerError
from capgraph.mcp.protocol import CANCELLED, INTERNAL_ERROR, MAX_MESSAGE_BYTES, PARSE_ERROR, PROGRESS

Send = Callable[[Json], None]
"""Queues a message without waiting."""
Progress = Callable[[str | None, float | None, float | None], None]
"""Takes a progress report's message, the work done, and the total."""

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode

_NEVER_CANCELLED = ("initialize", "server/discover")


def without_surrogates(value: Any) -> bytes:
    """The value as JSON, with `?` for each lone surrogate. JavaScript writes those readily, and UTF-8 has none."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def request(id: int | str, method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def response(id: Any, result: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, "result": result}


class RpcError(Exception):
    """An error with which we answer a request."""

    def __init__(self, code: int, message: str, data: Json | None = None, *, id: int | str | None = None) -> None:
        """Give `id` for a malformed request, whose id is known only to the parser."""
        super().__init__(message)
        self.code, self._data, self._id = code, data, id

    def response(self, id: Any = None) -> Json:
        error = {"code": self.code, "message": str(self), **({"data": self._data} if self._data else {})}
        return {"jsonrpc": "2.0", "id": self._id if id is None else id, "error": error}


class LineReader:
    """Splits a stream into lines, and skips blank ones. A line over the size limit is reported once, and dropped."""

    def __init__(self, on_line: Callable[[bytes], None], on_overflow: Callable[[], None]) -> None:
        self._on_line, self._on_overflow = on_line, on_overflow
        self._partial = bytearray()
        self._is_dropping = False

    def feed(self, chunk: bytes) -> None:
        *lines, rest = chunk.split(b"\n")
        if lines and (self._partial or self._is_dropping):
            self._hold(lines[0])
            lines[0], self._partial, self._is_dropping = bytes(self._partial), bytearray(), False
        for line in lines:
            if line.strip():
                self._on_line(line)
        if rest:
            self._hold(rest)

    def _hold(self, part: bytes) -> None:
        if not self._is_dropping:
            self._partial += part
        if len(self._partial) > MAX_MESSAGE_BYTES:
            self._partial, self._is_dropping = bytearray(), True
            self._on_overflow()


class RpcPeer:
    """The client's end. A transport sets `send`, hands what arrives to `receive`, and calls `close` when it breaks."""

    send: Send

    def __init__(
        self, on_request: Callable[[str, Json], Awaitable[Json]], on_notification: Callable[[str, Json], None]
    ) -> None:
        self._on_request, self._on_notification = on_request, on_notification
        self._loop = asyncio.get_running_loop()
        self._last_id = 0
        self._waiting: dict[int, tuple[asyncio.Future[Json | ServerError], Progress | None]] = {}
        self._answering: dict[str, asyncio.Task[None]] = {}
        self._expired: ServerError | None = None
        self.closed: asyncio.Future[ServerError] = self._loop.create_future()
        self.has_received = False
        self.was_called = False
        """Whether the server was given work, and so may have something to save before it exits."""

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    async def request(self, method: str, params: Json, progress: Progress | None = None) -> Json:
        """Raises `ServerError`. Cancelling the caller sends the server a cancellation."""
        if self.closed.done():
            raise NotSent(self.closed.result().detail)
        self._last_id = id = self._last_id + 1
        if progress:
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": id}}
        self.send(request(id, method, params))
        reply: asyncio.Future[Json | ServerError] = self._loop.create_future()
        self._waiting[id] = reply, progress
        try:
            outcome = await reply
        except asyncio.CancelledError:
            if reply.cancelled() and method not in _NEVER_CANCELLED:
                self.post(notification(CANCELLED, {"requestId": id}))
            raise
        finally:
            del self._waiting[id]
            if self._expired and not self._waiting:
                self.close(self._expired)
        if isinstance(outcome, ServerError):
            raise outcome
        return outcome

    def request_and_forget(self, method: str, params: Json) -> None:
        self._last_id += 1
        self.post(request(self._last_id, method, params))

    def post(self, message: Json) -> None:
        """Send a message whose loss needs no report."""
        if not self.closed.done():
            with suppress(ServerError):
                self.send(message)

    def receive(self, message: Json) -> None:
        self.has_received = True
        id, method = message.get("id"), message.get("method")
        if isinstance(method, str) and id is None:
            self._receive_notification(method, as_dict(message.get("params")))
        elif isinstance(method, str):
            self._receive_request(id, method, as_dict(message.get("params")))
        elif (error := message.get("error")) is not None:
            self._receive_error(id, as_dict(error) or {"message": error})
        elif isinstance(result := message.get("result"), dict):
            self.settle(id, result)
        else:
            self.settle(id, ServerError("answered with neither a result nor an error"))

    def settle(self, id: Any, outcome: Json | ServerError) -> None:
        reply, _ = self._find(id)
        if reply and not reply.done():
            reply.set_result(outcome)

    def close(self, error: ServerError) -> None:
        """End the conversation. Every waiting request fails with the first error given."""
        if not self.closed.done():
            self.closed.set_result(error)
            for id in self._waiting:
                self.settle(id, error)
            self.stop_answering()

    def expire(self, error: ServerError) -> None:
        """Close after the waiting requests end. Only a request's own reply shows whether it is safe to send again."""
        self._expired = error
        if not self._waiting:
            self.close(error)

    async def await_closing(self, symptom: ServerError) -> None:
        """Wait briefly for a failing transport to close with the real cause, and otherwise close with `symptom`."""
        await asyncio.wait([self.closed], timeout=1)
        self.close(symptom)

    def stop_answering(self) -> None:
        for task in self._answering.values():
            task.cancel()

    def _find(self, id: Any) -> tuple[asyncio.Future[Json | ServerError] | None, Progress | None]:
        if isinstance(id, str) and id.isdecimal() and len(id) < 20:
            id = int(id)  # some servers echo a number as a string
        return self._waiting.get(id, (None, None)) if type(id) is int else (None, None)

    def _receive_error(self, id: Any, error: Json) -> None:
        if id is None and error.get("code") == PARSE_ERROR:
            # The server could not read the request's id. If only one call is under way, the error is for that call.
            calls = [each for each, (_, progress) in self._waiting.items() if progress]
            id = calls[0] if len(calls) == 1 else None
        self.settle(id, ErrorResponse(error.get("code"), error.get("message"), error.get("data")))

    def _receive_notification(self, method: str, params: Json) -> None:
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

    def _receive_request(self, id: Any, method: str, params: Json) -> None:
        key = repr(id)
        if key not in self._answering and not self.closed.done():
            self._answering[key] = task = self._loop.create_task(self._answer(id, method, params))
            task.add_done_callback(lambda _: self._answering.pop(key))

    async def _answer(self, id: Any, method: str, params: Json) -> None:
        try:
            self.post(response(id, await self._on_request(method, params)))
        except RpcError as error:
            self.post(error.response(id))
        except Exception:  # the details of our own failure are not for the server
            self.post(RpcError(INTERNAL_ERROR, "The client could not answer").response(id))


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) else None
