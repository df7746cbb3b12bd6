"""Transcripts: one append-only JSONL file for each agent, in one folder for each conversation.

A result is written as soon as its call ends, not when its turn does, so that no finished call is lost to a crash.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import msgspec
from msgspec import Struct

from capgraph.core.agents import Role
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import Answer, Reply, ToolResult
from capgraph.core.rules import Mode
from capgraph.core.settings import ModelSettings, ProviderName
from capgraph.system.files import Journal, locked
from capgraph.system.folders import project_folder
from capgraph.wire.thread import Entry

VERSION = 1
MAIN_FILE = "main.jsonl"

INTERRUPTED = ToolResult.error(
    "This call was cut off before its result was recorded, and was not run again. It may have had some or all of "
    "its effect: check before you repeat it."
)


class Header(Struct, frozen=True, tag="header"):
    version: int
    agent: str
    name: str | None
    """Of its definition. None is the plain main thread."""
    role: Role
    parent: str | None
    model: str
    provider: ProviderName | None = None
    base_url: str | None = None

    @property
    def settings(self) -> ModelSettings:
        return ModelSettings(provider=self.provider, id=self.model, base_url=self.base_url)


class ModeSet(Struct, frozen=True, tag="mode"):
    mode: Mode


class TaskStarted(Struct, frozen=True, tag="task"):
    id: str
    description: str


class Posted(Struct, frozen=True, tag="posted"):
    text: str
    ended: str | None = None
    """The task whose end this is."""


class Delivered(Struct, frozen=True, tag="delivered"):
    """All that was posted so far is now in the conversation."""


_Own = Header | ModeSet | TaskStarted | Posted | Delivered
Record = Entry | _Own


class Transcript:
    def __init__(self, path: str) -> None:
        self.path = path
        self._journal = Journal(path)
        self._held = ExitStack()
        self._answered: set[str] = set()
        self._failure: OSError | None = None

    @classmethod
    def of(cls, root: str, conversation: str, file: str = MAIN_FILE) -> "Transcript":
        return cls(project_folder(root, "conversations", conversation, file))

    def claim(self) -> None:
        """Two processes that appended to one conversation would interleave it."""
        try:
            self._held.enter_context(locked(f"{self._journal.path}.lock", wait=False))
        except BlockingIOError:
            raise CapgraphError("Another capgraph process is in this conversation. End that one first.") from None
        except OSError as error:
            self._failure = error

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
                self._journal.append(msgspec.json.encode(record))
            except OSError as error:
                self._failure = error

    def write_mode(self, mode: Mode) -> None:
        self.write(ModeSet(mode))

    def require_sound(self) -> None:
        """Stop before doing what could not be recorded."""
        if self._failure:
            raise CapgraphError(
                f"Cannot write the transcript {self._journal.path}: {self._failure.strerror}. "
                "Make room there, or set XDG_STATE_HOME, and go on with --resume."
            )

    def close(self) -> None:
        self._journal.close()
        self._held.close()

    def read(self) -> list[Record]:
        decoder = msgspec.json.Decoder(Record)
        records: list[Record] = []
        with open(self._journal.path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    record = decoder.decode(line)
                except msgspec.ValidationError as error:
                    if _is_json(line):
                        raise self._unreadable(number, str(error)) from None
                except (msgspec.DecodeError, UnicodeDecodeError):
                    continue  # torn by a crash
                else:
                    if isinstance(record, Header) and record.version > VERSION:
                        raise self._unreadable(number, f"format version {record.version} is newer than {VERSION}")
                    records.append(record)
        return records

    def _unreadable(self, line: int, why: str) -> CapgraphError:
        return CapgraphError(f"{self._journal.path}:{line}: {why}. Upgrade capgraph, or start a new conversation.")


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


def find(root: str, wanted: str) -> str:
    """The id of a stored conversation: `wanted` itself, or the newest one for `last`."""
    folder = project_folder(root, "conversations")
    paths = {
        name: os.path.join(folder, name, MAIN_FILE) for name in (os.listdir(folder) if os.path.isdir(folder) else ())
    }
    times = {name: os.path.getmtime(path) for name, path in paths.items() if os.path.isfile(path)}
    newest = sorted(times, key=times.__getitem__, reverse=True)
    if wanted == "last" and newest:
        return newest[0]
    if wanted in times:
        return wanted
    known = f"The latest are: {', '.join(newest[:5])}." if newest else "It has none yet."
    raise CapgraphError(f"This project has no conversation {wanted!r}. {known}")


class Past:
    """What the records of one agent add up to."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.header: Header | None = None
        self.mode: Mode | None = None
        self.undelivered: list[str] = []
        self.unfinished: dict[str, str] = {}
        """The background tasks that were running, by id."""
        entries: list[Entry] = []
        for record in records:
            match record:
                case Header():
                    self.header = record
                case ModeSet(mode):
                    self.mode = mode
                case TaskStarted(task_id, description):
                    self.unfinished[task_id] = description
                case Posted(text, ended):
                    self.undelivered.append(text)
                    self.unfinished.pop(ended or "", None)
                case Delivered():
                    self.undelivered.clear()
                case _:
                    entries.append(record)
        self.entries = list(_answered_in_order(entries))


def _answered_in_order(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Each reply followed by one answer for each of its calls, in call order, whatever order they ended in."""
    turns: list[tuple[Entry, dict[str, Answer]]] = []
    answers: dict[str, Answer] = {}
    for entry in entries:
        if isinstance(entry, Answer):
            answers[entry.call_id] = entry
            continue
        if isinstance(entry, Reply):
            answers = {}
        turns.append((entry, answers))
    for entry, answers in turns:
        yield entry
        if isinstance(entry, Reply):
            yield from (answers.get(call.id) or Answer(call.id, INTERRUPTED) for call in entry.calls)
