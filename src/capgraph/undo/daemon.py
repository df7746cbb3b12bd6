"""A process that watches a large project between short runs of capgraph, such as a host's hook and `exec`.

Each of those would otherwise look at every file. The watcher is only a shortcut: whoever asks it holds the lock on
the checkpoints, and scans for itself if no answer comes. It ends when it has not been asked for a while, or
when the project or its checkpoints are removed. It inherits no descriptor, so it keeps nobody's pipe open.
"""

import os
import select
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from capgraph.system.files import locked
from capgraph.undo.coverage import Coverage
from capgraph.undo.scan import Scanner
from capgraph.undo.tree_store import TreeStore

WORTHWHILE = 10_000
"""Entries in a project, from which a scan takes longer than the sandbox does."""
IDLE_SECONDS = 600
_ANSWER_SECONDS, _CHECK_SECONDS = 120, 2
_SOCKET = "watcher.v1"


def start(root: str, home: str) -> None:
    if sys.platform == "linux" and os.environ.get("CAPGRAPH_RESIDENT") != "0" and not os.environ.get("CI"):
        env = {name: value for name, value in os.environ.items() if name.startswith("XDG_") or name in ("HOME", "PATH")}
        silence = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
        with suppress(OSError):
            command = [sys.executable, "-I", "-m", __name__, root, home]
            os.posix_spawn(sys.executable, command, env, file_actions=silence, setsid=True)


def ask(coverage: Coverage, pruned: float) -> str | None:
    """A checkpoint of the whole project, if a watcher runs. `pruned` is when old ones were last removed."""
    if not os.path.exists(os.path.join(coverage.folder, _SOCKET)):
        return None
    with suppress(OSError), socket.socket(socket.AF_UNIX) as link, _address(coverage) as address:
        link.settimeout(_ANSWER_SECONDS)
        link.connect(address)
        link.sendall(repr(pruned).encode())
        return link.recv(64).decode() or None
    return None


def serve(coverage: Coverage) -> None:
    repository, scanner, known = TreeStore(coverage), None, b""
    with (
        locked(os.path.join(coverage.folder, "watcher.lock"), wait=False),
        socket.socket(socket.AF_UNIX) as listener,
        _address(coverage) as address,
    ):
        with suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
        listener.listen()
        asked = time.monotonic()
        while time.monotonic() - asked < IDLE_SECONDS and os.path.exists(address) and os.path.isdir(coverage.root):
            if not select.select([listener], [], [], _CHECK_SECONDS)[0]:
                continue
            asked = time.monotonic()
            with listener.accept()[0] as link:
                link.settimeout(_ANSWER_SECONDS)
                if not (pruned := link.recv(64)):
                    return
                if not scanner or pruned != known:  # its last tree may be gone
                    if scanner:
                        scanner.close()
                    scanner, known = Scanner(coverage, repository, watch_after=0), pruned
                link.sendall(scanner.checkpoint().encode())


@contextmanager
def _address(coverage: Coverage) -> Iterator[str]:
    """A socket's path may have only about 100 bytes, so it is given from a descriptor of its folder."""
    folder = os.open(coverage.folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


if __name__ == "__main__":
    os.closerange(3, 1 << 16)
    os.chdir("/")
    serve(Coverage(*sys.argv[1:]))
