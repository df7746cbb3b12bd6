"""What the policy remembers between calls: labels, vouched values, and saved approvals."""

import time
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256

from capgraph.store.backend import Row, StoreBackend, Table

_VOUCHED_SECONDS = 30 * 24 * 3600
"""A value that has expired only makes a call ask."""


class Vouched:
    """The values that a conversation's user or a trusted tool has named. Each is one row, and only a digest is kept."""

    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "vouched", bool)

    def add(self, conversation: str, values: Collection[str]) -> None:
        row = Row(True, time.time() + _VOUCHED_SECONDS)
        if rows := {_key(conversation, value): row for value in values}:
            self._table.update_many(list(rows), lambda _: rows)

    def among(self, conversation: str, values: Collection[str]) -> set[str]:
        return {value for value in values if self._table.get(_key(conversation, value))}


def _key(conversation: str, value: str) -> str:
    return sha256(ascii((conversation, value)).encode()).hexdigest()[:32]


class Labels:
    """The labels of each conversation. They only accumulate."""

    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "labels", dict[str, str])

    def of(self, conversation: str) -> dict[str, str]:
        """Each label, with what first brought it."""
        return self._table.get(conversation) or {}

    def add(self, conversation: str, labels: Mapping[str, str]) -> dict[str, str]:
        """Returns all of them. A label that is there already keeps its source."""
        return self._table.update(conversation, lambda old: Row({**labels, **(old or {})}))[1] or {}

    def forget(self, conversation: str) -> None:
        self._table.take(conversation)


class Remembered:
    """The allow rules that each principal has saved by answering "always allow"."""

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
