"""One program started with some words, and what reading those words has shown so far."""

from collections.abc import Iterator, Sequence
from posixpath import dirname, join
from typing import Literal, TypedDict, Unpack

from msgspec import Struct

from capgraph.core.actions import HOLE, Filter, Reads, Runs, Writes
from capgraph.shell.ledger import Ledger
from capgraph.shell.programs import Programs
from capgraph.shell.values import Listed, known, program_name, shown

MAX_FIELDS = 16


class ShellContext(Struct, frozen=True):
    """What a command takes over from the constructs and programs around it."""

    stdin: str | None = None
    """What is known of its input. None when nothing is piped or redirected to it."""
    piped: bool = False
    """Whether that input is another command's output."""
    prefix: tuple[str, ...] = ()
    """The wrappers and `NAME=value` words ahead of it."""
    cover: Runs | None = None
    """The outer command whose allow rule covers this one."""


class Inner(Struct, frozen=True):
    """A command, or a shell script, that a program starts."""

    words: tuple[str, ...]
    """The command, or the script's arguments from `$0` on."""
    cwd: str | None
    stdin: str | None = None
    script: str | None = None
    assignments: tuple[str, ...] = ()
    covered: bool = False
    """A rule that allows the outer program covers this too. Deny and ask rules still see it."""
    same_environment: bool = True


class Touch(Struct, frozen=True):
    """An access whose path is still a word, and the folder that it is relative to."""

    access: Reads | Writes
    cwd: str | None
    incidental: bool = False
    """A write by a program that normally reads, which no rule on the command covers."""


class _WriteOptions(TypedDict, total=False):
    """The fields of `Writes` that say how."""

    recursive: bool
    removes: bool
    filter: Filter | None
    guess: bool
    reverts: bool


class Invocation:
    """Gathers what the program reads, writes and starts, which `launch.record` then enters in the ledger."""

    def __init__(
        self, words: Sequence[str], cwd: str | None, context: ShellContext, ledger: Ledger, programs: Programs
    ):
        self.words = tuple(words)
        self.cwd = cwd
        self.stdin = context.stdin
        self.piped = context.piped
        self.ledger = ledger
        self.programs = programs
        self.name = program_name(words[0])
        self.family = programs.family(self.name)
        self.program = programs.get(self.name)
        self.nature = self.program.nature
        self.caveat: str | None = None
        self.plain = self.words[1:]
        """The arguments, less harmless global options."""
        self.spellings: list[tuple[str, ...]] = []
        self.touches: list[Touch] = []
        self.variables: list[str | None] = []
        """The variables of the environment that it prints. None is all of them."""
        self.links: list[tuple[str, str]] = []
        self.inners: list[Inner] = []
        self.rest: Sequence[str] = ()
        """The command that a builtin goes on to run in the same shell."""
        self.output = HOLE

    def read(self, word: str, *, recursive: bool = False, filter: Filter | None = None) -> None:
        if word != "-":
            self.touches.append(Touch(Reads(word, recursive, filter=filter if recursive else None), self.cwd))

    def look(self, word: str) -> None:
        """Only names and sizes show, and those of a file belong to its folder."""
        for path in [tree.root for tree in word.trees] if isinstance(word, Listed) else [word]:
            if known(path):
                self.read(path if self.ledger.is_folder(path, self.cwd) else dirname(path) or ".")

    def list_below(self, word: str, narrowing: Filter | None = None) -> None:
        """The names of all that is below a folder show."""
        if known(word) and self.ledger.is_folder(word, self.cwd):
            listing = Reads(word, recursive=True, guess=True, filter=narrowing, names_only=True)
            self.touches.append(Touch(listing, self.cwd))

    def guess(self, word: str) -> None:
        """The word, or a part of it, may be a path that is read."""
        if isinstance(word, Listed):
            if trees := [tree for tree in word.trees if tree.filter and tree.filter.only]:
                self.touches.append(Touch(Reads(Listed(trees), guess=True), self.cwd))
            return
        for path in dict.fromkeys(_possible_paths(word)):
            if path and "\n" not in path and known(path):
                path = join(self.ledger.workspace.home, path[2:]) if path.startswith("~/") else path
                self.touches.append(Touch(Reads(path, guess=True), self.cwd))

    def write(self, word: str, *, incidental: bool = False, **how: Unpack[_WriteOptions]) -> None:
        self.touches.append(Touch(Writes(word, **how), self.cwd, incidental or self.nature == "reads"))

    def enter(self, word: str) -> None:
        self.read(word)
        paths = self.ledger.resolve(word or ".", self.cwd)
        self.cwd = paths[0] if paths else None

    def start(self, words: Sequence[str], *, covered: bool = False) -> None:
        if words:
            self._begin(words, self.stdin, None, covered)

    def start_script(self, script: str, arguments: Sequence[str] = (), *, covered: bool = False) -> None:
        self.check_script(script)
        self._begin(arguments, None if self.stdin is None else HOLE, script, covered)

    def _begin(self, words: Sequence[str], stdin: str | None, script: str | None, covered: bool) -> None:
        runner = self.nature == "runner"
        inner = Inner(tuple(words), self.cwd, stdin, script, covered=covered or runner, same_environment=not runner)
        self.inners.append(inner)

    def check_script(self, script: str) -> None:
        if not known(script):
            self.unknown("its script is computed")

    def unknown(self, why: str, kind: Literal["run", "read", "write"] = "run") -> None:
        self.ledger.unknown(" ".join(self.words), why, kind)

    def mark_unknown(self, option: str) -> None:
        self.caveat = f"{shown(option)} changes what it runs"
        self.unknown(self.caveat)


def _possible_paths(word: str) -> Iterator[str]:
    """As in `x`, `-fx`, `--file=x`, `@x`, `file://x`, `id=a,src=x`, `a.txt,x.txt`, `x:/mounted` and `x::test`."""
    if not word.startswith("--"):
        yield word[2:] if word.startswith("-") else word
    yield from (word.partition(mark)[2] for mark in ("=", "@", "file://"))
    for field in word.split(",", MAX_FIELDS) if "," in word and " " not in word else ():
        if "=" in field or "." in field or "/" in field:
            yield field.rpartition("=")[2]
    head, _, tail = word.partition(":")
    if tail.startswith(("/", ":")) and not tail.startswith("//"):
        yield head
