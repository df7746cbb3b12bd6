"""Hosts and frameworks fire all the calls of a reply at once. This restores the order that one batch would keep."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager


class CallOrder:
    """A FIFO readers-writer lock: concurrent calls share it, and any other call holds it exclusively."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._running: set[asyncio.Event] = set()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Callable[[bool], Awaitable[None]]]:
        """Gives the executor's `await_turn`, since only the executor knows whether a call is safe beside others."""
        ended = asyncio.Event()

        async def await_turn(concurrent: bool) -> None:
            if concurrent:
                self._running.add(ended)
                await place.aclose()
            else:
                for other in list(self._running):
                    await other.wait()

        async with AsyncExitStack() as place:
            await place.enter_async_context(self._queue)
            try:
                yield await_turn
            finally:
                self._running.discard(ended)
                ended.set()
