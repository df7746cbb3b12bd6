"""What the sandbox has left in the state folder. Every configuration load reads it, so imports stay light."""

import os
from contextlib import suppress

from capgraph.system.files import LocalFiles
from capgraph.system.folders import project_folder, user_folder


def record_file(name: str) -> str:
    """Where a running command keeps the record by which any process can quarantine what it creates."""
    return user_folder("state", "sandbox", "running", name)


def running_commands() -> list[str]:
    """The names of the commands that are running in any process, or that a crash left unfinished."""
    folder = record_file("")
    return [name for name in os.listdir(folder) if not name.endswith(".draft")] if os.path.isdir(folder) else []


def unverified_files(root: str) -> list[str]:
    """The policy files that appeared in a project while a command ran, with nothing to show who made them."""
    return sorted(set(filter(os.path.lexists, map(os.readlink, _markers(root)))))


def mark_unverified(root: str, path: str) -> None:
    os.makedirs(_marker_folder(root), mode=0o700, exist_ok=True)
    os.symlink(path, os.path.join(_marker_folder(root), os.urandom(6).hex()))


def clear_unverified(root: str) -> None:
    """The user has trusted the project as it now is."""
    for marker in _markers(root):
        with suppress(FileNotFoundError):
            os.unlink(marker)


def _markers(root: str) -> list[str]:
    return [os.path.join(_marker_folder(root), name) for name in LocalFiles().names(_marker_folder(root))]


def _marker_folder(root: str) -> str:
    return project_folder(root, "unvouched")
