"""Following a script's control flow, with every state that the shell may be in along the way.

`interpreter.Interpreter` extends `ControlFlow` with simple commands. A builtin like `eval` calls back into this half.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell import syntax
from capgraph.shell.expansion import Expander
from capgraph.shell.ledger import Ledger
from capgraph.shell.parser import parse
from capgraph.shell.programs.entries import ProgramTable
from capgraph.shell.redirects import redirect
from capgraph.shell.state import ANYTHING, Flow, ShellContext, State, States, merged, union
from capgraph.shell.syntax import Node, NotUnderstood, PastLimit, Quoted, Redirect, Simple, check_depth
from capgraph.shell.words import MARKER, Listed, known, single

MAX_PIECES = 2000
LEADERS = r"(?:\s|(?:if|then|elif|else|while|until|do|time|coproc|eval|[!{])\s|\w+=\S*)*"
"""The keywords and assignments that may stand ahead of a command."""
COMPARISONS = tuple((operator,) for operator in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge"))
NOWHERE = Flow((), ())


class ControlFlow(ABC):
    """Each step takes the states before a node, and gives the states after it as a `Flow`."""

    def __init__(self, ledger: Ledger, programs: ProgramTable) -> None:
        self.ledger = ledger
        self.programs = programs
        self.depth = 0
        self.jumps: list[State] = []
        """The states at each `break`, `continue` and `return`. The walk also goes on past them."""
        self.aborts: list[State] = []
        """The states in which an error may abandon the rest of the line."""
        self.locals: list[set[str]] = []
        """The names made local in each function call under way."""
        self.uncalled: list[tuple[Node, State, ShellContext]] = []
        """The functions that have been defined and not yet called."""
        self.traps: list[tuple[str, ShellContext]] = []
        self.since_trap: States = ()
        """Every state in which a trap might fire."""
        self.input_replaced = False
        """Whether `exec` has replaced the shell's input."""

    def run(self, source: str, state: State) -> None:
        """The script, and then its traps and the functions that it never calls."""
        self.script(source, [state], ShellContext())
        while self.traps or self.uncalled:
            if self.traps:
                script, context = self.traps.pop()
                self.script(script, self.since_trap, context)
            else:  # code that we cannot see, such as a sourced file, may call the function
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
        """For a script that could not be followed, record whatever looks like a command, so that deny rules apply."""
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
        """Gives the subshell's output. Nothing of its state comes back."""
        jumps, aborts = len(self.jumps), len(self.aborts)
        with self.deeper():
            output = self.walk(body, states, context).output
        del self.jumps[jumps:], self.aborts[aborts:]
        return output

    def new_shell(self, source: str, states: States, context: ShellContext) -> None:
        """Walk a script that a child shell runs, outside the current loops and functions."""
        jumps, aborts = len(self.jumps), len(self.aborts)
        outer_locals, self.locals = self.locals, []
        self.script(source, states, context)
        del self.jumps[jumps:], self.aborts[aborts:]
        self.locals = outer_locals

    @abstractmethod
    def simple(self, node: Simple, state: State, context: ShellContext) -> Flow:
        """One simple command, in one state."""

    def walk(self, node: Node, states: States, context: ShellContext) -> Flow:
        self.ledger.spend(len(states))
        if isinstance(node, Simple):
            flow = _joined([self.simple(node, state, context) for state in states])
            if self.traps:
                self.since_trap = union(self.since_trap, states, flow.states)
            return flow
        if isinstance(node, syntax.Pipeline):
            return self._pipeline(node, states, context)
        # Several commands share this input, so none of them is sure to get all of it.
        if context.stdin is not None and not isinstance(context.stdin, Listed):
            context = replace(context, stdin=HOLE)
        return self._compound(node, states, context)

    def _compound(self, node: Node, states: States, context: ShellContext) -> Flow:
        match node:
            case syntax.Chain():
                return self._chain(node, states, context)
            case syntax.Block() | syntax.Lines():
                return self._sequence(node, states, context)
            case syntax.Subshell():
                self.subshell(node.body, states, context)
                return Flow.either(states)
            case syntax.Negation():
                flow = self.walk(node.body, states, context)
                return Flow(flow.failed, flow.succeeded)
            case syntax.FunctionDefinition():
                self.uncalled.append((node.body, states[0], context))
                return Flow.either([replace(s, functions={**s.functions, node.name: node.body}) for s in states])
            case syntax.If():
                with self.deeper():
                    return self._if(node, states, context)
            case syntax.While():
                return Flow.either(self._repeat(states, lambda before: self._while(node, before, context)))
        return _joined([self._expanding(node, self.expander(state, context), context) for state in states])

    def _expanding(self, node: Node, expander: Expander, context: ShellContext) -> Flow:
        """The constructs that have words of their own."""
        match node:
            case syntax.Redirected():
                redirection = redirect(expander, node.redirects, context)
                flow = self.walk(node.body, [expander.state], redirection.context)
                failed = union(flow.failed, [expander.state]) if redirection.may_fail else flow.failed
                return Flow(flow.succeeded, failed)
            case syntax.For():
                return self._for(node, expander.fields(node.items), expander.state, context)
            case syntax.CaseStatement():
                return self._case(node, expander, context)
            case syntax.Arithmetic():
                expander.calculate(expander.text(node.expression))
            case syntax.Test():
                _test(node, expander)
        return Flow.either([expander.state])

    def _branch(self, node: Node, live: States, otherwise: States, context: ShellContext) -> Flow:
        """Walk from the `live` states. Unreachable code is walked from `otherwise`, for its actions only."""
        flow = self.walk(node, live or otherwise, context)
        return flow if live else NOWHERE

    def _sequence(self, node: syntax.Block | syntax.Lines, states: States, context: ShellContext) -> Flow:
        flow, mark = Flow.either(states), len(self.aborts)
        for step in node.steps:
            live = flow.states
            if isinstance(node, syntax.Lines):
                live, mark = union(live, self.aborts[mark:]), len(self.aborts)
            states = live or states
            flow = self._branch(step, live, states, context)
        return Flow(flow.succeeded, flow.failed)

    def _pipeline(self, node: syntax.Pipeline, states: States, context: ShellContext) -> Flow:
        output = HOLE
        for stage in node.stages:
            output = self.subshell(stage, states, context)
            context = ShellContext(output, piped=True, cover=context.cover)
        return Flow.either(states, output)

    def _chain(self, node: syntax.Chain, states: States, context: ShellContext) -> Flow:
        flow = self.walk(node.first, states, context)
        for operator, step in node.rest:
            states = flow.succeeded or flow.failed or states
            if operator == "&&":
                after = self._branch(step, flow.succeeded, states, context)
                flow = Flow(after.succeeded, union(flow.failed, after.failed))
            else:
                after = self._branch(step, flow.failed, states, context)
                flow = Flow(union(flow.succeeded, after.succeeded), after.failed)
        return flow

    def _if(self, node: syntax.If, states: States, context: ShellContext) -> Flow:
        ends, untaken = [], states
        for condition, body in node.branches:
            flow = self._branch(condition, untaken, states, context)
            ends.append(self._branch(body, flow.succeeded, states, context).states)
            untaken = flow.failed
        ends.append(self._branch(node.otherwise, untaken, states, context).states if node.otherwise else untaken)
        return Flow.either(union(*ends))

    def _case(self, node: syntax.CaseStatement, expander: Expander, context: ShellContext) -> Flow:
        for word in (node.subject, *(pattern for patterns, _ in node.arms for pattern in patterns)):
            expander.text(word)
        states: States = [expander.state]
        with self.deeper():
            for _, body in node.arms:  # one arm may fall through to the next
                states = union(states, self.walk(body, states, context).states)
        return Flow.either(states)

    def _while(self, node: syntax.While, states: States, context: ShellContext) -> States:
        tested = self.walk(node.condition, states, context).states
        return union(tested, self._branch(node.body, tested, states, context).states)

    def _for(self, node: syntax.For, items: list[str], state: State, context: ShellContext) -> Flow:
        def once(item: str, before: States) -> States:
            expanders = [self.expander(each, context) for each in before]
            for expander in expanders:
                expander.assign(node.name, (item,))
            return self.walk(node.body, union([expander.state for expander in expanders]), context).states

        mark = len(self.jumps)
        states: States = [state]
        if not items:
            self._iterate(states, partial(once, HOLE))
        for item in items:
            value = HOLE if HOLES in item and not isinstance(item, Listed) else single(item)
            loop = self._iterate if known(item) else self._repeat
            states = loop(states, partial(once, value)) or states
        return Flow.either(union(states, self.jumps[mark:]))

    def _iterate(self, states: States, body: Callable[[States], States]) -> States:
        mark = len(self.jumps)
        with self.deeper():
            return union(body(states), self.jumps[mark:])

    def _repeat(self, states: States, body: Callable[[States], States]) -> States:
        """Iterate to a fixed point. Merging the states from the second iteration on ensures termination."""
        turns = 0
        while True:
            after = union(states, self._iterate(states, body))
            turns += 1
            after = [merged(after)] if turns > 1 and after != list(states) else after
            if after == list(states):
                return states
            states = after


def _joined(flows: Sequence[Flow]) -> Flow:
    if len(flows) == 1:
        return flows[0]
    output = flows[0].output if all(flow.output == flows[0].output for flow in flows) else HOLE
    return Flow(union(*(flow.succeeded for flow in flows)), union(*(flow.failed for flow in flows)), output)


def _test(node: syntax.Test, expander: Expander) -> None:
    expander.note_presence_tests(node.words, splits=False)
    texts = [expander.text(word) for word in node.words]
    for at, word in enumerate(node.words[:-1]):
        if word in COMPARISONS:
            expander.calculate(f"{texts[at - 1]} , {texts[at + 1]}")
        elif word in (("-v",), ("-R",)):
            expander.check_name(texts[at + 1])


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
