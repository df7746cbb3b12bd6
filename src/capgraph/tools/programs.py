"""Finding the programs that tools start."""

import os
import sys


def find_program(*names: str) -> str | None:
    """The first of these on PATH. A relative entry is skipped, or a project could supply its own."""
    folders = [folder for folder in os.get_exec_path() if os.path.isabs(folder)]
    suffix = ".exe" if sys.platform == "win32" else ""
    paths = (os.path.join(folder, name + suffix) for name in names for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)
