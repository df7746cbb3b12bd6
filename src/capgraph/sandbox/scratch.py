"""A session's private temp folder. It is in our cache folder, which other sessions' commands cannot read."""

import os
import shutil
from contextlib import ExitStack, suppress

from capgraph.system.files import locked
from capgraph.system.folders import user_folder


def make_scratch(cleanup: ExitStack) -> str:
    """Also removes those that crashed sessions left."""
    parent = os.path.realpath(user_folder("cache", "tmp"))
    with locked(os.path.join(parent, "lock")):
        for name in set(os.listdir(parent)) - {"lock"}:
            with suppress(OSError), locked(os.path.join(parent, name, "lock"), wait=False):
                _remove(os.path.join(parent, name))
        holder = os.path.join(parent, os.urandom(4).hex())
        cleanup.enter_context(locked(os.path.join(holder, "lock")))
    cleanup.callback(_remove, holder)
    os.mkdir(folder := os.path.join(holder, "tmp"), 0o700)
    return folder


def _remove(top: str) -> None:
    with suppress(OSError, RecursionError):
        for folder, inside, _ in os.walk(top):  # some programs leave read-only folders
            for path in (os.path.join(folder, name) for name in inside):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(top, ignore_errors=True)
