"""Servers as a user meets them: in a project's files, through the real command."""

import pytest

from tests.support.components import need
from tests.support.servers import ServerLog, definition, entry


@pytest.mark.spec("R03", "R05", "R13")
def test_show_lists_the_tools_of_sound_servers_and_the_faults_of_others(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    servers = {"good": entry(log=log, child=True, junk="banner "), "bad": entry(exit=1, stderr="set CAL_TOKEN")}
    project.write(".mcp.json", {"mcpServers": servers})
    shown = project.json("show")
    assert [tool["name"] for tool in shown["tools"] if tool["origin"] == "mcp"] == ["mcp__good__echo"]
    assert {server["name"]: server["status"] for server in shown["servers"]} == {"good": "connected", "bad": "failed"}
    assert "set CAL_TOKEN" in " ".join(project.cli("explain", "mcp__bad__echo").stdout.split())
    assert not log.alive


def test_a_call_is_validated_against_the_schema_that_the_server_gave(project):
    either = {"anyOf": [{"required": ["id"]}, {"required": ["slug"]}]}
    project.write(".mcp.json", {"mcpServers": {"s": entry([definition("find", schema=either)])}})
    project.permissions(allow=["mcp__s"])
    assert project.json("call", "mcp__s__find", "{}")["is_error"]
    assert not project.json("call", "mcp__s__find", '{"id": 1}')["is_error"]


def test_a_sandboxed_server_writes_only_where_the_sandbox_lets_it(project, tmp_path):
    need("bwrap")
    server = entry(["write"])
    project.write(
        "capgraph.toml",
        f"""
        [permissions]
        allow = ["mcp__s"]
        [sandbox]
        enabled = true
        [mcp.s]
        command = {server["command"]!r}
        args = {server["args"]!r}
        sandbox = true
        """,
    )
    for path in (project.root / "inside", tmp_path / "outside"):
        project.cli("call", "mcp__s__write", f'{{"path": "{path}"}}')
    assert ((project.root / "inside").exists(), (tmp_path / "outside").exists()) == (True, False)
