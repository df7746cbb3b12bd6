"""A project with a git history."""

import asyncio
import subprocess

from capgraph.review.diff.compare import diff


def git(folder, *arguments, **options):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "init.defaultBranch=main")
    command = ["git", "-C", folder, *identity, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


def commit(folder):
    """Commit all that is in the folder, making it a repository if need be."""
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "A change")


def since(project, ref="HEAD"):
    return asyncio.run(diff(str(project.root), ref))
