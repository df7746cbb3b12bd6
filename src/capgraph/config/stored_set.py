"""A versioned set of strings in the user's state folder, which several processes may add to at once."""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec import DecodeError, json

from capgraph.config.syntax.nodes import Malformed
from capgraph.config.syntax.text import read_text
from capgraph.core.diagnostics import CapgraphError
from capgraph.system.files import locked, write_atomic
from capgraph.system.folders import project_folder

VERSION = 1


class StoredSet:
    def __init__(self, root: str | os.PathLike[str], name: str, key: str) -> None:
        self.root = os.path.realpath(root)
        self.path = project_folder(self.root, name)
        self._key = key

    def read(self) -> list[str]:
        """Raises `Malformed`."""
        text = read_text(self.path)
        if text is None:
            return []
        with suppress(DecodeError, RecursionError):
            match json.decode(text):
                case {"version": int(version)} if version > VERSION:
                    message = f"a newer capgraph wrote this file (format {version}; this one reads {VERSION})"
                    raise Malformed(message, remedy="upgrade capgraph, or delete the file to start afresh")
                case {"version": int(), self._key: list(items)} if all(isinstance(item, str) for item in items):
                    return items
        raise Malformed("the file is damaged", remedy="mend it, or delete it to start afresh")

    def add(self, items: Iterable[str]) -> None:
        """A file that cannot be read is left as it is."""
        try:
            with locked(f"{self.path}.lock"):
                merged = list(dict.fromkeys([*self.read(), *items]))
                document = json.encode({"version": VERSION, "project": ascii(self.root)[1:-1], self._key: merged})
                write_atomic(self.path, json.format(document) + b"\n", mode=0o600)
        except Malformed as fault:
            raise CapgraphError(f"{self.path}: {fault} ({fault.remedy})") from None
        except OSError as error:
            raise self._unwritable(error) from None

    def clear(self) -> bool:
        """Whether there was anything to clear."""
        if not os.path.lexists(self.path):
            return False
        try:
            with locked(f"{self.path}.lock"), suppress(FileNotFoundError):
                os.unlink(self.path)
        except OSError as error:
            raise self._unwritable(error) from None
        return True

    def _unwritable(self, error: OSError) -> CapgraphError:
        return CapgraphError(f"cannot write {self.path}: {error.strerror} (XDG_STATE_HOME moves this folder)")
