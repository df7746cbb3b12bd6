import asyncio
import inspect
import os
import sys
from pathlib import Path

import pytest

from tests.support.components import TOOLS
from tests.support.project import Project

INHERITED = ("ANTHROPIC_", "OPENAI_", "CLAUDE_", "CAPGRAPH_", "XDG_", "MCP_", "ENABLE_TOOL_SEARCH", "NO_COLOR")
REAL_HOME = Path.home()


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has a home folder of its own, no provider settings, and the real components on PATH."""
    folder = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(INHERITED)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(REAL_HOME / ".cache/huggingface")))
    monkeypatch.setenv("CAPGRAPH_RESIDENT", "0")  # it would outlive the test
    monkeypatch.setenv("HOME", str(folder))
    programs = [Path(sys.executable).parent, TOOLS / "node/bin", TOOLS / "node_modules/.bin"]
    if (TOOLS / "powershell").exists():
        programs.append(TOOLS / "powershell/bin")
        monkeypatch.setenv("DOTNET_ROOT", str(TOOLS / "powershell/lib/dotnet"))
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, programs), os.environ["PATH"]]))
    return folder


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    root.mkdir()
    return Project(root)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run each `async def` test in a loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True
