"""The ways out of one command's sandbox: the proxy, and ports of the host's loopback. Both go by the same `gate`."""

import asyncio
import json
import socket
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.run.gate import Authorise, HostRefused, NetworkGate
from capgraph.system.files import Journal
from capgraph.system.folders import project_folder

if TYPE_CHECKING:
    from capgraph.sandbox.run.proxy import Proxy

_MOST_CONNECTIONS, _MOST_NOTES = 256, 10
_LISTENING = "0A"


class Network:
    def __init__(self, gate: NetworkGate, root: str, password: str) -> None:
        self._gate, self._root, self._password = gate, root, password
        self.hosts: list[str] = []
        self.notes: list[str] = []

    @classmethod
    def of(cls, boundary: Boundary, authorise: Authorise | None, password: str) -> "Network":
        return cls(NetworkGate(boundary, authorise), boundary.workspace.root, password)

    async def serve_proxy(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        room = asyncio.Semaphore(_MOST_CONNECTIONS)  # a command must not use up our descriptors
        async with asyncio.TaskGroup() as connections:
            while await room.acquire():
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    room.release()
                    await asyncio.sleep(0.1)
                else:
                    connections.create_task(self._proxy.serve(connection)).add_done_callback(lambda _: room.release())

    async def to_host(self, address: str, port: int) -> socket.socket | None:
        """A connection to the host's own server on a loopback port, if there is one and the command may use it."""
        servers = set(_listening(port))
        wanted = ("127.0.0.1", "::1") if ":" in address else ("127.0.0.1" if address == "0.0.0.0" else address,)
        if not (
            found := next((one for one in wanted if servers & {one, "::", "::" if ":" in one else "0.0.0.0"}), None)
        ):
            return None
        try:
            await self._gate.admit_loopback(found, port)
            connection = await asyncio.to_thread(socket.create_connection, (found, port), 5)
        except HostRefused as refusal:
            self._refused(found, port, refusal)
            return None
        except OSError as error:
            self._log(found, port, f"failed: {error}")
            return None
        self._log(found, port, f"connected to {found}")
        return connection

    @cached_property
    def _proxy(self) -> "Proxy":
        from capgraph.sandbox.run.proxy import Proxy  # most commands never connect, and h11 is slow to import

        return Proxy(self._gate, self._password, self._log, self._refused)

    def _refused(self, host: str, port: int, refusal: HostRefused) -> str:
        self._log(host, port, f"refused: {refusal}")
        note = f"The sandbox refused a connection to {host}:{port}: {refusal}."
        if note not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(note)
        return note

    def _log(self, host: str, port: int, outcome: str) -> None:
        if outcome.startswith("connected") and host not in self.hosts:
            self.hosts.append(host)
        entry = {"version": 1, "time": round(time.time(), 3), "host": host, "port": port, "outcome": outcome}
        with closing(Journal(project_folder(self._root, "network.jsonl"))) as log:
            log.append(json.dumps(entry).encode())


def _listening(port: int) -> Iterator[str]:
    """The addresses on which the host listens at a port. Reading the table, unlike trying, shows a server nothing."""
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
            for _, local, _, state, *_ in map(str.split, table):
                if state == _LISTENING and int(local[-4:], 16) == port:
                    packed = bytes.fromhex(local[:-5])
                    words = (packed[at : at + 4][::-1] for at in range(0, len(packed), 4))
                    yield socket.inet_ntop(family, b"".join(words)).removeprefix("::ffff:")
