"""Child processes that cannot outlive their use, or capgraph."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO, Any

from capgraph.system import process_tree
from capgraph.system.process_tree import MARK_VARIABLE, ProcessTree

Stream = int | IO[Any] | None

_KILL_WAIT = 2.0
"""Seconds to wait after SIGKILL. Only a process that is stuck in the kernel takes so long."""


class _Protocol(asyncio.subprocess.SubprocessStreamProtocol):
    def __init__(self, on_stdout: Callable[[bytes], None] | None) -> None:
        super().__init__(limit=2**18, loop=asyncio.get_running_loop())
        self.exited = asyncio.Event()
        self._on_stdout = on_stdout

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._on_stdout:
            # A pipe holds 64 KiB. For asyncio's usual 256, glibc maps and unmaps memory at every read.
            transport.get_pipe_transport(1).max_size = 2**16

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if fd == 1 and self._on_stdout and isinstance(data, bytes):
            self._on_stdout(data)
        else:
            super().pipe_data_received(fd, data)

    def process_exited(self) -> None:
        super().process_exited()
        self.exited.set()


_Started = tuple[asyncio.SubprocessTransport, _Protocol]


class Process(asyncio.subprocess.Process):
    def __init__(self, transport: asyncio.SubprocessTransport, protocol: _Protocol, tree: ProcessTree) -> None:
        super().__init__(transport, protocol, asyncio.get_running_loop())
        self._exited = protocol.exited
        self.tree = tree
        tree.led_by(self.pid)

    async def wait(self) -> int:
        """Wait for this process alone. asyncio would also wait for any grandchild that holds one of its pipes."""
        await self._exited.wait()
        assert self.returncode is not None
        return self.returncode


@asynccontextmanager
async def spawn(
    argv: Sequence[str],
    *,
    cwd: str | None,
    env: Mapping[str, str],
    stdin: Stream = subprocess.DEVNULL,
    stdout: Stream = subprocess.PIPE,
    stderr: Stream = subprocess.PIPE,
    pass_fds: Sequence[int] = (),
    grace: float = 0.5,
    on_stdout: Callable[[bytes], None] | None = None,
) -> AsyncIterator[Process]:
    """Run a command in a session of its own. Raises `OSError` if it cannot start.

    On leaving, whatever is left of it and its descendants gets SIGTERM and, `grace` seconds later, SIGKILL.
    `on_stdout` takes its output as it comes, a turn of the loop sooner than `Process.stdout`, which then only ends.
    """
    tree = ProcessTree(os.urandom(8).hex())
    # Marks accumulate, so that the children of a nested capgraph stay in the outer capgraph's tree too.
    marks = f"{os.environ.get(MARK_VARIABLE, '')} {tree.mark}".lstrip()
    _watchdog.watch(tree)
    try:
        starting = asyncio.get_running_loop().subprocess_exec(
            lambda: _Protocol(on_stdout),
            *argv,
            cwd=cwd,
            env={**env, MARK_VARIABLE: marks},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        transport, protocol = await _started(asyncio.create_task(starting), tree)
        process = Process(transport, protocol, tree)
        try:
            _watchdog.watch(tree)
            yield process
        finally:
            try:
                await _end(process, grace)
            finally:
                _close(transport)
    finally:
        _watchdog.forget(tree)


async def _started(starting: asyncio.Task[_Started], tree: ProcessTree) -> _Started:
    """Shield the start. Cancelled there, asyncio kills only the leader, and waits for ever on its children's pipes."""
    try:
        await asyncio.wait([starting])
    except asyncio.CancelledError:
        try:
            await asyncio.wait([starting], timeout=_KILL_WAIT)
            if starting.done() and not starting.cancelled() and not starting.exception():
                await _end(Process(*starting.result(), tree), 0)
        finally:
            tree.kill()
            if not starting.cancel() and not starting.cancelled() and not starting.exception():
                _close(starting.result()[0])
        raise
    return starting.result()


async def _end(process: Process, grace: float) -> None:
    if asked := process.tree.terminate():
        try:
            await _gone(asked, grace)
        finally:  # a second cancellation only cuts the grace short
            killed = process.tree.kill()
        await _gone(killed, _KILL_WAIT)
    if process.returncode is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_KILL_WAIT):
                await process.wait()


async def _gone(pids: Collection[int], seconds: float) -> None:
    """Poll until the processes have ended. Most are not our children, so we cannot wait for them."""
    pause = 0.001
    while seconds > 0 and any(map(process_tree.is_running, pids)):
        await asyncio.sleep(min(pause, seconds))
        seconds, pause = seconds - pause, min(pause * 2, 0.05)


def _close(transport: asyncio.SubprocessTransport) -> None:
    stdin = transport.get_pipe_transport(0)
    if isinstance(stdin, asyncio.WriteTransport) and stdin.get_write_buffer_size():
        stdin.abort()  # closing would wait for a reader that is gone
    transport.close()


class _Watchdog:
    """A shell that waits on a pipe from capgraph, and ends our process trees once the pipe closes, as at SIGKILL.

    Each line on the pipe is the whole list of live trees. The shell runs only while there are any.
    """

    _SCRIPT = 'trap "" HUP INT TERM; while read -r line; do live=$line; done; exec "$0" -I -S "$1" $live'

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trees: set[ProcessTree] = set()
        self._shell: subprocess.Popen[bytes] | None = None

    def watch(self, tree: ProcessTree) -> None:
        if sys.platform == "win32":
            return
        with self._lock:
            self._trees.add(tree)
            self._report()

    def forget(self, tree: ProcessTree) -> None:
        with self._lock:
            self._trees.discard(tree)
            if self._trees:
                self._report()
            else:
                self._dismiss()

    def disown(self) -> None:
        """In a forked copy of capgraph, which must not hold the pipe open for the original."""
        if self._shell and self._shell.stdin:
            self._shell.stdin.close()
            self._shell.returncode = 0
        self._lock, self._trees, self._shell = threading.Lock(), set(), None

    def _report(self) -> None:
        if self._shell is None or self._shell.poll() is not None:
            self._dismiss()
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", self._SCRIPT, sys.executable, process_tree.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
        assert self._shell.stdin
        with suppress(BrokenPipeError):
            self._shell.stdin.write(" ".join(f"{tree.mark}:{tree.leader}" for tree in self._trees).encode() + b"\n")

    def _dismiss(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            with shell:
                shell.kill()


_watchdog = _Watchdog()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_watchdog.disown)
