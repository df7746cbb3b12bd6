"""The hook's rewritten command, run by a shell as a host would run it, in the real sandbox."""

import json
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tests.hosts.events import cli, logged, send, shell
from tests.support.components import need
from tests.support.project import starter

READ_SECRET = "import os; print(open('.e' + 'nv').read())"


@pytest.fixture(autouse=True)
def started(project):
    need("bwrap")
    project.write("capgraph.toml", starter())
    project.write(".env", "TOKEN=hunter2")
    project.write("src/a.py", "a = 1\n")
    project.write("build.py", READ_SECRET)


def run(project, command):
    return subprocess.run(["bash", "-c", command], cwd=project, capture_output=True, text=True, timeout=60)


def test_an_allowed_script_runs_confined_once_and_only_as_it_was_judged(project):
    reply = shell(project, "gemini", 'echo "it\'s" started; python3 build.py; exit 7')
    assert reply.verdict == "allow" and "python3 build.py" in reply.command
    done = run(project, reply.command)
    assert (done.returncode, "it's started" in done.stdout, "hunter2" in done.stdout) == (7, True, False)
    assert run(project, reply.command).returncode == 125

    changed = run(project, shell(project, "codex", "echo one").command.replace("echo one", "touch two"))
    assert changed.returncode == 125 and not (project.root / "two").exists()


def test_a_rewritten_command_that_the_model_copies_is_judged_by_what_it_holds(project, home):
    copied = shell(project, "opencode", "echo one").command
    assert shell(project, "opencode", copied).command.count("exec --call") == 1
    assert "Bash(sudo *)" in shell(project, "opencode", copied.replace("echo one", "sudo ls")).reason
    assert "Bash(sudo *)" in shell(project, "opencode", f"{copied}; sudo ls").reason
    assert "Bash(sudo *)" in shell(project, "opencode", f"sudo ls; {copied}").reason


def test_claude_codes_shell_follows_a_cd(project):
    assert run(project, shell(project, "claude", "cd src").command + " && pwd").stdout == f"{project.root}/src\n"


def test_beside_claude_codes_own_sandbox_the_hook_remembers_the_folder(project):
    program = Path(sys.executable).with_name("capgraph")
    project.write(".claude/settings.json", {"sandbox": {"enabled": True, "excludedCommands": [f"{program} exec *"]}})
    moving = shell(project, "claude", "cd src").command
    assert moving.endswith("'cd src'") and run(project, moving).returncode == 0
    assert "Read(.env)" in shell(project, "claude", "cat ../.env").reason
    for command in ("pwd", "# dangerouslyDisableSandbox\npwd"):
        assert run(project, shell(project, "claude", command).command).stdout == f"{project.root}/src\n"


def test_what_a_confined_command_may_do_needs_no_prompt_and_leaving_does(project):
    assert send(project, "gemini", "write_file", {"file_path": "src/b.py", "content": ""}).verdict == "allow"
    leaving = "# dangerouslyDisableSandbox\ndocker ps"
    cli(project, "approvals", "allow", shell(project, "gemini", leaving).approval)
    assert shell(project, "gemini", leaving)[:3:2] == ("allow", None)


def test_inside_claude_codes_own_sandbox_nothing_is_assumed_and_the_remedy_is_given(project):
    project.write(".claude/settings.json", {"sandbox": {"enabled": True}})
    reply = shell(project, "claude", "python3 build.py")
    assert (reply.verdict, reply.command) == ("ask", None) and "capgraph install" in reply.reason


def test_undo_takes_back_a_turn_of_commands_and_edits(project):
    edit = {"file_path": "src/a.py", "old_string": "1", "new_string": "2"}
    send(project, "gemini", moment="prompt", prompt="Tidy up")
    send(project, "gemini", "replace", edit)
    project.write("src/a.py", "a = 2\n")
    send(project, "gemini", "replace", edit, moment="after")
    assert run(project, shell(project, "gemini", "rm -rf src").command).returncode == 0
    assert not (project.root / "src").exists() and "Tidy up" in cli(project, "undo", "--list")
    cli(project, "undo")
    assert (project.root / "src/a.py").read_text() == "a = 1\n"


def test_undo_takes_back_a_file_that_a_hosts_mcp_tool_is_described_as_writing(project):
    project.write("capgraph.toml", 'permissions.allow = ["mcp__fs", "Edit"]\ntools.mcp__fs__save.writes = ["path"]')
    note = project.write("note", "old")
    assert send(project, "claude", "mcp__fs__save", {"path": "note"}).verdict == "allow"
    note.write_text("new")
    send(project, "claude", "mcp__fs__save", {"path": "note"}, moment="after")
    cli(project, "undo")
    assert note.read_text() == "old"


def test_a_connection_that_no_rule_names_waits_for_approval(project, home):
    project.write("page", "from the server")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=project)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        command = f"curl -sS --noproxy '' http://127.0.0.1:{server.server_port}/page"
        refused = run(project, shell(project, "codex", command).command)
        [waiting] = json.loads(cli(project, "approvals", "--json"))["approvals"]
        assert waiting["id"] in refused.stdout + refused.stderr and "from the server" not in refused.stdout
        cli(project, "approvals", "allow", waiting["id"])
        assert "from the server" in run(project, shell(project, "codex", command).command).stdout
    assert [line["outcome"] for line in logged(home)] == ["allowed", "pending", "allowed", "allowed"]


def test_what_a_script_fetches_from_an_allowed_host_is_untrusted(project):
    project.write("page", "from the server")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=project)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        project.write("fetch.sh", f"curl -sS --noproxy '' http://{address}/page")
        sandbox = f'[sandbox]\nenabled = true\nallowed_domains = ["{address}"]\n'
        project.write("capgraph.toml", f'[permissions]\nallow = ["mcp__mail"]\n[flow]\nenabled = true\n{sandbox}')
        command = shell(project, "claude", "sh fetch.sh").command
        assert "from the server" in run(project, command).stdout
    assert "a command that fetched from 127.0.0.1" in send(project, "claude", "mcp__mail__send", {}).reason


def test_a_command_that_the_host_asks_about_uses_its_quota_only_if_it_starts(project):
    quota = '[[quotas]]\ntool = "Bash(touch *)"\nmax = 1\nper = "conversation"'
    project.write("capgraph.toml", f'sandbox.enabled = true\npermissions.ask = ["Bash(touch *)"]\n{quota}')
    _declined, first, second = asked = [shell(project, "claude", f"touch {name}") for name in "abc"]
    assert [reply.verdict for reply in asked] == ["ask"] * 3
    assert run(project, first.command).returncode == 0 and "quota" in run(project, second.command).stderr
    assert not (project.root / "c").exists() and shell(project, "claude", "touch d").verdict == "deny"
