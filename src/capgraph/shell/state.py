"""What one shell may know at one point of a script.

The walk carries a short list of these, one for each way the script may have gone. When the list grows too long, or
a loop keeps changing it, the states are merged into one that knows only what they all agree on.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Runs
from capgraph.shell.syntax import Node, NotUnderstood
from capgraph.shell.words import NUMBER, numeric

MAX_STATES = 8
PLAIN_SETTINGS = ("pipefail", "errexit", "nounset", "xtrace", "verbose", "noclobber", "errtrace")
"""The values of `-o` that leave the reading of a script as it is."""
Value = tuple[str, ...]
"""The elements of an array. A plain variable has one. After an element with `HOLES`, positions are unknown."""
ANYTHING: Value = (HOLES,)


class State(Struct, frozen=True):
    cwd: str | None
    """None when it cannot be known."""
    variables: Mapping[str, Value] = {}
    """The variables that the script has set, and `@`. The others come from the environment."""
    exported: frozenset[str] = frozenset()
    readonly: frozenset[str] = frozenset()
    settings: tuple[str, ...] = ()
    """Each `NAME=value` so far that may change what a command runs."""
    functions: Mapping[str, Node] = {}
    options: frozenset[str] = frozenset()
    folders: tuple[str | None, ...] = ()
    """The stack of `pushd`."""

    def having(self, name: str, value: Value) -> "State":
        return replace(self, variables={**self.variables, name: value})

    def forgetting(self, names: Iterable[str]) -> "State":
        return replace(self, variables={**self.variables, **dict.fromkeys(names, ANYTHING)})

    def inherited(self, arguments: Value) -> "State":
        """The initial state of a child shell."""
        variables = {
            name: value if name in self.exported and len(value) == 1 else ANYTHING
            for name, value in self.variables.items()
            if name not in ("PWD", "IFS")
        }
        return State(self.cwd, {**variables, "@": arguments}, self.exported, settings=self.settings)


States = Sequence[State]


class ShellContext(Struct, frozen=True):
    """What a command takes over from the constructs and programs around it."""

    stdin: str | None = None
    """What is known of the command's input. None if nothing is piped or redirected in."""
    piped: bool = False
    """Whether that input is another command's output."""
    prefix: tuple[str, ...] = ()
    """The wrappers and `NAME=value` words before the command."""
    cover: Runs | None = None
    """An outer command whose allow rule also covers this command."""


class Flow(Struct, frozen=True):
    """The states that a command may leave behind when it succeeds and when it fails, and what it prints."""

    succeeded: States
    failed: States
    output: str = HOLE

    @classmethod
    def either(cls, states: States, output: str = HOLE) -> "Flow":
        return cls(states, states, output)

    @property
    def states(self) -> States:
        return self.succeeded if self.succeeded is self.failed else union(self.succeeded, self.failed)


def union(*groups: States) -> States:
    states: list[State] = []
    for group in groups:
        for state in group:
            if state not in states:
                states.append(state)
            if len(states) > MAX_STATES:
                states = [merged(states)]
    return states


def merged(states: States) -> State:
    first = states[0]
    if any(state.functions != first.functions or state.options != first.options for state in states):
        raise NotUnderstood("its functions or shell options depend on too many conditions")
    names = {name for state in states for name in state.variables}
    return replace(
        first,
        cwd=first.cwd if all(state.cwd == first.cwd for state in states) else None,
        variables={name: _common([state.variables.get(name) for state in states]) for name in names},
        exported=frozenset().union(*(state.exported for state in states)),
        readonly=frozenset().union(*(state.readonly for state in states)),
        settings=tuple(dict.fromkeys(setting for state in states for setting in state.settings)),
        folders=first.folders if all(state.folders == first.folders for state in states) else (None,),
    )


def _common(candidates: list[Value | None]) -> Value:
    values = [value for value in candidates if value is not None]
    if all(value == values[0] for value in candidates):
        return values[0]
    if any(len(value) != 1 or HOLES in value[0] for value in values):
        return ANYTHING
    return (NUMBER,) if all(numeric(value[0]) for value in values) else (HOLE,)
