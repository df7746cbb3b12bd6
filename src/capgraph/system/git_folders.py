"""Following the pointer files by which a work tree finds its git folder, without running git."""

import os
import stat
from contextlib import suppress

_LARGEST = 1 << 20


def shared_with_worktree(root: str) -> list[str]:
    """The main repository's git folder, if `root` is a worktree that it acknowledges. A commit writes there."""
    dot_git = os.path.join(root, ".git")
    folder = pointed_to(dot_git, "gitdir: ")
    if folder is None or pointed_to(os.path.join(folder, "gitdir")) != dot_git:
        return []
    # By its place and not by its `commondir`, which a folder that a command made could point anywhere.
    common, name = os.path.split(os.path.dirname(folder))
    return [common] if name == "worktrees" and pointed_to(os.path.join(folder, "commondir")) == common else []


def pointed_to(file: str, prefix: str = "") -> str | None:
    text = small_text(file)
    if not text or not text.startswith(prefix):
        return None
    target = text.removeprefix(prefix).partition("\0")[0].rstrip("\r\n")
    return os.path.realpath(os.path.join(os.path.dirname(file), target))


def small_text(file: str) -> str | None:
    """A command may have left a pipe or a huge file in its place."""
    with suppress(OSError):
        if stat.S_ISREG((state := os.stat(file)).st_mode) and state.st_size <= _LARGEST:
            with open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as opened:
                return os.fsdecode(opened.read(_LARGEST))
    return None
