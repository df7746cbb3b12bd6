"""The proxy and its gate, with no sandbox round them. Names are resolved by a table, and only loopback is dialled."""

import asyncio
import json
import os
import random
import socket
from base64 import b64encode
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path

import pytest

from capgraph.core.actions import Connects
from capgraph.core.rules import Decision
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.run.gate import HostRefused, NetworkGate
from capgraph.sandbox.run.network import Network
from capgraph.sandbox.run.proxy import parse_target
from capgraph.system.addresses import classify, literal
from capgraph.system.files import LocalFiles
from capgraph.system.folders import project_folder

pytestmark = pytest.mark.spec("R48")

PASSWORD = "p"
LOGIN = b"\r\nProxy-Authorization: Basic " + b64encode(b"capgraph:p") + b"\r\n"


class World:
    def __init__(self, address="127.0.0.1", answer=None, policy=None, **settings):
        self.looked_up, self.asked = [], []
        self.address, self.answer = address, answer
        workspace = Workspace("/nowhere", "/nowhere", LocalFiles())
        boundary = Boundary(SandboxSettings(**settings), workspace, policy or Policy())
        self.gate = NetworkGate(boundary, self.authorise if answer else None, self.resolve)

    @property
    def log(self):
        entries = map(json.loads, Path(project_folder("/nowhere", "network.jsonl")).read_text().splitlines())
        return [(entry["host"], entry["port"], entry["outcome"]) for entry in entries]

    async def resolve(self, host, port):
        self.looked_up.append(host)
        return [self.address]

    async def authorise(self, action):
        self.asked.append(action)
        return Decision(self.answer)

    async def admits(self, host):
        try:
            return bool(await self.gate.admit(host, 443))
        except HostRefused:
            return False

    @asynccontextmanager
    async def proxy(self, *, password=PASSWORD):
        listener = socket.create_server(("127.0.0.1", 0))
        serving = asyncio.create_task(Network(self.gate, "/nowhere", password).serve_proxy(listener))
        port = listener.getsockname()[1]

        async def exchange(data):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(data.replace(b"\r\n", LOGIN, 1)), writer.write_eof()
            try:
                return await reader.read()
            except ConnectionError:
                return b""
            finally:
                writer.close()

        yield exchange
        serving.cancel()
        await asyncio.wait([serving])
        listener.close()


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
async def test_the_gate_judges_the_name_and_the_address(address, allowed, denied, admitted):
    world = World(address, allowed_domains=(allowed,), denied_domains=tuple(denied.split()))
    assert await world.admits("X.a.Test.") == admitted


async def test_a_name_is_not_looked_up_until_it_is_allowed():
    world = World(answer="deny", allowed_domains=("a.test",))
    assert not await world.admits("data.b.test") and not await world.admits("data.b.test")
    assert (world.looked_up, world.asked) == ([], [Connects("data.b.test", 443)])


async def test_approving_a_name_does_not_approve_a_private_address():
    world = World(answer="allow", allowed_domains=("a.test",))
    await world.admits("b.test")
    assert world.asked == [Connects("b.test", 443), Connects("b.test", 443, private=True)]


async def test_a_strict_list_asks_nobody_and_an_ask_rule_always_asks():
    world = World(
        answer="deny", policy=Policy(ask="WebFetch(domain:a.test)"), allowed_domains=("a.test",), strict_allowlist=True
    )
    assert not await world.admits("b.test") and not await world.admits("a.test")
    assert world.asked == [Connects("a.test", 443)]


async def test_it_connects_to_the_address_that_it_checked(server):
    world = World(allowed_domains=("a.test",))
    async with world.proxy() as exchange:
        first = f"GET http://a.test:{server.port}/hello HTTP/1.1\r\nHost: a.test\r\n\r\n"
        reply = await exchange((first + first.replace("a.test", "b.test")).encode())
    assert reply.endswith(b"hello from the server")
    assert world.looked_up == ["a.test"] and len(server.requests) == 1


async def test_it_needs_its_password(server):
    async with World(allowed_domains=("127.0.0.1",)).proxy(password="another") as exchange:
        assert b" 407 " in await exchange(f"GET {server.url}/hello HTTP/1.0\r\n\r\n".encode())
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
def test_doubtful_targets_are_refused(target):
    assert parse_target(b"GET", target.encode()) is None


async def test_fuzzed_requests_reach_nothing_unchecked_and_break_nothing(server):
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
    world, chance = World(allowed_domains=(place,)), random.Random(48)
    async with world.proxy() as exchange:
        for _ in range(int(os.environ.get("FUZZ_ROUNDS", 300))):
            text = chance.choice(seeds)
            for _ in range(chance.randrange(3)):
                at = chance.randrange(len(text) + 1)
                text = text[:at] + chance.choice(pieces) + text[at + chance.choice((0, 1, 5, 200)) :]
            async with asyncio.timeout(20):
                reply = await exchange(text.encode("latin-1"))
            assert reply == b"" or reply.startswith(b"HTTP/1.1 "), text
        assert (await exchange(seeds[0].encode())).endswith(b"hello from the server")
    connected = {(host.lower().rstrip("."), port) for host, port, outcome in world.log if outcome.startswith("conn")}
    assert connected == {("a.test", server.port)} and set(world.looked_up) == {"a.test"}
    assert any(outcome.startswith("refused") for *_, outcome in world.log) and not faults
