"""One configuration file: where it stands among the others, and where its faults are reported."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from msgspec import Struct

from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.text import read_text, refuse_dangling
from capgraph.core.diagnostics import Diagnostic, Level, Scope, Source, Topic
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
