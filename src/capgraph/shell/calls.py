"""One program started with some words, and what reading those words has shown so far."""

from collections.abc import Iterator, Sequence
from posixpath import join
from typing import Literal, TypedDict, Unpack

from msgspec import Struct

from capgraph.core.actions import HOLE, Filter, Reads, Writes
from capgraph.shell.ledger import Ledger
from capgraph.shell.programs import Programs, program_name
from capgraph.shell.values import Listed, known, shown

MAX_FIELDS = 16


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


class _Manner(TypedDict, total=False):
    """The fields of `Writes` that say how."""

    recursive: bool
    removes: bool
    filter: Filter | None
    guess: bool
    reverts: bool


class Call:
    def __init__(self, words: Sequence[str], cwd: str | None, stdin: str | None, ledger: Ledger, programs: Programs):
        self.words = tuple(words)
        self.cwd = cwd
        self.stdin = stdin
        """What is known of its input. None when nothing is piped or redirected to it."""
        self.piped = False
        """Whether that input is another command's output."""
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
        self.touches: list[tuple[Reads | Writes, str | None, bool]] = []
        """Each access, the folder that its path is relative to, and whether it is the program's purpose."""
        self.links: list[tuple[str, str]] = []
        self.inners: list[Inner] = []
        self.rest: Sequence[str] = ()
        """The command that a builtin goes on to run in the same shell."""
        self.output = HOLE

    def read(self, word: str, *, recursive: bool = False, filter: Filter | None = None) -> None:
        if word != "-":
            self.touches.append((Reads(word, recursive, filter=filter if recursive else None), self.cwd, True))

    def look(self, word: str) -> None:
        """Only names and sizes show, and those of a file belong to its folder."""
        for path in [tree.root for tree in word.trees] if isinstance(word, Listed) else [word]:
            if known(path):
                is_file = not self.ledger.is_folder(path, self.cwd)
                self.read(path.rpartition("/")[0] + "/" * ("/" in path) or "." if is_file else path)

    def guess(self, word: str) -> None:
        """The word, or a part of it, may be a path that is read."""
        if isinstance(word, Listed):
            trees = [tree for tree in word.trees if tree.filter and tree.filter.only]
            self.touches += [(Reads(Listed(trees), guess=True), self.cwd, True)] * bool(trees)
            return
        for path in dict.fromkeys(_possible_paths(word)):
            if path and "\n" not in path and known(path):
                path = join(self.ledger.workspace.home, path[2:]) if path.startswith("~/") else path
                self.touches.append((Reads(path, guess=True), self.cwd, True))

    def write(self, word: str, *, incidental: bool = False, **how: Unpack[_Manner]) -> None:
        """`incidental` is a write by a program that normally reads, which no rule on the command covers."""
        incidental |= self.nature == "reads"
        self.touches.append((Writes(word, **how), self.cwd, not incidental))

    def enter(self, word: str) -> None:
        self.read(word)
        paths = self.ledger.resolve(word or ".", self.cwd)
        self.cwd = paths[0] if paths else None

    def start(self, words: Sequence[str], *, covered: bool = False) -> None:
        if words:
            covered |= self.nature == "runner"
            self.inners.append(Inner(tuple(words), self.cwd, self.stdin, None, (), covered, self.nature != "runner"))

    def start_script(self, script: str, arguments: Sequence[str] = (), *, covered: bool = False) -> None:
        covered |= self.nature == "runner"
        self.check_script(script)
        stdin = None if self.stdin is None else HOLE
        self.inners.append(Inner(tuple(arguments), self.cwd, stdin, script, (), covered, self.nature != "runner"))

    def check_script(self, script: str) -> None:
        if not known(script):
            self.unknown("its script is computed")

    def unknown(self, why: str, kind: Literal["run", "read", "write"] = "run") -> None:
        self.ledger.unknown(" ".join(self.words), why, kind)

    def distrust(self, option: str) -> None:
        self.caveat = f"{shown(option)} changes what it runs"
        self.unknown(self.caveat)


def _possible_paths(word: str) -> Iterator[str]:
    """As in `x`, `-fx`, `--file=x`, `@x`, `file://x`, `id=a,src=x`, `x:/mounted` and `x::test`."""
    yield word[2:] * (word[1:2] != "-") if word.startswith("-") else word
    yield from (word.partition(mark)[2] for mark in ("=", "@", "file://"))
    if "," in word and "=" in word:
        yield from (field.partition("=")[2] for field in word.split(",", MAX_FIELDS))
    head, _, tail = word.partition(":")
    if tail.startswith(("/", ":")) and not tail.startswith("//"):
        yield head
