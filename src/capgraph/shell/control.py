"""What a walk through a script carries from one command to the next, and how it enters a nested script.

`walk.Walker` adds the control flow. Simple commands and builtins need only this half, to which they hand back the
scripts that they start.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from capgraph.core.actions import HOLE
from capgraph.shell.expansion import Expander
from capgraph.shell.invocation import ShellContext
from capgraph.shell.ledger import Ledger
from capgraph.shell.parser import parse
from capgraph.shell.programs import Programs
from capgraph.shell.state import ANYTHING, Flow, State, States
from capgraph.shell.syntax import Node, NotUnderstood, PastLimit, Quoted, Redirect, Simple, check_depth
from capgraph.shell.values import MARKER

MAX_PIECES = 2000
LEADERS = r"(?:\s|(?:if|then|elif|else|while|until|do|time|coproc|eval|[!{])\s|\w+=\S*)*"


class Control(ABC):
    def __init__(self, ledger: Ledger, programs: Programs) -> None:
        self.ledger = ledger
        self.programs = programs
        self.depth = 0
        self.jumps: list[State] = []
        """The states at each `break`, `continue` and `return`. The walk also goes on past them."""
        self.aborts: list[State] = []
        self.locals: list[set[str]] = []
        """The names made local in each function call under way."""
        self.uncalled: list[tuple[Node, State, ShellContext]] = []
        self.traps: list[tuple[str, ShellContext]] = []
        self.since_trap: States = ()
        """Every state in which a trap might fire."""
        self.input_replaced = False
        """Whether `exec` has replaced the shell's input."""

    def whole(self, source: str, state: State) -> None:
        self.script(source, [state], ShellContext())
        while self.traps or self.uncalled:
            if self.traps:
                script, context = self.traps.pop()
                self.script(script, self.since_trap, context)
            else:  # something that is not seen here may call it, such as a sourced file
                body, defined, context = self.uncalled.pop()
                self.walk(body, [defined.having("@", ANYTHING)], context)

    def script(self, source: str, states: States, context: ShellContext) -> Flow:
        self.ledger.spend(len(source) // 64)
        if not MARKER.sub("", source).strip():
            return Flow.either(states)
        try:
            body = parse(source, self.depth)
        except NotUnderstood as error:
            why = f"it cannot be parsed: {error}"
            self.ledger.unknown(source, why, past_limits=isinstance(error, PastLimit), unparsed=True)
            self.scan(source, states, context)
            return Flow.either(states)
        return self.walk(body, states, context)

    def scan(self, source: str, states: States, context: ShellContext) -> None:
        """Show deny rules whatever looks like a command in a script that could not be followed."""
        for body in _rough_commands(source):
            with suppress(NotUnderstood):
                self.walk(body, states[:1], context)

    @contextmanager
    def deeper(self) -> Iterator[None]:
        check_depth(self.depth + 1)
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def expander(self, state: State, context: ShellContext) -> Expander:
        inner = ShellContext(None if context.stdin is None else HOLE, context.piped, cover=context.cover)
        return Expander(state, self.ledger, lambda body, state: self.subshell(body, [state], inner), self.aborts)

    def subshell(self, body: Node, states: States, context: ShellContext) -> str:
        """Nothing of its state comes back, only its output."""
        jumps, aborts = len(self.jumps), len(self.aborts)
        with self.deeper():
            output = self.walk(body, states, context).output
        del self.jumps[jumps:], self.aborts[aborts:]
        return output

    def new_shell(self, source: str, states: States, context: ShellContext) -> None:
        """A script that a shell of its own runs, outside every loop and function of this one."""
        jumps, aborts = len(self.jumps), len(self.aborts)
        outer_locals, self.locals = self.locals, []
        self.script(source, states, context)
        del self.jumps[jumps:], self.aborts[aborts:]
        self.locals = outer_locals

    @abstractmethod
    def walk(self, node: Node, states: States, context: ShellContext) -> Flow: ...


def _rough_commands(source: str) -> Iterator[Node]:
    """Each stretch between two operators, with its quotes dropped, as a command.

    This reading can only add denials, since a script that needs it is already reported as unknown.
    """
    text = re.sub(r"""\\\n|['"\\]""", "", source)
    pieces = dict.fromkeys(piece.strip() for piece in re.split(r"\$?\(|[;&|)`\n]", text))
    for piece in list(pieces)[:MAX_PIECES]:
        piece = re.sub(LEADERS, "", piece, count=1)
        files = re.findall(r"([<>])\s*([^\s<>$]+)", piece.partition("<<")[0])
        words = re.sub(r"(?:\b\d)?[<>]+\s*[^\s<>]*", " ", piece).split()
        if words or files:
            redirects = tuple(Redirect("", operator, (Quoted(path),)) for operator, path in files)
            yield Simple((), tuple((Quoted(word),) for word in words), redirects)
