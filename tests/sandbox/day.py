"""A project under the starter policy, worked on through the public API."""

import asyncio
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

from capgraph import Approval, Session
from tests.support.project import starter

GIT_USER = {f"GIT_{role}_{field}": "t" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
PYTHON = f"{shlex.quote(os.path.realpath(sys.executable))} -I -S"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def python(code):
    return f"{PYTHON} -c {shlex.quote(code)}"


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


class Day:
    def __init__(self, project, backend):
        self.project, self.root, self.backend = project, project.root, backend
        self.asked, self.answer, self.agent = [], Approval(False), None
        self.configure()

    def configure(self, sandbox="", **rules):
        text = starter().replace("enabled = true\n", f'enabled = true\nbackend = "{self.backend}"\n{sandbox}\n')
        for listing, added in rules.items():
            text = text.replace(f"\n{listing} = [\n", f"\n{listing} = [\n" + "".join(f'"{rule}",\n' for rule in added))
        self.project.write("capgraph.toml", text)

    def git(self, *arguments):
        command = ["git", "-C", self.root, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def commit(self, files, *, branch=None):
        if not (self.root / ".git").exists():
            self.git("init", "-q", "--initial-branch=main")
        if branch:
            self.git("switch", "-qc", branch)
        for name, text in files.items():
            self.project.write(name, text)
        self.git("add", "-A"), self.git("commit", "-qm", branch or "work", "--allow-empty")
        if branch:
            self.git("switch", "-q", "main")

    @asynccontextmanager
    async def session(self):
        async with Session.from_project(self.root, trust=True, approver=self._approve) as session:
            self.agent = await session.agent()
            yield self.agent

    async def bash(self, command, **options):
        return (await self.agent.call("Bash", {"command": command, **options})).text

    async def works(self, command, **options):
        result = await self.agent.call("Bash", {"command": command, **options})
        assert not result.is_error, result.text
        return result.text

    async def in_background(self, command):
        return re.search(r"task (\S+)\.", await self.works(command, run_in_background=True))[1]

    async def _approve(self, request):
        self.asked.append("; ".join(f"{why.action}: {why.why}" for why in request.decision.deciding))
        return self.answer
