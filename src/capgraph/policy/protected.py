"""Paths that no allow rule opens: files that decide what runs later, and folders too important to remove."""

import posixpath
from collections.abc import Iterable

from capgraph.core.paths import posix, within
from capgraph.core.workspace import Workspace
from capgraph.policy.defaults import OPEN_FOLDERS, PROTECTED_FILES, PROTECTED_FOLDERS


def is_protected(path: str, workspace: Workspace) -> bool:
    """Whether the path or its target is protected. Case is ignored, since many file systems ignore it."""
    return any_protected([path], workspace)


def any_protected(paths: Iterable[str], workspace: Workspace) -> bool:
    kept = [folder.casefold() for folder in _kept(workspace)]
    return any(
        _has_protected_name(_from_root(spelling, workspace)) or any(within(spelling.casefold(), at) for at in kept)
        for path in paths
        for spelling in {path, workspace.files.real(path)}
    )


def holds_protected(folder: str, workspace: Workspace) -> bool:
    """Whether a change to all of a folder reaches the project's own protected files, or capgraph's."""
    real = workspace.files.real(folder)
    roots = [workspace.files.real(root) for root in (*workspace.folders, workspace.home)]
    return any(within(kept, real) for kept in (*roots, *_kept(workspace)))


def is_critical(path: str, workspace: Workspace) -> bool:
    """The root and its children, the home folder, and the working directories with their parents."""
    kept = {at for folder in (*workspace.folders, workspace.home) for at in (folder, workspace.files.real(folder))}
    return any(
        posix(at).strip("/").count("/") == 0 or any(within(folder, at) for folder in kept)
        for at in {path, workspace.files.real(path)}
    )


def _kept(workspace: Workspace) -> set[str]:
    """The workspace's own list, and wherever a link with a protected name in the project's root leads."""
    files, root = workspace.files, workspace.files.real(workspace.root)
    named = {posixpath.join(root, name) for name in files.names(root) if _has_protected_name(name)}
    targets = set(map(files.real, named)) - named
    return {*workspace.protected, *map(files.real, workspace.protected), *targets}


def _from_root(path: str, workspace: Workspace) -> str:
    """A project may itself live below a protected name, as a plugin in `~/.claude/plugins` does."""
    root, path = posix(workspace.root), posix(path)
    return path[root.rfind("/") :] if within(path, root) else path


def _has_protected_name(path: str) -> bool:
    text = f"/{path.casefold()}/"
    if text[:-1].rpartition("/")[2] in PROTECTED_FILES:
        return True
    for folder in OPEN_FOLDERS:
        text = text.replace(f"/{folder}/", "/")
    return any(f"/{folder}/" in text for folder in PROTECTED_FOLDERS)
