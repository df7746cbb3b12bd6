"""Watching for the paths that one command must not create or change."""

import os
import threading
from contextlib import ExitStack

from capgraph.core.paths import within_any
from capgraph.sandbox.layout import Access
from capgraph.sandbox.quarantine import CommandRecord
from capgraph.sandbox.run.job import Job


class FileMonitor:
    """Each method raises `ToolError` if a planted file cannot be moved. The record then stays, for the next sweep."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._plan, self._planner, self._sandboxed = job.plan, job.sandbox.planner, job.sandboxed
        self._protected = job.plan.protected
        self._record = CommandRecord(self._protected, os.urandom(6).hex())
        self.journal = self._record.journal
        if self._protected.tops:  # a read-only command can plant nothing
            self._record.publish(cleanup)
        self._stamps = self._protected.stamps()
        self._closed = {zone.path for zone in job.plan.layout.zones}
        self._lock, self._has_ended = threading.Lock(), False

    def scan(self) -> tuple[list[str], dict[str, Access]]:
        """Move planted files before another program reads them. This runs in a thread, while the command does.

        Returns notes, and the new paths that the supervisor must close: those that the command did not make itself.
        """
        with self._lock:
            if self._has_ended:
                return [], {}
            notes, found, journal = self._record.enforce(), self._planner.search(), self.journal
            # Deeper files are moved only at the end, since a checkout that is under way is not yet a faithful copy.
            for path in self._protected.new_paths(found.paths) if self._protected.tops else ():
                notes += self._record.disable_if_doubtful(path)
            new: dict[str, Access] = {
                path: access
                for path, access in self._planner.closed(found, self._sandboxed).items()
                if path not in self._closed and self._plan.layout.zone(path).access not in (access, "none")
                if journal.is_supervised and not journal.made(path)
            }
            # A new protected file that stays in place is never examined again, so close it to the command.
            stayed = {*self._protected.absent.intersection(journal.subjects("seen")), *journal.subjects("held")}
            new |= {path: "read" for path in stayed - self._closed if path not in new}
            self._closed.update(new)
            return notes, new

    def accept_change(self, path: str) -> None:
        self._stamps.pop(path, None)

    def settle(self) -> list[str]:
        """Search the project, and return every note on this command's files, whichever process wrote it."""
        protected, record = self._protected, self._record
        if not protected.tops:
            return []
        with self._lock:
            found = protected.search_unlocking(self._planner.search)
            record.enforce(found.paths)
            for path in sorted(self._planner.read_only(found, self._sandboxed) - self._plan.read_only):
                is_direct = os.path.realpath(folder := os.path.dirname(path)) == folder
                if is_direct and within_any(path, protected.writable):
                    record.take_planted(path, "a rule closes to commands")
        changed = (path for path, stamp in protected.stamps().items() if self._stamps.get(path, stamp) != stamp)
        warning = "The protected file {} changed while the command ran. Unless the user changed it, check it."
        return [*record.report(), *map(warning.format, changed)]

    def check_known_paths(self) -> list[str]:
        """Deal with the paths that are known by name, which needs no search."""
        with self._lock:
            return self._record.enforce()

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            self._record.discard()
