"""The SDK's own servers, over each transport that is not stdio, and HTTP that goes wrong."""

import asyncio
import socket
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Context
from mcp_types import ListToolsResult
from pydantic import Field

from capgraph.core.ports import ToolError
from capgraph.core.settings import ServerConfig
from tests.support.http_servers import GuardedServer, serving
from tests.support.pools import call, context, names, running, status
from tests.support.servers import until


def calculator(events):
    server = MCPServer("calculator", log_level="CRITICAL")

    @server.tool()
    async def add(a: Annotated[int, Field(json_schema_extra={"x-mcp-header": "First"})], b: int, ctx: Context) -> int:
        events.append(ctx.protocol_version)
        await ctx.report_progress(1, 2, "half")
        return a + b

    @server.tool()
    async def block() -> None:
        events.append("blocked")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("released")

    @server.tool()
    async def grow(ctx: Context) -> None:
        server.add_tool(lambda size: "x" * int(size), name="big")
        await ctx.notify_tools_changed()
        await ctx.session.send_tool_list_changed()

    return server


@asynccontextmanager
async def offered(server, transport):
    if transport == "in-process":
        yield ServerConfig(name="c", transport=transport, instance=server)
        return
    app, path = (server.sse_app(), "sse") if transport == "sse" else (server.streamable_http_app(), "mcp")
    async with serving(app) as origin:
        yield ServerConfig(name="c", transport=transport, url=f"{origin}/{path}")


@pytest.mark.parametrize(
    ("transport", "version"),
    [("http", "2026-07-28"), ("http", "2025-11-25"), ("sse", "2025-11-25"), ("in-process", "2026-07-28")],
)
async def test_calls_progress_cancellation_and_list_changes(transport, version, monkeypatch):
    monkeypatch.setattr("capgraph.mcp.client.PROBE_SECONDS", 30)  # so that a busy machine cannot change the version
    if version < "2026":
        monkeypatch.setattr("capgraph.mcp.client.MODERN", "a revision that the server lacks")
    events, reports = [], []
    async with offered(calculator(events), transport) as config, running(config) as pool:
        result = await call(pool, "mcp__c__add", context(progress=lambda *report: reports.append(report)), a=1, b=2)
        assert (result.structured, reports, events) == ({"result": 3}, [("half", 1, 2)], [version])
        blocked = asyncio.create_task(call(pool, "mcp__c__block"))
        await until(lambda: "blocked" in events)
        blocked.cancel()
        await until(lambda: "released" in events)
        await call(pool, "mcp__c__grow")
        await until(lambda: "mcp__c__big" in names(pool))
        assert len((await call(pool, "mcp__c__big", size="2000000")).text) == 2_000_000


@pytest.mark.spec("R06")
async def test_an_in_process_server_may_go_without_a_prefix():
    async with running(ServerConfig(name="c", transport="in-process", instance=calculator([]), prefix=False)) as pool:
        info = pool.tool("add").info
        assert (info.origin, info.server) == ("mcp", "c")
        assert (await call(pool, "add", a=1, b=1)).text == "2"
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.fixture
def server():
    with GuardedServer() as server:
        server.access["written-down"] = "static"
        yield server


def remote(server, name="s", token="written-down", **fields):
    defaults = {"transport": "http", "url": server.url, "headers": {"Authorization": f"Bearer {token}"}}
    return ServerConfig(name=name, **{**defaults, **fields})


@pytest.mark.spec("R13")
async def test_each_way_of_failing_is_named_and_no_secret_with_it(server):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as deaf:
        closed.bind(("127.0.0.1", 0))
        refusing, silent = (f"http://127.0.0.1:{end.getsockname()[1]}/?key=SECRET" for end in (closed, deaf))
        failing = [
            ("could not be reached at 127.0.0.1", {"url": refusing}),
            ("could not be reached at 127.0.0.1", {"url": refusing, "transport": "sse"}),
            ("did not answer within", {"url": silent, "connect_timeout": 0.2}),
            ("did not answer within", {"url": silent, "connect_timeout": 0.2, "transport": "sse"}),
            ("HTTP 405", {"url": f"{server.origin}/elsewhere"}),
            ("HTTP 405", {"transport": "sse"}),
            ("not a valid http", {"url": "nonsense"}),
            ("HTTP 401", {"token": "SECRET"}),
            ("header that HTTP does not allow", {"token": "SECRET\n"}),
            ("helper that failed: oops", {"headers_helper": "echo oops >&2; false"}),
            ("printed no headers", {"headers_helper": "echo SECRET"}),
        ]
        async with running(*(remote(server, str(n), **fields) for n, (_, fields) in enumerate(failing))) as pool:
            for (detail, _), found in zip(failing, pool.catalogue.servers, strict=True):
                assert detail in found.detail
                assert "SECRET" not in found.detail + found.remedy
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_headers_may_come_from_a_helper(server):
    helper = """echo '{"Authorization": "Bearer written-down"}'"""
    async with running(remote(server, headers={}, headers_helper=helper)) as pool:
        assert (await call(pool, "mcp__s__whoami")).text == "static"
        assert pool.tool("mcp__s__broken").info.set_aside


async def test_an_http_error_fails_one_call_and_calls_on_a_lost_session_are_sent_again_once(server):
    async with running(remote(server)) as pool:
        before = pool.catalogue
        server.trouble = 503
        with pytest.raises(ToolError, match="HTTP 503"):
            await call(pool, "mcp__s__whoami")
        server.trouble = None
        server.sessions.clear()
        await asyncio.gather(*(call(pool, "mcp__s__whoami") for _ in range(3)))
        assert (server.calls, pool.catalogue is before) == (["whoami"] * 3, True)


async def test_a_server_that_goes_away_loses_its_tools():
    with GuardedServer() as server:
        server.access["written-down"] = "static"
        async with running(remote(server)) as pool:
            server.__exit__()
            with pytest.raises(ToolError, match="could not be reached"):
                await call(pool, "mcp__s__whoami")
            await until(lambda: status(pool).state == "failed")


async def test_a_response_over_the_limit_is_not_read(server, monkeypatch):
    async with running(remote(server)) as pool:
        monkeypatch.setattr("capgraph.mcp.sdk.MAX_MESSAGE_BYTES", 1_000)
        server.access["written-down"] = "x" * 2_000
        with pytest.raises(ToolError, match="limit of 64 MB"):
            await call(pool, "mcp__s__whoami")


async def test_a_reply_that_is_lost_or_is_not_mcp_is_put_plainly(server):
    head = b"HTTP/1.0 200 OK\r\ncontent-type: %b\r\n\r\n"
    troubles = {
        b"": "hung up before it answered. The call may have taken effect",
        head % b"text/event-stream": "hung up before it answered. The call may have taken effect",
        head % b"application/json" + b"{}": "not valid JSON-RPC. The call may have taken effect",
        head % b"text/html": "answered with text/html, not with MCP",
    }
    async with running(remote(server)) as pool:
        for server.trouble, said in troubles.items():
            with pytest.raises(ToolError, match=said):
                await call(pool, "mcp__s__whoami")


async def test_a_tool_with_an_invalid_header_annotation_is_set_aside():
    async def list_tools(context, params):
        def tool(name, kind):
            schema = {"type": "object", "properties": {"region": {"type": kind, "x-mcp-header": "Region"}}}
            return {"name": name, "inputSchema": schema}

        return ListToolsResult.model_validate({"tools": [tool("good", "string"), tool("bad", "number")]})

    async with offered(Server("s", on_list_tools=list_tools), "http") as config, running(config) as pool:
        assert not pool.tool("mcp__c__good").info.set_aside
        assert "x-mcp-header" in pool.tool("mcp__c__bad").info.set_aside


@pytest.mark.parametrize(("from_project", "key"), [(True, ""), (False, "sk-users-own")])
async def test_a_helper_is_told_its_server_and_a_projects_gets_no_secret(
    server, tmp_path, monkeypatch, from_project, key
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-users-own")
    told = "$CLAUDE_CODE_MCP_SERVER_NAME|$CLAUDE_CODE_MCP_SERVER_URL|$ANTHROPIC_API_KEY"
    helper = f'printf %s "{told}" > "$CLAUDE_PROJECT_DIR/told"; echo {{}}'
    config = remote(server, headers_helper=helper, project=str(tmp_path), from_project=from_project)
    async with running(config):
        assert (tmp_path / "told").read_text() == f"s|{config.url}|{key}"
