"""`install`, `uninstall`, and what `doctor` and `lint` say about hosts' files."""

import json
import os
import random
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomlkit
from click.testing import CliRunner

from capgraph.cli.main import capgraph
from tests.support.config import load, servers, texts
from tests.support.project import Project

SECRET = "s3cr3t-Value"
PROJECT_FILES = {
    "capgraph.toml": '# the team\'s policy\n[permissions]\ndeny = [\n  "Read(.env)",  # ours\n]\n\n# the end\n',
    ".mcp.json": {
        "mcpServers": {"git": {"command": "uvx", "args": ["git"]}, "off": {"command": "x", "disabled": True}}
    },
    ".claude/settings.json": {"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"command": "true"}]}]}},
    ".codex/config.toml": """
        # my model
        model = "m"

        [mcp_servers.git]
        command = "uvx"
        args = ["git"]
        disabled_tools = ["reset"]

        [mcp_servers.git.tools.commit]
        approval_mode = "prompt"

        # about the next table
        [tui]  # looks
        theme = "x"
        """,
    ".codex/rules/team.rules": 'prefix_rule(pattern=["git", ["push", "pull"]], decision="forbidden")',
    ".gemini/settings.json": f"""{{
        // my theme
        "ui": {{"theme": "x"}},
        "mcp": {{"allowed": ["db"]}},
        "tools": {{"exclude": ["run_shell_command(rm)"], "core": ["read_file"]}},
        "mcpServers": {{
            "db": {{"command": "db", "args": ["--token", "{SECRET}"], "env": {{"A": "$MY", "PW": "{SECRET}"}}}},
            "other": {{"command": "never"}}
        }}
    }}""",
    "opencode.jsonc": """{
        /* my theme */ "theme": "x",
        "mcp": {"web": {"type": "remote", "url": "https://a.test/mcp", "headers": {"X-Key": "{env:WEB}"}}},
        "permission": {"bash": {"*": "ask", "sudo *": "deny"}, "web_drop": "deny"},
    }""",
    ".vscode/mcp.json": {"servers": {"asks": {"command": "x", "env": {"K": "${input:k}"}}}},
    ".cursor/mcp.json": {"mcpServers": {"git": {"url": f"https://me:{SECRET}@b.test/mcp"}}},
}
USER_FILES = {
    ".claude.json": {"mcpServers": {"mine": {"command": "mine", "env": {"TOKEN": SECRET}}}},
    ".codex/config.toml": f'# keep\n[mcp_servers.notes]\nurl = "https://n.test"\nhttp_headers = {{A = "{SECRET}"}}\n',
    ".gemini/settings.json": {"mcpServers": {"db": {"command": "shadowed"}}},
    ".config/opencode/opencode.json": {"mcp": {"local": {"type": "local", "command": ["l", "{file:./key}"]}}},
    ".config/opencode/key": SECRET,
}


def run(project, *arguments, status=0):
    """With `status=None` any will do, but an exception is still a failure."""
    done = CliRunner().invoke(capgraph, ["-C", str(project.root), *arguments], catch_exceptions=False)
    assert status in (None, done.exit_code), done.output
    return done.output


def files(*folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.name not in ("install.json", "trust.json")}


def faults(project, home):
    """What `doctor` finds in each host. It is given a sandbox that Linux lacks, since probing one is slow."""
    no_sandbox = Project(home.parent).write("no-sandbox.toml", 'sandbox.backend = "seatbelt"')
    report = json.loads(run(project, "doctor", "--json", "--offline", "--settings", str(no_sandbox), status=None))
    found = {}
    for finding in (finding for finding in report["findings"] if finding["area"] == "hosts"):
        title, message = re.fullmatch(r"(?s)(.+?): (.*?)(?: \(\S+\))?", finding["message"]).groups()
        listed = found.setdefault(title.split()[0].lower(), [])
        listed += [f"{finding['level']}: {message}"] * (finding["level"] != "ok")
    return found


def without_comments(text):
    """The value of JSON that has comments and trailing commas."""
    for noise in (r"//.*|/\*(?s:.*?)\*/", r",(?=\s*[]}])"):
        text = re.sub(rf'("(?:[^"\\]|\\.)*")|{noise}', lambda found: found[1] or "", text)
    return json.loads(text)


@pytest.fixture(autouse=True)
def no_hosts_on_path(home, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    for name in ("CODEX_HOME", "GEMINI_CLI_HOME", "OPENCODE_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def team(project, home):
    for folder, contents in ((project, PROJECT_FILES), (Project(home), USER_FILES)):
        for name, content in contents.items():
            folder.write(name, content)
    return project


def test_servers_and_restrictions_come_under_the_policy(team, monkeypatch):
    monkeypatch.setenv("MY", "mine"), monkeypatch.setenv("WEB", "key")
    said = run(team, "install")
    config = load(team).require_sound()
    found = {name: server for name, server in servers(config).items() if not server.held}
    assert found.keys() == {"git", "git-cursor", "db", "web", "mine", "notes", "local"}
    assert (found["db"].command, found["db"].env) == (("db", "--token", SECRET), {"A": "mine", "PW": SECRET})
    assert (found["git"].disabled_tools, found["web"].headers) == (("reset",), {"X-Key": "key"})
    assert (found["git-cursor"].url, found["local"].command) == (f"https://me:{SECRET}@b.test/mcp", ("l", SECRET))
    denies = {"Bash(git push *)", "Bash(git pull *)", "Bash(rm *)", "Bash(sudo *)", "mcp__web__drop"}
    assert (set(texts(config.policy.deny)), texts(config.policy.ask)) == ({"Read(.env)", *denies}, ["mcp__git__commit"])
    assert all(named in said for named in ("`tools.core`", "every Bash call", "`asks` stays in VS Code", "/hooks"))
    gateway = tomllib.loads((team.root / ".codex/config.toml").read_text())["mcp_servers"]["capgraph"]
    assert {"MY", "WEB"} <= set(gateway["env_vars"])


def test_no_secret_is_shown_or_left_in_the_project(team, home):
    assert SECRET not in run(team, "install")
    assert not [path for path, data in files(team).items() if SECRET.encode() in data]
    kept = [path for path in (home / ".local").rglob("*.*") if SECRET in path.read_text()]
    assert len(kept) == 2 and all(path.stat().st_mode & 0o077 == 0 for path in kept)
    assert all("built-in default" in run(team, "check", "Read", str(path), status=1) for path in kept)


@pytest.mark.parametrize(
    ("entry", "hidden"),
    [
        ({"env": {"POSTGRES_PASSWORD": "p@ss w0rd"}}, "p@ss w0rd"),
        ({"args": ["-e", "GH_TOKEN=abc123"]}, "abc123"),
        ({"args": ["https://h.test/s/Ab3dEf6hIj9kLm2nOp5q/mcp"]}, "Ab3dEf6hIj9kLm2nOp5q"),
        ({"env": {"custom": "hunter2-xyz"}}, "hunter2-xyz"),
        (
            {"args": ["mcp-server-sqlite3-v2"], "env": {"NODE_OPTIONS": "--require ./x.js", "U": "https://a.test/v1"}},
            None,
        ),
    ],
)
def test_a_secret_is_taken_out_of_an_entry_and_what_trust_must_show_is_not(project, entry, hidden):
    project.write(".mcp.json", {"mcpServers": {"db": {"command": "db", **entry}}})
    (before,) = load(project).servers
    run(project, "install", "claude")
    (after,), written = load(project).servers, (project.root / "capgraph.toml").read_text()
    assert (after.command, after.env) == (before.command, before.env)
    assert hidden not in written if hidden else "${" not in written


def test_a_projects_server_still_waits_for_trust_and_the_users_does_not(team):
    run(team, "install")
    found = servers(load(team, trusted=None))
    assert (found["db"].held, found["notes"].held, found["mine"].held) == ("untrusted", None, None)


def test_a_list_written_as_one_string_is_added_to(project):
    project.write("capgraph.toml", policy := '[permissions]\ndeny = "Read(a)"\n')
    project.write("opencode.json", {"permission": {"bash": {"rm *": "deny"}}})
    run(project, "install", "opencode")
    assert texts(load(project).policy.deny) == ["Read(a)", "Bash(rm *)"]
    run(project, "uninstall")
    assert (project.root / "capgraph.toml").read_text() == policy


@pytest.mark.parametrize("setting", [{"timeout": 5}, {"async": True}])
def test_a_hook_that_the_host_would_not_wait_for_is_reported_and_replaced(project, home, setting):
    hook = {"type": "command", "command": "capgraph hook || exit 2", **setting}
    project.write(".claude/settings.json", {"hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    assert "must wait" in str(faults(project, home)["claude"])
    run(project, "install", "claude")
    assert "must wait" not in str(faults(project, home))


def test_moving_a_server_loses_no_restriction_on_it(project):
    policy = 'permissions.deny = ["mcp__db__drop"]\n[mcp.db]\nenabled_tools = ["a", "c"]\ndisabled_tools = ["c"]'
    project.write("capgraph.toml", policy), project.agent("reader", disallowedTools="mcp__db__insert")
    entry = {"command": "db", "enabled_tools": ["a", "b"], "disabled_tools": ["d"]}
    project.write(".mcp.json", {"mcpServers": {"db": entry}})
    guard = {"BeforeTool": [{"matcher": "mcp_db_.*", "hooks": []}]}
    project.write(".gemini/settings.json", {"mcpServers": {"db": {"command": "other"}}, "hooks": guard})
    said = run(project, "install")
    config = load(project)
    db = servers(config)["db"]
    assert (db.command, db.enabled_tools, set(db.disabled_tools)) == (("db",), ("a", "c"), {"c", "d"})
    assert "mcp__db-gemini__drop" in texts(config.policy.deny)
    assert "agent `reader` names tools of `db`" in said and "a hook's matcher names tools of `db`" in said


def test_a_renamed_server_keeps_the_conditional_rules_and_quotas_on_its_old_name(project, home):
    policy = """
        [[rules]]
        deny = "mcp__db__pay"
        when = "input.amount > 100"

        [[rules]]
        allow = "mcp__db__find"

        [mcp.db]
        command = "db"
        """
    before = project.write("capgraph.toml", policy).read_text()
    Project(home).write(".config/capgraph/capgraph.toml", '[[quotas]]\ntool = "mcp__db"\nmax = 3')
    project.write(".gemini/settings.json", {"mcpServers": {"db": {"command": "other"}}})
    run(project, "install", "gemini")
    policy = load(project).require_sound().policy
    assert [each.rule.text for each in policy.rules if "gemini" in each.rule.text] == ["mcp__db-gemini__pay"]
    assert {(each.tool.text, each.max) for each in policy.quotas} == {("mcp__db", 3), ("mcp__db-gemini", 3)}
    assert "quotas" not in (project.root / "capgraph.toml").read_text()
    run(project, "uninstall")
    assert (project.root / "capgraph.toml").read_text() == before


@pytest.mark.parametrize("argv", [["sh", "-c", "anything"], ["./capgraph", "serve"]])
def test_a_server_that_only_has_the_gateways_name_is_replaced(project, home, argv):
    project.write("capgraph", "#!/bin/sh").chmod(0o755)
    project.write(".mcp.json", {"mcpServers": {"capgraph": {"command": argv[0], "args": argv[1:]}}})
    assert any("not this project's gateway" in fault or "PATH" in fault for fault in faults(project, home)["claude"])
    run(project, "install", "claude")
    wired = json.loads((project.root / ".mcp.json").read_text())["mcpServers"]
    assert wired == {"capgraph": {"command": "capgraph", "args": ["serve"]}}


def test_comments_and_other_settings_stay(team):
    run(team, "install")
    kept = {
        "capgraph.toml": ["# the team's policy", "# ours", "# the end"],
        ".codex/config.toml": ["# my model", "# about the next table\n[tui]  # looks"],
        ".gemini/settings.json": ["// my theme", '"ui": {"theme": "x"}', '"other"'],
        "opencode.jsonc": ['/* my theme */ "theme": "x"'],
        ".claude/settings.json": ['"command": "true"'],
    }
    assert all(part in (team.root / name).read_text() for name, parts in kept.items() for part in parts)


@pytest.mark.parametrize("resave", [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")])
def test_it_can_be_run_twice_and_undone(team, home, resave):
    for path, data in files(team).items():
        path.write_bytes(resave(data))
    before = files(team, home)
    assert "+ mcp.git" in run(team, "install", "--dry-run") and files(team, home) == before
    run(team, "install")
    installed = files(team, home)
    assert installed[team.root / "opencode.jsonc"].count(b"\r\n") in (
        0,
        installed[team.root / "opencode.jsonc"].count(b"\n"),
    )
    assert "Already installed" in run(team, "install") and files(team, home) == installed
    run(team, "uninstall", "codex")
    assert files(team)[team.root / ".codex/config.toml"] == before[team.root / ".codex/config.toml"]
    assert "git" in servers(load(team))
    run(team, "uninstall")
    assert (
        files(team, home) == before and not (team.root / ".opencode").exists() and not (home / ".codex/rules").exists()
    )
    assert "Nothing is installed" in run(team, "uninstall")


def test_uninstall_keeps_what_was_changed_since(team, home):
    def values():
        readers = {".toml": tomllib.loads, ".json": without_comments}
        return {
            path: readers[path.suffix[:5]](data.decode())
            for path, data in files(team, home).items()
            if path.suffix[:5] in readers
        }

    before = values()
    run(team, "install")
    for path in before:
        path.write_text(f"{path.read_text()}\n{'#' if path.suffix == '.toml' else '//'} later\n")
    run(team, "uninstall")
    assert values() == before and all("later" in path.read_text() for path in before)


def test_a_colleague_can_take_out_committed_wiring(project, home):
    run(project, "install", "claude", "opencode")
    next(home.rglob("install.json")).unlink()
    run(project, "uninstall")
    assert not [path for path, data in files(project).items() if b"capgraph" in data]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [('{\n"hooks": {,}}', "settings.json:2: not valid JSON"), ('{"hooks": 3}', "must be a table")],
)
def test_a_broken_file_stops_it_before_anything_is_written(team, home, content, complaint):
    team.write(".gemini/settings.json", content)
    before = files(team, home)
    assert complaint in run(team, "install", status=2) and files(team, home) == before


def test_it_does_not_write_through_a_link_out_of_the_project(project, tmp_path):
    (tmp_path / "outside").mkdir(), (project.root / ".gemini").symlink_to(tmp_path / "outside")
    assert "leads out of the project" in run(project, "install", "gemini", status=2)


def test_each_hosts_wiring_is_checked(team, home):
    assert "bypasses the gateway" in faults(team, home)["codex"][1]
    run(team, "install")
    found = faults(team, home)
    assert (found["claude"], found["opencode"]) == ([], [])
    assert "does not trust this folder" in found["gemini"][0] and "has not been reviewed" in found["codex"][1]

    settings = team.root / ".claude/settings.json"
    settings.write_text(settings.read_text().replace("capgraph hook", "/gone/capgraph hook"))
    team.write(
        ".mcp.json", {"mcpServers": {"capgraph": {"command": "capgraph", "args": ["serve"]}, "new": {"command": "x"}}}
    )
    (team.root / ".opencode/plugins/capgraph.js").unlink()
    found = faults(team, home)
    assert found["claude"] == [
        "error: the hook cannot work: /gone/capgraph is not on the PATH",
        "warning: server `new` bypasses the gateway",
    ]
    assert found["opencode"] == ["error: the hook is missing"]
    assert "server `new` bypasses the gateway" in run(team, "lint", "--offline", status=1)
    run(team, "install")
    assert (faults(team, home)["claude"], faults(team, home)["opencode"]) == ([], [])


@pytest.mark.parametrize("host", ["codex", "gemini"])
def test_the_rule_for_exec_is_checked(project, home, host):
    run(project, "install", host)
    [rule] = (home / f".{host}").glob("*/capgraph-*")
    assert "capgraph exec" not in str(faults(project, home)[host])
    rule.write_text(rule.read_text().replace("/capgraph", "/moved/capgraph"))
    assert "capgraph exec" in faults(project, home)[host][0]


def test_a_hook_that_codex_has_reviewed_is_known_by_its_hash(project, home):
    """The hash is the one that Codex 0.177 gave for this entry."""
    run(project, "install", "codex")
    hooks = project.root / ".codex/hooks.json"
    hooks.write_text(json.dumps({"hooks": {"PreToolUse": json.loads(hooks.read_text())["hooks"]["PreToolUse"]}}))
    digest = "sha256:a693bad638f309fc164b2a45f5663a14a2b8dfc96a93b8bc21b2cf9fb80cfd0c"
    for stored, is_reviewed in ((digest, True), ("sha256:0", False)):
        Project(home).write(".codex/config.toml", f'hooks.state."{hooks}:pre_tool_use:0:0".trusted_hash = "{stored}"')
        assert ("reviewed" not in str(faults(project, home)["codex"])) == is_reviewed


def test_doctor_names_a_denied_file_that_git_holds(project):
    project.write("capgraph.toml", 'permissions.deny = ["Read(*.key)"]'), project.write("old.key"), project.write("a")
    subprocess.run(
        "git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm a && git rm -q old.key",
        shell=True,
        cwd=project.root,
        env={"PATH": os.defpath},
        check=True,
    )
    findings = json.loads(run(project, "doctor", "--json"))["findings"]
    assert [each["message"] for each in findings if each["area"] == "git"] == [
        "old.key is denied by Read(*.key), but git holds it"
    ]


def test_init_names_the_hosts_files(team):
    (team.root / "capgraph.toml").unlink()
    said = run(team, "init")
    assert all(
        name in said for name in (".codex/config.toml", "opencode.jsonc", ".vscode/mcp.json", "capgraph install")
    )


def test_an_edit_of_json_changes_one_value_in_any_layout(project):
    chance = random.Random(3)

    def written(value):
        gap = lambda: chance.choice(["", " ", "\n  ", " /* , } */ ", " // ] c\n"])  # noqa: E731
        if not isinstance(value, dict | list):
            return json.dumps(value)
        parts = (
            [f'"{key}"{gap()}:{gap()}{written(item)}' for key, item in value.items()]
            if isinstance(value, dict)
            else list(map(written, value))
        )
        body = ",".join(gap() + part + gap() for part in parts) + ("," if parts and chance.random() < 0.3 else "")
        return json.dumps(type(value)())[0] + body + gap() + json.dumps(type(value)())[1]

    def some(**members):
        return dict(chance.sample([*members.items()], chance.randint(0, len(members))))

    def mixed(*groups):
        items = [item for group in groups for item in group]
        return chance.sample(items, len(items))

    hook = {"hooks": [{"type": "command", "command": "capgraph hook --host claude || exit 2"}]}
    events = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure")
    for _ in range(25):  # each adds and removes about twelve members and items
        own = {
            event: [{"hooks": []}, {"matcher": "a", "hooks": []}][: chance.randrange(3)]
            for event in events
            if chance.randrange(4)
        }
        off = some(x={"command": "x", "disabled": True}, y={"command": "}", "disabled": True})
        enabled = ["a", "b"][: chance.randrange(3)]
        settings = project.write(".claude/settings.json", written({"hooks": own, "enabledMcpjsonServers": enabled}))
        listed = project.write(".mcp.json", written({"mcpServers": off | {"capgraph": {"command": "other"}}, "c": "}"}))

        run(project, "install", "claude")
        hooks = {event: [*own.get(event, ()), hook] for event in events}
        assert without_comments(settings.read_text()) == {
            "hooks": hooks,
            "enabledMcpjsonServers": [*enabled, "capgraph"],
        }
        gateway = {"capgraph": {"command": "capgraph", "args": ["serve"]}}
        assert without_comments(listed.read_text()) == {"mcpServers": off | gateway, "c": "}"}

        next(Path.home().rglob("install.json")).unlink()  # so that the wiring is edited out, wherever it stands
        hooks = {event: mixed(groups) for event, groups in hooks.items()}
        settings.write_text(written({"hooks": hooks, "enabledMcpjsonServers": ["capgraph", *enabled]}))
        listed.write_text(written({"mcpServers": dict(mixed(off.items(), gateway.items())), "c": "}"}))
        run(project, "uninstall", "claude")
        hooks = {event: [group for group in groups if group != hook] for event, groups in hooks.items()}
        assert without_comments(settings.read_text()) == {"hooks": hooks, "enabledMcpjsonServers": enabled}
        assert without_comments(listed.read_text()) == {"mcpServers": off, "c": "}"}


def test_no_value_in_a_hosts_file_makes_it_raise(project, home):
    chance = random.Random(5)
    keys = """mcp mcpServers mcp_servers servers capgraph db command args env environment url headers type tools
        permission bash * hooks PreToolUse BeforeTool matcher allowed excluded exclude enabled oauth projects state
        timeout env_vars agent sandbox enabled_tools disabled_tools rule decision toolName""".split()  # noqa: SIM905
    scalars = [True, False, 3, "", "deny", "ask", "x", "a(", "capgraph", "capgraph hook '", "${input:a}", "$A {env:B}"]

    def value(depth):
        kind = chance.randrange(5 if depth < 3 else 1)
        if kind > 1:
            return {chance.choice(keys): value(depth + 1) for _ in range(chance.randrange(4))}
        return [value(depth + 1) for _ in range(chance.randrange(3))] if kind else chance.choice(scalars)

    def table():
        entry = {chance.choice(["command", "url"]): chance.choice(scalars), chance.choice(keys): value(2)}
        listed = {chance.choice(["db", "capgraph"]): entry}
        return {chance.choice(keys[:4]): listed, chance.choice(keys): value(0), "permission": value(1)}

    names = [".mcp.json", ".claude.json", ".gemini/settings.json", ".config/opencode/opencode.json", "opencode.json"]
    names += [".codex/config.toml", ".codex/hooks.json", ".gemini/policies/a.toml", ".cursor/mcp.json"]
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 60))):
        folders = (project, Project(home))
        written = [
            chance.choice(folders).write(name, tomlkit.dumps(table()) if name.endswith(".toml") else table())
            for name in chance.sample(names, 3)
        ]
        faults(project, home)
        run(project, "lint", "--offline", status=None), run(project, "install", "--dry-run", status=None)
        for path in written:
            path.unlink()
