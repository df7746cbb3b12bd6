"""The store of one project, or of one deployment on Redis."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from typing import ParamSpec, TypeVar

from capgraph.store.approvals import ApprovalTable, RememberedRules
from capgraph.store.backend import Busy, StoreBackend, Table
from capgraph.store.conversations import Conversations, Labels, Vouched, key_of
from capgraph.store.embedded import EmbeddedBackend
from capgraph.store.quotas import Quotas
from capgraph.system.folders import project_folder

P = ParamSpec("P")
T = TypeVar("T")

_OPEN_SECONDS = 86_400
"""A conversation without a transcript has no lease to show that it is open, so it counts as open for this long."""


class Store:
    """Safe across threads and processes. Every operation may raise `StoreDown`."""

    def __init__(self, root: str, url: str | None = None, prefix: str = "capgraph", lease_seconds: float = 15) -> None:
        """Stores with the same Redis `url` and `prefix` share state. A dead worker's lease lasts `lease_seconds`."""
        self.url, self.prefix = url, prefix
        self._files = EmbeddedBackend(project_folder(root))
        self._backend: StoreBackend = self._files
        if url is not None:
            from capgraph.store.redis import RedisBackend  # needs an extra, which is slow to import

            self._backend = RedisBackend(url, prefix, lease_seconds)
        self.approvals = ApprovalTable(self._backend)
        self.labels = Labels(self._backend)
        self.remembered = RememberedRules(self._backend)
        self.quotas = Quotas(self._backend)
        self.vouched = Vouched(self._backend)

    @property
    def shared(self) -> bool:
        """Whether other machines may use it too."""
        return self.url is not None

    def conversations(self, principal: str | None = None) -> Conversations:
        return Conversations(self._backend, self._files, principal)

    def table(self, name: str, kind: type[T]) -> Table[T]:
        return Table(self._backend, name, kind)

    async def run(self, operation: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Do an operation from async code. Redis may be far away or hung, so its operations take a thread."""
        if not self.shared:
            return operation(*arguments, **options)
        import asyncio  # a one-shot process never needs it

        return await asyncio.to_thread(operation, *arguments, **options)

    def touch(self, key: str) -> None:
        """Record a conversation's last use, for `prune`. Those of hosts, gateways and frameworks have no transcript."""
        _last_used(self._backend).put(key, (key, time.time()))

    def prune(self, before: float) -> list[str]:
        """Delete the conversations last used before that time, and return their keys.

        A conversation that is open, or that has an approval still to use, stays. With Redis, this machine's files are
        pruned too, since a conversation that was left there would come back.
        """
        waiting = {approval.conversation for approval in self.approvals.all()}
        backends = dict.fromkeys((self._files, self._backend))
        pruned = [key for backend in backends for key in _prune_transcripts(backend, before, waiting)]
        kept = {key_of(owner, id) for each in backends for owner in each.owners() for id in each.conversations(owner)}
        for backend in backends:
            for key, used in _last_used(backend).all():
                is_kept = key in kept or waiting & {key, key.rpartition("@")[0]}
                if used < min(before, time.time() - _OPEN_SECONDS) and not is_kept:
                    _forget(backend, key)
                    pruned.append(key)
        return list(dict.fromkeys(pruned))

    def ping(self) -> None:
        self._backend.ping()

    def close(self) -> None:
        self._backend.close()


def _prune_transcripts(backend: StoreBackend, before: float, kept: Collection[str | None]) -> Iterator[str]:
    for owner in backend.owners():
        for conversation, modified in backend.conversations(owner).items():
            if modified < before and conversation not in kept:
                with suppress(Busy), closing(backend.lease(owner, conversation)) as lease:
                    if backend.modified(owner, conversation) == modified:
                        lease.erase()
                        _forget(backend, key := key_of(owner, conversation))
                        yield key


def _forget(backend: StoreBackend, key: str) -> None:
    Labels(backend).forget(key)
    Quotas(backend).forget(key)
    _last_used(backend).take(key)


def _last_used(backend: StoreBackend) -> Table[tuple[str, float]]:
    """Each row repeats its key, since a table lists only its values."""
    return Table(backend, "last_used", tuple[str, float])
