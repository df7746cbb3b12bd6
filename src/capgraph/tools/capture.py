"""Running a program and keeping its output, in bounded memory however much there is."""

import asyncio
import codecs
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from capgraph.core.ports import ToolError
from capgraph.system.processes import spawn

HEAD = 8 << 20
TAIL = 1 << 20
_RECENT = 64 << 10
_REPORT_EVERY = 0.2


class Capture:
    """The start and the end of a stream. A thread fills it, so that a flood never occupies the event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0
        self._recent = bytearray()
        self._reported = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def drain(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(1 << 16):
                with self._lock:
                    room = HEAD - len(self._head)
                    self._head += chunk[:room]
                    self._tail += chunk[room:]
                    self._recent += chunk
                    self._total += len(chunk)
                    del self._tail[:-TAIL], self._recent[:-_RECENT]

    def text(self) -> str:
        with self._lock:
            gap = _gap(self._total - len(self._head) - len(self._tail))
            return (self._head + gap.encode() + self._tail).decode(errors="replace")

    def read_new(self) -> str:
        """The output since the last call of this method."""
        with self._lock:
            text = _gap(self._total - self._reported - len(self._recent)) + self._decoder.decode(self._recent)
            self._reported, self._recent = self._total, bytearray()
            return text


async def run_captured(
    argv: Sequence[str],
    output: Capture,
    *,
    cwd: str | None,
    env: Mapping[str, str],
    timeout: float | None,
    pass_fds: Sequence[int] = (),
    on_output: Callable[[str], None] | None = None,
) -> int | None:
    """The exit status, or None if time ran out. Both streams share one pipe, which keeps their order."""

    def report() -> None:
        if on_output and (news := output.read_new()):
            on_output(news)

    source, sink = os.pipe()
    reader = threading.Thread(target=output.drain, args=(source,), daemon=True)
    reader.start()
    status = None
    try:
        async with spawn(argv, cwd=cwd, env=env, stdout=sink, stderr=sink, pass_fds=pass_fds) as process:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while status is None:
                        await _wait_briefly(process)
                        status = process.returncode
                        if status is None:
                            report()
    except OSError as error:
        raise ToolError(f"Cannot start {os.path.basename(argv[0])}: {error.strerror}.") from None
    finally:
        os.close(sink)
    # The process tree has ended, so the reader sees EOF at once, unless the pipe was passed to another process.
    await asyncio.to_thread(reader.join, 2)
    report()
    return status


async def _wait_briefly(process: asyncio.subprocess.Process) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_REPORT_EVERY):
            await process.wait()


def _gap(size: int) -> str:
    return f"\n[{size:,} bytes of output left out]\n" if size else ""
