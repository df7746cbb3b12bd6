"""`capgraph login`, and a gateway that is waiting for it."""

import asyncio
import re
import stat
from subprocess import PIPE

import pytest

from tests.support.gateway import over_stdio, text_of
from tests.support.http_servers import GuardedServer, browse


@pytest.fixture
def server(project):
    with GuardedServer() as server:
        project.write(".mcp.json", {"mcpServers": {"tracker": {"type": "http", "url": server.url}}})
        project.permissions(allow=["mcp__tracker"])
        yield server


async def login(project, *, browser=False):
    command = project.command("login", "tracker", *["--no-browser"] * (not browser))
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    await browse(re.search(r"open: (\S+)", (await process.stderr.readline()).decode())[1])
    said = b"".join(await process.communicate()).decode()
    return process.returncode, said


async def test_the_browser_is_not_taken_from_the_project(project, home, server, monkeypatch):
    for folder in (project.root / "bin", home / "bin"):
        folder.mkdir()
        (folder / "a-browser").write_text(f"#!/bin/sh\necho {folder} > {home}/ran\n")
        (folder / "a-browser").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root}/bin:{home}/bin"), monkeypatch.setenv("BROWSER", "a-browser")
    assert (await login(project, browser=True))[0] == 0
    assert (home / "ran").read_text() == f"{home}/bin\n"


async def test_a_running_gateway_gains_the_server_and_refreshes_its_token(project, home, server):
    async with over_stdio(project, "--tool-search", "off") as client:
        assert not await client.tools()
        await client.served.says("capgraph login tracker")
        assert await login(project) == (0, "Signed in to tracker.\n")
        await client.receive(lambda message: message.get("method") == "notifications/tools/list_changed")
        assert text_of(await client.call("tracker__whoami")) == "use"

        server.access.clear()
        assert text_of(await client.call("tracker__whoami")) == "use"
    assert [grant["grant_type"] for grant in server.grants] == ["authorization_code", "refresh_token"]
    [token] = server.access
    [file] = (path for path in home.rglob("*") if path.is_file() and token.encode() in path.read_bytes())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_a_user_who_says_no(project, server):
    server.consents = False
    status, said = await login(project)
    assert status == 2 and "access_denied" in said and "Traceback" not in said and not server.grants
