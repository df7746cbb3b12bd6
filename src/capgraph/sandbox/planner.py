"""A boundary applied to the files that exist at this moment."""

import os
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from capgraph.core.actions import Sandboxed
from capgraph.core.paths import within, within_any
from capgraph.sandbox.boundary import AT_ANY_DEPTH, Boundary
from capgraph.sandbox.git import WorkTree
from capgraph.sandbox.guards import Guards, survey
from capgraph.sandbox.layout import TEMP, Access, Layout, Zone, lay_out, lineage, outermost, top_in_temp
from capgraph.system.name_index import Found, NameIndex

UNKNOWN_CALL = Sandboxed(auto_allow=False)
"""For a command that no rule has judged, such as a server: it may run anything, and nothing is opened for it."""


_OWN_CODE = os.path.dirname(__file__)
"""Each command's supervisor is loaded afresh from here, and capgraph may be installed inside the project."""


class CommandPlan(Struct, frozen=True, kw_only=True):
    layout: Layout
    guards: Guards
    frozen: frozenset[str]
    """What the rules against writing covered, to tell later what is new."""
    by_rules: Layout
    """For a backend that cannot carve: the layout without the guarded files, which every project has at its top."""
    sealed: tuple[str, ...] = ()
    """The writable folders in which such a backend lets no entry be added or removed, as they hold a closed path."""
    hides_in_workspace: bool = False
    history: tuple[str, str] | None = None
    """Git's objects, if they are hidden, and a denied file of which they hold a copy."""
    git_ignores: str = ""
    """The text of an ignore file that keeps `git add -A` from stopping at a hidden file."""


class Planner:
    def __init__(self, boundary: Boundary, forest: NameIndex, temp: str, *, carves: bool, namespaces: bool) -> None:
        self._boundary, self._forest, self._temp = boundary, forest, temp
        self._carves, self._has_own_temp = carves, namespaces and boundary.can_replace_temp
        self._hiding = [boundary.denied, boundary.veiled, boundary.asked_reads, *boundary.closed_by_default]
        self._freezing = [boundary.frozen, boundary.asked_writes] if boundary.writable else []
        self._link_targets: set[str] = set()

    def search(self) -> Found:
        covers = [*self._hiding, *self._freezing]
        roots = {root for cover in covers for root in cover.roots}
        if self._boundary.writable:
            roots.update(self._boundary.working)
        return self._forest.find(outermost(roots), AT_ANY_DEPTH.union(*(cover.last_names for cover in covers)))

    def frozen(self, found: Found, call: Sandboxed) -> frozenset[str]:
        """An approved write opens all that its ask rule covers there, since saving a file changes its folder."""
        if not self._boundary.writable:
            return frozenset()
        opened = call.opened("write")
        asked = (
            path
            for path in self._boundary.asked_writes.paths(found.paths)
            if not any(within(at, path) or within(path, at) for at in opened)
        )
        return frozenset(filter(os.path.lexists, (*self._boundary.frozen.paths(found.paths), *asked)))

    def closed(self, found: Found, call: Sandboxed) -> dict[str, Access]:
        """The paths that rules close now, for a command that is running already."""
        hidden = {*self._denied(found), *self._veiled(found, call)[0]}
        return {path: "none" if path in hidden else "read" for path in (*self.frozen(found, call), *hidden)}

    def plan(self, call: Sandboxed = UNKNOWN_CALL, mentioned: Iterable[str] = ()) -> CommandPlan:
        """`mentioned` are paths in the host's /tmp that the command is told of, and so should see."""
        boundary, found = self._boundary, self.search()
        writable = [path for path in boundary.writable if os.path.exists(path) and os.path.realpath(path) == path]
        guards = survey(boundary, writable, found, opened=call.opened("write"), carves=self._carves)
        by_rule = self.frozen(found, call)
        frozen, denied, (veiled, unveiled) = set(_reachable(by_rule)), self._denied(found), self._veiled(found, call)
        hidden = [path for path in (*denied, *veiled) if within_any(path, boundary.working)]
        history, shown, ignores = self._in_git(hidden, denied, call)
        denied, veiled = denied - shown | {*(history or ())[:1]}, veiled - shown | {*boundary.own}
        shared = self._shared([*mentioned, *call.opened("read")])

        def layout(guarded: Iterable[str] = (), pins: Sequence[str] = (), exposing: Sequence[str] = ()) -> Layout:
            def kept(paths: Iterable[str]) -> list[str]:
                inner = (path for path in paths if not within_any(os.path.dirname(path), exposing))
                return [at for at in inner if shared is None or not within(at, TEMP) or within_any(at, shared)]

            readable = [Zone(path, "read") for path in _reachable(boundary.workspace.readable)]
            return lay_out(
                writable=writable,
                frozen=kept(frozen),
                guarded=kept(guarded),
                unguarded=boundary.working_spaces,
                denied=kept(denied),
                veiled=kept(veiled),
                unveiled=[*unveiled, *(at for at in boundary.working if within_any(at, boundary.own))],
                own=[*readable, Zone(self._temp, "write")],
                pins=pins,
                forbidden=sorted(guards.absent),
                shared=shared,
            )

        protected = (path for path in _reachable([*boundary.protected, _OWN_CODE]) if not guards.is_opened(path))
        pins = [*guards.git_folders, *map(os.path.dirname, guards.links), *boundary.working]
        whole = layout([*shown, *guards.present, *protected], [at for at in pins if not guards.is_opened(at)])
        by_rules = whole if self._carves else layout(exposing=writable if call.unsealed else ())
        return CommandPlan(
            layout=whole,
            guards=guards,
            frozen=by_rule,
            by_rules=by_rules,
            sealed=() if self._carves else by_rules.around_closed_paths,
            hides_in_workspace=bool(hidden),
            history=history,
            git_ignores=ignores,
        )

    def history(self) -> tuple[str, str] | None:
        """The `history` of an unknown call's plan, without the cost of the rest."""
        denied = self._denied(self.search())
        return self._in_git([at for at in denied if within_any(at, self._boundary.working)], denied, UNKNOWN_CALL)[0]

    def _denied(self, found: Found) -> set[str]:
        boundary = self._boundary
        covered = list(boundary.denied.paths(found.paths))
        # Removing a denied link must not uncover its target. Nor may making one hide the whole project.
        targets = (os.path.realpath(path) for path in covered if os.path.islink(path))
        self._link_targets.update(at for at in targets if not any(within(top, at) for top in boundary.working))
        plain = (path for path in covered if not os.path.islink(path))
        # A command could open up a folder that we could not search, and read what we did not find.
        roots = boundary.denied.roots | boundary.veiled.roots | boundary.asked_reads.roots
        unsearched = (folder for folder in found.unreadable if within_any(folder, roots))
        return set(_reachable([*plain, *self._link_targets, *unsearched]))

    def _veiled(self, found: Found, call: Sandboxed) -> tuple[set[str], set[str]]:
        """What is hidden although something inside may be shown, and what is shown so."""
        boundary = self._boundary
        listed = set(_reachable(boundary.veiled.paths(found.paths)))
        covered = (path for cover in boundary.closed_by_default for path in cover.paths(found.paths))
        defaults = (path for path in covered if not boundary.lifts(path))
        asked = {*_reachable(defaults), *_reachable(boundary.asked_reads.paths(found.paths))}
        approved = [path for path in call.opened("read") if boundary.asks_to_read(path)]
        closed = {
            path
            for path in asked
            if not within_any(path, approved) and not any(within(top, path) for top in boundary.working)
        }
        lifted = (path for path in boundary.lifted.paths(found.paths) if not boundary.asks_to_read(path))
        reopened = (path for path in _reachable([*approved, *lifted]) if not within_any(path, [*listed, *boundary.own]))
        return listed | closed, {*reopened, *_reachable(boundary.unveiled)}

    def _in_git(
        self, hidden: Sequence[str], denied: set[str], call: Sandboxed
    ) -> tuple[tuple[str, str] | None, set[str], str]:
        """The plan's `history`, the hidden files that git may see as it has them already, and its `git_ignores`."""
        repository = WorkTree.holding(self._boundary.working[0], self._boundary.writable) if hidden else None
        if not repository or not (inside := [path for path in hidden if within(path, repository.top)]):
            return None, set(), ""
        tracked, untracked = repository.states(inside)
        history, shown, ignores = None, set(), ""
        held = [name for name in tracked if not denied.isdisjoint(lineage(os.path.join(repository.top, name)))]
        if held and call.programs == "any" and (objects := repository.path("objects")) not in call.opened("read"):
            history = objects, held[0]
        if call.programs == "git":
            changed = {*tracked, *untracked}.difference(repository.unchanged(tracked))
            withheld = {place for name in changed for place in lineage(os.path.join(repository.top, name))}
            copied = {place for name in tracked for place in lineage(os.path.join(repository.top, name))}
            shown = {path for path in inside if path in copied - withheld and _holds_only(path, tracked, repository)}
        if untracked:
            usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or f"{self._boundary.workspace.home}/.config", "git")
            theirs = repository.setting("core.excludesFile") or os.path.join(usual, "ignore")
            ours = ("/" + "".join(f"\\{letter}" for letter in name).replace("\\/", "/") for name in untracked)
            ignores = "\n".join([_text(theirs), *ours, ""])
        return history, shown, ignores

    def _shared(self, mentioned: Iterable[str]) -> list[str] | None:
        """The entries of the host's /tmp that the command sees in its own. None if it has none of its own."""
        if not self._has_own_temp:
            return None
        outside = (path for path in map(os.path.realpath, mentioned) if top_in_temp(path) and os.path.exists(path))
        wanted = {top_in_temp(path) for path in outside if not os.path.lexists(self._temp + path[len(TEMP) :])}
        folders = (top for top in wanted if top and os.path.isdir(top))
        return sorted({*filter(os.path.exists, self._boundary.shared_temp), *folders})


def _holds_only(path: str, tracked: dict[str, str], repository: WorkTree) -> bool:
    """A hidden folder may also hold files that git ignores, and so has no copy of."""
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return all(os.path.relpath(file, repository.top) in tracked for file in files)


def _text(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _reachable(paths: Iterable[str]) -> Iterator[str]:
    """The real path of each that exists. For one behind a folder that we may not enter, that folder."""
    for path in paths:
        try:
            os.stat(path)
            yield os.path.realpath(path)
        except PermissionError:
            yield next(folder for folder in lineage(os.path.realpath(path)) if os.path.lexists(folder))
        except OSError:
            pass
