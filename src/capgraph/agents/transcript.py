"""Transcripts: for each agent of a conversation, an append-only list of JSON lines in the store.

A result is written as soon as its call ends, not when its turn does, so that no finished call is lost to a crash. A
call with no result may have run, and is never repeated, unless a `Waiting` record says that it had not started.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec
from msgspec import Struct, field

from capgraph.core.agents import Role
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Effects
from capgraph.core.messages import Answer, Reply, ToolCall, ToolResult
from capgraph.core.ports import TaskStatus
from capgraph.core.rules import Mode
from capgraph.core.settings import ModelSettings, ProviderName
from capgraph.store.backend import MAIN, Busy, Lease, StoreDown
from capgraph.store.conversations import Conversations
from capgraph.wire.message_thread import Entry

VERSION = 2
"""Version 2 only added records and fields, so version 1 is read as it is."""


# What a transcript holds besides the messages


class Restriction(Struct, frozen=True):
    verdict: Literal["ask", "deny"]
    rule: str
    base: str | None = None


class Header(Struct, frozen=True, tag="header"):
    version: int
    agent: str
    name: str | None
    """The name of its definition. None is the plain main thread."""
    role: Role
    parent: str | None
    model: str
    provider: ProviderName | None = None
    base_url: str | None = None
    """With any secret masked."""
    cwd: str | None = None
    """Where the agent started, which its system prompt names."""
    instructions: str | None = None
    has_policy: bool = False
    """The program gave the conversation a policy of its own, and must give one again to resume it."""
    restrictions: tuple[Restriction, ...] = ()
    """The command line's deny and ask rules. A resume keeps them without being told again."""
    has_flow: bool = False
    """Whether `[flow]` labelled the calls that follow."""

    @property
    def settings(self) -> ModelSettings:
        return ModelSettings(provider=self.provider, id=self.model, base_url=self.base_url)


class ModeSet(Struct, frozen=True, tag="mode"):
    mode: Mode


class TaskStarted(Struct, frozen=True, tag="task"):
    id: str
    description: str


class SharedTask(Struct, frozen=True, tag="shared_task"):
    """An entry of a team's list, as it now stands."""

    id: str
    subject: str
    description: str
    status: TaskStatus = "pending"
    owner: str | None = None


class Posted(Struct, frozen=True, tag="posted"):
    text: str
    ended: str | None = None
    """The id of the task whose end the notice reports."""


class Delivered(Struct, frozen=True, tag="delivered"):
    """All that was posted so far is now in the conversation."""


class Waiting(Struct, frozen=True, tag="waiting"):
    """These calls of the latest reply wait for approval, or are queued behind a call that waits."""

    calls: Mapping[str, str | None]
    """By call id, the subagent that waits inside the call. None when the call has not started."""


class Asked(Struct, frozen=True, tag="asked"):
    """The ids of approvals that the latest reply's calls wait for."""

    approvals: tuple[str, ...]


class Released(Struct, frozen=True, tag="released"):
    """A call that waited is about to run."""

    call_id: str


Record = Entry | Effects | Header | ModeSet | TaskStarted | SharedTask | Posted | Delivered | Waiting | Asked | Released

_DECODER = msgspec.json.Decoder(Record)


# Reading and writing


class Transcripts:
    """One conversation's transcripts. A lease keeps other processes from writing while any transcript is open."""

    def __init__(self, stored: Conversations, conversation_id: str) -> None:
        self._stored, self._id = stored, conversation_id
        self._lease: Lease | None = None
        self._holders = 0

    def acquire(self) -> Lease:
        """Raises `Busy` while another process holds the conversation."""
        self._lease = self._lease or self._stored.open(self._id)
        self._holders += 1
        return self._lease

    def release(self) -> None:
        self._holders -= 1
        if self._lease and not self._holders:
            lease, self._lease = self._lease, None
            lease.close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def path(self, part: str) -> str | None:
        return self._stored.path(self._id, part)

    def read(self, part: str = MAIN) -> list[Record]:
        """A line that is not JSON was torn by a crash, and is skipped."""
        records = []
        for number, line in enumerate(self._stored.read(self._id, part), 1):
            try:
                record = _DECODER.decode(line)
                if isinstance(record, Header) and record.version > VERSION:
                    raise msgspec.ValidationError(f"format version {record.version} is newer than {VERSION}")
                records.append(record)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if _is_json(line):
                    where = f"{self.path(part) or f'conversation {self._id}'}:{number}"
                    raise CapgraphError(f"{where}: {error}. Upgrade capgraph, or start a new conversation.") from None
        return records


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


class Transcript:
    """One agent's transcript. Writes are dropped until `open`, since many agents are never resumed."""

    def __init__(self, transcripts: Transcripts) -> None:
        self.has_begun = False
        self.path: str | None = None
        self._transcripts = transcripts
        self._part = MAIN
        self._lease: Lease | None = None
        self._answered: set[str] = set()
        self._failure: StoreDown | None = None

    def open(self, part: str = MAIN) -> None:
        """Raises `Busy` while another process holds the conversation."""
        self._lease = self._transcripts.acquire()
        self.has_begun, self._part, self.path = True, part, self._transcripts.path(part)

    def create(self) -> None:
        """Open as the main transcript of a new conversation. Raises `Busy` if another worker has begun it first."""
        with self._transcripts.locked():
            if self._transcripts.read():
                raise Busy
            self.open()

    def write(self, record: Record) -> None:
        """Never raises, since callbacks call it. After a failure, write nothing more, so the transcript has no gap."""
        if self._lease is None or self._failure:
            return
        if isinstance(record, Reply):
            self._answered.clear()
        elif isinstance(record, Answer):  # an answer arrives twice: from its call, and later from the thread
            if record.call_id in self._answered:
                return
            self._answered.add(record.call_id)
        try:
            self._lease.append(self._part, msgspec.json.encode(record))
        except StoreDown as error:
            self._failure = error

    def require_writable(self) -> None:
        """Raise if a write has failed, so that nothing more happens unrecorded."""
        if self._failure:
            raise CapgraphError(f"Cannot write the transcript. {self._failure} Then go on with --resume.")

    def close(self) -> None:
        if self._lease:
            self._lease = None
            self._transcripts.release()


# Replaying a transcript

_INTERRUPTED = ToolResult.error(
    "This call was cut off before its result was recorded, and was not run again. It may have had some or all of "
    "its effect: check before you repeat it."
)
_NOT_STARTED = ToolResult.error("The call did not run: the turn ended while it waited for approval.")


class Turn(Struct):
    """The calls of one reply, and how far each has come."""

    calls: tuple[ToolCall, ...] = ()
    answers: dict[str, Answer] = field(default_factory=dict)
    waiting: dict[str, str | None] = field(default_factory=dict)
    """The waiting calls by id. The value is the subagent that paused inside the call, or None if it has not started."""
    approvals: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)
    pause: bool = False
    """Whether a call that asks pauses, here and in the subagents that these calls run."""
    is_restored: bool = False

    def start(self, call_id: str) -> bool:
        """Mark a call of this turn as started. Returns whether the call had been waiting for approval."""
        if any(call.id == call_id for call in self.calls):
            self.started.add(call_id)
        had_waited = call_id in self.waiting and self.waiting[call_id] is None
        if had_waited:
            del self.waiting[call_id]
        return had_waited

    def answer(self, answer: Answer) -> None:
        self.answers[answer.call_id] = answer
        self.waiting.pop(answer.call_id, None)

    def in_order(self) -> list[Answer]:
        """An answer for every call, as if the turn ended now."""
        unstarted = {call_id for call_id, subagent in self.waiting.items() if subagent is None}
        return [
            self.answers.get(call.id) or Answer(call.id, _NOT_STARTED if call.id in unstarted else _INTERRUPTED)
            for call in self.calls
        ]


class Replay:
    """An agent's state, rebuilt from the records of its transcript."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.header: Header | None = None
        self.mode: Mode | None = None
        self.effects: list[Effects] = []
        self.undelivered: list[str] = []
        self.unfinished: dict[str, str] = {}
        """The background tasks that were running, by id."""
        self.shared_tasks: dict[str, SharedTask] = {}
        self.has_unlabelled_calls = False
        self.turn = Turn()
        """The latest turn. While any of its calls waits, `entries` ends without its answers."""
        self._steps: list[Entry | Turn] = []
        """The messages, with a `Turn` in place of each reply's answers, which were recorded in any order."""
        for record in records:
            self._apply(record)
        for answer in self.turn.in_order():  # a call with no result that does not wait was cut off
            if answer.call_id not in self.turn.waiting:
                self.turn.answer(answer)
        self.entries: list[Entry] = []
        for step in self._steps:
            if not isinstance(step, Turn):
                self.entries.append(step)
            elif step is not self.turn or not step.waiting:
                self.entries += step.in_order()
        turns = (step for step in self._steps if isinstance(step, Turn))
        self.found = [name for turn in turns for answer in turn.answers.values() for name in answer.result.found]

    def _apply(self, record: Record) -> None:
        match record:
            case Header():
                self.header = record
            case ModeSet(mode):
                self.mode = mode
            case Effects():
                self.effects.append(record)
            case TaskStarted(task_id, description):
                self.unfinished[task_id] = description
            case SharedTask():
                self.shared_tasks[record.id] = record
            case Posted(text, ended):
                self.undelivered.append(text)
                self.unfinished.pop(ended or "", None)
            case Delivered():
                self.undelivered.clear()
            case Waiting(calls):
                self.turn.waiting.update(calls)
            case Asked(approvals):
                self.turn.approvals.update(approvals)
            case Released(call_id):
                self.turn.waiting.pop(call_id, None)
            case Answer():
                self.turn.answer(record)
                self.has_unlabelled_calls |= not (self.header and self.header.has_flow)
            case Reply():
                self.turn = Turn(record.calls, is_restored=True)
                self._steps += [record, self.turn]
            case _:
                self._steps.append(record)
