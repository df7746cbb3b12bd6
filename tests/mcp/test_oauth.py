import asyncio
import json
import socket
import stat
import sys

import pytest

from capgraph.core.ports import ToolError
from capgraph.core.settings import OAuthSettings, ServerConfig
from tests.support.components import REPOSITORY
from tests.support.http_servers import GuardedServer, log_in
from tests.support.pools import call, names, running, status
from tests.support.servers import until


@pytest.fixture
def server():
    with GuardedServer() as server:
        yield server


@pytest.fixture
def login(project, server):
    """`capgraph login crm`, with these keys in the server's entry. Returns the error, if any."""

    def run(entry=None, **options):
        project.write(".mcp.json", {"mcpServers": {"crm": {"type": "http", "url": server.url, **(entry or {})}}})
        return log_in(project, "crm", **options)

    return run


def token_file(home):
    [path] = home.rglob("oauth/*.json")
    return path


def remote(server, **fields):
    return ServerConfig(name="crm", transport="http", url=server.url, **fields)


@pytest.mark.spec("R13")
async def test_a_server_needs_auth_until_a_login_which_a_running_pool_notices(server, login, home, monkeypatch):
    monkeypatch.setattr("capgraph.mcp.connection.FIRST_BACKOFF", 300)
    async with running(remote(server)) as pool:
        assert (status(pool).state, status(pool).remedy, names(pool)) == ("needs-auth", "run `capgraph login crm`", [])
        assert not await login()
        await until(lambda: names(pool))
        assert (await call(pool, "mcp__crm__whoami")).text == "use"
    path = token_file(home)
    assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)


OTHER_PROCESS = """
import asyncio, sys
from capgraph.core.settings import ServerConfig
from tests.support.pools import call, running

async def main():
    async with running(ServerConfig(name="crm", transport="http", url=sys.argv[1])) as pool:
        print("connected", flush=True)
        input()
        print((await call(pool, "mcp__crm__whoami")).text)

asyncio.run(main())
"""


async def test_processes_share_one_refresh(server, login):
    assert not await login()
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    other = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OTHER_PROCESS, server.url, cwd=REPOSITORY, **pipes
    )
    async with running(remote(server)) as pool:
        await other.stdout.readline()
        server.access.clear()
        (theirs, _), ours = await asyncio.gather(other.communicate(b"\n"), call(pool, "mcp__crm__whoami"))
    assert (theirs, ours.text) == (b"use\n", "use")
    assert [grant["grant_type"] for grant in server.grants] == ["authorization_code", "refresh_token"]


async def test_a_revoked_login_turns_the_server_back_to_needs_auth(server, login):
    assert not await login()
    async with running(remote(server)) as pool:
        server.access.clear()
        server.refresh.clear()
        with pytest.raises(ToolError, match="capgraph login crm"):
            await call(pool, "mcp__crm__whoami")
        await until(lambda: status(pool).state == "needs-auth")


async def test_a_missing_scope_fails_one_call_and_the_next_login_asks_for_it(server, login):
    assert not await login()
    async with running(remote(server)) as pool:
        with pytest.raises(ToolError, match=r"needs more scopes: admin.*capgraph login crm"):
            await call(pool, "mcp__crm__admin")
        assert (await call(pool, "mcp__crm__whoami")).text == "use"
        assert not await login()
        assert (await call(pool, "mcp__crm__admin")).text == "use admin"


async def test_a_registered_client_with_its_own_port_scopes_and_metadata(server, login):
    server.registers = False
    assert "oauth.clientId" in await login()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    metadata = f"{server.origin}/.well-known/oauth-authorization-server"
    config = remote(
        server, oauth=OAuthSettings(client_id="ours", callback_port=port, scopes="a b", metadata_url=metadata)
    )
    assert not await login(
        {"oauth": {"clientId": "ours", "callbackPort": port, "scopes": "a b", "authServerMetadataUrl": metadata}}
    )
    assert (server.grants[0]["client_id"], server.grants[0]["redirect_uri"]) == (
        "ours",
        f"http://localhost:{port}/callback",
    )
    server.access.clear()
    async with running(config) as pool:
        assert (await call(pool, "mcp__crm__whoami")).text == "a b"


async def test_logins_that_cannot_succeed_say_why(project, server, login, monkeypatch):
    server.consents = False
    assert "access_denied" in await login()
    assert "untrusted" in await login(trust=False)
    assert "would go unused" in await login({"headers": {"Authorization": "Bearer x"}})
    monkeypatch.setattr("capgraph.mcp.oauth.LOGIN_SECONDS", 0.05)
    assert "Timed out" in await login(browser=lambda url: asyncio.sleep(0))
    project.write(".mcp.json", {"mcpServers": {"local": {"command": "true"}}})
    assert "not a remote one" in await log_in(project, "local")
    assert not server.grants


async def test_a_newer_token_file_is_refused_and_kept_and_a_damaged_one_is_replaced(server, login, home):
    assert not await login()
    path = token_file(home)
    path.write_text(newer := json.dumps({"version": 2, "values": "other"}))
    async with running(remote(server)) as pool:
        assert "newer capgraph" in status(pool).detail
    assert "newer capgraph" in await login()
    assert path.read_text() == newer
    path.write_text("{")
    assert not await login()
    assert json.loads(path.read_text())["version"] == 1
