"""Rules on commands, such as `Bash(git push *)`, read in two ways.

To allow, a rule must match the command word for word. To deny or ask, it need only mean the same: the program by any
path, options anywhere and in any order, and global options ahead of the subcommand.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from capgraph.core.actions import Runs
from capgraph.core.rules import Rule
from capgraph.policy.command_patterns import Command, Pattern, program_of
from capgraph.shell.programs import Programs, program_name
from capgraph.shell.values import known, word_set

INTERPRETERS = word_set("""
    python pypy ipython node nodejs deno bun tsx ts-node ruby irb perl php lua luajit rscript julia osascript awk gawk
    mawk tclsh expect pwsh powershell cmd eval exec source . command builtin trap ssh iex invoke-expression
    start-process invoke-command
""")
"""With the table's wrappers and runners, these run whatever their arguments say."""
CODE_OPTIONS = word_set("-c -e -E -m -p -r -lc --eval --print -command eval run exec")
DESTRUCTIVE = word_set("rm rmdir dd shred chmod chown kill pkill killall curl wget scp rsync mv remove-item")


class CommandRules:
    """The argument rules of one list for one shell, filed by program and by the first fixed word after it."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._filed: dict[str, list[Rule]] = {}
        self._shelves: dict[str, dict[str, list[Pattern]]] = {}
        for rule in rules:
            self._filed.setdefault(program_of(rule), []).append(rule)

    def allowing(self, run: Runs) -> Rule | None:
        forms = _forms(run, run.words or run.argv, run.plain, run.written)
        for words in forms if run.caveat is None or not run.prefix else ():
            for pattern in self._candidates(words[0], words):
                if pattern.matches(words) and (run.caveat is None or pattern.is_exact):
                    return pattern.rule
        for words in forms if run.prefix else ():
            words = (*run.prefix, *words)
            for pattern in self._candidates(words[0], words):
                spelt_out = pattern.is_exact or (pattern.fixed > len(run.prefix) and not run.exact)
                if spelt_out and pattern.matches(words):
                    return pattern.rule
        return None

    def catching(self, run: Runs) -> Rule | None:
        if not self._filed:
            return None
        words = run.words or run.argv
        literal = _forms(run, words, run.written, (*run.prefix, *words) if run.prefix else ())
        for form in literal:
            for pattern in self._candidates(form[0], form):
                if pattern.matches(form):
                    return pattern.rule
        same_subcommand = not run.plain or run.plain[1:2] == run.written[1:2]
        for command in self._commands(run, run.written if same_subcommand else ()):
            for pattern in self._candidates(command.program, command.keys):
                if pattern.catches(command):
                    return pattern.rule
        return None

    def might_catch(self, run: Runs) -> Rule | None:
        """A rule that catches the command for some value of its computed words."""
        for command in self._commands(run) if run.words else ():
            for program in (command.program, ""):
                for patterns in self._shelf(program).values():
                    for pattern in patterns:
                        if pattern.might_catch(command):
                            return pattern.rule
        return None

    def _commands(self, run: Runs, written: tuple[str, ...] = ()) -> Iterator[Command]:
        for words in _forms(run, run.plain or run.words or run.argv, written, *run.spellings):
            if "" in self._filed or program_name(words[0]) in self._filed:
                yield Command(words)

    def _candidates(self, program: str, words: Iterable[str]) -> Iterator[Pattern]:
        for shelf in filter(None, (self._shelf(program_name(program)), self._shelf(""))):
            for word in dict.fromkeys((*words, "")):
                yield from shelf.get(word, ())

    def _shelf(self, program: str) -> dict[str, list[Pattern]]:
        """A program's rules are read when it is first met, since one call meets few."""
        if program in self._filed and program not in self._shelves:
            shelf: dict[str, list[Pattern]] = {}
            for pattern in (pattern for pattern in map(Pattern, self._filed[program]) if pattern.words):
                shelf.setdefault(pattern.key, []).append(pattern)
            self._shelves[program] = shelf
        return self._shelves.get(program, {})


def _forms(run: Runs, *forms: tuple[str, ...]) -> list[tuple[str, ...]]:
    if run.shell == "PowerShell":
        return [tuple(word.lower() for word in form) for form in forms if form]
    return [form for form in forms if form]


def suggest_command_rule(run: Runs) -> str | None:
    """The narrowest rule that is likely to serve again: a subcommand with any arguments, or else the exact command."""
    words = run.plain or run.words or run.argv
    prefix = run.prefix if run.caveat else ()
    stem = () if run.exact else _stem(words)
    for fixed, tail in (((*prefix, *stem) if stem else (), " *"), ((*prefix, *words), "")):
        if fixed and all(known(word) and "*" not in word and word.isprintable() for word in fixed):
            argument = " ".join(map(_quoted, fixed)) + tail
            rule = Rule(f"{run.shell}({argument})", run.shell, argument)
            if not is_everything(rule) and CommandRules([rule]).allowing(run):
                return rule.text
    return None


def _stem(words: Sequence[str]) -> Sequence[str]:
    """The words that say what the command is, as against what it is applied to. None, if any more is too much."""
    name = program_name(words[0])
    if name in DESTRUCTIVE or name.rstrip("0123456789.") in INTERPRETERS:
        return words[:3] if words[1:2] == ("-m",) and len(words) > 2 and words[2].isidentifier() else ()
    verbs = list(takewhile(re.compile(r"[a-z][a-z0-9:_-]*").fullmatch, words[1:]))
    program, count = Programs({}).get(name), 0
    while count < len(verbs) and verbs[count] in program.commands:
        program, count = program.commands[verbs[count]], count + 1
    if program.nature in ("runner", "wrapper"):
        inner = _stem(words[count + 1 :]) if count < len(verbs) else ()
        return words[: count + 1 + len(inner)] if inner else ()
    if count and not program.commands:
        count += verbs[count - 1] == "run" and count < len(verbs)
    elif program.nature == "other":  # with nothing to go by, take up to two words for subcommands
        count = min(len(verbs), 2)
    return words[: count + 1] if count or not program.commands else ()


def _quoted(word: str) -> str:
    return word if re.fullmatch(r"[\w@%+=:,./~^-]+", word) else "'" + word.replace("'", "'\"'\"'") + "'"


def is_everything(rule: Rule) -> bool:
    """Whether an allow rule with an argument lets any code run, as `Bash(python *)` does."""
    pattern = Pattern(rule)
    if pattern.is_exact or not pattern.words:
        return False
    fixed, open_word = pattern.words[: pattern.fixed], pattern.words[pattern.fixed]
    if not fixed:
        return len(pattern.words) == 1 and (not open_word.strip("*") or _runs_anything([open_word.rstrip("*")]))
    return not open_word.strip("*") and _runs_anything(fixed)


def _runs_anything(words: Sequence[str]) -> bool:
    words = [word for word in words if not re.match(r"\w+=", word)] or ["env"]
    name, rest = program_name(words[0]), words[1:]
    programs = Programs({})
    if name in INTERPRETERS or name.rstrip("0123456789.") in INTERPRETERS or programs.family(name) == "bash":
        return all(word in CODE_OPTIONS or re.fullmatch("-[a-zA-Z]{1,2}", word) for word in rest) and "-n" not in rest
    program = programs.get(name)
    while rest and rest[0] in program.commands:
        program, rest = program.commands[rest[0]], rest[1:]
    if program.nature not in ("wrapper", "runner"):
        return False
    inner = [word for word in rest if not re.match(r"-|\d", word)]
    return _runs_anything(inner) if inner else True
