"""The sandbox of one session, and of each agent in it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property

from capgraph.core.actions import Action, Sandboxed
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.ports import Confined, ToolError
from capgraph.core.rules import Decision, Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.sandbox.backend import BackendUnavailable, SandboxBackend
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.inspection import SandboxInspector, choose_backend
from capgraph.sandbox.run.command import Command, Surroundings
from capgraph.sandbox.session import SandboxSession
from capgraph.system.name_index import NameIndex


class SandboxManager:
    def __init__(
        self, settings: SandboxSettings, workspace: Workspace, *, session: SandboxSession | str | None = None
    ) -> None:
        """Hosts with the same `session` share a world, in this process or, by name, in several."""
        self.settings, self.workspace = settings, workspace
        self.session = session if isinstance(session, SandboxSession) else SandboxSession(workspace.root, session)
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
        key = (policy, agent.disallowed, read_only, principal)
        if key not in self._sandboxes:
            limits = Boundary(self.settings, workspace or self.workspace, policy, agent.disallowed, read_only=read_only)
            self._sandboxes[key] = AgentSandbox(
                limits, self.backend, self.session if principal is None else self.session.of(principal), self.forest
            )
        return self._sandboxes[key]

    @property
    def backend(self) -> SandboxBackend:
        if isinstance(self._choice, BackendUnavailable):
            raise ToolError(f"The sandbox is on, but cannot run here. {self._choice}")
        return self._choice

    @cached_property
    def forest(self) -> NameIndex:
        return NameIndex()

    def close(self) -> None:
        if forest := vars(self).get("forest"):
            forest.close()
        self.session.close()

    async def aclose(self) -> None:
        self.close()

    @cached_property
    def _choice(self) -> SandboxBackend | BackendUnavailable:
        try:
            return choose_backend(self.settings, self.workspace)
        except BackendUnavailable as error:
            return error


class AgentSandbox(SandboxInspector):
    """The `Sandbox` port."""

    @cached_property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.boundary, self.backend, self.planner, self.world)

    def confine(
        self,
        argv: Sequence[str],
        *,
        cwd: str,
        env: Mapping[str, str],
        call: Sandboxed | None = None,
        authorise: Callable[[Action], Awaitable[Decision]] | None = None,
        lasting: bool = False,
        passed: Collection[str] = (),
    ) -> AbstractAsyncContextManager[Confined]:
        return Command(self.surroundings, argv, cwd, env, call).running(authorise, lasting, passed)
