"""Recording steps: the entry point for whatever is about to change the workspace."""

import os
import stat
import time
from _thread import RLock  # the hook does without `threading`
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from msgspec import Struct, json
from msgspec.structs import replace

from capgraph.core.actions import Writes
from capgraph.core.calls import PreparedCall
from capgraph.core.ports import ToolError
from capgraph.core.redaction import Redactor
from capgraph.core.text import flattened
from capgraph.policy.context import AgentContext
from capgraph.policy.traits import declared_paths
from capgraph.system.files import Journal, locked, write_atomic
from capgraph.system.reading import NewerFormat, versioned_lines
from capgraph.undo import daemon
from capgraph.undo.coverage import ANY_PATH, NOT_SAVED, Coverage, file_mode, paths_changed_by
from capgraph.undo.scan import Scanner
from capgraph.undo.tree_store import EMPTY_TREE, CheckpointError, TreeStore, Update

VERSION = 1
KEPT_DAYS = 14
KEPT_TURNS = 200
JOURNAL_GROWTH = 1 << 20
"""Old steps are pruned once the journal has grown by this many bytes, and daily."""
_DAY = 24 * 3600


class UndoStep(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A line of the journal. A step is written when it begins, and again when it ends."""

    version: int
    id: str
    turn: str
    """The turn's id. Steps with the same id are undone together."""
    label: str
    time: float
    before: str
    after: str | None = None
    """The tree after the call. None if the call's end was not seen, as for a background command."""
    paths: tuple[bytes, ...] | None = None
    """The paths that its checkpoints hold, relative to the root. None is the whole project."""
    named: tuple[bytes, ...] = ()
    """Files in ignored folders that the call names, and that its checkpoints therefore hold as well."""
    foreign: tuple[bytes, ...] = ()
    """Files that somebody else wrote while the call ran."""
    undoes: str | None = None
    """The turn that this step reverses."""


class PlannedChange(Struct, frozen=True):
    """What a call may change, for the checkpoint that is taken before it."""

    label: str
    paths: tuple[str, ...]
    removes: bool
    """A deletion is allowed because it can be undone, so such a call must not run without its checkpoint."""
    turn: str | None = None

    @classmethod
    def of(cls, call: PreparedCall, context: AgentContext) -> Self | None:
        """None if the call needs no checkpoint."""
        actions, workspace = (*call.actions, *declared_paths(call, context)), context.workspace
        if not (actions and workspace.unsaved and (paths := paths_changed_by(actions))):
            return None
        subject = str(call.arguments.get(call.tool.main_field or "", "")).removeprefix(workspace.root + os.sep)
        removes = any(isinstance(action, Writes) and action.removes for action in actions)
        return cls(f"{call.tool.name} {subject}", paths, removes)

    def in_turn(self, turn: tuple[str, str] | None) -> Self:
        """A copy that belongs to the current turn, which is given as its id and label."""
        return replace(self, turn=turn[0], label=turn[1]) if turn else self


class Checkpoints:
    """Safe across threads and processes. Its methods block, and raise `CheckpointError` when they fail."""

    def __init__(self, root: str, home: str | None = None) -> None:
        self._place = root, home or os.path.expanduser("~")
        self.coverage = Coverage(*self._place)
        self.repository = TreeStore(self.coverage)
        self._journal = Journal(self._path("steps.jsonl"))
        self._lock = RLock()
        self._locked = False
        self._scanner: Scanner | None = None
        self._pruned = 0.0

    def before_call(self, change: PlannedChange, warn: Callable[[str], object]) -> UndoStep | None:
        """As `begin`. If that fails, a deletion raises `ToolError`, and any other call may go on after the warning."""
        try:
            return self.begin(change.label, change.paths, turn=change.turn)
        except CheckpointError as error:
            if change.removes:
                raise ToolError(f"The call did not run, because no checkpoint could be taken: {error}.") from None
            warn(f"This call cannot be undone, because no checkpoint could be taken: {error}.")
            return None

    def after_call(self, step: UndoStep | str | None, written: Collection[str] | None = None) -> None:
        """As `end`. A failure is ignored, since a step with no end can still be undone."""
        with suppress(CheckpointError):
            self.end(step, written)

    def begin(
        self, label: str, paths: Sequence[str] | None = None, *, turn: str | None = None, undoes: str | None = None
    ) -> UndoStep | None:
        """Take the checkpoint before a call. `paths` are as `paths_changed_by` gives them, and None is any.

        Gives None if there is nothing to record, or if checkpoints are unavailable, which the policy already knows.
        """
        is_whole = paths is None or ANY_PATH in paths
        inside = None if is_whole else self._relative(paths or ())
        if inside == () or (not undoes and self.coverage.why_unavailable()):
            return None
        label = flattened(Redactor(os.environ).text(label[:1_000]))[:200]
        id = os.urandom(6).hex()
        with self.exclusively():
            named = self._relative(self.coverage.ignored_among(filter(None, paths))) if paths and is_whole else ()
            before = self._with_files(self.take(inside), named)
            step = UndoStep(
                version=VERSION, id=id, turn=turn or id, label=label, time=time.time(), before=before, paths=inside
            )
            self._journal.append(json.encode(step := replace(step, named=named, undoes=undoes)))
        return step

    def end(self, step: UndoStep | str | None, written: Collection[str] | None = None) -> None:
        """Take the checkpoint after a call. Another process may end a step, by its id.

        `written` are all the real paths that the call created or wrote, where the sandbox has seen that.
        """
        if isinstance(step, str):
            step = next((known for known in self.steps() if known.id == step and not known.after), None)
        if step:
            with self.exclusively():
                after = self._with_files(self.take(step.paths), step.named)
                foreign = tuple(map(os.fsencode, self._foreign(step, after, written)))
                self._journal.append(json.encode(replace(step, after=after, foreign=foreign)))
                if not step.undoes and self._is_due_for_pruning():
                    self.prune()

    def take(self, paths: Sequence[bytes] | None) -> str:
        """A checkpoint of these paths from the root, or of the whole project."""
        with self.exclusively():
            if paths is not None:
                return self.repository.store(EMPTY_TREE, self._present(map(os.fsdecode, paths)))
            if not self._scanner and (tree := daemon.ask(self.coverage, self._pruned)):
                return tree
            scanner, self._scanner = self._scanner or Scanner(self.coverage, self.repository), None
            try:
                is_first, tree = scanner.tree == EMPTY_TREE, scanner.checkpoint()
            except BaseException as error:
                scanner.close()
                if isinstance(error, CheckpointError | OSError):
                    self._give_up(error)
                raise
            self._scanner = scanner
            if is_first:  # a first scan is too costly to repeat if this process is killed
                scanner.save()
            return tree

    def steps(self) -> list[UndoStep]:
        """Oldest first."""
        try:
            return list({step.id: step for step in versioned_lines(self._journal.path, UndoStep, VERSION)}.values())
        except NewerFormat as error:
            raise CheckpointError(str(error)) from None

    def prune(self) -> None:
        """Forget the steps that are old or changed nothing, and free the space that only they used."""
        with self.exclusively():
            steps = [step for step in self.steps() if step.before != step.after]
            ended = {step.turn: step.time for step in steps}
            oldest = max([time.time() - KEPT_DAYS * _DAY, *sorted(ended.values())[-KEPT_TURNS - 1 : -KEPT_TURNS]])
            steps = [step for step in steps if ended[step.turn] > oldest]
            lines = [json.encode(step) + b"\n" for step in steps]
            write_atomic(self._journal.path, b"".join(lines), mode=0o600)
            scanner = self._scanner or Scanner(self.coverage, self.repository)
            scanner.save()
            write_atomic(self._path("pruned"), b"%d" % sum(map(len, lines)))  # other processes notice its new time
            trees = {tree for step in steps for tree in (step.before, step.after) if tree}
            self.repository.keep_only(trees | {scanner.tree})

    def close(self) -> None:
        if self._scanner:
            with suppress(CheckpointError), self.exclusively():
                if self._scanner:
                    self._scanner.save()
                    if self._scanner.polled_entries > daemon.ENTRIES_WORTH_WATCHING:
                        daemon.start(*self._place)
                    self._drop_scanner()
        self._journal.close()

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Hold off other threads and processes. It may be nested."""
        with self._lock:
            if self._locked:
                yield
                return
            try:
                with locked(self._path("lock")):
                    self._locked = True
                    self._notice_pruning()
                    yield
            except OSError as error:
                raise CheckpointError(f"{error.filename or self.coverage.folder}: {error.strerror}") from None
            finally:
                self._locked = False

    def _notice_pruning(self) -> None:
        """Drop the scanner if checkpoints were pruned since we last held the lock, as its last tree may be gone."""
        if not os.path.exists(marker := self._path("pruned")):
            write_atomic(marker, b"0")
        if (pruned := os.stat(marker).st_mtime) != self._pruned:
            self._pruned = pruned
            self._drop_scanner()

    def _is_due_for_pruning(self) -> bool:
        with open(self._path("pruned"), "rb") as marker:
            grown = os.stat(self._journal.path).st_size - int(marker.read() or 0)
        return grown > JOURNAL_GROWTH or time.time() - self._pruned > _DAY

    def _drop_scanner(self) -> None:
        if self._scanner:
            self._scanner.close()
            self._scanner = None

    def _give_up(self, error: Exception) -> None:
        """Mark checkpoints as unavailable for a while, so that deletions ask. Drop the saved listings too."""
        with suppress(OSError):
            for name in os.listdir(self.coverage.folder):
                if name.startswith("listings."):
                    os.unlink(self._path(name))
            write_atomic(self.coverage.failure_file, os.fsencode(f"the last checkpoint failed: {error}"))

    def _with_files(self, tree: str, paths: Sequence[bytes]) -> str:
        files = [update for update in self._present(map(os.fsdecode, paths)) if not stat.S_ISDIR(update.new or 0)]
        return self.repository.store(tree, files) if files else tree

    def _foreign(self, step: UndoStep, after: str, written: Collection[str] | None) -> Iterator[str]:
        """The changed files that the call did not write. Without `written`, only other worktrees' files are known."""
        if step.paths is None and (written is not None or self.coverage.main_git):
            for path, (old, new) in self.repository.differences(step.before, after).items():
                if new and new.mode != NOT_SAVED and not (old and old.blob == new.blob):
                    real = os.path.normpath(os.path.join(self.coverage.root, path))
                    if self.coverage.is_of_another_checkout(real) if written is None else real not in written:
                        yield path

    def _relative(self, paths: Iterable[str]) -> tuple[bytes, ...]:
        root = self.coverage.root
        real = (os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in paths)
        held = (path for path in real if self.coverage.reaches(path) and path != root)
        return tuple(dict.fromkeys(os.fsencode(os.path.relpath(path, root)) for path in held))

    def _present(self, paths: Iterable[str]) -> Iterator[Update]:
        """These paths and the folders above them, as far as they exist. A link is never followed."""
        folders, seen = {""}, set()
        for path in paths:
            above = ""
            for name in path.split("/"):
                if above not in folders:
                    break
                if (above := os.path.join(above, name)) not in seen:
                    seen.add(above)
                    with suppress(FileNotFoundError, NotADirectoryError):
                        state = os.lstat(real := os.path.join(self.coverage.root, above))
                        if stat.S_ISDIR(state.st_mode):
                            folders.add(above)
                        yield Update(above, None, state.st_mode if above in folders else file_mode(real, state))

    def _path(self, name: str) -> str:
        return os.path.join(self.coverage.folder, name)
