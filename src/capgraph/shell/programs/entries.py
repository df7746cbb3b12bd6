"""What is known about a program: one entry of the built-in table, or of the user's `[programs.NAME]`."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct

from capgraph.shell.programs.table import CUSTOMARY, TABLE
from capgraph.shell.words import program_name, word_set

OPERAND_ROLES = ("text", "path", "list", "read", "tree", "write", "output", "edit", "remove", "command", "script")
VALUE_ROLES = (
    "text", "harmless", "read", "write", "output", "folder", "script", "command", "listing", "only", "skip", "prune",
)  # fmt: skip
EFFECTS = ("instead", "recursive", "follow", "in_place", "fixes", "dry", "risky", "informs")
OPTION_KEYS = (*VALUE_ROLES, *EFFECTS, "switches", "attached")


class Program(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """One program or subcommand. Each key that lists options is a string of them, separated by blanks.

    An entry in `[programs]` adds its options to those of a built-in one. A program of the nature `other` also gets the
    customary meanings of `--output`, `--exclude`, `--fix` and a few more, unless its entry lists them.

    The role of an operand is `text`, `path` (may be read), `list` (only names show), `read`, `tree` (read with all
    below it), `write`, `output` (may be written), `edit`, `remove`, `command` (this word and the rest) or `script`.
    """

    # `edits` changes only the files that it names. A `runner` needs a rule of its own, and a `wrapper` does not.
    nature: Literal["reads", "edits", "other", "wrapper", "runner"] = "other"
    operands: str = "path*"  # a role for each, of which one may end in `*`
    implied: str = ""  # the operand that it takes when given none, such as `.`
    strict: bool = False  # an option that is not listed makes its nature `other`
    tasks: bool = False  # each operand is a task that runs, as in `mvn clean deploy`
    files: str = ""  # globs for the files that it rewrites when given a folder
    like: str = ""  # another program, whose entry this one starts from
    commands: dict[str, "Program"] = {}  # an entry for each subcommand
    aliases: dict[str, str] = {}  # other names for subcommands
    # Options that take a value, by what the value is.
    text: str = ""  # plain text
    harmless: str = ""  # any value, which an allow rule skips. The option may be a word: `yarn workspace web test`
    read: str = ""  # a file that is read
    write: str = ""  # a file that is written
    output: str = ""  # a file that may be written: it can deny a call, and needs no allow rule
    folder: str = ""  # a folder to work in
    script: str = ""  # shell code
    command: str = ""  # a command, made of the remaining words
    listing: str = ""  # a file that names more files
    only: str = ""  # a glob for the files that are read
    skip: str = ""  # a glob for the files that are passed over
    prune: str = ""  # a glob for the folders that are not entered
    # Options by what they do. They take no value unless they are listed above too.
    instead: str = ""  # stands in for the first operand, as `grep -e` does
    recursive: str = ""  # descends into folders
    follow: str = ""  # follows links
    in_place: str = ""  # writes the files that it reads
    fixes: str = ""  # may write its operands: that can deny a call, and needs no allow rule
    dry: str = ""  # keeps the program from rewriting its operands
    risky: str = ""  # changes what runs
    informs: str = ""  # given alone, only prints something, as `--version` does
    switches: str = ""  # is harmless
    attached: str = ""  # takes a value only in the same word
    synonyms: str = ""  # groups of names for one option: `-f=--force -r=-R=--recursive -D=--delete+--force`

    @cached_property
    def options(self) -> dict[str, frozenset[str]]:
        """Each option, and the keys that list it."""
        options: dict[str, frozenset[str]] = {}
        for key in OPTION_KEYS:
            for option in getattr(self, key).split():
                options[option] = options.get(option, frozenset()) | {key}
        return {**_CUSTOMARY, **options} if self.nature == "other" else options

    def has_command(self, word: str) -> bool:
        return self.aliases.get(word, word) in self.commands

    def takes_value(self, option: str) -> bool:
        return not self.options.get(option, frozenset()).isdisjoint(VALUE_ROLES)

    @cached_property
    def alias_pairs(self) -> dict[str, list[tuple[list[str], list[str]]]]:
        """Each alias paired with its subcommand, both ways round, filed by the first word."""
        alias_pairs: dict[str, list[tuple[list[str], list[str]]]] = {}
        for pair in self.aliases.items():
            for given, other in (pair, pair[::-1]):
                alias_pairs.setdefault(given.partition(" ")[0], []).append((given.split(), other.split()))
        return alias_pairs


_CUSTOMARY = {option: frozenset({key}) for key, options in CUSTOMARY.items() for option in options.split()}
UNFAMILIAR = Program(output="-o")
_built: dict[str, Program] = {}


class ProgramTable:
    """The built-in table, with the user's entries added. Entries are built on first use, as a command needs few."""

    def __init__(self, custom: Mapping[str, Any] = {}) -> None:
        self._custom = custom
        self._built = {} if custom else _built

    def family(self, name: str) -> str:
        """The name under which the table knows a program: `python` for `python3.12`, `grep` for `egrep`."""
        if name not in self._custom and name not in TABLE:
            name = name.rstrip("0123456789.")
        like = {**TABLE.get(name, {}), **self._entry(name)}.get("like")
        return like or name

    def get(self, name: str) -> Program:
        if name not in self._built:
            family = self.family(name)
            names = dict.fromkeys((family, name))
            entries = [entry for each in names for entry in (TABLE.get(each), self._entry(each)) if entry]
            if not entries:
                return UNFAMILIAR
            self._built[name] = msgspec.convert(_combined(entries), Program)
        return self._built[name]

    def _entry(self, name: str) -> Mapping[str, Any]:
        """The user's entry. A faulty one is ignored here, and reported when the configuration is loaded."""
        entry = self._custom.get(name)
        return entry if entry and not _problem(entry, self._custom) else {}


def check_programs(raw: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each faulty `[programs.NAME]` table's name, and what is wrong with it."""
    problems = {
        name: _problem(entry, raw) if name == program_name(name) else f"name it `{program_name(name)}`"
        for name, entry in raw.items()
    }
    return [(name, problem) for name, problem in problems.items() if problem]


def _problem(entry: Any, custom: Mapping[str, Any]) -> str | None:
    try:
        program = msgspec.convert(entry, Program)
    except msgspec.ValidationError as error:
        known_keys = f"; the keys are {', '.join(Program.__struct_fields__)}" if "unknown field" in str(error) else ""
        return f"{error}{known_keys}"
    if program.like and (program.like not in TABLE or "like" in TABLE[program.like]) and program.like not in custom:
        return f"`like` names `{program.like}`, which has no entry of its own"
    return _misuse(program)


def _misuse(program: Program) -> str | None:
    for role in program.operands.split():
        if role.removesuffix("*") not in OPERAND_ROLES:
            return f"`{role}` is no operand role; the roles are {', '.join(OPERAND_ROLES)}"
    if program.operands.count("*") > 1:
        return "only one operand role may end in `*`"
    for option, keys in program.options.items():
        is_passed_over = keys <= {"harmless", "switches"}  # such an option may be a word, as in `gcloud beta`
        if not re.fullmatch(r"[^=]+" if is_passed_over else r"[-+][^=]+", option):
            return f"`{option}` is no option; write each as `-o` or `--output`, separated by blanks"
    return next(filter(None, map(_misuse, program.commands.values())), None)


def _combined(entries: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Later entries add to lists of options and to subcommands, and replace the rest."""
    combined: dict[str, Any] = {}
    for entry in entries:
        for key, value in entry.items():
            old = combined.get(key)
            if old and key == "commands":
                value = {name: _combined([old.get(name, {}), value.get(name, {})]) for name in {**old, **value}}
            elif old and key == "aliases":
                value = {**old, **value}
            elif old and key in (*OPTION_KEYS, "synonyms"):
                value = f"{old} {value}"
            combined[key] = value
    return combined


# How much a command's first words say about it, for suggesting and linting rules

INTERPRETERS = word_set("""
    python pypy ipython node nodejs deno bun tsx ts-node ruby irb perl php lua luajit rscript julia osascript awk gawk
    mawk tclsh expect pwsh powershell cmd eval exec source . command builtin trap ssh iex invoke-expression
    start-process invoke-command java jshell kotlin scala groovy elixir racket guile runghc swift
""")
"""Programs that run any code that their arguments give, besides the table's wrappers and runners."""
CODE_OPTIONS = word_set("-c -e -E -m -p -r -lc --eval --print -command eval run exec")
DESTRUCTIVE = word_set("""
    rm rmdir dd shred chmod chown kill pkill killall curl wget scp rsync mv remove-item psql mysql mariadb sqlite3
    mongosh redis-cli
""")


def stem_of(words: Sequence[str]) -> Sequence[str]:
    """The leading words that name a command, such as `git commit`. Empty if a rule should spell out every word."""
    name = program_name(words[0])
    if name in DESTRUCTIVE or name.rstrip("0123456789.") in INTERPRETERS:
        return words[:3] if words[1:2] == ("-m",) and len(words) > 2 and words[2].isidentifier() else ()
    verbs = list(takewhile(_is_verb, words[1:]))
    program, count = ProgramTable().get(name), 0
    while count < len(verbs) and verbs[count] in program.commands:
        program, count = program.commands[verbs[count]], count + 1
    if program.nature in ("runner", "wrapper"):
        inner = stem_of(words[count + 1 :]) if count < len(verbs) else ()
        return words[: count + 1 + len(inner)] if inner else ()
    if count and not program.commands:
        if verbs[count - 1] == "run" and count < len(verbs):  # `npm run` says too little without the script's name
            count += 1
    elif program.nature == "other":  # no subcommand is known, so assume up to two
        count = min(len(verbs), 2)
    if not count:  # the bare name would cover every subcommand or task
        has_verbs = program.commands or program.tasks or (program is UNFAMILIAR and any(map(_is_verb, words[1:])))
        return () if has_verbs else words[:1]
    runs_the_rest = "exec" in verbs[:count] or verbs[count - 1] == "run"
    return () if runs_the_rest else words[: count + 1]


def _is_verb(word: str) -> bool:
    return re.fullmatch(r"[a-z][a-z0-9:_-]*", word) is not None


def runs_anything(words: Sequence[str]) -> bool:
    """Whether any code could follow these words, as it could `python -c` or `sudo`."""
    words = [word for word in words if not re.match(r"\w+=", word)] or ["env"]
    name, rest = program_name(words[0]), words[1:]
    programs = ProgramTable()
    if name.rstrip("0123456789.") in INTERPRETERS or programs.family(name) == "bash":
        return all(word in CODE_OPTIONS or re.fullmatch("-[a-zA-Z]{1,2}", word) for word in rest) and "-n" not in rest
    program = programs.get(name)
    while rest and rest[0] in program.commands:
        program, rest = program.commands[rest[0]], rest[1:]
    if program.nature not in ("wrapper", "runner"):
        return False
    inner = [word for word in rest if not re.match(r"-|\d", word)]
    return runs_anything(inner) if inner else True
