"""What one configured server contributes now: its status, its tools, resources and prompts, and requests for them."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from capgraph.core.diagnostics import Diagnostic, did_you_mean
from capgraph.core.json_values import as_dict, as_list
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Elicitor, Sandbox, Tool, ToolError
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json, Origin, ServerItem, ServerState, ServerStatus, ToolInfo
from capgraph.mcp.client import McpClient
from capgraph.mcp.connection import Lists, ServerConnection
from capgraph.mcp.definitions import UPDATE_SNAPSHOT, WireNames, by_name, describe, disables, read_items
from capgraph.mcp.drift import RecordedServer
from capgraph.mcp.errors import NeedsAuth, NoReply, NotSent, ServerError, too_many_tools
from capgraph.mcp.jsonrpc import Progress
from capgraph.mcp.protocol import ITEM_LISTS, TOOL_LIST
from capgraph.mcp.results import read_result

_MAX_PURPOSE = 2_000
_MANY_TOOLS = 500
"""Fitting more schemas than this would hold up the event loop, so it takes a thread."""


class ServerTool(Tool):
    def __init__(self, server: "PooledServer", definition: Json, info: ToolInfo) -> None:
        self._server, self.definition, self.info = server, definition, info

    @property
    def schema(self) -> Json:
        schema = self.definition.get("inputSchema")
        return {"type": "object"} if schema is None else as_dict(schema)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return read_result(await self.call(arguments, context))

    async def call(self, arguments: Json, context: Context, meta: Json | None = None) -> Json:
        """The result as the server gave it. `meta` goes with the request."""
        params = {"name": self.definition["name"], "arguments": arguments} | ({"_meta": meta} if meta else {})
        try:
            return await self._server.request("tools/call", params, context.progress, context.elicitor, self)
        except ServerError as error:
            raise ToolError(f"Server {self.info.server} {error}") from None


class PooledServer:
    def __init__(
        self,
        config: ServerConfig,
        record: RecordedServer,
        *,
        origin: Origin,
        names: WireNames,
        offline: bool,
        sandbox: Callable[[], Sandbox] | None,
        room: Callable[[], int],
        on_change: Callable[[], None],
    ) -> None:
        """`room` says how many more tools the pool may hold."""
        self.config = replace(config, trust_hints=False) if config.held == "untrusted" else config
        self._record, self._origin, self._names, self._sandbox = record, origin, names, sandbox
        self._room, self._on_change = room, on_change
        self._subscribers: dict[str, set[Callable[[str], None]]] = {}
        self._open_requests, self._last_used = 0, time.monotonic()
        self.connection = ServerConnection(config, sandbox, self, ())
        self.may_start = not (offline or config.held)
        self.diagnostics: list[Diagnostic] = []
        self.status = self._first_status(offline)
        self.tools: dict[str, ServerTool] = {}
        """The tools by the server's own names. They are offered only while the status is `connected`."""
        if self.status.recorded:
            self.tools = self._build(record.tools, names.assign(config, record.tools))

    def _first_status(self, offline: bool) -> ServerStatus:
        config = self.config
        # Offline nothing starts, so a missing credential or missing trust holds no server back.
        if config.held and (config.held == "blocked" or not offline):
            return self._status(config.held, config.held_reason, config.held_remedy)
        if self._record.exists and (offline or config.lazy):
            items = tuple(self._record.items.values())
            offers = tuple(dict.fromkeys(ITEM_LISTS[item.kind].feature for item in items))
            return self._status("connected", recorded=True, offers=offers, items=items)
        if offline:
            return self._status("failed", "is not in the snapshot", "run `capgraph snapshot`, or leave out --offline")
        return self._status("pending")

    def _status(
        self, state: ServerState, detail: str | None = None, remedy: str | None = None, **more: Any
    ) -> ServerStatus:
        return ServerStatus(self.config.name, state, detail, remedy, self.config.source, **more)

    # The `ConnectionOwner` callbacks

    def on_failed(self, error: ServerError) -> None:
        state: ServerState = "needs-auth" if isinstance(error, NeedsAuth) else "failed"
        status = self._status(state, error.detail, error.remedy or "check the server and its entry")
        if status != self.status:
            self.status = status
            self._on_change()

    async def on_listed(self, client: McpClient, lists: Lists) -> None:
        definitions, problems = by_name(lists[TOOL_LIST])
        for listed, error in lists.items():
            if isinstance(error, ServerError):
                problems.append(f"failed {listed.method}: it {error.detail}")
        items = tuple(self._items(lists))
        build = partial(self._build, definitions, self._names.assign(self.config, definitions))
        tools = await asyncio.to_thread(build) if len(definitions) > _MANY_TOOLS else build()
        if len(tools) - len(self.tools) > self._room():
            raise too_many_tools()
        before = self.status, list(self.tools.values()), self.diagnostics
        self.tools, self.diagnostics = tools, [*self._diagnose(definitions, items, problems)]
        purpose = client.description.get("instructions")
        self.status = self._status(
            "connected",
            None if definitions else "offers no tools",
            purpose=purpose[:_MAX_PURPOSE] if purpose and isinstance(purpose, str) else None,
            offers=tuple(filter(client.declares, ("resources", "prompts", "completions"))),
            items=items,
        )
        if before != (self.status, list(self.tools.values()), self.diagnostics):
            self._on_change()

    def on_resource_updated(self, uri: str) -> None:
        covering = [each for at, each in self._subscribers.items() if f"{uri}/".startswith(f"{at.rstrip('/')}/")]
        for subscriber in set().union(*covering):
            subscriber(uri)

    def input_schema(self, tool: str) -> Json:
        return self.tools[tool].schema if tool in self.tools else {}

    def _build(self, definitions: dict[str, Json], names: dict[str, str]) -> dict[str, ServerTool]:
        """A tool whose definition is unchanged stays the same object, so what was cached about it holds."""
        tools = {}
        for raw_name, definition in definitions.items():
            tool = self.tools.get(raw_name)
            if tool is None or tool.definition != definition:
                withheld = self._record.why_tool_is_withheld(definition)
                info = describe(definition, names[raw_name], self.config, self._origin, withheld)
                tool = ServerTool(self, definition, info)
            tools[raw_name] = tool
        return tools

    def _items(self, lists: Lists) -> Iterator[ServerItem]:
        for kind, listed in ITEM_LISTS.items():
            for item in read_items(kind, as_list(lists.get(listed))):
                yield replace(item, set_aside=why) if (why := self._record.why_item_is_withheld(item)) else item

    def _diagnose(
        self, definitions: dict[str, Json], items: Sequence[ServerItem], problems: Sequence[str]
    ) -> Iterator[Diagnostic]:
        config = self.config

        def warning(problem: str, remedy: str) -> Diagnostic:
            return Diagnostic("warning", f"server {config.name} {problem}", config.source, remedy)

        for problem in problems:
            yield warning(problem, "this is for the server to mend")
        for entry in config.disabled_tools:
            is_unused = not any(disables(entry, config.name, raw_name) for raw_name in definitions)
            if is_unused and (near := did_you_mean(entry, definitions)):
                yield warning(f"offers no {entry}, which its disabled_tools names", f"did you mean {near}?")
        if self._record.exists:
            if drift := self._record.drift(definitions, items):
                yield warning(f"differs from the snapshot ({drift})", UPDATE_SNAPSHOT)
        elif config.pinned:
            yield warning("is pinned and not in the snapshot, so its tools are withheld", UPDATE_SNAPSHOT)
        elif config.lazy:
            message = f"server {config.name} is lazy but not in the snapshot, so it was started to list its tools"
            yield Diagnostic("note", message, config.source, "run `capgraph snapshot`")

    # Requests and subscriptions

    async def subscribe(self, uri: str, subscriber: Callable[[str], None]) -> None:
        """The subscriber gets the URI of what changed, which may lie below the URI that it subscribed to."""
        if self.may_start:
            self._subscribers.setdefault(uri, set()).add(subscriber)
            await self.connection.subscribe(uri)

    def unsubscribe(self, uri: str, subscriber: Callable[[str], None]) -> None:
        (subscribers := self._subscribers.get(uri, set())).discard(subscriber)
        if not subscribers:
            self._subscribers.pop(uri, None)
            self.connection.unsubscribe(uri)

    def is_idle(self, seconds: float) -> bool:
        if self._subscribers or self._open_requests or (since := self.connection.connected_at) is None:
            return False
        return time.monotonic() - max(since, self._last_used) >= seconds

    def replace_connection(self) -> ServerConnection:
        """Return the old connection, for the caller to stop. The lists stay, and the next request connects again."""
        old = self.connection
        self.connection = ServerConnection(old.config, self._sandbox, self, self._subscribers)
        return old

    async def request(
        self, method: str, params: Json, progress: Progress, elicitor: Elicitor | None, tool: ServerTool | None = None
    ) -> Json:
        """Raises `ServerError`. For `tools/call`, `tool` is the tool as it was authorised."""
        if not self.may_start:
            raise ServerError("is not running: its tools come from the snapshot", "leave out --offline")
        self._open_requests += 1
        try:
            for may_retry in (True, False):
                client = await self.connection.client()
                self._check_unchanged(params, tool)
                try:
                    result = await client.call(method, params, progress, elicitor, self.config.call_timeout)
                    break
                except NotSent as error:
                    if not may_retry:
                        raise
                    await client.peer.await_closing(error)
                except ServerError as error:
                    if isinstance(error, NoReply) or (client.peer.closed.done() and not isinstance(error, NeedsAuth)):
                        detail = f"{error.detail}. The call may have taken effect, and was not repeated."
                        raise ServerError(detail) from None
                    raise
        finally:
            self._open_requests, self._last_used = self._open_requests - 1, time.monotonic()
        await self.connection.relisted()
        return result

    def _check_unchanged(self, params: Json, judged: ServerTool | None) -> None:
        """Refuse a request whose target changed after it was judged, as when a lazy server starts or one restarts."""
        if judged is None:
            wanted = ("prompt", params["name"]) if "name" in params else ("resource", params.get("uri"))
            for item in self.status.items if self.config.pinned else ():
                if item.set_aside and (item.kind, item.name) == wanted:
                    raise ServerError(f"was not asked: {item.set_aside}")
        elif (current := self.tools.get(name := params["name"])) is None:
            raise ServerError(f"no longer offers {name}")
        elif current.info.set_aside:
            raise ServerError(f"was not called: {current.info.set_aside}")
        elif (current.info.access, current.info.always_ask) != (judged.info.access, judged.info.always_ask):
            raise ServerError(f"changed {name} after this call was authorised", "make the call again")
