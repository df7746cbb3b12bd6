"""Comparing absolute paths as text. Links are the caller's to resolve."""

import re
from collections.abc import Iterable, Iterator

_DRIVE = re.compile(r"([A-Za-z]):[\\/]")


def posix(path: str) -> str:
    """`C:\\x` as `/c/x`, which is how rules see Windows paths."""
    drive = _DRIVE.match(path) if path[1:2] == ":" else None
    return f"/{drive[1].lower()}/" + path[3:].replace("\\", "/") if drive else path


def within(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies below it."""
    if not path[:1] == folder[:1] == "/":
        path, folder = _with_slashes(path), _with_slashes(folder)
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def within_any(path: str, folders: Iterable[str]) -> bool:
    return any(within(path, folder) for folder in folders)


def ancestors(path: str) -> Iterator[str]:
    """An absolute path itself, and then each folder above it."""
    while path != "/":
        yield path
        path = path.rpartition("/")[0] or "/"
    yield path


def _with_slashes(path: str) -> str:
    is_share = path.startswith("\\\\")
    return path.replace("\\", "/") if is_share else posix(path)
