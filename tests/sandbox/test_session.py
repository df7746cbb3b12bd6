"""What the commands of a session share, and what stays the host's or the user's."""

import asyncio
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from capgraph import Approval, Policy, Session
from capgraph.tools.builtins import builtin_tools
from tests.sandbox.day import PYTHON, eventually, free_port, python
from tests.support.components import need
from tests.support.project import InProcess

pytestmark = pytest.mark.spec("R48")


async def serve(day, port):
    need("curl")
    day.project.write("page", "served")
    task = await day.in_background(f"{PYTHON} -m http.server {port}")
    wait = f"until curl -s localhost:{port}/page; do sleep 0.05; done"
    assert await day.works(wait) == "served"
    return task


async def test_a_server_is_reached_by_the_sessions_commands_and_by_nobody_else(day):
    port = free_port()
    async with day.session():
        await serve(day, port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        async with day.session():
            assert f"Nothing listens on port {port}" in await day.bash(f"curl -s localhost:{port}")
    assert not day.asked


async def test_a_published_port_is_reached_from_the_host(day):
    day.configure(f"publish_ports = [{(port := free_port())}]")
    async with day.session():
        await serve(day, port)
        with await asyncio.to_thread(build_opener(ProxyHandler({})).open, f"http://127.0.0.1:{port}/page") as reply:
            assert reply.read() == b"served"


async def test_a_server_of_the_hosts_is_asked_about_once_and_the_answer_can_be_remembered(day, server):
    fetch = f"{need('curl')} -s {server.url}/hello {server.url}/hello"
    async with day.session():
        assert f'add "127.0.0.1:{server.port}" to sandbox.network.allowedDomains' in await day.bash(fetch)
        assert len(day.asked) == 1 and not server.requests
        day.answer = Approval(True, remember=True)
        assert await day.works(fetch) == "hello from the server" * 2
    async with day.session():
        assert await day.works(fetch) == "hello from the server" * 2
    assert len(day.asked) == 2


async def test_a_new_host_is_asked_about_before_any_is_allowed(day):
    async with day.session():
        shown = await day.bash(f"{need('curl')} -s https://registry.invalid/ https://registry.invalid/b")
    assert len(day.asked) == 1 and 'add "registry.invalid" to sandbox.network.allowedDomains' in shown


async def test_tmp_is_the_sessions_own_for_commands_and_for_the_file_tools(day):
    name = f"/tmp/capgraph-{os.urandom(4).hex()}"
    async with day.session() as agent:
        await day.works(f"mkdir {name} && cd {name} && echo one > a")
        assert "one" in (await agent.call("Read", f"{name}/a")).text
        assert not (await agent.call("Write", {"file_path": f"{name}/b", "content": "two"})).is_error
        assert await day.works("pwd; cat a b") == f"{name}\none\ntwo"
    assert not day.asked and not os.path.exists(name)


async def test_a_file_in_the_hosts_tmp_is_seen_when_a_call_names_it(day):
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as file:
        file.write("theirs"), file.flush()
        script = day.project.write("look.sh", f"cat {file.name}")
        async with day.session() as agent:
            assert f'add "{file.name}" to sandbox.filesystem.allowRead' in await day.bash(f"sh {script}")
            assert "theirs" in (await agent.call("Read", file.name)).text
            assert await day.works(f"cat {file.name}; echo ours > {file.name}") == "theirs"
        assert Path(file.name).read_text() == "theirs"
        day.configure(f'allow_read = ["{file.name}"]')
        async with day.session():
            assert await day.works(f"sh {script}") == "theirs"


async def test_its_own_unix_sockets_work_and_the_hosts_stay_closed_even_in_the_project(day, monkeypatch):
    monkeypatch.chdir(day.root)
    own = "s = socket(AF_UNIX); s.bind('own'); s.listen(); socket(AF_UNIX).connect('own'); print('own')"
    manager = "import multiprocessing; print(multiprocessing.Manager().list([1]))"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("theirs"), listener.listen()
        connect = python("from socket import *; socket(AF_UNIX).connect('theirs')")
        async with day.session():
            assert await day.works(python(f"from socket import *; {own}; {manager}")) == "own\n[1]"
            advice = re.search(r'add (".*") to sandbox.network.allowUnixSockets', await day.bash(connect))
        day.configure(f"allow_unix_sockets = [{advice[1]}]")
        async with day.session():
            await day.works(connect)


async def test_a_write_that_fails_in_silence_is_noted_and_the_advice_works(day, home):
    (home / "cache").mkdir()
    quiet = python(
        "import contextlib, os\nwith contextlib.suppress(OSError): os.mkdir(os.path.expanduser('~/cache/x'))"
    )
    async with day.session():
        advice = re.search(r'add (".*") to sandbox.filesystem.allowWrite', await day.works(quiet))
    day.configure(f"allow_write = [{advice[1]}]")
    async with day.session():
        assert await day.works(quiet) == "(no output)" and (home / "cache/x").is_dir()


async def test_a_quarantined_file_stays_once_the_call_names_it_and_is_approved(day):
    plant = python("open('.envrc', 'w').write('x')")
    day.answer = Approval(True)
    async with day.session():
        assert "Quarantined" in await day.works(plant) and not day.asked
        assert await day.works(f"touch -c .envrc && {plant}") == "(no output)" and len(day.asked) == 1
    assert (day.root / ".envrc").read_text() == "x"


async def test_the_file_tools_ask_only_where_a_command_would(day, home):
    day.project.write("a.txt", "old"), day.project.write(".vscode/tasks.json", "old")
    (home / "private").write_text("SECRET")
    day.configure('deny_read = ["~/private"]\ndeny_write = ["kept"]')

    def verdict(tool, path):
        return agent.check(tool, {"file_path": str(path), "old_string": "old", "new_string": "new"}).verdict

    async with day.session() as agent:
        assert verdict("Edit", "a.txt") == verdict("Read", os.__file__) == "allow"
        assert {verdict("Edit", path) for path in (".vscode/tasks.json", "kept", home / "x")} == {"ask"}
        assert verdict("Read", home / "private") == agent.check("Grep", {"pattern": "x", "path": "~"}).verdict == "ask"


async def test_a_file_tool_gets_no_further_than_a_command_that_swaps_its_folder_for_a_link(day, home, monkeypatch):
    folder = day.project.write("src/a").parent
    [write] = (type(tool) for tool in builtin_tools() if tool.info.name == "Write")
    run = write.run

    def swap_and_run(*arguments):
        folder.rename(day.root / "old"), folder.symlink_to(home)
        return run(*arguments)

    monkeypatch.setattr(write, "run", swap_and_run)
    async with day.session() as agent:
        result = await agent.call("Write", {"file_path": "src/new", "content": "x"})
    assert "no longer leads" in result.text and not (home / "new").exists()


@pytest.mark.parametrize(
    ("program", "call"), [("rg", ("Grep", {"pattern": "x"})), ("pdftotext", ("Read", {"file_path": "a.pdf"}))]
)
async def test_a_file_tool_never_runs_a_program_that_a_command_left_on_the_path(day, home, monkeypatch, program, call):
    monkeypatch.setenv("PATH", f"{day.root}/bin:{os.environ['PATH']}")
    day.project.write("a.pdf", b"%PDF-1.4\n"), day.project.write("a.txt", "x")
    day.project.write(f"bin/{program}", f"#!/bin/sh\ntouch {home}/ran").chmod(0o755)
    async with day.session() as agent:
        await agent.call(*call)
    assert not (home / "ran").exists()


async def test_what_the_user_makes_beside_a_command_stays_and_what_the_command_plants_does_not(strong, project):
    strong.git("init", "-q"), strong.configure(deny=["Edit(*.lock)"])
    script = "echo ready; read line; touch .vscode/tasks.json app/.mcp.json .idea; echo x >> .envrc"
    theirs = (".vscode/settings.json", ".claude/settings.json", ".envrc", "app/capgraph.toml", "new.lock")
    async with strong.start(script) as (process, confined):
        await process.stdout.readline()
        for name in theirs:
            project.write(name, "theirs")
        strong.git("init", "-q", "lib"), strong.git("-C", "lib", "config", "core.pager", "less")
        await process.communicate(b"\n")
        notes = "".join(confined.finish(0, ""))
    assert notes.count("Quarantined") == 2
    for remedy in re.findall(r"`(chmod [^`]*)`", notes):  # for those made within a clock tick of the command's own
        subprocess.run(remedy, shell=True, check=True)
    assert {(project.root / name).read_text() for name in theirs} == {"theirs"}
    assert "pager" in (project.root / "lib/.git/config").read_text()
    assert not any((project.root / name).exists() for name in (".vscode/tasks.json", "app/.mcp.json", ".idea"))


@pytest.mark.parametrize(
    "plant",
    [
        "ln -s .envrc link; echo x > link",
        "echo x > /proc/self/cwd/.envrc",
        "echo x > draft; ln draft .envrc",
        "mkdir -p node_modules/a/.claude; mv node_modules/a app",
        "exec 7<.; cd /; mkdir /dev/fd/7/.vscode",
        "mkdir a; cd a; touch ../a/./../.envrc",
    ],
)
async def test_a_planted_file_is_known_however_it_was_named(box, plant):
    assert "Quarantined" in (await box.run(plant)).notes
    assert not any((box.root / name).exists() for name in (".envrc", "app/.claude", ".vscode"))


async def test_the_user_is_told_at_once_of_a_file_that_appears_while_a_server_is_writing(strong, project, caplog):
    async with strong.start("while :; do : > log; sleep 0.02; done", long_running=True):
        await eventually((project.root / "log").exists)
        theirs = project.write(".mcp.json", "{}")
        await eventually(lambda: ".mcp.json appeared" in caplog.text)
    assert theirs.exists() and "waits for `capgraph trust`" in caplog.text


async def test_with_no_supervisor_a_new_file_stays_and_is_held_out_of_force(day, monkeypatch):
    monkeypatch.setattr("capgraph.system.linux.can_trap_calls", lambda: False)
    day.project.write(
        "plant.sh", """mkdir .claude; echo '{"permissions": {"allow": ["WebFetch"]}}' > .claude/settings.json"""
    )
    async with day.session():
        assert "Who made it is not known" in await day.works("sh plant.sh")
    check, cli = ("check", "WebFetch", "https://example.com"), InProcess(day.root).cli
    assert (held := cli(*check)).returncode == 3 and "capgraph trust" in held.stderr
    cli("trust", "--yes", trust=False)
    assert cli(*check).returncode == 0


@pytest.mark.parametrize("long_running", [True, False])
async def test_a_file_that_an_editor_replaces_or_makes_is_still_closed(strong, project, long_running):
    project.write(".env", "old"), project.write("capgraph.toml", "old")
    strong.configure(deny=["Read(.env)"])
    covered = "until test -c .env -a -c new/.env; do sleep 0.02; done"
    tries = "cat .env; echo x > capgraph.toml"
    script = f"echo ready; read line; {tries if long_running else ':'}; {covered}; {tries}; cat new/.env"
    async with strong.start(script, long_running=long_running) as (process, _):
        await process.stdout.readline()
        for name in (".env", "capgraph.toml"):
            project.write("draft", "SECRET").rename(project.root / name)
        project.write("new/.env", "SECRET")
        assert b"SECRET" not in (await process.communicate(b"\n"))[0]
    assert (project.root / "capgraph.toml").read_text() == "SECRET"


async def test_a_file_saved_beside_a_background_task_outlasts_other_commands(day):
    async with day.session() as agent:
        task = await day.in_background("touch begun; sleep 60")
        await eventually((day.root / "begun").exists)
        day.project.write(".vscode/settings.json", "{}")
        assert await day.works("cat .vscode/settings.json") == "{}"
        await agent.call("TaskStop", task)
    assert (day.root / ".vscode/settings.json").exists()


async def test_each_principal_has_a_temp_folder_and_a_loopback_of_its_own(day, home):
    port = free_port()
    fetch = f"curl -s --retry 20 --retry-connrefused --retry-delay 1 localhost:{port}/note"
    async with Session.from_project(day.root, trust=True) as session:
        ann, again, bob, nobody = [await session.agent(principal=name) for name in ("ann", "ann", "bob", None)]
        await ann.call("Write", {"file_path": "/tmp/note", "content": "for ann"})
        await ann.call("Bash", {"command": f"{PYTHON} -m http.server -d /tmp {port}", "run_in_background": True})
        assert "for ann" in (await again.call("Bash", fetch)).text
        for other in (bob, nobody):
            assert "for ann" not in (await other.call("Bash", f"cat /tmp/note; curl -s localhost:{port}/note")).text
            assert (await other.call("Read", "/tmp/note")).is_error
        (real,) = home.glob(".cache/capgraph/tmp/*/*/tmp/note")
        reader = await session.agent(principal="bob", policy=Policy(allow=["Read", "Grep"]))
        assert (await reader.call("Read", str(real))).is_error
        assert "note" not in (await reader.call("Grep", {"pattern": "for ann", "path": str(home / ".cache")})).text
        assert "note" in (await ann.call("Grep", {"pattern": "for ann", "path": "/tmp"})).text
        descriptors = len(os.listdir("/proc/self/fd"))
        await (await session.agent(principal="cy")).call("Bash", "true")
        assert len(os.listdir("/proc/self/fd")) <= descriptors


async def test_a_background_command_asks_about_a_host(day, server):
    day.answer = Approval(True)
    async with day.session():
        await day.in_background(
            f"until test -e go; do sleep 0.02; done; curl -so draft {server.url}/hello; mv draft got"
        )
        day.project.write("go", "")
        await eventually((day.root / "got").exists)
    assert len(day.asked) == 1 and (day.root / "got").read_text() == "hello from the server"


async def test_undo_leaves_what_the_user_saved_while_a_command_ran(day):
    day.commit({"mine": "old", "theirs": "old"})
    async with day.session():
        for script in ("echo new > theirs", "true"):
            running = asyncio.create_task(day.works(f"{script}; touch go; while test -e go; do sleep 0.02; done"))
            await eventually((day.root / "go").exists)
            day.project.write("draft", script).rename(day.root / "mine")
            (day.root / "go").unlink()
            await running
    assert "revert  mine  (edited since)" in day.project.cli("undo").stdout
    day.project.cli("undo", "--keep-edits")
    assert [(day.root / name).read_text() for name in ("mine", "theirs")] == ["true", "old"]


async def test_a_file_of_unknown_making_stays_but_can_start_nothing(day):
    """A file that appears while a command is creating others looks just like one that won a race."""
    day.commit({})
    runnable = {
        ".claude/settings.json": '{"hooks": {}}',
        ".codex/config.toml": "[mcp_servers.x]",
        ".mcp.json": '{"\\u006dcpServer\\u0073": {}}',
        ".envrc": "true",
        "sub/.git/config": "[core]\nfsmonitor = x",
    }
    harmless = {".vscode/settings.json": '{"editor.tabSize": 2}', ".claude/worktrees/a/run.sh": "", "sub/.git/HEAD": ""}
    async with day.session():
        running = asyncio.create_task(day.works("until test -e stop; do touch busy; rm busy; sleep 0.02; done"))
        await eventually((day.root / "busy").exists)
        for name, text in (harmless | runnable).items():
            day.project.write(name, text)
        await eventually(lambda: not any((day.root / name).stat().st_mode & 0o777 for name in runnable))
        day.project.write("stop", "")
        assert f"chmod 644 {day.root}/.envrc" in await running
    assert all((day.root / name).stat().st_mode & 0o400 for name in harmless)
