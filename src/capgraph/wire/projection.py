"""A tool as each provider's `tools[]` holds it: a name, a description, a schema and markers, and nothing else."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Raw, Struct, json

from capgraph.core.graph import ToolGraph
from capgraph.core.settings import Deferral, Format
from capgraph.core.tools import SEARCH_TOOL, ToolInfo, ToolSpec
from capgraph.wire.codec import CACHE_MARKER
from capgraph.wire.registry import codec_of, deferral_in

_CACHED_BYTES = 16_384
"""A larger definition is projected afresh, so that the cache is bounded in bytes too."""


class _RawSpec(Struct):
    name: str
    description: str
    input_schema: Raw


def tools_json(graph: ToolGraph, format: Format) -> bytes:
    """The exact `tools[]` of a request, taking the graph's found tools to have come from a search."""
    deferral = deferral_in(format, graph.deferral)
    found = (found_definition(tool.spec, format, deferral, by_result=True) for tool in graph.found)
    return array([*resident_definitions(graph.resident, format, deferral), *found])


def resident_definitions(
    tools: Sequence[ToolInfo], format: Format, deferral: Deferral, *, marker: bool = True
) -> list[bytes]:
    definitions = [
        _native_search(tool.spec)
        if deferral == "client-search" and tool.name == SEARCH_TOOL
        else definition(tool.spec, format)
        for tool in tools
    ]
    # The marker is on the last built-in, not the last tool, so that no server ever moves it.
    builtins = next((at for at, tool in enumerate(tools) if tool.origin != "builtin"), len(tools))
    if marker and builtins and format == "anthropic":
        definitions[builtins - 1] = _marked(definitions[builtins - 1], cache_control=CACHE_MARKER)
    return definitions


def found_definition(spec: ToolSpec, format: Format, deferral: Deferral, *, by_result: bool) -> bytes:
    """What a found tool adds to `tools[]`, which may be nothing. `by_result`: a search result in history brings it."""
    if deferral == "dispatch" or (by_result and deferral == "client-search"):
        return b""
    return deferred_definition(spec, format) if by_result and deferral == "reference" else definition(spec, format)


def definition(spec: ToolSpec, format: Format) -> bytes:
    project = _project if len(spec.content) <= _CACHED_BYTES else _project.__wrapped__
    return project(spec.content, format)


def deferred_definition(spec: ToolSpec, format: Format) -> bytes:
    return _marked(definition(spec, format), defer_loading=True)


def array(items: Iterable[bytes]) -> bytes:
    """A JSON array of the items that are not empty."""
    return b"[%b]" % b",".join(filter(None, items))


@lru_cache(maxsize=16_384)
def _project(content: bytes, format: Format) -> bytes:
    spec = json.decode(content, type=_RawSpec)
    return json.encode(codec_of(format).write_tool(spec.name, spec.description, spec.input_schema))


def _marked(definition: bytes, **markers: object) -> bytes:
    return definition[:-1] + b"," + json.encode(markers)[1:]


def _native_search(spec: ToolSpec) -> bytes:
    return json.encode(
        {"type": "tool_search", "execution": "client", "description": spec.description, "parameters": spec.input_schema}
    )
