"""A boundary applied to the files that exist at this moment."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct

from capgraph.core.actions import Sandboxed
from capgraph.core.paths import ancestors, within, within_any
from capgraph.sandbox.backends import Backend
from capgraph.sandbox.boundary import PROTECTED_AT_ANY_DEPTH, Boundary
from capgraph.sandbox.git_commands import WorkTree
from capgraph.sandbox.layout import TEMP, Access, Layout, lay_out, nearest_existing, outermost, temp_entry
from capgraph.sandbox.protected import ProtectedPaths
from capgraph.sandbox.session import SandboxSession
from capgraph.system.git import small_text
from capgraph.system.name_index import Found, NameIndex

UNJUDGED = Sandboxed(auto_allow=False)
"""For a command that no rule has judged, such as a server: it may run anything, and nothing is opened for it."""

_OWN_CODE = os.path.dirname(__file__)
"""Each command's supervisor is loaded afresh from here, and capgraph may be installed inside the project."""


class HiddenHistory(Struct, frozen=True):
    """Git's objects are hidden, because they hold a copy of a denied file."""

    objects: str
    denied_file: str


class CommandPlan(Struct, frozen=True, kw_only=True):
    layout: Layout
    protected: ProtectedPaths
    read_only: frozenset[str]
    """The paths that rules closed to writing at the start, to compare with those that rules close at the end."""
    by_rules: Layout
    """For Landlock: the layout without the protected files, which would seal the top of every project."""
    sealed: tuple[str, ...]
    """The writable folders in which Landlock lets no entry be added or removed, since they hold a closed path."""
    hides_in_workspace: bool
    history: HiddenHistory | None
    git_ignores: str
    """The text of an ignore file that keeps `git add -A` from stopping at a hidden file."""


class _GitView(Struct):
    """The adjustments that keep git working while files are hidden. They depend on which hidden files git tracks."""

    history: HiddenHistory | None = None
    shown: set[str] = set()
    """The hidden paths that everyday git may read, since it has the same content in its objects."""
    ignores: str = ""


class Planner:
    def __init__(self, boundary: Boundary, backend: Backend, session: SandboxSession, index: NameIndex) -> None:
        self._boundary, self._backend, self._session, self._index = boundary, backend, session, index
        self._link_targets: set[str] = set()
        """The target of every denied link seen so far, since removing a link must not uncover its target."""

    def search(self) -> Found:
        """Every path that a recursive rule may cover, or that may be protected at any depth."""
        boundary = self._boundary
        rules = [boundary.read_denies, boundary.deny_read, boundary.read_asks, *boundary.hidden_by_default]
        roots: set[str] = set()
        if boundary.writable:
            rules += boundary.write_denies, boundary.write_asks
            roots.update(boundary.working_dirs)
        roots.update(*(each.search_roots for each in rules))
        return self._index.find(outermost(roots), PROTECTED_AT_ANY_DEPTH.union(*(each.search_names for each in rules)))

    def plan(self, sandboxed: Sandboxed = UNJUDGED, mentioned: Iterable[str] = ()) -> CommandPlan:
        """`mentioned` are the paths in the real /tmp that the command is told of, and so should see."""
        boundary, found, is_weaker = self._boundary, self.search(), self._backend.is_weaker
        writable = [path for path in boundary.writable if os.path.exists(path) and os.path.realpath(path) == path]
        protected = ProtectedPaths.take(boundary, writable, found, sandboxed.opened("write"), is_enforced=not is_weaker)
        read_only, denied = self.read_only(found, sandboxed), self._denied(found)
        hidden, reopened = self._hidden_and_reopened(found, sandboxed)
        in_workspace = [path for path in (*denied, *hidden) if within_any(path, boundary.working_dirs)]
        git = self._git_view(in_workspace, denied, sandboxed)  # may uncover tracked files, or cover git's objects
        denied = denied - git.shown | ({git.history.objects} if git.history else set())
        hidden = hidden - git.shown | {*boundary.private_folders}
        reopened.update(top for top in boundary.working_dirs if within_any(top, boundary.private_folders))
        shared = self._shared_temp([*mentioned, *sandboxed.opened("read")])
        fixed: dict[str, Access] = dict.fromkeys(_reachable(boundary.workspace.readable), "read")

        def layout(unwritable: Iterable[str] = (), pins: Sequence[str] = (), exposing: Sequence[str] = ()) -> Layout:
            """Close no path inside the `exposing` folders, nor any path that the session's own /tmp replaces."""

            def effective(paths: Iterable[str]) -> set[str]:
                seen = (at for at in paths if shared is None or not within(at, TEMP) or within_any(at, shared))
                return {at for at in seen if not within_any(os.path.dirname(at), exposing)}

            return lay_out(
                writable=set(writable),
                read_only=effective(_reachable(read_only)),
                protected=effective(unwritable),
                unprotected=boundary.unprotected,
                denied=effective(denied),
                hidden=effective(hidden),
                reopened=reopened,
                fixed=fixed | {self._session.temp: "write"},
                pins=pins,
                shared_temp=shared,
            )

        # `full` closes the protected paths too. Landlock gets `by_rules`, which leaves them to the supervisor.
        named = (path for path in _reachable([*boundary.protected_paths, _OWN_CODE]) if not protected.is_opened(path))
        pins = [*protected.git_folders, *map(os.path.dirname, protected.links), *boundary.working_dirs]
        full = layout([*git.shown, *protected.present, *named], [at for at in pins if not protected.is_opened(at)])
        by_rules = layout(exposing=writable if sandboxed.unsealed else ()) if is_weaker else full
        return CommandPlan(
            layout=full,
            protected=protected,
            read_only=read_only,
            by_rules=by_rules,
            sealed=_sealed(by_rules) if is_weaker else (),
            hides_in_workspace=bool(in_workspace),
            history=git.history,
            git_ignores=git.ignores,
        )

    def history(self) -> HiddenHistory | None:
        """The same as `plan().history`, without the cost of the rest of the plan."""
        boundary = self._boundary
        if not boundary.read_denies.rules or not WorkTree.holding(boundary.working_dirs[0], boundary):
            return None
        denied = self._denied(self.search())
        in_workspace = [path for path in denied if within_any(path, boundary.working_dirs)]
        return self._git_view(in_workspace, denied, UNJUDGED).history

    def read_only(self, found: Found, sandboxed: Sandboxed) -> frozenset[str]:
        """What rules close to writing. Saving a file changes its folder, so an approved write opens that too."""
        if not self._boundary.writable:
            return frozenset()
        opened, asked = sandboxed.opened("write"), self._boundary.write_asks.paths(found.paths)
        unapproved = (path for path in asked if not any(within(at, path) or within(path, at) for at in opened))
        return frozenset(filter(os.path.lexists, (*self._boundary.write_denies.paths(found.paths), *unapproved)))

    def closed(self, found: Found, sandboxed: Sandboxed) -> dict[str, Access]:
        """The paths that rules close now, which may be more than when a running command was planned."""
        hidden = {*self._denied(found), *self._hidden_and_reopened(found, sandboxed)[0]}
        return {path: "none" if path in hidden else "read" for path in (*self.read_only(found, sandboxed), *hidden)}

    def _denied(self, found: Found) -> set[str]:
        """The paths that nothing can reopen for reading."""
        boundary = self._boundary
        covered = set(boundary.read_denies.paths(found.paths))
        links = set(filter(os.path.islink, covered))
        # A command must not be able to hide the whole project by making a denied link to it.
        self._link_targets.update(at for at in map(os.path.realpath, links) if not boundary.holds_working_dir(at))
        # A command could unlock a folder that we could not search, and read what we did not find.
        roots = boundary.read_denies.search_roots | boundary.deny_read.search_roots | boundary.read_asks.search_roots
        unsearched = (folder for folder in found.unreadable if within_any(folder, roots))
        return set(_reachable([*covered - links, *self._link_targets, *unsearched]))

    def _hidden_and_reopened(self, found: Found, sandboxed: Sandboxed) -> tuple[set[str], set[str]]:
        boundary = self._boundary
        listed = set(_reachable(boundary.deny_read.paths(found.paths)))
        by_default = (
            path
            for rules in boundary.hidden_by_default
            for path in rules.paths(found.paths)
            if not boundary.lifted.match(path) and os.path.realpath(path) not in boundary.allow_read
        )
        approved = [path for path in sandboxed.opened("read") if boundary.asks_to_read(path)]
        unapproved = {
            path
            for path in _reachable([*by_default, *boundary.read_asks.paths(found.paths)])
            if not within_any(path, approved) and not boundary.holds_working_dir(path)
        }
        lifted = (path for path in boundary.lifted.paths(found.paths) if not boundary.asks_to_read(path))
        stays_closed = [*listed, *boundary.private_folders]
        opened = (path for path in _reachable([*approved, *lifted]) if not within_any(path, stays_closed))
        return listed | unapproved, {*opened, *_reachable(boundary.allow_read)}

    def _git_view(self, hidden: Sequence[str], denied: set[str], sandboxed: Sandboxed) -> _GitView:
        view = _GitView()
        may_run_git = sandboxed.programs != "utilities"
        tree = WorkTree.holding(self._boundary.working_dirs[0], self._boundary) if hidden and may_run_git else None
        if not tree or not (inside := [path for path in hidden if within(path, tree.top)]):
            return view
        tracked, untracked = tree.tracked_and_untracked(inside)
        held = next((name for name in tracked if not denied.isdisjoint(_with_ancestors(tree.top, [name]))), None)
        may_leak = sandboxed.programs == "any"
        if held and may_leak and (objects := tree.git_path("objects")) not in sandboxed.opened("read"):
            view.history = HiddenHistory(objects, held)
        if sandboxed.programs == "git":
            changed = {*tracked, *untracked}.difference(tree.unchanged(tracked))
            in_git = _with_ancestors(tree.top, tracked) - _with_ancestors(tree.top, changed)
            view.shown = {path for path in inside if path in in_git and _holds_only(path, tracked, tree.top)}
        if untracked:
            settings = os.environ.get("XDG_CONFIG_HOME") or f"{self._boundary.workspace.home}/.config"
            users = small_text(tree.ignore_file() or f"{settings}/git/ignore") or ""
            ours = ("/" + "".join(f"\\{letter}" for letter in name).replace("\\/", "/") for name in untracked)
            view.ignores = "\n".join([users, *ours, ""])
        return view

    def _shared_temp(self, mentioned: Iterable[str]) -> tuple[str, ...] | None:
        if not (self._backend.has_namespaces and self._boundary.can_replace_temp):
            return None
        existing = (path for path in map(os.path.realpath, mentioned) if temp_entry(path) and os.path.exists(path))
        wanted = {temp_entry(path) for path in existing if not os.path.lexists(self._session.real_path(path))}
        folders = (entry for entry in wanted if entry and os.path.isdir(entry))
        return tuple(sorted({*filter(os.path.exists, self._boundary.shared_temp), *folders}))


def _sealed(layout: Layout) -> tuple[str, ...]:
    above = {at for zone in layout.zones if zone.access != "write" for at in ancestors(os.path.dirname(zone.path))}
    return tuple(sorted(folder for folder in above if layout.zone(folder).access == "write"))


def _with_ancestors(top: str, names: Iterable[str]) -> set[str]:
    return {place for name in names for place in ancestors(os.path.join(top, name))}


def _holds_only(path: str, tracked: Collection[str], top: str) -> bool:
    """A hidden folder may also hold files that git ignores, and so has no copy of."""
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return all(os.path.relpath(file, top) in tracked for file in files)


def _reachable(paths: Iterable[str]) -> Iterator[str]:
    """The real path of each path that exists. For a path behind a folder that we may not enter, that folder."""
    for path in paths:
        try:
            os.stat(path)
            yield os.path.realpath(path)
        except PermissionError:
            yield nearest_existing(os.path.realpath(path))
        except OSError:
            pass
