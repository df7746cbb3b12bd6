"""Which files a call may change, and so what its checkpoint must hold."""

import os
from collections.abc import Sequence

from capgraph.core.actions import Action, Runs, Sandboxed, Unknown, Writes

ANY_PATH = ""


def paths_changed_by(actions: Sequence[Action]) -> tuple[str, ...]:
    """All the files that a call can change. If it could be any, `ANY_PATH` and then those that it overwrites."""
    # No file has a NUL in its name, and the system calls would raise.
    writes = [action for action in actions if isinstance(action, Writes) and "\0" not in action.path]
    overwritten = (os.path.realpath(write.path) for write in writes if not write.removes)
    if any(isinstance(action, Sandboxed) and action.read_only for action in actions):
        return ()
    for action in actions:
        only_reads = isinstance(action, Runs) and not action.caveat and (action.nature == "reads" or action.wrapper)
        if isinstance(action, Runs | Unknown) and (writes or not only_reads):
            return ANY_PATH, *overwritten
    if any(write.recursive or write.guess or os.path.isdir(write.path) for write in writes):
        return ANY_PATH, *overwritten
    return tuple(path for write in writes for path in (write.path, os.path.realpath(write.path)))
