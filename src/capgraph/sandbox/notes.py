"""Telling from a command's output what the sandbox blocked, and which setting would allow it.

The kernel tells only the command, so this reads its complaints. A path is blamed on the sandbox only if the layout
bears that out.
"""

import os
import re
from collections.abc import Iterator

from capgraph.core.paths import within_any
from capgraph.policy.paths import shown
from capgraph.policy.protected import is_protected
from capgraph.sandbox.boundary import Boundary, cite
from capgraph.sandbox.layout import Layout, Zone

_REFUSAL = re.compile(
    r"read-only file system|permission denied|operation not permitted|resource busy|EROFS|EACCES|EPERM"
    r"|can only add regular files|unsupported file type",  # git, on meeting a hidden file
    re.IGNORECASE,
)
_OFFLINE = re.compile(
    r"could ?n.t (?:resolve|connect)|name resolution|network is unreachable|failed to (?:connect|establish)|unable to"
    r" connect|connection refused|name or service not known|nodename nor servname|EAI_AGAIN|ENOTFOUND|ENETUNREACH",
    re.IGNORECASE,
)
_SOCKET = re.compile(r"\.sock\b|socket|connecting to agent", re.IGNORECASE)
_QUOTED = re.compile(r"""(?<!\w)['"‘`]([^'"‘’`]+)['"’`]""")
_BEFORE_COLON = re.compile(r"([^\s:'\"‘’`]+): ")
_MOST_LINES, _MOST_NOTES, _LONGEST = 100, 6, 1000


def blocked_paths(output: str, cwd: str, boundary: Boundary, layout: Layout) -> list[str]:
    notes: list[str] = []
    for line in _complaints(output):
        about = (_about_path(path, line, boundary, layout) for path in _paths_in(line, cwd))
        notes += [note for note in about if note][-1:]
    return list(dict.fromkeys(notes))[:_MOST_NOTES]


def blocked_connections(output: str, status: int | None, boundary: Boundary) -> list[str]:
    """Nothing bears these out, so the long output of a command that succeeded is taken to be quoting."""
    if status == 0 and len(output) > _LONGEST:
        return []
    if _OFFLINE.search(output):
        return [_about_network(boundary)]
    if _SOCKET.search(output) and _complaints(output) and not boundary.settings.allow_all_unix_sockets:
        return [
            "The sandbox may have refused a socket. Unix sockets need sandbox.network.allowAllUnixSockets,"
            " and the network needs sandbox.network.allowedDomains."
        ]
    return []


def _complaints(output: str) -> list[str]:
    return [line[:_LONGEST] for line in output.splitlines() if _REFUSAL.search(line)][:_MOST_LINES]


def _paths_in(line: str, cwd: str) -> Iterator[str]:
    """What a complaint is about is quoted, or else stands before a colon. The first such word is the program."""
    bare = [found[1] for found in _BEFORE_COLON.finditer(line) if found.start()]
    for word in _QUOTED.findall(line) or bare:
        if "\0" not in word:
            yield os.path.realpath(os.path.join(cwd, word))


def _about_path(path: str, line: str, boundary: Boundary, layout: Layout) -> str | None:
    zone, name = layout.zone(path), shown(path, boundary.workspace)
    if zone.access == "none":
        advice = (
            " Git cannot add it: add other files by name." if "regular files" in line or "file type" in line else ""
        )
        return f"The sandbox hides {name}: {_why_hidden(zone, boundary)}.{advice}"
    if zone.access == "write":
        pinned = path in layout.pinned and ("busy" in line.lower() or "not permitted" in line.lower())
        return f"The sandbox keeps {name} in place, as it holds denied or protected files." if pinned else None
    existing = path if os.path.lexists(path) else os.path.dirname(path)
    if "read-only" not in line.lower() and not os.access(existing, os.W_OK):
        return None  # it would have been refused outside too
    return f"The sandbox refused a write to {name}: {_why_unwritable(path, boundary)}."


def _why_hidden(zone: Zone, boundary: Boundary) -> str:
    if rule := boundary.denied.matcher.match(zone.path, os.path.isdir(zone.path)):
        return f"it is denied by {cite(rule)}, and only removing that rule would allow it"
    if rule := boundary.veiled.matcher.match(zone.path, os.path.isdir(zone.path)):
        return f"it is denied by {cite(rule)}. sandbox.filesystem.allowRead can reopen a path inside a denied folder"
    if zone.path in (*boundary.own, *boundary.logins):
        return "credentials and capgraph's own files are there, and no setting opens them"
    return "a denied link leads to it, or it could not be searched for denied files"


def _why_unwritable(path: str, boundary: Boundary) -> str:
    if boundary.read_only:
        return "it is read-only in plan mode and for read-only agents. Only $TMPDIR can be written"
    if rule := boundary.frozen.matcher.match(path, os.path.isdir(path)):
        return f"it is denied by {cite(rule)}, and only removing that rule would allow it"
    if within_any(path, boundary.writable) or is_protected(path, boundary.workspace):
        leave = ", with dangerouslyDisableSandbox and approval" if boundary.settings.allow_unsandboxed else ""
        return f"it is protected, and can only be changed outside the sandbox{leave}"
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return f'to allow it, add "{folder}" to sandbox.filesystem.allowWrite. For scratch files, use $TMPDIR'


def _about_network(boundary: Boundary) -> str:
    if boundary.read_only:
        return "The sandbox has no network in plan mode and for read-only agents."
    if not boundary.allowed_domains:
        return "The sandbox has no network. To allow a host, add it to sandbox.network.allowedDomains."
    return (
        "In the sandbox, only programs that use $HTTPS_PROXY reach the network. A server on this machine must be"
        " named in sandbox.network.allowedDomains too."
    )
