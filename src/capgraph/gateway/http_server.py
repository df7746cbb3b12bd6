"""The gateway's HTTP server: uvicorn, with the deadlines and bounds that it lacks, and a request over ASGI.

A periodic sweep enforces every deadline, which is cheaper than a timer for each request.
"""

import asyncio
import math
import socket
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.tools import Json
from capgraph.gateway.access import Address
from capgraph.mcp.jsonrpc import RpcError, encode
from capgraph.mcp.protocol import INVALID_REQUEST
from capgraph.system.peers import peer_uid

HEAD_SECONDS = 10.0
BODY_SECONDS = 30
_WRITE_SECONDS = 60
IDLE_SECONDS = 75
"""Longer than a load balancer's idle timeout, so that the balancer never reuses a connection as we close it."""
_KEEP_ALIVE_SECONDS = 15
_MAX_HEAD_BYTES = 2**16
_MAX_UNSENT_BYTES = 2**20
_BACKLOG = 2_048
_MAX_PIPELINED = 16
_MAX_CONNECTIONS = 20_000
_STREAM_HEADERS = (b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")

_Receive = Callable[[], Awaitable[Json]]
_Send = Callable[[Json], Awaitable[None]]


class HttpError(Exception):
    """Ends a request with this status, and a JSON-RPC error as its body."""

    def __init__(self, status: int, why: str | RpcError, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.headers = status, headers or {}
        self.body = why if isinstance(why, RpcError) else RpcError(INVALID_REQUEST, why)


class HttpRequest:
    """One request, which is answered with one body or with a stream of events. Answering never waits."""

    id: int | str | None = None
    """The id of the JSON-RPC request, once the body is parsed."""
    is_streaming = is_answered = False
    grace = 0.0
    """How long the request's task goes on after the client has left."""
    keep_alive_at = math.inf
    """When the next SSE comment is due, to keep the connection from looking idle."""
    _writing: asyncio.Task[None] | None = None

    def __init__(self, scope: Json, receive: _Receive, send: _Send) -> None:
        self.connection: _HttpConnection = scope["state"]["connection"]
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        headers: dict[str, str] = {}
        self.headers = headers
        """A repeated header has its values joined, so that one good value cannot carry a bad value past a check."""
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        self.reply_headers: dict[str, str] = {}
        self.task = cast("asyncio.Task[None]", asyncio.current_task())
        self._receive, self._send = receive, send
        self._unsent: deque[Json] = deque()
        self._unsent_bytes = 0

    @property
    def takes_stream(self) -> bool:
        accepted = self.headers.get("accept", "*/*")
        return "text/event-stream" in accepted or "*/*" in accepted

    async def json_body(self, limit: int) -> bytearray:
        """A page at another origin cannot send this content type without a preflight, which is never granted."""
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HttpError(415, "Content-Type must be application/json")
        body, declared = bytearray(), int(self.headers.get("content-length", 0))
        while max(len(body), declared) <= limit:
            self.headers.pop("expect", None)  # uvicorn sends `100 Continue` on the first read
            if (part := await self._receive())["type"] != "http.request":
                raise HttpError(400, "The body was cut short")
            body += part["body"]
            if not part["more_body"] and len(body) <= limit:
                return body
        raise HttpError(413, f"The body is over the limit of {limit:,} bytes (max_body)")

    def may_take_long(self, *, grace: float) -> None:
        self.grace = grace
        if self.takes_stream:
            self.keep_alive_at = time.monotonic() + _KEEP_ALIVE_SECONDS

    def reply(self, status: int, value: Json | None = None) -> None:
        self.respond(status, b"" if value is None else encode(value), "application/json")

    def refuse(self, error: HttpError) -> None:
        if not self.is_streaming:
            self.reply_headers.update(error.headers)
            self.reply(error.status, error.body.response(self.id))

    def respond(self, status: int, body: bytes, content_type: str) -> None:
        kind = [(b"content-type", content_type.encode())] if body else []
        self._queue_head(status, *kind, (b"content-length", b"%d" % len(body)))
        self._queue_body(body, last=True)

    def stream(self, message: Json | None, *, last: bool = False) -> None:
        """An event, or with no message a comment. A client that does not keep up loses notifications."""
        if self.is_answered or (self._unsent_bytes > _MAX_UNSENT_BYTES and not last and "id" not in (message or ())):
            return
        if not self.is_streaming:
            self._queue_head(200, *_STREAM_HEADERS)
        self._queue_body(b": \n\n" if message is None else b"event: message\ndata: %b\n\n" % encode(message), last=last)
        self.is_streaming, self.keep_alive_at = True, time.monotonic() + _KEEP_ALIVE_SECONDS
        if not self._writing or self._writing.done():
            self._writing = asyncio.create_task(self._write())

    def flush(self) -> Awaitable[None]:
        return self._writing or self._write()

    def _queue_head(self, status: int, *fields: tuple[bytes, bytes]) -> None:
        if "expect" in self.headers:  # without a `100 Continue` the body may or may not come, so close
            self.reply_headers["connection"] = "close"
        for name, value in self.reply_headers.items():
            fields += ((name.encode(), value.encode()),)
        self._unsent.append({"type": "http.response.start", "status": status, "headers": fields})

    def _queue_body(self, body: bytes, *, last: bool) -> None:
        self._unsent.append({"type": "http.response.body", "body": body, "more_body": not last})
        self.is_answered, self._unsent_bytes = last, self._unsent_bytes + len(body)

    async def _write(self) -> None:
        output = self.connection.output
        while self._unsent:
            part = self._unsent.popleft()
            output.is_corked = "status" in part and self.method != "HEAD"
            if not output.is_closing():
                await self._send(part)
            self._unsent_bytes -= len(part.get("body", b""))


class _CorkedTransport:
    """The transport that uvicorn writes replies to. A response's head waits for its body, to save a system call."""

    is_corked = False
    _held = b""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._write, self.close, self.is_closing = transport.write, transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        self._held += data
        if not self.is_corked:
            self._write(self._held)
            self._held = b""


class _HttpConnection(HttpToolsProtocol):
    """uvicorn alone would wait for a request's head or body for ever, and take a head of any size."""

    request: HttpRequest | None = None
    """The request that is being answered."""
    read_deadline = write_deadline = math.inf
    """The connection is closed if the client has not sent what is due, or read what we sent, by these times."""
    read_at = 0.0
    """When the connection last received anything, on the clock of `perf_counter`."""
    _head_bytes = 0

    @cached_property
    def uid(self) -> int | None:
        """The local user at the other end."""
        return peer_uid(self.client, cast(tuple[str, int], self.server)) if self.client else None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.max_size = 2**16  # type: ignore[attr-defined]  # glibc would mmap asyncio's 256 KiB for each read
        self.output = _CorkedTransport(transport)
        self.app_state, self.read_deadline = {"connection": self}, time.monotonic() + HEAD_SECONDS
        cast(HttpServer, self.app).make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if request := self.request:
            timer = self.loop.call_later(request.grace, request.task.cancel)
            request.task.add_done_callback(lambda _: timer.cancel())

    def data_received(self, data: bytes) -> None:
        self.read_at = time.perf_counter()
        self._head_bytes += len(data)  # reset by a complete head or by body data, so it bounds trailers too
        try:
            self._feed(data)
            is_bad = self._head_bytes > _MAX_HEAD_BYTES or len(self.pipeline) > _MAX_PIPELINED
        except httptools.HttpParserError:
            is_bad = True
        if is_bad and self.request:
            self.transport.close()
        elif is_bad:
            self.send_400_response("Invalid HTTP request")

    def _feed(self, data: bytes) -> None:
        """Java's client offers HTTP/2 on every request. At any offer the parser stops, and uvicorn loses the body."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
                if len(kept) == len(self.headers):
                    raise httptools.HttpParserError from None
                head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, b"".join(kept))
                self.parser, data = httptools.HttpRequestParser(self), head + data[offer.args[0] :]

    def pause_writing(self) -> None:
        super().pause_writing()
        self.write_deadline = time.monotonic() + _WRITE_SECONDS

    def resume_writing(self) -> None:
        super().resume_writing()
        self.write_deadline = math.inf

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.read_deadline = time.monotonic() + HEAD_SECONDS

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.cycle.transport = cast(asyncio.Transport, self.output)  # it has every method that uvicorn calls
            self.headers, self._head_bytes = [], 0  # trailers must not join the headers
            self.read_deadline = time.monotonic() + BODY_SECONDS

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self.read_deadline = time.monotonic() + IDLE_SECONDS if self.cycle.response_complete else math.inf

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        else:  # uvicorn would set a timer for the idle connection, which the sweep closes in any case
            self.read_deadline = min(self.read_deadline, time.monotonic() + IDLE_SECONDS)
            self.flow.resume_reading()


class HttpServer(uvicorn.Server):
    """A uvicorn server that is its own ASGI application, and hands each request to `handle`."""

    def __init__(self, handle: Callable[[HttpRequest], Awaitable[None]]) -> None:
        config = uvicorn.Config(
            self,
            http=_HttpConnection,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[("cache-control", "no-store")],
            backlog=16,  # asyncio accepts a whole backlog in one go, which could use up the descriptors
        )
        super().__init__(config)
        self._handle, self._most_connections = handle, _connections_possible()
        self._connections = cast(set[_HttpConnection], self.server_state.connections)

    async def __call__(self, scope: Json, receive: _Receive, send: _Send) -> None:
        request = HttpRequest(scope, receive, send)
        if (connection := request.connection).transport.is_closing():
            return
        connection.request = request
        try:
            await self._handle(request)
            await request.flush()
        finally:
            if connection.request is request:
                connection.request = None

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Signals are the command's to handle."""
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        for connection in list(self._connections) if counter % 5 == 0 else ():
            if connection.read_deadline < now or connection.write_deadline < now:
                connection.transport.abort()
            elif connection.request and connection.request.keep_alive_at < now:
                connection.request.stream(None)
        return await super().on_tick(counter)

    def make_room(self) -> None:
        """When descriptors run short, close a tenth of the connections that have no request under way."""
        if len(self._connections) > self._most_connections:
            waiting = [each for each in self._connections if each.read_deadline < math.inf]
            for each in sorted(waiting, key=lambda each: each.read_deadline)[: len(waiting) // 10 + 1]:
                self._connections.discard(each)
                each.transport.abort()


def _connections_possible() -> int:
    """Raises this process's limit on descriptors, and leaves a quarter of them for servers and files."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := min(hard, 10_240) if hard > 0 else 10_240):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := wanted, hard))
    return min(soft * 3 // 4, _MAX_CONNECTIONS) if soft > 0 else _MAX_CONNECTIONS


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise CapgraphError(f"Cannot listen on {address}: {error.strerror}. Choose another, or port 0.") from None
    # Connections inherit TCP_NODELAY. Without it, each event would wait for the ACK of the previous event.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
