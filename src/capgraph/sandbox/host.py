"""The sandbox of one session, and of each agent in it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from capgraph.core.actions import Action, InSandbox, LeavesSandbox, Reads, Runs, Sandboxed, Unknown, Writes
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.paths import within, within_any
from capgraph.core.ports import Confined, ToolError
from capgraph.core.rules import Decision, Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.paths import shown
from capgraph.sandbox.backend import BackendUnavailable, SandboxBackend
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.layout import TEMP, lineage
from capgraph.sandbox.openings import Needs
from capgraph.sandbox.world import World
from capgraph.system.folders import this_platform

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from capgraph.sandbox.command import Surroundings
    from capgraph.sandbox.planner import Planner
    from capgraph.sandbox.tree import Forest

ACCEPT_WEAKER = "accept_weaker = true under [sandbox] in capgraph.toml"

_BACKENDS = {"linux": ("bubblewrap", "landlock"), "macos": ("seatbelt",), "windows": ()}


class SandboxHost:
    def __init__(self, settings: SandboxSettings, workspace: Workspace, *, session: World | str | None = None) -> None:
        """Hosts with the same `session` share a world, in this process or, by name, in several."""
        self.settings, self.workspace = settings, workspace
        self.world = session if isinstance(session, World) else World(workspace.root, session)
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
            self._sandboxes[key] = AgentSandbox(self, limits, None if principal is None else self.world.of(principal))
        return self._sandboxes[key]

    @property
    def backend(self) -> SandboxBackend:
        if isinstance(self._choice, BackendUnavailable):
            raise ToolError(f"The sandbox is on, but cannot run here. {self._choice}")
        return self._choice

    @cached_property
    def forest(self) -> Forest:
        from capgraph.sandbox.tree import Forest

        return Forest()

    def close(self) -> None:
        if forest := vars(self).get("forest"):
            forest.close()
        self.world.close()

    async def aclose(self) -> None:
        self.close()

    @cached_property
    def _choice(self) -> SandboxBackend | BackendUnavailable:
        try:
            return choose_backend(self.settings, self.workspace)
        except BackendUnavailable as error:
            return error


class AgentSandbox:
    """The `Sandbox` port."""

    def __init__(self, host: SandboxHost, boundary: Boundary, world: World | None = None) -> None:
        self.host, self.boundary, self.backend, self.world = host, boundary, host.backend, world or host.world
        self._excluded = RuleList(boundary.settings.excluded_commands, granting=True)
        self._unenforced = boundary.unenforced(holds_to_proxy=self.backend.holds_to_proxy)

    @cached_property
    def planner(self) -> Planner:
        from capgraph.sandbox.planner import Planner  # few verdicts depend on a search of the project

        forest, backend = self.host.forest, self.backend
        return Planner(self.boundary, forest, self.world.temp, carves=backend.carves, namespaces=backend.namespaces)

    @cached_property
    def surroundings(self) -> Surroundings:
        from capgraph.sandbox.command import Surroundings  # no verdict needs what runs a command

        return Surroundings(self.boundary, self.backend, self.planner, self.world)

    def describe(self, actions: Sequence[Action], *, cwd: str, leave: bool) -> Sandboxed | LeavesSandbox | None:
        boundary, settings, read_only = self.boundary, self.boundary.settings, self.boundary.read_only
        may_leave = settings.allow_unsandboxed and not read_only
        if not read_only and self._is_excluded(actions):
            return None
        if leave:
            return LeavesSandbox(permitted=may_leave)
        needs = Needs(boundary, actions, cwd, lambda: self.planner.history(), self.locate)
        if path := needs.must_leave:
            why = f"git would change {shown(path, boundary.workspace)}, which the sandbox opens to no call"
            return LeavesSandbox(permitted=may_leave, why=why)
        exposed = self._exposed(needs)
        return Sandboxed(
            # A backend that cannot carve leaves the policy files writable, so a script could lift its own rules.
            auto_allow=settings.auto_allow and not self._unenforced and (self.backend.carves or read_only),
            read_only=read_only,
            unenforced=(*self._unenforced, *exposed),
            guards_protected=read_only or self.backend.carves,
            opens=tuple(dict.fromkeys(needs.openings())),
            programs=needs.programs,
            unsealed=bool(exposed),
        )

    def permits(self, action: Reads | Writes) -> InSandbox:
        path, boundary = os.path.realpath(action.path), self.boundary
        if isinstance(action, Writes) and self.backend.name == "seatbelt":
            return None  # only on Linux can a file tool pin its path against a command that swaps in a link
        if within(path, self.world.temp):
            return "temp"
        is_unasked = boundary.settings.auto_allow and not self._unenforced and self.backend.carves
        if not is_unasked or boundary.hides(path):
            return None
        if isinstance(action, Writes):
            return "unasked" if within_any(path, boundary.writable) and not boundary.closes(path) else None
        # A search filters its results by the rules, and knows nothing of what only the sandbox hides or replaces.
        unseen = ("/proc", "/dev", *boundary.own, *(span.path for span in boundary.veiled.spans))
        return None if within_any(path, unseen[:2]) or any(within(place, path) for place in unseen) else "unasked"

    def locate(self, path: str) -> str:
        if not (self.backend.namespaces and self.boundary.is_in_own_temp(path)):
            return path
        self.world.enter()
        return self.world.temp + path[len(TEMP) :]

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
        from capgraph.sandbox.command import Command

        return Command(self.surroundings, argv, cwd, env, call).running(authorise, lasting, passed)

    def _exposed(self, needs: Needs) -> list[Rule]:
        """The rules that Landlock must give up for this call, since it adds or removes a file beside a closed one."""
        if self.backend.carves or self.boundary.read_only or not (needs.written or needs.changes_tree):
            return []
        plan = self.planner.plan()
        folders = (next(filter(os.path.exists, lineage(os.path.dirname(path)))) for path in needs.written)
        if not needs.changes_tree and set(plan.sealed).isdisjoint(folders):
            return []
        closed = (zone.path for zone in plan.by_rules.zones if os.path.dirname(zone.path) in plan.sealed)
        return list(dict.fromkeys(filter(None, map(self.boundary.rule_closing, closed))))

    def _is_excluded(self, actions: Sequence[Action]) -> bool:
        """Every part must be, or `docker ps; anything` would take `anything` outside."""
        runs = [action for action in actions if isinstance(action, Runs) and not action.wrapper]
        if not (runs and self._excluded) or any(isinstance(action, Unknown) for action in actions):
            return False
        return all(self._excluded.commands(run.shell).allowing(run) for run in runs)


def choose_backend(settings: SandboxSettings, workspace: Workspace) -> SandboxBackend:
    """The strongest that works. Raises `BackendUnavailable`, naming all that is missing."""
    names = [name for name in _BACKENDS[this_platform()] if settings.backend in ("auto", name)]
    if not names:
        wanted = "No sandbox backend runs" if settings.backend == "auto" else f"{settings.backend} does not run"
        raise BackendUnavailable(
            f"{wanted} on {this_platform()}", 'Use WSL 2 on Windows, and elsewhere backend = "auto"'
        )
    failures: list[BackendUnavailable] = []
    for name in names:
        try:
            backend = _open(name, settings, workspace)
        except BackendUnavailable as failure:
            failures.append(failure)
            continue
        if backend.carves or settings.accept_weaker or settings.backend == name:
            return backend
        failures.append(BackendUnavailable("Landlock works, but is weaker", f"Or accept Landlock: set {ACCEPT_WEAKER}"))
    raise BackendUnavailable(". ".join(one.problem for one in failures), ". ".join(one.remedy for one in failures))


def _open(name: str, settings: SandboxSettings, workspace: Workspace) -> SandboxBackend:
    if name == "seatbelt":
        from capgraph.sandbox.seatbelt import Seatbelt

        return Seatbelt(settings)
    from capgraph.sandbox.seccomp import ARCHITECTURES

    if (machine := os.uname().machine) not in ARCHITECTURES:
        raise BackendUnavailable(f"{name} has no system call filter for {machine}", f"Use {' or '.join(ARCHITECTURES)}")
    if name == "landlock":
        from capgraph.sandbox.landlock import Landlock

        return Landlock(settings)
    from capgraph.sandbox.bubblewrap import Bubblewrap

    return Bubblewrap(settings, [os.path.realpath(path) for path in (*workspace.folders, *settings.allow_write)])
