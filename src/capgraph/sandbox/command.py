"""The life of one confined command: plan it, wrap it, serve it while it runs, and report on it.

Only `serve` needs an event loop. asyncio is imported there, so that a short `capgraph exec` does without it.
"""

import os
import shlex
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Self

from capgraph.core.actions import Action, Sandboxed
from capgraph.core.paths import within_any
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.sandbox import quarantine
from capgraph.sandbox.backend import Backend, Job
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.environment import confined_environment, proxy_variables
from capgraph.sandbox.git import CHANGES_FILES, GitCommand, Repository
from capgraph.sandbox.guards import search_unlocking
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.notes import Notes
from capgraph.sandbox.planner import UNKNOWN_CALL, Planner
from capgraph.sandbox.repositories import save_harmless_config
from capgraph.sandbox.supervisor.instructions import is_request, receive, send
from capgraph.sandbox.world import World

if TYPE_CHECKING:
    from capgraph.sandbox.network import Network

Authorise = Callable[[Action], Awaitable[Decision]]

_PATROL_SECONDS = 0.5
_PROXY_PORT = 61_999
"""Above the ports that the kernel hands out. Each command of a session has a loopback address of its own."""


class Command:
    """The `Confined` port."""

    def __init__(
        self,
        boundary: Boundary,
        backend: Backend,
        planner: Planner,
        world: World,
        call: Sandboxed | None,
        untold: list[str],
    ) -> None:
        self._boundary, self._backend, self._planner, self._world = boundary, backend, planner, world
        self._call, self._untold = call or UNKNOWN_CALL, untold
        self._cleanup = ExitStack()
        self._password = os.urandom(16).hex()
        """Other programs can reach the proxy's address too."""
        self._listener: socket.socket | None = None
        self._network: Network | None = None
        self._inspecting = threading.Lock()
        self._told: list[str] = []
        self._has_ended = False
        self.on_status: Callable[[int], object] = lambda status: None
        """Called if the command has ended and what it left running goes on."""

    @asynccontextmanager
    async def running(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        authorise: Authorise | None,
        *,
        lasting: bool,
        passed: Collection[str],
    ) -> AsyncIterator[Self]:
        import asyncio

        await asyncio.to_thread(self._planner.search)  # the one step that can be slow
        self.prepare(argv, cwd, env, lasting=lasting, passed=passed)
        serving = asyncio.create_task(self.serve(authorise))
        try:
            yield self
        finally:
            serving.cancel()
            try:
                await asyncio.wait([serving])
            finally:
                self.close()

    def prepare(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        *,
        lasting: bool = False,
        lingers: bool = False,
        passed: Collection[str] = (),
    ) -> None:
        """Raises `ToolError`. Otherwise start `argv`, and call `close` in the end."""
        try:
            with ExitStack() as cleanup:
                self._plan(cwd, [*argv, *(part for value in env.values() for part in value.split(":"))])
                self._record = quarantine.Record(self.plan.guards)
                journal = self._record.publish(cleanup)
                self._stamps = self.plan.guards.stamps()
                kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM
                self.channel, self._theirs = map(cleanup.enter_context, socket.socketpair(socket.AF_UNIX, kind))
                proxy = None if self._boundary.read_only else self._proxy_address(cleanup)
                env = confined_environment(env, self._boundary, self.plan, self._world, passed)
                env["CAPGRAPH_SANDBOX"] = self._backend.name
                if proxy:
                    env |= proxy_variables(proxy, self._password, self._boundary, self._backend)
                self._job = Job(
                    argv=argv,
                    cwd=cwd,
                    env=env,
                    plan=self.plan,
                    world=self._world,
                    proxy=proxy,
                    needs_network=bool(self._boundary.allowed_domains),
                    channel=self._theirs.fileno(),
                    journal=journal,
                    lasting=lasting,
                    lingers=lingers,
                )
                self._wrapped = wrapped = self._backend.wrap(self._job, cleanup)
                self.argv, self.env, self.pass_fds = wrapped.argv, wrapped.env, wrapped.pass_fds
                self._cleanup = cleanup.pop_all()
        except (OSError, ToolError) as error:
            if record := vars(self).get("_record"):
                record.discard()
            if isinstance(error, ToolError):
                raise
            raise ToolError(f"The sandbox could not be set up, and the command did not run: {error}") from error

    @property
    def is_supervised(self) -> bool:
        return self._theirs.fileno() in self.pass_fds

    def release_channel(self) -> None:
        """Let go of the supervisor's end of the channel. Ours then closes when no supervisor is left."""
        self._theirs.close()

    async def serve(self, authorise: Authorise | None, *, until: Callable[[], bool] = lambda: False) -> None:
        """Answer the supervisor and patrol, until it has gone or this is cancelled."""
        import asyncio

        from capgraph.sandbox.gate import NetworkGate
        from capgraph.sandbox.network import Network

        gate = NetworkGate(self._boundary, authorise)
        self._network = network = Network(gate, self._boundary.workspace.root, self._password)
        loop, is_over = asyncio.get_running_loop(), asyncio.Event()
        tasks: set[asyncio.Task[None]] = set()

        def start(work: Coroutine[None, None, None]) -> None:
            tasks.add(task := asyncio.create_task(work))
            task.add_done_callback(tasks.discard)

        def on_message() -> None:
            message, descriptor = self.next_message()
            if descriptor is None:
                loop.remove_reader(self.channel)
                is_over.set()
            elif message == ["proxy"] and self._listener:
                start(network.serve_proxy(self._listener))
            else:
                start(self._answer(message, socket.socket(fileno=descriptor), network))

        if self._listener:
            start(network.serve_proxy(self._listener))
        pause = _PATROL_SECONDS
        loop.add_reader(descriptor := self.channel.fileno(), on_message)
        try:
            while not is_over.is_set() and not until():
                try:
                    await asyncio.wait_for(is_over.wait(), pause)
                except TimeoutError:
                    began = loop.time()
                    with suppress(ToolError, OSError):  # the report at the end raises it again
                        await asyncio.to_thread(self._patrol_unless_closed)
                    pause = max(_PATROL_SECONDS, min(10 * (loop.time() - began), 5))  # a vast tree is slow to search
        finally:
            loop.remove_reader(descriptor)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def has_request(self) -> bool:
        """Whether the message that is waiting needs `serve` to answer it."""
        return is_request(self.channel)

    def end(self) -> None:
        """Have the supervisor kill what is still running, and wait until it has."""
        with suppress(OSError):
            send(self.channel, [])
            while self.next_message()[0]:
                pass

    def next_message(self) -> tuple[list[str], int | None]:
        """Only a request or the proxy's socket comes with a descriptor. Anything else ends the command."""
        try:
            message, descriptor = receive(self.channel)
        except OSError:
            return [], None
        if message == ["proxy"] and descriptor is not None:
            self._listener = self._cleanup.enter_context(socket.socket(fileno=descriptor))
        elif message[:1] == ["status"]:
            self.on_status(int(message[1]))
        return message, descriptor

    @property
    def hosts(self) -> Sequence[str]:
        return self._network.hosts if self._network else ()

    def finish(self, status: int | None, output: str) -> Sequence[str]:
        journal = self._record.journal
        if failure := next(iter(journal.subjects("failed")), None) or self._wrapped.failure(status, output):
            raise ToolError(f"The sandbox failed, and the command did not run: {failure}. Try `capgraph doctor`.")
        with self._inspecting:
            self._told = self._settle()
        self._has_ended = status is not None
        earlier = self._untold.copy()
        self._untold.clear()
        notes = Notes(self._boundary, self._job, self._call, self._backend)
        refusals = self._network.notes if self._network else []
        return [*earlier, *self._told, *refusals, *notes.about(journal, status, output, bool(refusals))]

    def close(self) -> None:
        """If a planted file cannot be moved, this raises `ToolError` and leaves the record for the next sweep."""
        with self._inspecting, self._cleanup:
            notes = self._record.enforce() if self._has_ended else self._settle()
            self._untold += (note for note in notes if note not in self._told)
            self._record.discard()

    def _plan(self, cwd: str, words: Iterable[str]) -> None:
        boundary = self._boundary
        for folder in (*boundary.own, *boundary.workspace.readable):  # only what exists can be hidden or shown
            with suppress(OSError):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        try:
            self._world.enter()
        except OSError as error:
            raise ToolError(f"The sandbox cannot make its temp folder: {error}. Set XDG_CACHE_HOME.") from error
        quarantine.sweep()
        others = quarantine.running()
        mentioned = [word for word in (cwd, *words) if word.startswith(f"{TEMP}/") and "\0" not in word]
        self.plan = self._planner.plan(self._call, mentioned)
        for other in (*others, *quarantine.running()):
            self.plan.guards.distrust(other)
        self._closed = {zone.path for zone in self.plan.layout.zones}
        if self.plan.layout.shared is not None:
            copies = (path for path in (*mentioned, *self._call.opened("read")) if not boundary.hides(path))
            self._world.furnish(self.plan.layout.shared, copies=copies)
        if self.plan.layout.zone(os.path.realpath(cwd)).access == "none":
            raise ToolError(
                f"The sandbox hides the working directory, {cwd}. Narrow the Read rule that denies it, or if"
                " sandbox.filesystem.denyRead does, add it to sandbox.filesystem.allowRead."
            )

    def _proxy_address(self, cleanup: ExitStack) -> tuple[str, int]:
        if self._backend.namespaces:  # the supervisor will listen there, and send us the socket
            return ".".join(map(str, (127, *(byte % 253 + 1 for byte in os.urandom(3))))), _PROXY_PORT
        self._listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        return "127.0.0.1", self._listener.getsockname()[1]

    async def _answer(self, request: list[str], reply: socket.socket, network: "Network") -> None:
        """Closing the reply's socket with nothing sent is a refusal."""
        import asyncio

        with reply, suppress(OSError):
            match request:
                case ["connect", host, port]:
                    if self._job.proxy and (connection := await network.to_host(host, int(port))):
                        with connection:
                            send(reply, ["yes"], connection.fileno())
                    else:
                        self._record.journal.add("port", port)
                case ["git-config", path] if not self._boundary.read_only:
                    if not self._boundary.forbids_writing(path) and save_harmless_config(path):
                        self._stamps.pop(path, None)
                        send(reply, ["yes"])
                    else:
                        self._record.journal.add("write", path)
                case ["git", folder, *argv] if await asyncio.to_thread(self._git_can_finish, folder, argv):
                    send(reply, ["yes"])

    def _git_can_finish(self, folder: str, argv: Sequence[str]) -> bool:
        """For what the call's text did not show: git run by a script, or a merge of what was fetched just now."""
        command, guards, boundary = GitCommand.parse(argv, folder), self.plan.guards, self._boundary
        repository = Repository.holding(command.folder, boundary.writable) if command.name in CHANGES_FILES else None
        if repository is None or os.path.join(repository.top, ".git") not in guards.nested:
            return True

        def is_closed(path: str) -> bool:
            return os.path.dirname(path) in self.plan.sealed or (
                boundary.closes(path) and not within_any(path, [at.path for at in self._call.opens])
            )

        if paths := repository.changes(command, is_closed, boundary.hides):
            self._record.journal.add("git", f"{shlex.join(['git', *argv[1:]])}\n{paths[0]}")
        return not paths

    def _patrol_unless_closed(self) -> None:
        with self._inspecting:
            if self.channel.fileno() >= 0:
                self._patrol()

    def _patrol(self) -> None:
        """Move planted files before another program reads them, and close what the user has made since the start."""
        notes, guards = self._record.enforce(), self.plan.guards
        # What lies deeper is moved only at the end: a checkout that is under way is not yet a faithful copy.
        for path in guards.intruders(self._planner.search().paths) if guards.tops else ():
            notes += self._record.hold_if_doubtful(path)
        for note in notes if self._job.lasting or self._job.lingers else ():
            import logging  # a server's notes have no result to go in, and the user must not wait for them

            logging.getLogger("capgraph").warning(note)
        if self._record.journal.is_supervised:
            for path, access in self._planner.closed(self._call).items():
                is_new = path not in self._closed and self.plan.layout.zone(path).access not in (access, "none")
                if is_new and within_any(path, self._boundary.working) and not self._record.journal.made(path):
                    self._closed.add(path)
                    send(self.channel, [path, access])

    def _settle(self) -> list[str]:
        guards, record = self.plan.guards, self._record
        if not guards.tops:
            return []
        found = search_unlocking(self._planner.search, guards)
        record.enforce(found.paths)
        for path in sorted(self._planner.frozen(found, self._call) - self.plan.frozen):
            is_direct = os.path.realpath(folder := os.path.dirname(path)) == folder
            if is_direct and within_any(path, guards.writable):
                record.take_planted(path, "a rule closes to commands")
        changed = [path for path, stamp in guards.stamps().items() if self._stamps.get(path, stamp) != stamp]
        notes = [
            f"The protected file {path} changed while the command ran. Unless the user changed it, check it."
            for path in changed
        ]
        return [*record.report(), *notes]
