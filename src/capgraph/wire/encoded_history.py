"""A conversation as bytes. Each exchange is encoded once, when the reply that closes it has arrived."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from copy import copy

from msgspec import structs

from capgraph.core.messages import (
    Answer,
    Content,
    Image,
    Message,
    Notice,
    Opaque,
    Prompt,
    Reply,
    Text,
    ToolCall,
    ToolResult,
)
from capgraph.core.settings import Model
from capgraph.core.tools import Json
from capgraph.wire.formats.codec import CACHE_MARKER, Block, encode, result_content, sendable
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.tool_list import ToolList

Part = tuple[int, int]
"""The position of a prompt or an answer among the messages, and of one part in its content."""

_LOOKBACK = 20
"""How many blocks Anthropic looks back from a cache marker."""

_ANTHROPIC_ID = re.compile(r"[A-Za-z0-9_-]+")
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NO_RESULT = ToolResult.error("The call was interrupted, and it is not known whether it took effect.")
_NO_IMAGE = Text("[An image was left out here, because the provider refused it or takes no more images.]")
_NO_TEXT = Text("[Text was left out here, because the provider refused it. Do not ask for it again.]")


def content_of(message: Message) -> tuple[Content, ...]:
    """The content of a prompt or a tool's result. Other messages have none that can be omitted."""
    if isinstance(message, Answer):
        return message.result.content
    return message.content if isinstance(message, Prompt) else ()


def without_omitted(message: Message, at: int, omitted: Container[Part]) -> Message:
    """The message at this position, with a note in place of each omitted part."""
    content = tuple(
        (_NO_IMAGE if isinstance(part, Image) else _NO_TEXT) if (at, number) in omitted else part
        for number, part in enumerate(content_of(message))
    )
    if isinstance(message, Answer):
        return Answer(message.call_id, structs.replace(message.result, content=content))
    return Prompt(content) if isinstance(message, Prompt) else message


def notice_text(text: str) -> str:
    return f"<notice>\n{text}\n</notice>"


class EncodedHistory:
    """Encodes an append-only list of messages.

    Replies before `floor` lose their opaque blocks, such as signed thinking. Such a block is valid only for the model
    that wrote it, and on some models only after the same prefix.
    """

    def __init__(self, model: Model, floor: int = 0, omitted: Iterable[Part] = ()) -> None:
        self._model = model
        self._codec = CODECS[model.format]
        self._omitted = frozenset(omitted)
        self._floor = floor
        self._encoded = bytearray()
        self._next = 0
        """The first message that is not in `_encoded`."""
        self._calls: Sequence[tuple[str, ToolCall]] = ()
        """The last reply's calls: the id that answers use, and the call as it was sent."""
        self._ids: set[str] = set()
        self._last_turn: tuple[int, int, list[Json], int] | None = None
        """The turn before the last reply: its start and end in `_encoded`, its items, and the reply's block count."""

    def fork(self) -> "EncodedHistory":
        twin = copy(self)
        twin._encoded, twin._ids = self._encoded.copy(), self._ids.copy()
        return twin

    def pieces(self, messages: Sequence[Message], tools: ToolList) -> list[bytes | bytearray]:
        """The comma-separated items. Join them before the next call, which mutates the buffer."""
        for at in range(self._next, len(messages)):
            if isinstance(reply := messages[at], Reply):
                self._close(messages[self._next : at], reply, tools)
        tail = self._turn(messages[self._next :], tools)
        if not tail:
            return [self._encoded[:-1]]
        return [self._with_lookback_marker(tail), _items(tail)[:-1]]

    def _close(self, between: Sequence[Message], reply: Reply, tools: ToolList) -> None:
        turn, at = self._turn(between, tools), self._next + len(between)
        written = structs.replace(reply, content=tuple(self._blocks(reply, at)))
        start = len(self._encoded)
        self._encoded += _items(turn)
        self._last_turn = start, len(self._encoded), turn, len(written.content)
        self._encoded += _items(
            self._codec.write_reply(self._model, written, tools.loaded(at, [call.name for call in reply.calls]))
        )
        self._calls = [(call.id, sent) for call, sent in zip(reply.calls, written.calls, strict=True)]
        self._next = at + 1

    def _blocks(self, reply: Reply, at: int) -> Iterator[Block]:
        for number, block in enumerate(reply.content):
            if isinstance(block, ToolCall):
                if block.id in self._ids or not self._takes_id(block.id, at):
                    block = structs.replace(block, id=f"call_{at}_{number}")
                self._ids.add(block.id)
            if at >= self._floor or not isinstance(block, Opaque):
                yield block

    def _takes_id(self, id: str, at: int) -> bool:
        """Keep a call id if the format allows it. Ids before the floor may come from another provider."""
        if self._model.format == "anthropic":
            return bool(_ANTHROPIC_ID.fullmatch(id))
        return at >= self._floor or bool(_PORTABLE_ID.fullmatch(id))

    def _turn(self, messages: Sequence[Message], tools: ToolList) -> list[Json]:
        """Exactly one result for each call, whatever a crash or a compaction left; then notices; then prompts."""
        if self._omitted:
            messages = [without_omitted(message, at, self._omitted) for at, message in enumerate(messages, self._next)]
        results = {message.call_id: message.result for message in messages if isinstance(message, Answer)}
        answered = [(sent, results.pop(id, _NO_RESULT)) for id, sent in self._calls]
        user_content: list[Content] = []
        for orphan in results.values():
            user_content += [Text("The result of an earlier tool call:"), *result_content(orphan, label_error=True)]
        user_content += [Text(notice_text(message.text)) for message in messages if isinstance(message, Notice)]
        for message in messages:
            if isinstance(message, Prompt):
                user_content += sendable(message.content) or [Text("(empty)")]
        found = [name for _, result in answered for name in result.found]
        return self._codec.write_turn(answered, user_content, tools.loaded(self._next, found))

    def _with_lookback_marker(self, tail: list[Json]) -> bytearray:
        """The encoded history, with a cache marker where the last request ended if that is beyond the lookback."""
        if self._model.format != "anthropic" or self._last_turn is None:
            return self._encoded
        start, end, turn, blocks = self._last_turn
        if not turn or blocks + len(tail[0]["content"]) < _LOOKBACK:
            return self._encoded
        *earlier, last = turn[0]["content"]
        marked = {**turn[0], "content": [*earlier, {**last, "cache_control": CACHE_MARKER}]}
        return self._encoded[:start] + _items([marked]) + self._encoded[end:]


def _items(items: Sequence[Json]) -> bytes:
    return b"".join(encode(item) + b"," for item in items)
