"""One `tools/call`, `resources/read` or `prompts/get`, from the request to the executor and back."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from capgraph.core.calls import Done, Outcome, Pending, Refused
from capgraph.core.events import CallProgress
from capgraph.core.graph import ToolGraph, ToolNode
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.ports import Approval, ApprovalRequest, Context, Tool, ToolError
from capgraph.core.rules import Rule
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, ItemKind, Json
from capgraph.executor.context import RunOptions
from capgraph.gateway import elicitation
from capgraph.gateway.access import Grant
from capgraph.gateway.client import Client, current_call
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.items import ItemRef, Items, has_changed
from capgraph.gateway.results import links_in, upstream_error, wire_result
from capgraph.gateway.rpc import Message, RpcError, Send, not_found, notification
from capgraph.mcp.faults import Fault
from capgraph.mcp.protocol import (
    CANCELLED,
    ELICIT,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    MODERN,
    PROGRESS,
    forwardable,
    list_changed,
    mapping,
)
from capgraph.mcp.results import read_result
from capgraph.mcp.server import ServerTool
from capgraph.policy.rules.resources import FETCHES, Fetch
from capgraph.store.approvals import NotPending
from capgraph.store.backend import StoreDown

NOT_PERMITTED = 403
"""The JSON-RPC code for a read or a prompt that was not approved. MCP leaves positive codes to applications."""

_NOTHING = ToolResult()
_MOST_LINKS = 1_000
_MOST_WAITING = 100
_FETCH_GRAPH = ToolGraph(tuple(ToolNode(name, "loaded", (), fetch.info) for name, fetch in FETCHES.items()))


class ClientCall:
    """A call that asks its questions by server-to-client requests, as protocol versions up to 2025-11-25 do."""

    def __init__(
        self,
        gateway: Gateway,
        client: Client,
        grant: Grant,
        request: Message,
        send: Send,
        version: str,
        abilities: Json,
    ) -> None:
        """`abilities` are the client's capabilities, less those that this request's transport rules out."""
        self.field = field = "uri" if request.method == "resources/read" else "name"
        name, arguments = request.params.get(field), request.params.get("arguments")
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise RpcError(INVALID_PARAMS, f"{request.method} takes a `{field}`, and any `arguments` as an object")
        self.gateway, self.client, self.request, self.send = gateway, client, request, send
        self.name, self.arguments, self.principal = name, arguments or {}, grant.principal
        self.version, self.askable = version, "elicitation" in abilities
        self.may_approve = self.askable and elicitation.can_ask(abilities) and gateway.settings.self_approval != "never"
        self.server = ""
        """The server that it turns out to be for."""
        self.said: Json | None = None
        """What that server answered. The executor holds only a model's share of it."""
        self.read = _NOTHING
        self.failure: Fault | None = None
        self._id = f"call_{os.urandom(6).hex()}"
        self._abilities = abilities
        self._reports = 0

    @property
    def may_remember(self) -> bool:
        return self.client.kind != "anonymous" and not self.gateway.runtime.config.managed_rules_only

    async def run(self) -> Json:
        token = current_call.set(self)
        try:
            with self.gateway.traced(self.request.meta):
                if self.request.method == "tools/call":
                    return await self._call_tool()
                return await self._fetch("prompt" if self.field == "name" else "resource")
        finally:
            current_call.reset(token)
            self.said, self.read = None, _NOTHING  # a task that the call started may hold on to it

    async def _call_tool(self) -> Json:
        client, agent = self.client, self.client.agent
        if client.kind == "stdio":
            with suppress(StoreDown):  # the call will say so
                await agent.join_host(self.name, self.arguments)
        graph = agent.offered
        call = agent.meant_by(ToolCall(self._id, self.name, self.arguments), graph)
        node = graph.by_name.get(call.name)
        if node and node.state == "deferred":
            async with client.searching:  # a search that was sent just before may be loading it
                graph = agent.offered
        outcome = await self._settled(call, graph)
        if isinstance(outcome, dict):
            return outcome
        result = outcome.result
        if (node is None or node.state == "removed") and self.version == MODERN and self.name != DISPATCH_TOOL:
            raise RpcError(INVALID_PARAMS, result.text)
        if result.found:
            client.add(loaded=(tool.name for tool in agent.graph.found))
            await client.save()
            self._announce()
        for uri in links_in(self.said or {}):
            client.links[uri] = self.server
            if len(client.links) > _MOST_LINKS:
                del client.links[next(iter(client.links))]
        return wire_result(
            result,
            self.said,
            self.read,
            version=self.version,
            promises_structure=bool(node and node.tool and "outputSchema" in (node.tool.passthrough or ())),
            hooked=self.is_hooked,
            spill_folder=agent.spill_folder,
        )

    async def _fetch(self, kind: ItemKind) -> Json:
        items = Items.of(self.client)
        if (target := items.find(kind, self.name, self.client.links)) is None:
            raise not_found(kind, self.name, self.version)
        self.server, is_hidden = target.server, items.verdict(target) == "deny"
        given = {"server": target.server, self.field: target.name} | (
            {"arguments": self.arguments} if self.arguments else {}
        )
        outcome = await self._settled(ToolCall(self._id, kind.title(), given), _FETCH_GRAPH)
        if isinstance(outcome, dict):
            return outcome
        if not isinstance(outcome, Done):
            raise (
                not_found(kind, self.name, self.version) if is_hidden else RpcError(NOT_PERMITTED, outcome.result.text)
            )
        if self.failure:
            raise upstream_error(self.server, self.failure, self.version)
        if self.said is None:
            raise RpcError(INTERNAL_ERROR, outcome.result.text)
        if outcome.result.content[: len(self.read.content)] != self.read.content and self.is_hooked:
            return self._as_text(kind, outcome.result.text)
        return self._screened(self.said, target)

    def _as_text(self, kind: ItemKind, text: str) -> Json:
        """What a PostToolUse hook took out must stay out."""
        if kind == "prompt":
            return {"messages": [{"role": "user", "content": {"type": "text", "text": text}}]}
        return {"contents": [{"uri": self.name, "mimeType": "text/plain", "text": text}]}

    def _screened(self, said: Json, target: ItemRef) -> Json:
        """A folder's contents, or a prompt, may bring other resources along. Those that a rule restricts stay out."""
        items = Items.of(self.client)

        def passes(resource: object) -> bool:
            uri = mapping(resource).get("uri")
            is_other = isinstance(uri, str) and (target.kind, target.name) != ("resource", uri)
            return not (is_other and items.is_restricted(ItemRef("resource", target.server, str(uri))))

        key = "messages" if target.kind == "prompt" else "contents"
        if not isinstance(entries := said.get(key), list):
            raise RpcError(INTERNAL_ERROR, f"Server {target.server} answered without a list of {key}")
        if target.kind == "prompt":
            kept = [each for each in entries if passes(mapping(mapping(each).get("content")).get("resource"))]
        else:
            kept = [
                {**each, "uri": f"{target.prefix}{each.get('uri', target.name)}"}
                for each in map(mapping, entries)
                if passes(each)
            ]
        description = {"description": said["description"]} if isinstance(said.get("description"), str) else {}
        meta = forwardable(mapping(said.get("_meta")))
        return {key: kept, **description, **({"_meta": meta} if meta else {})}

    @property
    def is_hooked(self) -> bool:
        return any(hook.event == "PostToolUse" for hook in self.client.agent.hooks)

    def tool(self, name: str, found: Tool | None) -> Tool | None:
        if self.request.method != "tools/call":
            return _RelayedFetch(self)
        if isinstance(found, ServerTool):
            self.server = found.info.server or ""
            return _RelayedTool(found, self)
        return found

    # Through the executor

    async def _settled(self, call: ToolCall, graph: ToolGraph) -> Outcome | Json:
        """The call's outcome, or else a result that asks the client for its approval."""
        while isinstance(outcome := await self._execute(call, graph), Pending):
            await self._limit_waiting(outcome.approvals[0].id)
            if not (self.may_approve and outcome.request):
                break
            question = elicitation.question(outcome.request, may_remember=self.may_remember)
            if asking := await self.seek_approval(outcome.approvals[0].id, question):
                return asking
            if not self.may_approve:
                break
            graph = graph if graph is _FETCH_GRAPH else self.client.agent.offered
        await self.client.save()
        if isinstance(outcome, Pending):
            return replace(
                outcome, result=self.notice(outcome.result.text, outcome.request.suggested if outcome.request else ())
            )
        return outcome

    def notice(self, waiting: str, suggested: Sequence[Rule] = ()) -> ToolResult:
        """What the model reads of a call that waits, with the other ways to permit it."""
        lines = [waiting]
        if self.principal and self.gateway.settings.approvers:
            lines.append("An approver can also answer it on this gateway's page, /approvals.")
        if suggested:
            lines.append(f"The user can also permit it by allowing: {', '.join(map(str, suggested))}")
        return ToolResult.error("\n".join(lines))

    async def _execute(self, call: ToolCall, graph: ToolGraph) -> Outcome:
        """Calls of servers' tools run side by side, as they would with no gateway between."""
        client, node = self.client, graph.by_name.get(call.name)
        options = RunOptions(
            pause=True,
            approver=self._approve_running if self.may_approve else None,
            elicitor=self._elicit if self.askable else None,
            on_progress=self._progress,
            scope=client.approval_scope,
            host=client.host,
            reads_files=True,
        )
        run, started = self.gateway.runtime.executor.run, time.perf_counter()
        if call.name == SEARCH_TOOL:
            async with client.searching:
                [outcome] = await run(client.agent, graph, [call], options)
        elif node and node.tool and node.tool.server is None and graph is not _FETCH_GRAPH:
            async with client.turns.take() as await_turn:
                [outcome] = await run(client.agent, graph, [call], replace(options, await_turn=await_turn))
        else:
            [outcome] = await run(client.agent, graph, [call], options)
        if metrics := self.gateway.metrics:
            server = self.server or (node and node.tool and node.tool.server) or ""
            seconds = time.perf_counter() - started
            metrics.count(server, self.request.method or "", _verdict(outcome), seconds, failed=outcome.result.is_error)
        return outcome

    async def _limit_waiting(self, id: str) -> None:
        """A client that asks without end withdraws its own oldest approvals, and does not bury everybody else's."""
        waiting, store = self.client.approvals, self.gateway.runtime.store
        waiting[id] = None
        if len(waiting) > _MOST_WAITING:
            del waiting[oldest := next(iter(waiting))]
            if (stored := await store.run(store.approvals.get, oldest)) and stored.answer is None:
                await store.run(store.approvals.withdraw, stored.key)

    # Asking the client

    async def seek_approval(self, id: str, question: Json) -> Json | None:
        """Have the approval answered, or give a result that asks for that."""
        with suppress(NotPending):  # somebody else was quicker, and their answer stands
            await self.store_answer(id, await self.ask(question))
        await self.gateway.reloader.current()  # the call is judged afresh, and a person may have taken a while
        return None

    async def store_answer(self, id: str, answer: Json) -> None:
        """Without a person's answer the approval goes on waiting, and the client is given its id."""
        if approval := self._approval(answer):
            store, how = self.gateway.runtime.store, {"by": approval.by, "message": approval.message}
            await store.run(lambda: store.approvals.answer(id, approval.allowed, remember=approval.remember, **how))
        else:
            self.may_approve = False

    async def _approve_running(self, request: ApprovalRequest) -> Approval:
        answer = await self.ask(elicitation.question(request, may_remember=self.may_remember))
        await self.gateway.reloader.current()
        return self._approval(answer) or Approval(False, message="nobody answered")

    def _approval(self, answer: Json) -> Approval | None:
        approval = elicitation.approval(answer, may_remember=self.may_remember, host=self.client.host)
        return replace(approval, by=self.principal.name) if approval and self.principal else approval

    async def ask(self, params: Json) -> Json:
        id = f"ask-{os.urandom(12).hex()}"
        self.send({"jsonrpc": "2.0", "id": id, "method": ELICIT, "params": params})
        answer = None
        try:
            answer = await self.gateway.bus.receive(answer_topic(self.client, id), self.gateway.settings.answer_seconds)
        finally:
            if answer is None:
                self.send(notification(CANCELLED, {"requestId": id}))
        return answer or elicitation.CANCEL

    async def _elicit(self, params: Json) -> Json:
        if not elicitation.can_ask(self._abilities, params.get("mode", "form")):
            return elicitation.DECLINE
        if params.get("mode") == "url" and self.version != MODERN:
            # An older client insists on an id, and a newer server gives none.
            params = {"elicitationId": os.urandom(12).hex(), **params}
        return await self.ask(params)

    # Telling the client

    def report(self, progress: Json) -> None:
        if (token := self.request.meta.get("progressToken")) is not None:
            self.send(notification(PROGRESS, {"progressToken": token, **progress}))

    def _progress(self, event: CallProgress) -> None:
        self._reports += 1
        done = self._reports if event.done is None else event.done
        fields = {"progress": done, "total": event.total, "message": event.message}
        self.report({key: value for key, value in fields.items() if value is not None})

    def _announce(self) -> None:
        """Over HTTP the news goes with the call, since the client's own stream may be on another replica, or absent."""
        if self.client.kind != "session":
            self.client.announce()
        elif self.client.lists_found:
            has_changed(self.client, "tools")  # so that its stream does not repeat it
            self.send(notification(list_changed("tools"), {}))


class _RelayedTool(Tool):
    """A server's tool for one call."""

    def __init__(self, tool: ServerTool, call: ClientCall) -> None:
        self.info, self._tool, self._call = tool.info, tool, call

    @property
    def schema(self) -> Json:
        return self._tool.schema

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        call = self._call
        with call.gateway.place_at(call.server, call.client):
            call.said = await self._tool.call(arguments, context, forwardable(call.request.meta))
        call.read = read_result(call.said)
        return call.read


class _RelayedFetch(Fetch):
    def __init__(self, call: ClientCall) -> None:
        super().__init__("prompt" if call.field == "name" else "resource")
        self._call = call

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        call, params = self._call, dict(arguments)
        if (server := call.client.agent.server(params.pop("server"))) is None:
            raise ToolError(f"Server {arguments['server']} is gone.")
        params |= {"_meta": meta} if (meta := forwardable(call.request.meta)) else {}
        try:
            with call.gateway.place_at(server.config.name, call.client):
                call.said = await server.request(call.request.method or "", params, context.progress, context.elicitor)
        except Fault as fault:
            call.failure = fault
            raise
        if call.is_hooked:  # no model reads the text, so only a hook has a use for it
            call.read = read_result({"content": _blocks(call.said)})
        return call.read


def _blocks(said: Json) -> list[object]:
    contents, messages = (each if isinstance(each := said.get(key), list) else [] for key in ("contents", "messages"))
    return [
        *({"type": "resource", "resource": each} for each in contents),
        *(mapping(each).get("content") for each in messages),
    ]


def _verdict(outcome: Outcome) -> str:
    if isinstance(outcome, Refused):
        return "deny" if outcome.decision else "invalid"
    return "allow" if isinstance(outcome, Done) else "ask"


def answer_topic(client: Client, id: object) -> str:
    return f"{client.key}:answer:{id!r}"
