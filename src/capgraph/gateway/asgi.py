"""One HTTP request and its response, over ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from capgraph.core.tools import Json
from capgraph.gateway.rpc import RpcError, encode
from capgraph.mcp.vocabulary import INTERNAL_ERROR, INVALID_REQUEST, PROGRESS

AsgiEvent = MutableMapping[str, Any]
AsgiReceive = Callable[[], Awaitable[AsgiEvent]]
AsgiSend = Callable[[AsgiEvent], Awaitable[None]]

_BODY_SECONDS = 30
_KEEP_ALIVE_SECONDS = 15
_MOST_QUEUED = 1_000
_CUT_SHORT = "The gateway shut down before this request ended, so it was cancelled. It may have had some effect."


class HttpError(Exception):
    """Ends a request with this status, and a JSON-RPC error as its body."""

    def __init__(self, status: int, why: str | RpcError, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.headers = status, headers or {}
        self.error = why if isinstance(why, RpcError) else RpcError(INVALID_REQUEST, why)


class Visit:
    """Reads one request, and answers it with plain JSON or with a stream of events."""

    def __init__(self, scope: AsgiEvent, receive: AsgiReceive, send: AsgiSend, closing: asyncio.Event) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"].rstrip("/")
        self.headers: dict[str, str] = {}
        """A repeated header has its values joined, so that it equals nothing that one value would."""
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        self.id: int | str | None = None
        """Of the JSON-RPC request, once that is known."""
        self.reply_headers: dict[str, str] = {}
        self._receive, self._send, self._closing = receive, send, closing
        self._outbox: asyncio.Queue[Json | None] = asyncio.Queue()
        self._streaming = False

    @property
    def takes_stream(self) -> bool:
        accepted = self.headers.get("accept", "*/*")
        return "text/event-stream" in accepted or "*/*" in accepted

    async def body(self, limit: int) -> bytes:
        too_large = HttpError(413, f"The body is over the limit of {limit:,} bytes (max_body)")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while True:
                    event = await self._receive()
                    body += event.get("body", b"")
                    if len(body) > limit:
                        raise too_large
                    if not event.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise HttpError(408, "The body did not arrive in time", {"connection": "close"}) from None

    async def reply(self, status: int, value: Json | None = None) -> None:
        body = b"" if value is None else encode(value)
        kind = {"content-type": "application/json"} if body else {}
        await self._start(status, {**kind, "content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body})

    def queue(self, message: Json) -> None:
        """A message to go before the reply. Progress is dropped for a client that does not keep up."""
        if self._outbox.qsize() < _MOST_QUEUED or message.get("method") != PROGRESS:
            self._outbox.put_nowait(message)

    async def follow(self, work: asyncio.Task[Any], status_of: Callable[[Json], int], *, grace: float = 0) -> None:
        """Send what is queued and then the task's result: as plain JSON if that is all, and else as a stream.

        The task is cancelled `grace` seconds after the client has left.
        """
        work.add_done_callback(lambda _: self._outbox.put_nowait(None))
        watcher = asyncio.create_task(self._cancel_on_leaving(work, grace))
        try:
            while True:
                try:
                    async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                        message = await self._outbox.get()
                except TimeoutError:
                    if self.takes_stream:
                        await self.stream(None)
                    continue
                if message is None:
                    break
                await self.stream(message)
            reply = self._reply_of(work)
            if reply and not self._streaming:
                return await self.reply(status_of(reply), reply)
            await self.stream(reply, last=True)
        finally:
            work.cancel()
            watcher.cancel()

    def _reply_of(self, work: asyncio.Task[Any]) -> Json | None:
        if work.cancelled() and self._closing.is_set() and self.id is not None:
            return RpcError(INTERNAL_ERROR, _CUT_SHORT).reply(self.id)
        return None if work.cancelled() or work.exception() else work.result()

    async def stream(self, message: Json | None, *, last: bool = False) -> None:
        """An event, or with no message a comment that keeps the connection from looking idle."""
        if not self._streaming:
            self._streaming = True
            await self._start(200, {"content-type": "text/event-stream", "x-accel-buffering": "no"})
        data = b": \n\n" if message is None else b"event: message\ndata: %b\n\n" % encode(message)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        every = {"cache-control": "no-store", **headers, **self.reply_headers}
        encoded = [(name.encode(), value.encode()) for name, value in every.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _cancel_on_leaving(self, work: asyncio.Task[Any], grace: float) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        await asyncio.sleep(grace)
        work.cancel()
