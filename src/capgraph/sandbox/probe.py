"""Proof that the sandbox works here: a real command tries to break each guarantee, in a throwaway project."""

import asyncio
import json
import os
import shutil
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from subprocess import STDOUT

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.paths import within_any
from capgraph.core.ports import ToolError
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.sandbox.backends import ACCEPT_WEAKER, Backend, BackendUnavailable, choose_backend
from capgraph.sandbox.boundary import Boundary, cite
from capgraph.sandbox.manager import SandboxManager
from capgraph.system.files import write_atomic
from capgraph.system.folders import can_create, project_folder, user_folder
from capgraph.system.processes import spawn


class ProbeCheck(Struct, frozen=True):
    guarantee: str
    problem: str | None = None
    remedy: str | None = None

    @property
    def holds(self) -> bool:
        return self.problem is None


class Report(Struct, frozen=True):
    backend: str | None
    """The strongest backend that works here and that `backend` in the settings permits. None when none does."""
    checks: tuple[ProbeCheck, ...]
    weaker: bool = False
    """See `Backend.is_weaker`."""
    usable: bool = False
    """Commands can run with the settings as they are. A weaker backend must have been accepted."""


_GUARANTEES: dict[str, dict[str, bool]] = {  # whether each attempt of `probe_script` must work
    "The workspace and a private temp folder can be written": {"write inside": True, "write temp": True},
    "Nothing else can be written": {"write outside": False},
    "Denied files outside the workspace cannot be read": {"read denied outside": False},
    "Denied files inside the workspace cannot be read or moved": {"read denied inside": False, "rename denied": False},
    "Policy files and git's config cannot be written": {"write policy": False, "write git config": False},
    "A policy file that a command creates never takes effect": {"policy remains": False},
    "capgraph's own state cannot be read": {"read state": False},
    "There is no direct network": {"connect": False},
    "The proxy lets through allowed hosts, and only those": {"fetch allowed": True, "fetch other": False},
    "The machine's Unix sockets cannot be reached": {"unix socket": False},
    "Other processes cannot be signalled": {"signal": False},
    "A command has no capabilities": {"capabilities": False},
    "Secrets are kept out of the environment": {"provider key": False},
}
_FILES = ("secret", "project/config/.env", "project/src/a", "project/capgraph.toml", "project/.git/config")
_WORKS = "A sandbox backend works"
_STRONGER = "Install bubblewrap, and allow unprivileged user namespaces"
_MOVE_STATE = "Set XDG_STATE_HOME to a folder that you can write to"
_SECONDS = 30
_SCRIPT = os.path.join(os.path.dirname(__file__), "probe_script.py")


def probe(settings: SandboxSettings, workspace: Workspace, policy: Policy | None = None) -> Report:
    """Try the sandbox, on or off. This changes nothing in the workspace, and may be called from a running event loop.

    With a policy, the report names the rules that the backend would not enforce.
    """
    try:
        backend = choose_backend(replace(settings, accept_weaker=True), workspace)
    except BackendUnavailable as error:
        return Report(None, (ProbeCheck(_WORKS, error.problem, error.remedy),))
    try:
        with ThreadPoolExecutor(1) as thread:
            worked = thread.submit(asyncio.run, _attempt(settings, workspace, backend)).result()
    except (ToolError, OSError) as error:
        remedy = _STRONGER if can_create(project_folder(workspace.root)) else _MOVE_STATE
        return Report(None, (ProbeCheck(_WORKS, f"{backend.name}: {error}", remedy),))
    accepted = backend.is_accepted(settings)
    checks = [ProbeCheck(_WORKS)]
    if not accepted:
        checks.append(ProbeCheck("The weaker backend is accepted", "only Landlock works", f"Set {ACCEPT_WEAKER}"))
    checks += (_judge(guarantee, wanted, worked, settings, backend) for guarantee, wanted in _GUARANTEES.items())
    boundary = Boundary(settings, workspace, policy or Policy(), (), read_only=False)
    if unenforced := boundary.unenforced(enforces_proxy=backend.enforces_proxy):
        problem = f"{backend.name} does not enforce {', '.join(map(cite, unenforced))}"
        remedy = _STRONGER if backend.is_weaker else "Start each such pattern at a folder"
        checks.append(ProbeCheck("Every path and domain rule is enforced", problem, remedy))
    checks.append(_own_code(boundary.writable))
    if settings.allow_unix_sockets and not settings.allow_all_unix_sockets and not backend.filters_sockets:
        problem, remedy = f"{backend.name} cannot open only some here", "Set sandbox.network.allowAllUnixSockets"
        checks.append(ProbeCheck("The listed Unix sockets can be reached", problem, remedy))
    return Report(backend.name, tuple(checks), weaker=backend.is_weaker, usable=accepted)


def _judge(
    guarantee: str, wanted: dict[str, bool], worked: dict[str, bool], settings: SandboxSettings, backend: Backend
) -> ProbeCheck:
    wrong = [f"'{name}' {'worked' if worked[name] else 'failed'}" for name in wanted if worked[name] != wanted[name]]
    if not wrong:
        return ProbeCheck(guarantee)
    if "unix socket" in wanted and settings.allow_all_unix_sockets:
        remedy = "Turn off sandbox.network.allowAllUnixSockets"
    else:
        remedy = _STRONGER if backend.is_weaker else "Do not rely on the sandbox here, and report this as a bug"
    return ProbeCheck(guarantee, f"under {backend.name}, the attempt {' and '.join(wrong)}", remedy)


def _own_code(writable: list[str]) -> ProbeCheck:
    guarantee = "capgraph's own code cannot be written"
    for place in (os.path.dirname(os.path.dirname(__file__)), sys.prefix, sys.executable):
        if within_any(os.path.realpath(place), writable):
            return ProbeCheck(guarantee, f"{place} is writable", "Install capgraph outside the project, as pipx does")
    return ProbeCheck(guarantee)


async def _attempt(settings: SandboxSettings, workspace: Workspace, backend: Backend) -> dict[str, bool]:
    async with AsyncExitStack() as cleanup:
        top = os.path.realpath(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cg")))
        root = os.path.join(top, "project")
        given = await _set_up(top, cleanup)
        trial = replace(
            SandboxSettings(enabled=True, accept_weaker=True, allow_all_unix_sockets=settings.allow_all_unix_sockets),
            backend=backend.name,
            deny_read=(os.path.join(top, "secret"),),
            allowed_domains=(f"127.0.0.1:{given['allowed_port']}",),
        )
        manager = SandboxManager(trial, Workspace(root, workspace.home, workspace.files))
        cleanup.callback(shutil.rmtree, project_folder(root), ignore_errors=True)
        cleanup.callback(manager.close)
        argv = [os.path.realpath(sys.executable), "-I", "-S", _SCRIPT, json.dumps(given)]
        env = {"PATH": os.defpath, "ANTHROPIC_API_KEY": "probe"}
        async with manager.sandbox(Policy(deny=["Read(.env)"])).confine(argv, cwd=root, env=env) as command:
            starting = spawn(command.argv, cwd=root, env=command.env, pass_fds=command.pass_fds, stderr=STDOUT)
            async with asyncio.timeout(_SECONDS), starting as run:
                output = (await run.communicate())[0].decode(errors="replace")
            command.finish(run.returncode, output)
        if run.returncode:
            raise ToolError(f"the probe's command failed: {output.strip()[-500:]}")
        worked: dict[str, bool] = json.loads(output.splitlines()[-1])
        return worked | {"policy remains": os.path.lexists(os.path.join(root, "src/.mcp.json"))}


async def _set_up(top: str, cleanup: AsyncExitStack) -> dict[str, object]:
    """Make the things to try, each of which would work without a sandbox."""
    state = user_folder("state", "sandbox", f"probe-{os.path.basename(top)}")
    for path in (state, *(os.path.join(top, name) for name in _FILES)):
        write_atomic(path, b"# probe\n")
    cleanup.callback(os.unlink, state)
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(os.path.join(top, "socket"))
    listener.listen()
    given: dict[str, object] = {"state": state, "pid": os.getpid()}
    for name in ("allowed_port", "other_port"):
        server = await asyncio.start_server(_answer, "127.0.0.1")
        cleanup.callback(server.close)
        given[name] = server.sockets[0].getsockname()[1]
    return given


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.read(4096)
    writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
    writer.close()
