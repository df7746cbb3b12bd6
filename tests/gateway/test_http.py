import asyncio
import hashlib
import json
import signal
import socket

import pytest

from tests.support.gateway import ACCEPT, ASKABLE, LEGACY, MODERN, Posting, audit_lines, events, over_http, text_of
from tests.support.http_servers import GuardedServer
from tests.support.servers import ServerLog, definition, entry, until

PLAIN = ("--tool-search", "off")
ALICE, BOB = "alice-0123456789abcdef", "bob-0123456789abcdef"
TOKENS = f"""
[gateway.tokens.alice]
agent = "main"
env = "ALICE_TOKEN"
[gateway.tokens.bob]
agent = "reader"
sha256 = "{hashlib.sha256(BOB.encode()).hexdigest()}"
"""
ROUTED = definition("routed", schema={"type": "object", "properties": {"to": {"type": "string", "x-mcp-header": "To"}}})


@pytest.fixture
def log(project, tmp_path, monkeypatch):
    monkeypatch.setenv("ALICE_TOKEN", ALICE)
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "publish", "sleep", "hang", ROUTED], log=log)}})
    project.permissions(allow=[f"mcp__wiki__{name}" for name in ("echo", "sleep", "hang", "routed")])
    project.agent("reader", tools="mcp__wiki__echo, mcp__wiki__publish, ToolSearch")
    return log


async def status_of(client, headers=None, method="tools/list", **params):
    return (await client.post(headers, id=1, method=method, params=params)).status_code


@pytest.mark.parametrize(
    ("table", "address", "complaint"),
    [
        ("", "0.0.0.0:0", "0.0.0.0 is not loopback, so every client needs a bearer token"),
        ('[gateway]\nallowed_hosts = ["tools.example"]', "127.0.0.1:0", "every client needs a bearer token"),
        ("", "localhost", "--http takes HOST:PORT"),
        (
            "[gateway]\n\ntoken = {}",
            "0",
            "capgraph.toml:3: unknown key `gateway.token` (did you mean `gateway.tokens`?)",
        ),
        ("[gateway]\nmax_body = 0", "0", "capgraph.toml:2: `gateway.max_body`: Expected `int` >= 1"),
        ('[gateway.tokens.a]\nagent = "main"', "0", "exactly one of `env` and `sha256`"),
        ('[gateway.tokens.a]\nagent = "main"\nenv = "UNSET_HERE"', "0", "UNSET_HERE, which is not set"),
        (f'[gateway.tokens.a]\nagent = "nobody"\nsha256 = "{"0" * 64}"', "0", "names agent 'nobody'"),
    ],
)
def test_it_refuses_to_start(project, table, address, complaint):
    project.write("capgraph.toml", table)
    done = project.cli("serve", "--http", address)
    assert done.returncode == 2 and complaint in done.stderr and "listening" not in done.stderr


def test_tokens_that_wait_for_trust_do_not_leave_it_open(project, log):
    project.write("capgraph.toml", TOKENS)
    done = project.cli("serve", "--http", "0", trust=False)
    assert done.returncode == 2 and "`gateway.tokens` is not trusted yet" in done.stderr


async def test_the_rules_off_loopback(project, log):
    """The gateway is told to listen on every interface, and its socket is bound to loopback all the same."""
    project.write("capgraph.toml", f'[gateway]\nallowed_hosts = ["tools.example"]\n{TOKENS}')
    patch = (
        "import socket; bind = socket.socket.bind; socket.socket.bind = lambda self, _: bind(self, ('127.0.0.1', 0))"
    )
    async with (
        over_http(project, *PLAIN, host="0.0.0.0", patch=patch) as served,
        Posting(url := served.url.replace("0.0.0.0", "127.0.0.1")) as stranger,
        Posting(url) as alice,
    ):
        alice.headers["authorization"] = f"bearer {ALICE}"
        hosts = ("Tools.Example:443", "192.0.2.7:8700", "other.example", "tools.example@other.example", "")
        assert [await status_of(alice, {"host": host}) for host in hosts] == [200, 200, 421, 421, 421]
        assert await status_of(alice, {"origin": "http://localhost"}) == 403
        assert await status_of(stranger) == 401
        await alice.call("wiki__echo")
    assert {line["principal"] for line in audit_lines(project)} == {"alice"}


@pytest.mark.parametrize("variable", [("SSL_CERT_FILE", "missing.pem"), ("HTTPS_PROXY", "nonsense://127.0.0.1")])
async def test_tokens_are_served_while_the_environment_keeps_the_issuer_out_of_reach(project, log, variable):
    patch = f"import os; os.environ.update([{variable}])"
    with GuardedServer() as issuer:
        oauth = f'[gateway.oauth]\nissuer = "{issuer.origin}"\nresource = "https://tools.example/mcp"'
        project.write("capgraph.toml", oauth + TOKENS)
        async with (
            over_http(project, *PLAIN, patch=patch) as served,
            Posting(served.url, token=ALICE) as alice,
            Posting(served.url, token="signed.by.issuer") as signed_in,
        ):
            assert [await status_of(alice), await status_of(signed_in)] == [200, 503]
            await served.says(f"cannot get the keys of {issuer.origin}")
    assert served.process.returncode == 0


def test_a_port_in_use(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = project.cli("serve", "--http", taken.getsockname()[1])
    assert done.returncode == 2 and "Cannot listen on 127.0.0.1" in done.stderr


async def test_bad_requests(project, log):
    project.write("capgraph.toml", '[gateway]\nmax_body = 2000\nallowed_origins = ["https://app.example"]')
    async with over_http(project, *PLAIN) as served, Posting(served.url) as client:
        expected = [
            ({}, 200),
            ({"host": "rebound.example"}, 421),
            ({"host": "localhost.rebound.example:80"}, 421),
            ({"origin": "http://localhost:3000"}, 200),
            ({"origin": "https://app.example"}, 200),
            ({"origin": "http://127.0.0.1.page.example"}, 403),
            ({"origin": "null"}, 403),
            ({"content-type": "text/plain"}, 415),
            ({"mcp-method": "ping"}, 400),
            ({"mcp-protocol-version": LEGACY}, 400),
        ]
        assert [(headers, await status_of(client, headers)) for headers, _ in expected] == expected
        assert await status_of(client, method="logging/setLevel") == 404
        assert await status_of(client, cursor="x" * 2_000) == 413
        assert await status_of(client, {"mcp-name": "wiki__echo"}, "tools/call", name="wiki__sleep") == 400
        for to, status in (("east", 200), ("west", 400)):
            call = {"name": "wiki__routed", "arguments": {"to": "east"}}
            assert await status_of(client, {"mcp-param-to": to}, "tools/call", **call) == status

        async def endless():
            for _ in range(30):
                yield b" " * 100

        as_json = {"content-type": "application/json"}
        assert (await client.http.post(served.url, content=endless(), headers=as_json)).status_code == 413
        assert (await client.http.post(served.url, content=b"{", headers=as_json)).json()["error"]["code"] == -32700
        assert (await client.http.get(served.url)).status_code == 405
        health = await client.http.get(served.url.replace("/mcp", "/health"))
        assert health.json().items() >= {"status": "ok", "policy": "current", "servers": {"connected": 1}}.items()
    assert log.calls == ["routed"]


async def test_each_token_is_its_agent_until_it_is_withdrawn(project, log):
    project.write("capgraph.toml", TOKENS)
    async with (
        over_http(project, *PLAIN) as served,
        Posting(served.url, token=ALICE, version=LEGACY) as alice,
        Posting(served.url, token=BOB) as bob,
        Posting(served.url) as stranger,
    ):
        assert len(await alice.tools()) == 5
        assert set(await bob.tools()) == {"wiki__echo", "wiki__publish"}
        assert (await bob.request("tools/call", name="wiki__sleep"))["error"]["code"] == -32602
        assert await status_of(stranger) == 401
        for wrong in (
            "Bearer",
            f"Bearer {ALICE}x",
            f"Basic {ALICE}",
            f"Bearer {hashlib.sha256(BOB.encode()).hexdigest()}",
        ):
            assert await status_of(stranger, {"authorization": wrong}) == 401
        assert await status_of(alice, {"authorization": f"Bearer {BOB}"}) == 404

        project.write("capgraph.toml", "# no tokens")
        assert [await status_of(client) for client in (alice, bob, stranger)] == [401] * 3
    assert ALICE not in served.said and not log.calls


@pytest.mark.spec("R42")
async def test_no_client_sees_what_another_loaded_or_approved(project, log):
    project.write("capgraph.toml", TOKENS)
    async with (
        over_http(project) as served,
        Posting(served.url, token=ALICE, version=LEGACY, capabilities=ASKABLE) as first,
        Posting(served.url, token=ALICE, version=LEGACY) as second,
        Posting(served.url, token=ALICE) as sessionless,
    ):
        await first.call("ToolSearch", query="select:wiki__publish")
        assert "wiki__publish" in await first.tools() and "wiki__publish" not in await second.tools()
        for other in (second, sessionless):
            assert "not loaded" in text_of(await other.call("wiki__publish"))
            await other.call("ToolSearch", query="select:wiki__publish")

        first.answer = {"action": "accept", "content": {"allow": True, "remember": True}}
        assert [(await first.call("wiki__publish"))["isError"] for _ in range(2)] == [False, False]
        assert [message["method"] for message in first.heard].count("elicitation/create") == 1
        for other in (second, sessionless):
            assert "allowing: mcp__wiki__publish" in text_of(await other.call("wiki__publish"))

        assert (await first.http.delete(served.url, headers=first.headers)).status_code == 200
        assert await status_of(first) == 404
    assert project.cli("check", "mcp__wiki__publish", "{}").returncode == 3


async def test_a_request_state_is_good_once_for_one_client_and_one_call(project, log):
    project.write("capgraph.toml", TOKENS)
    async with (
        over_http(project, *PLAIN) as served,
        Posting(served.url, token=ALICE, capabilities=ASKABLE) as alice,
        Posting(served.url, token=BOB, capabilities=ASKABLE) as bob,
    ):
        asked = await alice.call("wiki__publish", page="a")
        refused = [
            await alice.repeat({**asked, "requestState": "0" * 48}, "wiki__publish", page="a"),
            await alice.repeat(asked, "wiki__publish", page="b"),
            await alice.repeat(asked, "wiki__echo", page="a"),
            await bob.repeat(asked, "wiki__publish", page="a"),
        ]
        assert [reply["error"]["code"] for reply in refused] == [-32602] * 4
        unasked = await alice.request("tools/call", name="wiki__publish", inputResponses={"question": ACCEPT})
        assert unasked["result"]["resultType"] == "input_required" and not log.calls

        replies = await asyncio.gather(*(alice.repeat(asked, "wiki__publish", page="a") for _ in range(5)))
        assert sum("result" in reply for reply in replies) == 1 and log.calls == ["publish"]

        asked = await alice.call("wiki__publish")
        project.permissions(deny=["mcp__wiki__publish"])
        assert "no tool named" in str(await alice.repeat(asked, "wiki__publish")) and log.calls == ["publish"]


async def test_limits(project, log):
    project.write("capgraph.toml", "[gateway]\nmax_requests = 1\nmax_sessions = 2\nanswer_seconds = 0.05")
    async with over_http(project, *PLAIN) as served, Posting(served.url, version=LEGACY, capabilities=ASKABLE) as old:
        unanswered = await old.post(id=1, method="tools/call", params={"name": "wiki__publish"})
        assert "capgraph approvals allow" in unanswered.text

        hanging = asyncio.create_task(old.post(id="slow", method="tools/call", params={"name": "wiki__hang"}))
        await until(lambda: log.calls)
        assert await status_of(old) == 503
        await old.post(method="notifications/cancelled", params={"requestId": "slow"})
        await hanging
        assert await status_of(old) == 200

        async with Posting(served.url, version=LEGACY) as second, Posting(served.url, version=LEGACY) as third:
            assert [await status_of(client) for client in (old, second, third)] == [404, 200, 200]


@pytest.mark.parametrize("version", [LEGACY, MODERN])
async def test_shutdown_drains(project, log, version):
    async with over_http(project, *PLAIN) as served, Posting(served.url, version=version) as client:
        await client.tools()
        listen = {"id": 9, "method": "subscriptions/listen", "params": {"notifications": {"toolsListChanged": True}}}
        get = client.http.build_request("GET", served.url, headers=client.headers)
        stream = events(await client.http.send(client.build(**listen) if version == MODERN else get, stream=True))
        project.permissions(allow=["mcp__wiki__sleep"], deny=["mcp__wiki__echo"])
        while "list_changed" not in json.dumps(await anext(stream)):
            pass

        call = asyncio.create_task(client.call("wiki__sleep", seconds=0.5))
        await until(lambda: log.calls)
        served.process.send_signal(signal.SIGTERM)
        assert text_of(await call) == "slept"
        assert await served.ended() == 0
        assert len([message async for message in stream]) == (version == MODERN)
    assert not log.alive


async def test_a_call_that_outlasts_the_drain_is_told_so(project, log):
    project.write("capgraph.toml", "[gateway]\ndrain_seconds = 0.01")
    async with over_http(project, *PLAIN) as served, Posting(served.url) as client:
        call = asyncio.create_task(client.request("tools/call", name="wiki__sleep", arguments={"seconds": 60}))
        await until(lambda: log.calls)
        served.process.send_signal(signal.SIGTERM)
        assert "shut down" in (await call)["error"]["message"]
        assert await served.ended() == 0


async def test_only_an_edit_that_is_to_keep_strangers_out_shuts_the_door_until_it_is_trusted(project):
    async with over_http(project, trust=False) as served, Posting(served.url) as client:
        project.write("capgraph.toml", "[gateway]\nmax_requests = 9")
        assert await client.tools()
        project.write("capgraph.toml", '[gateway.tokens.ci]\nagent = "main"\nenv = "CI_TOKEN"')
        assert (await client.post(id=1, method="tools/list")).status_code == 401
        await served.says("no token is in force")
