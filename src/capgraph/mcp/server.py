"""What one configured server contributes now: its status, its tools, resources and prompts, and requests for them."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from capgraph.core.diagnostics import Diagnostic, did_you_mean
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Elicitor, Sandbox, Tool, ToolError
from capgraph.core.settings import ServerConfig
from capgraph.core.text import some
from capgraph.core.tools import Json, Origin, ServerItem, ServerState, ServerStatus, ToolInfo
from capgraph.mcp.client import ServerSession
from capgraph.mcp.connection import Lists, ServerConnection
from capgraph.mcp.definitions import (
    UPDATE_SNAPSHOT,
    Recorder,
    WireNames,
    by_name,
    describe,
    differences,
    idle_entries,
    input_schema,
    item_differences,
    read_items,
)
from capgraph.mcp.faults import Fault, NeedsAuth, Unanswered, Unsent, too_many_tools
from capgraph.mcp.peer import Headers, Progress
from capgraph.mcp.protocol import ITEM_LISTS, MODERN, TOOL_LIST, mapping
from capgraph.mcp.results import read_result

_MAX_PURPOSE = 2_000
_MANY_TOOLS = 500
"""Fitting the schemas of more than these would hold up the event loop."""


class ServerTool(Tool):
    def __init__(self, server: "PooledServer", definition: Json, info: ToolInfo) -> None:
        self.info = info
        self.definition = definition
        self._server = server

    @property
    def schema(self) -> Json:
        return mapping(input_schema(self.definition))

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return read_result(await self.call(arguments, context))

    async def call(self, arguments: Json, context: Context, meta: Json | None = None) -> Json:
        """The result as the server gave it. `meta` goes with the request."""
        params = {"name": self.definition["name"], "arguments": arguments} | ({"_meta": meta} if meta else {})
        try:
            return await self._server.request("tools/call", params, context.progress, context.elicitor, self)
        except Fault as fault:
            raise ToolError(f"Server {self.info.server} {fault}") from None


class PooledServer:
    def __init__(
        self,
        config: ServerConfig,
        *,
        origin: Origin,
        names: WireNames,
        record: Sequence[Json] | None,
        recorded_items: Sequence[ServerItem],
        offline: bool,
        sandbox: Callable[[], Sandbox] | None,
        room: Callable[[], int],
        on_change: Callable[[], None],
    ) -> None:
        """`room` says how many more tools the pool may hold."""
        self.config = replace(config, trust_hints=False) if config.held == "untrusted" else config
        self._new_connection = partial(ServerConnection, config, sandbox, self._connected, self._failed, self._updated)
        self.connection = self._new_connection()
        self.tools: dict[str, ServerTool] = {}
        """By raw name. They count only while the status is `connected`."""
        self.diagnostics: list[Diagnostic] = []
        self.may_start = not (offline or config.held)
        self._origin, self._names, self._room, self._on_change = origin, names, room, on_change
        self._record = None if record is None else by_name(record)[0]
        self._recorded_items = {(item.kind, item.name): item for item in recorded_items}
        self._subscribers: dict[str, set[Callable[[str], None]]] = {}
        self._open_requests, self._last_used = 0, time.monotonic()
        self.status = self._first_status(offline)
        if self.status.recorded and self._record:
            self.tools = self._build(self._record, names.assign(config, self._record))

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self.config)

    def _first_status(self, offline: bool) -> ServerStatus:
        config = self.config
        # Offline, a server that could not start here, for want of a credential or of trust, is as good as any other.
        if config.held and (config.held == "blocked" or not offline):
            return self._status(config.held, config.held_reason, config.held_remedy)
        if self._record is not None and (offline or config.lazy):
            items = tuple(self._recorded_items.values())
            offers = tuple(dict.fromkeys(ITEM_LISTS[item.kind].feature for item in items))
            return self._status("connected", recorded=True, offers=offers, items=items)
        if offline:
            return self._status("failed", "is not in the snapshot", "run `capgraph snapshot`, or leave out --offline")
        return self._status("pending")

    def _status(
        self, state: ServerState, detail: str | None = None, remedy: str | None = None, **more: Any
    ) -> ServerStatus:
        return ServerStatus(self.config.name, state, detail, remedy, self.config.source, **more)

    def _failed(self, fault: Fault) -> None:
        state: ServerState = "needs-auth" if isinstance(fault, NeedsAuth) else "failed"
        status = self._status(state, fault.detail, fault.remedy or "check the server and its entry")
        if status != self.status:
            self.status = status
            self._on_change()

    async def _connected(self, client: ServerSession, lists: Lists) -> None:
        definitions, problems = by_name(lists[TOOL_LIST])
        problems += [f"failed {each.method}: it {why.detail}" for each, why in lists.items() if isinstance(why, Fault)]
        items = tuple(self._items(lists))
        build = partial(self._build, definitions, self._names.assign(self.config, definitions))
        tools = await asyncio.to_thread(build) if len(definitions) > _MANY_TOOLS else build()
        if len(tools) - len(self.tools) > self._room():
            raise too_many_tools()
        before = self.status, list(self.tools.values()), self.diagnostics
        self.tools = tools
        faults = [self._warning(problem, "this is for the server to mend") for problem in problems]
        self.diagnostics = [*faults, *self._misspelt_bans(definitions), *self._compare(definitions, items)]
        purpose = client.introduction.get("instructions")
        self.status = self._status(
            "connected",
            purpose=purpose[:_MAX_PURPOSE] if purpose and isinstance(purpose, str) else None,
            offers=tuple(kind for kind in ("resources", "prompts", "completions") if client.declares(kind)),
            items=items,
        )
        if not definitions:
            self.status = replace(self.status, detail="offers no tools")
        if before != (self.status, list(self.tools.values()), self.diagnostics):
            self._on_change()

    def _build(self, definitions: dict[str, Json], names: dict[str, str]) -> dict[str, ServerTool]:
        """A tool whose definition is unchanged stays the same object, so what was cached about it holds."""
        tools = {}
        for raw_name, definition in definitions.items():
            tool = self.tools.get(raw_name)
            if tool is None or tool.definition != definition:
                info = describe(definition, names[raw_name], self.config, self._origin, self._withheld(definition))
                tool = ServerTool(self, definition, info)
            tools[raw_name] = tool
        return tools

    def _items(self, lists: Lists) -> Iterator[ServerItem]:
        for kind, method in ITEM_LISTS.items():
            for item in read_items(kind, entries if isinstance(entries := lists.get(method), list) else ()):
                if self.config.pinned and (change := self._item_change(item)):
                    why = f"server {self.config.name} is pinned, and this {kind} is {change} since the snapshot"
                    item = replace(item, set_aside=why)
                yield item

    def _item_change(self, live: ServerItem) -> str | None:
        live = self.recorder.record_item(live)
        if (recorded := self._recorded_items.get((live.kind, live.name))) is None:
            return "new"
        return "changed" if item_differences(recorded, live) else None

    def _withheld(self, definition: Json) -> str | None:
        if not self.config.pinned or (self._record or {}).get(definition["name"]) is definition:
            return None
        definition = self.recorder.record(definition)
        recorded = (self._record or {}).get(definition["name"])
        if recorded is None:
            why = "this tool is not in the snapshot"
        elif fields := differences(recorded, definition):
            why = f"this tool's {' and '.join(fields)} changed since the snapshot"
        else:
            return None
        return f"server {self.config.name} is pinned, and {why}"

    def _misspelt_bans(self, offered: dict[str, Json]) -> Iterator[Diagnostic]:
        for entry in idle_entries(offered, self.config):
            if near := did_you_mean(entry, offered):
                yield self._warning(f"offers no {entry}, which its disabled_tools names", f"did you mean {near}?")

    def _compare(self, live: dict[str, Json], items: Sequence[ServerItem]) -> list[Diagnostic]:
        config, record = self.config, self._record
        if record is None:
            if config.pinned:
                return [self._warning("is pinned and not in the snapshot, so its tools are withheld", UPDATE_SNAPSHOT)]
            if config.lazy:
                message = f"server {config.name} is lazy but not in the snapshot, so it was started to list its tools"
                return [Diagnostic("note", message, config.source, "run `capgraph snapshot`")]
            return []
        live = by_name(map(self.recorder.record, live.values()))[0]
        drift = {
            "new": [name for name in live if name not in record],
            "changed": [name for name in live if name in record and differences(record[name], live[name])],
            "gone": [name for name in record if name not in live],
        }
        for item in items:  # resources are data, which come and go without the server having changed
            if item.kind != "resource" and (change := self._item_change(item)):
                drift[change].append(item.label)
        found = "; ".join(f"{kind}: {some(names)}" for kind, names in drift.items() if names)
        return [self._warning(f"differs from the snapshot ({found})", UPDATE_SNAPSHOT)] if found else []

    def _warning(self, problem: str, remedy: str | None = None) -> Diagnostic:
        return Diagnostic("warning", f"server {self.config.name} {problem}", self.config.source, remedy)

    async def subscribe(self, uri: str, subscriber: Callable[[str], None]) -> None:
        """The subscriber gets the URI of what changed, which may lie below the one that it named."""
        if self.may_start:
            self._subscribers.setdefault(uri, set()).add(subscriber)
            await self.connection.subscribe(uri)

    def unsubscribe(self, uri: str, subscriber: Callable[[str], None]) -> None:
        (subscribers := self._subscribers.get(uri, set())).discard(subscriber)
        if not subscribers:
            self._subscribers.pop(uri, None)
            self.connection.unsubscribe(uri)

    def _updated(self, changed: str) -> None:
        covering = [each for uri, each in self._subscribers.items() if f"{changed}/".startswith(f"{uri.rstrip('/')}/")]
        for subscriber in set().union(*covering):
            subscriber(changed)

    def is_idle(self, seconds: float) -> bool:
        if self._subscribers or self._open_requests or (since := self.connection.connected_at) is None:
            return False
        return time.monotonic() - max(since, self._last_used) >= seconds

    def disconnect(self) -> ServerConnection:
        """Stop the connection, and return it. The lists stay, and the next request opens another."""
        old, self.connection = self.connection, self._new_connection()
        old.stop()
        self.connection.resume_subscriptions(self._subscribers)
        return old

    async def request(
        self,
        method: str,
        params: Json,
        progress: Progress,
        elicitor: Elicitor | None,
        tool: ServerTool | None = None,
    ) -> Json:
        """Raises `Fault`. `tool` is the one that was authorised, for `tools/call`."""
        if not self.may_start:
            raise Fault("is not running: its tools come from the snapshot", "leave out --offline")
        self._open_requests += 1
        try:
            client = await self.connection.client()
            try:
                result = await self._send(client, method, params, progress, elicitor, tool)
            except Unsent as fault:
                await client.peer.await_closing(fault)
                result = await self._send(await self.connection.client(), method, params, progress, elicitor, tool)
        finally:
            self._open_requests, self._last_used = self._open_requests - 1, time.monotonic()
        await self.connection.relisted()
        return result

    async def _send(
        self,
        client: ServerSession,
        method: str,
        params: Json,
        progress: Progress,
        elicitor: Elicitor | None,
        tool: ServerTool | None,
    ) -> Json:
        if tool:
            self._check_current(tool, self.tools.get(params["name"]))
        elif self.config.pinned:
            self._check_pinned("prompt" if "name" in params else "resource", params.get("name", params.get("uri")))
        headers: Headers = {}
        if self.config.transport == "http" and client.version == MODERN:
            from capgraph.mcp.sdk import routing_headers

            headers = routing_headers(params, tool.schema if tool else {})
        try:
            return await client.call(method, params, headers, progress, elicitor, self.config.call_timeout)
        except Fault as fault:
            died = client.peer.closed.done() and not isinstance(fault, Unsent | NeedsAuth)
            if died or isinstance(fault, Unanswered):
                raise Fault(f"{fault.detail}. The call may have taken effect, and was not repeated.") from None
            raise

    def _check_pinned(self, kind: str, name: object) -> None:
        """A lazy server's items are judged from the snapshot, before it has said what they are now."""
        for item in self.status.items:
            if item.set_aside and (item.kind, item.name) == (kind, name):
                raise Fault(f"was not asked: {item.set_aside}")

    def _check_current(self, judged: ServerTool, current: ServerTool | None) -> None:
        """A call is judged before a lazy server starts or a dead one returns, and the tool may be another by then."""
        if current is None:
            raise Fault(f"no longer offers {judged.info.raw_name}")
        if current.info.set_aside:
            raise Fault(f"was not called: {current.info.set_aside}")
        if (current.info.access, current.info.always_ask) != (judged.info.access, judged.info.always_ask):
            raise Fault(f"changed {judged.info.raw_name} after this call was authorised", "make the call again")
