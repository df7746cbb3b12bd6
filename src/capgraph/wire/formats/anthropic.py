"""The Anthropic Messages format."""

from collections.abc import Sequence

from capgraph.core.messages import Content, Opaque, Reply, Text, ToolCall, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.wire.formats import codec
from capgraph.wire.formats.codec import CACHE_MARKER

API = codec.Api(
    base_url="https://api.anthropic.com",
    path="/v1/messages",
    variables="ANTHROPIC",
    key_header="x-api-key",
    key_prefixes=("sk-ant-",),
    headers={"anthropic-version": "2023-06-01"},
)
HISTORY = "messages"
THINKING = frozenset({"thinking", "redacted_thinking"})


def head(model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
    # A marker at the top level follows the last block, so no byte of the history changes to move it.
    fields = {"max_tokens": max_tokens or model.abilities.max_output, "cache_control": CACHE_MARKER}
    if system.strip():
        fields["system"] = [{"type": "text", "text": system, "cache_control": CACHE_MARKER}]
    return fields, []


def write_tool(name: str, description: str, schema: object) -> Json:
    return {"name": name, "description": description, "input_schema": schema}


def write_reply(model: Model, reply: Reply, loaded: codec.LoadedTools) -> list[Json]:
    blocks = []
    for block in reply.content:
        if isinstance(block, ToolCall):
            blocks.append(
                {"type": "tool_use", "id": block.id, "name": codec.legal_name(block), "input": block.arguments}
            )
        elif isinstance(block, Text):
            blocks += map(_part, codec.sendable([block]))
        elif block.format == "anthropic":
            blocks.append(block.block)
    while blocks and blocks[-1].get("type") in THINKING:  # a reply cut short; no message may end in thinking
        blocks.pop()
    return [{"role": "assistant", "content": blocks}] if blocks else []


def write_turn(
    answered: Sequence[codec.Answered], user_content: Sequence[Content], loaded: codec.LoadedTools
) -> list[Json]:
    blocks: list[Json] = []
    after: list[Content] = []
    for call, result in answered:
        parts = codec.result_content(result)
        block: Json = {"type": "tool_result", "tool_use_id": call.id}
        if result.is_error:  # an error result may hold only text
            block |= {"content": codec.text_of(parts) or "Error", "is_error": True}
            after += codec.overflow(call, codec.images_of(parts))
        elif specs := loaded.of(result):  # a result with references may hold nothing else
            block["content"] = [{"type": "tool_reference", "tool_name": spec.name} for spec in specs]
            after += codec.overflow(call, codec.search_remarks(result, specs))
        else:
            block["content"] = [_part(part) for part in parts]
        blocks.append(block)
    blocks += map(_part, (*after, *user_content))
    return [{"role": "user", "content": blocks}] if blocks else []


def read_reply(payload: Json) -> Reply:
    usage = payload.get("usage")
    cached, written = codec.count(usage, "cache_read_input_tokens"), codec.count(usage, "cache_creation_input_tokens")
    total = Usage(
        codec.count(usage, "input_tokens") + cached + written, codec.count(usage, "output_tokens"), cached, written
    )
    blocks = tuple(map(_read_block, codec.read_parts(payload["content"])))
    return codec.normalised(Reply(blocks, codec.read_stop(payload.get("stop_reason"), total), total))


def _read_block(block: Json) -> codec.Block:
    if block["type"] == "text":
        return codec.read_text(block.get("text"))
    if block["type"] == "tool_use":
        return codec.read_call(block.get("id"), block.get("name"), block.get("input"))
    return Opaque("anthropic", block | {"type": str(block["type"])})


def _part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.data}}


class MessagesStream:
    def __init__(self) -> None:
        self.done = False
        self._message: Json = {"usage": {}}
        self._blocks: list[Json] = []
        self._places: dict[int | None, int] = {}
        """Where the newest block of each `index` is. Some servers repeat an index, or give none."""
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                message = event.get("message") or {}
                self._update(message, message.get("usage"))
            case "message_delta":
                self._update(event.get("delta") or {}, event.get("usage"))
                self.done = self.done or bool(self._message.get("stop_reason"))
            case "message_stop":
                self.done = True
            case "content_block_start":
                self._begin(event.get("index"), event["content_block"])
                return str(event["content_block"].get("text") or "")
            case "content_block_delta":
                self._extend(event.get("index"), event["delta"])
                return str(event["delta"].get("text") or "")
        return ""

    def payload(self) -> Json:
        if not self._blocks and "content" not in self._message and not self._message.get("stop_reason"):
            raise ValueError("no message")
        for (place, key), pieces in self._pieces.items():
            block, joined = self._blocks[place], "".join(pieces)
            if key == "partial_json":
                block["input"] = joined or block.get("input")
            elif key == "signature":
                block[key] = joined
            else:
                block[key] = (block.get(key) or "") + joined
        return {**self._message, "content": self._blocks or self._message.get("content") or []}

    def _begin(self, index: int | None, block: Json) -> None:
        self._places[index] = len(self._blocks)
        self._blocks.append(block)

    def _extend(self, index: int | None, delta: Json) -> None:
        if index not in self._places and "text" in delta:
            self._begin(index, {"type": "text"})
        for key in ("text", "thinking", "signature", "partial_json"):
            if delta.get(key) is not None:
                self._pieces.setdefault((self._places[index], key), []).append(delta[key])

    def _update(self, fields: Json, usage: Json | None) -> None:
        counts = {name: value for name, value in (usage or {}).items() if value is not None}
        self._message |= {**fields, "usage": self._message["usage"] | counts}


stream = MessagesStream
