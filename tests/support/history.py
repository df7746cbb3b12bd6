"""A project with a git history."""

import json
import re
import subprocess
from types import SimpleNamespace

from tests.support.project import InProcess


def git(folder, *arguments, **options):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "init.defaultBranch=main")
    command = ["git", "-C", folder, *identity, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


def commit(folder):
    """Commit all that is in the folder, making it a repository if need be."""
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "A change")


def diff(project, *arguments, status=0):
    done = InProcess(project.root).cli("diff", *arguments, trust=False)
    assert done.returncode == status, done.stderr
    return done


def since(project):
    """The JSON of `diff HEAD`, with attributes for keys."""
    return json.loads(diff(project, "HEAD", "--json").stdout, object_hook=lambda fields: SimpleNamespace(**fields))


def effects_since(project):
    """The word that starts each row of `diff HEAD`."""
    text = diff(project, "HEAD").stdout
    effects = set(re.findall(r"(?m)^  (widens|narrows|changes)  ", text))
    assert bool(effects) != text.startswith("No capability changes"), text
    return effects
