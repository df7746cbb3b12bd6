"""The command line takes the names that people write, and says no more than bears on what they asked."""

import json
import os

import pytest

from tests.support.project import InProcess
from tests.support.servers import command, entry


def test_check_is_silent_about_other_agents_and_servers(project):
    project.agent("odd", tool="Read", colour="red")
    project.write(".claude/agents/notes.md", "Not an agent.")
    project.write(".mcp.json", {"mcpServers": {"broken": {"url": "nowhere"}}})
    project.write(".claude/settings.json", {"future": 1})
    assert project.cli("check", "Read", "a").stderr == ""
    [own] = project.cli("check", "Read", "a", "--agent", "odd").stderr.splitlines()
    assert "`tool` is read as `tools`" in own
    assert len(project.json("show")["diagnostics"]) == len(project.cli("show").stderr.splitlines()) == 5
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


def test_write_takes_no_folder_for_a_file(project):
    assert "names a folder" in project.cli("call", "Write", '{"file_path": "new/", "content": ""}').stdout


def test_call_says_that_it_stops_a_background_command(project):
    done = project.cli("call", "Bash", '{"command": "sleep 60", "run_in_background": true}', "--allow", "Bash")
    assert "is stopped" in done.stderr


def test_tools_named_in_chinese_are_shown_and_suggested_as_their_server_spells_them(project):
    project.write(".mcp.json", {"mcpServers": {"天气": entry(["查询", "警报"]), "down": entry(exit=1)}})
    assert "mcp__天气__查询" in project.cli("show").stdout
    assert "did you mean mcp__天气__警报?" in project.cli("explain", "警报").stdout
    assert project.json("explain", "mcp__down__x")["server"] == "down"
    refused = project.cli("call", "mcp__天气__警报", "{}")
    assert "- mcp__天气__警报: " in refused.stdout and "by allowing: mcp__天气__警报" in refused.stdout
    assert "--allow RULE" in refused.stderr


def test_a_name_that_is_no_tools_is_told_what_it_is(project):
    project.write(".mcp.json", {"mcpServers": {"git": entry(["log"])}})
    advice = {"mcp__git": "git is a server", "Bash(ls *)": "that is a rule", "Task": "did you mean Agent?"}
    done = project.cli(
        "check", "--batch", "-", stdin="\n".join(json.dumps({"tool": name}) for name in ("mcp__git__log", *advice))
    )
    assert all(said in line for said, line in zip(advice.values(), done.stdout.splitlines()[1:], strict=True))


def test_no_input_is_an_empty_object(project):
    schema = {"type": "object", "required": ["title", "body"]}
    project.write(".mcp.json", {"mcpServers": {"hub": entry([{"name": "file", "inputSchema": schema}])}})
    assert project.json("check", "mcp__hub__file")["verdict"] == "ask"
    assert '{"title": ..., "body": ...}' in project.cli("check", "mcp__hub__file", "A bug").stderr


def test_a_full_width_mark_in_a_deny_rule_is_an_error_with_its_remedy(project):
    done = project.cli("check", "Bash", "rm x", "--deny", "Bash(rm：*)", "--deny", "Read（.env）")
    assert done.returncode == 2 and "write Bash(rm:*)" in done.stderr and "write Read(.env)" in done.stderr


def test_json_is_printed_for_an_argument_that_is_not_utf8(project):
    assert "cat" in project.json("check", "Bash", "cat \udcc3\udcd8.txt")["reasons"][0]["action"]


@pytest.mark.parametrize("text", ["{'file_path': '.env'}", "{file_path: .env}", r"{\"file_path\": \".env\"}"])
def test_an_object_that_lost_its_quotes_is_not_judged_as_plain_text(project, text):
    done = InProcess(project.root).cli("check", "Read", text)
    assert done.returncode == 2 and "quoting" in done.stderr


@pytest.mark.parametrize("text", ["{ ls; }", "{ build:all; }", "{ a:b\n}", "{a,b}.txt", "{a:b,c}.txt"])
def test_braces_that_are_the_shells_stay_plain_text(project, text):
    [reason] = InProcess(project.root).json("check", "Read", text)["reasons"]
    assert reason["action"] == f"read {text}"


def test_a_batch_line_whose_input_fits_no_tool_still_gets_its_verdict(project):
    lines = [{"tool": "Bash", "input": given} for given in (None, ["ls"], 5, "ls")]
    done = project.cli("check", "--batch", "-", stdin="\n".join(map(json.dumps, lines)))
    assert [json.loads(line)["verdict"] for line in done.stdout.splitlines()] == ["deny", "deny", "deny", "allow"]
    assert done.returncode == 0


def test_a_misplaced_option_and_a_misspelt_command_get_their_remedy(project):
    assert "--trust goes before the command" in project.cli("init", "--trust").stderr
    assert "Did you mean show?" in project.cli("shwo").stderr
    for unquoted in (("git", "push"), ("ls", "-la")):
        assert "in quotes" in project.cli("check", "Bash", *unquoted).stderr


def test_with_stdout_closed_the_status_still_tells_and_the_hook_blocks(project):
    project.permissions(deny=["Bash(ls)"])
    event = json.dumps({"tool_name": "Bash", "tool_input": {"command": "ls"}})
    closed = {"preexec_fn": lambda: os.close(1)}
    assert project.cli("check", "Bash", "ls", **closed).returncode == 1
    assert project.cli("hook", stdin=event, **closed).returncode == 2
