import json
import os
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

from click.testing import CliRunner

from capgraph.cli.main import capgraph


class Project:
    """A folder to write configuration into and to run the real command in."""

    def __init__(self, root):
        self.root = root

    def __fspath__(self):
        return str(self.root)

    def write(self, name, content=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict | list):
            content = json.dumps(content, indent=2)
        elif isinstance(content, str):
            content = textwrap.dedent(content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def permissions(self, **permissions):
        return self.write(".claude/settings.json", {"permissions": permissions})

    def agent(self, name, prompt="Do the job.", **fields):
        fields = {"name": name, "description": f"The {name} agent.", **fields}
        header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())
        return self.write(f".claude/agents/{name}.md", f"---\n{header}---\n{prompt}\n")

    def command(self, *arguments, trust=True):
        return [sys.executable, "-m", "capgraph", "-C", str(self.root), *["--trust"] * trust, *map(str, arguments)]

    def cli(self, *arguments, trust=True, stdin="", **options):
        command = self.command(*arguments, trust=trust)
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=90, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)


class InProcess(Project):
    """Runs commands in the test's own process, since importing capgraph anew costs more than most tests do."""

    def cli(self, *arguments, trust=True, stdin="", env=None):
        line = ["-C", os.fspath(self), *["--trust"] * trust, *map(str, arguments)]
        done = CliRunner().invoke(capgraph, line, input=stdin, env=env, catch_exceptions=False)
        return subprocess.CompletedProcess(line, done.exit_code, done.stdout, done.stderr)


@cache
def starter():
    """What `init` writes. It probes the sandbox, so it runs once, and in a home that is no test's."""
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as home:
        InProcess(Path(root)).cli("init", env={"HOME": home})
        return Path(root, "capgraph.toml").read_text()
