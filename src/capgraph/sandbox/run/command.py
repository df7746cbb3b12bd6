"""The life of one confined command: plan it, wrap it, and report on it. `server` serves it in between."""

import marshal
import os
import socket
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from capgraph.core.actions import Sandboxed
from capgraph.core.ports import ToolError
from capgraph.sandbox import quarantine
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.planner import UNJUDGED
from capgraph.sandbox.run import bubblewrap, landlock, seatbelt
from capgraph.sandbox.run.environment import confined_environment, proxy_variables
from capgraph.sandbox.run.explanations import explain_blocks
from capgraph.sandbox.run.job import CommandSetup, Job
from capgraph.sandbox.run.monitor import FileMonitor
from capgraph.sandbox.supervisor.protocol import LARGEST_MESSAGE, receive, send

_WRAPPERS = {"bubblewrap": bubblewrap.wrap, "landlock": landlock.wrap, "seatbelt": seatbelt.wrap}
_LOADER_VARIABLES = ("LD_", "DYLD_", "GCONV_PATH")
_PROXY_PORT = 61_999
"""Above the ports that the kernel hands out. Each command of a session has a loopback address of its own."""


def plan_job(
    sandbox: SandboxInspector,
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    sandboxed: Sandboxed | None,
    *,
    long_running: bool = False,
    lingers: bool = False,
    passed: Collection[str] = (),
) -> Job:
    """This may search the whole project, but leaves nothing to clean up, so it can run in a thread."""
    boundary, sandboxed = sandbox.boundary, sandboxed or UNJUDGED
    for folder in (*boundary.private_folders, *boundary.workspace.readable):  # only what exists can be hidden or shown
        with suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
    words = (cwd, *argv, *(part for value in env.values() for part in value.split(":")))
    mentioned = [word for word in words if word.startswith(f"{TEMP}/") and "\0" not in word]
    with _setting_up():
        sandbox.session.enter()
        quarantine.sweep()
        running_before = list(quarantine.records())
        plan = sandbox.planner.plan(sandboxed, mentioned)
        for other in (*running_before, *quarantine.records()):
            plan.protected.exclude_since(other.protected)
        if plan.layout.shared_temp is not None:
            readable = (path for path in (*mentioned, *sandboxed.opened("read")) if not boundary.hides(path))
            sandbox.session.share(plan.layout.shared_temp, readable)
    if plan.layout.zone(os.path.realpath(cwd)).access == "none":
        raise ToolError(
            f"The sandbox hides the working directory, {cwd}. Narrow the Read rule that denies it, or if"
            " sandbox.filesystem.denyRead does, add it to sandbox.filesystem.allowRead."
        )
    return Job(sandbox, argv, cwd, env, sandboxed, plan, long_running, lingers, passed)


class Command:
    """The `Confined` port. The caller starts `argv`, and in the end calls `close`. Each step may raise `ToolError`."""

    def __init__(self, job: Job, unreported: list[str]) -> None:
        """`unreported` is a shared list for the notes of cancelled commands, which the next `finish` returns."""
        self.job, self._unreported = job, unreported
        self.password = os.urandom(16).hex()
        """The proxy's password, needed because other programs can reach the proxy's address too."""
        self._reported: list[str] = []
        self._has_ended = False
        with _setting_up(), ExitStack() as on_failure:
            self._cleanup = on_failure.enter_context(ExitStack())
            self.monitor = FileMonitor(job, self._cleanup)
            on_failure.callback(self.monitor.end)
            self.journal, self.channel = self.monitor.journal, SupervisorChannel(self._cleanup)
            self._cleanup.callback(os.close, journal := self.journal.open())
            env = confined_environment(job)
            if proxy := None if job.sandbox.boundary.read_only else self._proxy_address():
                env |= proxy_variables(job, proxy, self.password)
            late_env = {name: env.pop(name) for name in list(env) if name.startswith(_LOADER_VARIABLES)}
            setup = CommandSetup(env, late_env, proxy, self.channel.theirs.fileno(), journal)
            self._wrapped = _WRAPPERS[job.sandbox.backend.name](job, setup, self._cleanup)
            on_failure.pop_all()
        self.argv, self.env, self.pass_fds = self._wrapped.argv, env, self._wrapped.pass_fds

    @property
    def hosts(self) -> Sequence[str]:
        return list(self.journal.subjects("connected"))

    @property
    def written(self) -> Collection[str] | None:
        journal = self.journal
        return {*journal.subjects("made"), *journal.subjects("saved")} if journal.is_supervised else None

    def finish(self, status: int | None, output: str) -> Sequence[str]:
        if failure := next(iter(self.journal.subjects("failed")), None) or self._wrapped.failure(status, output):
            raise ToolError(f"The sandbox failed, and the command did not run: {failure}. Try `capgraph doctor`.")
        self._reported, self._has_ended = self.monitor.settle(), status is not None
        earlier = self._unreported.copy()
        self._unreported.clear()
        return [*earlier, *self._reported, *explain_blocks(self.job, self.journal, status, output)]

    def close(self) -> None:
        with self._cleanup:
            notes = self.monitor.check_known_paths() if self._has_ended else self.monitor.settle()
            self._unreported.extend(note for note in notes if note not in self._reported)
            self.monitor.end()

    def _proxy_address(self) -> tuple[str, int]:
        if self.job.sandbox.backend.has_namespaces:
            return ".".join(map(str, (127, *(byte % 253 + 1 for byte in os.urandom(3))))), _PROXY_PORT
        self.channel.proxy = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        return "127.0.0.1", self.channel.proxy.getsockname()[1]


class SupervisorChannel:
    """The socket between capgraph and one command's supervisor."""

    def __init__(self, cleanup: ExitStack) -> None:
        kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM
        self.ours, self.theirs = map(cleanup.enter_context, socket.socketpair(socket.AF_UNIX, kind))
        self._cleanup = cleanup
        self.proxy: socket.socket | None = None
        """Where the command's proxy listens. In a network namespace, the supervisor makes it and sends it here."""
        self.status: int | None = None
        """The command's exit status. Set only if the command has ended and left processes running."""
        self.is_over = False

    def has_request(self) -> bool:
        """Whether the next message needs an answer. The message stays in the channel."""
        data = self.ours.recv(LARGEST_MESSAGE, socket.MSG_PEEK)
        return bool(data) and marshal.loads(data)[0] not in ("proxy", "status")

    def take(self) -> tuple[list[str], socket.socket] | None:
        """Read one message. Returns a request with the socket for its reply, or None for any other message."""
        message, descriptor = list[str](), None
        with suppress(OSError):
            message, descriptor = receive(self.ours)
        if descriptor is None:
            self.is_over, self.status = True, int(message[1]) if message else None
        elif message == ["proxy"]:
            self.proxy = self._cleanup.enter_context(socket.socket(fileno=descriptor))
        else:
            return message, socket.socket(fileno=descriptor)
        return None

    def end_command(self) -> None:
        """Have the supervisor kill what is still running, and wait until it has."""
        with suppress(OSError):
            send(self.ours, [])
            while receive(self.ours)[0]:
                pass


@contextmanager
def _setting_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"The sandbox could not be set up, and the command did not run: {error}") from error
