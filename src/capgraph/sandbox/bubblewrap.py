"""Linux namespaces, set up by bubblewrap."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from capgraph.core.paths import within, within_any
from capgraph.core.settings import SandboxSettings
from capgraph.sandbox import seccomp
from capgraph.sandbox.backend import Job, Unavailable, Wrapped, drain, pipe, split_environment, trial
from capgraph.sandbox.layout import Layout, Zone

if TYPE_CHECKING:
    from contextlib import AsyncExitStack

_ISOLATION = (
    *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
)
_PRIVATE = ("--dev", "/dev", "--proc", "/proc")
_MAX_ARGUMENTS = 9000
"""A limit of bubblewrap's own."""


class Bubblewrap:
    name = "bubblewrap"
    carves = True
    holds_to_proxy = True
    opens_sockets = False

    def __init__(self, settings: SandboxSettings, writable: Sequence[str]) -> None:
        self._program = _find(writable)
        self._bans = seccomp.ALWAYS + (() if settings.allow_all_unix_sockets else seccomp.UNIX_SOCKETS)
        if complaint := trial([self._program, *_ISOLATION, *mounts(Layout()), "/bin/sh", "-c", ":"]):
            raise Unavailable(
                f"bubblewrap cannot set up a sandbox here ({complaint})",
                "Allow unprivileged user namespaces (on Ubuntu, by an AppArmor profile for bwrap)",
            )

    async def wrap(self, job: Job, cleanup: AsyncExitStack) -> Wrapped:
        early, late = split_environment(job.env)
        status_source, status_sink = pipe(cleanup)
        descriptors = {
            "--seccomp": _in_memory(seccomp.compile_filter(self._bans, os.uname().machine), cleanup),
            "--json-status-fd": status_sink,
        }
        if job.proxy:
            from capgraph.sandbox.bridge import PORT, bridge

            descriptors["--block-fd"] = await cleanup.enter_async_context(bridge(job.proxy, status_source))
            early |= job.proxy.environment(PORT)
        options = [*_ISOLATION, *mounts(job.layout), "--chdir", job.cwd]
        options += (word for option, number in descriptors.items() for word in (option, str(number)))
        options += (word for variable in late.items() for word in ("--setenv", *variable))
        if len(options) + len(job.argv) >= _MAX_ARGUMENTS:
            raise Unavailable(
                f"Deny rules match {len(job.layout.zones):,} separate paths, more than bubblewrap can cover",
                "Deny the folders that hold them instead",
            )
        listed = _in_memory(b"".join(os.fsencode(word) + b"\0" for word in options), cleanup)

        def failure(status: int | None, output: str) -> str | None:
            # It reports an exit code only for a command that it started, and nothing inside can reach that pipe.
            if status != 1 or b'"exit-code"' in drain(status_source):
                return None
            return output.strip().rpartition("\n")[2] or "bubblewrap gave no reason"

        return Wrapped(
            argv=[self._program, "--args", str(listed), "--", *job.argv],
            env=early,
            pass_fds=[listed, *descriptors.values()],
            failure=failure,
        )


def mounts(layout: Layout) -> Iterator[str]:
    if Zone("/", "write") in layout.zones:  # the root cannot be covered, so these pins are in plain view
        pins = [folder for folder in reversed(layout.pinned) if layout.zone(folder).path == "/"]
        yield from (word for folder in ("/", *pins) for word in ("--bind", folder, folder))
    else:
        yield from ("--ro-bind", "/", "/")
    yield from _PRIVATE
    sealed = []
    for zone in layout.zones:
        if zone.access == "write" and zone.path != "/":
            yield from _pins(zone, layout)
            yield from ("--dev-bind" if within(zone.path, "/dev") else "--bind", zone.path, zone.path)
        elif zone.access == "read":
            yield from ("--ro-bind-try", zone.path, zone.path)
        elif zone.access == "none" and os.path.isdir(zone.path):
            has_openings = any(other != zone and within(other.path, zone.path) for other in layout.zones)
            yield from ("--perms", "0111" if has_openings else "0000", "--tmpfs", zone.path)
            sealed.append(zone.path)
        elif zone.access == "none" and os.path.exists(zone.path):  # bubblewrap would create it
            yield from ("--ro-bind", os.devnull, zone.path)  # without device access, so opening it fails
    yield from (word for folder in sealed for word in ("--remount-ro", folder))


def _pins(zone: Zone, layout: Layout) -> Iterator[str]:
    """A mount point cannot be renamed, even when another mount covers it.

    The zone's own mount will cover these, and so stay one file system that files can be renamed and linked across.
    """
    if pins := [folder for folder in layout.pinned if layout.zone(folder) == zone and os.path.isdir(folder)]:
        yield from ("--ro-bind", zone.path, zone.path)
        yield from (word for folder in pins for word in ("--tmpfs", folder))


def _find(writable: Sequence[str]) -> str:
    """The first `bwrap` on the PATH that no command could have put there."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        program = os.path.join(folder, "bwrap")
        if os.access(program, os.X_OK):
            real = os.path.realpath(program)
            if not any(within_any(place, writable) for place in (program, os.path.realpath(folder), real)):
                return real
    raise Unavailable("bubblewrap is not installed", "Install it (apt install bubblewrap, or dnf install bubblewrap)")


def _in_memory(data: bytes, cleanup: AsyncExitStack) -> int:
    if hasattr(os, "memfd_create"):
        cleanup.callback(os.close, descriptor := os.memfd_create("capgraph"))
    else:  # a Python that was built for old systems, as conda's is
        from tempfile import TemporaryFile

        descriptor = cleanup.enter_context(TemporaryFile()).fileno()  # noqa: SIM115
    os.pwrite(descriptor, data, 0)
    return descriptor
