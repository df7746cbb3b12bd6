"""The bare git repository that holds a project's checkpoints.

Git's trees cannot hold `.git`, an empty folder or most modes. So an entry is stored as `MODE NAME`, with its mode in
octal, and what is inside a folder stands beside it under `in NAME`.
"""

import os
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from msgspec import Struct
from msgspec.structs import astuple

from capgraph.core.diagnostics import CapgraphError
from capgraph.system.git import find_git
from capgraph.undo.coverage import NOT_SAVED, Coverage

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"

_CONFIG = """\
[core]
repositoryformatversion = 0
bare = true
compression = 1
bigFileThreshold = 8m
"""
_CHUNK = 1 << 20


class CheckpointError(CapgraphError):
    pass


class TreeEntry(Struct, frozen=True):
    mode: int
    blob: str


Difference = tuple[TreeEntry | None, TreeEntry | None]
"""What a path was, and what it became."""


class Update(Struct, frozen=True, gc=False):
    """The path, which is relative to the root, went from one mode to another. None is absent."""

    path: str
    old: int | None
    new: int | None


class TreeStore:
    def __init__(self, coverage: Coverage) -> None:
        self._folder = os.path.join(coverage.folder, "git")
        self._root = coverage.root

    def store(self, base: str, updates: Iterable[Update]) -> str:
        """The tree that is `base` with these paths as they now are on disk."""
        self._create()
        with self._git("fast-import", "--quiet", "--done") as (source, answers):
            source.write(b"commit refs/checkpoints/%d\ncommitter <> 0 +0000\ndata 0\n" % time.time_ns())
            if base != EMPTY_TREE:
                source.write(b'M 040000 %s ""\n' % base.encode())
            for path, old, new in map(astuple, updates):
                if old is not None:
                    source.write(b"D %s\nD %s\n" % (_name(path, f"{old:o}"), _name(path, f"{NOT_SAVED:o}")))
                    if stat.S_ISDIR(old) and not stat.S_ISDIR(new or 0):
                        source.write(b"D %s\n" % _name(path, "in"))
                if new is not None:
                    self._send(source, path, new)
            source.write(b'ls ""\ndone\n')
            source.close()
            answer = answers.read()
        return answer.split()[2].decode()

    def differences(self, before: str, after: str) -> dict[str, Difference]:
        """Each path that differs, with what it is in the two trees."""
        sides: tuple[dict[str, TreeEntry], dict[str, TreeEntry]] = {}, {}
        fields = self._output("diff-tree", "-r", "-z", "--no-renames", before, after) if before != after else b""
        parts = os.fsdecode(fields).split("\0")
        for summary, stored in zip(parts[::2], parts[1::2], strict=False):
            labels, names = zip(*(step.split(" ", 1) for step in stored.split("/")), strict=True)
            for side, blob in zip(sides, summary.split()[2:4], strict=True):
                if blob.strip("0"):
                    side["/".join(names)] = TreeEntry(int(labels[-1], 8), blob)
        return {path: (sides[0].get(path), sides[1].get(path)) for path in sides[0] | sides[1]}

    def contents(self, blobs: Iterable[str]) -> Generator[Iterator[bytes], None, None]:
        """Each blob in turn, in chunks. Take every chunk of a blob before asking for the next blob."""
        with self._git("cat-file", "--batch") as (requests, answers):
            for blob in blobs:
                requests.write(f"{blob}\n".encode())
                requests.flush()
                size = answers.readline().split()[-1:]
                if not (size and size[0].isdigit()):
                    raise CheckpointError(f"the checkpoints in {self._folder} are damaged: {blob} is missing")
                yield _chunks(answers, int(size[0]))
                answers.read(1)

    def staged(self, index: str) -> bytes:
        """What the git index in this blob stages, without the times that every `git status` refreshes."""
        copy = os.path.join(self._folder, "index")
        try:
            with open(copy, "wb") as file:
                file.write(self._output("cat-file", "blob", index))
            return self._output("ls-files", "--stage", "-z")
        except CheckpointError:  # a split index, or one of another hash function
            return index.encode()
        finally:
            with suppress(FileNotFoundError):
                os.unlink(copy)

    def keep_only(self, trees: set[str]) -> None:
        listed = self._output("for-each-ref", "--format=%(tree) %(refname)").decode().splitlines()
        kept = {tree: ref for tree, ref in map(str.split, listed) if tree in trees}
        with self._git("update-ref", "--stdin") as (orders, _):
            for tree, ref in map(str.split, listed):
                if kept.get(tree) != ref:
                    orders.write(f"delete {ref}\n".encode())
        self._output("gc", "--quiet", "--prune=now")

    def _send(self, source: IO[bytes], path: str, mode: int) -> None:
        """Write one entry. A missing or unreadable file is recorded without content, so undo never treats it as new."""
        real, size = os.path.join(self._root, path), 0
        chunks: Iterable[bytes] = ()
        file = None
        try:
            if stat.S_ISLNK(mode):
                chunks = [target := os.fsencode(os.readlink(real))]
                size = len(target)
            elif stat.S_ISREG(mode):
                file = open(os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
                chunks = _chunks(file, size := os.fstat(file.fileno()).st_size)
        except OSError:
            mode = NOT_SAVED
        try:
            source.write(b"M 100644 inline %s\ndata %d\n" % (_name(path, f"{mode:o}"), size))
            source.writelines(chunks)
        finally:
            if file:
                file.close()

    def _create(self) -> None:
        if not os.path.exists(head := os.path.join(self._folder, "HEAD")):
            for name in ("objects", "refs"):
                os.makedirs(os.path.join(self._folder, name), exist_ok=True)
            for path, text in ((os.path.join(self._folder, "config"), _CONFIG), (head, "ref: refs/heads/unused\n")):
                with open(path, "w") as file:
                    file.write(text)

    def _output(self, *arguments: str) -> bytes:
        with self._git(*arguments) as (_, output):
            return output.read()

    @contextmanager
    def _git(self, *arguments: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Gives git's input and output. Git sees none of the user's git settings or variables, and no Ctrl-C."""
        from subprocess import PIPE, Popen  # slow to import, and a checkpoint of an unchanged project runs no git

        env = {"GIT_DIR": self._folder, "GIT_CONFIG_NOSYSTEM": "1", "PATH": os.environ.get("PATH", os.defpath)}
        if not (program := find_git(self._root)):
            raise CheckpointError("checkpoints need git, which is not installed")
        command = [program, *arguments]
        git = Popen(command, cwd=self._folder, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
        assert git.stdin and git.stdout and git.stderr
        try:
            with suppress(BrokenPipeError):  # git's own message says more
                yield git.stdin, git.stdout
        finally:
            with suppress(BrokenPipeError):
                git.stdin.close()
            git.stdout.close()
            with git.stderr:
                complaint = git.stderr.read().decode(errors="replace").strip()
            git.wait()
        if git.returncode:
            raise CheckpointError(f"git {arguments[0]} failed in {self._folder}: {complaint.partition(chr(10))[0]}")


def _name(path: str, label: str) -> bytes:
    """The path inside a tree, quoted for fast-import."""
    *folders, name = path.split("/")
    stored = "/".join([*(f"in {folder}" for folder in folders), f"{label} {name}"])
    return b'"%s"' % os.fsencode(stored.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))


def _chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, even of a file that shrinks meanwhile."""
    for start in range(0, size, _CHUNK):
        yield file.read(wanted := min(_CHUNK, size - start)).ljust(wanted, b"\0")
