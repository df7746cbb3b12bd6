"""The official SDK's client, on both generations and both transports."""

import asyncio
import json
import os
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp_types import ElicitResult

from tests.support.gateway import LEGACY, MODERN, over_http, text_of
from tests.support.servers import ServerLog, definition, entry, until

OUTPUT = {"type": "object", "properties": {"n": {"type": "integer"}, "pad": {"type": "string"}}, "required": ["n"]}
INPUT = {"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
TOOLS = [
    *("echo", "image", "progress", "elicit", "hang", "publish", "purge"),
    definition("structured", schema=INPUT, outputSchema=OUTPUT, annotations={"readOnlyHint": True}, title="Shape"),
]
ALLOWED = [f"mcp__*__{name}" for name in ("echo", "image", "progress", "elicit", "hang", "structured")]


@pytest.fixture
def log(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    servers = {"wiki": entry(TOOLS, log=log), "new": entry(["elicit"], protocol="modern")}
    project.write(".mcp.json", {"mcpServers": servers})
    allow = [rule.replace("*", server) for rule in ALLOWED for server in servers]
    project.permissions(allow=allow, deny=["mcp__wiki__purge"])
    return log


@asynccontextmanager
async def connected(project, transport, version, *options, **callbacks):
    async with AsyncExitStack() as stack:
        program, *arguments = project.command("serve", *options)
        target = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
        if transport == "http":
            target = (await stack.enter_async_context(over_http(project, *options))).url
        client = Client(target, mode="auto" if version == MODERN else "legacy", **callbacks)
        await stack.enter_async_context(client)
        assert client.protocol_version == version
        yield client


async def listed(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools}


everywhere = pytest.mark.parametrize(
    ("transport", "version"), [(transport, version) for transport in ("stdio", "http") for version in (LEGACY, MODERN)]
)


@everywhere
async def test_as_a_filtering_proxy(project, log, transport, version):
    questions, answers, steps = [], [], []

    async def elicit(context, params):
        questions.append(params.message)
        return answers.pop()

    async def progress(done, total, message):
        steps.append((done, total, message))

    async with connected(project, transport, version, "--tool-search", "off", elicitation_callback=elicit) as client:
        tools = await listed(client)
        names = ("echo", "image", "progress", "elicit", "hang", "publish", "structured")
        assert set(tools) == {"new__elicit", *(f"wiki__{name}" for name in names)}
        shape = tools["wiki__structured"]
        assert (shape.input_schema, shape.output_schema, shape.title) == (INPUT, OUTPUT, "Shape")
        assert shape.annotations.read_only_hint is True

        assert text_of(await client.call_tool("wiki__echo", {"text": "héllo"})) == "héllo"
        assert (await client.call_tool("wiki__image")).content[0].mime_type == "image/png"
        assert (await client.call_tool("wiki__structured", {"n": 1})).structured_content == {"n": 1}
        await client.call_tool("wiki__progress", progress_callback=progress)
        await until(lambda: len(steps) == 3)
        assert steps == [(step, 3, f"step {step}") for step in (1, 2, 3)]

        large = await client.call_tool("wiki__structured", {"n": 1, "pad": "x" * 100_000})
        assert not large.is_error and len(large.structured_content["pad"]) == 100_000
        assert len(text_of(large)) < 50_000 and "smaller part" in text_of(large)
        huge = await client.call_tool("wiki__structured", {"n": 1, "pad": "x" * 2_000_000})
        assert huge.is_error and huge.structured_content is None and "The tool did run" in text_of(huge)

        for server in ("wiki", "new"):
            answers.append(ElicitResult(action="accept", content={"name": "Ada"}))
            result = await client.call_tool(f"{server}__elicit")
            assert json.loads(text_of(result))["content"] == {"name": "Ada"}
            assert questions.pop() == "What is your name?"
        assert log.calls.count("elicit") == 1

        answers += [ElicitResult(action="accept", content={"allow": True}), ElicitResult(action="decline")]
        assert (await client.call_tool("wiki__publish", {"page": "Home"})).is_error
        assert "publish" not in log.calls
        assert not (await client.call_tool("wiki__publish", {"page": "Home"})).is_error
        assert log.calls.count("publish") == 1
        assert all("mcp__wiki__publish" in question and "Home" in question for question in questions)

        if version == MODERN:
            with pytest.raises(MCPError, match="no tool named wiki__purge"):
                await client.call_tool("wiki__purge")
        else:
            assert "no tool named wiki__purge" in text_of(await client.call_tool("wiki__purge"))

        hanging = asyncio.create_task(client.call_tool("wiki__hang"))
        await until(lambda: "hang" in log.calls)
        hanging.cancel()
        await until(lambda: log.events("cancelled"))
    assert log.starts == 1
    await until(lambda: not log.alive)


@everywhere
@pytest.mark.spec("R14", "R41", "R42")
async def test_deferral(project, log, transport, version):
    changed = asyncio.Event()

    async def handle(message):
        if "list_changed" in getattr(message, "method", ""):
            changed.set()

    async with connected(project, transport, version, message_handler=handle) as client:
        tools = await listed(client)
        assert set(tools) == {"ToolSearch", "CallTool"} and tools["ToolSearch"].annotations.read_only_hint
        announced = tools["ToolSearch"].description
        assert "wiki__echo" in announced and "purge" not in announced and "mcp__" not in announced
        assert "ToolSearch" in client.instructions

        found = text_of(await client.call_tool("ToolSearch", {"query": "select:wiki__echo,wiki__publish,wiki__purge"}))
        assert "wiki__echo" in found and "No tool is named wiki__purge" in found and "mcp__" not in found
        if version == LEGACY:
            await asyncio.wait_for(changed.wait(), 30)
            assert list(await listed(client)) == ["CallTool", "ToolSearch", "wiki__echo", "wiki__publish"]
            assert 'select:wiki__image"' in text_of(await client.call_tool("wiki__image"))
            result = await client.call_tool("wiki__echo", {"text": "hi"})
        else:
            result = await client.call_tool("CallTool", {"name": "wiki__echo", "arguments": {"text": "hi"}})
        assert text_of(result) == "hi"

        refused = await client.call_tool("wiki__publish")
        assert refused.is_error and "allowing: mcp__wiki__publish" in text_of(refused)
        assert log.calls == ["echo"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_subscriber_hears_of_changes(project, log, transport):
    async with connected(project, transport, MODERN) as client, client.listen(tools_list_changed=True) as changes:
        assert "wiki__echo" not in await listed(client)
        if transport == "stdio":
            await client.call_tool("ToolSearch", {"query": "select:wiki__echo"})
            await asyncio.wait_for(anext(changes), 30)
            assert "wiki__echo" in await listed(client)
        project.permissions(deny=["mcp__wiki__echo"])
        await asyncio.wait_for(anext(changes), 30)
        assert "wiki__echo" not in str(await listed(client))
