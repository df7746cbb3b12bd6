"""Turns and undo plans in words, for `capgraph undo` and the terminal's `/undo`."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from capgraph.core.text import counted, printable, some
from capgraph.system.folders import project_folder
from capgraph.undo.checkpoints import Checkpoints
from capgraph.undo.restore import PathChange, UndoPlan, UndoTurn, repository_of, turns

_CHANGES_SHOWN = 40
_TURNS_SHOWN = 20


def nothing_to(verb: str, checkpoints: Checkpoints) -> str:
    why, folder = checkpoints.coverage.why_unavailable(), checkpoints.coverage.root
    while not (why or os.path.isdir(checkpoints.coverage.folder)) and folder != (folder := os.path.dirname(folder)):
        if os.path.isdir(project_folder(folder, "undo")):
            why = f"this folder has no checkpoints, but `capgraph -C {shlex.quote(folder)} undo` has some"
    return f"There is nothing to {verb}" + (f": {why}." if why else ".")


def recent(checkpoints: Checkpoints) -> list[UndoTurn]:
    return list(islice(turns(checkpoints), _TURNS_SHOWN))


def turn_line(turn: UndoTurn) -> str:
    names = list(dict.fromkeys(printable(repository_of(path) or path, 60) for path in sorted(turn.changes)))
    tops = [name for name in names if name.rpartition("/")[0] not in turn.changes]
    mark = " (undone)" if turn.undone else ""
    return f"{turn.number:3}  {_age(turn):>14}  {printable(turn.label, 70)}{mark}\n{'':21}{some(tops, 4)}"


def plan_lines(chosen: UndoPlan) -> Iterator[str]:
    """A later edit is always listed. The files of a repository are only counted."""
    files = [change for change in chosen.changes if not repository_of(change.path) and _is_listed(change, chosen)]
    files.sort(key=lambda change: not change.discards_edit)
    shown = max(_CHANGES_SHOWN, sum(change.discards_edit for change in files))
    for change in files[:shown]:
        yield _line(change.action, change.path + "/" * change.is_folder, edited=change.discards_edit)
    for action, count in Counter(change.action for change in files[shown:]).items():
        yield f"  {action:8}{counted(count, 'more file')}"
    edited = set(map(repository_of, chosen.later_edits))
    for folder, count in Counter(repository_of(change.path) for change in chosen.changes).items():
        if folder:
            name = f"{folder}/ (git's history and index: {counted(count, 'file')})"
            yield _line("revert", name, edited=folder in edited)
    if chosen.lost:
        yield f"No checkpoint holds {some([*map(printable, chosen.lost)])}, which cannot be put back."
    if chosen.moved_in:
        names = some([*map(printable, chosen.moved_in)])
        yield f"Left in place, as the only copy of what was moved here: {names}"


def headline(chosen: UndoPlan) -> str:
    turn = chosen.turn
    what = f"Redo {turn.label.removeprefix('undo ')}" if turn.is_undo else f"Undo {turn.label}"
    return f"{printable(what, 100)} ({_age(turn)})"


def _is_listed(change: PathChange, chosen: UndoPlan) -> bool:
    """A folder is left out when something in it is listed. A very long plan lists no folder, to save the search."""
    if not change.is_folder:
        return True
    inside = f"{change.path}/"
    return len(chosen.changes) < 1_000 and not any(other.path.startswith(inside) for other in chosen.changes)


def _line(action: str, name: str, *, edited: bool) -> str:
    return f"  {action:8}{printable(name)}" + ("  (edited since)" if edited else "")


def _age(turn: UndoTurn) -> str:
    seconds = int(time.time() - turn.time)
    for unit, length in (("day", 86_400), ("hour", 3_600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(seconds // length, unit)} ago"
    return "just now"
