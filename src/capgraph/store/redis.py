"""The backend of workers and replicas that share one Redis.

Keys, after `PREFIX:`

    format                    the format version
    row:TABLE:KEY             a row
    table:TABLE               the table's keys, scored by expiry
    lease:OWNER:ID            its holder's random token, which expires unless it is renewed
    lines:OWNER:ID:PART       one agent's lines
    parts:OWNER:ID            the keys of those lists
    conversations:OWNER       ids, scored by the time of the last append
    owners                    every owner
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from capgraph.core.diagnostics import CapgraphError, MissingExtra
from capgraph.store.backend import FORMAT, Busy, LeaseLost, StoreDown, Writes, newer_format

try:
    from redis import Redis
    from redis.backoff import NoBackoff
    from redis.exceptions import RedisError, WatchError
    from redis.retry import Retry
except ImportError:
    raise MissingExtra("redis", "A store on Redis") from None

TIMEOUT_SECONDS = 2.0
_FAIL_FAST_SECONDS = 0.25

# Fencing: Redis runs a script atomically, so a worker that lost its lease changes nothing, however late it wakes.
_FENCE = "if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end "
_RENEW = _FENCE + "return redis.call('pexpire', KEYS[1], ARGV[2])"
_RELEASE = _FENCE + "return redis.call('del', KEYS[1])"
_APPEND = _FENCE + (
    "redis.call('rpush', KEYS[2], ARGV[5]) redis.call('sadd', KEYS[3], KEYS[2]) "
    "redis.call('zadd', KEYS[4], ARGV[4], ARGV[3]) redis.call('sadd', KEYS[5], ARGV[2]) return 1"
)
_ERASE = _FENCE + (
    "for _, part in ipairs(redis.call('smembers', KEYS[2])) do redis.call('del', part) end "
    "redis.call('del', KEYS[2]) redis.call('zrem', KEYS[3], ARGV[2]) return 1"
)


class RedisBackend:
    def __init__(self, url: str, prefix: str, lease_seconds: float) -> None:
        try:
            # No retries: a command whose reply was lost may have run, and appends and reservations must not repeat.
            self._redis: Any = Redis.from_url(
                url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS, retry=Retry(NoBackoff(), 0)
            )
        except ValueError:
            raise CapgraphError("The store's URL must look like redis://HOST:PORT/0.") from None
        self._prefix, self.lease_milliseconds = prefix, int(lease_seconds * 1e3)
        self._checked = False
        self._failure: tuple[float, str] = 0.0, ""

    def key(self, *parts: str) -> str:
        return ":".join((self._prefix, *parts))

    def get(self, table: str, key: str) -> bytes | None:
        with self.connection() as redis:
            value: bytes | None = redis.get(self.key("row", table, key))
            return value

    def all(self, table: str) -> list[bytes]:
        with self.connection() as redis:
            keys = redis.zrangebyscore(self.key("table", table), time.time(), "+inf")
            return [value for value in redis.mget(keys) if value is not None] if keys else []

    def update(self, table: str, keys: Sequence[str], change: Callable[[list[bytes | None]], Writes[bytes]]) -> None:
        names, index = {key: self.key("row", table, key) for key in keys}, self.key("table", table)
        with self.connection() as redis, redis.pipeline() as steps:
            while True:
                steps.watch(*names.values())
                writes = change(steps.mget([names[key] for key in keys]))
                steps.multi()
                steps.zremrangebyscore(index, "-inf", now := time.time())
                for key, row in writes.items():
                    if row is None:
                        steps.delete(names[key]).zrem(index, names[key])
                    else:
                        life = None if row.expires is None else max(1, int((row.expires - now) * 1e3))
                        steps.set(names[key], row.value, px=life).zadd(index, {names[key]: row.expires or "+inf"})
                try:
                    steps.execute()
                    return
                except WatchError as error:
                    if isinstance(error.__context__, RedisError):  # a lost connection, so the write may have happened
                        raise

    def lease(self, owner: str, conversation: str) -> "RedisLease":
        return RedisLease(self, owner, conversation)

    def lines(self, owner: str, conversation: str, part: str) -> list[bytes]:
        with self.connection() as redis:
            return list(redis.lrange(self.key("lines", owner, conversation, part), 0, -1))

    def modified(self, owner: str, conversation: str) -> float | None:
        with self.connection() as redis:
            score: float | None = redis.zscore(self.key("conversations", owner), conversation)
            return score

    def conversations(self, owner: str) -> dict[str, float]:
        with self.connection() as redis:
            scored = redis.zrange(self.key("conversations", owner), 0, -1, withscores=True)
            return {name.decode(): score for name, score in scored}

    def owners(self) -> list[str]:
        with self.connection() as redis:
            return [owner.decode() for owner in redis.smembers(self.key("owners"))]

    def ping(self) -> None:
        with self.connection() as redis:
            redis.ping()

    def close(self) -> None:
        self._redis.close()

    @contextmanager
    def connection(self) -> Iterator[Any]:
        """Fails at once just after a timeout, so that callers do not queue up to wait out one timeout each."""
        until, message = self._failure
        if (started := time.monotonic()) < until:
            raise StoreDown(message)
        try:
            if not self._checked:
                _, found = self._redis.pipeline().setnx(key := self.key("format"), FORMAT).get(key).execute()
                if found != b"%d" % FORMAT:
                    raise newer_format("The store in Redis", found.decode(errors="replace"))
                self._checked = True
            yield self._redis
        except (RedisError, OSError) as error:
            message = f"Cannot reach the store's Redis ({type(error).__name__}), so nothing that needs it may go on."
            if (now := time.monotonic()) - started > _FAIL_FAST_SECONDS:
                self._failure = now + _FAIL_FAST_SECONDS, message
            raise StoreDown(message) from None


class RedisLease:
    """A thread renews the lease, so it survives a call that blocks the event loop, and ends with its process."""

    def __init__(self, backend: RedisBackend, owner: str, conversation: str) -> None:
        self._backend, self._owner, self._id = backend, owner, conversation
        self._key, self._token = backend.key("lease", owner, conversation), os.urandom(16).hex()
        self._parts, self._index = backend.key("parts", owner, conversation), backend.key("conversations", owner)
        self._closed = threading.Event()
        with backend.connection() as redis:
            if not redis.set(self._key, self._token, nx=True, px=backend.lease_milliseconds):
                raise Busy
        threading.Thread(target=self._renew, name="capgraph-lease", daemon=True).start()

    def append(self, part: str, line: bytes) -> None:
        backend = self._backend
        keys = backend.key("lines", self._owner, self._id, part), self._parts, self._index, backend.key("owners")
        self._fenced(_APPEND, keys, self._owner, self._id, time.time(), line)

    def erase(self) -> None:
        self._fenced(_ERASE, (self._parts, self._index), self._id)

    def close(self) -> None:
        self._closed.set()
        with suppress(StoreDown):  # the lease then expires by itself
            self._fenced(_RELEASE, ())

    def _renew(self) -> None:
        while not self._closed.wait(self._backend.lease_milliseconds / 4e3):
            try:
                self._fenced(_RENEW, (), self._backend.lease_milliseconds)
            except LeaseLost:
                return
            except StoreDown:
                continue

    def _fenced(self, script: str, keys: Sequence[str], *arguments: object) -> None:
        with self._backend.connection() as redis:
            if not redis.eval(script, 1 + len(keys), self._key, *keys, self._token, *arguments):
                raise LeaseLost
