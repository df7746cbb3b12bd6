import asyncio
import os
import shutil
from contextlib import suppress

import psutil
import pytest

from tests.support.bench import TOOLS
from tests.support.components import need

FAMILY = "sleep 300 & a=$!; (trap '' TERM; exec setsid sleep 300) & echo $$ $a $!"


def alive(pids):
    found = []
    for pid in pids.split():
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE)
    return found


async def test_output_keeps_its_order_and_the_status_leads(bench):
    assert await bench.error("Bash", command="echo 1; echo 2 >&2; echo 3; exit 7") == "[Exit code 7]\n1\n2\n3"
    assert await bench.text("Bash", command="cat") == "(no output)"
    assert await bench.text("Bash", command=r"printf '\xff世'; echo $# $LINENO # it's") == "\ufffd世0 1"
    assert await bench.error("Bash", command="kill -9 $$") == "[Killed by signal 9]"
    assert "syntax error" in await bench.error("Bash", command="if (")
    assert "NUL" in await bench.error("Bash", command="a\0")
    assert "too long" in await bench.error("Bash", command="#" * 3_000_000)


async def test_only_the_working_directory_carries_over(bench, project):
    folder = project.write("a b\n/file", "here").parent
    await bench.error("Bash", command="export KEPT=1; ls() { :; }; exec 3>&- 9>&-; cd a*; exit 1")
    assert bench.cwd == str(folder)
    assert await bench.text("Bash", command="ls; echo ${KEPT-gone}") == "file\ngone"
    assert "here" in await bench.text("Read", file_path="file")
    shutil.rmtree(folder)
    assert "Not run" in await bench.error("Bash", command="touch stray")
    assert bench.cwd == str(project.root) and not os.listdir(project)


async def test_children_killed_at_birth_do_not_report_a_folder(bench, project):
    project.write("sub/file")
    await bench.text("Bash", command="set -e; for i in {1..40}; do sleep 1 & kill $!; done; cd sub")
    assert bench.cwd == str(project.root / "sub")


async def test_the_environment_cannot_change_what_a_command_means(bench, project, home, monkeypatch):
    for name in (".bashrc", ".bash_profile", "env.sh"):
        (home / name).write_text("echo startup")
    (home / "sub").mkdir()
    project.write("sub/file")
    traps = {"BASH_ENV": f"{home}/env.sh", "BASH_FUNC_ls%%": "() { echo hijacked; }", "SHELLOPTS": "xtrace"}
    for name, value in (traps | {"CDPATH": str(home), "BASHOPTS": "nullglob", "ORDINARY": "kept"}).items():
        monkeypatch.setenv(name, value)
    assert await bench.text("Bash", command="cd sub; ls; echo *.none $ORDINARY") == "file\n*.none kept"


async def test_a_timeout_kills_the_tree_and_keeps_the_output(bench):
    note, pids = (await bench.error("Bash", command=f"{FAMILY}; wait", timeout=700)).split("\n")[:2]
    assert "Timed out after 0.7 s" in note and len(pids.split()) == 3 and not alive(pids)


async def test_what_a_command_leaves_behind_neither_holds_it_up_nor_survives(bench):
    assert not alive(await bench.text("Bash", command=FAMILY))


@pytest.mark.spec("R46")
async def test_progress_arrives_while_it_runs_and_cancelling_kills_the_tree(bench):
    call = asyncio.create_task(bench.call("Bash", command=f"{FAMILY}; wait"))
    pids = await bench.reports.get()
    assert len(alive(pids)) == 3
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert not alive(pids)


async def test_a_flood_keeps_its_start_and_its_end(bench):
    text = await bench.text("Bash", command="echo start; yes | head -c 100000000; echo end")
    assert text.startswith("start\n") and text.endswith("\nend") and "bytes of output left out" in text
    assert 8_388_608 < len(text) < 9_437_284


async def test_a_background_command_streams_and_moves_nobody(bench, project):
    os.mkfifo(project.root / "gate")
    started = await bench.text("Bash", command="echo ready; cat gate; cd ..", run_in_background=True)
    assert "task1" in started and await bench.reports.get() == "ready\n"
    await bench.text("Bash", command="echo done > gate")
    assert (await bench.tasks[0]).text == "ready\ndone" and bench.cwd == str(project.root)


async def test_no_descriptor_leaks(bench):
    await bench.text("Bash", command="true")
    before = psutil.Process().num_fds()
    await bench.text("Bash", command="true")
    assert psutil.Process().num_fds() == before


@pytest.mark.spec("R46")
@pytest.mark.parametrize(
    ("command", "concurrent"),
    [("ls | wc -l", True), ("cat a", True), ("ls > a", False), ("make", False), ("cd src", False), ("$X", False)],
)
def test_concurrency_depends_on_the_command(bench, command, concurrent):
    assert TOOLS["Bash"].is_concurrent({"command": command}, bench.describe("Bash", command=command)) == concurrent


async def test_powershell(bench, project):
    need("pwsh")
    project.write("sub/file")
    assert await bench.text("PowerShell", command='cd sub; Write-Output "世 `"界`"" # note') == '世 "界"'
    assert bench.cwd == str(project.root / "sub")
    assert await bench.error("PowerShell", command="sh -c 'exit 7'") == "[Exit code 7]"
    assert "absent" in await bench.error("PowerShell", command="Get-Item absent")
