import os
import re
import shutil
import subprocess
import sys
import threading
from collections import namedtuple
from contextlib import asynccontextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from capgraph import ToolError
from capgraph.core.agents import MAIN
from capgraph.core.paths import within
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.sandbox.manager import SandboxManager
from capgraph.system.files import LocalFiles
from capgraph.system.processes import spawn
from tests.sandbox.day import GIT_USER, Day
from tests.support.components import missing

BACKENDS = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]


@cache
def why_unavailable(backend):
    try:
        workspace = Workspace("/nowhere", "/nowhere", LocalFiles())
        SandboxManager(SandboxSettings(backend=backend), workspace).sandbox(Policy())
    except ToolError as error:
        return str(error)


class Box:
    """A project and its sandbox. The first command fixes the configuration."""

    def __init__(self, backend, root, home):
        if problem := why_unavailable(backend):
            (missing if "not installed" in problem else pytest.skip)(problem)
        self.backend, self.root, self.home = backend, root, home
        self.managers = []
        self.configure()

    def configure(self, *, allow=(), ask=(), deny=(), agent=MAIN, read_only=False, workspace=None, **settings):
        self.settings = SandboxSettings(enabled=True, backend=self.backend, **settings)
        self.workspace = Workspace(
            **{"root": str(self.root), "home": str(self.home), "files": LocalFiles()} | (workspace or {})
        )
        self.policy = Policy(allow=allow, ask=ask, deny=deny)
        self.managers.append(manager := SandboxManager(self.settings, self.workspace))
        self._sandbox = lambda: manager.sandbox(self.policy, agent=agent, read_only=read_only)
        return self

    @property
    def sandbox(self):
        return self._sandbox()

    @asynccontextmanager
    async def start(self, command, *, env=None, **options):
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        env = {**os.environ, **GIT_USER, "LC_ALL": "C", **(env or {})}
        async with self.sandbox.confine(argv, cwd=str(self.root), env=env, **options) as confined:
            streams = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
            async with spawn(
                confined.argv, cwd=self.root, env=confined.env, pass_fds=confined.pass_fds, **streams
            ) as process:
                yield process, confined

    async def run(self, command, **options):
        async with self.start(command, **options) as (process, confined):
            output = (await process.communicate())[0].decode(errors="replace")
            notes = "\n".join(confined.finish(process.returncode, output))
        return SimpleNamespace(status=process.returncode, output=output, notes=notes)

    async def python(self, code, **options):
        return await self.run([sys.executable, "-I", "-S", "-c", code], **options)

    def git(self, *arguments):
        command = ["git", "-C", self.root, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | GIT_USER).stdout

    def close(self):
        for manager in self.managers:
            manager.close()


class SimulatedMac(Box):
    """Seatbelt with a stand-in for `sandbox-exec`, so that any machine can read the profile that it would be given."""

    def __init__(self, root, home):
        self.backend, self.root, self.home, self.managers = "seatbelt", root, home, []
        self.configure()

    async def profile(self):
        async with self.sandbox.confine(["true"], cwd=str(self.home), env={}) as confined:
            parameters = dict(word[2:].split("=", 1) for word in confined.argv if word.startswith("-D"))
            return Profile(confined.argv[2], parameters, urlsplit(confined.env.get("HTTP_PROXY", "")).port)


class Profile(namedtuple("Profile", "text parameters proxy_port")):
    @property
    def rules(self):
        """Those that follow the fixed base, with each path written out."""
        lines = self.text.partition('(/|$)"))\n')[2].splitlines()
        return [re.sub(r'\(param "(\w+)"\)', lambda found: self.parameters[found[1]], line) for line in lines]

    def unreadable(self, paths):
        """Of two rules that match a path, the later decides."""
        rules = re.findall(r'(?m)^\((allow|deny) file-read\*.*subpath \(param "(\w+)"', self.text)
        latest_first = [(verdict, self.parameters[name]) for verdict, name in reversed(rules)]
        verdicts = (next((verdict for verdict, top in latest_first if within(at, top)), "allow") for at in paths)
        return [path for path, verdict in zip(paths, verdicts, strict=True) if verdict == "deny"]


@pytest.fixture
def mac(project, home, monkeypatch):
    monkeypatch.setattr("capgraph.system.folders.this_platform", lambda: "macos")
    monkeypatch.setattr("capgraph.sandbox.backends.SANDBOX_EXEC", shutil.which("true"))
    made = SimulatedMac(project.root, home)
    yield made
    made.close()


def box_fixture(backends):
    @pytest.fixture(params=backends)
    def fixture(request, project, home):
        made = Box(request.param, project.root, home)
        yield made
        made.close()

    return fixture


box = box_fixture(BACKENDS)
strong = box_fixture(BACKENDS[:1])
weak = box_fixture([name for name in BACKENDS if name == "landlock"])


@pytest.fixture
def day(strong, project, monkeypatch):
    for name, value in (GIT_USER | {"LC_ALL": "C"}).items():
        monkeypatch.setenv(name, value)
    return Day(project, strong.backend)


@pytest.fixture
def server(tmp_path):
    """A web server on loopback that serves a folder, echoes what is posted, and remembers each request."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()
    (folder / "hello").write_text("hello from the server")

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_request(self: BaseHTTPRequestHandler, *_):
            requests.append((self.path, getattr(self, "headers", {})))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        port = web.server_port
        yield SimpleNamespace(web=web, port=port, url=f"http://127.0.0.1:{port}", folder=folder, requests=requests)
        web.shutdown()
