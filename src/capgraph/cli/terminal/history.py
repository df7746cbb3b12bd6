"""What the user has typed in this project, kept in their state folder."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

from msgspec import DecodeError, Struct, json
from prompt_toolkit.history import History

from capgraph.core.text import encodable
from capgraph.system.files import Journal

VERSION = 1
_RECALLED = 2000


class _Line(Struct, frozen=True):
    version: int
    text: Any = None


class StoredHistory(History):
    """A file that cannot be used costs a warning and the history, and never the conversation."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._path = path
        self._warn = warn
        self._usable = True

    def load_history_strings(self) -> Iterable[str]:
        lines: list[_Line] = []
        try:
            with suppress(FileNotFoundError), open(self._path, "rb") as file:
                for raw in deque(file, _RECALLED):
                    with suppress(DecodeError, UnicodeError):  # torn by a crash
                        lines.append(json.decode(raw, type=_Line))
        except OSError as error:
            self._give_up(f"cannot be read ({error.strerror})")
        if any(line.version > VERSION for line in lines):
            self._give_up("is from a newer capgraph. Upgrade, or delete it")
            return []
        return [line.text for line in reversed(lines) if isinstance(line.text, str)]

    def store_string(self, string: str) -> None:
        if not self._usable or string.startswith(" "):
            return
        try:
            with closing(Journal(self._path)) as journal:
                journal.append(json.encode(_Line(VERSION, encodable(string))))
        except OSError as error:
            self._give_up(f"cannot be written ({error.strerror})")

    def _give_up(self, why: str) -> None:
        self._usable = False
        self._warn(f"No history is kept, because {self._path} {why}.")
