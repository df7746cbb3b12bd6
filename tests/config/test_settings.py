import codecs
import json
import os
import re
import subprocess
import sys
from contextlib import chdir

import pytest
from click.testing import CliRunner

from capgraph.cli.main import capgraph
from capgraph.config.load import MANAGED_FOLDERS, Config, load_project_alone
from capgraph.core.diagnostics import ConfigError
from capgraph.core.settings import Limits, ModelSettings, Roles, SandboxSettings, SearchSettings, Token
from capgraph.system.folders import project_folder, user_folder
from tests.support.config import load, managed, only, reported, servers, texts
from tests.support.project import InProcess, Project

SETTINGS = ".claude/settings.json"


def test_rules_of_all_scopes_add_up_each_with_its_place(project, home):
    Project(home).permissions(allow=["Bash(npm:*)"])
    Project(home).write(".config/capgraph/capgraph.toml", '[permissions]\nask = ["Bash(a)"]')
    project.permissions(deny=["Bash(npm publish:*)"])
    project.write("capgraph.toml", '\n[permissions]\ndeny = [\n  "Bash(b)",\n]')
    project.write(".claude/settings.local.json", '{"permissions": {"deny": ["Bash(c)"]}}')
    project.write("ci/extra.json", '{"permissions": {"deny": ["Read(/d)"]}}')
    managed(project).write("managed-settings.d/10-a.json", '{"permissions": {"deny": ["Bash(f)"]}}')
    policy = load(project, deny=["Bash(e)"], settings_files=["ci/extra.json"]).policy
    assert [(str(rule.source), rule.source.scope) for rule in (*policy.allow, *policy.ask, *policy.deny)] == [
        ("~/.claude/settings.json:4", "user"),
        ("~/.config/capgraph/capgraph.toml:2", "user"),
        (".claude/settings.json:4", "project"),
        ("capgraph.toml:4", "project"),
        (".claude/settings.local.json:1", "local"),
        ("ci/extra.json:1", "cli"),
        ("--deny", "cli"),
        (f"{managed(project).root}/managed-settings.d/10-a.json:1", "managed"),
    ]
    assert [rule.base for rule in (policy.allow[0], policy.deny[0], policy.deny[3])] == [
        str(home / ".claude"),
        None,
        str(project.root / "ci"),
    ]


def test_the_highest_scalar_wins_and_a_lock_stays_on(project, home):
    Project(home).permissions(defaultMode="plan", blockReadsOutsideWorkingDirectories=True)
    project.permissions(defaultMode="acceptEdits", blockReadsOutsideWorkingDirectories=False)
    assert (load(project).mode, load(project).policy.block_reads_outside) == ("acceptEdits", True)
    managed(project).write("managed-settings.json", {"permissions": {"defaultMode": "dontAsk"}})
    assert (load(project).mode, load(project, mode="plan").mode) == ("dontAsk", "plan")


def test_modes_that_cannot_be_had(project):
    project.permissions(defaultMode="auto")
    assert load(project).mode == "default" and "`auto`" in only(load(project), "note")
    project.permissions(defaultMode="bypassPermissions")
    assert load(project).mode == "default" and "cannot choose" in only(load(project), "warning")
    assert load(project, mode="bypassPermissions").mode == "bypassPermissions"
    project.permissions(disableBypassPermissionsMode="disable")
    config = load(project, mode="bypassPermissions")
    assert config.mode == "default" and f"disabled ({SETTINGS}:3)" in only(config, "warning")


def test_toml_can_say_everything(project, home):
    project.write(
        "capgraph.toml",
        """
        [permissions]
        defaultMode = "plan"
        additional_directories = ["../lib", "~/notes"]
        never_prompt = true
        [sandbox]
        enabled = true
        backend = "landlock"
        accept_weaker = true
        auto_allow = false
        allowUnsandboxedCommands = false
        filesystem.allowWrite = ["/tmp/build", "//srv"]
        deny_write = ["dist"]
        allow_read = ["~/a/b"]
        deny_read = ["~/a"]
        credentials = { files = [{ path = "~/.aws", mode = "mask" }], envVars = [{ name = "TOKEN" }] }
        network = { allowedDomains = ["a.test"], deniedDomains = ["b.test"], strictAllowlist = true }
        allow_unix_sockets = ["x.sock"]
        allow_all_unix_sockets = true
        allow_local_binding = true
        excluded_commands = ["docker", "git fetch *"]
        [tool_search]
        mode = "auto"
        threshold = 2.5
        dispatch = true
        announce_tokens = 50
        semantic = true
        embedding_model = "models/small"
        [roles]
        subagent_banned = ["Bash"]
        background_allowed = []
        teammate_extra = "Agent, SendMessage"
        confine_children = true
        filterAgentMcp = true
        [flags]
        teams = true
        fork = false
        [limits]
        depth = 1
        live_agents = 2
        spawns = 3
        max_turns = 4
        tokens = 5
        [model]
        provider = "openai-chat"
        id = "small"
        base_url = "http://localhost:8080/v1"
        api_key_env = "KEY"
        aliases.haiku = "tiny"
        abilities."small*" = { contextWindow = 4096 }
        extra_body.temperature = 0
        [audit]
        enabled = false
        [gateway]
        tokens.A = { agent = "reviewer", env = "A" }
        [trust]
        strict = true
        [[hooks.pre_tool_use]]
        matcher = "Bash"
        if = "Bash(git *)"
        command = "./guard"
        timeout = 5
        """,
    )
    config, root = load(project), project.root
    assert config.diagnostics == ()
    assert (config.mode, config.policy.never_prompt, config.audit, config.trust.strict) == ("plan", True, False, True)
    assert config.workspace.extra == (str(root.parent / "lib"), str(home / "notes"))
    assert texts(config.sandbox.excluded_commands) == ["Bash(docker *)", "Bash(git fetch *)"]
    assert config.sandbox == SandboxSettings(
        enabled=True,
        backend="landlock",
        accept_weaker=True,
        auto_allow=False,
        allow_unsandboxed=False,
        excluded_commands=config.sandbox.excluded_commands,
        allow_write=("/tmp/build", "/srv"),
        deny_write=(f"{root}/dist",),
        allow_read=(f"{home}/a/b",),
        deny_read=(f"{home}/a", f"{home}/.aws"),
        allowed_domains=("a.test",),
        denied_domains=("b.test",),
        strict_allowlist=True,
        allow_unix_sockets=(f"{root}/x.sock",),
        allow_all_unix_sockets=True,
        allow_local_binding=True,
        hidden_env=("TOKEN", "KEY"),
        source=config.sandbox.source,
        sources=config.sandbox.sources,
    )
    assert (str(config.sandbox.source), str(config.search.source)) == ("capgraph.toml:7", "capgraph.toml:23")
    assert config.search == SearchSettings(
        mode="auto",
        threshold=2.5,
        dispatch=True,
        announce_tokens=50,
        semantic=True,
        embedding_model="models/small",
        source=config.search.source,
    )
    assert config.roles == Roles(
        subagent_banned=frozenset({"Bash"}),
        background_allowed=frozenset(),
        teammate_extra=frozenset({"Agent", "SendMessage"}),
        confine_children=True,
        filter_agent_mcp=True,
    )
    assert (config.flags, config.gateway.tokens) == ({"teams"}, {"A": Token(agent="reviewer", env="A")})
    assert config.limits == Limits(depth=1, live_agents=2, spawns=3, turns=4, tokens=5)
    assert config.model == ModelSettings(
        provider="openai-chat",
        id="small",
        base_url="http://localhost:8080/v1",
        api_key_env="KEY",
        aliases={"haiku": "tiny"},
        abilities={"small*": {"context_window": 4096}},
        extra_body={"temperature": 0},
    )
    (hook,) = config.hooks
    assert (hook.event, hook.matcher, hook.condition.text, hook.timeout) == ("PreToolUse", "Bash", "Bash(git *)", 5)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        (SETTINGS, '{"permissions":{"write":{"deny":["*.db"]}}}', ["json:1", "permissions.write", "Edit(*.db)"]),
        (SETTINGS, '{"permissions":{\n"denny":["Bash"]}}', ["json:2", "`permissions.deny`?"]),
        (SETTINGS, '{"permision":{"deny":["Bash"]}}', ["`permissions`?"]),
        (SETTINGS, '{"permissions":{"blocked":["Bash"]}}', ["permissions.deny"]),
        (SETTINGS, '{"deny":["Bash"]}', ["move it to `permissions.deny`"]),
        (SETTINGS, '{"permissions":["Bash"]}', ["must be a table"]),
        (SETTINGS, '{"permissions":{"deny":[\n"Bash(rm"]}}', ["json:2", "Bash(rm)"]),
        (SETTINGS, '{"permissions":{"ask":[{"tool":"Bash"}]}}', ["expected a rule"]),
        (SETTINGS, '{"permissions":{"defaultMode":"paln"}}', ["did you mean plan?"]),
        (SETTINGS, '{"sandbox":{"enabeld":true}}', ["`sandbox.enabled`?"]),
        (SETTINGS, '{"sandbox":{"enabled":"sure"}}', ["true or false"]),
        (SETTINGS, '{"hooks":{"PreTooUse":[]}}', ["`PreToolUse`?"]),
        (SETTINGS, '{"hooks":{"PreToolUse":[{"matcher":"(","hooks":["x"]}]}}', ["regular expression"]),
        (SETTINGS, '{"hooks":{"PreToolUse":[{"hooks":[{"type":"command"}]}]}}', ["no command"]),
        (SETTINGS, '{"deniedMcpServers":[{"serverNam":"a"}]}', ["serverName"]),
        (SETTINGS, '{\n"a": 1\n"b": 2}', ["json:3", "expected ','"]),
        (SETTINGS, "{'a': 1}", ["double quotes"]),
        (SETTINGS, "[]", ["one JSON object"]),
        (SETTINGS, '{"a":\n"caf\xe9"}'.encode("cp1252"), ["json:2", "UTF-8"]),
        (SETTINGS, b" " * (4 * 1024 * 1024 + 1), ["limit of 4 MB"]),
        (SETTINGS, {f"key{n}": 1 for n in range(300)}, ["limit of 200"]),
        ("capgraph.toml", '[permissions]\ndeny = ["A"]\ndeny = ["B"]', ["toml:3", "join the two"]),
        ("capgraph.toml", '[permisions]\ndeny = ["A"]', ["toml:1", "`permissions`?"]),
        ("capgraph.toml", '[sandbox]\ndeny = ["A"]', ["toml:2", "`permissions.deny`"]),
        ("capgraph.toml", '[mcp.a]\ncommand = "a"\ndeny = ["A"]', ["toml:3", "[permissions]"]),
        ("capgraph.toml", "[limits]\ndepth = -1", ["whole number"]),
        ("capgraph.toml", "[programs.x]\nnonsense = 1", ["toml:1", "programs.x"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_that_could_lose_a_restriction_is_an_error(project, name, content, said):
    project.write(name, content)
    with pytest.raises(ConfigError) as raised:
        load(project, trusted=name.endswith(".toml")).require_sound()
    assert all(part in str(raised.value) for part in (name, *said)), raised.value
    assert all(found.remedy for found in raised.value.diagnostics)


def test_a_bad_allow_rule_is_reported_and_the_others_hold(project):
    project.permissions(allow=["Bash(ls", "Bash(pwd)"], deny=["Bash(rm:*)"])
    config = load(project).require_sound()
    assert (texts(config.policy.allow), texts(config.policy.deny)) == (["Bash(pwd)"], ["Bash(rm:*)"])
    assert only(config, "warning").startswith(f"{SETTINGS}:4: ")


def test_an_invisible_character_does_not_disarm_a_deny(project):
    project.permissions(deny=["Bash(git\xa0push *)", "\u200bEdit"])
    config = load(project)
    assert texts(config.policy.deny) == ["Bash(git push *)", "Edit"] and len(reported(config, "warning")) == 2


def test_keys_of_other_products_are_tolerated(project):
    foreign = {"$schema": "x", "model": "opus", "agents": 3, "files": ["a"], "blockedMarketplaces": ["m"]}
    project.write(SETTINGS, foreign | {"permissions": {"newThing": ["a"]}, "hooks": {"Stop": [], "Setup": []}})
    config = load(project).require_sound()
    assert config.model.id is None and "permissions.newThing" in only(config, "warning")
    assert "Stop, Setup" in reported(config, "note")[-1]


def test_our_own_tables_hold_in_json_and_other_products_of_the_same_name_are_passed_over(project):
    ours = {"trust": {"strict": True}, "roles": {"confineChildren": True}, "limits": {"depth": 9}}
    project.write(SETTINGS, ours | {"flags": ["theirs"], "audit": {"level": 2}})
    config = load(project, trusted=False)
    assert config.trust.strict and config.roles.confine_children
    assert [claim.what for claim in config.trust.pending] == ["limits.depth"]
    assert not reported(config, "error") and not reported(config, "warning")


def test_abilities_take_comments_and_report_a_repeated_key_as_other_tables_do(project):
    abilities = {"_comment": "Measured.", "context_window": 4096, "contextWindow": 8192}
    project.write(".claude/settings.json", {"model": {"abilities": {"small": abilities}}})
    config = load(project)
    assert config.model.abilities == {"small": {"context_window": 8192}}
    assert "`contextWindow` is given twice" in only(config, "warning")


def test_a_repeated_key_loses_no_deny(project):
    project.write(SETTINGS, '{"permissions": {"deny": ["A"], "deny": []}, "permissions": {"Deny": "B"}}')
    config = load(project)
    assert texts(config.policy.deny) == ["A", "B"] and len(reported(config, "warning")) == 2


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda at: os.symlink("gone", at), lambda at: os.symlink(at, at)]
)
def test_what_is_not_a_readable_file_is_an_error(project, make):
    make(project.root / "capgraph.toml")
    assert only(load(project), "error").startswith("capgraph.toml: ")


@pytest.mark.parametrize(
    "overrides",
    [{"settings_files": ["no.json"]}, {"mcp_files": ["no.json"]}, {"deny": ["Bash("]}, {"mode": "x"},
     {"tool_search": "auto:x"}, {"flags": {"tems": True}}],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_an_error(project, overrides):
    assert only(load(project, **overrides), "error")


SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t").encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(project, save):
    files = {
        SETTINGS: json.dumps({"permissions": {"deny": ["Read(秘密/**)"]}}, indent=2, ensure_ascii=False),
        ".mcp.json": json.dumps({"mcpServers": {"a": {"command": "a"}}}, indent=2),
        "capgraph.toml": '[permissions]\nask = [\n  "Bash",\n]\n',
        ".claude/agents/a.md": "---\nname: a\ndescription: >\n  é\n  b\ntools:\n  - Read\nmcpServers:\n"
        "  - db:\n      command: db\n---\nOne.\nTwo.\n",
    }

    def loaded(encode):
        for name, text in files.items():
            project.write(name, encode(text))
        config = load(project)
        return config.policy, config.servers, config.agents, config.diagnostics

    clean = loaded(str.encode)
    assert loaded(save) == clean and clean[3] == () and clean[2]["a"].inline_servers


@pytest.mark.spec("R39")
def test_variables_that_are_settings(project, monkeypatch):
    project.write(SETTINGS, {"env": {"ENABLE_TOOL_SEARCH": "auto:5", "MCP_TOOL_TIMEOUT": 9000}})
    project.write(".mcp.json", {"a": {"command": "a"}})
    monkeypatch.setenv("MCP_TIMEOUT", "1500")
    config = load(project)
    assert (config.search.mode, config.search.threshold) == ("auto", 5)
    assert (servers(config)["a"].connect_timeout, servers(config)["a"].call_timeout) == (1.5, 9)
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "false")
    assert (load(project).search.mode, load(project, tool_search="on").search.mode) == ("off", "on")


def test_hooks(project, home):
    guard = {"matcher": "Bash", "hooks": [{"type": "command", "command": "guard"}]}
    others = [{"type": "prompt", "prompt": "?"}, {"command": "beep", "async": True}, {"command": "a b", "args": ["$x"]}]
    Project(home).write(SETTINGS, {"hooks": {"PreToolUse": [guard]}})
    project.write(SETTINGS, {"hooks": {"PreToolUse": [guard, {"hooks": others}]}})
    config = load(project)
    assert [(hook.matcher, hook.command, hook.held) for hook in config.hooks] == [
        ("Bash", "guard", None),
        ("", "a prompt hook", "unsupported"),
        ("", '"a b" "\\$x"', None),
    ]
    assert "`prompt` hook" in only(config, "warning") and "async" in only(config, "note")


def test_claude_config_dir_moves_the_users_files(project, home, monkeypatch):
    Project(home).permissions(deny=["Old"])
    moved = Project(home / "moved")
    moved.write("settings.json", {"permissions": {"deny": ["New"]}})
    moved.write(".claude.json", {"mcpServers": {"a": {"command": "a"}}})
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(moved.root))
    config = load(project)
    assert (texts(config.policy.deny), list(servers(config))) == (["New"], ["a"])
    assert str(moved.root) in config.workspace.protected


def test_in_the_home_folder_the_users_files_are_read_once(home):
    Project(home).permissions(allow=["Bash"])
    config = load(Project(home), trusted=None)
    assert (texts(config.policy.allow), config.trust.claims) == (["Bash"], ())


def root_from(folder):
    """The project that a command takes for its own when it is run in the folder: where it saves a snapshot."""
    with chdir(folder):
        done = CliRunner().invoke(capgraph, ["snapshot"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    [saved] = [path for each in (folder, *folder.parents) if (path := each / "capgraph.snapshot.json").exists()]
    saved.unlink()
    return saved.parent


def test_a_subfolder_of_a_repository(project):
    project.write(".git/HEAD")
    project.permissions(deny=["Top"])
    project.write(".claude/settings.local.json", {"permissions": {"deny": ["Local"]}})
    project.agent("shared")
    below = Project(project.write("a/b/x").parent)
    config = load(below)
    assert (texts(config.policy.deny), list(config.agents)) == (["Local"], ["shared"])
    assert f"pass -C {project.root}" in only(config, "warning") and root_from(below.root) == project.root


def test_a_subfolder_outside_a_repository_is_told_of_the_policy_above_it(project):
    project.permissions(deny=["Top"])
    below = Project(project.write("a/b/x").parent)
    assert f"pass -C {project.root}" in only(load(below), "warning") and root_from(below.root) == below.root


def test_servers_alone_mark_a_project_but_never_hide_a_policy(project):
    project.write(".git/HEAD")
    servers = project.write("a/.mcp.json", {}).parent
    below = project.write("a/b/x").parent
    assert root_from(below) == servers
    project.permissions(deny=["Top"])
    assert root_from(below) == project.root


def test_project_only_leaves_out_the_user_and_the_machine(project, home, monkeypatch):
    Project(home).permissions(deny=["User"])
    managed(project).write("managed-settings.json", {"permissions": {"deny": ["Managed"]}})
    monkeypatch.setitem(MANAGED_FOLDERS, "linux", str(managed(project).root))
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "false")
    project.permissions(deny=["Project"])
    config, _ = load_project_alone(project)
    assert (texts(config.policy.deny), config.search.mode) == (["Project"], "on")


def test_the_workspace_protects_whatever_holds_policy(project):
    root = project.root
    target = project.write("shared/policy.json", {})
    project.write(".claude/x").with_name("settings.json").symlink_to(target)
    config = load(project, mcp_files=[str(project.write("servers.json", {}))])
    names = ("capgraph.toml", "capgraph.snapshot.json", "servers.json", "shared/policy.json")
    ours = {user_folder(kind) for kind in ("config", "state", "cache")}
    assert set(config.workspace.protected) == {str(root / name) for name in names} | ours
    assert config.workspace.readable == (project_folder(str(root), "results"),)
    assert {str(root / ".mcp.json"), str(root / ".claude/agents")} <= set(config.files)


def test_an_empty_project_has_the_defaults(project):
    loaded, empty = load(project), Config.empty(project)
    names = set(Config.__struct_fields__) - {"workspace", "files", "snapshot"}
    assert all(getattr(loaded, name) == getattr(empty, name) for name in names)


@pytest.mark.parametrize("weaker", [False, True])
def test_the_starter_is_sound_and_so_are_its_examples(project, weaker):
    InProcess(project.root).cli("init", *["--accept-weaker"] * weaker)
    text = (project.root / "capgraph.toml").read_text()
    config = load(project)
    assert (config.diagnostics, config.sandbox.enabled, config.sandbox.accept_weaker) == ((), True, weaker)
    project.write("capgraph.toml", re.sub(r'(?m)^ *# (?=\[|\w+ = |")', "", text))
    config = load(project)
    assert (config.diagnostics, list(config.agents), list(servers(config))) == ((), ["reviewer"], ["git"])


def test_check_reads_agent_files_only_for_a_call_that_concerns_an_agent(project):
    project.agent("a", tools="Read", permissionMode="acceptEdits")

    def check(*arguments):
        done = InProcess(project.root).cli("check", *arguments, trust=False)
        return done.stdout.split()[0], "agents.a.permission_mode" in done.stderr

    assert check("Bash", "ls") == ("allow", False)
    assert check("--agent", "a", "Bash", "ls") == ("deny", True)
    assert check("Agent", '{"subagent_type": "a", "description": "d", "prompt": "p"}') == ("allow", True)


def test_ordinary_files_need_no_slow_import(project):
    project.permissions(deny=["Bash(rm *)"])
    project.write(".claude/agents/a.md", "---\nname: a\ndescription: x: y\ntags: {a: b}\ntools: [Read]\n---\n")
    code = "import sys; from capgraph.config.load import *; load_config(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, project], text=True).split()
    assert not {"yaml", "tomllib", "difflib", "asyncio"} & set(modules)
