"""One side of a comparison: a tree's project files, read as if trusted, and as if they lay where the project does.

Both sides are copied to the same scratch path and loaded from there, with no variable set. So they are read alike, no
link leads the loader out of the repository, and no secret of the environment gets into the result.
"""

import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from capgraph.config.commands import scripts_of
from capgraph.config.load import Config, load_project_alone
from capgraph.config.scopes import PROJECT_FILE, SNAPSHOT_FILE
from capgraph.config.snapshot import Snapshot, read_snapshot
from capgraph.config.syntax.nodes import MAX_DEPTH
from capgraph.core.diagnostics import ConfigError, Diagnostic
from capgraph.review.diff.outside import read_outside
from capgraph.review.diff.trees import FileTree, OutsideTree, resolve
from capgraph.review.reach import every_server

_LOCAL_FILE = ".claude/settings.local.json"
_FILES = (PROJECT_FILE, SNAPSHOT_FILE, ".mcp.json", ".claude/settings.json", ".claude/agents")
_HOST_FILES = (
    *(".mcp.json", ".codex/config.toml", ".codex/hooks.json", ".gemini/settings.json", "opencode.json"),
    *("opencode.jsonc", ".opencode/plugins/capgraph.js", ".cursor/mcp.json", ".vscode/mcp.json"),
)
_WIRING = {"hook": rb"""capgraph["',\s]+hook\b""", "gateway": rb"""(?s)capgraph["'].{0,100}?["']serve["']"""}


class Side(Struct, frozen=True):
    config: Config
    snapshot: Snapshot
    scripts: Mapping[str, str | None]
    """A digest of each script in the project that a hook or a server names. None if no commit would hold it."""
    unread: Mapping[str, str]
    """The project files that lie outside the tree, and where."""
    faults: tuple[Diagnostic, ...]
    is_empty: bool
    outside: Mapping[str, Any]
    """From `read_outside`."""
    ignored: tuple[str, ...]
    """The project files that git ignores. They are one person's, and no part of a change."""
    wiring: frozenset[tuple[str, str]]
    """Each host's file that starts capgraph, with what it starts: "hook" or "gateway"."""


def read_side(tree: FileTree, root: str, scratch: str) -> Side:
    """`scratch` is a path to make, use and remove."""
    drive, rest = os.path.splitdrive(root)
    copy = _Copy(tree, os.path.relpath(root, tree.top).replace(os.sep, "/"), scratch + rest)
    os.makedirs(copy.folder)
    try:
        ignored = tuple(filter(copy.is_ignored, _FILES))
        for name in _FILES:
            if name not in ignored:
                copy.take(name)
        if copy.is_shared(_LOCAL_FILE):
            copy.take(_LOCAL_FILE)
        is_empty = not (os.listdir(copy.folder) or copy.unread)
        config, scopes = load_project_alone(copy.folder)
        snapshot, faults = _snapshot(config)
        outside = read_outside(config, scopes)
    finally:
        shutil.rmtree(scratch)
    config = _moved(replace(config, snapshot=None), scratch, drive)
    scripts = {name: copy.digest(name) for name in _scripts(config)}
    errors = (found for found in config.diagnostics if found.level == "error")
    return Side(
        config, snapshot, scripts, copy.unread, (*errors, *faults), is_empty, outside, ignored, frozenset(copy.wiring())
    )


class _Copy:
    """Copies project files from a tree into a folder. Names are relative to the project."""

    def __init__(self, tree: FileTree, project: str, folder: str) -> None:
        self.folder = folder
        self.unread: dict[str, str] = {}
        self._tree, self._project = tree, project
        self._seen: set[str] = set()

    def take(self, name: str) -> None:
        """Copy a file, or a folder's agent files. A link is replaced by its target."""
        try:
            path = resolve(self._tree, f"{self._project}/{name}")
        except OutsideTree as where:
            self.unread[name] = str(where)
            return
        kind, target = self._tree.kind(path), os.path.join(self.folder, name)
        if kind == "folder" and path not in self._seen and name.count("/") <= MAX_DEPTH:
            self._seen.add(path)
            os.makedirs(target, exist_ok=True)
            for entry in self._tree.names(path):
                is_file = self._tree.kind(posixpath.join(path, entry)) == "file"
                if not entry.startswith(".") and (entry.lower().endswith(".md") or not is_file):
                    self.take(f"{name}/{entry}")
        elif kind == "file":
            self._write(name, path)
        elif kind is None and self._tree.kind(self._entry(name)) == "link":
            self.unread[name] = f"a link to {path}, which does not exist"

    def digest(self, name: str) -> str | None:
        """The digest of a file that is, or would be, in a commit. Git may have converted its line ends."""
        try:
            path = resolve(self._tree, f"{self._project}/{name}")
        except OutsideTree as unreachable:
            return None if self._tree.ignores(unreachable.entrance) else str(unreachable)
        if self._tree.kind(path) != "file" or self._tree.ignores(path):
            return None
        return sha256(self._tree.read(path).replace(b"\r\n", b"\n")).hexdigest()[:12]

    def wiring(self) -> Iterator[tuple[str, str]]:
        for name in _HOST_FILES:
            with suppress(OutsideTree):
                path = resolve(self._tree, f"{self._project}/{name}")
                text = self._tree.read(path) if self._tree.kind(path) == "file" and self.is_shared(name) else b""
                yield from ((name, part) for part, pattern in _WIRING.items() if re.search(pattern, text))

    def is_ignored(self, name: str) -> bool:
        """Whether the file, or the folder with all that it holds, is there and would be left out of a commit."""
        try:
            entry = self._entry(name)
        except OutsideTree:
            return False
        kind = self._tree.kind(entry)
        is_there = bool(self._tree.names(entry)) if kind == "folder" else kind is not None
        return is_there and self._tree.ignores(entry)

    def is_shared(self, name: str) -> bool:
        """Whether the file is, or would be, in a commit."""
        try:
            return not self._tree.ignores(self._entry(name))
        except OutsideTree:
            return False

    def _entry(self, name: str) -> str:
        """The name's path in the tree, with links resolved in its folders but not in its last part."""
        folder, _, last = f"{self._project}/{name}".rpartition("/")
        return posixpath.join(resolve(self._tree, folder), last)

    def _write(self, name: str, path: str) -> None:
        target = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "wb") as file:
            file.write(self._tree.read(path))


def _snapshot(config: Config) -> tuple[Snapshot, tuple[Diagnostic, ...]]:
    try:
        return read_snapshot(os.path.join(config.workspace.root, SNAPSHOT_FILE)), ()
    except ConfigError as error:
        return Snapshot(), error.diagnostics


def _scripts(config: Config) -> Iterator[str]:
    agents, root = config.agents.values(), config.workspace.root
    hooks = (*config.hooks, *(hook for agent in agents for hook in agent.hooks))
    for hook in hooks:
        yield from scripts_of(root, [hook.command])
    for server in every_server(config):
        yield from scripts_of(root, [*server.command, server.headers_helper or ""], server.cwd or "")


def _moved(value: Any, old: str, new: str) -> Any:
    """A deep copy of the value with `old` replaced by `new` in every string."""
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, tuple | list):
        return type(value)(_moved(item, old, new) for item in value)
    if isinstance(value, dict):
        return {key: _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, Struct):
        return replace(value, **_moved(asdict(value), old, new))
    return value
