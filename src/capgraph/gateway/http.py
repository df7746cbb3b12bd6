"""Streamable HTTP: sessions up to 2025-11-25, and self-contained requests from 2026-07-28."""

import asyncio
import hashlib
import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from capgraph.core.tools import Json
from capgraph.gateway.access import Access, Grant
from capgraph.gateway.asgi import AsgiEvent, AsgiReceive, AsgiSend, HttpError, Visit
from capgraph.gateway.client import Client, Kind
from capgraph.gateway.gateway import Full, Gateway
from capgraph.gateway.protocol import Exchange, stream_changes, take_note
from capgraph.gateway.rpc import Message, RpcError, parse, unsupported
from capgraph.gateway.store import StoreDown
from capgraph.mcp.vocabulary import (
    CLIENT_KEY,
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    LEGACY,
    METHOD_NOT_FOUND,
    MODERN,
    SESSION_HEADER,
    VERSION_HEADER,
    VERSION_KEY,
    mapping,
)

PATH = "/mcp"

_TRACE = ("traceparent", "tracestate")
_NEEDS_IDENTITY = (
    f"On {MODERN} a client without a token cannot be told from the next, and built-in tools keep state for each. "
    "Begin with initialize, or give it a token under [gateway.tokens]."
)
_SESSION_ID = re.compile("[0-9a-f]{32}")


class Application:
    """The ASGI application. It finds the client that a request is from, and hands the message to `protocol`."""

    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway, self._access = gateway, access
        self._open = {"max_requests": 0, "max_sessions": 0}

    async def __call__(self, scope: AsgiEvent, receive: AsgiReceive, send: AsgiSend) -> None:
        visit = Visit(scope, receive, send, self._gateway.closing)
        try:
            await self._route(visit)
        except HttpError as refusal:
            visit.reply_headers.update(refusal.headers)
            await visit.reply(refusal.status, refusal.error.reply(visit.id))
        except RpcError as error:
            await visit.reply(400, error.reply(visit.id))
        except (StoreDown, Full) as error:
            visit.reply_headers["retry-after"] = "1"
            await visit.reply(503, RpcError(INTERNAL_ERROR, str(error)).reply(visit.id))

    async def _route(self, visit: Visit) -> None:
        access, headers = self._access, visit.headers
        await self._gateway.watch.current()
        if not access.admits_host(headers.get("host", "")):
            raise HttpError(421, "This Host is not served. Add it to gateway.allowed_hosts.")
        if not access.admits_origin(headers.get("origin")):
            raise HttpError(403, "This Origin is not admitted. Add it to gateway.allowed_origins.")
        if visit.path == "/health":
            await self._health(visit)
        elif visit.path != PATH:
            raise HttpError(404, f"The MCP endpoint is {PATH}")
        elif (grant := access.grant(headers.get("authorization", ""))) is None:
            raise _unauthorised()
        elif visit.method == "POST":
            await self._post(visit, grant)
        elif visit.method in ("GET", "DELETE") and SESSION_HEADER in headers:
            await (self._get if visit.method == "GET" else self._delete)(visit, await self._session(visit, grant))
        else:
            raise HttpError(405, "Use POST, or GET and DELETE with a session", {"allow": "POST, GET, DELETE"})

    async def _health(self, visit: Visit) -> None:
        """It needs no token, so it names nothing."""
        gateway = self._gateway
        status = "draining" if gateway.closing.is_set() else "ok"
        try:
            await gateway.store.ping()
        except StoreDown:
            status = "store unreachable"
        policy = "last good" if gateway.stale else "current"
        await visit.reply(200 if status == "ok" else 503, {"status": status, "policy": policy})

    async def _get(self, visit: Visit, client: Client) -> None:
        with self._place("max_sessions"):
            work = asyncio.create_task(stream_changes(self._gateway, client, visit.queue, {}))
            client.requests.add(work)
            work.add_done_callback(client.requests.discard)
            await visit.stream(None)
            await visit.follow(work, _status)

    async def _delete(self, visit: Visit, client: Client) -> None:
        await self._gateway.store.delete(client.key)
        self._gateway.dismiss(client)
        await visit.reply(200)

    async def _post(self, visit: Visit, grant: Grant) -> None:
        if visit.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HttpError(415, "Content-Type must be application/json")
        message = parse(await visit.body(self._gateway.settings.max_body))
        if not self._access.honours(grant):  # withdrawn while the body arrived
            raise _unauthorised()
        modern = message.modern or (visit.headers.get(VERSION_HEADER) == MODERN and message.method != "initialize")
        if message.is_request:
            await self._answer(visit, grant, message, modern=modern)
            return
        if not modern:  # no limit holds these up, since they are what ends a waiting call
            take_note(self._gateway, await self._session(visit, grant), message)
        await visit.reply(202)

    async def _answer(self, visit: Visit, grant: Grant, message: Message, *, modern: bool) -> None:
        visit.id = message.id
        if "traceparent" in visit.headers and "traceparent" not in message.meta:
            message.meta.update({key: visit.headers[key] for key in _TRACE if key in visit.headers})
        with self._place("max_sessions" if message.method == "subscriptions/listen" else "max_requests"):
            if modern:
                client = await self._sessionless(visit, grant, message)
            elif message.method == "initialize":
                await self._gateway.store.ping()
                visit.reply_headers[SESSION_HEADER] = session = os.urandom(16).hex()
                client = self._gateway.admit(f"{grant.owner}:{session}", "session", grant)
            else:
                client = await self._session(visit, grant)
            work = Exchange(self._gateway, client, message, visit.queue if visit.takes_stream else None).start()
            if modern:
                await visit.follow(work, _status)
            else:  # here a lost connection is no cancellation, and 404 would mean that the session is over
                await visit.follow(work, lambda reply: 200, grace=self._gateway.settings.answer_seconds)

    async def _session(self, visit: Visit, grant: Grant) -> Client:
        """Its key begins with the token's, so a session is of no use with any other token."""
        gateway, session = self._gateway, visit.headers.get(SESSION_HEADER)
        if (version := visit.headers.get(VERSION_HEADER, LEGACY[-1])) not in LEGACY:
            raise unsupported(version)
        if session is None:
            raise HttpError(400, "Mcp-Session-Id is missing. Begin with initialize.")
        key = f"{grant.owner}:{session}"
        entries = await gateway.store.read(key, gateway.settings.idle_seconds) if _SESSION_ID.fullmatch(session) else ()
        if not entries or not entries[0].startswith("hello"):
            if client := gateway.find(key):
                gateway.dismiss(client)
            raise HttpError(404, "There is no such session. Begin again with initialize.")
        return self._client(key, "session", grant, entries)

    async def _sessionless(self, visit: Visit, grant: Grant, request: Message) -> Client:
        """Such a client is known by its token, and by the name that its program gives."""
        gateway = self._gateway
        _check_headers(visit, request)
        if gateway.has_builtins and not grant.digest:  # a client that speaks both generations then opens a session
            raise unsupported(MODERN, _NEEDS_IDENTITY, LEGACY)
        program = mapping(request.meta.get(CLIENT_KEY)).get("name")
        key = f"{grant.owner}:named-{hashlib.sha256(ascii(program).encode()).hexdigest()[:24]}"
        entries = await gateway.store.read(key, gateway.settings.idle_seconds)
        client = self._client(key, "token" if grant.digest else "anonymous", grant, entries)
        if request.method == "tools/call":
            await _check_mirrored_arguments(visit, request, client)
        return client

    def _client(self, key: str, kind: Kind, grant: Grant, entries: tuple[str, ...]) -> Client:
        client = self._gateway.find(key) or self._gateway.admit(key, kind, grant)
        client.recall(entries)
        return client

    @contextmanager
    def _place(self, limit: str) -> Iterator[None]:
        """Streams are counted apart from requests, so that idle listeners cannot crowd calls out."""
        if self._open[limit] >= (most := getattr(self._gateway.settings, limit)):
            raise Full(f"The gateway is at its limit of {most} at once ({limit}).")
        self._open[limit] += 1
        try:
            yield
        finally:
            self._open[limit] -= 1


def _unauthorised() -> HttpError:
    return HttpError(401, "A valid bearer token is needed", {"www-authenticate": 'Bearer realm="capgraph"'})


def _status(reply: Json) -> int:
    return 404 if mapping(reply.get("error")).get("code") == METHOD_NOT_FOUND else 200


def _check_headers(visit: Visit, request: Message) -> None:
    """A proxy in front may have routed or admitted the request by its headers, so they must say what the body does."""
    stated = {VERSION_HEADER: request.meta.get(VERSION_KEY), "mcp-method": request.method}
    if request.method == "tools/call" and str(name := request.params.get("name")).isascii():
        stated["mcp-name"] = name
    for header, value in stated.items():
        if value is not None and visit.headers.get(header) != value:
            raise RpcError(HEADER_MISMATCH, f"The {header} header does not match the body")
    request.check_envelope()


async def _check_mirrored_arguments(visit: Visit, request: Message, client: Client) -> None:
    """Only for a tool in the list, since that is where a client learns which arguments to mirror."""
    graph = client.guest.offered
    node = graph.by_name.get(str(request.params.get("name")))
    if node and node.tool and b'"x-mcp-header"' in node.tool.spec.content and node.tool in graph.resident:
        inbound = await asyncio.to_thread(importlib.import_module, "mcp.shared.inbound")  # slow, and seldom needed
        arguments = mapping(request.params.get("arguments"))
        if fault := inbound.validate_mcp_param_headers(node.tool.spec.input_schema, arguments, visit.headers):
            raise RpcError(HEADER_MISMATCH, fault.message)
