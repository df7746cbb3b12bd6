"""Approvals that wait in the store. Everything here is synchronous, so that a one-shot process can use it.

An approval has two hashes. The key identifies the call: the principal, the conversation, the tool and the exact input.
The digest covers what the person was shown: the reasons to ask, and the folder that the input is relative to. A
refusal applies if the key matches. An allow applies only if the digest matches too, and is used once.
"""

from msgspec import Struct

from capgraph.core.calls import PendingApproval, PreparedCall
from capgraph.core.json_values import json_digest
from capgraph.core.ports import Approval
from capgraph.core.rules import Decision
from capgraph.policy.context import AgentContext
from capgraph.store.approvals import ApprovalTable, StoredApproval


class Ask(Struct, frozen=True):
    """A call whose verdict is "ask", with all that identifies its approval in the store."""

    call: PreparedCall
    decision: Decision
    context: AgentContext
    conversation: str | None
    call_id: str | None = None
    """Binds the approval to one call id. None where a retry has a new id, as from a gateway's client or a host."""
    scope: str | None = None
    """Replaces the conversation's id in the key, for a caller whose retry may come under another id."""
    preview: str | None = None

    @property
    def principal(self) -> str | None:
        return self.context.principal.name if self.context.principal else None

    @property
    def account(self) -> str | None:
        """A name that a person would know, since an issuer's subject is often opaque."""
        claims = self.context.principal.claims if self.context.principal else {}
        return next((name for key in ("email", "preferred_username") if isinstance(name := claims.get(key), str)), None)

    @property
    def key(self) -> str:
        call = self.call
        return json_digest(
            self.principal, self.scope or self.conversation, self.call_id, call.tool.name, call.arguments, call.late
        )

    @property
    def reasons(self) -> list[str]:
        return [f"{reason.action}: {reason.why}" for reason in self.decision.deciding]

    @property
    def digest(self) -> str:
        return json_digest(self.reasons, self.context.cwd if self.call.tool.access == "actions" else None)


def request(store: ApprovalTable, ask: Ask, seconds: float) -> StoredApproval:
    """Get or create the call's approval. An approval that was shown with other reasons is replaced."""
    if (stored := store.peek(ask.key)) and not _covers(stored, ask):
        store.withdraw(ask.key)
    sources = [str(each.source) if each.source else None for each in ask.decision.deciding]
    return store.request(
        ask.key,
        tool=ask.call.tool.name,
        input=ask.call.arguments,
        seconds=seconds,
        agent=ask.context.definition.name,
        principal=ask.principal,
        conversation=ask.conversation,
        reasons=ask.reasons,
        extra={
            "digest": ask.digest,
            "sources": sources,
            "preview": ask.preview,
            "account": ask.account,
            "call_id": ask.call_id,
        },
    )


def take_answer(store: ApprovalTable, ask: Ask) -> Approval | None:
    """Use up the stored answer, if it still applies to this call."""
    stored = store.take(ask.key)
    if stored is None or stored.answer is None or not _covers(stored, ask):
        return None
    return Approval(stored.answer.allowed, stored.answer.remember, stored.answer.message, stored.answer.by)


def settle(store: ApprovalTable, ask: Ask, seconds: float) -> Approval | PendingApproval:
    """The stored answer, or else the approval that the call now waits for."""
    return take_answer(store, ask) or as_pending(request(store, ask, seconds))


def as_pending(stored: StoredApproval) -> PendingApproval:
    return PendingApproval(**{name: getattr(stored, name) for name in PendingApproval.__struct_fields__})


def waiting_notice(approval: PendingApproval) -> str:
    """What the model is told of a pending call when its host cannot wait."""
    return f"The call did not run: it needs approval ({'; '.join(approval.reasons)[:500]}); {how_to_allow(approval)}."


def how_to_allow(approval: PendingApproval) -> str:
    return f"ask the user to run `capgraph approvals allow {approval.id}`, then make exactly the same call again"


def _covers(stored: StoredApproval, ask: Ask) -> bool:
    return stored.extra.get("digest") == ask.digest or (stored.answer is not None and not stored.answer.allowed)
