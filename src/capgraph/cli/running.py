"""Running a coroutine as a command: a signal cancels it, so that it cleans up, and a wait shows progress."""

import asyncio
import signal
import sys
from collections.abc import Collection, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from capgraph.agents.runtime import Runtime
from capgraph.cli.output import console, one_line
from capgraph.core.text import some

T = TypeVar("T")

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run_async(work: Coroutine[Any, Any, T]) -> T:
    received: list[int] = []

    async def guarded() -> T:
        task = asyncio.ensure_future(work)

        def end(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in _ENDING:
            with suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread
                asyncio.get_running_loop().add_signal_handler(number, end, number)
        return await task

    try:
        return asyncio.run(guarded())
    except (asyncio.CancelledError, KeyboardInterrupt):
        sys.exit(128 + (received[0] if received else signal.SIGINT))


async def connect(runtime: Runtime, only: Collection[str] | None = None) -> None:
    """Start the servers and wait for them, naming on a terminal those that are still to come."""
    runtime.start(only)
    if not runtime.pool or not sys.stderr.isatty():
        return await runtime.ready(only)

    from rich.text import Text

    def waiting() -> Text:
        servers = [server for server in runtime.catalogue.servers if only is None or server.name in only]
        pending = [one_line(server.name) for server in servers if server.state == "pending"]
        return Text(f"connecting {len(servers) - len(pending)}/{len(servers)}: {some(pending)}", no_wrap=True)

    with console(stderr=True).status(waiting()) as status:
        runtime.watchers.append(lambda: status.update(waiting()))
        try:
            await runtime.ready(only)
        finally:
            runtime.watchers.pop()
