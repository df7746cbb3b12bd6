"""`Bash(git push *)` and `PowerShell(...)`: rules on commands, each read in two ways.

To allow, a rule must match the command word for word. To deny or ask, it need only mean the same: the program by any
path, options anywhere and in any order, and global options ahead of the subcommand.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

from msgspec import Struct

from capgraph.core.actions import HOLES, Action, Runs
from capgraph.core.rules import Rule, Verdict
from capgraph.core.text import composed
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.matcher import Advice, Entry, Key, Matcher, fixed_start, unusual_spelling, without_field
from capgraph.shell.values import MARKER, NAME, NUMBER, known, may_be_option, program_name, word_set

GAP = "\0"
"""Joins words. No word can hold it, so `npm "run x"` is not `npm run x`."""
SOME_OPTION = "-"
VALUED = word_set(
    "--grep --search --query --filter --message --title --name --label --env --environment --region --namespace"
    " --context --format"
)
"""These take a value in any program, so the word after one is neither a subcommand nor another option."""


class Operand(Struct, frozen=True):
    text: str
    option: str = ""
    """The option just before this word. The word may be that option's value rather than an operand."""
    attached: bool = False


class SortedWords:
    """A command's words, sorted into options and operands without knowing the program."""

    def __init__(self, words: Sequence[str]) -> None:
        words = [composed(word) for word in words]
        self.program = program_name(words[0])
        self.words = (self.program, *words[1:])
        self.options: set[str] = set()
        self.operands: list[Operand] = []
        self.trailing_options = False
        self.hides_options = False
        last, ended = "", False
        for word in words[1:]:
            if word == "--" and not ended:
                self.options.add(word)
                ended = not last  # after an option, it may be that option's value
            elif _is_option(word) and not ended:
                last = self._add_option(word)
                self.hides_options |= may_be_option(word)
            else:
                hides = may_be_option(word) and not ended and (last not in VALUED or HOLES in word)
                self.hides_options |= hides
                is_like_option = hides or word.startswith("+")  # as in `cargo +nightly`
                self.operands.append(Operand(word, last or (SOME_OPTION if is_like_option else "")))
                last = SOME_OPTION if hides else ""
        texts = [operand.text for operand in self.operands]
        respelt = (text[2:] if text.startswith("./") else f"./{text}" for text in texts)
        self.keys = [*" ".join(words[1:]).split(), *texts, *respelt]

    def has(self, option: str) -> bool:
        """Whether an option is given: as it stands, cut short, or letter by letter in any order."""
        spelt = (option, f"-{option}") if len(option.rstrip("*")) > 4 else (option,)  # Go takes one dash or two
        if not self.options.isdisjoint(spelt):
            return True
        if "*" in option:
            return any(wildcard_matches(each, given) for each in spelt for given in self.options)
        if option.startswith("--"):
            return any(len(given) > 3 and option.startswith(given) for given in self.options)
        letters = option[1:]
        return len(set(letters)) == len(letters) <= 4 and all(f"-{letter}" in self.options for letter in letters)

    def _add_option(self, word: str) -> str:
        """Gives the option if the next word may be its value."""
        self.trailing_options |= any(not operand.option for operand in self.operands)
        name, equals, value = word.partition("=")
        self.options.add(name)
        if not word.startswith("--"):
            letters = re.split(r"[^a-zA-Z0-9]", name[1:])[0]
            self.options.update(f"-{letter}" for letter in letters)
            if len(name) > 2:
                self.operands.append(Operand(word[2:], word[:2], attached=True))
        if value:
            self.operands.append(Operand(value, name, attached=True))
        return "" if equals else name


_sorted_words = lru_cache(maxsize=16)(SortedWords)
"""One decision looks a command up in several lists."""


class CommandMatcher(Matcher):
    """The argument of one command rule. It is split into words only when a call first needs them."""

    kind = "command"

    def __init__(self, tool: str, argument: str) -> None:
        super().__init__(tool, without_field(argument))
        self.is_exact = "*" not in self.pattern

    @cached_property
    def words(self) -> list[str]:
        text = composed(self.pattern.strip())
        text = text[:-2] + " *" if text.endswith(":*") else text
        return _split(text.lower() if self.tool == "PowerShell" else text, self.tool)

    @cached_property
    def program(self) -> str:
        """Empty when the first word holds a wildcard."""
        first = self.pattern.partition(" ")[0]
        if not first.isalnum():
            first = self.words[0] if self.words else ""
        return "" if "*" in first else program_name(first)

    @cached_property
    def key(self) -> str:
        """The last fixed operand. Every command that the rule matches holds it, and few others do."""
        return next((word for word in self.words[:0:-1] if _is_plain_operand(word)), "")

    @cached_property
    def fixed(self) -> int:
        """How many words come before the first wildcard."""
        return next((at for at, word in enumerate(self.words) if "*" in word), len(self.words))

    @cached_property
    def _texts(self) -> tuple[str, ...]:
        """`ls *` matches a bare `ls` too, when that `*` is the only one."""
        text = GAP.join(self.words)
        return (text, text[:-2]) if self.words[-1] == "*" and text.count("*") == 1 and len(text) > 1 else (text,)

    @cached_property
    def _meaning(self) -> SortedWords:
        return SortedWords(self.words)

    def matches(self, subject: Sequence[str]) -> bool:
        """Word for word, as an allow rule is read."""
        text = GAP.join(subject)
        return any(wildcard_matches(each, text) for each in self._texts)

    def catches(self, command: SortedWords) -> bool:
        """By meaning, as a deny or ask rule is read."""
        spaced = " ".join((self.program or self.words[0], *self.words[1:]))
        return wildcard_matches(spaced, " ".join(command.words)) or self._means(command, guessing=False)

    def might_catch(self, command: SortedWords) -> bool:
        """Whether the rule catches the command for some value of its computed words."""
        if self._means(command, guessing=True):
            return True
        head = MARKER.split(GAP.join(command.words).replace(NUMBER, "0"))
        if len(head) == 1 or self.is_exact or (self.program and self.fixed == len(self.words) - 1):
            return False
        wanted = GAP.join((self.program or self.words[0], *self.words[1:])).split("*")
        starts = head[0].startswith(wanted[0]) or wanted[0].startswith(head[0])
        ends = head[-1].endswith(wanted[-1]) or wanted[-1].endswith(head[-1])
        return starts and ends and not self._meaning.options

    def _means(self, command: SortedWords, *, guessing: bool) -> bool:
        meaning = self._meaning
        if not (self.program or wildcard_matches(self.words[0], command.program)):
            return False
        options = [word.partition("=")[0] for word in self.words[1:] if _is_option(word)]
        if not (guessing and command.hides_options) and not all(map(command.has, options)):
            return False
        wanted = [each for each in meaning.operands if not each.attached or f"{each.option}={each.text}" in self.words]
        is_open = self.words[-1].endswith("*")
        if self.is_exact and not options and (command.trailing_options or (command.options and not wanted)):
            return False
        readings = [(wanted, command.operands)]
        if bound := [each for each in wanted if any(_binds(each, given) for given in command.operands)]:
            others = [given for given in command.operands if not any(_binds(each, given) for each in bound)]
            readings.append(([each for each in wanted if each not in bound], others))
        return any(_in_order(some, given, is_open, guessing) for some, given in readings)

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        outer, inner = cls.of(wide.rule), cls.of(narrow.rule)
        if not (outer.words and inner.words):
            return not inner.words
        if inner._texts == outer._texts:
            return True
        literal = all(outer.matches([text]) for text in inner._texts)
        if wide.granting:
            return literal and not inner._grants_more_than_a_wildcard(workspace)
        if literal and narrow.granting:
            return True
        if "*" in "".join(outer.words)[:-1] or outer.is_exact:
            return False
        # An open-ended deny also catches by meaning: `rm -r *` catches whatever starts with `rm -fr`.
        if narrow.granting:
            return any(map(CommandRules([wide.rule]).catching, _runs_of(inner, workspace)))
        start = inner.words[: inner.fixed]
        return literal or (bool(start) and outer.program in ("", inner.program) and outer.catches(SortedWords(start)))

    def _grants_more_than_a_wildcard(self, workspace: Workspace) -> bool:
        """An exact rule allows a command with a risky option, and one with `X=1` that setting. No wildcard does."""
        if "=" in self.words[0] or not self.is_exact or self.tool != "Bash":
            return "=" in self.words[0] or self.is_exact
        return any(run.caveat or run.prefix for run in _runs_of(self, workspace))

    @classmethod
    def suggest(cls, action: Action, workspace: Workspace) -> list[str]:
        return list(filter(None, [suggest_command_rule(action)])) if isinstance(action, Runs) else []

    def syntax_error(self) -> Advice | None:
        if self.pattern.endswith("：*") and self.pattern[:-2].isascii():
            return "ends in a full-width colon", f"write {self.tool}({self.pattern[:-2]}:*)"
        return None

    def warnings(self, rule: Rule, verdict: Verdict) -> Iterator[Advice]:
        return unusual_spelling(rule, f"{self.tool}({self.pattern})")

    @classmethod
    def keys(cls, entry: Entry, workspace: Workspace) -> list[Key]:
        matcher = cls.of(entry.rule)
        return [fixed_start(matcher.tool, matcher.program, matcher.key)]

    @classmethod
    def probes(cls, entry: Entry, workspace: Workspace) -> list[Key]:
        matcher = cls.of(entry.rule)
        runs = _runs_of(matcher, workspace) if entry.granting else ()
        commands = filter(None, (matcher.words, *(run.argv for run in runs)))
        return [(matcher.tool, program_name(words[0]), word) for words in commands for word in words]


@lru_cache(maxsize=4096)
def _runs_of(matcher: CommandMatcher, workspace: Workspace) -> list[Runs]:
    """What the words ahead of a rule's first wildcard run: `timeout 5 rm *` runs rm too."""
    from capgraph.shell.analysis import analyse  # loading a policy must not load the shell's parser

    if matcher.tool != "Bash":
        return []
    command = matcher.pattern if matcher.is_exact else shlex.join(matcher.words[: matcher.fixed])
    return [action for action in analyse(command, cwd=workspace.root, workspace=workspace) if isinstance(action, Runs)]


_Parsed = tuple[Rule, CommandMatcher]


class CommandRules:
    """An index over the command rules of one list for one shell, by program and then by `CommandMatcher.key`."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_program: dict[str, list[_Parsed]] = {}
        self._by_key: dict[str, dict[str, list[_Parsed]]] = {}
        for rule in rules:
            matcher = CommandMatcher.of(rule)
            self._by_program.setdefault(matcher.program, []).append((rule, matcher))

    def allowing(self, run: Runs) -> Rule | None:
        """A command with a caveat needs a rule that spells out the cause: all of its words, or at least its prefix."""
        given = run.words or run.argv
        forms = _forms(run, given, run.plain, run.written, _other_path(given))
        if run.caveat is None or not run.prefix:
            for rule, matcher in self._matching(forms):
                if run.caveat is None or matcher.is_exact:
                    return rule
        if run.prefix:
            for rule, matcher in self._matching((*run.prefix, *words) for words in forms):
                if matcher.is_exact or (matcher.fixed > len(run.prefix) and not run.exact):
                    return rule
        return None

    def _may_apply(self, run: Runs) -> bool:
        """Whether any rule is on a program that some spelling of the command starts with. For most, none is."""
        programs = self._by_program
        if not programs or "" in programs:
            return bool(programs)
        for words in (run.words or run.argv, run.plain, run.written, run.prefix, *run.spellings):
            if words and program_name(words[0]) in programs:
                return True
        return False

    def catching(self, run: Runs) -> Rule | None:
        if not self._may_apply(run):
            return None
        words = run.words or run.argv
        literal = _forms(run, words, run.written, (*run.prefix, *words) if run.prefix else ())
        for rule, _ in self._matching(literal):
            return rule
        same_subcommand = not run.plain or run.plain[1:2] == run.written[1:2]
        for command in self._commands(run, run.written if same_subcommand else ()):
            for rule, matcher in self._candidates(command.program, command.keys):
                if matcher.catches(command):
                    return rule
        return None

    def might_catch(self, run: Runs) -> Rule | None:
        """A rule that catches the command for some value of its computed words."""
        if not run.words:
            return None
        for command in self._commands(run):
            for program in (command.program, ""):
                for parsed in self._keyed(program).values():
                    for rule, matcher in parsed:
                        if matcher.might_catch(command):
                            return rule
        return None

    def _matching(self, forms: Iterable[tuple[str, ...]]) -> Iterator[_Parsed]:
        """The rules that match one of these word for word."""
        for words in forms:
            for parsed in self._candidates(words[0], words):
                if parsed[1].matches(words):
                    yield parsed

    def _commands(self, run: Runs, written: tuple[str, ...] = ()) -> Iterator[SortedWords]:
        for words in _forms(run, run.plain or run.words or run.argv, written, *run.spellings):
            if "" in self._by_program or program_name(words[0]) in self._by_program:
                yield _sorted_words(words)

    def _candidates(self, program: str, words: Sequence[str]) -> list[_Parsed]:
        found: list[_Parsed] = []
        for name in (program_name(program), ""):
            if name in self._by_program and (keyed := self._keyed(name)):
                for word in dict.fromkeys((*words, "")):
                    found += keyed.get(word, ())
        return found

    def _keyed(self, program: str) -> dict[str, list[_Parsed]]:
        """A program's rules are split into words when it is first met, since one call meets few programs."""
        if program in self._by_program and program not in self._by_key:
            keyed: dict[str, list[_Parsed]] = {}
            for rule, matcher in self._by_program[program]:
                if matcher.words:
                    keyed.setdefault(matcher.key, []).append((rule, matcher))
            self._by_key[program] = keyed
        return self._by_key.get(program, {})


def suggest_command_rule(run: Runs) -> str | None:
    """The narrowest rule that is likely to serve again: a subcommand with any arguments, or else the exact command."""
    from capgraph.shell.breadth import stem_of  # loading a policy must not load the table of programs

    words = run.plain or run.words or run.argv
    prefix = run.prefix if run.caveat else ()
    stem = () if run.exact else stem_of(words)
    exact = ((*prefix, *words), "")
    for fixed, tail in [((*prefix, *stem), " *"), exact] if stem else [exact]:
        if all(known(word) and "*" not in word and word.isprintable() for word in fixed):
            argument = " ".join(map(_quoted, fixed)) + tail
            rule = Rule(f"{run.shell}({argument})", run.shell, argument)
            if not is_everything(rule) and CommandRules([rule]).allowing(run):
                return rule.text
    return None


def _quoted(word: str) -> str:
    return word if re.fullmatch(r"[\w@%+=:,./~^-]+", word) else "'" + word.replace("'", "'\"'\"'") + "'"


def is_everything(rule: Rule) -> bool:
    """Whether an allow rule with an argument lets any code run, as `Bash(python *)` does."""
    from capgraph.shell.breadth import runs_anything  # loading a policy must not load the table of programs

    pattern = CommandMatcher.of(rule)
    if pattern.is_exact or not pattern.words:
        return False
    fixed, open_word = pattern.words[: pattern.fixed], pattern.words[pattern.fixed]
    if not fixed:
        return len(pattern.words) == 1 and (not open_word.strip("*") or runs_anything([open_word.rstrip("*")]))
    return not open_word.strip("*") and runs_anything(fixed)


def _other_path(words: tuple[str, ...]) -> tuple[str, ...]:
    """`./bin/x` for `bin/x`, and the reverse. A name with no folder would be looked for on the PATH instead."""
    path = words[0].removeprefix("./")
    if "/" not in path or not path[0].isalnum():
        return ()
    return (f"./{path}" if path == words[0] else path, *words[1:])


def _forms(run: Runs, *forms: tuple[str, ...]) -> list[tuple[str, ...]]:
    if run.shell == "PowerShell":
        return [tuple(word.lower() for word in form) for form in forms if form]
    return [*filter(None, forms)]


def _binds(wanted: Operand, given: Operand) -> bool:
    """`-n prod` means the same wherever it stands."""
    return bool(wanted.option) and wanted.option == given.option and wanted.text == given.text


def _in_order(sought: list[Operand], operands: Sequence[Operand], is_open: bool, guessing: bool) -> bool:
    """Whether the operands start with the wanted ones, passing over any that may be the value of an option."""
    wanted, reached = [each.text for each in sought], {0}
    for operand in operands:
        reached |= {at + 1 for at in reached if wanted[at : at + 1] == ["*"]}
        if is_open and len(wanted) in reached:
            return True
        after = {at for at in reached if operand.option or wanted[at : at + 1] == ["*"]}
        if guessing and (HOLES in operand.text or operand.text == NAME) and reached:
            after.update(range(min(reached), len(wanted) + 1) if HOLES in operand.text else reached)
        for at in reached - {len(wanted)}:
            # In `--mode=deploy` or `--grep deploy` the word is surely no subcommand.
            is_value = operand.attached or operand.option in VALUED
            may_stand_here = not is_value or sought[at].option or "*" in "".join(wanted[: at + 1])
            if may_stand_here and _fits(wanted[at], operand.text, guessing):
                after.add(at + 1)
        reached = after
    return any(all(word == "*" for word in wanted[at:]) for at in reached)


def _fits(wanted: str, word: str, guessing: bool) -> bool:
    if wildcard_matches(wanted, word) or wildcard_matches(wanted.removeprefix("./"), word.removeprefix("./")):
        return True
    if not guessing or known(word):
        return False
    if known(word.replace(NUMBER, "")):
        return wildcard_matches(word.replace(NUMBER, "*"), wanted) and any(map(str.isdigit, wanted))
    head, fixed = MARKER.split(word)[0], wanted.partition("*")[0]
    return wildcard_matches(MARKER.sub("*", word), wanted) or (
        "*" in wanted and head[: len(fixed)] == fixed[: len(head)]
    )


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] == "-"


def _is_plain_operand(word: str) -> bool:
    return "*" not in word and not word.startswith("-")


def _split(argument: str, shell: str) -> list[str]:
    """A rule's words. A quote that is never closed, as in `git commit -m ' *`, is dropped."""
    if not any(char in argument for char in "'\"\\"):
        return argument.split()
    escape = r"\\(.)" if shell == "Bash" else r"`(.)"
    piece = rf"""'([^']*)'|"([^"]*)"|{escape}|['"]"""
    words = re.findall(rf"""(?:'[^']*'|"[^"]*"|{escape.replace("(.)", ".")}|\S)+""", argument)

    def unquoted(found: re.Match[str]) -> str:
        if found[2] and shell == "Bash":
            return re.sub(r"\\([\\$`])", r"\1", found[2])
        return found[1] or found[2] or found[3] or ""

    return [re.sub(piece, unquoted, word) for word in words if word not in ("'", '"')]
