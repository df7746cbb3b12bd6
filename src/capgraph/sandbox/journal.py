"""What one command did and was refused. Its supervisor and capgraph both append entries: a time, a kind and a subject.

supervised                  a supervisor sees the command's calls
made, made-tree, removed    it wrote a path, moved a folder that could not be listed, or removed a link
busy                        it was creating files at this time
read, write, pinned, sealed, looked, git                    it was refused a file, or looked at a hidden one
socket, listen, direct, dns, port, unpublished, refused     it was refused a connection
connected, saved            it reached a host, or capgraph saved a git config for it
seen, held, held-again, quarantined                         what `quarantine` has done about a new file
failed                      the sandbox could not start it
"""

import os
import threading
import time
from contextlib import suppress

from capgraph.core.paths import ancestors
from capgraph.sandbox.supervisor.protocol import BUSY_SECONDS, record

_TICK = 0.011
"""File times lag the clock by up to this."""
_SIGHTING_SECONDS = 0.8
"""The monitor sees a new file within this time, during which further writes may advance the file's ctime."""
_MAKING_SECONDS = 2
"""A system call is recorded before it runs, and takes effect within this time."""


class CommandJournal:
    def __init__(self, path: str) -> None:
        self.path, self._offset, self._lock = path, 0, threading.Lock()
        self._entries: dict[str, dict[str, float]] = {}

    def open(self) -> int:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def add(self, kind: str, subject: str) -> None:
        """This process remembers the entry even if the disk is full."""
        with self._lock:
            self._entries.setdefault(kind, {})[subject] = time.time()
        with suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "ab") as file:
            record(file.fileno(), kind, subject)

    def subjects(self, kind: str) -> dict[str, float]:
        """The subjects of one kind of entry, each with the time of its latest entry."""
        with self._lock, suppress(FileNotFoundError), open(self.path, "rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\0")[0]
            self._offset += len(whole) + bool(whole)
            for entry in os.fsdecode(whole).split("\0"):
                with suppress(ValueError):  # a full disk tore the entry
                    at, its_kind, subject = entry.split(" ", 2)
                    self._entries.setdefault(its_kind, {})[subject] = float(at)
        return self._entries.get(kind, {})

    @property
    def is_supervised(self) -> bool:
        """Without a supervisor, the journal cannot show who made a file."""
        return bool(self.subjects("supervised"))

    def made(self, path: str) -> bool:
        """Whether the command created or wrote this path, or a link on the way to it, since it was last quarantined."""
        made, trees, quarantined = map(self.subjects, ("made", "made-tree", "quarantined"))

        def counts(entries: dict[str, float], place: str) -> bool:
            if place not in entries:
                return False
            since = max(quarantined.get(above, 0) for above in ancestors(place))
            is_remade = since and os.path.lexists(path) and os.lstat(path).st_ctime > since + _MAKING_SECONDS
            return not (is_remade and entries[place] < since)

        return any(
            counts(trees, place) or (counts(made, place) and (place == path or os.path.islink(place)))
            for place in ancestors(path)
        )

    def made_inside(self, folder: str) -> list[str]:
        return sorted(path for path in [*self.subjects("made")] if path.startswith(f"{folder}/") and self.made(path))

    def may_have_made(self, path: str) -> bool:
        """Whether the command may have made a path that is not in the journal, going by when the path appeared."""
        changed, moments = os.lstat(path).st_ctime, [*self.subjects("busy").values()]
        return not self.is_supervised or any(-_TICK < changed - at < BUSY_SECONDS + _SIGHTING_SECONDS for at in moments)
