"""A disk that is really full: a tmpfs of 2 MiB that only this test's own mount namespace has."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pytest

from capgraph.core.diagnostics import CapgraphError
from tests.endurance.stored import KINDS, call, command, state
from tests.support import models
from tests.support.components import REPOSITORY, need
from tests.support.project import Project
from tests.support.servers import ServerLog, entry

pytestmark = pytest.mark.slow

SIZE = 2 << 20
NO_SPACE = "No space left on device"


def test_a_full_disk_loses_nothing_and_is_named(tmp_path, home):
    """The project and the home folder are on small disks, and the folder above the project is not."""
    (root := tmp_path / "project").mkdir()
    mounts = [word for folder in (root, home) for word in ("--size", str(SIZE), "--tmpfs", str(folder))]
    inside = [sys.executable, "-m", "tests.endurance.test_full_disk", str(root)]
    done = subprocess.run(
        [need("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", *mounts, *inside],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@contextmanager
def full(*folders):
    fillers = [Path(folder, "filler") for folder in folders]
    for filler in fillers:
        disk = os.statvfs(filler.parent)
        assert disk.f_blocks * disk.f_frsize == SIZE, "this must never fill a real disk"
        with suppress(OSError):
            filler.write_bytes(bytes(SIZE))
    yield
    for filler in fillers:
        filler.unlink()


@contextmanager
def refused(*words):
    with pytest.raises(CapgraphError) as raised:
        yield
    print(raised.value)
    assert all(str(word) in str(raised.value) for word in (NO_SPACE, *words)), raised.value


def each_kind_of_file(project):
    project.write("notes.txt", "END")
    for number, (name, kind) in enumerate(KINDS.items()):
        first, lost, last = (f"item_{3 * number + offset}" for offset in range(3))
        kind.add(project, first)
        before = kind.items(project)
        disk = project.root if name in ("snapshot", "Write", "Edit") else Path.home()
        with full(disk), nullcontext() if name == "embeddings" else refused(disk):
            kind.add(project, lost)
        assert kind.items(project) == before and first in before, name
        kind.add(project, last)
        assert kind.items(project) == ({last} if kind.replaces else {*before, last}), name
    assert sorted(os.listdir(project)) == [".claude", "capgraph.snapshot.json", "notes.txt"]


def commands_with_a_server(project):
    log = ServerLog(project.root.parent / "log")
    project.write(".mcp.json", {"mcpServers": {"one": entry(["big", "work"], log=log, child=True)}})
    call(project, "mcp__one__big", size=2 * SIZE)
    assert list(state(project, "results").iterdir()) == []
    with models.MockModel(["Hello.", "Back."]) as model:
        command(project, "run", "Start.", *model.options())
        with full(project.root, Path.home()):
            with refused("audit log"):
                call(project, "mcp__one__work", padding=["-" * 3_000] * 2)
            with refused("transcript", "--resume"):
                command(project, "run", "x" * 5_000, "--resume", "last", *model.options())
            with refused("capgraph.toml"):
                command(project, "init")
            with refused("page.html"):
                command(project, "report", "-o", str(project.root / "page.html"))
            command(project, "check", "Bash", "ls")
            command(project, "show")
        command(project, "run", "Go on.", "--resume", "last", *model.options())
    assert model.requests[-1].prompts == ["Start.", "Go on."]
    assert (log.calls, log.alive) == (["big"], [])


def a_sandboxed_command(project):
    project.write("capgraph.toml", "[audit]\nenabled = false\n[sandbox]\nenabled = true")
    call(project, "Bash", command="true")
    with full(Path.home()), refused("did not run"):
        call(project, "Bash", command="touch ran")
    assert not (project.root / "ran").exists()
    assert list(Path.home().glob(".local/state/capgraph/sandbox/running/*")) == []


if __name__ == "__main__":
    for scene in (each_kind_of_file, commands_with_a_server, a_sandboxed_command):
        scene(Project(Path(sys.argv[1])))
