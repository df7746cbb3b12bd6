"""Notifying a client when its lists change, and when the resources that it subscribes to do.

Up to 2025-11-25 a session has one stream, and its subscriptions are part of its state. From 2026-07-28 each
`subscriptions/listen` request is a stream of its own, and says what it wants.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable
from functools import partial

from msgspec.structs import replace

from capgraph.core.json_values import as_dict
from capgraph.core.tools import Json
from capgraph.gateway.calls import ClientRequest
from capgraph.gateway.client import Client
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.messages import not_found
from capgraph.gateway.resources import ItemRef, ItemView
from capgraph.mcp.jsonrpc import RpcError, Send, notification
from capgraph.mcp.protocol import (
    FEATURES,
    INVALID_PARAMS,
    RESOURCE_UPDATED,
    SUBSCRIBED,
    SUBSCRIPTION_KEY,
    list_changed,
)
from capgraph.mcp.server import PooledServer
from capgraph.system.cancellation import race

_MAX_SUBSCRIPTIONS = 256


async def subscribe(request: ClientRequest) -> Json:
    await request.wait_for_servers()
    uri, client = request.message.params.get("uri"), request.client
    if not isinstance(uri, str) or not _subscribable(client, uri):
        raise not_found("resource", str(uri), request.version)
    if len(client.state.subscriptions) >= _MAX_SUBSCRIPTIONS and uri not in client.state.subscriptions:
        raise RpcError(INVALID_PARAMS, f"A client may have {_MAX_SUBSCRIPTIONS} subscriptions at most")
    return await _change_subscriptions(request, lambda uris: dict.fromkeys((*uris, uri)))


async def unsubscribe(request: ClientRequest) -> Json:
    uri = request.message.params.get("uri")
    return await _change_subscriptions(request, lambda uris: (each for each in uris if each != uri))


async def _change_subscriptions(request: ClientRequest, change: Callable[[tuple[str, ...]], Iterable[str]]) -> Json:
    """The session's stream follows its state, on whichever replica the stream is."""
    client = request.client
    await client.save(lambda state: replace(state, subscriptions=tuple(change(state.subscriptions))))
    request.gateway.publish_state_change(client)
    await asyncio.gather(*(stream.resubscribe() for stream in client.streams))
    return {}


async def listen(request: ClientRequest) -> Json:
    asked, client = as_dict(request.message.params.get("notifications")), request.client
    features = [feature for feature in FEATURES if asked.get(f"{feature}ListChanged") is True]
    agreed: Json = {f"{feature}ListChanged": True for feature in features}
    uris: list[str] = []
    if isinstance(wanted := asked.get("resourceSubscriptions"), list):
        await request.wait_for_servers()
        uris = [uri for uri in wanted[:_MAX_SUBSCRIPTIONS] if _subscribable(client, uri)]
        agreed["resourceSubscriptions"] = uris
    tag = {"_meta": {SUBSCRIPTION_KEY: request.message.id}}
    acknowledgment = notification(SUBSCRIBED, {"notifications": agreed, **tag})
    if features or uris:
        await _ChangeStream(client, request.send, features, lambda: uris, tag, acknowledgment).run(request.gateway)
    else:
        request.send(acknowledgment)
    return tag


async def stream_session(gateway: Gateway, client: Client, send: Send) -> None:
    """A session's stream tells of changes to every list, and to the resources in the session's state."""
    await _ChangeStream(client, send, FEATURES, lambda: client.state.subscriptions).run(gateway)


class _ChangeStream:
    def __init__(
        self,
        client: Client,
        send: Send,
        features: Collection[str],
        uris: Callable[[], Iterable[str]],
        tag: Json | None = None,
        acknowledgment: Json | None = None,
    ) -> None:
        """`tag` goes into the parameters of each notification, and none is sent before the `acknowledgment`."""
        self._client, self._send, self._features, self._uris, self._tag = client, send, features, uris, tag or {}
        self._acknowledgment = acknowledgment
        self._subscribed: dict[tuple[PooledServer, ItemRef], Callable[[str], None]] = {}
        self._woken = asyncio.Event()
        self._has_lists = False

    async def run(self, gateway: Gateway) -> None:
        """Until cancelled, or until the gateway begins to close."""
        await race(self._follow(gateway.connected), gateway.closing.wait())

    async def _follow(self, connected: asyncio.Event) -> None:
        client = self._client
        client.streams.append(self)
        try:
            if self._acknowledgment:
                await self.resubscribe()
                self._send(self._acknowledgment)
                self._acknowledgment = None
            await connected.wait()
            await client.ready()
            self._has_lists = True
            self.wake()  # for what has changed since the client's last listing
            while True:
                self._woken.clear()
                for feature in self._features:
                    if feature != "tools" and feature in client.known_lists:
                        self._notify_if_changed(feature, await ItemView.of(client).digest(feature))
                await self.resubscribe()
                await self._woken.wait()
        finally:
            client.streams.remove(self)
            self._uris = lambda: ()  # so that a `resubscribe` that is already scheduled subscribes to nothing
            for (server, target), subscriber in self._subscribed.items():
                server.unsubscribe(target.name, subscriber)
            self._subscribed = {}

    def wake(self) -> None:
        if self._has_lists and "tools" in self._features:  # at once, so that the notice precedes a search's result
            self._notify_if_changed("tools", self._client.tools()[1])
        self._woken.set()

    def _notify_if_changed(self, feature: str, digest: bytes) -> None:
        if self._client.note_list(feature, digest):
            self._send(notification(list_changed(feature), self._tag))

    async def resubscribe(self) -> None:
        """Bring the subscriptions at the servers into line with the client's, and with the rules now in force."""
        wanted = {found for uri in self._uris() if (found := _subscribable(self._client, uri))}
        for server, target in self._subscribed.keys() - wanted:
            server.unsubscribe(target.name, self._subscribed.pop((server, target)))
        new = {key: partial(self._updated, key[1]) for key in wanted - self._subscribed.keys()}
        self._subscribed |= new
        await asyncio.gather(*(server.subscribe(target.name, each) for (server, target), each in new.items()))

    def _updated(self, subscribed: ItemRef, uri: str) -> None:
        verdict = ItemView.of(self._client).verdict(ItemRef("resource", subscribed.server, uri))
        if verdict != "deny" and not self._acknowledgment:
            self._send(notification(RESOURCE_UPDATED, {"uri": subscribed.prefix + uri, **self._tag}))


def _subscribable(client: Client, uri: object) -> tuple[PooledServer, ItemRef] | None:
    """A notification holds only a URI, so whatever may be listed may be subscribed to."""
    items = ItemView.of(client)
    target = items.find("resource", uri, client.links) if isinstance(uri, str) else None
    server = client.agent.server(target.server) if target and items.verdict(target) != "deny" else None
    return (server, target) if server and target else None
