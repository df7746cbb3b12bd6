"""One server's life: connecting, following its lists and resources, and connecting again when it dies.

All of that happens in a task of the connection's own, so any task may start it, call through it or close it.
"""

import asyncio
import importlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any

from capgraph.core.ports import Sandbox
from capgraph.core.settings import ServerConfig
from capgraph.mcp.client import ServerSession
from capgraph.mcp.faults import Exited, Fault, NeedsAuth, ServerRejected, Unsent, as_fault
from capgraph.mcp.protocol import FEATURES, ITEM_LISTS, TOOL_LIST, ListMethod
from capgraph.mcp.stdio import ProcessOutput, open_stdio
from capgraph.mcp.tokens import TokenFile

Lists = Mapping[ListMethod, list[Any] | Fault]
"""The entries of each list, unchecked. Only a list of resources, templates or prompts can be a fault."""

FIRST_BACKOFF = 1.0
_MAX_BACKOFF = 120.0
_STEADY_SECONDS = 30.0
"""A server that lasted this long, or was put to work, is not in a crash loop."""
_RELIST_SECONDS = 2.0
_ITEM_LIST_SECONDS = 5.0
_PAUSE_SECONDS = 0.25
_LOGIN_POLL_SECONDS = 0.5
_CLOSE_SECONDS = 4.0


class ServerConnection:
    def __init__(
        self,
        config: ServerConfig,
        sandbox: Callable[[], Sandbox] | None,
        on_lists: Callable[[ServerSession, Lists], Awaitable[None]],
        on_fault: Callable[[Fault], None],
        on_updated: Callable[[str], None],
    ) -> None:
        self.config = config
        self.output = ProcessOutput(config)
        self._sandbox = sandbox
        self._on_lists = on_lists
        self._on_updated = on_updated
        self._on_fault = on_fault
        self._tokens = TokenFile(config.url) if config.url else None
        self._task: asyncio.Task[None] | None = None
        self._closing = False
        self._probe = config.transport != "sse"
        """The newer greeting goes first."""
        self._failures = 0
        self._retried_at_once = False
        """This connection was opened straight after the last one died."""
        self._connected_at = 0.0
        self._client: ServerSession | None = None
        self._fault: Fault | None = None
        self._settled = asyncio.Event()
        """Set while there is either a client or a fault. Calls wait for it."""
        self._lists: Lists = {}
        self._stale_features: set[str] = set()
        """The features whose lists have changed or expired since we last fetched them."""
        self._stale = asyncio.Event()
        self._subscriptions: dict[str, tuple[asyncio.Event, asyncio.Task[None] | None]] = {}
        """By URI. They are renewed on every new connection."""
        self._relisted = asyncio.Event()
        """Set unless a new list is awaited."""
        self._relisted.set()

    @property
    def started(self) -> bool:
        return self._task is not None

    @property
    def connected_at(self) -> float | None:
        """On the monotonic clock. None unless it is connected now."""
        return self._connected_at if self._client else None

    @property
    def has_ended(self) -> bool:
        return self._closing and (self._task is None or self._task.done())

    def start(self) -> None:
        if not self._task and not self._closing:
            self._task = asyncio.create_task(self._supervise(), name=f"MCP server {self.config.name}")

    async def settled(self) -> None:
        await self._settled.wait()

    async def client(self) -> ServerSession:
        """Start if need be, and wait out the first try at connecting or reconnecting. Raises `Fault`."""
        self.start()
        while True:
            await self._settled.wait()
            if self._fault:
                raise Fault(f"is gone: it {self._fault.detail}", self._fault.remedy)
            if self._client and not self._client.peer.closed.done():
                return self._client
            await asyncio.sleep(0)  # it has just died, and its task is about to notice

    async def relisted(self) -> None:
        """Wait a little for a list change that was announced, so that a call's effect shows with its result."""
        if not self._relisted.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_RELIST_SECONDS):
                    await self._relisted.wait()

    def refresh(self, features: Collection[str], grace: float) -> bool:
        """Begin to fetch the lists of these features again, if they expired more than `grace` seconds ago."""
        expired = []
        if client := self._client:
            limit = time.monotonic() - grace
            expired = [each for each, at in client.expiry.items() if at <= limit and each.feature in features]
            for each in expired:
                del client.expiry[each]  # so that a server that hangs delays only the first who needs its list
            self._mark_stale([each.feature for each in expired])
        return bool(expired)

    async def subscribe(self, uri: str) -> None:
        """Have `on_updated` told of changes to a resource, and wait a little for the server to agree."""
        if uri not in self._subscriptions:
            self._begin_subscription(uri, asyncio.Event())
        self.start()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._subscriptions[uri][0].wait(), _RELIST_SECONDS)

    def resume_subscriptions(self, uris: Collection[str]) -> None:
        for uri in uris:
            self._begin_subscription(uri, asyncio.Event())

    def unsubscribe(self, uri: str) -> None:
        if task := self._subscriptions.pop(uri, (None, None))[1]:
            task.cancel()

    def _begin_subscription(self, uri: str, begun: asyncio.Event) -> None:
        task = asyncio.create_task(self._client.follow_resource(uri, begun)) if self._client else None
        self._subscriptions[uri] = begun, task

    def stop(self) -> None:
        if not self._closing:
            self._closing = True
            self._client, self._fault = None, Fault("was stopped")
            self._settled.set()
            if self._task:
                # Scheduled, so that calls which were cancelled just now can still tell the server.
                self._task.get_loop().call_soon(self._task.cancel)

    async def stopped(self) -> None:
        while self._task and not (await asyncio.wait([self._task], timeout=_CLOSE_SECONDS))[0]:
            self._task.cancel()

    async def _supervise(self) -> None:
        while self._goes_on():
            login = self._latest_login()
            await self._attempt()
            if self._fault and self._goes_on():
                await self._back_off(login)

    def _goes_on(self) -> bool:
        """A transport that fails while it is being left hides a cancellation, so the task is asked."""
        return not self._closing and not (self._task and self._task.cancelling())

    def _latest_login(self) -> object:
        return self._tokens.stamp() if self._tokens else None

    async def _attempt(self) -> None:
        """One connection, from its start to its end."""
        client = ServerSession(self._mark_stale, self._on_updated)
        self.output = ProcessOutput(self.config)
        with suppress(Exception):  # from a transport that is being left: the fault is already known
            async with AsyncExitStack() as stack:
                try:
                    await self._connect(client, stack)
                    await self._follow(client)
                except Unsent as fault:
                    await client.peer.await_closing(fault)
                except Exception as error:
                    client.peer.close(as_fault(error))
                finally:
                    client.peer.close(Fault("was stopped" if self._closing else "lost its connection"))
                    self._ended(client)

    async def _connect(self, client: ServerSession, stack: AsyncExitStack) -> None:
        if self.config.transport != "stdio":
            # Importing the SDK takes over a second, in which the loop must go on.
            await asyncio.to_thread(importlib.import_module, "capgraph.mcp.sdk")
        try:
            async with asyncio.timeout(self.config.connect_timeout):
                await stack.enter_async_context(self._transport(client))
                await client.greet(probe=self._probe)
                self._take_stale()
                tools = await client.fetch(TOOL_LIST)
        except TimeoutError:
            detail = self.output.after(f"did not answer within {self.config.connect_timeout:g} s")
            raise Fault(detail, "check that it is an MCP server, or raise its connect timeout") from None
        self._lists = {TOOL_LIST: tools, **await _item_lists(client, FEATURES)}
        await self._on_lists(client, self._lists)
        if not self._closing:
            self._client, self._fault, self._connected_at = client, None, time.monotonic()

    def _transport(self, client: ServerSession) -> AbstractAsyncContextManager[None]:
        if self.config.transport == "stdio":
            return open_stdio(self.config, client.peer, self.output, self._sandbox)
        from capgraph.mcp.sdk import open_through_sdk

        return open_through_sdk(self.config, client.peer)

    async def _follow(self, client: ServerSession) -> None:
        helpers = [asyncio.create_task(client.follow_lists()), asyncio.create_task(self._relist(client))]
        for uri, (begun, _) in self._subscriptions.items():
            self._begin_subscription(uri, begun)
        try:
            self._settled.set()  # only now, so that the subscription goes out before any call
            await asyncio.wait([client.peer.closed])
        finally:
            for task in (*helpers, *(task for _, task in self._subscriptions.values() if task)):
                task.cancel()

    def _mark_stale(self, features: Collection[str]) -> None:
        if features:
            self._stale_features.update(features)
            self._stale.set()
            self._relisted.clear()

    def _take_stale(self) -> set[str]:
        features, self._stale_features = self._stale_features, set()
        self._stale.clear()
        return features

    async def _relist(self, client: ServerSession) -> None:
        while True:
            if not self._stale.is_set():
                self._relisted.set()
            await self._stale.wait()
            features = self._take_stale()
            try:
                async with asyncio.timeout(self.config.connect_timeout):
                    tools = {TOOL_LIST: await client.fetch(TOOL_LIST)} if "tools" in features else {}
                fresh = await _item_lists(client, features)
                items = {each: entries for each, entries in fresh.items() if not isinstance(entries, Fault)}
                self._lists = {**self._lists, **tools, **items}
                await self._on_lists(client, self._lists)
            except (TimeoutError, ServerRejected):  # it may only be busy, so its old list stands for now
                self._relisted.set()
                await asyncio.sleep(_RELIST_SECONDS)
                self._mark_stale(features)
            except Exception as error:
                if not isinstance(error, Unsent):
                    client.peer.close(as_fault(error))
            self._relisted.set()
            if self._stale.is_set():
                await asyncio.sleep(_PAUSE_SECONDS)  # some announce a change whenever they are asked for the list

    def _ended(self, client: ServerSession) -> None:
        """Decide between another try at once, with the tools still listed, and reporting the fault."""
        self._relisted.set()
        if self._closing:
            return
        fault = client.peer.closed.result()
        was_connected, self._client = self._client is client, None
        at_once = self._should_reconnect(client, fault) if was_connected else self._should_restart(client, fault)
        self._failures += 1
        if at_once:
            self._settled.clear()
        else:
            self._fault = fault
            self._on_fault(fault)
            self._settled.set()

    def _should_reconnect(self, client: ServerSession, fault: Fault) -> bool:
        """Whether to reconnect at once. That is not done twice running, unless the server was of use in between."""
        if client.peer.was_called or time.monotonic() - self._connected_at > _STEADY_SECONDS:
            self._failures, self._retried_at_once = 0, False
        self._retried_at_once = not self._retried_at_once and not isinstance(fault, NeedsAuth)
        return self._retried_at_once

    def _should_restart(self, client: ServerSession, fault: Fault) -> bool:
        """Whether to start again at once. Some older servers crash or hang on any first message but `initialize`."""
        self._retried_at_once = False
        never_greeted = not client.version and not self._connected_at
        if self.config.transport == "stdio" and self._probe and never_greeted:
            self._probe = False
            return isinstance(fault, Exited) and not self._failures
        return False

    async def _back_off(self, login: object) -> None:
        """A server that wants credentials is tried again as soon as somebody has run `capgraph login`."""
        seconds = min(FIRST_BACKOFF * 2 ** min(self._failures - 1, 20), _MAX_BACKOFF)
        if not isinstance(self._fault, NeedsAuth):
            await asyncio.sleep(seconds)
            return
        for _ in range(math.ceil(seconds / _LOGIN_POLL_SECONDS)):
            await asyncio.sleep(_LOGIN_POLL_SECONDS)
            if self._latest_login() != login:
                return


async def _item_lists(client: ServerSession, features: Collection[str]) -> Lists:
    """A list that fails or hangs costs only its own entries, and never the server's tools."""

    async def fetch(wanted: ListMethod) -> list[Any] | Fault:
        try:
            async with asyncio.timeout(_ITEM_LIST_SECONDS):
                return await client.fetch(wanted)
        except TimeoutError:
            fault = Fault(f"did not answer within {_ITEM_LIST_SECONDS:g} s")
        except Fault as error:
            fault = error
        client.expiry[wanted] = time.monotonic()  # so the next who needs it tries again
        return fault

    wanted = [each for each in ITEM_LISTS.values() if each.feature in features and client.declares(each.feature)]
    return dict(zip(wanted, await asyncio.gather(*map(fetch, wanted)), strict=True))
