"""What the first release documented still works. The release is taken from git's history."""

import json
import os
import shlex
import subprocess

import pytest

from tests.library.test_docs import BLOCK, reader, run_page  # noqa: F401
from tests.support.components import REPOSITORY, missing
from tests.support.project import Project

RELEASE = "a3f3dda"
COMMANDS = [
    "check Bash 'git status && git -C shop push' --json",
    "call Read capgraph.toml --json",
    "show --offline --json",
    "lint --offline --json",
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        missing(f"this copy has no commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.usefixtures("reader")
def test_its_python_runs(release):
    pages = [page for page in (release / "README.md", *release.glob("docs/*.md")) if BLOCK.search(page.read_text())]
    assert len(pages) == 8
    for page in pages:
        run_page(page)


def fields(value, path=""):
    if isinstance(value, dict):
        return {path, *(each for name, item in value.items() for each in fields(item, f"{path}.{name}"))}
    return {path, *(each for item in value for each in fields(item, path))} if isinstance(value, list) else {path}


@pytest.mark.parametrize("command", COMMANDS)
def test_its_commands_keep_their_exit_status_and_every_field(release, command):
    team, words = Project(release / "examples/team"), shlex.split(command)
    then, now = team.cli(*words, env=os.environ | {"PYTHONPATH": str(release / "src")}), team.cli(*words)
    assert now.returncode == then.returncode and fields(json.loads(now.stdout)) >= fields(json.loads(then.stdout))
