"""Two replicas and a real Redis."""

import asyncio
import json
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest

from tests.support.components import need
from tests.support.gateway import ASKABLE, LEGACY, MODERN, Posting, over_http, text_of
from tests.support.servers import ServerLog, entry, until

TOKEN = "a-token-of-some-length"
SETTINGS = """
[permissions]
allow = ["mcp__wiki__echo", "mcp__wiki__elicit", "mcp__wiki__hang"]
[gateway]
redis_env = "GATEWAY_REDIS"
[gateway.tokens.team]
agent = "main"
env = "GATEWAY_TOKEN"
"""


class Redis:
    def __init__(self, folder):
        self.socket, self._program = Path(folder, "socket"), need("redis-server")

    async def start(self):
        command = [self._program, "--port", "0", "--unixsocket", self.socket, "--save", ""]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self.socket.parent)
        await until(self.socket.exists)

    def stop(self):
        self._process.terminate()
        self._process.wait()


@pytest.fixture
def redis(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # the path of a socket must be short
        redis = Redis(folder)
        monkeypatch.setenv("GATEWAY_REDIS", f"unix://{redis.socket}")
        yield redis


@pytest.fixture
def log(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", TOKEN)
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "publish", "elicit", "hang"], log=log)}})
    project.write("capgraph.toml", SETTINGS)
    return log


@asynccontextmanager
async def replicas(project, redis):
    await redis.start()
    try:
        async with over_http(project) as first, over_http(project) as second:
            yield first, second
    finally:
        redis.stop()


def balanced(*served, version=MODERN):
    return Posting(*(each.url for each in served), version=version, token=TOKEN, capabilities=ASKABLE)


async def test_every_request_may_go_to_the_other_replica(project, redis, log):
    named = {"action": "accept", "content": {"name": "Ada", "allow": True, "remember": True}}
    async with replicas(project, redis) as pair:
        async with balanced(*pair, version=LEGACY) as client:
            client.answer = named
            await client.call("ToolSearch", query="wiki")
            assert text_of(await client.call("wiki__echo", text="hi")) == "hi"
            assert await client.tools() == await client.tools()
            assert json.loads(text_of(await client.call("wiki__elicit"))) == named
            assert [(await client.call("wiki__publish"))["isError"] for _ in range(3)] == [False] * 3
            assert [message["method"] for message in client.heard].count("elicitation/create") == 2

            hanging = asyncio.create_task(client.post(id="slow", method="tools/call", params={"name": "wiki__hang"}))
            await until(lambda: "hang" in log.calls)
            await client.post(method="notifications/cancelled", params={"requestId": "slow"})
            await hanging
            await until(lambda: log.events("cancelled"))

        async with balanced(*pair) as client:
            assert "not loaded" in text_of(await client.call("CallTool", name="wiki__echo"))
            await client.call("ToolSearch", query="wiki")
            assert text_of(await client.call("CallTool", name="wiki__echo", arguments={"text": "hi"})) == "hi"

            asked = await client.call("wiki__elicit")
            assert json.loads(text_of((await client.repeat(asked, "wiki__elicit", named))["result"])) == named

            asked = await client.call("wiki__publish")
            assert not (await client.repeat(asked, "wiki__publish", named))["result"]["isError"]
            assert "error" in await client.repeat(asked, "wiki__publish")
            assert [(await client.call("wiki__publish"))["isError"] for _ in range(2)] == [False] * 2
    assert (log.calls.count("elicit"), log.calls.count("publish")) == (2, 6)
    assert len({event["pid"] for event in log.events("call")}) == 2


async def test_a_replica_is_killed_under_load(project, redis, log):
    answered, lost = [], []

    async def work(client, worker):
        for number in range(20):
            text = f"{worker}.{number}"
            try:
                assert text_of(await client.call("wiki__echo", text=text)) == text
                answered.append(text)
            except httpx2.TransportError:
                lost.append(text)

    async with (
        replicas(project, redis) as (first, second),
        balanced(first, second, version=LEGACY) as client,
        balanced(first) as asker,
        balanced(second) as answerer,
    ):
        for each in (client, asker):
            await each.call("ToolSearch", query="wiki")
        asked = await asker.call("wiki__publish")
        load = asyncio.gather(*(work(client, worker) for worker in range(8)))
        await until(lambda: len(answered) > 20)
        first.process.kill()
        before = len(answered)
        await load
        assert lost and len(answered) > before and len(answered) >= 80
        assert not (await answerer.repeat(asked, "wiki__publish"))["result"]["isError"]
        await until(lambda: len(log.alive) == 1)
    ran = [event["arguments"]["text"] for event in log.events("call") if event["tool"] == "echo"]
    assert len(ran) == len(set(ran)) and set(answered) <= set(ran)


async def test_nothing_runs_while_redis_is_down(project, redis, log):
    async with (
        replicas(project, redis) as pair,
        balanced(*pair, version=LEGACY) as old,
        balanced(*pair) as new,
    ):
        for client in (old, new):
            await client.call("ToolSearch", query="wiki")
        asked = await new.call("wiki__publish")
        redis.stop()
        replies = [await client.request("tools/call", name="wiki__echo") for client in (old, old, new, new)]
        replies.append(await new.repeat(asked, "wiki__publish"))
        assert all("reach the store's Redis" in reply["error"]["message"] for reply in replies)
        health = pair[0].url.replace("/mcp", "/health")
        assert (await new.http.get(health)).status_code == 503

        await redis.start()  # with nothing in it
        assert (await new.http.get(health)).status_code == 200
        assert "no such session" in (await old.request("tools/list"))["error"]["message"]
        assert "error" in await new.repeat(asked, "wiki__publish") and not log.calls
        await new.call("ToolSearch", query="wiki")
        asked = await new.call("wiki__elicit")
        assert not (await new.repeat(asked, "wiki__elicit"))["result"]["isError"]


def test_it_does_not_start_without_redis(project, redis, log):
    done = project.cli("serve", "--http", "0")
    assert done.returncode == 2 and "reach the store's Redis" in done.stderr and not log.starts


@pytest.mark.parametrize(
    ("module", "extra", "options"), [("redis", "redis", []), ("opentelemetry", "otel", ["--otel"])]
)
def test_a_missing_extra_is_named(project, log, monkeypatch, module, extra, options):
    monkeypatch.setenv("GATEWAY_REDIS", f"unix://{project.root}/socket")
    script = f"import sys; sys.modules[{module!r}] = None; from capgraph.cli.main import main; main()"
    command = [sys.executable, "-c", script, *project.command("serve", "--http", "0", *options)[3:]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and f"needs the {extra} extra" in done.stderr
