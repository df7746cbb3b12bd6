"""The approvals that wait, as a program or a person lists and answers them."""

import os

from capgraph.core.agents import AGENT_VARIABLE
from capgraph.core.calls import PendingApproval
from capgraph.core.diagnostics import CapgraphError
from capgraph.executor.approvals import as_pending
from capgraph.executor.context import running_call
from capgraph.store.approvals import NotPending
from capgraph.store.store import Store


class Approvals:
    """What `Session.approvals` gives. With `principal`, a method sees only that principal's approvals."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def pending(self, *, principal: str | None = None, conversation: str | None = None) -> list[PendingApproval]:
        """The approvals that nobody has answered, oldest first."""
        return [
            as_pending(stored)
            for stored in await self._store.run(self._store.approvals.pending)
            if principal in (None, stored.principal) and conversation in (None, stored.conversation)
        ]

    async def allow(
        self,
        id: str,
        *,
        by: str | None = None,
        principal: str | None = None,
        message: str | None = None,
        remember: bool = False,
    ) -> PendingApproval:
        """Let the call run once, when it is resumed or repeated. `by` names the approver in the audit log."""
        await self._require_answerable(id, principal)
        answer = self._store.approvals.answer
        return as_pending(await self._store.run(answer, id, True, by=by, message=message, remember=remember))

    async def deny(
        self, id: str, *, by: str | None = None, principal: str | None = None, message: str | None = None
    ) -> PendingApproval:
        """Refuse the call. The model reads `message`."""
        await self._require_answerable(id, principal)
        return as_pending(await self._store.run(self._store.approvals.answer, id, False, by=by, message=message))

    async def forget(self, principal: str) -> bool:
        """Drop a principal's remembered rules, starting with its next agent. Returns whether there were any."""
        return await self._store.run(self._store.remembered.forget, principal)

    async def _require_answerable(self, id: str, principal: str | None) -> None:
        stored = await self._store.run(self._store.approvals.get, id)
        if stored is None or principal not in (None, stored.principal):
            raise NotPending(id)
        # Compare principals and not conversations, or a model could approve its own call from a second conversation.
        call = running_call.get()
        is_own = call is not None and (call.principal.name if call.principal else None) == stored.principal
        if is_own or os.environ.get(AGENT_VARIABLE):
            raise CapgraphError("An agent cannot answer an approval. A person must, outside any tool call.")
