"""Resources, templates and prompts as one client sees them, and the notifications that keep its lists current.

A URI stays as its server gave it, because tool results link to resources by it. Only when an earlier server lists the
same one does it become `SERVER+URI`. A prompt is named `SERVER__NAME`, as a tool is.
"""

import asyncio
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec import Struct

from capgraph.core.graph import plain_name
from capgraph.core.rules import Decision, Verdict
from capgraph.core.tools import ItemKind, Json, ServerItem, ServerStatus
from capgraph.gateway.client import Client
from capgraph.gateway.offer import well_formed
from capgraph.gateway.rpc import Send, encode, notification
from capgraph.mcp.protocol import ITEM_LISTS, RESOURCE_UPDATED, list_changed
from capgraph.mcp.server import PooledServer
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.resources import fetching

MAX_SUBSCRIPTIONS = 256
_JUDGED_AT_ONCE = 16
"""A `file:` URI is judged on the disk, so a long list would hold up every other client."""

VARIABLE = re.compile(r"\{[^{}]*\}")
"""An expression in a URI template."""


class ItemRef(Struct, frozen=True):
    """What a name of the client's stands for at a server."""

    kind: ItemKind
    server: str
    name: str
    prefix: str = ""
    """What the client's URI has in front of the server's."""


class Items:
    """What one agent sees under one policy. Clients that are alike share one, since it may judge thousands of URIs."""

    def __init__(self, context: AgentContext, servers: tuple[ServerStatus, ...], unprefixed: str | None) -> None:
        self._context, self._servers, self._unprefixed = context, servers, unprefixed
        self._entries: dict[ItemKind, list[Json]] = {}
        self._listing = asyncio.Lock()
        self._digests: dict[str, bytes] = {}

    @staticmethod
    def of(client: Client) -> "Items":
        agent = client.agent
        servers, context = tuple(each for each in agent.graph.servers if each.state == "connected"), agent.context
        # The key holds `id()`s, which the value keeps alive. Only conditions and quotas tell principals apart.
        is_personal = context.policy.rules or context.policy.uses_history
        who = (id(context.principal), *context.facts.labels, *context.facts.quota_use.items()) if is_personal else ()
        offers = [(each.name, each.offers, id(each.items)) for each in servers]
        key = id(context.policy), id(context.definition), context.mode, who, *offers
        if (items := _IN_USE.get(key)) is None:
            items = _IN_USE[key] = Items(context, servers, agent.runtime.config.gateway.unprefixed)
        _LATEST[client] = items
        return items

    def verdict(self, target: ItemRef) -> Verdict:
        return self._decision(target).verdict

    def is_restricted(self, target: ItemRef) -> bool:
        """Whether a deny or ask rule covers it, as opposed to no rule at all."""
        return any(reason.verdict != "allow" and reason.rule for reason in self._decision(target).reasons)

    def _decision(self, target: ItemRef) -> Decision:
        return decide(fetching(target.kind, target.server, target.name, self._context.workspace), self._context)

    async def entries(self, kind: ItemKind) -> list[Json]:
        """A client rejects a whole list for one malformed entry, so each has only fields of the right shape."""
        async with self._listing:
            if kind not in self._entries:
                entries, identity = [], ITEM_LISTS[kind].identity
                for count, (offered, _, item) in enumerate(self._offers(self._all(kind)), 1):
                    if offered:
                        entries.append({"name": offered, **well_formed(item.definition), identity: offered})
                    if count % _JUDGED_AT_ONCE == 0:
                        await asyncio.sleep(0)
                self._entries[kind] = entries
        return self._entries[kind]

    async def digest(self, feature: str) -> bytes:
        if feature not in self._digests:
            lists = [await self.entries(kind) for kind, listed in ITEM_LISTS.items() if listed.feature == feature]
            self._digests[feature] = hashlib.sha256(encode(lists)).digest()
        return self._digests[feature]

    def _offers(self, items: Iterable[tuple[str, ServerItem]]) -> Iterator[tuple[str | None, ItemRef, ServerItem]]:
        """Each item with the name that it is listed under, or None if it is not listed."""
        taken: set[str] = set()
        for server, item in items:
            is_own = item.name not in taken and (item.kind != "prompt" or server == self._unprefixed)
            target = ItemRef(item.kind, server, item.name, "" if is_own else _prefix(item.kind, server))
            name = target.prefix + item.name
            if is_listed := not item.set_aside and name not in taken and self.verdict(target) != "deny":
                taken.add(name)
            yield name if is_listed else None, target, item

    def _all(self, kind: ItemKind) -> Iterator[tuple[str, ServerItem]]:
        return ((server.name, item) for server in self._servers for item in server.items if item.kind == kind)

    def find(self, kind: ItemKind, name: str, links: Mapping[str, str]) -> ItemRef | None:
        """What the client means. That may be something that it is denied, so that the refusal is logged."""
        for offered, target, _ in self._offers(each for each in self._all(kind) if name.endswith(each[1].name)):
            if offered == name:
                return target
        found = [*(self._resources(name, links) if kind == "resource" else self._unlisted(kind, name))]
        withheld = {(server, item.name) for server, item in self._all(kind) if item.set_aside}
        found = [target for target in found if (target.server, target.name) not in withheld]
        return next((target for target in found if self.verdict(target) != "deny"), found[0] if found else None)

    def _unlisted(self, kind: ItemKind, name: str) -> Iterator[ItemRef]:
        for server, item in self._all(kind):
            if name == _prefix(kind, server) + item.name or (name == item.name and kind != "prompt"):
                yield ItemRef(kind, server, item.name)

    def _resources(self, uri: str, links: Mapping[str, str]) -> Iterator[ItemRef]:
        """A URI goes to a server only on the best evidence that there is, so no other server learns of it."""
        servers = [server.name for server in self._servers if "resources" in server.offers]
        for server in servers:
            if uri.startswith(prefix := _prefix("resource", server)):
                yield ItemRef("resource", server, uri.removeprefix(prefix), prefix)
                return
        templates = [
            (server, VARIABLE.sub("*", item.name)) for server, item in self._all("template") if not item.set_aside
        ]
        templates.sort(key=lambda each: -len(each[1]))
        scheme = uri.partition(":")[0].lower() + ":"
        known = (*self._all("resource"), *self._all("template"))
        unpinned = [server.name for server in self._servers if server.name in servers and not _withholds(server)]
        evidence = (
            [server for server, item in self._all("resource") if item.name == uri],
            [server for server, pattern in templates if wildcard_matches(pattern, uri)],
            [links[uri]] if links.get(uri) in unpinned else [],
            [server for server, item in known if item.name.lower().startswith(scheme) and server in unpinned][:1],
            unpinned if len(servers) == 1 else [],
        )
        for server in next(filter(None, evidence), ()):
            yield ItemRef("resource", server, uri)


_IN_USE: WeakValueDictionary[object, Items] = WeakValueDictionary()
_LATEST: WeakKeyDictionary[Client, Items] = WeakKeyDictionary()


def _withholds(server: ServerStatus) -> bool:
    return any(item.set_aside and item.kind == "template" for item in server.items)


def _prefix(kind: ItemKind, server: str) -> str:
    """A URI's scheme may hold `+` and `-` but not `_`, and begins with a letter."""
    if kind == "prompt":
        return f"{plain_name(server)}__"
    name = plain_name(server).replace("_", "-").lower()
    return f"{name}+" if name[:1].isalpha() else f"s{name}+"


def has_changed(client: Client, feature: str, digest: bytes | None = None) -> bool:
    """Whether a list differs from what the client last had. If so, it counts as told from now on."""
    digest = digest or client.tools()[1]
    told, client.told[feature] = client.told.get(feature, digest), digest
    return told != digest


class ChangeStream:
    """Tells a client when its lists change, and when the resources that it subscribes to do."""

    def __init__(
        self,
        client: Client,
        send: Send,
        features: Collection[str],
        uris: Callable[[], Iterable[str]],
        stamp: Json,
        acknowledgment: Json | None = None,
    ) -> None:
        """`stamp` goes into the parameters of each notification, and none goes before the `acknowledgment`."""
        self._client, self._send, self._features, self._uris, self._stamp = client, send, features, uris, stamp
        self._acknowledgment = acknowledgment
        self._subscribed: dict[tuple[PooledServer, ItemRef], Callable[[str], None]] = {}
        self._woken = asyncio.Event()
        self._has_lists = False

    async def run(self, connected: asyncio.Event) -> None:
        """Until it is cancelled. Lists are not compared before the servers have `connected`."""
        self._client.streams.append(self)
        try:
            if self._acknowledgment:
                await self.subscribe()
                self._send(self._acknowledgment)
                self._acknowledgment = None
            await connected.wait()
            await self._client.ready()
            self._has_lists = True
            self.wake()  # for what changed between its last listing and now
            while True:
                self._woken.clear()
                for feature in self._features:
                    if feature != "tools" and feature in self._client.told:
                        self._compare(feature, await Items.of(self._client).digest(feature))
                await self.subscribe()
                await self._woken.wait()
        finally:
            self._client.streams.remove(self)
            self._uris = tuple
            for (server, target), subscriber in self._subscribed.items():
                server.unsubscribe(target.name, subscriber)
            self._subscribed = {}

    def wake(self) -> None:
        if self._has_lists and "tools" in self._features:  # at once, so that it precedes a search's result
            self._compare("tools")
        self._woken.set()

    def _compare(self, feature: str, digest: bytes | None = None) -> None:
        if has_changed(self._client, feature, digest):
            self._send(notification(list_changed(feature), self._stamp))

    async def subscribe(self) -> None:
        """Bring the subscriptions at the servers into line with the client's, and with the rules of this moment."""
        wanted = {found for uri in self._uris() if (found := subscribable(self._client, uri))}
        for server, target in self._subscribed.keys() - wanted:
            server.unsubscribe(target.name, self._subscribed.pop((server, target)))
        new = {key: partial(self._updated, key[1]) for key in wanted - self._subscribed.keys()}
        self._subscribed |= new
        await asyncio.gather(*(server.subscribe(target.name, each) for (server, target), each in new.items()))

    def _updated(self, subscribed: ItemRef, uri: str) -> None:
        verdict = Items.of(self._client).verdict(ItemRef("resource", subscribed.server, uri))
        if verdict != "deny" and not self._acknowledgment:
            self._send(notification(RESOURCE_UPDATED, {"uri": subscribed.prefix + uri, **self._stamp}))


def subscribable(client: Client, uri: Any) -> tuple[PooledServer, ItemRef] | None:
    """A notification holds only a URI, so whatever may be listed may be subscribed to."""
    items = Items.of(client)
    target = items.find("resource", uri, client.links) if isinstance(uri, str) else None
    server = client.agent.server(target.server) if target and items.verdict(target) != "deny" else None
    return (server, target) if server and target else None
