"""The system calls that Python does not wrap."""

import _socket
import ctypes
import errno
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)
libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
libc.ioctl.argtypes = (ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)

_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 1, 24, 38
_PIDFD_OPEN, _PIDFD_GETFD, _LANDLOCK_RESTRICT_SELF = 434, 438, 446
_CAPABILITY_VERSION = 0x20080522
_NS_GET_USERNS = 0xB701
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_PAGE, _LONGEST_PATH = 4096, 4096
_AT_FDCWD = -100

CONTINUE = -1
"""As the answer to a call: let the kernel run it. Any other answer is 0 or an `errno`."""


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def join(namespace: int) -> None:
    """Enter a namespace, by way of the user namespace that owns it. Call it before starting a thread."""
    owner = libc.ioctl(namespace, _NS_GET_USERNS, None)
    libc.setns(owner, 0)  # fails if we are in it already, as root is
    libc.close(owner)
    checked(libc.setns(namespace, 0))


def open_process(pid: int) -> int:
    return checked(libc.syscall(_PIDFD_OPEN, pid, 0))


def give_up_privileges(ruleset: int) -> None:
    """Gain no privileges from here on, and die with the parent. With a Landlock ruleset, also drop all capabilities."""
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    if ruleset >= 0:
        for capability in range(64):  # only root may, and only root needs to
            libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
        checked(libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))
        checked(libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0))
    libc.prctl(_PR_SET_PDEATHSIG, 9, 0, 0, 0)


def install_filter(seccomp_call: int, code: bytes, *, listening: bool = False) -> int:
    """With `listening`, gives the descriptor on which trapped calls arrive."""
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    flags = _NEW_LISTENER | _WAIT_KILLABLE_RECV if listening else 0
    result = libc.syscall(seccomp_call, _SET_MODE_FILTER, flags, program)
    if result < 0 and listening:  # before Linux 5.19
        result = libc.syscall(seccomp_call, _SET_MODE_FILTER, _NEW_LISTENER, program)
    return checked(result)


class Listener:
    """The source of trapped calls."""

    def __init__(self, descriptor: int, names: dict[int, str], proc: int) -> None:
        self.descriptor, self._names, self.proc = descriptor, names, proc
        libc.ioctl(descriptor, _SET_FLAGS, 1)  # from Linux 6.6: wake each side on the other's CPU

    def receive(self) -> "TrappedCall | None":
        """None if the caller has gone in the meantime."""
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        if libc.ioctl(self.descriptor, _RECEIVE, buffer) < 0:
            return None
        cookie, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
        return TrappedCall(self, cookie, thread, self._names[number], arguments)


class TrappedCall:
    """A system call whose thread waits for our answer."""

    def __init__(self, listener: Listener, cookie: int, thread: int, name: str, arguments: list[int]) -> None:
        self._listener, self._cookie, self._proc = listener, cookie, listener.proc
        self.thread, self.name, self.arguments = thread, name, arguments

    def answer(self, result: int) -> None:
        response = _RESPONSE.pack(self._cookie, 0, -max(result, 0), result == CONTINUE)
        libc.ioctl(self._listener.descriptor, _SEND, response)

    def give(self, descriptor: int) -> None:
        """Put one of our descriptors into the caller, under the same number."""
        request = struct.pack("=QIIII", self._cookie, 1, descriptor, descriptor, 0)
        checked(libc.ioctl(self._listener.descriptor, _ADD_DESCRIPTOR, request))

    def integer(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes of the caller's memory. The first page is read apart, as the next may not be mapped."""
        buffer, first = ctypes.create_string_buffer(size), min(size, _PAGE - address % _PAGE)
        local = struct.pack("PN", ctypes.addressof(buffer), size)
        remote = struct.pack("PNPN", address, first, (address + first) % (1 << 64), size - first)
        one, two, none = map(ctypes.c_ulong, (1, 2, 0))
        length = checked(libc.process_vm_readv(self.thread, local, one, remote, two, none))
        return buffer.raw[:length]

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _LONGEST_PATH).partition(b"\0")[0])

    def status(self, field: str) -> int:
        """A number from the thread's /proc status."""
        with open(os.open(f"{self.thread}/status", os.O_RDONLY, dir_fd=self._proc), "rb") as file:
            return int(file.read().partition(f"\n{field}:".encode())[2].split()[0])

    def socket(self) -> _socket.socket:
        """Our own descriptor for the socket that is the first argument."""
        process = open_process(self.status("Tgid"))
        try:
            descriptor = checked(libc.syscall(_PIDFD_GETFD, process, self.integer(0), 0))
        finally:
            os.close(process)
        try:
            return _socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            raise

    def resolve(self, path: str, folder: int = _AT_FDCWD, *, follow: bool = True) -> str:
        """The real path that the caller means. `follow` also resolves a link that is its last name."""
        root = self._link("/proc/self/root").rstrip("/")
        start = "/proc/self/cwd" if folder == _AT_FDCWD else f"/proc/self/fd/{folder}"
        place = root if path.startswith("/") else self._link(start).rstrip("/")
        names, links = [name for name in reversed(path.split("/")) if name], 0
        while names:
            name = names.pop()
            if name in (".", ".."):
                place = place.rpartition("/")[0] if name == ".." and place != root else place
                continue
            step = f"{place}/self" if (place, name) == ("/proc", "thread-self") else f"{place}/{name}"
            try:
                target = self._link(step) if (names or follow) and step != "/proc/self" else ""
            except OSError:
                target = ""
            if not target or (step.startswith("/proc/") and target.endswith(" (deleted)")):  # an open file with no name
                place = step
            elif (links := links + 1) > 40:
                raise OSError(errno.ELOOP, path)
            else:
                if target.startswith("/"):
                    place = "" if step.startswith("/proc/") else root
                names += (name for name in reversed(target.split("/")) if name)
        return place or "/"

    def _link(self, path: str) -> str:
        if path.startswith("/proc/self/"):
            return os.readlink(f"{self.thread}{path[len('/proc/self') :]}", dir_fd=self._proc)
        return os.readlink(path)
