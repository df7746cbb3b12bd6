"""The resident process. The client starts it with its path, and the names of the modules to import."""

import gc
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from capgraph.cli.entry import run_here
from capgraph.cli.resident import client
from capgraph.config.files import ConfigFile, Place
from capgraph.config.settings_file import read_settings
from capgraph.config.starter import starter_text
from capgraph.config.syntax.toml import parse_toml
from capgraph.core.redaction import Redactor
from capgraph.policy.protections import ASKED_READS, DENIED_READS
from capgraph.policy.rules.paths import PathMatcher

_IDLE_SECONDS, _MORE_PER_CALL, _MOST_IDLE_SECONDS = 20, 10, 600
"""The more the server has been used, the longer it waits for the next call."""
_FOR_COMMANDS = (
    *("capgraph.hosts.exec", "capgraph.sandbox.run.server", "capgraph.sandbox.run.proxy"),
    *("ctypes", "fcntl", "shutil"),
)
"""What `exec --call` imports beyond what the hook does."""


def serve(path: str, modules: Sequence[str]) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # a host waits for its pipes to close
    os.chdir(os.path.dirname(path))
    name = os.path.basename(path)
    with socket.socket(socket.AF_UNIX) as listener:
        os.lockf(os.open(f"{name}.lock", os.O_WRONLY), os.F_TLOCK, 0)  # if two servers start, one ends here
        started = time.time_ns()
        for module in modules:
            with suppress(ImportError):
                import_module(module)
        _warm_up()
        files = _loaded_files()
        state = _state_of(files)
        if state is None or any(changed > started for _, changed in state):  # we may have loaded half an upgrade
            return
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with suppress(FileNotFoundError):
            os.unlink(f"{name}.socket")
        listener.bind(f"{name}.socket")
        listener.listen(64)
        idle = _IDLE_SECONDS
        with suppress(TimeoutError):
            while True:
                listener.settimeout(idle := min(idle + _MORE_PER_CALL, _MOST_IDLE_SECONDS))
                with listener.accept()[0] as caller:
                    if _state_of(files) != state:  # capgraph has been upgraded or edited
                        break
                    if os.fork() == 0:
                        listener.close()
                        _serve_one(caller)
        os.unlink(f"{name}.socket")


def _serve_one(caller: socket.socket) -> None:
    """In the forked child: take over the client's surroundings, run its command, and exit."""
    try:
        if not client.is_equally_confined(caller):
            return
        size = int.from_bytes(caller.recv(4, socket.MSG_WAITALL))
        argv, variables, mask, code, seconds_left = marshal.loads(caller.recv(size, socket.MSG_WAITALL))
        if code != client.__file__:
            return
        caller.sendall(client.ACCEPTED)
        _, (*streams, folder), _, _ = socket.recv_fds(caller, 1, 4)  # fails if the caller has given up
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        sys.stdin, sys.stdout, sys.stderr = map(os.fdopen, range(3), "rww")
        os.fchdir(folder)
        os.umask(mask)
        os.environb.clear()
        os.environb.update(variables)
        sys.argv[:] = argv
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds_left and seconds_left + 1)  # a hung child would block the host
        _relay_signals(caller)
        status = run_here()
        os.closerange(0, 3)
        caller.sendall(bytes([status]))
    finally:
        os._exit(0)


def _relay_signals(caller: socket.socket) -> None:
    """Raise each signal that the client forwards. A closed connection means the client was killed: raise SIGKILL."""
    import fcntl  # Windows has none, and every module must import there

    def on_input(*_: object) -> None:
        with suppress(BlockingIOError):
            for number in caller.recv(64, socket.MSG_DONTWAIT) or [signal.SIGKILL]:
                os.kill(os.getpid(), number)

    signal.signal(signal.SIGIO, on_input)
    fcntl.fcntl(caller, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(caller, fcntl.F_SETFL, os.O_ASYNC)
    on_input()


def _warm_up() -> None:
    """Do what every call needs and modules leave until first use: compile patterns, build the schema, parse rules.

    Only caches that are keyed by text may be filled here. One that depends on the disk would go stale.
    """
    Redactor({"NAME": "name=value"}).value({"command": "curl https://example.com/?token=value"})
    file = ConfigFile(path="/capgraph.toml", scope="project", place=Place("/", "/"), diagnostics=[], needs_trust=True)
    list(read_settings(parse_toml(starter_text(accept_weaker=False)), file))
    for rule in (*DENIED_READS, *ASKED_READS):
        PathMatcher.of(rule)


def _loaded_files() -> list[str]:
    """The paths to watch for an upgrade: our own modules, and the folders that hold the other packages."""
    ours = (module for name, module in sys.modules.items() if name.startswith("capgraph"))
    return [__file__, *filter(None, (module.__file__ for module in ours)), *filter(os.path.isdir, sys.path)]


def _state_of(files: Sequence[str]) -> list[tuple[int, int]] | None:
    with suppress(OSError):
        return [(found.st_ino, found.st_ctime_ns) for found in map(os.stat, files)]
    return None


if __name__ == "__main__":
    serve(sys.argv[1], [*sys.argv[2:], *_FOR_COMMANDS])
