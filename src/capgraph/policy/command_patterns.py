"""Comparing one command rule with one command."""

import re
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from capgraph.core.actions import HOLES
from capgraph.core.rules import Rule
from capgraph.policy.wildcards import wildcard_matches
from capgraph.shell.programs import program_name
from capgraph.shell.table import NEVER_SWITCHES
from capgraph.shell.values import MARKER, NAME, NUMBER, known, may_be_option, word_set

GAP = "\0"
"""Joins words. No word can hold it, so `npm "run x"` is not `npm run x`."""
SOME_OPTION = "-"
VALUED = word_set(NEVER_SWITCHES)


class Operand(Struct, frozen=True):
    text: str
    option: str = ""
    """The option just ahead of it. It may be that option's value, and then it is no operand."""
    attached: bool = False


class Command:
    """A command's words, sorted into options and operands without knowing the program."""

    def __init__(self, words: Sequence[str]) -> None:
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


class Pattern:
    """The argument of one command rule, such as `git push *`, split into words."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        argument = (rule.argument or "*").strip()
        argument = argument[:-2] + " *" if argument.endswith(":*") else argument
        self.words = _split(argument.lower() if rule.tool == "PowerShell" else argument, rule.tool)
        self.is_exact = "*" not in argument
        self.program = program_name(self.words[0]) if self.words and "*" not in self.words[0] else ""
        self.key = next((word for word in self.words[1:] if "*" not in word and not word.startswith("-")), "")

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
    def _meaning(self) -> Command:
        return Command(self.words)

    def matches(self, words: Sequence[str]) -> bool:
        text = GAP.join(words)
        return any(wildcard_matches(each, text) for each in self._texts)

    def catches(self, command: Command) -> bool:
        spaced = " ".join((self.program or self.words[0], *self.words[1:]))
        return wildcard_matches(spaced, " ".join(command.words)) or self._means(command, guessing=False)

    def might_catch(self, command: Command) -> bool:
        if self._means(command, guessing=True):
            return True
        head = MARKER.split(GAP.join(command.words).replace(NUMBER, "0"))
        if len(head) == 1 or self.is_exact or (self.program and self.fixed == len(self.words) - 1):
            return False
        wanted = GAP.join((self.program or self.words[0], *self.words[1:])).split("*")
        starts = head[0].startswith(wanted[0]) or wanted[0].startswith(head[0])
        ends = head[-1].endswith(wanted[-1]) or wanted[-1].endswith(head[-1])
        return starts and ends and not self._meaning.options

    def _means(self, command: Command, *, guessing: bool) -> bool:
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


def program_of(rule: Rule) -> str:
    """`Pattern(rule).program`, which for most rules takes no reading of the rest."""
    first = (rule.argument or "").partition(" ")[0]
    return program_name(first) if first.isalnum() and rule.tool == "Bash" else Pattern(rule).program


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
