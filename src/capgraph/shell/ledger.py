"""The actions found so far, and what the command's earlier steps did to the file system."""

import re
from collections.abc import Sequence
from itertools import islice
from posixpath import basename, dirname, join, normpath, split
from typing import Literal

from msgspec.structs import replace

from capgraph.core.actions import HOLE, Action, Connects, Filter, Reads, Runs, Unknown, Writes
from capgraph.core.paths import within_any
from capgraph.core.text import truncated
from capgraph.core.workspace import Workspace
from capgraph.shell.syntax import NotUnderstood
from capgraph.shell.words import NUMBER, Listed, PathTree, Pipe, known, shown

SINKS = frozenset(f"/dev/{name}" for name in ("null", "stdout", "stderr", "tty", "fd/1", "fd/2"))
SOURCES = SINKS | {f"/dev/{name}" for name in ("stdin", "zero", "random", "urandom", "fd/0")}
PROCESS_VIEW = r"/(?:proc/[^/]+(?:/task/[^/]+)?/(cwd|root|fd)|dev/fd)(?:/(.*))?"
MAX_STEPS = 20_000
MAX_PATH = 4096
MAX_WALKED = 200_000


class Ledger:
    """The actions so far, and the disk as they leave it. So `ln -s .env x && cat x` is known to read `.env`."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.actions: dict[Action, None] = {}
        self.may_have_removed = False
        """Whether something has run that may have removed a folder."""
        self.made_unknown_files = False
        """Whether files with computed names may have been made."""
        self.traces = False
        """Whether `set -x` may be on, which prints every word of a command."""
        self.staged: list[tuple[str, tuple[str, ...]]] = []
        """What earlier steps added to git's index, as `ReadsCommitted.listings`."""
        self._made: dict[str, set[str]] = {}
        self._links: dict[str, set[str]] = {}
        self._walked: dict[str, list[str]] = {}
        self._steps = 0

    def add(self, action: Action) -> None:
        self.actions[action] = None

    def unknown(
        self,
        text: str,
        why: str,
        kind: Literal["run", "read", "write"] = "run",
        *,
        past_limits: bool = False,
        unparsed: bool = False,
        by: Runs | None = None,
    ) -> None:
        self.add(Unknown(shown(truncated(text, 200)), why, kind, past_limits, unparsed, by))

    def spend(self, steps: int) -> None:
        """Count work, so that loops, functions and expansions cannot multiply it without bound."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise NotUnderstood(f"following it takes more than the limit of {MAX_STEPS:,} steps")

    def extend_budget(self) -> None:
        """Allow a little more work, for a last look at a command that went past the limit."""
        self._steps = MAX_STEPS * 3 // 4

    def touch(self, access: Reads | Writes, cwd: str | None) -> None:
        """Record an access whose `path` is still a word: relative, computed or a device."""
        word = access.path
        if isinstance(word, Listed):
            for tree in word.trees:
                self._touch_tree(access, tree, cwd)
            return
        if not word or isinstance(word, Pipe) or word in (SOURCES if isinstance(access, Reads) else SINKS):
            return
        if NUMBER in word and (numbered := _numbered(word)):
            if access.recursive:
                self._touch_tree(access, numbered, cwd)
            else:
                self.touch(replace(access, path=numbered.root, recursive=True, filter=numbered.filter), cwd)
            word = word.replace(NUMBER, "0")
        paths = self.resolve(word, cwd)
        for path in paths:
            self._record(replace(access, path=path))
        if not paths or self._is_opaque(word, cwd):
            self._touch_unknown(access)

    def redirect(self, access: Reads | Writes, cwd: str | None) -> None:
        """As `touch`, for a file that bash itself opens."""
        if access.path.startswith(("/dev/tcp/", "/dev/udp/")):
            host, _, port = access.path[len("/dev/tcp/") :].partition("/")
            self.add(Connects(shown(host), int(port) if re.fullmatch(r"[0-9]{1,5}", port) else None))
            self.unknown(access.path, "it opens a network connection")
        else:
            self.touch(access, cwd)

    def resolve(self, word: str, cwd: str | None) -> list[str]:
        """The absolute paths that a word may mean: more than one by way of a link made earlier; none if computed."""
        if not known(word) or len(word) + len(cwd or "") > MAX_PATH or (cwd is None and not word.startswith("/")):
            return []
        path = join(cwd or "/", word)
        if "proc/" in path and (view := re.fullmatch(PROCESS_VIEW, _normal(path))) and view[1] in ("cwd", "root"):
            path = join(cwd or "/" if view[1] == "cwd" else "/", view[2] or "")
        return list(dict.fromkeys(map(self._physical, self._through_links(path))))

    def link(self, path: str, target: str) -> None:
        self._links.setdefault(self._in_real_folder(path), set()).add(target)

    def names(self, folder: str) -> Sequence[str]:
        names: set[str] = set()
        for path in self.resolve(folder, "/"):
            names.update(self.workspace.files.names(path), self._made.get(path, ()))
        return sorted(names)

    def exists(self, word: str, cwd: str | None) -> bool:
        """Whether anything is at the path now, or an earlier step may have put something there."""
        path = join(cwd or "/", word)
        if path.endswith("/"):
            return self.is_folder(path, "/")
        return any(self.workspace.files.kind(place) or self.was_written(place) for place in self.resolve(path, "/"))

    def is_in_doubt(self, path: str) -> bool:
        """Whether the path's existence depends on which of the earlier steps ran."""
        return self.was_written(path) and (self.may_have_removed or not self.workspace.files.kind(path))

    def was_written(self, path: str) -> bool:
        folder, name = split(_normal(path))
        return name in self._made.get(folder, ())

    def is_folder(self, word: str, cwd: str | None) -> bool:
        return any(self.workspace.files.kind(path) == "folder" for path in self.resolve(word, cwd))

    def is_plain_folder(self, word: str, cwd: str | None) -> bool:
        """A folder that no earlier step may have replaced."""
        return not self._made and not self.may_have_removed and self.is_folder(word, cwd)

    def is_inside(self, path: str | None) -> bool:
        real = self.workspace.files.real
        return path is not None and within_any(real(path), map(real, self.workspace.folders))

    def _record(self, access: Reads | Writes) -> None:
        self.spend(4 + len(access.path) // 32)
        if access.recursive and isinstance(access, Reads) and self.workspace.files.kind(access.path) == "file":
            access = replace(access, recursive=False, filter=None)
        self.add(access)
        if isinstance(access, Writes) and not access.guess:
            self.may_have_removed |= access.removes or self.workspace.files.kind(access.path) == "folder"
            self._made.setdefault(dirname(access.path), set()).add(basename(access.path))

    def _touch_tree(self, access: Reads | Writes, tree: PathTree, cwd: str | None) -> None:
        """Record an access to each path of a tree. A recursive program that is handed a folder ignores the filter."""
        narrowing = tree.filter or Filter()
        if access.recursive and not tree.files_only:
            folders = self._folders_named(narrowing, tree.root, cwd)
            for folder in folders:
                self.touch(replace(access, path=folder), cwd)
            if tree.root in folders:
                return
        self.touch(replace(access, path=tree.root, recursive=True, filter=narrowing), cwd)
        if not (isinstance(access, Writes) and access.removes):  # a link that is handed over by name is followed
            for root in self.resolve(tree.root, cwd):
                for link in self._links_below(root):
                    if not known(link) or narrowing.reaches(link[len(root) :].lstrip("/")):
                        self.touch(replace(access, path=link), cwd)

    def _links_below(self, root: str) -> list[str]:
        """The links on disk, and those made so far. In too large a tree, one computed word stands for the rest."""
        if root not in self._walked:
            entries = list(islice(self.workspace.files.walk(root), MAX_WALKED))
            links = [path for path, is_link in entries if is_link]
            self._walked[root] = [*links, HOLE] if len(entries) == MAX_WALKED else links
        return self._walked[root] + [link for link in self._links if link.startswith(join(root, ""))]

    def _folders_named(self, narrowing: Filter, root: str, cwd: str | None) -> list[str]:
        """The folders whose names match the filter, or just the root if those cannot be listed."""
        names, paths = Filter(only=narrowing.only), self.resolve(root, cwd)
        if narrowing.links or len(paths) != 1 or names.reaches(basename(root.rstrip("/"))):
            return [root]
        folders = []
        for count, (path, _) in enumerate(self.workspace.files.walk(paths[0])):
            if names.reaches(basename(path)) and self.workspace.files.kind(path) == "folder":
                folders.append(path)
            if count > MAX_WALKED or len(folders) > MAX_STEPS // 20:
                return [root]
            if count % 50 == 0:
                self.spend(1)
        return folders

    def _touch_unknown(self, access: Reads | Writes) -> None:
        if access.guess:
            return
        text = " ".join(access.by.argv) if access.by else access.path
        if isinstance(access, Writes):
            self.may_have_removed = self.made_unknown_files = True
            self.unknown(text, "it writes to a path that is only known when it runs", "write")
        else:
            self.unknown(text, "it reads a path that is only known when it runs", "read", by=access.by)

    def _is_opaque(self, word: str, cwd: str | None) -> bool:
        """Whether the path goes by way of a process's own folders or open files."""
        path = join(cwd or "/", word)
        if "proc" not in path and "dev" not in path:
            return False
        steps = path.split("/")[:64]
        places = [_normal("/".join(steps[: count + 1])) for count in range(1, len(steps))]
        return any(place == "/dev/stdin" or re.fullmatch(PROCESS_VIEW, place) for place in places)

    def _physical(self, path: str) -> str:
        """`link/..` is the parent of the link's target, not the folder that holds the link."""
        normal = _normal(path)
        if "/.." not in path:
            return normal
        real = self.workspace.files.real
        return normal if real(normal) == real(path) else real(path)

    def _in_real_folder(self, path: str) -> str:
        return join(self.workspace.files.real(dirname(path)), basename(path))

    def _through_links(self, path: str) -> list[str]:
        paths = [path]
        if not self._links:
            return paths
        for current in paths:  # a work list: the loop appends to it
            steps = current.split("/")
            self.spend(len(steps) ** 2 // 4)  # each step resolves all of those before it
            for count in range(2, len(steps) + 1):
                for target in self._links.get(self._in_real_folder("/".join(steps[:count])), ()):
                    if (reached := "/".join([target, *steps[count:]])) not in paths:
                        paths.append(reached)
        return paths


def _numbered(word: str) -> PathTree | None:
    """The paths that a word may expand to, if its only computed parts are numbers or dates."""
    root = dirname(word.partition(NUMBER)[0])
    names = normpath(word[len(root) :].lstrip("/")).replace(NUMBER, "*").split("/")
    if not known(word.replace(NUMBER, "")) or ".." in word[len(root) :] or "[" in word:
        return None
    depth = Filter(prune=("*",)) if len(names) == 1 else Filter(under="/".join(names))
    return PathTree(root or ".", replace(depth, only=(names[-1],)))


def _normal(path: str) -> str:
    return normpath("/" + path.lstrip("/"))
