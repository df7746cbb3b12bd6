"""What one command did and was refused, as its supervisor wrote it down."""

import os
import threading
from contextlib import suppress

from capgraph.sandbox.layout import lineage
from capgraph.sandbox.supervisor.instructions import BUSY_SECONDS, record

_TICK = 0.011
"""File times lag the clock by up to this."""
_SIGHTING_SECONDS = 0.8
"""A patrol sees a new file within this time, before which the command may have moved its change time on."""
_MAKING_SECONDS = 2
"""A call is written down before it runs, and has had its effect by this much later."""


class CommandJournal:
    def __init__(self, path: str) -> None:
        self.path, self._offset, self._lock = path, 0, threading.Lock()
        self._entries: dict[str, dict[str, float]] = {}
        """By kind and subject, the time of the latest."""

    def open(self) -> int:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def add(self, kind: str, subject: str) -> None:
        with suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "ab") as file:
            record(file.fileno(), kind, subject)

    @property
    def is_supervised(self) -> bool:
        """Otherwise nothing is known of who made a file."""
        return bool(self.subjects("supervised"))

    def subjects(self, kind: str) -> dict[str, float]:
        with self._lock, suppress(FileNotFoundError), open(self.path, "rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\0")[0]
            self._offset += len(whole) + bool(whole)
            for entry in os.fsdecode(whole).split("\0"):
                with suppress(ValueError):  # a full disk tore it
                    time, its_kind, subject = entry.split(" ", 2)
                    self._entries.setdefault(its_kind, {})[subject] = float(time)
        return self._entries.get(kind, {})

    def made(self, path: str) -> bool:
        """Whether the command created or wrote this path, or a link on the way to it, since it was last quarantined."""
        made, trees, taken = map(self.subjects, ("made", "made-tree", "quarantined"))

        def counts(time: float | None, place: str) -> bool:
            since = max(taken.get(above, 0) for above in lineage(place))
            is_stale = since and os.path.lexists(path) and os.lstat(path).st_ctime > since + _MAKING_SECONDS
            return time is not None and not (is_stale and time < since)

        return any(
            counts(trees.get(place), place)
            or (counts(made.get(place), place) and (place == path or os.path.islink(place)))
            for place in lineage(path)
            if place in made or place in trees
        )

    def may_have_made(self, path: str) -> bool:
        """For a path that is not in the journal: whether that proves nothing, since it appeared at a busy moment."""
        changed = os.lstat(path).st_ctime
        moments = [*self.subjects("busy").values()]
        return not self.is_supervised or any(-_TICK < changed - at < BUSY_SECONDS + _SIGHTING_SECONDS for at in moments)

    def made_inside(self, folder: str) -> list[str]:
        return sorted(path for path in [*self.subjects("made")] if path.startswith(f"{folder}/") and self.made(path))
