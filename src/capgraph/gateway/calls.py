"""One `tools/call`, from the request to the executor and back."""

import os
from contextlib import AsyncExitStack

from capgraph.core.calls import Outcome
from capgraph.core.events import CallProgress
from capgraph.core.messages import ToolCall
from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.tools import SEARCH_TOOL, Json
from capgraph.executor.context import RunOptions
from capgraph.gateway import asking
from capgraph.gateway.client import Client, ClientAbilities
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.guest import relays
from capgraph.gateway.results import Relay, wire_result
from capgraph.gateway.rpc import Message, RpcError, Send, notification
from capgraph.mcp.vocabulary import CANCELLED, ELICIT, INVALID_PARAMS, MODERN, PROGRESS, list_changed


class Call:
    """It asks its questions as requests of the server's own, as the generations up to 2025-11-25 do."""

    def __init__(
        self, gateway: Gateway, client: Client, request: Message, send: Send, abilities: ClientAbilities
    ) -> None:
        name, arguments = request.params.get("name"), request.params.get("arguments")
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise RpcError(INVALID_PARAMS, "tools/call takes a `name`, and `arguments` as an object")
        self.gateway, self.client, self.request, self.send = gateway, client, request, send
        self.call = ToolCall(f"call_{os.urandom(6).hex()}", name, arguments or {})
        self.may_remember = client.kind != "anonymous" and not gateway.runtime.config.managed_rules_only
        self.askable = "elicitation" in abilities.capabilities
        self._version, self._capabilities = abilities.version, abilities.capabilities
        self._reports = 0

    async def run(self) -> Json:
        found: list[Relay] = []
        relays.set(found)
        with self.gateway.traced(self.request.meta):
            result = (await self._execute()).result
        if result.found:
            await self.client.save_found()
            self._announce()
        return wire_result(
            result,
            found[0] if found else None,
            version=self._version,
            hooked=any(hook.event == "PostToolUse" for hook in self.client.guest.hooks),
            spill_folder=self.gateway.spill_folder,
        )

    async def _execute(self) -> Outcome:
        """Calls of servers' tools run side by side, as they would with no gateway between."""
        client, guest = self.client, self.client.guest
        call = guest.meant_by(self.call)
        node = guest.offered.by_name.get(call.name)
        if node and node.state == "deferred":
            async with client.searching:  # a search that was sent just before may be loading it
                pass
        async with AsyncExitStack() as stack:
            await_turn = None
            if call.name == SEARCH_TOOL:
                await stack.enter_async_context(client.searching)
            elif node and node.tool and node.tool.server is None:
                await_turn = await stack.enter_async_context(client.turns.take())
            options = RunOptions(
                reads_files=True,
                approver=self.approve if asking.can_ask(self._capabilities) else None,
                elicitor=self._elicit if self.askable else None,
                on_progress=self._progress,
                await_turn=await_turn,
            )
            [outcome] = await self.gateway.runtime.executor.run(guest, guest.offered, [call], options)
        return outcome

    async def approve(self, request: ApprovalRequest) -> Approval:
        answer = await self.ask(asking.question(request, may_remember=self.may_remember))
        return await self.approval(request, answer)

    async def approval(self, request: ApprovalRequest, answer: Json) -> Approval:
        await self.gateway.watch.current()  # the executor judges once more, and a person may have taken a while
        approval = asking.approval(answer, may_remember=self.may_remember)
        if approval.remember:
            await self.client.allow(request.suggested)
        return Approval(approval.allowed, message=approval.message)

    async def ask(self, params: Json) -> Json:
        id, store = f"ask-{os.urandom(12).hex()}", self.gateway.store
        self.send({"jsonrpc": "2.0", "id": id, "method": ELICIT, "params": params})
        answer = None
        try:
            answer = await store.hear(answer_topic(self.client, id), self.gateway.settings.answer_seconds)
        finally:
            if answer is None:
                self.send(notification(CANCELLED, {"requestId": id}))
        return answer or asking.CANCEL

    def report(self, progress: Json) -> None:
        if (token := self.request.meta.get("progressToken")) is not None:
            self.send(notification(PROGRESS, {"progressToken": token, **progress}))

    async def _elicit(self, params: Json) -> Json:
        if not asking.can_ask(self._capabilities, params.get("mode", "form")):
            return asking.DECLINE
        if params.get("mode") == "url" and self._version != MODERN:
            # An older client insists on an id, and a newer server gives none.
            params = {"elicitationId": os.urandom(12).hex(), **params}
        return await self.ask(params)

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
            self.client.has_news()  # so that its stream does not repeat it
            self.send(notification(list_changed("tools"), {}))


def answer_topic(client: Client, id: object) -> str:
    return f"{client.key}:answer:{id!r}"
