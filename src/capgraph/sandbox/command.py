"""The life of one confined command: plan, start, keep watch, and settle up."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from capgraph.core.paths import within_any
from capgraph.core.ports import Confined, ToolError
from capgraph.policy.domains import DomainMatcher
from capgraph.sandbox import quarantine
from capgraph.sandbox.backend import Backend, Job, Wrapped
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.environment import confined_environment
from capgraph.sandbox.guards import search_unlocking
from capgraph.sandbox.notes import blocked_connections, blocked_paths
from capgraph.sandbox.planner import Plan, Planner
from capgraph.sandbox.scratch import make_scratch
from capgraph.sandbox.tree import Forest
from capgraph.system.files import Journal
from capgraph.system.folders import project_folder

if TYPE_CHECKING:
    from capgraph.sandbox.gate import Authorise
    from capgraph.sandbox.proxy import Proxy

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PATROL_SECONDS = 0.5
_FOREGROUND_SECONDS = 600
"""What turns up during a longer command is as likely the user's work, so only protected files are taken away."""


class Runner:
    """What the commands of one session share."""

    def __init__(self, backend: Backend, root: str) -> None:
        self._backend = backend
        self._cleanup = ExitStack()
        self._forest = Forest()
        self._log = Journal(project_folder(root, "network.jsonl"))
        self._cleanup.callback(self._forest.close)
        self._cleanup.callback(self._log.close)
        self._temp = make_scratch(self._cleanup)
        self._planners: dict[Boundary, Planner] = {}
        self._untold: list[str] = []

    def close(self) -> None:
        self._cleanup.close()

    @asynccontextmanager
    async def confine(
        self, boundary: Boundary, argv: Sequence[str], cwd: str, env: Mapping[str, str], authorise: "Authorise | None"
    ) -> AsyncIterator[Confined]:
        if boundary not in self._planners:
            self._planners[boundary] = Planner(boundary, self._forest, self._temp, carves=self._backend.carves)
        planner = self._planners[boundary]
        async with AsyncExitStack() as cleanup:
            try:
                plan = await asyncio.to_thread(self._plan, boundary, planner, cwd)
                watch = _Watch(plan, planner, cleanup.enter_context(ExitStack()))
                proxy = self._proxy(boundary, authorise, cleanup) if boundary.allowed_domains else None
                env = confined_environment(env, boundary, plan.layout, self._temp)
                env["CAPGRAPH_SANDBOX"] = self._backend.name
                job = Job(argv=argv, cwd=cwd, env=env, layout=plan.layout, read_only=boundary.read_only, proxy=proxy)
                command = _Command(await self._backend.wrap(job, cleanup), job, boundary, watch, self._untold)
            except OSError as error:
                raise ToolError(f"The sandbox could not be set up, and the command did not run: {error}") from error
            cleanup.callback(command.close)
            cleanup.callback(asyncio.create_task(watch.patrol()).cancel)
            yield command

    def _plan(self, boundary: Boundary, planner: Planner, cwd: str) -> Plan:
        for folder in (*boundary.own, *boundary.workspace.readable):  # only what exists can be hidden or shown
            with suppress(OSError):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        quarantine.sweep()
        others = quarantine.running()
        plan = planner.plan()
        for other in (*others, *quarantine.running()):
            plan.guards.distrust(other)
        if plan.layout.zone(os.path.realpath(cwd)).access == "none":
            raise ToolError(
                f"The sandbox hides the working directory, {cwd}. Narrow the Read rule that denies it, or if"
                " sandbox.filesystem.denyRead does, add it to sandbox.filesystem.allowRead."
            )
        return plan

    def _proxy(self, boundary: Boundary, authorise: "Authorise | None", cleanup: AsyncExitStack) -> "Proxy":
        from capgraph.sandbox.gate import NetworkGate
        from capgraph.sandbox.proxy import Proxy

        # Unless a rule names the machine's own loopback, a command means a server that it has started itself.
        named = any(host in DomainMatcher.of(rule).host for rule in boundary.allowed_domains for host in _LOOPBACK)
        proxy = Proxy(NetworkGate(boundary, authorise), self._log_connection, direct=() if named else _LOOPBACK)
        cleanup.push_async_callback(proxy.aclose)
        return proxy

    def _log_connection(self, host: str, port: int, outcome: str) -> None:
        entry = {"version": 1, "time": round(time.time(), 3), "host": host, "port": port, "outcome": outcome}
        self._log.append(json.dumps(entry).encode())


class _Watch:
    """Over the paths that one command must not create or change."""

    def __init__(self, plan: Plan, planner: Planner, cleanup: ExitStack) -> None:
        self._plan, self._planner, self._started = plan, planner, time.monotonic()
        self._stamps = dict(self._stamp())
        self._record = quarantine.Record(plan.guards)
        if plan.guards.tops:
            self._record.publish(cleanup)

    async def patrol(self) -> None:
        """Git and other programs do not ask us before they read their config."""
        while self._plan.guards.tops:
            await asyncio.sleep(_PATROL_SECONDS)
            with suppress(ToolError):  # settling raises it again
                self.glance()

    def glance(self) -> list[str]:
        """Check the paths that are known by name, which needs no search."""
        return self._record.enforce()

    def settle(self) -> list[str]:
        """Raises `ToolError`, and leaves the record for the next sweep, if an intruder cannot be moved."""
        if not self._plan.guards.tops:
            return []
        found = search_unlocking(self._planner.search, self._plan.guards)
        self._record.enforce(found.paths)
        notes = [
            f"The protected file {path} changed while the command ran. Unless the user changed it, check it."
            for path, stamp in self._stamp()
            if self._stamps.get(path, stamp) != stamp
        ]
        is_brief = time.monotonic() - self._started < _FOREGROUND_SECONDS
        for path in sorted(self._planner.frozen(found) - self._plan.frozen):
            is_direct = os.path.realpath(folder := os.path.dirname(path)) == folder
            if is_brief and is_direct and within_any(path, self._plan.guards.writable):
                self._record.seize(path, "a rule denies writing")
            elif within_any(os.path.realpath(path), self._plan.guards.writable):
                notes.append(f"{path} appeared while the command ran, though a rule denies writing it.")
        return [*self._record.report(), *notes]

    def end(self) -> None:
        self._record.discard()

    def _stamp(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        guards = self._plan.guards
        inside = (os.path.join(folder, name) for folder, names in guards.contents.items() for name in names)
        for path in (*guards.present, *inside):
            if not os.path.isdir(path):
                state = os.lstat(path) if os.path.lexists(path) else None
                yield path, (state.st_ino, state.st_ctime_ns, state.st_size) if state else ()


class _Command:
    def __init__(self, wrapped: Wrapped, job: Job, boundary: Boundary, watch: _Watch, untold: list[str]) -> None:
        self.argv, self.env, self.pass_fds = wrapped.argv, wrapped.env, wrapped.pass_fds
        self._wrapped, self._job, self._boundary, self._watch, self._untold = wrapped, job, boundary, watch, untold
        self._told: list[str] = []
        self._has_ended = False

    def finish(self, status: int | None, output: str) -> Sequence[str]:
        if failure := self._wrapped.failure(status, output):
            raise ToolError(f"The sandbox failed, and the command did not run: {failure}. Try `capgraph doctor`.")
        self._told = self._watch.settle()
        self._has_ended = status is not None
        earlier = self._untold.copy()
        self._untold.clear()
        layout, cwd, proxy = self._job.layout, self._job.cwd, self._job.proxy
        blocked = blocked_paths(output, cwd, self._boundary, layout)
        network = (proxy.notes if proxy else []) or blocked_connections(output, status, self._boundary)
        return [*earlier, *self._told, *blocked, *network]

    def close(self) -> None:
        """A command that was cancelled has nobody to tell, so the next one's notes carry what it left."""
        notes = self._watch.glance() if self._has_ended else self._watch.settle()
        self._untold += (note for note in notes if note not in self._told)
        self._watch.end()
