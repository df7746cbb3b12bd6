"""Everyday git is done whole, or asks first."""

import subprocess

import pytest

from capgraph import Approval, Session
from tests.sandbox.day import python

pytestmark = pytest.mark.spec("R48")

COMMAND = ".claude/commands/x.md"


@pytest.fixture
def repository(day):
    """`next` differs from `main` in a policy file, and `plain` does not."""
    day.commit({COMMAND: "one", "a.txt": "a", ".gitignore": ".wt\n"})
    day.commit({COMMAND: "two", "a.txt": "next"}, branch="next")
    day.commit({"b.txt": "b"}, branch="plain")
    return day


async def test_branches_tracking_stashes_and_worktrees_need_no_prompt(repository, tmp_path):
    day = repository
    day.git("clone", "-q", "--bare", ".", tmp_path / "origin"), day.git("remote", "add", "origin", tmp_path / "origin")
    day.git("fetch", "-q"), day.git("branch", "-qD", "plain")
    async with day.session():
        await day.works("git switch -q plain && git branch -m side && git config user.name Ada")
        assert day.git("rev-parse", "--abbrev-ref", "@{upstream}") == "origin/plain\n"
        await day.works("echo c > a.txt && git stash -q && git switch -q main && git merge -q side && git stash pop -q")
        assert await day.works("git worktree add -q .wt/fix -b fix") == "(no output)"
        assert day.git("-C", ".wt/fix", "status", "--short") == "" and (day.root / ".wt/fix" / COMMAND).exists()
        assert await day.works("git worktree remove .wt/fix && git branch -qD fix side") == "(no output)"
        await day.works("git init -q lib"), await day.works("rm -rf lib")
    assert not day.asked and "side" not in (day.root / ".git/config").read_text()


@pytest.mark.parametrize(
    "command", ["git switch next", "git checkout next", "git merge next", "git rebase next", "git cherry-pick next"]
)
async def test_changing_a_policy_file_asks_and_is_then_done_whole(repository, command):
    day = repository
    async with day.session():
        await day.bash(command)
        assert ".claude" in day.asked.pop() and (day.root / "a.txt").read_text() == "a"
        day.answer = Approval(True)
        assert "sandbox" not in await day.works(command)
    assert (day.root / COMMAND).read_text() == "two" and day.git("status", "--short") == ""


@pytest.mark.parametrize("command", ["git stash", "git restore .", "git checkout -- .claude", "git reset --hard"])
async def test_so_does_reverting_the_users_edit_to_one(repository, command):
    repository.project.write(COMMAND, "edited")
    async with repository.session() as agent:
        assert ".claude" in str(agent.check("Bash", command).deciding)
        assert agent.check("Bash", "git restore a.txt").verdict == "allow"


async def test_git_that_a_script_or_a_pull_starts_is_stopped_before_it_begins(repository, tmp_path):
    day = repository
    day.git("clone", "-q", "--bare", ".", tmp_path / "origin"), day.git("remote", "add", "origin", tmp_path / "origin")
    day.project.write(".wt/go.sh", "git switch next")
    async with day.session():
        assert "did not start `git switch next`" in await day.bash("sh .wt/go.sh")
        advice = (await day.bash("git pull --ff-only origin next")).split("`")[1]
        assert day.git("status", "--short", "--branch") == "## main\n" and not day.asked
        day.answer = Approval(True)
        await day.works(advice)
    assert (day.root / COMMAND).read_text() == "two"


async def test_remotes_hooks_and_worktrees_with_other_policy_ask(repository, tmp_path):
    day = repository
    installer = tmp_path / "bin/pre-commit"
    installer.parent.mkdir(), installer.write_text("#!/bin/sh\ntouch .git/hooks/pre-commit"), installer.chmod(0o755)
    day.answer = Approval(True)
    async with day.session():
        for command in (
            "git remote add o https://example.test/o",
            f"{installer} install",
            "git worktree add -q .wt/n next",
        ):
            assert await day.works(command) == "(no output)" and "protected" in day.asked.pop()
    assert day.git("remote") == "o\n" and (day.root / ".git/hooks/pre-commit").exists()
    assert day.git("-C", ".wt/n", "status", "--short") == ""


@pytest.mark.parametrize(
    "setting",
    ["core.fsmonitor ./x", "alias.st !x", "branch.main.remote ./x", "branch.main.remote x", "remote.o.url ./x"],
)
async def test_a_script_cannot_save_a_setting_that_could_run_something(box, setting):
    box.git("init", "-q")
    before = (box.root / ".git/config").read_text()
    done = await box.run(f"git config {setting}")
    assert done.status and ".git/config: it is protected" in done.notes
    assert (box.root / ".git/config").read_text() == before and not (box.root / ".git/config.lock").exists()


async def test_a_worktree_may_not_bring_a_policy_of_its_own(repository):
    day = repository
    day.project.write(".wt/go.sh", f"git worktree add -q .wt/fix -b fix; echo x > .wt/fix/{COMMAND}")
    async with day.session():
        assert "Quarantined" in await day.works("sh .wt/go.sh")


async def test_a_worktree_outside_the_project_asks_and_one_in_a_hosts_folder_can_be_worked_in(repository):
    day = repository
    day.git("worktree", "add", "-q", ".claude/worktrees/w")
    day.project.write(".env"), day.project.write("new")
    async with day.session() as agent:
        assert "leave the sandbox" in str(agent.check("Bash", "git worktree add ../other -b other").deciding)
        await day.works("git stash -qu")
        await day.works("cd .claude/worktrees/w && echo b > a.txt && git commit -qam b")
        assert not day.asked and agent.check("Bash", f"touch {COMMAND}").verdict == "ask"
        assert "it is protected" in await day.bash(python(f"open('{COMMAND}', 'w')"))
    assert (day.root / ".env").exists() and not (day.root / "new").exists()


async def test_a_switch_across_a_denied_file_asks_to_leave_the_sandbox(day):
    day.commit({".env": "one"}), day.commit({".env": "two"}, branch="next")
    day.answer = Approval(True)
    async with day.session():
        await day.works("git switch -q next")
    assert "git would change .env" in day.asked[0] and (day.root / ".env").read_text() == "two"
    assert subprocess.run(["git", "-C", day.root, "diff", "--quiet"]).returncode == 0


async def test_everyday_settings_and_a_new_repository_need_no_prompt(day):
    day.commit({})
    async with day.session():
        await day.works("git config color.ui auto && git config merge.conflictStyle diff3")
        made = "git init -q sub && cd sub && git config commit.gpgsign false && git remote add o https://x.test/y"
        assert "Quarantined" not in await day.works(made)
    assert not day.asked and day.git("config", "color.ui") + day.git("-C", "sub", "remote") == "auto\no\n"


@pytest.mark.parametrize(
    "command",
    ["git apply /tmp/fix", "git am /tmp/fix", "git read-tree -u --reset next", "git bisect start next main"],
)
async def test_patches_and_bisection_that_reach_a_policy_file_ask_first(repository, command):
    day = repository
    async with day.session() as agent:
        await agent.call(
            "Write", {"file_path": "/tmp/fix", "content": day.git("format-patch", "-1", "--stdout", "next")}
        )
        await day.bash(command)
        assert ".claude" in day.asked.pop()
        assert "did not start" in await day.bash(python(f"import os; os.system({command!r})"))
        assert day.git("status", "--short") == ""
        day.answer = Approval(True)
        assert "sandbox" not in await day.works(command)


async def test_committing_from_a_subfolder_of_a_repository_asks_first(repository):
    root = repository.project.write("package/capgraph.toml", "[sandbox]\nenabled = true").parent
    async with Session.from_project(root, trust=True) as session:
        agent = await session.agent()
        assert "leave the sandbox" in str(agent.check("Bash", "git add -A").deciding)
        assert agent.check("Bash", "git status; git stash list").verdict == "allow"
