"""Looking into a git repository that may not be trusted: following its pointer files, and asking git about it.

Git runs here with the user's full rights, and a repository's settings can name programs. So each is switched off.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from capgraph.core.paths import ancestors
from capgraph.system.programs import find_program, run_program
from capgraph.system.reading import start_of

_LARGEST_TEXT = 1 << 20
_NAMES_SECONDS = 3
_SYSTEM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/opt/homebrew/bin")
_HISTORY = ("log", "--all", "--reflog", "--format=", "--name-only", "--no-renames")
_RUN_NOTHING = (("core.hooksPath", os.devnull), ("log.showSignature", "false"))
_PLAIN_NAMES = (("diff.relative", "false"), ("log.showRoot", "true"), ("diff.autoRefreshIndex", "true"))

Settings = Iterable[tuple[str, str]]


def find_git(*outside: str) -> str | None:
    """The system's own git comes first, since PATH may hold folders that a sandboxed command can write to."""
    return find_program("git", preferring=_SYSTEM_FOLDERS, outside=[folder for folder in outside if folder != "/"])


def run_git(git: str, folder: str, arguments: Sequence[str], env: Mapping[str, str], *, seconds: float | None) -> bytes:
    """As `run_program`. Git starts no file monitor, takes no lock, and lets no partial clone fetch what it lacks."""
    env = {**env, "GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}
    return run_program([git, "-c", "core.fsmonitor=false", *arguments], env, cwd=folder, seconds=seconds)


def git_output(
    git: str, folder: str, arguments: Sequence[str], env: Mapping[str, str], *, seconds: float, settings: Settings = ()
) -> str | None:
    """None if git fails or is slow."""
    with suppress(OSError):
        return os.fsdecode(run_git(git, folder, arguments, _with_settings(env, settings), seconds=seconds))
    return None


def _with_settings(env: Mapping[str, str], settings: Settings) -> dict[str, str]:
    env = dict(env)
    for at, (key, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value, "GIT_CONFIG_COUNT": str(at + 1)}
    return env


def work_trees(folder: str) -> Iterator[str]:
    """The folders at and above this one that hold a `.git`, nearest first."""
    return (top for top in ancestors(folder) if os.path.lexists(os.path.join(top, ".git")))


def git_top(folder: str) -> str | None:
    """The root of the repository that holds a real folder.

    Git passes over a damaged `.git` folder and looks above it, so among several we ask git.
    """
    tops = list(work_trees(folder))
    if len(tops) > 1 and not os.path.isfile(os.path.join(tops[0], ".git")) and (git := find_git(*tops)):
        up = git_output(git, tops[0], ("rev-parse", "--show-cdup"), os.environ, seconds=_NAMES_SECONDS)
        return os.path.normpath(os.path.join(tops[0], (up or "").rstrip("\n")))
    return tops[0] if tops else None


def git_names(folder: str, arguments: Sequence[str]) -> list[str] | None:
    """`Files.git_names`: the files that a git command lists, or else all tracked files that it could list."""
    settings = [*_RUN_NOTHING, *_PLAIN_NAMES]
    if not (git := find_git(folder)):
        return None

    def names_from(command: str, *rest: str) -> list[str]:
        env = _with_settings(os.environ, settings)
        text = os.fsdecode(run_git(git, folder, (command, "-z", *rest), env, seconds=_NAMES_SECONDS))
        return list(dict.fromkeys(filter(None, text.split("\0"))))

    def listed(command: str, *rest: str) -> list[str] | None:
        with suppress(OSError):
            return names_from(command, *rest)
        return None

    if arguments[0] == "blob":
        if listed("log", "--no-walk", "--format=", f"{arguments[1]}^{{commit}}") is not None:
            return []
        arguments = (*_HISTORY, f"--find-object={arguments[1]}")
    keys: list[str] | None = []
    if arguments[0] == "diff" or "--modified" in arguments:  # comparing the working tree would run content filters
        keys = listed("config", "--name-only", "--list")
        settings += ((key, "") for key in keys or () if key.startswith("filter."))
    if keys is not None and (names := listed(*arguments)) is not None:  # unknown filters cannot be turned off
        return names
    paths = arguments[arguments.index("--") + 1 :] if "--" in arguments and "--follow" not in arguments else ()
    try:
        return names_from("ls-files", "--full-name", "--", *(paths or [":/"]))
    except TimeoutError:
        return None
    except OSError:  # git rejects the repository or the paths, and will reject the command too
        return []


def main_git_folder(root: str) -> list[str]:
    """The main repository's git folder, if `root` is a worktree that it acknowledges. A commit writes there."""
    dot_git = os.path.join(root, ".git")
    folder = pointed_to(dot_git, "gitdir: ")
    if folder is None or pointed_to(os.path.join(folder, "gitdir")) != dot_git:
        return []
    # Go by where the folder is. A command could make a folder whose `commondir` points anywhere.
    common, name = os.path.split(os.path.dirname(folder))
    return [common] if name == "worktrees" and pointed_to(os.path.join(folder, "commondir")) == common else []


def pointed_to(file: str, prefix: str = "") -> str | None:
    """The real path that a pointer file names, such as `.git` in a worktree or `commondir`."""
    text = small_text(file)
    if not text or not text.startswith(prefix):
        return None
    target = text.removeprefix(prefix).partition("\0")[0].rstrip("\r\n")
    return os.path.realpath(os.path.join(os.path.dirname(file), target))


def small_text(file: str) -> str | None:
    """None unless it is a small regular file: a command may have left a pipe or a huge file in its place."""
    data = start_of(file, _LARGEST_TEXT + 1)
    return None if data is None or len(data) > _LARGEST_TEXT else os.fsdecode(data)
