"""Resources, templates and prompts as one client sees them.

A URI is not renamed, because tool results link to resources by URI. Only when an earlier server lists the same URI
does it become `SERVER+URI`. A prompt is named `SERVER__NAME`, as a tool is.
"""

import asyncio
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec import Struct

from capgraph.core.graph import plain_name
from capgraph.core.json_values import as_dict
from capgraph.core.rules import Decision, Verdict
from capgraph.core.tools import ItemKind, Json, ServerItem, ServerStatus
from capgraph.gateway.client import Client
from capgraph.gateway.tools import well_formed
from capgraph.mcp.jsonrpc import RpcError, encode
from capgraph.mcp.protocol import INTERNAL_ERROR, ITEM_LISTS, forwardable
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.resources import fetching

_JUDGED_AT_ONCE = 16
"""Judging a `file:` URI reads the disk, so a long list yields to other clients after this many."""

_VARIABLE = re.compile(r"\{[^{}]*\}")
"""An expression in a URI template."""


class ItemRef(Struct, frozen=True):
    """The resource, template or prompt that a client's name for it stands for."""

    kind: ItemKind
    server: str
    name: str
    prefix: str = ""
    """What the client's URI has in front of the server's."""

    def expanded(self, values: Json) -> "ItemRef":
        """The resource that this template leads to. A variable that has no value yet becomes `x`."""
        uri = _VARIABLE.sub(lambda found: quote(str(values.get(found[0].strip("{}+#./;?&*"), "x")), "/"), self.name)
        return ItemRef("resource", self.server, uri)


class ItemView:
    """The items that one agent may see. Identical clients share a view, as it may judge thousands of URIs."""

    def __init__(self, context: AgentContext, servers: tuple[ServerStatus, ...], unprefixed: str | None) -> None:
        self._context, self._servers, self._unprefixed = context, servers, unprefixed
        self._entries: dict[ItemKind, list[Json]] = {}
        self._listing = asyncio.Lock()
        self._digests: dict[str, bytes] = {}

    @staticmethod
    def of(client: Client) -> "ItemView":
        agent = client.agent
        servers, context = tuple(each for each in agent.graph.servers if each.state == "connected"), agent.context
        # The key holds `id()`s, which the value keeps alive. Only conditions and quotas tell principals apart.
        is_personal = context.policy.rules or context.policy.uses_history
        who = (id(context.principal), *context.facts.labels, *context.facts.quota_use.items()) if is_personal else ()
        offers = [(each.name, each.offers, id(each.items)) for each in servers]
        key = id(context.policy), id(context.definition), context.mode, who, *offers
        if (items := _IN_USE.get(key)) is None:
            items = _IN_USE[key] = ItemView(context, servers, agent.runtime.config.gateway.unprefixed)
        _LATEST[client] = items
        return items

    def verdict(self, target: ItemRef) -> Verdict:
        return self._decision(target).verdict

    def _decision(self, target: ItemRef) -> Decision:
        return decide(fetching(target.kind, target.server, target.name, self._context.workspace), self._context)

    async def entries(self, kind: ItemKind) -> list[Json]:
        """A client rejects a whole list for one malformed entry, so each has only fields of the right shape."""
        async with self._listing:
            if kind not in self._entries:
                entries, identity = [], ITEM_LISTS[kind].identity
                for count, (offered, _, item) in enumerate(self._listed_as(self._all(kind)), 1):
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

    def _listed_as(self, items: Iterable[tuple[str, ServerItem]]) -> Iterator[tuple[str | None, ItemRef, ServerItem]]:
        """Each item with the name that it is listed under, or None if it is not listed."""
        taken: set[str] = set()
        for server, item in items:
            keeps_name = item.name not in taken and (item.kind != "prompt" or server == self._unprefixed)
            target = ItemRef(item.kind, server, item.name, "" if keeps_name else _prefix(item.kind, server))
            name = target.prefix + item.name
            if is_listed := not item.set_aside and name not in taken and self.verdict(target) != "deny":
                taken.add(name)
            yield name if is_listed else None, target, item

    def _all(self, kind: ItemKind) -> Iterator[tuple[str, ServerItem]]:
        return ((server.name, item) for server in self._servers for item in server.items if item.kind == kind)

    def find(self, kind: ItemKind, name: str, links: Mapping[str, str]) -> ItemRef | None:
        """The item that the client means. A denied item is found too, so that the refusal is logged."""
        for offered, target, _ in self._listed_as(each for each in self._all(kind) if name.endswith(each[1].name)):
            if offered == name:
                return target
        candidates = self._unlisted_resource(name, links) if kind == "resource" else self._unlisted_item(kind, name)
        withheld = {(server, item.name) for server, item in self._all(kind) if item.set_aside}
        found = [target for target in candidates if (target.server, target.name) not in withheld]
        return next((target for target in found if self.verdict(target) != "deny"), found[0] if found else None)

    def filtered(self, result: Json, target: ItemRef) -> Json:
        """A server's result for the target, less any other resource in it that a deny or ask rule covers.

        A folder's contents, or a prompt, may embed other resources.
        """

        def passes(resource: object) -> bool:
            uri = as_dict(resource).get("uri")
            if not isinstance(uri, str) or (target.kind == "resource" and uri == target.name):
                return True
            reasons = self._decision(ItemRef("resource", target.server, uri)).reasons
            return not any(reason.verdict != "allow" and reason.rule for reason in reasons)

        key = "messages" if target.kind == "prompt" else "contents"
        if not isinstance(entries := result.get(key), list):
            raise RpcError(INTERNAL_ERROR, f"Server {target.server} answered without a list of {key}")
        if target.kind == "prompt":
            kept = [each for each in entries if passes(as_dict(as_dict(each).get("content")).get("resource"))]
        else:
            contents = filter(passes, map(as_dict, entries))
            kept = [{**each, "uri": f"{target.prefix}{each.get('uri', target.name)}"} for each in contents]
        description = {"description": result["description"]} if isinstance(result.get("description"), str) else {}
        meta = forwardable(as_dict(result.get("_meta")))
        return {key: kept, **description, **({"_meta": meta} if meta else {})}

    def _unlisted_item(self, kind: ItemKind, name: str) -> Iterator[ItemRef]:
        for server, item in self._all(kind):
            if name == _prefix(kind, server) + item.name or (name == item.name and kind != "prompt"):
                yield ItemRef(kind, server, item.name)

    def _unlisted_resource(self, uri: str, links: Mapping[str, str]) -> Iterator[ItemRef]:
        """The likely owners of an unlisted URI. Use only the best evidence, so the URI leaks to no other server."""
        servers = [server.name for server in self._servers if "resources" in server.offers]
        for server in servers:
            if uri.startswith(prefix := _prefix("resource", server)):
                yield ItemRef("resource", server, uri.removeprefix(prefix), prefix)
                return
        templates = [
            (server, _VARIABLE.sub("*", item.name)) for server, item in self._all("template") if not item.set_aside
        ]
        templates.sort(key=lambda each: -len(each[1]))
        scheme = uri.partition(":")[0].lower() + ":"
        known = (*self._all("resource"), *self._all("template"))
        # A guess could reach what a pinned server's withheld template leads to.
        guessable = [
            server.name for server in self._servers if server.name in servers and not _withholds_a_template(server)
        ]
        evidence = (
            [server for server, item in self._all("resource") if item.name == uri],
            [server for server, pattern in templates if wildcard_matches(pattern, uri)],
            [links[uri]] if links.get(uri) in guessable else [],
            [server for server, item in known if item.name.lower().startswith(scheme) and server in guessable][:1],
            guessable if len(servers) == 1 else [],
        )
        for server in next(filter(None, evidence), ()):
            yield ItemRef("resource", server, uri)


_IN_USE: WeakValueDictionary[object, ItemView] = WeakValueDictionary()
_LATEST: WeakKeyDictionary[Client, ItemView] = WeakKeyDictionary()
"""Each client keeps its latest view alive, and so in `_IN_USE`."""


def _withholds_a_template(server: ServerStatus) -> bool:
    return any(item.set_aside and item.kind == "template" for item in server.items)


def _prefix(kind: ItemKind, server: str) -> str:
    """A URI's scheme may hold `+` and `-` but not `_`, and begins with a letter."""
    if kind == "prompt":
        return f"{plain_name(server)}__"
    name = plain_name(server).replace("_", "-").lower()
    return f"{name}+" if name[:1].isalpha() else f"s{name}+"
