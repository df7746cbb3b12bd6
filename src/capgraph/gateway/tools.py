"""Tools as clients see them: under names short enough for a host to prefix, and with their original schemas."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import replace

from capgraph.core.graph import ToolGraph, ToolNode, plain_name
from capgraph.core.ports import Tool
from capgraph.core.tools import BUILTIN_NAMES, SEARCH_TOOL, Json, ServerStatus, ToolInfo, ToolSpec
from capgraph.mcp.definitions import invalid_header, shortened
from capgraph.wire.announcements import announcement

_PREFIX = "mcp__"


class OfferedGraph(ToolGraph, frozen=True):
    """What a client's calls and searches resolve against. The policy still sees each tool under its usual name."""

    def server_of(self, name: str) -> ServerStatus | None:
        return ToolGraph.server_of(self, _PREFIX + name)


class OfferedNames:
    """Maps `mcp__git__log` to `git__log` and back. Names never change, and match across replicas barring a clash."""

    def __init__(self, max_name: int, unprefixed: str | None) -> None:
        self._max_name, self._unprefixed = max_name, unprefixed
        self._usual: dict[str, str] = {}
        self._offered: dict[str, tuple[ToolInfo, ToolInfo]] = {}

    def usual_name(self, offered: str) -> str:
        return self._usual.get(offered, offered)

    def offered_name(self, usual: str) -> str:
        return known[1].name if (known := self._offered.get(usual)) else usual

    def graph(self, graph: ToolGraph, resolve: Callable[[str], Tool | None], *, all_loaded: bool) -> OfferedGraph:
        """With `all_loaded`, deferred tools stay out of the list but can be called without a search."""

        def renamed(tools: tuple[ToolInfo, ...]) -> tuple[ToolInfo, ...]:
            return tuple(self._tool(tool, resolve) for tool in tools)

        visible, removed = [], []
        for node in graph.nodes:
            if node.tool and node.state != "removed":
                tool = self._tool(node.tool, resolve)
                visible.append(ToolNode(tool.name, "loaded" if all_loaded else node.state, node.trail, tool))
            elif node.tool:
                removed.append((node, node.tool))
        # A removed tool stays, under both names, so that the log of a call can name the rule that removed it.
        aliases = (each for node, tool in removed for each in (node, replace(node, name=self._unoffered_name(tool))))
        lists = renamed(graph.resident), renamed(graph.deferrable), renamed(graph.found)
        return OfferedGraph((*visible, *aliases), *lists, graph.deferral, graph.servers)

    def _tool(self, tool: ToolInfo, resolve: Callable[[str], Tool | None]) -> ToolInfo:
        """The tool under its offered name. The copy is reused, so that all clients share one search index."""
        if tool.server is None:
            return tool
        known = self._offered.get(tool.name)
        if known is None or (known[0] is not tool and known[0] != tool):
            name = known[1].name if known else self._name(tool)
            live = resolve(tool.name)
            schema = {"type": "object", **live.schema} if live else tool.spec.input_schema
            if invalid_header(schema):  # a client over HTTP would have to drop the tool
                schema = _without_headers(schema)
            spec = ToolSpec(
                name, tool.spec.description, schema if _fits(schema, _ObjectSchema) else tool.spec.input_schema
            )
            known = self._offered[tool.name] = tool, replace(tool, spec=spec)
        return known[1]

    def _unoffered_name(self, tool: ToolInfo) -> str:
        """The name under which a removed tool would have been offered, and which a client may still try."""
        if known := self._offered.get(tool.name):
            return known[1].name
        return tool.raw_name if tool.raw_name and tool.server == self._unprefixed else tool.name.removeprefix(_PREFIX)

    def _name(self, tool: ToolInfo) -> str:
        name, salts = tool.name.removeprefix(_PREFIX), count()
        own = tool.raw_name or ""
        if tool.server == self._unprefixed and own == plain_name(own) and "__" not in own and own not in BUILTIN_NAMES:
            name = own
        while len(name) > self._max_name or name in self._usual:
            parts = plain_name(tool.server or ""), plain_name(tool.raw_name or "")
            name = shortened(*parts, f"{tool.name}\0{next(salts)}", len(_PREFIX) + self._max_name).removeprefix(_PREFIX)
        self._usual[name] = tool.name
        return name


# The shapes that clients insist on. They reject a whole list for one entry that strays from them.


class _ObjectSchema(Struct):
    type: Literal["object"]
    properties: dict[str, dict[str, Any]] = {}
    required: list[str] = []


class _Annotations(Struct, rename="camel"):
    title: str = ""
    read_only_hint: bool = False
    destructive_hint: bool = True
    idempotent_hint: bool = False
    open_world_hint: bool = True
    audience: list[Literal["user", "assistant"]] = []
    priority: Annotated[float, Meta(ge=0, le=1)] = 0
    last_modified: str = ""


class _PromptArgument(Struct):
    name: str
    description: str = ""
    required: bool = False


class _Icon(Struct, rename="camel"):
    src: str
    mime_type: str = ""
    sizes: list[str] = []
    theme: Literal["light", "dark"] = "light"


_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("name", "title", "description", "mimeType"), str),
    "annotations": _Annotations,
    "arguments": list[_PromptArgument],
    "icons": list[_Icon],
    "outputSchema": _ObjectSchema,
    "size": int,
    "_meta": dict[str, Any],
}


def well_formed(fields: Mapping[str, Any]) -> Json:
    """The fields of a tool, a resource or a prompt that have the shape which clients insist on."""
    return {key: value for key, value in fields.items() if _fits(value, _SHAPES.get(key, Any))}


def _without_headers(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {key: _without_headers(value) for key, value in schema.items() if key != "x-mcp-header"}
    return [_without_headers(each) for each in schema] if isinstance(schema, list) else schema


def _fits(value: Any, shape: Any) -> bool:
    try:
        convert(value, shape)
    except ValidationError:
        return False
    return True


def list_entry(tool: ToolInfo, graph: ToolGraph, announce_tokens: int) -> Json:
    """An entry of `tools/list`. We write no messages to the model, so ToolSearch's description names deferred tools."""
    description = tool.spec.description
    if tool.name == SEARCH_TOOL:
        description = f"{description}\n\n{announcement(graph, announce_tokens)}".rstrip()
    passed = well_formed(tool.passthrough or {})
    if tool.server is None and (tool.access == "reads" or tool.name == SEARCH_TOOL):
        passed["annotations"] = {"readOnlyHint": True}
    return {"name": tool.name, "description": description, "inputSchema": tool.spec.input_schema, **passed}
