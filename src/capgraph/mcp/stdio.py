"""The stdio transport: a server as a child process."""

import asyncio
import os
import shutil
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from subprocess import PIPE

import msgspec

from capgraph.core.ports import Confined, Sandbox
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json
from capgraph.mcp.definitions import Recorder
from capgraph.mcp.faults import MAX_MESSAGE_BYTES, Exited, Fault, Unsent, as_fault
from capgraph.mcp.framing import Framer
from capgraph.mcp.peer import Headers, RpcPeer
from capgraph.system.processes import Process, spawn

INHERITED = (
    *("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"),
    *("APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT", "PROCESSOR_ARCHITECTURE"),
    *("PROGRAMDATA", "PROGRAMFILES", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "USERNAME", "USERPROFILE", "WINDIR"),
)
"""All that a server gets of our environment. Keys and tokens reach it only through its own `env`."""

RUN_BY_HAND = "run its command by hand to see what it needs"

_STARTED_BY = "CAPGRAPH_STARTED_BY"
_CHUNK = 2**20
_KEPT_BYTES = 16_384
_LAST_WORDS_SECONDS = 0.2
_encoder = msgspec.json.Encoder()


class ProcessOutput:
    """The end of what a server printed besides its messages, without the secrets that it was given."""

    def __init__(self, config: ServerConfig) -> None:
        self._kept = b""
        self._config = config

    def add(self, data: bytes) -> None:
        self._kept = (self._kept + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def __str__(self) -> str:
        return Recorder(self._config).redactor.text(self._kept.decode(errors="replace")) if self._kept else ""

    def after(self, detail: str) -> str:
        """`detail`, and then the last few lines."""
        lines = [line.strip() for line in str(self).splitlines() if line.strip()]
        return f"{detail}; it printed: {' | '.join(lines[-8:])[-600:]}" if lines else detail


@asynccontextmanager
async def open_stdio(
    config: ServerConfig, peer: RpcPeer, output: ProcessOutput, sandbox: Callable[[], Sandbox] | None
) -> AsyncIterator[None]:
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    env = {**inherited, **config.project_variables, **config.env, **_ancestry(config)}
    cwd = config.cwd or os.getcwd()
    if not config.command:
        raise Fault("has no command", "give it a `command` or a `url`")
    if not os.path.isdir(cwd):
        raise Fault(f"cannot start in {cwd}, which is not a folder", "correct its `cwd`")
    framer = Framer(peer.receive, lambda junk: output.add(junk + b"\n"))

    def on_stdout(chunk: bytes) -> None:
        try:
            if not peer.closed.done():
                framer.feed(chunk)
        except Exception as error:
            peer.close(as_fault(error))

    async with AsyncExitStack() as stack:
        argv, confined = _located(config.command, env), None
        if config.sandbox:
            if sandbox is None:
                raise Fault("must run in the sandbox, and there is none", "enable the sandbox, or remove `sandbox`")
            prepared = sandbox().confine(argv, cwd=cwd, env=env, lasting=True, passed=config.env)
            confined = await stack.enter_async_context(prepared)
            argv, env = confined.argv, dict(confined.env)
        try:
            kept = confined.pass_fds if confined else ()
            starting = spawn(argv, cwd=cwd, env=env, stdin=PIPE, pass_fds=kept, on_stdout=on_stdout)
            process = await stack.enter_async_context(starting)
        except FileNotFoundError:
            raise Fault(f"cannot start: {argv[0]} was not found", "install it, or correct its `command`") from None
        except (OSError, ValueError) as error:
            raise Fault(f"cannot start: {error}", "correct its `command`") from None
        stack.push_async_callback(_Pipes(process, peer, output, confined, on_stdout).aclose)
        yield


def started_us(config: ServerConfig) -> bool:
    """Whether this process descends from that server entry.

    A host and capgraph read the same files, so the entry that gives a host the gateway is also among the gateway's own
    servers. Without this check each gateway would start another.
    """
    return _fingerprint(config) in os.environ.get(_STARTED_BY, "").split()


def _ancestry(config: ServerConfig) -> dict[str, str]:
    return {_STARTED_BY: f"{os.environ.get(_STARTED_BY, '')} {_fingerprint(config)}".lstrip()}


def _fingerprint(config: ServerConfig) -> str:
    """The command is left out, because its variables may expand differently in a server's smaller environment."""
    entry = config.name, config.cwd, config.source and config.source.file
    return f"{zlib.crc32(ascii(entry).encode()):08x}"


def _located(argv: Sequence[str], env: Mapping[str, str]) -> Sequence[str]:
    """Find a server that is installed beside capgraph in an inactive venv too, and on Windows `npx.cmd` by `npx`."""
    if os.path.dirname(argv[0]):
        return argv
    path = os.pathsep.join((*os.get_exec_path(env), os.path.dirname(sys.executable)))
    return (shutil.which(argv[0], path=path) or argv[0], *argv[1:])


class _Pipes:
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

    def _send(self, message: Json, headers: Headers) -> None:
        data = _encoder.encode(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise Fault("was not sent the call, which is over the limit of 64 MB")
        if self._stdin.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            self._peer.close(Fault("stopped reading its input", RUN_BY_HAND))
            raise Unsent("stopped reading its input")
        if self._stdout.done() or self._exit.done() or self._stdin.is_closing():
            raise Unsent("has closed its input")
        self._batch.append(data + b"\n")
        if not self._peer.is_busy:
            self._flush()
            if self._stdin.is_closing():  # a write to a broken pipe closes it at once
                raise Unsent("has closed its input")
        elif len(self._batch) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        """Each write wakes the server, so a busy one gets all the messages of a turn of the loop in one."""
        batch, self._batch = self._batch, []
        if batch and not self._stdin.is_closing():
            self._stdin.write(b"".join(batch))

    async def _pump(self, stream: asyncio.StreamReader, take: Callable[[bytes], None]) -> None:
        try:
            while chunk := await stream.read(_CHUNK):
                take(chunk)
            take(b"\n")
        except Exception as error:
            self._peer.close(as_fault(error))

    async def _watch(self) -> None:
        # A grandchild may hold the pipes open, so neither the exit nor the end of output implies the other.
        await asyncio.wait([self._stdout, self._exit], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([self._stdout, self._stderr, self._exit], timeout=_LAST_WORDS_SECONDS)
        status = self._process.returncode
        if status is None:
            ending = "closed its output"
        else:
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._peer.close(Exited(self._output.after(ending), self._sandbox_notes() or RUN_BY_HAND))

    def _sandbox_notes(self) -> str:
        confined, self._confined = self._confined, None
        try:
            return "; ".join(confined.finish(self._process.returncode, str(self._output))) if confined else ""
        except Exception as error:
            return str(error)

    async def aclose(self) -> None:
        """End its input, which asks a server to leave, and give it a moment. `spawn` sees to the rest."""
        tasks = (self._watcher, self._stdout, self._stderr, self._exit)
        try:
            self._watcher.cancel()
            self._process.tree.members()  # learn who its children are while it is still their parent
            self._flush()
            self._stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 1.0 if self._peer.was_called else 0.1)
        finally:
            for task in tasks:
                task.cancel()
            self._sandbox_notes()
        await asyncio.wait(tasks)
