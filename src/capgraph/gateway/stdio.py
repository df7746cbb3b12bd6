"""Serving one client on standard input and output."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from capgraph.core.tools import Json
from capgraph.gateway.access import Grant
from capgraph.gateway.calls import LIST_CHANGED
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.protocol import Exchange, take_note
from capgraph.gateway.rpc import INVALID_REQUEST, Message, RpcError, encode, notification, parse
from capgraph.mcp.faults import MAX_MESSAGE_BYTES

_CHUNK = 2**16
_LAST_REPLIES_SECONDS = 3
"""How long requests that were made before the end of input get to finish."""


async def serve_stdio(gateway: Gateway) -> None:
    """Until the input ends, or the output does."""
    with _Pipes() as pipes:
        async with gateway.running():
            conversation = _Conversation(gateway, pipes.write)
            await pipes.read(conversation.feed)
            gateway.closing.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_REPLIES_SECONDS):
                    await conversation.finish()
                    await pipes.flushed.wait()


class _Conversation:
    def __init__(self, gateway: Gateway, write: Callable[[bytes], None]) -> None:
        self._gateway, self._write = gateway, write
        self._client = gateway.admit("stdio", "stdio", Grant(gateway.agent))
        self._hears: bool | None = None
        self._line = bytearray()
        self._skipping = False

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = bytes(self._line) + end if self._line else end
            if not self._skipping and line.strip():
                self._take(line)
            self._line.clear()
            self._skipping = False
        if not self._skipping:
            self._line += rest
        if len(self._line) > MAX_MESSAGE_BYTES:
            self._send(RpcError(INVALID_REQUEST, "The message is over the limit of 64 MB").reply())
            self._line.clear()
            self._skipping = True

    async def finish(self) -> None:
        self.feed(b"\n")
        if self._client.requests:
            await asyncio.wait(self._client.requests)

    def _take(self, line: bytes) -> None:
        try:
            message = parse(line)
        except RpcError as error:
            self._send(error.reply())
            return
        if not message.is_request:
            take_note(self._gateway, self._client, message)
            return
        if not self._hears:
            self._choose_deferral(message)
        Exchange(self._gateway, self._client, message, self._send).start().add_done_callback(self._reply)

    def _choose_deferral(self, request: Message) -> None:
        """From 2026-07-28 a client hears of a changed list only if it subscribes. Until then it needs CallTool."""
        hears = request.method in ("initialize", "subscriptions/listen")
        if hears != self._hears:
            self._hears = hears
            self._client.guest.defer_by(dispatch=self._gateway.dispatch or not hears)
        if request.method == "initialize":
            self._client.streams.append(partial(self._send, notification(LIST_CHANGED, {})))

    def _reply(self, task: asyncio.Task[Json]) -> None:
        if not task.cancelled():
            self._send(task.result())

    def _send(self, message: Json) -> None:
        self._write(encode(message) + b"\n")


class _Pipes:
    """Takes both streams for the protocol. Whatever else this process or a child prints goes to standard error.

    They may be pipes, sockets, files or a terminal, of which asyncio's own transports take only some.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._unsent = bytearray()
        self.flushed = asyncio.Event()
        self.flushed.set()

    def __enter__(self) -> "_Pipes":
        self._input, self._output = os.dup(0), os.dup(1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        # A terminal's flags are shared with the user's shell, and so are standard error's if it is the same pipe.
        self._polled = sys.platform != "win32" and not (
            os.isatty(self._output) or os.path.sameopenfile(self._output, 2)
        )
        if self._polled:
            os.set_blocking(self._output, False)
        return self

    def __exit__(self, *_: object) -> None:
        if self._polled:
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
