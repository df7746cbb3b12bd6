"""The values that a conversation's user or a trusted tool has named. Each is one row, and only a digest is kept."""

import time
from collections.abc import Collection
from hashlib import sha256

from capgraph.store.backend import Row, StoreBackend, Table

_SECONDS = 30 * 24 * 3600
"""A value that has expired only makes a call ask."""


class Vouched:
    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "vouched", bool)

    def add(self, conversation: str, values: Collection[str]) -> None:
        row = Row(True, time.time() + _SECONDS)
        if rows := {_key(conversation, value): row for value in values}:
            self._table.update_many(list(rows), lambda _: rows)

    def among(self, conversation: str, values: Collection[str]) -> set[str]:
        return {value for value in values if self._table.get(_key(conversation, value))}


def _key(conversation: str, value: str) -> str:
    return sha256(ascii((conversation, value)).encode()).hexdigest()[:32]
