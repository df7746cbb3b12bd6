import asyncio
import json
import socket
import stat
import sys
from pathlib import Path

import pytest

from capgraph.core.ports import ToolError
from capgraph.core.settings import OAuthSettings, ServerConfig
from capgraph.mcp.oauth import LoginError, login
from capgraph.mcp.tokens import TokenFile
from tests.support.components import REPOSITORY
from tests.support.http_servers import GuardedServer, browse
from tests.support.pools import call, names, running, status
from tests.support.servers import until


@pytest.fixture
def server():
    with GuardedServer() as server:
        yield server


def remote(server, **fields):
    return ServerConfig(name="crm", transport="http", url=server.url, **fields)


@pytest.mark.spec("R13")
async def test_a_server_needs_auth_until_a_login_which_a_running_pool_notices(server, monkeypatch):
    monkeypatch.setattr("capgraph.mcp.connection.FIRST_BACKOFF", 300)
    async with running(remote(server)) as pool:
        assert (status(pool).state, status(pool).remedy, names(pool)) == ("needs-auth", "run `capgraph login crm`", [])
        await login(remote(server), open_url=browse)
        await until(lambda: names(pool))
        assert (await call(pool, "mcp__crm__whoami")).text == "use"
    path = Path(TokenFile(server.url).path)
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


async def test_processes_share_one_refresh(server):
    await login(remote(server), open_url=browse)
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


async def test_a_revoked_login_turns_the_server_back_to_needs_auth(server):
    await login(remote(server), open_url=browse)
    async with running(remote(server)) as pool:
        server.access.clear()
        server.refresh.clear()
        with pytest.raises(ToolError, match="capgraph login crm"):
            await call(pool, "mcp__crm__whoami")
        await until(lambda: status(pool).state == "needs-auth")


async def test_a_missing_scope_fails_one_call_and_the_next_login_asks_for_it(server):
    await login(remote(server), open_url=browse)
    async with running(remote(server)) as pool:
        with pytest.raises(ToolError, match=r"needs more scopes: admin.*capgraph login crm"):
            await call(pool, "mcp__crm__admin")
        assert (await call(pool, "mcp__crm__whoami")).text == "use"
        await login(remote(server), open_url=browse)
        assert (await call(pool, "mcp__crm__admin")).text == "use admin"


async def test_a_registered_client_with_its_own_port_scopes_and_metadata(server):
    server.registers = False
    with pytest.raises(LoginError, match=r"oauth\.clientId"):
        await login(remote(server), open_url=browse)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    metadata = f"{server.origin}/.well-known/oauth-authorization-server"
    config = remote(
        server, oauth=OAuthSettings(client_id="ours", callback_port=port, scopes="a b", metadata_url=metadata)
    )
    await login(config, open_url=browse)
    assert (server.grants[0]["client_id"], server.grants[0]["redirect_uri"]) == (
        "ours",
        f"http://localhost:{port}/callback",
    )
    server.access.clear()
    async with running(config) as pool:
        assert (await call(pool, "mcp__crm__whoami")).text == "a b"


async def test_logins_that_cannot_succeed_say_why(server):
    server.consents = False
    for config, open_url, seconds, reason in [
        (remote(server), browse, 30, "access_denied"),
        (remote(server), lambda url: None, 0.05, "Timed out"),
        (remote(server, held="untrusted"), browse, 30, "untrusted"),
        (remote(server, headers={"Authorization": "Bearer x"}), browse, 30, "would go unused"),
        (ServerConfig(name="local"), browse, 30, "not a remote one"),
    ]:
        with pytest.raises(LoginError, match=reason):
            await login(config, open_url=open_url, timeout=seconds)
    assert not server.grants


async def test_a_newer_token_file_is_refused_and_kept_and_a_damaged_one_is_replaced(server):
    path = Path(TokenFile(server.url).path)
    path.parent.mkdir(parents=True)
    path.write_text(newer := json.dumps({"version": 2, "values": "other"}))
    async with running(remote(server)) as pool:
        assert "newer capgraph" in status(pool).detail
    with pytest.raises(LoginError, match="newer capgraph"):
        await login(remote(server), open_url=browse)
    assert path.read_text() == newer
    path.write_text("{")
    await login(remote(server), open_url=browse)
    assert json.loads(path.read_text())["version"] == 1
