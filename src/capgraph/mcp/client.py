"""The client's side of MCP, in either generation of the protocol.

The SDK's `ClientSession` is not used: it rejects a whole tool list for one bad definition, waits ten seconds on a
server that ignores `server/discover`, and takes over a second to import.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

from capgraph.core.json_values import as_dict, as_list
from capgraph.core.ports import Elicitor
from capgraph.core.tools import Json
from capgraph.mcp.errors import ErrorResponse, NoReply, NotSent, ServerError, ServerRejected, too_many_tools
from capgraph.mcp.jsonrpc import Progress, RpcError, RpcPeer, notification
from capgraph.mcp.protocol import (
    CAPABILITIES_KEY,
    CLIENT_KEY,
    DECLINE,
    ELICIT,
    FEATURES,
    IDENTITY,
    LEGACY,
    MAX_ITEMS,
    MAX_TOOLS,
    METHOD_NOT_FOUND,
    MODERN,
    RESOURCE_UPDATED,
    SUBSCRIBED,
    TOOL_LIST,
    VERSION_KEY,
    ListMethod,
    list_changed,
)

SILENCE_SECONDS = 300.0
"""The deadline of a call whose server has no `call_timeout`. Progress restarts it, and an elicitation pauses it."""
PROBE_SECONDS = 0.5
"""How long `server/discover` or `initialize` may go unanswered before the other is relied on."""
LAST_PROBE_SECONDS = 3.0
"""How long `server/discover` may take once `initialize` has been refused."""

_CAPABILITIES: Json = {"elicitation": {"form": {}, "url": {}}}
_ENVELOPE = {VERSION_KEY: MODERN, CLIENT_KEY: IDENTITY, CAPABILITIES_KEY: _CAPABILITIES}
_INITIALIZE = {"protocolVersion": LEGACY[-1], "capabilities": _CAPABILITIES, "clientInfo": IDENTITY}
_MAX_INPUT_ROUNDS = 10
_MAX_EMPTY_PAGES = 1_000
_FEATURE_OF = {list_changed(feature): feature for feature in FEATURES}


class _OpenCall:
    """A call under way: who answers its elicitations, and how long the server has been silent."""

    def __init__(self, elicitor: Elicitor | None, progress: Progress, seconds: float | None) -> None:
        self.elicitor, self._progress = elicitor, progress
        self.timeout = asyncio.timeout(seconds)
        self.silent_since = time.monotonic()

    def progress(self, message: str | None, done: float | None, total: float | None) -> None:
        self.silent_since = max(self.silent_since, time.monotonic())
        self._progress(message, done, total)

    @contextmanager
    def waiting_for_user(self) -> Iterator[None]:
        self.silent_since = math.inf
        try:
            yield
        finally:
            self.silent_since = time.monotonic()


class McpClient:
    def __init__(self, on_stale: Callable[[Sequence[str]], None], on_updated: Callable[[str], None]) -> None:
        """`on_stale` gets the features whose lists have changed, and `on_updated` the URI of a changed resource."""
        self.peer = RpcPeer(self._on_request, self._on_notification)
        self.version = ""
        """Empty until it has been negotiated."""
        self.description: Json = {}
        """The result of `initialize` or `server/discover`."""
        self.expiry: dict[ListMethod, float] = {}
        """When each list stops being fresh by its `ttlMs`, on the monotonic clock."""
        self._on_stale, self._on_updated = on_stale, on_updated
        self._calls: set[_OpenCall] = set()
        self._subscribing: dict[str, asyncio.Event] = {}

    def declares(self, feature: str, option: str | None = None) -> bool:
        """Whether the server has a capability, or that option of it."""
        declared = as_dict(self.description.get("capabilities")).get(feature)
        return declared is not None if option is None else bool(as_dict(declared).get(option))

    # Version negotiation

    async def negotiate(self, *, probe: bool) -> None:
        """Agree on a version. With `probe`, `server/discover` goes before `initialize`. Raises `ServerError`."""
        if not probe:
            await self._finish_negotiation(await self._try("initialize", _INITIALIZE), None)
            return
        with ExitStack() as requests:
            discovery = asyncio.create_task(self._try("server/discover", {}))
            requests.callback(discovery.cancel)
            await asyncio.wait([discovery], timeout=PROBE_SECONDS)
            if discovery.done() and self._adopt_modern(discovery.result()):
                return

            # A server that starts slowly reads both requests at once. Its reply to `initialize` shows its version.
            handshake = asyncio.create_task(self._try("initialize", _INITIALIZE))
            requests.callback(handshake.cancel)
            await asyncio.wait([discovery, handshake], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([handshake], timeout=PROBE_SECONDS)
            if handshake.done() or not self._adopt_modern(discovery.result()):
                await self._finish_negotiation(await handshake, discovery)

    async def _finish_negotiation(
        self, handshake: Json | ServerError, discovery: Awaitable[Json | ServerError] | None
    ) -> None:
        if not isinstance(handshake, ServerError):
            return self._adopt_legacy(handshake)
        if isinstance(handshake, ServerRejected):  # the server may speak only the newer generation
            with suppress(TimeoutError):
                answer = await asyncio.wait_for(discovery or self._try("server/discover", {}), LAST_PROBE_SECONDS)
                if self._adopt_modern(answer):
                    return None
        raise handshake

    def _adopt_modern(self, answer: Json | ServerError) -> bool:
        if not isinstance(answer, ServerError) and MODERN in as_list(answer.get("supportedVersions")):
            self.version, self.description = MODERN, answer
        return self.version == MODERN

    def _adopt_legacy(self, answer: Json) -> None:
        version = answer.get("protocolVersion")
        if version not in LEGACY:
            remedy = f"capgraph knows handshakes from {LEGACY[0]} to {LEGACY[-1]}, so update either of them"
            raise ServerError(f"answered the handshake with protocol version {version!r:.40}", remedy)
        self.version, self.description = version, answer
        self.peer.post(notification("notifications/initialized", {}))

    # Lists and subscriptions

    async def fetch(self, wanted: ListMethod) -> list[Any]:
        """Every entry of a list, from all its pages, unchecked."""
        entries: list[Any] = []
        params: Json = {}
        cursors: set[str] = set()
        expiry = math.inf
        while True:
            try:
                page = await self._request(wanted.method, params)
            except ErrorResponse as error:
                if error.code == METHOD_NOT_FOUND and not (wanted is TOOL_LIST and self.declares("tools")):
                    return []
                raise
            if not isinstance(page.get(wanted.key), list):
                detail = f"answered {wanted.method} without a list of {wanted.key}"
                raise ServerError(detail, "report it to the server's authors")
            entries += page[wanted.key]
            self.expiry[wanted] = expiry = min(expiry, time.monotonic() + self._fresh_seconds(page, wanted.feature))
            if wanted is TOOL_LIST and len(entries) > MAX_TOOLS:
                raise too_many_tools()
            if wanted is not TOOL_LIST and len(entries) >= MAX_ITEMS:
                return entries[:MAX_ITEMS]
            cursor = page.get("nextCursor")
            is_endless = repr(cursor) in cursors or (not page[wanted.key] and len(cursors) > _MAX_EMPTY_PAGES)
            if cursor is None or is_endless:
                return entries
            cursors.add(repr(cursor))
            params = {"cursor": cursor}

    def _fresh_seconds(self, page: Json, feature: str) -> float:
        """Without a positive `ttlMs`, a list stays fresh only if the server would announce a change to it."""
        if isinstance(ttl := page.get("ttlMs"), int | float) and ttl > 0:
            return min(ttl, 2**53) / 1e3
        is_legacy_tool_list = self.version != MODERN and feature == "tools"
        return math.inf if is_legacy_tool_list or self.declares(feature, "listChanged") else 0

    async def follow_lists(self) -> None:
        """Keep a subscription to list changes open. A legacy server announces changes without being asked."""
        wanted = {f"{feature}ListChanged": True for feature in FEATURES if self.declares(feature, "listChanged")}
        if wanted and self.version == MODERN:
            await self._listen(wanted)

    async def follow_resource(self, uri: str, answered: asyncio.Event) -> None:
        """Stay subscribed to a resource until cancelled. `answered` is set once the server has agreed, or refused."""
        try:
            if not self.declares("resources", "subscribe"):
                return
            if self.version == MODERN:
                self._subscribing[uri] = answered
                await self._listen({"resourceSubscriptions": [uri]})
                return
            await self._try("resources/subscribe", {"uri": uri})
            answered.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.peer.request_and_forget("resources/unsubscribe", {"uri": uri})
        finally:
            self._subscribing.pop(uri, None)
            answered.set()

    async def _listen(self, notifications: Json) -> None:
        for attempt in count():
            answer = await self._try("subscriptions/listen", {"notifications": notifications})
            if isinstance(answer, ErrorResponse) and answer.code == METHOD_NOT_FOUND:
                return
            await asyncio.sleep(min(1 + attempt, 30))

    def _on_notification(self, method: str, params: Json) -> None:
        if feature := _FEATURE_OF.get(method):
            self._on_stale([feature])
        elif method == RESOURCE_UPDATED and isinstance(params.get("uri"), str):
            self._on_updated(params["uri"])
        elif method == SUBSCRIBED:
            agreed = as_dict(params.get("notifications"))
            for uri in as_list(agreed.get("resourceSubscriptions")):
                if answered := self._subscribing.get(str(uri)):
                    answered.set()
            # A change made just before a subscription began is never announced, so fetch those lists again.
            self._on_stale([feature for feature in FEATURES if agreed.get(f"{feature}ListChanged")])

    # Calls

    async def call(
        self, method: str, params: Json, progress: Progress, elicitor: Elicitor | None, seconds: float | None
    ) -> Json:
        """A request that does work, and may report progress or elicit input. `seconds` is its deadline, if fixed."""
        self.peer.was_called = True
        self._calls.add(call := _OpenCall(elicitor, progress, seconds))
        try:
            async with call.timeout:
                result = await self._request(method, params, call.progress)
                if result.get("resultType") in (None, "complete"):
                    return result
                return await self._supply_input(call, method, params, result)
        except TimeoutError:
            if not call.timeout.expired():
                raise
            detail = f"did not answer within {seconds or SILENCE_SECONDS:g} s, so the call was cancelled"
            raise ServerError(detail, None if seconds else "give it a `call_timeout` if it needs longer") from None
        finally:
            self._calls.remove(call)
            if not self._calls:
                self.peer.stop_answering()

    async def cancel_silent_calls(self) -> None:
        """Enforce `SILENCE_SECONDS` until cancelled. One sweep serves all calls, so that none has to set a timer."""
        while True:
            await asyncio.sleep(SILENCE_SECONDS / 50)
            for call in self._calls:
                if call.timeout.when() is None and time.monotonic() - call.silent_since >= SILENCE_SECONDS:
                    call.timeout.reschedule(0)

    async def _supply_input(self, call: _OpenCall, method: str, params: Json, result: Json) -> Json:
        """Repeat a request with the input that its result asks for, until the result is complete."""
        for _ in range(_MAX_INPUT_ROUNDS):
            if result.get("resultType") != "input_required":
                break
            with call.waiting_for_user():
                supplied = await _input_for(result, call.elicitor)
            try:
                result = await self._request(method, {**params, **supplied}, call.progress)
            except NotSent as error:  # the first round did run, so the call must not be retried
                raise ServerError(error.detail) from None
        if (kind := result.get("resultType")) == "input_required":
            raise ServerError(f"asked for input more than {_MAX_INPUT_ROUNDS} times in one call")
        if kind not in (None, "complete"):
            raise NoReply(f"gave a result of type {kind!r:.60}, which capgraph does not know")
        return result

    async def _on_request(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        if method != ELICIT:
            raise RpcError(METHOD_NOT_FOUND, "Method not found")
        # A legacy elicitation does not say which call it is for. Rather than ask the wrong user, ask nobody.
        elicitors = [call.elicitor for call in self._calls]
        if not elicitors or any(other != elicitors[0] for other in elicitors):
            return DECLINE
        with ExitStack() as stack:
            for call in self._calls:
                stack.enter_context(call.waiting_for_user())
            return await _elicit(params, elicitors[0])

    def _request(self, method: str, params: Json, progress: Progress | None = None) -> Awaitable[Json]:
        if self.version == MODERN or method == "server/discover":
            params = {**params, "_meta": {**params.get("_meta", {}), **_ENVELOPE}}
        return self.peer.request(method, params, progress)

    async def _try(self, method: str, params: Json) -> Json | ServerError:
        try:
            return await self._request(method, params)
        except ServerError as error:
            return error


async def _input_for(result: Json, elicitor: Elicitor | None) -> Json:
    """The parameters to add to a request whose result was `input_required`."""
    responses = {}
    for key, request in as_dict(result.get("inputRequests")).items():
        if (method := as_dict(request).get("method")) != ELICIT:
            raise ServerError(f"asked for {method!s:.60}, which capgraph does not offer")
        responses[key] = await _elicit(as_dict(request.get("params")), elicitor)
    if not responses:
        await asyncio.sleep(0.25)  # the server only wants to be polled
    supplied = {"inputResponses": responses or None, "requestState": result.get("requestState")}
    return {key: value for key, value in supplied.items() if value is not None}


async def _elicit(params: Json, elicitor: Elicitor | None) -> Json:
    """The user's answer, with the schema's defaults for the fields that they left out."""
    answer = await elicitor(params) if elicitor else DECLINE
    fields = as_dict(as_dict(params.get("requestedSchema")).get("properties"))
    defaults = {name: field["default"] for name, field in fields.items() if as_dict(field).get("default") is not None}
    if defaults and answer.get("action") == "accept":
        return {**answer, "content": {**defaults, **as_dict(answer.get("content"))}}
    return answer
