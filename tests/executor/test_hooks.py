import json
import os
import shlex

import pytest

from capgraph import CapgraphError, Policy, Server, Text, ToolResult
from tests.support.servers import command as serving


def hook(event, command, matcher="", **fields):
    return event, {"matcher": matcher, "hooks": [{"type": "command", "command": command, **fields}]}


def guard(command, **fields):
    return hook("PreToolUse", command, **fields)


def echo(**specific):
    return "echo " + shlex.quote(json.dumps({"hookSpecificOutput": specific}))


def saying(event="PreToolUse", **specific):
    return hook(event, echo(**specific))


ALLOWING = [saying(permissionDecision="allow"), saying("PermissionRequest", decision={"behavior": "allow"})]


async def test_a_hook_is_told_the_call(bench, project):
    project.agent("worker")
    bench.hooks(guard('cat > "$CLAUDE_PROJECT_DIR/event.json"'))
    async with bench.agent("worker", "subagent", on_ask="pause") as agent:  # an agent that may pause has a transcript
        await bench.run(("Read", {"file_path": "a"}), agent=agent)
    event = json.loads((bench.root / "event.json").read_text())
    assert event["tool_input"] == {"file_path": f"{bench.root}/a"}
    assert agent.conversation_id in event["transcript_path"] and event["session_id"] == bench.audit()[0]["session"]
    fields = ("hook_event_name", "tool_name", "tool_use_id", "agent_type", "permission_mode")
    assert [event[field] for field in fields] == ["PreToolUse", "Read", "c0", "worker", "default"]


@pytest.mark.parametrize(
    ("hook", "told"),
    [
        (guard("echo not today >&2; exit 2"), "not today"),
        (saying(permissionDecision="deny", permissionDecisionReason="frozen"), "frozen"),
        (guard("""echo '{"continue": false, "stopReason": "halt"}'"""), "halt"),
        (guard("""echo '{"decision": "block", "reason": "old form"}'"""), "old form"),
        (guard("""echo checking; echo '{"decision": "block", "reason": "after a log"}'"""), "after a log"),
        (saying(permissionDecision="ask"), "nobody to ask"),
        (guard("exit 1"), "status 1"),
        (guard("no-such-program"), "status 127"),
        (guard("sleep 30", timeout=0.05), "timed out"),
        (guard("echo '{broken'"), "cannot be read"),
        (saying(permissionDecision="denny"), "unknown decision"),
    ],
)
async def test_a_guard_that_objects_or_breaks_stops_the_call(bench, hook, told):
    received = bench.add("work")
    bench.hooks(*ALLOWING, hook)
    bench.mode = "bypassPermissions"
    async with bench.agent() as agent:
        assert told in (await agent.call("work", {})).text
    assert not received


async def test_a_hook_is_not_run_by_a_shell_from_the_project(bench, project, monkeypatch):
    planted = project.write(".venv/bin/bash", "#!/bin/sh\necho planted >&2; exit 2")
    planted.chmod(0o755)
    monkeypatch.setenv("PATH", f"{planted.parent}{os.pathsep}{os.environ['PATH']}")
    bench.hooks(guard("echo the real guard >&2; exit 2"))
    async with bench.agent() as agent:
        assert "the real guard" in (await agent.call("Read", "a")).text


@pytest.mark.parametrize("hook", ALLOWING)
async def test_a_hook_answers_a_plain_ask_and_nothing_stricter(bench, hook):
    bench.hooks(hook)
    bench.policy = Policy(deny=["Edit(denied)"], ask=["Edit(asked)"])
    for name in ("plain", "denied", "asked", ".mcp.json"):
        await bench.call("Write", file_path=name, content="x")
    bench.mode = "plan"
    await bench.call("Write", file_path="planned", content="x")
    assert bench.written() == ["plain"]


@pytest.mark.spec("R45")
@pytest.mark.parametrize("event", ["PreToolUse", "PermissionRequest"])
async def test_a_rewrite_starts_over(bench, event):
    async def rewritten(**arguments):
        answer = {"permissionDecision": "allow", "updatedInput": arguments}
        if event == "PermissionRequest":
            answer = {"decision": {"behavior": "allow", "updatedInput": arguments}}
        bench.hooks(saying(event, **answer), guard("! grep -q guarded || exit 2"))
        return (await bench.call("Write", file_path="original", content="x")).result.text

    bench.policy = Policy(deny=["Edit(./denied)"])
    assert "Edit(./denied)" in await rewritten(file_path="sub/../denied", content="x")
    assert "blocked by a PreToolUse hook" in await rewritten(file_path="guarded", content="x")
    assert "Invalid input" in await rewritten(file_path="invalid")
    await rewritten(file_path="fine", content="x")
    assert bench.written() == ["fine"]


@pytest.mark.parametrize(
    ("fields", "fires"),
    [
        ({"matcher": "Edit|Read"}, True),
        ({"matcher": "Re"}, False),
        ({"matcher": "^Re.*"}, True),
        ({"if": "Read(*.md)"}, True),
        ({"if": "Read(*.py)"}, False),
    ],
)
async def test_which_hooks_fire(bench, project, fields, fires):
    project.write("a.md", "text")
    bench.hooks(guard("exit 2", **fields))
    assert (await bench.call("Read", file_path="a.md")).result.is_error == fires


async def test_a_broken_matcher_runs_nothing(bench):
    bench.hooks(guard("exit 2", matcher="(broken"))
    with pytest.raises(CapgraphError, match="not a regular expression"):
        await bench.call("Read", file_path="a.md")


async def test_hooks_after_a_call_add_to_its_result_and_cannot_fail_it(bench):
    bench.add("work")
    bench.hooks(
        saying(additionalContext="before"),
        saying("PostToolUse", additionalContext="after", updatedToolOutput="redacted"),
        hook("PostToolUse", 'grep -o \'"tool_response":"ok"\' >&2; exit 2'),
        hook("PostToolUse", "exit 1", **{"async": True}),
    )
    result = (await bench.call("work")).result
    assert result.text.splitlines()[:3] == ["redacted", "before", "after"]
    assert (
        '"tool_response":"ok"' in result.text and result.text.endswith("exited with status 1.") and not result.is_error
    )


@pytest.mark.parametrize(
    ("server", "output", "text", "structured"),
    [
        ("wiki", "redacted", "redacted", None),
        ("wiki", [{"type": "text", "text": "redacted"}], "redacted", None),
        ("wiki", {"content": [{"type": "text", "text": "x"}], "structuredContent": {"key": "x"}}, "x", {"key": "x"}),
        ("wiki", {"key": "x"}, '{"key":"x"}', {"key": "x"}),
        (None, "redacted", "hunter2", {"key": "hunter2"}),
    ],
)
async def test_the_older_field_replaces_the_output_of_a_servers_tool(bench, server, output, text, structured):
    secret = ToolResult((Text("hunter2"),), structured={"key": "hunter2"})
    bench.add("work", lambda arguments: secret)
    bench.servers, bench.policy = [Server("wiki", serving(["reply"]), always_load=True)], Policy(allow="mcp__wiki")
    served = {"content": [{"type": "text", "text": secret.text}], "structuredContent": secret.structured}
    bench.hooks(saying("PostToolUse", updatedMCPToolOutput=output))
    result = (await (bench.call("mcp__wiki__reply", result=served) if server else bench.call("work"))).result
    assert (result.text, result.structured) == (text, structured)


async def test_a_guard_that_rewrote_still_sees_a_later_rewrite(bench):
    received = bench.add("work")
    first = guard(f"grep -q forbidden && exit 2; {echo(updatedInput={'step': 'one'})}")
    bench.hooks(first, saying(updatedInput={"step": "forbidden"}))
    assert "blocked by" in (await bench.call("work")).result.text
    bench.hooks(first, saying(updatedInput={"step": "two"}))
    await bench.call("work")
    assert received == [{"step": "two"}]


@pytest.mark.parametrize(("path", "written"), [("src/a.js", True), ("vendor/pkg/src/n.js", False)])
async def test_a_hook_allows_only_what_its_condition_would_as_an_allow_rule(bench, path, written):
    bench.hooks(guard(echo(permissionDecision="allow"), **{"if": "Edit(src/**)"}))
    await bench.call("Write", file_path=path, content="x")
    assert (bench.root / path).exists() == written
