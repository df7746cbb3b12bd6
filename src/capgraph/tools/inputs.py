"""A built-in tool's input: builders for its definition, and the canonical form of its paths and URLs."""

import os
import re
from typing import Any

from msgspec import Struct

from capgraph.core.actions import Connects, Reads, Writes
from capgraph.core.paths import within_any
from capgraph.core.ports import InputContext, SandboxInfo, ToolError
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.policy.rules.domains import canonical_host

READ_LINES = 2_000
"""How many lines Read shows by default."""

_PORTS = {"http": 80, "https": 443}
_PATH_CHARACTERS = "%/?:@!$&'()*+,;=[]"


def define(name: str, description: str, schema: Json, **traits: Any) -> ToolInfo:
    """A tool's `ToolInfo`. Unless another is given, its main field is the first required one, if that is a string."""
    strings = (field for field in schema.get("required", ())[:1] if schema["properties"][field]["type"] == "string")
    traits.setdefault("main_field", next(strings, None))
    return ToolInfo(spec=ToolSpec(name, description, schema), **traits)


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
    """The input with the path in `field` made absolute. A value that is not a path is left for validation to refuse.

    A path in /tmp means the sandbox's private /tmp, as it does in commands, unless only the real /tmp has the file.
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
    except ToolError:  # the file tools work where the sandbox is unavailable
        return None


def with_folder(arguments: Json, context: InputContext) -> Json:
    """The input of a search, whose `path` is the working directory unless it says otherwise."""
    return with_absolute(without_nulls(arguments) | {"path": arguments.get("path") or "."}, "path", context)


def glob_scope(arguments: Json) -> tuple[str, str]:
    """The folder that Glob really searches, and the rest of its pattern. A pattern's fixed start may lead anywhere."""
    pattern = arguments["pattern"].replace(os.sep, "/")
    if pattern.endswith("/"):
        pattern += "**"
    cut = re.split(r"[*?\[{\\]", pattern, maxsplit=1)[0].rfind("/") + 1
    return absolute(pattern[:cut], arguments["path"]), pattern[cut:]


class Url(Struct, frozen=True):
    """A URL parsed once, so that the host that is authorised is the host that is reached."""

    scheme: str
    host: str
    port: int
    target: str
    """The path and the query."""
    private: bool
    """The host is localhost or a private address. A name that resolves to one is found out only when it is fetched."""

    @classmethod
    def parse(cls, text: str) -> "Url":
        from urllib.parse import quote, urlsplit

        from capgraph.system.addresses import is_private, literal  # needs socket, which no other tool's `check` does

        try:
            parts = urlsplit(text.strip())
            host, port = canonical_host(parts.hostname or ""), parts.port
            if address := literal(host):  # resolvers read `0x7f.1` as an address, so rules must too
                host = str(getattr(address, "ipv4_mapped", None) or address)
            elif host and not re.fullmatch(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*", host):
                raise ValueError("its host is not a host name")
            query = f"?{parts.query}" if parts.query else ""
            target = quote((parts.path or "/") + query, _PATH_CHARACTERS)
        except ValueError as error:
            raise ToolError(f"{text!r} is not a valid URL: {error}.") from None
        if parts.scheme not in _PORTS or not host:
            raise ToolError(f"{text!r} is not an http or https URL.")
        if "@" in parts.netloc:
            raise ToolError("A URL with a user name or a password is not fetched.")
        return cls(parts.scheme, host, _PORTS[parts.scheme] if port is None else port, target, is_private(host))

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def connects(self) -> Connects:
        return Connects(self.host, self.port, private=self.private)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.target}"
