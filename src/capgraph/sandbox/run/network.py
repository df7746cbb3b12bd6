"""The ways out of one command's sandbox: the proxy, and the ports of the machine's own loopback.

Both go through `HostFilter`, which judges a host first by its name, and then by the addresses that the name leads to.
"""

import asyncio
import json
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from ipaddress import ip_address

from capgraph.core.actions import Connects
from capgraph.core.rules import Decision
from capgraph.policy.rules.domains import DomainRules, canonical_host
from capgraph.sandbox.boundary import Boundary, cite
from capgraph.sandbox.run.command import Command
from capgraph.sandbox.run.job import Authorise
from capgraph.system.addresses import Address, classify, literal, plain
from capgraph.system.files import Journal
from capgraph.system.folders import project_folder

_MOST_CONNECTIONS, _MOST_REFUSALS = 256, 10
_CONNECT_SECONDS, _LOOPBACK_SECONDS = 15, 5
_LISTENING = "0A"


class HostRefused(Exception):
    """Its text says why, and what would allow the host."""


class Network:
    def __init__(self, command: Command, authorise: Authorise | None) -> None:
        boundary = command.job.sandbox.boundary
        self._filter, self._root = HostFilter(boundary, authorise), boundary.workspace.root
        self._journal, self._password = command.journal, command.password

    async def serve_proxy(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        listener.setblocking(False)
        room = asyncio.Semaphore(_MOST_CONNECTIONS)  # a command must not use up our descriptors
        async with asyncio.TaskGroup() as connections:
            while await room.acquire():
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    room.release()
                    await asyncio.sleep(0.1)
                    continue
                from capgraph.sandbox.run.proxy import relay  # h11 is slow to import, and most commands never connect

                task = connections.create_task(relay(connection, self._password, self._connect))
                task.add_done_callback(lambda _: room.release())

    async def to_local_server(self, address: str, port: int) -> socket.socket | None:
        """A connection to the machine's own server on a loopback port, if there is one and the command may use it."""
        listening = set(_listening_addresses(port))
        wanted = ("127.0.0.1", "::1") if ":" in address else ("127.0.0.1" if address == "0.0.0.0" else address,)
        if found := next((one for one in wanted if listening & {one, "::", "::" if ":" in one else "0.0.0.0"}), None):
            with suppress(OSError), self._logging_failure(found, port):
                await self._filter.admit_loopback(found, port)
                connection = await asyncio.to_thread(socket.create_connection, (found, port), _LOOPBACK_SECONDS)
                self._log_success(found, port, found)
                return connection
        return None

    async def _connect(self, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Dial the checked addresses by number, so that a second look-up cannot give another answer."""
        with self._logging_failure(host, port):
            failure = OSError("it has no address")
            for address in map(str, await self._filter.admit(host, port)):
                try:
                    async with asyncio.timeout(_CONNECT_SECONDS):
                        streams = await asyncio.open_connection(address, port)
                except OSError as error:
                    failure = error
                else:
                    self._log_success(host, port, address)
                    return streams
            raise failure

    @contextmanager
    def _logging_failure(self, host: str, port: int) -> Iterator[None]:
        """Raises `PermissionError` for a host that is refused, and `ConnectionError` for one that cannot be reached."""
        try:
            yield
        except HostRefused as refusal:
            self._log(host, port, f"refused: {refusal}")
            note = f"The sandbox refused a connection to {host}:{port}: {refusal}."
            if note not in (earlier := self._journal.subjects("refused")) and len(earlier) < _MOST_REFUSALS:
                self._journal.add("refused", note)
            raise PermissionError(note) from None
        except OSError as error:
            self._log(host, port, f"failed: {error}")
            raise ConnectionError(str(error)) from None

    def _log_success(self, host: str, port: int, address: str) -> None:
        self._journal.add("connected", host)
        self._log(host, port, f"connected to {address}")

    def _log(self, host: str, port: int, outcome: str) -> None:
        entry = {"version": 1, "time": round(time.time(), 3), "host": host, "port": port, "outcome": outcome}
        with closing(Journal(project_folder(self._root, "network.jsonl"))) as log:
            log.append(json.dumps(entry).encode())


class HostFilter:
    """Admits or refuses the hosts of one command. Each of the user's answers holds until the command ends."""

    def __init__(self, boundary: Boundary, authorise: Authorise | None) -> None:
        self._allowed, self._denied = DomainRules(boundary.allowed_domains), DomainRules(boundary.denied_domains)
        self._asked, self._is_strict = boundary.policy.asking.domains, boundary.settings.strict_allowlist
        self._authorise, self._asking = authorise, asyncio.Lock()
        self._answers: dict[Connects, Decision] = {}

    async def admit(self, host: str, port: int) -> list[Address]:
        """The addresses that may be connected to. Raises `HostRefused`, or `OSError` if the name leads nowhere."""
        given = literal(host := canonical_host(host))
        host = str(plain(given)) if given else host
        self._check_denies(host, port)
        if given:
            addresses = [given]
        else:  # check the name before looking it up, since a name alone can carry data out
            await self._check_allows(Connects(host, port, private=host.rpartition(".")[2] == "localhost"))
            answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses = list(dict.fromkeys(ip_address(answer[4][0]) for answer in answers))
        for address in map(plain, addresses):
            self._check_denies(str(address), port, only_if_named=not given)
            if classify(address) == "special" and not self._allowed.naming(str(address), port):
                raise HostRefused(
                    f"it leads to the special address {address}, which only a rule for that address allows"
                )
        is_private = any(classify(address) != "public" for address in addresses)
        if is_private or given:
            await self._check_allows(Connects(host, port, is_private))
        return addresses

    async def admit_loopback(self, address: str, port: int) -> None:
        """The command named no host, so a rule for `localhost` counts as much as one for the address."""
        self._check_denies(address, port)
        self._check_denies("localhost", port)
        by_name = address in ("127.0.0.1", "::1") and self._allowed.naming("localhost", port)
        await self._check_allows(Connects("localhost" if by_name else address, port, private=True))

    def _check_denies(self, host: str, port: int, *, only_if_named: bool = False) -> None:
        if rule := (self._denied.naming if only_if_named else self._denied.match)(host, port):
            raise HostRefused(f"it is denied by {cite(rule)}")

    async def _check_allows(self, action: Connects) -> None:
        host, port = action.host, action.port
        allowed = (self._allowed.naming if action.private else self._allowed.match)(host, port)
        if allowed and not self._asked.match(host, port):
            return
        problem = "it is a private address, which a rule must name" if action.private else "no rule allows it"
        name = f"[{host}]" if ":" in host else host
        remedy = f'To allow it, add "{name}{f":{port}" * action.private}" to sandbox.network.allowedDomains'
        if self._authorise is None or (self._is_strict and not allowed):
            raise HostRefused("an ask rule covers it, and nobody can be asked" if allowed else f"{problem}. {remedy}")
        async with self._asking:
            if action not in self._answers:
                self._answers[action] = await self._authorise(action)
        if (decision := self._answers[action]).verdict != "allow":
            why = "; ".join(reason.why for reason in decision.deciding) or "it was not approved"
            raise HostRefused(why if allowed else f"{why}. {remedy}")


def _listening_addresses(port: int) -> Iterator[str]:
    """Where the machine listens at a port. Reading the kernel's table, unlike connecting, shows a server nothing."""
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
            for _, local, _, state, *_ in map(str.split, table):
                if state == _LISTENING and int(local[-4:], 16) == port:
                    packed = bytes.fromhex(local[:-5])
                    words = (packed[at : at + 4][::-1] for at in range(0, len(packed), 4))
                    yield socket.inet_ntop(family, b"".join(words)).removeprefix("::ffff:")
