"""init, trust, doctor and login."""

import subprocess
import sys

import pytest

from capgraph import Approval, Session
from capgraph.cli.main import COMMANDS
from tests.support.components import need
from tests.support.servers import ServerLog, entry


def test_help_names_every_command(project):
    shown = project.cli("--help").stdout
    assert all(name in shown for group in COMMANDS.values() for name in group)


def test_init_writes_a_sound_policy_and_never_overwrites(project):
    assert project.cli("init", "--accept-weaker").returncode == 0
    written = (project.root / "capgraph.toml").read_text()
    assert project.json("check", "Read", ".env", trust=False)["verdict"] == "deny"
    assert (project.cli("init").returncode, (project.root / "capgraph.toml").read_text()) == (2, written)


def test_a_server_waits_for_trust_in_what_it_would_run(project, tmp_path):
    log = ServerLog(tmp_path / "log")

    def status():
        return project.json("show", trust=False)["servers"][0]["status"]

    project.write(".mcp.json", {"mcpServers": {"s": entry(log=log)}})
    listed = project.cli("trust", "--list", trust=False)
    assert (listed.returncode, "scripted_server.py" in listed.stdout, status(), log.starts) == (1, True, "untrusted", 0)
    assert (project.cli("trust", trust=False).returncode, status()) == (0, "connected")
    project.write(".mcp.json", {"mcpServers": {"s": entry(["other"], log=log)}})
    assert status() == "untrusted"
    project.cli("trust", trust=False)
    project.cli("trust", "--revoke", trust=False)
    assert (status(), log.starts) == ("untrusted", 1)


def test_a_command_typed_in_a_subfolder_keeps_the_projects_denies(project):
    project.write(".git/HEAD")
    project.permissions(deny=["Read(./lib/vault.txt)"])
    command = [sys.executable, "-m", "capgraph", "check", "Read", "vault.txt"]
    assert subprocess.run(command, cwd=project.write("lib/vault.txt").parent, capture_output=True).returncode == 1


async def test_an_approval_is_remembered_until_it_is_forgotten(project):
    async def always(request):
        return Approval(True, remember=True)

    async with Session.from_project(project, approver=always) as session:
        agent = await session.agent()
        await agent.call("Bash", "mkdir made")
        assert agent.check("Bash", "mkdir made").verdict == "allow"
    assert project.json("check", "Bash", "mkdir made")["verdict"] == "allow"
    project.cli("trust", "--forget-approvals")
    assert project.json("check", "Bash", "mkdir made")["verdict"] == "ask"


def test_doctor_probes_the_sandbox_and_shows_a_servers_stderr(project):
    need("bwrap")
    project.write("capgraph.toml", "[sandbox]\nenabled = true")
    findings = project.json("doctor")["findings"]
    assert {finding["level"] for finding in findings if finding["area"] == "sandbox"} == {"ok"}
    project.write(".mcp.json", {"mcpServers": {"s": entry(exit=1, stderr="no-such-database")}})
    done = project.cli("doctor")
    assert (done.returncode, "no-such-database" in done.stdout) == (1, True)


def test_login_names_the_remote_servers(project):
    project.write(".mcp.json", {"mcpServers": {"tracker": {"type": "http", "url": "http://127.0.0.1:9/mcp"}}})
    done = project.cli("login", "traker")
    assert (done.returncode, "tracker" in done.stderr) == (2, True)


@pytest.mark.parametrize(("command", "needless"), [("serve", "uvicorn"), ("request", "rich"), ("lint", "tomlkit")])
def test_a_command_starts_without_the_slow_imports_of_its_neighbours(command, needless):
    argv = [sys.executable, "-X", "importtime", "-m", "capgraph", command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    loaded = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "capgraph.config.load" in loaded and needless not in loaded
