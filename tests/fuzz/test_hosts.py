"""Damaged events, patches and configuration files of other hosts."""

import errno
import json
import os
from contextlib import chdir

import pytest
import tomlkit

from tests.fuzz.damage import PIECES, damaged, damaged_text, rounds
from tests.hosts.events import NAMES
from tests.support.config import load
from tests.support.project import InProcess

pytestmark = pytest.mark.slow

PATCH = "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n@@\n-a\n+b\n*** Add File: c\n+c\n*** End Patch"
FIELDS = {
    **dict.fromkeys(("file_path", "filePath", "notebook_path"), "src/a.py"),
    **dict.fromkeys(("path", "dir_path", "workdir"), "src"),
    **dict.fromkeys(("old_string", "new_string", "oldString", "newString", "content", "pattern", "query"), "a"),
    **dict.fromkeys(("subagent_type", "agent_name", "agent_type", "server", "name", "description", "message"), "wiki"),
    **dict.fromkeys(("url", "prompt", "uri"), "https://a.test/b"),
    "command": "cat src/a.py",
    "patchText": PATCH,
    "glob": "*.py",
    "include": ["src/a.py"],
    "edits": [],
}
EVENT = {
    **dict.fromkeys(("session_id", "tool_use_id", "call_id", "prompt", "agent_type"), "one"),
    "transcript_path": "chats/one.jsonl",
    "permission_mode": "default",
    "servers": ["wiki"],
    "text": "hr/pay:\n  Line 1: a",
    "tool_response": {"llmContent": "File: hr/pay\nL1: a", "filenames": ["hr/pay", "src/a.py"]},
}
TOOLS = {
    "claude": """Bash PowerShell Read Write Edit NotebookEdit Glob Grep WebFetch Agent Task Monitor MultiEdit
        NotebookRead LSP LS ReadMcpResourceTool""",
    "codex": "Bash apply_patch view_image spawn_agent read_mcp_resource",
    "gemini": """run_shell_command read_file read_many_files write_file replace list_directory glob grep_search
        search_file_content web_fetch read_mcp_resource google_web_search activate_skill invoke_agent""",
    "opencode": "bash read lsp write edit apply_patch list glob grep webfetch websearch skill task read_mcp_resource",
}
SYSTEM_ERRORS = tuple(map(os.strerror, errno.errorcode))


def answered(project, *arguments, event=None):
    """The command succeeds, or gives a reason of its own. An error that the system raised is no such reason."""
    with chdir(project):
        done = InProcess(project.root).cli(*arguments, stdin=json.dumps(event))
    assert done.returncode == 0 or (done.returncode == 2 and done.stderr and "[Errno" not in done.stderr)
    assert not done.stderr.rstrip().endswith(SYSTEM_ERRORS), done.stderr
    return done


@pytest.mark.parametrize("host", TOOLS)
def test_an_event_is_answered_or_refused_with_a_reason(project, host):
    project.write("src/a.py", "a"), project.write("hr/pay", "a")
    project.permissions(deny=["Read(hr/**)"])
    project.write("capgraph.toml", 'flow.enabled = true\nquotas = [{ tool = "Bash", max = 1000000 }]')
    root = str(project.root)
    for rng in rounds(40):
        tool = rng.choice([*TOOLS[host].split(), "mcp__wiki__find", "wiki_find"])
        given = FIELDS | ({"command": PATCH} if tool == "apply_patch" else {})
        event = EVENT | {"cwd": root, "directory": root, "tool_name": tool, "tool_input": given}
        for _ in range(rng.randrange(3)):
            event = event | changed if isinstance(changed := damaged(rng, event), dict) else event
        for _ in range(8):
            given = changed if isinstance(changed := damaged(rng, given), dict) and changed else given
        for name in NAMES[host].values():
            answered(project, "hook", "--host", host, event=event | {"hook_event_name": name, "tool_input": given})


def test_a_listing_of_another_shape_is_refused_with_a_reason(project):
    project.write("hr/pay", "a"), project.permissions(deny=["Read(hr/**)"])
    event = {"hook_event_name": "PostToolUse", "cwd": str(project.root), "tool_name": "Glob", "tool_response": "hr/pay"}
    done = answered(project, "hook", event=event | {"tool_input": {"pattern": "**"}})
    assert done.returncode == 2 and "cannot be checked" in done.stderr


def test_a_header_for_a_denied_file_is_found_anywhere_in_a_patch(project):
    project.permissions(allow=["Edit"], deny=["Edit(hr/**)"])
    for rng in rounds(20):
        lines = damaged_text(rng, PATCH.replace("a.py", "d"), [*"*+-@: \t\r\n", "*** End Patch\n"]).split("\n")
        kind = rng.choice(["Add File", "Update File", "Delete File", "Move to"])
        path, (before, after) = rng.choice(["hr/a", "./x/../hr/a"]), rng.choices(["", " ", "\t", "\r", "\xa0"], k=2)
        lines.insert(rng.randint(0, len(lines)), f"{before}*** {kind}: {path}{after}")
        event = {
            "directory": str(project.root),
            "tool_name": "apply_patch",
            "tool_input": {"patchText": "\n".join(lines)},
        }
        done = answered(project, "hook", "--host", "opencode", event=event)
        assert done.returncode == 2 or json.loads(done.stdout)["decision"] == "deny", lines


ENTRY = {"command": "db", "args": ["$A", "{env:B}"], "env": {"A": "b"}, "timeout": 900, "oauth": {"scope": "a"}}
CODEX = {"env_vars": [{"name": "A"}], "startup_timeout_ms": 5, "tools": {"drop": {"approval_mode": "prompt"}}}
POLICY = {"toolName": ["run_shell_command"], "commandPrefix": "git", "mcpName": "db", "decision": "deny", "priority": 1}
FILES = {
    ".codex/config.toml": {"sandbox_mode": "read-only", "mcp_servers": {"db": ENTRY | CODEX}},
    ".gemini/policies/a.toml": {"rule": [POLICY, POLICY | {"decision": "allow", "priority": 2}]},
    ".gemini/settings.json": {
        "mcp": {"allowed": ["db"], "excluded": ["web"]},
        "mcpServers": {"db": ENTRY, "web": {"httpUrl": "https://a.test/mcp"}},
        "tools": {"exclude": ["mcp_db_drop", "ShellTool(git push)"], "core": ["glob"]},
    },
    "opencode.json": {
        "mcp": {"db": {"type": "local", "command": ["db", "{file:key}"], "timeout": 5}},
        "tools": {"db_*": False},
        "permission": {"bash": {"*": "ask", "git *": "deny"}, "read": {"$HOME/*.env": "deny"}, "db_a": "allow"},
        "agent": {"plan": {"tools": {"edit": False}}},
    },
}


def test_a_hosts_file_loads_or_says_what_to_mend(project):
    for rng in rounds(150):
        name = rng.choice([*FILES])
        table = damaged(rng, damaged(rng, FILES[name]))
        try:
            text = tomlkit.dumps(table) if name.endswith(".toml") else json.dumps(table, indent=1)
        except (TypeError, ValueError):  # TOML has no null
            continue
        project.write(name, damaged_text(rng, text) if rng.random() < 0.5 else text)
        config = load(project, **{rng.choice(["mcp_files", "settings_files"]): [name]})
        assert all(found.source and found.remedy for found in config.diagnostics), text


@pytest.mark.filterwarnings("ignore:invalid .*escape")
def test_codex_rules_are_translated_or_refused(project):
    def install(rules):
        project.write(".codex/rules/a.rules", rules.encode())
        return answered(project, "install", "codex", "--dry-run")

    rule = 'prefix_rule(pattern=["git", ["push", "pull"]], decision="forbidden")'
    for rng in rounds(300):
        install(damaged_text(rng, rule, [*PIECES, "-" * 20_000, '["a", "b"], ' * 60]))
    assert "a.rules" not in install(rule).stderr
    assert "add a rule to capgraph.toml" in install(rule.replace('"git", ', '["a", "b"], ' * 60)).stderr
