"""Glob, and the walk that Grep shares: the files that match, that git does not ignore, and that the agent may read."""

import asyncio
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from capgraph.core.messages import ToolResult
from capgraph.core.paths import within
from capgraph.core.ports import Context, ToolError
from capgraph.core.tools import Json
from capgraph.policy import globs
from capgraph.system.ignores import Ignores, end_of
from capgraph.tools.files.disk import explained, shown
from capgraph.tools.inputs import glob_scope

_SKIPPED = frozenset({".git", ".hg", ".svn", ".jj"})
_MAX_SHOWN = 500
_MAX_ENTRIES = 1_000_000
_MAX_PATTERNS = 1_000

_Place = tuple[str, Ignores, Sequence[globs.GlobNode[bool]]]


async def glob(arguments: Json, context: Context) -> ToolResult:
    root, pattern = glob_scope(arguments)
    if root != arguments["path"] and not os.path.isdir(root):
        return ToolResult.of(f"No files match: {root} is not a folder.")
    walk = Walk(root, [f"./{pattern}"], context)
    files = await asyncio.to_thread(sorted, await walk.files(), key=_age)
    lines = [shown(path, context.cwd) for path in files[:_MAX_SHOWN]] or ["No files match."]
    if len(files) > _MAX_SHOWN:
        lines.append(f"[These are the newest {_MAX_SHOWN} of {len(files):,}. Narrow the pattern for the rest.]")
    return ToolResult.of("\n".join(lines + walk.notes))


def _age(path: str) -> int:
    try:
        return -os.stat(path).st_mtime_ns
    except OSError:
        return 0


class Walk:
    """One search below a folder. A pattern that starts with `!` excludes."""

    def __init__(self, root: str, patterns: Iterable[str], context: Context) -> None:
        self._root = root
        self._context = context
        self._patterns: globs.GlobNode[bool] = globs.GlobNode()
        for pattern in patterns:
            for plain in _expand_braces(pattern.removeprefix("!")):
                end_of(self._patterns, plain).values.append(not pattern.startswith("!"))
        self._bounds = [os.path.realpath(folder) for folder in (root, *context.workspace.folders)]
        self._withheld = False
        self._unreadable = False
        self._entries = 0
        self._stopped = False

    async def files(self) -> list[str]:
        """In the order of their paths."""
        try:
            return await asyncio.to_thread(self._files)
        finally:
            self._stopped = True

    @property
    def notes(self) -> list[str]:
        notes = {
            "[Some entries were withheld: a rule denies them, or they link outside the project.]": self._withheld,
            "[Some folders could not be listed.]": self._unreadable,
            f"[Stopped after {_MAX_ENTRIES:,} entries. Give a narrower path.]": self._entries > _MAX_ENTRIES,
        }
        return [note for note, applies in notes.items() if applies]

    def _files(self) -> list[str]:
        with explained("search", self._root):
            os.scandir(self._root).close()
        found: list[str] = []
        workspace = self._context.workspace
        places = [(self._root, Ignores.above(self._root, workspace.root, workspace.home), globs.start(self._patterns))]
        while places and not self._stopped and self._entries <= _MAX_ENTRIES:
            try:
                places += self._visit(places.pop(), found)
            except OSError:
                self._unreadable = True
        return sorted(found)

    def _visit(self, place: _Place, found: list[str]) -> Iterator[_Place]:
        folder, inherited, patterns = place
        ignores = inherited.inside(folder, self._context.workspace.home)
        with os.scandir(folder) as entries:
            for entry in entries:
                self._entries += 1
                is_folder = entry.is_dir(follow_symlinks=False)
                below = ignores.past(entry.name)
                if entry.name in _SKIPPED or below.ignored(is_folder=is_folder):
                    continue
                # Check permission before the pattern, or the note would confirm a guess at a hidden name.
                if not self._permits(entry):
                    self._withheld = True
                    continue
                nodes = globs.step(patterns, entry.name)
                verdicts = [verdict for node in nodes for verdict in node.values]
                if not nodes or not all(verdicts):
                    continue
                if is_folder:
                    yield entry.path, below, nodes
                elif verdicts and (os.path.isfile(entry.path) if entry.is_symlink() else entry.is_file()):
                    found.append(entry.path)

    def _permits(self, entry: os.DirEntry[str]) -> bool:
        if not self._context.may_read(entry.path):
            return False
        if not entry.is_symlink():
            return True
        # Only the root was authorised, so skip a link to a file outside it, for which a Read would have to ask.
        target = os.path.realpath(entry.path)
        inside = any(within(target, folder) for folder in self._bounds)
        return self._context.may_read(target) and (inside or not os.path.isfile(target))


def _expand_braces(pattern: str) -> list[str]:
    done: list[str] = []
    pending = [pattern]
    while pending:
        if len(done) + len(pending) > _MAX_PATTERNS:
            raise ToolError(f"The braces of the pattern expand to over {_MAX_PATTERNS:,} alternatives.")
        text = pending.pop()
        if group := re.search(r"(?<!\\)\{([^{},]*,[^{}]*)\}", text):
            pending += [text[: group.start()] + option + text[group.end() :] for option in group[1].split(",")]
        else:
            done.append(text)
    return done
