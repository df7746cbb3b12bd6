"""The interface that each format's module fulfils, and the helpers that those modules share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import DecodeError, Struct, field, json, structs

from capgraph.core.graph import plain_name
from capgraph.core.messages import Content, Image, Opaque, Reply, Text, ToolCall, ToolResult
from capgraph.core.settings import Model
from capgraph.core.tools import Json, ToolSpec

CACHE_MARKER = {"type": "ephemeral"}

Block = Text | ToolCall | Opaque
Answered = tuple[ToolCall, ToolResult]

_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_IMAGE_CHARACTERS = 5 * 1024 * 1024


class LoadedTools(Struct, frozen=True):
    """How searches are written at one point of a conversation."""

    specs: Mapping[str, ToolSpec] = field(default_factory=dict)
    """The tools that a search result brings by itself, as a reference or as a definition."""
    native_search: bool = False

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
    """A module that writes and reads one format. `registry.codec_of` loads it."""

    HISTORY: str
    """The request field that holds the conversation."""

    def head(self, model: Model, system: str, max_tokens: int | None) -> tuple[Json, list[Json]]:
        """A request's fixed fields, and the items that open its history."""

    def write_tool(self, name: str, description: str, schema: object) -> Json: ...

    def write_reply(self, reply: Reply, loaded: LoadedTools) -> list[Json]: ...

    def write_turn(
        self, answered: Sequence[Answered], user_content: Sequence[Content], loaded: LoadedTools
    ) -> list[Json]:
        """All that lies between two replies: the results of the calls, then the user's content."""

    def read_reply(self, payload: Json) -> Reply: ...

    def stream(self) -> Stream: ...


def encode(value: object) -> bytes:
    """JSON, also for text with lone surrogates, as in the name of a file that is not UTF-8."""
    try:
        return json.encode(value)
    except UnicodeEncodeError:
        from json import dumps

        return dumps(value, ensure_ascii=False, separators=(",", ":"), default=_fields).encode(errors="replace")


def _fields(value: object) -> object:
    return structs.asdict(value) if isinstance(value, Struct) else str(value)


def sendable(content: Iterable[Content]) -> list[Content]:
    """The content without what a provider would refuse: blank text, and images of a kind or size it cannot take."""
    parts: list[Content] = []
    for part in content:
        if isinstance(part, Image) and not (
            part.media_type in _IMAGE_TYPES and 0 < len(part.data) <= _IMAGE_CHARACTERS
        ):
            parts.append(Text("[An image was left out: only PNG, JPEG, GIF and WebP of up to 5 MB can be shown.]"))
        elif isinstance(part, Image) or part.text.strip():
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
    """A transcript that held anything but a string here could never be read back."""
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


def normalised(reply: Reply) -> Reply:
    """The reply with an id of its own on every call, and with a `stop` that agrees with its calls."""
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
