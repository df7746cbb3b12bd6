import json
import os
import signal
import subprocess
import sys

import pytest

from tests.hosts.events import send
from tests.support.servers import ServerLog, entry

LS = json.dumps({"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "ls"}})


def verdict(project, tool, given, **fields):
    return send(project, "claude", tool, given, **fields).verdict


@pytest.mark.parametrize(
    ("tool", "given", "expected"),
    [
        ("Bash", {"command": "git -C . push", "timeout": 5, "newer_field": [1]}, "deny"),
        ("Bash", {"command": "make && ls"}, "allow"),
        ("Bash", {"command": "make", "dangerouslyDisableSandbox": True}, None),
        ("Bash", {"command": "touch x"}, "ask"),
        ("PowerShell", {"command": "Remove-Item x"}, "ask"),
        ("MultiEdit", {"file_path": "hr/a", "edits": []}, "deny"),
        ("LS", {"path": "hr/2024"}, "deny"),
        ("Task", {"subagent_type": "Plan", "prompt": "x"}, "deny"),
        ("mcp__db__drop", {}, "deny"),
        ("mcp__my_db__list", {}, "allow"),
        ("mcp__other__x", {}, "ask"),
        ("WebSearch", {"query": "x"}, "deny"),
        ("Skill", {"skill": "deploy"}, "ask"),
        ("Skill", {"skill": "lint"}, None),
        ("Novel", {}, "ask"),
        ("ExitPlanMode", {"plan": "x"}, None),
    ],
)
def test_verdicts_assume_no_sandbox(project, tool, given, expected):
    deny = ["Bash(git push *)", "Read(hr/**)", "Agent(Plan)", "mcp__db", "WebSearch"]
    permissions = {"deny": deny, "ask": ["Skill(deploy)"], "allow": ["Bash(make *)", "mcp__my.db"]}
    project.write(".claude/settings.json", {"permissions": permissions, "sandbox": {"enabled": True}})
    project.write(".mcp.json", {"mcpServers": {"my.db": {"command": "never-started"}}})
    assert verdict(project, tool, given) == expected


def test_it_goes_by_the_events_mode_folder_and_agent(project):
    project.permissions(deny=["Read(./sub/key)"])
    project.agent("reader", tools="Read, Bash(git diff *)", mcpServers=[{"own": {"command": "never-started"}}])
    write, cat = ("Write", {"file_path": "a", "content": ""}), ("Bash", {"command": "cat key"})
    modes = ("auto", "acceptEdits", "plan", "dontAsk")
    assert [verdict(project, *write, permission_mode=mode) for mode in modes] == ["ask", "allow", "deny", "deny"]
    assert [verdict(project, *cat, cwd=str(project.root / at)) for at in (".", "sub")] == ["allow", "deny"]
    assert [verdict(project, *cat, agent_type=name) for name in ("reader", "a-plugins")] == ["deny", "allow"]
    assert [verdict(project, f"mcp__{at}__x", {}, agent_type="reader") for at in ("own", "db")] == ["ask", "deny"]


def test_the_hosts_grep_is_told_to_skip_what_is_denied(project):
    for name in ("hr/pay.csv", "src/a.py", "docs/my {key}.pem"):
        project.write(name)
    project.write("capgraph.toml", '[permissions]\ndeny = ["Read(hr/**)", "Read(*.pem)"]')
    wide, narrow = (send(project, "claude", "Grep", {"pattern": "x", "path": at, "glob": "*"}) for at in ("", "src"))
    assert (wide.verdict, narrow.verdict, narrow.input) == ("allow", "allow", {})
    first, *skipped = wide.input["glob"].split()
    assert first == "*" and "!**/docs/my??key?.pem" in skipped and any("!**/hr" in glob for glob in skipped)


def test_the_entry_does_not_get_in_the_way_when_capgraph_is_the_host(project):
    hook = {"type": "command", "command": "capgraph hook --deny 'Bash(touch b)'"}
    project.write(".claude/settings.json", {"hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    assert [project.cli("call", "Bash", f"touch {name}", "--allow", "Bash").returncode for name in "ab"] == [0, 1]


def test_the_project_is_the_hosts_and_nothing_is_started(project, tmp_path):
    log, ran = ServerLog(tmp_path / "log"), tmp_path / "ran"
    hooks = {"PreToolUse": [{"hooks": [{"type": "command", "command": f"touch {ran}"}]}]}
    project.write(".claude/settings.json", {"permissions": {"deny": ["mcp__db__drop"]}, "hooks": hooks})
    project.write(".mcp.json", {"mcpServers": {"db": entry(log=log)}})
    project.write("vendor/capgraph.toml")
    event = {"tool_name": "mcp__db__drop", "tool_input": {}, "cwd": str(project.root / "vendor")}
    done = subprocess.run(
        [sys.executable, "-m", "capgraph", "--trust", "hook"],
        input=json.dumps(event).encode(),
        capture_output=True,
        env=os.environ | {"CLAUDE_PROJECT_DIR": str(project.root)},
        check=True,
    )
    answer = json.loads(done.stdout)["hookSpecificOutput"]
    assert (answer["hookEventName"], answer["permissionDecision"]) == ("PreToolUse", "deny")
    assert ".claude/settings.json:4" in answer["permissionDecisionReason"]
    assert not ran.exists() and log.starts == 0


@pytest.mark.parametrize(
    "stdin",
    ["", '{"tool_name": "Bash"}', '{"tool_name": "Bash", "tool_input": {}}', LS.replace("PreToolUse", "BeforeTool")],
)
def test_a_bad_event_blocks(project, stdin):
    done = project.cli("hook", stdin=stdin)
    assert (done.returncode, done.stdout) == (2, "") and done.stderr


def test_bad_usage_and_a_broken_configuration_block(project):
    assert project.cli("hook", "--nonsense", stdin=LS).returncode == 2
    unknown = subprocess.run([sys.executable, "-m", "capgraph", "hook", "--host", "x"], input=b"", capture_output=True)
    assert unknown.returncode == 2 and b"codex" in unknown.stderr
    project.write("capgraph.toml", "[permissions")
    assert project.cli("hook", stdin=LS).returncode == 2


def test_a_broken_installation_blocks(project):
    project.write("broken/click.py", "raise RuntimeError('half installed')")
    done = project.cli("hook", stdin=LS, env=os.environ | {"PYTHONPATH": str(project.root / "broken")})
    assert done.returncode == 2 and "half installed" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_blocks(project, number):
    with subprocess.Popen(project.command("hook"), stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b" " * (1 << 21))  # more than a pipe holds, so it is reading by now
        process.stdin.flush()
        process.send_signal(number)
        assert b"interrupted" in process.communicate(timeout=30)[1] and process.returncode == 2


@pytest.mark.parametrize("arguments", [("hook",), ("check", "Bash", "ls")])
def test_nothing_slow_is_imported(project, arguments):
    project.agent("a", tools="Read")
    event = LS.replace('"ls"', '"ls", "timeout": 5, "run_in_background": false')
    done = project.cli(*arguments, stdin=event, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "capgraph.policy.decide" in imported
    assert not imported & {"asyncio", "rich", "yaml", "jsonschema_rs", "httpx2", "mcp"}


@pytest.mark.parametrize("call", [("Bash", "ls"), ("Bash", "make"), ("Read", ".env"), ("Bash", "{a: 1}"), ("Bsh", "")])
def test_a_plain_check_does_without_click_and_answers_the_same(project, call):
    def check(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "capgraph", "-C", project.root, "check", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        said = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
        return "click.core" in done.stderr, (done.returncode, done.stdout, said)

    plain, parsed = check(*call), check("--", *call)
    assert (plain[0], parsed[0]) == (False, True)
    assert plain[1] == parsed[1]


def test_a_guard_that_only_claude_code_can_run_makes_other_hosts_ask(project):
    project.write(".claude/settings.json", {"hooks": {"PreToolUse": [{"hooks": [{"type": "prompt", "prompt": "?"}]}]}})
    assert verdict(project, "Bash", {"command": "ls"}) != "ask"
    assert "cannot run" in send(project, "codex", "Bash", {"command": "ls"}).reason


@pytest.mark.parametrize("arguments", [["hook"], ["hook", "--host", "claude"]])
def test_the_installed_hook_loads_only_what_judges(project, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "capgraph", *arguments]
    done = subprocess.run(command, input=LS, cwd=project.root, capture_output=True, text=True)
    assert json.loads(done.stdout)["hookSpecificOutput"]["permissionDecision"] == "allow"
    loaded = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "capgraph.policy.decide" in loaded
    assert not loaded & {"click", "inspect", "subprocess", "socket", "tomlkit", "capgraph.agents.runtime"}
