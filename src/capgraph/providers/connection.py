"""One HTTP/1.1 connection, as a transport for httpx2. asyncio does the sockets and TLS, and httptools the parsing.

httpx2's own transport takes a third of a turn's time in its pool, h11 and anyio. It is still used behind a proxy.
Reading is never paused: `http` takes each chunk as it comes, and keeps the whole reply in any case.
"""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator

import httptools
import httpx2

CONNECT_SECONDS, SILENCE_SECONDS, IDLE_SECONDS = 10, 600, 60


class Connection(httpx2.AsyncBaseTransport):
    """Sends one request at a time, with its body in memory, and reconnects when it has to."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._socket: _Socket | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._socket is None or not self._socket.is_reusable:
            await self.aclose()
            self._socket = await self._connect(request.url)
        return await self._socket.exchange(request)

    async def aclose(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            socket.transport.abort()
            await asyncio.sleep(0)  # asyncio closes the descriptor in its next step

    async def _connect(self, url: httpx2.URL) -> "_Socket":
        host, port = url.raw_host.decode(), url.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(_Socket, host, port, ssl=self._tls, happy_eyeballs_delay=0.25))[1]
        except (OSError, UnicodeError) as error:
            raise httpx2.ConnectError(str(error) or "timed out") from None


class _Socket(asyncio.Protocol, httpx2.AsyncByteStream):
    """One socket, and the byte stream of its current response. The `on_` methods are the parser's callbacks."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: deque[bytes] = deque()
        self._status = 0
        self._ended_at: float | None = None
        self._keep_alive = False
        self._failure: str | None = None

    @property
    def is_reusable(self) -> bool:
        is_fresh = self._ended_at is not None and time.monotonic() - self._ended_at < IDLE_SECONDS
        return is_fresh and self._keep_alive and not self._failure and self._loop is asyncio.get_running_loop()

    async def exchange(self, request: httpx2.Request) -> httpx2.Response:
        self._status, self._ended_at = 0, None
        self._chunks.clear()
        lines = (
            b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path),
            *map(b": ".join, request.headers.raw),
        )
        self.transport.write(b"\r\n".join((*lines, b"", request.content)))
        try:
            while not self._status:
                await self._wait()
        except BaseException:
            self.transport.abort()
            raise
        return httpx2.Response(self._status, headers=self._headers, stream=self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or self._ended_at is None:
            if self._chunks:
                yield self._chunks.popleft()
            else:
                await self._wait()

    async def aclose(self) -> None:
        """Hang up on a response that is not complete, so that the provider stops generating it."""
        if self._ended_at is None or self.transport.get_write_buffer_size():
            self._fail("the response was abandoned")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the answer is not HTTP ({error})")
        self._changed.set()

    def connection_lost(self, error: Exception | None) -> None:
        is_framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self._headers)
        if self._status and not (is_framed or error or self._failure):  # then closing is how the body ends
            self.on_message_complete()
        self._fail(str(error or "the server hung up"))

    def on_message_begin(self) -> None:
        if self._ended_at is not None:  # such as a 408 on an idle connection
            raise ValueError("the server spoke out of turn")
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status, self._keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._ended_at = time.monotonic() if self._status else None

    async def _wait(self) -> None:
        if self._failure:
            raise httpx2.ReadError(self._failure)
        self._changed.clear()
        timer = self._loop.call_later(SILENCE_SECONDS, self._fail, f"nothing came for {SILENCE_SECONDS} s")
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause
        self.transport.abort()
        self._changed.set()
