"""What Bash and PowerShell share: the input, the sandbox, the working directory, and the result."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager

from msgspec import Struct

from capgraph.core.actions import Action, Reads, Runs, Sandboxed
from capgraph.core.agents import AGENT_VARIABLE
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Sandbox, Tool, ToolError
from capgraph.core.text import some
from capgraph.core.tools import Json
from capgraph.tools.inputs import boolean, fields, integer, string, without_nulls

_DEFAULT_TIMEOUT = 120_000
_MAX_TIMEOUT = 600_000

SCHEMA = fields(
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
_MOVES = re.compile(r"(?i)\b(cd|pushd|popd|chdir|sl|(set|push|pop)-location)\b")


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
    def invoke(self, command: str) -> AbstractContextManager[ShellCommand]: ...

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return without_nulls(arguments)

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        actions = self.analyse(arguments["command"], context)
        sandbox, leave = context.sandbox, arguments.get("dangerouslyDisableSandbox", False)
        where = sandbox and sandbox.describe(actions, cwd=context.cwd, leave=leave)
        return (*actions, where) if where else actions

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        # `cd` changes no file, but it changes what the calls beside it mean.
        texts = [arguments["command"], *(" ".join(each.argv[:1]) for each in actions if isinstance(each, Runs))]
        return all(map(_only_reads, actions)) and not any(map(_MOVES.search, texts))

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        command, background = arguments["command"], arguments.get("run_in_background", False)
        if "\0" in command:
            raise ToolError("A command cannot contain a NUL character.")
        call = next((action for action in context.actions if isinstance(action, Sandboxed)), None)
        sandbox = _sandbox_of(context) if call else None
        timeout = _seconds(arguments.get("timeout"), background)
        job = _Job(command, _working_folder(context, sandbox), timeout, sandbox, call, background)
        if not background:
            return await self._execute(job, lambda output: context.progress(_last_line(output)), context)
        task = context.start_task(
            arguments.get("description") or command, lambda sink: self._execute(job, sink, context)
        )
        return ToolResult.of(f"Started in the background as task {task}.")

    async def _execute(self, job: "_Job", on_output: Callable[[str], None], context: Context) -> ToolResult:
        """A background job outlives its call, so it never changes the working directory."""
        from capgraph.tools.capture import Capture, run_captured

        output, confined = Capture(), None
        async with AsyncExitStack() as stack:
            shell = stack.enter_context(self.invoke(job.command))
            argv, env, descriptors = shell.argv, {**shell.env, **_UNATTENDED, "PWD": job.cwd}, shell.pass_fds
            if job.sandbox:
                prepared = job.sandbox.confine(
                    argv, cwd=job.cwd, env=env, call=job.call, authorise=context.authorise, lasting=job.background
                )
                with _returning_to_root(None if job.background else context):
                    confined = await stack.enter_async_context(prepared)
                argv, env, descriptors = confined.argv, dict(confined.env), (*descriptors, *confined.pass_fds)
            folder = _real(job.cwd, job.sandbox)
            status = await run_captured(
                argv, output, cwd=folder, env=env, timeout=job.timeout, pass_fds=descriptors, on_output=on_output
            )
            text = output.text()
            notes = [*_ending(status, job.timeout), *(confined.finish(status, text) if confined else ())]
            if confined:
                context.report_written(confined.written)
            if confined and confined.hosts:
                context.report(Effects(labels={"untrusted": f"a command that fetched from {some(confined.hosts)}"}))
            if not job.background and status is not None:
                notes += _move(context, job, shell.final_folder())
        # The notes go first, where no shortening of a long result can lose them.
        report = "\n".join(filter(None, [*notes, text.rstrip("\n")])) or "(no output)"
        return ToolResult.of(report) if status == 0 else ToolResult.error(report)


class _Job(Struct, frozen=True):
    command: str
    cwd: str
    timeout: float | None
    sandbox: Sandbox | None
    call: Sandboxed | None
    """The sandbox that was authorised: analysing again could give another answer, and lift the sandbox unasked."""
    background: bool


def _only_reads(action: Action) -> bool:
    if isinstance(action, Runs):
        return action.caveat is None and (action.nature == "reads" or action.wrapper)
    return isinstance(action, Reads | Sandboxed)


def _seconds(milliseconds: float | None, background: bool) -> float | None:
    if background:
        return milliseconds / 1000 if milliseconds else None
    return min(milliseconds or _DEFAULT_TIMEOUT, _MAX_TIMEOUT) / 1000


def _sandbox_of(context: Context) -> Sandbox:
    if context.sandbox is None:
        raise ToolError("Not run: it was allowed inside the sandbox, which has since been turned off. Try again.")
    return context.sandbox


def _real(folder: str, sandbox: Sandbox | None) -> str:
    """A folder in the session's own /tmp has another path outside the sandbox."""
    return own if sandbox and os.path.isdir(own := sandbox.locate(folder)) else folder


def _working_folder(context: Context, sandbox: Sandbox | None) -> str:
    """The command was judged in this folder, so it runs there or not at all."""
    cwd = context.cwd
    if not os.path.isdir(_real(cwd, sandbox)):
        context.report(Effects(cwd=context.workspace.root))
        raise ToolError(f"Not run: the working directory {cwd} no longer exists. It is now {context.workspace.root}.")
    return cwd


@contextmanager
def _returning_to_root(context: Context | None) -> Iterator[None]:
    """In a folder that the sandbox refuses, no command could run, not even the `cd` that would leave it."""
    try:
        yield
    except ToolError as error:
        if context is None or context.cwd == context.workspace.root:
            raise
        context.report(Effects(cwd=context.workspace.root))
        raise ToolError(f"{error} The working directory is now {context.workspace.root}.") from None


def _move(context: Context, job: _Job, end: str) -> list[str]:
    start = job.cwd
    if not os.path.isabs(end) or end in (start, os.path.realpath(start)):
        return []
    if not os.path.isdir(_real(end, job.sandbox)):
        return [f"[The working directory stays {start}: the one that the command ended in is gone.]"]
    context.report(Effects(cwd=os.path.realpath(end)))
    return []


def _ending(status: int | None, timeout: float | None) -> list[str]:
    if status is None:
        return [f"[Timed out after {timeout:g} s and was killed. Raise timeout, or use run_in_background.]"]
    if status < 0:
        return [f"[Killed by signal {-status}]"]
    return [f"[Exit code {status}]"] if status else []


def _last_line(output: str) -> str:
    return re.split(r"[\r\n]", output.rstrip()[-200:])[-1]
