"""Checkpoints and undo, against real files and real git."""

import asyncio
import os
import random
import shutil
import stat
import subprocess
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from capgraph import Approval, Policy, Session, tool
from capgraph.cli.main import capgraph
from capgraph.core.actions import Writes
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Tool
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.system.folders import project_folder
from tests.hosts.events import send

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 12))
GIT = "git -c user.name=a -c user.email=a@b.test -c gc.auto=0"


class Change(Tool):
    """Runs a test's code as a call that could change anything."""

    info = ToolInfo(spec=ToolSpec("change", "Change anything.", {"type": "object"}), access="actions")

    def actions(self, arguments, context):
        return [Writes(context.workspace.root, recursive=True)]

    async def run(self, arguments, context):
        self.code()
        return ToolResult.of("done")


class Work:
    """A project whose calls a host runs, so that each checkpoint is taken afresh, as by a new process."""

    def __init__(self, project):
        self.root, self.write = project.root, project.write
        self.folder = Path(project_folder(str(self.root), "undo"))

    def sh(self, script):
        script = script.replace("git ", f"{GIT} ")
        return subprocess.run(script, shell=True, cwd=self.root, check=True, capture_output=True, text=True).stdout

    def turn(self, prompt):
        """Gives the id of a conversation whose calls are undone together."""
        send(self.root, "claude", moment="prompt", prompt=prompt, session_id=prompt)
        return prompt

    def announce(self, moment, path=None, turn="none"):
        """A write to one path, or else a command that could change anything."""
        call = ("Write", {"file_path": str(self.root / path), "content": ""}) if path else ("Bash", {"command": "work"})
        send(self.root, "claude", *call, moment=moment, session_id=turn, tool_use_id="call")

    @contextmanager
    def step(self, **options):
        self.announce("before", **options)
        yield
        self.announce("after", **options)

    def agent(self, script, **options):
        with self.step(**options):
            self.sh(script)

    @contextmanager
    def session(self):
        """One process that takes many checkpoints. Gives a function that runs some code as one call."""
        change = Change()

        async def approve(request):
            return Approval(True)

        def call(code):
            change.code = code
            assert runner.run(agent.call("change", {})).text == "done"

        with asyncio.Runner() as runner:
            session = Session(root=self.root, tools=[change], approver=approve)
            agent = runner.run(runner.run(session.__aenter__()).agent())
            yield call
            runner.run(session.__aexit__(None, None, None))

    def by_a_host(self, code):
        with self.step():
            code()

    def undo(self, *arguments, status=0):
        result = CliRunner().invoke(capgraph, ["-C", str(self.root), "undo", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def state(self):
        found = {}
        for folder, folders, files in os.walk(os.fsencode(self.root)):
            for path in (os.path.join(folder, name) for name in folders + files):
                mode = os.lstat(path).st_mode
                found[path] = mode, os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and read(path)
        return found


def read(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.fixture
def work(project):
    return Work(project)


@pytest.fixture
def repository(work):
    work.write("src/a.py", "one\n")
    work.write(".gitignore", "data/\nbuild/\n.env\nlogs\n")
    work.sh("git init -q && git add . && git commit -qm first")
    return work


def test_a_wrecked_project_comes_back_whole(repository):
    work = repository
    work.write(".env", "KEY=1").chmod(0o600)
    work.sh("echo two >> src/a.py; echo staged > b; git add b; mkdir empty; ln -s /absent link; git init -q inner")
    for name in ('odd "name\\\n', os.fsdecode(b"\xff"), "x" * 255):
        work.write(name, "odd")
    before = work.state()
    work.agent("find . -mindepth 1 -delete; echo new > made")
    wrecked = work.state()
    shown = work.undo()
    assert work.state() == before
    assert "restore src/a.py" in shown and "remove  made" in shown and ".git/ (git's history" in shown
    work.sh("git fsck")
    work.undo("--redo")
    assert work.state() == wrecked
    work.undo()
    assert work.state() == before


def test_recording_changes_nothing_and_runs_nothing_of_the_projects(repository):
    repository.sh("git config core.fsmonitor 'touch ran'; git config filter.x.clean 'touch ran'")
    repository.write(".gitattributes", "* filter=x")
    before = repository.state()
    repository.agent("true")
    assert repository.state() == before
    assert "nothing to undo" in repository.undo(status=1)


def test_a_git_that_a_command_leaves_on_the_path_is_never_run(work, monkeypatch):
    """An activated virtual environment puts a folder on PATH that a sandboxed command can write to."""
    monkeypatch.setenv("PATH", f"{work.root}/.venv/bin:{os.environ['PATH']}")
    with work.step():
        work.write("a"), work.write(".venv/bin/git", f"#!/bin/sh\ntouch {work.root}/ran").chmod(0o755)
    assert "remove  a" in work.undo() and not (work.root / "ran").exists()


def test_each_undo_goes_one_turn_further_back(work):
    file = work.write("a", "0")
    work.agent("printf 1 > a")
    turn = work.turn("second turn")
    for path, text in (("a", "2"), ("new/b", "")):
        with work.step(path=path, turn=turn):
            work.write(path, text)
    work.agent("printf 3 > a", turn=turn)
    work.agent("cat a")
    assert "second turn" in work.undo("--dry-run") and file.read_text() == "3"
    work.undo()
    assert (file.read_text(), os.listdir(work.root)) == ("1", ["a"])
    work.undo()
    assert file.read_text() == "0"
    assert work.undo("--list").count("(undone)") == 2
    work.undo("--redo"), work.undo("--redo")
    assert file.read_text() == "3"


def test_later_edits_are_kept_unless_forced(work):
    work.sh("printf 0 > a; printf 0 > b; printf 0 > mine")
    work.agent("printf 1 > a; printf 1 > b")
    work.sh("printf user > a; printf user > mine; printf user > notes")
    assert "a  (edited since)" in work.undo(status=1)
    assert work.sh("cat a b mine notes") == "user1useruser"
    work.undo("--force")
    assert work.sh("cat a b mine notes") == "00useruser"
    work.undo("--redo")
    work.undo("--keep-edits")
    assert work.sh("cat a b mine notes") == "user0useruser"


def test_an_edit_between_two_calls_of_a_turn_is_the_users(work):
    work.agent("echo 1 > a", turn=work.turn("t"))
    work.sh("echo user >> a")
    work.agent("echo 2 >> a", turn="t")
    assert "edited since" in work.undo(status=1)


def test_a_step_whose_end_nobody_saw_discards_nothing_unasked(work):
    work.sh("echo 0 > gone; echo 0 > changed")
    work.announce("before")
    work.sh("rm gone; echo who > changed")
    work.undo(status=1)
    work.undo("--keep-edits")
    assert work.sh("cat gone changed") == "0\nwho\n"


def test_a_commit_is_undone_but_never_the_users_later_one(repository):
    work = repository
    work.agent("echo two >> src/a.py; git commit -qam second")
    work.agent("touch -d 2020-01-01 .gitignore; git status")  # which only refreshes the index
    work.undo()
    assert (work.sh("git log --format=%s"), work.sh("git status -s")) == ("first\n", "")
    work.undo("--redo")
    work.sh("echo user > b; git add b; git commit -qm third")
    work.undo(status=1)
    work.undo("--keep-edits")
    assert work.sh("git fsck; git log --format=%s") == "third\nsecond\nfirst\n"


def test_a_folder_that_stops_being_ignored_is_not_taken_for_new(repository):
    kept = repository.write("data/rows.csv", "1")
    repository.agent("rm .gitignore; mkdir node_modules; touch node_modules/x")
    repository.undo()
    assert kept.exists() and (repository.root / ".gitignore").exists()


def test_what_no_checkpoint_holds_is_named_and_left(repository, monkeypatch):
    monkeypatch.setattr("capgraph.undo.coverage.LARGEST_FILE", 100)
    repository.sh("mkdir data; echo 1 > data/x; head -c 200 /dev/zero > big")
    repository.agent("rm -r data src; echo small > big")
    assert "No checkpoint holds big, data" in repository.undo()
    assert repository.sh("cat big src/a.py") == "small\none\n"


def test_the_only_copy_of_a_moved_file_is_never_removed(repository):
    repository.sh("mkdir data; echo 1 > data/x; echo 2 > data/y; sleep 0.05")
    repository.agent("mv data/x x; cp -p data/y copy; mv data old; mv src/a.py b.py")
    assert "moved here: old/y, x" in repository.undo()
    assert repository.sh("cat x old/y src/a.py; ls") == "1\n2\none\nold\nsrc\nx\n"


def test_undo_never_writes_through_a_link(work, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    work.write("src/a", "1")
    work.agent("rm src/a")
    work.sh(f"rmdir src; ln -s {outside} src")
    assert "is now a link" in work.undo(status=1)
    assert os.listdir(outside) == []


@pytest.mark.parametrize("fresh", [False, True], ids=["one process", "a process for each call"])
def test_any_changes_can_be_undone_in_turn(work, fresh):
    chooser, states = random.Random(fresh), []
    with nullcontext(work.by_a_host) if fresh else work.session() as call:
        for number in range(ROUNDS):
            before = work.state()
            call(lambda number=number: [change_at_random(work.root, chooser, number) for _ in range(4)])
            states += [before] if work.state() != before else []
            time.sleep(0.051 * (number % 2))  # so that some stamps are old enough to be trusted
    for state in reversed(states):
        work.undo()
        assert work.state() == state


def change_at_random(root, chooser, number):
    path, other = (root.joinpath(*chooser.choices("ab", k=chooser.randint(1, 3))) for _ in range(2))

    def clear():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    try:
        match chooser.randrange(8):
            case 0:
                clear()
            case 1:
                path.rename(other)
            case 2:
                path.chmod(chooser.choice([0o700, 0o755]))
            case 3:
                clear(), path.symlink_to("/absent/target")
            case 4:
                clear(), path.mkdir(parents=True)
            case _:
                path.parent.mkdir(parents=True, exist_ok=True), path.write_text(str(number % 10))
    except OSError:
        pass


def prune(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("capgraph.undo.checkpoints.JOURNAL_GROWTH", -1)
        work.agent("true")


def test_old_checkpoints_are_pruned_under_a_running_session(work, monkeypatch):
    monkeypatch.setattr("capgraph.undo.checkpoints.KEPT_TURNS", 2)
    with work.session() as call:
        for number in range(8):
            call(lambda number=number: (work.write("a", os.urandom(100_000)), work.write(f"turn{number}")))
        prune(work)
        assert [line.split()[-1] for line in work.undo("--list").splitlines()[1::2]] == ["turn7", "turn6"]
        assert 300_000 < sum(file.stat().st_size for file in work.folder.glob("git/objects/*/*")) < 450_000
        before = work.state()
        call((work.root / "a").unlink)
    work.undo()
    assert work.state() == before


def test_a_daemon_serves_short_runs_and_is_not_missed_when_it_dies(work, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    earlier = set(psutil.Process().children())
    with work.step():
        work.sh("mkdir src; printf 0 > src/a")
        monkeypatch.setattr("capgraph.undo.daemon.ENTRIES_WORTH_WATCHING", 1)
        monkeypatch.delenv("CAPGRAPH_RESIDENT")
    (process,) = set(psutil.Process().children()) - earlier
    monkeypatch.setenv("CAPGRAPH_RESIDENT", "0")
    try:
        deadline = time.monotonic() + 30
        while not (work.folder / "watcher.v1").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        for number in "123":
            work.agent(f"printf {number} > src/a")
            prune(work)
        held = {int(link.name): os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
        assert "anon_inode:inotify" in held.values()  # it watches only once it has been asked
        assert {held[stream] for stream in range(3)} == {os.devnull}
        (work.folder / "watcher.v1").unlink()
        process.wait(20)
    finally:
        if process.is_running():
            process.kill(), process.wait()
    work.agent("printf 4 > src/a")
    for number in "3210":
        work.undo()
        assert work.sh("cat src/a") == number


def test_undo_in_a_subfolder_points_to_the_project(work):
    work.agent("mkdir src")
    assert f"-C {work.root} undo" in CliRunner().invoke(capgraph, ["-C", str(work.root / "src"), "undo"]).output


def test_a_newer_journal_is_refused_by_name(work):
    work.agent("touch a")
    with open(work.folder / "steps.jsonl", "a") as journal:
        journal.write('{"version": 1, "torn\n{"version": 2}\n')
    assert "steps.jsonl was written by a newer capgraph" in work.undo(status=2)


async def test_a_file_that_a_tool_is_described_as_writing_is_recorded(work):
    @tool(writes=["path"])
    def save(path: str) -> str:
        """Save a note."""
        return str(work.write(path, "new"))

    work.write("a", "old")
    async with Session(root=work.root, tools=[save], policy=Policy(allow=["save", "Edit"])) as session:
        await (await session.agent()).call("save", {"path": "a"})
    assert work.sh("cat a") == "new"
    work.undo()
    assert work.sh("cat a") == "old"


async def test_edits_and_commands_of_a_session_are_recorded(work):
    work.write("a", "1")
    async with Session(root=work.root, policy=Policy(allow=["Bash", "Edit"])) as session:
        agent = await session.agent()
        await agent.call("Edit", {"file_path": "a", "old_string": "1", "new_string": "2"})
        await agent.call("Bash", "python3 -c 'import os; os.remove(\"a\")'  # token=hunter2hunter2")
        await agent.call("Bash", "ls")
    listed = work.undo("--list")
    assert "Edit a" in listed and "Bash python3" in listed and "hunter2" not in listed
    work.undo()
    assert work.sh("cat a") == "2"
    work.undo()
    assert work.sh("cat a") == "1"


async def test_a_deletion_does_not_run_when_its_checkpoint_fails(repository, monkeypatch):
    monkeypatch.setattr("capgraph.undo.scan.MOST_ENTRIES", 3)
    async with Session(root=repository.root, policy=Policy(allow=["Bash"])) as session:
        agent = await session.agent()
        assert "no checkpoint could be taken" in (await agent.call("Bash", "rm -r src")).text
        assert "undo could not bring back src/a.py" in (await agent.call("Bash", "rm -r src")).text
    assert (repository.root / "src/a.py").exists()


def verdict(work, command, *allow):
    rules = [word for rule in ("Bash", *allow) for word in ("--allow", rule)]
    return CliRunner().invoke(capgraph, ["-C", str(work.root), "check", *rules, "Bash", command]).output.split()[0]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((command, "allow") for command in ("rm -rf src", "rm -rf build web/node_modules", "rm build/x")),
        *((command, "allow") for command in ("mv data old", "find web -name '*.pyc' -delete", "rm -f data/absent")),
        *((command, "ask") for command in ("rm -rf data", "rm data/*.csv", "rm -r web", "git clean -fdx web")),
    ],
)
def test_deleting_what_no_checkpoint_holds_asks(repository, command, expected):
    for name in ("data/rows.csv", "build/x", "web/node_modules/x", "web/logs/today"):
        repository.write(name, "1")
    assert verdict(repository, command).startswith(expected)
    assert verdict(repository, command, "Edit(data)", "Edit(web)").startswith("allow")


def test_with_undo_off_nothing_is_recorded_and_nothing_asks(repository):
    repository.write("capgraph.toml", "[undo]\nenabled = false")
    repository.write("data/x", "1")
    call = ["-C", str(repository.root), "--trust", "call", "--allow", "Bash", "Bash", "rm -r data src"]
    assert CliRunner().invoke(capgraph, call).exit_code == 0
    assert not repository.folder.exists()


async def test_once_a_checkpoint_has_failed_every_deletion_asks(repository, monkeypatch):
    monkeypatch.setattr("capgraph.undo.scan.MOST_ENTRIES", 3)
    async with Session(root=repository.root, policy=Policy(allow=["Bash"])) as session:
        assert "list its data folders" in (await (await session.agent()).call("Bash", "sh -c 'touch b'")).text
    assert verdict(repository, "rm -r src").startswith("ask")
    assert "the last checkpoint failed" in repository.undo(status=1)


@pytest.mark.parametrize("command", ["echo 2 > data/x", "cp src/a.py data/x", "sed -i d data/x", "cp -r new/. data"])
async def test_a_file_that_a_command_names_in_an_ignored_folder_is_held(repository, command):
    repository.write("data/x", "1"), repository.write("new/x", "2")
    async with Session(root=repository.root, policy=Policy(allow=["Bash", "Edit"])) as session:
        assert not (await (await session.agent()).call("Bash", command)).is_error
    assert "revert  data/x" in repository.undo() and repository.sh("cat data/x") == "1"


def test_overwriting_what_no_checkpoint_can_hold_asks(repository):
    repository.write("data/x", "1")
    os.truncate(repository.write("huge", ""), (100 << 20) + 1)
    for command in ("cp src/a.py huge", "rsync -a --delete src/ data/", "rsync -r --delete-after src/ data"):
        assert verdict(repository, command).startswith("ask"), command
    for command in ("mv huge moved", "rsync -a src/ data/", "rsync -a --delete src/ build/"):
        assert verdict(repository, command).startswith("allow"), command


def test_a_linked_worktree_gets_its_history_back_and_spares_the_others(repository, tmp_path):
    repository.sh(f"git worktree add -q {tmp_path}/linked -b fix")
    linked = Work(SimpleNamespace(root=tmp_path / "linked", write=None))
    head = linked.sh("git rev-parse HEAD")
    linked.agent(f"echo 2 > src/a.py; git commit -qam two; rm -rf {repository.root}/.git/objects")
    linked.undo()
    assert linked.sh("git status -s; git rev-parse HEAD") == head
    with linked.step():
        linked.sh("rm src/a.py"), repository.sh("git commit -qm theirs --allow-empty")
    assert "later edits" in linked.undo(status=1)
    linked.undo("--keep-edits")
    assert linked.sh("git status -s") == "" and "theirs" in repository.sh("git log")
