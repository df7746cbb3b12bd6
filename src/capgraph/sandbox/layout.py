"""The file system as one command may use it: real paths, with no rule or glob left in them."""

import os
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from capgraph.core.paths import within

Access = Literal["write", "read", "none"]

TEMP = "/tmp"


class Zone(Struct, frozen=True):
    """A file, or a folder with all that it holds outside deeper zones."""

    path: str
    access: Access


class Layout(Struct, frozen=True):
    zones: tuple[Zone, ...] = ()
    """Each comes after those that hold it. What is in no zone may be read."""
    pinned: tuple[str, ...] = ()
    """Writable folders that must keep their names, or a rule would lose what is inside. Deepest first."""
    forbidden: tuple[str, ...] = ()
    """Paths that do not exist and must not be made."""
    shared: tuple[str, ...] | None = None
    """The entries of the host's /tmp that appear in the command's own. None when it has the host's."""

    @property
    def every_zone(self) -> tuple[Zone, ...]:
        temp = () if self.shared is None else (Zone(TEMP, "write"), *(Zone(top, "read") for top in self.shared))
        return (*temp, *self.zones)

    @property
    def around_closed_paths(self) -> tuple[str, ...]:
        """The writable folders that hold, at any depth, a path that is not writable."""
        above = {at for zone in self.zones if zone.access != "write" for at in lineage(os.path.dirname(zone.path))}
        return tuple(sorted(folder for folder in above if self.zone(folder).access == "write"))

    def zone(self, path: str) -> Zone:
        return next((zone for zone in reversed(self.every_zone) if within(path, zone.path)), Zone("/", "read"))


def lay_out(
    *,
    writable: Collection[str] = (),
    frozen: Collection[str] = (),
    guarded: Collection[str] = (),
    unguarded: Collection[str] = (),
    denied: Collection[str] = (),
    veiled: Collection[str] = (),
    unveiled: Collection[str] = (),
    own: Collection[Zone] = (),
    pins: Collection[str] = (),
    forbidden: Collection[str] = (),
    shared: Collection[str] | None = None,
) -> Layout:
    """Settle overlaps, so that neither order nor nesting matters.

    Nothing reopens what is `denied`, or makes what is `frozen` writable. What is `veiled` is unreadable except
    where something deeper is `unveiled`, and what is `guarded` is read-only except where something deeper is
    `unguarded`. Our `own` zones are what they say.
    """
    writable, frozen, denied, veiled, unveiled = map(set, (writable, frozen, denied, veiled, unveiled))
    guarded, unguarded = set(guarded), set(unguarded)
    fixed = {zone.path: zone.access for zone in own}

    def access(path: str) -> Access:
        line = list(lineage(path))
        if ours := next((fixed[place] for place in line if place in fixed), None):
            return "none" if path in denied else ours
        nearest = next((place for place in line if place in veiled or place in unveiled), None)
        if nearest in veiled or any(place in denied for place in line):
            return "none"
        may_write = any(place in writable for place in line) and not any(place in frozen for place in line)
        guard = next((place for place in line if place in guarded or place in unguarded), None)
        return "write" if may_write and guard not in guarded else "read"

    zones: dict[str, Access] = {}
    for path in sorted({*writable, *frozen, *guarded, *unguarded, *denied, *veiled, *unveiled, *fixed}):
        outer = next((zones[place] for place in lineage(path) if place in zones), "read")
        if (inner := access(path)) != outer:
            zones[path] = inner
    above = {place for path in (*zones, *pins) for place in lineage(path)}
    pinned = [place for place in above if place not in zones and access(place) == "write"]

    def order(zone: Zone) -> tuple[int, str]:
        # Hiding comes as late as nesting allows, so that no other zone can end up on top of it.
        return sum(zones.get(place) == "none" for place in lineage(zone.path)), zone.path

    return Layout(
        tuple(sorted((Zone(*entry) for entry in zones.items()), key=order)),
        tuple(sorted(pinned, reverse=True)),
        tuple(forbidden),
        None if shared is None else tuple(shared),
    )


def lineage(path: str) -> Iterator[str]:
    """An absolute path, and then each folder above it."""
    while path != "/":
        yield path
        path = path.rpartition("/")[0] or "/"
    yield path


def top_in_temp(path: str) -> str | None:
    """The entry of /tmp that is or holds a path."""
    return "/".join(path.split("/")[:3]) if path.startswith(f"{TEMP}/") else None


def outermost(paths: Iterable[str]) -> list[str]:
    unique = set(paths)
    return sorted(path for path in unique if path == "/" or unique.isdisjoint(lineage(os.path.dirname(path))))


def links_on(path: str) -> dict[str, str]:
    """Each link that is followed on the way to a path, at its real place, with its text."""
    links: dict[str, str] = {}
    place, names = "/", path.split("/")[::-1]
    for _ in range(4096):  # links may loop
        if not names:
            break
        step = os.path.normpath(os.path.join(place, names.pop()))
        try:
            links[step] = target = os.readlink(step)
        except OSError:
            place = step
        else:
            place = "/" if target.startswith("/") else place
            names += target.split("/")[::-1]
    return links
