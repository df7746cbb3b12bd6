"""`Bash(git push *)` and `PowerShell(...)`: rules on commands, each read in two ways.

To allow, a rule must match the command word for word. To deny or ask, it need only mean the same: the program by any
path, options anywhere and in any order, and global options ahead of the subcommand.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, takewhile

from msgspec import Struct

from capgraph.core.actions import HOLES, Action, Runs
from capgraph.core.rules import Rule, Verdict
from capgraph.core.text import composed
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.matcher import Advice, Entry, Key, Matcher, fixed_start, unusual_spelling, without_field
from capgraph.shell.programs.entries import runs_anything, stem_of
from capgraph.shell.words import MARKER, NAME, NUMBER, Argv, known, may_be_option, program_name, word_set

_GAP = "\0"
"""Joins words for matching. No word can hold it, so `npm "run x"` is not `npm run x`."""
_SOME_OPTION = "-"
"""Stands for an option whose name is not known."""
_VALUED = word_set(
    "--grep --search --query --filter --message --title --name --label --env --environment --region --namespace"
    " --context --format"
)
"""These options take a value in any program, so the next word is neither a subcommand nor another option."""


class CommandMatcher(Matcher):
    kind = "command"

    def __init__(self, tool: str, argument: str) -> None:
        super().__init__(tool, without_field(argument))
        text = composed(self.pattern.strip())
        text = text[:-2] + " *" if text.endswith(":*") else text
        self.words = _split(text.lower() if tool == "PowerShell" else text, tool)
        self.is_exact = "*" not in text
        self.program = program_name(self.words[0]) if self.words and "*" not in self.words[0] else ""
        """Empty when the first word holds a wildcard."""

    @cached_property
    def fixed(self) -> list[str]:
        """The words before the first wildcard."""
        return list(takewhile(lambda word: "*" not in word, self.words))

    @cached_property
    def _texts(self) -> tuple[str, ...]:
        """The patterns to match word for word. `ls *` matches a bare `ls` too, when that `*` is the only one."""
        text = _GAP.join(self.words)
        return (text, text[:-2]) if self.words[-1] == "*" and text.count("*") == 1 and len(text) > 1 else (text,)

    @cached_property
    def _parts(self) -> "CommandParts":
        return CommandParts(self.words)

    def matches(self, subject: Sequence[str]) -> bool:
        """Word for word, as an allow rule is read."""
        text = _GAP.join(subject)
        return any(wildcard_matches(each, text) for each in self._texts)

    def catches(self, command: "CommandParts") -> bool:
        """By meaning, as a deny or ask rule is read."""
        spaced = " ".join((self.program or self.words[0], *self.words[1:]))
        return wildcard_matches(spaced, " ".join(command.words)) or self._means(command, guessing=False)

    def might_catch(self, command: "CommandParts") -> bool:
        """Whether the rule catches the command for some value of its computed words."""
        if self._means(command, guessing=True):
            return True
        # A wildcard in the middle of the rule could line up with any computed part, so compare only the two ends.
        given = MARKER.split(_GAP.join(command.words).replace(NUMBER, "0"))
        if len(given) == 1 or self.is_exact or (self.program and len(self.fixed) == len(self.words) - 1):
            return False
        wanted = _GAP.join((self.program or self.words[0], *self.words[1:])).split("*")
        starts = given[0].startswith(wanted[0]) or wanted[0].startswith(given[0])
        ends = given[-1].endswith(wanted[-1]) or wanted[-1].endswith(given[-1])
        return starts and ends and not self._parts.options

    def _means(self, command: "CommandParts", *, guessing: bool) -> bool:
        """Whether the command has all of the rule's options, and the rule's operands in order."""
        if not (self.program or wildcard_matches(self.words[0], command.program)):
            return False
        options = [word.partition("=")[0] for word in self.words[1:] if _is_option(word)]
        if not (guessing and command.hides_options) and not all(map(command.has, options)):
            return False
        operands = self._parts.operands
        wanted = [each for each in operands if not each.attached or f"{each.option}={each.text}" in self.words]
        if self.is_exact and not options and (command.trailing_options or (command.options and not wanted)):
            return False
        readings = [(wanted, command.operands)]
        # `-n prod` means the same wherever it stands, so also try without the values that both sides give an option.
        values = {each.as_value for each in wanted if each.option} & {each.as_value for each in command.operands}
        if values:
            others = [each for each in command.operands if each.as_value not in values]
            readings.append(([each for each in wanted if each.as_value not in values], others))
        is_open = self.words[-1].endswith("*")
        return any(_in_order(sought, given, is_open, guessing) for sought, given in readings)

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
        may_catch = bool(inner.fixed) and outer.program in ("", inner.program)
        return literal or (may_catch and outer.catches(CommandParts(inner.fixed)))

    def _grants_more_than_a_wildcard(self, workspace: Workspace) -> bool:
        """No wildcard allows a risky option or a setting such as `X=1`. A rule that spells it out does."""
        if "=" in self.words[0]:
            return True
        runs = _runs_of(self, workspace) if self.is_exact else ()
        return self.is_exact and (self.tool != "Bash" or any(run.caveat or run.prefix for run in runs))

    @classmethod
    def suggest(cls, action: Action, workspace: Workspace) -> list[str]:
        rule = suggest_command_rule(action) if isinstance(action, Runs) else None
        return [rule] if rule else []

    def syntax_error(self) -> Advice | None:
        if self.pattern.endswith("：*") and self.pattern[:-2].isascii():
            return "ends in a full-width colon", f"write {self.tool}({self.pattern[:-2]}:*)"
        return None

    def warnings(self, rule: Rule, verdict: Verdict) -> Iterable[Advice]:
        return unusual_spelling(rule, f"{self.tool}({self.pattern})")

    @property
    def key(self) -> str:
        """The last operand with no wildcard. Every matching command holds that word, so it indexes the rule."""
        for word in self.words[:0:-1]:
            if "*" not in word and not word.startswith("-"):
                return word
        return ""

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


def _split(argument: str, shell: str) -> list[str]:
    """A rule's words. A quote that is never closed, as in `git commit -m ' *`, is dropped."""
    if "'" not in argument and '"' not in argument and "\\" not in argument:
        return argument.split()
    escape = r"\\" if shell == "Bash" else "`"
    words = re.findall(rf"""(?:'[^']*'|"[^"]*"|{escape}.|\S)+""", argument)
    piece = rf"""'([^']*)'|"([^"]*)"|{escape}(.)|['"]"""

    def unquoted(found: re.Match[str]) -> str:
        if found[2] and shell == "Bash":
            return re.sub(r"\\([\\$`])", r"\1", found[2])
        return found[1] or found[2] or found[3] or ""

    return [re.sub(piece, unquoted, word) for word in words if word not in ("'", '"')]


@lru_cache(maxsize=4096)
def _runs_of(matcher: CommandMatcher, workspace: Workspace) -> list[Runs]:
    """The commands that a rule's words run, up to its first wildcard: `timeout 5 rm *` runs rm too."""
    # Only `lint` and `diff` compare rules, and loading a policy should not cost the whole shell interpreter.
    from capgraph.shell.analysis import analyse

    if matcher.tool != "Bash":
        return []
    command = matcher.pattern if matcher.is_exact else shlex.join(matcher.fixed)
    return [action for action in analyse(command, cwd=workspace.root, workspace=workspace) if isinstance(action, Runs)]


def suggest_command_rule(run: Runs) -> str | None:
    """The narrowest rule that is likely to serve again: a subcommand with any arguments, or else the exact command."""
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
    """Like `shlex.quote`, but leaves `~`, `^` and letters outside ASCII bare, as a person would."""
    return word if re.fullmatch(r"[\w@%+=:,./~^-]+", word) else shlex.quote(word)


def is_everything(rule: Rule) -> bool:
    """Whether an allow rule with an argument lets any code run, as `Bash(python *)` does."""
    matcher = CommandMatcher.of(rule)
    if matcher.is_exact or not matcher.words:
        return False
    open_word = matcher.words[len(matcher.fixed)]
    if not matcher.fixed:
        return len(matcher.words) == 1 and (not open_word.strip("*") or runs_anything([open_word.rstrip("*")]))
    return not open_word.strip("*") and runs_anything(matcher.fixed)


class CommandRules:
    """An index over the command rules of one list for one shell, by program and then by `CommandMatcher.key`."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._programs: dict[str, dict[str, list[tuple[Rule, CommandMatcher]]]] = {}
        for rule in rules:
            if (matcher := CommandMatcher.of(rule)).words:
                self._programs.setdefault(matcher.program, {}).setdefault(matcher.key, []).append((rule, matcher))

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
                if matcher.is_exact or (len(matcher.fixed) > len(run.prefix) and not run.exact):
                    return rule
        return None

    def catching(self, run: Runs) -> Rule | None:
        """A rule that matches the command word for word, or else by meaning."""
        words = run.words or run.argv
        if not any(map(self._has_program, (words, run.plain, run.written, run.prefix, *run.spellings))):
            return None  # as for most commands, which need not pay for the rest
        for rule, _ in self._matching(_forms(run, words, run.written, (*run.prefix, *words) if run.prefix else ())):
            return rule
        same_subcommand = not run.plain or run.plain[1:2] == run.written[1:2]
        for command in self._spellings(run, run.written if same_subcommand else ()):
            for rule, matcher in self._candidates(command.program, command.keys):
                if matcher.catches(command):
                    return rule
        return None

    def might_catch(self, run: Runs) -> Rule | None:
        """A rule that catches the command for some value of its computed words. Any key may match, so try all."""
        for command in self._spellings(run) if run.words else ():
            for program in (command.program, ""):
                for rule, matcher in chain.from_iterable(self._programs.get(program, {}).values()):
                    if matcher.might_catch(command):
                        return rule
        return None

    def _has_program(self, words: Argv) -> bool:
        return bool(words) and ("" in self._programs or program_name(words[0]) in self._programs)

    def _matching(self, forms: Iterable[Argv]) -> Iterator[tuple[Rule, CommandMatcher]]:
        for words in forms:
            for rule, matcher in self._candidates(words[0], words):
                if matcher.matches(words):
                    yield rule, matcher

    def _spellings(self, run: Runs, written: Argv = ()) -> Iterator["CommandParts"]:
        forms = _forms(run, run.plain or run.words or run.argv, written, *run.spellings)
        return map(_parts_of, filter(self._has_program, forms))

    def _candidates(self, program: str, words: Sequence[str]) -> list[tuple[Rule, CommandMatcher]]:
        found: list[tuple[Rule, CommandMatcher]] = []
        for name in (program_name(program), ""):
            if keyed := self._programs.get(name):
                for word in dict.fromkeys((*words, "")):
                    found += keyed.get(word, ())
        return found


def _forms(run: Runs, *forms: Argv) -> list[Argv]:
    """The forms that are not empty, in lower case for a shell that ignores case."""
    if run.shell == "PowerShell":
        return [tuple(word.lower() for word in form) for form in forms if form]
    return [*filter(None, forms)]


def _other_path(words: Argv) -> Argv:
    """`./bin/x` for `bin/x`, and the reverse. A name with no folder would be looked for on the PATH instead."""
    path = words[0].removeprefix("./")
    if "/" not in path or not path[0].isalnum():
        return ()
    return (f"./{path}" if path == words[0] else path, *words[1:])


# Matching by meaning


class Operand(Struct, frozen=True):
    text: str
    option: str = ""
    """The option just before this word. The word may be that option's value rather than an operand."""
    attached: bool = False
    """It stood in the option's own word, as in `--file=x` or `-fx`."""

    @property
    def as_value(self) -> tuple[str, str]:
        return self.option, self.text


class CommandParts:
    """A command's words, or a rule's, sorted into options and operands without knowing the program."""

    def __init__(self, words: Sequence[str]) -> None:
        words = [composed(word) for word in words]
        self.program = program_name(words[0])
        self.words = (self.program, *words[1:])
        self.options: set[str] = set()
        self.operands: list[Operand] = []
        self.trailing_options = False
        """Whether an option follows an operand."""
        self.hides_options = False
        """Whether a computed word might be an option."""
        last, ended = "", False
        for word in words[1:]:
            if word == "--" and not ended:
                self.options.add(word)
                ended = not last  # after an option, `--` may be that option's value
            elif _is_option(word) and not ended:
                last = self._add_option(word)
                self.hides_options |= may_be_option(word)
            else:
                hides = may_be_option(word) and not ended and (last not in _VALUED or HOLES in word)
                self.hides_options |= hides
                is_like_option = hides or word.startswith("+")  # as in `cargo +nightly`
                self.operands.append(Operand(word, last or (_SOME_OPTION if is_like_option else "")))
                last = _SOME_OPTION if hides else ""
        texts = [operand.text for operand in self.operands]
        respelt = (text[2:] if text.startswith("./") else f"./{text}" for text in texts)
        self.keys = [*" ".join(words[1:]).split(), *texts, *respelt]
        """Every word that could be the `key` of a rule which catches this command."""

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
        """Record an option. Returns its name if the next word may be its value, and otherwise an empty string."""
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


_parts_of = lru_cache(maxsize=16)(CommandParts)
"""Cached, because one decision looks the same command up in several lists."""


def _in_order(sought: list[Operand], operands: Sequence[Operand], is_open: bool, guessing: bool) -> bool:
    """Whether the operands start with the sought ones, passing over any that may be the value of an option.

    `reached` holds each count of sought operands that the command's operands so far may have matched.
    """
    wanted, reached = [each.text for each in sought], {0}
    stars = {at for at, word in enumerate(wanted) if word == "*"}
    for operand in operands:
        reached |= {at + 1 for at in reached & stars}
        if is_open and len(wanted) in reached:
            return True
        after = set(reached) if operand.option else reached & stars
        if guessing and reached and HOLES in operand.text:  # any number of words
            after.update(range(min(reached), len(wanted) + 1))
        elif guessing and operand.text == NAME:  # perhaps no word at all
            after |= reached
        is_value = operand.attached or operand.option in _VALUED  # in `--grep deploy`, deploy is no subcommand
        for at in reached - {len(wanted)}:
            may_stand_here = not is_value or sought[at].option or "*" in "".join(wanted[: at + 1])
            if may_stand_here and _fits(wanted[at], operand.text, guessing):
                after.add(at + 1)
        reached = after
    return any(stars.issuperset(range(at, len(wanted))) for at in reached)


def _fits(wanted: str, word: str, guessing: bool) -> bool:
    if wildcard_matches(wanted, word) or wildcard_matches(wanted.removeprefix("./"), word.removeprefix("./")):
        return True
    if not guessing or known(word):
        return False
    if known(word.replace(NUMBER, "")):
        return wildcard_matches(word.replace(NUMBER, "*"), wanted) and any(map(str.isdigit, wanted))
    head, fixed = MARKER.split(word)[0], wanted.partition("*")[0]
    starts_alike = head.startswith(fixed) or fixed.startswith(head)
    return wildcard_matches(MARKER.sub("*", word), wanted) or ("*" in wanted and starts_alike)


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] == "-"
