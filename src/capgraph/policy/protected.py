"""Paths that no blanket rule opens: files that decide what runs later, and folders too important to remove."""

import posixpath
from collections.abc import Iterable

from capgraph.core.paths import posix, within
from capgraph.core.workspace import Workspace
from capgraph.policy.defaults import OPEN_FOLDERS, POLICY_FILES, POLICY_FOLDERS, PROTECTED_FILES, PROTECTED_FOLDERS

_Names = tuple[frozenset[str], tuple[str, ...]]
"""Files, and folders."""
_PROTECTED: _Names = (PROTECTED_FILES, PROTECTED_FOLDERS)
_CONFIGURATION: _Names = (POLICY_FILES, POLICY_FOLDERS)


def is_protected(path: str, workspace: Workspace) -> bool:
    """Whether the path or its target is protected. Case is ignored, since many file systems ignore it."""
    return any_protected([path], workspace)


def is_configuration(path: str, workspace: Workspace) -> bool:
    """Whether it is among the protected paths that configure capgraph or a host, or hold capgraph's state."""
    return any_protected([path], workspace, _CONFIGURATION)


def any_protected(paths: Iterable[str], workspace: Workspace, names: _Names = _PROTECTED) -> bool:
    kept = [folder.casefold() for folder in _kept(workspace, names)]
    return any(
        _is_among(_from_root(spelling, workspace), names) or any(within(spelling.casefold(), at) for at in kept)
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


def _kept(workspace: Workspace, names: _Names = _PROTECTED) -> set[str]:
    """The workspace's own list, and wherever a link with a protected name in the project's root leads."""
    files, root = workspace.files, workspace.files.real(workspace.root)
    named = {posixpath.join(root, name) for name in files.names(root) if _is_among(name, names)}
    targets = set(map(files.real, named)) - named
    return {*workspace.protected, *map(files.real, workspace.protected), *targets}


def _from_root(path: str, workspace: Workspace) -> str:
    """A project may itself live below a protected name, as a plugin in `~/.claude/plugins` does."""
    root, path = posix(workspace.root), posix(path)
    return path[root.rfind("/") :] if within(path, root) else path


def _is_among(path: str, names: _Names) -> bool:
    files, folders = names
    text = f"/{path.casefold()}/"
    if text[:-1].rpartition("/")[2] in files:
        return True
    for folder in OPEN_FOLDERS:
        text = text.replace(f"/{folder}/", "/")
    return any(f"/{folder}/" in text for folder in folders)
