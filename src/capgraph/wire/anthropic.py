"""The Anthropic Messages format."""

from collections.abc import Mapping, Sequence

from capgraph.core.messages import Content, Opaque, Reply, Stop, Text, ToolCall, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.wire import turns
from capgraph.wire.projection import CACHE_MARKER

HISTORY = "messages"
THINKING = frozenset({"thinking", "redacted_thinking"})

_STOPS: Mapping[object, Stop] = {
    "max_tokens": "length",
    "pause_turn": "pause",
    "refusal": "refusal",
    "schema_enforcement_failed": "refusal",
    "model_context_window_exceeded": "context",
}


def head(model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
    # A marker at the top level follows the last block, so no byte of the history changes to move it.
    fields = {"max_tokens": max_tokens or model.abilities.max_output, "cache_control": CACHE_MARKER}
    if system.strip():
        fields["system"] = [{"type": "text", "text": system, "cache_control": CACHE_MARKER}]
    return fields, []


def write_reply(reply: Reply, loads: turns.Loads) -> list[Json]:
    blocks = []
    for block in reply.content:
        if isinstance(block, ToolCall):
            blocks.append(
                {"type": "tool_use", "id": block.id, "name": turns.legal_name(block), "input": block.arguments}
            )
        elif isinstance(block, Text):
            blocks += map(_part, turns.sendable([block]))
        elif block.format == "anthropic":
            blocks.append(block.block)
    while blocks and blocks[-1].get("type") in THINKING:  # a reply cut short; no message may end in thinking
        blocks.pop()
    return [{"role": "assistant", "content": blocks}] if blocks else []


def write_turn(answered: Sequence[turns.Answered], said: Sequence[Content], loads: turns.Loads) -> list[Json]:
    blocks: list[Json] = []
    after: list[Content] = []
    for call, result in answered:
        parts = turns.result_content(result)
        block: Json = {"type": "tool_result", "tool_use_id": call.id}
        if result.is_error:  # which holds only text
            block |= {"content": turns.text_of(parts) or "Error", "is_error": True}
            after += turns.beside(call, turns.images_of(parts))
        elif specs := loads.of(result):  # references stand alone
            block["content"] = [{"type": "tool_reference", "tool_name": spec.name} for spec in specs]
            after += turns.beside(call, turns.search_remarks(result, specs))
        else:
            block["content"] = [_part(part) for part in parts]
        blocks.append(block)
    blocks += map(_part, (*after, *said))
    return [{"role": "user", "content": blocks}] if blocks else []


def read_reply(payload: Json) -> Reply:
    usage = payload.get("usage")
    cached, written = turns.count(usage, "cache_read_input_tokens"), turns.count(usage, "cache_creation_input_tokens")
    total = Usage(
        turns.count(usage, "input_tokens") + cached + written, turns.count(usage, "output_tokens"), cached, written
    )
    blocks = tuple(map(_read_block, turns.read_parts(payload["content"])))
    return turns.settled(Reply(blocks, _STOPS.get(payload.get("stop_reason"), "end"), total))


def _read_block(block: Json) -> turns.Block:
    if block["type"] == "text":
        return turns.read_text(block.get("text"))
    if block["type"] == "tool_use":
        return turns.read_call(block.get("id"), block.get("name"), block.get("input"))
    return Opaque("anthropic", block | {"type": str(block["type"])})


def _part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.data}}
