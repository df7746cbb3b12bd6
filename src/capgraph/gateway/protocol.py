"""The methods of MCP, for both generations and any transport."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.tools import SEARCH_TOOL, ItemKind, Json
from capgraph.gateway.access import Grant
from capgraph.gateway.calls import ClientCall, answer_topic
from capgraph.gateway.client import Client, ClientState
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.items import MAX_SUBSCRIPTIONS, VARIABLE, ChangeStream, ItemRef, Items, subscribable
from capgraph.gateway.results import upstream_error
from capgraph.gateway.rounds import Round
from capgraph.gateway.rpc import Message, RpcError, Send, not_found, notification, program_in
from capgraph.mcp.faults import Fault
from capgraph.mcp.protocol import (
    CANCELLED,
    CAPABILITIES_KEY,
    CLIENT_KEY,
    FEATURES,
    IDENTITY,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ITEM_LISTS,
    LEGACY,
    METHOD_NOT_FOUND,
    MODERN,
    RESERVED,
    SUBSCRIBED,
    SUBSCRIPTION_KEY,
    forwardable,
    mapping,
)

_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
"""An edit to the policy binds the next request, so no answer may be reused."""
_CAPABILITIES = {
    "tools": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "prompts": {"listChanged": True},
    "completions": {},
}
_INSTRUCTIONS = (
    "This server stands in front of several others, whose tools are named SERVER__TOOL. Most of them may be missing "
    f"from your list: the description of {SEARCH_TOOL} names those, and {SEARCH_TOOL} loads them. Search before you "
    "conclude that there is no tool for a job."
)
_MOST_COMPLETIONS = 100


class Exchange:
    """One request. `send` takes what goes to the client before the reply, and is None if nothing can."""

    def __init__(
        self,
        gateway: Gateway,
        client: Client,
        grant: Grant,
        request: Message,
        send: Send | None,
        arrived: float = math.inf,
    ) -> None:
        self._gateway, self._client, self._grant, self._request = gateway, client, grant, request
        self._send: Send = send or (lambda message: None)
        self._can_send = send is not None
        self._modern, self._arrived = request.modern, arrived
        self._topic = _cancel_topic(client, request.id) if client.has_session else None
        """Where a cancellation of it would come. Without a session, ids are not unique."""

    def start(self) -> asyncio.Task[Json]:
        """The task gives the reply. It is cancelled if the client says so, or leaves."""
        task = asyncio.create_task(self._reply())
        self._track(task)
        task.add_done_callback(self._untrack)
        return task

    async def run(self) -> Json | None:
        """The same in the caller's own task, which is cheaper. None if it was cancelled."""
        task = asyncio.current_task()
        assert task
        self._track(task)
        try:
            return await self._reply()
        except asyncio.CancelledError:
            return None
        finally:
            self._untrack(task)

    def _track(self, task: asyncio.Task[Any]) -> None:
        self._client.requests.add(task)
        if self._topic:
            self._gateway.bus.listen(self._topic, lambda _: task.cancel())

    def _untrack(self, task: asyncio.Task[Any]) -> None:
        self._client.requests.discard(task)
        if self._topic:
            self._gateway.bus.unlisten(self._topic)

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
        request, client = self._request, self._client
        if self._modern:
            request.check_envelope()
            if client.state.program is None and (program := program_in(request.meta.get(CLIENT_KEY))):
                client.adopt(replace(client.state, program=program))
        method = (_MODERN if self._modern else _LEGACY).get(request.method or "")
        if method is None:
            raise RpcError(METHOD_NOT_FOUND, "Method not found")
        result = await method(self)
        if not self._modern or "resultType" in result:
            return result
        return {"resultType": "complete", **result, **(_UNCACHED if request.method in _CACHEABLE else {})}

    @property
    def _version(self) -> str:
        return MODERN if self._modern else self._client.state.version

    def _introduction(self) -> Json:
        defers = self._client.agent.context.environment.search.mode != "off"
        return {"capabilities": _CAPABILITIES} | ({"instructions": _INSTRUCTIONS} if defers else {})

    async def _ready(self, tool: object = None) -> None:
        """Wait for the servers. A call of a tool that is there already does not wait for others that are slow."""
        gateway, client, since = self._gateway, self._client, self._arrived
        if not client.is_ready or client.agent.definition.required_servers:
            await client.ready()
            since = math.inf
        if (client.person or not gateway.connected.is_set()) and not (isinstance(tool, str) and client.agent.has(tool)):
            await gateway.connected.wait()
            if client.person:
                await client.person.pool.ready()
            since = math.inf
        await gateway.reloader.current(since)

    async def _fresh(self, feature: str) -> None:
        """Before a listing, reopen what was closed for being idle, and fetch the lists that have expired."""
        client = self._client
        if client.person:
            client.person.pool.start()
        await self._ready()
        for pool in client.agent.pools:
            await pool.refreshed([feature])

    async def initialize(self) -> Json:
        params = self._request.params
        modes = mapping(params.get("capabilities")).get("elicitation")
        kept: Json = {mode: {} for mode in ("form", "url") if mode in mapping(modes)}
        version = params["protocolVersion"] if params.get("protocolVersion") in LEGACY else LEGACY[-1]
        capabilities = {"elicitation": kept} if isinstance(modes, dict) else {}
        program = program_in(params.get("clientInfo"))
        await self._client.save(
            lambda state: replace(state, version=version, capabilities=capabilities, program=program)
        )
        return {"protocolVersion": version, "serverInfo": IDENTITY, **self._introduction()}

    async def discover(self) -> Json:
        return {"supportedVersions": [MODERN], "_meta": {f"{RESERVED}serverInfo": IDENTITY}, **self._introduction()}

    async def ping(self) -> Json:
        return {}

    async def list_tools(self) -> Json:
        await self._fresh("tools")
        tools, digest = self._client.tools()
        self._client.told.setdefault("tools", digest)
        return {"tools": tools}

    async def list_items(self, kind: ItemKind) -> Json:
        listed, client = ITEM_LISTS[kind], self._client
        await self._fresh(listed.feature)
        items = Items.of(client)
        if listed.feature not in client.told:
            client.told[listed.feature] = await items.digest(listed.feature)
            client.announce()  # the list may have changed while it was judged
        return {listed.key: await items.entries(kind)}

    async def call(self) -> Json:
        request = self._request
        await self._client.arriving.acquire()  # `async with` would cost two more coroutines
        try:
            await self._ready(request.params.get("name") if request.method == "tools/call" else None)
        finally:
            self._client.arriving.release()
        parties = self._gateway, self._client, self._grant, request, self._send, self._version
        if self._modern:
            return await Round(*parties, request.meta[CAPABILITIES_KEY]).play()
        return await ClientCall(*parties, self._client.state.capabilities if self._can_send else {}).run()

    async def complete(self) -> Json:
        """It comes with every keystroke and cannot ask, so only what a rule allows is completed."""
        await self._ready()
        params, items = self._request.params, Items.of(self._client)
        reference = mapping(params.get("ref"))
        kind: ItemKind = "prompt" if reference.get("type") == "ref/prompt" else "template"
        field = "name" if kind == "prompt" else "uri"
        name = str(reference.get(field))
        target = items.find(kind, name, {}) or (items.find("resource", name, {}) if kind == "template" else None)
        if target is None or (verdict := items.verdict(target)) == "deny":
            raise RpcError(INVALID_PARAMS, f"There is no {kind} {name[:200]}")
        server = self._client.agent.server(target.server)
        if (
            verdict != "allow"
            or server is None
            or not (server.status.recorded or "completions" in server.status.offers)
        ):
            return {"completion": {"values": []}}
        forwarded = {**params, "ref": {**reference, field: target.name}, "_meta": forwardable(self._request.meta)}
        try:
            with self._gateway.place_at(target.server, self._client):
                said = await server.request("completion/complete", forwarded, lambda *progress: None, None)
        except Fault as fault:
            raise upstream_error(target.server, fault, self._version) from None
        completion = mapping(said.get("completion"))
        values = (
            [each for each in given if isinstance(each, str)]
            if isinstance(given := completion.get("values"), list)
            else []
        )
        kept = [each for each in values if kind == "prompt" or items.verdict(_expanded(target, params, each)) != "deny"]
        more = {"hasMore": True} if completion.get("hasMore") is True or len(kept) > _MOST_COMPLETIONS else {}
        return {"completion": {"values": kept[:_MOST_COMPLETIONS], **more}}  # `total` would count what is denied

    async def subscribe(self) -> Json:
        await self._ready()
        uri, client = self._request.params.get("uri"), self._client
        if not isinstance(uri, str) or not subscribable(client, uri):
            raise not_found("resource", str(uri), self._version)
        if len(client.state.subscriptions) >= MAX_SUBSCRIPTIONS and uri not in client.state.subscriptions:
            raise RpcError(INVALID_PARAMS, f"A client may have {MAX_SUBSCRIPTIONS} subscriptions at most")
        return await self._resubscribe(lambda uris: dict.fromkeys((*uris, uri)))

    async def unsubscribe(self) -> Json:
        return await self._resubscribe(lambda uris: (uri for uri in uris if uri != self._request.params.get("uri")))

    async def _resubscribe(self, change: Callable[[tuple[str, ...]], Iterable[str]]) -> Json:
        """The session's stream follows its state, on whichever replica it is."""

        def changed(state: ClientState) -> ClientState:
            return replace(state, subscriptions=tuple(change(state.subscriptions)))

        await self._client.save(changed)
        self._gateway.bus.send_to_others(self._client.topic, {})
        await asyncio.gather(*(stream.subscribe() for stream in self._client.streams))
        return {}

    async def listen(self) -> Json:
        asked, client = mapping(self._request.params.get("notifications")), self._client
        features = [feature for feature in FEATURES if asked.get(f"{feature}ListChanged") is True]
        agreed: Json = {f"{feature}ListChanged": True for feature in features}
        uris: list[str] = []
        if isinstance(wanted := asked.get("resourceSubscriptions"), list):
            await self._ready()
            uris = agreed["resourceSubscriptions"] = [
                uri for uri in wanted[:MAX_SUBSCRIPTIONS] if subscribable(client, uri)
            ]
        stamp = {"_meta": {SUBSCRIPTION_KEY: self._request.id}}
        acknowledgment = notification(SUBSCRIBED, {"notifications": agreed, **stamp})
        if features or uris:
            await _until_closing(
                self._gateway, ChangeStream(client, self._send, features, lambda: uris, stamp, acknowledgment)
            )
        else:
            self._send(acknowledgment)
        return stamp


def _expanded(template: ItemRef, params: Json, value: str) -> ItemRef:
    """The resource that a completed value leads to, as far as the template's other variables are known."""
    known = {
        **mapping(mapping(params.get("context")).get("arguments")),
        str(mapping(params.get("argument")).get("name")): value,
    }
    uri = VARIABLE.sub(lambda found: quote(str(known.get(found[0].strip("{}+#./;?&*"), "x")), "/"), template.name)
    return ItemRef("resource", template.server, uri)


async def stream_session(gateway: Gateway, client: Client, send: Send) -> None:
    """Up to 2025-11-25, a client is told of every list, and of the resources in its session's state."""
    await _until_closing(gateway, ChangeStream(client, send, FEATURES, lambda: client.state.subscriptions, {}))


async def _until_closing(gateway: Gateway, stream: ChangeStream) -> None:
    tasks = asyncio.create_task(stream.run(gateway.connected)), asyncio.create_task(gateway.closing.wait())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


_Method = Callable[[Exchange], Awaitable[Json]]
_LISTS: dict[str, _Method] = {
    "tools/list": Exchange.list_tools,
    **{listed.method: partial(Exchange.list_items, kind=kind) for kind, listed in ITEM_LISTS.items()},
}
_BOTH: dict[str, _Method] = {
    **_LISTS,
    **dict.fromkeys(("tools/call", "resources/read", "prompts/get"), Exchange.call),
    "completion/complete": Exchange.complete,
}
_LEGACY: dict[str, _Method] = {
    **_BOTH,
    "initialize": Exchange.initialize,
    "ping": Exchange.ping,
    "resources/subscribe": Exchange.subscribe,
    "resources/unsubscribe": Exchange.unsubscribe,
}
_MODERN: dict[str, _Method] = {**_BOTH, "server/discover": Exchange.discover, "subscriptions/listen": Exchange.listen}
_CACHEABLE = {*_LISTS, "server/discover", "resources/read"}


def deliver(gateway: Gateway, client: Client, message: Message) -> None:
    """A notification, or the answer to a question. The call that it is for may be on another replica."""
    if message.method is None:
        gateway.bus.send(answer_topic(client, message.id), message.params)
    elif message.method == CANCELLED:
        gateway.bus.send(_cancel_topic(client, message.params.get("requestId")), {})


def _cancel_topic(client: Client, id: object) -> str:
    return f"{client.key}:cancel:{id!r}"
