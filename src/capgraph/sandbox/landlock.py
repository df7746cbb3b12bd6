"""Landlock and seccomp: the weaker level, for where namespaces cannot be had.

Landlock only grants, and a grant on a folder covers all that it holds. To close one path, we grant each of its
neighbours, and those of each folder above it. Nothing can then be added to those folders or removed from them: they are
*sealed*. A call that is known to need that runs unsealed, and the rules that it exposes make it ask.

Guarded files are at the top of every project, so only the supervisor keeps a command from them.
"""

import ctypes
import os
import stat
import struct
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress

from capgraph.core.settings import SandboxSettings
from capgraph.sandbox import seccomp
from capgraph.sandbox.backend import BackendUnavailable, Job, Wrapped, split_environment
from capgraph.sandbox.layout import Layout, Zone, lineage
from capgraph.sandbox.supervision import can_connect_for_others, supervised

_CREATE_RULESET, _ADD_RULE = 444, 445
_PATH_RULE, _PORT_RULE = 1, 2

# The version that brought each thing. Before the first of them, any file could be truncated.
_TRUNCATION, _PORTS, _SCOPES = 3, 4, 6

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE = 1 << 6, 1 << 11, 1 << 14
_HANDLED = (1 << 15) - 1
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_READ, _WRITE = _EXECUTE | _READ_FILE, _HANDLED & ~(_MAKE_CHAR | _MAKE_BLOCK)
_BIND_TCP, _CONNECT_TCP = 1, 2
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2

_DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))
"""The rest of /dev is out of reach: root could read a hidden file from its disk."""

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """The version of the kernel's Landlock interface. Below 1 when there is none."""
    return int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1))


class Landlock:
    name = "landlock"
    carves = False
    namespaces = False

    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self._version = version()
        if self._version < _TRUNCATION:
            raise BackendUnavailable(
                "This kernel has no usable Landlock", "It needs Linux 6.2 or later, with Landlock on"
            )
        self.holds_to_proxy = self.opens_sockets = can_connect_for_others()

    def wrap(self, job: Job, cleanup: ExitStack) -> Wrapped:
        early, late = split_environment(job.env)
        cleanup.callback(os.close, ruleset := self._ruleset())
        for path, rights in _grants(job.plan.by_rules):
            _grant(ruleset, path, rights)
        has_ports = self._version >= _PORTS
        if job.proxy and job.needs_network and has_ports and not self.holds_to_proxy:
            # The command must connect by itself, and a port rule names no address.
            _call(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _CONNECT_TCP, job.proxy[1]), 0)
        may_listen = self._settings.allow_local_binding and has_ports
        argv, descriptors = supervised(
            job,
            self._settings,
            cleanup,
            bans=(
                *(*seccomp.ALWAYS, *seccomp.SYSTEM_V, *(() if job.proxy else seccomp.METADATA)),
                *(seccomp.ALL_BUT_TCP if has_ports else seccomp.INTERNET),
            ),
            unsupervised_bans=() if may_listen else seccomp.LISTENING,  # `listen` picks a port without `bind`
            traps=seccomp.BIND_TRAP if self.holds_to_proxy and not may_listen else (),
            argv=list(job.argv),
            late_env=late,
            ruleset=ruleset,
            may_listen=may_listen,
        )
        return Wrapped(argv=argv, env=early, pass_fds=[ruleset, *descriptors])

    def _ruleset(self) -> int:
        ports = _CONNECT_TCP | (0 if self._settings.allow_local_binding else _BIND_TCP)
        scopes = _SIGNALS | (0 if self._settings.allow_all_unix_sockets else _ABSTRACT_SOCKETS)
        handled = struct.pack("=QQQ", _HANDLED, ports * (self._version >= _PORTS), scopes * (self._version >= _SCOPES))
        return _call(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)


def _grants(layout: Layout) -> Iterator[tuple[str, int]]:
    yield "/", _READ_DIR
    yield from ((device, _READ_FILE | _WRITE_FILE | _TRUNCATE) for device in _DEVICES)
    for zone in (Zone("/", "read"), *layout.zones):
        if zone.access != "none":
            stricter = (other for other in layout.zones if other.access not in ("write", zone.access))
            closed = {"/dev", *(other.path for other in stricter)} - {zone.path}
            above = {folder for path in closed for folder in lineage(path)}
            yield from (
                (path, _WRITE if zone.access == "write" else _READ) for path in _round(zone.path, closed, above)
            )


def _round(path: str, closed: Collection[str], above: Collection[str]) -> Iterator[str]:
    """The fewest paths that cover all of `path` but what is closed."""
    if path not in above:
        yield path
    elif path not in closed:
        with suppress(OSError):
            for name in os.listdir(path):
                yield from _round(os.path.join(path, name), closed, above)


def _grant(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # what cannot be granted stays out of reach
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
                rights &= _FOR_FILES
            _call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", rights, descriptor), 0)
        finally:
            os.close(descriptor)


def _call(number: int, *arguments: object) -> int:
    result = int(_libc.syscall(number, *arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
