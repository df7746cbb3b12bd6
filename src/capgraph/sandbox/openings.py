"""The closed paths that a call names or is known to need. They open for that one call, once it is approved."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from capgraph.core.actions import Action, Opening, Programs, Reads, Runs, Unknown, Writes
from capgraph.core.paths import within, within_any
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.git import CHANGES_FILES, SHOWS_NO_FILES, GitCommand, WorkTree
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.repositories import is_harmless_key

History = Callable[[], tuple[str, str] | None]
"""Searches the project, and gives its `CommandPlan.history`."""

_WORKTREE_REMOVERS = (("worktree", "remove"), ("worktree", "prune"))
_WRITES_HISTORY = (CHANGES_FILES - {"apply", "clean"}) | {"add", "commit", "mv", "rm", "fetch"}
_CREATORS = (("init",), ("clone",))
_HOOK_INSTALLERS = ("pre-commit", "pre_commit", "prek", "lefthook")
_CONFIG_WRITERS = {
    "remote": ("add", "remove", "rm", "rename", "set-url", "set-branches"),
    "submodule": ("add", "init", "deinit", "sync", "set-url"),
    "sparse-checkout": ("init", "set", "disable"),
    "lfs": ("install",),
}
_PROTECTED = "it is a protected path, which the sandbox opens only for a call that is approved"


class Needs:
    """What one call needs of the sandbox."""

    def __init__(
        self, boundary: Boundary, actions: Sequence[Action], cwd: str, history: History, locate: Callable[[str], str]
    ) -> None:
        self._boundary, self._actions, self._closed_history = boundary, actions, history
        self._runs = [action for action in actions if isinstance(action, Runs)]
        self._git: list[tuple[GitCommand, WorkTree]] = []
        self._everyday_git: list[Runs] = []
        for run in self._runs:
            if run.argv[:1] == ("cd",) and len(run.argv) == 2:
                cwd = os.path.normpath(os.path.join(cwd, run.argv[1]))
            elif _program(run) == "git" or (
                os.path.basename(_program(run)) in _HOOK_INSTALLERS and "install" in run.argv
            ):
                is_git = _program(run) == "git"
                command = GitCommand.parse(run.argv if is_git else ("git", "hooks"), cwd, locate)
                if not os.path.isdir(command.folder) and any(each.argv[1:2] in _CREATORS for each in self._runs):
                    continue  # it is in a repository that this call makes, and not in the project's
                if within_any(os.path.realpath(command.folder), boundary.working) and (
                    repository := WorkTree.holding(command.folder, boundary.writable)
                ):
                    self._git.append((command, repository))
                    if is_git and not _may_copy_objects(command, within(boundary.working[0], repository.top)):
                        self._everyday_git.append(run)

    @cached_property
    def programs(self) -> Programs:
        others = (run for run in self._runs if not run.wrapper and run not in self._everyday_git)
        unknown = [action for action in self._actions if isinstance(action, Unknown)]
        is_known = all(run.nature != "other" for run in others) and not any(run.caveat for run in self._runs)
        if not is_known or any(action.kind == "run" for action in unknown):
            return "any"
        reads_trees = any(isinstance(action, Reads) and action.recursive for action in self._actions)
        is_quiet = self._git and all(command.name in SHOWS_NO_FILES for command, _ in self._git)
        return "git" if is_quiet and not unknown and not reads_trees else "utilities"

    @cached_property
    def written(self) -> list[str]:
        """The paths that the call's text writes, and the closed ones that its git commands would."""
        named = [action.path for action in self._actions if isinstance(action, Writes) and not action.reverts]
        return [*map(os.path.realpath, named), *self._changed_by_git]

    @property
    def changes_tree(self) -> bool:
        return any(command.name in CHANGES_FILES for command, _ in self._git)

    @property
    def must_leave(self) -> str | None:
        """A path that git would change, and that the sandbox opens to no call."""
        boundary = self._boundary
        places = (os.path.realpath(place) for command, _ in self._git if (place := command.new_worktree))
        outside = (at for at in places if not within_any(at, boundary.writable) and not boundary.is_in_own_temp(at))
        above = (  # the project is a subfolder of its repository
            folder
            for command, repository in self._git
            if command.name in _WRITES_HISTORY and command.operands[:1] not in (("list",), ("show",))
            if not boundary.read_only and not within_any(repository.top, boundary.writable)
            if not within_any(folder := repository.path("."), boundary.writable)
        )
        return next(chain(outside, above, filter(boundary.forbids_writing, self._changed_by_git)), None)

    def openings(self) -> Iterator[Opening]:
        boundary = self._boundary
        reads = (action for action in self._actions if isinstance(action, Reads) and not action.names_only)
        for path in (os.path.realpath(read.path) for read in reads):
            if boundary.asks_to_read(path) or (within(path, TEMP) and not within_any(path, boundary.working)):
                yield Opening(path, "read")  # the read has a verdict of its own
        yield from self._history()
        if boundary.read_only:
            return
        for path in self.written:
            if guarded := boundary.guarded(path):
                yield Opening(guarded, "write", _PROTECTED)
            elif os.path.lexists(path) and (rule := boundary.asks_to_read(path)):
                yield Opening(path, "read", f"the command changes it, and so could read it. {rule} asks first")
            if rule := boundary.asked_writes.match(path):
                yield Opening(path, "write", f"{rule} asks first")
        yield from self._git_controls()
        yield from self._removed_repositories()

    @cached_property
    def _changed_by_git(self) -> list[str]:
        boundary = self._boundary
        changing = [] if boundary.read_only else [pair for pair in self._git if pair[0].name in CHANGES_FILES]
        return [
            path for git, repository in changing for path in repository.changes(git, boundary.closes, boundary.hides)
        ]

    def _history(self) -> Iterator[Opening]:
        """Git's objects hold a copy of each tracked file. Only a git command that was judged may read them unasked."""
        runs_git = any(_program(run) == "git" for run in self._runs)
        if self.programs == "any" and runs_git and self._boundary.denied.spans and (found := self._closed_history()):
            why = f"git holds the denied {found[1]}, and this call could read or copy that"
            yield Opening(found[0], "read", f"{why}. Everyday git, in a call of its own, does not ask")

    def _git_controls(self) -> Iterator[Opening]:
        for command, repository in self._git:
            name, operands = command.name, command.operands
            verb = operands[0] if operands else ""
            if name == "hooks" or (name, verb) == ("lfs", "install"):
                yield Opening(repository.path("hooks"), "write", _PROTECTED)
            if (
                verb in _CONFIG_WRITERS.get(name, ())
                or (name == "submodule" and command.has("--init"))
                or (name == "config" and _sets_what_could_run(command))
            ):
                yield Opening(repository.path("config"), "write", _PROTECTED)
            if (name, verb) == ("submodule", "add"):
                yield Opening(os.path.join(repository.top, ".gitmodules"), "write", _PROTECTED)

    def _removed_repositories(self) -> Iterator[Opening]:
        """Removing a nested repository or a worktree plants nothing, unless another program runs meanwhile."""
        folders = [action.path for action in self._actions if isinstance(action, Writes) and action.removes]
        for command, repository in self._git:
            if command.name == "worktree" and command.operands[:1] in (("remove",), ("prune",)):
                folders += (os.path.join(command.folder, name) for name in command.operands[1:])
                yield self._removal(repository.path("worktrees"))
        for folder in map(os.path.realpath, folders):
            holds_working = any(within(top, folder) for top in self._boundary.working)
            if os.path.lexists(f"{folder}/.git") and within_any(folder, self._boundary.working) and not holds_working:
                yield self._removal(folder)

    def _removal(self, folder: str) -> Opening:
        removers = [run for run in self._runs if _program(run) == "rm" or run.argv[1:3] in _WORKTREE_REMOVERS]
        others = [run for run in self._runs if run not in removers and run.nature != "reads"]
        writes = [action for action in self._actions if isinstance(action, Writes) and not action.removes]
        is_computed = any(isinstance(action, Unknown) for action in self._actions)
        only_removes = (
            self.programs != "any"
            and not (writes or is_computed)
            and all(run.argv[1:2] == ("branch",) for run in others)
        )
        return Opening(folder, "write", None if only_removes else _PROTECTED)


def _program(run: Runs) -> str:
    return "".join((run.plain or run.argv)[:1])


def _may_copy_objects(command: GitCommand, in_project: bool) -> bool:
    """Whether it could put a file that git holds somewhere else, where no rule would cover it."""
    first = "".join(command.operands[:1])
    if command.name in ("fetch", "pull", "push"):
        return not in_project or "/" in first or first.startswith(".")
    if command.name == "worktree":
        return first == "add"
    return command.name not in SHOWS_NO_FILES | {"tag", "mv", "rm", "remote", "config", "init"}


def _sets_what_could_run(command: GitCommand) -> bool:
    operands = command.operands[command.operands[:1] in (("set",), ("unset",)) :]
    changes = len(command.operands) > 1 or command.has("--unset", "--unset-all", "--remove-section")
    elsewhere = command.has("--global", "--system", "--file", "-f", "--get", "--get-all", "--get-regexp")
    return bool(operands) and changes and operands[0] != "get" and not elsewhere and not is_harmless_key(operands[0])
