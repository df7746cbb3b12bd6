"""Landlock and seccomp: the weaker level, for where namespaces cannot be had.

Landlock only grants, and a grant on a folder covers all that it holds. Reading can be granted round a hidden path,
by granting each of its neighbours. That would make new files unreadable in a writable folder, so nothing is kept
from a command there.
"""

from __future__ import annotations

import ctypes
import os
import stat
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from capgraph.core.settings import SandboxSettings
from capgraph.sandbox import seccomp
from capgraph.sandbox.backend import Job, Unavailable, Wrapped, drain, pipe, script, split_environment
from capgraph.sandbox.layout import Layout, Zone, lineage

if TYPE_CHECKING:
    from contextlib import AsyncExitStack

_CREATE_RULESET, _ADD_RULE = 444, 445
_PATH_RULE, _PORT_RULE = 1, 2

# The version that brought each thing. Before the first of them, any file could be truncated.
_TRUNCATION, _PORTS, _SCOPES, _SOCKET_PATHS = 3, 4, 6, 9

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE, _RESOLVE_UNIX = 1 << 6, 1 << 11, 1 << 14, 1 << 16
_HANDLED = (1 << 15) - 1
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _RESOLVE_UNIX
_READ, _WRITE = _EXECUTE | _READ_FILE, _HANDLED & ~(_MAKE_CHAR | _MAKE_BLOCK)
_BIND_TCP, _CONNECT_TCP = 1, 2
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2

_DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))
"""The rest of /dev is out of reach: root could read a hidden file from its disk."""

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """Of the kernel's Landlock interface. Below 1 when there is none."""
    return int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1))


class Landlock:
    name = "landlock"
    carves = False
    holds_to_proxy = False  # a port rule names no address

    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self._version = version()
        if self._version < _TRUNCATION:
            raise Unavailable("This kernel has no usable Landlock", "It needs Linux 6.2 or later, with Landlock on")
        self.opens_sockets = self._version >= _SOCKET_PATHS
        self._sockets = settings.allow_unix_sockets if self.opens_sockets else ()

    async def wrap(self, job: Job, cleanup: AsyncExitStack) -> Wrapped:
        early, late = split_environment(job.env)
        ruleset = self._ruleset()
        cleanup.callback(os.close, ruleset)
        for path, rights in (*_grants(job.layout), *((path, _RESOLVE_UNIX) for path in self._sockets)):
            _grant(ruleset, path, rights)
        online = False
        if job.proxy and self._version >= _PORTS:
            online, port = True, job.proxy.serve_on_loopback()
            _call(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _CONNECT_TCP, port), 0)
            early |= job.proxy.environment(port)
        elif job.proxy:
            job.proxy.report("The sandbox has no network: Landlock needs Linux 6.7 to hold a command to the proxy.")
        code = seccomp.compile_filter(self._bans(job, online=online), os.uname().machine)
        complaints, sink = pipe(cleanup)
        added = [f"{name}={value}" for name, value in late.items()]
        return Wrapped(
            argv=[*script("_restrict.py"), str(sink), str(ruleset), code.hex(), *added, "--", *job.argv],
            env=early,
            pass_fds=[sink, ruleset],
            failure=lambda status, output: drain(complaints).decode(errors="replace") or None,
        )

    def _ruleset(self) -> int:
        files = _HANDLED | (_RESOLVE_UNIX if self._sockets and not self._settings.allow_all_unix_sockets else 0)
        ports = _CONNECT_TCP | (0 if self._settings.allow_local_binding else _BIND_TCP)
        scopes = _SIGNALS | (0 if self._settings.allow_all_unix_sockets else _ABSTRACT_SOCKETS)
        handled = struct.pack("=QQQ", files, ports * (self._version >= _PORTS), scopes * (self._version >= _SCOPES))
        return _call(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)

    def _bans(self, job: Job, *, online: bool) -> Iterator[seccomp.Ban]:
        may_listen = self._settings.allow_local_binding and self._version >= _PORTS
        yield from (*seccomp.ALWAYS, *seccomp.SYSTEM_V)
        yield from seccomp.ALL_BUT_TCP if online or may_listen else seccomp.INTERNET
        if online and not may_listen:
            yield from seccomp.LISTENING  # listening on an unbound socket picks a port without `bind`
        if not (self._settings.allow_all_unix_sockets or self._sockets):
            yield from seccomp.UNIX_SOCKETS
        if job.read_only:
            yield from seccomp.METADATA


def _grants(layout: Layout) -> Iterator[tuple[str, int]]:
    hidden = {"/dev", *(zone.path for zone in layout.zones if zone.access == "none")}
    above = {folder for path in hidden for folder in lineage(path)}
    yield "/", _READ_DIR
    yield from ((device, _READ_FILE | _WRITE_FILE | _TRUNCATE) for device in _DEVICES)
    for zone in (Zone("/", "read"), *layout.zones):
        if zone.access == "write":
            yield zone.path, _WRITE
        elif zone.access == "read":
            yield from ((path, _READ) for path in _round(zone.path, hidden, above))


def _round(path: str, hidden: Collection[str], above: Collection[str]) -> Iterator[str]:
    """The fewest paths that cover all of `path` but what is hidden."""
    if path not in above:
        yield path
    elif path not in hidden:
        with suppress(OSError):
            for name in os.listdir(path):
                yield from _round(os.path.join(path, name), hidden, above)


def _grant(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # what cannot be granted stays out of reach
        descriptor = os.open(path, os.O_PATH | (0 if rights == _RESOLVE_UNIX else os.O_NOFOLLOW))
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
