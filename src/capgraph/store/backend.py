"""The interface of a store's backend, and typed tables on top of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import DecodeError, Struct, json

from capgraph.core.diagnostics import CapgraphError

FORMAT = 1
MAIN = "main"
"""The part of a conversation that its main thread writes."""

T = TypeVar("T")


class StoreDown(CapgraphError):
    """The store cannot be used. Nothing that depends on it may be allowed."""


class Busy(CapgraphError):
    def __init__(self) -> None:
        super().__init__("Another capgraph process is in this conversation. End that one first.")


class LeaseLost(StoreDown):
    def __init__(self) -> None:
        super().__init__("This process no longer holds the conversation, and another may have resumed it.")


def newer_format(where: str, found: object) -> StoreDown:
    return StoreDown(f"{where}: format version {found} is newer than {FORMAT}. Upgrade capgraph.")


class Row(Struct, Generic[T], frozen=True):
    value: T
    expires: float | None = None
    """In seconds since the epoch."""


Writes = Mapping[str, Row[T] | None]
"""The rows to replace, by key. None deletes one."""


class Lease(Protocol):
    """The right to append to one conversation. It ends with `close`, or with its process."""

    def append(self, part: str, line: bytes) -> None:
        """Add a line to one agent's part. Raises `LeaseLost` and adds nothing if the lease has run out."""

    def erase(self) -> None:
        """Delete the whole conversation."""

    def close(self) -> None: ...


class StoreBackend(Protocol):
    """`owner` is a digest of a principal's name, and empty for no principal."""

    def get(self, table: str, key: str) -> bytes | None: ...

    def all(self, table: str) -> list[bytes]: ...

    def update(self, table: str, keys: Sequence[str], change: Callable[[list[bytes | None]], Writes[bytes]]) -> None:
        """Read the rows and write what `change` returns, atomically. `change` may be run more than once."""

    def lease(self, owner: str, conversation: str) -> Lease:
        """Raises `Busy`."""

    def lines(self, owner: str, conversation: str, part: str) -> list[bytes]: ...

    def modified(self, owner: str, conversation: str) -> float | None:
        """When the conversation was last appended to. None if it does not exist."""

    def conversations(self, owner: str) -> dict[str, float]:
        """Each id with its `modified`."""

    def owners(self) -> list[str]: ...

    def ping(self) -> None: ...

    def close(self) -> None: ...


class Table(Generic[T]):
    """Values of one type by key, stored as JSON."""

    def __init__(self, backend: StoreBackend, name: str, kind: type[T]) -> None:
        self._backend, self._name, self._kind = backend, name, kind

    def get(self, key: str) -> T | None:
        return self._optional(self._backend.get(self._name, key))

    def all(self) -> list[T]:
        return [self._decode(data) for data in self._backend.all(self._name)]

    def put(self, key: str, value: T, expires: float | None = None) -> None:
        self.update(key, lambda _: Row(value, expires))

    def take(self, key: str) -> T | None:
        """Delete a value and return it. If several processes race, exactly one gets it."""
        return self.update(key, lambda _: None)[0]

    def update(self, key: str, change: Callable[[T | None], Row[T] | None]) -> tuple[T | None, T | None]:
        """Replace a value atomically, and return the old one and the new. `change` may be run more than once."""
        old = new = None

        def change_one(values: list[T | None]) -> Writes[T]:
            nonlocal old, new
            row = change(old := values[0])
            new = row.value if row else None
            return {key: row}

        self.update_many([key], change_one)
        return old, new

    def update_many(self, keys: Sequence[str], change: Callable[[list[T | None]], Writes[T]]) -> None:
        """If `change` raises, nothing is written."""

        def encoded(stored: list[bytes | None]) -> Writes[bytes]:
            rows = change([self._optional(data) for data in stored])
            return {key: Row(json.encode(row.value), row.expires) if row else None for key, row in rows.items()}

        self._backend.update(self._name, keys, encoded)

    def _optional(self, data: bytes | None) -> T | None:
        return None if data is None else self._decode(data)

    def _decode(self, data: bytes) -> T:
        try:
            return json.decode(data, type=self._kind)
        except DecodeError as error:
            raise StoreDown(f"The store holds a damaged entry among its {self._name}: {error}.") from None
