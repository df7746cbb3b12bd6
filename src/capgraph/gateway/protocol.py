"""The methods of MCP, for both generations and any transport."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.tools import SEARCH_TOOL, Json
from capgraph.gateway.calls import Call, answer_topic
from capgraph.gateway.client import Client, ClientAbilities
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.rounds import Round
from capgraph.gateway.rpc import Message, RpcError, Send, notification
from capgraph.mcp.vocabulary import (
    CANCELLED,
    CAPABILITIES_KEY,
    IDENTITY,
    INTERNAL_ERROR,
    LEGACY,
    METHOD_NOT_FOUND,
    MODERN,
    RESERVED,
    SUBSCRIBED,
    list_changed,
    mapping,
)

_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
_INSTRUCTIONS = (
    "This server stands in front of several others, whose tools are named SERVER__TOOL. Most of them may be missing "
    f"from your list: the description of {SEARCH_TOOL} names those, and {SEARCH_TOOL} loads them. Search before you "
    "conclude that there is no tool for a job."
)


class Exchange:
    """One request. `send` takes what goes to the client before the reply, and is None if nothing can."""

    def __init__(self, gateway: Gateway, client: Client, request: Message, send: Send | None) -> None:
        self._gateway, self._client, self._request = gateway, client, request
        self._send: Send = send or (lambda message: None)
        self._can_send = send is not None

    def start(self) -> asyncio.Task[Json]:
        """The task gives the reply. It is cancelled if the client says so, or leaves."""
        task = asyncio.create_task(self._reply())
        client, store = self._client, self._gateway.store
        topic = _cancel_topic(client, self._request.id)

        def cancel(news: Json) -> None:
            task.cancel()

        def ended(task: asyncio.Task[Json]) -> None:
            client.requests.discard(task)
            store.unlisten(topic)

        if client.has_session:  # without one, ids are not unique
            store.listen(topic, cancel)
        client.requests.add(task)
        task.add_done_callback(ended)
        return task

    async def _reply(self) -> Json:
        request = self._request
        try:
            result = await self._result()
        except RpcError as error:
            return error.reply(request.id)
        except CapgraphError as error:
            return RpcError(INTERNAL_ERROR, str(error)).reply(request.id)
        except Exception as error:
            self._gateway.tell(Diagnostic("error", f"{request.method} failed: {type(error).__name__}: {error}"))
            return RpcError(INTERNAL_ERROR, "Internal error").reply(request.id)
        return {"jsonrpc": "2.0", "id": request.id, "result": result}

    async def _result(self) -> Json:
        request, modern = self._request, self._request.modern
        if modern:
            request.check_envelope()
        method = (_MODERN if modern else _LEGACY).get(request.method or "")
        if method is None:
            raise RpcError(METHOD_NOT_FOUND, "Method not found: this gateway offers tools only")
        result = await method(self)
        return {"resultType": "complete", **result} if modern else result

    def _introduction(self) -> Json:
        defers = self._gateway.runtime.config.search.mode != "off"
        return {"capabilities": {"tools": {"listChanged": True}}} | ({"instructions": _INSTRUCTIONS} if defers else {})

    async def _ready(self) -> None:
        await self._gateway.connected.wait()
        await self._client.ready()
        await self._gateway.watch.current()

    async def initialize(self) -> Json:
        params = self._request.params
        modes = mapping(params.get("capabilities")).get("elicitation")
        kept: Json = {mode: {} for mode in ("form", "url") if mode in mapping(modes)}
        version = params["protocolVersion"] if params.get("protocolVersion") in LEGACY else LEGACY[-1]
        await self._client.greeted(ClientAbilities(version, {"elicitation": kept} if isinstance(modes, dict) else {}))
        return {"protocolVersion": version, "serverInfo": IDENTITY, **self._introduction()}

    async def discover(self) -> Json:
        identity = {f"{RESERVED}serverInfo": IDENTITY}
        return {"supportedVersions": [MODERN], "_meta": identity, **self._introduction(), **_UNCACHED}

    async def ping(self) -> Json:
        return {}

    async def list_tools(self) -> Json:
        await self._ready()
        return {"tools": self._client.listing(), **(_UNCACHED if self._request.modern else {})}

    async def call(self) -> Json:
        await self._ready()
        abilities = self._client.abilities if self._can_send else ClientAbilities(self._client.abilities.version)
        return await Call(self._gateway, self._client, self._request, self._send, abilities).run()

    async def call_in_rounds(self) -> Json:
        await self._ready()
        abilities = ClientAbilities(MODERN, self._request.meta[CAPABILITIES_KEY])
        return await Round(self._gateway, self._client, self._request, self._send, abilities).play()

    async def listen(self) -> Json:
        wanted = mapping(self._request.params.get("notifications")).get("toolsListChanged") is True
        stamp = {"_meta": {f"{RESERVED}subscriptionId": self._request.id}}
        honoured = {"notifications": {"toolsListChanged": True} if wanted else {}}
        self._send(notification(SUBSCRIBED, honoured | stamp))
        if wanted:
            await stream_changes(self._gateway, self._client, self._send, stamp)
        return stamp


async def stream_changes(gateway: Gateway, client: Client, send: Send, params: Json) -> None:
    """Pass on list changes until the gateway begins to close."""
    stream = partial(send, notification(list_changed("tools"), params))
    client.streams.append(stream)
    try:
        await gateway.connected.wait()
        await client.ready()
        client.announce()  # what changed between its last listing and now
        await gateway.closing.wait()
    finally:
        client.streams.remove(stream)


_Method = Callable[[Exchange], Awaitable[Json]]
_LEGACY: dict[str, _Method] = {
    "initialize": Exchange.initialize,
    "ping": Exchange.ping,
    "tools/list": Exchange.list_tools,
    "tools/call": Exchange.call,
}
_MODERN: dict[str, _Method] = {
    "server/discover": Exchange.discover,
    "subscriptions/listen": Exchange.listen,
    "tools/list": Exchange.list_tools,
    "tools/call": Exchange.call_in_rounds,
}


def take_note(gateway: Gateway, client: Client, message: Message) -> None:
    """A notification, or the answer to a question. The call that it is for may be on another replica."""
    if message.method is None:
        gateway.store.tell(answer_topic(client, message.id), message.params)
    elif message.method == CANCELLED:
        gateway.store.tell(_cancel_topic(client, message.params.get("requestId")), {})


def _cancel_topic(client: Client, id: object) -> str:
    return f"{client.key}:cancel:{id!r}"
