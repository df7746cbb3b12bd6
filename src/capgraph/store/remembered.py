"""The allow rules that each principal has saved by answering "always allow"."""

from collections.abc import Iterable

from capgraph.store.backend import Row, StoreBackend, Table


class Remembered:
    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "remembered", list[str])

    def of(self, principal: str) -> list[str]:
        return self._table.get(principal) or []

    def add(self, principal: str, rules: Iterable[str]) -> None:
        added = tuple(rules)
        self._table.update(principal, lambda old: Row(list(dict.fromkeys((*(old or ()), *added)))))

    def forget(self, principal: str) -> bool:
        """Says whether there were any."""
        return self._table.take(principal) is not None
