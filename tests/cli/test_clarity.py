"""The command line takes the names that people write, and says no more than bears on what they asked."""

import json

from tests.support.servers import command, entry


def test_check_is_silent_about_other_agents_and_servers(project):
    project.agent("odd", tool="Read", colour="red")
    project.write(".claude/agents/notes.md", "Not an agent.")
    project.write(".mcp.json", {"mcpServers": {"broken": {"url": "nowhere"}}})
    project.write(".claude/settings.json", {"future": 1})
    assert project.cli("check", "Read", "a").stderr == ""
    [own] = project.cli("check", "Read", "a", "--agent", "odd").stderr.splitlines()
    assert "`tool` is read as `tools`" in own
    assert len(project.json("show")["diagnostics"]) == 5
    project.permissions(allow=["Bash(ls"])
    warning, trust = project.cli("check", "Read", "a", trust=False).stderr.splitlines()
    assert "no closing parenthesis" in warning and "waiting for trust" in trust


def test_a_tool_is_reached_by_its_servers_spelling_and_allowed_by_the_one_shown(project):
    project.write(".mcp.json", {"mcpServers": {"my.db": entry(["查询", "删除"])}})
    project.permissions(allow=["mcp__my_db__*"])
    for raw in ("查询", "删除"):
        assert json.loads(project.cli("call", f"mcp__my.db__{raw}", "{}").stdout)["tool"] == raw


def test_disabled_tools_hold_in_any_spelling_and_a_dying_server_shows_no_password(project):
    program, *arguments = command(exit=1, stderr="cannot reach postgres://me:hunter22@db/main")
    servers = {
        "db": entry(["drop_a", "purge", "erase"]) | {"disabled_tools": ["drop_*", "mcp__db__purge", "earse"]},
        "dead": {"command": program, "args": arguments},
    }
    project.write(".mcp.json", {"mcpServers": servers})
    shown = project.json("show")
    states = {tool["name"]: tool["state"] for tool in shown["tools"] if tool["server"]}
    assert states == {"mcp__db__drop_a": "removed", "mcp__db__purge": "removed", "mcp__db__erase": "deferred"}
    assert [found["remedy"] for found in shown["diagnostics"]] == ["did you mean erase?"]
    assert "postgres://me:***@db" in shown["servers"][1]["detail"]


def test_call_says_that_it_stops_a_background_command(project):
    done = project.cli("call", "Bash", '{"command": "sleep 60", "run_in_background": true}', "--allow", "Bash")
    assert "is stopped" in done.stderr
