"""The life of one confined command: plan it, wrap it, serve it while it runs, and report on it.

Only serving needs an event loop. That is imported late, so that a short `capgraph exec` does without it.
"""

import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from capgraph.core.actions import Action, Sandboxed
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.sandbox import quarantine
from capgraph.sandbox.backend import Job, SandboxBackend
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.planner import UNKNOWN_CALL, CommandPlan, Planner
from capgraph.sandbox.run.channel import Channel
from capgraph.sandbox.run.environment import confined_environment, proxy_variables
from capgraph.sandbox.run.notes import Notes
from capgraph.sandbox.run.watch import Watch
from capgraph.sandbox.session import SandboxSession

if TYPE_CHECKING:
    from capgraph.sandbox.run.network import Network

Authorise = Callable[[Action], Awaitable[Decision]]

_PROXY_PORT = 61_999
"""Above the ports that the kernel hands out. Each command of a session has a loopback address of its own."""


class Surroundings(Struct, frozen=True):
    """What the commands of one agent have in common."""

    boundary: Boundary
    backend: SandboxBackend
    planner: Planner
    world: SandboxSession
    untold: list[str] = []
    """The notes of a cancelled command, which had nobody to tell. The next command's result carries them."""


class Command:
    """The `Confined` port. Its steps are `plan`, `wrap`, `serve`, `finish` and `close`, and may raise `ToolError`."""

    def __init__(
        self, around: Surroundings, argv: Sequence[str], cwd: str, env: Mapping[str, str], call: Sandboxed | None
    ) -> None:
        self._around, self._argv, self._cwd, self._env, self._call = around, argv, cwd, env, call or UNKNOWN_CALL
        self._cleanup = ExitStack()
        self._password = os.urandom(16).hex()
        """For the proxy, whose address other programs can reach too."""
        self._network: Network | None = None
        self._told: list[str] = []
        self._has_ended = False

    @asynccontextmanager
    async def running(self, authorise: Authorise | None, lasting: bool, passed: Collection[str]) -> AsyncIterator[Self]:
        import asyncio

        self.wrap(await asyncio.to_thread(self.plan), lasting=lasting, passed=passed)
        serving = asyncio.create_task(self.serve(authorise))
        try:
            yield self
        finally:
            serving.cancel()
            try:
                await asyncio.wait([serving])
            finally:
                self.close()

    def plan(self) -> CommandPlan:
        boundary, world = self._around.boundary, self._around.world
        for folder in (*boundary.own, *boundary.workspace.readable):  # only what exists can be hidden or shown
            with suppress(OSError):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        words = (self._cwd, *self._argv, *(part for value in self._env.values() for part in value.split(":")))
        mentioned = [word for word in words if word.startswith(f"{TEMP}/") and "\0" not in word]
        try:
            world.enter()
            quarantine.sweep()
            others = quarantine.running()
            plan = self._around.planner.plan(self._call, mentioned)
            for other in (*others, *quarantine.running()):
                plan.guards.distrust(other)
            if plan.layout.shared is not None:
                copies = (path for path in (*mentioned, *self._call.opened("read")) if not boundary.hides(path))
                world.furnish(plan.layout.shared, copies=copies)
        except OSError as error:
            raise _not_set_up(error) from error
        if plan.layout.zone(os.path.realpath(self._cwd)).access == "none":
            raise ToolError(
                f"The sandbox hides the working directory, {self._cwd}. Narrow the Read rule that denies it, or if"
                " sandbox.filesystem.denyRead does, add it to sandbox.filesystem.allowRead."
            )
        return plan

    def wrap(
        self, plan: CommandPlan, *, lasting: bool = False, lingers: bool = False, passed: Collection[str] = ()
    ) -> None:
        """Set `argv`, `env` and `pass_fds`, which the caller then starts."""
        boundary, backend, world = self._around.boundary, self._around.backend, self._around.world
        try:
            with ExitStack() as on_failure:
                on_failure.push(self._cleanup)
                self._watch = Watch(plan, self._around.planner, self._call, self._cleanup)
                on_failure.callback(self._watch.end)
                self.channel = Channel(self._cleanup)
                env = confined_environment(self._env, boundary, plan, world, passed)
                if proxy := None if boundary.read_only else self._proxy_address():
                    env |= proxy_variables(proxy, self._password, boundary, backend)
                self._job = Job(
                    argv=self._argv,
                    cwd=self._cwd,
                    env=env | {"CAPGRAPH_SANDBOX": backend.name},
                    plan=plan,
                    world=world,
                    proxy=proxy,
                    needs_network=bool(boundary.allowed_domains),
                    channel=self.channel.theirs.fileno(),
                    journal=self._watch.journal_descriptor,
                    lasting=lasting,
                    lingers=lingers,
                    terminal=next(map(os.ttyname, filter(os.isatty, range(3))), None) if lingers else None,
                )
                self._wrapped = wrapped = backend.wrap(self._job, self._cleanup)
                on_failure.pop_all()
        except OSError as error:
            raise _not_set_up(error) from error
        self.argv, self.env, self.pass_fds = wrapped.argv, wrapped.env, wrapped.pass_fds

    async def serve(self, authorise: Authorise | None, *, until: Callable[[], bool] = lambda: False) -> None:
        from capgraph.sandbox.run.network import Network
        from capgraph.sandbox.run.server import CommandServer

        boundary = self._around.boundary
        self._network = Network.of(boundary, authorise, self._password)
        await CommandServer(boundary, self._job, self._call, self.channel, self._watch, self._network).serve(until)

    @property
    def hosts(self) -> Sequence[str]:
        return self._network.hosts if self._network else ()

    @property
    def written(self) -> Collection[str] | None:
        journal = self._watch.journal
        return {*journal.subjects("made"), *journal.subjects("saved")} if journal.is_supervised else None

    def finish(self, status: int | None, output: str) -> Sequence[str]:
        journal, around = self._watch.journal, self._around
        if failure := next(iter(journal.subjects("failed")), None) or self._wrapped.failure(status, output):
            raise ToolError(f"The sandbox failed, and the command did not run: {failure}. Try `capgraph doctor`.")
        self._told, self._has_ended = self._watch.settle(), status is not None
        earlier, refusals = around.untold.copy(), self._network.notes if self._network else []
        around.untold.clear()
        blocks = Notes(around.boundary, self._job, self._call, around.backend).about(journal, status, output, refusals)
        return [*earlier, *self._told, *blocks]

    def close(self) -> None:
        with self._cleanup:
            notes = self._watch.glance() if self._has_ended else self._watch.settle()
            self._around.untold.extend(note for note in notes if note not in self._told)
            self._watch.end()

    def _proxy_address(self) -> tuple[str, int]:
        if self._around.backend.namespaces:
            return ".".join(map(str, (127, *(byte % 253 + 1 for byte in os.urandom(3))))), _PROXY_PORT
        self.channel.proxy = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        return "127.0.0.1", self.channel.proxy.getsockname()[1]


def _not_set_up(error: OSError) -> ToolError:
    return ToolError(f"The sandbox could not be set up, and the command did not run: {error}")
