"""The Bash and PowerShell tools. `capgraph.shell` works out what a command would do, and the sandbox confines it."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from typing import Any

from msgspec import Struct

from capgraph.core.actions import Action, Reads, Runs, Sandboxed
from capgraph.core.agents import AGENT_VARIABLE
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Sandbox, Tool, ToolError
from capgraph.core.text import some
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.core.workspace import Workspace
from capgraph.system.programs import find_program
from capgraph.tools.inputs import boolean, fields, integer, string, without_nulls

_DEFAULT_TIMEOUT = 120_000
_MAX_TIMEOUT = 600_000

_SCHEMA = fields(
    "command",
    command=string("The command line."),
    timeout=integer(f"In milliseconds. Default: {_DEFAULT_TIMEOUT}. At most {_MAX_TIMEOUT}."),
    description=string("What it does, in a few words, for the user.", empty=True),
    run_in_background=boolean("Return a task id at once. For servers and long jobs."),
    dangerouslyDisableSandbox=boolean("Ask the user to let it run outside the sandbox, after that has blocked it."),
)

_UNATTENDED = {
    AGENT_VARIABLE: "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
}
_CHANGES_FOLDER = re.compile(r"(?i)\b(cd|pushd|popd|chdir|sl|(set|push|pop)-location)\b")
_CHANGES_MEANING = frozenset(
    {"BASH_ENV", "ENV", "SHELLOPTS", "BASHOPTS", "BASH_COMPAT", "BASH_XTRACEFD", "POSIXLY_CORRECT", "POSIX_PEDANTIC"}
    | {"CDPATH", "OLDPWD", "GLOBIGNORE", "GLOBSORT", "EXECIGNORE", "IFS", "PS4", "PROMPT_COMMAND"}
)
"""If inherited, these variables would run other code or make bash read the command differently from our analysis."""

# Pass the command as an argument, so that it cannot combine with this script's text, and keeps its line numbers.
# A child that is killed just after its fork still runs the trap, so only the shell's own process reports.
_BASH_SCRIPT = (
    "trap '{{ [[ ${{BASHPID:-$$}} != $$ ]] || builtin pwd -P >&{report}; }} 2>/dev/null' EXIT; "
    '__command=$1; shift; eval -- "$__command"'
)

_FIRST_FREE = 100
"""The report's descriptor is at least this, since scripts use the low ones themselves."""

# The command comes in a variable, since no quoting survives every Windows command line.
_POWERSHELL_SCRIPT = (
    "$ProgressPreference = 'SilentlyContinue'; "
    "$OutputEncoding = [Console]::OutputEncoding = [Text.UTF8Encoding]::new($false); "
    "$__ok = $true; "
    "try { . ([scriptblock]::Create($env:CAPGRAPH_COMMAND + [char]10 + '$__ok = $?')) | Out-Default } "
    "catch { [Console]::Error.WriteLine($_); $__ok = $false } "
    "finally { try { [IO.File]::WriteAllText($env:CAPGRAPH_REPORT, $PWD.ProviderPath) } catch {} }; "
    "if ($__ok) { exit 0 } elseif ($LASTEXITCODE) { exit $LASTEXITCODE } else { exit 1 }"
)


class ShellCommand(Struct, frozen=True):
    argv: Sequence[str]
    env: Mapping[str, str]
    final_folder: Callable[[], str]
    """Where the shell was when it ended. Empty when it did not say."""
    pass_fds: Sequence[int] = ()


class CommandTool(Tool):
    """A new shell for each command, so that nothing but the working directory can change what the next one means."""

    @abstractmethod
    def analyse(self, command: str, context: InputContext) -> Sequence[Action]: ...

    @abstractmethod
    def invoke(self, command: str, workspace: Workspace) -> AbstractContextManager[ShellCommand]: ...

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return without_nulls(arguments)

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        actions = self.analyse(arguments["command"], context)
        sandbox, leave = context.sandbox, arguments.get("dangerouslyDisableSandbox", False)
        confinement = sandbox and sandbox.describe(actions, cwd=context.cwd, leave=leave)
        return (*actions, confinement) if confinement else actions

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        # `cd` changes no file, but it changes what the calls beside it mean.
        texts = [arguments["command"], *(" ".join(each.argv[:1]) for each in actions if isinstance(each, Runs))]
        return all(map(_only_reads, actions)) and not any(map(_CHANGES_FOLDER.search, texts))

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        command, background = arguments["command"], arguments.get("run_in_background", False)
        if "\0" in command:
            raise ToolError("A command cannot contain a NUL character.")
        sandboxed = next((action for action in context.actions if isinstance(action, Sandboxed)), None)
        sandbox = context.sandbox if sandboxed else None
        if sandboxed and not sandbox:
            raise ToolError("Not run: it was allowed inside the sandbox, which has since been turned off. Try again.")
        timeout = _seconds(arguments.get("timeout"), background)
        job = _ShellJob(command, _working_folder(context, sandbox), timeout, sandbox, sandboxed, background)
        if not background:
            return await self._execute(job, lambda output: context.progress(_last_line(output)), context)
        task = context.start_task(
            arguments.get("description") or command, lambda sink: self._execute(job, sink, context)
        )
        return ToolResult.of(f"Started in the background as task {task}.")

    async def _execute(self, job: "_ShellJob", on_output: Callable[[str], None], context: Context) -> ToolResult:
        """A background job outlives its call, so it never changes the working directory."""
        from capgraph.tools.capture import Capture, run_captured  # it needs asyncio, which `check` does without

        output, confined = Capture(), None
        async with AsyncExitStack() as stack:
            shell = stack.enter_context(self.invoke(job.command, context.workspace))
            argv, env, descriptors = shell.argv, {**shell.env, **_UNATTENDED, "PWD": job.cwd}, shell.pass_fds
            if job.sandbox:
                prepared = job.sandbox.confine(
                    argv,
                    cwd=job.cwd,
                    env=env,
                    sandboxed=job.sandboxed,
                    authorise=context.authorise,
                    long_running=job.background,
                )
                with _returning_to_root(None if job.background else context):
                    confined = await stack.enter_async_context(prepared)
                argv, env, descriptors = confined.argv, dict(confined.env), (*descriptors, *confined.pass_fds)
            folder = _real_folder(job.cwd, job.sandbox)
            status = await run_captured(
                argv, output, cwd=folder, env=env, timeout=job.timeout, pass_fds=descriptors, on_output=on_output
            )
            text = output.text()
            notes = [*_exit_notes(status, job.timeout), *(confined.finish(status, text) if confined else ())]
            if confined:
                context.report_written(confined.written)
                if confined.hosts:
                    context.report(Effects(labels={"untrusted": f"a command that fetched from {some(confined.hosts)}"}))
            if not job.background and status is not None:
                notes += _follow_cd(context, job, shell.final_folder())
        # The notes go first, where no shortening of a long result can lose them.
        report = "\n".join(filter(None, [*notes, text.rstrip("\n")])) or "(no output)"
        return ToolResult.of(report) if status == 0 else ToolResult.error(report)


class Bash(CommandTool):
    info = ToolInfo(
        spec=ToolSpec(
            "Bash",
            "Run a bash command and get its output. The working directory carries over to the next call; variables "
            "do not. There is no terminal and no input, and whatever it leaves running is killed when it ends.",
            _SCHEMA,
        ),
        platforms=frozenset({"linux", "macos"}),
        simple=True,
        access="actions",
        main_field="command",
    )

    def __init__(self, programs: Mapping[str, Any] | None = None) -> None:
        self._programs = programs or {}

    def analyse(self, command: str, context: InputContext) -> Sequence[Action]:
        from capgraph.shell.analysis import analyse  # the parser is a tenth of a start, and only commands need it

        return analyse(command, cwd=context.cwd, workspace=context.workspace, programs=self._programs)

    @contextmanager
    def invoke(self, command: str, workspace: Workspace) -> Iterator[ShellCommand]:
        # A command may leave the sandbox, so a shell that another has put in the project is only the last resort.
        bash = find_program("bash", outside=workspace.folders) or find_program("bash")
        if bash is None:
            raise ToolError("bash is not on PATH.")
        env = {
            name: value
            for name, value in os.environ.items()
            if name not in _CHANGES_MEANING and not name.startswith(("BASH_FUNC_", "__BASH_FUNC"))
        }
        # The shell reports its last folder through a pipe, which reaches into a sandbox where a file would not.
        with _pipe() as (source, sink):
            argv = [bash, "--noprofile", "--norc", "-c", _BASH_SCRIPT.format(report=sink), "bash", command]
            yield ShellCommand(argv, env, lambda: _reported(source), (sink,))


class PowerShell(CommandTool):
    info = ToolInfo(
        spec=ToolSpec(
            "PowerShell",
            "Run a PowerShell command and get its output. The working directory carries over to the next call; "
            "variables do not. There is no input, and whatever it leaves running is killed when it ends.",
            _SCHEMA,
        ),
        platforms=frozenset({"windows"}),
        simple=True,
        access="actions",
        main_field="command",
    )

    def analyse(self, command: str, context: InputContext) -> Sequence[Action]:
        from capgraph.shell.powershell import analyse_powershell  # as for Bash

        return analyse_powershell(command, cwd=context.cwd, workspace=context.workspace)

    @contextmanager
    def invoke(self, command: str, workspace: Workspace) -> Iterator[ShellCommand]:
        from pathlib import Path
        from tempfile import TemporaryDirectory

        program = find_program("pwsh", "powershell")
        if program is None:
            raise ToolError("Neither pwsh nor powershell is on PATH.")
        with TemporaryDirectory(prefix="capgraph-", ignore_cleanup_errors=True) as folder:
            report = Path(folder, "cwd")
            report.touch()
            yield ShellCommand(
                [program, "-NoLogo", "-NoProfile", "-NonInteractive", "-Command", _POWERSHELL_SCRIPT],
                {**os.environ, "CAPGRAPH_COMMAND": command, "CAPGRAPH_REPORT": str(report), "NO_COLOR": "1"},
                lambda: report.read_text("utf-8", "replace") if report.is_file() else "",
            )


class _ShellJob(Struct, frozen=True):
    command: str
    cwd: str
    timeout: float | None
    sandbox: Sandbox | None
    sandboxed: Sandboxed | None
    """The confinement that was authorised. Analysing again could give another answer, and lift the sandbox unasked."""
    background: bool


def _only_reads(action: Action) -> bool:
    return action.changes_nothing if isinstance(action, Runs) else isinstance(action, Reads | Sandboxed)


def _seconds(milliseconds: float | None, background: bool) -> float | None:
    if background:
        return milliseconds / 1000 if milliseconds else None
    return min(milliseconds or _DEFAULT_TIMEOUT, _MAX_TIMEOUT) / 1000


def _real_folder(folder: str, sandbox: Sandbox | None) -> str:
    """A folder in the session's own /tmp has another path outside the sandbox."""
    return own if sandbox and os.path.isdir(own := sandbox.locate(folder)) else folder


def _working_folder(context: Context, sandbox: Sandbox | None) -> str:
    """The command was judged in this folder, so it runs there or not at all."""
    cwd = context.cwd
    if not os.path.isdir(_real_folder(cwd, sandbox)):
        context.report(Effects(cwd=context.workspace.root))
        raise ToolError(f"Not run: the working directory {cwd} no longer exists. It is now {context.workspace.root}.")
    return cwd


@contextmanager
def _returning_to_root(context: Context | None) -> Iterator[None]:
    """On an error, reset the working directory. If the sandbox refuses that folder, not even `cd` could run."""
    try:
        yield
    except ToolError as error:
        if context is None or context.cwd == context.workspace.root:
            raise
        context.report(Effects(cwd=context.workspace.root))
        raise ToolError(f"{error} The working directory is now {context.workspace.root}.") from None


def _follow_cd(context: Context, job: _ShellJob, end: str) -> list[str]:
    start = job.cwd
    if not os.path.isabs(end) or end in (start, os.path.realpath(start)):
        return []
    if not os.path.isdir(_real_folder(end, job.sandbox)):
        return [f"[The working directory stays {start}: the one that the command ended in is gone.]"]
    context.report(Effects(cwd=os.path.realpath(end)))
    return []


def _exit_notes(status: int | None, timeout: float | None) -> list[str]:
    if status is None:
        return [f"[Timed out after {timeout:g} s and was killed. Raise timeout, or use run_in_background.]"]
    if status < 0:
        return [f"[Killed by signal {-status}]"]
    return [f"[Exit code {status}]"] if status else []


def _last_line(output: str) -> str:
    return re.split(r"[\r\n]", output.rstrip()[-200:])[-1]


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
