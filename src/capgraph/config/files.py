"""One configuration file: its scope, its text, and the list that its faults are reported to."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.toml import parse_toml
from capgraph.core.diagnostics import Diagnostic, Level, Scope, Source, Topic
from capgraph.core.encoding import decode_document
from capgraph.core.text import printable

MEGABYTE = 1024 * 1024
MAX_BYTES = 4 * MEGABYTE


class Place(Struct, frozen=True):
    """The project's root and the user's home, from which paths in configuration start."""

    root: str
    home: str

    @classmethod
    def of(cls, root: str | os.PathLike[str]) -> Self:
        return cls(os.path.realpath(root), os.path.realpath(os.path.expanduser("~")))

    @property
    def claude_folder(self) -> str:
        moved = os.environ.get("CLAUDE_CONFIG_DIR")
        return os.path.abspath(os.path.expanduser(moved)) if moved else os.path.join(self.home, ".claude")

    @property
    def claude_state(self) -> str:
        return os.path.join(self.claude_folder if os.environ.get("CLAUDE_CONFIG_DIR") else self.home, ".claude.json")

    @lru_cache(maxsize=256)  # noqa: B019 (called once for every rule)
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
    """A source of settings: a file, a command-line option or an environment variable."""

    path: str
    scope: Scope
    place: Place
    diagnostics: list[Diagnostic]
    needs_trust: bool = False
    """The file came with the project, so someone other than the user may have written it."""
    base: str | None = None
    """The folder that `/path` in its rules is anchored at. None is the project root."""
    about: Topic | None = None
    """The agent or the server whose part of the file is being read."""

    def at(self, line: int | None) -> Source:
        return Source(self.place.name(self.path), line, self.scope)

    def names_project(self, entry: object) -> bool:
        """Whether the user meant an entry for this project: it names the project's root, or came from an option."""
        root, home = self.place.root, self.place.home
        if self.scope == "cli" or root == home:
            return True
        spellings = [re.escape(root)]
        if root.startswith(home + os.sep):
            spellings.append(r"(?:~|HOME\}?|userHome\})" + re.escape(root.removeprefix(home)))
        return re.search(rf"(?:{'|'.join(spellings)})(?![\w.-])", str(entry)) is not None

    def buffered(self) -> Self:
        """A copy with an empty list of diagnostics, for a caller that decides later what a fault costs."""
        return replace(self, diagnostics=[])

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.diagnostics if found.level == "error"]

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
            node = parse_toml(text) if self.is_toml else parse_json(text)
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
                _refuse_dangling(self.path)
            except OSError as error:
                raise Malformed(f"the folder cannot be read: {error.strerror}", remedy="make it readable") from None
        return []

    @property
    def is_toml(self) -> bool:
        return self.path.lower().endswith(".toml")


def read_text(path: str, *, limit: int = MAX_BYTES, legacy: bool = False) -> str | None:
    """The file's text with `\\n` line ends, or None if there is no such file.

    Unless `legacy` is set, text that is not Unicode is refused: a wrong guess would change the paths that rules name.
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
        _refuse_dangling(path)
        return None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Malformed(f"the file cannot be read: {reason}", remedy="make it readable, or remove it") from None
    if len(data) > limit:
        raise Malformed(f"the file is over the limit of {limit // MEGABYTE} MB", remedy="make it smaller")
    return data


def _refuse_dangling(path: str) -> None:
    """Report a dangling link at the path or its folder: to treat it as an absent file would drop its denies."""
    for link in (path, os.path.dirname(path)):
        if os.path.islink(link) and not os.path.exists(link):
            message = f"{os.path.basename(link)} is a link to {os.readlink(link)}, which does not exist"
            raise Malformed(message, remedy="mend the link, or remove it")
