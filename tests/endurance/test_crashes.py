"""SIGKILL at every step of every kind of write, and two processes that write at once."""

import itertools
import os
import signal
import stat
import subprocess
import traceback

import psutil
import pytest

from capgraph.system.files import Journal
from tests.endurance.stored import KINDS
from tests.support.components import need
from tests.support.models import MockModel, call
from tests.support.servers import ServerLog, entry, is_alive, until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
ITEMS = int(os.environ.get("FUZZ_ROUNDS", 8))


def forked(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_at(step):
    """Have this process killed at that step of its writing. A write to a file gets half way."""
    steps = itertools.count()

    def fatal(name, real):
        def function(*arguments, **options):
            is_step = name != "write" or stat.S_ISREG(os.fstat(arguments[0]).st_mode)
            if is_step and next(steps) == step:
                if name == "write":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        return function

    for name in ("write", "fsync", "link", "chmod", "replace"):
        setattr(os, name, fatal(name, getattr(os, name)))


@each_kind
def test_a_kill_at_any_step_loses_nothing_that_was_stored(project, kind):
    def add_and_die(step, item):
        die_at(step)
        kind.add(project, item)

    project.write("notes.txt", "END")
    kind.add(project, "item_0")
    for step in itertools.count():
        before, item = kind.items(project), f"item_{step + 1}"
        status = status_of(forked(add_and_die, step, item))
        whole = {item} if kind.replaces else {*before, item}
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert kind.items(project) in (before, whole)
    assert step > 0 and before
    assert kind.items(project) == whole


def test_a_kill_while_a_file_is_written_leaves_no_draft_in_the_project(project):
    def write_and_die():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        KINDS["Write"].add(project, "item_0")

    assert status_of(forked(write_and_die)) == -signal.SIGKILL
    assert os.listdir(project) == []


@each_kind
def test_two_processes_at_once_lose_nothing_of_each_others(project, kind):
    def add_all(items):
        for item in items:
            kind.add(project, item)
            assert kind.items(project)

    project.write("notes.txt", "END")
    items = [f"item_{number}" for number in range(4 if kind.replaces else 2 * ITEMS)]
    assert list(map(status_of, [forked(add_all, items[::2]), forked(add_all, items[1::2])])) == [0, 0]
    assert kind.items(project) in ([{items[-2]}, {items[-1]}] if kind.replaces else [set(items)])


def test_a_line_that_another_process_tore_does_not_swallow_ours(tmp_path):
    path = tmp_path / "log"
    journal = Journal(str(path))
    journal.append(b"first")
    with path.open("ab") as other:
        other.write(b"half a li")
    journal.append(b"second")
    journal.close()
    assert path.read_bytes() == b"first\nhalf a li\nsecond\n"


@pytest.mark.parametrize("role", ["run", "serve"])
async def test_no_server_or_command_outlives_a_kill(project, tmp_path, role):
    need("bwrap")
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"tough": entry(log=log, child=True, stubborn=True)}})
    project.write("capgraph.toml", "[sandbox]\nenabled = true")
    with MockModel([call("Bash", command="touch begun; sleep 600")]) as model:
        options = ["Start.", "--mode", "bypassPermissions", *model.options()] if role == "run" else []
        with subprocess.Popen(project.command(role, *options), stdin=subprocess.PIPE) as process:
            await until((project.root / "begun").exists if role == "run" else lambda: len(log.alive) == 2)
            pids = [*log.alive, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
            process.kill()
    await until(lambda: not any(map(is_alive, pids)))
