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

    def payload(self) -> Json: ...


class ServerSentEvents:
    """Splits bytes into the data of each event. Only CR and LF end a line, whatever else Unicode counts as one."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        lines = chunk.removeprefix(b"\n" * self._after_return).splitlines(keepends=True)
        self._after_return = chunk.endswith(b"\r")
        for piece in lines:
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
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                message = event.get("message") or {}
                self._update(message, message.get("usage"))
            case "message_delta":
                self._update(event.get("delta", {}), event.get("usage"))
            case "message_stop":
                self.done = True
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                return str(event["content_block"].get("text") or "")
            case "content_block_delta":
                for key in ("text", "thinking", "signature", "partial_json"):
                    if key in event["delta"]:
                        self._pieces.setdefault((event["index"], key), []).append(event["delta"][key])
                return str(event["delta"].get("text", ""))
        return ""

    def payload(self) -> Json:
        for (index, key), pieces in self._pieces.items():
            block, joined = self._blocks[index], "".join(pieces)
            if key != "partial_json":
                block[key] = (block.get(key) or "") + joined
            elif joined:
                block["input"] = joined
        return {**self._message, "content": list(self._blocks.values())}

    def _update(self, fields: Json, usage: Json | None) -> None:
        counts = {name: value for name, value in (usage or {}).items() if value is not None}
        self._message |= {**fields, "usage": self._message["usage"] | counts}


class _Responses:
    def __init__(self) -> None:
        self.done = False
        self._response: Json = {}
        self._items: list[Json] = []

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return str(event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._response, self.done = event.get("response") or {}, True
        return ""

    def payload(self) -> Json:
        return {**self._response, "output": self._response.get("output") or self._items}


class _Chat:
    def __init__(self) -> None:
        self.done = False
        self._texts: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._calls: list[tuple[Json, list[Any]]] = []
        self._by_index: dict[int | None, tuple[Json, list[Any]]] = {}
        self._finish = self._usage = None

    def feed(self, event: Json) -> str:
        self._usage = event.get("usage") or self._usage
        choice = (event.get("choices") or [{}])[0]
        if choice.get("finish_reason"):
            self._finish, self.done = choice["finish_reason"], True
        delta = choice.get("delta") or {}
        for key in ("content", "refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(key), str):
                self._texts.setdefault(key, []).append(delta[key])
        self._details += delta.get("reasoning_details") or ()
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        return str(delta.get("content") or delta.get("refusal") or "")

    def payload(self) -> Json:
        for call, pieces in self._calls:
            whole = len(pieces) == 1  # and then perhaps not text, from a server that parsed it
            call["function"]["arguments"] = pieces[0] if whole else "".join(pieces)
        message: Json = {key: "".join(pieces) for key, pieces in self._texts.items()}
        message |= {"tool_calls": [call for call, _ in self._calls], "reasoning_details": self._details}
        return {"choices": [{"message": message, "finish_reason": self._finish}], "usage": self._usage}

    def _add_to_call(self, piece: Json) -> None:
        index, function = piece.get("index"), piece.get("function") or {}
        known = self._by_index.get(index)
        if known is None or _begins_another(piece, *known):
            known = self._by_index[index] = {"function": {}}, []
            self._calls.append(known)
        call, pieces = known
        call |= {key: piece[key] for key in ("id", "extra_content") if piece.get(key) and key not in call}
        if function.get("name"):
            call["function"]["name"] = function["name"]
        if function.get("arguments"):
            pieces.append(function["arguments"])


def _begins_another(piece: Json, call: Json, arguments: list[Any]) -> bool:
    """Some servers give every call the same index, or none. A name with a new id, or after whole arguments, tells."""
    function = piece.get("function") or {}
    if not function.get("name"):
        return False
    if piece.get("id") and call.get("id") not in (None, piece["id"]):
        return True
    return bool(arguments and function.get("arguments")) and _is_whole(arguments)


def _is_whole(arguments: list[Any]) -> bool:
    last = arguments[-1]
    if not isinstance(last, str):
        return True
    return last.rstrip().endswith("}") and read_call(None, None, "".join(arguments)).malformed is None


STREAMS: Mapping[Format, Callable[[], Stream]] = {
    "anthropic": _Messages,
    "openai-responses": _Responses,
    "openai-chat": _Chat,
}
