"""Where capgraph keeps its own files: always with the user, never in a project."""

import os
import sys
from typing import Literal

from capgraph.core.tools import Platform

_XDG = {"config": ".config", "state": ".local/state", "cache": ".cache"}


def this_platform() -> Platform:
    platforms: dict[str, Platform] = {"darwin": "macos", "win32": "windows"}
    return platforms.get(sys.platform, "linux")


def user_folder(kind: Literal["config", "state", "cache"], *parts: str) -> str:
    """A path in one of capgraph's folders. The XDG variables move them on every platform."""
    base = os.environ.get(f"XDG_{kind.upper()}_HOME", "")
    if os.path.isabs(base):
        return os.path.join(base, "capgraph", *parts)
    if this_platform() == "linux":  # spares `hook` and `check` an import
        return os.path.join(os.path.expanduser("~"), _XDG[kind], "capgraph", *parts)
    import platformdirs

    return os.path.join(getattr(platformdirs, f"user_{kind}_dir")("capgraph", appauthor=False), *parts)


def project_folder(root: str, *parts: str) -> str:
    """A path in the state folder of the project at `root`."""
    return user_folder("state", "projects", _project_key(root), *parts)


def private_folder(root: str, *parts: str) -> str:
    """As `project_folder`, for files that hold secrets. The default protections close it to agents."""
    return user_folder("state", "private", _project_key(root), *parts)


def _project_key(root: str) -> str:
    from hashlib import sha256

    return f"{os.path.basename(root)[:40]}-{sha256(os.fsencode(root)).hexdigest()[:12]}"


def can_create(path: str) -> bool:
    """Whether the path, or else the nearest folder above it that exists, may be written to."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.access(path, os.W_OK)
