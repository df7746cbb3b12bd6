"""This process's standard input and output, as streams of bytes that never block the loop."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from capgraph.mcp.faults import MAX_MESSAGE_BYTES

_CHUNK = 2**16


class Pipes:
    """Takes both streams for the protocol. Whatever else this process or a child prints goes to standard error.

    They may be pipes, sockets, files or a terminal, of which asyncio's own transports take only some.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._unsent = bytearray()
        self.flushed = asyncio.Event()
        self.flushed.set()

    def __enter__(self) -> "Pipes":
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
