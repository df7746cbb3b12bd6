"""One simple command in one state: expand its words, then find out whether it is a function, a builtin or a program."""

from collections.abc import Sequence

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Runs
from capgraph.shell.builtins import BUILTINS, Builtin
from capgraph.shell.control import Control
from capgraph.shell.expansion import Expander, as_written
from capgraph.shell.globs import is_pattern
from capgraph.shell.invocation import Inner, Invocation, ShellContext
from capgraph.shell.launch import describe, record
from capgraph.shell.redirects import Redirection, redirect
from capgraph.shell.state import ANYTHING, Flow, State, Value, union
from capgraph.shell.syntax import Assignment, Node, Part, Simple, Substitution
from capgraph.shell.values import known, shown

LASTING = BUILTINS.keys() - {"read", "printf", "test", "[", "exec", "cd"}
"""Builtins after which the assignments ahead of them may still hold."""
PRESENCE_TESTS = ((("[",), 4), (("test",), 3))
"""The first word and the length of `[ -n WORD ]` and `test -n WORD`. With more, an error message may quote one."""


def run_simple(walker: Control, node: Simple, state: State, context: ShellContext) -> Flow:
    expander = walker.expander(state, context)
    words: list[str] = []
    declared: dict[int, Value] = {}
    if node.words and (node.words[0], len(node.words)) in PRESENCE_TESTS and not {"[", "test"} & state.functions.keys():
        expander.note_presence_tests(node.words, splits=True)
    for word in node.words:
        if isinstance(word, Assignment):
            value = declared[len(words)] = expander.assignment(word)
            words.append(f"{word.name}={value[0] if len(value) == 1 and HOLES not in value[0] else HOLE}")
        else:
            words += expander.fields([word])
    if walker.input_replaced:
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
        walker.ledger.unknown(" ".join(words), "the name of the command is computed")
    written = () if declared else tuple(as_written(word) for word in node.words if not isinstance(word, Assignment))
    flow = _dispatch(walker, expander, words, context, declared, written)
    if node.assignments:
        names = [assignment.name for assignment in node.assignments]
        lasting = words[0] in before.functions or words[0] in LASTING or not set(names).isdisjoint(words[1:])
        flow = _restored(flow, before, names, lasting=lasting)
    failed = union(flow.failed, [before]) if redirection.may_fail else flow.failed
    return Flow(flow.succeeded, failed, flow.output if redirection.keeps_output else HOLE)


def _is_computed(part: Part) -> bool:
    """A substitution or a glob can be predicted well enough to deny a command, but not to allow it."""
    return isinstance(part, Substitution) or (isinstance(part, str) and is_pattern(part))


def _dispatch(
    walker: Control,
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
        return _call_function(walker, state.functions[words[0]], state, tuple(words[1:]), context)
    if words[0] in BUILTINS:
        call = Invocation(words, state.cwd, context, walker.ledger, walker.programs)
        call.nature = "wrapper"
        flow = Builtin(walker, expander, call, context, declared).run()
        _start_inners(walker, call, record(call, context, state.settings, written), state, context)
        if call.rest:
            with walker.deeper():
                inner = replace(context, prefix=(*context.prefix, *words[: -len(call.rest)]))
                return _dispatch(walker, expander, call.rest, inner, {}, functions=False)
        return flow or Flow.either([expander.state], call.output)
    return Flow.either([state], _start(walker, words, state, context, written))


def _start(walker: Control, words: Sequence[str], state: State, context: ShellContext, written: tuple[str, ...]) -> str:
    """An external program. Gives what it prints."""
    walker.ledger.spend(1 + len(words) // 8)
    if not known(words[0]):
        walker.ledger.unknown(" ".join(written or words), "the name of the command is computed")
        if HOLES in words[0] and len(words) > 1 and known(words[1]):  # it may come to nothing, or to a wrapper
            cover = context.cover or Runs(tuple(map(shown, words)))
            _start(walker, words[1:], state, replace(context, cover=cover), ())
        if not known(words[0].rpartition("/")[2]):
            return HOLE
    call = Invocation(words, state.cwd, context, walker.ledger, walker.programs)
    describe(call)
    _start_inners(walker, call, record(call, context, state.settings, written), state, context)
    return call.output


def _start_inners(walker: Control, call: Invocation, run: Runs, state: State, context: ShellContext) -> None:
    for inner in call.inners:
        suffix = inner.script is None and call.nature == "wrapper" and call.words[-len(inner.words) :] == inner.words
        prefix = (*context.prefix, *call.words[: -len(inner.words)]) if suffix else ()
        cover = run if inner.covered else context.cover
        with walker.deeper():
            _start_inner(walker, inner, state, ShellContext(inner.stdin, context.piped, prefix, cover))


def _start_inner(walker: Control, inner: Inner, state: State, context: ShellContext) -> None:
    state = replace(state if inner.same_environment else state.forgetting(state.variables), cwd=inner.cwd)
    expander = walker.expander(state, context)
    for assignment in inner.assignments:
        name, _, value = assignment.partition("=")
        if expander.check_name(name):
            expander.assign(name, (value,), export=True)
    if inner.script is None:
        _start(walker, inner.words, expander.state, context, ())
        return
    shifted = any(HOLES in word for word in inner.words[:1])
    child = expander.state.inherited(ANYTHING if shifted or not inner.words else inner.words[1:])
    child = child.having("0", inner.words[:1] or ANYTHING)
    with_functions = replace(child, functions=state.functions)  # in case they are exported
    walker.new_shell(inner.script, union([child, with_functions]), context)


def _call_function(walker: Control, body: Node, state: State, arguments: Value, context: ShellContext) -> Flow:
    walker.uncalled = [entry for entry in walker.uncalled if entry[0] is not body]
    mark, aborts = len(walker.jumps), len(walker.aborts)
    walker.locals.append(set())
    with walker.deeper():
        flow = walker.walk(body, [state.having("@", arguments)], replace(context, prefix=()))
    names = walker.locals.pop()
    outer = state.variables.get("@", ANYTHING)
    ends = [end.forgetting(names).having("@", outer) for end in union(flow.states, walker.jumps[mark:])]
    del walker.jumps[mark:]
    walker.aborts[aborts:] = [end.forgetting(names).having("@", outer) for end in walker.aborts[aborts:]]
    return Flow.either(union(ends))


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
