"""The files that decide what runs later, outside the sandbox: policy, agent definitions, git's hooks and config.

One that exists is made unwritable. One that does not cannot be, short of leaving a stray file in its place, so its
absence is written down, and `quarantine` deals with whatever turns up there.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct, field

from capgraph.core.paths import within, within_any
from capgraph.sandbox import repositories
from capgraph.sandbox.boundary import AT_ANY_DEPTH, AT_THE_TOP, PACKAGES, Boundary
from capgraph.sandbox.layout import lineage, links_on, outermost
from capgraph.system.files import LocalFiles
from capgraph.system.name_index import Found

_POLICY_FOLDERS = (".claude", "hooks")
_WORKING_SPACE = frozenset({"worktrees", "plans", "memory", "projects", "plugins"})


class Guards(Struct, kw_only=True):
    """How things stood before a command."""

    root: str
    writable: list[str]
    carves: bool
    tops: list[str] = field(default_factory=list)
    searched: list[str] = field(default_factory=list)
    """The working directories, where `AT_ANY_DEPTH` is looked for."""
    present: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)
    """The links that lead to guarded paths, with their texts. No mount can hold a link in place."""
    git_folders: set[str] = field(default_factory=set)
    nested: set[str] = field(default_factory=set)
    unreadable: set[str] = field(default_factory=set)
    contents: dict[str, list[str]] = field(default_factory=dict)
    """The names in each guarded folder, where the backend cannot keep a command out of it."""
    opened: list[str] = field(default_factory=list)
    """What this call was approved to change."""

    def is_opened(self, path: str) -> bool:
        return within_any(path, self.opened)

    def stamps(self) -> dict[str, tuple[int, ...]]:
        """For each guarded file, something that differs once it has changed."""
        inside = (os.path.join(folder, name) for folder, names in self.contents.items() for name in names)
        files = (path for path in (*self.present, *inside) if not os.path.isdir(path))
        states = {path: os.lstat(path) if os.path.lexists(path) else None for path in files}
        return {path: (at.st_ino, at.st_ctime_ns, at.st_size) if at else () for path, at in states.items()}

    def add(self, path: str) -> None:
        if self.is_opened(path):
            return
        links = links_on(path)
        self.links |= {link: text for link, text in links.items() if within_any(link, self.writable)}
        real = os.path.realpath(path) if links else path
        if real in self.present or not within_any(real, self.writable) or self.is_opened(real):
            return
        (self.present if os.path.lexists(real) else self.absent).add(real)
        if os.path.basename(path) in _POLICY_FOLDERS and os.path.isdir(real):
            inside = list(policy_files(real))
            if not self.carves:
                self.contents |= {at: [*LocalFiles().names(at)] for at in (real, *filter(_is_folder, inside))}
            for link in filter(os.path.islink, inside):
                self.add(link)

    def distrust(self, earlier: "Guards") -> None:
        """What has appeared since a command that is still running began may be that command's work."""
        self.absent |= earlier.absent & {*self.present, *self.links}
        self.links = {
            link: earlier.links.get(link, text) for link, text in self.links.items() if link not in self.absent
        }
        self.nested -= set(earlier.among(self.nested)) - earlier.nested
        self.git_folders -= {at for at in self.git_folders - earlier.git_folders if within_any(at, earlier.searched)}

    def among(self, found: Iterable[str]) -> Iterator[str]:
        """The paths in a search's results that are guarded at any depth."""
        for path in found:
            *folders, name = path.split("/")
            guarded = _is_dot_git(path) or (name.casefold() in AT_ANY_DEPTH and PACKAGES.isdisjoint(folders))
            if guarded and within_any(path, self.searched):
                yield path

    def intruders(self, found: Iterable[str] = ()) -> Iterator[str]:
        """What is there now and should not be. `found` is a fresh search for `AT_ANY_DEPTH`, if one was made."""
        return (path for path in self._newcomers(found) if not self.is_opened(path))

    def _newcomers(self, found: Iterable[str]) -> Iterator[str]:
        yield from (link for link, text in self.links.items() if _link_text(link) != text)
        yield from filter(_may_exist, self.absent)
        for folder, names in self.contents.items():
            added = (os.path.join(folder, name) for name in LocalFiles().names(folder) if name not in names)
            yield from (path for path in added if not _is_working_space(path))
        new = set(self.among(found)) - self.nested
        yield from (path for path in new if not _is_dot_git(path) and not self._is_copy(path))
        for dot_git in {*_dot_gits(self.tops), *filter(_is_dot_git, (*new, *self.nested))}:
            for folder, detour in repositories.git_folders(dot_git):
                if folder not in self.git_folders:
                    # A detour may lead to the user's own files, so it is the detour that goes.
                    culprits = (detour or path for path in repositories.dangers(folder, os.path.dirname(dot_git)))
                    yield from (path for path in culprits if within_any(path, self.writable))

    def _is_copy(self, path: str) -> bool:
        """Whether it is in another checkout, and holds nothing but what the project has in the same place."""
        top = next((at for at in lineage(os.path.dirname(path)) if os.path.lexists(f"{at}/.git")), None)
        if top is None or top in self.searched:
            return False
        files = policy_files(path) if _is_folder(path) else [path]
        originals = {file: os.path.realpath(self.root) + file[len(top) :] for file in files if not _is_folder(file)}
        return all(within_any(at, self.present) and _is_same(file, at) for file, at in originals.items())


def survey(boundary: Boundary, writable: Sequence[str], found: Found, *, opened: list[str], carves: bool) -> Guards:
    workspace, working = boundary.workspace, boundary.working
    guards = Guards(root=workspace.root, writable=list(writable), carves=carves, opened=opened)
    tops = dict.fromkeys([*working, *writable, os.path.realpath(workspace.home)])
    guards.tops = [top for top in tops if within_any(top, writable) and os.path.isdir(top)]
    guards.searched = outermost(folder for folder in working if folder in guards.tops)
    guards.nested, guards.unreadable = set(guards.among(found.paths)), set(found.unreadable)
    for top in guards.tops:
        _guard_top(guards, top)
    for path in (*boundary.protected, *(path for path in guards.nested if not _is_dot_git(path))):
        if not any(within(folder, path) for folder in working):
            guards.add(path)
    for dot_git in {*_dot_gits(guards.tops), *filter(_is_dot_git, guards.nested)}:
        _guard_repository(guards, dot_git)
    # A temp folder stays writable whatever is in it, so a repository there is examined after every command.
    guards.git_folders = {
        at for at in guards.git_folders if within_any(at, working) or not within_any(at, boundary.own)
    }
    return guards


def search_unlocking(search: Callable[[], Found], guards: Guards) -> Found:
    """Search after a command, opening each folder that it has locked: it may hold an intruder."""
    tried = set(guards.unreadable)
    found = search()
    while locked := set(found.unreadable) - tried:
        tried |= locked
        for folder in locked:
            for place in (os.path.dirname(folder), folder):
                with suppress(OSError, NotImplementedError):
                    if within_any(place, guards.searched) and not os.access(place, os.R_OK | os.X_OK):
                        os.chmod(place, os.lstat(place).st_mode & 0o7777 | 0o500, follow_symlinks=False)
        found = search()
    return found


def _guard_top(guards: Guards, top: str) -> None:
    names = {name.casefold() for name in LocalFiles().names(top)}
    for name in AT_THE_TOP:
        if name.partition("/")[0] in names or not names:
            guards.add(os.path.join(top, name))
        elif not guards.is_opened(os.path.join(top, name)):  # most are absent, and this saves resolving each
            guards.absent.add(os.path.join(top, name))
    if ".git" in names and "head" not in names:  # with the real one spoilt, git would take `top` for a git folder
        guards.absent.add(os.path.join(top, "HEAD"))


def _guard_repository(guards: Guards, dot_git: str) -> None:
    if os.path.isfile(dot_git):
        guards.add(dot_git)
    for folder, _ in repositories.git_folders(dot_git):
        guards.git_folders.add(folder)
        for path in repositories.controls(folder, os.path.dirname(dot_git)):
            if not any(within(top, path) for top in guards.tops):
                guards.add(path)


def _dot_gits(tops: Iterable[str]) -> Iterator[str]:
    return (top if top.endswith(".git") and os.path.isfile(f"{top}/HEAD") else f"{top}/.git" for top in tops)


def policy_files(folder: str) -> Iterator[str]:
    pending = [folder]
    while pending:
        folder = pending.pop()
        inside = (os.path.join(folder, name) for name in LocalFiles().names(folder))
        paths = [path for path in inside if not _is_working_space(path)]
        yield from paths
        pending += filter(_is_folder, paths)


def _is_same(file: str, original: str) -> bool:
    import filecmp

    with suppress(OSError):
        return not os.path.islink(file) and filecmp.cmp(file, original, shallow=False)
    return False


def _is_working_space(path: str) -> bool:
    folder, name = os.path.split(path)
    return name in _WORKING_SPACE and os.path.basename(folder) == ".claude"


def _is_dot_git(path: str) -> bool:
    return path.casefold().endswith("/.git")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _may_exist(path: str) -> bool:
    """A folder that a command has locked may hold anything."""
    try:
        os.lstat(path)
    except PermissionError:
        return os.lstat(next(filter(os.path.lexists, lineage(path)))).st_uid == os.getuid()
    except OSError:
        return False
    return True


def _link_text(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
