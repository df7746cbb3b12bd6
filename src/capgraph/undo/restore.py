"""Planning an undo, and performing it."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.system.files import birth_time, rewrite
from capgraph.undo.checkpoints import Checkpoints, UndoStep
from capgraph.undo.coverage import NOT_SAVED, is_git_object
from capgraph.undo.tree_store import EMPTY_TREE, CheckpointError, Difference, TreeEntry


class UndoTurn(Struct, frozen=True):
    """The steps that are undone together: one call, or all the calls that answered one message."""

    number: int
    """1 is the latest."""
    steps: tuple[UndoStep, ...]
    changes: Mapping[str, Difference]
    """What each path was before the turn, and after it."""
    shared: frozenset[str]
    """Paths that the user may have changed too, while the turn went on."""
    foreign: frozenset[str]
    """The `shared` paths that the sandbox did not see the turn write."""
    undone: bool
    is_undo: bool
    """The step took back an agent's turn. False for a redo."""

    @property
    def id(self) -> str:
        return self.steps[0].turn

    @property
    def label(self) -> str:
        return self.steps[0].label

    @property
    def time(self) -> float:
        return self.steps[-1].time


class PathChange(Struct, frozen=True):
    path: str
    current: TreeEntry | None
    target: TreeEntry | None
    discards_edit: bool
    """The path was edited after the turn, and the undo would discard that edit."""

    @property
    def action(self) -> Literal["restore", "revert", "remove"]:
        return "restore" if self.current is None else "remove" if self.target is None else "revert"

    @property
    def is_folder(self) -> bool:
        return _file_type(self.target or self.current) == stat.S_IFDIR


class UndoPlan(Struct, frozen=True):
    turn: UndoTurn
    changes: tuple[PathChange, ...]
    lost: tuple[str, ...]
    """Paths that the turn removed or replaced and that no checkpoint holds."""
    moved_in: tuple[str, ...] = ()
    """Files that the turn moved in from outside the checkpoints. Undo keeps them, as they may be the only copy."""

    @property
    def later_edits(self) -> list[str]:
        return [change.path for change in self.changes if change.discards_edit]

    def keeping_edits(self) -> "UndoPlan":
        """The plan, keeping later edits. In an edited `.git` only missing files are restored, to keep it consistent."""
        edited = set(map(repository_of, self.later_edits)) - {None}
        kept = (
            change
            for change in self.changes
            if not change.discards_edit and (repository_of(change.path) not in edited or change.action == "restore")
        )
        return replace(self, changes=tuple(kept))


def repository_of(path: str) -> str | None:
    """The `.git` folder that the path is in."""
    above, found, _ = f"/{path}/".partition("/.git/")
    return f"{above}/.git"[1:] if found else None


def turns(checkpoints: Checkpoints) -> Iterator[UndoTurn]:
    """The turns that changed something, latest first."""
    steps = checkpoints.steps()
    grouped: dict[str, list[int]] = {}
    for position, step in enumerate(steps):
        if step.before != step.after:
            grouped.setdefault(step.turn, []).append(position)
    undos = {step.turn for step in steps if step.undoes}
    undone: set[str | None] = set()
    number = 0
    for turn, positions in sorted(grouped.items(), key=lambda item: -item[1][-1]):
        first = steps[positions[0]]
        if first.after and turn not in undone:
            undone.add(first.undoes)
        with checkpoints.exclusively():
            changes, shared, foreign = _net_changes(checkpoints, steps, positions)
        if changes:
            number += 1
            is_undo = first.undoes is not None and first.undoes not in undos
            own = tuple(steps[at] for at in positions)
            yield UndoTurn(number, own, changes, shared | foreign, foreign, turn in undone, is_undo)


def plan(checkpoints: Checkpoints, turn: UndoTurn) -> UndoPlan:
    with checkpoints.exclusively():
        now = checkpoints.take([*map(os.fsencode, turn.changes)])
        current = {path: entry for path, (_, entry) in checkpoints.repository.differences(EMPTY_TREE, now).items()}
        removed = {path.removesuffix("/HEAD") for path, (was, _) in turn.changes.items() if not was}
        changes, lost = [], []
        for path, (target, expected) in sorted(turn.changes.items()):
            entry = current.get(path)
            if _same(checkpoints, path, entry, target):
                continue
            if any(each and each.mode == NOT_SAVED for each in (target or expected, entry)):
                lost += [path] if target and not (entry and stat.S_ISDIR(entry.mode)) else []
            # Keep a git object that the turn added, since a later commit may use it, unless its repository is removed.
            elif target or not is_git_object(path) or repository_of(path) in removed:
                edited = path in turn.shared or not _same(checkpoints, path, entry, expected)
                has_content = entry is not None and not stat.S_ISDIR(entry.mode)
                changes.append(PathChange(path, entry, target, edited and has_content))
    moved_in = _moved_in(checkpoints.coverage.root, turn, changes)
    filled = {path[:end] for path in moved_in for end, character in enumerate(f"{path}/") if character == "/"}
    changes = [change for change in changes if change.target or change.path not in filled]
    return UndoPlan(turn, tuple(changes), tuple(path for path in lost if not repository_of(path)), moved_in)


def choose_plan(checkpoints: Checkpoints, number: int | None = None, *, redo: bool = False) -> UndoPlan | None:
    """The plan for the turn with this number, or else for the latest turn that has something left to take back."""
    for turn in turns(checkpoints):
        if turn.number == number:
            return plan(checkpoints, turn)
        is_open = not turn.undone and (turn.is_undo if redo else not turn.steps[0].undoes)
        if number is None and is_open:
            chosen = plan(checkpoints, turn)
            if any(change.path not in turn.foreign for change in chosen.changes):
                return chosen
    if number is not None:
        raise CheckpointError(f"there is no turn {number}; `capgraph undo --list` shows them")
    return None


def perform(checkpoints: Checkpoints, chosen: UndoPlan) -> list[str]:
    """Make the changes, as a step that can be undone in turn. Gives a sentence for each one that failed."""
    root, turn = checkpoints.coverage.root, chosen.turn
    failures = []
    with checkpoints.exclusively():
        if not set(chosen.changes) <= set(plan(checkpoints, turn).changes):
            raise CheckpointError("the files changed while the question was open, so nothing was undone; try again")
        label = f"redo {turn.label.removeprefix('undo ')}" if turn.is_undo else f"undo {turn.label}"
        paths = [os.path.join(root, change.path) for change in chosen.changes]
        step = checkpoints.begin(label, paths, undoes=turn.id)
        for change in reversed(chosen.changes):  # a folder's content goes before the folder does
            if change.current and _file_type(change.current) != _file_type(change.target):
                with suppress(OSError):  # a folder stays if it holds anything else
                    (os.rmdir if stat.S_ISDIR(change.current.mode) else os.unlink)(_direct_path(root, change.path))
        wanted = [(change.path, change.target) for change in chosen.changes if change.target]
        with closing(checkpoints.repository.contents(target.blob for _, target in wanted)) as contents:
            for (path, target), chunks in zip(wanted, contents, strict=True):
                try:
                    _put(_direct_path(root, path), target.mode, chunks)
                except OSError as error:
                    failures.append(f"{path} could not be put back: {error.strerror}")
                for _ in chunks:
                    pass
        for path, target in reversed(wanted):  # last, since a folder's own mode may forbid writing in it
            if stat.S_ISDIR(target.mode):
                with suppress(OSError):
                    os.chmod(_direct_path(root, f"{path}/."), stat.S_IMODE(target.mode))
        left = (change for change in chosen.changes if not change.target and not change.is_folder)
        failures += [f"{each.path} could not be removed" for each in left if os.path.lexists(f"{root}/{each.path}")]
        checkpoints.end(step)
    return failures


def _moved_in(root: str, turn: UndoTurn, changes: Sequence[PathChange]) -> tuple[str, ...]:
    """The files to be removed that are older than the turn, and whose content is not put back anywhere else."""
    began, known = turn.steps[0].time - 0.02, {old.blob for old, _ in turn.changes.values() if old}
    moved = []
    for change in changes:
        if not change.target and change.current and stat.S_ISREG(change.current.mode):
            state = os.lstat(path := os.path.join(root, change.path))
            is_sole = state.st_nlink == 1 and change.current.blob not in known
            if is_sole and state.st_mtime < began and (birth_time(path) or began) < began:  # tar sets old times too
                moved.append(change.path)
    return tuple(moved)


def _net_changes(
    checkpoints: Checkpoints, steps: Sequence[UndoStep], positions: Iterable[int]
) -> tuple[dict[str, Difference], frozenset[str], frozenset[str]]:
    net: dict[str, Difference] = {}
    shared, own, foreign = set(), set[tuple[str, TreeEntry | None]](), set[tuple[str, TreeEntry | None]]()
    for position in positions:
        step = steps[position]
        later = (other.before for other in steps[position + 1 :] if other.paths == step.paths)
        after = step.after or next(later, None) or checkpoints.take(step.paths)
        differences = checkpoints.repository.differences(step.before, after)
        unknown = tuple(f"{path}/" for path, (old, _) in differences.items() if old and old.mode == NOT_SAVED)
        others = set(map(os.fsdecode, step.foreign))
        for path, (old, new) in differences.items():
            if not old and path.startswith(unknown):  # its folder was ignored before, so it only looks new
                continue
            first, last = net.get(path, (old, old))
            if not step.after or not (last == new or _same(checkpoints, path, last, old)):
                shared.add(path)
            net[path] = first, new
            (foreign if path in others else own).add((path, new))
    changes = {path: pair for path, pair in net.items() if not _same(checkpoints, path, *pair)}
    notable = any(_is_notable(path, *pair) for path, pair in changes.items())
    foreign -= own  # steps that overlap see each other's writes
    return changes if notable else {}, frozenset(shared), frozenset(path for path, _ in foreign)


def _is_notable(path: str, old: TreeEntry | None, new: TreeEntry | None) -> bool:
    """A turn that only filled a cache or added to git's objects has nothing to undo."""
    held = [entry for entry in (old, new) if entry and entry.mode != NOT_SAVED]
    return bool(held) and (old is not None or not is_git_object(path))


def _same(checkpoints: Checkpoints, path: str, one: TreeEntry | None, other: TreeEntry | None) -> bool:
    if one != other and one and other and path.endswith("/index") and repository_of(path):
        return _staged(checkpoints, one.blob) == _staged(checkpoints, other.blob)
    return one == other


@cache
def _staged(checkpoints: Checkpoints, blob: str) -> int:
    return hash(checkpoints.repository.staged(blob))


def _file_type(entry: TreeEntry | None) -> int:
    return stat.S_IFMT(entry.mode) if entry else 0


def _direct_path(root: str, path: str) -> str:
    """The full path, provided that no link on the way leads it elsewhere."""
    full = os.path.join(root, path)
    if os.path.realpath(folder := os.path.dirname(full)) != os.path.normpath(folder):
        raise OSError(0, "a folder above it is now a link")
    return full


def _put(path: str, mode: int, chunks: Iterator[bytes]) -> None:
    os.makedirs(path if stat.S_ISDIR(mode) else os.path.dirname(path), exist_ok=True)
    if stat.S_ISLNK(mode):
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(b"".join(chunks), path)
    elif stat.S_ISREG(mode):
        if os.path.lexists(path):
            if os.path.islink(path) or not os.path.isfile(path):
                raise OSError(0, "something else has its name")
            os.chmod(path, stat.S_IMODE(mode) | stat.S_IWUSR)
            rewrite(path, b"".join(chunks))
        else:
            with open(path, "xb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                file.writelines(chunks)
        os.chmod(path, stat.S_IMODE(mode))
