"""Quota use, reserved atomically before a call runs.

A scope, such as a conversation or a principal, has one row. There each quota's use is kept in slots by the time at
which it stops counting. Rounding that time up to a hundredth of the window bounds the row's size, and only ever
makes use count a little longer.
"""

import math
import time
from collections.abc import Sequence
from decimal import Decimal

from msgspec import Struct

from capgraph.core.diagnostics import CapgraphError
from capgraph.store.backend import Row, StoreBackend, Table, Writes

_SLOTS = 100
_NEVER = 0

Use = dict[str, dict[int, Decimal]]
"""By quota, then by the millisecond at which it lapses. Decimal, so that three charges of 0.1 fit within 0.3."""


class Charge(Struct, frozen=True):
    scope: str
    """The principal or conversation to charge. Give a conversation's key, so that pruning also deletes its use."""
    quota: str
    amount: float | Decimal
    limit: float | Decimal
    window: float | None = None
    """In seconds. Without one, use counts for ever."""


class Reservation(Struct, frozen=True):
    charges: tuple[Charge, ...]
    at: float


class OverQuota(CapgraphError):
    def __init__(self, charge: Charge, left: Decimal) -> None:
        super().__init__(f"{charge.amount} is over the quota of {charge.limit}, of which {left} is left")
        self.charge, self.left = charge, left


class Quotas:
    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "quotas", Use)

    def reserve(self, charges: Sequence[Charge]) -> Reservation:
        """Charge all or none. Raises `OverQuota`, also for an amount that is negative or not finite."""
        reservation = Reservation(tuple(charges), time.time())
        self._apply(reservation, undo=False)
        return reservation

    def release(self, reservation: Reservation) -> None:
        """Give back what was reserved for a call that then never ran."""
        self._apply(reservation, undo=True)

    def used(self, scope: str) -> dict[str, Decimal]:
        return {quota: _total(slots) for quota, slots in _current(self._table.get(scope)).items()}

    def forget(self, scope: str) -> None:
        self._table.take(scope)

    def _apply(self, reservation: Reservation, *, undo: bool) -> None:
        scopes = list({charge.scope for charge in reservation.charges})

        def change(stored: list[Use | None]) -> Writes[Use]:
            uses = dict(zip(scopes, map(_current, stored), strict=True))
            for charge in reservation.charges:
                slots = uses[charge.scope].setdefault(charge.quota, {})
                amount, slot = Decimal(str(charge.amount)), _slot(charge, reservation.at)
                left = max(Decimal(str(charge.limit)) - _total(slots), Decimal(0))
                if not undo and not (amount.is_finite() and 0 <= amount <= left):
                    raise OverQuota(charge, left)
                slots[slot] = max(slots.get(slot, 0) + (-amount if undo else amount), Decimal(0))
            return {scope: Row(use, _expiry(use)) for scope, use in uses.items()}

        if scopes:
            self._table.update_many(scopes, change)


def _slot(charge: Charge, at: float) -> int:
    if charge.window is None:
        return _NEVER
    width = max(1, int(charge.window * 1e3 / _SLOTS))
    return math.ceil((at + charge.window) * 1e3 / width) * width


def _current(use: Use | None) -> Use:
    now = time.time() * 1e3
    return {
        quota: live
        for quota, slots in (use or {}).items()
        if (live := {slot: amount for slot, amount in slots.items() if slot == _NEVER or slot > now})
    }


def _total(slots: dict[int, Decimal]) -> Decimal:
    return sum(slots.values(), Decimal(0))


def _expiry(use: Use) -> float | None:
    slots = [slot for each in use.values() for slot in each]
    return None if _NEVER in slots else max(slots) / 1e3
