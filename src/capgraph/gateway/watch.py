"""Noticing that the configuration's files have changed."""

import asyncio
import os
from collections.abc import Callable, Sequence

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 0.05
_MOST_WAITS = 40

Stamps = list[tuple[int, int, int] | None]


class Watch:
    """It looks before every request, so that an edit binds the very next call, and between requests too."""

    def __init__(self, files: Sequence[str], reload: Callable[[], Sequence[str]]) -> None:
        """`reload` reads the configuration again, and gives the files that it consulted."""
        self._files, self._reload = files, reload
        self._stamps = self._look()
        self._looked = False
        self._reloading: asyncio.Task[None] | None = None

    async def current(self) -> None:
        """Return once the configuration in force is what the files say."""
        if not self._looked and not self._reloading:
            # Requests that arrived together share one look.
            self._looked = True
            asyncio.get_running_loop().call_soon(self._forget)
            if self._look() != self._stamps:
                self._reloading = asyncio.create_task(self._settle_and_reload())
        if self._reloading:
            await asyncio.shield(self._reloading)

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.current()

    def _forget(self) -> None:
        self._looked = False

    async def _settle_and_reload(self) -> None:
        try:
            for _ in range(_MOST_WAITS):
                # A file that was emptied in order to be written is a sound policy that denies nothing.
                self._stamps = self._look()
                await asyncio.sleep(_SETTLE_SECONDS)
                if self._look() != self._stamps:
                    continue
                watched, self._files = self._files, self._reload()
                if watched == self._files and self._look() == self._stamps:
                    return
        finally:
            self._reloading = None

    def _look(self) -> Stamps:
        # Most of the files are absent, and `access` says so without the cost of an exception.
        return [_stamp(path) if os.access(path, os.F_OK) else None for path in self._files]


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
