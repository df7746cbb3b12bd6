"""One configuration file: where it stands among the others, and where its faults are reported."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from msgspec import Struct

from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Diagnostic, Level, Scope, Source, Topic
from capgraph.core.encoding import decode_document
from capgraph.core.text import printable


class Place(Struct, frozen=True):
    """The project and the user that a load is for."""

    root: str
    home: str

    @property
    def claude_folder(self) -> str:
        moved = os.environ.get("CLAUDE_CONFIG_DIR")
        return os.path.abspath(os.path.expanduser(moved)) if moved else os.path.join(self.home, ".claude")

    @property
    def claude_state(self) -> str:
        return os.path.join(self.claude_folder if os.environ.get("CLAUDE_CONFIG_DIR") else self.home, ".claude.json")

    @lru_cache(maxsize=256)  # noqa: B019 (asked once for every rule)
    def name(self, path: str) -> str:
        """The path as the user would write it."""
        for folder, prefix in ((self.root, ""), (self.home, "~/")):
            inside = os.path.join(folder, "")
            if path.startswith(inside):
                return prefix + path.removeprefix(inside).replace(os.sep, "/")
        return path

    def absolute(self, path: str, base: str | None = None) -> str:
        """A relative path starts at `base`, or else at the root."""
        if path == "~" or path.startswith(("~/", "~\\")):
            path = self.home + path[1:]
        return os.path.normpath(os.path.join(base or self.root, path[1:] if path.startswith("//") else path))


class ConfigFile(Struct, frozen=True, kw_only=True):
    """A file, or something that speaks like one: a command-line option, an environment variable."""

    path: str
    scope: Scope
    place: Place
    diagnostics: list[Diagnostic]
    needs_trust: bool = False
    """It came with the project, and so may not be the user's own."""
    base: str | None = None
    """The folder that `/path` in its rules is anchored at. None is the project root."""
    about: Topic | None = None
    """The agent or the server whose part of the file is being read."""

    def at(self, line: int | None) -> Source:
        return Source(self.place.name(self.path), line, self.scope)

    def speaks_for_project(self, entry: object) -> bool:
        """Whether an entry that is not the project's was written for this very project, by someone who chose to."""
        root, home = self.place.root, self.place.home
        if self.scope == "cli" or root == home:
            return True
        spellings = [re.escape(root)]
        if root.startswith(home + os.sep):
            spellings.append(r"(?:~|HOME\}?|userHome\})" + re.escape(root.removeprefix(home)))
        return re.search(rf"(?:{'|'.join(spellings)})(?![\w.-])", str(entry)) is not None

    def report(self, level: Level, message: str, line: int | None, remedy: str | None) -> None:
        remedy = remedy and printable(remedy)
        self.diagnostics.append(Diagnostic(level, printable(message), self.at(line), remedy, self.about))

    @contextmanager
    def reporting(self, level: Level, subject: str = "") -> Iterator[None]:
        """Turn a `Malformed` into a diagnostic, and go on after the block."""
        try:
            yield
        except Malformed as fault:
            self.report(level, f"{subject}: {fault}" if subject else str(fault), fault.line, fault.remedy)

    def parse(self, level: Level = "error") -> Node | None:
        """The file's top-level table. None if it is absent, or broken, which is reported at `level`."""
        with self.reporting(level):
            text = read_text(self.path)
            if text is None:
                return None
            if not text.strip():
                self.report("note", "the file is empty", 1, "restore its content, or remove it")
            node = self._parser()(text)
            if not node.is_table:
                raise Malformed("the file must hold one JSON object", node.line, "put the settings inside { }")
            return node
        return None

    def list_folder(self) -> list[str]:
        """For a path that is a folder: the names in it that are not hidden, sorted."""
        with self.reporting("error"):
            try:
                return sorted(name for name in os.listdir(self.path) if not name.startswith("."))
            except (FileNotFoundError, NotADirectoryError):
                refuse_dangling(self.path)
            except OSError as error:
                raise Malformed(f"the folder cannot be read: {error.strerror}", remedy="make it readable") from None
        return []

    @property
    def is_toml(self) -> bool:
        return self.path.lower().endswith(".toml")

    def _parser(self) -> Callable[[str], Node]:
        if not self.is_toml:
            return parse_json
        from capgraph.config.syntax.toml import parse_toml

        return parse_toml


MEGABYTE = 1024 * 1024
MAX_BYTES = 4 * MEGABYTE


def read_text(path: str, *, limit: int = MAX_BYTES, legacy: bool = False) -> str | None:
    """The file's text with `\\n` line ends, or None if there is no such file.

    Unless `legacy` is set, what is not Unicode is refused: a wrong guess would change the paths that rules name.
    """
    data = _read_bytes(path, limit)
    if data is None:
        return None
    try:
        text = decode_document(data, legacy=legacy)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Malformed(f"the text is not valid {error.encoding.upper()}", line, "save the file as UTF-8") from None
    if "\0" in text:
        raise Malformed("the file holds NUL bytes", text.count("\n", 0, text.index("\0")) + 1, "save it as UTF-8 text")
    return text


def _read_bytes(path: str, limit: int) -> bytes | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise Malformed("this is not a regular file", remedy="replace it with a file, or remove it")
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        refuse_dangling(path)
        return None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Malformed(f"the file cannot be read: {reason}", remedy="make it readable, or remove it") from None
    if len(data) > limit:
        raise Malformed(f"the file is over the limit of {limit // MEGABYTE} MB", remedy="make it smaller")
    return data


def refuse_dangling(path: str) -> None:
    """A link to nothing, at the path or at its folder, is a file gone missing and not one that never was."""
    for link in (path, os.path.dirname(path)):
        if os.path.islink(link) and not os.path.exists(link):
            message = f"{os.path.basename(link)} is a link to {os.readlink(link)}, which does not exist"
            raise Malformed(message, remedy="mend the link, or remove it")
