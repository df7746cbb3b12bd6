"""The paths that the input of an MCP or Python tool names.

Nothing says what such a tool does with a path, so each is a guess, as an unknown program's operand is: a rule can
refuse the call for it, and nothing is allowed by it.
"""

import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice

from capgraph.core.actions import Reads, Unknown, Writes
from capgraph.core.paths import posix
from capgraph.core.text import percent_decoded
from capgraph.core.tools import BUILTIN_NAMES, Json, ToolInfo
from capgraph.core.workspace import Workspace

_LONGEST_PATH = 4096
_MOST_BASES = 2
_MOST_PATHS = 2_000
_MOST_GUESSES = 50
"""Each path takes time to judge, and a table of data may hold any number of dates and versions."""
_NO_PATH = r"(?i)[\n\0]|^(?!file:)[a-z][a-z0-9+.-]+://"
_FIELD_ROLES = {
    "prose": r"(?:text|contents?|body|message|title|subject|description|summary|comment|query|pattern|prompt|string)$"
    r"|^(?:reason|labels?|tags?|channel|topic)$",
    "path": r"path|file(?!_?data)|dir(?!ection)|folder|attachment|^cwd$",
    "recipient": r"^(?:to|cc|bcc|from)$|email|recipient",
    "command": r"^(?:command|cmd|args|argv|arguments)$",
}
"""What a field holds, going by its name. A value in any other field is a path if it looks like one, or is there."""


def named_paths(tool: ToolInfo, arguments: Json, workspace: Workspace, cwd: str) -> Iterator[Reads | Writes | Unknown]:
    """Each is a read, and a write too unless the tool is known to be read-only."""
    if tool.access not in ("unknown", "reads") or (tool.server is None and tool.name in BUILTIN_NAMES):
        return
    if not (values := dict.fromkeys(_values("", arguments))):
        return
    # A relative path may start at the project, or at a folder that another argument names, as `repo_path` does.
    folders = (resolved(text, workspace, cwd) for role, text in values if role == "path")
    named = islice((folder for folder in folders if workspace.files.kind(folder) == "folder"), _MOST_BASES)
    bases, guesses = dict.fromkeys((cwd, workspace.root, *named)), count()
    paths: dict[str, None] = {}
    for role, text in values:
        is_path = role == "path" or (_looks_like_path(role, text) and next(guesses) < _MOST_GUESSES)
        for path in (resolved(text, workspace, base) for base in bases):
            if is_path or workspace.files.kind(path):
                paths[path] = None
        if len(paths) > _MOST_PATHS:
            yield Unknown(
                tool.readable_name, f"it names more than {_MOST_PATHS:,} paths to check", "read", past_limits=True
            )
            return
    for path in paths:
        yield Reads(path, guess=True)
        if tool.access == "unknown":
            yield Writes(path, guess=True)


def _looks_like_path(role: str, text: str) -> bool:
    """A deny on `*.sh` must not stop mail to `bob@example.sh`."""
    is_address = role == "recipient" and re.fullmatch(r"\w[\w.+-]*@[\w.-]+", text)
    return not is_address and bool(re.fullmatch(r"\S*[./]\S*", text))


def resolved(text: str, workspace: Workspace, base: str) -> str:
    """The absolute path that a value means, which may be a `file:` URI or start with `~`."""
    text = text.strip()
    if uri := re.match(r"(?is)file:(?://[^/]*)?(/[^?#]*)", text):
        text = percent_decoded(uri[1])
    if home := re.match(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)", text):
        text = workspace.home + text[home.end() :]
    path = text if posix(text) != text else posixpath.join(base, text)
    return posixpath.normpath(path).replace("//", "/")  # `normpath` keeps two slashes at the start


def seems_read_only(tool: ToolInfo) -> bool:
    """By its name or its server's own hint. That is too little to allow a call, but enough to ask instead of deny."""
    hinted = tool.hint("readOnlyHint") is True
    return hinted or re.match(r"(?i)read|get|list|search|find|view|show", tool.raw_name or tool.name) is not None


@lru_cache(maxsize=1024)
def _role(field: str) -> str:
    return next((role for role, pattern in _FIELD_ROLES.items() if re.search(pattern, field, re.IGNORECASE)), "other")


def _values(field: str, value: object) -> Iterator[tuple[str, str]]:
    """Each string that could be a path, at any depth, with the role of the nearest field."""
    if isinstance(value, dict):
        for key, item in value.items():
            is_name = "." in key or "/" in key  # as in {"files": {"src/a.py": "..."}}
            if is_name:
                yield from _values(field, key)
            if isinstance(item, (str, list, dict)):
                yield from _values("text" if is_name else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _values(field, item)
    elif isinstance(value, str) and (role := _role(field)) != "prose" and len(value) <= _LONGEST_PATH:
        parts = re.split(r"[\s,;|&<>='\"]+" if role == "command" else r"[,\n]|^--?[\w-]+=|^[\w~^/.-]{2,}:(?!/)", value)
        for text in (value, *parts, *([value.replace("\\", "/")] if role == "path" else ())):
            if text.strip() and not re.search(_NO_PATH, text.strip()):
                yield role, text
