"""One conversation as its provider sees it: a valid request for any graph, with its prefix kept where possible."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from types import MappingProxyType
from typing import Any

from msgspec import Struct, structs

from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer, Image, Message, Notice, Reply
from capgraph.core.settings import Model
from capgraph.core.text import counted
from capgraph.core.tools import estimate_tokens
from capgraph.wire.announcements import DEFAULT_TOKENS, Announced, Announcer, definitions_notice, digest
from capgraph.wire.encoded_history import EncodedHistory, Part, content_of, without_omitted
from capgraph.wire.formats.codec import encode
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.models import api_id
from capgraph.wire.tool_list import ToolList, ToolsChanged

_IMAGE_TOKENS = 1_600
_MAX_BODY = 19_000_000
"""Gemini and Bedrock take requests of 20 MB, and Anthropic of 32 MB."""


class Baseline(Struct, frozen=True, tag="based"):
    """A transcript entry: how requests are written from here on. A new baseline breaks the provider's cache."""

    model: str
    system: str
    """A digest of the system prompt."""
    floor: int = 0
    """Replies before this position are sent without their thinking."""
    omitted: tuple[Part, ...] = ()
    """Parts of the history that are sent as a note. They stay in the transcript, and return if the model changes."""
    basic_schemas: bool = False


class Restarted(Struct, frozen=True, tag="restarted"):
    """A transcript entry: these messages replace the whole history, as after compaction."""

    messages: tuple[Message, ...]
    found: tuple[str, ...] = ()


Entry = Message | Baseline | ToolsChanged | Announced | Restarted
"""What a transcript holds. `Thread.restore` takes the entries that `record` was given, in order."""

Recorder = Callable[[Entry], None]


class ModelRequest(Struct, frozen=True):
    body: bytes
    broke: str | None = None
    """Why this request cannot reuse all of the provider's cache of the one before."""
    tokens: int = 0
    """An estimate of its input."""


class Thread:
    """`append` each message, and `prepare` each request. Every change is an `Entry`, so that it can be replayed."""

    def __init__(
        self,
        model: Model,
        system: str,
        *,
        max_tokens: int | None = None,
        extra_body: Mapping[str, Any] = MappingProxyType({}),
        announce_tokens: int = DEFAULT_TOKENS,
        record: Recorder | None = None,
    ) -> None:
        self.model = model
        self.system = system
        self._head, self._opening = _head(model, system, max_tokens, extra_body)
        self._model_key = f"{model.format}/{model.id}"
        self._system_digest = digest([encode(system)])
        self._announce_tokens = announce_tokens
        self._record = record
        self._entries: list[Entry] = []
        """The entries since the last restart."""
        self._found: dict[str, None] = {}
        self._start()

    @classmethod
    def restore(cls, model: Model, system: str, entries: Iterable[Entry], **options: Any) -> "Thread":
        """The thread that recorded these entries. The model, the system prompt and the tools may differ by now."""
        thread = cls(model, system, **options)
        for entry in entries:
            if isinstance(entry, ToolsChanged):
                thread._tools.replay(entry)
            elif isinstance(entry, Announced):
                thread._announcer.replay(entry)
            thread._apply(entry)
        if thread._baseline is None and thread._tail:  # with no baseline, any model may have written the replies
            thread._baseline = Baseline("", "")
        return thread

    @property
    def messages(self) -> Sequence[Message]:
        return self._messages

    @property
    def sent_messages(self) -> list[Message]:
        """The messages as the provider gets them, without the parts that it refused."""
        omitted = set(self.baseline.omitted)
        return [without_omitted(message, at, omitted) for at, message in enumerate(self._messages)]

    @property
    def entries(self) -> Sequence[Entry]:
        """All that `restore` needs to rebuild this thread."""
        return self._entries

    @property
    def found(self) -> tuple[str, ...]:
        """The tools that searches have loaded, in discovery order, including any that have since gone."""
        return tuple(self._found)

    @property
    def tokens(self) -> int:
        """An estimate of the context in use: the provider's last count, and a guess for what has come since."""
        return (self._counted or estimate_tokens(self._head + self._opening + self._tools.tools)) + self._uncounted

    @property
    def baseline(self) -> Baseline:
        return self._baseline or Baseline(self._model_key, self._system_digest)

    @property
    def tail(self) -> int:
        """Where the messages after the last reply begin. The provider has accepted all before them."""
        return self._tail

    @property
    def images(self) -> list[Part]:
        """The images that requests hold, oldest first."""
        omitted = set(self.baseline.omitted)
        return [part for part in self._images if part not in omitted]

    def omitting(self, parts: Sequence[Part]) -> Baseline:
        """The baseline without these parts, and without any thinking that is bound to them."""
        baseline = self.baseline
        unbinds = self.model.abilities.binds_thinking and any(at < self._tail for at, _ in parts)
        floor = len(self._messages) if unbinds else baseline.floor
        return structs.replace(baseline, floor=floor, omitted=(*baseline.omitted, *parts))

    def rebase(self, baseline: Baseline) -> None:
        self._commit(baseline)

    def append(self, message: Message) -> None:
        self._commit(message)

    def restart(self, messages: Iterable[Message]) -> None:
        """Put these in the place of the history, as after compaction. What was loaded stays loaded."""
        self._commit(Restarted(tuple(messages), self.found))

    def fork(self, record: Recorder | None = None) -> "Thread":
        """A copy that shares this thread's prefix, and so its cache. `record` is first given every entry so far."""
        twin = copy(self)
        twin._entries, twin._messages, twin._found = self._entries.copy(), self._messages.copy(), self._found.copy()
        twin._tools, twin._announcer, twin._history = copy(self._tools), copy(self._announcer), self._history.fork()
        twin._record = record
        if record:
            for entry in self._entries:
                record(entry)
        return twin

    def prepare(self, graph: ToolGraph) -> ModelRequest:
        """The next request. News of deferred tools is appended first, as a `Notice`."""
        broke = self._sync(graph)
        if news := self._announcer.update(graph):
            self.append(Notice(news.text))
            self._commit(news.entry)
        last = self._messages[-1] if self._messages else None
        if last is None or (isinstance(last, Reply) and not last.calls and last.stop != "pause"):
            self.append(Notice("Continue."))  # a request must end with the user's turn
        if self._images and len(self.images) > self.model.abilities.max_images:
            broke = self._omit_images(keep=(self.model.abilities.max_images + 1) // 2)
        body = self._body()
        while len(body) > _MAX_BODY and self.images:
            broke = self._omit_images(keep=len(self.images) // 2)
            body = self._body()
        return ModelRequest(body, broke, self.tokens)

    def _body(self) -> bytes:
        tools = (b',"tools":', self._tools.tools) if len(self._tools.tools) > len(b"[]") else ()
        return b"".join((self._head, *tools, self._opening, *self._history.pieces(self._messages, self._tools), b"]}"))

    def _omit_images(self, keep: int) -> str:
        """Omit all but `keep` images. Keep well under the limit, or the next image would break the cache again."""
        self.rebase(self.omitting(self.images[: -keep or None]))
        return f"all but the newest {counted(keep, 'image')} were left out, to keep within the provider's limits"

    def _sync(self, graph: ToolGraph) -> str | None:
        """Update the prefix for the graph and the model. Returns why that breaks the prompt cache, if it does."""
        baseline = self._baseline
        other_model = baseline is not None and baseline.model != self._model_key
        causes = ["the conversation was compacted"] if self._restarted else []
        if other_model:
            causes.append("the model changed")
        elif baseline and baseline.system != self._system_digest:
            causes.append("the system prompt changed")
        kept = Baseline("", "") if other_model else self.baseline
        self._tools.use_basic_schemas(kept.basic_schemas or self.model.abilities.basic_schemas)
        change = self._tools.update(graph, self._newly_found())
        if change and change.broke:
            causes.append(change.broke)

        floor = kept.floor
        if other_model or self._restarted or (causes and self.model.abilities.binds_thinking):
            floor = len(self._messages)
        # Record the baseline before the tools' change, so that a transcript cut between them is still valid.
        if causes or baseline is None:
            self._commit(structs.replace(kept, model=self._model_key, system=self._system_digest, floor=floor))
        if change:
            self._commit(change.entry)
        if change and change.to_announce:
            self.append(Notice(definitions_notice(change.to_announce)))
        return "; ".join(causes) or None

    def _newly_found(self) -> dict[str, int]:
        """The tools that searches loaded since the last reply, each with the position of that turn."""
        answers = (message for message in self._messages[self._tail :] if isinstance(message, Answer))
        return {
            name: self._tail for answer in answers if answer.call_id in self._open_calls for name in _loaded_by(answer)
        }

    def _start(self) -> None:
        self._messages: list[Message] = []
        self._tail = 0
        self._images: tuple[Part, ...] = ()
        self._open_calls: frozenset[str] = frozenset()
        """The ids of the last reply's calls."""
        self._baseline: Baseline | None = None
        self._restarted = False
        self._tools = ToolList(self.model)
        self._announcer = Announcer(self._announce_tokens)
        self._history = EncodedHistory(self.model)
        self._counted = self._uncounted = 0
        """Tokens as of the provider's last count, and an estimate of those added since."""

    def _commit(self, entry: Entry) -> None:
        self._apply(entry)
        if self._record:
            self._record(entry)

    def _apply(self, entry: Entry) -> None:
        if isinstance(entry, Restarted):
            self._start()
            self._entries, self._restarted = [], True
            self._found |= dict.fromkeys(entry.found)
            for message in entry.messages:
                self._add(message, measured=False)
        elif isinstance(entry, Baseline):
            self._baseline, self._restarted = entry, False
            self._history = EncodedHistory(self.model, entry.floor, entry.omitted)
        elif isinstance(entry, ToolsChanged):
            self._found |= dict.fromkeys(slot.spec.name for slot in entry.put)
        elif not isinstance(entry, Announced):
            self._add(entry, measured=True)
        self._entries.append(entry)

    def _add(self, message: Message, *, measured: bool) -> None:
        for number, part in enumerate(content_of(message)):
            if isinstance(part, Image):
                self._images += ((len(self._messages), number),)
        self._messages.append(message)
        if isinstance(message, Answer):
            self._found |= dict.fromkeys(message.result.found)
        if isinstance(message, Reply):
            self._tail, self._open_calls = len(self._messages), frozenset(call.id for call in message.calls)
        if measured and isinstance(message, Reply) and message.usage.input:
            self._counted, self._uncounted = message.usage.input + message.usage.output, 0
        else:
            self._uncounted += _estimate(message)


def _loaded_by(answer: Answer) -> tuple[str, ...]:
    return () if answer.result.is_error else answer.result.found


def _head(model: Model, system: str, max_tokens: int | None, extra_body: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """A body's bytes before the tools, and between the tools and the history. A field that is None is left out."""
    codec = CODECS[model.format]
    own, opening = codec.head(model, system, max_tokens)
    fields = {"model": api_id(model.id), "stream": True, **own, **extra_body, "tools": None, codec.HISTORY: None}
    if not fields["stream"]:
        fields["stream_options"] = None
    head = encode({name: value for name, value in fields.items() if value is not None})
    return head[:-1], b',"%b":[%b' % (codec.HISTORY.encode(), b"".join(encode(item) + b"," for item in opening))


def _estimate(message: Message) -> int:
    if isinstance(message, Notice):
        return estimate_tokens(encode(message.text))
    parts = message.content if isinstance(message, Reply) else content_of(message)
    return sum(_IMAGE_TOKENS if isinstance(part, Image) else estimate_tokens(encode(part)) for part in parts)
