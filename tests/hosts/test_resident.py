"""The resident process answers as the hook itself would, from the files as they are now."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import capgraph
from tests.support.components import need

EVENT = json.dumps({"tool_name": "Bash", "tool_input": {"command": "make"}})


@pytest.fixture
def hook(project, home, tmp_path, monkeypatch):
    """Runs the hook from a copy of the package, once the resident process is up. Gives the verdict, and who gave it."""
    shutil.copytree(Path(capgraph.__file__).parent, tmp_path / "code/capgraph")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "code"))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.delenv("CAPGRAPH_RESIDENT")

    def run(*prefix, **variables):
        command = [*prefix, sys.executable, "-m", "capgraph", "--trust", "hook"]
        options = {"cwd": project, "env": os.environ | variables, "capture_output": True, "text": True}
        done = subprocess.run(command, input=EVENT, timeout=60, **options)
        verdict = (
            json.loads(done.stdout)["hookSpecificOutput"]["permissionDecision"] if done.stdout else done.returncode
        )
        return verdict, "itself" if "capgraph.hosts.judgement" in done.stderr else "resident"

    def residents():
        return [each for each in psutil.process_iter(["cmdline"]) if str(home) in " ".join(each.info["cmdline"] or ())]

    assert run() == ("ask", "itself") and not residents()
    run(API_TOKEN="hunter2")
    deadline = time.monotonic() + 60
    while not any(home.rglob("*.socket")) and time.monotonic() < deadline:
        time.sleep(0.01)
    [resident] = residents()
    assert "API_TOKEN" not in resident.environ()
    run.resident = resident
    yield run
    for each in residents():
        each.kill()


def test_it_holds_no_policy_serves_no_confined_caller_and_ends_when_the_code_changes(hook, project, tmp_path):
    assert hook() == ("ask", "resident")
    assert hook(CLAUDE_CODE_SESSION_ATTENDED="0") == ("deny", "resident")
    for listing in ("allow", "deny"):
        project.write("capgraph.toml", f'[permissions]\n{listing} = ["Bash(make)"]')
        assert hook() == (listing, "resident")
    assert hook("setpriv", "--no-new-privs") == hook("prlimit", "--nofile=99") == ("deny", "itself")

    project.write("capgraph.toml", "[permissions")
    assert hook() == (2, "resident")
    (tmp_path / "code/capgraph/policy/decide.py").touch()
    assert hook() == (2, "itself")


def test_when_it_hangs_or_dies_the_hook_answers_in_time_and_the_hosts_pipes_close(hook, project):
    hasty = "from capgraph.cli import entry; entry.DEADLINE_SECONDS = 1; entry.main()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    for is_on in "01":  # an event that never ends stands for any wait
        variables = os.environ | {"CAPGRAPH_RESIDENT": is_on}
        with subprocess.Popen([sys.executable, "-c", hasty, "hook"], cwd=project, env=variables, **pipes) as waiting:
            assert b"no verdict within 1 s" in waiting.stderr.read() and waiting.wait() == 2

    hook.resident.suspend()
    assert hook() == ("ask", "itself")
    hook.resident.kill()
    assert hook() == ("ask", "itself")


def test_it_runs_a_rewritten_command_with_its_streams_status_and_signals(hook, project):
    need("bwrap"), project.write("capgraph.toml", "[sandbox]\nenabled = true")

    def start(script):
        event = json.dumps({"tool_name": "Bash", "tool_input": {"command": script}})
        rewritten = json.loads(project.cli("hook", stdin=event, cwd=project).stdout)["hookSpecificOutput"]
        words = shlex.split(rewritten["updatedInput"]["command"])[1:]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-m", "capgraph", *words], text=True, **pipes)

    with start("cat; exit 7") as process:
        output, imports = process.communicate("typed")
        assert (process.returncode, output) == (7, "typed") and "capgraph.sandbox" not in imports
    for number in (signal.SIGTERM, signal.SIGKILL):
        with start("sh -c 'echo ready; exec sleep 100'") as process:  # a signal during a fork can miss the child
            process.stdout.readline(), process.send_signal(number)
            assert process.stdout.read() == "" and process.wait() in (128 + number, -number)
