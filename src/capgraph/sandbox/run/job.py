"""What every step of running a command is given, and what a backend makes of it."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack

from msgspec import Struct

from capgraph.core.actions import Action, Sandboxed
from capgraph.core.rules import Decision
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.planner import CommandPlan

Authorise = Callable[[Action], Awaitable[Decision]]
"""Settles a connection to a host that no rule names."""


class Job(Struct, frozen=True):
    """One command, planned."""

    sandbox: SandboxInspector
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    sandboxed: Sandboxed
    plan: CommandPlan
    long_running: bool
    """The command may run for hours, while the user edits files beside it."""
    lingers: bool
    """What the command leaves running may go on after the command has ended."""
    passed: Collection[str]
    """Variables that the user gave to this very command, as in a server's `env`. They pass even if secret."""


class CommandSetup(Struct, frozen=True):
    """What a backend needs besides the job: the command's final variables, and its connections to capgraph."""

    env: Mapping[str, str]
    """The variables that the wrapper may have before it has confined itself."""
    late_env: Mapping[str, str]
    """Set only after confinement. Before it, `LD_LIBRARY_PATH=./lib` would run the project's code unconfined."""
    proxy: tuple[str, int] | None
    """None for a read-only command, which has no network."""
    channel: int
    """The supervisor's end of its socket to capgraph."""
    journal: int


class Wrapped(Struct, frozen=True):
    argv: Sequence[str]
    pass_fds: Sequence[int] = ()
    failure: Callable[[int | None, str], str | None] = lambda status, output: None
    """Takes the exit status and the output. Returns why the command never started, or None if it did."""


def in_memory(data: bytes, cleanup: ExitStack) -> int:
    """A descriptor from which a child can read `data`."""
    if hasattr(os, "memfd_create"):
        cleanup.callback(os.close, descriptor := os.memfd_create("capgraph"))
    else:  # a Python that was built for old systems, as conda's is
        from tempfile import TemporaryFile

        descriptor = cleanup.enter_context(TemporaryFile()).fileno()  # noqa: SIM115
    os.pwrite(descriptor, data, 0)
    return descriptor
