"""Sending the hook an event as each host words it, in this process, and reading the reply as that host would."""

import json
import os
import re
from collections import namedtuple
from contextlib import chdir

from click.testing import CliRunner

from capgraph.cli.main import capgraph

NAMES = {
    "claude": {"prompt": "UserPromptSubmit", "before": "PreToolUse", "after": "PostToolUse"},
    "codex": {"prompt": "UserPromptSubmit", "before": "PreToolUse", "after": "PostToolUse"},
    "gemini": {"prompt": "BeforeAgent", "before": "BeforeTool", "after": "AfterTool"},
    "opencode": {"prompt": "chat.message", "before": "tool.execute.before", "after": "tool.execute.after"},
}
SHELLS = {"claude": "Bash", "codex": "Bash", "gemini": "run_shell_command", "opencode": "bash"}


class Reply(namedtuple("Reply", "verdict reason command result input")):
    @property
    def approval(self):
        return re.search(r"approvals allow (\w+)", self.reason)[1]


def cli(project, *arguments, stdin=None, env=None):
    """Run a command in the project's folder, as a host or its user would."""
    with chdir(project):
        done = CliRunner().invoke(capgraph, ["--trust", *arguments], stdin, env, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def send(project, host, tool=None, given=None, *, moment="before", env=None, **fields):
    folder = {"directory" if host == "opencode" else "cwd": os.fspath(project)}
    event = {"hook_event_name": NAMES[host][moment], "session_id": "s", **folder, **fields}
    event |= {"tool_name": tool, "tool_input": given} if tool else {}
    env = {"CLAUDE_PROJECT_DIR": os.fspath(project), **(env or {})}
    reply = json.loads(cli(project, "hook", "--host", host, stdin=json.dumps(event), env=env))
    inner = reply.get("hookSpecificOutput", {})
    reason = inner.get("permissionDecisionReason") or reply.get("reason")
    changed = inner.get("updatedInput") or inner.get("tool_input") or reply.get("changes", {})
    result = (reply.get("result") or reason) if moment == "after" else None
    return Reply(
        inner.get("permissionDecision") or reply.get("decision"), reason, changed.get("command"), result, changed
    )


def shell(project, host, command, **fields):
    return send(project, host, SHELLS[host], {"command": command}, **fields)


def logged(home):
    return [json.loads(line) for log in home.rglob("audit.jsonl") for line in log.read_text().splitlines()]
