"""Linux namespaces, set up by bubblewrap."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from capgraph.core.paths import within
from capgraph.core.ports import ToolError
from capgraph.sandbox.backends import BUBBLEWRAP_ISOLATION
from capgraph.sandbox.layout import TEMP, Layout, Zone
from capgraph.sandbox.run import seccomp
from capgraph.sandbox.run.job import CommandSetup, Job, Wrapped, in_memory
from capgraph.sandbox.run.supervision import supervised

_MAX_ARGUMENTS = 9000
"""A limit of bubblewrap's own."""


def wrap(job: Job, setup: CommandSetup, cleanup: ExitStack) -> Wrapped:
    program, session, layout = job.sandbox.backend.program, job.sandbox.session, job.plan.layout
    status_source, status_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    cleanup.callback(os.close, status_source), cleanup.callback(os.close, status_sink)
    # These bans include `mount`, so bubblewrap installs them after its mounts. The supervisor's filters load earlier.
    bans = in_memory(seccomp.compile_filter(seccomp.ALWAYS, os.uname().machine), cleanup)
    network = [session.network(lambda: _new_network(program), cleanup)] if setup.proxy else []
    options = [*BUBBLEWRAP_ISOLATION, *([] if network else ["--unshare-net"]), *_mounts(layout, session.temp)]
    if job.lingers and (terminal := next(map(os.ttyname, filter(os.isatty, range(3))), None)):
        options += ("--dev-bind", terminal, "/dev/tty")  # it has no controlling terminal, but may open its own by name
    options += ("--chdir", job.cwd, "--seccomp", str(bans), "--json-status-fd", str(status_sink))
    options += (word for variable in setup.late_env.items() for word in ("--setenv", *variable))
    if len(options) + len(job.argv) >= _MAX_ARGUMENTS:
        raise ToolError(
            f"Rules close {len(layout.zones):,} separate paths, more than bubblewrap can cover."
            " Deny the folders that hold them instead."
        )
    listed = in_memory(b"".join(os.fsencode(word) + b"\0" for word in options), cleanup)
    wrapped = supervised(
        job,
        setup,
        cleanup,
        argv=[program, "--args", str(listed), "--", *job.argv],
        network=network[0] if network else -1,
        lingers=job.lingers,
    )

    def failure(status: int | None, output: str) -> str | None:
        if status != 1:
            return None
        # bubblewrap reports an exit code only for a command that it started, and nothing inside can reach that pipe.
        with suppress(BlockingIOError):
            if b'"exit-code"' in os.read(status_source, 65536):
                return None
        return output.strip().rpartition("\n")[2] or "bubblewrap could not start it"

    return Wrapped(wrapped.argv, [listed, bans, status_sink, *network, *wrapped.pass_fds], failure)


def _new_network(program: str) -> int:
    """A new network namespace. bubblewrap makes it, since some systems let no other program make a user namespace."""
    argv = [program, "--unshare-net", "--ro-bind", "/", "/", "/bin/sh", "-c", "echo $$; read _"]
    with subprocess.Popen(argv, env={}, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout
        return os.open(f"/proc/{holder.stdout.readline().strip() or 'none'}/ns/net", os.O_RDONLY)


def _mounts(layout: Layout, temp: str) -> Iterator[str]:
    if Zone("/", "write") in layout.zones:  # nothing can be mounted over the root, so these pins stay visible
        pins = [folder for folder in reversed(layout.pinned) if layout.zone(folder).path == "/"]
        yield from (word for folder in ("/", *pins) for word in ("--bind", folder, folder))
    else:
        yield from ("--ro-bind", "/", "/")
    yield from ("--dev", "/dev", "--proc", "/proc")
    if layout.shared_temp is not None:
        yield from ("--bind", temp, TEMP, *(word for at in layout.shared_temp for word in ("--ro-bind", at, at)))
    covered = []
    for zone in layout.zones:
        if zone.access == "write" and zone.path != "/":
            yield from _pins(zone, layout)
            yield from ("--dev-bind" if within(zone.path, "/dev") else "--bind", zone.path, zone.path)
        elif zone.access == "read":
            yield from ("--ro-bind-try", zone.path, zone.path)
        elif zone.access == "none" and os.path.isdir(zone.path):
            has_openings = any(other != zone and within(other.path, zone.path) for other in layout.zones)
            yield from ("--perms", "0111" if has_openings else "0000", "--tmpfs", zone.path)
            covered.append(zone.path)
        elif zone.access == "none" and os.path.exists(zone.path):  # bubblewrap would create a missing file
            yield from ("--ro-bind", os.devnull, zone.path)  # without device access, so opening it fails
    yield from (word for folder in covered for word in ("--remount-ro", folder))


def _pins(zone: Zone, layout: Layout) -> Iterator[str]:
    """Make each pinned folder of a zone a mount point, which cannot be renamed even when another mount covers it.

    The zone's own mount then covers the pins, so the zone stays one file system and renames within it still work.
    """
    if pins := [folder for folder in layout.pinned if layout.zone(folder) == zone and os.path.isdir(folder)]:
        yield from ("--ro-bind", zone.path, zone.path)
        yield from (word for folder in pins for word in ("--tmpfs", folder))
