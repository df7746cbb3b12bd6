"""Checkpoints around a host's call, whose start and end may be seen by different processes."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.workspace import Workspace

if TYPE_CHECKING:
    from capgraph.undo.checkpoints import Checkpoints

T = TypeVar("T")


class PlannedChange(Struct, frozen=True):
    """What a call may change."""

    label: str
    paths: tuple[str, ...] | None
    """None is the whole project."""
    turn: str | None
    removes: bool


def begin(workspace: Workspace, change: PlannedChange | None) -> str | None:
    """The id of the step. A call goes on without one, unless it deletes: that was allowed because it can be undone."""
    if change is None:
        return None
    step = _attempt(workspace, lambda each: each.begin(change.label, change.paths, turn=change.turn), change.removes)
    return step.id if step else None


def end(workspace: Workspace, step: str | None, written: Collection[str] | None = None) -> None:
    if step:  # a step with no end can still be undone
        _attempt(workspace, lambda checkpoints: checkpoints.end(step, written), is_required=False)


def _attempt(workspace: Workspace, work: "Callable[[Checkpoints], T]", is_required: bool) -> T | None:
    from capgraph.undo import checkpoints, tree_store  # slow to import, and most hooks take no checkpoint

    try:
        with closing(checkpoints.Checkpoints(workspace.root, workspace.home)) as opened:
            return work(opened)
    except tree_store.CheckpointError as error:
        if is_required:
            raise CapgraphError(f"the call did not run, because no checkpoint could be taken: {error}") from None
        return None
