"""Many clients at one gateway: who gets in, fair limits, approvals that wait, and what an operator sees."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.components import need
from tests.support.gateway import ASKABLE, LEGACY, MODERN, Posting, audit_lines, over_http, over_stdio, text_of
from tests.support.servers import ServerLog, definition, entry, until

PLAIN = ("--tool-search", "off")
TOKENS = {name: f"{name}-0123456789abcdef" for name in ("ada", "bo")}
BAD_HEADER = definition(
    "routed", schema={"type": "object", "properties": {"n": {"type": "number", "x-mcp-header": "N"}}}
)


@pytest.fixture
def log(project, tmp_path, monkeypatch):
    log = ServerLog(tmp_path / "log")
    servers = {"wiki": entry(["echo", "hang", "meta", "publish", "purge"], log=log), "time": entry(["echo"])}
    project.write(".mcp.json", {"mcpServers": servers})
    project.permissions(allow=["mcp__wiki", "mcp__time"], ask=["mcp__wiki__publish"], deny=["mcp__wiki__purge"])
    for name, token in TOKENS.items():
        monkeypatch.setenv(f"{name}_token", token)
    return log


def with_tokens(project, settings):
    tables = (f'[gateway.tokens.{name}]\nagent = "main"\ngroups = ["leads"]\nenv = "{name}_token"\n' for name in TOKENS)
    project.write("capgraph.toml", f"[gateway]\n{settings}\n{''.join(tables)}")


def route(served, path):
    return served.url.replace("/mcp", path)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can connect as another user")
async def test_without_tokens_only_its_own_user_gets_in(project, log):
    async with over_http(project) as served:
        curl = [
            need("curl"),
            "-qs",
            "--noproxy",
            "*",
            "-o",
            os.devnull,
            "-w",
            "%{http_code}",
            route(served, "/metrics"),
        ]
        call = [*curl[:-1], served.url, "--json", '{"jsonrpc": "2.0", "id": 1, "method": "initialize"}']
        statuses = [
            subprocess.run(each, user=user, capture_output=True).stdout for each in (call, curl) for user in (0, 65534)
        ]
    assert statuses == [b"200", b"403"] * 2


async def test_metrics_name_only_the_servers_that_the_token_may_see(project, log):
    project.agent("clock", tools="mcp__time__echo")
    project.write(
        "capgraph.toml",
        """
        gateway.tokens.ada = { agent = "main", env = "ada_token" }
        gateway.tokens.bo = { agent = "clock", env = "bo_token" }
        """,
    )
    async with over_http(project, *PLAIN) as served, Posting(served.url, token=TOKENS["ada"]) as ada:

        async def servers_shown_to(name):
            headers = {"authorization": f"Bearer {TOKENS[name]}"}
            text = (await ada.http.get(route(served, "/metrics"), headers=headers)).text
            assert "capgraph_store_up 1" in text
            return set(re.findall(r'server="(\w+)"', text))

        for tool in ("wiki__echo", "time__echo"):
            await ada.call(tool)
        assert [await servers_shown_to(name) for name in ("ada", "bo")] == [{"wiki", "time"}, {"time"}]
        project.permissions(deny=["mcp__time"])
        assert [await servers_shown_to(name) for name in ("ada", "bo")] == [{"wiki"}, set()]


async def test_a_client_that_floods_a_hung_tool_holds_up_nobody_else(project, log):
    project.write("capgraph.toml", "[gateway]\nmax_server_requests = 16\nmax_requests = 64")
    async with (
        over_http(project, *PLAIN) as served,
        Posting(served.url, version=LEGACY) as flooder,
        Posting(served.url, version=LEGACY) as other,
    ):
        calls = [asyncio.create_task(flooder.request("tools/call", name="wiki__hang")) for _ in range(20)]
        await until(lambda: sum(call.done() for call in calls) == 12 and len(log.calls) == 8)
        assert all("only a share" in text_of(call.result()["result"]) for call in calls if call.done())
        for call in calls:
            call.cancel()
        assert text_of(await other.call("wiki__echo", text="hi")) == text_of(
            await flooder.call("time__echo", text="hi")
        )

        health = await other.http.get(route(served, "/health"))
        assert (health.status_code, health.json()["status"]) == (200, "degraded")
        assert health.json()["servers"] == {"saturated": 1, "connected": 1}
        await other.call("wiki__purge", password="hunter2")
        await other.call("wiki__publish")
        await other.call("hunter2")
        text = (await other.http.get(route(served, "/metrics"))).text
        await flooder.http.delete(served.url, headers=flooder.headers)
    families = text_string_to_metric_families(text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert "hunter2" not in text
    assert (
        samples.items()
        >= {
            ("capgraph_calls_total", "tools/call", "time", "allow"): 1,
            ("capgraph_calls_total", "tools/call", "wiki", "deny"): 1,
            ("capgraph_calls_total", "tools/call", "wiki", "ask"): 1,
            ("capgraph_call_seconds_count", "time"): 1,
            ("capgraph_call_seconds_bucket", "300.0", "time"): 1,
            ("capgraph_pending_approvals",): 1,
            ("capgraph_upstream_state", "wiki", "saturated"): 1,
            ("capgraph_upstream_requests", "wiki"): 8,
        }.items()
    )


async def test_connections_that_never_finish_a_request_are_closed(project):
    patch = "import capgraph.gateway.http_server as module; module.HEAD_SECONDS = module.BODY_SECONDS = 0.3"
    patch += "; module.IDLE_SECONDS = 0.3"
    async with over_http(project, patch=patch) as served:
        port = httpx2.URL(served.url).port
        health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"

        async def said_after(data):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(data)
            try:
                return await asyncio.wait_for(reader.read(), 20)
            finally:
                writer.close()

        half = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
        replies = await asyncio.gather(*map(said_after, (b"", b"\r\n", health, half, health + b"\r\n" + health)))
        assert [reply[:12] for reply in replies] == [b"", b"", b"", b"", b"HTTP/1.1 200"]
        idle = await asyncio.gather(*(said_after((health + b"\r\n") * count) for count in (1, 2)))
        assert [reply.count(b"HTTP/1.1 200") for reply in idle] == [1, 2]
        with socket.create_connection(("127.0.0.1", port)) as endless, pytest.raises(ConnectionError):
            endless.sendall(health + b"X: " + b"x" * 50_000_000)


async def test_more_silent_connections_than_descriptors_shut_nobody_out(project):
    patch = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))"
    async with over_http(project, patch=patch) as served, Posting(served.url) as client:
        with ExitStack() as silent:
            for _ in range(700):
                silent.enter_context(socket.create_connection(("127.0.0.1", httpx2.URL(served.url).port)))
            assert await asyncio.wait_for(client.tools(), 8)


async def test_http_as_real_clients_speak_it(project, log):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"pad": "x" * 300_000}}).encode()
    post = b"POST /mcp?a=b HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    sized = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nOrigin: null\r\n\r\n" % (len(body), body)
    last = b"HEAD /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    expected = {
        post + b"Connection: Upgrade\r\nUpgrade: h2c\r\n" + sized + last: [200, 200],
        post + chunked + last: [200, 200],
        post.replace(b"/mcp", b"/other") + sized + post + sized + last: [404, 200, 200],
        post.replace(b"1.1", b"1.0") + sized: [200],
        post + b"Expect: 100-continue\r\nContent-Length: 9999999\r\n\r\n": [413],
        post + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n": [400],
        b"\x16\x03\x01 a TLS greeting": [400],
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n": [400],
    }
    async with over_http(project) as served:
        for data, statuses in expected.items():
            reader, writer = await asyncio.open_connection("127.0.0.1", httpx2.URL(served.url).port)
            writer.write(data)
            said = await asyncio.wait_for(reader.read(), 20)
            writer.close()
            assert [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", said)] == statuses, data[:150]
            assert not data.endswith(last) or said.endswith(b"\r\n\r\n")
        curl = [need("curl"), "-qsi", "--noproxy", "*", "-H", "Expect: 100-continue", "--json", "@-", served.url]
        assert re.findall(rb"HTTP/1.1 (\d+)", subprocess.run(curl, input=body, capture_output=True).stdout) == [
            b"100",
            b"200",
        ]


async def test_what_passes_through_and_what_the_log_says(project, log):
    async with (
        over_http(project, *PLAIN) as served,
        Posting(served.url, capabilities=ASKABLE, name="claude-code") as client,
    ):
        trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
        params = {"name": "wiki__meta", "_meta": {"example.org/team": "blue", "dev.mcp/hop": 1}}
        reply = await client.post({"traceparent": trace}, id=1, method="tools/call", params=params)
        meta = json.loads(text_of(reply.json()["result"]))
        assert meta == {"example.org/team": "blue", "traceparent": trace, "progressToken": meta["progressToken"]}

        hidden, absent = [
            (await client.request("tools/call", name=f"wiki__{name}"))["error"] for name in ("purge", "purga")
        ]
        assert hidden == json.loads(json.dumps(absent).replace("purga", "purge")) and hidden["code"] == -32602

        asked = await client.call("wiki__publish", body="long " * 500, page="Pricing")
        first, second, *rest = asked["inputRequests"]["question"]["params"]["message"].splitlines()
        assert first.startswith('Allow mcp__wiki__publish(page: "Pricing", body: "long long') and "asks first" in second
        assert "long " * 500 in "".join(rest)
        await client.repeat(asked, "wiki__publish", body="long " * 500, page="Pricing")
        unanswered = await client.repeat(await client.call("wiki__publish"), "wiki__publish", {"action": "cancel"})
        assert "capgraph approvals allow" in text_of(unanswered["result"])
    lines = audit_lines(project)
    assert [line["outcome"] for line in lines if line["tool"] == "mcp__wiki__publish"] == [
        "pending",
        "allowed",
        "succeeded",
        "pending",
    ]
    [refusal] = (line for line in lines if line["outcome"] == "refused")
    assert (refusal["tool"], refusal["reasons"][0]["rule"], refusal["host"]) == (
        "mcp__wiki__purge",
        "mcp__wiki__purge",
        "claude",
    )


async def test_a_host_with_a_search_of_its_own_gets_no_second_one(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", BAD_HEADER])}})
    async with over_http(project) as served:
        listed = {}
        for name in ("claude-code", "codex-mcp-client", "opencode"):
            async with Posting(served.url, name=name) as client:
                listed[name] = await client.tools()
        assert [set(tools) for tools in listed.values()] == [{"wiki__echo", "wiki__routed"}] * 2 + [
            {"ToolSearch", "CallTool"}
        ]
        assert listed["claude-code"]["wiki__routed"]["inputSchema"]["properties"] == {"n": {"type": "number"}}
        project.write("capgraph.toml", '[tool_search]\nmode = "on"')
        async with Posting(served.url, name="claude-code") as client:
            assert "ToolSearch" in await client.tools()


async def test_a_host_that_cannot_ask_gets_an_id_and_its_next_run_goes_through_once(project, log):
    async with over_stdio(project, *PLAIN) as client:
        id = re.search(r"approvals allow (\w+)", text_of(await client.call("wiki__publish", page="a")))[1]
    assert project.cli("approvals", "allow", id).returncode == 0
    async with over_stdio(project, *PLAIN) as client:
        assert [(await client.call("wiki__publish", page=page))["isError"] for page in "baa"] == [True, False, True]
    assert log.calls == ["publish"]


@pytest.mark.parametrize("version", [LEGACY, MODERN])
async def test_the_approval_routes(project, log, version):
    with_tokens(project, 'approvers = ["group:leads"]\nself_approval = "never"')
    async with (
        over_http(project, *PLAIN) as served,
        Posting(served.url, token=TOKENS["ada"], version=version, capabilities=ASKABLE) as ada,
        Posting(served.url, token=TOKENS["bo"], version=version) as bo,
    ):

        async def allow(who, **headers):
            return (
                await who.http.post(route(served, f"/approvals/{id}/allow"), json={}, headers=who.headers | headers)
            ).status_code

        assert (await ada.call("wiki__publish", page="a"))["isError"] and not ada.heard
        assert (await bo.http.get(route(served, "/approvals/pending"))).status_code == 401
        [waiting] = (await bo.http.get(route(served, "/approvals/pending"), headers=bo.headers)).json()["approvals"]
        id = waiting["id"]
        assert (waiting["principal"], waiting["input"]) == ("ada", {"page": "a"})
        assert [await allow(ada), await allow(bo, origin="http://localhost:3000")] == [403, 403]
        assert [await allow(bo), await allow(bo)] == [200, 409]
        assert (await bo.call("wiki__publish", page="a"))["isError"]
        assert [(await ada.call("wiki__publish", page="a"))["isError"] for _ in range(2)] == [False, True]
        with_tokens(project, 'approvers = ["ada"]')
        assert await allow(bo) == 403
    assert [(line["principal"], line["approved_by"]) for line in audit_lines(project) if "approved_by" in line] == [
        ("ada", "bo")
    ]


async def test_while_the_store_is_down_nothing_that_asks_is_allowed(project, log, home):
    async with over_stdio(project, *PLAIN, capabilities=ASKABLE) as client:
        await client.call("wiki__echo")
        [audit] = home.rglob("audit.jsonl")
        audit.with_name("store.sqlite").write_text("not a database, and long enough to be read as one" * 10)
        assert "store is down" in text_of(await client.call("wiki__publish"))
    assert "publish" not in log.calls


async def test_a_client_without_a_session_keeps_its_quota_over_a_restart_and_not_for_ever(project, log):
    quota = '[[quotas]]\ntool = "mcp__wiki__echo"\nmax = 1\nper = "conversation"\n'
    project.write("capgraph.toml", quota)
    async with over_http(project, *PLAIN) as served, Posting(served.url) as client:
        assert not (await client.call("wiki__echo"))["isError"]
    async with over_http(project, *PLAIN) as served, Posting(served.url) as client:
        assert (await client.call("wiki__echo"))["isError"]
        project.write("capgraph.toml", f"{quota}[gateway]\nidle_seconds = 0.5")
        await client.tools()
        await asyncio.sleep(0.6)
        assert not (await client.call("wiki__echo"))["isError"]
