"""The one way out of a sandbox's network namespace: a socket that listens inside, and that we hold outside.

While bubblewrap waits before the command, `_listen.py` joins the namespace, makes the socket and hands it over.
Nothing is relayed and nothing of ours runs inside.
"""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from subprocess import DEVNULL

from capgraph.sandbox.backend import script
from capgraph.sandbox.proxy import Proxy

PORT = 3128


@asynccontextmanager
async def bridge(proxy: Proxy, status: int) -> AsyncIterator[int]:
    """Takes the pipe that bubblewrap reports on, and gives the one that it must wait on."""
    held, release = os.pipe()

    async def connect() -> None:
        try:
            proxy.serve(await _listener_in(await _first_process(status)))
        except OSError as error:
            proxy.report(f"The sandbox has no network, as its proxy could not start: {error}")
        finally:
            os.write(release, b"\n")

    task = asyncio.create_task(connect())
    try:
        yield held
    finally:
        task.cancel()
        try:
            await asyncio.wait([task])
        finally:
            os.close(held)
            os.close(release)


async def _first_process(status: int) -> int:
    line = b""
    while not (found := re.search(rb'"child-pid": *(\d+)\D', line)):
        await _readable(status)
        line += os.read(status, 4096)
    return int(found[1])


async def _listener_in(pid: int) -> socket.socket:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            helper = await asyncio.create_subprocess_exec(
                *script("_listen.py"), str(pid), str(PORT), stdin=theirs.fileno(), stdout=DEVNULL, env={}, cwd="/"
            )
        try:
            await _readable(ours.fileno())
            complaint, descriptors, _, _ = socket.recv_fds(ours, 1024, 1, socket.MSG_CMSG_CLOEXEC)
        finally:
            await helper.wait()
    if not descriptors:
        raise OSError(complaint.decode(errors="replace") or f"exit status {helper.returncode}")
    return socket.socket(fileno=descriptors[0])


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
