"""Which backend a session uses. If none will do, nothing runs: a sandbox that was asked for is never skipped."""

import os

from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.sandbox.backend import Backend, Unavailable
from capgraph.system.folders import this_platform

ACCEPT_WEAKER = "accept_weaker = true under [sandbox] in capgraph.toml"

_BACKENDS = {"linux": ("bubblewrap", "landlock"), "macos": ("seatbelt",), "windows": ()}


def choose_backend(settings: SandboxSettings, workspace: Workspace) -> Backend:
    """The strongest that works. Raises `Unavailable`, naming all that is missing."""
    names = [name for name in _BACKENDS[this_platform()] if settings.backend in ("auto", name)]
    if not names:
        wanted = "No sandbox backend runs" if settings.backend == "auto" else f"{settings.backend} does not run"
        raise Unavailable(f"{wanted} on {this_platform()}", 'Use WSL 2 on Windows, and elsewhere backend = "auto"')
    failures: list[Unavailable] = []
    for name in names:
        try:
            backend = _open(name, settings, workspace)
        except Unavailable as failure:
            failures.append(failure)
            continue
        if backend.carves or settings.accept_weaker or settings.backend == name:
            return backend
        failures.append(Unavailable("Landlock works, but is weaker", f"Or accept Landlock: set {ACCEPT_WEAKER}"))
    raise Unavailable(". ".join(one.problem for one in failures), ". ".join(one.remedy for one in failures))


def _open(name: str, settings: SandboxSettings, workspace: Workspace) -> Backend:
    if name == "seatbelt":
        from capgraph.sandbox.seatbelt import Seatbelt

        return Seatbelt(settings)
    from capgraph.sandbox.seccomp import ARCHITECTURES

    if (machine := os.uname().machine) not in ARCHITECTURES:
        raise Unavailable(f"{name} has no system call filter for {machine}", f"Use {' or '.join(ARCHITECTURES)}")
    if name == "landlock":
        from capgraph.sandbox.landlock import Landlock

        return Landlock(settings)
    from capgraph.sandbox.bubblewrap import Bubblewrap

    return Bubblewrap(settings, [os.path.realpath(path) for path in (*workspace.folders, *settings.allow_write)])
