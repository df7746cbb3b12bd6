import json
import os
import shlex
import subprocess
import sys

import pytest

from capgraph.core.messages import Image
from capgraph.core.settings import ServerConfig
from tests.support.components import REPOSITORY, need
from tests.support.pools import call, context, running

SCENARIOS = os.environ.get("CONFORMANCE_SCENARIOS", "elicitation-sep1034-client-defaults auth/scope-step-up")


def off_the_network(*argv):
    """These programs listen on every interface, so they get a network with nothing but loopback."""
    isolated = [need("bwrap"), "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent", *argv]
    done = subprocess.run(isolated, cwd=REPOSITORY, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


async def test_five_real_servers(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "note.txt").write_text("hello")
    arguments = {
        "git": ["-r", str(tmp_path)],
        "time": [],
        "everything": ["stdio"],
        "filesystem": [str(tmp_path)],
        "memory": [],
    }
    env = {"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}
    configs = [
        ServerConfig(name=name, command=(need(f"mcp-server-{name}"), *rest), env=env, connect_timeout=90)
        for name, rest in arguments.items()
    ]
    reports = []

    async def refuse(params):
        return {"action": "cancel"}

    async with running(*configs) as pool:
        assert [server.detail for server in pool.catalogue.servers] == [None] * 5
        assert not [tool.name for tool in pool.catalogue.tools if tool.set_aside]
        assert "note.txt" in (await call(pool, "mcp__git__git_status", repo_path=str(tmp_path))).text
        assert json.loads((await call(pool, "mcp__time__get_current_time", timezone="UTC")).text)["timezone"] == "UTC"
        assert (await call(pool, "mcp__filesystem__read_text_file", path=str(tmp_path / "note.txt"))).text == "hello"
        await call(
            pool, "mcp__memory__create_entities", entities=[{"name": "Ada", "entityType": "p", "observations": []}]
        )
        assert (await call(pool, "mcp__memory__read_graph")).structured["entities"][0]["name"] == "Ada"
        assert Image in map(type, (await call(pool, "mcp__everything__get-tiny-image")).content)
        watching = context(progress=lambda *report: reports.append(report))
        await call(pool, "mcp__everything__trigger-long-running-operation", watching, duration=0.02, steps=2)
        assert reports[0][1:] == (1, 2)
        assert "cancel" in (await call(pool, "mcp__everything__trigger-elicitation-request", context(refuse))).text


EVERYTHING = """
import asyncio, os, socket
from capgraph.core.settings import ServerConfig
from capgraph.system.processes import spawn
from tests.support.pools import call, running
from tests.support.servers import until

def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

async def use(mode, transport, port, path):
    async with spawn(["mcp-server-everything", mode], cwd=None, env={**os.environ, "PORT": str(port)}):
        await until(lambda: listening(port))
        async with running(ServerConfig(name="e", transport=transport, url=f"http://127.0.0.1:{port}/{path}")) as pool:
            print((await call(pool, "mcp__e__echo", message=transport)).text)

asyncio.run(use("streamableHttp", "http", 3001, "mcp"))
asyncio.run(use("sse", "sse", 3002, "sse"))
"""


def test_the_everything_server_over_http_and_sse():
    need("mcp-server-everything")
    done = off_the_network(sys.executable, "-c", EVERYTHING)
    assert (done.stdout, done.stderr) == ("Echo: http\nEcho: sse\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_conformance(scenario):
    client = shlex.join([sys.executable, "-m", "tests.support.conformance_client"])
    done = off_the_network(need("conformance"), "client", "--command", client, "--scenario", scenario)
    assert ", 0 failed, 0 warnings" in done.stdout + done.stderr
