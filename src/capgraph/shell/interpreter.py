"""One simple command in one state: expand its words, then run it as a function, a builtin or a program."""

from collections.abc import Sequence

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Runs
from capgraph.shell.builtins import BUILTINS, BuiltinCall
from capgraph.shell.control_flow import ControlFlow
from capgraph.shell.expansion import Expander, as_written
from capgraph.shell.globs import is_pattern
from capgraph.shell.programs import files, git, languages, search, wrappers
from capgraph.shell.programs.invocation import Inner, Invocation
from capgraph.shell.programs.roles import read_by_table
from capgraph.shell.redirects import Redirection, redirect
from capgraph.shell.state import ANYTHING, Flow, ShellContext, State, Value, union
from capgraph.shell.syntax import Assignment, Node, Part, Simple, Substitution
from capgraph.shell.words import known, shown

READERS = files.READERS | git.READERS | languages.READERS | search.READERS | wrappers.READERS
"""The programs whose words take more than a table to read."""
LASTING = BUILTINS.keys() - {"read", "printf", "test", "[", "exec", "cd"}
"""Builtins after which the assignments ahead of them may still hold."""
PRESENCE_TESTS = ((("[",), 4), (("test",), 3))
"""The first word and the length of `[ -n WORD ]` and `test -n WORD`. A longer test may print a value in an error."""


class Interpreter(ControlFlow):
    def simple(self, node: Simple, state: State, context: ShellContext) -> Flow:
        expander = self.expander(state, context)
        words, declared = _expand_words(node, expander)
        if self.input_replaced:
            context = replace(context, stdin=None)
        if not words:  # with no command, the assignments come first, and they last
            for assignment in node.assignments:
                expander.assign(assignment.name, expander.assignment(assignment))
        redirection = redirect(expander, node.redirects, context) if node.redirects else Redirection(context)
        before = expander.state
        if not words:
            return Flow.either([before])

        context = redirection.context
        for assignment in node.assignments:
            expander.assign(assignment.name, value := expander.assignment(assignment), export=True)
            context = replace(context, prefix=(*context.prefix, f"{assignment.name}={' '.join(value)}"))
        if not isinstance(node.words[0], Assignment) and any(map(_is_computed, node.words[0])):
            self.ledger.unknown(" ".join(words), "the name of the command is computed")
        written = () if declared else tuple(as_written(word) for word in node.words if not isinstance(word, Assignment))
        flow = self._dispatch(expander, words, context, declared, written)
        if node.assignments:
            names = [assignment.name for assignment in node.assignments]
            lasting = words[0] in before.functions or words[0] in LASTING or not set(names).isdisjoint(words[1:])
            flow = _restored(flow, before, names, lasting=lasting)
        failed = union(flow.failed, [before]) if redirection.may_fail else flow.failed
        return Flow(flow.succeeded, failed, flow.output if redirection.keeps_output else HOLE)

    def _dispatch(
        self,
        expander: Expander,
        words: Sequence[str],
        context: ShellContext,
        declared: dict[int, Value],
        written: tuple[str, ...] = (),
        *,
        functions: bool = True,
    ) -> Flow:
        state = expander.state
        if functions and words[0] in state.functions:
            return self._call_function(state.functions[words[0]], state, tuple(words[1:]), context)
        if words[0] in BUILTINS:
            call = Invocation(words, state.cwd, context, self.ledger, self.programs)
            call.nature = "wrapper"
            flow = BuiltinCall(self, expander, call, declared).run()
            self._finish(call, state, written)
            if call.rest:
                with self.deeper():
                    inner = replace(context, prefix=(*context.prefix, *words[: -len(call.rest)]))
                    return self._dispatch(expander, call.rest, inner, {}, functions=False)
            return flow or Flow.either([expander.state], call.output)
        return Flow.either([state], self._start(words, state, context, written))

    def _start(self, words: Sequence[str], state: State, context: ShellContext, written: tuple[str, ...]) -> str:
        """An external program. Gives what it prints."""
        self.ledger.spend(1 + len(words) // 8)
        if not known(words[0]):
            self.ledger.unknown(" ".join(written or words), "the name of the command is computed")
            if HOLES in words[0] and len(words) > 1 and known(words[1]):  # word 0 may be empty, or a wrapper
                cover = context.cover or Runs(tuple(map(shown, words)))
                self._start(words[1:], state, replace(context, cover=cover), ())
            if not known(words[0].rpartition("/")[2]):
                return HOLE
        call = Invocation(words, state.cwd, context, self.ledger, self.programs)
        READERS.get(call.family, read_by_table)(call)
        self._finish(call, state, written)
        return call.output

    def _finish(self, call: Invocation, state: State, written: tuple[str, ...]) -> None:
        """Enter the call in the ledger, and then follow each command that it starts."""
        run, context = call.record(state.settings, written), call.context
        for inner in call.inners:
            wrapper, tail = call.words[: -len(inner.words)], call.words[-len(inner.words) :]
            is_wrapped = inner.script is None and call.nature == "wrapper" and tail == inner.words
            prefix = (*context.prefix, *wrapper) if is_wrapped else ()
            cover = run if inner.covered else context.cover
            with self.deeper():
                self._start_inner(inner, state, ShellContext(inner.stdin, context.piped, prefix, cover))

    def _start_inner(self, inner: Inner, state: State, context: ShellContext) -> None:
        state = replace(state if inner.same_environment else state.forgetting(state.variables), cwd=inner.cwd)
        expander = self.expander(state, context)
        for assignment in inner.assignments:
            name, _, value = assignment.partition("=")
            if expander.check_name(name):
                expander.assign(name, (value,), export=True)
        if inner.script is None:
            self._start(inner.words, expander.state, context, ())
            return
        shifted = any(HOLES in word for word in inner.words[:1])
        child = expander.state.inherited(ANYTHING if shifted or not inner.words else inner.words[1:])
        child = child.having("0", inner.words[:1] or ANYTHING)
        with_functions = replace(child, functions=state.functions)  # in case they are exported
        self.new_shell(inner.script, union([child, with_functions]), context)

    def _call_function(self, body: Node, state: State, arguments: Value, context: ShellContext) -> Flow:
        self.uncalled = [entry for entry in self.uncalled if entry[0] is not body]
        mark, aborts = len(self.jumps), len(self.aborts)
        self.locals.append(set())
        with self.deeper():
            flow = self.walk(body, [state.having("@", arguments)], replace(context, prefix=()))
        names = self.locals.pop()
        outer = state.variables.get("@", ANYTHING)
        ends = [end.forgetting(names).having("@", outer) for end in union(flow.states, self.jumps[mark:])]
        del self.jumps[mark:]
        self.aborts[aborts:] = [end.forgetting(names).having("@", outer) for end in self.aborts[aborts:]]
        return Flow.either(union(ends))


def _expand_words(node: Simple, expander: Expander) -> tuple[list[str], dict[int, Value]]:
    """The command's words, and by position the values of those that are assignments, as in `export A=1`."""
    words: list[str] = []
    declared: dict[int, Value] = {}
    is_presence_test = node.words and (node.words[0], len(node.words)) in PRESENCE_TESTS
    if is_presence_test and not {"[", "test"} & expander.state.functions.keys():
        expander.note_presence_tests(node.words, splits=True)
    for word in node.words:
        if isinstance(word, Assignment):
            value = declared[len(words)] = expander.assignment(word)
            words.append(f"{word.name}={value[0] if len(value) == 1 and HOLES not in value[0] else HOLE}")
        else:
            words += expander.fields([word])
    return words, declared


def _is_computed(part: Part) -> bool:
    """A substitution or a glob can be predicted well enough to deny a command, but not to allow it."""
    return isinstance(part, Substitution) or (isinstance(part, str) and is_pattern(part))


def _restored(flow: Flow, before: State, names: list[str], *, lasting: bool) -> Flow:
    """Undo the assignments ahead of a command, or forget their values where shells differ on whether they last."""

    def restore(state: State) -> State:
        if lasting:
            return state.forgetting(names)
        variables = {name: value for name, value in state.variables.items() if name not in names}
        variables |= {name: before.variables[name] for name in names if name in before.variables}
        own = tuple(f"{name}=" for name in names)
        added = (each for each in state.settings if each not in before.settings and not each.startswith(own))
        return replace(state, variables=variables, exported=before.exported, settings=(*before.settings, *added))

    return Flow([restore(state) for state in flow.succeeded], [restore(state) for state in flow.failed], flow.output)
