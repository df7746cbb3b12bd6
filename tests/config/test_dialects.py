"""Other products' files, named by option, mean what they mean to those products."""

import pytest

from tests.support.config import load, reported, servers, texts


@pytest.fixture(params=["mcp_files", "settings_files"])
def read(request, project, monkeypatch):
    monkeypatch.setenv("MY", "mine")

    def read(name, content):
        project.write(name, content)
        return load(project, **{request.param: [name]}).require_sound()

    return read


def test_codex(read):
    config = read(
        ".codex/config.toml",
        """
        sandbox_mode = "read-only"
        [mcp_servers.db]
        command = "db"
        args = ["${MY}"]
        env_vars = [{name = "MY"}]
        startup_timeout_ms = 500
        tools.drop.approval_mode = "prompt"
        tools.select.approval_mode = "approve"
        """,
    )
    (server,) = config.servers
    assert (server.held, server.command, server.env, server.connect_timeout) == (
        None,
        ("db", "${MY}"),
        {"MY": "mine"},
        0.5,
    )
    assert (server.enabled_tools, texts(config.policy.ask), config.policy.allow) == (None, ["mcp__db__drop"], ())
    assert [".codex/config.toml:2: `sandbox_mode" in each for each in reported(config, "warning")] == [True]


def test_gemini(read):
    entry = {"command": "db", "args": ["$MY", "${MY}s"], "env": {"A": "$UNSET"}, "timeout": 900}
    listed = {"db": entry, "unlisted": entry, "excluded": {"httpUrl": "https://a.test/sse"}}
    settings = {"mcp": {"allowed": ["db", "excluded"], "excluded": ["excluded"]}, "mcpServers": listed}
    tools = {"exclude": ["mcp_db_drop", "write_file", "save_memory"], "confirmationRequired": ["ShellTool(git push)"]}
    config = read(".gemini/settings.json", settings | {"tools": tools})
    db = servers(config)["db"]
    assert {name: each.held for name, each in servers(config).items()} == {
        "db": None,
        "unlisted": "blocked",
        "excluded": "blocked",
    }
    assert (db.command, db.env, db.call_timeout) == (("db", "mine", "mines"), {"A": ""}, 0.9)
    assert (texts(config.policy.deny), texts(config.policy.ask)) == (["mcp__db__drop", "Write"], ["Bash(git push *)"])
    assert ["save_memory" in each for each in reported(config, "warning")] == [True]


def test_opencode(read, project):
    project.write("key", "from-file\n")
    entry = {"type": "local", "command": ["db", "{env:MY}", "{env:UNSET}", "${MY}"], "environment": {"K": "{file:key}"}}
    permission = {
        "bash": {"*": "ask", "git *": "deny", "git status": "allow", "rm *": "deny", "ls": "deny", "l*": "allow"},
        "read": {"*.env": "deny", "$HOME/keys/*": "deny"},
        "webfetch": "deny",
        "db_*": "deny",
        "db_select": "allow",
        "my_web_post*": "ask",
        "external_directory": "deny",
    }
    mcp = {"db": entry, "my web": {"type": "remote", "url": "https://a.test", "oauth": False}}
    config = read("opencode.json", {"mcp": mcp, "permission": permission, "tools": {"my_web_drop": False}})
    db = servers(config)["db"]
    assert (db.command, db.env, db.enabled_tools) == (("db", "mine", "", "${MY}"), {"K": "from-file"}, ("select",))
    denied = ["Bash(rm *)", "Read(*.env)", "Read(~/keys/**)", "WebFetch", "mcp__my_web__drop"]
    assert (texts(config.policy.deny), texts(config.policy.ask)) == (denied, ["Bash(git *)", "mcp__my_web__post*"])
    warnings = reported(config, "warning")
    assert len(warnings) == 3 and all(any(part in each for each in warnings) for part in ('"*"', "git *", "external_"))


def test_a_projects_entry_cannot_read_a_file(project):
    project.write(".mcp.json", {"mcpServers": {"db": {"command": "db", "args": ["${file:/etc/hostname}"]}}})
    assert servers(load(project))["db"].held == "failed"


def test_the_patterns_that_let_capgraph_out_of_claude_codes_sandbox_do_not_open_ours(project):
    excluded = ["/opt/bin/capgraph exec *", "docker"]
    project.write(".claude/settings.local.json", {"sandbox": {"excludedCommands": excluded}})
    assert texts(load(project).sandbox.excluded_commands) == ["Bash(docker *)"]
