"""A boundary applied to the files that exist at this moment."""

import os
from collections.abc import Iterable, Iterator

from msgspec import Struct

from capgraph.core.paths import within, within_any
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.guards import AT_ANY_DEPTH, Guards, survey
from capgraph.sandbox.layout import Layout, Zone, lay_out, lineage, outermost
from capgraph.sandbox.tree import Forest, Found


class Plan(Struct, frozen=True):
    layout: Layout
    guards: Guards
    frozen: frozenset[str]
    """What the rules against writing covered, to tell later what is new."""


class Planner:
    def __init__(self, boundary: Boundary, forest: Forest, temp: str, *, carves: bool) -> None:
        self._boundary, self._forest, self._temp, self._carves = boundary, forest, temp, carves
        self._covers = [boundary.denied, boundary.veiled, *([boundary.frozen] if boundary.writable else [])]
        self._link_targets: set[str] = set()

    def search(self) -> Found:
        roots = {root for cover in self._covers for root in cover.roots}
        if self._boundary.writable:
            roots.update(self._boundary.working)
        return self._forest.find(outermost(roots), AT_ANY_DEPTH.union(*(cover.last_names for cover in self._covers)))

    def frozen(self, found: Found) -> frozenset[str]:
        covered = self._boundary.frozen.paths(found.paths) if self._boundary.writable else ()
        return frozenset(filter(os.path.lexists, covered))

    def plan(self) -> Plan:
        boundary, found = self._boundary, self.search()
        writable = [path for path in boundary.writable if os.path.exists(path) and os.path.realpath(path) == path]
        guards = survey(boundary, writable, found, carves=self._carves)
        by_rule = self.frozen(found)
        frozen = {*guards.present, *_reachable(by_rule), *_reachable(boundary.protected)}
        denied = self._denied(found)
        veiled = {*_reachable(boundary.veiled.paths(found.paths)), *boundary.own}
        if not self._carves:
            frozen, denied, veiled = ({*_outside(paths, writable)} for paths in (frozen, denied, veiled))
        readable = [Zone(path, "read") for path in _reachable(boundary.workspace.readable)]
        layout = lay_out(
            writable=writable,
            frozen=frozen,
            denied=denied,
            veiled=veiled,
            unveiled=[*_reachable(boundary.unveiled), *(at for at in boundary.working if within_any(at, boundary.own))],
            own=[*readable, Zone(self._temp, "write")],
            pins=[*guards.git_folders, *map(os.path.dirname, guards.links), *boundary.working],
            forbidden=sorted(guards.absent),
        )
        return Plan(layout, guards, by_rule)

    def _denied(self, found: Found) -> set[str]:
        boundary = self._boundary
        covered = list(boundary.denied.paths(found.paths))
        # Removing a denied link must not uncover its target. Nor may making one hide the whole project.
        targets = (os.path.realpath(path) for path in covered if os.path.islink(path))
        self._link_targets.update(at for at in targets if not any(within(top, at) for top in boundary.working))
        plain = (path for path in covered if not os.path.islink(path))
        # A command could open up a folder that we could not search, and read what we did not find.
        roots = boundary.denied.roots | boundary.veiled.roots
        unsearched = (folder for folder in found.unreadable if within_any(folder, roots))
        return set(_reachable([*plain, *self._link_targets, *unsearched, *boundary.logins]))


def _reachable(paths: Iterable[str]) -> Iterator[str]:
    """The real path of each that exists. For one behind a folder that we may not enter, that folder."""
    for path in map(os.path.realpath, paths):
        try:
            os.lstat(path)
            yield path
        except PermissionError:
            yield next(folder for folder in lineage(path) if os.path.lexists(folder))
        except OSError:
            pass


def _outside(paths: Iterable[str], folders: Iterable[str]) -> Iterator[str]:
    return (path for path in paths if not any(within(path, folder) and path != folder for folder in folders))
