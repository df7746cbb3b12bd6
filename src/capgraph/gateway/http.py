"""The gateway over HTTP: its routes, and MCP's streamable transport in both generations."""

import asyncio
import base64
import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from capgraph.core.diagnostics import CapgraphError, Diagnostic, MissingExtra
from capgraph.core.json_values import as_dict
from capgraph.gateway.access import Access, Address, Grant
from capgraph.gateway.approvals_page import ApprovalsPage
from capgraph.gateway.calls import ClientRequest
from capgraph.gateway.client import Client, ClientKind
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.http_server import HttpError, HttpRequest, HttpServer, bind
from capgraph.gateway.limits import AtCapacity
from capgraph.gateway.messages import ClientMessage, client_name, parse, unsupported_version
from capgraph.gateway.methods import answer, deliver
from capgraph.gateway.oauth import METADATA_PATH, AuthError, InvalidToken
from capgraph.gateway.subscriptions import stream_session
from capgraph.mcp.definitions import header_mismatch
from capgraph.mcp.jsonrpc import RpcError
from capgraph.mcp.protocol import (
    CLIENT_KEY,
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    LEGACY,
    METHOD_NOT_FOUND,
    MODERN,
    NAMED_BY,
    SESSION_HEADER,
    VERSION_HEADER,
    VERSION_KEY,
)
from capgraph.store.backend import StoreDown

_PATH = "/mcp"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_SESSION_ID = re.compile("[0-9a-f]{32}")
_NEEDS_IDENTITY = (
    f"On {MODERN} a client without a token cannot be told from the next, and built-in tools keep state for each. "
    "Begin with initialize, or give it a token under [gateway.tokens]."
)
_CUT_SHORT = "The gateway shut down before this request ended, so it was cancelled. It may have had some effect."
_OTHER_USER = "Without tokens, only the user who started the gateway may use it. Add one under [gateway.tokens]."


async def serve_http(gateway: Gateway, address: Address) -> None:
    """Serve until cancelled. Calls under way then get `drain_seconds` to finish, unless a second cancellation comes."""
    assert gateway.access
    with bind(address) as listener:
        async with gateway.running():
            server = HttpServer(_Routes(gateway, gateway.access).handle)
            serving = asyncio.create_task(server.serve([listener]))
            gateway.report(f"listening on http://{Address(address.host, listener.getsockname()[1])}{_PATH}")
            try:
                await asyncio.shield(serving)
            except asyncio.CancelledError:
                gateway.closing.set()
                server.should_exit = True
                with suppress(TimeoutError):
                    async with asyncio.timeout(gateway.settings.drain_seconds):
                        await serving
                        await gateway.finish_parked()
            finally:
                serving.cancel()


class _Routes:
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway, self._access = gateway, access
        self._approvals = ApprovalsPage(gateway, access)

    async def handle(self, request: HttpRequest) -> None:
        try:
            await self._route(request)
        except HttpError as error:
            request.refuse(error)
        except RpcError as error:
            request.refuse(HttpError(400, error))
        except AuthError as error:
            request.refuse(HttpError(error.status, str(error), self._access.challenge(error)))
        except (StoreDown, AtCapacity) as error:
            status = 429 if isinstance(error, AtCapacity) and error.is_over_share else 503
            request.refuse(HttpError(status, RpcError(INTERNAL_ERROR, str(error)), {"retry-after": "1"}))
        except Exception as error:
            self._gateway.report(Diagnostic("error", f"a request failed: {type(error).__name__}: {error}"))
            request.refuse(HttpError(500, RpcError(INTERNAL_ERROR, "Internal error")))

    async def _route(self, request: HttpRequest) -> None:
        access, headers, path = self._access, request.headers, request.path.rstrip("/")
        await self._gateway.reloader.current(request.connection.read_at)
        if not access.admits_host(headers.get("host", "")):
            raise HttpError(421, "This Host is not served. Add it to gateway.allowed_hosts.")
        if f"{path}/".startswith("/approvals/"):
            return await self._approvals.serve(request)
        if not access.admits_origin(headers.get("origin")):
            raise HttpError(403, "This Origin is not admitted. Add it to gateway.allowed_origins.")
        if path == _PATH:
            serve = self._post if request.method == "POST" else self._get_or_delete
            return await serve(request, await self._authenticate(request))
        if path == "/health":
            return await self._health(request)
        if path == "/metrics":
            return await self._metrics(request, await self._authenticate(request))
        if access.issuer and path.startswith(METADATA_PATH):
            return request.reply(200, access.resource_metadata())
        raise HttpError(404, f"The MCP endpoint is {_PATH}")

    async def _authenticate(self, request: HttpRequest) -> Grant:
        if (grant := self._access.local_user) is None:
            return await self._access.grant(request.headers.get("authorization", ""))
        if request.connection.uid != os.geteuid():
            raise HttpError(403, _OTHER_USER)
        return grant

    # Monitoring

    async def _health(self, request: HttpRequest) -> None:
        """Needs no token, so it names no server. A failed server still gives 200: another replica is no better."""
        gateway, limit = self._gateway, self._gateway.settings.max_requests
        servers = Counter(gateway.server_states().values())
        is_issuer_down = gateway.issuer and gateway.issuer.is_down
        is_degraded = servers.keys() - {"connected", "pending", "blocked"} or gateway.requests.is_saturated(limit)
        status = "degraded" if is_degraded or is_issuer_down else "ok"
        if 10 * gateway.requests.open >= 9 * limit:
            status = "saturated"
        if gateway.closing.is_set():
            status = "draining"
        try:
            await gateway.check_store()
        except StoreDown:
            status = "store unreachable"
        report = {
            "status": status,
            "policy": "last good" if gateway.reloader.stale else "current",
            "requests": {"open": gateway.requests.open, "limit": limit},
            "servers": servers,
            **({"issuer": "unreachable"} if is_issuer_down else {}),
        }
        request.reply(200 if status in ("ok", "degraded") else 503, report)

    async def _metrics(self, request: HttpRequest, grant: Grant) -> None:
        gateway, store = self._gateway, self._gateway.runtime.store
        assert gateway.metrics
        try:
            pending = float(len(await store.run(store.approvals.pending)))
        except StoreDown:
            pending = float("nan")
        gauges = (
            ("requests", "Requests in progress.", gateway.requests.open),
            ("streams", "Open notification streams.", gateway.streams.open),
            ("clients", "Clients that this replica holds.", len(gateway.clients)),
            ("pending_approvals", "Approvals that wait in the store, which every replica reports alike.", pending),
            ("store_up", "Whether the store answers.", pending >= 0),
            ("policy_stale", "Whether a broken edit keeps an older configuration in force.", gateway.reloader.stale),
        )
        servers = {name: (state, gateway.server_requests[name].open) for name, state in gateway.server_states().items()}
        visible = gateway.visible_servers(grant) if grant.principal else None  # the gateway's own user sees all
        try:
            request.respond(200, gateway.metrics.render(gauges, servers, visible), _PROMETHEUS)
        except MissingExtra as error:
            raise HttpError(501, str(error)) from None

    # MCP

    async def _get_or_delete(self, request: HttpRequest, grant: Grant) -> None:
        if request.method not in ("GET", "DELETE") or SESSION_HEADER not in request.headers:
            raise HttpError(405, "Use POST, or GET and DELETE with a session", {"allow": "POST, GET, DELETE"})
        gateway, client = self._gateway, await self._session(request, grant)
        if request.method == "DELETE":
            await gateway.end_session(client)
            return request.reply(200)
        with gateway.streams.acquire(gateway.settings.max_sessions, *client.holders), _until_expiry(grant) as task:
            request.stream(None)
            client.track(task)
            with suppress(asyncio.CancelledError, CapgraphError):  # the client's next request will report the error
                await stream_session(gateway, client, request.stream)
        return request.stream(None, last=True)

    async def _post(self, request: HttpRequest, grant: Grant) -> None:
        gateway, headers = self._gateway, request.headers
        message = parse(await request.json_body(gateway.settings.max_body))
        if not self._access.honours(grant):
            raise InvalidToken("The token was withdrawn while the body arrived")
        is_modern = message.is_modern or (headers.get(VERSION_HEADER) == MODERN and message.method != "initialize")
        if not message.is_request:  # cancellations and answers end waiting calls, so no limit applies to them
            if not is_modern:
                deliver(gateway, await self._session(request, grant), message)
            return request.reply(202)

        request.id = message.id
        if "traceparent" in headers and "traceparent" not in message.meta:
            message.meta.update({key: headers[key] for key in _TRACE_HEADERS if key in headers})
        if is_modern:
            client = await self._sessionless(request, grant, message)
        elif message.method == "initialize":
            client = await self._new_session(request, grant)
        else:
            client = await self._session(request, grant)

        settings, is_stream = gateway.settings, message.method == "subscriptions/listen"
        request.may_take_long(grace=0 if is_modern else settings.answer_seconds)  # a session outlives a disconnect
        stream = request.stream if request.takes_stream else None
        client_request = ClientRequest(gateway, client, grant.principal, message, stream, request.connection.read_at)
        if is_stream:
            with gateway.streams.acquire(settings.max_sessions, *client.holders), _until_expiry(grant):
                reply = await answer(client_request)
        else:
            with gateway.requests.acquire(settings.max_requests, *client.holders):
                reply = await answer(client_request)
        if reply is None and gateway.closing.is_set():
            reply = RpcError(INTERNAL_ERROR, _CUT_SHORT).response(message.id)
        if reply is None or request.is_streaming:
            return request.stream(reply, last=True)
        is_unknown = is_modern and "error" in reply and reply["error"]["code"] == METHOD_NOT_FOUND
        return request.reply(404 if is_unknown else 200, reply)  # in a session, 404 would mean that it has ended

    # Finding the client. Its key begins with its grant's owner, so a session's id is of no use to anybody else.

    async def _new_session(self, request: HttpRequest, grant: Grant) -> Client:
        if self._gateway.runtime.store.shared:
            await self._gateway.check_store()
        request.reply_headers[SESSION_HEADER] = session = os.urandom(16).hex()
        return self._gateway.admit(f"{grant.owner}:{session}", "session", grant)

    async def _session(self, request: HttpRequest, grant: Grant) -> Client:
        if (version := request.headers.get(VERSION_HEADER, LEGACY[-1])) not in LEGACY:
            raise unsupported_version(version)
        if (session := request.headers.get(SESSION_HEADER)) is None:
            raise HttpError(400, "Mcp-Session-Id is missing. Begin with initialize.")
        key = f"{grant.owner}:{session}"
        if _SESSION_ID.fullmatch(session) and (client := await self._gateway.find_client(key, "session", grant)):
            return client
        raise HttpError(404, "There is no such session. Begin again with initialize.")

    async def _sessionless(self, request: HttpRequest, grant: Grant, message: ClientMessage) -> Client:
        """A client with no session is identified by its token's owner and the name in its `clientInfo`."""
        _check_routing_headers(request, message)
        message.check_envelope()
        if self._gateway.has_builtins and not grant.principal:  # a client that also speaks legacy will open a session
            raise unsupported_version(MODERN, _NEEDS_IDENTITY, LEGACY)
        key = f"{grant.owner}:named-{_digest(client_name(message.meta.get(CLIENT_KEY)))}"
        kind: ClientKind = "token" if grant.principal else "anonymous"
        client = await self._gateway.find_client(key, kind, grant)
        assert client
        if message.method == "tools/call":
            _check_argument_headers(request, message, client)
        return client


@contextmanager
def _until_expiry(grant: Grant) -> Iterator[asyncio.Task[Any]]:
    """Cancel the current task when the grant expires: a stream must not outlive the token that opened it."""
    task = asyncio.current_task()
    assert task
    timer = task.get_loop().call_later(min(grant.expires - time.time(), 2**31), task.cancel)
    try:
        yield task
    finally:
        timer.cancel()


@lru_cache(maxsize=1_024)
def _digest(program: str | None) -> str:
    return hashlib.sha256(ascii(program).encode()).hexdigest()[:24]


def _check_routing_headers(request: HttpRequest, message: ClientMessage) -> None:
    """A proxy in front may have routed or admitted the request by its headers, so they must say what the body does."""
    headers, field = request.headers, NAMED_BY.get(message.method or "")
    pairs = (
        (VERSION_HEADER, headers.get(VERSION_HEADER), message.meta.get(VERSION_KEY)),
        ("mcp-method", headers.get("mcp-method"), message.method),
        ("mcp-name", _decoded(headers.get("mcp-name")), message.params.get(field) if field else None),
    )
    for header, given, stated in pairs:
        if stated is not None and given != stated:
            raise RpcError(HEADER_MISMATCH, f"The {header} header does not match the body")


def _decoded(value: str | None) -> str | None:
    """A value that a header cannot hold goes as `=?base64?...?=`."""
    if value is None or not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None


def _check_argument_headers(request: HttpRequest, message: ClientMessage, client: Client) -> None:
    """Check only listed tools, since `tools/list` is where a client learns which arguments to repeat as headers."""
    graph = client.agent.offered
    if (node := graph.by_name.get(str(message.params.get("name")))) and node.tool:
        mismatch = header_mismatch(node.tool.spec, as_dict(message.params.get("arguments")), request.headers)
        if mismatch and node.tool in graph.resident:
            raise RpcError(HEADER_MISMATCH, mismatch)
