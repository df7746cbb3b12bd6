"""HTTP as real servers speak it: TLS, proxies, interim answers, compression, and every way to end a body."""

import asyncio
import gzip
import re
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from capgraph import Session, events
from tests.providers.talking import delta, last_event, stream

BODY = stream(delta(content="Hi."), delta("stop")).body
OK = b"HTTP/1.1 200 OK\r\n"
FRAMED = OK + b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)


@asynccontextmanager
async def serving(answer, *, hang_up=False, tls=None, host="127.0.0.1"):
    """Gives the port, and for each connection the heads of its requests and an event that is set when it closes."""
    connections = []

    async def serve(reader, writer):
        connections.append((heads := [], closed := asyncio.Event()))
        with suppress(asyncio.IncompleteReadError, OSError):
            while not (heads and hang_up):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", heads[-1])[1]))
                writer.write(answer)
        writer.close()
        closed.set()

    async with await asyncio.start_server(serve, host, 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1], connections


def ask(agent, port, prompt="Go."):
    return agent.run(prompt, model="any", provider="openai-chat", base_url=f"http://127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("answer", "hang_up", "connections"),
    [
        (FRAMED, False, 1),
        (FRAMED, True, 2),
        (FRAMED + b"\r\n", False, 1),
        (FRAMED + b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n", False, 2),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + FRAMED, False, 1),
        (b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n" + FRAMED, False, 1),
        (b"HTTP/1.0 200 OK\r\n\r\n" + BODY, True, 2),
        (OK + b"content-encoding: gzip\r\nconnection: close\r\n\r\n" + gzip.compress(BODY), True, 2),
        (OK + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nx-trailer: 1\r\n\r\n" % (len(BODY), BODY), False, 1),
    ],
)
async def test_a_connection_is_reused_when_it_can_be(project, answer, hang_up, connections):
    async with serving(answer, hang_up=hang_up) as (port, seen), Session.from_project(project) as session:
        agent = await session.agent()
        told = [event for _ in range(2) async for event in ask(agent, port)]
    assert [event.text for event in told if isinstance(event, events.AgentFinished)] == ["Hi.", "Hi."]
    assert (len(seen), [event for event in told if isinstance(event, events.Retrying)]) == (connections, [])


@pytest.mark.parametrize(
    ("answer", "cause"), [(b"", "hung up"), (b"SSH-2.0-OpenSSH\r\n", "not HTTP"), (FRAMED[:70], "hung up")]
)
async def test_a_broken_answer_is_an_error(project, answer, cause):
    async with serving(answer, hang_up=True) as (port, _), Session.from_project(project) as session:
        end = [event async for event in ask(await session.agent(), port)][-1]
    assert (end.outcome, cause in end.text) == ("error", True)


async def test_a_server_that_falls_silent_is_given_up_on(project, monkeypatch):
    monkeypatch.setattr("capgraph.providers.connection.SILENCE_SECONDS", 0.01)
    async with serving(OK) as (port, _), Session.from_project(project) as session:
        assert "nothing came" in [event async for event in ask(await session.agent(), port)][-1].text


async def test_cancelling_hangs_up_so_that_the_provider_stops(project):
    answer = OK + b"\r\n" + stream(delta(content="Hi")).body
    async with serving(answer) as (port, seen), Session.from_project(project) as session:
        steps = ask(await session.agent(), port)
        while not isinstance(await anext(steps), events.TextDelta):
            pass
        await steps.aclose()
        await asyncio.wait_for(seen[0][1].wait(), 10)


async def test_an_ipv6_address_is_reached(project):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with serving(FRAMED, host="::1") as (port, seen):
        end = await last_event(project, model="any", provider="openai-chat", base_url=f"http://[::1]:{port}")
    assert (end.text, b"[::1]:%d" % port in seen[0][0][0]) == ("Hi.", True)


async def test_a_kept_connection_that_the_server_has_dropped_is_replaced(project):
    async def serve(reader, writer):
        await reader.readuntil(b"POST")
        writer.write(FRAMED)
        await reader.readuntil(b"POST")
        writer.transport.abort()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Session.from_project(project) as session:
        agent, port = await session.agent(), server.sockets[0].getsockname()[1]
        assert [[event async for event in ask(agent, port)][-1].text for _ in range(2)] == ["Hi.", "Hi."]


async def test_a_refusal_is_read_while_the_server_takes_no_more_of_a_large_request(project):
    writers = []

    def refuse(reader, writer):
        writers.append(writer)
        writer.write(b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\n\r\n")

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server, Session.from_project(project) as session:
        steps = ask(await session.agent(), server.sockets[0].getsockname()[1], "x" * 8_000_000)
        end = [event async for event in steps][-1]
        writers[0].close()
    assert "401" in end.text


async def run(project, url):
    """In a process of its own, since a process loads its trusted certificates once."""
    command = ["-m", "capgraph", "run", "Go.", "--provider", "openai-chat", "--model", "any", "--base-url", url]
    return await asyncio.to_thread(
        subprocess.run, [sys.executable, *command], cwd=project, capture_output=True, text=True
    )


async def test_tls_checks_the_certificate_and_its_name(project, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    files = ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with serving(FRAMED, tls=tls) as (port, seen):
        untrusted = await run(project, f"https://localhost:{port}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        trusted, misnamed = await asyncio.gather(
            *(run(project, f"https://{host}:{port}") for host in ("localhost", "127.0.0.1"))
        )
    assert ["CERTIFICATE_VERIFY_FAILED" in each.stderr for each in (untrusted, misnamed)] == [True, True]
    assert (trusted.stdout, len(seen)) == ("Hi.\n", 1)


async def test_a_proxy_is_used_for_any_host_but_loopback(project, monkeypatch):
    async with serving(FRAMED) as (port, seen), Session.from_project(project) as session:
        for name, value in {"http_proxy": f"127.0.0.1:{port}", "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        agent = await session.agent()
        steps = agent.run("Go.", model="any", provider="openai-chat", base_url="http://model.invalid")
        assert [event async for event in steps][-1].text == "Hi."
        assert [event async for event in ask(agent, port)][-1].text == "Hi."
    assert [heads[0].split()[1] for heads, _ in seen] == [
        b"http://model.invalid/chat/completions",
        b"/chat/completions",
    ]
