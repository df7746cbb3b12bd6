"""One run of a program: what its arguments say that it reads, writes and starts, and the resulting actions."""

from collections.abc import Callable, Iterator, Sequence
from posixpath import dirname, join
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import HOLE, Filter, Reads, ReadsVariable, Runs, Writes
from capgraph.shell.ledger import Ledger
from capgraph.shell.programs.entries import UNFAMILIAR, ProgramTable
from capgraph.shell.programs.network import network_use
from capgraph.shell.programs.options import Arguments
from capgraph.shell.state import ShellContext
from capgraph.shell.words import NAME, Listed, known, program_name, shown

MAX_FIELDS = 16
SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/sbin", "/usr/sbin", "/usr/local/bin", "/opt/homebrew/bin")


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


class Invocation:
    """Gathers what the program reads, writes and starts, for `record` to enter in the ledger."""

    def __init__(
        self, words: Sequence[str], cwd: str | None, context: ShellContext, ledger: Ledger, programs: ProgramTable
    ):
        self.words = tuple(words)
        self.cwd = cwd
        self.context = context
        self.stdin = context.stdin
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

    def arguments(self, *, ordered: bool = False) -> Arguments:
        return Arguments(self.program, self.words[1:], ordered=ordered)

    def read(self, word: str, *, recursive: bool = False, filter: Filter | None = None) -> None:
        if word != "-":
            self.touches.append(Touch(Reads(word, recursive, filter=filter if recursive else None), self.cwd))

    def look(self, word: str) -> None:
        """Only the path's name and size are shown, which counts as reading the folder that holds it."""
        for path in [tree.root for tree in word.trees] if isinstance(word, Listed) else [word]:
            if known(path):
                self.read(path if self.ledger.is_folder(path, self.cwd) else dirname(path) or ".")

    def list_below(self, word: str, narrowing: Filter | None = None) -> None:
        """The names of everything below a folder are shown."""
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

    def write(self, word: str, *, incidental: bool = False, **how: Any) -> None:
        """`how` sets the fields of `Writes`."""
        self.touches.append(Touch(Writes(word, **how), self.cwd, incidental or self.nature == "reads"))

    def enter(self, word: str) -> None:
        """The program changes to this folder, as under `git -C`."""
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

    def mark_risky(self, option: str) -> None:
        """The option changes what runs, so only a rule that spells out the whole command allows it."""
        self.caveat = f"{shown(option)} changes what it runs"
        self.unknown(self.caveat)

    def record(self, settings: Sequence[str], written: tuple[str, ...] = ()) -> Runs:
        """Enter all that was gathered in the ledger. Returns the command whose allow rule covers this run.

        `settings` are the variables in force that may change what runs, and `written` the words before expansion.
        """
        folder, slash, name = self.words[0].rpartition("/")
        # A program outside the system's folders may be anything, so its name can deny it but never allow it.
        genuine = (not slash or folder in SYSTEM_FOLDERS) and name == self.name
        if not genuine:
            self.nature, self.output = "other", HOLE
        if slash and not genuine:
            self.guess(self.words[0])
        run = self._as_action(settings, written, (name if genuine else self.words[0], *self.plain))
        self.ledger.add(run)
        self.ledger.may_have_removed |= self.nature not in ("reads", "wrapper", "edits")
        responsible = self.context.cover or run
        for touch in self.touches:
            self.ledger.touch(touch.access if touch.incidental else replace(touch.access, by=responsible), touch.cwd)
        for variable in self.variables:
            self.ledger.add(ReadsVariable(variable, responsible))
        for path, target in self.links:
            self.ledger.link(path, target)
        return responsible

    def _as_action(self, settings: Sequence[str], written: tuple[str, ...], plain: tuple[str, ...]) -> Runs:
        words, argv = _matchable(self.words), tuple(map(shown, self.words))
        plain = _matchable(plain)
        spellings = list(self.spellings)
        if self.name != self.family and self.name.rstrip("0123456789.") == self.family:  # as `pip3` is
            spellings.append((self.family, *plain[1:]))
        if self.name.endswith(".__main__"):  # under `python -m`
            spellings.append((self.name.removesuffix(".__main__"), *plain[1:]))
        host, dash, subcommand = self.name.partition("-")
        if dash and self.programs.get(host).commands:  # as `git-push` and `docker-compose` are
            spellings.append((host, subcommand, *words[1:]))
        uses_network, hosts = network_use(self.family, plain[1:], self.nature)
        run = Runs(
            argv,
            uses_network=uses_network,
            hosts=hosts,
            wrapper=self.nature == "wrapper" or self.context.cover is not None,
            words=words if words != argv else (),
            plain=plain if plain != words else (),
            spellings=tuple(map(_matchable, spellings)),
            written=written if written != words else (),
            prefix=(*(setting for setting in settings if setting not in self.context.prefix), *self.context.prefix),
        )
        if self.context.cover:
            return run
        if self.caveat or (settings and self._is_steered_by(settings)):
            caveat = self.caveat or f"{settings[0].partition('=')[0]} may change what it runs"
            return replace(run, caveat=caveat, exact=self.caveat is not None, wrapper=False)
        return replace(run, nature=self.nature) if self.nature == "reads" or self.nature == "edits" else run

    def _is_steered_by(self, settings: Sequence[str]) -> bool:
        """Plain readers and editors ignore steering variables. `npm --version` only reads, but is still node."""
        if self.nature in ("other", "runner"):
            return True
        if self.family == "git":
            return any(setting.startswith("GIT_") for setting in settings)
        return self.program is not UNFAMILIAR and self.program.nature in ("other", "runner")


Readers = dict[str, Callable[[Invocation], object]]
"""Functions that read a program's words, by the name of the program's family."""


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


def _matchable(words: Sequence[str]) -> tuple[str, ...]:
    """Plain strings, in which a listed path is marked as being no option."""
    return tuple(word if type(word) is str else NAME if isinstance(word, Listed) else str(word) for word in words)
