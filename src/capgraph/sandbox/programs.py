"""Finding and running the few programs that set a sandbox up. `subprocess` takes longer to import than they to run."""

import os
import select
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from zlib import crc32

from capgraph.core.paths import within_any
from capgraph.system.folders import user_folder
from capgraph.system.linux import confinement

_SECONDS = 10
_REMEMBERED_SECONDS = 60


def trusted_program(name: str, writable: Sequence[str]) -> str | None:
    """The first of this name on the PATH that no command could have put there."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        program = os.path.join(folder, name)
        if os.access(program, os.X_OK):
            real = os.path.realpath(program)
            if not any(within_any(place, writable) for place in (program, os.path.realpath(folder), real)):
                return real
    return None


def run(argv: Sequence[str], env: Mapping[str, str], *, streams: Sequence[int] = (1,)) -> tuple[int, bytes]:
    """The exit status, and what the program wrote to `streams`."""
    source, sink = os.pipe()
    with open(source, "rb", buffering=0) as output:
        try:
            quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in {0, 2}.difference(streams)]
            captured = [(os.POSIX_SPAWN_DUP2, sink, stream) for stream in streams]
            pid = os.posix_spawn(argv[0], list(argv), env, file_actions=[*captured, *quiet])
        except OSError as error:
            return 127, os.fsencode(f"{argv[0]}: {error.strerror}")
        finally:
            os.close(sink)
        waiting = select.poll()
        waiting.register(source, select.POLLIN)
        said = bytearray()
        while (ready := waiting.poll(_SECONDS * 1000)) and (more := output.read(1 << 16)):
            said += more
        if not ready:
            os.kill(pid, 9)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), bytes(said)


def recent_complaint(argv: Sequence[str]) -> str | None:
    """As `complaint`, but a success holds for a minute in this process's namespaces, since every hook asks.

    A success that has gone stale only makes the next command fail to start.
    """
    identity = argv, os.stat(argv[0]).st_ctime_ns, confinement("self")
    mark = user_folder("state", "trials", f"{crc32(ascii(identity).encode()):08x}")
    with suppress(OSError):
        if 0 <= time.time() - os.path.getmtime(mark) < _REMEMBERED_SECONDS:
            return None
    if (problem := complaint(argv)) is None:
        with suppress(OSError):
            os.makedirs(os.path.dirname(mark), mode=0o700, exist_ok=True)
            os.close(os.open(mark, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600))
    return problem


def complaint(argv: Sequence[str]) -> str | None:
    """Why a command fails, if it does."""
    status, said = run(argv, {"PATH": os.defpath}, streams=(1, 2))
    return (said.decode(errors="replace").strip().rstrip(".") or f"exit status {status}") if status else None
