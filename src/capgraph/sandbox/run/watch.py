"""Keeping watch over the paths that one command must not create or change."""

import os
import threading
from contextlib import ExitStack

from capgraph.core.actions import Sandboxed
from capgraph.core.paths import within_any
from capgraph.sandbox.guards import search_unlocking
from capgraph.sandbox.layout import Access
from capgraph.sandbox.planner import CommandPlan, Planner
from capgraph.sandbox.quarantine import Record


class Watch:
    """Each method raises `ToolError` if a planted file cannot be moved. The record then stays, for the next sweep."""

    def __init__(self, plan: CommandPlan, planner: Planner, call: Sandboxed, cleanup: ExitStack) -> None:
        self._plan, self._planner, self._call = plan, planner, call
        self._record = Record(plan.guards)
        self.journal, self.journal_descriptor = self._record.journal, self._record.publish(cleanup)
        self._stamps = plan.guards.stamps()
        self._closed = {zone.path for zone in plan.layout.zones}
        self._lock, self._has_ended = threading.Lock(), False

    def patrol(self) -> tuple[list[str], dict[str, Access]]:
        """Move planted files before another program reads them. It runs in a thread.

        Gives notes, and the paths that rules close and that somebody else has made since the command began.
        """
        with self._lock:
            if self._has_ended:
                return [], {}
            notes, guards, layout = self._record.enforce(), self._plan.guards, self._plan.layout
            found = self._planner.search()
            # What lies deeper is moved only at the end: a checkout that is under way is not yet a faithful copy.
            for path in guards.intruders(found.paths) if guards.tops else ():
                notes += self._record.hold_if_doubtful(path)
            new: dict[str, Access] = {
                path: access
                for path, access in self._planner.closed(found, self._call).items()
                if path not in self._closed and layout.zone(path).access not in (access, "none")
                if self.journal.is_supervised and not self.journal.made(path)
            }
            # A guarded file that has stayed is somebody else's now, and is decided about only once.
            stayed = {*guards.absent.intersection(self.journal.subjects("seen")), *self.journal.subjects("held")}
            new |= {path: "read" for path in stayed - self._closed if path not in new}
            self._closed.update(new)
            return notes, new

    def accept_change(self, path: str) -> None:
        self._stamps.pop(path, None)

    def settle(self) -> list[str]:
        """Search the project, and give all that was done about this command's files, by whichever process."""
        guards, record = self._plan.guards, self._record
        if not guards.tops:
            return []
        with self._lock:
            found = search_unlocking(self._planner.search, guards)
            record.enforce(found.paths)
            for path in sorted(self._planner.frozen(found, self._call) - self._plan.frozen):
                is_direct = os.path.realpath(folder := os.path.dirname(path)) == folder
                if is_direct and within_any(path, guards.writable):
                    record.take_planted(path, "a rule closes to commands")
        changed = (path for path, stamp in guards.stamps().items() if self._stamps.get(path, stamp) != stamp)
        warning = "The protected file {} changed while the command ran. Unless the user changed it, check it."
        return [*record.report(), *map(warning.format, changed)]

    def glance(self) -> list[str]:
        """Check only the paths that are known by name, which needs no search."""
        with self._lock:
            return self._record.enforce()

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            self._record.discard()
