"""The parts of a git repository that decide what git runs. A command may change all the rest, and so can commit."""

import os
import re
from collections.abc import Iterator

from capgraph.core.paths import within
from capgraph.sandbox.layout import links_on
from capgraph.system.files import LocalFiles
from capgraph.system.git import pointed_to, small_text

_names_in = LocalFiles().names
_CONFIGS = ("config", "config.worktree")

_EVERYDAY = {
    "branch": "merge rebase description vscode-merge-base autosetupmerge autosetuprebase sort",
    "user": "name email",
    "core": "autocrlf safecrlf eol filemode ignorecase quotepath whitespace",
    "color": "ui diff status branch",
    "advice": "detachedhead",
    "commit": "gpgsign verbose",
    "tag": "gpgsign sort",
    "diff": "algorithm renames",
    "merge": "conflictstyle ff",
    "rebase": "autostash autosquash updaterefs",
    "rerere": "enabled",
    "init": "defaultbranch",
    "gc": "auto",
    "fetch": "prune",
    "pull": "rebase ff",
    "push": "default autosetupremote followtags",
}
"""What a command may change in a repository's config. It may also set a branch's `remote` to a defined remote."""

_INITIAL = {
    "core": "repositoryformatversion bare logallrefupdates precomposeunicode symlinks sparsecheckout"
    " sparsecheckoutcone worktree",
    "extensions": "objectformat refstorage partialclone worktreeconfig",
    "remote": "url fetch mirror promisor partialclonefilter tagopt",
    "branch": "remote",
    "submodule": "url active",
}
"""What `git init` and `git clone` also write, in a repository that a command makes. None names a program."""

_SECTION = r'\[(\w+)(?: "[^"\\]*")?\]'
_SETTING = r"([\w-]+) *= *([^\\]*)"


def git_folders(dot_git: str) -> Iterator[tuple[str, str | None]]:
    """Every folder whose config and hooks git may use for this `.git`, its submodules and its worktrees.

    Each folder comes with the first link or pointer file on the way to it, or None.
    """
    seen: set[str] = set()
    pending: list[tuple[str, str | None]] = [(dot_git, None)]
    while pending:
        path, via = pending.pop()
        via = via or next(iter(links_on(path)), None) or (path if os.path.isfile(path) else None)
        folder = pointed_to(path, "gitdir: ") or os.path.realpath(path)
        if folder not in seen and os.path.isdir(folder):
            seen.add(folder)
            yield folder, via
            if common := pointed_to(pointer := os.path.join(folder, "commondir")):
                pending.append((common, via or pointer))
            pending += ((inner, via) for name in ("modules", "worktrees") for inner in _nested(f"{folder}/{name}"))


def control_files(folder: str, top: str) -> Iterator[str]:
    """What must not change in a git folder, and the files elsewhere that its config defers to."""
    yield from (os.path.join(folder, name) for name in (*_CONFIGS, "hooks", "commondir"))
    config = small_text(os.path.join(folder, "config"))
    yield from (*_paths(config, "path", folder), *_paths(config, "hooksPath", top))


def dangers(folder: str, top: str) -> Iterator[str]:
    """What could run a program, or check files out beyond `top`, in a git folder that a command has made."""
    if not os.access(folder, os.X_OK):
        yield folder
    if os.path.lexists(pointer := os.path.join(folder, "commondir")) and not pointed_to(pointer):
        yield pointer
    for config in filter(os.path.lexists, (os.path.join(folder, name) for name in _CONFIGS)):
        text = None if os.path.islink(config) else small_text(config)
        if not _is_harmless(text) or not all(
            within(os.path.realpath(tree), top) for tree in _paths(text, "worktree", folder)
        ):
            yield config
    hooks = os.path.join(folder, "hooks")
    if os.path.islink(hooks) or (os.path.isdir(hooks) and not os.access(hooks, os.R_OK)):
        yield hooks
    else:
        yield from (os.path.join(hooks, name) for name in _names_in(hooks) if not name.endswith(".sample"))


def _is_harmless(config: str | None) -> bool:
    """Anything but the plainest spelling of a known key counts as harmful."""
    if config is None:
        return False
    keys: list[str] = []
    for line in filter(None, (line.strip(" \t") for line in config.split("\n"))):
        if section := re.fullmatch(_SECTION, line):
            keys = [key for table in (_INITIAL, _EVERYDAY) for key in table.get(section[1].lower(), "").split()]
        elif not (setting := re.fullmatch(_SETTING, line)) or setting[1].lower() not in keys or "::" in setting[2]:
            return False
    return True


def is_everyday_key(key: str) -> bool:
    section, *_, name = key.lower().split(".") if "." in key else ("", "")
    return name in _EVERYDAY.get(section, "").split()


def save_harmless_config(config: str) -> bool:
    """Finish the save that git began in `config.lock`, if it changes only everyday settings.

    Write in place, since replacing the file would drop the mounts that protect it from running commands.
    """
    old, new = small_text(config), small_text(lock := f"{config}.lock")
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
            if not is_tracking and not is_everyday_key(f"{section}.{setting[1]}"):
                yield header, line
        else:
            header, section = (line, "") if "[" in line and not line.startswith(("#", ";")) else (header, section)
            yield header, line


def _paths(config: str | None, key: str, base: str) -> Iterator[str]:
    for value in re.findall(rf"(?im)^[ \t]*{key}[ \t]*=([^\n\0#;]*)", config or ""):
        yield os.path.normpath(os.path.join(base, os.path.expanduser(value.replace('"', "").strip())))


def _nested(folder: str) -> Iterator[str]:
    """A submodule's name may hold slashes, so its git folder may be at any depth."""
    pending = [folder]
    while pending:
        folder = pending.pop()
        for path in (os.path.join(folder, name) for name in _names_in(folder)):
            if os.path.lexists(os.path.join(path, "HEAD")):
                yield path
            elif not os.path.islink(path):
                pending.append(path)
