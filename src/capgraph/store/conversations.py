"""What is stored of a conversation: its transcript, its labels and its vouched values.

A transcript has a part for every agent in the conversation, and a part is a list of lines.
"""

import os
import re
import time
from collections.abc import Collection, Mapping
from hashlib import sha256

from capgraph.core.diagnostics import CapgraphError
from capgraph.store.backend import MAIN, Lease, Row, StoreBackend, Table
from capgraph.store.embedded import EmbeddedBackend

_NAME = re.compile(r"[\w-][\w.@-]{0,199}", re.ASCII)
_IMPORTED = ".imported"
"""The part that marks a conversation as wholly copied from files to Redis."""
_VOUCHED_SECONDS = 30 * 24 * 3600
"""Expiry is safe: a value that is no longer vouched for only makes a call ask."""


def key_of(owner: str, conversation: str) -> str:
    """A conversation's key in the tables. It includes the owner, since two principals may choose the same id."""
    return f"{conversation}@{owner}" if owner else conversation


class Conversations:
    """The transcripts of one principal."""

    def __init__(self, backend: StoreBackend, files: EmbeddedBackend, principal: str | None) -> None:
        """`files` is this machine's store. Conversations from before a move to Redis are still found there."""
        self._backend, self._files = backend, files
        self._owner = "" if principal is None else sha256(ascii(principal).encode()).hexdigest()[:32]

    def open(self, conversation: str) -> Lease:
        """Take the lease of a conversation, old or new, and only then `read` it. Raises `Busy` if it is taken."""
        if not _NAME.fullmatch(conversation):
            raise CapgraphError(f"{conversation!r} cannot name a conversation. Use letters, digits, `_`, `.` and `-`.")
        lease = self._backend.lease(self._owner, conversation)
        try:
            if self._only_in_files(conversation):
                self._import(conversation, lease)
        except BaseException:
            lease.close()
            raise
        return lease

    def read(self, conversation: str, part: str = MAIN) -> list[bytes]:
        """Empty if there is no such part. A line that a crash tore is returned as it is."""
        if not _NAME.fullmatch(conversation):
            return []
        source = self._files if self._only_in_files(conversation) else self._backend
        return source.lines(self._owner, conversation, part)

    def key(self, conversation: str) -> str:
        return key_of(self._owner, conversation)

    def exists(self, conversation: str) -> bool:
        sources = (self._backend, self._files) if _NAME.fullmatch(conversation) else ()
        return any(source.modified(self._owner, conversation) is not None for source in sources)

    def latest(self, count: int) -> list[str]:
        """Ids, newest first."""
        times = self._backend.conversations(self._owner) or self._files.conversations(self._owner)
        return sorted(times, key=times.__getitem__, reverse=True)[:count]

    def path(self, conversation: str, part: str = MAIN) -> str | None:
        """The file that holds a part. None on Redis."""
        return self._files.path(self._owner, conversation, part) if self._backend is self._files else None

    def _only_in_files(self, conversation: str) -> bool:
        return (
            self._backend is not self._files
            and self._files.modified(self._owner, conversation) is not None
            and not self._backend.lines(self._owner, conversation, _IMPORTED)
        )

    def _import(self, conversation: str, lease: Lease) -> None:
        """Copy a conversation from files to Redis. The mark goes last, so a copy that was cut short starts again."""
        lease.erase()
        folder = os.path.dirname(self._files.path(self._owner, conversation, MAIN))
        for part in (name.removesuffix(".jsonl") for name in os.listdir(folder) if name.endswith(".jsonl")):
            for line in self._files.lines(self._owner, conversation, part):
                lease.append(part, line)
        self._import_row("labels", self.key(conversation))
        self._import_row("quotas", self.key(conversation))
        lease.append(_IMPORTED, b"")

    def _import_row(self, table: str, key: str) -> None:
        if value := self._files.get(table, key):
            self._backend.update(table, [key], lambda old: {} if old[0] else {key: Row(value)})


class Labels:
    """The labels of each conversation. They only accumulate."""

    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "labels", dict[str, str])

    def of(self, conversation: str) -> dict[str, str]:
        """Each label, with the call that first brought it."""
        return self._table.get(conversation) or {}

    def add(self, conversation: str, labels: Mapping[str, str]) -> dict[str, str]:
        """Returns all the conversation's labels. A label that is there already keeps its source."""
        return self._table.update(conversation, lambda old: Row({**labels, **(old or {})}))[1] or {}

    def forget(self, conversation: str) -> None:
        self._table.take(conversation)


class Vouched:
    """The values that a conversation's user or a trusted tool has named. Each is one row, and only a digest is kept."""

    def __init__(self, backend: StoreBackend) -> None:
        self._table = Table(backend, "vouched", bool)

    def add(self, conversation: str, values: Collection[str]) -> None:
        row = Row(True, time.time() + _VOUCHED_SECONDS)
        if rows := {_digest(conversation, value): row for value in values}:
            self._table.update_many(list(rows), lambda _: rows)

    def among(self, conversation: str, values: Collection[str]) -> set[str]:
        return {value for value in values if self._table.get(_digest(conversation, value))}


def _digest(conversation: str, value: str) -> str:
    return sha256(ascii((conversation, value)).encode()).hexdigest()[:32]
