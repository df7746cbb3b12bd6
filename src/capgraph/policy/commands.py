"""Rules on commands, such as `Bash(git push *)`, read in two ways.

To allow, a rule must match the command word for word. To deny or ask, it need only mean the same: the program by any
path, options anywhere and in any order, and global options ahead of the subcommand.
"""

from collections.abc import Iterable, Iterator

from capgraph.core.actions import Runs
from capgraph.core.rules import Rule
from capgraph.policy.command_patterns import Command, Pattern, program_of
from capgraph.shell.programs import program_name


class CommandRules:
    """The argument rules of one list for one shell, filed by program and by the first fixed word after it."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._filed: dict[str, list[Rule]] = {}
        self._shelves: dict[str, dict[str, list[Pattern]]] = {}
        for rule in rules:
            self._filed.setdefault(program_of(rule), []).append(rule)

    def allowing(self, run: Runs) -> Rule | None:
        """A command with a caveat needs a rule that spells out the cause: all of its words, or at least its prefix."""
        given = run.words or run.argv
        forms = _forms(run, given, run.plain, run.written, _other_path(given))
        if run.caveat is None or not run.prefix:
            for pattern in self._matching(forms):
                if run.caveat is None or pattern.is_exact:
                    return pattern.rule
        if run.prefix:
            for pattern in self._matching((*run.prefix, *words) for words in forms):
                if pattern.is_exact or (pattern.fixed > len(run.prefix) and not run.exact):
                    return pattern.rule
        return None

    def catching(self, run: Runs) -> Rule | None:
        if not self._filed:
            return None
        words = run.words or run.argv
        literal = _forms(run, words, run.written, (*run.prefix, *words) if run.prefix else ())
        for pattern in self._matching(literal):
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

    def _matching(self, forms: Iterable[tuple[str, ...]]) -> Iterator[Pattern]:
        """The rules that match one of these word for word."""
        return (pattern for words in forms for pattern in self._candidates(words[0], words) if pattern.matches(words))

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


def _other_path(words: tuple[str, ...]) -> tuple[str, ...]:
    """`./bin/x` for `bin/x`, and the reverse. A name with no folder would be looked for on the PATH instead."""
    path = words[0].removeprefix("./")
    if "/" not in path or not path[0].isalnum():
        return ()
    return (f"./{path}" if path == words[0] else path, *words[1:])


def _forms(run: Runs, *forms: tuple[str, ...]) -> list[tuple[str, ...]]:
    if run.shell == "PowerShell":
        return [tuple(word.lower() for word in form) for form in forms if form]
    return [form for form in forms if form]
