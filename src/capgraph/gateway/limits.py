"""Sharing a fixed number of slots so that no client can take them all."""

import time

from capgraph.core.diagnostics import CapgraphError

_STALLED_SECONDS = 30


class AtCapacity(CapgraphError):
    """A limit is reached, for now."""

    def __init__(self, message: str, *, is_over_share: bool = False) -> None:
        super().__init__(message)
        self.is_over_share = is_over_share
        """There is room, but not for this client."""


class Limit:
    """A client may hold no more slots than are still free, and a principal three times that.

    So one client gets at most half of the slots, the next half of the rest, and a newcomer finds a slot. These are the
    dynamic thresholds by which a network switch shares its buffer between ports.
    """

    def __init__(self, what: str, setting: str) -> None:
        self.open = 0
        self._what, self._setting = what, setting
        self._held: dict[str, int] = {}
        self._last_answer = 0.0

    def acquire(self, capacity: int, client: str, principal: str | None) -> "Slot":
        """Take a slot until the end of a `with` block. Raises `AtCapacity`."""
        held, free = self._held, capacity - self.open
        if held.get(client, 0) >= free or (principal is not None and held.get(principal, 0) >= 3 * free):
            why = "is at its limit of" if free <= 0 else "gives one client only a share of its"
            message = f"{self._what} {why} {capacity} requests at once ({self._setting}). Try again later."
            raise AtCapacity(message, is_over_share=free > 0)
        if not self.open:
            self._last_answer = time.monotonic()
        self.open += 1
        holders = (client,) if principal is None else (client, principal)
        for holder in holders:
            held[holder] = held.get(holder, 0) + 1
        return Slot(self, holders)

    def release(self, holders: tuple[str, ...], *, answered: bool) -> None:
        self.open -= 1
        if answered:
            self._last_answer = time.monotonic()
        for holder in holders:
            if (count := self._held.pop(holder)) > 1:
                self._held[holder] = count - 1

    def is_saturated(self, capacity: int) -> bool:
        """Whether some client's next request would be refused."""
        return self.open > 0 and 2 * self.open >= capacity and max(self._held.values()) >= capacity - self.open

    @property
    def is_stalled(self) -> bool:
        """Whether requests have been waiting for a while, and none has been answered in that time."""
        return self.open > 0 and time.monotonic() - self._last_answer > _STALLED_SECONDS


class Slot:
    __slots__ = ("_holders", "_limit")

    def __init__(self, limit: Limit, holders: tuple[str, ...]) -> None:
        self._limit, self._holders = limit, holders

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._limit.release(self._holders, answered=error is None)
