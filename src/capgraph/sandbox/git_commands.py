"""What a git command is about to change, so that it runs whole or asks first.

Git goes on past a file that it cannot write, often with exit status 0, and leaves the branch and the files at odds.
We ask git itself, outside the sandbox, and so use only plumbing that runs no filter, hook or helper.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from msgspec import Struct

from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.git_config import is_everyday_key
from capgraph.system.git import git_output, git_top
from capgraph.system.programs import find_program

PathTest = Callable[[str], object]

_CHECKS_OUT = {"switch", "checkout", "restore", "merge", "pull", "rebase", "cherry-pick", "revert", "reset", "stash"}
CHANGES_FILES = frozenset(_CHECKS_OUT | {"clean", "worktree", "apply", "am", "read-tree", "bisect"})
SHOWS_NO_FILES = frozenset(_CHECKS_OUT | {"clean", "status", "add", "commit", "diff", "branch", "fetch", "push"})
"""Subcommands that reveal nothing of an unchanged file beyond what git's objects already hold."""
_WRITES_HISTORY = (CHANGES_FILES - {"apply", "clean"}) | {"add", "commit", "mv", "rm", "fetch"}
_WRITES_CONFIG = {
    "remote": ("add", "remove", "rm", "rename", "set-url", "set-branches"),
    "submodule": ("add", "init", "deinit", "sync", "set-url"),
    "sparse-checkout": ("init", "set", "disable"),
    "lfs": ("install",),
}

_GLOBALS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_OPTIONS_WITH_VALUES = ("-b", "-B", "-c", "-C", "--create", "--orphan", "--message", "-X", "--strategy", "--reason")
_SECONDS = 30


class GitCommand(Struct, frozen=True):
    folder: str
    name: str
    options: tuple[str, ...]
    operands: tuple[str, ...]
    paths: tuple[str, ...]
    """What follows `--`."""

    @classmethod
    def parse(cls, argv: Sequence[str], folder: str, locate: Callable[[str], str]) -> Self:
        """`locate` gives the path by which we can read a patch, which may be in the session's own /tmp."""
        words = iter(argv[1:])
        while (name := next(words, "")).startswith("-"):
            value = next(words, "") if name in _GLOBALS_WITH_VALUES else ""
            folder = os.path.normpath(os.path.join(folder, value)) if name == "-C" else folder
        options, operands = [], []
        while (word := next(words, "--")) != "--":
            if word == "-" or not word.startswith("-"):
                operands.append("@{-1}" if word == "-" else word)
            else:
                options.append(word)
                if word in _OPTIONS_WITH_VALUES or (word == "-m" and name not in ("switch", "checkout")):
                    next(words, "")
        if name in ("apply", "am"):
            operands = [locate(os.path.join(folder, patch)) for patch in operands]
        return cls(folder, name, tuple(options), tuple(operands), tuple(words))

    @property
    def verb(self) -> str:
        """The first operand, such as `pop` in `git stash pop`."""
        return "".join(self.operands[:1])

    @property
    def writes_history(self) -> bool:
        return self.name in _WRITES_HISTORY and self.verb not in ("list", "show")

    @property
    def writes_config(self) -> bool:
        """Whether the command changes the repository's config in a way that could run a program."""
        if self.name != "config":
            return self.verb in _WRITES_CONFIG.get(self.name, ()) or (self.name == "submodule" and self.has("--init"))
        keys = self.operands[self.verb in ("set", "unset") :]
        changes = len(self.operands) > 1 or self.has("--unset", "--unset-all", "--remove-section")
        elsewhere = self.has("--global", "--system", "--file", "-f", "--get", "--get-all", "--get-regexp")
        return bool(keys) and changes and keys[0] != "get" and not elsewhere and not is_everyday_key(keys[0])

    def may_copy_objects(self, *, in_project: bool) -> bool:
        """Whether the command could copy a committed file to a place that no rule covers."""
        if self.name in ("fetch", "pull", "push"):
            return not in_project or "/" in self.verb or self.verb.startswith(".")
        if self.name == "worktree":
            return self.verb == "add"
        return self.name not in SHOWS_NO_FILES | {"tag", "mv", "rm", "remote", "config", "init"}

    @property
    def new_worktree(self) -> str | None:
        is_adding = self.name == "worktree" and self.verb == "add" and self.operands[1:]
        return os.path.normpath(os.path.join(self.folder, self.operands[1])) if is_adding else None

    def has(self, *options: str) -> bool:
        """Short options count in a cluster too."""
        letters = "".join(word[1:] for word in self.options if not word.startswith("--"))
        named = {word.partition("=")[0] for word in self.options}
        return any(option in named or (len(option) == 2 and option[1] in letters) for option in options)


class WorkTree:
    def __init__(self, top: str, program: str) -> None:
        self.top, self._program = top, program

    @classmethod
    def holding(cls, folder: str, boundary: Boundary) -> Self | None:
        top = git_top(os.path.realpath(folder))
        program = top and find_program("git", outside=boundary.granted)
        return cls(top, os.path.realpath(program)) if top and program else None

    def changes(self, command: GitCommand, is_closed: PathTest, is_hidden: PathTest) -> list[str]:
        """The closed paths that the command would write or remove. In the sandbox, git ignores a hidden file."""
        if command.name not in CHANGES_FILES:
            return []
        if command.name == "worktree":
            return self._new_worktree(command, is_closed)
        paths = (os.path.join(self.top, name) for name in self._changed_names(command, is_closed))
        return sorted(set(filter(is_closed, (*paths, *self._cleaned(command, is_hidden)))))

    def control_files_written(self, command: GitCommand) -> Iterator[str]:
        """The hooks and settings that the command changes. A hook installer counts as `git hooks`."""
        if command.name == "hooks" or (command.name, command.verb) == ("lfs", "install"):
            yield self.git_path("hooks")
        if command.writes_config:
            yield self.git_path("config")
        if (command.name, command.verb) == ("submodule", "add"):
            yield os.path.join(self.top, ".gitmodules")

    def tracked_and_untracked(self, paths: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        """The tracked files at or below these paths, with their object ids, and the files that `git add -A` adds."""
        wanted = [f":(literal){os.path.relpath(path, self.top)}" for path in paths]
        tracked, untracked = {}, []
        for line in self._list("ls-files", "-t", "--stage", "--others", "--exclude-standard", "--", *wanted):
            if line.startswith("? "):
                untracked.append(line[2:])
            else:
                facts, _, name = line.partition("\t")
                tracked[name] = facts.split()[2]
        return tracked, untracked

    def unchanged(self, blobs: dict[str, str]) -> list[str]:
        """The names whose files have exactly the content of their blobs."""
        names = [name for name in blobs if os.path.isfile(os.path.join(self.top, name))]
        ids = self._git("hash-object", "--no-filters", "--", *names).split() if names else []
        return [name for name, found in zip(names, ids, strict=False) if blobs[name] == found]

    def git_path(self, name: str) -> str:
        """Where git keeps `config`, `hooks` or `objects`."""
        return os.path.realpath(os.path.join(self.top, self._git("rev-parse", "--git-path", name).rstrip("\n")))

    def ignore_file(self) -> str:
        return self._git("config", "--path", "--get", "core.excludesFile").rstrip("\n")

    def _changed_names(self, command: GitCommand, is_closed: PathTest) -> Iterator[str]:
        name, operands, first = command.name, command.operands, command.verb
        if name == "checkout" and (command.paths or operands[1:] or (first and not self._commit(first))):
            source = self._commit(first) if first else None
            yield from self._edited(source or "HEAD", is_closed, command, operands[bool(source) :])
        elif name == "restore" and (command.has("-W", "--worktree") or not command.has("-S", "--staged")):
            source = next((word[9:] for word in command.options if word.startswith("--source=")), "HEAD")
            yield from self._edited(source, is_closed, command, operands)
        elif name in ("switch", "checkout") or (name == "reset" and command.has("--hard", "--keep", "--merge")):
            yield from self._between("HEAD", self._commit(first or "HEAD"))
            if command.has("--hard", "-f", "--force", "--discard-changes"):
                yield from self._edited("HEAD", is_closed)
        elif name in ("merge", "pull", "rebase") and command.has("--abort"):
            yield from self._edited("ORIG_HEAD", is_closed)
        elif name in ("merge", "pull") and not command.has("--continue", "--quit"):
            for other in ["/".join(operands[:2])] if name == "pull" and operands[1:] else operands:
                yield from self._between("HEAD", self._commit(other), "--merge-base")
            if not operands:
                yield from self._between("HEAD", self._commit("@{upstream}"), "--merge-base")
        elif name == "rebase" and not command.has("--continue", "--skip", "--quit"):
            for other in operands or ["@{upstream}"]:
                yield from self._between("HEAD", self._commit(other))
        elif name in ("cherry-pick", "revert"):
            for commit in self._git("rev-list", "--no-walk", "--max-count=100", "--end-of-options", *operands).split():
                yield from self._between(f"{commit}^", commit)
        elif name == "stash" and first in ("pop", "apply"):
            stash = operands[1] if operands[1:] else "stash"
            yield from self._between(f"{stash}^", self._commit(stash))
            yield from self._list("ls-tree", "-r", "--name-only", f"{stash}^3")
        elif name == "stash" and first in ("", "push", "save"):
            yield from self._edited("HEAD", is_closed, command, operands[1:] if first == "push" else ())
        elif name in ("apply", "am") and not command.has("--check", "--stat", "--numstat", "--summary", "--cached"):
            for patch in filter(os.path.isfile, operands):
                for side in ((), ("--reverse",)):  # each direction lists only one name of a renamed file
                    yield from (line.split("\t", 2)[-1] for line in self._list("apply", "--numstat", *side, patch))
        elif name == "read-tree" and command.has("-u") and operands:
            yield from self._edited(operands[-1], is_closed)
            yield from self._between("HEAD", self._commit(operands[-1]))
        elif name == "bisect" and first not in ("log", "terms", "visualize", "view", "help"):
            marked = self._git("for-each-ref", "--format=%(objectname)", "refs/bisect").split()
            for end in (*marked, *(() if first == "run" else operands[1:])):
                yield from self._between("HEAD", self._commit(end))

    def _cleaned(self, command: GitCommand, is_hidden: PathTest) -> list[str]:
        """The untracked files that the command would take away."""
        is_cleaning = command.name == "clean" and not command.has("-n", "--dry-run")
        is_stashing = command.name == "stash" and command.has("-u", "--include-untracked", "-a", "--all")
        if not is_cleaning and not is_stashing:
            return []
        ignoring = [] if command.has("-x", "-X", "-a", "--all") else ["--exclude-standard"]
        limits = self._from_top(command, command.operands if is_cleaning else ())
        paths = (os.path.join(self.top, name) for name in self._list("ls-files", "--others", *ignoring, "--", *limits))
        return [path for path in paths if not (ignoring and is_hidden(path))]

    def _new_worktree(self, command: GitCommand, is_closed: PathTest) -> list[str]:
        """The protected files of a new worktree that would differ from the project's own. Exact copies are safe."""
        if not (place := command.new_worktree):
            return []
        commit = self._commit(command.operands[2] if command.operands[2:] else os.path.basename(place)) or "HEAD"
        return [path for name in self._edited(commit, is_closed) if is_closed(path := os.path.join(place, name))]

    def _edited(
        self, commit: str, is_closed: PathTest, by: GitCommand | None = None, only: Sequence[str] = ()
    ) -> set[str]:
        """The closed files that differ from a commit. Using `git diff` would run the repository's filters."""
        entries = (line.partition("\t") for line in self._list("ls-tree", "-r", "--end-of-options", commit))
        blobs = {
            name: facts.split()[2]
            for facts, _, name in entries
            if facts.startswith("100") and is_closed(os.path.join(self.top, name))
        }
        edited = set(blobs).difference(self.unchanged(blobs))
        if edited and by and (limits := self._from_top(by, only)):
            edited &= set(self._list("ls-files", f"--with-tree={commit}", "--", *limits))
        return edited

    def _from_top(self, command: GitCommand, operands: Sequence[str]) -> list[str]:
        paths = (*operands, *command.paths)
        return [os.path.relpath(os.path.join(os.path.realpath(command.folder), path), self.top) for path in paths]

    def _between(self, old: str, new: str | None, *options: str) -> list[str]:
        return self._list("diff-tree", "-r", "--name-only", *options, "--end-of-options", old, new) if new else []

    def _commit(self, name: str) -> str | None:
        """Resolve a name as `git switch` does, which falls back to a remote's branch."""
        found = self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        found = found or self._git("for-each-ref", "--count=1", "--format=%(objectname)", f"refs/remotes/*/{name}")
        return found.strip() or None

    def _list(self, name: str, *arguments: str) -> list[str]:
        return self._git(name, "-z", *arguments).split("\0")[:-1]

    def _git(self, *arguments: str) -> str:
        env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
        return git_output(self._program, self.top, arguments, env | {"PATH": os.defpath}, seconds=_SECONDS) or ""
