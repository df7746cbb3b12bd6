"""capgraph's end of the socket to one command's supervisor."""

import socket
import sys
from contextlib import ExitStack, suppress

from capgraph.sandbox.supervisor.instructions import is_request, receive, send


class Channel:
    def __init__(self, cleanup: ExitStack) -> None:
        kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM
        self.ours, self.theirs = map(cleanup.enter_context, socket.socketpair(socket.AF_UNIX, kind))
        self._cleanup = cleanup
        self.proxy: socket.socket | None = None
        """Where the command's proxy listens. In a network namespace, the supervisor makes it and sends it here."""
        self.status: int | None = None
        """The command's exit status, if it has ended and what it left running goes on."""
        self.is_over = False

    def has_request(self) -> bool:
        """Whether the message that is waiting needs an answer."""
        return is_request(self.ours)

    def take(self) -> tuple[list[str], socket.socket] | None:
        """Read one message. If it is a request, give it with the socket for its reply."""
        message, descriptor = list[str](), None
        with suppress(OSError):
            message, descriptor = receive(self.ours)
        if descriptor is None:
            self.is_over, self.status = True, int(message[1]) if message else None
        elif message == ["proxy"]:
            self.proxy = self._cleanup.enter_context(socket.socket(fileno=descriptor))
        else:
            return message, socket.socket(fileno=descriptor)
        return None

    def close_path(self, path: str, access: str) -> None:
        send(self.ours, [path, access])

    def end_command(self) -> None:
        """Have the supervisor kill what is still running, and wait until it has."""
        with suppress(OSError):
            send(self.ours, [])
            while receive(self.ours)[0]:
                pass
