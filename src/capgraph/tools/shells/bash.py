"""Bash: run a command line."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from capgraph.core.actions import Action
from capgraph.core.ports import InputContext, ToolError
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.system.programs import find_program
from capgraph.tools.shells.commands import SCHEMA, CommandTool, ShellCommand

_CHANGES_MEANING = frozenset(
    {"BASH_ENV", "ENV", "SHELLOPTS", "BASHOPTS", "BASH_COMPAT", "BASH_XTRACEFD", "POSIXLY_CORRECT", "POSIX_PEDANTIC"}
    | {"CDPATH", "OLDPWD", "GLOBIGNORE", "GLOBSORT", "EXECIGNORE", "IFS", "PS4", "PROMPT_COMMAND"}
)
"""Inherited, these would run other code or make bash read the command differently from our analysis."""

# The command comes as an argument, so that no text in it can join up with ours, and its line numbers are its own.
# A child that is killed just after its fork still runs the trap, hence the test of who is speaking.
_SCRIPT = (
    "trap '{{ [[ ${{BASHPID:-$$}} != $$ ]] || builtin pwd -P >&{report}; }} 2>/dev/null' EXIT; "
    '__command=$1; shift; eval -- "$__command"'
)

_FIRST_FREE = 100
"""Scripts use low descriptors for their own ends."""


class Bash(CommandTool):
    info = ToolInfo(
        spec=ToolSpec(
            "Bash",
            "Run a bash command and get its output. The working directory carries over to the next call; variables "
            "do not. There is no terminal and no input, and whatever it leaves running is killed when it ends.",
            SCHEMA,
        ),
        platforms=frozenset({"linux", "macos"}),
        simple=True,
        access="actions",
        main_field="command",
    )

    def __init__(self, programs: Mapping[str, Any] | None = None) -> None:
        self._programs = programs or {}

    def analyse(self, command: str, context: InputContext) -> Sequence[Action]:
        from capgraph.shell.analysis import analyse

        return analyse(command, cwd=context.cwd, workspace=context.workspace, programs=self._programs)

    @contextmanager
    def invoke(self, command: str) -> Iterator[ShellCommand]:
        bash = find_program("bash")
        if bash is None:
            raise ToolError("bash is not on PATH.")
        env = {
            name: value
            for name, value in os.environ.items()
            if name not in _CHANGES_MEANING and not name.startswith(("BASH_FUNC_", "__BASH_FUNC"))
        }
        # The shell reports its last folder through a pipe, which reaches into a sandbox where a file would not.
        with _pipe() as (source, sink):
            argv = [bash, "--noprofile", "--norc", "-c", _SCRIPT.format(report=sink), "bash", command]
            yield ShellCommand(argv, env, lambda: _reported(source), (sink,))


@contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    import fcntl

    source, low = os.pipe()
    with open(source, "rb"), open(low, "wb"), open(fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE), "wb") as sink:
        os.set_blocking(source, False)
        yield source, sink.fileno()


def _reported(source: int) -> str:
    try:
        return os.fsdecode(os.read(source, 1 << 16).removesuffix(b"\n"))
    except BlockingIOError:
        return ""
