"""Checkpoints around a host's call, whose start and end may be seen by different processes."""

from collections.abc import Collection
from contextlib import closing, suppress

from msgspec import Struct

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.workspace import Workspace
from capgraph.undo.checkpoints import Checkpoints
from capgraph.undo.repository import CheckpointError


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
    try:
        with closing(Checkpoints(workspace.root, workspace.home)) as checkpoints:
            step = checkpoints.begin(change.label, change.paths, turn=change.turn)
    except CheckpointError as error:
        if change.removes:
            raise CapgraphError(f"the call did not run, because no checkpoint could be taken: {error}") from None
        return None
    return step.id if step else None


def end(workspace: Workspace, step: str | None, written: Collection[str] | None = None) -> None:
    if step:  # a step with no end can still be undone
        with suppress(CheckpointError), closing(Checkpoints(workspace.root, workspace.home)) as checkpoints:
            checkpoints.end(step, written)
