"""What this Linux kernel offers, and what it lets a process do.

Every hook imports this module before any other, so its top imports nothing that Python has not loaded already.
"""

import os

LANDLOCK_CREATE_RULESET = 444
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438

_libc = None


def libc_call(function: str, *arguments: object) -> int:
    """Call a function of the C library. Raises `OSError` if the result is negative."""
    import ctypes

    global _libc
    _libc = _libc or ctypes.CDLL(None, use_errno=True)
    if (result := int(getattr(_libc, function)(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def confinement(process: int | str) -> list[str]:
    """A process's user, groups, privileges, filters and namespaces."""
    with open(f"/proc/{process}/status", "rb") as status:
        fields = [line for line in status if line.startswith((b"Uid", b"Gid", b"Groups", b"CapEff", b"NoNew", b"Secc"))]
    spaces = (os.readlink(f"/proc/{process}/ns/{kind}") for kind in ("user", "mnt", "net", "pid"))
    return [*map(bytes.decode, fields), *spaces]


def landlock_version() -> int:
    """The version of the kernel's Landlock interface, or 0 if it has none."""
    try:
        return libc_call("syscall", LANDLOCK_CREATE_RULESET, None, None, 1)
    except OSError:
        return 0


def can_trap_calls() -> bool:
    """Whether seccomp can hand a process's system calls to a supervisor, and take descriptors in reply."""
    numbers = "".join(letter if letter.isdigit() else " " for letter in os.uname().release).split()
    return [*map(int, numbers[:2])] >= [5, 9]


def can_borrow_sockets() -> bool:
    """Whether a supervisor can use a socket of the process that it traps. Docker forbids `pidfd_getfd` by default."""
    try:
        with open(libc_call("syscall", _PIDFD_OPEN, os.getpid(), 0), "rb", buffering=0) as process:
            os.close(libc_call("syscall", _PIDFD_GETFD, process.fileno(), process.fileno(), 0))
    except OSError:
        return False
    return can_trap_calls()
