"""Which way of confining works on this machine, and what it can enforce. `run` has a module that applies each."""

import os
import time
from contextlib import suppress
from zlib import crc32

from msgspec import Struct

from capgraph.core.ports import ToolError
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.system import folders, linux
from capgraph.system.programs import find_program, run_program

ACCEPT_WEAKER = "accept_weaker = true under [sandbox] in capgraph.toml"
SANDBOX_EXEC = "/usr/bin/sandbox-exec"
BUBBLEWRAP_ISOLATION = (
    *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--new-session", "--cap-drop", "ALL"),
)
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""The machines that we have seccomp filters for, each with its `AUDIT_ARCH` number."""

_STRONGEST_FIRST = {"linux": ("bubblewrap", "landlock"), "macos": ("seatbelt",), "windows": ()}
_OLDEST_LANDLOCK = 3
"""Before this version, any file could be truncated."""
_TRIAL_SECONDS, _REMEMBERED_SECONDS = 10, 60


class BackendUnavailable(ToolError):
    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"The sandbox is on, but cannot run here. {problem}. {remedy}.")
        self.problem, self.remedy = problem, remedy


class Backend(Struct, frozen=True):
    name: str
    program: str = ""

    @property
    def is_weaker(self) -> bool:
        """Whether the backend closes a path in a writable folder only by sealing the folders above that path."""
        return self.name == "landlock"

    @property
    def has_namespaces(self) -> bool:
        """Whether the backend can give a session a loopback and a /tmp of its own."""
        return self.name == "bubblewrap"

    @property
    def enforces_proxy(self) -> bool:
        """Whether every connection must go through the proxy."""
        return not self.is_weaker or linux.can_borrow_sockets()

    @property
    def filters_sockets(self) -> bool:
        """Whether the backend can allow some Unix sockets and refuse the others."""
        return self.name == "seatbelt" or linux.can_borrow_sockets()

    def is_accepted(self, settings: SandboxSettings) -> bool:
        return not self.is_weaker or settings.accept_weaker or settings.backend == self.name


def choose_backend(settings: SandboxSettings, workspace: Workspace) -> Backend:
    """The strongest backend that works and is accepted. Raises `BackendUnavailable`, naming all that is missing."""
    platform = folders.this_platform()
    names = [name for name in _STRONGEST_FIRST[platform] if settings.backend in ("auto", name)]
    if not names:
        wanted = "No sandbox backend runs" if settings.backend == "auto" else f"{settings.backend} does not run"
        raise BackendUnavailable(f"{wanted} on {platform}", 'Use WSL 2 on Windows, and elsewhere backend = "auto"')
    failures: list[BackendUnavailable] = []
    for name in names:
        try:
            if (backend := _try_backend(name, [*workspace.folders, *settings.allow_write])).is_accepted(settings):
                return backend
            raise BackendUnavailable("Landlock works, but is weaker", f"Or accept Landlock: set {ACCEPT_WEAKER}")
        except BackendUnavailable as failure:
            failures.append(failure)
    raise BackendUnavailable(". ".join(one.problem for one in failures), ". ".join(one.remedy for one in failures))


def _try_backend(name: str, writable: list[str]) -> Backend:
    if name == "seatbelt":
        if problem := _failure_of([SANDBOX_EXEC, "-p", "(version 1) (allow default)", "/usr/bin/true"]):
            remedy = "It needs macOS, outside any other sandbox"
            raise BackendUnavailable(f"Seatbelt does not work here ({problem})", remedy)
        return Backend(name, SANDBOX_EXEC)
    if (machine := os.uname().machine) not in ARCHITECTURES:
        raise BackendUnavailable(f"{name} has no system call filter for {machine}", f"Use {' or '.join(ARCHITECTURES)}")
    if name == "landlock":
        if linux.landlock_version() < _OLDEST_LANDLOCK:
            remedy = "It needs Linux 6.2 or later, with Landlock on"
            raise BackendUnavailable("This kernel has no usable Landlock", remedy)
        return Backend(name)
    if not (program := find_program("bwrap", outside=writable)):
        remedy = "Install it (apt install bubblewrap, or dnf install bubblewrap)"
        raise BackendUnavailable("bubblewrap is not installed", remedy)
    if problem := _bubblewrap_failure(program := os.path.realpath(program)):
        remedy = "Allow unprivileged user namespaces (on Ubuntu, by an AppArmor profile for bwrap)"
        raise BackendUnavailable(f"bubblewrap cannot set up a sandbox here ({problem})", remedy)
    return Backend(name, program)


def _bubblewrap_failure(program: str) -> str | None:
    """Try bubblewrap. Every hook needs the answer, so cache a success for a minute, for processes confined alike.

    A stale success is safe: the next command only fails to start.
    """
    identity = program, os.stat(program).st_ctime_ns, linux.confinement("self")
    marker = folders.user_folder("state", "trials", f"{crc32(ascii(identity).encode()):08x}")
    with suppress(OSError):
        if 0 <= time.time() - os.path.getmtime(marker) < _REMEMBERED_SECONDS:
            return None
    mounts = ("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc")
    if not (problem := _failure_of([program, *BUBBLEWRAP_ISOLATION, "--unshare-net", *mounts, "/bin/sh", "-c", ":"])):
        with suppress(OSError):
            os.makedirs(os.path.dirname(marker), mode=0o700, exist_ok=True)
            os.close(os.open(marker, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600))
    return problem


def _failure_of(argv: list[str]) -> str | None:
    try:
        run_program(argv, {"PATH": os.defpath}, seconds=_TRIAL_SECONDS)
    except OSError as error:
        return str(error)
    return None
