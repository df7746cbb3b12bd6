"""A tool as each provider's `tools[]` holds it: a name, a description, a schema and markers, and nothing else."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct, json

from capgraph.core.graph import ToolGraph
from capgraph.core.settings import Deferral, Format
from capgraph.core.tools import SEARCH_TOOL, ToolInfo, ToolSpec
from capgraph.wire.codec import CACHE_MARKER
from capgraph.wire.registry import codec_of, deferral_in
from capgraph.wire.schemas import Unfit, basic_schema, fit_schema

_CACHED_BYTES = 16_384
"""A larger definition is projected afresh, so that the cache is bounded in bytes too."""


def tools_json(graph: ToolGraph, format: Format, *, basic: bool = False) -> bytes:
    """The exact `tools[]` of a request, taking the graph's found tools to have come from a search."""
    projection = Projection(format, deferral_in(format, graph.deferral), basic)
    found = (projection.found(tool.spec, by_result=True) for tool in graph.found)
    return array([*projection.resident(graph.resident), *found])


class Projection(Struct, frozen=True):
    """How one request writes its tools."""

    format: Format
    deferral: Deferral = "none"
    basic: bool = False
    """Schemas are cut down to `schemas.basic_schema`."""

    def resident(self, tools: Sequence[ToolInfo], *, marker: bool = True) -> list[bytes]:
        native_search = SEARCH_TOOL if self.deferral == "client-search" else None
        definitions = [
            _native_search(tool.spec) if tool.name == native_search else self._definition(tool.spec) for tool in tools
        ]
        # The marker is on the last built-in, not the last tool, so that no server ever moves it.
        builtins = next((at for at, tool in enumerate(tools) if tool.origin != "builtin"), len(tools))
        if marker and builtins and self.format == "anthropic":
            definitions[builtins - 1] = _marked(definitions[builtins - 1], cache_control=CACHE_MARKER)
        return definitions

    def found(self, spec: ToolSpec, *, by_result: bool) -> bytes:
        """What a found tool adds to `tools[]`, which may be nothing. `by_result`: a search result brings it."""
        if self.deferral == "dispatch" or (by_result and self.deferral == "client-search"):
            return b""
        return self.deferred(spec) if by_result and self.deferral == "reference" else self._definition(spec)

    def deferred(self, spec: ToolSpec) -> bytes:
        return _marked(self._definition(spec), defer_loading=True)

    def _definition(self, spec: ToolSpec) -> bytes:
        project = _project if len(spec.content) <= _CACHED_BYTES else _project.__wrapped__
        return project(spec.content, self.format, self.basic)


def array(items: Iterable[bytes]) -> bytes:
    """A JSON array of the items that are not empty."""
    return b"[%b]" % b",".join(filter(None, items))


@lru_cache(maxsize=16_384)
def _project(content: bytes, format: Format, basic: bool) -> bytes:
    spec = json.decode(content, type=ToolSpec)
    try:
        schema = fit_schema(spec.input_schema, portable=True)
        schema = basic_schema(schema) if basic else schema
    except Unfit:  # one tool must not fail the request. An MCP tool like this was set aside when it was listed
        schema = {"type": "object", "properties": {}}
    return json.encode(codec_of(format).write_tool(spec.name, spec.description, schema))


def _marked(definition: bytes, **markers: object) -> bytes:
    return definition[:-1] + b"," + json.encode(markers)[1:]


def _native_search(spec: ToolSpec) -> bytes:
    return json.encode(
        {"type": "tool_search", "execution": "client", "description": spec.description, "parameters": spec.input_schema}
    )
