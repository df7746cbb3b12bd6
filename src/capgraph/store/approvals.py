"""Approvals: requested by one process, answered by another, and then used once by any, or remembered as a rule."""

import os
import time
from collections.abc import Iterable, Sequence
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.tools import Json
from capgraph.store.backend import Row, StoreBackend, Table

_ROW_DIGITS = 12


class NotPending(CapgraphError):
    def __init__(self, id: str) -> None:
        super().__init__(f"No approval {id!r} is waiting: it is answered or expired. `capgraph approvals` lists them.")


class StoredAnswer(Struct, frozen=True):
    allowed: bool
    by: str | None = None
    message: str | None = None
    remember: bool = False


class StoredApproval(Struct, frozen=True, kw_only=True):
    id: str
    """The row's key and a random tail, so that an old id never answers a later request for the same call."""
    key: str
    """A digest of what the approval is bound to: the tool, the input, the principal, and the conversation or client."""
    tool: str
    input: Json
    agent: str | None
    principal: str | None
    conversation: str | None
    reasons: tuple[str, ...]
    created: float
    expires: float
    extra: Json = {}
    answer: StoredAnswer | None = None


class ApprovalTable:
    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "approvals", StoredApproval)

    def request(
        self,
        key: str,
        *,
        tool: str,
        input: Json,
        seconds: float,
        agent: str | None = None,
        principal: str | None = None,
        conversation: str | None = None,
        reasons: Sequence[str] = (),
        extra: Json | None = None,
    ) -> StoredApproval:
        """The approval that `key` has already, answered or not, or else a new one that expires in `seconds`."""
        row_key, now = _row_key(key), time.time()
        fresh = StoredApproval(
            id=row_key + os.urandom(3).hex(),
            key=key,
            tool=tool,
            input=input,
            agent=agent,
            principal=principal,
            conversation=conversation,
            reasons=tuple(reasons),
            created=now,
            expires=now + seconds,
            extra=extra or {},
        )
        _, kept = self._table.update(row_key, lambda old: _row(old if old and old.key == key else fresh))
        return kept or fresh

    def all(self) -> list[StoredApproval]:
        return self._table.all()

    def pending(self) -> list[StoredApproval]:
        """The approvals that nobody has answered, oldest first."""
        return sorted((each for each in self._table.all() if each.answer is None), key=lambda each: each.created)

    def get(self, id: str) -> StoredApproval | None:
        found = self._table.get(id[:_ROW_DIGITS]) if id.isascii() else None
        return found if found and found.id == id else None

    def peek(self, key: str) -> StoredApproval | None:
        """The approval of `key`, answered or not, without using it up."""
        found = self._table.get(_row_key(key))
        return found if found and found.key == key else None

    def answer(
        self, id: str, allowed: bool, *, by: str | None = None, message: str | None = None, remember: bool = False
    ) -> StoredApproval:
        """The first answer stands. A later one raises `NotPending`."""

        def answered(old: StoredApproval | None) -> Row[StoredApproval] | None:
            if old is None or old.id != id or old.answer:
                raise NotPending(id)
            return _row(replace(old, answer=StoredAnswer(allowed, by, message, remember)))

        if not self.get(id) or not (new := self._table.update(id[:_ROW_DIGITS], answered)[1]):
            raise NotPending(id)
        return new

    def take(self, key: str) -> StoredApproval | None:
        """Remove and return the approval of `key` if it is answered. If several processes race, exactly one gets it."""
        return self._remove(key, answered_only=True)

    def withdraw(self, key: str) -> None:
        self._remove(key, answered_only=False)

    def _remove(self, key: str, *, answered_only: bool) -> StoredApproval | None:
        def wanted(old: StoredApproval | None) -> bool:
            return old is not None and old.key == key and (old.answer is not None or not answered_only)

        if not wanted(self.peek(key)):  # the usual case, which needs no write lock
            return None
        old, _ = self._table.update(_row_key(key), lambda old: None if wanted(old) else _row(old))
        return old if wanted(old) else None


class RememberedRules:
    """The allow rules that each principal has saved by answering "always allow"."""

    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "remembered", list[str])

    def of(self, principal: str) -> list[str]:
        return self._table.get(principal) or []

    def add(self, principal: str, rules: Iterable[str]) -> None:
        added = tuple(rules)
        self._table.update(principal, lambda old: Row(list(dict.fromkeys((*(old or ()), *added)))))

    def forget(self, principal: str) -> bool:
        """Drop the principal's rules, and return whether there were any."""
        return self._table.take(principal) is not None


def _row_key(key: str) -> str:
    return sha256(key.encode()).hexdigest()[:_ROW_DIGITS]


def _row(approval: StoredApproval | None) -> Row[StoredApproval] | None:
    return Row(approval, approval.expires) if approval else None
