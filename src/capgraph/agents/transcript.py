"""Transcripts: for each agent of a conversation, an append-only list of JSON lines in the store.

A result is written as soon as its call ends, not when its turn does, so that no finished call is lost to a crash. A
call with no result may have run, and is never repeated, unless a `Waiting` record says that it had not started.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import msgspec

from capgraph.agents.records import (
    Asked,
    Delivered,
    Header,
    ModeSet,
    Posted,
    Released,
    SharedTask,
    TaskStarted,
    Turn,
    Waiting,
)
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Effects
from capgraph.core.messages import Answer, Reply
from capgraph.core.rules import Mode
from capgraph.store.backend import MAIN, Busy, Lease, StoreDown
from capgraph.store.conversations import Conversations
from capgraph.wire.message_thread import Entry

VERSION = 2
"""Version 2 only added records and fields, so version 1 is read as it is."""

Record = Entry | Effects | Header | ModeSet | TaskStarted | SharedTask | Posted | Delivered | Waiting | Asked | Released

_DECODER = msgspec.json.Decoder(Record)


class Transcripts:
    """One conversation's transcripts. While any is open we hold the lease, since two writers would interleave."""

    def __init__(self, conversations: Conversations, conversation_id: str) -> None:
        self._conversations, self._id = conversations, conversation_id
        self._lease: Lease | None = None
        self._open: set[Transcript] = set()

    def open(self, part: str = MAIN) -> "Transcript":
        """Raises `Busy` while another process holds the conversation."""
        self._lease = self._lease or self._conversations.open(self._id)
        transcript = Transcript(self, self._lease, part, self._conversations.path(self._id, part))
        self._open.add(transcript)
        return transcript

    def create(self) -> "Transcript":
        """The main transcript of a new conversation. Raises `Busy` if another worker has begun it first."""
        transcript = self.open()
        with ExitStack() as on_failure:
            on_failure.callback(transcript.close)
            if self.read():
                raise Busy
            on_failure.pop_all()
        return transcript

    def read(self, part: str = MAIN) -> list[Record]:
        where = self._conversations.path(self._id, part) or f"conversation {self._id}"
        return list(read_records(self._conversations.read(self._id, part), where))

    def close(self, transcript: "Transcript") -> None:
        self._open.discard(transcript)
        if self._lease and not self._open:
            lease, self._lease = self._lease, None
            lease.close()


class Transcript:
    def __init__(self, transcripts: Transcripts, lease: Lease, part: str, path: str | None) -> None:
        self.path = path
        self._transcripts, self._lease, self._part = transcripts, lease, part
        self._answered: set[str] = set()
        self._failure: StoreDown | None = None

    def write(self, record: Record) -> None:
        """Never raises, as callbacks use it. After one failure it writes no more, which would leave a hole."""
        if isinstance(record, Reply):
            self._answered.clear()
        elif isinstance(record, Answer):
            if record.call_id in self._answered:
                return
            self._answered.add(record.call_id)
        if self._failure is None:
            try:
                self._lease.append(self._part, msgspec.json.encode(record))
            except StoreDown as error:
                self._failure = error

    def require_sound(self) -> None:
        """Stop before doing what could not be recorded."""
        if self._failure:
            raise CapgraphError(f"Cannot write the transcript. {self._failure} Then go on with --resume.")

    def close(self) -> None:
        """Closing twice is safe, even after the part was opened again."""
        self._transcripts.close(self)


def read_records(lines: Iterable[bytes], where: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        try:
            record = _DECODER.decode(line)
            if isinstance(record, Header) and record.version > VERSION:
                raise msgspec.ValidationError(f"format version {record.version} is newer than {VERSION}")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if _is_json(line):  # any other line was torn by a crash
                raise CapgraphError(
                    f"{where}:{number}: {error}. Upgrade capgraph, or start a new conversation."
                ) from None
        else:
            yield record


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


class Past:
    """What the records of one agent add up to."""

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
        """The latest. While any of its calls waits, `entries` ends without its answers."""
        steps: list[Entry | Turn] = []
        for record in records:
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
                    self.turn = Turn(record.calls)
                    steps += [record, self.turn]
                case _:
                    steps.append(record)
        for answer in self.turn.in_order():
            if answer.call_id not in self.turn.waiting:
                self.turn.answer(answer)
        self.entries: list[Entry] = []
        for step in steps:
            if not isinstance(step, Turn):
                self.entries.append(step)
            elif step is not self.turn or not step.waiting:
                self.entries += step.in_order()
        turns = (step for step in steps if isinstance(step, Turn))
        self.found = [name for turn in turns for answer in turn.answers.values() for name in answer.result.found]
