"""The stdio transport: a server as a child process, which may print anything between its messages."""

import asyncio
import json
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from subprocess import PIPE
from typing import Any

import msgspec

from capgraph.core.ports import Confined, Sandbox
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json
from capgraph.mcp.drift import Recorder
from capgraph.mcp.errors import NotSent, ServerError, ServerExited, as_server_error, too_large
from capgraph.mcp.jsonrpc import LineReader, RpcPeer, decode, encode, without_surrogates
from capgraph.mcp.protocol import MAX_MESSAGE_BYTES
from capgraph.system.processes import Process, spawn

_INHERITED = (
    *("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"),
    *("APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT", "PROCESSOR_ARCHITECTURE"),
    *("PROGRAMDATA", "PROGRAMFILES", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "USERNAME", "USERPROFILE", "WINDIR"),
)
"""All that a server gets of our environment. Keys and tokens reach it only through its own `env`."""
_STARTED_BY = "CAPGRAPH_STARTED_BY"
_RUN_BY_HAND = "run its command by hand to see what it needs"
_CHUNK = 2**20
_KEPT_BYTES = 16_384
_LAST_OUTPUT_SECONDS = 0.2


class ProcessOutput:
    """The end of what a server printed besides its messages, without the secrets that it was given."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self._kept = config, b""

    def add(self, data: bytes) -> None:
        self._kept = (self._kept + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def __str__(self) -> str:
        return Recorder(self._config).redactor.text(self._kept.decode(errors="replace")) if self._kept else ""

    def after(self, detail: str) -> str:
        """The error's `detail`, followed by the last few lines of output."""
        lines = [line.strip() for line in str(self).splitlines() if line.strip()]
        return f"{detail}; it printed: {' | '.join(lines[-8:])[-600:]}" if lines else detail


@asynccontextmanager
async def open_stdio(
    config: ServerConfig, peer: RpcPeer, output: ProcessOutput, sandbox: Callable[[], Sandbox] | None
) -> AsyncIterator[None]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    ancestry = f"{os.environ.get(_STARTED_BY, '')} {_fingerprint(config)}".lstrip()
    env = {**inherited, **config.project_variables, **config.env, _STARTED_BY: ancestry}
    cwd = config.cwd or os.getcwd()
    if not config.command:
        raise ServerError("has no command", "give it a `command` or a `url`")
    if not os.path.isdir(cwd):
        raise ServerError(f"cannot start in {cwd}, which is not a folder", "correct its `cwd`")
    on_stdout = _stdout_reader(peer, output)
    async with AsyncExitStack() as stack:
        argv, confined = _located(config.command, env), None
        if config.sandbox:
            if sandbox is None:
                remedy = "enable the sandbox, or remove `sandbox`"
                raise ServerError("must run in the sandbox, and there is none", remedy)
            prepared = sandbox().confine(argv, cwd=cwd, env=env, long_running=True, passed=config.env)
            confined = await stack.enter_async_context(prepared)
            argv, env = confined.argv, dict(confined.env)
        try:
            kept = confined.pass_fds if confined else ()
            starting = spawn(argv, cwd=cwd, env=env, stdin=PIPE, pass_fds=kept, on_stdout=on_stdout)
            process = await stack.enter_async_context(starting)
        except FileNotFoundError:
            remedy = "install it, or correct its `command`"
            raise ServerError(f"cannot start: {argv[0]} was not found", remedy) from None
        except (OSError, ValueError) as error:
            raise ServerError(f"cannot start: {error}", "correct its `command`") from None
        stack.push_async_callback(_ServerProcess(process, peer, output, confined, on_stdout).aclose)
        yield


def started_us(config: ServerConfig) -> bool:
    """Whether this process descends from that server entry.

    A host and capgraph read the same files, so the entry that gives a host the gateway is also among the gateway's own
    servers. Without this check each gateway would start another.
    """
    return _fingerprint(config) in os.environ.get(_STARTED_BY, "").split()


def _fingerprint(config: ServerConfig) -> str:
    """Identifies a server's entry. Omit the command, whose variables may expand differently inside a server."""
    entry = config.name, config.cwd, config.source and config.source.file
    return f"{zlib.crc32(ascii(entry).encode()):08x}"


def _located(argv: Sequence[str], env: Mapping[str, str]) -> Sequence[str]:
    """Find a server that is installed beside capgraph in an inactive venv too, and on Windows `npx.cmd` by `npx`."""
    if os.path.dirname(argv[0]):
        return argv
    path = os.pathsep.join((*os.get_exec_path(env), os.path.dirname(sys.executable)))
    return (shutil.which(argv[0], path=path) or argv[0], *argv[1:])


class _ServerProcess:
    """Writes the peer's messages to a running server, and closes the peer with the reason when the server ends."""

    def __init__(
        self,
        process: Process,
        peer: RpcPeer,
        output: ProcessOutput,
        confined: Confined | None,
        on_stdout: Callable[[bytes], None],
    ) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._peer, self._output, self._confined = process, peer, output, confined
        self._stdin = process.stdin.transport
        self._batch: list[bytes] = []
        self._stdout = asyncio.create_task(self._pump(process.stdout, on_stdout))
        self._stderr = asyncio.create_task(self._pump(process.stderr, output.add))
        self._exit = asyncio.create_task(process.wait())
        self._watcher = asyncio.create_task(self._watch())
        peer.send = self._send

    def _send(self, message: Json) -> None:
        data = encode(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ServerError("was not sent the call, which is over the limit of 64 MB")
        if self._stdin.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            self._peer.close(ServerError("stopped reading its input", _RUN_BY_HAND))
            raise NotSent("stopped reading its input")
        if self._stdout.done() or self._exit.done() or self._stdin.is_closing():
            raise NotSent("has closed its input")
        self._batch.append(data + b"\n")
        if not self._peer.is_busy:
            self._flush()
            if self._stdin.is_closing():  # a write to a broken pipe closes the transport at once
                raise NotSent("has closed its input")
        elif len(self._batch) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        """Each write wakes the server, so a busy server gets one write for each turn of the event loop."""
        batch, self._batch = self._batch, []
        if batch and not self._stdin.is_closing():
            self._stdin.write(b"".join(batch))

    async def _pump(self, stream: asyncio.StreamReader, take: Callable[[bytes], None]) -> None:
        try:
            while chunk := await stream.read(_CHUNK):
                take(chunk)
            take(b"\n")
        except Exception as error:
            self._peer.close(as_server_error(error))

    async def _watch(self) -> None:
        # A grandchild may hold the pipes open, so neither the exit nor the end of output implies the other.
        await asyncio.wait([self._stdout, self._exit], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([self._stdout, self._stderr, self._exit], timeout=_LAST_OUTPUT_SECONDS)
        if (status := self._process.returncode) is None:
            ending = "closed its output"
        else:
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._peer.close(ServerExited(self._output.after(ending), self._finish_sandbox() or _RUN_BY_HAND))

    def _finish_sandbox(self) -> str:
        """Returns the sandbox's notes on what it refused."""
        confined, self._confined = self._confined, None
        try:
            return "; ".join(confined.finish(self._process.returncode, str(self._output))) if confined else ""
        except Exception as error:
            return str(error)

    async def aclose(self) -> None:
        """Close the server's input, which asks it to exit, and give it a moment. `spawn` kills what is left."""
        tasks = (self._watcher, self._stdout, self._stderr, self._exit)
        try:
            self._watcher.cancel()
            self._process.tree.members()  # record the server's children now, before its exit orphans them
            self._flush()
            self._stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 1.0 if self._peer.was_called else 0.1)
        finally:
            for task in tasks:
                task.cancel()
            self._finish_sandbox()
        await asyncio.wait(tasks)


# Finding the messages in a server's output

_MAX_FALSE_STARTS = 50
_MAX_DEPTH = 200
_MESSAGE_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error|method|params)"\s*:')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')


def _stdout_reader(peer: RpcPeer, output: ProcessOutput) -> Callable[[bytes], None]:
    """A function that takes chunks of standard output. Messages go to the peer, and other lines to `output`."""

    def on_line(line: bytes) -> None:
        try:
            value = decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError):
            value = None
        messages = [value] if _is_message(value) else list(_salvage(line))
        for message in messages:
            peer.receive(message)
        if not messages:
            output.add(line + b"\n")

    def on_chunk(chunk: bytes) -> None:
        try:
            if not peer.closed.done():
                lines.feed(chunk)
        except Exception as error:
            peer.close(as_server_error(error))

    lines = LineReader(on_line, lambda: peer.close(too_large()))
    return on_chunk


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "jsonrpc" in value


def _salvage(line: bytes) -> Iterator[Json]:
    """The messages in a line that also has junk, or is a batch, or has what JSON forbids, such as NaN."""
    if b'"jsonrpc"' not in line:
        return
    lenient = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)
    text = line.decode(errors="replace")
    position = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (start := _MESSAGE_START.search(text, position)):
        try:
            value, position = lenient.raw_decode(text, start.start())
            if _is_message(value):
                yield json.loads(without_surrogates(value))
        except RecursionError:
            text, position, false_starts = _prune(text[start.start() :]), 0, false_starts + 1
        except ValueError:
            position, false_starts = start.end(), false_starts + 1


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _prune(text: str) -> str:
    """Put null for what is nested too deep to parse, so that one such schema does not cost the whole list."""
    kept, depth, start = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == _MAX_DEPTH:
                kept.append(text[start : token.start()] + "null")
        elif token[0] in "]}":
            if depth == _MAX_DEPTH:
                start = token.end()
            depth -= 1
    return "".join(kept) + (text[start:] if depth < _MAX_DEPTH else "")
