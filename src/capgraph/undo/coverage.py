"""What a checkpoint holds: all of the project but for ignored folders, caches and very large files."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice

from capgraph.core.actions import Action, Runs, Sandboxed, Unknown, Writes
from capgraph.core.paths import within, within_any
from capgraph.system.files import LocalFiles
from capgraph.system.folders import project_folder, user_folder
from capgraph.system.git import find_git, main_git_folder, pointed_to
from capgraph.system.ignores import Ignores

ANY_PATH = ""
NOT_SAVED = 0
"""The mode recorded for an entry whose content a checkpoint does not hold."""
LARGEST_FILE = 100 << 20

_CACHES = frozenset(
    {"node_modules", "__pycache__", ".venv", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
    | {".hypothesis", ".gradle", ".next", ".nuxt", ".turbo", ".parcel-cache", ".svelte-kit"}
)
"""Folders that a tool fills, whether or not git ignores them."""
_BUILD_FOLDERS = _CACHES | {"build", "_build", "dist", "out", "target", "obj", "bin", "vendor", "deps", "site"}
_BUILD_FOLDERS |= {"coverage", "htmlcov", ".cache", ".eggs", ".vite", ".output", ".build", "Pods", "DerivedData"}
"""Folders that a build makes again, provided that git ignores them. Otherwise they may hold source, and are saved."""
_MOST_NAMED = 1_000
_RETRY_SECONDS = 3600


class Coverage:
    def __init__(self, root: str, home: str) -> None:
        self.root = os.path.realpath(root)
        self.folder = project_folder(root, "undo")
        self.failure_file = os.path.join(self.folder, "failure")
        self._home = home

    @cached_property
    def main_git(self) -> list[str]:
        """The main repository's `.git`, which holds the history if the project is a linked worktree."""
        return [path for path in main_git_folder(self.root) if os.path.basename(path) == ".git"]

    def reaches(self, path: str) -> bool:
        return within(path, self.root) or within_any(path, self.main_git)

    def is_of_another_checkout(self, path: str) -> bool:
        """Whether the path is the HEAD, index or log of another worktree of the same repository."""
        own = pointed_to(os.path.join(self.root, ".git"), "gitdir: ") or self.root
        return os.path.basename(path) in ("HEAD", "index") and within_any(path, self.main_git) and not within(path, own)

    def ignored_among(self, paths: Iterable[str]) -> Iterator[str]:
        """The files in ignored folders at or below these real paths, up to `LARGEST_FILE` bytes in all."""
        is_left_out, size = self.folder_filter(), 0
        ignored = (path for path in paths if any(map(is_left_out, self._folders_to(path))))
        for file, _ in islice((found for path in ignored for found in self.unsaved(path)), _MOST_NAMED):
            with suppress(OSError):
                if (size := size + os.lstat(file).st_size) > LARGEST_FILE:
                    return
                yield file

    def _folders_to(self, path: str) -> Iterator[str]:
        top = self.root
        for name in path.removeprefix(top).split(os.sep)[1:] if within(path, top) else ():
            if os.path.isdir(top := os.path.join(top, name)):
                yield top

    def why_unavailable(self) -> str | None:
        if sys.platform == "win32":
            return "checkpoints do not work on Windows"
        if within(os.path.realpath(self._home), self.root):
            return "the project is a whole home folder"
        if not find_git(self.root):
            return "checkpoints need git, which is not installed"
        with suppress(OSError), open(self.failure_file, errors="replace") as file:
            if time.time() - os.fstat(file.fileno()).st_mtime < _RETRY_SECONDS:
                return file.read()
        return None

    def unsaved(self, path: str) -> Iterator[tuple[str, str]]:
        """The files at or below the path that no checkpoint would save, with the reason. Skips build folders."""
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        why = self.why_unavailable() if self.reaches(path) else "it is outside the project's own folder"
        is_left_out = self.folder_filter()
        for top in filter(is_left_out, self._folders_to(os.path.dirname(path))):
            if _is_build_folder(top):
                return
            why = why or "git ignores its folder"
        pending = [(path, why)]
        while pending:
            path, why = pending.pop()
            with suppress(OSError):
                state = os.lstat(path)
                if stat.S_ISREG(state.st_mode) and (why or file_mode(path, state) == NOT_SAVED):
                    yield path, why or f"it is over {LARGEST_FILE >> 20} MB"
                elif stat.S_ISDIR(state.st_mode) and not (is_left_out(path) and _is_build_folder(path)):
                    why = why or ("git ignores its folder" if is_left_out(path) else None)
                    pending += ((os.path.join(path, name), why) for name in reversed(LocalFiles().names(path)))

    def too_large(self, path: str) -> Iterator[tuple[str, str]]:
        """The file, if it is too large to save. Any smaller file that a call names is saved, even if ignored."""
        with suppress(OSError, ValueError):
            if os.path.getsize(path) > LARGEST_FILE and within(path := os.path.realpath(path), self.root):
                yield from ((file, f"it is over {LARGEST_FILE >> 20} MB") for file, _ in self.unsaved(path))

    def folder_filter(self) -> Callable[[str], bool]:
        """A test for the folders that checkpoints leave out. It caches ignore files, so make one for each scan."""
        own_state = os.path.realpath(user_folder("state"))

        @cache
        def ignores_in(folder: str) -> Ignores:
            parent, name = os.path.split(folder)
            if folder == self.root or not within(folder, self.root):
                return Ignores.above(folder, self.root, self._home).inside(folder, self._home)
            return ignores_in(parent).past(name).inside(folder, self._home)

        def is_left_out(folder: str) -> bool:
            parent, name = os.path.split(folder)
            if folder == self.root or "/.git/" in f"{folder.removeprefix(self.root)}/":
                return False
            return _is_cache(folder) or folder == own_state or ignores_in(parent).past(name).ignored(is_folder=True)

        return is_left_out


def paths_changed_by(actions: Sequence[Action]) -> tuple[str, ...]:
    """The files that a call can change. If unknown, `ANY_PATH` followed by the files that it is known to overwrite."""
    # No file has a NUL in its name, and the system calls would raise.
    writes = [action for action in actions if isinstance(action, Writes) and "\0" not in action.path]
    overwritten = (os.path.realpath(write.path) for write in writes if not write.removes)
    if any(isinstance(action, Sandboxed) and action.read_only for action in actions):
        return ()
    for action in actions:
        only_reads = isinstance(action, Runs) and action.changes_nothing
        if isinstance(action, Runs | Unknown) and (writes or not only_reads):
            return ANY_PATH, *overwritten
    if any(write.recursive or write.guess or os.path.isdir(write.path) for write in writes):
        return ANY_PATH, *overwritten
    return tuple(path for write in writes for path in (write.path, os.path.realpath(write.path)))


def file_mode(path: str, state: os.stat_result) -> int:
    """The mode under which a checkpoint records what is not a folder."""
    if stat.S_ISREG(state.st_mode) and (state.st_size <= LARGEST_FILE or is_git_object(path)):
        return state.st_mode
    return state.st_mode if stat.S_ISLNK(state.st_mode) else NOT_SAVED


def is_git_object(path: str) -> bool:
    inside = "/" + f"/{path}".partition("/.git/")[2]
    return "/objects/" in inside and "/refs/" not in inside


def _is_cache(folder: str) -> bool:
    return os.path.basename(folder) in _CACHES or os.path.exists(os.path.join(folder, "pyvenv.cfg"))


def _is_build_folder(folder: str) -> bool:
    name = os.path.basename(folder)
    marked = _is_cache(folder) or os.path.exists(os.path.join(folder, "CACHEDIR.TAG"))
    return marked or name in _BUILD_FOLDERS or name.endswith(".egg-info") or name.startswith(("build-", "cmake-build"))
