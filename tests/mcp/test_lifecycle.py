import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from capgraph.core.ports import ToolError
from capgraph.core.settings import ServerConfig
from capgraph.mcp.pool import ServerPool
from tests.support.components import REPOSITORY
from tests.support.pools import call, names, running, status
from tests.support.servers import ServerLog, config, is_alive, until


@pytest.fixture
def log(tmp_path):
    return ServerLog(tmp_path / "log")


@pytest.mark.spec("R03", "R13")
async def test_a_bad_server_costs_only_its_own_tools_and_says_why(tmp_path, log):
    secret = {"API_KEY": "hunter2hunter2"}
    bad = {
        "status 2; it printed: bad key ***": config("exits", exit=2, stderr="bad key hunter2hunter2", env=secret),
        "did not answer within 0.3 s": config("hangs", mute=True, connect_timeout=0.3),
        "no-such-program was not found": ServerConfig(name="absent", command=("no-such-program",)),
        "Permission denied": ServerConfig(name="folder", command=(str(tmp_path),)),
        "not a folder": config("lost", cwd=str(tmp_path / "nowhere")),
        "null byte": ServerConfig(name="odd", command=("a\0b",)),
        "has no command": ServerConfig(name="blank"),
        "there is none": config("confined", sandbox=True, log=log),
        "not trusted": config("held", held="untrusted", held_reason="not trusted", held_remedy="trust it", log=log),
    }
    async with running(config("good"), config("empty", []), *bad.values()) as pool:
        assert names(pool) == ["mcp__good__echo"]
        assert status(pool, "empty").detail == "offers no tools"
        for detail, server in bad.items():
            found = status(pool, server.name)
            assert (found.state, detail in found.detail, bool(found.remedy)) == (server.held or "failed", True, True), (
                found
            )
    assert log.starts == 0


@pytest.mark.spec("R03")
async def test_a_slow_server_is_pending_and_joins_later(tmp_path):
    seen = []
    pool = ServerPool(
        [config("slow", wait_for=tmp_path / "go"), config("quick")], on_change=lambda: seen.append(names(pool))
    )
    pool.start()
    await pool.ready(["quick"])
    before = pool.catalogue
    assert (status(pool, "slow").state, pool.catalogue is before) == ("pending", True)
    (tmp_path / "go").touch()
    await pool.ready()
    assert seen == [["mcp__quick__echo"], ["mcp__slow__echo", "mcp__quick__echo"]]
    await pool.aclose()


async def test_servers_start_together_and_only_those_asked_for(tmp_path, log):
    pool = ServerPool([config(name, wait_for=tmp_path / "go", log=log) for name in "abc"])
    pool.start(["a", "b"])
    await until(lambda: log.starts == 2)
    (tmp_path / "go").touch()
    await pool.ready()
    assert (names(pool), log.starts) == (["mcp__a__echo", "mcp__b__echo"], 2)
    await pool.aclose()


async def test_the_environment_is_minimal(monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
    async with running(config("s", ["environment"], env={"GIVEN": "1"}, cwd=str(tmp_path))) as pool:
        seen = json.loads((await call(pool, "mcp__s__environment")).text)
    assert "ANTHROPIC_API_KEY" not in seen["env"]
    assert (seen["env"]["GIVEN"], seen["env"]["PATH"], seen["cwd"]) == ("1", os.environ["PATH"], str(tmp_path))


@pytest.mark.parametrize("protocol", ["legacy", "modern"])
async def test_a_server_that_dies_returns_at_once_and_the_call_is_not_repeated(protocol, log):
    async with running(config("s", ["die", "echo"], protocol=protocol, log=log, child=True)) as pool:
        before = pool.catalogue
        for _ in range(2):
            with pytest.raises(ToolError, match=r"status 3.*dying as asked.*not repeated"):
                await call(pool, "mcp__s__die")
            assert (await call(pool, "mcp__s__echo", text="back")).text == "back"
        assert pool.catalogue is before
        assert (log.calls, log.starts, len(log.alive)) == (["die", "echo"] * 2, 3, 2)


async def test_a_call_to_a_server_that_died_unnoticed_waits_for_the_next(log):
    async with running(config("s", log=log)) as pool:
        [pid] = log.alive
        os.kill(pid, signal.SIGKILL)
        while is_alive(pid):  # without a turn of the event loop
            pass
        assert (await call(pool, "mcp__s__echo", text="once")).text == "once"
        assert log.calls == ["echo"]


@pytest.mark.spec("R13")
async def test_if_it_stays_down_its_tools_leave_until_it_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr("capgraph.mcp.connection.FIRST_BACKOFF", 0.02)
    broken = tmp_path / "broken"
    async with running(config("s", ["die", "echo"], exit_if=broken)) as pool:
        broken.touch()
        with pytest.raises(ToolError):
            await call(pool, "mcp__s__die")
        assert len(names(pool)) == 2
        with pytest.raises(ToolError, match="Server s is gone"):
            await call(pool, "mcp__s__echo")
        assert (names(pool), status(pool).state) == ([], "failed")
        broken.unlink()
        await until(lambda: names(pool))
        assert (await call(pool, "mcp__s__echo", text="back")).text == "back"


async def test_a_crash_loop_backs_off(log, monkeypatch):
    monkeypatch.setattr("capgraph.mcp.connection.FIRST_BACKOFF", 300)
    async with running(config("s", log=log)) as pool:
        os.kill(log.alive[0], signal.SIGKILL)
        await until(lambda: log.starts == 2)
        await pool.ready()
        os.kill(log.alive[0], signal.SIGKILL)
        await until(lambda: status(pool).state == "failed")
        assert "killed by signal 9" in status(pool).detail
        assert log.starts == 2


async def test_pools_open_and_close_in_any_order_from_any_task(log):
    x, y = ServerPool([config("x", log=log)]), ServerPool([config("y", log=log)])
    await asyncio.create_task(x.ready(["x"]))
    await asyncio.create_task(y.ready(["y"]))
    await x.aclose()
    assert (await call(y, "mcp__y__echo", text="still")).text == "still"
    await asyncio.gather(y.aclose(), y.aclose())
    assert not log.alive
    with pytest.raises(ToolError, match="is gone"):
        await call(y, "mcp__y__echo")


@pytest.mark.spec("R32")
async def test_a_stubborn_server_is_reaped_even_if_closing_is_cancelled(log):
    pool = ServerPool([config("s", stubborn=True, child=True, log=log)])
    await pool.ready(["s"])
    closing = asyncio.create_task(pool.aclose())
    await until(lambda: log.events("eof"))
    closing.cancel()
    await until(lambda: not log.alive)
    await pool.aclose()


@pytest.mark.spec("R32")
async def test_pools_in_turn_leak_nothing(log):
    me = psutil.Process()
    descriptors, children = me.num_fds(), set(me.children())
    for turn in range(int(os.environ.get("FUZZ_ROUNDS", 20))):
        pool = ServerPool([config("s", child=True, log=log, protocol=("legacy", "modern")[turn % 2])])
        pool.start()
        if turn % 3:
            await pool.ready()
        else:  # close it at some point of its start
            await asyncio.sleep(turn % 20 / 1000)
        await pool.aclose()
        assert asyncio.all_tasks() == {asyncio.current_task()}
    assert not log.alive
    assert me.num_fds() <= descriptors
    assert set(me.children()) <= children


HOST = """
import asyncio, sys
from capgraph.mcp.pool import ServerPool
from tests.support.servers import config

async def main():
    pool = ServerPool([config("s", stubborn=True, child=True, log=sys.argv[1])])
    await pool.ready(["s"])
    print("mcp" in sys.modules, flush=True)
    input()

asyncio.run(main())
"""


@pytest.mark.parametrize("ending", ["terminate", "kill", "forgets to close"])
async def test_no_server_outlives_its_host_and_stdio_never_imports_the_sdk(ending, log):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOST, log], cwd=REPOSITORY, text=True, **pipes) as host:
        assert host.stdout.readline() == "False\n"
        assert len(log.alive) == 2
        getattr(host, ending, lambda: None)()
        assert host.communicate("\n")[1] == ""
    await until(lambda: not log.alive)


async def test_a_refused_handshake_is_reported_though_the_newer_greeting_is_ignored(monkeypatch):
    monkeypatch.setattr("capgraph.mcp.client.PROBE_SECONDS", 0)
    monkeypatch.setattr("capgraph.mcp.client.LAST_PROBE_SECONDS", 0)
    async with running(config("s", protocol="silent", unwelcoming="no API key")) as pool:
        assert "no API key" in status(pool).detail
