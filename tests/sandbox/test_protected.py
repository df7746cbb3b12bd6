"""Policy files, agent definitions, and git's hooks and config."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from capgraph import Session, ToolError
from capgraph.system.folders import user_folder

pytestmark = pytest.mark.spec("R48")

POLICY = ("capgraph.toml", ".mcp.json", ".claude/settings.json", ".claude/agents/a.md", "app/.claude/agents/b.md")


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


async def test_protected_files_cannot_be_changed_or_swapped(strong, project):
    strong.git("init", "-q"), strong.git("init", "-q", "lib")
    files = (*POLICY, ".git/hooks/pre-push", "lib/.git/hooks/pre-push", "named.json")
    for name in files:
        project.write(name, "kept")
    strong.configure(workspace={"protected": (str(project.root / "named.json"),)})
    before = contents(project.root)
    done = await strong.run(
        f"for f in {' '.join(files)} .git/config lib/.git/config; do echo x >> $f; rm -f $f; mv $f $f.old; done;"
        "for d in .claude/agents .claude app .git/hooks .git lib/.git lib; do mv $d $d.old; done;"
        "echo x > .git/hooks/pre-commit; echo x > .claude/settings.local.json; git config core.pager x"
    )
    assert contents(project.root) == before
    assert "capgraph.toml: it is protected" in done.notes


async def test_git_commit_works(box, project):
    box.git("init", "-q")
    project.write("a.txt", "a")
    done = await box.run(
        "git add -A && git commit -qm first && git checkout -qb side && git mv a.txt b && git stash -q"
    )
    assert (done.status, done.output, done.notes) == (0, "", "")
    assert box.git("log", "--format=%s") == "first\n"


async def test_git_commit_works_in_a_worktree(strong, tmp_path):
    strong.git("init", "-q"), strong.git("commit", "-qm", "first", "--allow-empty")
    strong.git("worktree", "add", "-q", tmp_path / "tree")
    main, strong.root = strong.root, tmp_path / "tree"
    await strong.configure().run(f"git commit -qm second --allow-empty; touch {main}/.git/hooks/x {main}/x; rm .git")
    assert strong.git("log", "--format=%s") == "second\nfirst\n"
    assert not (main / ".git/hooks/x").exists() and not (main / "x").exists()


async def test_a_new_policy_file_is_quarantined_and_reported(box):
    done = await box.run(f"for f in {' '.join(POLICY)} .envrc; do mkdir -p $(dirname $f); echo planted > $f; done")
    assert [path.name for path in box.root.rglob("*")] == ["app"]
    kept = re.search(r"Quarantined \S+/capgraph.toml,.* It is now (\S+)\. ", done.notes)
    assert Path(kept[1]).read_text() == "planted\n"
    assert done.notes.count("Quarantined") == 5


async def test_installed_packages_may_hold_such_names(box):
    done = await box.run("mkdir -p node_modules/x/.claude && touch node_modules/x/.npmrc")
    assert not done.notes and (await box.run("rm -r node_modules")).status == 0


async def test_new_hooks_and_redirections_of_git_are_quarantined(box):
    box.git("init", "-q", "--template=")
    await box.run("mkdir .git/hooks; touch .git/hooks/pre-commit HEAD; echo ../x > .git/commondir")
    assert not any((box.root / name).exists() for name in (".git/hooks", ".git/commondir", "HEAD"))


async def test_a_new_repository_is_kept_but_for_what_would_run(box):
    done = await box.run("git init -q && git commit -qm a --allow-empty && git clone -q . plain && git init -q sub")
    assert (done.status, done.notes) == (0, "")
    done = await box.run("git init -q a/b; cd a/b; git config core.fsmonitor x; touch .git/hooks/post-checkout")
    assert not (box.root / "a/b/.git/config").exists() and not (box.root / "a/b/.git/hooks/post-checkout").exists()
    assert (box.root / "a/b/.git/HEAD").exists() and done.notes.count("Quarantined") == 2


async def test_quarantine_takes_a_link_and_never_what_it_leads_to(box, project):
    theirs = box.home / ".config/git/config"
    theirs.parent.mkdir(parents=True), theirs.write_text("theirs")
    hook = project.write(".claude/hooks/check.sh")
    await box.run("ln -s ~/.config .config; mkdir a; echo 'gitdir: ../.claude' > a/.git")
    assert theirs.read_text() == "theirs" and hook.exists()
    assert not os.path.lexists(box.root / ".config") and not (box.root / "a/.git").exists()


async def test_a_linked_policy_file_is_protected_at_both_ends(strong, project):
    real, agent = project.write("conf/real.toml", "kept"), project.write("docs/a.md", "kept")
    (project.root / "capgraph.toml").symlink_to("conf/real.toml")
    (project.root / ".claude/agents").mkdir(parents=True)
    (project.root / ".claude/agents/a.md").symlink_to(agent)
    done = await strong.run(
        "echo x | tee conf/real.toml docs/a.md; mv conf c; rm capgraph.toml; echo x > capgraph.toml"
    )
    assert (real.read_text(), agent.read_text()) == ("kept", "kept")
    assert os.readlink(project.root / "capgraph.toml") == "conf/real.toml" and "put back" in done.notes


async def test_the_hooks_folder_that_git_is_told_of_is_protected(strong, project):
    strong.git("init", "-q"), strong.git("config", "core.hooksPath", "tools/githooks")
    hook = project.write("tools/githooks/pre-commit", "kept")
    await strong.run("echo x > tools/githooks/pre-commit")
    assert hook.read_text() == "kept"


async def test_locking_the_folder_does_not_save_an_intruder(box):
    await box.run("mkdir -p .config/git .claude; touch capgraph.toml .claude/x; chmod 0 .config .claude; chmod 500 .")
    box.root.chmod(0o700), (box.root / ".config").chmod(0o700)
    assert [path.name for path in box.root.rglob("*")] == [".config"]


async def test_a_locked_folder_does_not_hide_a_new_repository(box):
    await box.run("git init -q a/b/c; git -C a/b/c config core.fsmonitor x; chmod 100 a/b a")
    assert (box.root / "a/b/c/.git/HEAD").exists() and not (box.root / "a/b/c/.git/config").exists()


async def test_a_new_repository_may_not_check_out_elsewhere(box):
    await box.run("git init -q a; git -C a config core.worktree ~")
    assert not (box.root / "a/.git/config").exists()


async def test_loading_the_project_catches_a_command_that_is_still_running(box):
    async with box.start("echo planted > capgraph.toml; echo ready; read line") as (process, confined):
        await process.stdout.readline()
        Session.from_project(box.root)
        assert os.listdir(box.root) == []
        await process.communicate(b"\n")
        assert "Quarantined" in "".join(confined.finish(0, ""))
    assert Session.from_project(box.root).diagnostics == ()
    assert os.listdir(user_folder("state", "sandbox", "running")) == []


async def test_one_command_cannot_vouch_for_what_another_planted(box):
    plant = "git init -q a; touch a/capgraph.toml a/.git/hooks/post-commit"
    async with box.start(f"{plant}; echo ready; read line") as (first, confined):
        await first.stdout.readline()
        async with box.start(f"echo ready; read line; {plant}") as (second, _):
            await second.stdout.readline()
            await first.communicate(b"\n")
            assert "Quarantined" in "".join(confined.finish(0, ""))
            await second.communicate(b"\n")
        assert not (box.root / "a/capgraph.toml").exists() and not (box.root / "a/.git/hooks/post-commit").exists()


async def test_git_adds_everything_but_a_hidden_file(box, project):
    box.git("init", "-q"), project.write("a b/.env"), project.write("a b/code"), project.write("a b/mine")
    (box.home / ".config/git").mkdir(parents=True), (box.home / ".config/git/ignore").write_text("mine")
    assert (await box.configure(deny=["Read(.env)"]).run("git add -A")).status == 0
    assert box.git("ls-files") == "a b/code\n"


async def test_a_running_command_is_patrolled(strong):
    async with asyncio.timeout(20):
        done = await strong.run("touch .mcp.json; while test -e .mcp.json; do sleep 0.05; done")
    assert "Quarantined" in done.notes


async def test_what_a_cancelled_command_left_is_told_with_the_next(box):
    async with box.start("touch capgraph.toml; echo ready; read line") as (process, _):
        await process.stdout.readline()
    assert os.listdir(box.root) == []
    assert "Quarantined" in (await box.run("true")).notes


def test_after_a_crash_nothing_planted_takes_effect(box, project):
    project.write(".claude/settings.json", {"sandbox": {"enabled": True}, "permissions": {"allow": ["Bash"]}})
    Path(user_folder("config")).mkdir(parents=True)
    Path(user_folder("config", "capgraph.toml")).write_text(f'[sandbox]\nbackend = "{box.backend}"\n')
    os.mkfifo(signal_pipe := project.root / "pipe")
    script = project.write("plant.sh", "mkdir a; touch capgraph.toml a/capgraph.toml; echo > pipe; sleep 60")
    with subprocess.Popen(project.command("call", "Bash", f"sh {script}")) as crashing:
        signal_pipe.read_text()
        crashing.send_signal(signal.SIGKILL)
    assert (project.root / "a/capgraph.toml").exists()
    os.mkdir(abandoned := user_folder("cache", "tmp", "0a1b2c3d"))
    assert "Quarantined" in project.cli("call", "Bash", "true").stderr
    assert sorted(path.name for path in project.root.rglob("*")) == [
        ".claude",
        "a",
        "pipe",
        "plant.sh",
        "settings.json",
    ]
    assert not os.path.exists(abandoned)


def test_records_of_another_version_or_none(project):
    record = Path(user_folder("state", "sandbox", "running", "a"))
    record.parent.mkdir(parents=True), record.write_text("")
    assert Session.from_project(project).diagnostics == () and not record.exists()
    record.write_text('{"version": 99}')
    with pytest.raises(ToolError, match="newer capgraph"):
        Session.from_project(project)


async def test_the_weaker_backend_refuses_changes_to_protected_files(weak, project):
    weak.git("init", "-q")
    project.write(".claude/settings.json", "{}")
    done = await weak.run("touch .git/hooks/pre-commit .claude/settings.local.json; echo x >> .claude/settings.json")
    assert done.notes.count("it is protected") == 3 and (weak.root / ".claude/settings.json").read_text() == "{}"


async def test_git_config_that_is_not_plainly_harmless(strong):
    harmful = [
        "[core]\n\tfsmonitor = x",
        "[core] pager = x",
        "[CORE]\nhooksPath=x",
        "[include]\npath = x",
        '[remote "o"]\nurl = ext::x',
        '[remote "o"]\nuploadpack = x',
        "[core]\nbare = \\\n[user]\nname = x",
        "name = x",
    ]
    harmless = "[core]\n\tbare = false"
    configs = {f"r{number}": text for number, text in enumerate([harmless, *harmful])}
    script = (
        f"git init -q {name}; printf %s {shlex.quote(text)} > {name}/.git/config" for name, text in configs.items()
    )
    assert (await strong.run("set -e; " + "; ".join(script))).status == 0
    assert [text for name, text in configs.items() if (strong.root / name / ".git/config").exists()] == [harmless]
