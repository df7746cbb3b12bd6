"""The OpenAI Chat Completions format, which most other servers speak too."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from capgraph.core.messages import Content, Opaque, Reply, Stop, Text, ToolCall, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.wire.formats import codec, openai_responses
from capgraph.wire.formats.codec import encode

API = structs.replace(openai_responses.API, path="/chat/completions")
HISTORY = "messages"

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
"""Where other servers put thinking. Some refuse a history of tool calls that comes back without it."""


def head(model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
    fields: Json = {"max_completion_tokens": max_tokens, "stream_options": {"include_usage": True}}
    content: object = system
    if model.id.lstrip("~").startswith("anthropic/"):  # OpenRouter's name for Claude, which caches only what is marked
        fields["cache_control"] = codec.CACHE_MARKER
        content = [{"type": "text", "text": system, "cache_control": codec.CACHE_MARKER}]
    return fields, [{"role": "system", "content": content}] if system else []


def write_tool(name: str, description: str, schema: object) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def write_reply(model: Model, reply: Reply, loaded: codec.LoadedTools) -> list[Json]:
    if not reply.text and not reply.calls:
        return []
    message: Json = {"role": "assistant", "content": reply.text or None}
    extras: Json = {}
    for block in reply.content:
        if isinstance(block, Opaque) and block.format == "openai-chat":
            message |= block.block.get("message", {})
            extras = block.block.get("call", {})
        elif isinstance(block, ToolCall):
            function = {"name": codec.legal_name(block), "arguments": encode(block.arguments).decode()}
            call = {"id": block.id, "type": "function", "function": function, **extras}
            message.setdefault("tool_calls", []).append(call)
            extras = {}
    if reply.calls and model.abilities.needs_reasoning and not any(key in message for key in _REASONING_FIELDS):
        message["reasoning_content"] = ""
    return [message]


def write_turn(
    answered: Sequence[codec.Answered], user_content: Sequence[Content], loaded: codec.LoadedTools
) -> list[Json]:
    messages: list[Json] = []
    after: list[Content] = []
    for call, result in answered:
        parts = codec.result_content(result, label_error=True)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": codec.text_of(parts) or "(image below)"})
        after += codec.overflow(call, codec.images_of(parts))  # a tool message holds only text
    after += user_content
    return [*messages, {"role": "user", "content": _content(after)}] if after else messages


def read_reply(payload: Json) -> Reply:
    choice, usage = payload["choices"][0], payload.get("usage")
    message = choice["message"]
    blocks: list[codec.Block] = []
    reasoning = {key: message[key] for key in _REASONING_FIELDS if message.get(key)}
    if message.get("reasoning_content") == "":  # DeepSeek needs even an empty one back
        reasoning["reasoning_content"] = ""
    if reasoning:
        blocks.append(Opaque("openai-chat", {"message": reasoning}))
    if text := message.get("content") or message.get("refusal"):
        blocks.append(Text("".join(part.get("text", "") for part in codec.read_parts(text))))
    for call in message.get("tool_calls") or ():
        if call.get("extra_content"):  # Gemini's thought signature
            blocks.append(Opaque("openai-chat", {"call": {"extra_content": call["extra_content"]}}))
        function = call.get("function") or {}
        blocks.append(codec.read_call(call.get("id"), function.get("name"), function.get("arguments")))
    total = Usage(
        prompt := codec.count(usage, "prompt_tokens"),
        # Gemini and Grok count thinking only in the total.
        max(codec.count(usage, "completion_tokens"), codec.count(usage, "total_tokens") - prompt),
        codec.count(usage, "prompt_tokens_details", "cached_tokens"),
        codec.count(usage, "prompt_tokens_details", "cache_write_tokens"),
    )
    stop: Stop = "refusal" if message.get("refusal") else codec.read_stop(choice.get("finish_reason"), total)
    return codec.normalised(Reply(tuple(blocks), stop, total))


def _content(parts: Sequence[Content]) -> str | list[Json]:
    if not codec.images_of(parts):
        return codec.text_of(parts)
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": codec.data_url(part)}}
        for part in parts
    ]


class _ChatCall:
    """One tool call, as its pieces arrive."""

    def __init__(self) -> None:
        self._fields: Json = {}
        self._name = ""
        self._arguments: list[Any] = []

    def add(self, piece: Json) -> None:
        function = piece.get("function") or {}
        for key in ("id", "extra_content"):
            if piece.get(key):
                self._fields.setdefault(key, piece[key])
        if function.get("name") and function["name"] != self._name:  # some servers split it, and some repeat it
            self._name += function["name"]
        if function.get("arguments"):
            self._arguments.append(function["arguments"])

    def ends_before(self, piece: Json) -> bool:
        """Whether the piece starts another call. Some servers give every call the same index, or none."""
        function = piece.get("function") or {}
        if not function.get("name"):
            return False
        if piece.get("id") and self._fields.get("id") not in (None, piece["id"]):
            return True
        return bool(function.get("arguments")) and self._has_whole_arguments()

    def payload(self) -> Json:
        whole = len(self._arguments) == 1  # a single piece may be an object that the server has already parsed
        arguments = self._arguments[0] if whole else "".join(self._arguments)
        return {**self._fields, "function": {"name": self._name, "arguments": arguments}}

    def _has_whole_arguments(self) -> bool:
        last = self._arguments[-1] if self._arguments else ""
        if not isinstance(last, str):
            return True
        return last.rstrip().endswith("}") and codec.read_call(None, None, "".join(self._arguments)).malformed is None


class ChatStream:
    def __init__(self) -> None:
        self.done = False
        self._texts: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._calls: list[_ChatCall] = []
        self._by_index: dict[int | None, _ChatCall] = {}
        self._finish = self._usage = None

    def feed(self, event: Json) -> str:
        self._usage = event.get("usage") or self._usage
        choice = (event.get("choices") or [{}])[0]
        if choice.get("finish_reason") and self._finish != "error":
            self._finish, self.done = choice["finish_reason"], True
        delta = choice.get("delta", choice.get("message")) or {}  # some send the unstreamed answer as one event
        if isinstance(parts := delta.get("content"), list):  # Mistral's thinking models
            delta["content"] = "".join(part.get("text", "") for part in parts)
        for key in ("content", "refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(key), str):
                self._texts.setdefault(key, []).append(delta[key])
        for fragment in delta.get("reasoning_details") or ():
            self._add_detail(fragment)
        for piece in delta.get("tool_calls") or ():
            self._call_of(piece).add(piece)
        return str(delta.get("content") or delta.get("refusal") or "")

    def payload(self) -> Json:
        message: Json = {key: "".join(pieces) for key, pieces in self._texts.items()}
        message |= {"tool_calls": [call.payload() for call in self._calls], "reasoning_details": self._details}
        return {"choices": [{"message": message, "finish_reason": self._finish}], "usage": self._usage}

    def _add_detail(self, fragment: Json) -> None:
        """OpenRouter streams a thinking block in fragments, and its signature is valid only for the whole block."""
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(fragment.get("type", ""))
        if (
            key
            and not last.get("signature")
            and all(last.get(each) == fragment.get(each) for each in ("type", "index"))
        ):
            text = (last.get(key) or "") + (fragment.get(key) or "")
            last |= {name: value for name, value in fragment.items() if value} | {key: text}
        else:
            self._details.append(fragment)

    def _call_of(self, piece: Json) -> _ChatCall:
        index = piece.get("index")
        if index not in self._by_index or self._by_index[index].ends_before(piece):
            self._by_index[index] = _ChatCall()
            self._calls.append(self._by_index[index])
        return self._by_index[index]


stream = ChatStream
