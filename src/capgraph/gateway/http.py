"""The gateway over HTTP: its routes, and MCP's streamable transport in both generations."""

import asyncio
import base64
import gc
import hashlib
import importlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from capgraph.core.diagnostics import CapgraphError, Diagnostic, MissingExtra
from capgraph.core.tools import Json
from capgraph.gateway.access import Access, Address, Denied, Grant
from capgraph.gateway.approvals import ApprovalsPage
from capgraph.gateway.client import Client, Kind
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.limits import Full
from capgraph.gateway.listener import HttpError, HttpServer, Request, bind
from capgraph.gateway.protocol import Exchange, deliver, stream_session
from capgraph.gateway.rpc import Message, RpcError, parse, program_in, unsupported
from capgraph.mcp.protocol import (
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
from capgraph.store.backend import StoreDown

PATH = "/mcp"

_METADATA = "/.well-known/oauth-protected-resource"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_UNLIMITED = nullcontext()
_TRACE = ("traceparent", "tracestate", "baggage")
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_SESSION_ID = re.compile("[0-9a-f]{32}")
_NEEDS_IDENTITY = (
    f"On {MODERN} a client without a token cannot be told from the next, and built-in tools keep state for each. "
    "Begin with initialize, or give it a token under [gateway.tokens]."
)
_CUT_SHORT = "The gateway shut down before this request ended, so it was cancelled. It may have had some effect."
_OTHER_USER = "Without tokens, only the user who started the gateway may use it. Add one under [gateway.tokens]."


async def serve_http(gateway: Gateway, address: Address) -> None:
    """Until it is cancelled. Then calls under way get `drain_seconds` to finish, unless it is cancelled again."""
    assert gateway.access
    with bind(address) as listener:
        async with gateway.running():
            gc.freeze()  # so that a full collection, which holds up every client, skips all that start-up made
            server = HttpServer(Application(gateway, gateway.access).handle)
            serving = asyncio.create_task(server.serve([listener]))
            gateway.tell(f"listening on http://{Address(address.host, listener.getsockname()[1])}{PATH}")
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


class Application:
    """It finds the client that a request is from, and hands the message to `protocol`."""

    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway, self._access = gateway, access
        self._approvals = ApprovalsPage(gateway, access)

    async def handle(self, request: Request) -> None:
        try:
            await self._route(request)
            return
        except HttpError as error:
            refusal = error
        except RpcError as error:
            refusal = HttpError(400, error)
        except Denied as error:
            refusal = HttpError(error.status, str(error), self._challenge(error))
        except (StoreDown, Full) as error:
            status = 429 if isinstance(error, Full) and error.is_over_share else 503
            refusal = HttpError(status, RpcError(INTERNAL_ERROR, str(error)), {"retry-after": "1"})
        except Exception as error:
            self._gateway.tell(Diagnostic("error", f"a request failed: {type(error).__name__}: {error}"))
            refusal = HttpError(500, RpcError(INTERNAL_ERROR, "Internal error"))
        request.reply_headers.update(refusal.headers)
        if not request.is_streaming:
            request.reply(refusal.status, refusal.error.reply(request.id))

    async def _route(self, request: Request) -> None:
        access, headers, path = self._access, request.headers, request.path.rstrip("/")
        await self._gateway.reloader.current(request.connection.read_at)
        if not access.admits_host(headers.get("host", "")):
            raise HttpError(421, "This Host is not served. Add it to gateway.allowed_hosts.")
        if f"{path}/".startswith("/approvals/"):
            return await self._approvals.serve(request)
        if not access.admits_origin(headers.get("origin")):
            raise HttpError(403, "This Origin is not admitted. Add it to gateway.allowed_origins.")
        if path == PATH:
            serve = self._post if request.method == "POST" else self._get_or_delete
            return await serve(request, await self._grant(request))
        if path == "/health":
            return await self._health(request)
        if path == "/metrics":
            await self._grant(request)
            return await self._metrics(request)
        if access.issuer and path.startswith(_METADATA):
            return request.reply(200, self._resource_metadata())
        raise HttpError(404, f"The MCP endpoint is {PATH}")

    # Who it is

    async def _grant(self, request: Request) -> Grant:
        if (grant := self._access.local_user) is None:
            return await self._access.grant(request.headers.get("authorization", ""))
        if request.connection.uid != os.geteuid():
            raise HttpError(403, _OTHER_USER)
        return grant

    def _resource_metadata(self) -> Json:
        """RFC 9728, which tells a host where to sign in."""
        assert self._access.issuer
        settings, scopes = self._access.issuer.settings, self._gateway.settings.oauth.scopes
        metadata = {"resource": settings.resource, "authorization_servers": [settings.issuer]}
        return {**metadata, "bearer_methods_supported": ["header"], **({"scopes_supported": scopes} if scopes else {})}

    def _challenge(self, denied: Denied) -> dict[str, str]:
        if denied.status != 401 and not denied.error:
            return {}
        fields = {"realm": "capgraph", "error": denied.error}
        if issuer := self._access.issuer:
            url = urlsplit(issuer.settings.resource or "")
            fields["resource_metadata"] = url._replace(path=_METADATA + url.path.rstrip("/")).geturl()
            fields["scope"] = " ".join(self._gateway.settings.oauth.scopes)
        return {"www-authenticate": "Bearer " + ", ".join(f'{key}="{value}"' for key, value in fields.items() if value)}

    # How it is doing

    async def _health(self, request: Request) -> None:
        """It needs no token, so it names nothing. It stays 200 when a server fails, which it does for every replica."""
        gateway, most = self._gateway, self._gateway.settings.max_requests
        servers = Counter(gateway.server_states().values())
        is_degraded = servers.keys() - {"connected", "pending", "blocked"} or gateway.requests.is_saturated(most)
        status = "degraded" if is_degraded or (gateway.issuer and gateway.issuer.is_down) else "ok"
        if 10 * gateway.requests.open >= 9 * most:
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
            "requests": {"open": gateway.requests.open, "limit": most},
            "servers": servers,
            **({"issuer": "unreachable"} if gateway.issuer and gateway.issuer.is_down else {}),
        }
        request.reply(200 if status in ("ok", "degraded") else 503, report)

    async def _metrics(self, request: Request) -> None:
        gateway, store = self._gateway, self._gateway.runtime.store
        if gateway.metrics is None:
            raise HttpError(501, str(MissingExtra("metrics", "/metrics")))
        try:
            pending = float(len(await store.run(store.approvals.pending)))
        except StoreDown:
            pending = float("nan")
        gauges = {
            "requests": gateway.requests.open,
            "streams": gateway.streams.open,
            "clients": len(gateway.clients),
            "pending_approvals": pending,
            "store_up": pending >= 0,
            "policy_stale": gateway.reloader.stale,
        }
        servers = {name: (state, gateway.server_requests[name].open) for name, state in gateway.server_states().items()}
        request.respond(200, gateway.metrics.render(gauges, servers), _PROMETHEUS)

    # MCP

    async def _get_or_delete(self, request: Request, grant: Grant) -> None:
        if request.method not in ("GET", "DELETE") or SESSION_HEADER not in request.headers:
            raise HttpError(405, "Use POST, or GET and DELETE with a session", {"allow": "POST, GET, DELETE"})
        if request.method == "GET":
            await self._get(request, await self._session(request, grant), grant)
        else:
            await self._delete(request, await self._session(request, grant))

    async def _get(self, request: Request, client: Client, grant: Grant) -> None:
        gateway = self._gateway
        with gateway.streams.place(gateway.settings.max_sessions, *client.holders), _ending_with(grant) as task:
            request.stream(None)
            client.requests.add(task)
            task.add_done_callback(client.requests.discard)
            with suppress(asyncio.CancelledError, CapgraphError):  # its next request will meet the same fault
                await stream_session(gateway, client, request.stream)
        request.stream(None, last=True)

    async def _delete(self, request: Request, client: Client) -> None:
        gateway = self._gateway
        if gateway.runtime.store.shared:
            await gateway.runtime.store.run(gateway.states.take, client.key)
            gateway.bus.send_to_others(client.topic, {})
        gateway.dismiss(client)
        request.reply(200)

    async def _post(self, request: Request, grant: Grant) -> None:
        message = parse(await request.json_body(self._gateway.settings.max_body))
        if not self._access.honours(grant):
            raise Denied(401, "The token was withdrawn while the body arrived", "invalid_token")
        modern = message.modern or (request.headers.get(VERSION_HEADER) == MODERN and message.method != "initialize")
        if message.is_request:
            return await self._answer(request, grant, message, modern=modern)
        if not modern:  # no limit holds these up, since they are what ends a waiting call
            deliver(self._gateway, await self._session(request, grant), message)
        return request.reply(202)

    async def _answer(self, request: Request, grant: Grant, message: Message, *, modern: bool) -> None:
        gateway, settings, request.id = self._gateway, self._gateway.settings, message.id
        if "traceparent" in request.headers and "traceparent" not in message.meta:
            message.meta.update({key: request.headers[key] for key in _TRACE if key in request.headers})
        if modern:
            client = await self._sessionless(request, grant, message)
        elif message.method == "initialize":
            if gateway.runtime.store.shared:
                await gateway.check_store()
            request.reply_headers[SESSION_HEADER] = session = os.urandom(16).hex()
            client = gateway.admit(f"{grant.owner}:{session}", "session", grant)
            client.present(grant)
        else:
            client = await self._session(request, grant)
        is_stream = message.method == "subscriptions/listen"
        limit, most = (
            (gateway.streams, settings.max_sessions) if is_stream else (gateway.requests, settings.max_requests)
        )
        request.may_take_long(grace=0 if modern else settings.answer_seconds)  # in a session, leaving cancels nothing
        exchange = Exchange(
            gateway,
            client,
            grant,
            message,
            request.stream if request.takes_stream else None,
            request.connection.read_at,
        )
        with limit.place(most, *client.holders), _ending_with(grant) if is_stream else _UNLIMITED:
            reply = await exchange.run()
        if reply is None and gateway.closing.is_set():
            reply = RpcError(INTERNAL_ERROR, _CUT_SHORT).reply(message.id)
        if reply is None or request.is_streaming:
            return request.stream(reply, last=True)
        is_unknown = modern and "error" in reply and reply["error"]["code"] == METHOD_NOT_FOUND
        return request.reply(404 if is_unknown else 200, reply)  # in a session, 404 would mean that it is over

    async def _session(self, request: Request, grant: Grant) -> Client:
        """Its key begins with its owner's, so a session is of no use to anybody else."""
        session = request.headers.get(SESSION_HEADER)
        if (version := request.headers.get(VERSION_HEADER, LEGACY[-1])) not in LEGACY:
            raise unsupported(version)
        if session is None:
            raise HttpError(400, "Mcp-Session-Id is missing. Begin with initialize.")
        client = (
            await self._client(f"{grant.owner}:{session}", "session", grant) if _SESSION_ID.fullmatch(session) else None
        )
        if client is None:
            raise HttpError(404, "There is no such session. Begin again with initialize.")
        return client

    async def _sessionless(self, request: Request, grant: Grant, message: Message) -> Client:
        """A client with no session is identified by its token's owner and the name that its program gives."""
        _check_headers(request, message)
        if self._gateway.has_builtins and not grant.principal:  # a client that speaks both generations opens a session
            raise unsupported(MODERN, _NEEDS_IDENTITY, LEGACY)
        program = _digest(program_in(message.meta.get(CLIENT_KEY)))
        client = await self._client(
            f"{grant.owner}:named-{program}", "token" if grant.principal else "anonymous", grant
        )
        assert client
        if message.method == "tools/call":
            await _check_mirrored_arguments(request, message, client)
        return client

    async def _client(self, key: str, kind: Kind, grant: Grant) -> Client | None:
        """None for a session that does not exist. With a shared store, the state there is the true one."""
        gateway, state = self._gateway, None
        if is_shared := gateway.runtime.store.shared:
            state = await gateway.runtime.store.run(gateway.states.get, key)
            await gateway.bus.connected()  # or it would never get the answer to a question
        client = gateway.clients.get(key)
        if kind == "session" and (state if is_shared else client) is None:
            if client:
                gateway.dismiss(client)
            return None
        if kind != "session" and gateway.runtime.config.policy.uses_history:
            client = await self._in_its_conversation(key, kind, grant)
        client = client or gateway.admit(key, kind, grant)
        client.present(grant)
        if state:
            client.adopt(state)
            if time.time() - state.saved > gateway.settings.idle_seconds / 100:
                await client.save(lambda state: state)
        return client

    async def _in_its_conversation(self, key: str, kind: Kind, grant: Grant) -> Client:
        gateway, now = self._gateway, time.monotonic()
        if (client := gateway.clients.get(key)) and now - client.renewed < gateway.settings.idle_seconds / 100:
            return client
        conversation = await gateway.conversation_of(key)
        if (client := gateway.clients.get(key)) and client.agent.conversation_id != conversation:
            gateway.dismiss(client)
        client = gateway.clients.get(key) or gateway.admit(key, kind, grant, conversation)
        client.renewed = now
        return client


@contextmanager
def _ending_with(grant: Grant) -> Iterator[asyncio.Task[Any]]:
    """A stream must not outlive the token that opened it."""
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


def _check_headers(request: Request, message: Message) -> None:
    """A proxy in front may have routed or admitted the request by its headers, so they must say what the body does."""
    headers, field = request.headers, _NAMED_BY.get(message.method or "")
    pairs = (
        (VERSION_HEADER, headers.get(VERSION_HEADER), message.meta.get(VERSION_KEY)),
        ("mcp-method", headers.get("mcp-method"), message.method),
        ("mcp-name", _decoded(headers.get("mcp-name")), message.params.get(field) if field else None),
    )
    for header, given, stated in pairs:
        if stated is not None and given != stated:
            raise RpcError(HEADER_MISMATCH, f"The {header} header does not match the body")
    message.check_envelope()


def _decoded(value: str | None) -> str | None:
    """A value that a header cannot hold goes as `=?base64?...?=`."""
    if value is None or not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None


async def _check_mirrored_arguments(request: Request, message: Message, client: Client) -> None:
    """Only for a tool in the list, since that is where a client learns which arguments to mirror."""
    graph = client.agent.offered
    node = graph.by_name.get(str(message.params.get("name")))
    if node and node.tool and b'"x-mcp-header"' in node.tool.spec.content and node.tool in graph.resident:
        inbound = await asyncio.to_thread(importlib.import_module, "mcp.shared.inbound")  # slow, and seldom needed
        arguments = mapping(message.params.get("arguments"))
        if fault := inbound.validate_mcp_param_headers(node.tool.spec.input_schema, arguments, request.headers):
            raise RpcError(HEADER_MISMATCH, fault.message)
