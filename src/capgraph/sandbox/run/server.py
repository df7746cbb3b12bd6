"""What capgraph does while a command runs: be its proxy, answer its supervisor, and patrol its files."""

import asyncio
import logging
import os
import shlex
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress

from capgraph.core.actions import Sandboxed
from capgraph.core.paths import within_any
from capgraph.core.ports import ToolError
from capgraph.sandbox.backend import Job
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.git import CHANGES_FILES, GitCommand, WorkTree
from capgraph.sandbox.layout import TEMP
from capgraph.sandbox.repositories import save_harmless_config
from capgraph.sandbox.run.channel import Channel
from capgraph.sandbox.run.network import Network
from capgraph.sandbox.run.watch import Watch
from capgraph.sandbox.supervisor.instructions import send

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5


class CommandServer:
    def __init__(
        self, boundary: Boundary, job: Job, call: Sandboxed, channel: Channel, watch: Watch, network: Network
    ) -> None:
        self._boundary, self._job, self._call = boundary, job, call
        self._channel, self._watch, self._network = channel, watch, network
        self._tasks: set[asyncio.Task[None]] = set()
        self._over = asyncio.Event()

    async def serve(self, until: Callable[[], bool]) -> None:
        """Also ends when the command does, or when it is cancelled."""
        loop, descriptor, pause = asyncio.get_running_loop(), self._channel.ours.fileno(), _SHORTEST_PAUSE
        if self._channel.proxy:
            self._start(self._network.serve_proxy(self._channel.proxy))
        loop.add_reader(descriptor, self._on_message)
        try:
            while not until():
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._over.wait()
                        return
                began = loop.time()
                await self._patrol()
                pause = min(max(_SHORTEST_PAUSE, 10 * (loop.time() - began)), _LONGEST_PAUSE)  # vast trees are slow
        finally:
            loop.remove_reader(descriptor)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _on_message(self) -> None:
        channel, had_proxy = self._channel, self._channel.proxy
        if request := channel.take():
            self._start(self._answer(*request))
        elif channel.proxy and not had_proxy:
            self._start(self._network.serve_proxy(channel.proxy))
        else:
            asyncio.get_running_loop().remove_reader(channel.ours)
            self._over.set()

    async def _patrol(self) -> None:
        with suppress(ToolError, OSError):  # the report at the end raises it again
            notes, closed = await asyncio.to_thread(self._watch.patrol)
            for path, access in closed.items():
                self._channel.close_path(path, access)
            for note in notes:  # its result may be hours away, and is for the model
                logging.getLogger("capgraph").warning(note)

    async def _answer(self, request: list[str], reply: socket.socket) -> None:
        """Closing the reply's socket with nothing sent is a refusal."""
        journal = self._watch.journal
        with reply, suppress(OSError):
            match request:
                case ["connect", host, port]:
                    if self._job.proxy and (connection := await self._network.to_host(host, int(port))):
                        with connection:
                            send(reply, ["yes"], connection.fileno())
                    else:
                        journal.add("port", port)
                case ["git-config", path]:
                    if not self._boundary.rule_closing(path) and save_harmless_config(path):
                        self._watch.accept_change(path)
                        journal.add("saved", path)
                        send(reply, ["yes"])
                    else:
                        journal.add("write", path)
                case ["git", folder, *argv]:
                    if paths := await asyncio.to_thread(self._in_the_way_of_git, folder, argv):
                        journal.add("git", f"{shlex.join(['git', *argv[1:]])}\n{paths[0]}")
                    else:
                        send(reply, ["yes"])

    def _in_the_way_of_git(self, folder: str, argv: Sequence[str]) -> list[str]:
        """For what the call's text did not show: git run by a script, or a merge of what was fetched just now."""
        plan, boundary, temp = self._job.plan, self._boundary, self._job.world.temp
        command = GitCommand.parse(
            argv, folder, lambda at: temp + at[len(TEMP) :] if boundary.is_in_own_temp(at) else at
        )
        repository = WorkTree.holding(command.folder, boundary.writable) if command.name in CHANGES_FILES else None
        if repository is None or os.path.join(repository.top, ".git") not in plan.guards.nested:
            return []
        opened = [opening.path for opening in self._call.opens]

        def is_closed(path: str) -> bool:
            return os.path.dirname(path) in plan.sealed or (boundary.closes(path) and not within_any(path, opened))

        return repository.changes(command, is_closed, boundary.hides)
