"""What we say to a server, in either generation of the protocol.

The SDK's `ClientSession` is not used: it rejects a whole tool list for one bad definition, waits ten seconds on a
server that ignores `server/discover`, and takes over a second to import.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any

from capgraph.core.ports import Elicitor
from capgraph.core.tools import Json
from capgraph.mcp.faults import MAX_TOOLS, Fault, Refusal, Rejected, Unsent, too_many_tools
from capgraph.mcp.peer import Headers, Peer, Progress
from capgraph.mcp.vocabulary import (
    CAPABILITIES_KEY,
    CLIENT_KEY,
    ELICIT,
    IDENTITY,
    LEGACY,
    LIST_CHANGED,
    METHOD_NOT_FOUND,
    MODERN,
    SUBSCRIBED,
    VERSION_HEADER,
    VERSION_KEY,
    mapping,
)

_CAPABILITIES: Json = {"elicitation": {"form": {}, "url": {}}}
_ENVELOPE = {VERSION_KEY: MODERN, CLIENT_KEY: IDENTITY, CAPABILITIES_KEY: _CAPABILITIES}
_PATIENCE = 0.5
"""Seconds of silence on one kind of greeting before the other kind is tried as well."""
_LAST_PATIENCE = 3.0
_MAX_INPUT_ROUNDS = 10
_MAX_EMPTY_PAGES = 1_000


class Client:
    def __init__(self, on_stale: Callable[[], None]) -> None:
        self.peer = Peer(self._answer, self._notified)
        self.version = ""
        """Empty until the greeting is over."""
        self.introduction: Json = {}
        self._on_stale = on_stale
        self._elicitors: list[Elicitor | None] = []
        """One for each call under way."""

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
            await asyncio.wait([discovery], timeout=_PATIENCE)
            if discovery.done() and self._adopt_modern(discovery.result()):
                return

            # A slow starter reads both greetings together, and its answer to the handshake says which it took.
            handshake = asyncio.create_task(self._initialize())
            greetings.callback(handshake.cancel)
            await asyncio.wait([discovery, handshake], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([handshake], timeout=_PATIENCE)
            if not handshake.done() and self._adopt_modern(discovery.result()):
                return
            await self._conclude(await handshake, discovery)

    async def _conclude(self, handshake: Json | Fault, discovery: Awaitable[Json | Fault] | None) -> None:
        """A server that turns the handshake down may speak only the newer generation."""
        if not isinstance(handshake, Fault):
            self._adopt_legacy(handshake)
            return
        if isinstance(handshake, Rejected):
            with suppress(TimeoutError):  # then its reason for that is all that it has to say
                if self._adopt_modern(await asyncio.wait_for(discovery or self._discover(), _LAST_PATIENCE)):
                    return
        raise handshake

    async def list_tools(self) -> list[Any]:
        """Every definition, unchecked."""
        tools: list[Any] = []
        params: Json = {}
        cursors: set[str] = set()
        while True:
            try:
                page = await self._request("tools/list", params)
            except Refusal as refusal:
                if refusal.code == METHOD_NOT_FOUND and "tools" not in self.capabilities:
                    return []
                raise
            if not isinstance(page.get("tools"), list):
                raise Fault("answered tools/list without a list of tools", "report it to the server's authors")
            tools += page["tools"]
            if len(tools) > MAX_TOOLS:
                raise too_many_tools()
            cursor = page.get("nextCursor")
            is_endless = repr(cursor) in cursors or (not page["tools"] and len(cursors) > _MAX_EMPTY_PAGES)
            if cursor is None or is_endless:
                return tools
            cursors.add(repr(cursor))
            params = {"cursor": cursor}

    async def listen(self) -> None:
        """Keep a subscription to list changes open. A server of the older generation sends them unasked."""
        if self.version != MODERN or not mapping(self.capabilities.get("tools")).get("listChanged"):
            return
        for attempt in count():
            try:
                await self._request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
            except Fault as fault:
                if isinstance(fault, Refusal) and fault.code == METHOD_NOT_FOUND:
                    return
            await asyncio.sleep(min(1 + attempt, 30))

    async def call(
        self, name: str, arguments: Json, headers: Headers, progress: Progress, elicitor: Elicitor | None
    ) -> Json:
        self.peer.worked = True
        self._elicitors.append(elicitor)
        try:
            params = {"name": name, "arguments": arguments}
            result = await self._request("tools/call", params, headers, progress)
            rounds = 0
            while result.get("resultType") == "input_required":
                if (rounds := rounds + 1) > _MAX_INPUT_ROUNDS:
                    raise Fault(f"asked for input more than {_MAX_INPUT_ROUNDS} times in one call")
                supplied = await _supply(result, elicitor)
                try:
                    result = await self._request("tools/call", {**params, **supplied}, headers, progress)
                except Unsent as fault:  # the first round did leave
                    raise Fault(fault.detail) from None
            return result
        finally:
            self._elicitors.remove(elicitor)
            if not self._elicitors:
                self.peer.stop_answering()

    async def _request(
        self, method: str, params: Json, headers: Headers | None = None, progress: Progress | None = None
    ) -> Json:
        if self.version == MODERN or method == "server/discover":
            params = {**params, "_meta": _ENVELOPE}
            headers = {VERSION_HEADER: MODERN, "mcp-method": method, **(headers or {})}
        else:
            headers = {VERSION_HEADER: self.version} if self.version else {}
        return await self.peer.request(method, params, headers, progress)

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

    def _notified(self, method: str) -> None:
        # A change made just before a subscription began is never announced, so its start counts as one.
        if method in (LIST_CHANGED, SUBSCRIBED):
            self._on_stale()

    async def _answer(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        if method != ELICIT:
            raise Refusal(METHOD_NOT_FOUND, "Method not found")
        # The request does not say which call it is for. Rather than ask the wrong person, ask nobody.
        elicitor = next(iter(self._elicitors), None)
        return await _elicit(params, elicitor if all(other == elicitor for other in self._elicitors) else None)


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
