"""Deferral for a caller's own loop, which keeps its messages in the provider's form and sends them with its SDK.

The caller's messages are never changed. Each request adds announcements and revisions to a copy of them, at the same
places every time, so the provider sees a history that only grows.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import json, structs

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer, Text, ToolCall, ToolResult
from capgraph.core.settings import Format, Model
from capgraph.core.tools import SEARCH_TOOL, Json
from capgraph.wire import sdk_messages
from capgraph.wire.announcements import DEFAULT_TOKENS, Announcer, definitions_notice
from capgraph.wire.encoded_history import notice_text
from capgraph.wire.formats.codec import CACHE_MARKER, LoadedTools
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.models import deferral_in
from capgraph.wire.tool_list import ToolList

_FIELDS: dict[str, Format] = {"choices": "openai-chat", "output": "openai-responses", "content": "anthropic"}
_OPERATOR_ROLES = ("system", "developer")
_WHOLE_REPLY = (
    "pass all that messages.create, responses.create or chat.completions.create returned, "
    "or the final message of a stream"
)


def format_of(reply: object) -> Format:
    """The format of a reply, which is an SDK's object or its JSON."""
    for name, format in _FIELDS.items():
        if isinstance(reply.get(name) if isinstance(reply, dict) else getattr(reply, name, None), list):
            return format
    raise CapgraphError(f"a {type(reply).__name__} is not a model's reply: {_WHOLE_REPLY}")


class SdkThread:
    """One conversation. Anthropic's cache markers are added unless the caller's messages have their own."""

    def __init__(self, model: Model, *, announce_tokens: int = DEFAULT_TOKENS) -> None:
        self.model = model
        self.broke: str | None = None
        """Why the last request could not reuse all of the provider's cache of the one before."""
        self._codec = CODECS[model.format]
        self._announce_tokens = announce_tokens
        self._calls: dict[str, ToolCall] = {}
        self._start()

    def _start(self) -> None:
        self._seen: list[Json] = []
        self._tools = ToolList(self.model)
        self._announcer = Announcer(self._announce_tokens)
        self._notices: dict[int, list[str]] = {}
        """The notices to insert, by the position of the item that they precede."""
        self._floor = 0

    def request(self, graph: ToolGraph, messages: Iterable[Any] | str) -> Json:
        """Keyword arguments for the SDK's `create`: the tools and the history."""
        items = _items(messages)
        unmarked = [sdk_messages.unmarked(item) for item in items]
        edited = unmarked[: len(self._seen)] != self._seen  # also true of a shortened or different history
        if edited:
            self._start()
        mentions = list(sdk_messages.mentions(items))
        self._sync(graph, items, mentions, edited=edited)
        self._seen = unmarked

        history = self._history(items, [name for _, name in mentions])
        marked = self.model.format == "anthropic" and unmarked == items
        arguments: Json = {self._codec.HISTORY: sdk_messages.plain(history)}
        if tools := json.decode(self._tools.tools if marked else self._tools.unmarked_tools):
            arguments["tools"] = tools
        return {**arguments, "cache_control": dict(CACHE_MARKER)} if marked else arguments

    def calls(self, reply: object) -> list[ToolCall]:
        """The calls in a reply, which is an SDK's object or its JSON."""
        try:
            calls = self._codec.read_reply(sdk_messages.plain(reply)).calls
        except (LookupError, TypeError, AttributeError):
            raise CapgraphError(
                f"this is not a whole reply in the {self.model.format} format: {_WHOLE_REPLY}"
            ) from None
        self._calls |= {call.id: call for call in calls}
        return list(calls)

    def results(self, graph: ToolGraph, answers: Iterable[Answer]) -> list[Json]:
        """The messages or items that go after the reply. `answers` has one for each of its `calls`."""
        deferral = deferral_in(self.model.format, graph.deferral)
        answered = [(self._call_of(answer), answer.result) for answer in answers]
        if deferral not in ("reference", "client-search"):
            return self._codec.write_turn(
                [(call, with_receipt(result)) for call, result in answered], (), LoadedTools()
            )
        nodes = (graph.by_name.get(name) for _, result in answered for name in result.found)
        specs = {node.name: node.tool.spec for node in nodes if node and node.tool and node.state != "removed"}
        return self._codec.write_turn(answered, (), LoadedTools(specs, native_search=deferral == "client-search"))

    def found_in(self, messages: Iterable[Any] | str) -> list[str]:
        """The tools that the searches in these messages loaded, in discovery order."""
        return list(dict.fromkeys(name for _, name in sdk_messages.mentions(_items(messages))))

    def _sync(
        self, graph: ToolGraph, items: Sequence[Json], mentions: Sequence[tuple[int, str]], *, edited: bool
    ) -> None:
        first = not self._seen
        change = self._tools.update(graph, {name: at for at, name in reversed(mentions) if at >= len(self._seen)})
        self.broke = change.broke if change else None
        if edited:
            self.broke = "the messages were edited"
        elif first and not self.broke and not all(self._tools.holds(name) for _, name in mentions):
            self.broke = "a tool that these messages loaded is no longer offered"
        if self.broke and self.model.abilities.binds_thinking:
            self._floor = len(items)
        news = self._announcer.update(graph)
        texts = [news.text] if news else []
        if change and change.to_announce:
            texts.append(definitions_notice(change.to_announce))
        opening = next((at for at, item in enumerate(items) if item.get("role") not in _OPERATOR_ROLES), len(items))
        self._notices.setdefault(opening if first else len(items), []).extend(texts)

    def _history(self, items: Sequence[Json], found: Sequence[str]) -> list[Json]:
        history: list[Json] = []
        for at in range(len(items) + 1):
            if texts := self._notices.get(at):
                history.append({"role": "user", "content": "\n\n".join(map(notice_text, texts))})
            if at < len(items):
                item = sdk_messages.revised(items[at], self._tools.loaded(at, found), thinking=at >= self._floor)
                history += [item] if item else []
        return history

    def _call_of(self, answer: Answer) -> ToolCall:
        unseen = ToolCall(answer.call_id, SEARCH_TOOL if answer.result.found else "a tool")
        return self._calls.pop(answer.call_id, unseen)


def _items(messages: Iterable[Any] | str) -> list[Json]:
    items = [{"role": "user", "content": messages}] if isinstance(messages, str) else sdk_messages.plain(list(messages))
    for at, item in enumerate(items):
        content = item.get("content") if isinstance(item, dict) else [item]
        if isinstance(content, list) and not all(isinstance(block, dict) for block in content):
            raise CapgraphError(f"messages[{at}] is not a message in the provider's form (add lists with extend)")
    return items


def with_receipt(result: ToolResult) -> ToolResult:
    """A search result with a first line that names the tools that it loaded."""
    if not result.found:
        return result
    return structs.replace(result, content=(Text(sdk_messages.receipt(result.found)), *result.content))
