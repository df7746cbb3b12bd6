"""The OpenAI Responses format, used without storing anything at the provider."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import json

from capgraph.core.messages import Content, Opaque, Reply, Stop, Text, ToolCall, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import SEARCH_TOOL, Json, ToolSpec
from capgraph.wire.formats import codec
from capgraph.wire.formats.codec import encode

API = codec.Api(
    base_url="https://api.openai.com/v1",
    path="/responses",
    variables="OPENAI",
    key_prefixes=("sk-proj-", "sk-svcacct-", "sk-admin-"),
    header_variables={"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
)
HISTORY = "input"

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")
_EXTRAS = "extras"
"""The type of an opaque block that holds fields to give back on the item after it."""


def head(model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
    fields: Json = {"store": False, "max_output_tokens": max_tokens, "instructions": system or None}
    if not model.id.startswith(_WITHOUT_REASONING):
        fields["include"] = ["reasoning.encrypted_content"]
    return fields, []


def write_tool(name: str, description: str, schema: object) -> Json:
    # Responses tries strict mode unless told not to, and few real schemas would pass it.
    return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": False}


def search_tool(spec: ToolSpec) -> bytes:
    """ToolSearch as the API's own kind of tool, for `client-search` deferral."""
    return json.encode(
        {"type": "tool_search", "execution": "client", "description": spec.description, "parameters": spec.input_schema}
    )


def write_reply(model: Model, reply: Reply, loaded: codec.LoadedTools) -> list[Json]:
    items: list[Json] = []
    extras: Json = {}
    for block in reply.content:
        if isinstance(block, ToolCall):
            items.append(_call(block, loaded, extras.get("namespace")))
        elif isinstance(block, Text):
            items += [{"type": "message", "role": "assistant", "content": block.text, **extras}] if block.text else []
        elif block.format == "openai-responses" and block.block.get("type") == _EXTRAS:
            extras = block.block["fields"]
            continue
        elif block.format == "openai-responses":
            items.append(block.block)
        extras = {}
    while items and items[-1].get("type") == "reasoning":  # a reply cut short; reasoning needs an item after it
        items.pop()
    return items


def write_turn(
    answered: Sequence[codec.Answered], user_content: Sequence[Content], loaded: codec.LoadedTools
) -> list[Json]:
    items: list[Json] = []
    after: list[Content] = []
    for call, result in answered:
        parts = codec.result_content(result, label_error=True)
        if loaded.native_search and call.name == SEARCH_TOOL:
            output = {"type": "tool_search_output", "execution": "client", "call_id": call.id, "status": "completed"}
            specs = loaded.of(result)
            items.append({**output, "tools": found_tools(specs, loaded)})
            after += codec.overflow(call, codec.search_remarks(result, specs) if specs else parts)
        else:
            items.append({"type": "function_call_output", "call_id": call.id, "output": _content(parts)})
    after += user_content
    return [*items, {"role": "user", "content": _content(after)}] if after else items


def found_tools(specs: Iterable[ToolSpec], loaded: codec.LoadedTools) -> list[Json]:
    definitions = (codec.definition(spec, write_tool, basic=loaded.basic_schemas) for spec in specs)
    return [json.decode(each) | {"defer_loading": True} for each in definitions]


def read_reply(payload: Json) -> Reply:
    usage = payload.get("usage")
    total = Usage(
        codec.count(usage, "input_tokens"),
        codec.count(usage, "output_tokens"),
        codec.count(usage, "input_tokens_details", "cached_tokens"),
        codec.count(usage, "input_tokens_details", "cache_write_tokens"),
    )
    blocks = tuple(block for item in payload["output"] for block in _read_item(item))
    return codec.normalised(Reply(blocks, _stop(payload, total), total))


def _stop(payload: Json, usage: Usage) -> Stop:
    stop = codec.read_stop((payload.get("incomplete_details") or {}).get("reason") or payload.get("status"), usage)
    messages = (item for item in payload["output"] if item.get("type") == "message")
    parts = (part for item in messages for part in codec.read_parts(item["content"]))
    return "refusal" if any(part.get("refusal") for part in parts) else stop


def _read_item(item: Json) -> Iterator[codec.Block]:
    kind = item["type"]
    if kind in ("message", "function_call"):
        key = "phase" if kind == "message" else "namespace"
        if item.get(key):
            yield Opaque("openai-responses", {"type": _EXTRAS, "fields": {key: item[key]}})
    if kind == "message":
        parts = codec.read_parts(item["content"])
        yield Text("".join(part.get("text") or part.get("refusal") or "" for part in parts))
    elif kind == "function_call":
        yield codec.read_call(item.get("call_id") or item.get("id"), item.get("name"), item.get("arguments"))
    elif kind == "tool_search_call" and item.get("execution") != "server":
        yield codec.read_call(item.get("call_id"), SEARCH_TOOL, item.get("arguments"))
    elif kind != "reasoning" or item.get("encrypted_content") or item.get("content"):
        # Reasoning with only an id is dropped: the provider stores nothing for that id to refer to.
        yield Opaque("openai-responses", item)


def _call(call: ToolCall, loaded: codec.LoadedTools, namespace: str | None) -> Json:
    if loaded.native_search and call.name == SEARCH_TOOL:
        return {"type": "tool_search_call", "execution": "client", "call_id": call.id, "arguments": call.arguments}
    item = {"type": "function_call", "call_id": call.id, "name": codec.legal_name(call)}
    item["arguments"] = encode(call.arguments).decode()
    return {**item, "namespace": namespace} if namespace and call.name in loaded.specs else item


def _content(parts: Sequence[Content]) -> str | list[Json]:
    if not codec.images_of(parts):
        return codec.text_of(parts)
    return [
        {"type": "input_text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "input_image", "image_url": codec.data_url(part), "detail": "auto"}
        for part in parts
    ]


class ResponsesStream:
    def __init__(self) -> None:
        self.done = False
        self._response: Json = {}
        self._items: list[Json] = []
        self._text: list[str] = []

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._text.append(event["delta"])
                return str(event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._response, self.done = event.get("response") or {}, True
        return ""

    def payload(self) -> Json:
        """A stream gives the output as deltas, as items and as a whole, and some servers omit the later forms."""
        output = self._response.get("output") or self._items
        if self._text and not any(item.get("type") == "message" for item in output):
            output = [{"type": "message", "content": "".join(self._text)}, *output]
        if not output and not self._response:
            raise ValueError("no response")
        return {**self._response, "output": output}


stream = ResponsesStream
