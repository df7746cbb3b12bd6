"""The sandbox of a live session, which runs its agents' commands."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cached_property

from capgraph.core.actions import Sandboxed
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.rules import Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.sandbox.backends import Backend, BackendUnavailable, choose_backend
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.run.command import Command, plan_job
from capgraph.sandbox.run.job import Authorise
from capgraph.sandbox.run.server import serve
from capgraph.sandbox.session import SandboxSession
from capgraph.system.name_index import NameIndex


class AgentSandbox(SandboxInspector):
    """The `Sandbox` port."""

    @cached_property
    def _unreported(self) -> list[str]:
        """The notes of cancelled commands, which had no result to carry them. They go into the next result."""
        return []

    @asynccontextmanager
    async def confine(
        self,
        argv: Sequence[str],
        *,
        cwd: str,
        env: Mapping[str, str],
        sandboxed: Sandboxed | None = None,
        authorise: Authorise | None = None,
        long_running: bool = False,
        passed: Collection[str] = (),
    ) -> AsyncIterator[Command]:
        job = await asyncio.to_thread(
            plan_job, self, argv, cwd, env, sandboxed, long_running=long_running, passed=passed
        )
        command = Command(job, self._unreported)
        serving = asyncio.create_task(serve(command, authorise))
        try:
            yield command
        finally:
            serving.cancel()
            try:
                await asyncio.wait([serving])
            finally:
                command.close()


class SandboxManager:
    """Makes each agent's sandbox, and holds what they share: the backend, the session and the index of file names."""

    def __init__(
        self,
        settings: SandboxSettings,
        workspace: Workspace,
        *,
        session: SandboxSession | str | None = None,
        index: NameIndex | None = None,
    ) -> None:
        """Managers with the same `session` share /tmp and a loopback, in this process or, by name, in several."""
        self.settings, self.workspace = settings, workspace
        self.session = session if isinstance(session, SandboxSession) else SandboxSession(workspace.root, session)
        self.index = index or NameIndex()
        self._sandboxes: dict[tuple[Policy, tuple[Rule, ...], bool, str | None], AgentSandbox] = {}

    def sandbox(
        self,
        policy: Policy,
        *,
        agent: AgentDefinition = MAIN,
        read_only: bool = False,
        principal: str | None = None,
        workspace: Workspace | None = None,
    ) -> AgentSandbox:
        """`workspace` is the principal's. Raises `ToolError` when no backend that the settings accept works here."""
        if isinstance(backend := self._backend, BackendUnavailable):
            raise BackendUnavailable(backend.problem, backend.remedy)
        key = (policy, agent.disallowed, read_only, principal)
        if key not in self._sandboxes:
            boundary = Boundary(self.settings, workspace or self.workspace, policy, agent.disallowed, read_only)
            session = self.session if principal is None else self.session.of(principal)
            self._sandboxes[key] = AgentSandbox(boundary, backend, session, self.index)
        return self._sandboxes[key]

    def close(self) -> None:
        self.index.close()
        self.session.close()

    @cached_property
    def _backend(self) -> Backend | BackendUnavailable:
        """A failure is kept too, so that a broken backend is tried only once."""
        try:
            return choose_backend(self.settings, self.workspace)
        except BackendUnavailable as error:
            return error
