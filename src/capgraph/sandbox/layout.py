"""The file system as one command may use it: real paths, with no rule or glob left in them."""

import os
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from capgraph.core.paths import ancestors, within

Access = Literal["write", "read", "none"]

TEMP = "/tmp"


class Zone(Struct, frozen=True):
    """The access to a file, or to a folder and everything below it that no deeper zone covers."""

    path: str
    access: Access


class Layout(Struct, frozen=True):
    zones: tuple[Zone, ...] = ()
    """Outermost first. A path that is in no zone may be read."""
    pinned: tuple[str, ...] = ()
    """Writable folders that must not be renamed, since that would move a closed path from its rule. Deepest first."""
    shared_temp: tuple[str, ...] | None = None
    """The entries of the real /tmp that are mounted in the private /tmp. None when the command has the real /tmp."""

    @property
    def every_zone(self) -> tuple[Zone, ...]:
        if self.shared_temp is None:
            return self.zones
        return (Zone(TEMP, "write"), *(Zone(entry, "read") for entry in self.shared_temp), *self.zones)

    def zone(self, path: str) -> Zone:
        return next((zone for zone in reversed(self.every_zone) if within(path, zone.path)), Zone("/", "read"))


def lay_out(
    *,
    writable: Collection[str],
    read_only: Collection[str],
    protected: Collection[str],
    unprotected: Collection[str],
    denied: Collection[str],
    hidden: Collection[str],
    reopened: Collection[str],
    fixed: dict[str, Access],
    pins: Collection[str],
    shared_temp: tuple[str, ...] | None,
) -> Layout:
    """Settle the overlaps between these sets of paths, so that neither order nor nesting matters.

    Nothing below a `denied` path can be read, and nothing below a `read_only` one written. A `hidden` path cannot be
    read, except for `reopened` paths below it. A `protected` path cannot be written, except for `unprotected` paths
    below it. capgraph's own `fixed` paths have the access given. The `pins` keep their names.
    """

    def access(path: str) -> Access:
        places = list(ancestors(path))
        if given := next((fixed[place] for place in places if place in fixed), None):
            return "none" if path in denied else given
        nearest = next((place for place in places if place in hidden or place in reopened), None)
        if nearest in hidden or any(place in denied for place in places):
            return "none"
        may_write = any(place in writable for place in places) and not any(place in read_only for place in places)
        nearest = next((place for place in places if place in protected or place in unprotected), None)
        return "write" if may_write and nearest not in protected else "read"

    zones: dict[str, Access] = {}
    for path in sorted({*writable, *read_only, *protected, *unprotected, *denied, *hidden, *reopened, *fixed}):
        outer = next((zones[place] for place in ancestors(path) if place in zones), "read")
        if (inner := access(path)) != outer:
            zones[path] = inner
    above = {place for path in (*zones, *pins) for place in ancestors(path)}
    pinned = [place for place in above if place not in zones and access(place) == "write"]

    def order(path: str) -> tuple[int, str]:
        # Hiding comes as late as nesting allows, so that no other zone can be mounted on top of it.
        return sum(zones.get(place) == "none" for place in ancestors(path)), path

    ordered = tuple(Zone(path, zones[path]) for path in sorted(zones, key=order))
    return Layout(ordered, tuple(sorted(pinned, reverse=True)), shared_temp)


def nearest_existing(path: str) -> str:
    return next(filter(os.path.lexists, ancestors(path)))


def temp_entry(path: str) -> str | None:
    """`/tmp/a` for `/tmp/a` or `/tmp/a/b`. None for a path outside /tmp."""
    return "/".join(path.split("/")[:3]) if path.startswith(f"{TEMP}/") else None


def outermost(paths: Iterable[str]) -> list[str]:
    unique = set(paths)
    return sorted(path for path in unique if path == "/" or unique.isdisjoint(ancestors(os.path.dirname(path))))


def links_on(path: str) -> dict[str, str]:
    """The real path and the target of each link that is followed on the way to a path."""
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
