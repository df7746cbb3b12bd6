"""The labels of each conversation. They only accumulate."""

from collections.abc import Mapping

from capgraph.store.backend import Row, StoreBackend, Table


class Labels:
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
