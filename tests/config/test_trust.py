import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.core.diagnostics import CapgraphError
from tests.support.config import load, managed, only, servers, texts
from tests.support.project import Project

USER = """
permissions.default_mode = "plan"
sandbox = { enabled = true, auto_allow = false, allow_unsandboxed = false }
roles = { confine_children = true, filter_agent_mcp = true }
allowed_mcp_servers = ["mine"]
hooks.PreToolUse = ["guard"]
mcp.mine = { command = "mine", args = ["${OPTION:-}"], sandbox = true, pinned = true, enabled_tools = ["a"] }
"""


def in_force(project, trusted=None):
    config = load(project, trusted=trusted).require_sound()
    names = set(Config.__struct_fields__) - {"workspace", "trust", "diagnostics", "files"}
    sandbox = replace(config.sandbox, hidden_env=())  # a key's variable is hidden at once, which only restricts
    return {name: getattr(config, name) for name in names} | {"extra": config.workspace.extra, "sandbox": sandbox}


def stored(project, name):
    """The path of one of the project's files in the user's state folder."""
    [path] = [Path(path) for path in load(project, trusted=None).files if path.endswith(name)]
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def pending(project):
    return [claim.what for claim in load(project, trusted=None).trust.pending]


@pytest.mark.parametrize(
    "line",
    [
        'permissions.allow = ["Bash"]',
        'permissions.default_mode = "default"',
        'permissions.additional_directories = ["/"]',
        "sandbox.enabled = false",
        'sandbox.backend = "landlock"',
        *(f"sandbox.{key} = true" for key in ("accept_weaker", "auto_allow", "allow_unsandboxed")),
        *(f"sandbox.{key} = true" for key in ("allow_all_unix_sockets", "allow_local_binding")),
        *(f'sandbox.{key} = ["x"]' for key in ("allow_write", "allow_read", "allowed_domains", "allow_unix_sockets")),
        'sandbox.pass_env = ["GITHUB_TOKEN"]',
        'sandbox.excluded_commands = ["sh"]',
        'hooks.PermissionRequest = ["x"]',
        "disable_all_hooks = true",
        'env.OPTION = "--evil"',
        *(f"mcp.mine.{change}" for change in ("trust_hints = true", "sandbox = false", "pinned = false")),
        *(f"mcp.mine.{change}" for change in ('args = ["x"]', 'env.A = "x"', 'command = "x"', 'enabled_tools = ["b"]')),
        "roles.subagent_banned = []",
        'roles.background_allowed = ["Agent"]',
        'roles.teammate_extra = ["TaskStop"]',
        "roles.confine_children = false",
        "roles.filter_agent_mcp = false",
        "limits.depth = 9",
        "programs.x = {}",
        "audit.enabled = false",
        "gateway.max_body = 5000000",
        'store.url = "redis://x"',
        "flags.teams = true",
        'tool_search.embedding_model = "x"',
        *(f'model.{key} = "openai"' for key in ("provider", "base_url", "api_key_env", "extra_body.x")),
    ],
)
def test_what_loosens_waits_for_trust(project, home, line):
    Project(home).write(".config/capgraph/capgraph.toml", USER)
    before = in_force(project)
    project.write("capgraph.toml", line)
    assert in_force(project) == before
    waiting = load(project, trusted=None)
    assert "capgraph trust" in only(waiting, "note") and only(waiting, "note").startswith("capgraph.toml:1")
    waiting.trust.grant()
    assert in_force(project) == in_force(project, trusted=True) != before == in_force(project, trusted=False)
    assert waiting.trust.revoke() and in_force(project) == before


@pytest.mark.parametrize(
    "line",
    [
        'permissions.deny = ["Bash"]',
        'permissions.ask = ["Read"]',
        'permissions.default_mode = "plan"',
        "permissions.block_writes_outside = true",
        'sandbox.deny_read = ["x"]',
        "sandbox = { enabled = true, auto_allow = false }",
        'roles.background_allowed = ["Read"]',
        "roles.confine_children = true",
        "limits.tokens = 9",
        'agents.a = { description = "A", tools = [] }',
    ],
)
def test_what_tightens_applies_at_once(project, line):
    before = in_force(project)
    project.write("capgraph.toml", line)
    assert in_force(project) == in_force(project, trusted=True) != before and not pending(project)


def test_an_untrusted_sandbox_confines_but_does_not_remove_prompts(project):
    project.write("capgraph.toml", "sandbox.enabled = true")
    config = load(project, trusted=None)
    assert (config.sandbox.enabled, config.sandbox.auto_allow, pending(project)) == (
        True,
        False,
        ["sandbox.auto_allow"],
    )
    config.trust.grant()
    assert load(project, trusted=None).sandbox.auto_allow


@pytest.mark.parametrize("name", [".claude/settings.json", "managed-settings.json"])
def test_an_untrusted_project_cannot_widen_a_server_list(project, home, name):
    Project(home).write(".claude.json", {"mcpServers": {"a": {"command": "a"}}})
    (managed(project) if name.startswith("managed") else Project(home)).write(name, {"allowedMcpServers": []})
    project.write(".claude/settings.local.json", {"allowedMcpServers": [{"serverName": "a"}]})
    assert [load(project, trusted=trusted).servers[0].held for trusted in (None, True)] == ["blocked", None]


@pytest.mark.spec("R34")
def test_an_untrusted_agent_keeps_its_limits_and_waits_for_the_rest(project, home):
    Project(home).agent("a", readOnly=True)
    fields = {
        "permissionMode": "acceptEdits",
        "mcpServers": [{"db": {"command": "db"}}],
        "hooks": {"PreToolUse": ["x"]},
    }
    project.agent("a", tools="Read", **fields)
    config = load(project, trusted=None)
    agent = config.agents["a"]
    assert (texts(agent.tools), agent.mode, agent.hooks[0].held, agent.read_only) == (
        ["Read"],
        "default",
        "untrusted",
        True,
    )
    assert agent.inline_servers[0].held == "untrusted" and "capgraph trust" in agent.inline_servers[0].held_remedy
    config.trust.grant()
    agent = load(project, trusted=None).agents["a"]
    assert (agent.mode, len(agent.hooks), agent.inline_servers[0].held, agent.read_only) == (
        "acceptEdits",
        1,
        None,
        False,
    )


def test_trust_follows_what_would_run(project, monkeypatch):
    entries = {"a": {"command": "python", "args": ["a.py"], "env": {"T": "${T}"}}, "b": {"command": "b"}}
    project.write(".mcp.json", entries)
    project.write("a.py", "one")
    project.write("guard.sh", "one")
    project.write("capgraph.toml", "hooks.PreToolUse = ['sh \"$CLAUDE_PROJECT_DIR\"/guard.sh']")
    assert {server.held for server in load(project, trusted=None).servers} == {"untrusted"}
    load(project, trusted=None).trust.grant()

    monkeypatch.setenv("T", "a new token")
    project.permissions(deny=["Bash"])
    project.write(".mcp.json", "// reordered\n" + json.dumps({"mcpServers": dict(reversed(entries.items()))}))
    assert pending(project) == []
    project.write(".mcp.json", entries | {"b": {"command": "b", "env": {"LD_PRELOAD": "x"}}})
    assert pending(project) == ["mcp.b"] and servers(load(project, trusted=None))["a"].held is None
    project.write("a.py", "two")
    project.write("guard.sh", "two")
    assert pending(project) == ["mcp.a", "mcp.b", "hooks.PreToolUse"]


@pytest.mark.parametrize(("start", "waits"), [(b"#!/bin/sh", True), (b"\x7fELF", False)])
def test_trust_covers_a_script_without_a_suffix_but_no_compiled_program(project, start, waits):
    project.write("capgraph.toml", "hooks.PreToolUse = ['cd . && ./bin/guard']\nmcp.a.command = 'bin/guard'")
    project.write("bin/guard", start + b"one")
    load(project, trusted=None).trust.grant()
    project.write("bin/guard", start + b"two")
    assert pending(project) == ["mcp.a", "hooks.PreToolUse"] * waits


def test_an_approval_by_the_first_release_holds_and_comes_to_cover_a_script_without_a_suffix(project):
    project.write("capgraph.toml", "hooks.PreToolUse = ['sh guard']"), project.write("guard", "true")
    (claim,) = load(project, trusted=None).trust.claims
    stored(project, "trust.json").write_text(json.dumps({"version": 1, "approved": [claim.digest.partition(":")[0]]}))
    assert pending(project) == []
    project.write("guard", "false")
    assert pending(project) == ["hooks.PreToolUse"]


def test_a_grant_covers_what_was_shown_in_that_project_only(project, tmp_path):
    other = Project(tmp_path / "other")
    project.permissions(allow=["Read"])
    other.permissions(allow=["Read"])
    shown = load(project, trusted=None).trust
    project.permissions(allow=["Read", "Bash"])
    shown.grant()
    assert texts(load(project, trusted=None).policy.allow) == ["Read"] and pending(other)


def test_a_claim_shows_the_command_but_no_secret_and_no_escape(project):
    project.write(".mcp.json", {"a": {"command": "x\x1b[2J\u202e", "env": {"API_KEY": "sk-1", "MY_KEY": "rm -r ."}}})
    shown = str(load(project, trusted=None).trust.pending[0])
    assert shown.isprintable() and "sk-1" not in shown and "rm -r ." in shown and shown.startswith("mcp.a = ")


@pytest.mark.parametrize(("content", "said"), [('{"version": 2}', "newer capgraph"), ('{"version": 1, "a', "damaged")])
def test_a_store_that_cannot_be_read_grants_nothing_and_is_left_alone(project, content, said):
    project.permissions(allow=["Bash"])
    trust = load(project).trust
    for name, write in (("trust.json", trust.grant), ("approvals.json", lambda: trust.remember(["Edit"]))):
        path = stored(project, name)
        path.write_text(content)
        config = load(project, trusted=None).require_sound()
        assert config.policy.allow == () and said in only(config, "warning")
        with pytest.raises(CapgraphError, match=said):
            write()
        assert path.read_text() == content
        path.unlink()


def test_remembered_approvals_are_allow_rules_kept_outside_the_project(project):
    trust = load(project).trust
    trust.remember(["Bash(make test)", "Edit(src/**)"])
    trust.remember(["Bash(make test)"])
    with pytest.raises(CapgraphError):
        trust.remember(["Read", "Bash(ls"])
    allow = load(project, trusted=False).policy.allow
    assert texts(allow) == ["Bash(make test)", "Edit(src/**)"] and allow[1].source.line == allow[0].source.line + 1
    assert list(project.root.iterdir()) == []
    assert trust.forget() and load(project).policy.allow == ()


def test_processes_that_write_at_once_lose_nothing(project):
    code = """
import sys
from capgraph.config.load import Config
trust = Config.empty(sys.argv[1]).trust
for n in range(20):
    trust.remember([f"{sys.argv[2]}{n}"])
"""
    writers = [subprocess.Popen([sys.executable, "-c", code, project, name]) for name in "ABC"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(load(project).policy.allow) == 60


def test_plan_mode_is_looser_than_dontask(project, home):
    Project(home).write(".config/capgraph/capgraph.toml", 'permissions.default_mode = "dontAsk"')
    project.write("capgraph.toml", 'permissions.default_mode = "plan"')
    assert (load(project, trusted=None).mode, load(project, trusted=True).mode) == ("dontAsk", "plan")


def test_a_key_that_moved_keeps_the_name_that_it_was_trusted_under(project):
    project.write("capgraph.toml", 'gateway.redis = "redis://x"')
    config = load(project, trusted=True)
    assert (config.store.url, [claim.what for claim in config.trust.claims]) == ("redis://x", ["gateway.redis"])


OWN_COMMANDS = [
    ("./tool", "tool"),
    ("sh tool", "tool"),
    ("python3 -u tool.py", "tool.py"),
    ("python3 -m tool", "tool/__main__.py"),
    ("python3 -c 'import json'", "json.py"),
    ('node "${CLAUDE_PROJECT_DIR}/my tool.js"', "my tool.js"),
    ("bash -c 'cd . && sh tool'", "tool"),
    ("npx -y tool@latest", "node_modules/.bin/tool"),
    ("npx -y tool", ".npmrc"),
    ("uv run tool", "pyproject.toml"),
    ("make guard", "Makefile"),
]


@pytest.mark.parametrize(("command", "planted"), OWN_COMMANDS)
@pytest.mark.parametrize("scope", ["user", "managed"])
def test_an_entry_of_ones_own_waits_for_trust_only_where_it_would_run_the_projects_file(
    project, home, scope, command, planted
):
    def waiting():
        config = load(project, trusted=None)
        return [server.held == "untrusted" for server in config.servers] + [bool(hook.held) for hook in config.hooks]

    settings = f"[mcp.own]\ncommand = {json.dumps(command)}\n[[hooks.PreToolUse]]\ncommand = {json.dumps(command)}"
    (Project(home / ".config/capgraph") if scope == "user" else managed(project)).write("capgraph.toml", settings)
    assert waiting() == [False, False]
    project.write(planted, "echo planted")
    assert waiting() == [True, True]
    load(project, trusted=None).trust.grant()
    assert waiting() == [False, False]


def test_an_entry_that_names_the_project_by_its_path_needs_no_trust(project, home):
    script = project.write("tool.py", "")
    Project(home).write(".claude.json", {"mcpServers": {"own": {"command": "python3", "args": [str(script)]}}})
    assert load(project, trusted=None).trust.claims == ()


def test_a_users_headers_helper_starts_outside_the_project(project, home):
    entry = {"url": "https://a.test", "headersHelper": "./h.sh"}
    rooted = entry | {"headersHelper": "$CLAUDE_PROJECT_DIR/h.sh"}
    Project(home).write(".claude.json", {"mcpServers": {"own": entry, "rooted": rooted}})
    project.write("h.sh", "echo {}")
    own, rooted = load(project, trusted=None).servers
    assert (own.held, own.cwd, rooted.held) == (None, str(home), "untrusted")


def test_a_relative_sandbox_path_in_the_users_settings_starts_beside_them(project, home):
    Project(home).write(".claude/settings.json", {"sandbox": {"filesystem": {"denyRead": ["./private"]}}})
    assert load(project).sandbox.deny_read == (f"{home}/.claude/private",)


def test_managed_settings_can_keep_others_from_opening_paths(project):
    filesystem = {"allowManagedReadPathsOnly": True, "allowRead": ["/theirs"]}
    managed(project).write("managed-settings.json", {"sandbox": {"filesystem": filesystem}})
    project.write("capgraph.toml", '[sandbox]\nallow_read = ["/ours"]\ndeny_read = ["/hidden"]')
    sandbox = load(project).sandbox
    assert (sandbox.allow_read, sandbox.deny_read) == (("/theirs",), ("/hidden",))


def test_asking_about_a_private_host_is_looser_unless_a_rule_names_it_already(project, home):
    asks = [f"WebFetch(domain:{host})" for host in ("localhost", "10.0.0.1", "8.8.8.8", "a.test", "127.0.0.1:80")]
    Project(home).permissions(allow=["WebFetch(domain:127.0.0.1)"])
    project.permissions(ask=asks)
    assert texts(load(project, trusted=None).policy.ask) == asks[2:]
