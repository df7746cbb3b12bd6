"""The sandbox of one session. `check` comes this way, so whatever only a running command needs is imported late."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from capgraph.core.actions import Action, LeavesSandbox, Runs, Sandboxed, Unknown
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.ports import Confined, Sandbox, ToolError
from capgraph.core.rules import Decision, Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.lists import RuleList
from capgraph.policy.policy import Policy
from capgraph.sandbox.backend import Backend, Unavailable
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.choice import choose_backend

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from capgraph.sandbox.command import Runner


class SandboxHost:
    def __init__(self, settings: SandboxSettings, workspace: Workspace) -> None:
        self.settings, self.workspace = settings, workspace
        self._sandboxes: dict[tuple[Policy, tuple[Rule, ...], bool], _AgentSandbox] = {}

    def sandbox(self, policy: Policy, *, agent: AgentDefinition = MAIN, read_only: bool = False) -> Sandbox:
        """Raises `ToolError` when no backend that the settings accept works here."""
        key = (policy, agent.disallowed, read_only)
        if key not in self._sandboxes:
            backend = self.backend
            boundary = Boundary(self.settings, self.workspace, policy, agent.disallowed, read_only=read_only)
            self._sandboxes[key] = _AgentSandbox(boundary, backend, lambda: self._runner)
        return self._sandboxes[key]

    @property
    def backend(self) -> Backend:
        if isinstance(self._choice, Unavailable):
            raise ToolError(f"The sandbox is on, but cannot run here. {self._choice}")
        return self._choice

    async def aclose(self) -> None:
        if runner := vars(self).pop("_runner", None):
            runner.close()

    @cached_property
    def _choice(self) -> Backend | Unavailable:
        try:
            return choose_backend(self.settings, self.workspace)
        except Unavailable as error:
            return error

    @cached_property
    def _runner(self) -> Runner:
        from capgraph.sandbox.command import Runner

        try:
            return Runner(self.backend, self.workspace.root)
        except OSError as error:
            raise ToolError(f"The sandbox cannot make its temp folder: {error}. Set XDG_CACHE_HOME.") from error


class _AgentSandbox:
    def __init__(self, boundary: Boundary, backend: Backend, runner: Callable[[], Runner]) -> None:
        self._boundary, self._backend, self._runner = boundary, backend, runner
        self._excluded = RuleList(boundary.settings.excluded_commands, granting=True)
        self._unenforced = boundary.unenforced(backend)

    def describe(self, actions: Sequence[Action], *, leave: bool) -> Sandboxed | LeavesSandbox | None:
        settings, read_only = self._boundary.settings, self._boundary.read_only
        if not read_only and self._is_excluded(actions):
            return None
        if leave:
            return LeavesSandbox(permitted=settings.allow_unsandboxed and not read_only)
        return Sandboxed(
            # A backend that cannot carve leaves the policy files writable, so a script could lift its own rules.
            auto_allow=settings.auto_allow and not self._unenforced and (self._backend.carves or read_only),
            read_only=read_only,
            unenforced=self._unenforced,
            guards_protected=read_only or self._backend.carves,
        )

    def confine(
        self,
        argv: Sequence[str],
        *,
        cwd: str,
        env: Mapping[str, str],
        authorise: Callable[[Action], Awaitable[Decision]] | None = None,
    ) -> AbstractAsyncContextManager[Confined]:
        return self._runner().confine(self._boundary, argv, cwd, env, authorise)

    def _is_excluded(self, actions: Sequence[Action]) -> bool:
        """Every part must be, or `docker ps; anything` would take `anything` outside."""
        runs = [action for action in actions if isinstance(action, Runs) and not action.wrapper]
        if not (runs and self._excluded) or any(isinstance(action, Unknown) for action in actions):
            return False
        return all(self._excluded.commands(run.shell).allowing(run) for run in runs)
