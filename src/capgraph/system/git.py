"""Asking git for the names of files, in a repository whose settings may not be trusted."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence

_SECONDS = 3
_SYSTEM_PATH = os.pathsep.join(("/usr/bin", "/usr/local/bin", "/opt/homebrew/bin"))
_HISTORY = ("log", "--all", "--reflog", "--format=", "--name-only", "--no-renames")
_RUN_NOTHING = (("core.fsmonitor", "false"), ("core.hooksPath", os.devnull), ("log.showSignature", "false"))
_PLAIN_NAMES = (("diff.relative", "false"), ("log.showRoot", "true"), ("diff.autoRefreshIndex", "true"))


def git_names(folder: str, arguments: Sequence[str]) -> list[str]:
    """`Files.git_names`. It runs outside any sandbox, so every setting that can start a program is turned off."""
    settings = [*_RUN_NOTHING, *_PLAIN_NAMES]
    if arguments[0] == "blob":
        if _run(folder, ("log", "--no-walk", "--format=", f"{arguments[1]}^{{commit}}"), settings) is not None:
            return []
        arguments = (*_HISTORY, f"--find-object={arguments[1]}")
    keys: list[str] | None = []
    if arguments[0] == "diff" or "--modified" in arguments:  # comparing the working tree would run content filters
        keys = _run(folder, ("config", "--name-only", "--list"), ())
        settings += ((key, "") for key in keys or () if key.startswith("filter."))
    names = None if keys is None else _run(folder, arguments, settings)  # unknown filters cannot be turned off
    if names is None:
        paths = arguments[arguments.index("--") + 1 :] if "--" in arguments and "--follow" not in arguments else ()
        names = _run(folder, ("ls-files", "--full-name", "--", *(paths or [":/"])), settings)
    return names or []


def _run(folder: str, arguments: Sequence[str], settings: Iterable[tuple[str, str]]) -> list[str] | None:
    """None if git fails or is slow."""
    git = shutil.which("git", path=_SYSTEM_PATH) or shutil.which("git")  # PATH may hold the project's own folders
    if git is None:
        return None
    env = {**os.environ, "GIT_ALLOW_PROTOCOL": "none", "GIT_OPTIONAL_LOCKS": "0", "GIT_CONFIG_COUNT": "0"}
    for at, (key, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value, "GIT_CONFIG_COUNT": str(at + 1)}
    command = [git, arguments[0], "-z", *arguments[1:]]
    try:
        done = subprocess.run(
            command, cwd=folder, env=env, input=b"", capture_output=True, timeout=_SECONDS, check=True
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return list(dict.fromkeys(filter(None, os.fsdecode(done.stdout).split("\0"))))
