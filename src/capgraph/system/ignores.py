"""What git would ignore, worked out one folder at a time as a walk goes down."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct

from capgraph.core.encoding import Encoding
from capgraph.core.paths import within
from capgraph.policy import globs
from capgraph.system.reading import start_of

_MAX_FILE = 4 << 20


class _Pattern(Struct, frozen=True, order=True):
    """One line of an ignore file. The greatest that matches decides: the last line of the deepest file."""

    rank: int
    number: int
    ignores: bool
    folders_only: bool


class Ignores(Struct, frozen=True):
    """The patterns in force among the entries of one folder."""

    nodes: Sequence[globs.GlobNode[_Pattern]] = ()
    files_read: int = 0

    @classmethod
    def above(cls, folder: str, root: str, home: str) -> "Ignores":
        """What a folder inherits from the top of its repository down, or else from the project's root."""
        top = folder
        while not _is_repository(top) and top != os.path.dirname(top):
            top = os.path.dirname(top)
        if not _is_repository(top):
            top = root if within(folder, root) else folder
        ignores = cls()
        for name in filter(None, folder.removeprefix(top).split(os.sep)):
            ignores = ignores.inside(top, home).past(name)
            top = os.path.join(top, name)
        return ignores

    def inside(self, folder: str, home: str) -> "Ignores":
        """With the folder's own files added. A repository starts afresh."""
        ignores = self
        if _is_repository(folder):
            settings = os.environ.get("XDG_CONFIG_HOME") or os.path.join(home, ".config")
            ignores = Ignores()._with(_personal_file(settings, home))._with(folder, ".git", "info", "exclude")
        return ignores._with(folder, ".gitignore")

    def past(self, name: str) -> "Ignores":
        return Ignores(globs.step(self.nodes, name), self.files_read)

    def ignored(self, *, is_folder: bool) -> bool:
        """Whether the entry that was just stepped past is ignored."""
        lines = [line for node in self.nodes for line in node.values if is_folder or not line.folders_only]
        return bool(lines) and max(lines).ignores

    def _with(self, *path: str) -> "Ignores":
        text = _text_of(os.path.join(*path))
        if not text:
            return self
        root: globs.GlobNode[_Pattern] = globs.GlobNode()
        for number, line in enumerate(re.split(r"\r?\n", text)):
            pattern = line.rstrip(" ")
            if pattern != line and pattern.endswith("\\"):  # an escaped space stays
                pattern += " "
            if pattern.strip("!/") and not pattern.startswith("#"):
                value = _Pattern(self.files_read, number, not pattern.startswith("!"), pattern.endswith("/"))
                end_of(root, floating(pattern.removeprefix("!"))).values.append(value)
        return Ignores([*self.nodes, *globs.start(root)], self.files_read + 1)


def floating(pattern: str) -> str:
    """A pattern with no slash before its end matches at any depth."""
    return pattern if "/" in pattern.rstrip("/") else f"**/{pattern}"


def end_of(node: globs.GlobNode[globs.T], pattern: str) -> globs.GlobNode[globs.T]:
    """Add a pattern below `node`. A final `**` is what lies inside a folder, and not the folder."""
    names = [name for name in pattern.split("/") if name not in ("", ".")]
    if names[-1:] == ["**"]:
        names.append("*")
    for name in names:
        node = node.pattern(name)
    return node


def _personal_file(settings: str, home: str) -> str:
    """The file of patterns for all of the user's repositories."""
    configs = "\n".join(map(_text_of, (os.path.join(settings, "git", "config"), os.path.join(home, ".gitconfig"))))
    named = re.findall(r'(?im)^[ \t]*excludesfile[ \t]*=[ \t]*"?([^"#;\r\n]+)', configs)
    return (
        os.path.join(home, named[-1].strip().removeprefix("~/")) if named else os.path.join(settings, "git", "ignore")
    )


def _text_of(path: str) -> str:
    """Empty unless it is a regular file that can be read. Git compares bytes, so no encoding is guessed."""
    return Encoding().decode(start_of(path, _MAX_FILE) or b"", "surrogateescape")


def _is_repository(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, ".git"))
