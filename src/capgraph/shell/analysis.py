"""What a bash command would run, read and write."""

from collections.abc import Mapping
from typing import Any

from capgraph.core.actions import Action
from capgraph.core.workspace import Workspace
from capgraph.shell.interpreter import Interpreter
from capgraph.shell.ledger import Ledger
from capgraph.shell.programs.entries import ProgramTable
from capgraph.shell.state import ShellContext, State
from capgraph.shell.syntax import NotUnderstood, PastLimit
from capgraph.shell.words import without_markers

MAX_LENGTH = 100_000


def analyse(command: str, *, cwd: str, workspace: Workspace, programs: Mapping[str, Any] = {}) -> tuple[Action, ...]:
    """Never raises: whatever is not understood comes back as an `Unknown`, beside all that could be made out.

    `programs` holds the user's `[programs.NAME]` tables.
    """
    ledger = Ledger(workspace)
    try:
        follow(command, cwd, ledger, ProgramTable(programs))
    except Exception as error:
        ledger.unknown(command, f"it could not be analysed ({type(error).__name__}: {error})", past_limits=True)
    return tuple(ledger.actions)


def check_length(command: str, ledger: Ledger) -> bool:
    """Whether the command is short enough to be read. If not, it goes into the ledger as unknown."""
    if len(command) > MAX_LENGTH or len(command.encode(errors="replace")) > MAX_LENGTH:
        ledger.unknown(command, f"it is longer than the limit of {MAX_LENGTH // 1000} KB", past_limits=True)
        return False
    return True


def follow(command: str, cwd: str, ledger: Ledger, programs: ProgramTable) -> None:
    """`analyse` without its catch-all, so that a fuzzer sees a crash."""
    if not check_length(command, ledger):
        return
    source = without_markers(command).replace("\0", "")
    if source != command:
        ledger.unknown(source, "it holds characters that have no place in text")
    try:
        Interpreter(ledger, programs).run(source, State(cwd))
    except (NotUnderstood, RecursionError) as error:  # nesting within the limit can still multiply through functions
        why = str(error) if isinstance(error, NotUnderstood) else "its functions nest too deeply"
        ledger.unknown(source, why, past_limits=isinstance(error, PastLimit | RecursionError))
        ledger.extend_budget()
        Interpreter(ledger, programs).scan(source, [State(cwd)], ShellContext())
