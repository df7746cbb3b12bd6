"""System call filters, for what neither namespaces nor Landlock close.

A filter is a list of rules, compiled to classic BPF. A rule fails a call (a *ban*), or hands it to the supervisor (a
*trap*). Whatever no rule names is allowed.
"""

import errno
import struct
from functools import cache

from msgspec import Struct

from capgraph.sandbox.backends import ARCHITECTURES

# fmt: off
_NUMBERS: dict[str, tuple[int, int | None]] = {  # in the order of ARCHITECTURES
    "socket": (41, 198), "socketpair": (53, 199), "listen": (50, 201), "ioctl": (16, 29),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41),
    "open_tree": (428, 428), "move_mount": (429, 429), "fsopen": (430, 430), "open_tree_attr": (467, 467),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219), "io_uring_setup": (425, 425),
    "shmat": (30, 196), "shmctl": (31, 195), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191),
    "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
    "open": (2, None), "openat": (257, 56), "openat2": (437, 437), "creat": (85, None), "truncate": (76, 45),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "link": (86, None), "linkat": (265, 37), "symlink": (88, None), "symlinkat": (266, 36),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "unlink": (87, None), "unlinkat": (263, 35), "rmdir": (84, None),
    "connect": (42, 203), "bind": (49, 200), "execve": (59, 221), "seccomp": (317, 277),
}
# fmt: on

_UNIX, _INET, _INET6, _NETLINK = 1, 2, 10, 16
_STREAM, _SEQPACKET, _TYPE_MASK, _TCP = 1, 5, 0xF, 6
_TIOCSTI, _TIOCLINUX, _MSG_FASTOPEN = 0x5412, 0x541C, 0x20000000
_AT_FDCWD = -100 & 0xFFFFFFFF
_WRITING = 0o1103
"""O_WRONLY, O_RDWR, O_CREAT and O_TRUNC."""


class Argument(Struct, frozen=True):
    """A test of an argument's low 32 bits, which are all that the kernel reads of the arguments that we test."""

    index: int
    value: int
    equal: bool = True
    mask: int = 0xFFFFFFFF


class CallRule(Struct, frozen=True):
    call: str
    when: tuple[Argument, ...] = ()
    error: int | None = errno.EPERM
    """None traps the call."""


def _none_of(index: int, *values: int, mask: int = 0xFFFFFFFF) -> tuple[Argument, ...]:
    return tuple(Argument(index, value, equal=False, mask=mask) for value in values)


def _bans(calls: str) -> tuple[CallRule, ...]:
    return tuple(map(CallRule, calls.split()))


def _traps(calls: str) -> tuple[CallRule, ...]:
    return tuple(CallRule(call, error=None) for call in calls.split())


ALWAYS = (
    # In a user namespace of its own, a command could otherwise shed the mounts that pin folders.
    *_bans("mount umount2 pivot_root open_tree open_tree_attr move_mount fsopen"),
    *_bans("add_key request_key keyctl"),
    CallRule("io_uring_setup", error=errno.ENOSYS),  # a ring makes sockets without a system call
    CallRule("openat2", error=errno.ENOSYS),  # no filter can read its flags, and programs fall back to `openat`
    CallRule("socket", _none_of(0, _UNIX, _INET, _INET6, _NETLINK)),  # no namespace confines vsock, for example
    *(CallRule("ioctl", (Argument(1, request),)) for request in (_TIOCSTI, _TIOCLINUX)),  # typing into a terminal
)
UNIX_SOCKETS = (CallRule("socket", (Argument(0, _UNIX),)),)
UNIX_DATAGRAMS = tuple(  # a datagram can be sent to any address, without `connect`
    CallRule(call, (Argument(0, _UNIX), *_none_of(1, _STREAM, _SEQPACKET, mask=_TYPE_MASK)))
    for call in ("socket", "socketpair")
)
INTERNET = tuple(CallRule("socket", (Argument(0, family),)) for family in (_INET, _INET6))
ALL_BUT_TCP = (
    *(
        CallRule("socket", (Argument(0, family), *other))
        for family in (_INET, _INET6)
        for other in (_none_of(1, _STREAM, mask=_TYPE_MASK), _none_of(2, 0, _TCP))
    ),
    *(  # Fast Open connects without `connect`, which is where Landlock looks
        CallRule(call, (Argument(index, _MSG_FASTOPEN, mask=_MSG_FASTOPEN),))
        for call, index in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
    ),
)
LISTENING = _bans("listen")
SYSTEM_V = _bans("shmat shmctl semop semtimedop semctl msgsnd msgrcv msgctl")
METADATA = tuple(CallRule(call) for call in _NUMBERS if any(word in call for word in ("chmod", "chown", "xattr")))

FILE_TRAPS = (
    *(CallRule(call, (Argument(at, 0, False, _WRITING),), None) for call, at in (("open", 1), ("openat", 2))),
    *_traps("creat truncate mkdir mkdirat mknod mknodat link linkat symlink symlinkat"),
    *_traps("rename renameat renameat2 unlink rmdir execve"),
    CallRule("unlinkat", (Argument(0, _AT_FDCWD),), None),
)
TREE_REMOVAL_TRAP = _traps("unlinkat")
"""What `rm -r` uses. Trapping it makes that several times slower."""
READ_TRAPS = _traps("open openat")
SOCKET_TRAPS = _traps("connect listen")
BIND_TRAP = _traps("bind")

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_KILL, _FAIL, _NOTIFY, _ALLOW = 0x80000000, 0x00050000, 0x7FC00000, 0x7FFF0000
_X32 = 0x40000000

Instruction = tuple[int, int, int, int]
"""An operation, how many instructions to skip if it holds and if it does not, and an operand."""


def number(call: str, machine: str) -> int | None:
    return _NUMBERS[call][list(ARCHITECTURES).index(machine)]


@cache
def compile_filter(rules: tuple[CallRule, ...], machine: str) -> bytes:
    program: list[Instruction] = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),  # a 32-bit program numbers its calls differently
        (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_AT_LEAST, 0, 1, _X32),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
    ]
    for rule in rules:
        if (call := number(rule.call, machine)) is not None:
            program += _compile_rule(rule, call)
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in program)


def _compile_rule(rule: CallRule, call: int) -> list[Instruction]:
    """Built from the end, so that each test knows how much to skip when it fails."""
    rest: list[Instruction] = [(_RETURN, 0, 0, _NOTIFY if rule.error is None else _FAIL | rule.error)]
    for test in reversed(rule.when):
        skips = (0, len(rest)) if test.equal else (len(rest), 0)
        load = (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * test.index)
        rest = [load, (_AND, 0, 0, test.mask), (_IF_EQUAL, *skips, test.value), *rest]
    return [(_LOAD, 0, 0, _NUMBER_AT), (_IF_EQUAL, 0, len(rest), call), *rest]
