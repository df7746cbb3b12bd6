"""Running one confined command on the caller's own streams, as `capgraph exec` does."""

import os
import select
import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from capgraph.core.actions import Action, Sandboxed
from capgraph.core.rules import Decision
from capgraph.core.text import escaped
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.run.command import Command, SupervisorChannel, plan_job
from capgraph.sandbox.run.job import Authorise
from capgraph.sandbox.supervisor.protocol import FORWARDED

_BRIEF_SECONDS = 0.1
"""A command that ends this soon is spared the import of an event loop."""
_IDLE_SECONDS = 3600
"""What a command left running is ended once its session has run nothing for this long."""


class CommandEnd(NamedTuple):
    status: int
    """Negative for a signal."""
    written: Collection[str] | None
    """See `Confined.written`."""


def run_confined(
    sandbox: SandboxInspector,
    argv: Sequence[str],
    *,
    cwd: str,
    env: Mapping[str, str],
    sandboxed: Sandboxed | None = None,
    authorise: Authorise | None = None,
    pass_fds: Sequence[int] = (),
    on_fetched: Callable[[Sequence[str]], None] | None = None,
) -> CommandEnd:
    """Notes go to standard error. Raises `ToolError` if the command cannot start.

    The command gets `pass_fds` and every inheritable descriptor. If it leaves processes running, a forked copy of this
    process stays to serve them, so do not close the sandbox afterwards. `on_fetched` is told the hosts that the command
    connected to, if there are any.
    """
    command = Command(plan_job(sandbox, argv, cwd, env, sandboxed, lingers=True), [])
    try:
        pid, forwarded = _start(command, cwd, (*command.pass_fds, *pass_fds))
        wait = _waiter(command, pid)
        if not _ends_soon(command.channel):
            _serve(command, authorise and _pausing(pid, authorise) if os.isatty(0) else authorise)
        lingering_status = command.channel.status
        status = os.waitstatus_to_exitcode(wait()) if lingering_status is None else lingering_status
        _tell(*command.finish(status if lingering_status is None else None, ""))
        if on_fetched and command.hosts:
            on_fetched(command.hosts)
    except BaseException:
        command.close()
        raise
    sandbox.index.close()
    written = command.written
    if lingering_status is None:
        command.close()
    else:
        _linger(command)
    # bubblewrap reports death by a signal as 128 plus its number.
    return CommandEnd(128 - status if status - 128 in forwarded else status, written)


def _pausing(pid: int, authorise: Authorise) -> Authorise:
    """Stop the command while the user is asked, since it shares the terminal and must not read the answer."""

    async def paused(action: Action) -> Decision:
        os.kill(pid, signal.SIGTSTP)
        try:
            return await authorise(action)
        finally:
            os.kill(pid, signal.SIGCONT)

    return paused


def _start(command: Command, cwd: str, descriptors: Sequence[int]) -> tuple[int, set[int]]:
    """Start the command, and forward signals to it. Gives its pid, and a live set of the signals forwarded."""
    numbers = [getattr(signal, name) for name in FORWARDED]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    forwarded: set[int] = set()

    def forward(number: int, frame: object) -> None:
        forwarded.add(number)
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.chdir(cwd if os.path.isdir(cwd) else "/")
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    pid = os.posix_spawn(command.argv[0], [*command.argv], command.env, setsid=True, setsigmask=before)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    for number in numbers:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return pid, forwarded


def _waiter(command: Command, pid: int) -> Callable[[], int]:
    """Arrange for the channel to close when the command ends. Gives a function that waits for its status."""
    theirs = command.channel.theirs
    if theirs.fileno() in command.pass_fds:  # the supervisor holds the other end until it exits
        theirs.close()
        return lambda: os.waitpid(pid, 0)[1]
    from concurrent.futures import ThreadPoolExecutor

    ending = ThreadPoolExecutor(1).submit(os.waitpid, pid, 0)
    ending.add_done_callback(lambda _: theirs.close())
    return lambda: ending.result()[1]


def _ends_soon(channel: SupervisorChannel) -> bool:
    """Wait briefly for the command to end without having asked for anything."""
    while select.select([channel.ours], [], [], _BRIEF_SECONDS)[0] and not channel.has_request():
        channel.take()
        if channel.is_over:
            break
    return channel.is_over


def _serve(command: Command, authorise: Authorise | None, until: Callable[[], bool] = lambda: False) -> None:
    import asyncio

    from capgraph.sandbox.run.server import serve  # importing asyncio takes longer than a short command does

    asyncio.run(serve(command, authorise, until))


def _linger(command: Command) -> None:
    """Fork a process to serve what the command left running.

    Later commands cannot see those processes, and so cannot kill them. Removing a marker file in /tmp ends them.
    """
    session = command.job.sandbox.session
    name = session.provide(f"running-{os.getpid()}", "")
    _tell(f"What the command left running goes on in the sandbox. To end it: rm {TEMP}/{name}")
    ready, announced = os.pipe()
    if os.fork():
        os.close(announced)
        os.read(ready, 1)
        return
    try:
        os.setsid()
        session.publish_network()
        for stream in (0, 1, 2, announced):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        handle = os.path.join(session.temp, name)
        _serve(command, None, until=lambda: not os.path.exists(handle) or session.idle_seconds() > _IDLE_SECONDS)
        command.channel.end_command()
        command.close()
        os.unlink(handle)
    finally:
        os._exit(0)


def _tell(*notes: str) -> None:
    for note in notes:
        print(f"capgraph: {escaped(note)}", file=sys.stderr, flush=True)
