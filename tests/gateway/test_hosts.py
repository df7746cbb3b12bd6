"""What hosts do without having read the manual."""

import asyncio
import json

import pytest
from mcp import Client

from tests.support.gateway import ACCEPT, ASKABLE, LEGACY, MODERN, Posting, greeting, over_http, over_stdio, text_of
from tests.support.servers import ServerLog, entry


@pytest.fixture
def log(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    tools = ["echo", "image", "progress", "reply", "publish", "purge"]
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(tools, log=log)}})
    project.permissions(allow=["mcp__wiki", "Bash"], ask=["mcp__wiki__publish"], deny=["mcp__wiki__purge"])
    return log


def calling(name, /, **arguments):
    return {"method": "tools/call", "params": {"name": name, "arguments": arguments}}


def piped(project, requests, *options):
    """A host of 2024 that writes all its requests at once and closes its end. The replies, by id."""
    hello = {"method": "initialize", "params": {**greeting(), "protocolVersion": "2024-11-05"}}
    lines = (json.dumps({"jsonrpc": "2.0", "id": id, **each}) for id, each in {"hello": hello, **requests}.items())
    done = project.cli("serve", *options, stdin="\n".join(lines))
    assert done.returncode == 0
    return {each["id"]: each.get("result", each) for each in map(json.loads, done.stdout.splitlines()) if "id" in each}


def test_an_old_host_that_lists_once_and_never_waits(project, log):
    newer = [
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "wiki://home", "name": "Home"},
    ]
    requests = {
        "ping": {"method": "ping"},
        "list": {"method": "tools/list"},
        "early": calling("wiki__echo"),
        "search": calling("ToolSearch", query="select:wiki__echo,wiki__reply"),
        "direct": calling("wiki__echo", text="direct"),
        "usual": calling("mcp__wiki__echo", text="usual"),
        "dispatched": calling("CallTool", name="mcp__wiki__echo", arguments={"text": "dispatched"}),
        "newer": calling("wiki__reply", result={"content": newer}),
        "denied": calling("mcp__wiki__purge"),
    }
    replies = piped(project, requests)
    assert replies["hello"]["protocolVersion"] == "2024-11-05" and replies["ping"] == {}
    assert {tool["name"] for tool in replies["list"]["tools"]} == {"ToolSearch", "CallTool"}
    assert "select:wiki__echo" in text_of(replies["early"]) and "input_schema" in text_of(replies["search"])
    assert all(text_of(replies[way]) == way for way in ("direct", "usual", "dispatched"))
    assert [block["type"] for block in replies["newer"]["content"]] == ["text", "text"]
    assert "no tool named mcp__wiki__purge" in text_of(replies["denied"]) and "purge" not in log.calls


def test_at_the_end_of_input_every_request_is_answered(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "hang"], delay=0.3)}})
    requests = {"hang": calling("wiki__hang"), "echo": calling("wiki__echo", text="hi")}
    replies = piped(project, requests, "--tool-search", "off", "--allow", "mcp__wiki")
    assert text_of(replies["echo"]) == "hi" and "The input ended" in replies["hang"]["error"]["message"]


@pytest.mark.spec("R46")
def test_built_ins_that_are_called_at_once_keep_their_order(project, log):
    requests = {
        "first": calling("Bash", command="sleep 0.2; mkdir inner; cd inner"),
        "second": calling("Bash", command="pwd"),
    }
    assert text_of(piped(project, requests, "--builtins")["second"]).strip().endswith("/inner")


@pytest.mark.parametrize("version", [LEGACY, MODERN])
async def test_two_clients_without_tokens(project, log, version):
    async with (
        over_http(project) as served,
        Posting(served.url, version=version) as first,
        Posting(served.url, version=version, capabilities=ASKABLE) as second,
    ):

        async def seen_by(client):
            return await client.tools(), (await client.request("tools/call", name="wiki__imagee")) | {"id": 0}

        before = await seen_by(second)
        await first.call("ToolSearch", query="wiki image progress")
        assert not (await first.call("wiki__image"))["isError"]
        assert await seen_by(second) == before

        await second.call("ToolSearch", query="wiki progress")
        calls = (
            client.request("tools/call", name="wiki__progress", arguments={"steps": steps}, _meta={"progressToken": 1})
            for client, steps in ((first, 2), (second, 3))
        )
        assert [text_of(reply["result"]) for reply in await asyncio.gather(*calls)] == ["done", "done"]
        for client, steps in ((first, 2), (second, 3)):
            reports = [each["params"] for each in client.heard if each["method"] == "notifications/progress"]
            assert [report["total"] for report in reports] == [steps] * steps


async def test_clients_without_tokens_never_share_a_working_folder(project, log):
    project.write("inner/file")
    async with (
        over_http(project, "--builtins") as served,
        Client(served.url) as first,
        Client(served.url) as second,
        Posting(served.url) as sessionless,
    ):
        await first.call_tool("Bash", {"command": "cd inner"})
        folders = [text_of(await client.call_tool("Bash", {"command": "pwd"})) for client in (first, second)]
        assert [folder.strip().endswith("/inner") for folder in folders] == [True, False]
        error = (await sessionless.request("tools/list"))["error"]
        assert MODERN not in error["data"]["supported"] and "give it a token" in error["message"]


async def test_only_an_acceptance_lets_a_call_run(project, log):
    answers = [
        {"result": {"action": "decline", "content": {"remember": True}}},
        {"result": {"action": "cancel"}},
        {"result": "accept"},
        {"error": {"code": -32601, "message": "Method not found"}},
        {"result": {"action": "accept", "content": {}}},  # as a client that fills in no form would send
        {"result": {"action": "accept", "content": {"allow": False}}},
        {"result": ACCEPT},
    ]
    async with over_stdio(project, "--tool-search", "off", capabilities=ASKABLE) as client:
        for answer in answers:
            assert not log.calls
            client.send(id="call", **calling("wiki__publish"))
            question = await client.receive(lambda message: message.get("method") == "elicitation/create")
            assert question["params"]["requestedSchema"]["required"] == ["allow"]
            client.send(id=question["id"], **answer)
            await client.receive(lambda message: message.get("id") == "call")
    assert log.calls == ["publish"]


async def test_the_hosts_entry_for_the_gateway_is_also_among_the_gateways_servers(project, log):
    program, *arguments = map(str, project.command("serve"))
    servers = {"capgraph": {"command": program, "args": arguments}, "wiki": entry(log=log)}
    project.write(".mcp.json", {"mcpServers": servers})
    async with over_stdio(project, "--tool-search", "off") as client:
        assert list(await client.tools()) == ["wiki__echo"]
    assert log.starts == 1 and "offers nothing" not in client.served.said


async def test_a_newer_server_sends_an_older_host_to_a_page(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["reply"], protocol="modern")}})
    visit = {"method": "elicitation/create", "params": {"mode": "url", "message": "Pay", "url": "https://wiki.test"}}
    asking = {"resultType": "input_required", "inputRequests": {"visit": visit}}
    options = ("--tool-search", "off", "--allow", "mcp__wiki")
    async with over_stdio(project, *options, capabilities={"elicitation": {"url": {}}}) as client:
        client.send(id="call", **calling("wiki__reply", result=asking))
        question = await client.receive(lambda message: message.get("method") == "elicitation/create")
    assert question["params"]["url"] == "https://wiki.test" and question["params"]["elicitationId"]
