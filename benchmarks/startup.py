"""`check` and `hook` as whole processes, against a bare interpreter: in a starter project, and with 1,000 rules."""

import json
import os
import sys
from functools import partial

from benchmarks.measure import CAPGRAPH, Row, finish, in_turn, milliseconds, new_folder

ROUNDS = 40
RULES = 1000
COMMAND = "git -C . status --short && npm run task1 | tail -n 5"
SHAPES = [
    ("allow", "Bash(tool{n} run *)"),
    ("allow", "Bash(npm run task{n}:*)"),
    ("allow", "Bash(git verb{n} *)"),
    ("allow", "mcp__tracker__tool{n}"),
    ("allow", "Edit(./generated{n}/**)"),
    ("ask", "Bash(deploy{n} * production)"),
    ("deny", "Bash(git danger{n} --force *)"),
    ("deny", "Bash(program{n} *)"),
    ("deny", "Read(./private{n}/**)"),
    ("deny", "Edit(./frozen{n}.yaml)"),
]


def furnish(root, *, crowded):
    """A crowded project also has five agents, a server and the sandbox on."""
    permissions = {}
    for n in range(RULES):
        verdict, shape = SHAPES[n % len(SHAPES)]
        permissions.setdefault(verdict, []).append(shape.format(n=n))
    sandbox = {"enabled": crowded, "autoAllowBashIfSandboxed": False}
    (root / ".claude/agents").mkdir(parents=True)
    (root / ".claude/settings.json").write_text(json.dumps({"permissions": permissions, "sandbox": sandbox}, indent=2))
    if crowded:
        (root / ".mcp.json").write_text(json.dumps({"mcpServers": {"tracker": {"command": "never-started"}}}))
        for n in range(5):
            header = f"name: agent{n}\ndescription: Reviews part {n}.\ntools: Read, Grep, Bash(git diff *)"
            (root / f".claude/agents/agent{n}.md").write_text(f"---\n{header}\n---\nReview the change.\n")
    finish([*CAPGRAPH, "-C", root, "trust", "--yes"])
    return root


def starter_rows():
    root = new_folder()
    for command in (["init"], ["trust", "--yes"]):
        finish([*CAPGRAPH, *command], cwd=root)
    event = json.dumps({"session_id": "a", "cwd": str(root), "tool_name": "Bash", "tool_input": {"command": COMMAND}})
    hook = partial(finish, [*CAPGRAPH, "hook"], input=event, cwd=root)
    for _ in range(10):  # the second starts the resident process
        assert "exec --call" in hook()
    bare, usual, alone = in_turn(
        ROUNDS,
        partial(milliseconds, finish, [sys.executable, "-c", "pass"]),
        partial(milliseconds, hook),
        partial(milliseconds, hook, env=os.environ | {"CAPGRAPH_RESIDENT": "0"}),
    )
    yield Row("`hook`, whole process, starter project", "ms", usual, "`python -c pass`", bare, at_most=4)
    yield Row("`hook`, the same with no resident process", "ms", alone, "`python -c pass`", bare)


def rows():
    yield from starter_rows()
    given = {"command": COMMAND, "description": "Run a task", "timeout": 60_000}
    for crowded, setting in ((False, f"{RULES:,} rules"), (True, "also agents and the sandbox")):
        root = furnish(new_folder(), crowded=crowded)
        event = json.dumps({"cwd": str(root), "tool_name": "Bash", "tool_input": given})
        hook = partial(finish, [*CAPGRAPH, "hook"], input=event)
        assert json.loads(hook())["hookSpecificOutput"]["permissionDecision"] == "allow"
        bare, *ours = in_turn(
            ROUNDS,
            partial(milliseconds, finish, [sys.executable, "-c", "pass"]),
            partial(milliseconds, finish, [*CAPGRAPH, "-C", root, "check", "Bash", COMMAND]),
            partial(milliseconds, hook),
        )
        for name, figure in zip(("check", "hook"), ours, strict=True):
            yield Row(f"`{name}`, whole process, {setting}", "ms", figure, "`python -c pass`", bare, at_most=10)
