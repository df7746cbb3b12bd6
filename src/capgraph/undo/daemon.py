"""A process that watches a large project between short runs of capgraph, such as a host's hook and `exec`.

Each of those would otherwise look at every file. The daemon is only a shortcut: its client holds the lock on the
checkpoints, and scans for itself if no answer comes. It ends when it has been idle for a while, or when the project or
its checkpoints are removed. It inherits no descriptor, so it keeps nobody's pipe open.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from capgraph.system.files import locked
from capgraph.undo.coverage import Coverage
from capgraph.undo.scan import Scanner
from capgraph.undo.tree_store import TreeStore

ENTRIES_WORTH_WATCHING = 10_000
"""Above this many files, a scan takes longer than starting the sandbox."""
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
    """A checkpoint of the whole project, if the daemon runs. `pruned` is when old ones were last removed."""
    if not os.path.exists(os.path.join(coverage.folder, _SOCKET)):
        return None
    with suppress(OSError), _unix_socket(coverage, _ANSWER_SECONDS) as (link, address):
        link.connect(address)
        link.sendall(repr(pruned).encode())
        return link.recv(64).decode() or None
    return None


def serve(coverage: Coverage) -> None:
    repository, scanner, known = TreeStore(coverage), None, b""
    with (
        locked(os.path.join(coverage.folder, "watcher.lock"), wait=False),
        _unix_socket(coverage, _CHECK_SECONDS) as (listener, address),
    ):
        with suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
        listener.listen()
        asked = time.monotonic()
        while time.monotonic() - asked < IDLE_SECONDS and os.path.exists(address) and os.path.isdir(coverage.root):
            try:
                link = listener.accept()[0]
            except TimeoutError:
                continue
            asked = time.monotonic()
            with link:
                link.settimeout(_ANSWER_SECONDS)
                if not (pruned := link.recv(64)):
                    return
                if not scanner or pruned != known:  # the scanner's last tree may have been pruned
                    if scanner:
                        scanner.close()
                    scanner, known = Scanner(coverage, repository, watch_at_once=True), pruned
                link.sendall(scanner.checkpoint().encode())


@contextmanager
def _unix_socket(coverage: Coverage, timeout: float) -> Iterator[tuple[Any, str]]:
    """A new socket, and the daemon's address. Addresses are limited to about 100 bytes, so go through /proc/self/fd."""
    import socket  # slow to import, and most projects have no daemon

    folder = os.open(coverage.folder, os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(timeout)
            yield link, f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


if __name__ == "__main__":
    os.closerange(3, 1 << 16)
    os.chdir("/")
    serve(Coverage(*sys.argv[1:]))
