"""The sandbox of one session, and of each agent in it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from capgraph.core.actions import Action, InSandbox, LeavesSandbox, Reads, Runs, Sandboxed, Unknown, Writes
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.paths import within, within_any
from capgraph.core.ports import ToolError
from capgraph.core.rules import Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.paths import shown
from capgraph.sandbox.backend import BackendUnavailable, SandboxBackend
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.layout import TEMP, lineage
from capgraph.sandbox.openings import Needs
from capgraph.sandbox.session import SandboxSession
from capgraph.system.folders import this_platform
from capgraph.system.name_index import NameIndex

if TYPE_CHECKING:
    from capgraph.sandbox.planner import Planner

ACCEPT_WEAKER = "accept_weaker = true under [sandbox] in capgraph.toml"

_BACKENDS = {"linux": ("bubblewrap", "landlock"), "macos": ("seatbelt",), "windows": ()}


class SandboxInspector:
    """The `SandboxInfo` port."""

    def __init__(
        self,
        boundary: Boundary,
        backend: SandboxBackend,
        world: SandboxSession,
        forest: NameIndex,
        *,
        relocates: bool = True,
    ) -> None:
        self.boundary, self.backend, self.world, self.forest, self._relocates = (
            boundary,
            backend,
            world,
            forest,
            relocates,
        )
        self._excluded = RuleList(boundary.settings.excluded_commands, granting=True)
        self._unenforced = boundary.unenforced(holds_to_proxy=self.backend.holds_to_proxy)

    @classmethod
    def of(
        cls,
        settings: SandboxSettings,
        workspace: Workspace,
        policy: Policy,
        *,
        agent: AgentDefinition = MAIN,
        read_only: bool = False,
        session: SandboxSession | str | None = None,
        relocates: bool = True,
    ) -> Self:
        """Raises `ToolError` when no backend works. Without `relocates`, file tools see only the real /tmp."""
        try:
            backend = choose_backend(settings, workspace)
        except BackendUnavailable as error:
            raise ToolError(f"The sandbox is on, but cannot run here. {error}") from None
        boundary = Boundary(settings, workspace, policy, agent.disallowed, read_only=read_only)
        session = session if isinstance(session, SandboxSession) else SandboxSession(workspace.root, session)
        return cls(boundary, backend, session, NameIndex(), relocates=relocates)

    def close(self) -> None:
        self.forest.close()
        self.world.close()

    @cached_property
    def planner(self) -> Planner:
        from capgraph.sandbox.planner import Planner

        backend = self.backend
        return Planner(
            self.boundary, self.forest, self.world.temp, carves=backend.carves, namespaces=backend.namespaces
        )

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
        if not (self._relocates and self.backend.namespaces and self.boundary.is_in_own_temp(path)):
            return path
        self.world.enter()
        return self.world.temp + path[len(TEMP) :]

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
