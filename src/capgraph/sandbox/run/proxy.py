"""The HTTP and CONNECT proxy of one command. A connection carries one request or one tunnel, to one checked address."""

import asyncio
import hmac
import re
import socket
from base64 import b64encode
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import h11

Connect = Callable[[str, int], Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]]
"""Opens a connection to a host and a port. Raises `PermissionError` if it is refused, with the text for the client."""

_CHUNK = 1 << 16
_HEAD_SECONDS = 30
_AUTHORITY = (
    r"(?P<authority>(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63}){0,40}\.?|\[[0-9a-f:.]{2,45}\])(?::(?P<port>\d{1,5}))?)"
)
_TUNNEL = re.compile(_AUTHORITY, re.ASCII | re.IGNORECASE)
_URL = re.compile(rf"http://{_AUTHORITY}(?P<path>[/?][^#]*)?", re.ASCII | re.IGNORECASE)
_FOR_THE_PROXY = {b"host", b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"upgrade"}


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


async def relay(connection: socket.socket, password: str, connect: Connect) -> None:
    """Serve one connection from the command."""
    with (
        suppress(OSError, h11.ProtocolError),
        closing(_Peer(*await asyncio.open_connection(sock=connection), h11.Connection(h11.SERVER))) as client,
    ):
        request = None
        with suppress(h11.RemoteProtocolError):
            async with asyncio.timeout(_HEAD_SECONDS):
                request = await client.receive()
        if not isinstance(request, h11.Request) or not (target := _target(request)):
            text = "The sandbox's proxy takes CONNECT host:port, or a request for an http:// URL."
            await _reject(client, 400, text)
            return
        expected = b"Basic " + b64encode(f"capgraph:{password}".encode())
        if not hmac.compare_digest(dict(request.headers).get(b"proxy-authorization", b""), expected):
            await _reject(client, 407, "The sandbox's proxy needs the password that is in $HTTP_PROXY.")
            return
        try:
            server = _Peer(*await connect(target["host"], int(target["port"] or 80)), h11.Connection(h11.CLIENT))
        except PermissionError as refusal:
            await _reject(client, 403, str(refusal))
            return
        except OSError as error:
            await _reject(client, 502, f"{target['authority']} is allowed, but cannot be reached: {error}")
            return
        with closing(server):
            await (_tunnel(client, server) if target.re is _TUNNEL else _forward(client, server, request, target))


def _target(request: h11.Request) -> re.Match[str] | None:
    """None unless it is spelt in the plainest way. A tunnel must name its port."""
    is_tunnel = request.method == b"CONNECT"
    found = (_TUNNEL if is_tunnel else _URL).fullmatch(request.target.decode("latin-1"))
    return found if found and 0 < int(found["port"] or (0 if is_tunnel else 80)) < 65536 else None


async def _reject(client: _Peer, status: int, text: str) -> None:
    body = f"{text}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    headers += [("Proxy-Authenticate", 'Basic realm="capgraph"')] * (status == 407)
    await client.send(h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage())


async def _tunnel(client: _Peer, server: _Peer) -> None:
    client.writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    server.writer.write(client.http.trailing_data[0])
    await asyncio.gather(_copy(client, server), _copy(server, client))


async def _copy(source: _Peer, sink: _Peer) -> None:
    try:
        while data := await source.reader.read(_CHUNK):
            sink.writer.write(data)
            await sink.writer.drain()
        sink.writer.write_eof()
    except OSError:
        sink.writer.transport.abort()
        source.writer.transport.abort()


async def _forward(client: _Peer, server: _Peer, request: h11.Request, target: re.Match[str]) -> None:
    """The `Host` header comes from the URL, so that a server with several sites serves the site that was checked."""
    headers = [(b"Host", target["authority"].encode()), *_forwarded_headers(request)]
    path = "/" + (target["path"] or "").removeprefix("/")
    await server.send(h11.Request(method=request.method, target=path, headers=headers))
    upload = asyncio.create_task(_upload(client, server))  # a server may answer before it has the whole body
    try:
        while isinstance(reply := await server.receive(), h11.InformationalResponse):
            await client.send(reply)
        if isinstance(reply, h11.Response):
            await client.send(
                h11.Response(status_code=reply.status_code, reason=reply.reason, headers=_forwarded_headers(reply))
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


def _forwarded_headers(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    dropped = _FOR_THE_PROXY | ({b"content-length"} if b"transfer-encoding" in dict(message.headers) else set())
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]
