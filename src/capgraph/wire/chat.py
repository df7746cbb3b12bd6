"""The OpenAI Chat Completions format, which most other servers speak too."""

from collections.abc import Mapping, Sequence

from capgraph.core.messages import Content, Opaque, Reply, Stop, Text, ToolCall, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.wire import turns
from capgraph.wire.projection import encode

HISTORY = "messages"

_STOPS: Mapping[object, Stop] = {"length": "length", "content_filter": "refusal"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
"""Where other servers put thinking. Some refuse a history of tool calls that comes back without it."""


def head(model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
    fields = {"max_completion_tokens": max_tokens, "stream_options": {"include_usage": True}}
    return fields, [{"role": "system", "content": system}] if system else []


def write_reply(reply: Reply, loads: turns.Loads) -> list[Json]:
    if not reply.text and not reply.calls:
        return []
    message: Json = {"role": "assistant", "content": reply.text or None}
    extras: Json = {}
    for block in reply.content:
        if isinstance(block, Opaque) and block.format == "openai-chat":
            message |= block.block.get("message", {})
            extras = block.block.get("call", {})
        elif isinstance(block, ToolCall):
            function = {"name": turns.legal_name(block), "arguments": encode(block.arguments).decode()}
            call = {"id": block.id, "type": "function", "function": function, **extras}
            message.setdefault("tool_calls", []).append(call)
            extras = {}
    return [message]


def write_turn(answered: Sequence[turns.Answered], said: Sequence[Content], loads: turns.Loads) -> list[Json]:
    messages: list[Json] = []
    after: list[Content] = []
    for call, result in answered:
        parts = turns.result_content(result, label_error=True)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": turns.text_of(parts) or "(image below)"})
        after += turns.beside(call, turns.images_of(parts))  # a tool message holds only text
    after += said
    return [*messages, {"role": "user", "content": _content(after)}] if after else messages


def read_reply(payload: Json) -> Reply:
    choice, usage = payload["choices"][0], payload.get("usage")
    message = choice["message"]
    blocks: list[turns.Block] = []
    if reasoning := {key: message[key] for key in _REASONING_FIELDS if message.get(key)}:
        blocks.append(Opaque("openai-chat", {"message": reasoning}))
    if text := message.get("content") or message.get("refusal"):
        blocks.append(Text("".join(part.get("text", "") for part in turns.read_parts(text))))
    for call in message.get("tool_calls") or ():
        if call.get("extra_content"):  # Gemini's thought signature
            blocks.append(Opaque("openai-chat", {"call": {"extra_content": call["extra_content"]}}))
        function = call.get("function") or {}
        blocks.append(turns.read_call(call.get("id"), function.get("name"), function.get("arguments")))
    total = Usage(
        turns.count(usage, "prompt_tokens"),
        turns.count(usage, "completion_tokens"),
        turns.count(usage, "prompt_tokens_details", "cached_tokens"),
        turns.count(usage, "prompt_tokens_details", "cache_write_tokens"),
    )
    stop: Stop = "refusal" if message.get("refusal") else _STOPS.get(choice.get("finish_reason"), "end")
    return turns.settled(Reply(tuple(blocks), stop, total))


def _content(parts: Sequence[Content]) -> str | list[Json]:
    if not turns.images_of(parts):
        return turns.text_of(parts)
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": turns.data_url(part)}}
        for part in parts
    ]
