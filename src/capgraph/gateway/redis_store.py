"""The store of replicas that stand behind one load balancer."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from capgraph.core.diagnostics import CapgraphError, MissingExtra
from capgraph.core.tools import Json
from capgraph.gateway.store import Store, StoreDown

try:
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import RedisError
except ImportError:
    raise MissingExtra("redis", "Sharing state between replicas") from None

FORMAT = 1
"""Part of every key, so that replicas of different formats never read each other's state."""

_PATIENCE = 2.0
_RECONNECT_SECONDS = 0.25
_QUIET_SECONDS = 10


class RedisStore(Store):
    shared = True

    def __init__(self, url: str, prefix: str) -> None:
        super().__init__()
        self._prefix = f"{prefix}:{FORMAT}:"
        self._channel = f"{self._prefix}news"
        try:
            # One more try gets past a connection that died while idle. A repeated `take` can only lose a note.
            pool = BlockingConnectionPool.from_url(url, decode_responses=True, retry=Retry(NoBackoff(), 1))
        except ValueError:
            raise CapgraphError("The gateway's Redis URL must look like redis://HOST:PORT/0.") from None
        self._redis: Any = Redis.from_pool(pool)
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._subscribed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        self._tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._send())]
        await self.ping()

    async def ping(self) -> None:
        await _guarded(self._redis.ping())
        await self._reachable()

    async def _reachable(self) -> None:
        """A replica that others cannot reach yet must start no call, since it would never hear an answer."""
        if not self._subscribed.is_set():
            await _guarded(self._subscribed.wait())

    async def aclose(self) -> None:
        with suppress(StoreDown):
            await _guarded(self._outbox.join())
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(StoreDown):
            await _guarded(self._redis.aclose())

    async def read(self, key: str, seconds: float) -> tuple[str, ...]:
        key = self._prefix + key
        steps = self._redis.pipeline(transaction=False).lrange(key, 0, -1).pexpire(key, _milliseconds(seconds))
        entries, _ = await _guarded(steps.execute())
        await self._reachable()
        return tuple(entries)

    async def extend(self, key: str, entries: Sequence[str], seconds: float) -> None:
        key = self._prefix + key
        await _guarded(self._redis.pipeline().rpush(key, *entries).pexpire(key, _milliseconds(seconds)).execute())

    async def delete(self, key: str) -> None:
        await _guarded(self._redis.delete(self._prefix + key))

    async def put(self, key: str, note: str, seconds: float) -> None:
        await _guarded(self._redis.set(self._prefix + key, note, px=_milliseconds(seconds)))

    async def take(self, key: str) -> str | None:
        note: str | None = await _guarded(self._redis.getdel(self._prefix + key))
        return note

    def _publish(self, topic: str, news: Json) -> None:
        self._outbox.put_nowait(json.encode((topic, news)))

    async def _send(self) -> None:
        while True:
            data = await self._outbox.get()
            with suppress(StoreDown):  # whoever waits for it runs out of time, and refuses
                await _guarded(self._redis.publish(self._channel, data))
            self._outbox.task_done()

    async def _receive(self) -> None:
        while True:
            with suppress(RedisError, OSError):
                async with self._redis.pubsub() as subscription:
                    await subscription.subscribe(self._channel)
                    while True:
                        if message := await subscription.get_message(timeout=_QUIET_SECONDS):
                            self._deliver(message)
                        else:
                            await subscription.ping()  # finds a connection that was dropped in silence
            self._subscribed.clear()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _deliver(self, message: Json) -> None:
        self._subscribed.set()
        if message["type"] == "message":
            with suppress(DecodeError):
                topic, news = json.decode(message["data"], type=tuple[str, Json])
                if listener := self._listeners.get(topic):
                    listener(news)


def _milliseconds(seconds: float) -> int:
    return max(1, int(seconds * 1e3))


async def _guarded(work: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(_PATIENCE):
            return await work
    except (RedisError, OSError) as error:
        raise StoreDown(f"The gateway cannot reach Redis ({type(error).__name__}), so it refuses to go on.") from None
