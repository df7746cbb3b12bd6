import json
import shlex

import pytest

from capgraph.core.agents import Launch
from capgraph.core.messages import Text, ToolResult
from capgraph.core.settings import Hook
from capgraph.policy.policy import Policy
from capgraph.policy.rules import parse_rule


def saying(event="PreToolUse", **specific):
    return Hook(event=event, command="echo " + shlex.quote(json.dumps({"hookSpecificOutput": specific})))


def guard(command, **fields):
    return Hook(event="PreToolUse", command=command, **fields)


ALLOWING = [saying(permissionDecision="allow"), saying("PermissionRequest", decision={"behavior": "allow"})]


async def test_a_hook_is_told_the_call(bench):
    bench.hooks, bench.launch = [guard('cat > "$CLAUDE_PROJECT_DIR/event.json"')], Launch("subagent")
    bench.transcript_path = "/state/main.jsonl"
    await bench.call("Read", file_path="a")
    event = json.loads((bench.root / "event.json").read_text())
    assert event["tool_input"] == {"file_path": f"{bench.root}/a"}
    assert event["transcript_path"] == "/state/main.jsonl"
    fields = ("session_id", "hook_event_name", "tool_name", "tool_use_id", "agent_type", "permission_mode")
    assert [event[field] for field in fields] == ["s1", "PreToolUse", "Read", "c0", "worker", "default"]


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
    tool = bench.add("work")
    bench.hooks, bench.launch = [*ALLOWING, hook], Launch(mode="bypassPermissions")
    assert told in (await bench.call("work")).result.text
    assert not tool.received


@pytest.mark.parametrize("hook", ALLOWING)
async def test_a_hook_answers_a_plain_ask_and_nothing_stricter(bench, hook):
    bench.hooks, bench.policy = [hook], Policy(deny=["Edit(denied)"], ask=["Edit(asked)"])
    for name in ("plain", "denied", "asked", ".mcp.json"):
        await bench.call("Write", file_path=name, content="x")
    bench.launch = Launch(mode="plan")
    await bench.call("Write", file_path="planned", content="x")
    assert [path.name for path in bench.root.iterdir()] == ["plain"]


@pytest.mark.spec("R45")
@pytest.mark.parametrize("event", ["PreToolUse", "PermissionRequest"])
async def test_a_rewrite_starts_over(bench, event):
    async def rewritten(**arguments):
        answer = {"permissionDecision": "allow", "updatedInput": arguments}
        if event == "PermissionRequest":
            answer = {"decision": {"behavior": "allow", "updatedInput": arguments}}
        bench.hooks = [saying(event, **answer), guard("! grep -q guarded || exit 2")]
        return (await bench.call("Write", file_path="original", content="x")).result.text

    bench.policy = Policy(deny=["Edit(./denied)"])
    assert "Edit(./denied)" in await rewritten(file_path="sub/../denied", content="x")
    assert "blocked by a PreToolUse hook" in await rewritten(file_path="guarded", content="x")
    assert "Invalid input" in await rewritten(file_path="invalid")
    await rewritten(file_path="fine", content="x")
    assert [path.name for path in bench.root.iterdir()] == ["fine"]


@pytest.mark.parametrize(
    ("fields", "fires"),
    [
        ({"matcher": "Edit|Read"}, True),
        ({"matcher": "Rea"}, False),
        ({"matcher": "^Re.*"}, True),
        ({"matcher": "(broken"}, True),
        ({"condition": parse_rule("Read(*.md)")}, True),
        ({"condition": parse_rule("Read(*.py)")}, False),
    ],
)
async def test_which_hooks_fire(bench, project, fields, fires):
    project.write("a.md", "text")
    bench.hooks = [guard("exit 2", **fields)]
    assert (await bench.call("Read", file_path="a.md")).result.is_error == fires


async def test_hooks_after_a_call_add_to_its_result_and_cannot_fail_it(bench):
    bench.add("work")
    bench.hooks = [
        saying(additionalContext="before"),
        saying("PostToolUse", additionalContext="after", updatedToolOutput="redacted"),
        Hook(event="PostToolUse", command='grep -o \'"tool_response":"ok"\' >&2; exit 2'),
        Hook(event="PostToolUse", command="exit 1"),
    ]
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
    bench.add("work", lambda arguments, context: secret, server=server, access="free")
    bench.hooks = [saying("PostToolUse", updatedMCPToolOutput=output)]
    result = (await bench.call("work")).result
    assert (result.text, result.structured) == (text, structured)


async def test_a_guard_that_rewrote_still_sees_a_later_rewrite(bench):
    tool = bench.add("work")
    first = saying(updatedInput={"step": "one"}).command
    bench.hooks = [guard(f"grep -q forbidden && exit 2; {first}"), saying(updatedInput={"step": "forbidden"})]
    assert "blocked by" in (await bench.call("work")).result.text
    bench.hooks[1] = saying(updatedInput={"step": "two"})
    await bench.call("work")
    assert tool.received == [{"step": "two"}]


@pytest.mark.parametrize(("path", "written"), [("src/a.js", True), ("vendor/pkg/src/n.js", False)])
async def test_a_hook_allows_only_what_its_condition_would_as_an_allow_rule(bench, path, written):
    bench.hooks = [guard(ALLOWING[0].command, condition=parse_rule("Edit(src/**)"))]
    await bench.call("Write", file_path=path, content="x")
    assert (bench.root / path).exists() == written
