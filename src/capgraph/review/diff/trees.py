"""A repository's files, on disk and in a commit, behind one view that stays inside the repository.

Git is asked only for objects as they are stored. Those commands run no hook, filter or diff driver.
"""

import os
import posixpath
from collections.abc import Sequence
from typing import Literal, Protocol

from capgraph.core.diagnostics import CapgraphError
from capgraph.system.files import LocalFiles
from capgraph.system.git import find_git, run_git

Kind = Literal["file", "folder", "link", "submodule"]

_KINDS: dict[str, Kind] = {"040000": "folder", "120000": "link", "160000": "submodule"}
_MOST_LINKS = 40
# A git hook has these set for the repository that it runs in, which need not be the project's.
_CALLERS_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")
_AS_STORED = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_LITERAL_PATHSPECS": "1"}


class FileTree(Protocol):
    """Paths are from the top of the repository, with `/`, and pass through no link."""

    top: str

    def kind(self, path: str) -> Kind | None: ...

    def names(self, folder: str) -> Sequence[str]: ...

    def read(self, path: str) -> bytes:
        """A file's content, a link's target, or a submodule's commit."""

    def ignores(self, path: str) -> bool:
        """Whether git would leave this file out of a commit."""


class OutsideTree(Exception):
    """A path that leads out of the tree. The text says where to."""

    def __init__(self, where: str, entrance: str) -> None:
        super().__init__(where)
        self.entrance = entrance
        """The first link or submodule on the way."""


def resolve(tree: FileTree, path: str) -> str:
    """The path with every link followed, whether or not something is there. Raises `OutsideTree`."""
    done: list[str] = []
    links: list[str] = []
    ahead = path.split("/")
    while ahead:
        name = ahead.pop(0)
        here = "/".join((*done, name))
        entrance = links[0] if links else here
        if name == ".git" or (name == ".." and not done):
            raise OutsideTree(f"a link out of the repository, to {'/'.join((name, *ahead))}", entrance)
        if name in ("", ".", ".."):
            done = done[:-1] if name == ".." else done
        elif (kind := tree.kind(here)) == "submodule":
            raise OutsideTree(f"in the submodule {here}, at {tree.read(here).decode()[:12]}", entrance)
        elif kind != "link":
            done.append(name)
        elif len(links) == _MOST_LINKS:
            raise OutsideTree("a loop of links", entrance)
        else:
            links.append(here)
            target = os.fsdecode(tree.read(here))
            if os.path.isabs(target):
                if not target.startswith(os.path.join(tree.top, "")):
                    raise OutsideTree(f"a link out of the repository, to {posixpath.join(target, *ahead)}", entrance)
                done, target = [], target[len(tree.top) :].replace(os.sep, "/")
            ahead[:0] = target.split("/")
    return "/".join(done)


class Repository:
    """The working tree."""

    def __init__(self, root: str) -> None:
        if not (program := find_git(root)):
            raise CapgraphError("diff needs git. Install it outside the project, and put it on PATH.")
        self._program, self.top = program, root
        try:
            self.top = os.path.realpath(os.fsdecode(self.git("rev-parse", "--show-toplevel")).removesuffix("\n"))
        except _GitError as error:
            raise CapgraphError(f"diff needs a git repository, and git finds none at {root}: {error}") from None

    def kind(self, path: str) -> Kind | None:
        full = os.path.join(self.top, path)
        if os.path.islink(full):
            return "link"
        return "submodule" if self._submodule(path) else LocalFiles().kind(full)

    def names(self, folder: str) -> Sequence[str]:
        return sorted(os.listdir(os.path.join(self.top, folder)))

    def read(self, path: str) -> bytes:
        full = os.path.join(self.top, path)
        if os.path.islink(full):
            return os.fsencode(os.readlink(full))
        if commit_id := self._submodule(path):
            return commit_id
        if not os.path.isfile(full):  # opening a pipe would wait for ever
            raise CapgraphError(f"{full} is not a regular file. Replace it with one, or remove it.")
        with open(full, "rb") as file:
            return file.read()

    def ignores(self, path: str) -> bool:
        return not self.git("ls-files", "--cached", "--others", "--exclude-standard", "--", path)

    def commit(self, ref: str) -> "Commit":
        if not ref or ref.startswith("-"):
            raise CapgraphError(f"{ref!r} is not a git ref. Give a branch, a tag or a commit, such as HEAD or main.")
        try:
            named = self.git("rev-parse", "--verify", "--quiet", ref).decode().strip()
            return Commit(self, self.git("rev-parse", "--verify", f"{named}^{{commit}}").decode().strip())
        except _GitError:
            raise CapgraphError(f"There is no commit {ref!r} in this repository. {self._remedy(ref)}") from None

    def git(self, *arguments: str) -> bytes:
        env = {name: value for name, value in os.environ.items() if name not in _CALLERS_REPOSITORY} | _AS_STORED
        try:
            return run_git(self._program, self.top, arguments, env, seconds=None)
        except OSError as error:
            raise _GitError(str(error).removeprefix("fatal: ")) from None

    def _submodule(self, path: str) -> bytes | None:
        """The staged commit, if the path is a submodule. A submodule that is not checked out is an empty folder."""
        full = os.path.join(self.top, path)
        if not (path and os.path.isdir(full)) or (os.listdir(full) and not os.path.lexists(os.path.join(full, ".git"))):
            return None
        staged = self.git("ls-files", "--stage", "--", path).split()
        return staged[1] if staged[:1] == [b"160000"] else None

    def _remedy(self, ref: str) -> str:
        if ".." in ref:
            return "Give one commit, not a range: the other side is the working tree."
        if self.git("rev-parse", "--is-shallow-repository").strip() == b"true":
            return "This is a shallow clone: run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."
        if not self.git("rev-list", "--all", "--max-count=1"):
            return "It has no commits yet: make the first one."
        return "Check the spelling, or fetch it: a remote branch is named like origin/main."


class Commit:
    """Folders are listed as they are needed, so the size of the repository does not matter."""

    def __init__(self, repository: Repository, commit_id: str) -> None:
        self.top, self._git, self.id = repository.top, repository.git, commit_id
        self._folders: dict[str, dict[str, tuple[Kind, str]]] = {}

    def kind(self, path: str) -> Kind | None:
        return self._entry(path)[0]

    def names(self, folder: str) -> Sequence[str]:
        return sorted(self._listing(folder))

    def read(self, path: str) -> bytes:
        kind, object_id = self._entry(path)
        return object_id.encode() if kind == "submodule" else self._object("cat-file", "blob", object_id)

    def ignores(self, path: str) -> bool:
        return self.kind(path) is None

    def _entry(self, path: str) -> tuple[Kind | None, str]:
        folder, _, name = path.rpartition("/")
        return self._listing(folder).get(name, (None, "")) if path else ("folder", self.id)

    def _listing(self, folder: str) -> dict[str, tuple[Kind, str]]:
        if folder not in self._folders:
            kind, tree_id = self._entry(folder)
            rows = os.fsdecode(self._object("ls-tree", "-z", tree_id)).split("\0")[:-1] if kind == "folder" else []
            self._folders[folder] = {
                name: (_KINDS.get(facts.split()[0], "file"), facts.split()[2])
                for facts, _, name in (row.partition("\t") for row in rows)
                if os.path.basename(name) == name  # a forged tree could name a path
            }
        return self._folders[folder]

    def _object(self, *command: str) -> bytes:
        try:
            return self._git(*command)
        except _GitError:
            raise CapgraphError(
                f"This clone lacks part of commit {self.id[:12]}, and diff fetches nothing. "
                "Clone without --filter, or check that commit out once."
            ) from None


class _GitError(CapgraphError):
    """A git command failed. The text is its error message."""
