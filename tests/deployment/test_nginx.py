"""Two replicas on one Redis, behind nginx as docs/gateway.md sets it up."""

import asyncio
import re
import socket
import subprocess
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.components import REPOSITORY, need
from tests.support.gateway import ASKABLE, LEGACY, MODERN, Posting, events, over_http, text_of
from tests.support.redis import running_redis
from tests.support.servers import ServerLog, entry, until

pytestmark = pytest.mark.deployment

TEMPORARY = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))


@contextmanager
def nginx(folder, port, replicas):
    documented = re.search(r"```nginx\n(.*?)```", (REPOSITORY / "docs/gateway.md").read_text(), re.DOTALL)[1]
    addresses = (httpx2.URL(each.url).netloc.decode() for each in replicas)
    site = re.sub(r"10\.0\.0\.\d:8700", lambda _: next(addresses), documented)
    site = re.sub(r"listen 443 ssl;.*", f"listen 127.0.0.1:{port};", site)
    head = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{head} http {{ access_log off; {TEMPORARY}\n{site} }}")
    with subprocess.Popen([need("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            yield
        finally:
            process.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_one_replica_is_killed_under_load(project, issuer, tmp_path):
    log, answered, lost = ServerLog(tmp_path / "log"), [], []
    project.write(
        ".mcp.json", {"mcpServers": {"wiki": entry(["echo", "publish", "touch"], resources=["docs://a"], log=log)}}
    )
    project.permissions(allow=["mcp__wiki__echo", "mcp__wiki__touch", "Resource(wiki:*)"])

    async def work(client, worker):
        for number in range(60):
            params = {"name": "wiki__echo", "arguments": {"text": (text := f"{worker}.{number}")}}
            response = await client.post(id=text, method="tools/call", params=params)
            (answered if response.is_success and text_of(response.json()["result"]) == text else lost).append(text)

    with running_redis() as redis:
        project.write("capgraph.toml", issuer.settings() + f'[store]\nurl = "{redis.url}"\n')
        async with (
            over_http(project, "--tool-search", "off") as first,
            over_http(project, "--tool-search", "off") as second,
        ):
            with nginx(tmp_path, issuer.port, (first, second)):
                await until(lambda: listens(issuer.port))
                url, ada = issuer.resource, issuer.token("ada")
                async with (
                    Posting(url, token=ada, version=LEGACY) as old,
                    Posting(url, token=ada, version=MODERN) as new,
                    Posting(first.url, token=ada, capabilities=ASKABLE, name="askable") as askable,
                    Posting(url, token=issuer.token("cy")) as lead,
                ):
                    # A subscription that one replica takes reaches the session's stream on the other.
                    stream = events(
                        await old.http.send(old.http.build_request("GET", second.url, headers=old.headers), stream=True)
                    )
                    subscribe = {
                        "jsonrpc": "2.0",
                        "id": "s",
                        "method": "resources/subscribe",
                        "params": {"uri": "docs://a"},
                    }
                    assert "result" in (await old.http.post(first.url, json=subscribe, headers=old.headers)).json()
                    update = asyncio.ensure_future(anext(stream))
                    while not update.done():
                        await new.call("wiki__touch", uri="docs://a")
                    assert update.result()["params"] == {"uri": "docs://a"}

                    asked = await askable.call("wiki__publish", page="asked")
                    assert (await old.call("wiki__publish", page="waiting"))["isError"]
                    load = asyncio.gather(*(work(client, worker) for worker, client in enumerate([old, new] * 8)))
                    await until(lambda: len(answered) > 200)
                    first.process.kill()
                    await load

                    approvals = url.replace("/mcp", "/approvals")
                    waiting = (await lead.http.get(f"{approvals}/pending", headers=lead.headers)).json()["approvals"]
                    assert [each["input"]["page"] for each in waiting] == ["asked", "waiting"]
                    await lead.http.post(f"{approvals}/{waiting[1]['id']}/allow", json={}, headers=lead.headers)
                    retries = await asyncio.gather(*(old.call("wiki__publish", page="waiting") for _ in range(4)))
                    assert sorted(retry["isError"] for retry in retries) == [False, True, True, True]
                    askable.urls = new.urls
                    assert not (await askable.repeat(asked, "wiki__publish", page="asked"))["result"]["isError"]

    ran = [event["arguments"]["text"] for event in log.events("call") if event["tool"] == "echo"]
    assert len(ran) == len(set(ran)) and set(answered) <= set(ran)
    assert len(lost) <= 16, "only what the dead replica had begun may be lost"
    assert len({event["pid"] for event in log.events("call") if event["tool"] == "echo"}) == 2
