"""Choosing a backend, describing a call, and probing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from capgraph.core.actions import LeavesSandbox, Sandboxed
from capgraph.core.ports import ToolError
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.sandbox.manager import SandboxManager
from capgraph.shell.analysis import analyse
from capgraph.system.files import LocalFiles
from tests.support.components import REPOSITORY, need
from tests.support.project import InProcess

pytestmark = pytest.mark.spec("R48")
linux = pytest.mark.skipif(sys.platform != "linux", reason="about Linux")


def describe(box, command, leave=False):
    return box.sandbox.describe(
        analyse(command, cwd=str(box.root), workspace=box.workspace), cwd=str(box.root), leave=leave
    )


def manager_of(project, home, **settings):
    return SandboxManager(
        SandboxSettings(enabled=True, **settings), Workspace(str(project.root), str(home), LocalFiles())
    )


def doctor(project, *lines):
    """What `doctor` says of the sandbox with these settings: first its state, and then a finding for each probe."""
    project.write("capgraph.toml", "\n".join(["[sandbox]", "enabled = true", *lines]))
    findings = InProcess(project.root).json("doctor")["findings"]
    return [(each["level"], each["message"]) for each in findings if each["area"] == "sandbox"]


def fake_bwrap(folder, script):
    folder.mkdir()
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n"), (folder / "bwrap").chmod(0o755)
    return str(folder)


@linux
def test_with_no_usable_backend_it_refuses_and_names_what_is_missing(project, home, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr("capgraph.system.linux.landlock_version", lambda: 0)
    manager = manager_of(project, home, accept_weaker=True)
    with pytest.raises(ToolError, match=r"bubblewrap is not installed.*no usable Landlock.*apt install bubblewrap"):
        manager.sandbox(Policy())
    (level, state), (_, first) = doctor(project, "accept_weaker = true")
    assert level == "error" and "backend: none" in state and first.startswith("Not so: A sandbox backend works")


def test_a_backend_that_fails_at_set_up_is_probed_once(weak, project, home, tmp_path, monkeypatch):
    script = f"echo >> {tmp_path}/runs; echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    monkeypatch.setenv("PATH", fake_bwrap(tmp_path / "bin", script))
    manager = manager_of(project, home)
    for _ in range(3):
        with pytest.raises(ToolError, match=r"uid map.*user namespaces.*accept_weaker"):
            manager.sandbox(Policy())
    assert (tmp_path / "runs").read_text() == "\n"
    assert manager_of(project, home, accept_weaker=True).sandbox(Policy()).backend.name == "landlock"
    assert "Only the Landlock sandbox works here" in InProcess(project.root).cli("init").stderr
    (level, state), *probes = doctor(project)
    assert level == "error" and "backend: landlock" in state and "Not so: The weaker backend is accepted" in str(probes)


async def test_a_bwrap_that_a_command_could_have_written_is_passed_over(strong, monkeypatch):
    monkeypatch.setenv("PATH", f"{fake_bwrap(strong.root / 'bin', 'echo fake')}:{os.environ['PATH']}")
    assert (await strong.configure().run("echo real")).output == "real\n"


def test_windows_is_told_what_to_use(project, home, monkeypatch):
    monkeypatch.setattr("capgraph.system.folders.this_platform", lambda: "windows")
    with pytest.raises(ToolError, match="WSL"):
        manager_of(project, home).sandbox(Policy())


def test_leaving_and_exclusion(strong):
    assert describe(strong, "make") == Sandboxed(auto_allow=True)
    assert describe(strong, "make", leave=True) == LeavesSandbox()
    excluded = (parse_rule("Bash(docker *)"),)
    strong.configure(excluded_commands=excluded, allow_unsandboxed=False, auto_allow=False)
    assert describe(strong, "make", leave=True) == LeavesSandbox(permitted=False)
    assert describe(strong, "docker ps && docker images") is None
    for command in ("docker ps; make", "docker $(make)", "PATH=. docker ps", "$X ps"):
        assert describe(strong, command) == Sandboxed(auto_allow=False), command
    strong.configure(excluded_commands=excluded, read_only=True)
    assert describe(strong, "docker ps").read_only
    assert describe(strong, "make", leave=True) == LeavesSandbox(permitted=False)


def test_landlock_names_exactly_what_it_does_not_enforce(weak, project, monkeypatch):
    project.write(".env"), project.write("b.txt"), project.write("src/a")
    rules = ["Read(.env)", "Read(~/.ssh/**)", "Edit(./b.txt)", "Edit(~/x)", "Bash(rm *)", "WebFetch(domain:b.test)"]
    assert describe(weak.configure(deny=rules), "make > src/log").unenforced == ()
    described = describe(weak, "make > log")
    assert {*map(str, described.unenforced)} == {"Read(.env)", "Edit(./b.txt)"}
    assert not described.auto_allow and not described.guards_protected
    assert describe(weak.configure(deny=rules, read_only=True), "make").unenforced == ()
    assert not describe(weak.configure(deny=["Read(~/.ssh/**)"]), "make").auto_allow  # it could rewrite the policy
    assert describe(weak.configure(deny=["Read(~/.ssh/**)"], read_only=True), "make").auto_allow
    monkeypatch.setattr("capgraph.system.linux.can_borrow_sockets", lambda: False)  # as in Docker
    online = describe(weak.configure(deny=rules[-1:], allowed_domains=("a.test",)), "make")
    assert [*map(str, online.unenforced)] == ["WebFetch(domain:b.test)", "sandbox.network.allowedDomains a.test"]


async def test_a_rule_for_every_disk_holds_in_the_workspace_and_is_named_as_unenforced(strong, project):
    project.write("deep/.env", "SECRET")
    assert describe(strong.configure(deny=["Read(//**/.env)"]), "make").unenforced == strong.policy.deny
    assert "SECRET" not in (await strong.run("cat deep/.env")).output


def test_the_probe_reports_each_guarantee(box, project):
    state, *probes = doctor(project, f'backend = "{box.backend}"')
    assert state == ("ok", f"on; backend: {box.backend}") and len(probes) > 10
    assert {level for level, _ in probes} == {"ok"} and os.listdir(box.root) == ["capgraph.toml"]


def test_the_probe_names_the_rules_that_go_unenforced(weak, project):
    found = doctor(project, 'backend = "landlock"', "[permissions]", 'deny = ["Read(//**/.env)", "Read(~/.ssh/**)"]')
    assert "(landlock does not enforce Read(//**/.env) (capgraph.toml:5))" in str(found)


def test_the_probe_notices_a_sandbox_that_does_nothing(mac, project, tmp_path, monkeypatch):
    script = 'for word; do shift; [ "$word" = -- ] && ANTHROPIC_API_KEY=x exec "$@"; done; true'
    monkeypatch.setattr("capgraph.sandbox.backends.SANDBOX_EXEC", f"{fake_bwrap(tmp_path / 'bin', script)}/bwrap")
    assert sum(message.startswith("Not so") for _, message in doctor(project)) >= 10


def test_checking_a_command_imports_nothing_that_runs_one(strong, project):
    project.write("capgraph.toml", "[sandbox]\nenabled = true")
    InProcess(project.root).cli("check", "Bash", "make")  # the first check in a minute tries the backend
    done = project.cli("check", "Bash", "make", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "capgraph.sandbox.inspection" in imported
    assert not imported & {"asyncio", "ctypes", "h11", "shutil", "socket", "subprocess", "capgraph.sandbox.run"}


@linux
@pytest.mark.slow
@pytest.mark.parametrize("names", ["files protected network processes", "secrets session git exec"])
def test_it_all_holds_for_an_ordinary_user(strong, names):
    """Root runs this folder's behavioural tests again as nobody. Anyone else has just run them as one."""
    if os.geteuid():
        pytest.skip("the other tests are running as an ordinary user")
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, REPOSITORY)]
    closed = {folder for path in needed for folder in path.parents if not folder.stat().st_mode & 0o001}
    view = ["--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/tmp"]  # private, so that no real mode changes
    view += [word for folder in sorted(closed) for word in ("--tmpfs", folder)]
    for path in needed:
        view += [*(word for folder in reversed(path.parents) for word in ("--dir", folder)), "--ro-bind", path, path]
    nobody = [need("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    files = [f"tests/sandbox/test_{name}.py" for name in names.split()]
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        "not pip and not crash",
        *files,
    ]
    env = {"PATH": os.defpath, "HOME": "/tmp", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [shutil.which("bwrap"), *view, *nobody, *tests]
    done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
