"""What a way of confining must offer, and the few things that all of them share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from capgraph.core.ports import ToolError
from capgraph.sandbox.layout import Layout

if TYPE_CHECKING:
    from contextlib import AsyncExitStack

    from capgraph.sandbox.proxy import Proxy

_TRIAL_SECONDS = 10


class Unavailable(ToolError):
    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}.")
        self.problem, self.remedy = problem, remedy


class Job(Struct, frozen=True, kw_only=True):
    """One command for a backend to wrap, with its limits."""

    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    layout: Layout
    read_only: bool = False
    proxy: Proxy | None = None
    """None is no network."""


class Wrapped(Struct, frozen=True, kw_only=True):
    argv: Sequence[str]
    env: Mapping[str, str]
    pass_fds: Sequence[int] = ()
    failure: Callable[[int | None, str], str | None]
    """From the exit status and the output: why the command never started, if that is so."""


class Backend(Protocol):
    """Making one checks that it works here, and raises `Unavailable` if not."""

    name: str
    carves: bool
    """It can keep a command from a path inside a writable folder."""
    holds_to_proxy: bool
    """With the network on, no connection can go round the proxy."""
    opens_sockets: bool
    """It can allow some Unix sockets and not others."""

    async def wrap(self, job: Job, cleanup: AsyncExitStack) -> Wrapped: ...


def split_environment(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """What the wrapper may start with, and what must wait until it has confined itself.

    `LD_LIBRARY_PATH=./lib` would otherwise run, outside the sandbox, code that an earlier command wrote.
    """
    late = {name: value for name, value in env.items() if name.startswith(("LD_", "DYLD_", "GCONV_PATH"))}
    return {name: value for name, value in env.items() if name not in late}, late


def script(name: str) -> list[str]:
    """The command for one of our stand-alone programs. Nothing of a virtual environment is loaded."""
    return [os.path.realpath(sys.executable), "-I", "-S", os.path.join(os.path.dirname(__file__), name)]


def pipe(cleanup: AsyncExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        cleanup.callback(os.close, end)
    return ends


def drain(descriptor: int) -> bytes:
    """What a pipe holds now."""
    os.set_blocking(descriptor, False)
    try:
        return os.read(descriptor, 65536)
    except BlockingIOError:
        return b""


def trial(argv: Sequence[str]) -> str | None:
    """Run a command, and give its complaint if it fails. `subprocess` takes longer to import than this to run."""
    from select import POLLIN, poll

    source, sink = os.pipe()
    with open(source, "rb", buffering=0) as output:
        try:
            quiet = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
            captured = [(os.POSIX_SPAWN_DUP2, sink, stream) for stream in (1, 2)]
            pid = os.posix_spawn(argv[0], list(argv), {"PATH": os.defpath}, file_actions=[*captured, quiet])
        except OSError as error:
            return f"{argv[0]}: {error.strerror}"
        finally:
            os.close(sink)
        waiting = poll()
        waiting.register(source, POLLIN)
        said = b""
        while (ready := waiting.poll(_TRIAL_SECONDS * 1000)) and (more := output.read(4096)):
            said += more
        if not ready:
            os.kill(pid, 9)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return (said.decode(errors="replace").strip().rstrip(".") or f"exit status {status}") if status else None
