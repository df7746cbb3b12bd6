"""What a call would do. A tool describes its input in these terms, and the policy judges them.

Paths are absolute and normalised, with links unresolved: the policy looks at both a link and its target.
"""

from typing import Literal

from msgspec import Struct

from capgraph.core.rules import Rule


class Runs(Struct, frozen=True):
    """One command that a shell would start."""

    argv: tuple[str, ...]
    shell: Literal["Bash", "PowerShell"] = "Bash"
    nature: Literal["reads", "edits", "other"] = "other"
    """`reads` is known to change nothing. `edits` only changes the files named by the call's `Writes`."""
    caveat: str | None = None
    """Why no allow rule with a wildcard may cover it, such as a variable that changes what runs."""
    wrapper: bool = False
    """It only starts another listed command. Deny and ask rules see it, and it needs no allow rule itself."""


class Reads(Struct, frozen=True):
    path: str
    recursive: bool = False
    """The contents of everything below the path may be read, with nobody filtering the results."""
    guess: bool = False
    """An operand of a program that we know nothing about: only a deny or ask rule applies."""


class Writes(Struct, frozen=True):
    path: str
    recursive: bool = False
    removes: bool = False
    by: Runs | None = None
    """The command whose purpose this write is. A rule that allows the command covers it inside the workspace."""


class Connects(Struct, frozen=True):
    host: str
    port: int | None = None
    private: bool = False
    """The host is, or resolves to, a loopback or private address, which only a rule that names it allows."""


class Spawns(Struct, frozen=True):
    agent_type: str


class Unknown(Struct, frozen=True):
    """Something that cannot be known before it runs, so that a deny rule of this kind might apply to it."""

    text: str
    why: str
    kind: Literal["run", "read", "write"] = "run"


class Sandboxed(Struct, frozen=True):
    """The call's other actions happen inside the sandbox."""

    auto_allow: bool
    read_only: bool = False
    unenforced: tuple[Rule, ...] = ()
    """Rules that this backend cannot enforce."""
    guards_protected: bool = True
    """Whether protected paths are unwritable inside."""


class LeavesSandbox(Struct, frozen=True):
    """The call asks to run outside a sandbox that is on. No allow rule or mode grants that."""

    permitted: bool = True
    """False when the settings forbid it outright."""


Action = Runs | Reads | Writes | Connects | Spawns | Unknown | Sandboxed | LeavesSandbox
