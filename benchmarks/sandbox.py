"""The time that the sandbox adds to `true`, beside what @anthropic-ai/sandbox-runtime (`srt`) adds.

Both deny `.env` and `*.pem` at any depth. `srt` has only the one form, a process for each command.
"""

import json
import os
import shutil
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measure import CAPGRAPH, Row, finish, in_turn, milliseconds, need, new_folder, peer_from_npm
from capgraph import Session

ROUNDS = 7
DENY = ["Read(.env)", "Read(**/*.pem)"]
FILES_A_FOLDER = 10
OFF, ON = {"enabled": False}, {"enabled": True}
SETUPS = {
    "bubblewrap": ON,
    "Landlock": ON | {"backend": "landlock"},
}


def make_project(files):
    root = new_folder()
    finish([need("git"), "init", "-q", root])
    for number in range(files // FILES_A_FOLDER):
        folder = root / f"package{number // 400}" / f"part{number // 20 % 20}" / f"module{number % 20}"
        folder.mkdir(parents=True)
        for index in range(FILES_A_FOLDER):
            os.close(os.open(folder / f"file{index}.py", os.O_CREAT))
    for name in (".env", "package0/part0/key.pem"):
        (root / name).write_text("secret")
    return root


def configure(root, sandbox):
    settings = {"sandbox": sandbox, "permissions": {"allow": ["Bash"], "deny": DENY}}
    (root / ".claude").mkdir(exist_ok=True)
    (root / ".claude/settings.json").write_text(json.dumps(settings))


def srt_times(root):
    """For `true`, with `srt` and without."""
    settings = new_folder() / "srt.json"
    files = {"denyRead": ["**/.env", "**/*.pem"], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"filesystem": files, "network": {"allowedDomains": [], "deniedDomains": []}}))
    commands = [peer_from_npm("srt"), "--settings", settings, "true"], ["true"]
    return in_turn(ROUNDS, *(partial(milliseconds, finish, command, cwd=root) for command in commands))


async def in_a_session(root, sandbox):
    configure(root, sandbox)
    async with Session.from_project(root, trust=True) as session:
        agent, times = await session.agent(), []
        for _ in range(ROUNDS * 3):
            started = time.perf_counter()
            result = await agent.call("Bash", "true")
            times.append((time.perf_counter() - started) * 1e3)
            assert not result.is_error, result.text
    return median(times)


def as_a_process(root, sandbox, *, cached=True):
    configure(root, sandbox)
    if not cached:
        shutil.rmtree(Path.home() / ".cache", ignore_errors=True)
    return milliseconds(finish, [*CAPGRAPH, "-C", root, "--trust", "call", "Bash", "true"])


def through_a_host(root):
    """As Claude Code runs a command: the hook rewrites it, and a shell runs what the hook gave."""
    call = {"tool_name": "Bash", "tool_input": {"command": "true"}}
    event = json.dumps({"hook_event_name": "PreToolUse", "session_id": "a", "cwd": str(root), **call})
    answer = json.loads(finish([*CAPGRAPH, "--trust", "hook"], input=event, cwd=root))
    finish(["sh", "-c", answer["hookSpecificOutput"]["updatedInput"]["command"]], cwd=root)


async def rows():
    for program in ("bwrap", "socat", "rg"):
        need(program)
    for files in (100, 100_000):
        root = make_project(files)
        (whole, bare), plain = srt_times(root), await in_a_session(root, OFF)
        added = {f"in a session, {name}": await in_a_session(root, setup) - plain for name, setup in SETUPS.items()}
        call = partial(as_a_process, root)
        off, on, first = in_turn(ROUNDS * 2, partial(call, OFF), partial(call, ON), partial(call, ON, cached=False))
        added |= {"by `capgraph call`": on - off, "by a project's first `call`": first - off}
        for where, ours in added.items():
            yield Row(f"Added {where}, {files:,} files", "ms", ours, "srt", whole - bare, at_most=1 / 10)
        configure(root, {})  # Claude Code would read the switch there as one for its own sandbox
        (root / "capgraph.toml").write_text("[sandbox]\nenabled = true")
        [hosted] = in_turn(ROUNDS * 2, partial(milliseconds, through_a_host, root))
        yield Row(f"`hook` and then `exec`, {files:,} files", "ms", hosted, "srt", whole, at_most=1 / 3)
