"""What we say to a server, in either generation of the protocol.

The SDK's `ClientSession` is not used: it rejects a whole tool list for one bad definition, waits ten seconds on a
server that ignores `server/discover`, and takes over a second to import.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context
from itertools import count
from typing import Any

from capgraph.core.ports import Elicitor
from capgraph.core.tools import Json
from capgraph.mcp.faults import (
    MAX_ITEMS,
    MAX_TOOLS,
    Fault,
    Refusal,
    ServerRejected,
    Unanswered,
    Unsent,
    too_many_tools,
)
from capgraph.mcp.peer import Headers, Progress, RpcPeer
from capgraph.mcp.protocol import (
    CAPABILITIES_KEY,
    CLIENT_KEY,
    ELICIT,
    FEATURES,
    IDENTITY,
    LEGACY,
    METHOD_NOT_FOUND,
    MODERN,
    RESOURCE_UPDATED,
    SUBSCRIBED,
    TOOL_LIST,
    VERSION_HEADER,
    VERSION_KEY,
    ListMethod,
    list_changed,
    mapping,
)

SILENCE_SECONDS = 300.0
"""The deadline of a call whose server has no `call_timeout`. Progress restarts it, and a question pauses it."""

_CAPABILITIES: Json = {"elicitation": {"form": {}, "url": {}}}
_ENVELOPE = {VERSION_KEY: MODERN, CLIENT_KEY: IDENTITY, CAPABILITIES_KEY: _CAPABILITIES}
GREETING_SECONDS = 0.5
"""Seconds of silence on one kind of greeting before the other kind is tried as well."""
LAST_GREETING_SECONDS = 3.0
"""For the newer greeting, once the older one has been refused."""
_MAX_INPUT_ROUNDS = 10
_MAX_EMPTY_PAGES = 1_000
_FEATURE_OF = {list_changed(feature): feature for feature in FEATURES}


class _OpenCall:
    """One call under way: who answers its questions, and when it runs out of time."""

    def __init__(self, elicitor: Elicitor | None, progress: Progress, seconds: float | None) -> None:
        self.elicitor, self.timeout = elicitor, asyncio.timeout(None)
        self.expires = time.monotonic() + (seconds or SILENCE_SECONDS)
        self._progress, self._is_fixed = progress, seconds is not None

    def progress(self, message: str | None, done: float | None, total: float | None) -> None:
        if not self._is_fixed:
            self.expires = max(self.expires, time.monotonic() + SILENCE_SECONDS)
        self._progress(message, done, total)

    @contextmanager
    def waiting_for_person(self) -> Iterator[None]:
        self.expires = self.expires if self._is_fixed else math.inf
        try:
            yield
        finally:
            self.expires = self.expires if self._is_fixed else time.monotonic() + SILENCE_SECONDS


class ServerSession:
    def __init__(self, on_stale: Callable[[Sequence[str]], None], on_updated: Callable[[str], None]) -> None:
        """`on_stale` gets the features whose lists have changed, and `on_updated` the URI of a changed resource."""
        self.peer = RpcPeer(self._answer, self._notified)
        self.version = ""
        """Empty until the greeting is over."""
        self.introduction: Json = {}
        self.expiry: dict[ListMethod, float] = {}
        """When each list stops being fresh by its `ttlMs`, on the monotonic clock."""
        self._on_stale, self._on_updated = on_stale, on_updated
        self._calls: set[_OpenCall] = set()
        self._watchdog: asyncio.TimerHandle | None = None
        self._subscribing: dict[str, asyncio.Event] = {}
        self.peer.closed.add_done_callback(lambda _: self._stop_watching(), context=Context())

    @property
    def capabilities(self) -> Json:
        return mapping(self.introduction.get("capabilities"))

    async def greet(self, *, probe: bool) -> None:
        """Agree on a version. With `probe`, the newer greeting goes first. Raises `Fault`."""
        if not probe:
            await self._conclude(await self._initialize(), None)
            return
        with ExitStack() as greetings:
            discovery = asyncio.create_task(self._discover())
            greetings.callback(discovery.cancel)
            await asyncio.wait([discovery], timeout=GREETING_SECONDS)
            if discovery.done() and self._adopt_modern(discovery.result()):
                return

            # A slow starter reads both greetings together, and its answer to the handshake says which it took.
            handshake = asyncio.create_task(self._initialize())
            greetings.callback(handshake.cancel)
            await asyncio.wait([discovery, handshake], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([handshake], timeout=GREETING_SECONDS)
            if not handshake.done() and self._adopt_modern(discovery.result()):
                return
            await self._conclude(await handshake, discovery)

    async def _conclude(self, handshake: Json | Fault, discovery: Awaitable[Json | Fault] | None) -> None:
        """A server that turns the handshake down may speak only the newer generation."""
        if not isinstance(handshake, Fault):
            self._adopt_legacy(handshake)
            return
        if isinstance(handshake, ServerRejected):
            with suppress(TimeoutError):  # then its reason for that is all that it has to say
                if self._adopt_modern(await asyncio.wait_for(discovery or self._discover(), LAST_GREETING_SECONDS)):
                    return
        raise handshake

    def declares(self, feature: str, option: str | None = None) -> bool:
        declared = self.capabilities.get(feature)
        return declared is not None if option is None else bool(mapping(declared).get(option))

    async def fetch(self, wanted: ListMethod) -> list[Any]:
        """Every entry of a list, unchecked."""
        entries: list[Any] = []
        params: Json = {}
        cursors: set[str] = set()
        expiry = math.inf
        while True:
            try:
                page = await self._request(wanted.method, params)
            except Refusal as refusal:
                if refusal.code == METHOD_NOT_FOUND and not (wanted is TOOL_LIST and self.declares("tools")):
                    return []
                raise
            if not isinstance(page.get(wanted.key), list):
                detail = f"answered {wanted.method} without a list of {wanted.key}"
                raise Fault(detail, "report it to the server's authors")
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
        """Without a positive `ttlMs`, a list is fresh only for as long as the server would announce a change."""
        if isinstance(ttl := page.get("ttlMs"), int | float) and ttl > 0:
            return min(ttl, 2**53) / 1e3
        is_old_tool_list = self.version != MODERN and feature == "tools"
        return math.inf if is_old_tool_list or self.declares(feature, "listChanged") else 0

    async def follow_lists(self) -> None:
        """Keep a subscription to list changes open. A server of the older generation sends them unasked."""
        wanted = {f"{feature}ListChanged": True for feature in FEATURES if self.declares(feature, "listChanged")}
        if wanted and self.version == MODERN:
            await self._listen(wanted)

    async def follow_resource(self, uri: str, begun: asyncio.Event) -> None:
        """Stay subscribed to a resource until cancelled. `begun` is set once the server has agreed, or refused."""
        try:
            if not self.declares("resources", "subscribe"):
                return
            if self.version == MODERN:
                self._subscribing[uri] = begun
                await self._listen({"resourceSubscriptions": [uri]})
                return
            await self._attempt("resources/subscribe", {"uri": uri})
            begun.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.peer.request_and_forget("resources/unsubscribe", {"uri": uri}, {VERSION_HEADER: self.version})
        finally:
            self._subscribing.pop(uri, None)
            begun.set()

    async def _listen(self, notifications: Json) -> None:
        for attempt in count():
            answer = await self._attempt("subscriptions/listen", {"notifications": notifications})
            if isinstance(answer, Refusal) and answer.code == METHOD_NOT_FOUND:
                return
            await asyncio.sleep(min(1 + attempt, 30))

    async def call(
        self,
        method: str,
        params: Json,
        headers: Headers,
        progress: Progress,
        elicitor: Elicitor | None,
        seconds: float | None,
    ) -> Json:
        """A request that does work: it may report progress and ask questions. `seconds` is its deadline, if fixed."""
        self.peer.was_called = True
        self._calls.add(call := _OpenCall(elicitor, progress, seconds))
        try:
            async with call.timeout:
                if not self._watchdog:
                    self._watch(seconds or SILENCE_SECONDS)
                return await self._rounds(call, method, params, headers)
        except TimeoutError:
            if not call.timeout.expired():
                raise
            detail = f"did not answer within {seconds or SILENCE_SECONDS:g} s, so the call was cancelled"
            raise Fault(detail, None if seconds else "give it a `call_timeout` if it needs longer") from None
        finally:
            self._calls.remove(call)
            if not self._calls:
                self.peer.stop_answering()
                self._stop_watching()

    def _stop_watching(self) -> None:
        """Drop the timer of a closed session. It would keep the session, and the calls that failed in it, in memory."""
        if self._watchdog and self.peer.closed.done() and not self._calls:
            self._watchdog.cancel()
            self._watchdog = None

    def _watch(self, longest: float) -> None:
        """End the calls that are out of time. One timer serves them all, since every call gets the same time."""
        now, self._watchdog = time.monotonic(), None
        for call in self._calls:
            if call.expires <= now and call.timeout.when() is None:
                call.timeout.reschedule(0)
        if self._calls:
            wait = min(longest, *(call.expires - now for call in self._calls))
            self._watchdog = asyncio.get_running_loop().call_later(
                max(wait, 0.01), self._watch, longest, context=Context()
            )

    async def _rounds(self, call: _OpenCall, method: str, params: Json, headers: Headers) -> Json:
        result = await self._request(method, params, headers, call.progress)
        for _ in range(_MAX_INPUT_ROUNDS):
            if result.get("resultType") != "input_required":
                break
            with call.waiting_for_person():
                supplied = await _supply(result, call.elicitor)
            try:
                result = await self._request(method, {**params, **supplied}, headers, call.progress)
            except Unsent as fault:  # the first round did run
                raise Fault(fault.detail) from None
        if (kind := result.get("resultType")) == "input_required":
            raise Fault(f"asked for input more than {_MAX_INPUT_ROUNDS} times in one call")
        if kind not in (None, "complete"):
            raise Unanswered(f"gave a result of type {kind!r:.60}, which capgraph does not know")
        return result

    def _request(
        self, method: str, params: Json, headers: Headers | None = None, progress: Progress | None = None
    ) -> Awaitable[Json]:
        if self.version == MODERN or method == "server/discover":
            params = {**params, "_meta": {**params.get("_meta", {}), **_ENVELOPE}}
            headers = {VERSION_HEADER: MODERN, "mcp-method": method, **(headers or {})}
        else:
            headers = {VERSION_HEADER: self.version} if self.version else {}
        return self.peer.request(method, params, headers, progress)

    async def _discover(self) -> Json | Fault:
        return await self._attempt("server/discover", {})

    async def _initialize(self) -> Json | Fault:
        offer = {"protocolVersion": LEGACY[-1], "capabilities": _CAPABILITIES, "clientInfo": IDENTITY}
        return await self._attempt("initialize", offer)

    async def _attempt(self, method: str, params: Json) -> Json | Fault:
        try:
            return await self._request(method, params)
        except Fault as fault:
            return fault

    def _adopt_modern(self, answer: Json | Fault) -> bool:
        if isinstance(answer, Fault):
            return False
        if isinstance(versions := answer.get("supportedVersions"), list) and MODERN in versions:
            self.version, self.introduction = MODERN, answer
        return self.version == MODERN

    def _adopt_legacy(self, answer: Json) -> None:
        version = answer.get("protocolVersion")
        if version not in LEGACY:
            remedy = f"capgraph knows handshakes from {LEGACY[0]} to {LEGACY[-1]}, so update either of them"
            raise Fault(f"answered the handshake with protocol version {version!r:.40}", remedy)
        self.version, self.introduction = version, answer
        self.peer.notify("notifications/initialized", {}, {VERSION_HEADER: version})

    def _notified(self, method: str, params: Json) -> None:
        if feature := _FEATURE_OF.get(method):
            self._on_stale([feature])
        elif method == RESOURCE_UPDATED and isinstance(params.get("uri"), str):
            self._on_updated(params["uri"])
        elif method == SUBSCRIBED:
            agreed = mapping(params.get("notifications"))
            for uri in uris if isinstance(uris := agreed.get("resourceSubscriptions"), list) else ():
                if begun := self._subscribing.get(str(uri)):
                    begun.set()
            # A change made just before a subscription began is never announced, so its start counts as one.
            self._on_stale([feature for feature in FEATURES if agreed.get(f"{feature}ListChanged")])

    async def _answer(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        if method != ELICIT:
            raise Refusal(METHOD_NOT_FOUND, "Method not found")
        # The request does not say which call it is for. Rather than ask the wrong person, ask nobody.
        elicitors = [call.elicitor for call in self._calls]
        if not elicitors or any(other != elicitors[0] for other in elicitors):
            return await _elicit(params, None)
        with ExitStack() as stack:
            for call in self._calls:
                stack.enter_context(call.waiting_for_person())
            return await _elicit(params, elicitors[0])


async def _supply(result: Json, elicitor: Elicitor | None) -> Json:
    """What a call must carry in its next round."""
    responses = {}
    for key, request in mapping(result.get("inputRequests")).items():
        if (method := mapping(request).get("method")) != ELICIT:
            raise Fault(f"asked for {method!s:.60}, which capgraph does not offer")
        responses[key] = await _elicit(mapping(request.get("params")), elicitor)
    if not responses:
        await asyncio.sleep(0.25)  # it only wants to be asked again
    supplied = {"inputResponses": responses or None, "requestState": result.get("requestState")}
    return {key: value for key, value in supplied.items() if value is not None}


async def _elicit(params: Json, elicitor: Elicitor | None) -> Json:
    if elicitor is None:
        return {"action": "decline"}
    answer = await elicitor(params)
    fields = mapping(mapping(params.get("requestedSchema")).get("properties"))
    defaults = {name: field["default"] for name, field in fields.items() if mapping(field).get("default") is not None}
    if defaults and answer.get("action") == "accept":
        return {**answer, "content": {**defaults, **mapping(answer.get("content"))}}
    return answer
