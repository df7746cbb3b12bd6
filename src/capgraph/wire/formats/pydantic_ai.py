"""Pydantic AI's messages, in the JSON form that it documents for storing them. It speaks the wire format itself."""

from collections.abc import Iterator, Sequence

from capgraph.core.messages import Content, Opaque, Reply, Text, ToolCall, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.wire.formats import codec

API = codec.Api()
"""Empty, because Pydantic AI finds the address and the key itself."""
HISTORY = "messages"

# An opaque block is {"part": a whole part}, {"next": fields of the part after it} or {"response": fields}.
_PART_FIELDS = ("id", "provider_name", "provider_details")
"""Gemini's thought signatures travel in these, on calls and on text."""
_RESPONSE_FIELDS = ("model_name", "provider_name", "canonical_system")
"""A model takes thinking back only from a response that it knows as its own."""


def head(model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
    return {"instructions": system or None, "max_tokens": max_tokens}, []


def write_tool(name: str, description: str, schema: object) -> Json:
    return {"name": name, "description": description, "parameters_json_schema": schema}


def write_reply(model: Model, reply: Reply, loaded: codec.LoadedTools) -> list[Json]:
    parts: list[Json] = []
    response: Json = {"kind": "response", "parts": parts}
    fields: Json = {}
    for block in reply.content:
        if isinstance(block, ToolCall):
            call = {"tool_name": codec.legal_name(block), "args": block.arguments, "tool_call_id": block.id}
            parts.append({"part_kind": "tool-call", **call, **fields})
        elif isinstance(block, Text):
            parts += [{"part_kind": "text", "content": block.text, **fields}] if block.text.strip() else []
        elif block.format == "pydantic-ai":
            parts += [block.block["part"]] if "part" in block.block else []
            response |= block.block.get("response", {})
        fields = block.block.get("next", {}) if isinstance(block, Opaque) else {}
    return [response] if reply.text.strip() or reply.calls else []


def write_turn(
    answered: Sequence[codec.Answered], user_content: Sequence[Content], loaded: codec.LoadedTools
) -> list[Json]:
    parts: list[Json] = []
    after: list[Content] = []
    for call, result in answered:
        content = codec.result_content(result)
        part = {"part_kind": "tool-return", "tool_name": codec.legal_name(call), "tool_call_id": call.id}
        outcome = "failed" if result.is_error else "success"
        parts.append({**part, "content": codec.text_of(content) or "(image below)", "outcome": outcome})
        after += codec.overflow(call, codec.images_of(content))  # few providers take an image inside a result
    after += user_content
    if after:
        said = [*map(_item, after)] if codec.images_of(after) else codec.text_of(after)
        parts.append({"part_kind": "user-prompt", "content": said})
    return [{"kind": "request", "parts": parts}] if parts else []


def read_reply(payload: Json) -> Reply:
    counts = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    usage = Usage(*(codec.count(payload["usage"], each) for each in counts))
    blocks = [block for part in payload["parts"] for block in _read_part(part)]
    if any(isinstance(block, Opaque) for block in blocks):
        blocks.insert(0, Opaque("pydantic-ai", {"response": {key: payload.get(key) for key in _RESPONSE_FIELDS}}))
    # Pydantic AI gives no reason for an ending that it does not know, such as Gemini's OTHER, but keeps the word.
    reason = payload["finish_reason"] or (payload.get("provider_details") or {}).get("finish_reason")
    stop = codec.read_stop(reason if payload.get("state", "complete") == "complete" else "error", usage)
    return codec.normalised(Reply(tuple(blocks), stop, usage))


def _read_part(part: Json) -> Iterator[codec.Block]:
    if part["part_kind"] not in ("text", "tool-call"):
        yield Opaque("pydantic-ai", {"part": part})
        return
    if fields := {key: part[key] for key in _PART_FIELDS if part.get(key)}:
        yield Opaque("pydantic-ai", {"next": fields})
    if part["part_kind"] == "text":
        yield codec.read_text(part["content"])
    else:
        yield codec.read_call(part["tool_call_id"], part["tool_name"], part["args"])


def _item(part: Content) -> object:
    if isinstance(part, Text):
        return part.text
    return {"kind": "binary", "media_type": part.media_type, "data": part.data}
