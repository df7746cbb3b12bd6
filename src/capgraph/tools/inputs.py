"""Small builders for input schemas, and the canonical form of a path in a tool's input."""

import os

from capgraph.core.actions import Reads, Writes
from capgraph.core.paths import within_any
from capgraph.core.ports import InputContext, SandboxInfo, ToolError
from capgraph.core.tools import Json


def fields(*required: str, **properties: Json) -> Json:
    """An object schema. Unknown fields pass, because `hook` is sent the input of newer versions of these tools."""
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def string(description: str, *, empty: bool = False) -> Json:
    return {"type": "string", "description": description} | ({} if empty else {"minLength": 1})


def integer(description: str, minimum: int = 0) -> Json:
    return {"type": "integer", "description": description, "minimum": minimum}


def boolean(description: str) -> Json:
    return {"type": "boolean", "description": description}


def choice(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def array(items: Json, **bounds: int) -> Json:
    return {"type": "array", "items": items, **bounds}


def without_nulls(arguments: Json) -> Json:
    """Some models write null for each field that they mean to leave out."""
    return {name: value for name, value in arguments.items() if value is not None}


def absolute(path: str, folder: str) -> str:
    path = os.path.normpath(os.path.join(folder, path))
    # POSIX lets two leading slashes stand, and no rule would match them.
    return path[1:] if path.startswith("//") else path


def expand_home(path: str, context: InputContext) -> str:
    return context.workspace.home + path[1:] if path == "~" or path.startswith(("~/", "~" + os.sep)) else path


def with_absolute(arguments: Json, field: str, context: InputContext, *, creates: bool = False) -> Json:
    """The input with the path in `field` made absolute. What is not a path is left for validation to refuse.

    /tmp is the session's own, as its commands see it. A file that only the host's has is still found there.
    """
    path = arguments.get(field)
    if not isinstance(path, str) or not path:
        return arguments
    path = absolute(expand_home(path, context), context.cwd)
    if path.startswith("/tmp") and (sandbox := _sandbox(context)):
        own = sandbox.locate(path)
        path = own if creates or os.path.lexists(own) or not os.path.lexists(path) else path
    return arguments | {field: path}


def file_action(kind: type[Reads | Writes], path: str, context: InputContext) -> tuple[Reads | Writes]:
    """The one action of a file tool. Reading the project needs no rule, so the sandbox is not consulted for that."""
    is_free = kind is Reads and within_any(context.workspace.files.real(path), context.workspace.folders)
    sandbox = None if is_free else _sandbox(context)
    return (kind(path, in_sandbox=sandbox.permits(kind(path)) if sandbox else None),)


def _sandbox(context: InputContext) -> SandboxInfo | None:
    try:
        return context.sandbox
    except ToolError:  # the file tools work without one
        return None


def with_folder(arguments: Json, context: InputContext) -> Json:
    """The input of a search, whose `path` is the working directory unless it says otherwise."""
    return with_absolute(without_nulls(arguments) | {"path": arguments.get("path") or "."}, "path", context)


def shown(path: str, folder: str) -> str:
    """A path as results name it: relative when it is below `folder`, and always valid Unicode."""
    return os.fsencode(path.removeprefix(os.path.join(folder, ""))).decode(errors="replace")
