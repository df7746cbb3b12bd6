"""Following a script's control flow, with every state that the shell may be in along the way."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell import syntax
from capgraph.shell.control import Control
from capgraph.shell.expansion import Expander
from capgraph.shell.invocation import ShellContext
from capgraph.shell.redirects import redirect
from capgraph.shell.simple import run_simple
from capgraph.shell.state import Flow, State, States, merged, union
from capgraph.shell.syntax import Node
from capgraph.shell.values import Listed, known, single

COMPARISONS = tuple((operator,) for operator in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge"))
NOWHERE = Flow((), ())


class Walker(Control):
    """An abstract interpreter. Each step takes the states before a node, and gives those after it as a `Flow`."""

    def walk(self, node: Node, states: States, context: ShellContext) -> Flow:
        self.ledger.spend(len(states))
        if isinstance(node, syntax.Simple):
            flow = _joined([run_simple(self, node, state, context) for state in states])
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
            case syntax.Function():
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

    def _from(self, node: Node, live: States, otherwise: States, context: ShellContext) -> Flow:
        """Code that cannot be reached is walked all the same, and leads nowhere."""
        flow = self.walk(node, live or otherwise, context)
        return flow if live else NOWHERE

    def _sequence(self, node: syntax.Block | syntax.Lines, states: States, context: ShellContext) -> Flow:
        flow, mark = Flow.either(states), len(self.aborts)
        for step in node.steps:
            live = flow.states
            if isinstance(node, syntax.Lines):
                live, mark = union(live, self.aborts[mark:]), len(self.aborts)
            states = live or states
            flow = self._from(step, live, states, context)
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
                after = self._from(step, flow.succeeded, states, context)
                flow = Flow(after.succeeded, union(flow.failed, after.failed))
            else:
                after = self._from(step, flow.failed, states, context)
                flow = Flow(union(flow.succeeded, after.succeeded), after.failed)
        return flow

    def _if(self, node: syntax.If, states: States, context: ShellContext) -> Flow:
        ends, untaken = [], states
        for condition, body in node.branches:
            flow = self._from(condition, untaken, states, context)
            ends.append(self._from(body, flow.succeeded, states, context).states)
            untaken = flow.failed
        ends.append(self._from(node.otherwise, untaken, states, context).states if node.otherwise else untaken)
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
        return union(tested, self._from(node.body, tested, states, context).states)

    def _for(self, node: syntax.For, items: list[str], state: State, context: ShellContext) -> Flow:
        def once(item: str, before: States) -> States:
            expanders = [self.expander(each, context) for each in before]
            for expander in expanders:
                expander.assign(node.name, (item,))
            return self.walk(node.body, union([expander.state for expander in expanders]), context).states

        mark = len(self.jumps)
        states: States = [state]
        if not items:
            self._turn(states, partial(once, HOLE))
        for item in items:
            value = HOLE if HOLES in item and not isinstance(item, Listed) else single(item)
            loop = self._turn if known(item) else self._repeat
            states = loop(states, partial(once, value)) or states
        return Flow.either(union(states, self.jumps[mark:]))

    def _turn(self, states: States, body: Callable[[States], States]) -> States:
        mark = len(self.jumps)
        with self.deeper():
            return union(body(states), self.jumps[mark:])

    def _repeat(self, states: States, body: Callable[[States], States]) -> States:
        """Go round until nothing new is learnt. Merging after the second turn makes sure that this happens."""
        turns = 0
        while True:
            after = union(states, self._turn(states, body))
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
