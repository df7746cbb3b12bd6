"""One client: its agent, what it has loaded and approved, and the streams on which it hears of changes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Raw, Struct, json

from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Rule
from capgraph.core.tools import Json
from capgraph.executor.turns import Turns
from capgraph.gateway.access import Grant
from capgraph.gateway.guest import Guest
from capgraph.gateway.offer import definition
from capgraph.gateway.rpc import encode
from capgraph.gateway.store import Store
from capgraph.mcp.vocabulary import LEGACY
from capgraph.policy.rules import parse_rule

Kind = Literal["stdio", "session", "token", "anonymous"]
"""What tells it from other clients. The last two have no session: they speak 2026-07-28 over HTTP."""


class ClientAbilities(Struct, frozen=True):
    """What a client said of itself: in its handshake, or from 2026-07-28 in the request."""

    version: str = LEGACY[-1]
    capabilities: Json = {}


class Client:
    """The store holds its state as a list of `hello`, `load` and `allow` entries. This is one replica's copy."""

    def __init__(
        self, key: str, kind: Kind, grant: Grant, guest: Guest, store: Store, *, seconds: float, lists_found: bool
    ) -> None:
        """Its state is kept for `seconds` after its last request. With `lists_found`, found tools join its list."""
        self.key, self.kind, self.grant, self.guest = key, kind, grant, guest
        self.abilities = ClientAbilities()
        self.turns = Turns()
        """For its calls of built-ins, which share a working folder and files."""
        self.searching = asyncio.Lock()
        self.streams: list[Callable[[], None]] = []
        """Each tells it that the list has changed."""
        self.requests: set[asyncio.Task[Any]] = set()
        self.last_used = time.monotonic()
        self.lists_found = lists_found
        self._store, self._seconds = store, seconds
        self._entries: tuple[str, ...] = ()
        self._opening: asyncio.Task[None] | None = None
        self._listing: tuple[ToolGraph, bytes] | None = None
        self._told: bytes | None = None
        """The list as it last knew it, or was told to fetch it."""

    @property
    def has_session(self) -> bool:
        return self.kind in ("stdio", "session")

    async def ready(self) -> None:
        """Wait for its agent's own servers. Raises `CapgraphError` while one that the agent requires is missing."""
        guest = self.guest
        if self._opening is None:
            self._opening = asyncio.create_task(guest.open(require=False))
        if not self._opening.done():
            await asyncio.shield(self._opening)
        if guest.definition.required_servers:
            await guest.require_servers()

    async def aclose(self) -> None:
        tasks = [*self.requests, *filter(None, [self._opening])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.guest.aclose()

    # Its state

    def recall(self, entries: tuple[str, ...]) -> None:
        """Catch up with what it did on other replicas."""
        self.last_used = time.monotonic()
        if entries == self._entries:
            return
        self._entries = entries
        by_kind: dict[str, list[str]] = {"hello": [], "load": [], "allow": []}
        for kind, _, value in (entry.partition(" ") for entry in entries):
            by_kind[kind].append(value)
        self.abilities = (
            json.decode(by_kind["hello"][0], type=ClientAbilities) if by_kind["hello"] else ClientAbilities()
        )
        self.guest.load(by_kind["load"])
        self.guest.approved = tuple(map(parse_rule, by_kind["allow"]))

    async def greeted(self, abilities: ClientAbilities) -> None:
        self.abilities = abilities
        await self._keep([f"hello {encode(abilities).decode()}"])

    async def save_found(self) -> None:
        await self._keep([f"load {tool.name}" for tool in self.guest.graph.found])

    async def allow(self, rules: Sequence[Rule]) -> None:
        await self._keep([f"allow {rule}" for rule in rules])
        self.guest.approved += tuple(rules)

    async def _keep(self, entries: list[str]) -> None:
        known = set(self._entries)
        if self.kind in ("session", "token") and (fresh := [entry for entry in entries if entry not in known]):
            await self._store.extend(self.key, fresh, self._seconds)

    # Its list

    def listing(self) -> Raw:
        graph, runtime = self.guest.offered, self.guest.runtime
        if self._listing is None or self._listing[0] is not graph:
            tools = (*graph.resident, *graph.found) if self.lists_found else graph.resident
            tokens = runtime.config.search.announce_tokens
            self._listing = graph, encode([definition(tool, graph, tokens) for tool in tools])
            self._told = self._told or self._listing[1]
            runtime.warm(graph)
        return Raw(self._listing[1])

    def has_news(self) -> bool:
        """Whether the list has changed since it was first made, or since this was last asked."""
        told, self._told = self._told, bytes(self.listing())
        return told is not None and told != self._told

    def announce(self) -> None:
        if self.streams and self._opening and self._opening.done() and self.has_news():
            for stream in self.streams:
                stream()
