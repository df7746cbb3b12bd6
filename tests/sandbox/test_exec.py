"""`capgraph exec`."""

import os
import pty
import re
import signal
import subprocess
import termios
import time

import pytest

from capgraph import Policy, Session
from tests.sandbox.day import PYTHON, free_port
from tests.support.components import need

pytestmark = pytest.mark.spec("R48")


def start(project, script, **options):
    return subprocess.Popen(project.command("exec", "--", "sh", "-c", script), stdout=subprocess.PIPE, **options)


@pytest.fixture
def confined(box, project):
    project.write("capgraph.toml", f'[sandbox]\nbackend = "{box.backend}"')
    return project


def test_streams_and_status_are_the_commands_own(confined, tmp_path):
    data = bytes(range(256)) * 1000
    command = confined.command("exec", "sh", "-c", "cat; echo problem >&2; touch made; exit 7")
    done = subprocess.run(command, input=data, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, data, b"problem\n")
    done = confined.cli("exec", "--shell", "touch ../outside 2>/dev/null; true")
    assert done.stdout == "" and "capgraph: The sandbox refused a write" in done.stderr
    assert (confined.root / "made").exists() and not (tmp_path / "outside").exists()


def test_signals_reach_the_command(confined):
    with start(confined, "trap 'echo caught; exit 9' INT; echo ready; while :; do sleep 1; done") as process:
        process.stdout.readline(), process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 9)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with start(confined, "echo ready; sleep 100") as process:
            process.stdout.readline(), process.send_signal(number)
            assert (process.stdout.read(), process.wait()) == (b"", -number)  # the pipe ends only when `sleep` has


def test_a_terminal_stays_a_terminal(strong, project):
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as terminal, start(project, "test -t 0 && head -1", stdin=theirs) as process:
        os.close(theirs), terminal.write(b"typed\n")
        assert process.stdout.read() == b"typed\n"


def test_what_cannot_run_says_why(strong, project, monkeypatch):
    assert project.cli("exec", "no-such-program").returncode == 127
    project.write("capgraph.toml", '[sandbox]\nbackend = "bubblewrap"')
    monkeypatch.setenv("PATH", "/nowhere")
    done = project.cli("exec", "/bin/true")
    assert done.returncode == 125 and "apt install bubblewrap" in done.stderr


def test_commands_of_one_session_share_a_server_and_tmp(strong, project):
    fetch = f"{need('curl')} -s localhost:{(port := free_port())}/page"
    serve = f"cd /tmp; echo served > page; {PYTHON} -m http.server {port} >/dev/null 2>&1 & until {fetch}; do :; done"

    def run(session, script):
        return project.cli("exec", "--session", session, "--shell", script, cwd=project.root)

    stop = re.search(r"To end it: (.*)", run("a", serve).stderr)[1]
    try:
        assert run("a", f"{fetch}; cat /tmp/page").stdout == "served\nserved\n"
        assert run("b", f"{fetch}; cat /tmp/page").stdout == ""
    finally:
        assert run("a", f"{stop}; while {fetch}; do sleep 0.1; done").returncode == 0


def test_a_protected_path_opens_only_by_the_option_and_the_change_can_be_undone(strong, project):
    strong.git("init", "-q"), project.write("notes.txt", "kept")
    add = ("git", "remote", "add", "o", "https://example.test/o")
    advice = re.search(r"add (--open) (\S+)", project.cli("exec", *add).stderr)
    assert strong.git("remote") == ""
    assert project.cli("exec", *advice.groups(), *add).returncode == 0 and strong.git("remote") == "o\n"
    project.cli("exec", "rm", "notes.txt"), project.cli("undo")
    assert (project.root / "notes.txt").read_text() == "kept"


async def test_an_agent_cannot_widen_the_sandbox_by_its_options_unasked(project):
    async with Session(project, policy=Policy(allow=["Bash"])) as session:
        agent = await session.agent()
        for options in ("--open write:.claude", "--session a --allow=Edit", "--settings mine.json"):
            assert agent.check("Bash", f"capgraph exec {options} -- make").verdict == "ask", options
        assert agent.check("Bash", "capgraph exec -- make").verdict == "allow"


def test_on_a_terminal_it_asks_about_a_host_and_has_dev_tty(strong, project, server):
    script = f"curl -s {server.url}/hello; head -1 /dev/tty"
    for keys in (b"a", b""):  # "always" is remembered
        ours, theirs = pty.openpty()
        with open(ours, "r+b", buffering=0) as terminal, start(project, script, stdin=theirs, stderr=theirs) as process:
            while keys and termios.tcgetattr(theirs)[3] & termios.ICANON:
                assert process.poll() is None
                time.sleep(0.01)
            terminal.write(keys)
            assert process.stdout.read(21) == b"hello from the server"
            terminal.write(b"typed\n")
            assert process.stdout.read() == b"typed\n"
        os.close(theirs)


def test_what_one_call_leaves_in_tmp_the_next_finds(day):
    day.project.cli("call", "Bash", "echo kept > /tmp/left-by-a-call")
    assert "kept" in day.project.cli("call", "Read", "/tmp/left-by-a-call").stdout
    assert day.project.cli("exec", "cat", "/tmp/left-by-a-call").stdout == "kept\n"
