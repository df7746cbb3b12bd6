"""Starting a command under a `supervisor`, for the Linux backends."""

import ctypes
import marshal
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache

from capgraph.core.settings import SandboxSettings
from capgraph.sandbox import seccomp
from capgraph.sandbox.backend import Job, in_memory
from capgraph.sandbox.git import CHANGES_FILES

_START = "import sys; sys.path.append(sys.argv[1]); from supervisor.main import main; main(int(sys.argv[2]))"
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438


def can_supervise() -> bool:
    return [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [5, 9]


@cache
def can_connect_for_others() -> bool:
    """Whether a supervisor can take hold of a command's socket. Docker's default filter forbids that."""
    libc = ctypes.CDLL(None)
    if not can_supervise() or (process := libc.syscall(_PIDFD_OPEN, os.getpid(), 0)) < 0:
        return False
    copy = libc.syscall(_PIDFD_GETFD, process, process, 0)
    libc.close(process), libc.close(copy)
    return bool(copy >= 0)


def supervised(
    job: Job,
    settings: SandboxSettings,
    cleanup: ExitStack,
    *,
    bans: Iterable[seccomp.CallRule] = (),
    unsupervised_bans: Iterable[seccomp.CallRule] = (),
    traps: Iterable[seccomp.CallRule] = (),
    namespaces: bool = False,
    **instructions: object,
) -> tuple[Sequence[str], Sequence[int]]:
    """The supervisor's command, and the descriptors that it needs."""
    machine, layout, guards = os.uname().machine, job.plan.layout, job.plan.guards
    is_open = settings.allow_all_unix_sockets
    bans = (*bans, *(() if is_open else seccomp.UNIX_DATAGRAMS))
    unsupervised_bans = (*bans, *unsupervised_bans, *(() if is_open else seccomp.UNIX_SOCKETS))
    # A mount goes when its file is replaced, and Landlock's refusals leave no trace, so these need every open seen.
    sees_reads = (job.lasting and job.plan.hides_in_workspace) or not namespaces
    traps = (*traps, *seccomp.FILE_TRAPS, *(seccomp.READ_TRAPS if sees_reads else ()))
    if guards.links or not namespaces:  # no mount holds these in place
        traps += seccomp.TREE_REMOVAL_TRAP
    if can_connect_for_others():
        traps += seccomp.SOCKET_TRAPS
    else:
        bans = unsupervised_bans
    sockets = [job.world.temp, *map(os.path.realpath, settings.allow_unix_sockets)]
    shared_memory = {} if namespaces else {"/dev/shm": "read"}
    instructions |= {
        "namespaces": namespaces,
        "channel": job.channel,
        "journal": job.journal,
        "traps": seccomp.compile_filter(traps, machine) if can_supervise() else b"",
        "calls": {seccomp.number(rule.call, machine): rule.call for rule in traps},
        "bans": seccomp.compile_filter(bans, machine),
        "unsupervised_bans": seccomp.compile_filter(unsupervised_bans, machine),
        "seccomp_call": seccomp.number("seccomp", machine),
        "zones": shared_memory | {zone.path: zone.access for zone in layout.every_zone},
        "pinned": layout.pinned,
        "sealed": job.plan.sealed,
        "absent": list(guards.absent),
        "git_configs": [path for folder in guards.git_folders if (path := f"{folder}/config") in guards.present],
        "git_commands": list(CHANGES_FILES) if guards.git_folders else [],
        "proxy": job.proxy,
        "published": settings.publish_ports if job.proxy else (),
        "sockets": ["/"] if is_open else sockets if job.proxy else sockets[1:],
    }
    given = in_memory(marshal.dumps(instructions), cleanup)
    python = [os.path.realpath(sys.executable), "-I", "-S"]  # nothing of a virtual environment is loaded
    return [*python, "-c", _START, os.path.dirname(__file__), str(given)], [
        given,
        job.channel,
        job.journal,
    ]
