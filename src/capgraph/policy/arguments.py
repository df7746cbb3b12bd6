"""The paths that the input of an MCP or Python tool names.

Nothing says what such a tool does with a path, so each is a guess, as an unknown program's operand is: a rule can
refuse the call for it, and nothing is allowed by it.
"""

import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote

from capgraph.core.actions import Reads, Writes
from capgraph.core.paths import posix
from capgraph.core.tools import BUILTIN_NAMES, Json, ToolInfo
from capgraph.core.workspace import Workspace

_LONGEST_PATH = 4096
_MOST_BASES = 4
_NO_PATH = r"(?i)[\n\0]|^(?!file:)[a-z][a-z0-9+.-]+://"
_PATH_FIELD = r"path|file(?!_?(?:text|content|data))|dir|folder|attachment"
_PROSE_FIELD = (
    r"(?:text|contents?|body|message|title|subject|description|summary|comment|query|pattern|prompt|string|thought)$"
)


def named_paths(tool: ToolInfo, arguments: Json, workspace: Workspace, cwd: str) -> Iterator[Reads | Writes]:
    """Each is a read, and a write too unless the tool is known to be read-only."""
    if tool.access not in ("unknown", "reads") or (tool.server is None and tool.name in BUILTIN_NAMES):
        return
    values = [(field, text) for field, text in _strings("", arguments) if not _is_field(_PROSE_FIELD, field)]
    # A relative path may start at the project, or at a folder that another argument names, as `repo_path` does.
    folders = (resolved(text, workspace, cwd) for field, text in values if _is_field(_PATH_FIELD + "|repo|cwd", field))
    bases = dict.fromkeys((cwd, workspace.root, *(at for at in folders if workspace.files.kind(at) == "folder")))
    paths: dict[str, None] = {}
    for field, text in values:
        is_path = _is_field(_PATH_FIELD, field) or bool(re.fullmatch(r"[^\s]*[./][^\s]*", text))
        for base in list(bases)[:_MOST_BASES]:
            path = resolved(text, workspace, base)
            if path not in paths and (is_path or workspace.files.kind(path)):
                paths[path] = None
    for path in paths:
        yield Reads(path, guess=True)
        if tool.access == "unknown":
            yield Writes(path, guess=True)


def resolved(text: str, workspace: Workspace, base: str) -> str:
    """The absolute path that a value means, which may be a `file:` URI or start with `~`."""
    text = text.strip()
    if uri := re.match(r"(?is)file:(?://[^/]*)?(/[^?#]*)", text):
        text = unquote(uri[1])
    if text == "~" or text.startswith("~/"):
        text = workspace.home + text[1:]
    path = text if posix(text) != text else posixpath.join(base, text)
    return posixpath.normpath(path).replace("//", "/")  # `normpath` keeps two slashes at the start


def seems_read_only(tool: ToolInfo) -> bool:
    """By its name or its server's own hint. That is too little to allow a call, but enough to ask instead of deny."""
    hints = (tool.passthrough or {}).get("annotations")
    hinted = isinstance(hints, dict) and hints.get("readOnlyHint") is True
    return hinted or re.match(r"(?i)read|get|list|search|find|view|show", tool.raw_name or tool.name) is not None


def _is_field(pattern: str, field: str) -> bool:
    return re.search(pattern, field, re.IGNORECASE) is not None


def _strings(field: str, value: object) -> Iterator[tuple[str, str]]:
    """Each string that could be a path, at any depth, with the name of the nearest field."""
    if isinstance(value, dict):
        for key, item in value.items():
            if "." in key or "/" in key:  # as in {"files": {"src/a.py": "..."}}
                yield from _strings(field, key)
            yield from _strings("text" if "." in key or "/" in key else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(field, item)
    elif isinstance(value, str) and 0 < len(value) <= _LONGEST_PATH and not re.search(_NO_PATH, value.strip()):
        yield field, value
