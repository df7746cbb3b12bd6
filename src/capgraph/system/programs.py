"""The digest by which a trusted script is known."""

import os
import sys
from contextlib import suppress
from hashlib import file_digest

SCRIPT_SUFFIXES = (
    ".py", ".sh", ".bash", ".zsh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".ps1", ".bat", ".cmd",
)  # fmt: skip


def is_marked_as_script(path: str) -> bool:
    return path.endswith(SCRIPT_SUFFIXES) or _start(path).startswith(b"#!")


def script_digest(path: str) -> str:
    """Empty if there is no script there. A compiled program counts as none, since it changes with each build."""
    is_compiled = b"\0" in (start := _start(path)) or start.startswith(b"\x7fELF")
    if os.path.isfile(path) and (not is_compiled or is_marked_as_script(path)):
        with suppress(OSError), open(path, "rb") as file:
            return file_digest(file, "sha256").hexdigest()
    return ""


def _start(path: str) -> bytes:
    if os.path.isfile(path):  # opening a pipe would wait for ever
        with suppress(OSError), open(path, "rb") as file:
            return file.read(64)
    return b""


def find_program(*names: str) -> str | None:
    """The first of these on PATH. A relative entry is skipped, or a project could supply its own."""
    folders = [folder for folder in os.get_exec_path() if os.path.isabs(folder)]
    suffix = ".exe" if sys.platform == "win32" else ""
    paths = (os.path.join(folder, name + suffix) for name in names for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)
