"""A server's `tools/call` result as a `ToolResult`. Any field may be missing, or of the wrong type."""

from contextlib import suppress
from typing import Any

import msgspec

from capgraph.core.messages import Content, Image, Text, ToolResult
from capgraph.core.tools import Json


def read_result(result: Json) -> ToolResult:
    blocks, structured = result.get("content") or [], result.get("structuredContent")
    content = tuple(map(_read_block, blocks if isinstance(blocks, list) else [blocks]))
    if structured is not None and not _repeats(content, structured):  # the model reads only the content
        content = (*content, _as_json(structured))
    return ToolResult(content, is_error=bool(result.get("isError")), structured=structured)


def _repeats(content: tuple[Content, ...], structured: Any) -> bool:
    """Whether the blocks already hold the structured result: as JSON, or as the value that a one-field object wraps."""
    texts = [part.text for part in content if isinstance(part, Text)]
    values = list(map(_parsed, texts))
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return bool(texts) and any(each in (*texts, *values, texts, values) for each in (structured, *wrapped))


def _parsed(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return msgspec.json.decode(text)
    return text


def text_in(block: Any) -> str | None:
    """The text of a text block. Most blocks are text, and this test is several times faster than `match`."""
    is_text = isinstance(block, dict) and block.get("type") == "text"
    return text if is_text and isinstance(text := block.get("text"), str) else None


def _read_block(block: Any) -> Content:
    if (text := text_in(block)) is not None:
        return Text(text)
    match block:
        case str(text):
            return Text(text)
        case {"type": "image", "data": str(data), "mimeType": str(media_type)}:
            return Image(media_type, data)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return Text(f"[resource {resource.get('uri')}]\n{text}")
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            if str(resource.get("mimeType")).startswith("image/"):
                return Image(resource["mimeType"], data)
            return _omitted(f"resource {resource.get('uri')}", resource.get("mimeType"), data)
        case {"type": "audio", "data": str(data)}:
            return _omitted("audio", block.get("mimeType"), data)
        case {"type": "resource_link", "uri": str(uri)}:
            about = [str(block[key]) for key in ("name", "description") if block.get(key)]
            return Text(" ".join([f"[link to resource {uri}]", ": ".join(about)]).rstrip())
    return _as_json(block)


def _omitted(what: str, media_type: Any, data: str) -> Text:
    return Text(f"[{what}: about {len(data) * 3 // 4:,} bytes of {media_type or 'binary data'}, not shown]")


def _as_json(value: Any) -> Text:
    return Text(msgspec.json.encode(value).decode())
