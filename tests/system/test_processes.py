import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from capgraph.system.processes import spawn
from tests.support.servers import is_alive, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses setsid(1)")

DESCENDANTS = {
    "background job": "sleep 300 & echo $!; wait",
    "orphan": "(sleep 300 & echo $!)",
    "orphan in its own session": "(setsid sh -c 'echo $$; exec sleep 300' &)",
    "orphan with no environment": "(env -i sh -c 'echo $$; exec sleep 300' &)",
    "own session and no environment": "setsid env -i sh -c 'echo $$; exec sleep 300' & wait",
    "deaf to SIGTERM": "trap '' TERM; sleep 300 & echo $!; wait",
    "deaf, and orphaned by SIGTERM": "setsid env -i sh -c 'trap \"\" TERM; echo $$; exec sleep 300' & wait",
}


def shell(script, **options):
    return spawn(["sh", "-c", script], cwd=None, env=os.environ, **{"grace": 0.05, **options})


@pytest.mark.parametrize("kind", DESCENDANTS)
async def test_leaving_ends_every_descendant(kind):
    async with shell(DESCENDANTS[kind]) as process:
        descendant = int(await process.stdout.readline())
        assert is_alive(descendant)
    assert not is_alive(descendant)
    assert process.returncode is not None


async def test_a_daemon_is_caught_while_it_is_still_starting():
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 20))):
        async with shell("setsid sh -c 'exec env env env sleep 300' & echo $!") as process:
            daemon = int(await process.stdout.readline())
            await process.wait()
        await until(lambda daemon=daemon: not is_alive(daemon), seconds=5)


async def test_another_tree_is_left_alone():
    async with shell("sleep 300") as bystander:
        async with shell("sleep 300"):
            pass
        assert is_alive(bystander.pid)


async def test_a_process_may_tidy_up_on_sigterm(tmp_path):
    async with shell(f"trap ': > {tmp_path}/tidy; exit' TERM; echo; while :; do sleep 0.01; done", grace=30) as process:
        await process.stdout.readline()
    assert (tmp_path / "tidy").exists()


async def test_waiting_ignores_a_grandchild_that_holds_the_pipes():
    async with shell("sleep 300 & exit 7") as process:
        assert await process.wait() == 7


async def test_cancelling_twice_still_kills():
    pids = asyncio.Queue()

    async def work():
        async with shell(DESCENDANTS["deaf to SIGTERM"], grace=300) as process:
            pids.put_nowait(int(await process.stdout.readline()))
            await process.wait()

    task = asyncio.create_task(work())
    descendant = await pids.get()
    while task.cancel():
        await asyncio.sleep(0.01)
    await until(lambda: not is_alive(descendant))


async def test_nothing_is_left_whenever_it_is_cancelled_or_if_it_cannot_start():
    me = psutil.Process()
    before = me.num_fds(), set(me.children())

    async def work():
        async with shell("sleep 300", stdin=subprocess.PIPE) as process:
            process.stdin.write(b"x" * 1_000_000)
            await process.wait()

    for turns in range(10):
        task = asyncio.create_task(work())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    with pytest.raises(FileNotFoundError):
        async with spawn(["no-such-program"], cwd=None, env={}):
            pass
    await until(lambda: me.num_fds() <= before[0] and set(me.children()) <= before[1])


HOST = """
import asyncio, os, signal, sys
from capgraph.system.processes import spawn

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup the host would inherit an ignored SIGHUP, and live on

async def main():
    async with spawn(["sh", "-c", sys.argv[1] + "; sleep 300"], cwd=None, env=os.environ) as process:
        print(process.pid, int(await process.stdout.readline()), flush=True)
        await process.wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGHUP])
async def test_nothing_outlives_the_host(number):
    script = "trap '' TERM; " + DESCENDANTS["orphan in its own session"]
    with subprocess.Popen([sys.executable, "-c", HOST, script], stdout=subprocess.PIPE, process_group=0) as host:
        pids = [*map(int, host.stdout.readline().split()), *(p.pid for p in psutil.Process(host.pid).children())]
        assert len(set(pids)) == 3  # the command, its orphan and the watchdog
        os.killpg(host.pid, number)
    await until(lambda: not any(map(is_alive, pids)))
