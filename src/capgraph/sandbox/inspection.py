"""What the sandbox would do with a call, which the policy must know before it judges the call.

A command runs unasked if the sandbox enforces every rule. If the command names a closed path, or is known to need one,
that path becomes an `Opening`: the call asks, and once approved has the path opened for itself alone.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Self

from capgraph.core.actions import (
    Action,
    InSandbox,
    LeavesSandbox,
    Opening,
    Programs,
    Reads,
    Runs,
    Sandboxed,
    Unknown,
    Writes,
)
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.paths import ancestors, within, within_any
from capgraph.core.rules import Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.paths import shown
from capgraph.sandbox.backends import Backend, choose_backend
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.git_commands import CHANGES_FILES, SHOWS_NO_FILES, GitCommand, WorkTree
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.planner import Planner
from capgraph.sandbox.session import SandboxSession
from capgraph.system.name_index import NameIndex
from capgraph.system.programs import find_program

_HOOK_INSTALLERS = ("pre-commit", "pre_commit", "prek", "lefthook")
_PROTECTED = "it is a protected path, which the sandbox opens only for a call that is approved"


class SandboxInspector:
    """The `SandboxInfo` port."""

    def __init__(
        self, boundary: Boundary, backend: Backend, session: SandboxSession, index: NameIndex, relocates: bool = True
    ) -> None:
        self.boundary, self.backend, self.session, self.index = boundary, backend, session, index
        self.planner = Planner(boundary, backend, session, index)
        self.unenforced = boundary.unenforced(enforces_proxy=backend.enforces_proxy)
        self._relocates = relocates and backend.has_namespaces
        self._excluded = RuleList(boundary.settings.excluded_commands, granting=True)
        self._auto_allows = boundary.settings.auto_allow and not self.unenforced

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
        boundary = Boundary(settings, workspace, policy, agent.disallowed, read_only)
        session = session if isinstance(session, SandboxSession) else SandboxSession(workspace.root, session)
        return cls(boundary, choose_backend(settings, workspace), session, NameIndex(), relocates)

    def close(self) -> None:
        self.index.close()
        self.session.close()

    def describe(self, actions: Sequence[Action], *, cwd: str, leave: bool) -> Sandboxed | LeavesSandbox | None:
        read_only = self.boundary.read_only
        may_leave = self.boundary.settings.allow_unsandboxed and not read_only
        if not read_only and self._is_excluded(actions):
            if path := self._shadowing_program(actions, cwd):
                why = (
                    f"{shown(path, self.boundary.workspace)} would run in place of the installed program, and a"
                    " sandboxed command may have put it there; remove it, or exclude it and call it by its path"
                )
                return LeavesSandbox(permitted=may_leave, why=why)
            return None
        if leave:
            return LeavesSandbox(permitted=may_leave)
        needs = _CallNeeds(self, actions, cwd)
        if path := needs.out_of_reach():
            why = f"git would change {shown(path, self.boundary.workspace)}, which the sandbox opens to no call"
            return LeavesSandbox(permitted=may_leave, why=why)
        # Landlock leaves the policy files writable, so a script could lift its own rules.
        protects, exposed = read_only or not self.backend.is_weaker, needs.rules_exposed()
        return Sandboxed(
            auto_allow=self._auto_allows and protects,
            read_only=read_only,
            unenforced=(*self.unenforced, *exposed),
            guards_protected=protects,
            opens=tuple(dict.fromkeys(needs.openings())),
            programs=needs.programs,
            unsealed=bool(exposed),
        )

    def permits(self, action: Reads | Writes) -> InSandbox:
        path, boundary = os.path.realpath(action.path), self.boundary
        if isinstance(action, Writes) and self.backend.name == "seatbelt":
            return None  # only on Linux can a file tool pin its path against a command that swaps in a link
        if within(path, self.session.temp):
            return "temp"
        if not self._auto_allows or self.backend.is_weaker or boundary.hides(path):
            return None
        if isinstance(action, Writes):
            return "unasked" if within_any(path, boundary.writable) and not boundary.closes(path) else None
        # A search filters its results by the rules, and knows nothing of what only the sandbox hides or replaces.
        replaced = "/proc", "/dev"
        unseen = (*replaced, *boundary.private_folders, *(pattern.prefix for pattern in boundary.deny_read.patterns))
        return None if within_any(path, replaced) or any(within(place, path) for place in unseen) else "unasked"

    def locate(self, path: str) -> str:
        if not (self._relocates and self.boundary.is_in_session_temp(path)):
            return path
        self.session.enter()
        return self.session.real_path(path)

    def _shadowing_program(self, actions: Sequence[Action], cwd: str) -> str | None:
        """A program in a writable folder on PATH, such as `.venv/bin`, that a bare name finds before the real one."""
        for name in (action.argv[0] for action in actions if isinstance(action, Runs) and action.argv):
            if "/" not in name and (installed := find_program(name, outside=self.boundary.granted)):
                first = find_program(name, preferring=[os.path.join(cwd, folder) for folder in os.get_exec_path()])
                if first and os.path.realpath(first) != os.path.realpath(installed):
                    return first
        return None

    def _is_excluded(self, actions: Sequence[Action]) -> bool:
        """Every part of the command must be excluded, or `docker ps; anything` would take `anything` outside."""
        runs = [action for action in actions if isinstance(action, Runs) and not action.wrapper]
        if not (runs and self._excluded) or any(isinstance(action, Unknown) for action in actions):
            return False
        return all(self._excluded.commands(run.shell).allowing(run) for run in runs)


class _CallNeeds:
    """What one command needs of the sandbox, as far as its text and the repository show."""

    def __init__(self, sandbox: SandboxInspector, actions: Sequence[Action], cwd: str) -> None:
        self._sandbox, self._boundary = sandbox, sandbox.boundary
        self._runs = [action for action in actions if isinstance(action, Runs)]
        self._reads = [action for action in actions if isinstance(action, Reads)]
        self._writes = [action for action in actions if isinstance(action, Writes)]
        self._unknown = [action for action in actions if isinstance(action, Unknown)]
        self._git: list[tuple[GitCommand, WorkTree]] = []
        self._everyday_git: list[Runs] = []
        """The git commands that cannot copy a committed file out of the repository."""
        self._runs_git = any(_program(run) == "git" for run in self._runs)
        self._find_git_commands(cwd)

    def _find_git_commands(self, cwd: str) -> None:
        """Fill `_git` with the git commands and hook installers that run in the project, following each `cd`."""
        sandbox, working = self._sandbox, self._boundary.working_dirs
        for run in self._runs:
            is_git = _program(run) == "git"
            if run.argv[:1] == ("cd",) and len(run.argv) == 2:
                cwd = os.path.normpath(os.path.join(cwd, run.argv[1]))
            elif is_git or (os.path.basename(_program(run)) in _HOOK_INSTALLERS and "install" in run.argv):
                command = GitCommand.parse(run.argv if is_git else ("git", "hooks"), cwd, sandbox.locate)
                makes_repository = any(each.argv[1:2] in (("init",), ("clone",)) for each in self._runs)
                if makes_repository and not os.path.isdir(command.folder):
                    continue  # it runs in the new repository, and not in the project's
                if within_any(os.path.realpath(command.folder), working) and (
                    tree := WorkTree.holding(command.folder, self._boundary)
                ):
                    self._git.append((command, tree))
                    if is_git and not command.may_copy_objects(in_project=within(working[0], tree.top)):
                        self._everyday_git.append(run)

    @cached_property
    def programs(self) -> Programs:
        others = (run for run in self._runs if not run.wrapper and run not in self._everyday_git)
        is_known = all(run.nature != "other" for run in others) and not any(run.caveat for run in self._runs)
        if not is_known or any(action.kind == "run" for action in self._unknown):
            return "any"
        if not self._runs_git:
            return "utilities"
        is_quiet = self._git and all(command.name in SHOWS_NO_FILES for command, _ in self._git)
        reads_trees = any(read.recursive for read in self._reads)
        return "git" if is_quiet and not self._unknown and not reads_trees else "utilities and git"

    def out_of_reach(self) -> str | None:
        """A path that git would change, and that the sandbox opens to no call."""
        boundary = self._boundary
        worktrees = (os.path.realpath(place) for command, _ in self._git if (place := command.new_worktree))
        outside = (
            at for at in worktrees if not within_any(at, boundary.writable) and not boundary.is_in_session_temp(at)
        )
        above = (  # the project is a subfolder of its repository
            folder
            for command, tree in self._git
            if command.writes_history and not boundary.read_only and not within_any(tree.top, boundary.writable)
            if not within_any(folder := tree.git_path("."), boundary.writable)
        )
        return next(chain(outside, above, filter(boundary.forbids_writing, self._changed_by_git)), None)

    def rules_exposed(self) -> list[Rule]:
        """The rules that Landlock must give up for this call, since it adds or removes a file in a sealed folder."""
        if not self._sandbox.backend.is_weaker or self._boundary.read_only:
            return []
        changes_tree = any(command.name in CHANGES_FILES for command, _ in self._git)
        folders = [next(filter(os.path.exists, ancestors(os.path.dirname(path)))) for path in self._written]
        if not (folders or changes_tree):
            return []
        plan = self._sandbox.planner.plan()
        if not changes_tree and set(plan.sealed).isdisjoint(folders):
            return []
        closed = (zone.path for zone in plan.by_rules.zones if os.path.dirname(zone.path) in plan.sealed)
        return list(dict.fromkeys(filter(None, map(self._boundary.rule_closing, closed))))

    def openings(self) -> Iterator[Opening]:
        boundary = self._boundary
        for path in (os.path.realpath(read.path) for read in self._reads if not read.names_only):
            if boundary.asks_to_read(path) or (within(path, TEMP) and not within_any(path, boundary.working_dirs)):
                yield Opening(path, "read")  # the read has a verdict of its own
        # Git's objects hold a copy of each tracked file. Only a git command that was judged may read them unasked.
        if self.programs == "any" and self._runs_git and (history := self._sandbox.planner.history()):
            why = f"git holds the denied {history.denied_file}, and this call could read or copy that"
            yield Opening(history.objects, "read", f"{why}. Everyday git, in a call of its own, does not ask")
        if boundary.read_only:
            return
        for path in self._written:
            if protected := boundary.protecting(path):
                yield Opening(protected, "write", _PROTECTED)
            elif os.path.lexists(path) and (rule := boundary.asks_to_read(path)):
                yield Opening(path, "read", f"the command changes it, and so could read it. {rule} asks first")
            if rule := boundary.write_asks.match(path):
                yield Opening(path, "write", f"{rule} asks first")
        for command, tree in self._git:
            yield from (Opening(path, "write", _PROTECTED) for path in tree.control_files_written(command))
        for folder in self._removed_repositories():
            yield Opening(folder, "write", None if self._only_removes() else _PROTECTED)

    @cached_property
    def _written(self) -> list[str]:
        """The paths that the command's text writes, and the closed paths that its git commands would."""
        return [*(os.path.realpath(write.path) for write in self._writes if not write.reverts), *self._changed_by_git]

    @cached_property
    def _changed_by_git(self) -> list[str]:
        boundary = self._boundary
        changing = [] if boundary.read_only else self._git
        return [path for command, tree in changing for path in tree.changes(command, boundary.closes, boundary.hides)]

    def _removed_repositories(self) -> Iterator[str]:
        """The nested repositories and worktrees that the command removes, and git's records of those."""
        boundary, folders = self._boundary, [write.path for write in self._writes if write.removes]
        for command, tree in self._git:
            if command.name == "worktree" and command.verb in ("remove", "prune"):
                folders += (os.path.join(command.folder, name) for name in command.operands[1:])
                yield tree.git_path("worktrees")
        for folder in map(os.path.realpath, folders):
            is_nested = within_any(folder, boundary.working_dirs) and not boundary.holds_working_dir(folder)
            if is_nested and os.path.lexists(f"{folder}/.git"):
                yield folder

    def _only_removes(self) -> bool:
        """Removing a repository needs no approval, unless something else in the command could write to it first."""

        def is_harmless(run: Runs) -> bool:
            removes = _program(run) == "rm" or run.argv[1:3] in (("worktree", "remove"), ("worktree", "prune"))
            return removes or run.nature == "reads" or run.argv[1:2] == ("branch",)

        is_known = self.programs != "any" and not self._unknown
        return is_known and all(write.removes for write in self._writes) and all(map(is_harmless, self._runs))


def _program(run: Runs) -> str:
    return "".join((run.plain or run.argv)[:1])
