"""What capgraph does while a command runs: be its proxy, answer its supervisor, and scan for planted files."""

import asyncio
import logging
import os
import shlex
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress

from capgraph.core.paths import within_any
from capgraph.core.ports import ToolError
from capgraph.sandbox.git_commands import GitCommand, WorkTree
from capgraph.sandbox.git_config import save_harmless_config
from capgraph.sandbox.run.command import Command
from capgraph.sandbox.run.job import Authorise, Job
from capgraph.sandbox.run.network import Network
from capgraph.sandbox.supervisor.protocol import send

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5


async def serve(command: Command, authorise: Authorise | None, until: Callable[[], bool] = lambda: False) -> None:
    """Ends when the command does, when `until` holds, or when it is cancelled."""
    loop, channel, network = asyncio.get_running_loop(), command.channel, Network(command, authorise)
    tasks, is_over, pause = set[asyncio.Task[None]](), asyncio.Event(), _SHORTEST_PAUSE

    def start(work: Coroutine[None, None, None]) -> None:
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.discard)

    def on_message() -> None:
        had_proxy = channel.proxy
        if request := channel.take():
            start(_answer(command, network, *request))
        elif channel.proxy and not had_proxy:
            start(network.serve_proxy(channel.proxy))
        else:
            loop.remove_reader(descriptor)
            is_over.set()

    if channel.proxy:
        start(network.serve_proxy(channel.proxy))
    loop.add_reader(descriptor := channel.ours.fileno(), on_message)
    try:
        while not until():
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await is_over.wait()
                    return
            began = loop.time()
            await _scan(command)
            pause = min(max(_SHORTEST_PAUSE, 10 * (loop.time() - began)), _LONGEST_PAUSE)  # vast trees are slow to scan
    finally:
        loop.remove_reader(descriptor)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _scan(command: Command) -> None:
    with suppress(ToolError, OSError):  # `finish` will raise the error again
        notes, closed = await asyncio.to_thread(command.monitor.scan)
        for path, access in closed.items():
            send(command.channel.ours, [path, access])
        for note in notes:  # the command's result may be hours away, and goes to the model
            logging.getLogger("capgraph").warning(note)


async def _answer(command: Command, network: Network, request: list[str], reply: socket.socket) -> None:
    """Closing the reply's socket with nothing sent is a refusal."""
    journal, boundary = command.journal, command.job.sandbox.boundary
    with reply, suppress(OSError):
        match request:
            case ["connect", host, port]:
                if not boundary.read_only and (connection := await network.to_local_server(host, int(port))):
                    with connection:
                        send(reply, ["yes"], connection.fileno())
                else:
                    journal.add("port", port)
            case ["git-config", path]:
                if not boundary.rule_closing(path) and save_harmless_config(path):
                    command.monitor.accept_change(path)
                    journal.add("saved", path)
                    send(reply, ["yes"])
                else:
                    journal.add("write", path)
            case ["git", folder, *argv]:
                if paths := await asyncio.to_thread(_closed_to_git, command.job, folder, argv):
                    journal.add("git", f"{shlex.join(['git', *argv[1:]])}\n{paths[0]}")
                else:
                    send(reply, ["yes"])


def _closed_to_git(job: Job, folder: str, argv: Sequence[str]) -> list[str]:
    """The closed paths that git is about to change. A call's text cannot show those of a script, or of a pull."""
    boundary, opened = job.sandbox.boundary, [opening.path for opening in job.sandboxed.opens]
    git = GitCommand.parse(argv, folder, job.sandbox.locate)
    tree = WorkTree.holding(git.folder, boundary)
    if tree is None or os.path.join(tree.top, ".git") not in job.plan.protected.nested:
        return []

    def is_closed(path: str) -> bool:
        return os.path.dirname(path) in job.plan.sealed or (boundary.closes(path) and not within_any(path, opened))

    return tree.changes(git, is_closed, boundary.hides)
