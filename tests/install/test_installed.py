"""The main job from a fresh install with no extra, outside the checkout. `make test-install` runs this.

It uses this Python, and each that INSTALL_PYTHONS names. A git install has only what is committed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import REAL_HOME
from tests.support.components import REPOSITORY, need
from tests.support.gateway import over_http, over_stdio, text_of
from tests.support.models import FORMATS, MockModel, call

pytestmark = [pytest.mark.registry, pytest.mark.timeout(900)]
PYTHONS = [sys.executable, *os.environ.get("INSTALL_PYTHONS", "").split()]
NOW = "mcp__time__get_current_time"


def run(*command):
    subprocess.run(command, check=True, env={**os.environ, "HOME": str(REAL_HOME)})


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, which proves that one complete too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=[(python, source) for python in PYTHONS for source in ("wheel", "git")], ids=str)
def installed(request, tmp_path_factory, wheel):
    (python, source), folder = request.param, tmp_path_factory.mktemp("venv")
    run(python, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", wheel if source == "wheel" else f"git+{REPOSITORY.as_uri()}")
    return folder / "bin"


@pytest.fixture
def project(project, installed, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PYTHONWARNINGS", "error::DeprecationWarning:capgraph,error::SyntaxWarning")
    project.command = lambda *words, trust=True: [installed / "capgraph", *["--trust"] * trust, *map(str, words)]
    project.write(".mcp.json", {"mcpServers": {"time": {"command": need("mcp-server-time")}}})
    project.permissions(allow=["mcp__time", "Bash(sh *)"], deny=["Bash(git push *)"])
    return project


def test_show_check_and_a_call_in_the_sandbox(project, tmp_path):
    need("bwrap")
    assert {tool["name"]: tool["state"] for tool in project.json("show")["tools"]}[NOW] == "deferred"
    assert "get_current_time" in project.cli("show").stdout
    assert project.cli("check", "Bash", "ls && git -C lib push").returncode == 1
    project.write("capgraph.toml", "[sandbox]\nenabled = true")
    project.write("job.sh", f"touch inside; touch {Path.home()}/outside; echo $CAPGRAPH_SANDBOX")
    assert "bubblewrap" in project.cli("call", "Bash", "sh job.sh").stdout
    assert (project.root / "inside").exists() and not (Path.home() / "outside").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_run(project, format):
    with MockModel(
        [call("ToolSearch", query="current time"), call(NOW, timezone="Asia/Tokyo"), "It is late."]
    ) as model:
        assert project.cli("run", "What time is it?", *model.options(format)).stdout == "It is late.\n"
    assert "+09:00" in model.requests[-1].result.text


async def test_serve_on_stdio_and_as_a_remote_server_to_itself(project):
    async with over_stdio(project, "--tool-search", "off") as client:
        assert "+09:00" in text_of(await client.call("time__get_current_time", timezone="Asia/Tokyo"))
    async with over_http(project, "--tool-search", "off") as served:
        remote = project.write("remote.json", {"mcpServers": {"far": {"type": "http", "url": served.url}}})
        words = ["call", "mcp__far__time__get_current_time", "Asia/Tokyo", "--allow", "mcp__far"]
        assert "+09:00" in project.cli(*words, "--mcp-config", remote).stdout


def test_the_report_has_its_assets(project):
    assert project.cli("report", "-o", "page.html").returncode == 0
    page = (project.root / "page.html").read_text()
    assert "get_current_time" in page and "addEventListener" in page and "display:" in page


def test_the_library_and_every_command_load(project, installed):
    code = """
import asyncio, importlib, capgraph
from capgraph.cli.main import COMMANDS
for module, _ in (entry for group in COMMANDS.values() for entry in group.values()):
    importlib.import_module(f"capgraph.cli.commands.{module}")
importlib.import_module("capgraph.cli.terminal.chat")

@capgraph.tool
def add(a: int, b: int) -> int:
    "Add."
    return a + b

async def main():
    async with capgraph.Session(tools=[add], policy=capgraph.Policy(allow=["add"])) as session:
        print((await (await session.agent()).call("add", {"a": 1, "b": 2})).text, capgraph.__file__)
asyncio.run(main())
"""
    total, path = subprocess.check_output([installed / "python", "-c", code], text=True).split()
    assert (json.loads(total), Path(path).is_relative_to(installed.parent)) == (3, True)


def test_a_missing_extra_names_the_command_that_adds_it(project, installed):
    for extra in ("pydantic-ai", "openai-agents", "langchain"):
        code = f"import capgraph.integrations.{extra.replace('-', '_')}"
        done = subprocess.run([installed / "python", "-c", code], capture_output=True, text=True)
        assert f"pip install '.[{extra}]'" in done.stderr.splitlines()[-1]
    for extra, settings, words in [
        ("semantic", "[tool_search]\nsemantic = true", ["search", "time"]),
        ("otel", "[gateway]\notel = true", ["serve"]),
        ("redis", '[gateway]\nredis = "unix:///nowhere"', ["serve", "--http", "127.0.0.1:0"]),
    ]:
        project.write("capgraph.toml", settings)
        done = project.cli(*words)
        assert (done.returncode, f"pip install '.[{extra}]'" in done.stderr) == (2, True), done.stderr
