"""A program: give up what a confined command may not have, and become that command.

Its arguments are a pipe for complaints, a Landlock ruleset, a seccomp filter in hex, variables to add, `--` and the
command. It starts with every command, and so imports as little as it can.
"""

import ctypes
import os
import sys

_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 24, 38, 2
_LANDLOCK_RESTRICT_SELF = 446
_CAPABILITY_VERSION = 0x20080522
_SIGPIPE, _SIGXFSZ = 13, 25


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def restrict(ruleset: int, code: bytes) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)

    def must(step: str, result: int) -> None:
        if result < 0:
            raise OSError(f"{step}: {os.strerror(ctypes.get_errno())}")

    must("no_new_privs", libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    for capability in range(64):  # only root may, and only root needs to
        libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    must("capset", libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))
    must("Landlock", libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    program = _Filter(len(code) // 8, code)
    must("seccomp", libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0))
    for number in (_SIGPIPE, _SIGXFSZ):  # Python ignores them, and the command would inherit that
        libc.signal(number, None)


def main(complaints: int, ruleset: int, code: bytes, rest: list[str]) -> None:
    os.set_inheritable(complaints, False)
    added, command = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    try:
        with open("/proc/self/environ", "rb") as given:  # Python adds to os.environ in the C locale
            variables = [*map(os.fsdecode, given.read().split(b"\0")), *added]
        restrict(ruleset, code)
        os.execvpe(command[0], command, dict(entry.split("=", 1) for entry in variables if "=" in entry))
    except OSError as error:
        os.write(complaints, os.fsencode(f"cannot start {command[0]}: {error.strerror or error}"))
        sys.exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), bytes.fromhex(sys.argv[3]), sys.argv[4:])
