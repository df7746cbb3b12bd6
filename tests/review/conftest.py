"""Here a command runs in the test's own process, since importing capgraph anew costs more than most of these tests."""

import os
import subprocess

import pytest
from click.testing import CliRunner

from capgraph.cli.main import capgraph
from tests.support.project import Project


class InProcess(Project):
    def cli(self, *arguments, trust=True, stdin="", env=None):
        line = ["-C", os.fspath(self), *["--trust"] * trust, *map(str, arguments)]
        done = CliRunner().invoke(capgraph, line, input=stdin, env=env, catch_exceptions=False)
        return subprocess.CompletedProcess(line, done.exit_code, done.stdout, done.stderr)


@pytest.fixture
def project(project):
    return InProcess(project.root)
