"""The HTTP/1.1 server under the gateway: connections, their deadlines, and one request's reply. httptools parses.

It is not an ASGI server, because that layer costs much of a call's CPU and sets no deadline for a request's head.
Each request is one task, and a reply is one write. One sweep enforces every deadline, so no request sets a timer.
"""

import asyncio
import math
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, cast

import httptools

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.tools import Json
from capgraph.gateway.access import Address
from capgraph.gateway.rpc import RpcError, encode
from capgraph.mcp.vocabulary import INVALID_REQUEST
from capgraph.system.peers import peer_uid

HEAD_SECONDS = 10.0
_BODY_SECONDS = 30
_WRITE_SECONDS = 60
_IDLE_SECONDS = 75
"""Longer than a load balancer's, so that it never reuses a connection just as we close it."""
_KEEP_ALIVE_SECONDS = 15
_SWEEP_SECONDS = 0.5
_MAX_HEAD_BYTES = 2**16
_MAX_UNASKED_BYTES = 2**16
"""Of a body that nobody has asked for yet, as before its sender is known."""
_MAX_UNSENT_BYTES = 2**20
_BACKLOG = 2_048
_MOST_PIPELINED = 16
_MOST_CONNECTIONS = 20_000
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


class HttpError(Exception):
    """Ends a request with this status, and a JSON-RPC error as its body."""

    def __init__(self, status: int, why: str | RpcError, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.headers = status, headers or {}
        self.error = why if isinstance(why, RpcError) else RpcError(INVALID_REQUEST, why)


class Request:
    """One request, which is answered with one body or with a stream of events."""

    id: int | str | None = None
    """The id of the JSON-RPC request, once the body is parsed."""
    is_complete = is_streaming = is_answered = False
    keeps_alive = True
    more_body: asyncio.Event | None = None
    grace = 0.0
    """How long its task goes on after the client has left."""
    quiet_until = math.inf
    """When a comment is due, to keep the connection from looking idle."""

    def __init__(self, connection: "_HttpConnection", method: str, path: str, headers: dict[str, str]) -> None:
        self.connection, self.method, self.path, self.headers = connection, method, path, headers
        self.reply_headers: dict[str, str] = {}
        self.body = bytearray()

    @property
    def takes_stream(self) -> bool:
        accepted = self.headers.get("accept", "*/*")
        return "text/event-stream" in accepted or "*/*" in accepted

    async def json_body(self, limit: int) -> bytearray:
        """A page at another origin cannot send this content type without a preflight, which is never granted."""
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HttpError(415, "Content-Type must be application/json")
        if not self.is_complete and int(self.headers.get("content-length", 0)) <= limit:
            if self.headers.pop("expect", "").lower() == "100-continue":
                self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.more_body = asyncio.Event()
            self.connection.transport.resume_reading()
            while not self.is_complete and len(self.body) <= limit:
                await self.more_body.wait()
                self.more_body.clear()
        if not self.is_complete or len(self.body) > limit:
            raise HttpError(413, f"The body is over the limit of {limit:,} bytes (max_body)")
        return self.body

    def may_take_long(self, *, grace: float) -> None:
        self.grace = grace
        if self.takes_stream:
            self.quiet_until = time.monotonic() + _KEEP_ALIVE_SECONDS

    def reply(self, status: int, value: Json | None = None) -> None:
        self.respond(status, b"" if value is None else encode(value), "application/json")

    def respond(self, status: int, body: bytes, content_type: str) -> None:
        kind = f"content-type: {content_type}\r\n" if body else ""
        self.is_answered = True
        head = self._head(status, f"{kind}content-length: {len(body)}\r\n")
        self.connection.write(head if self.method == "HEAD" else head + body)

    def stream(self, message: Json | None, *, last: bool = False) -> None:
        """An event, or with no message a comment. A client that does not keep up loses notifications."""
        connection = self.connection
        if self.is_answered or connection.transport.is_closing():
            return
        if (
            connection.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES
            and not last
            and "id" not in (message or ())
        ):
            return
        data = b": \n\n" if message is None else b"event: message\ndata: %b\n\n" % encode(message)
        if is_chunked := not connection.is_old:
            data = b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" * last)
        if not self.is_streaming:
            fields = "content-type: text/event-stream\r\nx-accel-buffering: no\r\n"
            data = self._head(200, fields + "transfer-encoding: chunked\r\n" * is_chunked) + data
        self.is_streaming, self.is_answered = True, last
        self.quiet_until = time.monotonic() + _KEEP_ALIVE_SECONDS
        connection.write(data)

    def _head(self, status: int, fields: str) -> bytes:
        server = self.connection.server
        # A client that was never told to go on may or may not send its body, so what follows could not be read.
        if server.is_closing or ("expect" in self.headers and not self.is_complete):
            self.keeps_alive = False
        for name, value in self.reply_headers.items():
            fields += f"{name}: {value}\r\n"
        fields += "" if self.keeps_alive else "connection: close\r\n"
        return f"{_STATUS_LINES[status]}date: {server.date}\r\ncache-control: no-store\r\n{fields}\r\n".encode()


class _HttpConnection(asyncio.BufferedProtocol):
    """Requests are answered one at a time, in order."""

    transport: asyncio.Transport

    def __init__(self, server: "HttpServer") -> None:
        self.server = server
        self.is_old = False
        """It speaks HTTP/1.0, where a stream ends by closing the connection."""
        self.read_by = time.monotonic() + HEAD_SECONDS
        """When it is closed, unless what it is sending, or a next request, has come."""
        self.written_by = math.inf
        self.read_at = 0.0
        """When it last received anything, on the clock of `perf_counter`."""
        self.requests: deque[Request] = deque()
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._head_bytes = b"", 0
        self._headers: dict[str, str] = {}
        self._receiving: Request | None = None
        """The request whose body is arriving."""
        self._task: asyncio.Task[None] | None = None
        self._uid: int | None = None

    @property
    def uid(self) -> int | None:
        """The local user at the other end."""
        if self._uid is None and (peer := self.transport.get_extra_info("peername")):
            self._uid = peer_uid(peer[:2], self.transport.get_extra_info("sockname")[:2])
        return self._uid

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    # The transport's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.admit(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.server.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.read_at = time.perf_counter()
        self._head_bytes += nbytes  # until a head ends or a body goes on, so that trailers are bounded too
        try:
            self._feed(self.server.buffer[:nbytes])
            is_bad = self._head_bytes > _MAX_HEAD_BYTES or len(self.requests) > _MOST_PIPELINED
        except httptools.HttpParserError:
            is_bad = True
        if is_bad:
            self.write(b"" if self._task else _BAD_REQUEST)
            self.transport.close()
        elif self.requests and not self._task:
            self._start()

    def _feed(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client offers HTTP/2 on every request, and the parser stops short of the body at any offer.
                # We decline, so the head is parsed again without it.
                request, self._parser = self.requests.pop(), httptools.HttpRequestParser(self)
                if request.headers.pop("upgrade", None) is None:
                    raise httptools.HttpParserError from None
                fields = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
                head = f"{request.method} {request.path} HTTP/1.1\r\n{fields}\r\n"
                data = head.encode("latin-1") + data[upgrade.args[0] :]

    def pause_writing(self) -> None:
        self.written_by = time.monotonic() + _WRITE_SECONDS

    def resume_writing(self) -> None:
        self.written_by = math.inf
        if self.requests and not self._task:
            self._start()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        if task := self._task:
            timer = self.server.loop.call_later(self.requests[0].grace, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())

    # The parser's callbacks

    def on_message_begin(self) -> None:
        self._url, self._headers, self.read_by = b"", {}, time.monotonic() + HEAD_SECONDS

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        """A repeated header has its values joined, so that it equals nothing that one value would."""
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1").rstrip(" \t")
        self._headers[name] = f"{self._headers[name]}, {value}" if name in self._headers else value

    def on_headers_complete(self) -> None:
        parser, path = self._parser, httptools.parse_url(self._url).path or b"/"
        self._receiving = request = Request(self, parser.get_method().decode(), path.decode("latin-1"), self._headers)
        self.is_old = parser.get_http_version() == "1.0"
        request.keeps_alive = parser.should_keep_alive() and not self.is_old
        self.requests.append(request)
        self._headers, self._head_bytes = {}, 0  # trailers must not join the headers
        self.read_by = time.monotonic() + _BODY_SECONDS

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if (request := self._receiving) and not request.is_answered:
            request.body += body
            if request.more_body:
                request.more_body.set()
            elif len(request.body) > _MAX_UNASKED_BYTES:
                self.transport.pause_reading()

    def on_message_complete(self) -> None:
        assert self._receiving
        request, self._receiving = self._receiving, None
        request.is_complete = True
        self.read_by = time.monotonic() + _IDLE_SECONDS if request.is_answered else math.inf
        if request.more_body:
            request.more_body.set()

    # Answering

    def _start(self) -> None:
        if self.written_by == math.inf and not self.transport.is_closing():  # not for a client that reads no replies
            self._task = self.server.loop.create_task(self._answer(self.requests[0]))
            self.server.tasks[self] = self._task

    async def _answer(self, request: Request) -> None:
        try:
            await self.server.handle(request)
        finally:
            del self.server.tasks[self]
            self._task = None
            self.requests.popleft()
            if not (request.is_answered and request.keeps_alive) or self.server.is_closing:
                self.transport.close()
            elif self.requests:
                self._start()
            elif not self.transport.is_closing():
                self.transport.resume_reading()
                self.read_by = min(self.read_by, time.monotonic() + _IDLE_SECONDS)


class HttpServer:
    def __init__(self, handle: Callable[[Request], Coroutine[Any, Any, None]]) -> None:
        self.handle = handle
        self.loop = asyncio.get_running_loop()
        self.connections: set[_HttpConnection] = set()
        self.tasks: dict[_HttpConnection, asyncio.Task[None]] = {}
        """One may outlive its connection."""
        self.buffer = memoryview(bytearray(2**16))
        """Every connection reads into this one, and has parsed what it read before the next does."""
        self.date = formatdate(usegmt=True)
        self.is_closing = False
        self._most_connections = _connections_possible()

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled. Requests that have begun go on."""
        # asyncio accepts a whole backlog in one go, which could use up the descriptors before `admit` frees any.
        accepting = await self.loop.create_server(lambda: _HttpConnection(self), sock=listener, backlog=16)
        listener.listen(_BACKLOG)
        try:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                self._sweep()
        finally:
            self.is_closing = True
            accepting.close()
            for connection in [each for each in self.connections if not each.requests]:
                connection.transport.close()

    async def drained(self) -> None:
        while self.tasks or self.connections:
            await asyncio.sleep(0.01)
            self._sweep()

    def admit(self, connection: _HttpConnection) -> None:
        """When descriptors run short, a tenth of the connections that have no request under way go early."""
        self.connections.add(connection)
        if len(self.connections) > self._most_connections:
            waiting = [each for each in self.connections if each.read_by < math.inf]
            for each in sorted(waiting, key=lambda each: each.read_by)[: len(waiting) // 10 + 1]:
                self.connections.discard(each)
                each.transport.abort()

    def _sweep(self) -> None:
        now, self.date = time.monotonic(), formatdate(usegmt=True)
        for connection in list(self.connections):
            if connection.read_by < now or connection.written_by < now:
                connection.transport.abort()
            elif connection.requests and connection.requests[0].quiet_until < now:
                connection.requests[0].stream(None)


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
        listener = socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise CapgraphError(f"Cannot listen on {address}: {error.strerror}. Choose another, or port 0.") from None
    # Connections inherit this. Without it an event waits for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
