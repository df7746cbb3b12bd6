"""The interface that each format's module fulfils, and the helpers that those modules share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from json import dumps
from typing import Any, Protocol

from msgspec import DecodeError, Struct, json, structs

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import plain_name
from capgraph.core.messages import Content, Image, Opaque, Reply, Stop, Text, ToolCall, ToolResult, Usage
from capgraph.core.settings import Model
from capgraph.core.tools import Json, ToolSpec
from capgraph.wire.images import fit_image
from capgraph.wire.schemas import Unfit, basic_schema, fit_schema

CACHE_MARKER = {"type": "ephemeral"}

Block = Text | ToolCall | Opaque
Answered = tuple[ToolCall, ToolResult]
ToolWriter = Callable[[str, str, object], Json]

_CACHED_BYTES = 16_384


class GenerationFailed(CapgraphError):
    """The provider ended a reply in a way that is neither a normal ending, a limit nor a refusal."""

    def __init__(self, reason: object, usage: Usage) -> None:
        super().__init__(f"the provider did not finish the reply: it ended with {str(reason)[:80]!r}")
        self.usage = usage


class Api(Struct, frozen=True, kw_only=True):
    """Where a format is served and how a request is authorised, as the provider's own SDK has it."""

    base_url: str = ""
    path: str = ""
    """What the SDK adds to a base URL."""
    variables: str = ""
    """The prefix of the environment variables, such as `OPENAI` for `OPENAI_API_KEY`."""
    key_header: str | None = None
    """None sends the key as a bearer token."""
    key_prefixes: tuple[str, ...] = ()
    """How the keys that this provider issues begin."""
    headers: Mapping[str, str] = {}
    header_variables: Mapping[str, str] = {}
    """Further headers, each with the environment variable that holds its value."""


class LoadedTools(Struct, frozen=True):
    """How to write the search results at one point of a conversation."""

    specs: Mapping[str, ToolSpec] = {}
    """The tools that a search result itself carries, as a reference or as a definition."""
    native_search: bool = False
    basic_schemas: bool = False

    def of(self, result: ToolResult) -> list[ToolSpec]:
        return [self.specs[name] for name in dict.fromkeys(result.found) if name in self.specs]


class Stream(Protocol):
    """Gathers a reply's events into the object that the same request would give unstreamed."""

    done: bool
    """The provider has said that the reply is complete."""

    def feed(self, event: Json) -> str:
        """Take an event, and return the text that it adds for the reader."""

    def payload(self) -> Json:
        """Raises `ValueError` when no event was of this format."""


class Codec(Protocol):
    """A module that writes and reads one format."""

    API: Api
    HISTORY: str
    """The request field that holds the conversation."""

    def head(self, model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
        """A request's fixed fields, and the items that open its history."""

    def write_tool(self, name: str, description: str, schema: object) -> Json: ...

    def write_reply(self, model: Model, reply: Reply, loaded: LoadedTools) -> list[Json]: ...

    def write_turn(
        self, answered: Sequence[Answered], user_content: Sequence[Content], loaded: LoadedTools
    ) -> list[Json]:
        """All that lies between two replies: the results of the calls, then the user's content."""

    def read_reply(self, payload: Json) -> Reply: ...

    def stream(self) -> Stream: ...


def definition(spec: ToolSpec, write_tool: ToolWriter, *, basic: bool) -> bytes:
    """A tool's entry in `tools[]`, with its schema fitted. A large entry is not cached, to bound the cache's bytes."""
    write = _definition if len(spec.content) <= _CACHED_BYTES else _definition.__wrapped__
    return write(spec.content, write_tool, basic)


@lru_cache(maxsize=16_384)
def _definition(content: bytes, write_tool: ToolWriter, basic: bool) -> bytes:
    spec = json.decode(content, type=ToolSpec)
    try:
        schema = fit_schema(spec.input_schema, portable=True)
        schema = basic_schema(schema) if basic else schema
    except Unfit:  # one tool must not fail the request; an MCP tool like this was set aside when it was listed
        schema = {"type": "object", "properties": {}}
    return json.encode(write_tool(spec.name, spec.description, schema))


def encode(value: object) -> bytes:
    """JSON, also for text with lone surrogates, as in the name of a file that is not UTF-8."""
    try:
        return json.encode(value)
    except UnicodeEncodeError:
        return dumps(value, ensure_ascii=False, separators=(",", ":"), default=_fields).encode(errors="replace")


def _fields(value: object) -> object:
    return structs.asdict(value) if isinstance(value, Struct) else str(value)


def sendable(content: Iterable[Content]) -> list[Content]:
    """The content as providers take it: with images fitted, and without blank text."""
    parts: list[Content] = []
    for part in content:
        if isinstance(part, Image):
            parts += fit_image(part)
        elif part.text.strip():
            parts.append(part)
    return parts


def result_content(result: ToolResult, *, label_error: bool = False) -> list[Content]:
    """Never empty. `label_error` is for the formats that have no error flag."""
    parts = sendable(result.content)
    if not parts:
        parts = [Text("(no output)" if result.structured is None else encode(result.structured).decode())]
    if result.is_error and label_error:
        first = parts[0]
        return [Text(f"Error: {first.text}"), *parts[1:]] if isinstance(first, Text) else [Text("Error"), *parts]
    return parts


def loaded_line(names: Iterable[str]) -> str:
    return f"Loaded, and ready to call: {', '.join(names)}."


def search_remarks(result: ToolResult, brought: Sequence[ToolSpec]) -> list[Content]:
    """A search result's content, unless it only names the tools that it loads.

    The content cannot stand beside references, so it goes as user text, which a model reads as a new turn.
    """
    if result.content == (Text(loaded_line(spec.name for spec in brought)),):
        return []
    return sendable(result.content)


def overflow(call: ToolCall, parts: Sequence[Content]) -> list[Content]:
    """The parts of a result that cannot stand inside it, labelled to follow all the results."""
    return [Text(f"From the result of {legal_name(call)} ({call.id}):"), *parts] if parts else []


def text_of(parts: Iterable[Content]) -> str:
    return "\n\n".join(part.text for part in parts if isinstance(part, Text))


def images_of(parts: Iterable[Content]) -> list[Image]:
    return [part for part in parts if isinstance(part, Image)]


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def legal_name(call: ToolCall) -> str:
    """A model may call any name, and a provider then refuses the history that holds it."""
    return plain_name(call.name)[:64] or "_"


def read_parts(content: Any) -> Any:
    """A message's content as a list, though some servers answer with bare text, as a request may have it."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def read_text(text: Any) -> Text:
    """Refuse text that is not a string: a transcript that stored it could not be read back."""
    if not isinstance(text or "", str):
        raise TypeError("text is not a string")
    return Text(text or "")


def read_call(id: Any, name: Any, arguments: Any) -> ToolCall:
    """A call from what a model sent as its arguments, which may be JSON text, a value, or broken."""
    id, name = str(id or ""), str(name or "")
    value = {} if arguments is None else arguments
    if isinstance(arguments, str):
        try:
            value = json.decode(arguments) if arguments.strip() else {}
        except (DecodeError, RecursionError, UnicodeError):
            value = None
    if isinstance(value, dict):
        return ToolCall(id, name, value)
    return ToolCall(id, name, malformed=arguments if isinstance(arguments, str) else encode(value).decode())


_REASONS: Mapping[Stop, str] = {
    "end": "stop end end_turn stop_sequence eos eos_token complete completed",
    "calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens incomplete",
    "context": "model_context_window_exceeded context_length_exceeded model_length",
    "pause": "pause_turn",
    "refusal": "refusal content_filter content_filtered guardrail_intervened sensitive safety recitation blocklist "
    "spii prohibited_content schema_enforcement_failed",
}
_STOPS = {reason: stop for stop, reasons in _REASONS.items() for reason in reasons.split()}
"""Stop reasons of all formats together, because a proxy may pass one provider's reason through another's format."""


def read_stop(reason: object, usage: Usage) -> Stop:
    """Any other reason, such as `error` or `insufficient_system_resource`, means that the reply is not whole."""
    if stop := _STOPS.get(str(reason or "end").lower()):
        return stop
    raise GenerationFailed(reason, usage)


def normalised(reply: Reply) -> Reply:
    """The reply with a unique id on every call, cut or refused calls marked malformed, and a `stop` to match."""
    blocks, ids = list(reply.content), set[str]()
    for at, call in enumerate(blocks):
        if not isinstance(call, ToolCall):
            continue
        if not call.id or call.id in ids:
            call = structs.replace(call, id=f"{call.id or 'call'}_{at}")
        cut = reply.stop in ("length", "context") and at == len(blocks) - 1 and not call.arguments
        if (cut or reply.stop == "refusal") and call.malformed is None:
            call = ToolCall(call.id, call.name, malformed=encode(call.arguments).decode())
        ids.add(call.id)
        blocks[at] = call
    stop = ("calls" if ids else "end") if reply.stop in ("calls", "end") else reply.stop
    return Reply(tuple(blocks), stop, reply.usage)


def count(usage: Any, *path: str) -> int:
    """A figure from a usage object, any part of which a server may leave out."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if type(usage) is int else 0
