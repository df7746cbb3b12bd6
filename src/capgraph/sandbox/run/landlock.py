"""Landlock and seccomp: the weaker level, for where namespaces cannot be had.

Landlock only grants, and a grant on a folder covers all that it holds. To close one path, we grant its siblings, and
the siblings of each folder above it. No entry can then be added to those folders or removed: they are *sealed*. A call
that is known to add or remove an entry there runs unsealed, which leaves some rules unenforced, so the call asks.

Protected files are at the top of every project, so only the supervisor keeps a command from them.
"""

import os
import stat
import struct
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress

from capgraph.core.paths import ancestors
from capgraph.sandbox.layout import Layout, Zone
from capgraph.sandbox.run import seccomp
from capgraph.sandbox.run.job import CommandSetup, Job, Wrapped
from capgraph.sandbox.run.supervision import supervised
from capgraph.system import linux

_ADD_RULE, _PATH_RULE, _PORT_RULE = 445, 1, 2
_PORTS_SINCE, _SCOPES_SINCE = 4, 6
"""Versions of Landlock."""

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE = 1 << 6, 1 << 11, 1 << 14
_HANDLED = (1 << 15) - 1
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_READ, _WRITE = _EXECUTE | _READ_FILE, _HANDLED & ~(_MAKE_CHAR | _MAKE_BLOCK)
_BIND_TCP, _CONNECT_TCP = 1, 2
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2

_DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))
"""The rest of /dev is out of reach: root could read a hidden file from its disk."""


def wrap(job: Job, setup: CommandSetup, cleanup: ExitStack) -> Wrapped:
    boundary, settings, version = job.sandbox.boundary, job.sandbox.boundary.settings, linux.landlock_version()
    has_ports, enforces_proxy = version >= _PORTS_SINCE, job.sandbox.backend.enforces_proxy
    ports = _CONNECT_TCP | (0 if settings.allow_local_binding else _BIND_TCP)
    scopes = _SIGNALS | (0 if settings.allow_all_unix_sockets else _ABSTRACT_SOCKETS)
    handled = struct.pack("=QQQ", _HANDLED, ports * has_ports, scopes * (version >= _SCOPES_SINCE))
    ruleset = _landlock(linux.LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    cleanup.callback(os.close, ruleset)
    for path, rights in _grants(job.plan.by_rules):
        _grant(ruleset, path, rights)
    if setup.proxy and boundary.allowed_domains and has_ports and not enforces_proxy:
        # The command must connect by itself. A port rule names no address, so this opens the port on every host.
        linux.libc_call("syscall", _ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _CONNECT_TCP, setup.proxy[1]), 0)
    may_listen = settings.allow_local_binding and has_ports
    wrapped = supervised(
        job,
        setup,
        cleanup,
        bans=(
            *(*seccomp.ALWAYS, *seccomp.SYSTEM_V, *(seccomp.METADATA if boundary.read_only else ())),
            *(seccomp.ALL_BUT_TCP if has_ports else seccomp.INTERNET),
        ),
        unsupervised_bans=() if may_listen else seccomp.LISTENING,  # `listen` picks a port without `bind`
        traps=seccomp.BIND_TRAP if enforces_proxy and not may_listen else (),
        argv=list(job.argv),
        late_env=setup.late_env,
        ruleset=ruleset,
        may_listen=may_listen,
    )
    return Wrapped(wrapped.argv, [ruleset, *wrapped.pass_fds])


def _grants(layout: Layout) -> Iterator[tuple[str, int]]:
    yield "/", _READ_DIR
    yield from ((device, _READ_FILE | _WRITE_FILE | _TRUNCATE) for device in _DEVICES)
    for zone in (Zone("/", "read"), *layout.zones):
        if zone.access != "none":
            stricter = (other for other in layout.zones if other.access not in ("write", zone.access))
            closed = {"/dev", *(other.path for other in stricter)} - {zone.path}
            above = {folder for path in closed for folder in ancestors(path)}
            rights = _WRITE if zone.access == "write" else _READ
            yield from ((path, rights) for path in _all_but(zone.path, closed, above))


def _all_but(path: str, closed: Collection[str], above: Collection[str]) -> Iterator[str]:
    """The fewest paths that cover all of `path` but what is closed."""
    if path not in above:
        yield path
    elif path not in closed:
        with suppress(OSError):
            for name in os.listdir(path):
                yield from _all_but(os.path.join(path, name), closed, above)


def _grant(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # what cannot be granted stays out of reach
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
                rights &= _FOR_FILES
            _landlock(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", rights, descriptor), 0)
        finally:
            os.close(descriptor)


def _landlock(call: int, *arguments: object) -> int:
    try:
        return linux.libc_call("syscall", call, *arguments)
    except OSError as error:
        raise OSError(error.errno, f"Landlock: {error.strerror}") from None
