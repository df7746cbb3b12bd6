"""The HTTP and CONNECT proxy of one command. A connection carries one request or one tunnel, to one checked address."""

import asyncio
import hmac
import re
import socket
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

import h11
from msgspec import Struct

from capgraph.sandbox.run.gate import HostRefused, NetworkGate
from capgraph.system.addresses import Address

Log = Callable[[str, int, str], None]
"""Takes a host, a port and what came of it."""

_CHUNK = 1 << 16
_HEAD_SECONDS, _CONNECT_SECONDS = 30, 15
_AUTHORITY = (
    r"(?P<authority>(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63}){0,40}\.?|\[[0-9a-f:.]{2,45}\])(?::(?P<port>\d{1,5}))?)"
)
_TUNNEL = re.compile(_AUTHORITY, re.ASCII | re.IGNORECASE)
_URL = re.compile(rf"http://{_AUTHORITY}(?P<path>[/?][^#]*)?", re.ASCII | re.IGNORECASE)
_FOR_THE_PROXY = {b"host", b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"upgrade"}


class ProxyTarget(Struct, frozen=True):
    host: str
    port: int
    authority: str
    path: str | None
    """None is a tunnel."""


def parse_target(method: bytes, target: bytes) -> ProxyTarget | None:
    tunnel = method == b"CONNECT"
    found = (_TUNNEL if tunnel else _URL).fullmatch(target.decode("latin-1"))
    if not found or not 0 < (port := int(found["port"] or (0 if tunnel else 80))) < 65536:
        return None
    path = None if tunnel else "/" + (found["path"] or "").removeprefix("/")
    return ProxyTarget(found["host"], port, found["authority"], path)


class _Rejected(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


class _Peer:
    """One side of the proxy."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, http: h11.Connection) -> None:
        self.reader, self.writer, self.http = reader, writer, http

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(_CHUNK))
        return event

    async def send(self, *events: h11.Event) -> None:
        for event in events:
            self.writer.write(self.http.send(event) or b"")
        await self.writer.drain()

    def close(self) -> None:
        self.writer.close()


class Proxy:
    def __init__(
        self, gate: NetworkGate, password: str, log: Log, refuse: Callable[[str, int, HostRefused], str]
    ) -> None:
        """`refuse` records a refusal, and gives the text that tells of it."""
        self._gate, self._password, self._log, self._refuse = gate, password, log, refuse

    async def serve(self, connection: socket.socket) -> None:
        with (
            suppress(OSError, h11.ProtocolError),
            closing(_Peer(*await asyncio.open_connection(sock=connection), h11.Connection(h11.SERVER))) as client,
        ):
            try:
                request, target = await self._request(client)
                server = await self._connect(target)
            except _Rejected as rejection:
                await _reject(client, rejection)
                return
            with closing(server):
                await (_tunnel(client, server) if target.path is None else _forward(client, server, request, target))

    async def _request(self, client: _Peer) -> tuple[h11.Request, ProxyTarget]:
        try:
            async with asyncio.timeout(_HEAD_SECONDS):
                request = await client.receive()
        except h11.RemoteProtocolError:
            request = None
        if not isinstance(request, h11.Request) or not (target := parse_target(request.method, request.target)):
            raise _Rejected(400, "The sandbox's proxy takes CONNECT host:port, or a request for an http:// URL.")
        expected = b"Basic " + b64encode(f"capgraph:{self._password}".encode())
        if not hmac.compare_digest(dict(request.headers).get(b"proxy-authorization", b""), expected):
            raise _Rejected(407, "The sandbox's proxy needs the password that is in $HTTP_PROXY.")
        return request, target

    async def _connect(self, target: ProxyTarget) -> _Peer:
        try:
            address, server = await _first_to_answer(await self._gate.admit(target.host, target.port), target.port)
        except HostRefused as refusal:
            raise _Rejected(403, self._refuse(target.host, target.port, refusal)) from None
        except OSError as error:
            self._log(target.host, target.port, f"failed: {error}")
            raise _Rejected(502, f"{target.authority} is allowed, but cannot be reached: {error}") from None
        self._log(target.host, target.port, f"connected to {address}")
        return server


async def _first_to_answer(addresses: Iterable[Address], port: int) -> tuple[Address, _Peer]:
    """By number, so that a second look-up cannot give another answer than the one that was checked."""
    failure = OSError("it has no address")
    for address in addresses:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return address, _Peer(*await asyncio.open_connection(str(address), port), h11.Connection(h11.CLIENT))
        except OSError as error:
            failure = error
    raise failure


async def _reject(client: _Peer, rejection: _Rejected) -> None:
    body = f"{rejection.text}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    headers += [("Proxy-Authenticate", 'Basic realm="capgraph"')] * (rejection.status == 407)
    await client.send(h11.Response(status_code=rejection.status, headers=headers), h11.Data(body), h11.EndOfMessage())


async def _tunnel(client: _Peer, server: _Peer) -> None:
    client.writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    server.writer.write(client.http.trailing_data[0])
    await asyncio.gather(_pour(client, server), _pour(server, client))


async def _pour(source: _Peer, sink: _Peer) -> None:
    try:
        while data := await source.reader.read(_CHUNK):
            sink.writer.write(data)
            await sink.writer.drain()
        sink.writer.write_eof()
    except OSError:
        sink.writer.transport.abort()
        source.writer.transport.abort()


async def _forward(client: _Peer, server: _Peer, request: h11.Request, target: ProxyTarget) -> None:
    """The `Host` header is the URL's, so that a server with several sites gives the one that was checked."""
    headers = [(b"Host", target.authority.encode()), *_passed_on(request)]
    await server.send(h11.Request(method=request.method, target=target.path or "/", headers=headers))
    upload = asyncio.create_task(_upload(client, server))  # a server may answer before it has the whole body
    try:
        while isinstance(reply := await server.receive(), h11.InformationalResponse):
            await client.send(reply)
        if isinstance(reply, h11.Response):
            await client.send(
                h11.Response(status_code=reply.status_code, reason=reply.reason, headers=_passed_on(reply))
            )
            await _relay_body(server, client)
    finally:
        upload.cancel()


async def _upload(client: _Peer, server: _Peer) -> None:
    try:
        await _relay_body(client, server)
    except h11.ProtocolError:
        server.writer.transport.abort()
    except OSError:
        pass


async def _relay_body(source: _Peer, sink: _Peer) -> None:
    while isinstance(event := await source.receive(), h11.Data):
        await sink.send(event)
    await sink.send(h11.EndOfMessage())


def _passed_on(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    dropped = _FOR_THE_PROXY | ({b"content-length"} if b"transfer-encoding" in dict(message.headers) else set())
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]
