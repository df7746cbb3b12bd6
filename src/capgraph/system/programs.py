"""Other programs: finding one, running one briefly, and the digest by which a trusted script is known."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from capgraph.core.paths import within_any
from capgraph.system.reading import start_of

SCRIPT_SUFFIXES = (
    ".py", ".sh", ".bash", ".zsh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".ps1", ".bat", ".cmd",
)  # fmt: skip


def find_program(*names: str, outside: Sequence[str] = (), preferring: Sequence[str] = ()) -> str | None:
    """The first of these programs in the `preferring` folders or on PATH.

    A project must not supply its own. So a relative entry of PATH is skipped, and so is a program that is in, or links
    into, the `outside` folders: pass those that a sandboxed command can write to.
    """
    folders = [folder for folder in (*preferring, *os.get_exec_path()) if os.path.isabs(folder)]
    suffix = ".exe" if sys.platform == "win32" else ""
    outside = [*outside, *map(os.path.realpath, outside)]
    for path in (os.path.join(folder, name + suffix) for name in names for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            places = (path, *map(os.path.realpath, (os.path.dirname(path), path))) if outside else ()
            if not any(within_any(place, outside) for place in places):
                return path
    return None


def path_outside(folders: Sequence[str]) -> str:
    """PATH without its relative entries and those in `folders`, for a library that starts programs by name."""
    outside, absolute = [*map(os.path.realpath, folders)], filter(os.path.isabs, os.get_exec_path())
    return os.pathsep.join(at for at in absolute if not within_any(os.path.realpath(at), outside))


def run_program(argv: Sequence[str], env: Mapping[str, str], *, seconds: float | None, cwd: str | None = None) -> bytes:
    """What the program prints. Raises `OSError`, with its complaint, if it cannot start or fails.

    If it runs out of time, that error is a `TimeoutError`.
    """
    import subprocess

    try:
        done = subprocess.run(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(str(error)) from None
    except ValueError as error:
        raise OSError(str(error)) from None
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rstrip(".") or f"exit status {done.returncode}")
    return done.stdout


def is_marked_as_script(path: str) -> bool:
    return path.endswith(SCRIPT_SUFFIXES) or start_of(path, 2) == b"#!"


def script_digest(path: str) -> str:
    """Empty if there is no script there. A compiled program is not a script, since it changes with each build."""
    from hashlib import file_digest

    if (start := start_of(path, 64)) is None:
        return ""
    is_compiled = b"\0" in start or start.startswith(b"\x7fELF")
    if not is_compiled or is_marked_as_script(path):
        with suppress(OSError), open(path, "rb") as file:
            return file_digest(file, "sha256").hexdigest()
    return ""
