"""The client of the resident process. Every hook runs this, so it imports next to nothing."""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys
import time
from zlib import crc32

from capgraph.system.linux import confinement

ACCEPTED = b"+"
_PATIENCE_SECONDS = 2
_REPEATED_SECONDS = 120


def forward(*, with_signals: bool = False) -> int | None:
    """Run this command in the resident process, and return its status. None if the command was not started."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(_PATIENCE_SECONDS)
        folder, name = os.path.split(_path())
        connection.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{name}.socket")  # the real path may be too long
        if not is_equally_confined(connection):
            raise ConnectionError
        os.umask(mask := os.umask(0))
        seconds_left, _ = _signal.getitimer(_signal.ITIMER_REAL)
        request = marshal.dumps((sys.argv, dict(os.environb), mask, __file__, seconds_left))
        streams = b"".join(each.to_bytes(4, sys.byteorder) for each in (0, 1, 2, os.open(".", os.O_PATH)))
        connection.sendall(len(request).to_bytes(4) + request)
        if connection.recv(1) != ACCEPTED:
            raise ConnectionError
        # Send the streams only once accepted. Queued at a hung server they would stay open, and block the host.
        connection.sendmsg([ACCEPTED], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    except OSError:
        connection.close()
        return None
    connection.settimeout(None)
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2") if with_signals else ():
        _signal.signal(getattr(_signal, name), lambda number, _: connection.send(bytes([number])))
    if status := connection.recv(1):
        return status[0]
    raise ConnectionError("the resident process ended before it answered")


def is_equally_confined(connection: _socket.socket) -> bool:
    """Whether the peer has exactly our user, sandbox and limits."""
    pid = int.from_bytes(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[:4], sys.byteorder)
    return _restrictions(pid) == _restrictions("self")


def _restrictions(process: int | str) -> list[object]:
    """Resource limits and control groups count too, since a command that the server runs inherits the server's."""
    with open(f"/proc/{process}/limits", "rb") as limits, open(f"/proc/{process}/cgroup", "rb") as groups:
        return [*confinement(process), limits.read(), groups.read()]


def start_if_busy() -> None:
    """Start the resident process if another hook ran a moment ago. A single call leaves nothing running."""
    try:
        lock = f"{_path()}.lock"
        os.makedirs(os.path.dirname(lock), mode=0o700, exist_ok=True)
        is_busy = os.path.exists(lock) and time.time() - os.path.getmtime(lock) < _REPEATED_SECONDS
        os.close(os.open(lock, os.O_CREAT, 0o600))
        os.utime(lock)
        if is_busy:
            command = [sys.executable, "-P", "-m", "capgraph.cli.resident.server", _path(), *sys.modules]
            silent = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 1, 2)]
            os.posix_spawn(sys.executable, command, _interpreter_variables(), file_actions=silent, setsid=True)
    except OSError:
        return


def _path() -> str:
    """A server for each installation and confinement. This repeats `user_folder`, which is too slow to import."""
    base = os.environ.get("XDG_STATE_HOME", "")
    state = base if os.path.isabs(base) else os.path.expanduser("~/.local/state")
    identity = sys.executable, __file__, _interpreter_variables(), _restrictions("self")
    return os.path.join(state, "capgraph", "resident", f"{crc32(ascii(identity).encode()):08x}")


def _interpreter_variables() -> dict[str, str]:
    """The variables that Python reads at start-up. The resident process gets no others, so it holds no secret."""
    names = ("PYTHON", "LANG", "LC_", "LD_LIBRARY_PATH", "HOME", "TZ")
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(names)}
