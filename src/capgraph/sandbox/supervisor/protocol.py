"""What capgraph and a supervisor tell each other. Both run the same Python, so `marshal` carries it.

The supervisor gets its `Instructions` once, as a file. After that, each message on the channel is a list of strings:

    to capgraph      proxy (with its socket), status CODE, and the requests connect, git-config and git
    to supervisor    PATH ACCESS to close a new path, or nothing to end the command
"""

import _socket
import marshal
import os
import sys
import time

LARGEST_MESSAGE = 1 << 18
BUSY_SECONDS = 0.2
"""A `busy` entry in the journal stands for every call that could create a file in the next so many seconds."""
FORWARDED = [f"SIG{name}" for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "TSTP", "CONT")]
"""The signals that are passed on to a command."""


class Instructions:
    """One command and its limits. Paths are real, and as the command sees them."""

    argv: list[str]
    late_env: dict[str, str] = {}  # noqa: RUF012
    """Variables that must wait until the process is confined."""
    channel: int
    journal: int

    namespaces: bool = False
    """`argv` is bubblewrap, which starts the command in namespaces of its own."""
    network: int = -1
    """The session's network namespace."""
    lingers: bool = False
    """Processes that the command leaves running may outlive it."""
    ruleset: int = -1
    """A Landlock ruleset."""

    traps: bytes = b""
    """The seccomp filter that sends calls to the supervisor. Empty where the kernel cannot."""
    calls: dict[int, str]
    """The name of each trapped call."""
    bans: bytes
    unsupervised_bans: bytes
    """The stricter filter for when `traps` cannot be installed."""
    seccomp_call: int

    zones: dict[str, str]
    pinned: list[str]
    sealed: list[str]
    """Folders in which Landlock lets no entry be added or removed."""
    absent: list[str]
    """Protected paths that did not exist at the start."""
    git_configs: list[str]
    git_commands: list[str]
    """The subcommands that capgraph wants to see before they start."""

    proxy: tuple[str, int] | None
    published: list[int]
    sockets: list[str]
    """Unix sockets at or below these paths may be reached, whoever listens."""
    may_listen: bool = True

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)


def record(journal: int, kind: str, subject: str = "") -> None:
    """Append to the command's journal."""
    os.write(journal, os.fsencode(f"{time.time():.3f} {kind} {subject}\0"))


def send(channel: _socket.socket, message: object, *descriptors: int) -> None:
    packed = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if descriptors else []
    channel.sendmsg([marshal.dumps(message)], rights)  # type: ignore[arg-type]


def receive(channel: _socket.socket) -> tuple[list[str], int | None]:
    """A message and the descriptor that came with it. The message is empty once the other end has closed."""
    data, rights, _, _ = channel.recvmsg(
        LARGEST_MESSAGE, _socket.CMSG_SPACE(4), getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
    )
    return marshal.loads(data) if data else [], int.from_bytes(rights[0][2][:4], sys.byteorder) if rights else None


def request(channel: _socket.socket, *message: str) -> tuple[bool, int | None]:
    """Ask capgraph, and wait. A request brings its own socket for the reply, so threads can ask at once."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        try:
            send(channel, list(message), theirs.fileno())
        finally:
            theirs.close()
        answer, descriptor = receive(ours)
    finally:
        ours.close()
    return bool(answer), descriptor
