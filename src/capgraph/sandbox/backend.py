"""What a way of confining must offer, and the few things that all of them share."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from capgraph.core.ports import ToolError

if TYPE_CHECKING:
    from capgraph.sandbox.planner import CommandPlan
    from capgraph.sandbox.session import SandboxSession


class BackendUnavailable(ToolError):
    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}.")
        self.problem, self.remedy = problem, remedy


class Job(Struct, frozen=True, kw_only=True):
    """One command for a backend to wrap, with its limits."""

    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    plan: CommandPlan
    world: SandboxSession
    proxy: tuple[str, int] | None
    """The proxy's address. None is a read-only command, which has no network."""
    needs_network: bool
    """A rule allows some host."""
    channel: int
    """The supervisor's end of its socket to capgraph."""
    journal: int
    lasting: bool = False
    """It may run for hours, while the user edits files beside it."""
    lingers: bool = False
    """What it leaves running may go on after it has ended."""
    terminal: str | None = None
    """The device that its streams lead to, if that is a terminal."""


class Wrapped(Struct, frozen=True, kw_only=True):
    argv: Sequence[str]
    env: Mapping[str, str]
    pass_fds: Sequence[int] = ()
    failure: Callable[[int | None, str], str | None] = lambda status, output: None
    """From the exit status and the output: why the command never started, if that is so."""


class SandboxBackend(Protocol):
    """Making one checks that it works here, and raises `BackendUnavailable` if not."""

    name: str
    carves: bool
    """It can keep a command from a path inside a writable folder, and leave the rest of that folder as it is."""
    namespaces: bool
    """It can give a session a loopback and a /tmp of its own."""

    @property
    def holds_to_proxy(self) -> bool:
        """No connection can go round the proxy."""

    @property
    def opens_sockets(self) -> bool:
        """It can allow some Unix sockets and not others."""

    def wrap(self, job: Job, cleanup: ExitStack) -> Wrapped: ...


def split_environment(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """What the wrapper may start with, and what must wait until it has confined itself.

    `LD_LIBRARY_PATH=./lib` would otherwise run, outside the sandbox, code that an earlier command wrote.
    """
    late = {name: value for name, value in env.items() if name.startswith(("LD_", "DYLD_", "GCONV_PATH"))}
    return {name: value for name, value in env.items() if name not in late}, late


def in_memory(data: bytes, cleanup: ExitStack) -> int:
    """A descriptor from which a child can read `data`."""
    if hasattr(os, "memfd_create"):
        cleanup.callback(os.close, descriptor := os.memfd_create("capgraph"))
    else:  # a Python that was built for old systems, as conda's is
        from tempfile import TemporaryFile

        descriptor = cleanup.enter_context(TemporaryFile()).fileno()  # noqa: SIM115
    os.pwrite(descriptor, data, 0)
    return descriptor
