"""macOS Seatbelt, through `sandbox-exec`. A path is always a parameter, and never part of the profile's text."""

import os
from contextlib import ExitStack

from capgraph.sandbox.layout import Access
from capgraph.sandbox.run.job import CommandSetup, Job, Wrapped

_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read ipc-posix-sem ipc-posix-shm pseudo-tty)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership")
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.logd"))
(allow file-read*)
(allow file-write-data file-ioctl (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow file-write* file-ioctl
  (literal "/dev/ptmx")
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-write* (regex #"^/private/var/folders/[^/]+/[^/]+/T/tmp[.][A-Za-z0-9]+(/|$)"))"""
"""The extension marks a terminal that the command itself opened. macOS's `mktemp` ignores $TMPDIR for that folder."""

# Of two rules that match, the later decides. Zones come outermost first.
_ZONES: dict[Access, tuple[str, ...]] = {
    "write": ("allow file-read* file-write*",),
    "read": ("allow file-read*", "deny file-write*"),
    "none": ("deny file-read* file-write*", "allow file-read-metadata"),
}
_SET_UP_FAILED = (65, 71)


def wrap(job: Job, setup: CommandSetup, cleanup: ExitStack) -> Wrapped:
    profile, parameters = _profile(job, setup.proxy[1] if setup.proxy else None)
    defined = [f"-D{name}={path}" for path, name in parameters.items()]
    late = [f"{name}={value}" for name, value in setup.late_env.items()]
    command = ["/usr/bin/env", *late, *job.argv] if late else job.argv
    return Wrapped([job.sandbox.backend.program, "-p", profile, *defined, "--", *command], failure=_failure)


def _profile(job: Job, proxy_port: int | None) -> tuple[str, dict[str, str]]:
    """The profile, and the name of the parameter for each path."""
    layout, settings = job.plan.layout, job.sandbox.boundary.settings
    names: dict[str, str] = {}

    def parameter(path: str) -> str:
        name = names.setdefault(path, f"PATH_{len(names)}")
        return f'(param "{name}")'

    rules = [f"{rule} (subpath {parameter(zone.path)})" for zone in layout.zones for rule in _ZONES[zone.access]]
    rules += (f"deny file-write* (subpath {parameter(path)})" for path in sorted(job.plan.protected.absent))
    rules += (f"deny file-write-unlink (literal {parameter(path)})" for path in layout.pinned)
    if proxy_port:
        rules.append(f'allow network-outbound (remote tcp "localhost:{proxy_port:d}")')
        rules.append('allow mach-lookup (global-name "com.apple.trustd.agent")')  # Go has it verify certificates
    if proxy_port and settings.allow_local_binding:  # macOS has one loopback, so this opens the host's servers too
        rules.append('allow network-bind network-inbound (local ip "localhost:*")')
        rules.append('allow network-outbound (remote ip "localhost:*")')
    sockets = ["/"] if settings.allow_all_unix_sockets else [*map(os.path.realpath, settings.allow_unix_sockets)]
    sockets += [job.sandbox.session.temp] if proxy_port else []  # the sockets there are the command's own
    if sockets:
        rules.append("allow system-socket (socket-domain AF_UNIX)")
    for path in sockets:
        rules.append(f"allow network-bind (local unix-socket (subpath {parameter(path)}))")
        rules.append(f"allow network-outbound (remote unix-socket (subpath {parameter(path)}))")
    return "\n".join([_BASE, *(f"({rule})" for rule in rules)]), names


def _failure(status: int | None, output: str) -> str | None:
    return output.strip() if status in _SET_UP_FAILED and output.startswith("sandbox-exec:") else None
