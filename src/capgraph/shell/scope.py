"""Reading and setting variables, and the places where bash evaluates their values as code."""

import re
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Reads, ReadsVariable
from capgraph.shell.ledger import Ledger
from capgraph.shell.parser import Parser, parse
from capgraph.shell.state import ANYTHING, State, Value
from capgraph.shell.syntax import CaseStatement, Node, NotUnderstood, Part
from capgraph.shell.values import NAME, NUMBER, known, numeric, word_set
from capgraph.shell.variables import COMMANDS, risk_of

NUMBERS = word_set("? $ ! # RANDOM SRANDOM SECONDS LINENO BASHPID PPID UID EUID EPOCHSECONDS PIPESTATUS OPTIND")
"""The shell keeps a number in these. What is assigned to one is evaluated as arithmetic."""
VOLATILE = word_set("_ REPLY OPTARG MAPFILE FUNCNAME DIRSTACK GROUPS HISTCMD EPOCHREALTIME PWD OLDPWD")
"""The shell puts text of the script's choosing in these, or ignores assignments to them."""
TERM = rf"(?:[A-Za-z_]\w*|0|[1-9][0-9]*|{NUMBER})"
SURE_SUM = rf"\s*(?:[A-Za-z_]\w*\s*[-+]?=\s*)?{TERM}(?:\s*(?:[-+*<>,]\s*{TERM}|[/%]\s*[1-9][0-9]*))*+\s*"
"""Arithmetic that cannot fail."""
IDENTIFIER = r"(?<![\w#])[A-Za-z_]\w*"


class Scope:
    def __init__(self, state: State, ledger: Ledger, substitute: Callable[[Node, State], str], aborts: list[State]):
        self.state = state
        self.ledger = ledger
        self.substitute = substitute
        """Walks a script in a subshell, and gives what it prints."""
        self.aborts = aborts
        """The states in which an error may abandon the line."""
        self.only_tested: list[Part] = []
        """The expansions that `-n` or `-z` looks at, whose values never show."""
        self.tainted = False
        """Whether an expansion has given computed text that is not simply the environment's."""

    def lookup(self, name: str) -> Value:
        if name in NUMBERS:
            return (NUMBER,)
        if name in self.state.variables and (name not in VOLATILE or name in ("PWD", "OLDPWD")):
            return self.state.variables[name]
        given = {"HOME": self.ledger.workspace.home, "PWD": self.state.cwd, "IFS": " \t\n", "USER": NAME}.get(name)
        return ANYTHING if given is None else (given,)

    def is_inherited(self, name: str) -> bool:
        """Whether a variable's value is the environment's, in which the script has had no say."""
        return name.isidentifier() and name not in self.state.variables and name not in VOLATILE and name[:5] != "BASH_"

    def note_read(self, name: str) -> None:
        """Record the use of a variable whose value may be the environment's."""
        if not name.isidentifier() or name in NUMBERS or name == "USER" or all(map(known, self.lookup(name))):
            return
        # Where states were merged, a variable that the script sets in only some of them looks computed.
        if self.is_inherited(name) or name in self.ledger.workspace.files.environment():
            self.ledger.add(ReadsVariable(name))

    def assign(self, name: str, value: Value, *, export: bool = False) -> None:
        self.ledger.spend(len(value) // 16 + len(self.state.variables) // 64)
        text = value[0] if value else ""
        if name in NUMBERS or name == "HISTCMD":
            self.calculate(text)
        risk = risk_of(name, text)
        if risk == "hijacks" or name == "DIRSTACK":
            self.scan(text, as_script=name in COMMANDS)
            self.ledger.unknown(f"{name}={text}", f"{name} changes what commands run")
        if name in self.state.readonly:
            self.aborts.append(self.state)
        self.state = self.state.having(name, ANYTHING if name in self.state.readonly else value)
        if export or "allexport" in self.state.options:
            self.state = replace(self.state, exported=self.state.exported | {name})
            if known(text) and not numeric(text):
                self.ledger.touch(Reads(text, guess=True), self.state.cwd)
        if risk and (risk != "may steer" or name in self.state.exported):
            others = (setting for setting in self.state.settings if not setting.startswith(f"{name}="))
            self.state = replace(self.state, settings=(*others, f"{name}={text}"))

    def assign_named(self, word: str, value: Value) -> None:
        """Assign to the variable that an argument names, as `read` does."""
        if self.check_name(word):
            self.assign(word.partition("[")[0], ANYTHING if "[" in word else value)

    def check_name(self, word: str) -> bool:
        """An argument that names a variable may have a subscript, and bash evaluates that."""
        if not known(word):
            self.mark_unknown(word, "the name of a variable is computed")
        elif "[" in word:
            self.calculate(word.partition("[")[2])
        return known(word)

    def calculate(self, expression: str) -> None:
        """Arithmetic evaluates each variable's value in turn, and a subscript in one can hold a command."""
        names = re.findall(IDENTIFIER, expression)
        for name in names:  # an error message would show the value
            self.note_read(name)
        values = [value for name in names for value in self.state.variables.get(name, ())]
        if re.search(rf"[$`{HOLE}{HOLES}{NAME}]|[A-Za-z_]{NUMBER}", expression):
            self.mark_unknown(expression, "arithmetic on computed text can run commands")
        elif not all(map(numeric, values)) or any(name in VOLATILE or name.startswith("BASH_") for name in names):
            self.scan(" ".join(values))
            self.ledger.unknown(expression, "arithmetic on a variable that may not be a number can run commands")
        if not re.fullmatch(SURE_SUM, expression) or not all(re.fullmatch(f"-?{TERM}|", value) for value in values):
            self.aborts.append(self.state)
        if re.search(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--", expression):
            for name in set(names) - NUMBERS:
                self.assign(name, (NUMBER,) if len(self.state.variables.get(name, "_")) == 1 else ANYTHING)

    def mark_unknown(self, text: str, why: str) -> None:
        self.scan(text)
        self.ledger.unknown(text, why)

    def scan(self, text: str, *, as_script: bool = False) -> None:
        """Walk the commands in text that bash may evaluate later, so that deny rules see them."""
        if as_script or "$(" in text or "`" in text:
            self.ledger.spend(len(text) // 16)
            with suppress(NotUnderstood):
                self.substitute(
                    parse(text) if as_script else CaseStatement(Parser(text).text(), ()), State(self.state.cwd)
                )
