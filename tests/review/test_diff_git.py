"""Reading two trees of a repository, and running nothing of either."""

import os
import shlex

import pytest

from tests.support.history import commit, diff, effects_since, git, since
from tests.support.project import Project
from tests.support.servers import ServerLog, entry


def subjects(found):
    return [(change.subject, change.effect) for change in found.settings]


def test_nothing_runs(project, tmp_path):
    log, mark = ServerLog(tmp_path / "log"), tmp_path / "ran"
    touch = f"touch {shlex.quote(str(mark))}"
    project.write(".gitattributes", "* filter=x diff=x\n")
    project.write(".mcp.json", {"mcpServers": {"a": entry(log=log)}})
    project.write(".claude/settings.local.json", {"hooks": {"PreToolUse": [{"command": touch}]}})
    commit(project.root)
    project.agent("new", mcpServers=[{"b": entry(log=log)}])
    for key in ("filter.x.smudge", "filter.x.clean", "diff.x.textconv", "diff.external", "core.fsmonitor"):
        git(project.root, "config", key, f"{touch}; true")
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        project.write(f".git/hooks/{hook}", f"#!/bin/sh\n{touch}\n").chmod(0o755)
    assert since(project).widens
    assert (mark.exists(), log.starts) == (False, 0)


def test_a_project_in_a_subfolder_from_a_git_hook(project, monkeypatch):
    inner = Project(project.root / "apps" / "shop [1]")
    inner.permissions(deny=["Bash(curl *)"])
    project.permissions(deny=["Bash(rm *)"])
    commit(project.root)
    project.permissions()
    monkeypatch.setenv("GIT_DIR", ".git")
    assert not effects_since(inner)
    inner.permissions()
    assert [change.before for change in since(inner).settings] == ["Bash(curl *)"]


def test_the_users_own_files_do_not_count(project, home):
    project.write(".gitignore", "*.local.json\n")
    commit(project.root)
    Project(home).permissions(allow=["Bash"])
    project.write(".claude/settings.local.json", {"permissions": {"allow": ["Bash"]}})
    assert not effects_since(project)
    git(project.root, "add", "-f", ".claude")
    assert since(project).widens


def test_links_inside_the_repository_are_followed_in_each_tree(project):
    shared = Project(project.root / "shared")
    shared.agent("a", tools="Read")
    (shared.root / ".claude/agents/loop").symlink_to(".")
    (project.root / ".claude").symlink_to("shared/.claude")
    commit(project.root)
    assert not effects_since(project)
    shared.agent("a", tools="Read, Write")
    assert [(each.agent, each.tool, each.effect) for each in since(project).changes] == [("a", "Write", "widens")]
    shared.write(".claude/settings.local.json", {"permissions": {"allow": ["Bash"]}})
    assert ("allow", "widens") in subjects(since(project))


@pytest.mark.parametrize("target", ["../outside.toml", "{outside}", ".git/config", "capgraph.toml", "missing"])
def test_a_link_that_leads_nowhere_in_the_tree_is_not_read_and_widens(project, tmp_path, target):
    outside = Project(tmp_path).write("outside.toml", '[permissions]\nallow = ["Bash(private *)"]')
    commit(project.root)
    (project.root / "capgraph.toml").symlink_to(target.format(outside=outside))
    assert subjects(since(project)) == [("file capgraph.toml", "widens")]
    commit(project.root)
    found = since(project)
    assert found.settings == found.changes == []
    assert "not read" in found.diagnostics[0].message


def test_a_submodule_is_not_read_and_widens_when_it_moves(project):
    inner = Project(project.root / ".claude")
    inner.write("settings.json", {"permissions": {"allow": ["Bash"]}})
    commit(inner.root)
    commit(project.root)
    assert not effects_since(project)
    commit(inner.root)
    git(project.root, "add", ".claude")
    assert effects_since(project) == {"widens"}


def test_a_ref_that_lacks_the_project_counts_as_the_defaults(project):
    commit(project.root)
    inner = Project(project.root / "new")
    inner.permissions(allow=["Bash(make *)"])
    found = since(inner)
    assert subjects(found) == [("allow", "widens")]
    assert "none of this project's files" in found.diagnostics[0].message


@pytest.mark.parametrize("name", ["capgraph.toml", "capgraph.snapshot.json"])
def test_a_broken_ref_widens_and_a_broken_working_tree_is_an_error(project, name):
    project.write(name, "\n[[[")
    commit(project.root)
    assert diff(project, "HEAD", status=2).stderr.startswith(f"error: {name}:2")
    (project.root / name).unlink()
    found = since(project)
    assert subjects(found) == [("configuration", "widens")]
    assert found.diagnostics[0].source == f"{name}:2" and found.diagnostics[0].message.startswith("at HEAD")


@pytest.mark.parametrize(
    ("ref", "words"),
    [("--output=x", "not a git ref"), ("", "not a git ref"), ("nope", "spelling"), ("HEAD..main", "not a range")],
)
def test_a_ref_that_is_none_is_refused(project, ref, words):
    commit(project.root)
    done = project.cli("diff", "--", ref)
    assert (done.returncode, os.listdir(project.root)) == (2, [".git"])
    assert words in done.stderr


def test_each_kind_of_incomplete_repository_gets_its_remedy(project, tmp_path):
    assert "needs a git repository" in diff(project, "HEAD", status=2).stderr
    git(project.root, "init")
    assert "no commits yet" in diff(project, "HEAD", status=2).stderr
    for rule in ("Bash", "Edit"):
        project.permissions(deny=[rule])
        commit(project.root)
    git(project.root, "config", "uploadpack.allowFilter", "true")
    for name, option, remedy in (
        ("shallow", "--depth=1", "fetch-depth: 0"),
        ("partial", "--filter=blob:none", "--filter"),
    ):
        git(tmp_path, "clone", option, project.root.as_uri(), name)
        assert remedy in diff(Project(tmp_path / name), "HEAD~1", status=2).stderr
