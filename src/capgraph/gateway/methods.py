"""The methods of MCP, legacy and modern, for any transport. A transport calls `answer` or `deliver`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.json_values import as_dict, as_list
from capgraph.core.tools import SEARCH_TOOL, ItemKind, Json
from capgraph.gateway import subscriptions
from capgraph.gateway.calls import ClientCall, ClientRequest
from capgraph.gateway.client import Client
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.input_required import RoundTripCall
from capgraph.gateway.messages import ClientMessage, client_name, upstream_error
from capgraph.gateway.resources import ItemView
from capgraph.mcp.errors import ServerError
from capgraph.mcp.jsonrpc import RpcError, response
from capgraph.mcp.protocol import (
    CANCELLED,
    CLIENT_KEY,
    IDENTITY,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ITEM_LISTS,
    LEGACY,
    METHOD_NOT_FOUND,
    MODERN,
    NAMED_BY,
    RESERVED,
    forwardable,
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
_MAX_COMPLETIONS = 100


async def answer(request: ClientRequest) -> Json | None:
    """The response to a request. None if the current task is cancelled, by the client or by its leaving."""
    gateway, client, message = request.gateway, request.client, request.message
    task = asyncio.current_task()
    assert task
    client.requests.add(task)
    if topic := client.has_session and client.topic("cancel", message.id):  # without a session, ids are not unique
        gateway.pubsub.subscribe(topic, lambda _: task.cancel())
    try:
        method = _modern if message.is_modern else _LEGACY.get(message.method, _unknown)
        return response(message.id, await method(request))
    except asyncio.CancelledError:
        return None
    except RpcError as error:
        return error.response(message.id)
    except CapgraphError as error:
        return RpcError(INTERNAL_ERROR, str(error)).response(message.id)
    except Exception as error:
        gateway.report(Diagnostic("error", f"{message.method} failed: {type(error).__name__}: {error}"))
        return RpcError(INTERNAL_ERROR, "Internal error").response(message.id)
    finally:
        client.requests.discard(task)
        if topic:
            gateway.pubsub.unsubscribe(topic)


def deliver(gateway: Gateway, client: Client, message: ClientMessage) -> None:
    """Hand a cancellation, or the answer to an elicitation, to its call, which may be on another replica."""
    if message.method is None:
        gateway.pubsub.publish(client.topic("answer", message.id), message.params)
    elif message.method == CANCELLED:
        gateway.pubsub.publish(client.topic("cancel", message.params.get("requestId")), {})


async def _modern(request: ClientRequest) -> Json:
    message, client = request.message, request.client
    message.check_envelope()
    if client.state.program is None and (program := client_name(message.meta.get(CLIENT_KEY))):
        client.adopt(replace(client.state, program=program))
    result = await _MODERN.get(message.method, _unknown)(request)
    if "resultType" in result:
        return result
    return {"resultType": "complete", **result, **(_UNCACHED if message.method in _CACHEABLE else {})}


async def _unknown(request: ClientRequest) -> Json:
    raise RpcError(METHOD_NOT_FOUND, "Method not found")


# Lifecycle


async def _initialize(request: ClientRequest) -> Json:
    params = request.message.params
    version = params["protocolVersion"] if params.get("protocolVersion") in LEGACY else LEGACY[-1]
    capabilities: Json = {}
    if isinstance(modes := as_dict(params.get("capabilities")).get("elicitation"), dict):
        capabilities["elicitation"] = {mode: {} for mode in ("form", "url") if mode in modes}
    program = client_name(params.get("clientInfo"))
    await request.client.save(lambda state: replace(state, version=version, capabilities=capabilities, program=program))
    return {"protocolVersion": version, "serverInfo": IDENTITY, **_description(request.client)}


async def _discover(request: ClientRequest) -> Json:
    return {"supportedVersions": [MODERN], "_meta": {f"{RESERVED}serverInfo": IDENTITY}, **_description(request.client)}


def _description(client: Client) -> Json:
    defers = client.agent.context.environment.search.mode != "off"
    return {"capabilities": _CAPABILITIES} | ({"instructions": _INSTRUCTIONS} if defers else {})


async def _ping(request: ClientRequest) -> Json:
    return {}


# Lists


async def _list_tools(request: ClientRequest) -> Json:
    await _refresh(request, "tools")
    tools, digest = request.client.tools()
    request.client.known_lists.setdefault("tools", digest)
    return {"tools": tools}


async def _list_items(kind: ItemKind, request: ClientRequest) -> Json:
    listed, client = ITEM_LISTS[kind], request.client
    await _refresh(request, listed.feature)
    items = ItemView.of(client)
    if listed.feature not in client.known_lists:
        client.known_lists[listed.feature] = await items.digest(listed.feature)
        client.wake_streams()  # the list may have changed while it was judged
    return {listed.key: await items.entries(kind)}


async def _refresh(request: ClientRequest, feature: str) -> None:
    """Reopen the connections that were closed for being idle, and fetch the lists that have expired."""
    if user_servers := request.client.user_servers:
        user_servers.pool.start()
    await request.wait_for_servers()
    for pool in request.client.agent.pools:
        await pool.refreshed([feature])


# Calls and completion


async def _call(request: ClientRequest) -> Json:
    message, arrivals = request.message, request.client.arrivals
    await arrivals.acquire()  # `async with` would cost two more coroutines
    try:
        await request.wait_for_servers(message.params.get("name") if message.method == "tools/call" else None)
    finally:
        arrivals.release()
    return await (RoundTripCall(request).answer() if message.is_modern else ClientCall(request).run())


async def _complete(request: ClientRequest) -> Json:
    """Completion comes with every keystroke and cannot ask, so only what a rule allows is completed."""
    await request.wait_for_servers()
    client, params, items = request.client, request.message.params, ItemView.of(request.client)
    reference = as_dict(params.get("ref"))
    kind: ItemKind = "prompt" if reference.get("type") == "ref/prompt" else "template"
    field = "name" if kind == "prompt" else "uri"
    name = str(reference.get(field))
    target = items.find(kind, name, {}) or (items.find("resource", name, {}) if kind == "template" else None)
    if target is None or (verdict := items.verdict(target)) == "deny":
        raise RpcError(INVALID_PARAMS, f"There is no {kind} {name[:200]}")
    server = client.agent.server(target.server)
    if verdict != "allow" or not (server and (server.status.recorded or "completions" in server.status.offers)):
        return {"completion": {"values": []}}

    forwarded = {**params, "ref": {**reference, field: target.name}, "_meta": forwardable(request.message.meta)}
    try:
        with request.gateway.server_slot(target.server, client):
            result = await server.request("completion/complete", forwarded, lambda *progress: None, None)
    except ServerError as error:
        raise upstream_error(target.server, error, request.version) from None
    completion = as_dict(result.get("completion"))
    values = [each for each in as_list(completion.get("values")) if isinstance(each, str)]
    if kind == "template":  # leave out the values that lead to a denied resource, and `total`, which counts them
        known = as_dict(as_dict(params.get("context")).get("arguments"))
        variable = str(as_dict(params.get("argument")).get("name"))
        values = [each for each in values if items.verdict(target.expanded({**known, variable: each})) != "deny"]
    more = {"hasMore": True} if completion.get("hasMore") is True or len(values) > _MAX_COMPLETIONS else {}
    return {"completion": {"values": values[:_MAX_COMPLETIONS], **more}}


_Methods = dict[str | None, Callable[[ClientRequest], Awaitable[Json]]]
_LISTS: _Methods = {
    "tools/list": _list_tools,
    **{listed.method: partial(_list_items, kind) for kind, listed in ITEM_LISTS.items()},
}
_COMMON: _Methods = {**_LISTS, **dict.fromkeys(NAMED_BY, _call), "completion/complete": _complete}
_LEGACY: _Methods = {
    **_COMMON,
    "initialize": _initialize,
    "ping": _ping,
    "resources/subscribe": subscriptions.subscribe,
    "resources/unsubscribe": subscriptions.unsubscribe,
}
_MODERN: _Methods = {**_COMMON, "server/discover": _discover, "subscriptions/listen": subscriptions.listen}
_CACHEABLE = {*_LISTS, "server/discover", "resources/read"}
