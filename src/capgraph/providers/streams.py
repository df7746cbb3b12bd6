"""Each format's stream of events, gathered into the one object that the same request would give unstreamed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from capgraph.core.settings import Format
from capgraph.core.tools import Json
from capgraph.wire.turns import read_call


class Stream(Protocol):
    done: bool
    """The provider has said that the reply is whole."""

    def feed(self, event: Json) -> str:
        """Take an event, and give the text that it adds for the reader."""

    def payload(self) -> Json:
        """Raises `ValueError` when no event was of its format."""


class ServerSentEvents:
    """Splits bytes into the data of each event. Only CR and LF end a line, whatever else Unicode counts as one."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if self._after_return:  # a CRLF may be split between two chunks
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        for piece in chunk.splitlines(keepends=True):
            self._partial.append(piece)
            if not piece.endswith((b"\n", b"\r")):
                return
            line, self._partial = b"".join(self._partial).rstrip(), []
            if line.startswith(b"data:"):
                self._data.append(line[5:].lstrip())
            elif not line and self._data:
                data, self._data = b"\n".join(self._data), []
                yield data


def error_in(event: Json) -> Any:
    """The error that an event or an unstreamed answer reports, in any format."""
    response = event.get("response") or event
    failed = event.get("type") in ("error", "response.failed") or response.get("status") == "failed"
    return response.get("error") or (response if failed else None)


class _Messages:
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


class _Responses:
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
        """The output is told up to three times, and a server may leave out the later tellings."""
        output = self._response.get("output") or self._items
        if self._text and not any(item.get("type") == "message" for item in output):
            output = [{"type": "message", "content": "".join(self._text)}, *output]
        if not output and not self._response:
            raise ValueError("no response")
        return {**self._response, "output": output}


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
        """Some servers give every call the same index, or none. A name with a new id or after whole arguments tells."""
        function = piece.get("function") or {}
        if not function.get("name"):
            return False
        if piece.get("id") and self._fields.get("id") not in (None, piece["id"]):
            return True
        return bool(function.get("arguments")) and self._has_whole_arguments()

    def payload(self) -> Json:
        whole = len(self._arguments) == 1  # and then perhaps not text, from a server that parsed it
        arguments = self._arguments[0] if whole else "".join(self._arguments)
        return {**self._fields, "function": {"name": self._name, "arguments": arguments}}

    def _has_whole_arguments(self) -> bool:
        last = self._arguments[-1] if self._arguments else ""
        if not isinstance(last, str):
            return True
        return last.rstrip().endswith("}") and read_call(None, None, "".join(self._arguments)).malformed is None


class _Chat:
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
        if choice.get("finish_reason"):
            self._finish, self.done = choice["finish_reason"], True
        delta = choice.get("delta", choice.get("message")) or {}  # some send the unstreamed answer as one event
        for key in ("content", "refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(key), str):
                self._texts.setdefault(key, []).append(delta[key])
        self._details += delta.get("reasoning_details") or ()
        for piece in delta.get("tool_calls") or ():
            self._call_of(piece).add(piece)
        return str(delta.get("content") or delta.get("refusal") or "")

    def payload(self) -> Json:
        message: Json = {key: "".join(pieces) for key, pieces in self._texts.items()}
        message |= {"tool_calls": [call.payload() for call in self._calls], "reasoning_details": self._details}
        return {"choices": [{"message": message, "finish_reason": self._finish}], "usage": self._usage}

    def _call_of(self, piece: Json) -> _ChatCall:
        index = piece.get("index")
        if index not in self._by_index or self._by_index[index].ends_before(piece):
            self._by_index[index] = _ChatCall()
            self._calls.append(self._by_index[index])
        return self._by_index[index]


STREAMS: Mapping[Format, Callable[[], Stream]] = {
    "anthropic": _Messages,
    "openai-responses": _Responses,
    "openai-chat": _Chat,
}
