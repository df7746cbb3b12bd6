"""Connections, made on the command's behalf, and the ports that the user has published."""

import _socket
import _thread
import errno
import os
import select
import stat
import struct
import sys

from .contexts import closing, suppress
from .kernel import CONTINUE, TrappedCall, checked, libc
from .protocol import LARGEST_MESSAGE, Instructions, record, request

_LONGEST_ADDRESS = 128
_SOCK_DIAG, _BY_FAMILY, _DUMP, _LISTENING, _SHOW_FILE, _FILE = 4, 20, 0x301, 1 << 10, 2, 1
_DNS = 53
_ROUTINE = ("/nscd/", "/systemd/")
"""Sockets that the C library tries by itself, and does without."""


class SocketCalls:
    """Create this before joining the sandbox's network, since the sockets of published ports must be outside it."""

    def __init__(self, given: Instructions, channel: _socket.socket) -> None:
        self._given, self._channel = given, channel
        self._unpublished = {port: _socket.socket() for port in given.published if given.namespaces}
        self._own: set[tuple[str, int]] = set()
        """The addresses that this command listens on."""

    def bind(self, call: TrappedCall) -> int:
        """`bind` is trapped only where Landlock refuses it, so that the journal has the refusal."""
        with closing(call.socket()) as socket:
            if socket.family in (_socket.AF_INET, _socket.AF_INET6):
                record(self._given.journal, "listen")
        return CONTINUE

    def listen(self, call: TrappedCall) -> int:
        with closing(call.socket()) as socket:
            is_tcp = socket.family != _socket.AF_UNIX
            if is_tcp and not self._given.may_listen:
                record(self._given.journal, "listen")
                return errno.EACCES
            checked(libc.listen(socket.fileno(), call.integer(1)))
            if is_tcp:
                host, port = socket.getsockname()[:2]
                self._own.add((host, port))
                if host == "::" and not socket.getsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY):
                    self._own.add(("0.0.0.0", port))
                if port in self._unpublished:
                    self._publish(socket.family, host, port)
        return 0

    def connect(self, call: TrappedCall) -> int:
        """Connecting may block, so this runs in a thread."""
        if not 2 <= (size := call.integer(2)) <= _LONGEST_ADDRESS:
            return errno.EINVAL
        address = call.read(call.arguments[1], size)
        family = int.from_bytes(address[:2], sys.byteorder)
        with closing(call.socket()) as socket:
            if family == _socket.AF_UNSPEC:  # this only dissolves a connection
                return _connect(socket, address)
            if socket.family == _socket.AF_UNIX:
                return self._connect_unix(call, socket, address)
            if family in (_socket.AF_INET, _socket.AF_INET6):
                return self._connect_internet(socket, address)
            return _connect(socket, address) if socket.family == _socket.AF_NETLINK else errno.EAFNOSUPPORT

    def _connect_unix(self, call: TrappedCall, socket: _socket.socket, address: bytes) -> int:
        if not (name := os.fsdecode(address[2:].partition(b"\0")[0])):  # an abstract name belongs to its network
            is_open = self._given.namespaces or "/" in self._given.sockets
            return _connect(socket, address) if is_open else errno.EPERM
        handle = os.open(call.resolve(name), os.O_PATH)
        try:
            # Our working directory is the host's /proc. The handle keeps the path from being swapped after the check.
            path, state = os.readlink(held := f"self/fd/{handle}"), os.fstat(handle)
            is_listed = any(f"{path}/".startswith(f"{top.rstrip('/')}/") for top in self._given.sockets)
            if is_listed or (self._given.namespaces and _listens_in_our_network(state)):
                return _connect(socket, address[:2] + held.encode())
        finally:
            os.close(handle)
        if not stat.S_ISSOCK(state.st_mode):
            return errno.ECONNREFUSED
        if not any(part in path for part in _ROUTINE):
            record(self._given.journal, "socket", path)
        return errno.EPERM

    def _connect_internet(self, socket: _socket.socket, address: bytes) -> int:
        given, (host, port) = self._given, _endpoint(address)
        is_local = host.startswith("127.") or host in ("::1", "0.0.0.0", "::")
        if socket.type != _socket.SOCK_STREAM:
            if port == _DNS:
                record(given.journal, "dns")
            return _connect(socket, address) if given.namespaces else errno.EACCES
        is_own = is_local and not self._own.isdisjoint([(host, port), ("::" if ":" in host else "0.0.0.0", port)])
        if is_own or (host, port) == given.proxy:
            return _connect(socket, address)
        if not is_local:
            record(given.journal, "direct", f"{host}:{port}")
            return errno.ENETUNREACH
        result = _connect(socket, address) if given.namespaces else errno.ECONNREFUSED
        is_refused = result == errno.ECONNREFUSED or (result == errno.EINPROGRESS and _has_failed(socket))
        if not is_refused or (given.namespaces and port in given.published):
            return result
        # Nothing listens in the sandbox. If something does on the host, capgraph decides, and may connect for us.
        _, outside = request(self._channel, "connect", host, str(port))
        if outside is None:
            return result
        if result == errno.EINPROGRESS:
            _connect(socket, address)  # takes the pending error, so that the socket can connect again
        return _splice(socket, _socket.socket(fileno=outside))

    def _publish(self, family: int, host: str, port: int) -> None:
        listener = self._unpublished.pop(port)
        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen(128)
        except OSError as error:
            record(self._given.journal, "unpublished", f"{port}: {error.strerror}")
        else:
            _thread.start_new_thread(_serve_published, (listener, family, (host, port)))


def _connect(socket: _socket.socket, address: bytes) -> int:
    try:
        return checked(libc.connect(socket.fileno(), address, len(address)))
    except OSError as error:
        return error.errno or errno.EIO


def _endpoint(address: bytes) -> tuple[str, int]:
    is_short = int.from_bytes(address[:2], sys.byteorder) == _socket.AF_INET
    family, packed = (_socket.AF_INET, address[4:8]) if is_short else (_socket.AF_INET6, address[8:24])
    return _socket.inet_ntop(family, packed).removeprefix("::ffff:"), int.from_bytes(address[2:4])


def _has_failed(socket: _socket.socket) -> bool:
    """On loopback, the refusal of a connection arrives before `connect` returns."""
    poll = select.poll()
    poll.register(socket, select.POLLOUT)
    return any(events & select.POLLERR for _, events in poll.poll(50))


def _listens_in_our_network(file: os.stat_result) -> bool:
    """Whether a socket of this network namespace listens at this file, as sock_diag(7) tells."""
    device = os.major(file.st_dev) << 20 | os.minor(file.st_dev)
    wanted = struct.pack("=HHII", 12, _FILE, file.st_ino & 0xFFFFFFFF, device)
    with suppress(OSError), closing(_socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _SOCK_DIAG)) as kernel:
        kernel.send(struct.pack("=IHHIIBBHIIIQ", 40, _BY_FAMILY, _DUMP, 0, 0, 1, 0, 0, _LISTENING, 0, _SHOW_FILE, 0))
        while struct.unpack_from("=H", reply := kernel.recv(LARGEST_MESSAGE), 4)[0] == _BY_FAMILY:
            if wanted in reply:
                return True
            if struct.unpack_from("=IH", reply, len(reply) - 20) == (20, 3):  # the end came in the same reply
                break
    return False


def _splice(socket: _socket.socket, outside: _socket.socket) -> int:
    """Connect the command's socket to a listener made for it alone, and relay from there."""
    with closing(_socket.socket(socket.family)) as listener:
        listener.bind(("127.0.0.1" if socket.family == _socket.AF_INET else "::1", 0))
        listener.listen(8)
        listener.settimeout(5)
        result = socket.connect_ex(listener.getsockname())
        while result in (0, errno.EINPROGRESS):
            inside = _accept(listener)
            if inside.getpeername() == socket.getsockname():
                _relay(inside, outside)
                break
    return result


def _serve_published(listener: _socket.socket, family: int, address: tuple[str, int]) -> None:
    def connected() -> _socket.socket:
        (inside := _socket.socket(family)).connect(address)
        return inside

    while True:
        with suppress(OSError):
            _relay(_accept(listener), connected())


def _accept(listener: _socket.socket) -> _socket.socket:
    return _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]


def _relay(one: _socket.socket, other: _socket.socket) -> None:
    for socket in (one, other):
        socket.setblocking(True)
        socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    _thread.start_new_thread(_copy, (one, other))
    _thread.start_new_thread(_copy, (other, one))


def _copy(source: _socket.socket, sink: _socket.socket) -> None:
    """The two sockets close once both directions have ended, since nothing refers to them any more."""
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(_socket.SHUT_WR)
