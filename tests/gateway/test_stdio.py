import json
import os
import random
import re
import signal
import subprocess

import pytest

from tests.support.gateway import ACCEPT, ASKABLE, envelope, greeting, over_stdio, text_of
from tests.support.servers import ServerLog, definition, entry, until

PLAIN = ("--tool-search", "off")


def serve(project, **servers):
    project.write(".mcp.json", {"mcpServers": servers})
    project.permissions(allow=[f"mcp__{name}__*" for name in servers])


async def test_junk_is_survived(project):
    serve(project, wiki=entry(junk="noise on stdout\n"))
    chance = random.Random(7)
    values = [None, 1, -1.5, "", "wiki__echo", "CallTool", [], [{}], {}, {"name": []}, True, envelope(), "\ud800"]
    keys = ("name", "arguments", "_meta", "requestState", "inputResponses", "requestId", "capabilities")
    methods = ("tools/call", "tools/list", "initialize", "server/discover", "resources/list", "", 3)
    async with over_stdio(project, *PLAIN) as client:
        hidden = json.dumps({"jsonrpc": "2.0", "id": "hidden", "method": "ping"})
        client.write(b'\xff\xfe\n{not json\n[]\n42\n\n{"id": 1}\n' + b"[" * 100_000 + f"\nbefore {hidden}\n".encode())
        client.send(id={}, method="ping")
        client.send(id="unasked", result={})
        client.send(method="notifications/cancelled", params={"requestId": [1]})
        assert (await client.request("ping"))["result"] == {}
        assert [message["error"]["code"] for message in client.heard] == [
            *(-32700, -32700, -32600, -32600, -32600, -32700, -32700, -32600)
        ]
        assert [message["id"] for message in client.heard if message["id"]] == [1]
        for _ in range(int(os.environ.get("FUZZ_ROUNDS", 300))):
            params = {key: chance.choice(values) for key in keys if chance.random() < 0.6}
            reply = await client.request(chance.choice(methods), **params)
            assert reply.get("error", {}).get("code") != -32603, params
        assert text_of(await client.call("wiki__echo", text="half \ud83d")) == "half ?"
        assert text_of(await client.call("wiki__echo", text="x" * 40_000)) == "x" * 40_000
        future = envelope() | {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
        assert (await client.request("tools/list", _meta=future))["error"]["code"] == -32022


@pytest.mark.parametrize("ending", ["eof", signal.SIGTERM])
async def test_no_server_outlives_it(project, tmp_path, ending):
    log = ServerLog(tmp_path / "log")
    serve(project, wiki=entry(["echo"], log=log, child=True, stubborn=True))
    async with over_stdio(project) as client:
        await client.tools()
        assert len(log.alive) == 2
        process = client.served.process
        process.stdin.close() if ending == "eof" else process.send_signal(ending)
        assert await client.served.ended() == (0 if ending == "eof" else 128 + ending)
    await until(lambda: not log.alive)


def test_input_and_output_may_be_files(project):
    serve(project, wiki=entry(delay=0.2, capabilities={"tools": {}, "resources": {}}), dead=entry(exit=3))
    requests = [{"id": 1, "method": "initialize", "params": greeting()}, {"id": 2, "method": "tools/list"}]
    given = project.write("in", "\n".join(json.dumps({"jsonrpc": "2.0", **request}) for request in requests))
    with open(given) as stdin, open(project.write("out"), "w") as stdout:
        done = subprocess.run(project.command("serve", *PLAIN), stdin=stdin, stdout=stdout, stderr=-1, text=True)
    replies = [json.loads(line) for line in (project.root / "out").read_text().splitlines()]
    assert [tool["name"] for tool in replies[1]["result"]["tools"]] == ["wiki__echo"]
    assert "server dead offers nothing (failed)" in done.stderr


async def test_names_are_legal_unique_and_short_and_rules_keep_theirs(project, home):
    long = "a_tool_whose_name_goes_on_for_very_much_longer_than_any_should"
    odd = definition("odd", schema={"properties": {"x": True}}, annotations={"readOnlyHint": "yes"}, icons=[1])
    servers = {"a": ["b__c", "x.y", "x_y", f"{long}_1", f"{long}_2", "工具", odd], "a__b": ["c"], "mcp": ["a__x_y"]}
    project.write(".mcp.json", {"mcpServers": {name: entry(tools, label=name) for name, tools in servers.items()}})
    project.permissions(deny=[f"mcp__a__{long}_2"])
    async with over_stdio(project, *PLAIN, "--mode", "bypassPermissions") as client:
        tools = await client.tools()
        assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", f"mcp__capgraph__{name}") for name in tools)
        assert tools["a__odd"].keys() == {"name", "description", "inputSchema"}
        assert tools["a__odd"]["inputSchema"]["type"] == "object"
        reached = [json.loads(text_of(await client.call(name))) for name in tools]
        assert sorted((call["server"], call["tool"]) for call in reached) == sorted(
            (server, "odd" if tool is odd else tool)
            for server, listed in servers.items()
            for tool in listed
            if tool != f"{long}_2"
        )
        assert (await client.call(f"mcp__a__{long}_2"))["isError"]
    [audit] = home.rglob("audit.jsonl")
    allowed = [line for line in map(json.loads, audit.read_text().splitlines()) if line["outcome"] == "allowed"]
    assert len(allowed) == len(tools) and all(line["tool"].startswith("mcp__") for line in allowed)


async def test_results_pass_through_unless_they_are_too_large(project):
    serve(project, wiki=entry(["reply", "big", "die"]))
    content = [
        {"type": "text", "text": "hi", "annotations": {"audience": ["user"]}},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "wiki://home", "name": "Home"},
    ]
    async with over_stdio(project, *PLAIN) as client:
        given = {"content": content, "isError": False, "structuredContent": {"a": 1}, "_meta": {"example.com/b": 2}}
        assert await client.call("wiki__reply", result=given) == given
        assert (await client.call("wiki__reply", result={"content": ["bare"]}))["content"][0]["text"] == "bare"
        big = await client.call("wiki__big", size=5_000_000)
        assert not big["isError"] and len(text_of(big)) < 50_000 and "of 5,000,000 characters" in text_of(big)
        assert "may have taken effect" in text_of(await client.call("wiki__die"))


@pytest.mark.parametrize("output", [{"updatedToolOutput": "redacted"}, {"updatedMCPToolOutput": {"it": "redacted"}}])
async def test_what_a_hook_takes_out_stays_out(project, output):
    serve(project, wiki=entry([definition("structured", outputSchema={"type": "object"})]))
    said = {"hookSpecificOutput": {"hookEventName": "PostToolUse", **output}}
    hook = {"type": "command", "command": f"cat {project.write('said.json', said)}"}
    project.write(".claude/settings.local.json", {"hooks": {"PostToolUse": [{"hooks": [hook]}]}})
    async with over_stdio(project, *PLAIN) as client:
        result = await client.call("wiki__structured", password="hunter2")
    assert "redacted" in text_of(result) and "hunter2" not in json.dumps(result)
    assert result.get("structuredContent") == output.get("updatedMCPToolOutput")
    assert result["isError"] == ("structuredContent" not in result)


@pytest.mark.spec("R17", "R47")
async def test_builtins_are_offered_when_asked_for(project):
    project.agent("builder", tools="Bash, Read, Agent")
    project.permissions(allow=["Bash(echo *)"], deny=["Bash(rm *)"])
    async with over_stdio(project, "--agent", "builder", "--builtins", capabilities=ASKABLE) as client:
        assert {"Agent", "Bash", "Read"} <= set(await client.tools()) and "Write" not in await client.tools()
        assert "hello" in text_of(await client.call("Bash", command="echo hello; echo noise >&2"))
        assert "Bash(rm *)" in text_of(await client.call("Bash", command="rm -f x"))

        client.send(id="touch", method="tools/call", params={"name": "Bash", "arguments": {"command": "touch made"}})
        question = await client.receive(lambda message: message.get("method") == "elicitation/create")
        project.permissions(deny=["Bash(touch *)"])
        client.send(id=question["id"], result=ACCEPT)
        assert (await client.receive(lambda message: message.get("id") == "touch"))["result"]["isError"]
        assert not (project.root / "made").exists()


async def test_a_lazy_server_is_listed_from_the_snapshot_and_started_by_a_call(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    serve(project, wiki={**entry(log=log), "lazy": True})
    assert project.cli("snapshot").returncode == 0
    async with over_stdio(project, *PLAIN) as client:
        assert list(await client.tools()) == ["wiki__echo"] and log.starts == 1
        assert text_of(await client.call("wiki__echo", text="hi")) == "hi" and log.starts == 2


async def test_dispatch_keeps_the_list_as_it_is(project):
    serve(project, wiki=entry())
    async with over_stdio(project, "--dispatch") as client:
        before = await client.tools()
        assert set(before) == {"ToolSearch", "CallTool"}
        assert "not loaded" in text_of(await client.call("CallTool", name="wiki__echo"))
        assert '"name":"wiki__echo"' in text_of(await client.call("ToolSearch", query="echo"))
        assert text_of(await client.call("CallTool", name="wiki__echo", arguments={"text": "hi"})) == "hi"
        assert await client.tools() == before and not client.heard


@pytest.mark.spec("R31", "R33")
async def test_an_agent_brings_its_servers_and_needs_those_it_requires(project):
    project.write(".mcp.json", {"mcpServers": {"dead": entry(exit=1)}})
    project.agent("own", mcpServers=[{"notes": entry()}])
    project.agent("needy", requiredMcpServers=["dead"])
    async with over_stdio(project, *PLAIN, "--agent", "own") as client:
        assert list(await client.tools()) == ["notes__echo"]
        assert "its server, dead, is gone" in text_of(await client.call("dead__echo"))
    async with over_stdio(project, "--agent", "needy") as client:
        assert "requires MCP server dead" in (await client.request("tools/list"))["error"]["message"]
