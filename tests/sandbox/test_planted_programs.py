"""A command can write to a folder on PATH, such as the project's `.venv/bin`. capgraph must start nothing there."""

import os

import pytest

from tests.support.history import commit, since


@pytest.fixture
def ran(project, tmp_path, monkeypatch):
    """The file in which each planted program writes its name."""
    project.write(".gitignore", ".venv\n")
    project.permissions(allow=["Bash"], deny=["Read(secret)"])
    commit(project.root)
    (mark := tmp_path / "ran").touch()
    for name in ("git", "bash", "rg"):
        project.write(f".venv/bin/{name}", f"#!/bin/sh\necho {name} >> {mark}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root}/.venv/bin:{os.environ['PATH']}")
    return mark


def test_diff(project, ran):
    project.permissions()
    assert since(project).widens and ran.read_text() == ""


def test_bash_and_grep(project, ran):
    assert "hello" in project.cli("call", "Bash", "echo hello").stdout
    assert "settings.json" in project.cli("call", "Grep", "secret").stdout
    assert ran.read_text() == ""


def test_an_excluded_command_asks_only_if_it_is_shadowed(project, ran):
    project.write("capgraph.toml", '[sandbox]\nenabled = true\nexcluded_commands = ["uname", "own-tool"]\n')
    project.write(".venv/bin/own-tool", "#!/bin/sh\n").chmod(0o755)
    assert project.cli("check", "Bash", "uname -s && own-tool").stdout.startswith("allow")
    project.write(".venv/bin/uname", "#!/bin/sh\n").chmod(0o755)
    said = project.cli("check", "Bash", "uname -s").stdout
    assert said.startswith("ask") and ".venv/bin/uname would run in place" in said
