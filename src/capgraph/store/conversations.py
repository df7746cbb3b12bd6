"""One principal's conversations. Each has a part for every agent in it, and a part is a list of lines."""

import os
import re
from hashlib import sha256

from capgraph.core.diagnostics import CapgraphError
from capgraph.store.backend import MAIN, Lease, Row, StoreBackend
from capgraph.store.embedded import Embedded

_NAME = re.compile(r"[\w-][\w.@-]{0,199}", re.ASCII)
_IMPORTED = ".imported"


def key_of(owner: str, conversation: str) -> str:
    """What names a conversation in the tables. Two principals may choose the same id."""
    return f"{conversation}@{owner}" if owner else conversation


class Conversations:
    def __init__(self, backend: StoreBackend, files: Embedded, principal: str | None) -> None:
        """`files` is this machine's store. Conversations from before a move to Redis are still found there."""
        self._backend, self._files = backend, files
        self._owner = "" if principal is None else sha256(ascii(principal).encode()).hexdigest()[:32]

    def open(self, conversation: str) -> Lease:
        """Take the lease of a conversation, old or new, and only then `read` it. Raises `Busy` if another has it."""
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
        """The mark goes last, so an import that was cut short is begun again."""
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
