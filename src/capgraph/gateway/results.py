"""A call's result in wire form. What a server gave passes through whole, unless a hook or the size limit changed it."""

from typing import Any

from capgraph.core.messages import Content, Text, ToolResult
from capgraph.core.tools import Json
from capgraph.gateway.rpc import RpcError, encode
from capgraph.mcp.faults import Fault, Refusal
from capgraph.mcp.protocol import INTERNAL_ERROR, INVALID_PARAMS, MODERN, RESOURCE_NOT_FOUND, forwardable, mapping
from capgraph.mcp.results import text_in

MAX_STRUCTURED = 2**20
"""Bytes of a structured result that are still sent whole, because an output schema promises it."""

_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_ASK_FOR_LESS = "[If you cannot read that file, call the tool again for a smaller part.]"
_NO_STRUCTURE = (
    "[The tool did run. This is marked as an error only because its structured result was too large or was "
    "replaced by a hook, so the output schema is not met.]"
)


def wire_result(
    result: ToolResult,
    said: Json | None,
    read: ToolResult,
    *,
    version: str,
    promises_structure: bool,
    hooked: bool,
    spill_folder: str,
) -> Json:
    """`said` is what a server answered, and `read` our reading of it, from which the executor made `result`.

    `hooked` says that a hook may have taken something out, which must then stay out.
    """
    intact = said is not None and result.content[: len(read.content)] == read.content
    given = said.get("content") if said and intact else None
    blocks = [block if _knows(version, block) else None for block in given] if isinstance(given, list) else ()
    content = [
        _block(part, blocks[place] if place < len(blocks) else None) for place, part in enumerate(result.content)
    ]
    if blocks:
        del content[len(blocks) : len(read.content)]  # our copy of the structured result, which goes as itself
    if not intact and spill_folder in result.text:
        content.append(_block(Text(_ASK_FOR_LESS)))

    structured, is_error = result.structured, result.is_error
    if structured is None and read.structured is not None and promises_structure:
        if not hooked and len(encode(read.structured)) <= MAX_STRUCTURED:
            structured = read.structured
        else:
            content.append(_block(Text(_NO_STRUCTURE)))
            is_error = True

    wire: Json = {"content": content, "isError": is_error}
    if isinstance(structured, dict) or (version == MODERN and structured is not None):
        wire["structuredContent"] = structured
    if said and intact and (meta := forwardable(mapping(said.get("_meta")))):
        wire["_meta"] = meta
    return wire


def links_in(said: Json) -> list[str]:
    """The URIs of the resources that a result links to."""
    blocks = map(mapping, content) if isinstance(content := said.get("content"), list) else ()
    return [
        block["uri"] for block in blocks if block.get("type") == "resource_link" and isinstance(block.get("uri"), str)
    ]


def upstream_error(server: str, fault: Fault, version: str) -> RpcError:
    """A server's complaint about the request keeps its meaning. Its other codes would speak of our own connection."""
    code = fault.code if isinstance(fault, Refusal) else None
    if code == RESOURCE_NOT_FOUND and version == MODERN:
        code = INVALID_PARAMS
    return RpcError(
        code if code in (INVALID_PARAMS, RESOURCE_NOT_FOUND) else INTERNAL_ERROR, f"Server {server} {fault}"
    )


def _knows(version: str, block: Any) -> bool:
    """A client rejects a whole result for one block of a kind that came after its time. Such a block goes as text."""
    return version >= _SINCE.get(str(mapping(block).get("type")), "")


def _block(part: Content, given: Any = None) -> Json:
    """The block as it was given, if that is one that clients know."""
    if text_in(given) is not None:
        return mapping(given)
    match given:
        case (
            {"type": "image" | "audio", "data": str(), "mimeType": str()}
            | {"type": "resource", "resource": {"uri": str(), "text": str()} | {"uri": str(), "blob": str()}}
            | {"type": "resource_link", "uri": str(), "name": str()}
        ):
            return mapping(given)
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image", "data": part.data, "mimeType": part.media_type}
