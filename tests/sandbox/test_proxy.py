"""The proxy, with the test as the command. A table resolves names, and only the test's own ports are dialled."""

import asyncio
import json
import os
import random
import socket
from base64 import b64encode
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from capgraph.core.actions import Connects
from capgraph.core.rules import Decision
from capgraph.system.addresses import classify, literal
from capgraph.system.folders import project_folder

pytestmark = pytest.mark.spec("R48")


@pytest.fixture
def proxy(mac, server, monkeypatch):
    """Starts a command's proxy. Under Seatbelt it listens on the machine's own loopback, where a test can reach it."""
    ports, connect = {server.port}, socket.socket.connect

    def connect_only_to_ours(self, address):
        if address[0] != "127.0.0.1" or address[1] not in ports:
            raise ConnectionRefusedError
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_only_to_ours)

    @asynccontextmanager
    async def start(address="127.0.0.1", answer=None, **settings):
        looked_up, asked = [], []

        def resolve(host, port, *_, **__):
            looked_up.append(host)
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))]

        async def authorise(action):
            asked.append(action)
            return Decision(answer)

        async def exchange(data, password=None):
            login = b"\r\nProxy-Authorization: Basic " + b64encode(f"capgraph:{password or url.password}".encode())
            reader, writer = await asyncio.open_connection(url.hostname, url.port)
            writer.write(data.replace(b"\r\n", login + b"\r\n", 1)), writer.write_eof()
            try:
                return await reader.read()
            except ConnectionError:
                return b""
            finally:
                writer.close()

        async def admits(host):
            """502 says that the proxy tried to connect."""
            reply = await exchange(f"CONNECT {host}:443 HTTP/1.0\r\n\r\n".encode())
            return {b"502": True, b"403": False}[reply.split()[1]]

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        sandbox = mac.configure(**settings).sandbox
        async with sandbox.confine(["true"], cwd=str(mac.root), env={}, authorise=answer and authorise) as confined:
            ports.add((url := urlsplit(confined.env["HTTP_PROXY"])).port)
            yield SimpleNamespace(exchange=exchange, admits=admits, looked_up=looked_up, asked=asked)

    return start


@pytest.mark.parametrize(
    ("kind", "addresses"),
    [
        ("public", "93.184.216.34 2606:4700::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822"),
        (
            "private",
            "127.0.0.1 ::1 10.1.2.3 172.16.0.1 192.168.0.1 100.64.0.1 fc00::1 fec0::1 ::ffff:10.0.0.1 2002:a00:1::",
        ),
        (
            "special",
            "169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fe80::1 0.0.0.0 :: 224.0.0.1 fd00:ec2::254",
        ),
    ],
)
def test_addresses_are_classified(kind, addresses):
    assert {classify(ip_address(address)) for address in addresses.split()} == {kind}


def test_every_spelling_of_an_address_is_one():
    assert {str(literal(host)) for host in ("127.1", "0x7f.1", "2130706433", "0177.0.0.1")} == {"127.0.0.1"}
    assert literal("example.test") is None


@pytest.mark.parametrize(
    ("address", "allowed", "denied", "admitted"),
    [
        ("93.184.216.34", "*.a.test", "", True),
        ("93.184.216.34", "a.test", "", False),
        ("93.184.216.34", "x.a.test:80", "", False),
        ("93.184.216.34", "*", "x.a.test", False),
        ("93.184.216.34", "x.a.test", "93.184.216.34", False),
        ("10.0.0.1", "*", "", False),
        ("10.0.0.1", "x.a.test", "", True),
        ("169.254.169.254", "x.a.test", "", False),
    ],
)
async def test_it_judges_the_name_and_the_address(proxy, address, allowed, denied, admitted):
    async with proxy(address, allowed_domains=(allowed,), denied_domains=tuple(denied.split())) as running:
        assert await running.admits("X.a.Test.") == admitted


async def test_a_name_is_not_looked_up_until_it_is_allowed(proxy):
    async with proxy(answer="deny", allowed_domains=("a.test",)) as running:
        assert not await running.admits("data.b.test") and not await running.admits("data.b.test")
    assert (running.looked_up, running.asked) == ([], [Connects("data.b.test", 443)])


async def test_approving_a_name_does_not_approve_a_private_address(proxy):
    async with proxy(answer="allow", allowed_domains=("a.test",)) as running:
        await running.admits("b.test")
    assert running.asked == [Connects("b.test", 443), Connects("b.test", 443, private=True)]


async def test_a_strict_list_asks_nobody_and_an_ask_rule_always_asks(proxy):
    rules = {"ask": ["WebFetch(domain:a.test)"], "allowed_domains": ("a.test",)}
    async with proxy(answer="deny", strict_allowlist=True, **rules) as running:
        assert not await running.admits("b.test") and not await running.admits("a.test")
    assert running.asked == [Connects("a.test", 443)]


async def test_it_connects_to_the_address_that_it_checked(proxy, server):
    async with proxy(allowed_domains=("a.test",)) as running:
        first = f"GET http://a.test:{server.port}/hello HTTP/1.1\r\nHost: a.test\r\n\r\n"
        reply = await running.exchange((first + first.replace("a.test", "b.test")).encode())
    assert reply.endswith(b"hello from the server")
    assert running.looked_up == ["a.test"] and len(server.requests) == 1


async def test_it_needs_its_password(proxy, server):
    async with proxy(allowed_domains=("127.0.0.1",)) as running:
        assert b" 407 " in await running.exchange(f"GET {server.url}/hello HTTP/1.0\r\n\r\n".encode(), "another")
    assert not server.requests


@pytest.mark.parametrize(
    "target",
    [
        "http://a.test@b.test/",
        "http://a.test\\b/",
        "http://a.test:0/",
        "http://a.test:99999/",
        "https://a.test/",
        "/",
        "http:///",
        "http://[::1%1]/",
        "http://a..test/",
    ],
)
async def test_doubtful_targets_are_refused(proxy, target):
    async with proxy(allowed_domains=("*",)) as running:
        assert b" 400 " in await running.exchange(f"GET {target} HTTP/1.0\r\n\r\n".encode())


async def test_fuzzed_requests_reach_nothing_unchecked_and_break_nothing(proxy, server, project):
    """The one allowed name and port are the test's server, so nothing else can be dialled."""
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    server.web.handle_error = lambda *_: None
    place = f"a.test:{server.port}"
    seeds = [
        f"GET http://{place}/hello HTTP/1.1\r\nHost: {place}\r\n\r\n",
        f"POST http://{place}/ HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\nExpect: 100-continue\r\n\r\nabc",
        f"PUT http://{place}/ HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        f"CONNECT b.test:{server.port} HTTP/1.1\r\nHost: {place}\r\n\r\n",
        f"CONNECT {place} HTTP/1.1\r\nHost: x\r\n\r\nGET /hello HTTP/1.0\r\n\r\n",
    ]
    pieces = ["", *"\0\r\n @:/[]#%.\\\xff", "\r\n\r\n", "b.test", "9" * 30, "HEAD ", "x" * 70_000]
    chance = random.Random(48)
    async with proxy(allowed_domains=(place,)) as running:
        for _ in range(int(os.environ.get("FUZZ_ROUNDS", 300))):
            text = chance.choice(seeds)
            for _ in range(chance.randrange(3)):
                at = chance.randrange(len(text) + 1)
                text = text[:at] + chance.choice(pieces) + text[at + chance.choice((0, 1, 5, 200)) :]
            async with asyncio.timeout(20):
                reply = await running.exchange(text.encode("latin-1"))
            assert reply == b"" or reply.startswith(b"HTTP/1.1 "), text
        assert (await running.exchange(seeds[0].encode())).endswith(b"hello from the server")
    log = [*map(json.loads, Path(project_folder(str(project.root), "network.jsonl")).read_text().splitlines())]
    connected = {(each["host"].lower().rstrip("."), each["port"]) for each in log if each["outcome"].startswith("conn")}
    assert connected == {("a.test", server.port)} and set(running.looked_up) == {"a.test"}
    assert any(each["outcome"].startswith("refused") for each in log) and not faults
