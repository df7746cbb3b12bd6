"""Messages between the requests of a gateway, on one replica or across several. Nothing is stored."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from msgspec import DecodeError, json

from capgraph.core.tools import Json
from capgraph.store.backend import FORMAT, StoreDown

_TIMEOUT_SECONDS = 2.0
_RECONNECT_SECONDS = 0.25
_QUIET_SECONDS = 10


class PubSub:
    """For a gateway that runs alone. A topic has one subscriber, and messages arrive in order or not at all."""

    def __init__(self) -> None:
        self._subscribers: dict[str, Callable[[Json], object]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield

    async def connected(self) -> None:
        """Raises `StoreDown` unless other replicas can reach this one."""

    def subscribe(self, topic: str, subscriber: Callable[[Json], object]) -> None:
        self._subscribers[topic] = subscriber

    def unsubscribe(self, topic: str) -> None:
        self._subscribers.pop(topic, None)

    @contextmanager
    def inbox(self, topic: str) -> Iterator[asyncio.Queue[Json]]:
        inbox: asyncio.Queue[Json] = asyncio.Queue()
        self.subscribe(topic, inbox.put_nowait)
        try:
            yield inbox
        finally:
            self.unsubscribe(topic)

    async def receive(self, topic: str, seconds: float) -> Json | None:
        """The next message on the topic, if it comes in time."""
        with self.inbox(topic) as inbox, suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await inbox.get()
        return None

    def publish(self, topic: str, message: Json) -> None:
        if subscriber := self._subscribers.get(topic):
            subscriber(message)
        else:
            self.publish_to_others(topic, message)

    def publish_to_others(self, topic: str, message: Json) -> None:
        """Reach the topic's subscriber on every other replica."""


class RedisPubSub(PubSub):
    """All topics share one Redis channel. The store has already checked the URL, and that the extra is installed."""

    def __init__(self, url: str, prefix: str) -> None:
        from redis import RedisError
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        super().__init__()
        self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1))  # the connection may have died while idle
        self._errors = RedisError, OSError
        self._channel = f"{prefix}:bus:{FORMAT}"
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._subscribed = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = asyncio.create_task(self._read()), asyncio.create_task(self._write())
        try:
            yield
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._outbox.join(), _TIMEOUT_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            with suppress(*self._errors):
                await asyncio.wait_for(self._redis.aclose(), _TIMEOUT_SECONDS)

    async def connected(self) -> None:
        if not self._subscribed.is_set():
            try:
                await asyncio.wait_for(self._subscribed.wait(), _TIMEOUT_SECONDS)
            except TimeoutError:
                raise StoreDown("Cannot reach the store's Redis, so nothing that needs it may go on.") from None

    def publish_to_others(self, topic: str, message: Json) -> None:
        self._outbox.put_nowait(json.encode((topic, message)))

    async def _write(self) -> None:
        while True:
            data = await self._outbox.get()
            with suppress(*self._errors):  # the request that waits for this message times out, and fails closed
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._redis.publish(self._channel, data)
            self._outbox.task_done()

    async def _read(self) -> None:
        while True:
            with suppress(*self._errors):
                async with self._redis.pubsub() as subscription:
                    await subscription.subscribe(self._channel)
                    while True:
                        if received := await subscription.get_message(timeout=_QUIET_SECONDS):
                            self._deliver(received)
                        else:
                            await subscription.ping()  # finds a connection that was dropped in silence
            self._subscribed.clear()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _deliver(self, received: Json) -> None:
        self._subscribed.set()
        if received["type"] == "message":
            with suppress(DecodeError):
                topic, message = json.decode(received["data"], type=tuple[str, Json])
                if subscriber := self._subscribers.get(topic):
                    subscriber(message)
