"""Serving one client on standard input and output."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from capgraph.core.tools import Json
from capgraph.gateway.access import Grant
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.pipes import Pipes
from capgraph.gateway.protocol import Exchange, take_note
from capgraph.gateway.rpc import Message, RpcError, encode, notification, parse
from capgraph.mcp.faults import MAX_MESSAGE_BYTES
from capgraph.mcp.vocabulary import INTERNAL_ERROR, INVALID_REQUEST, list_changed

_LAST_REPLIES_SECONDS = 5
"""How long requests that were made before the end of input get to finish, once the servers have connected."""
_FLUSH_SECONDS = 3
_CUT_SHORT = "The input ended before this request did, so it was cancelled. Keep standard input open until the reply."


async def serve_stdio(gateway: Gateway) -> None:
    """Until the input ends, or the output does."""
    with Pipes() as pipes:
        async with gateway.running():
            conversation = _Conversation(gateway, pipes.write)
            await pipes.read(conversation.feed)
            gateway.closing.set()
            await conversation.finish()
            with suppress(TimeoutError):
                await asyncio.wait_for(pipes.flushed.wait(), _FLUSH_SECONDS)


class _Conversation:
    def __init__(self, gateway: Gateway, write: Callable[[bytes], None]) -> None:
        self._gateway, self._write = gateway, write
        self._client = gateway.admit("stdio", "stdio", Grant(gateway.agent))
        self._open: dict[asyncio.Task[Json], Message] = {}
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
        """Every request gets its reply, or is told why not."""
        self.feed(b"\n")
        if not self._open:
            return
        connected = asyncio.create_task(self._gateway.connected.wait())
        replied = asyncio.create_task(asyncio.wait(list(self._open)))
        await asyncio.wait([connected, replied], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([replied], timeout=_LAST_REPLIES_SECONDS)
        connected.cancel()
        for task, request in self._open.items():
            if task.cancel():
                self._send(RpcError(INTERNAL_ERROR, _CUT_SHORT).reply(request.id))

    def _take(self, line: bytes) -> None:
        try:
            message = parse(line)
        except RpcError as error:
            self._send(error.reply())
            return
        if not message.is_request:
            take_note(self._gateway, self._client, message)
            return
        if message.method == "initialize" and not self._client.streams:
            self._client.streams.append(partial(self._send, notification(list_changed("tools"), {})))
        task = Exchange(self._gateway, self._client, message, self._send).start()
        self._open[task] = message
        task.add_done_callback(self._reply)

    def _reply(self, task: asyncio.Task[Json]) -> None:
        del self._open[task]
        if not task.cancelled():
            self._send(task.result())

    def _send(self, message: Json) -> None:
        self._write(encode(message) + b"\n")
