"""Damaged events, patches and configuration files of other hosts."""

import json
from contextlib import chdir, suppress

import pytest
import tomlkit

from capgraph.config.dialects.codex import translate_rules
from capgraph.config.load import Overrides
from capgraph.config.syntax.nodes import Malformed
from capgraph.core.diagnostics import CapgraphError
from capgraph.hosts.hook import respond
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.tickets import HookOptions
from tests.fuzz.damage import PIECES, damaged, damaged_text, rounds
from tests.hosts.events import NAMES
from tests.support.config import load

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


@pytest.mark.parametrize("host", HOSTS)
def test_an_event_is_answered_or_refused_with_a_reason(project, host):
    project.write("src/a.py", "a"), project.write("hr/pay", "a")
    project.permissions(deny=["Read(hr/**)"])
    project.write("capgraph.toml", 'flow.enabled = true\nquotas = [{ tool = "Bash", max = 1000000 }]')
    options, root = HookOptions(str(project.root), True, Overrides()), str(project.root)
    for rng in rounds(40):
        tool = rng.choice([*HOSTS[host].tools, "mcp__wiki__find", "wiki_find"])
        given = FIELDS | ({"command": PATCH} if tool == "apply_patch" else {})
        event = EVENT | {"cwd": root, "directory": root, "tool_name": tool, "tool_input": given}
        for _ in range(rng.randrange(3)):
            event = event | changed if isinstance(changed := damaged(rng, event), dict) else event
        for _ in range(8):
            given = changed if isinstance(changed := damaged(rng, given), dict) and changed else given
        for name in NAMES[host].values():
            with chdir(project), suppress(CapgraphError):
                json.dumps(respond(HOSTS[host], event | {"hook_event_name": name, "tool_input": given}, options))


def test_a_listing_of_another_shape_is_refused_with_a_reason(project):
    project.write("hr/pay", "a"), project.permissions(deny=["Read(hr/**)"])
    event = {"hook_event_name": "PostToolUse", "cwd": str(project.root), "tool_name": "Glob", "tool_response": "hr/pay"}
    with pytest.raises(CapgraphError, match="cannot be checked"):
        respond(HOSTS["claude"], event | {"tool_input": {"pattern": "**"}}, HookOptions(None, True, Overrides()))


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
        with suppress(CapgraphError):
            assert respond(HOSTS["opencode"], event, HookOptions(None, True, Overrides()))["decision"] == "deny", lines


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
def test_codex_rules_are_translated_or_refused():
    rule = 'prefix_rule(pattern=["git", ["push", "pull"]], decision="forbidden")'
    for rng in rounds(300):
        with suppress(Malformed):
            translate_rules(damaged_text(rng, rule, [*PIECES, "-" * 20_000, '["a", "b"], ' * 60]))
    assert translate_rules(rule.replace('"git", ', '["a", "b"], ' * 60)).gaps
