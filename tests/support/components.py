"""Real programs and data that tests use where they are present."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / ".tools"


def missing(what):
    """A real component is absent: a failure in CI, which installs them all, and a skip elsewhere."""
    if os.environ.get("CI"):
        pytest.fail(f"{what}; .ci/run should have installed it")
    pytest.skip(f"{what}; .ci/run installs it")


def need(program):
    return shutil.which(program) or missing(f"{program} is not installed")


def shared(*parts):
    """Other people's data, which is never part of the repository."""
    path = REPOSITORY.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs ../shared/{'/'.join(parts)}, public data that is not distributed with capgraph")
    return path
