"""Starting a command under a `supervisor`, for the Linux backends."""

import marshal
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack

from capgraph.sandbox.git_commands import CHANGES_FILES
from capgraph.sandbox.run import seccomp
from capgraph.sandbox.run.job import CommandSetup, Job, Wrapped, in_memory
from capgraph.system import linux

_START = "import sys; sys.path.append(sys.argv[1]); from supervisor.main import main; main(int(sys.argv[2]))"
_ABOVE_SUPERVISOR = os.path.dirname(os.path.dirname(__file__))


def supervised(
    job: Job,
    setup: CommandSetup,
    cleanup: ExitStack,
    *,
    bans: Iterable[seccomp.CallRule] = (),
    unsupervised_bans: Iterable[seccomp.CallRule] = (),
    traps: Iterable[seccomp.CallRule] = (),
    **instructions: object,
) -> Wrapped:
    """The supervisor's command line. A backend gives its own filters and `Instructions`, and this adds the rest."""
    machine, layout, protected = os.uname().machine, job.plan.layout, job.plan.protected
    settings, namespaces = job.sandbox.boundary.settings, job.sandbox.backend.has_namespaces
    any_socket = settings.allow_all_unix_sockets
    bans = (*bans, *(() if any_socket else seccomp.UNIX_DATAGRAMS))
    unsupervised_bans = (*bans, *unsupervised_bans, *(() if any_socket else seccomp.UNIX_SOCKETS))
    # Trap every open if an editor may replace a hidden file, which drops its mount, or if Landlock refuses silently.
    sees_reads = (job.long_running and job.plan.hides_in_workspace) or not namespaces
    traps = (*traps, *seccomp.FILE_TRAPS, *(seccomp.READ_TRAPS if sees_reads else ()))
    if protected.links or not namespaces:  # no mount holds a link in place, and Landlock has no mounts
        traps += seccomp.TREE_REMOVAL_TRAP
    if linux.can_borrow_sockets():
        traps += seccomp.SOCKET_TRAPS
    else:
        bans = unsupervised_bans

    own_sockets = [job.sandbox.session.temp] if setup.proxy else []  # only a read-only command has no proxy
    shared_memory = {} if namespaces else {"/dev/shm": "read"}
    instructions |= {
        "namespaces": namespaces,
        "channel": setup.channel,
        "journal": setup.journal,
        "traps": seccomp.compile_filter(traps, machine) if linux.can_trap_calls() else b"",
        "calls": {seccomp.number(rule.call, machine): rule.call for rule in traps},
        "bans": seccomp.compile_filter(bans, machine),
        "unsupervised_bans": seccomp.compile_filter(unsupervised_bans, machine),
        "seccomp_call": seccomp.number("seccomp", machine),
        "zones": shared_memory | {zone.path: zone.access for zone in layout.every_zone},
        "pinned": layout.pinned,
        "sealed": job.plan.sealed,
        "absent": list(protected.absent),
        "git_configs": [path for folder in protected.git_folders if (path := f"{folder}/config") in protected.present],
        "git_commands": list(CHANGES_FILES) if protected.git_folders else [],
        "proxy": setup.proxy,
        "published": settings.publish_ports if setup.proxy else (),
        "sockets": ["/"] if any_socket else [*own_sockets, *map(os.path.realpath, settings.allow_unix_sockets)],
    }
    given = in_memory(marshal.dumps(instructions), cleanup)
    python = [os.path.realpath(sys.executable), "-I", "-S"]  # nothing of a virtual environment is loaded
    argv = [*python, "-c", _START, _ABOVE_SUPERVISOR, str(given)]
    return Wrapped(argv, [given, setup.channel, setup.journal])
