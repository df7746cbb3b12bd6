"""Messages between the replicas of a gateway, for whichever of them is waiting on a topic. Nothing is stored."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from capgraph.core.tools import Json
from capgraph.store.backend import FORMAT, StoreDown
from capgraph.store.store import Store

_TIMEOUT_SECONDS = 2.0
_RECONNECT_SECONDS = 0.25
_QUIET_SECONDS = 10


class Bus:
    """A topic has one listener. Messages arrive in order, or not at all. This class serves a gateway that is alone."""

    def __init__(self) -> None:
        self._listeners: dict[str, Callable[[Json], object]] = {}

    @staticmethod
    def of(store: Store) -> "Bus":
        return Bus() if store.url is None else _RedisBus(store.url, store.prefix)

    def start(self) -> None:
        """Begin to receive."""

    async def connected(self) -> None:
        """Raises `StoreDown` unless other replicas can reach this one."""

    async def aclose(self) -> None:
        """Send what is queued, and disconnect."""

    def listen(self, topic: str, listener: Callable[[Json], object]) -> None:
        self._listeners[topic] = listener

    def unlisten(self, topic: str) -> None:
        self._listeners.pop(topic, None)

    async def receive(self, topic: str, seconds: float) -> Json | None:
        """The next message on the topic, if it comes in time."""
        inbox: asyncio.Queue[Json] = asyncio.Queue()
        self.listen(topic, inbox.put_nowait)
        try:
            async with asyncio.timeout(seconds):
                return await inbox.get()
        except TimeoutError:
            return None
        finally:
            self.unlisten(topic)

    def send(self, topic: str, message: Json) -> None:
        if listener := self._listeners.get(topic):
            listener(message)
        else:
            self.send_to_others(topic, message)

    def send_to_others(self, topic: str, message: Json) -> None:
        """Reach the topic's listener on every other replica."""


class _RedisBus(Bus):
    """One publish/subscribe channel. The store has already checked the URL, and that the extra is installed."""

    def __init__(self, url: str, prefix: str) -> None:
        from redis import RedisError
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        super().__init__()
        self._redis: Any = Redis.from_url(url, retry=Retry(NoBackoff(), 1))  # the connection may have died while idle
        self._errors = RedisError, OSError
        self._channel = f"{prefix}:bus:{FORMAT}"
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._subscribed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._subscribe()), asyncio.create_task(self._publish())]

    async def connected(self) -> None:
        if not self._subscribed.is_set():
            try:
                await asyncio.wait_for(self._subscribed.wait(), _TIMEOUT_SECONDS)
            except TimeoutError:
                raise StoreDown("Cannot reach the store's Redis, so nothing that needs it may go on.") from None

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._outbox.join(), _TIMEOUT_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(*self._errors):
            await asyncio.wait_for(self._redis.aclose(), _TIMEOUT_SECONDS)

    def send_to_others(self, topic: str, message: Json) -> None:
        self._outbox.put_nowait(json.encode((topic, message)))

    async def _publish(self) -> None:
        while True:
            data = await self._outbox.get()
            with suppress(*self._errors):  # whoever waits for the message runs out of time, and refuses
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._redis.publish(self._channel, data)
            self._outbox.task_done()

    async def _subscribe(self) -> None:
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
                if listener := self._listeners.get(topic):
                    listener(message)
