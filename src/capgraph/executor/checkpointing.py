"""Checkpoints around the calls that may change the workspace, so that `undo` can take them back."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

from capgraph.core.actions import Writes
from capgraph.core.ports import ToolError
from capgraph.executor.context import CallContext
from capgraph.system.cancellation import uninterrupted
from capgraph.undo.checkpoints import Checkpoints
from capgraph.undo.coverage import paths_changed_by
from capgraph.undo.tree_store import CheckpointError

_turn: ContextVar[tuple[str, str] | None] = ContextVar("turn", default=None)
"""The id and the label of the turn under way. The tasks of subagents inherit it."""


@contextmanager
def one_turn(prompt: str | None) -> Iterator[None]:
    """The calls made inside are undone together, with those of any turn that is already under way."""
    outer = _turn.get()
    _turn.set(outer or (os.urandom(6).hex(), f'the turn "{prompt}"' if prompt else "a continued turn"))
    try:
        yield
    finally:
        _turn.set(outer)


def checkpointed(
    checkpoints: Checkpoints | None, context: CallContext, notes: list[str]
) -> AbstractAsyncContextManager[None]:
    return _checkpointed(checkpoints, context, notes) if checkpoints and context.actions else nullcontext()


@asynccontextmanager
async def _checkpointed(checkpoints: Checkpoints, context: CallContext, notes: list[str]) -> AsyncIterator[None]:
    paths, step = paths_changed_by(context.actions), None
    if context.workspace.unheld and paths != ():
        info = context.tool.info
        subject = str(context.arguments.get(info.main_field or "", "")).removeprefix(context.workspace.root + os.sep)
        turn, label = _turn.get() or (None, f"{info.name} {subject}")
        try:
            step = await asyncio.to_thread(checkpoints.begin, label, paths, turn=turn)
        except CheckpointError as error:
            if any(isinstance(action, Writes) and action.removes for action in context.actions):
                # The deletion was allowed in the belief that it could be undone.
                raise ToolError(f"The call did not run, because no checkpoint could be taken: {error}.") from None
            notes.append(f"This call cannot be undone, because no checkpoint could be taken: {error}.")
    try:
        yield
    finally:
        if step and not context.arguments.get("run_in_background"):
            with suppress(CheckpointError):  # a step with no end can still be undone
                await uninterrupted(asyncio.to_thread(checkpoints.end, step, context.written))
