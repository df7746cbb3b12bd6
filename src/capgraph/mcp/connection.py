"""One server's life: connecting, following its lists and resources, and connecting again when it dies.

All of that happens in a task of the connection's own, so any task may start it, call through it or close it.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, Protocol

from capgraph.core.ports import Sandbox
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json
from capgraph.mcp.client import McpClient
from capgraph.mcp.errors import NeedsAuth, NotSent, ServerError, ServerExited, ServerRejected, as_server_error
from capgraph.mcp.protocol import FEATURES, ITEM_LISTS, TOOL_LIST, ListMethod
from capgraph.mcp.stdio import ProcessOutput, open_stdio
from capgraph.mcp.tokens import TokenFile
from capgraph.system.reading import stamp_of

Lists = Mapping[ListMethod, list[Any] | ServerError]
"""The entries of each list, unchecked. Only a list of resources, templates or prompts can be an error."""

FIRST_BACKOFF = 1.0
_MAX_BACKOFF = 120.0
_STEADY_SECONDS = 30.0
"""A server that lasted this long, or was given work, is not in a crash loop."""
_RELIST_SECONDS = 2.0
_RELIST_PAUSE_SECONDS = 0.25
_ITEM_LIST_SECONDS = 5.0
_LOGIN_POLL_SECONDS = 0.5
_CLOSE_SECONDS = 4.0


class ConnectionOwner(Protocol):
    async def on_listed(self, client: McpClient, lists: Lists) -> None:
        """The server has connected, or its lists have changed. Raising `ServerError` ends the connection."""

    def on_failed(self, error: ServerError) -> None: ...

    def on_resource_updated(self, uri: str) -> None: ...

    def input_schema(self, tool: str) -> Json:
        """Over HTTP, a tool's schema says which arguments are repeated as headers."""


class ServerConnection:
    def __init__(
        self, config: ServerConfig, sandbox: Callable[[], Sandbox] | None, owner: ConnectionOwner, uris: Collection[str]
    ) -> None:
        """`uris` are the resources to subscribe to."""
        self.config, self._sandbox, self._owner = config, sandbox, owner
        self.output = ProcessOutput(config)
        self._task: asyncio.Task[None] | None = None
        self._closing = False
        self._client: McpClient | None = None
        self._error: ServerError | None = None
        self.settled = asyncio.Event()
        """Set while there is either a client or an error. Calls wait for it."""
        self._connected_at = 0.0
        self._probe = config.transport != "sse"
        """Whether to try `server/discover` before `initialize`."""
        self._failures = 0
        self._retried_at_once = False
        self._lists: Lists = {}
        self._stale_features: set[str] = set()
        self._stale, self._fresh = asyncio.Event(), asyncio.Event()
        """`_stale` wakes the task that fetches lists again, and `_fresh` wakes those who wait for that task."""
        self._fresh.set()
        self._subscriptions = {uri: asyncio.Event() for uri in uris}
        """Each event is set once the server has answered. Subscriptions are renewed on every new connection."""
        self._followers: dict[str, asyncio.Task[None]] = {}

    @property
    def started(self) -> bool:
        return self._task is not None

    @property
    def connected_at(self) -> float | None:
        """On the monotonic clock. None unless the server is connected now."""
        return self._connected_at if self._client else None

    @property
    def has_ended(self) -> bool:
        return self._closing and (self._task is None or self._task.done())

    def start(self) -> None:
        if not self._task and not self._closing:
            self._task = asyncio.create_task(self._supervise(), name=f"MCP server {self.config.name}")

    async def client(self) -> McpClient:
        """Start if need be, and wait out the first try at connecting or reconnecting. Raises `ServerError`."""
        self.start()
        while True:
            await self.settled.wait()
            if self._error:
                raise ServerError(f"is gone: it {self._error.detail}", self._error.remedy)
            if self._client and not self._client.peer.closed.done():
                return self._client
            await asyncio.sleep(0)  # the server has just died, and the supervising task is about to notice

    def stop(self) -> None:
        if not self._closing:
            self._closing = True
            self._client, self._error = None, ServerError("was stopped")
            self.settled.set()
            if self._task:
                # Scheduled, so that calls which were cancelled just now can still tell the server.
                self._task.get_loop().call_soon(self._task.cancel)

    async def stopped(self) -> None:
        while self._task and not (await asyncio.wait([self._task], timeout=_CLOSE_SECONDS))[0]:
            self._task.cancel()

    # Connecting and reconnecting

    async def _supervise(self) -> None:
        while self._should_continue():
            login = self._latest_login()
            await self._run_once()
            if self._error and self._should_continue():
                await self._back_off(login)

    def _should_continue(self) -> bool:
        """False once closed or cancelled. Ask the task, since a transport that fails on exit swallows cancellation."""
        return not self._closing and not (self._task and self._task.cancelling())

    def _latest_login(self) -> object:
        return self.config.url and stamp_of(TokenFile(self.config.url).path)

    async def _run_once(self) -> None:
        """One connection, from its start to its end."""
        client = McpClient(self._mark_stale, self._owner.on_resource_updated)
        self.output = ProcessOutput(self.config)
        with suppress(Exception):  # from a transport's exit, when the cause is already known
            async with AsyncExitStack() as stack:
                try:
                    await self._connect(client, stack)
                    await self._follow(client)
                except NotSent as error:
                    await client.peer.await_closing(error)
                except Exception as error:
                    client.peer.close(as_server_error(error))
                finally:
                    client.peer.close(ServerError("was stopped" if self._closing else "lost its connection"))
                    self._ended(client)

    async def _connect(self, client: McpClient, stack: AsyncExitStack) -> None:
        transport: AbstractAsyncContextManager[None]
        if self.config.transport == "stdio":
            transport = open_stdio(self.config, client.peer, self.output, self._sandbox)
        else:
            transport = await asyncio.to_thread(self._sdk_transport, client)
        try:
            async with asyncio.timeout(self.config.connect_timeout):
                await stack.enter_async_context(transport)
                await client.negotiate(probe=self._probe)
                self._take_stale()
                tools = await client.fetch(TOOL_LIST)
        except TimeoutError:
            detail = self.output.after(f"did not answer within {self.config.connect_timeout:g} s")
            raise ServerError(detail, "check that it is an MCP server, or raise its connect timeout") from None
        self._lists = {TOOL_LIST: tools, **await _item_lists(client, FEATURES)}
        await self._owner.on_listed(client, self._lists)
        if not self._closing:
            self._client, self._error, self._connected_at = client, None, time.monotonic()

    def _sdk_transport(self, client: McpClient) -> AbstractAsyncContextManager[None]:
        # The SDK takes over a second to import, so only a server that needs it pays, and in a thread.
        from capgraph.mcp.sdk import open_through_sdk

        return open_through_sdk(self.config, client, self._owner.input_schema)

    async def _follow(self, client: McpClient) -> None:
        """Do a connection's background work until it closes."""
        work = client.follow_lists(), client.cancel_silent_calls(), self._relist(client)
        tasks = [*map(asyncio.create_task, work)]
        for uri in self._subscriptions:
            self._follow_resource(uri)
        try:
            self.settled.set()  # only now, so that the subscriptions go out before any call
            await asyncio.wait([client.peer.closed])
        finally:
            for task in (*tasks, *self._followers.values()):
                task.cancel()

    def _ended(self, client: McpClient) -> None:
        """Choose between another try at once, with the tools still listed, and reporting the error."""
        self._fresh.set()
        if self._closing:
            return
        error = client.peer.closed.result()
        was_connected, self._client = self._client is client, None
        at_once = self._should_reconnect(client, error) if was_connected else self._should_restart(client, error)
        self._failures += 1
        if at_once:
            self.settled.clear()
        else:
            self._error = error
            self._owner.on_failed(error)
            self.settled.set()

    def _should_reconnect(self, client: McpClient, error: ServerError) -> bool:
        """Reconnect at once, but not twice in a row unless the server was called or stayed up in between."""
        if client.peer.was_called or time.monotonic() - self._connected_at > _STEADY_SECONDS:
            self._failures, self._retried_at_once = 0, False
        self._retried_at_once = not self._retried_at_once and not isinstance(error, NeedsAuth)
        return self._retried_at_once

    def _should_restart(self, client: McpClient, error: ServerError) -> bool:
        """Some older servers crash or hang on any first message but `initialize`, so stop probing them."""
        self._retried_at_once = False
        never_negotiated = not client.version and not self._connected_at
        if self.config.transport == "stdio" and self._probe and never_negotiated:
            self._probe = False
            return isinstance(error, ServerExited) and not self._failures
        return False

    async def _back_off(self, login: object) -> None:
        """A server that wants credentials is tried again as soon as somebody has run `capgraph login`."""
        seconds = min(FIRST_BACKOFF * 2 ** min(self._failures - 1, 20), _MAX_BACKOFF)
        if not isinstance(self._error, NeedsAuth):
            await asyncio.sleep(seconds)
            return
        for _ in range(math.ceil(seconds / _LOGIN_POLL_SECONDS)):
            await asyncio.sleep(_LOGIN_POLL_SECONDS)
            if self._latest_login() != login:
                return

    # Keeping its lists fresh

    def refresh(self, features: Collection[str], grace: float) -> bool:
        """Start fetching these features' lists that expired over `grace` seconds ago. Returns whether any did."""
        if not (client := self._client):
            return False
        limit = time.monotonic() - grace
        expired = [each for each, at in client.expiry.items() if at <= limit and each.feature in features]
        for each in expired:
            del client.expiry[each]  # so that a hung server delays only the first caller who needs the list
        self._mark_stale([each.feature for each in expired])
        return bool(expired)

    async def relisted(self) -> None:
        """Wait a little for any list that is being fetched, so that a call's effect on it shows with the result."""
        if not self._fresh.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._fresh.wait(), _RELIST_SECONDS)

    def _mark_stale(self, features: Collection[str]) -> None:
        if features:
            self._stale_features.update(features)
            self._stale.set()
            self._fresh.clear()

    def _take_stale(self) -> set[str]:
        features, self._stale_features = self._stale_features, set()
        self._stale.clear()
        return features

    async def _relist(self, client: McpClient) -> None:
        while True:
            if not self._stale.is_set():
                self._fresh.set()
            await self._stale.wait()
            features = self._take_stale()
            try:
                async with asyncio.timeout(self.config.connect_timeout):
                    tools = {TOOL_LIST: await client.fetch(TOOL_LIST)} if "tools" in features else {}
                fetched = await _item_lists(client, features)
                items = {each: entries for each, entries in fetched.items() if isinstance(entries, list)}
                self._lists = {**self._lists, **tools, **items}
                await self._owner.on_listed(client, self._lists)
            except (TimeoutError, ServerRejected):  # the server may only be busy, so its old list stands for now
                self._fresh.set()
                await asyncio.sleep(_RELIST_SECONDS)
                self._mark_stale(features)
            except Exception as error:
                if not isinstance(error, NotSent):
                    client.peer.close(as_server_error(error))
            self._fresh.set()
            if self._stale.is_set():
                await asyncio.sleep(_RELIST_PAUSE_SECONDS)  # some servers announce a change after every listing

    # Subscriptions to resources

    async def subscribe(self, uri: str) -> None:
        """Have the owner told of changes to a resource, and wait a little for the server to agree."""
        if uri not in self._subscriptions:
            self._subscriptions[uri] = asyncio.Event()
            self._follow_resource(uri)
        self.start()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._subscriptions[uri].wait(), _RELIST_SECONDS)

    def unsubscribe(self, uri: str) -> None:
        self._subscriptions.pop(uri, None)
        if task := self._followers.pop(uri, None):
            task.cancel()

    def _follow_resource(self, uri: str) -> None:
        if self._client:
            self._followers[uri] = asyncio.create_task(self._client.follow_resource(uri, self._subscriptions[uri]))


async def _item_lists(client: McpClient, features: Collection[str]) -> Lists:
    """A list that fails or hangs costs only its own entries, and never the server's tools."""

    async def fetch(wanted: ListMethod) -> list[Any] | ServerError:
        try:
            async with asyncio.timeout(_ITEM_LIST_SECONDS):
                return await client.fetch(wanted)
        except (TimeoutError, ServerError) as error:
            client.expiry[wanted] = time.monotonic()  # so that the next caller who needs the list tries again
            is_late = isinstance(error, TimeoutError)
            return ServerError(f"did not answer within {_ITEM_LIST_SECONDS:g} s") if is_late else as_server_error(error)

    wanted = [each for each in ITEM_LISTS.values() if each.feature in features and client.declares(each.feature)]
    return dict(zip(wanted, await asyncio.gather(*map(fetch, wanted)), strict=True))
