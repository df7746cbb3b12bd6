"""One `tools/call`, `resources/read` or `prompts/get`, from the request to the executor and back.

A `ToolResult` has only what a model can read, and a client must get the server's whole answer. So while a call is the
`current_call`, its client's actor resolves the tool to a `_RelayedTool`, which keeps that answer.
"""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.calls import Done, Outcome, Pending
from capgraph.core.events import CallProgress
from capgraph.core.facts import Principal
from capgraph.core.graph import ToolGraph, ToolNode
from capgraph.core.json_values import as_dict, as_list
from capgraph.core.messages import Text, ToolCall, ToolResult
from capgraph.core.ports import Approval, ApprovalRequest, Context, Tool, ToolError
from capgraph.core.rules import Rule
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, ItemKind, Json, ToolInfo
from capgraph.executor.batch import run_calls
from capgraph.executor.context import RunOptions
from capgraph.executor.hook_matching import hooks_of
from capgraph.gateway import elicitation
from capgraph.gateway.client import Client, current_call
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.messages import ClientMessage, UpstreamResult, not_found, text_block, tool_result, upstream_error
from capgraph.gateway.resources import ItemView
from capgraph.mcp import jsonrpc
from capgraph.mcp.errors import ServerError
from capgraph.mcp.jsonrpc import RpcError, Send, notification
from capgraph.mcp.protocol import (
    CANCEL,
    CANCELLED,
    CAPABILITIES_KEY,
    DECLINE,
    ELICIT,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    MODERN,
    NAMED_BY,
    PROGRESS,
    forwardable,
    list_changed,
)
from capgraph.mcp.results import read_result
from capgraph.mcp.server import ServerTool
from capgraph.policy.rules.resources import FETCHES, Fetch
from capgraph.store.approvals import NotPending
from capgraph.store.backend import StoreDown

NOT_PERMITTED = 403
"""The JSON-RPC code for a read or a prompt that was not approved. MCP leaves positive codes to applications."""

_MAX_PENDING = 100
_MAX_STRUCTURED_BYTES = 2**20
"""How much of a structured result is still sent whole, because an output schema promises it."""
_ASK_FOR_LESS = "[If you cannot read that file, call the tool again for a smaller part.]"
_NO_STRUCTURE = (
    "[The tool did run. This is marked as an error only because its structured result was too large or was "
    "replaced by a hook, so the output schema is not met.]"
)
_KINDS: dict[str, ItemKind] = {"resources/read": "resource", "prompts/get": "prompt"}
_FETCH_GRAPH = ToolGraph(tuple(ToolNode(name, "loaded", (), fetch.info) for name, fetch in FETCHES.items()))


class InputRequired(Exception):
    """Ends a request early, with a result that asks the client to repeat the request with an answer."""

    def __init__(self, result: Json) -> None:
        self.result = result


class ClientRequest(Struct, frozen=True):
    """A request, with all that it takes to answer it."""

    gateway: Gateway
    client: Client
    principal: Principal | None
    message: ClientMessage
    stream: Send | None
    """Sends notifications and elicitations ahead of the response. None if the client accepts only a response."""
    arrived: float
    """On the clock of `perf_counter`."""

    @property
    def version(self) -> str:
        return MODERN if self.message.is_modern else self.client.state.version

    @property
    def capabilities(self) -> Json:
        """The client's capabilities, less those that this request's transport rules out."""
        if self.message.is_modern:
            return as_dict(self.message.meta[CAPABILITIES_KEY])
        return self.client.state.capabilities if self.stream else {}

    def send(self, message: Json) -> None:
        if self.stream:
            self.stream(message)

    async def wait_for_servers(self, tool: object = None) -> None:
        """Wait for the servers to connect, unless `tool` can be called already. Then apply edits made meanwhile."""
        gateway, client, since = self.gateway, self.client, self.arrived
        if not client.is_open or client.agent.definition.required_servers:
            await client.ready()
            since = math.inf
        may_be_connecting = client.user_servers or not gateway.connected.is_set()
        if may_be_connecting and not (isinstance(tool, str) and client.agent.can_call(tool)):
            await gateway.connected.wait()
            if client.user_servers:
                await client.user_servers.pool.ready()
            since = math.inf
        await gateway.reloader.current(since)


class ClientCall:
    """One call of a client. It elicits by server-to-client requests, which `RoundTripCall` replaces for 2026-07-28."""

    server = ""
    """The name of the server, once the call's tool or item has been resolved."""
    upstream: UpstreamResult | None = None
    failure: ServerError | None = None
    _progress_reports = 0

    def __init__(self, request: ClientRequest) -> None:
        self.request, self.gateway, self.client = request, request.gateway, request.client
        self.principal, self.method, params = request.principal, request.message.method or "", request.message.params
        field = NAMED_BY[self.method]
        name, arguments = params.get(field), params.get("arguments")
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise RpcError(INVALID_PARAMS, f"{self.method} takes a `{field}`, and any `arguments` as an object")
        self.name, self.arguments = name, arguments or {}
        self.can_elicit = "elicitation" in (capabilities := request.capabilities)
        self._may_approve = (
            self.can_elicit and elicitation.supports(capabilities) and self.gateway.settings.self_approval != "never"
        )
        self._id = f"call_{os.urandom(6).hex()}"

    async def run(self) -> Json:
        token = current_call.set(self)
        try:
            with self.gateway.traced(self.request.message.meta):
                try:
                    if self.method == "tools/call":
                        return await self._call_tool()
                    return await self._fetch(_KINDS[self.method])
                except InputRequired as required:
                    return required.result
        finally:
            current_call.reset(token)
            self.upstream = None  # a task that the call started may keep this object alive

    async def _call_tool(self) -> Json:
        client, agent = self.client, self.client.agent
        if client.kind == "stdio":
            with suppress(StoreDown):  # the executor will report it
                await agent.join_host_conversation(self.name, self.arguments)
        graph = agent.offered
        call = agent.unwrapped(ToolCall(self._id, self.name, self.arguments), graph)
        node = graph.by_name.get(call.name)
        if node and node.state == "deferred":
            async with client.searching:  # a search that was sent just before may be loading the tool
                graph = agent.offered
        outcome = await self._execute_with_approval(call, graph)
        if (node is None or node.state == "removed") and self.request.message.is_modern and self.name != DISPATCH_TOOL:
            raise RpcError(INVALID_PARAMS, outcome.result.text)
        if outcome.result.found:
            await self._list_found_tools()
        if self.upstream:
            client.note_links(self.server, self.upstream.raw)
        return self._tool_result(outcome.result, node.tool if node else None)

    def _tool_result(self, result: ToolResult, tool: ToolInfo | None) -> Json:
        """The MCP result. If the size limit removed structured content that the tool promises, put it back."""
        upstream = self.upstream
        intact = upstream if upstream and upstream.is_intact_in(result) else None
        if not intact and self.client.agent.spill_folder in result.text:
            result = replace(result, content=(*result.content, Text(_ASK_FOR_LESS)))
        lost = upstream.parsed.structured if upstream and result.structured is None else None
        if lost is not None and tool and "outputSchema" in (tool.passthrough or ()):
            if self.is_hooked or len(jsonrpc.encode(lost)) > _MAX_STRUCTURED_BYTES:  # what a hook removed stays out
                result = replace(result, content=(*result.content, Text(_NO_STRUCTURE)), is_error=True)
            else:
                result = replace(result, structured=lost)
        return tool_result(result, intact, self.request.version)

    async def _list_found_tools(self) -> None:
        client = self.client
        client.add(loaded=(tool.name for tool in client.agent.graph.found))
        await client.save()
        if client.kind != "session":
            client.wake_streams()
        elif client.lists_found:  # the notice goes with the call, since the session's stream may be elsewhere or absent
            client.note_list("tools", client.tools()[1])
            self.request.send(notification(list_changed("tools"), {}))

    async def _fetch(self, kind: ItemKind) -> Json:
        items, version = ItemView.of(self.client), self.request.version
        if (target := items.find(kind, self.name, self.client.links)) is None:
            raise not_found(kind, self.name, version)
        self.server, is_hidden = target.server, items.verdict(target) == "deny"
        arguments: Json = {"server": target.server, NAMED_BY[self.method]: target.name}
        if self.arguments:
            arguments["arguments"] = self.arguments
        outcome = await self._execute_with_approval(ToolCall(self._id, kind.title(), arguments), _FETCH_GRAPH)
        text = outcome.result.text
        if not isinstance(outcome, Done):
            raise not_found(kind, self.name, version) if is_hidden else RpcError(NOT_PERMITTED, text)
        if self.failure:
            raise upstream_error(self.server, self.failure, version)
        if self.upstream is None:
            raise RpcError(INTERNAL_ERROR, text)
        if self.upstream.is_intact_in(outcome.result):
            return ItemView.of(self.client).filtered(self.upstream.raw, target)
        # What a PostToolUse hook removed must stay out, so only the hook's text goes to the client.
        if kind == "prompt":
            return {"messages": [{"role": "user", "content": text_block(text)}]}
        return {"contents": [{"uri": self.name, "mimeType": "text/plain", "text": text}]}

    @property
    def is_hooked(self) -> bool:
        return any(hook.event == "PostToolUse" for hook in hooks_of(self.client.agent.context))

    def tool_to_run(self, found: Tool | None) -> Tool | None:
        if self.method != "tools/call":
            return _RelayedFetch(_KINDS[self.method], self)
        if isinstance(found, ServerTool):
            self.server = found.info.server or ""
            return _RelayedTool(found, self)
        return found

    # Through the executor

    async def _execute_with_approval(self, call: ToolCall, graph: ToolGraph) -> Outcome:
        """While the call is `Pending`, ask the client to approve it, and submit it again."""
        while isinstance(outcome := await self._execute(call, graph), Pending):
            await self._limit_pending(id := outcome.approvals[0].id)
            if self._may_approve and outcome.request:
                question = elicitation.question(outcome.request, may_remember=self.client.may_remember)
                await self.seek_approval(id, question)
            if not (self._may_approve and outcome.request):  # the client cannot be asked, or did not answer
                notice = self.pending_notice(outcome.result.text, outcome.request.suggested if outcome.request else ())
                outcome = replace(outcome, result=ToolResult.error(notice))
                break
            graph = graph if graph is _FETCH_GRAPH else self.client.agent.offered
        await self.client.save()
        return outcome

    async def _execute(self, call: ToolCall, graph: ToolGraph) -> Outcome:
        """Calls of servers' tools run side by side, as they would with no gateway between. Built-ins take turns."""
        client, node = self.client, graph.by_name.get(call.name)
        tool = node.tool if node else None
        options = RunOptions(
            pause=True,
            approver=self._approve_while_running if self._may_approve else None,
            elicitor=self._relay_elicitation if self.can_elicit else None,
            on_progress=self._on_progress,
            scope=client.approval_scope,
            host=client.host,
            reads_files=True,
        )
        started = time.perf_counter()
        if call.name == SEARCH_TOOL:
            async with client.searching:
                [outcome] = await run_calls(client.agent, graph, [call], options)
        elif tool and tool.server is None and graph is not _FETCH_GRAPH:
            async with client.call_order.take() as await_turn:
                [outcome] = await run_calls(client.agent, graph, [call], replace(options, await_turn=await_turn))
        else:
            [outcome] = await run_calls(client.agent, graph, [call], options)
        if metrics := self.gateway.metrics:
            server = self.server or (tool and tool.server) or ""
            metrics.count(server, self.method, outcome, time.perf_counter() - started)
        return outcome

    # Approvals and elicitations

    def pending_notice(self, notice: str, suggested: Sequence[Rule] = ()) -> str:
        """What the model reads of a pending call: the executor's notice, and the other ways to permit it."""
        lines = [notice]
        if self.principal and self.gateway.settings.approvers:
            lines.append("An approver can also answer it on this gateway's page, /approvals.")
        if suggested:
            lines.append(f"The user can also permit it by allowing: {', '.join(map(str, suggested))}")
        return "\n".join(lines)

    async def _limit_pending(self, id: str) -> None:
        """Withdraw a client's oldest approval when it has too many, so that it cannot bury everybody else's."""
        ids, store = self.client.approval_ids, self.gateway.runtime.store
        ids[id] = None
        if len(ids) > _MAX_PENDING:
            del ids[oldest := next(iter(ids))]
            if (stored := await store.run(store.approvals.get, oldest)) and stored.answer is None:
                await store.run(store.approvals.withdraw, stored.key)

    async def seek_approval(self, id: str, question: Json) -> None:
        """Ask the client, and store its answer. `RoundTripCall` raises `InputRequired` instead."""
        await self.store_answer(id, await self.elicit(question))
        await self.gateway.reloader.current()  # the call is judged afresh, and the user may have taken a while

    async def store_answer(self, id: str, answer: Json) -> None:
        """If no user answered, the approval goes on waiting, and the client is not asked again."""
        if (given := self._approval_in(answer)) is None:
            self._may_approve = False
            return
        store = self.gateway.runtime.store
        record = partial(store.approvals.answer, by=given.by, message=given.message, remember=given.remember)
        with suppress(NotPending):  # somebody else was quicker, and their answer stands
            await store.run(record, id, given.allowed)

    async def _approve_while_running(self, request: ApprovalRequest) -> Approval:
        answer = await self.elicit(elicitation.question(request, may_remember=self.client.may_remember))
        await self.gateway.reloader.current()
        return self._approval_in(answer) or Approval(False, message="nobody answered")

    def _approval_in(self, answer: Json) -> Approval | None:
        approval = elicitation.approval(answer, may_remember=self.client.may_remember, host=self.client.host)
        return replace(approval, by=self.principal.name) if approval and self.principal else approval

    async def _relay_elicitation(self, params: Json) -> Json:
        if not elicitation.supports(self.request.capabilities, params.get("mode", "form")):
            return DECLINE
        if params.get("mode") == "url" and not self.request.message.is_modern:
            # A legacy client needs this id, and a modern server does not send it.
            params = {"elicitationId": os.urandom(12).hex(), **params}
        return await self.elicit(params)

    async def elicit(self, params: Json) -> Json:
        id, gateway, answer = f"ask-{os.urandom(12).hex()}", self.gateway, None
        self.request.send(jsonrpc.request(id, ELICIT, params))
        try:
            answer = await gateway.pubsub.receive(self.client.topic("answer", id), gateway.settings.answer_seconds)
        finally:
            if answer is None:
                self.request.send(notification(CANCELLED, {"requestId": id}))
        return answer or CANCEL

    # Progress

    def _on_progress(self, event: CallProgress) -> None:
        self._progress_reports += 1
        done = self._progress_reports if event.done is None else event.done
        fields = {"progress": done, "total": event.total, "message": event.message}
        self.send_progress({key: value for key, value in fields.items() if value is not None})

    def send_progress(self, progress: Json) -> None:
        if (token := self.request.message.meta.get("progressToken")) is not None:
            self.request.send(notification(PROGRESS, {"progressToken": token, **progress}))


class _RelayedTool(Tool):
    """A server's tool for one call. It forwards the request's `_meta`, and keeps the server's whole result."""

    def __init__(self, tool: ServerTool, call: ClientCall) -> None:
        self.info, self._tool, self._call = tool.info, tool, call

    @property
    def schema(self) -> Json:
        return self._tool.schema

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        call = self._call
        with call.gateway.server_slot(call.server, call.client):
            raw = await self._tool.call(arguments, context, forwardable(call.request.message.meta))
        call.upstream = UpstreamResult(raw, parsed := read_result(raw))
        return parsed


class _RelayedFetch(Fetch):
    """Reads a resource or gets a prompt for one call, and keeps the server's whole result."""

    def __init__(self, kind: ItemKind, call: ClientCall) -> None:
        super().__init__(kind)
        self._call = call

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        call, params = self._call, dict(arguments)
        if (server := call.client.agent.server(params.pop("server"))) is None:
            raise ToolError(f"Server {arguments['server']} is gone.")
        if meta := forwardable(call.request.message.meta):
            params["_meta"] = meta
        try:
            with call.gateway.server_slot(server.config.name, call.client):
                raw = await server.request(call.method, params, context.progress, context.elicitor)
        except ServerError as error:
            call.failure = error
            raise
        blocks: list[object] = []
        if call.is_hooked:  # the client gets `raw`, so only a hook needs the content as text
            blocks += ({"type": "resource", "resource": each} for each in as_list(raw.get("contents")))
            blocks += (as_dict(each).get("content") for each in as_list(raw.get("messages")))
        call.upstream = UpstreamResult(raw, parsed := read_result({"content": blocks}))
        return parsed
