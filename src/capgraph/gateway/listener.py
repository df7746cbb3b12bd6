"""The HTTP server under the gateway: its socket, its connections and their deadlines, and one request's replies."""

import asyncio
import math
import socket
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.tools import Json
from capgraph.gateway.access import Address
from capgraph.gateway.rpc import RpcError, encode
from capgraph.mcp.vocabulary import INVALID_REQUEST
from capgraph.system.peers import peer_uid

AsgiEvent = MutableMapping[str, Any]
AsgiReceive = Callable[[], Awaitable[AsgiEvent]]
AsgiSend = Callable[[AsgiEvent], Awaitable[None]]

HEAD_SECONDS = 10.0
_BODY_SECONDS = 30
_WRITE_SECONDS = 60
_IDLE_SECONDS = 75
"""Longer than a load balancer's, so that it never reuses a connection just as we close it."""
_KEEP_ALIVE_SECONDS = 15
_MAX_HEAD_BYTES = 2**16
_MOST_QUEUED = 1_000
_MOST_CONNECTIONS = 20_000


class HttpError(Exception):
    """Ends a request with this status, and a JSON-RPC error as its body."""

    def __init__(self, status: int, why: str | RpcError, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.headers = status, headers or {}
        self.error = why if isinstance(why, RpcError) else RpcError(INVALID_REQUEST, why)


class _Connection(HttpToolsProtocol):
    """uvicorn's protocol, which by itself waits for a request's head for ever and takes one of any size."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self.read_by = time.monotonic() + HEAD_SECONDS
        """When it is closed unless a request's head is complete."""
        self.written_by = math.inf
        self.on_lost: Callable[[], object] | None = None
        self.is_lost = False
        self._head_bytes: int | None = 0
        self._uid: int | None = None

    @property
    def uid(self) -> int | None:
        """The local user at the other end."""
        if self._uid is None and self.client and self.server and self.server[1]:
            self._uid = peer_uid(self.client, (self.server[0], self.server[1]))
        return self._uid

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None and self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The request's head is too large.")
            return
        super().data_received(data)
        if self._head_bytes is not None and self.read_by < math.inf:
            self._head_bytes += len(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.read_by, self._head_bytes = time.monotonic() + HEAD_SECONDS, 0

    def on_headers_complete(self) -> None:
        self.read_by, self._head_bytes = math.inf, None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        else:  # as uvicorn does, but without a timer for each request
            self.flow.resume_reading()
            self.read_by = min(self.read_by, time.monotonic() + _IDLE_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.written_by = time.monotonic() + _WRITE_SECONDS

    def resume_writing(self) -> None:
        super().resume_writing()
        self.written_by = math.inf

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        if self.on_lost:
            self.on_lost()


class Server(uvicorn.Server):
    def __init__(self, application: Callable[[AsgiEvent, AsgiReceive, AsgiSend], Awaitable[None]]) -> None:
        super().__init__(
            uvicorn.Config(
                application,
                http=_Connection,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="critical",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_IDLE_SECONDS,
            )
        )
        self._most_connections = _connections_possible()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's to handle."""
        yield

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second. When descriptors run short, the connections nearest their deadline go early."""
        connections: set[Any] = self.server_state.connections
        if (excess := len(connections) - self._most_connections) > 0 or counter % 5 == 0:
            now = time.monotonic()
            waiting = sorted((each for each in connections if each.read_by < math.inf), key=lambda each: each.read_by)
            late = (each for each in connections if min(each.read_by, each.written_by) < now)
            for connection in {*waiting[: max(excess, 0)], *late}:
                connection.transport.abort()
        return await super().on_tick(counter)


def _connections_possible() -> int:
    """Raises this process's limit on descriptors, and leaves a quarter of them for servers and files."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := min(hard, 10_240) if hard > 0 else 10_240):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := wanted, hard))
    return min(soft * 3 // 4, _MOST_CONNECTIONS) if soft > 0 else _MOST_CONNECTIONS


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family, backlog=2_048)
    except OSError as error:
        raise CapgraphError(f"Cannot listen on {address}: {error.strerror}. Choose another, or port 0.") from None
    # Connections inherit this. Without it a reply's body waits for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Request:
    """Reads one request, and answers it with one body or with a stream of events."""

    def __init__(self, scope: AsgiEvent, receive: AsgiReceive, send: AsgiSend) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.connection: _Connection = scope["state"]["connection"]
        self.headers: dict[str, str] = {}
        """A repeated header has its values joined, so that it equals nothing that one value would."""
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        self.id: int | str | None = None
        """Of the JSON-RPC request, once that is known."""
        self.reply_headers: dict[str, str] = {}
        self.is_streaming = False
        self._receive, self._send = receive, send
        self._outbox: deque[Json | None] = deque()
        """None stands for a comment, which keeps the connection from looking idle."""
        self._wakeup: asyncio.Future[None] | None = None

    @property
    def takes_stream(self) -> bool:
        accepted = self.headers.get("accept", "*/*")
        return "text/event-stream" in accepted or "*/*" in accepted

    async def json_body(self, limit: int) -> bytes:
        """A page at another origin cannot send this content type without a preflight, which is never granted."""
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HttpError(415, "Content-Type must be application/json")
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        connection, body = self.connection, bytearray()
        earlier, connection.read_by = connection.read_by, time.monotonic() + _BODY_SECONDS
        while len(body) <= limit:
            event = await self._receive()
            body += event.get("body", b"")
            if not event.get("more_body") and len(body) <= limit:
                connection.read_by = earlier
                return bytes(body)
        raise _too_large(limit)

    async def reply(self, status: int, value: Json | None = None) -> None:
        await self.respond(status, b"" if value is None else encode(value), "application/json")

    async def respond(self, status: int, body: bytes, content_type: str) -> None:
        kind = [(b"content-type", content_type.encode())] if body else []
        await self._start(status, [*kind, (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})

    def queue(self, message: Json | None) -> None:
        """A message to go before the reply. Notifications are dropped for a client that does not keep up."""
        if len(self._outbox) < _MOST_QUEUED or (message and "id" in message):
            self._outbox.append(message)
            self._wake()

    async def wait_for(self, work: asyncio.Task[Any], *, grace: float = 0) -> None:
        """Send what is queued until the task ends. It is cancelled `grace` seconds after the client has left."""
        loop, connection = work.get_loop(), self.connection
        timer = loop.call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)

        def on_lost() -> None:
            nonlocal timer
            timer.cancel()
            timer = loop.call_later(grace, work.cancel)

        work.add_done_callback(self._wake)
        connection.on_lost = on_lost
        if connection.is_lost:
            on_lost()
        try:
            while self._outbox or not work.done():
                if self._outbox:
                    await self.stream(self._outbox.popleft())
                    if not connection.is_lost:
                        timer.cancel()
                        timer = loop.call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)
                else:
                    self._wakeup = loop.create_future()
                    await self._wakeup
        finally:
            connection.on_lost = None
            timer.cancel()
            work.cancel()

    async def stream(self, message: Json | None, *, last: bool = False) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            await self._start(200, [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")])
        data = b": \n\n" if message is None else b"event: message\ndata: %b\n\n" % encode(message)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    def _keep_alive(self) -> None:
        if self.takes_stream:
            self.queue(None)

    def _wake(self, _: object = None) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        headers.append((b"cache-control", b"no-store"))
        headers += [(name.encode(), value.encode()) for name, value in self.reply_headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})


def _too_large(limit: int) -> HttpError:
    return HttpError(413, f"The body is over the limit of {limit:,} bytes (max_body)")
