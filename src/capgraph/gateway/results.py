"""A call's result in wire form. What a server gave passes through whole, unless a hook or the size limit changed it."""

from typing import Any

from capgraph.core.messages import Content, Text, ToolResult
from capgraph.core.ports import Context, Tool
from capgraph.core.tools import Json
from capgraph.gateway.rpc import encode
from capgraph.mcp.definitions import read_result
from capgraph.mcp.server import ServerTool
from capgraph.mcp.vocabulary import MODERN, RESERVED, mapping

MAX_STRUCTURED = 2**20
"""Bytes of a structured result that are still sent whole, because an output schema promises it."""

_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_ASK_FOR_LESS = "[If you cannot read that file, call the tool again for a smaller part.]"
_NO_STRUCTURE = (
    "[The tool did run. This is marked as an error only because its structured result was too large or was "
    "replaced by a hook, so the output schema is not met.]"
)


class Relay(Tool):
    """A server's tool for one call. It keeps what the server said, of which the executor holds only a model's share."""

    def __init__(self, tool: ServerTool) -> None:
        self.info = tool.info
        self.said: Json = {}
        self.read = ToolResult()
        self._tool = tool

    @property
    def schema(self) -> Json:
        return self._tool.schema

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        self.said = await self._tool.call(arguments, context)
        self.read = read_result(self.said)
        return self.read


def failure(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def wire_result(result: ToolResult, relay: Relay | None, *, version: str, hooked: bool, spill_folder: str) -> Json:
    """`hooked` says that a hook may have taken something out, which must then stay out."""
    intact = relay is not None and result.content[: len(relay.read.content)] == relay.read.content
    given = relay.said.get("content") if relay and intact else None
    blocks = [block if _knows(version, block) else None for block in given] if isinstance(given, list) else ()
    content = [
        _block(part, blocks[place] if place < len(blocks) else None) for place, part in enumerate(result.content)
    ]
    if relay and blocks:
        del content[len(blocks) : len(relay.read.content)]  # our copy of the structured result, which goes as itself
    if not intact and spill_folder in result.text:
        content.append(_block(Text(_ASK_FOR_LESS)))

    structured, is_error = result.structured, result.is_error
    if structured is None and relay and relay.read.structured is not None and _promises_structure(relay):
        if not hooked and len(encode(relay.read.structured)) <= MAX_STRUCTURED:
            structured = relay.read.structured
        else:
            content.append(_block(Text(_NO_STRUCTURE)))
            is_error = True

    wire: Json = {"content": content, "isError": is_error}
    if isinstance(structured, dict) or (version == MODERN and structured is not None):
        wire["structuredContent"] = structured
    if relay and intact and (meta := mapping(relay.said.get("_meta"))):
        wire["_meta"] = {key: value for key, value in meta.items() if not key.startswith(RESERVED)}
    return wire


def _promises_structure(tool: Tool) -> bool:
    return "outputSchema" in (tool.info.passthrough or ())


def _knows(version: str, block: Any) -> bool:
    """A client rejects a whole result for one block of a kind that came after its time. Such a block goes as text."""
    return version >= _SINCE.get(str(mapping(block).get("type")), "")


def _block(part: Content, given: Any = None) -> Json:
    """The block as it was given, if that is one that clients know."""
    match given:
        case (
            {"type": "text", "text": str()}
            | {"type": "image" | "audio", "data": str(), "mimeType": str()}
            | {"type": "resource", "resource": {"uri": str(), "text": str()} | {"uri": str(), "blob": str()}}
            | {"type": "resource_link", "uri": str(), "name": str()}
        ):
            return mapping(given)
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image", "data": part.data, "mimeType": part.media_type}
