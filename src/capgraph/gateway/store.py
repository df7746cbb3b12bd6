"""What replicas share: short lists that expire, and a way to reach whichever of them is waiting for something."""

import asyncio
import time
from collections.abc import Callable, Sequence

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.tools import Json

Listener = Callable[[Json], None]

_MOST_NOTES = 10_000


class StoreDown(CapgraphError):
    """Nothing that depends on a client's state may go on."""


class Store:
    """The store of a gateway that stands alone. `RedisStore` has the same methods."""

    shared = False

    def __init__(self) -> None:
        self._listeners: dict[str, Listener] = {}
        self._lists: dict[str, tuple[tuple[str, ...], float]] = {}
        self._notes: dict[str, tuple[str, float]] = {}

    async def open(self) -> None:
        """Raises `StoreDown`, as every other coroutine here may."""

    async def ping(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def read(self, key: str, seconds: float) -> tuple[str, ...]:
        """The list, which is then kept for `seconds` more."""
        now = time.monotonic()
        entries, expiry = self._lists.pop(key, ((), now))
        if expiry <= now:
            return ()
        self._lists[key] = entries, now + seconds
        return entries

    async def extend(self, key: str, entries: Sequence[str], seconds: float) -> None:
        self._lists[key] = (*await self.read(key, seconds), *entries), time.monotonic() + seconds

    async def delete(self, key: str) -> None:
        self._lists.pop(key, None)

    async def put(self, key: str, note: str, seconds: float) -> None:
        if len(self._notes) >= _MOST_NOTES:
            del self._notes[next(iter(self._notes))]
        self._notes[key] = note, time.monotonic() + seconds

    async def take(self, key: str) -> str | None:
        """The note that was put there. Of any number who ask, one gets it."""
        note, expiry = self._notes.pop(key, (None, 0.0))
        return note if expiry > time.monotonic() else None

    def listen(self, topic: str, listener: Listener) -> None:
        self._listeners[topic] = listener

    async def hear(self, topic: str, seconds: float) -> Json | None:
        """The next news on the topic, if it comes in time."""
        inbox: asyncio.Queue[Json] = asyncio.Queue()
        self.listen(topic, inbox.put_nowait)
        try:
            async with asyncio.timeout(seconds):
                return await inbox.get()
        except TimeoutError:
            return None
        finally:
            self.unlisten(topic)

    def unlisten(self, topic: str) -> None:
        self._listeners.pop(topic, None)

    def tell(self, topic: str, news: Json) -> None:
        """Reach the topic's one listener, wherever it is. News arrives in order, or not at all."""
        if listener := self._listeners.get(topic):
            listener(news)
        else:
            self._publish(topic, news)

    def _publish(self, topic: str, news: Json) -> None:
        """There is no other replica."""
