"""The official conformance suite and the MCP Inspector, against the gateway."""

import asyncio
import json
import re
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.support.components import need
from tests.support.gateway import over_http, text_of
from tests.support.servers import entry

pytestmark = pytest.mark.slow

SERVER = str(Path(__file__).with_name("conformance_server.py"))
PASSING = {
    *("server-initialize", "ping", "tools-list", "json-schema-2020-12"),
    *(f"tools-call-{kind}" for kind in ("simple-text", "image", "audio", "embedded-resource", "mixed-content")),
    *("tools-call-error", "tools-call-with-progress", "tools-call-elicitation"),
    *("elicitation-sep1034-defaults", "elicitation-sep1330-enums"),
    *("server-sse-multiple-streams", "dns-rebinding-protection"),
    *(
        f"resources-{kind}"
        for kind in ("list", "read-text", "read-binary", "templates-read", "subscribe", "unsubscribe")
    ),
    *(f"prompts-get-{kind}" for kind in ("simple", "with-args", "embedded-resource", "with-image")),
    *("prompts-list", "completion-complete"),
}


async def output_of(*command, cwd):
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=PIPE, cwd=cwd)
    return (await process.communicate())[0].decode()


async def test_conformance(project, tmp_path):
    suite = need("conformance")
    project.write(".mcp.json", {"mcpServers": {"suite": {"command": sys.executable, "args": [SERVER]}}})
    project.permissions(allow=["mcp__suite", "Resource(suite:*)", "Prompt(suite:*)"])
    project.write("capgraph.toml", '[gateway]\nunprefixed = "suite"\n')
    async with over_http(project, "--tool-search", "off") as served:
        said = await output_of(suite, "server", "--url", served.url, "--suite", "all", "-o", "results", cwd=tmp_path)
    checks = {
        re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", found.parent.name)[1]: json.loads(found.read_text())
        for found in tmp_path.glob("results/*/checks.json")
    }
    assert checks.keys() >= PASSING, said
    statuses = {name: {check["status"] for check in checks[name]} - {"INFO"} for name in PASSING}
    assert statuses == {name: {"SUCCESS"} for name in PASSING}


async def test_inspector(project, tmp_path):
    inspector = need("mcp-inspector")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "purge"])}})
    project.permissions(allow=["mcp__wiki"], deny=["mcp__wiki__purge"])
    program, *arguments = project.command("serve", "--tool-search", "off")
    host = project.write("host.json", {"mcpServers": {"gateway": {"command": program, "args": arguments}}})

    on_stdio = (inspector, "--cli", "--config", host, "--server", "gateway")
    listed = json.loads(await output_of(*on_stdio, "--method", "tools/list", cwd=tmp_path))
    assert [tool["name"] for tool in listed["tools"]] == ["wiki__echo"]

    async with over_http(project, "--tool-search", "off") as served:
        call = ("--method", "tools/call", "--tool-name", "wiki__echo", "--tool-arg", "text=hello")
        result = await output_of(inspector, "--cli", served.url, "--transport", "http", *call, cwd=tmp_path)
    assert text_of(json.loads(result)) == "hello"
