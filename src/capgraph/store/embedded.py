"""The default backend: tables in one SQLite file, and each conversation as a folder of JSONL files.

A lease is a file lock, which the kernel drops when its process dies. A live process never loses one.
"""

from __future__ import annotations

import os
import time
from _thread import allocate_lock  # the hook does without `threading`
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from capgraph.store.backend import FORMAT, MAIN, Busy, LeaseLost, StoreDown, Writes, newer_format
from capgraph.system.files import Journal, locked

if TYPE_CHECKING:
    from sqlite3 import Connection

_BUSY_SECONDS = 5
_LIVE = "(expires IS NULL OR expires > ?)"
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE entries (kind TEXT, key TEXT, value BLOB NOT NULL, expires REAL, PRIMARY KEY (kind, key));
CREATE INDEX expiry ON entries (expires);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class EmbeddedBackend:
    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, os.path.join(folder, "store.sqlite")
        self._lock = allocate_lock()
        self._connections: dict[int, Connection] = {}
        """By process id. A forked child may neither use nor close its parent's connection."""

    def get(self, table: str, key: str) -> bytes | None:
        if not self._exists():
            return None
        with self._database() as database:
            return _select(database, table, key)

    def all(self, table: str) -> list[bytes]:
        if not self._exists():
            return []
        with self._database() as database:
            rows = database.execute(f"SELECT value FROM entries WHERE kind = ? AND {_LIVE}", (table, time.time()))
            return [value for (value,) in rows]

    def update(self, table: str, keys: Sequence[str], change: Callable[[list[bytes | None]], Writes[bytes]]) -> None:
        with self._database() as database, database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("DELETE FROM entries WHERE expires <= ?", (time.time(),))
            for key, row in change([_select(database, table, key) for key in keys]).items():
                if row:
                    database.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", (table, key, row.value, row.expires))
                else:
                    database.execute("DELETE FROM entries WHERE kind = ? AND key = ?", (table, key))

    def ping(self) -> None:
        self.get("", "")

    def close(self) -> None:
        with self._lock:
            if database := self._connections.pop(os.getpid(), None):
                database.close()

    def _exists(self) -> bool:
        """Reading must create nothing. A missing file is an empty store, but a file that we may not see is an error."""
        if os.getpid() in self._connections:
            return True
        with _failing_closed(self._file), suppress(FileNotFoundError):
            return bool(os.stat(self._file))
        return False

    @contextmanager
    def _database(self) -> Iterator[Connection]:
        import sqlite3  # slow to import, and many processes make a store and never open it

        with self._lock, _failing_closed(self._file, sqlite3.Error):
            if os.getpid() not in self._connections:
                # SQLite does not wait for other processes while it switches to WAL, so opening takes a lock of our own.
                with locked(f"{self._file}.lock"):
                    with suppress(FileExistsError):
                        os.close(os.open(self._file, os.O_CREAT | os.O_EXCL, 0o600))
                    database = sqlite3.connect(self._file, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
                    self._prepare(database)
                self._connections[os.getpid()] = database
            yield self._connections[os.getpid()]

    def _prepare(self, database: Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            database.close()
            raise newer_format(self._file, version)
        if version == 0:
            database.executescript(_SCHEMA)
        database.execute("PRAGMA synchronous = NORMAL")

    # Conversations

    def path(self, owner: str, conversation: str, part: str) -> str:
        return os.path.join(self._folder_of(owner), conversation, f"{part}.jsonl")

    def lease(self, owner: str, conversation: str) -> _FileLease:
        return _FileLease(os.path.join(self._folder_of(owner), conversation))

    def lines(self, owner: str, conversation: str, part: str) -> list[bytes]:
        path = self.path(owner, conversation, part)
        with _failing_closed(path), suppress(FileNotFoundError), open(path, "rb") as file:
            return [line.removesuffix(b"\n") for line in file]
        return []

    def modified(self, owner: str, conversation: str) -> float | None:
        path = self.path(owner, conversation, MAIN)
        with _failing_closed(path), suppress(FileNotFoundError, NotADirectoryError):
            return os.path.getmtime(path)
        return None

    def conversations(self, owner: str) -> dict[str, float]:
        return {name: at for name in _names(self._folder_of(owner)) if (at := self.modified(owner, name)) is not None}

    def owners(self) -> list[str]:
        return ["", *_names(os.path.join(self._folder, "principals"))]

    def _folder_of(self, owner: str) -> str:
        return os.path.join(self._folder, *(("principals", owner) if owner else ("conversations",)))


class _FileLease:
    def __init__(self, folder: str) -> None:
        self._folder, self._held = folder, ExitStack()
        self._journals: dict[str, Journal] = {}
        self._open = True
        with _failing_closed(folder):
            try:
                self._held.enter_context(locked(os.path.join(folder, f"{MAIN}.jsonl.lock"), wait=False))
            except BlockingIOError:
                raise Busy from None

    def append(self, part: str, line: bytes) -> None:
        if not self._open:
            raise LeaseLost
        if part not in self._journals:
            self._journals[part] = Journal(os.path.join(self._folder, f"{part}.jsonl"))
        with _failing_closed(self._journals[part].path):
            self._journals[part].append(line)
        if part != MAIN:  # a conversation may have thousands of subagents, and a process only so many descriptors
            self._journals.pop(part).close()

    def erase(self) -> None:
        import shutil

        with _failing_closed(self._folder):
            shutil.rmtree(self._folder)

    def close(self) -> None:
        self._open = False
        for journal in self._journals.values():
            journal.close()
        self._held.close()


def _select(database: Connection, table: str, key: str) -> bytes | None:
    query = f"SELECT value FROM entries WHERE kind = ? AND key = ? AND {_LIVE}"
    row = database.execute(query, (table, key, time.time())).fetchone()
    return row[0] if row else None


def _names(folder: str) -> list[str]:
    with _failing_closed(folder), suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


@contextmanager
def _failing_closed(path: str, kind: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (OSError, kind) as error:
        cause = getattr(error, "strerror", None) or error
        raise StoreDown(f"Cannot use {path}: {cause}. Mend that, or set XDG_STATE_HOME to another folder.") from None
