"""macOS Seatbelt, through `sandbox-exec`. A path is always a parameter, and never part of the profile's text."""

import os
from contextlib import ExitStack

from capgraph.core.settings import SandboxSettings
from capgraph.sandbox.backend import BackendUnavailable, Job, Wrapped, split_environment
from capgraph.sandbox.layout import Access, Layout
from capgraph.sandbox.programs import complaint

PROGRAM = "/usr/bin/sandbox-exec"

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


class Seatbelt:
    name = "seatbelt"
    carves = True
    namespaces = False
    holds_to_proxy = True
    opens_sockets = True

    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        if problem := complaint([PROGRAM, "-p", _BASE, "/usr/bin/true"]):
            raise BackendUnavailable(
                f"Seatbelt does not work here ({problem})", "It needs macOS, outside any other sandbox"
            )

    def wrap(self, job: Job, cleanup: ExitStack) -> Wrapped:
        early, late = split_environment(job.env)
        port, temp = (job.proxy[1], job.world.temp) if job.proxy else (None, None)
        text, parameters = profile(job.plan.layout, self._settings, port, temp)
        defined = [f"-D{name}={path}" for name, path in parameters.items()]
        added = ["/usr/bin/env", *(f"{name}={value}" for name, value in late.items())] if late else []
        argv = [PROGRAM, "-p", text, *defined, "--", *added, *job.argv]
        return Wrapped(argv=argv, env=early, failure=_failure)


def profile(
    layout: Layout, settings: SandboxSettings, proxy_port: int | None, temp: str | None = None
) -> tuple[str, dict[str, str]]:
    """The profile, and the value of each of its parameters. Sockets in `temp` are the command's own."""
    names: dict[str, str] = {}

    def parameter(path: str) -> str:
        name = names.setdefault(path, f"PATH_{len(names)}")
        return f'(param "{name}")'

    rules = [f"{rule} (subpath {parameter(zone.path)})" for zone in layout.zones for rule in _ZONES[zone.access]]
    rules += (f"deny file-write* (subpath {parameter(path)})" for path in layout.forbidden)
    rules += (f"deny file-write-unlink (literal {parameter(path)})" for path in layout.pinned)
    if proxy_port:
        rules.append(f'allow network-outbound (remote tcp "localhost:{proxy_port:d}")')
        rules.append('allow mach-lookup (global-name "com.apple.trustd.agent")')  # Go has it verify certificates
    if proxy_port and settings.allow_local_binding:  # macOS has one loopback, so this opens the host's servers too
        rules.append('allow network-bind network-inbound (local ip "localhost:*")')
        rules.append('allow network-outbound (remote ip "localhost:*")')
    sockets = ["/"] if settings.allow_all_unix_sockets else [*map(os.path.realpath, settings.allow_unix_sockets)]
    sockets += [temp] if temp else []
    if sockets:
        rules.append("allow system-socket (socket-domain AF_UNIX)")
    for path in sockets:
        rules.append(f"allow network-bind (local unix-socket (subpath {parameter(path)}))")
        rules.append(f"allow network-outbound (remote unix-socket (subpath {parameter(path)}))")
    return "\n".join([_BASE, *(f"({rule})" for rule in rules)]), {name: path for path, name in names.items()}


def _failure(status: int | None, output: str) -> str | None:
    return output.strip() if status in _SET_UP_FAILED and output.startswith("sandbox-exec:") else None
