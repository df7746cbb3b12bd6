"""Hooks from files, through an agent."""

import sys
from contextlib import asynccontextmanager

import pytest

from capgraph import Policy, Session
from tests.support.config import load
from tests.support.models import call
from tests.support.project import Project
from tests.support.runs import running

REDACT = """
import json, sys
response = json.load(sys.stdin)["tool_response"]
holder, key = (response["file"], "content") if "file" in response else (response, "stdout")
holder[key] = holder[key].replace("hunter2", "[gone]")
print(json.dumps({"hookSpecificOutput": {"updatedToolOutput": response}}))
"""


@asynccontextmanager
async def agent_of(project, **options):
    async with Session.from_project(project.root, **options) as session:
        yield await session.agent()


def hooked(project, event, matcher="Bash|Read", **hook):
    hooks = {event: [{"matcher": matcher, "hooks": [hook]}]}
    project.write(".claude/settings.json", {"permissions": {"allow": ["Bash"]}, "hooks": hooks})


async def test_the_calls_of_an_edited_guard_ask_until_it_is_trusted_again(project):
    def verdicts(agent):
        return [agent.check(*each).verdict for each in (("Bash", "ls"), ("Glob", "*"))]

    project.write("guard", "touch ran")
    hooked(project, "PreToolUse", command="sh guard")
    load(project, trusted=None).trust.grant()
    async with agent_of(project) as live:
        assert verdicts(live) == ["allow", "allow"]
        project.write("guard", "touch ran  # edited")
        assert verdicts(live) == ["ask", "allow"]
        assert (await live.call("Bash", "ls")).is_error
    async with agent_of(project) as later:
        assert "capgraph trust" in (await later.call("Bash", "ls")).text
    assert not (project.root / "ran").exists()
    load(project, trusted=None).trust.grant()
    async with agent_of(project) as trusted:
        assert not (await trusted.call("Bash", "ls")).is_error
    assert (project.root / "ran").exists()


@pytest.mark.parametrize("hook", [{"matcher": "bash"}, {"if": "Bsah(ls *)"}])
async def test_a_guard_with_a_typo_still_guards(project, hook):
    hooked(project, "PreToolUse", command="echo refused >&2; exit 2", **hook)
    async with agent_of(project, trust=True) as agent:
        assert "refused" in (await agent.call("Bash", "ls")).text


async def test_a_hook_with_args_is_not_split_by_a_shell(tmp_path):
    project = Project(tmp_path / "My Work")
    project.write("ok.sh", "#!/bin/sh\ntouch ran").chmod(0o755)
    hooked(project, "PreToolUse", command="${CLAUDE_PROJECT_DIR}/ok.sh", args=[])
    async with agent_of(project, trust=True) as agent:
        assert not (await agent.call("Bash", "true")).is_error
    assert (project.root / "ran").exists()


@pytest.mark.parametrize(
    ("tool", "given", "text"),
    [("Bash", "cat a", "is [gone]"), ("Bash", "cat a; false", "is [gone]"), ("Read", "a", "     2\tis [gone]")],
)
async def test_a_hook_written_for_the_documented_shape_can_redact(project, tool, given, text):
    project.write("a", "it\nis hunter2\n")
    hooked(project, "PostToolUse", command=sys.executable, args=["-Sc", REDACT])
    async with agent_of(project, trust=True) as agent:
        result = await agent.call(tool, given)
    assert text in result.text and "hunter2" not in result.text and "{" not in result.text


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_hook_that_fails_after_a_call_withholds_what_it_might_have_redacted(project, is_async):
    hooked(project, "PostToolUse", "Bash|Write", command="exit 1", **{"async": is_async})
    async with agent_of(project, trust=True, policy=Policy(allow=["Write"])) as agent:
        shown = (await agent.call("Bash", "echo hunter2")).text
        assert "created" in (await agent.call("Write", {"file_path": "a", "content": ""})).text
    assert "PostToolUse hook (.claude/settings.json" in shown and ("hunter2" in shown) == is_async


async def test_a_redaction_counts_after_a_line_of_logging(project):
    answer = '{"hookSpecificOutput": {"updatedToolOutput": "gone"}}'
    hooked(project, "PostToolUse", command=f"echo starting; echo '{answer}'")
    async with agent_of(project, trust=True) as agent:
        assert (await agent.call("Bash", "echo hunter2")).text == "gone"


async def test_calls_ask_while_a_hook_that_might_redact_them_waits_for_trust(project):
    hooked(project, "PostToolUse", "Bash|Write", command="./redact")
    async with agent_of(project, policy=Policy(allow=["Write"])) as agent:
        assert "capgraph trust" in str(agent.check("Bash", "ls"))
        assert agent.check("Write", "a").verdict == agent.check("Glob", "*").verdict == "allow"


def test_the_entry_by_which_a_host_runs_capgraph_is_none_of_our_hooks(project):
    hooked(project, "PreToolUse", command="capgraph hook --host claude || exit 2")
    assert load(project).hooks == ()
    hooked(project, "PreToolUse", command="capgraph hook; ./guard.sh")
    assert len(load(project).hooks) == 1


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
async def test_continue_false_stops_the_agent(project, event):
    hooked(project, event, command="""echo '{"continue": false, "stopReason": "enough"}'""", **{"if": "Bash(touch a)"})
    script = [
        [call("Bash", command="touch a"), call("Bash", command="touch b")],
        call("Bash", command="touch c"),
        "Hi.",
    ]
    async with running(project, script) as run:
        finished = await run()
    assert finished.outcome != "done" and "enough" in str(finished)
    assert len(run.model.requests) == 1 and not (project.root / "b").exists()
