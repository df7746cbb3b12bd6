"""Each host's events, as they were recorded from the real program. `test_real_hosts.py` runs the programs."""

import json

import pytest

from tests.hosts.events import NAMES, cli, logged, send, shell

CANNOT_ASK = ["codex", "gemini", "opencode", "claude"]
UNATTENDED = {"CLAUDE_CODE_SESSION_ATTENDED": "0"}
POLICY = """
    [permissions]
    deny = ["Read(.env)", "Edit(locked/**)", "Bash(git push *)", "WebFetch(domain:bad.test)", "Agent(spy)",
            "mcp__my-db__drop-all", "WebSearch"]
    allow = ["Edit(src/**)", "WebFetch(domain:good.test)", "mcp__my-db"]
    """


@pytest.fixture(autouse=True)
def policy(project):
    project.write("capgraph.toml", POLICY)
    project.write(".env", "TOKEN=1")
    project.write("src/a.py", "TOKEN = None")


def patch(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch\n"])


def outcome(reply):
    """Codex lets a call go on when the hook says nothing."""
    return "ask" if "approvals allow" in (reply.reason or "") else reply.verdict or "silent"


@pytest.mark.parametrize(
    ("host", "tool", "given", "expected"),
    [
        ("claude", "Monitor", {"command": "git push", "description": "d"}, "deny"),
        ("claude", "Monitor", {"ws": {"url": "wss://bad.test"}}, "ask"),
        ("claude", "LSP", {"operation": "hover", "filePath": ".env"}, "deny"),
        ("claude", "EnterWorktree", {}, "ask"),
        ("claude", "TaskList", {}, "silent"),
        ("codex", "apply_patch", {"command": patch("*** Add File: src/b.py", "+x")}, "silent"),
        ("codex", "apply_patch", {"command": patch("*** Add File: src/b", "+x", "*** Delete File: locked/a")}, "deny"),
        ("codex", "apply_patch", {"command": patch("*** Update File: src/a.py", "*** Move to: locked/a")}, "deny"),
        ("codex", "apply_patch", {"command": patch("*** Add File: src/b", " *** Add File: locked/a \r", "+x")}, "deny"),
        ("codex", "apply_patch", {"command": patch("*** Update File: README", "@@", "-a", "+b")}, "ask"),
        ("codex", "view_image", {"path": ".env"}, "deny"),
        ("codex", "spawn_agent", {"agent_type": "spy", "message": "m"}, "deny"),
        ("codex", "mcp__my_db__drop_all", {}, "deny"),
        ("codex", "mcp__my_db__find", {}, "silent"),
        ("codex", "mcp__my_db2__find", {}, "ask"),
        ("codex", "multi_agent_v1wait_agent", {"targets": []}, "silent"),
        ("codex", "collaborationspawn_agent", {"agent_type": "spy", "message": "m"}, "deny"),
        ("codex", "js_repl", {}, "ask"),
        ("gemini", "run_shell_command", {"command": "cat ../.env", "dir_path": "src"}, "deny"),
        ("gemini", "read_file", {"file_path": "src/a.py"}, "allow"),
        ("gemini", "read_many_files", {"include": ["src/a.py", ".env"]}, "deny"),
        ("gemini", "read_many_files", {"include": ["**"]}, "ask"),
        ("gemini", "replace", {"file_path": "locked/a", "old_string": "", "new_string": "b"}, "deny"),
        ("gemini", "web_fetch", {"prompt": "Compare https://good.test/a with https://bad.test/b"}, "deny"),
        ("gemini", "web_fetch", {"prompt": "Summarise https://good.test/a"}, "allow"),
        ("gemini", "google_web_search", {"query": "q"}, "deny"),
        ("gemini", "invoke_agent", {"agent_name": "spy", "prompt": "p"}, "deny"),
        ("gemini", "read_mcp_resource", {"uri": "wiki:docs://a", "server": "capgraph"}, "ask"),
        ("gemini", "save_memory", {"fact": "f"}, "ask"),
        ("opencode", "bash", {"command": "cat ../.env", "workdir": "src"}, "deny"),
        ("opencode", "write", {"filePath": "src/b.py", "content": ""}, "allow"),
        ("opencode", "apply_patch", {"patchText": patch("*** Delete File: locked/a")}, "deny"),
        ("opencode", "webfetch", {"url": "https://bad.test", "format": "text"}, "deny"),
        ("opencode", "task", {"subagent_type": "spy", "prompt": "p", "description": "d"}, "deny"),
        ("opencode", "my-db_drop-all", {}, "deny"),
        ("opencode", "capgraph_x_find", {}, "ask"),
        ("opencode", "todowrite", {"todos": []}, "silent"),
    ],
)
def test_a_hosts_tool_is_judged_as_ours(project, host, tool, given, expected):
    servers = ["capgraph", "capgraph_x", "my", "my-db"]
    assert outcome(send(project, host, tool, given, servers=servers)) == expected


@pytest.mark.parametrize("host", CANNOT_ASK)
def test_where_a_host_cannot_ask_an_approval_lets_that_call_through_once(project, home, host):
    refused = shell(project, host, "make", env=UNATTENDED)
    assert refused.verdict == "deny" and shell(project, host, "make", env=UNATTENDED).approval == refused.approval
    cli(project, "approvals", "allow", refused.approval, "--by", "ana")
    others = [("make all", "s"), ("make", "another"), ("make", "s"), ("make", "s")]
    replies = [shell(project, host, command, session_id=session, env=UNATTENDED) for command, session in others]
    assert [reply.verdict == "deny" for reply in replies] == [True, True, False, True]
    [allowed] = [line for line in logged(home) if line["outcome"] == "allowed"]
    assert (allowed["host"], allowed["tool"], allowed["approved_by"]) == (host, "Bash", "ana")


def test_an_approval_covers_fields_that_the_translation_drops(project):
    edit = {"filePath": "README", "oldString": "a", "newString": "b"}
    cli(project, "approvals", "allow", send(project, "opencode", "edit", edit).approval)
    assert send(project, "opencode", "edit", edit | {"replaceAll": True}).verdict == "deny"
    assert send(project, "opencode", "edit", edit).verdict == "allow"


def test_a_patch_that_codex_gets_as_a_command_is_one_edit(project, home):
    text = patch("*** Add File: README", "+x")
    command = f"apply_patch <<'END'\n{text}END"
    cli(project, "approvals", "allow", shell(project, "codex", command, tool_use_id="1").approval)
    assert shell(project, "codex", command, tool_use_id="2").verdict is None
    for moment in ("before", "after"):
        ids = {"tool_use_id": "3", "parent_tool_use_id": "2"}
        assert send(project, "codex", "apply_patch", {"command": text}, moment=moment, **ids).verdict is None
    assert [line["outcome"] for line in logged(home)] == ["pending", "allowed", "succeeded"]
    assert [line["call"] for line in logged(home)] == ["1", "2", "2"]
    assert "git push" in shell(project, "codex", command.replace("+x", "END\ngit push")).reason


def test_what_the_host_asked_is_logged_when_it_has_run(project, home):
    assert shell(project, "claude", "make", tool_use_id="1").verdict == "ask"
    shell(project, "claude", "make", tool_use_id="1", moment="after", hook_event_name="PostToolUseFailure")
    assert [(line["call"], line["outcome"]) for line in logged(home)] == [
        ("1", outcome) for outcome in ("pending", "allowed", "failed")
    ]


def test_codexs_workdir_does_not_choose_the_policy_nor_its_mode_loosen_it(project, tmp_path):
    assert shell(project, "codex", f"cat {project.root}/.env", cwd=str(tmp_path)).reason.count("Read(.env)") == 1
    assert outcome(shell(project, "codex", "make", permission_mode="bypassPermissions")) == "ask"


@pytest.mark.parametrize(
    ("host", "tool", "fields"),
    [
        ("claude", "mcp__capgraph__db__find", {"mcp_server": {"name": "capgraph"}}),
        ("codex", "mcp__capgraph__db__find", {}),
        ("gemini", "mcp_capgraph_db__find", {"mcp_context": {"server_name": "capgraph", "tool_name": "db__find"}}),
        ("opencode", "capgraph_db__find", {"servers": ["capgraph"]}),
    ],
)
def test_a_call_to_the_gateway_is_left_to_the_gateway(project, home, host, tool, fields):
    assert send(project, host, tool, {"a": 1}, **fields).verdict in ("allow", None)
    send(project, host, tool, {"a": 1}, moment="after", **fields)
    assert logged(home) == [] and json.loads(cli(project, "approvals", "--json")) == {"approvals": []}


@pytest.mark.parametrize("uri", ["docs://a", "capgraph:docs://a"])
def test_geminis_resource_goes_to_the_gateway_which_alone_judges_it(project, home, uri):
    reply = send(project, "gemini", "read_mcp_resource", {"uri": uri})
    assert (reply.verdict, reply.input, logged(home)) == ("allow", {"uri": "capgraph:docs://a"}, [])


@pytest.mark.parametrize(("tool", "path"), [("read_file", "%2Eenv"), ("write_file", "@locked/a"), ("replace", "a.py")])
def test_a_path_that_gemini_would_take_for_another_is_refused(project, tool, path):
    given = {"file_path": path, "content": "", "old_string": "a", "new_string": "b"}
    with pytest.raises(AssertionError, match="absolute path"):
        send(project, "gemini", tool, given)
    project.write("@types/a.py", "a")
    assert send(project, "gemini", tool, given | {"file_path": "@types/a.py"}).verdict


def test_a_text_that_the_host_cut_inside_a_character_is_read(project):
    assert send(project, "opencode", "write", {"filePath": "src/b", "content": "\ud83d"}).verdict == "allow"


def test_a_restriction_that_nearly_names_a_hosts_mcp_tool_asks_until_the_tool_is_allowed_by_name(project):
    assert send(project, "claude", "mcp__my-db__drop-al", {}).verdict == "ask"
    assert send(project, "claude", "mcp__my-db__find", {}).verdict == "allow"
    project.write("capgraph.toml", POLICY.replace('"mcp__my-db"', '"mcp__my-db__drop-al"'))
    assert send(project, "claude", "mcp__my-db__drop-al", {}).verdict == "allow"


def test_a_list_of_files_loses_the_denied_ones(project):
    text = f"Found 2 file(s):\n{project.root}/.env\n{project.root}/src/a.py"
    for host, fields in (("gemini", {"tool_response": {"llmContent": text}}), ("opencode", {"text": text})):
        result = send(project, host, "glob", {"pattern": "**"}, moment="after", **fields).result
        assert "src/a.py" in result and ".env" not in result


def test_a_search_loses_its_denied_files_and_does_not_tell_that_they_matched(project):
    def gemini(text):
        response = {"llmContent": text}
        return send(project, "gemini", "grep_search", {"pattern": "T"}, moment="after", tool_response=response).result

    assert send(project, "gemini", "grep_search", {"pattern": "T"}).verdict == "allow"
    both = gemini("Found 2 matches:\n---\nFile: .env\nL1: TOKEN=1\n---\nFile: src/a.py\nL1: TOKEN = None\n---")
    assert "L1: TOKEN = None" in both and "TOKEN=1" not in both and ".env" not in both
    assert gemini("Found 2 files with matches:\n.env\nsrc/a.py").startswith("src/a.py\n\n(")
    assert gemini("Found 1 match:\n---\nFile: .env\nL1: TOKEN=1\n---") == gemini("No matches found for T")

    text = f"Found 2 matches\n{project.root}/.env:\n  Line 1: TOKEN=1\n\n{project.root}/src/a.py:\n  Line 1: TOKEN = No"
    result = send(project, "opencode", "grep", {"pattern": "T"}, moment="after", text=text).result
    assert "TOKEN = No" in result and "TOKEN=1" not in result
    assert send(project, "opencode", "grep", {"pattern": "T", "path": "src"}, moment="after", text=text).result is None


def test_a_hosts_own_plans_and_output_are_left_to_it(project, home):
    fields = {"transcript_path": str(home / ".claude/projects/p/s.jsonl"), "permission_mode": "plan"}
    paths = (".claude/plans/a.md", ".claude/plans/../settings.json", ".claude/projects/other/memory/a.md")
    replies = [send(project, "claude", "Write", {"file_path": str(home / at), "content": ""}, **fields) for at in paths]
    assert [reply.verdict for reply in replies] == [None, "deny", "deny"]


@pytest.mark.parametrize("host", NAMES)
def test_an_event_that_we_do_not_know_blocks(project, host):
    done = project.cli("hook", "--host", host, stdin=json.dumps({"hook_event_name": "BeforeEverything"}))
    assert done.returncode == 2 and NAMES[host]["before"] in done.stderr
