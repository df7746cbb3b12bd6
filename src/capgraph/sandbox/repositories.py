"""The parts of a git repository that decide what git runs. A command may change all the rest, and so can commit."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from capgraph.core.paths import within
from capgraph.sandbox.layout import links_on

_CONFIGS = ("config", "config.worktree")
_LARGEST = 1 << 20

_HARMLESS = {
    "core": "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode symlinks autocrlf"
    " sparsecheckout sparsecheckoutcone worktree",
    "extensions": "objectformat refstorage partialclone worktreeconfig",
    "remote": "url fetch mirror promisor partialclonefilter tagopt",
    "branch": "remote merge rebase",
    "submodule": "url active",
    "user": "name email",
}
"""What `git init` and `git clone` write, and a little more. None of it names a program."""

_EVERYDAY = {
    "branch": "merge rebase description vscode-merge-base",
    "user": "name email",
    "core": "autocrlf",
    "pull": "rebase ff",
    "push": "default autosetupremote",
}
"""What a command may change in the user's own config. A branch's `remote` too, to one that the config defines."""

_SECTION = r'\[(\w+)(?: "[^"\\]*")?\]'
_SETTING = r"(\w+) *= *([^\\]*)"


def git_folders(dot_git: str) -> Iterator[tuple[str, str | None]]:
    """Every folder whose config and hooks git may use for this `.git`, its submodules and its worktrees.

    Each comes with the first link or pointer file on the way to it, if there is one.
    """
    seen: set[str] = set()
    pending: list[tuple[str, str | None]] = [(dot_git, None)]
    while pending:
        path, detour = pending.pop()
        detour = detour or next(iter(links_on(path)), None) or (path if os.path.isfile(path) else None)
        folder = _pointed_to(path, "gitdir: ") or os.path.realpath(path)
        if folder not in seen and os.path.isdir(folder):
            seen.add(folder)
            yield folder, detour
            if common := _pointed_to(pointer := os.path.join(folder, "commondir")):
                pending.append((common, detour or pointer))
            pending += ((inner, detour) for name in ("modules", "worktrees") for inner in _nested(f"{folder}/{name}"))


def controls(folder: str, top: str) -> Iterator[str]:
    """What must not change in a git folder, and the files elsewhere that its config defers to."""
    yield from (os.path.join(folder, name) for name in (*_CONFIGS, "hooks", "commondir"))
    config = _text(os.path.join(folder, "config"))
    yield from (*_paths(config, "path", folder), *_paths(config, "hooksPath", top))


def dangers(folder: str, top: str) -> Iterator[str]:
    """What could run a program, or check files out beyond `top`, in a git folder that a command has made."""
    if not os.access(folder, os.X_OK):
        yield folder
    if os.path.lexists(pointer := os.path.join(folder, "commondir")) and not _pointed_to(pointer):
        yield pointer
    for config in filter(os.path.lexists, (os.path.join(folder, name) for name in _CONFIGS)):
        text = None if os.path.islink(config) else _text(config)
        if not is_harmless(text) or not all(
            within(os.path.realpath(tree), top) for tree in _paths(text, "worktree", folder)
        ):
            yield config
    hooks = os.path.join(folder, "hooks")
    if os.path.islink(hooks) or (os.path.isdir(hooks) and not os.access(hooks, os.R_OK)):
        yield hooks
    else:
        yield from (os.path.join(hooks, name) for name in _names(hooks) if not name.endswith(".sample"))


def is_harmless(config: str | None) -> bool:
    """Anything but the plainest spelling of a known key counts as harmful."""
    if config is None:
        return False
    keys: list[str] = []
    for line in filter(None, (line.strip(" \t") for line in config.split("\n"))):
        if section := re.fullmatch(_SECTION, line):
            keys = _HARMLESS.get(section[1].lower(), "").split()
        elif not (setting := re.fullmatch(_SETTING, line)) or setting[1].lower() not in keys or "::" in setting[2]:
            return False
    return True


def is_harmless_key(key: str) -> bool:
    section, *_, name = key.lower().split(".") if "." in key else ("", "")
    return name in _EVERYDAY.get(section, "").split()


def save_harmless_config(config: str) -> bool:
    """Finish the save that git began in `config.lock`, if all that differs is everyday, such as what a branch tracks.

    It writes in place: a new file would drop the mounts that guard this one from every running command.
    """
    old, new = _text(config), _text(lock := f"{config}.lock")
    if old is None or new is None or os.path.islink(lock) or re.search(r"\\\r?$|\0", old + new, re.MULTILINE):
        return False
    remotes = {".", *re.findall(r'(?m)^\[remote "(.*)"\]$', old)}
    if [*_sensitive_lines(old, remotes)] != [*_sensitive_lines(new, remotes)]:
        return False
    with open(os.open(config, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
        file.write(os.fsencode(new))
        file.truncate()
    os.unlink(lock)
    return True


def _sensitive_lines(config: str, remotes: set[str]) -> Iterator[tuple[str, str]]:
    """Each line that is not plainly an everyday setting, with the header that it stands under."""
    header = section = ""
    for line in filter(None, (line.strip(" \t") for line in config.split("\n"))):
        if plain := re.fullmatch(_SECTION, line):
            header, section = line, plain[1].lower()
        elif setting := re.fullmatch(r"([\w-]+) *= *(.*)", line):
            is_tracking = (section, setting[1]) == ("branch", "remote") and setting[2] in remotes
            if not is_tracking and not is_harmless_key(f"{section}.{setting[1]}"):
                yield header, line
        else:
            header, section = (line, "") if "[" in line and not line.startswith(("#", ";")) else (header, section)
            yield header, line


def shared_with_worktree(root: str) -> list[str]:
    """The main repository's git folder, if `root` is a worktree that it acknowledges. A commit writes there."""
    dot_git = os.path.join(root, ".git")
    folder = _pointed_to(dot_git, "gitdir: ")
    if folder is None or _pointed_to(os.path.join(folder, "gitdir")) != dot_git:
        return []
    # By its place and not by its `commondir`, which a folder that a command made could point anywhere.
    common, name = os.path.split(os.path.dirname(folder))
    return [common] if name == "worktrees" and _pointed_to(os.path.join(folder, "commondir")) == common else []


def _paths(config: str | None, key: str, base: str) -> Iterator[str]:
    for value in re.findall(rf"(?im)^[ \t]*{key}[ \t]*=([^\n\0#;]*)", config or ""):
        yield os.path.normpath(os.path.join(base, os.path.expanduser(value.replace('"', "").strip())))


def _nested(folder: str) -> Iterator[str]:
    """A submodule's name may hold slashes, so its git folder may be at any depth."""
    pending = [folder]
    while pending:
        folder = pending.pop()
        for path in (os.path.join(folder, name) for name in _names(folder)):
            if os.path.lexists(os.path.join(path, "HEAD")):
                yield path
            elif not os.path.islink(path):
                pending.append(path)


def _pointed_to(file: str, prefix: str = "") -> str | None:
    text = _text(file)
    if not text or not text.startswith(prefix):
        return None
    target = text.removeprefix(prefix).partition("\0")[0].rstrip("\r\n")
    return os.path.realpath(os.path.join(os.path.dirname(file), target))


def _names(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _text(file: str) -> str | None:
    """A command may have left a pipe or a huge file in its place."""
    with suppress(OSError):
        if stat.S_ISREG((state := os.stat(file)).st_mode) and state.st_size <= _LARGEST:
            with open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as opened:
                return os.fsdecode(opened.read(_LARGEST))
    return None
