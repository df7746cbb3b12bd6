"""Hosts and frameworks fire all the calls of a reply at once. This restores the order that one batch would keep."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager


class Turns:
    """Calls pass one door in the order of their arrival. One that must run alone keeps it shut until it ends."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._running: set[asyncio.Event] = set()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Callable[[bool], Awaitable[None]]]:
        """Gives the executor's `await_turn`, since only the executor knows whether a call is safe beside others."""
        ended = asyncio.Event()

        async def await_turn(concurrent: bool) -> None:
            if concurrent:
                self._running.add(ended)
                await door.aclose()
            else:
                for other in list(self._running):
                    await other.wait()

        async with AsyncExitStack() as door:
            await door.enter_async_context(self._door)
            try:
                yield await_turn
            finally:
                self._running.discard(ended)
                ended.set()
