"""The time that a checkpoint takes with nothing changed, beside the time that the sandbox adds to a command."""

import sys
from contextlib import closing
from functools import partial
from statistics import median

import psutil

from benchmarks.measure import Row, finish, in_turn, milliseconds, need
from benchmarks.sandbox import OFF, ON, ROUNDS, as_a_process, in_a_session, make_project
from capgraph.undo import daemon
from capgraph.undo.checkpoints import Checkpoints

SIZES = (100, 100_000)
IN_A_NEW_PROCESS = """
import os, sys, time
from capgraph.undo.checkpoints import Checkpoints
os.environ.pop("CI", None)  # the watcher is to be measured there too
started = time.perf_counter()
checkpoints = Checkpoints(sys.argv[1])
checkpoints.begin("true")
checkpoints.close()
print((time.perf_counter() - started) * 1e3)
"""


def in_a_new_process(root):
    return float(finish([sys.executable, "-c", IN_A_NEW_PROCESS, root]))


async def rows():
    need("bwrap")
    for files in SIZES:
        root = make_project(files)
        sandbox = await in_a_session(root, ON) - await in_a_session(root, OFF)
        off, on = in_turn(ROUNDS * 2, partial(as_a_process, root, OFF), partial(as_a_process, root, ON))
        with closing(Checkpoints(str(root))) as checkpoints:
            first, *later = (milliseconds(checkpoints.begin, "true") for _ in range(ROUNDS * 3))
            edit = median(milliseconds(checkpoints.begin, "Edit", [str(root / ".env")]) for _ in range(ROUNDS))
        unwatched = in_a_new_process(root)  # in a large project it leaves a watcher behind
        (fresh,) = in_turn(ROUNDS * 2, partial(in_a_new_process, root))
        for child in psutil.process_iter(["cmdline"]):
            if child.info["cmdline"] and child.info["cmdline"][-3:-1] == [daemon.__name__, str(root)]:
                child.kill()
        yield Row(f"A checkpoint in a session, {files:,} files", "ms", median(later), "the sandbox", sandbox, at_most=1)
        yield Row(f"A checkpoint in a new process, {files:,} files", "ms", fresh, "the sandbox", on - off, at_most=1)
        yield Row(f"The same after ten idle minutes, {files:,} files", "ms", unwatched, "the sandbox", on - off)
        yield Row(f"A checkpoint for an edit, {files:,} files", "ms", edit, "the sandbox", sandbox)
        yield Row(f"A project's first checkpoint, {files:,} files", "ms", first, "the sandbox", on - off)
