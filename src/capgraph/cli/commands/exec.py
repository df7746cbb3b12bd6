"""`capgraph exec`."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NoReturn

import click
from msgspec.structs import replace

from capgraph.cli.options import Project
from capgraph.cli.output import eprint
from capgraph.cli.parameters import allow_option, deny_option, pass_project, settings_option
from capgraph.config.load import Config, Overrides
from capgraph.config.trust import Trust
from capgraph.core.actions import Action, Connects, Opening, Sandboxed
from capgraph.core.agents import AGENT_VARIABLE, MAIN
from capgraph.core.diagnostics import CapgraphError, Topic
from capgraph.core.paths import within_any
from capgraph.core.rules import Decision, Reason, Verdict
from capgraph.core.text import printable
from capgraph.core.workspace import Workspace
from capgraph.policy.conditional_rules import policy_for_sandbox
from capgraph.policy.context import AgentContext
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.run.foreground import run_confined
from capgraph.shell.analysis import analyse
from capgraph.tools.shells import Bash
from capgraph.undo.checkpoints import Checkpoints, PlannedChange
from capgraph.undo.coverage import paths_changed_by

SANDBOX_FAILED, NOT_FOUND = 125, 127


def _opening(ctx: click.Context, parameter: click.Parameter, values: Sequence[str]) -> tuple[Opening, ...]:
    pairs = [value.partition(":")[::2] for value in values]
    if any(access not in ("read", "write") or not path for access, path in pairs):
        raise click.BadParameter("write it as read:PATH or write:PATH")
    return tuple(Opening(os.path.realpath(path), "read" if access == "read" else "write") for access, path in pairs)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("argv", metavar="[--] COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option("--shell", metavar="SCRIPT", help="Run this as the Bash tool would, in place of COMMAND.")
@click.option("--session", default="", metavar="ID", help="Commands with one ID share a /tmp and a loopback.")
@click.option("--publish", multiple=True, type=click.IntRange(1, 65535), metavar="PORT", help="Open a port to you.")
@click.option("--open", "opens", multiple=True, callback=_opening, metavar="read|write:PATH", help="Approve a path.")
@click.option("--read-only", is_flag=True, help="Write nothing but /tmp, and use no network.")
@click.option("--agent", metavar="NAME", help="Add this agent's own limits.")
@allow_option
@deny_option
@settings_option
@pass_project
def exec(
    project: Project,
    argv: tuple[str, ...],
    shell: str | None,
    session: str,
    publish: tuple[int, ...],
    opens: tuple[Opening, ...],
    read_only: bool,
    agent: str | None,
    allow: tuple[str, ...],
    deny: tuple[str, ...],
    settings_files: tuple[str, ...],
) -> None:
    """Run a command in the project's sandbox, whether or not that is turned on. No rule on commands is applied.

    Its input, output, signals and exit status are its own. Exits 125 if the sandbox cannot run it.
    """
    if bool(argv) == (shell is not None):
        raise click.UsageError("Give a command: capgraph exec -- make test")
    try:
        config = project.config(Overrides(allow=allow, deny=deny, settings_files=settings_files))
        eprint(*(found for found in config.diagnostics if found.about == Topic("trust") and sys.stderr.isatty()))
        config = replace(config, sandbox=replace(config.sandbox, publish_ports=config.sandbox.publish_ports + publish))
        sandbox = _sandbox(config, session, agent, read_only=read_only)
        cwd = os.getcwd() if session or within_any(os.getcwd(), config.workspace.folders) else project.root
        status = _run(sandbox, argv, shell, cwd, opens)
    except CapgraphError as error:
        eprint(f"error: {error}")
        if session and "cannot run here" in str(error):
            eprint("If a host has put this inside a sandbox of its own, `capgraph install` exempts it.")
        status = SANDBOX_FAILED
    _end_as(status)


def _sandbox(config: Config, session: str, agent: str | None, *, read_only: bool) -> SandboxInspector:
    if agent is not None and agent not in config.agents:
        raise CapgraphError(f"there is no agent {agent!r} in this project's files")
    definition = config.agents[agent] if agent else MAIN
    policy = policy_for_sandbox(AgentContext(policy=config.policy, workspace=config.workspace, definition=definition))
    read_only = read_only or definition.read_only
    return SandboxInspector.of(
        config.sandbox, config.workspace, policy, agent=definition, read_only=read_only, session=session
    )


def _run(sandbox: SandboxInspector, argv: Sequence[str], shell: str | None, cwd: str, opens: Sequence[Opening]) -> int:
    program = os.path.join(cwd, argv[0]) if argv and "/" in argv[0] else "".join(argv[:1])
    if program and not (shutil.which(program) or shutil.which(sandbox.locate(program))):
        eprint(f"error: {argv[0]}: command not found")
        return NOT_FOUND
    workspace, script = sandbox.boundary.workspace, shell or shlex.join(argv)
    actions = analyse(script, cwd=cwd, workspace=workspace)
    sandboxed, withheld = _confinement(sandbox, actions, cwd, opens)
    with ExitStack() as stack:
        checkpoints = stack.enter_context(closing(Checkpoints(workspace.root)))
        changed = paths_changed_by((*actions, sandboxed)) if workspace.unsaved else ()
        change = PlannedChange(f"exec {script}", changed, removes=False)  # the user typed it, so it runs either way
        step = checkpoints.before_call(change, lambda warning: eprint(f"capgraph: {warning}"))
        is_attended = os.isatty(0) and os.isatty(2) and not os.environ.get(AGENT_VARIABLE)
        bash = None if shell is None else stack.enter_context(Bash().invoke(shell, workspace))
        argv, env, inherited = (bash.argv, dict(bash.env), bash.pass_fds) if bash else (argv, dict(os.environ), ())
        ask = partial(_ask_about_host, workspace) if is_attended else None
        status, written = run_confined(
            sandbox, argv, cwd=cwd, env=env | {"PWD": cwd}, sandboxed=sandboxed, authorise=ask, pass_fds=inherited
        )
        checkpoints.after_call(step, written)
    for each in withheld if status else ():
        if each.path not in sandboxed.opened(each.access):
            eprint(f"capgraph: to approve that here, add --open {shlex.quote(f'{each.access}:{each.path}')}")
    return status


def _confinement(
    sandbox: SandboxInspector, actions: Sequence[Action], cwd: str, approved: Sequence[Opening]
) -> tuple[Sandboxed, list[Opening]]:
    """The command's confinement, and the paths that stay closed because opening them needs approval."""
    sandboxed = sandbox.describe(actions, cwd=cwd, leave=False)
    if not isinstance(sandboxed, Sandboxed):  # `exec` confines even a command that the settings exclude
        sandboxed = Sandboxed(auto_allow=False, read_only=sandbox.boundary.read_only)
    withheld = [each for each in sandboxed.opens if each.why or sandbox.boundary.asks_to_read(each.path)]
    sandboxed = replace(sandboxed, opens=(*approved, *(each for each in sandboxed.opens if each not in withheld)))
    may_unseal = sandboxed.programs != "any" or bool(sandboxed.opened("write"))
    return replace(sandboxed, unsealed=sandboxed.unsealed and may_unseal), withheld


async def _ask_about_host(workspace: Workspace, action: Action) -> Decision:
    """A single key press answers, since the command may have left the terminal in any mode."""
    import termios  # Windows has none, and every module must import there

    assert isinstance(action, Connects)
    rules, place = DomainMatcher.suggest(action, workspace), printable(f"{action.host}:{action.port}")
    eprint(f"capgraph: let the command connect to {place}? y: yes, a: always, n: no")
    termios.tcflush(0, termios.TCIFLUSH)  # discard type-ahead, which was meant for the command
    answer = ""
    with suppress(KeyboardInterrupt, EOFError):
        answer = click.getchar().strip().lower()
    if answer == "a":
        Trust(workspace.root).remember(rules)
    verdict: Verdict = "allow" if answer in ("y", "a") else "deny"
    return Decision(verdict, (Reason(f"connect to {place}", verdict, "it was refused" * (verdict == "deny")),))


def _end_as(status: int) -> NoReturn:
    """End as the command did. No clean-up runs, since a fork of this process may be serving what it left running."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
