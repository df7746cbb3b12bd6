"""Damaged HTTP and JSON-RPC, sent to a gateway that the test starts on loopback."""

import asyncio
import json
import re
from contextlib import suppress

import httpx2
import pytest

from tests.fuzz.damage import PIECES, damaged, damaged_text, rounds
from tests.support.gateway import LEGACY, MODERN, Posting, envelope, greeting, over_http
from tests.support.servers import ServerLog, entry

pytestmark = pytest.mark.slow

TOKEN = "a-token-of-some-length"
REQUESTS = [
    ("initialize", greeting({"elicitation": {"form": {}}})),
    ("tools/call", {"name": "wiki__purge", "arguments": {"a": 1}}),
    ("tools/call", {"name": "wiki__echo", "arguments": {"text": "a"}, "requestState": "a", "inputResponses": {}}),
    ("tools/call", {"name": "CallTool", "arguments": {"name": "wiki__purge", "arguments": {}}}),
    ("tools/call", {"name": "ToolSearch", "arguments": {"query": "select:wiki__echo"}}),
    ("resources/read", {"uri": "file:///a/b"}),
    ("resources/subscribe", {"uri": "docs://a"}),
    ("prompts/get", {"name": "wiki__greet", "arguments": {"a": "b"}}),
    ("completion/complete", {"ref": {"type": "ref/resource", "uri": "docs://{a}"}, "argument": {"name": "a"}}),
    ("notifications/cancelled", {"requestId": 1}),
]
PATHS = ["/mcp"] * 6 + ["/approvals/a1/allow", "/approvals/sign-in", "/metrics", "/health"]
EXTRA = ["", "", "expect: 100-continue\r\n", "connection: upgrade\r\nupgrade: h2c\r\n", "origin: http://[::1]:1\r\n"]


def request(rng, session):
    (method, params), version = rng.choice(REQUESTS), rng.choice([LEGACY, MODERN])
    head = f"POST {rng.choice(PATHS)} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n"
    head += f"content-type: application/json\r\nmcp-protocol-version: {version}\r\nmcp-session-id: {session}\r\n"
    message = {"jsonrpc": "2.0", "id": 1, "method": method}
    params = params | {"_meta": {"progressToken": 1} | (envelope() if version == MODERN else {})}
    params = damaged(rng, params) if rng.random() < 0.7 else params
    name = params.get("name", params.get("uri")) if isinstance(params, dict) else ""
    head += f"mcp-method: {method}\r\nmcp-name: {name}\r\n{rng.choice(EXTRA)}"
    body = json.dumps(rng.choices([message | {"params": params}, damaged(rng, message)], [9, 1])[0])
    chunked = f"transfer-encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
    whole = head + rng.choice([f"content-length: {len(body)}\r\n\r\n{body}", chunked])
    return damaged_text(rng, whole, [*PIECES, "\r\n", "\r\n\r\n", "9" * 20]) if rng.random() < 0.4 else whole


async def test_no_request_is_an_internal_error_or_reaches_a_denied_tool(project, tmp_path, monkeypatch):
    log, statuses = ServerLog(tmp_path / "log"), []
    wiki = entry(["echo", "purge"], resources=["docs://a"], templates=["docs://{a}"], prompts=["greet"], log=log)
    project.write(".mcp.json", {"mcpServers": {"wiki": wiki}})
    project.permissions(allow=["mcp__wiki", "Resource(wiki:*)", "Prompt(wiki:*)"], deny=["mcp__wiki__purge"])
    project.write("capgraph.toml", '[gateway]\napprovers = ["a"]\ntokens.a = { agent = "main", env = "A_TOKEN" }')
    monkeypatch.setenv("A_TOKEN", TOKEN)

    async def send(plan):
        for rng in plan:
            data = request(rng, client.headers["mcp-session-id"]).encode()
            reader, writer = await asyncio.open_connection("127.0.0.1", httpx2.URL(served.url).port)
            writer.write(data[: (cut := rng.randrange(len(data)))])
            await asyncio.sleep(0)
            writer.write(data[cut:] + b"GET /health HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
            with suppress(TimeoutError, ConnectionError):  # it may rightly wait for more
                said = await asyncio.wait_for(reader.read(), 1)
                assert b"Internal" not in said, (data, served.said)
                statuses.extend(re.findall(rb"HTTP/1.1 (\d+)", said)[:1])
            writer.close()

    async with over_http(project) as served, Posting(served.url, token=TOKEN, version=LEGACY) as client:
        await client.tools()
        plan = rounds(300)
        await asyncio.gather(*(send(plan) for _ in range(8)))
        health = (await client.http.get(served.url.replace("/mcp", "/health"))).json()
    assert health["status"] == "ok" and "error" not in served.said and "purge" not in log.calls, served.said
    assert {b"200", b"400"} <= set(statuses)
