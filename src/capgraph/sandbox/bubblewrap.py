"""Linux namespaces, set up by bubblewrap."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from capgraph.core.paths import within
from capgraph.core.settings import SandboxSettings
from capgraph.sandbox.backend import BackendUnavailable, Job, Wrapped, in_memory, split_environment
from capgraph.sandbox.layout import TEMP, Layout, Zone
from capgraph.sandbox.programs import recent_complaint, trusted_program

_ISOLATION = (
    *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--new-session", "--cap-drop", "ALL"),
)
_PRIVATE = ("--dev", "/dev", "--proc", "/proc")
_MAX_ARGUMENTS = 9000
"""A limit of bubblewrap's own."""


class Bubblewrap:
    name = "bubblewrap"
    carves = True
    namespaces = True
    holds_to_proxy = True

    def __init__(self, settings: SandboxSettings, writable: Sequence[str]) -> None:
        if not (program := trusted_program("bwrap", writable)):
            remedy = "Install it (apt install bubblewrap, or dnf install bubblewrap)"
            raise BackendUnavailable("bubblewrap is not installed", remedy)
        self._program, self._settings = program, settings
        trial = [program, *_ISOLATION, "--unshare-net", *mounts(Layout(), ""), "/bin/sh", "-c", ":"]
        if problem := recent_complaint(trial):
            raise BackendUnavailable(
                f"bubblewrap cannot set up a sandbox here ({problem})",
                "Allow unprivileged user namespaces (on Ubuntu, by an AppArmor profile for bwrap)",
            )

    @property
    def opens_sockets(self) -> bool:
        from capgraph.sandbox.supervision import can_connect_for_others

        return can_connect_for_others()

    def wrap(self, job: Job, cleanup: ExitStack) -> Wrapped:
        from capgraph.sandbox import seccomp  # `check` makes a backend too, and needs neither
        from capgraph.sandbox.supervision import supervised

        early, late = split_environment(job.env)
        status_source, status_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        cleanup.callback(os.close, status_source), cleanup.callback(os.close, status_sink)
        # bubblewrap mounts, so these bans can only follow its work. The supervisor's come before it.
        bans = in_memory(seccomp.compile_filter(seccomp.ALWAYS, os.uname().machine), cleanup)
        network = [job.world.network(self._new_network, cleanup)] if job.proxy else []
        options = [*_ISOLATION, *([] if network else ["--unshare-net"]), *mounts(job.plan.layout, job.world.temp)]
        if job.terminal:  # it has no controlling terminal, but may open by name the one that it was given
            options += ("--dev-bind", job.terminal, "/dev/tty")
        options += ("--chdir", job.cwd, "--seccomp", str(bans), "--json-status-fd", str(status_sink))
        options += (word for variable in late.items() for word in ("--setenv", *variable))
        if len(options) + len(job.argv) >= _MAX_ARGUMENTS:
            raise BackendUnavailable(
                f"Rules close {len(job.plan.layout.zones):,} separate paths, more than bubblewrap can cover",
                "Deny the folders that hold them instead",
            )
        listed = in_memory(b"".join(os.fsencode(word) + b"\0" for word in options), cleanup)
        argv, descriptors = supervised(
            job,
            self._settings,
            cleanup,
            argv=[self._program, "--args", str(listed), "--", *job.argv],
            late_env={},
            namespaces=True,
            network=network[0] if network else -1,
            lingers=job.lingers,
        )

        def failure(status: int | None, output: str) -> str | None:
            # It reports an exit code only for a command that it started, and nothing inside can reach that pipe.
            with suppress(BlockingIOError):
                if status != 1 or b'"exit-code"' in os.read(status_source, 65536):
                    return None
            return (output.strip().rpartition("\n")[2] or "bubblewrap could not start it") if status == 1 else None

        pass_fds = [listed, bans, status_sink, *network, *descriptors]
        return Wrapped(argv=argv, env=early, pass_fds=pass_fds, failure=failure)

    def _new_network(self) -> int:
        """bubblewrap makes it, since some systems let no other program make a user namespace."""
        (held, release), (source, sink) = os.pipe(), os.pipe()
        argv = [self._program, "--unshare-net", "--ro-bind", "/", "/", "/bin/sh", "-c", "echo $$; read _"]
        with open(source, "rb") as output, open(release, "wb") as releasing:
            with open(held, "rb"), open(sink, "wb"):
                streams = [(os.POSIX_SPAWN_DUP2, held, 0), (os.POSIX_SPAWN_DUP2, sink, 1)]
                pid = os.posix_spawn(argv[0], argv, {}, file_actions=streams)
            try:
                return os.open(f"/proc/{output.readline().decode().strip() or 'none'}/ns/net", os.O_RDONLY)
            finally:
                releasing.close()
                os.waitpid(pid, 0)


def mounts(layout: Layout, temp: str) -> Iterator[str]:
    if Zone("/", "write") in layout.zones:  # the root cannot be covered, so these pins are in plain view
        pins = [folder for folder in reversed(layout.pinned) if layout.zone(folder).path == "/"]
        yield from (word for folder in ("/", *pins) for word in ("--bind", folder, folder))
    else:
        yield from ("--ro-bind", "/", "/")
    yield from _PRIVATE
    if layout.shared is not None:
        yield from ("--bind", temp, TEMP, *(word for top in layout.shared for word in ("--ro-bind", top, top)))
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
