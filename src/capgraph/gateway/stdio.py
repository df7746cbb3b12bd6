"""Serving one client on standard input and output."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.tools import Json
from capgraph.gateway.access import Grant
from capgraph.gateway.calls import ClientRequest
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.messages import ClientMessage, parse
from capgraph.gateway.methods import answer, deliver
from capgraph.gateway.subscriptions import stream_session
from capgraph.mcp.jsonrpc import LineReader, RpcError, encode
from capgraph.mcp.protocol import INTERNAL_ERROR, INVALID_REQUEST, MAX_MESSAGE_BYTES

_LAST_REPLIES_SECONDS = 5
"""How long requests that were made before the end of input get to finish, once the servers have connected."""
_FLUSH_SECONDS = 3
_CHUNK = 2**16
_CUT_SHORT = "The input ended before this request did, so it was cancelled. Keep standard input open until the reply."


async def serve_stdio(gateway: Gateway) -> None:
    """Serve until the input ends, or the output does."""
    with _StandardStreams() as streams:
        async with gateway.running():
            session = _StdioSession(gateway, streams.write)
            await streams.read(session.feed)
            gateway.closing.set()
            await session.finish()
            with suppress(TimeoutError):
                await asyncio.wait_for(streams.flushed.wait(), _FLUSH_SECONDS)


class _StdioSession:
    def __init__(self, gateway: Gateway, write: Callable[[bytes], None]) -> None:
        self._gateway, self._write = gateway, write
        self._client = gateway.admit("stdio", "stdio", Grant(gateway.agent), os.urandom(6).hex())
        self._open: dict[asyncio.Task[None], ClientMessage] = {}
        self._is_streaming = False
        self._read_at = 0.0
        too_large = RpcError(INVALID_REQUEST, "The message is over the limit of 64 MB").response()
        self._lines = LineReader(self._on_line, lambda: self._send(too_large))

    def feed(self, chunk: bytes) -> None:
        self._read_at = time.perf_counter()
        self._lines.feed(chunk)

    async def finish(self) -> None:
        """Every request gets its response, or is told why not."""
        self.feed(b"\n")
        if not self._open:
            return
        connected = asyncio.create_task(self._gateway.connected.wait())
        replied = asyncio.create_task(asyncio.wait(list(self._open)))
        await asyncio.wait([connected, replied], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([replied], timeout=_LAST_REPLIES_SECONDS)
        connected.cancel()
        for task, message in self._open.items():
            if task.cancel():
                self._send(RpcError(INTERNAL_ERROR, _CUT_SHORT).response(message.id))

    def _on_line(self, line: bytes) -> None:
        try:
            message = parse(line)
        except RpcError as error:
            self._send(error.response())
            return
        if not message.is_request:
            # Scheduled, so that a cancellation finds its request started, even if both came in one read.
            asyncio.get_running_loop().call_soon(deliver, self._gateway, self._client, message)
            return
        if message.method == "initialize" and not self._is_streaming:
            self._is_streaming = True
            self._client.track(asyncio.create_task(self._stream()))
        request = ClientRequest(self._gateway, self._client, None, message, self._send, self._read_at)
        self._open[task := asyncio.create_task(self._answer(request))] = message
        task.add_done_callback(self._open.pop)

    async def _answer(self, request: ClientRequest) -> None:
        if response := await answer(request):
            self._send(response)

    async def _stream(self) -> None:
        with suppress(CapgraphError):  # the client's next request will report the error
            await stream_session(self._gateway, self._client, self._send)

    def _send(self, message: Json) -> None:
        self._write(encode(message) + b"\n")


class _StandardStreams:
    """Standard input and output, without blocking. What else this process or a child prints goes to standard error.

    They may be pipes, sockets, files or a terminal, of which asyncio's own transports take only some.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._unsent = bytearray()
        self.flushed = asyncio.Event()
        self.flushed.set()

    def __enter__(self) -> "_StandardStreams":
        self._input, self._output = os.dup(0), os.dup(1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        # Leave the output blocking if others share its flags: the user's shell on a terminal, or standard error.
        self._is_nonblocking = sys.platform != "win32" and not (
            os.isatty(self._output) or os.path.sameopenfile(self._output, 2)
        )
        if self._is_nonblocking:
            os.set_blocking(self._output, False)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_nonblocking:
            self._loop.remove_writer(self._output)
            os.set_blocking(self._output, True)

    async def read(self, feed: Callable[[bytes], None]) -> None:
        def take(chunk: bytes | None) -> None:
            if chunk:
                feed(chunk)
            elif chunk is not None:
                self._ended.set()

        def pump() -> None:
            with suppress(RuntimeError):  # the loop has closed
                while not self._ended.is_set():
                    self._loop.call_soon_threadsafe(take, chunk := self._next_chunk())
                    if chunk == b"":
                        return

        try:
            self._loop.add_reader(self._input, lambda: take(self._next_chunk()))
        except (OSError, NotImplementedError):  # a file, or Windows
            threading.Thread(target=pump, daemon=True).start()
        try:
            await self._ended.wait()
        finally:
            with suppress(OSError, NotImplementedError):
                self._loop.remove_reader(self._input)

    def _next_chunk(self) -> bytes | None:
        try:
            return os.read(self._input, _CHUNK)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        self._unsent += data
        if self.flushed.is_set():
            self._flush()
        elif len(self._unsent) > 4 * MAX_MESSAGE_BYTES:  # the client has stopped reading
            self._ended.set()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._output, self._unsent)]
        except BlockingIOError:
            self.flushed.clear()
            self._loop.add_writer(self._output, self._flush)
            return
        except OSError:
            self._unsent.clear()
            self._ended.set()
        if not self.flushed.is_set():
            self._loop.remove_writer(self._output)
            self.flushed.set()
