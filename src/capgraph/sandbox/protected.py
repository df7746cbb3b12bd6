"""The files that decide what runs later, outside the sandbox: policy, agent definitions, git's hooks and config.

A protected path that exists is mounted read-only. A missing path cannot be, as the mount would leave a stray file
behind. So `ProtectedPaths` notes that the path was missing, and `quarantine` deals with whatever appears there.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Self

from msgspec import Struct, field

from capgraph.core.paths import within, within_any
from capgraph.sandbox import git_config
from capgraph.sandbox.boundary import PACKAGE_FOLDERS, PROTECTED_AT_ANY_DEPTH, PROTECTED_AT_THE_TOP, Boundary
from capgraph.sandbox.layout import links_on, nearest_existing, outermost
from capgraph.system.files import LocalFiles
from capgraph.system.git import work_trees
from capgraph.system.name_index import Found

_POLICY_FOLDERS = (".claude", "hooks")
_DATA_IN_CLAUDE = frozenset({"worktrees", "plans", "memory", "projects", "plugins"})
_names_in = LocalFiles().names


class ProtectedPaths(Struct, kw_only=True):
    """The protected paths as they were before a command. It is stored, so its keys are a file format."""

    root: str
    writable: list[str]
    is_enforced: bool = field(name="carves")
    """The backend keeps a command out of the protected folders that exist."""
    tops: list[str] = []
    """The writable folders in which `PROTECTED_AT_THE_TOP` applies."""
    searched: list[str] = []
    """The working directories, in which `PROTECTED_AT_ANY_DEPTH` applies."""
    present: set[str] = set()
    absent: set[str] = set()
    links: dict[str, str] = {}
    """The links that lead to protected paths, with their targets. No mount can hold a link in place."""
    git_folders: set[str] = set()
    nested: set[str] = set()
    """The paths that a search found to be protected at any depth."""
    unreadable: set[str] = set()
    contents: dict[str, list[str]] = {}
    """The names in each protected folder, unless `is_enforced`."""
    opened: list[str] = []
    """What this call was approved to change."""

    @classmethod
    def take(cls, boundary: Boundary, writable: list[str], found: Found, opened: list[str], is_enforced: bool) -> Self:
        working = boundary.working_dirs
        self = cls(root=boundary.workspace.root, writable=writable, is_enforced=is_enforced, opened=opened)
        tops = dict.fromkeys([*working, *writable, os.path.realpath(boundary.workspace.home)])
        self.tops = [top for top in tops if within_any(top, writable) and os.path.isdir(top)]
        self.searched = outermost(folder for folder in working if folder in self.tops)
        self.nested, self.unreadable = self._protected_among(found.paths), set(found.unreadable)
        for top in self.tops:
            self._add_top(top)
        for path in (*boundary.protected_paths, *(path for path in self.nested if not _is_dot_git(path))):
            if not boundary.holds_working_dir(path):
                self._add(path)
        for dot_git in self._dot_gits(self.nested):
            self._add_repository(dot_git)
        # A temp folder stays writable whatever is in it, so a repository there counts as new after every command.
        self.git_folders = {
            at for at in self.git_folders if within_any(at, working) or not within_any(at, boundary.private_folders)
        }
        return self

    def is_opened(self, path: str) -> bool:
        return within_any(path, self.opened)

    def stamps(self) -> dict[str, tuple[int, ...]]:
        """For each protected file, a value that differs once the file has changed."""
        inside = (os.path.join(folder, name) for folder, names in self.contents.items() for name in names)
        files = (path for path in (*self.present, *inside) if not os.path.isdir(path))
        states = {path: os.lstat(path) if os.path.lexists(path) else None for path in files}
        return {path: (at.st_ino, at.st_ctime_ns, at.st_size) if at else () for path, at in states.items()}

    def exclude_since(self, earlier: "ProtectedPaths") -> None:
        """Treat as new whatever has appeared since an earlier command began: it may be that command's work."""
        self.absent |= earlier.absent & {*self.present, *self.links}
        self.links = {at: earlier.links.get(at, target) for at, target in self.links.items() if at not in self.absent}
        self.nested -= earlier._protected_among(self.nested) - earlier.nested
        self.git_folders -= {at for at in self.git_folders - earlier.git_folders if within_any(at, earlier.searched)}

    def new_paths(self, found: Iterable[str] = ()) -> list[str]:
        """The protected paths that have appeared without approval. `found` is a fresh search, if one was made."""
        paths = {link for link, target in self.links.items() if _link_target(link) != target}
        paths.update(filter(_may_exist, self.absent))
        for folder, names in self.contents.items():
            paths.update(path for path in _policy_entries(folder) if os.path.basename(path) not in names)
        nested = self._protected_among(found) - self.nested
        paths.update(path for path in nested if not _is_dot_git(path) and not self._is_copy(path))
        for dot_git in self._dot_gits(nested | self.nested):
            for folder, pointer in git_config.git_folders(dot_git):
                if folder not in self.git_folders:
                    # A link or pointer file may lead to the user's own files, so report the pointer, not its target.
                    dangers = (pointer or path for path in git_config.dangers(folder, os.path.dirname(dot_git)))
                    paths.update(path for path in dangers if within_any(path, self.writable))
        return sorted(path for path in paths if not self.is_opened(path))

    def search_unlocking(self, search: Callable[[], Found]) -> Found:
        """Search after a command, opening each folder that it has locked, since a planted file may be inside."""
        tried = set(self.unreadable)
        while locked := set((found := search()).unreadable) - tried:
            tried |= locked
            for place in (place for folder in locked for place in (os.path.dirname(folder), folder)):
                with suppress(OSError, NotImplementedError):
                    if within_any(place, self.searched) and not os.access(place, os.R_OK | os.X_OK):
                        os.chmod(place, os.lstat(place).st_mode & 0o7777 | 0o500, follow_symlinks=False)
        return found

    def _add(self, path: str) -> None:
        if self.is_opened(path):
            return
        links = links_on(path)
        self.links |= {link: target for link, target in links.items() if within_any(link, self.writable)}
        real = os.path.realpath(path) if links else path
        if real in self.present or not within_any(real, self.writable) or self.is_opened(real):
            return
        (self.present if os.path.lexists(real) else self.absent).add(real)
        if os.path.basename(path) in _POLICY_FOLDERS and os.path.isdir(real):
            inside = list(policy_files(real))
            if not self.is_enforced:
                self.contents |= {at: [*_names_in(at)] for at in (real, *filter(_is_folder, inside))}
            for link in filter(os.path.islink, inside):
                self._add(link)

    def _add_top(self, top: str) -> None:
        names = {name.casefold() for name in _names_in(top)}
        for name in PROTECTED_AT_THE_TOP:
            if name.partition("/")[0] in names or not names:
                self._add(os.path.join(top, name))
            elif not self.is_opened(path := os.path.join(top, name)):  # most are absent, and need no resolving
                self.absent.add(path)
        if ".git" in names and "head" not in names:  # if `.git` is broken, a HEAD makes `top` a git folder
            self.absent.add(os.path.join(top, "HEAD"))

    def _add_repository(self, dot_git: str) -> None:
        if os.path.isfile(dot_git):
            self._add(dot_git)
        for folder, _ in git_config.git_folders(dot_git):
            self.git_folders.add(folder)
            for path in git_config.control_files(folder, os.path.dirname(dot_git)):
                if not any(within(top, path) for top in self.tops):
                    self._add(path)

    def _dot_gits(self, nested: Iterable[str]) -> set[str]:
        at_tops = (
            top if top.endswith(".git") and os.path.isfile(f"{top}/HEAD") else f"{top}/.git" for top in self.tops
        )
        return {*at_tops, *filter(_is_dot_git, nested)}

    def _protected_among(self, found: Iterable[str]) -> set[str]:
        def is_protected(path: str) -> bool:
            *folders, name = path.split("/")
            return name.casefold() in (PROTECTED_AT_ANY_DEPTH if PACKAGE_FOLDERS.isdisjoint(folders) else {".git"})

        return {path for path in found if is_protected(path) and within_any(path, self.searched)}

    def _is_copy(self, path: str) -> bool:
        """Whether the path is in another checkout, and holds only what the project has in the same place."""
        top = next(work_trees(os.path.dirname(path)), None)
        if top is None or top in self.searched:
            return False
        files = policy_files(path) if _is_folder(path) else [path]
        originals = {file: os.path.realpath(self.root) + file[len(top) :] for file in files if not _is_folder(file)}
        return all(within_any(at, self.present) and _is_same(file, at) for file, at in originals.items())


def policy_files(folder: str) -> Iterator[str]:
    """Everything below a protected folder, but for the subfolders that hold no configuration."""
    pending = [folder]
    while pending:
        paths = _policy_entries(pending.pop())
        yield from paths
        pending += filter(_is_folder, paths)


def _policy_entries(folder: str) -> list[str]:
    skipped = _DATA_IN_CLAUDE if os.path.basename(folder) == ".claude" else ()
    return [os.path.join(folder, name) for name in _names_in(folder) if name not in skipped]


def _is_same(file: str, original: str) -> bool:
    import filecmp

    with suppress(OSError):
        return not os.path.islink(file) and filecmp.cmp(file, original, shallow=False)
    return False


def _is_dot_git(path: str) -> bool:
    return path.casefold().endswith("/.git")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _may_exist(path: str) -> bool:
    """A folder of the user's that cannot be entered may have been locked by a command, and may hold anything."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError) and os.lstat(nearest_existing(path)).st_uid == os.getuid()
    return True


def _link_target(path: str) -> str | None:
    with suppress(OSError):
        return os.readlink(path)
    return None
