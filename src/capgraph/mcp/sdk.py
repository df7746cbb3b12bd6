"""The transports that the official SDK provides: streamable HTTP, SSE and in-process.

A bridge carries messages between our JSON-RPC peer and the SDK's streams. We give the SDK its HTTP client, so that we
choose the credentials, limit what is read, and can report a failure in a user's terms.
"""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import anyio
import httpx2
import msgspec
from mcp.client._memory import InMemoryTransport
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError
from mcp.shared.inbound import encode_header_value, mcp_param_headers, x_mcp_header_map
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp_types import JSONRPCError, jsonrpc_message_adapter

from capgraph.core.diagnostics import cause_of
from capgraph.core.json_values import as_dict
from capgraph.core.secrets import secret_variables
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json
from capgraph.core.version import __version__
from capgraph.mcp.client import McpClient
from capgraph.mcp.errors import (
    NeedsAuth,
    NoReply,
    NotSent,
    ServerError,
    ServerRejected,
    as_server_error,
    innermost,
    too_large,
)
from capgraph.mcp.jsonrpc import decode
from capgraph.mcp.oauth import login_remedy, stored_auth
from capgraph.mcp.protocol import MAX_MESSAGE_BYTES, NAMED_BY, SESSION_HEADER, VERSION_HEADER, VERSION_KEY
from capgraph.mcp.tokens import TokenFile
from capgraph.system.processes import spawn

_CLOSE_SECONDS = 2.5
# Uncompressed, so that the limit on a message is a limit on memory.
_HEADERS = {"user-agent": f"capgraph/{__version__}", "accept-encoding": "identity"}
_SESSION_LOST = "forgot our session"
_WRONG_ADDRESS = 'check its `url`, and whether its `type` should be "http" or "sse"'
_REMEDIES = {400: _WRONG_ADDRESS, 403: "check its credentials", 404: _WRONG_ADDRESS, 405: _WRONG_ADDRESS}

_tls_context = cache(httpx2.create_ssl_context)

# The SDK logs tracebacks for failures that we report ourselves. With no handler at all, Python would print them.
logging.getLogger("mcp").addHandler(logging.NullHandler())


@asynccontextmanager
async def open_through_sdk(
    config: ServerConfig, client: McpClient, input_schema: Callable[[str], Json]
) -> AsyncIterator[None]:
    bridge = _SdkBridge(config, client, input_schema)
    task = asyncio.create_task(bridge.run())  # a task of its own keeps the SDK's cancel scopes from cancelling ours
    try:
        yield
    finally:
        bridge.outbox.put_nowait(None)
        try:
            await asyncio.wait([task], timeout=_CLOSE_SECONDS if client.peer.has_received else 0)
        finally:
            while task.cancel():
                await asyncio.wait([task], timeout=0.5)


class _SdkBridge:
    def __init__(self, config: ServerConfig, client: McpClient, input_schema: Callable[[str], Json]) -> None:
        self._config, self._client, self._peer, self._input_schema = config, client, client.peer, input_schema
        self.outbox: asyncio.Queue[SessionMessage | None] = asyncio.Queue()
        self._auth_remedy: str | None = None
        """What to do about a challenge. None when the HTTP client holds tokens, and so answers challenges itself."""
        self._peer.send = self._send

    async def run(self) -> None:
        config = self._config
        try:
            transport = InMemoryTransport(config.instance) if config.transport == "in-process" else self._open_http()
            async with transport as (incoming, outgoing), anyio.create_task_group() as group:
                group.start_soon(self._read, incoming)
                while message := await self.outbox.get():
                    await outgoing.send(message)
                group.cancel_scope.cancel()
        except Exception as error:
            self._peer.close(_explain(error, config))

    def _send(self, message: Json) -> None:
        metadata = ClientMessageMetadata(headers=self._headers_for(message) if self._config.transport == "http" else {})
        self.outbox.put_nowait(SessionMessage(jsonrpc_message_adapter.validate_python(message), metadata))

    def _headers_for(self, message: Json) -> dict[str, str]:
        """From 2026-07-28, a request repeats in its headers what a proxy may route by."""
        params = message.get("params", {})
        if (version := params.get("_meta", {}).get(VERSION_KEY)) is None:
            return {VERSION_HEADER: self._client.version} if self._client.version else {}
        headers = {VERSION_HEADER: version, "mcp-method": (method := message["method"])}
        if method in NAMED_BY:
            headers["mcp-name"] = encode_header_value(params[NAMED_BY[method]])
        if method == "tools/call":
            headers |= mcp_param_headers(x_mcp_header_map(self._input_schema(params["name"])), params["arguments"])
        return headers

    async def _read(self, incoming: Any) -> None:
        with suppress(anyio.ClosedResourceError):
            async for item in incoming:
                if not isinstance(item, SessionMessage):  # the SDK could not parse it
                    continue
                if isinstance(item.message, JSONRPCError):
                    self._receive_error(item.message, item.metadata)
                else:
                    self._peer.receive(dict(item.message))
        self._peer.close(ServerError("closed the connection"))

    def _receive_error(self, message: JSONRPCError, metadata: object) -> None:
        """The SDK reports a failure of the transport as an error of its own making, and mostly attaches the cause."""
        cause = getattr(metadata, "cause", None)
        if getattr(metadata, "error_type", None) is SessionNotFoundError:
            self._peer.settle(message.id, NoReply(_SESSION_LOST))
            self._peer.expire(ServerError(_SESSION_LOST))
        elif cause and _is_fatal(cause):
            self._peer.close(_explain(cause, self._config))
        elif error := _explain(cause, self._config) if cause else _reword(message.error.message):
            self._peer.settle(message.id, error)
        else:
            self._peer.receive({"id": message.id, "error": dict(message.error)})

    # HTTP

    @asynccontextmanager
    async def _open_http(self) -> AsyncIterator[Any]:
        config, url, headers = self._config, self._config.url or "", httpx2.Headers(_HEADERS)
        headers.update(config.headers)
        headers.update(await _helper_headers(config))
        auth: httpx2.Auth | None = None
        if config.auth:
            auth = _BearerAuth(config.auth)
        elif "authorization" in headers:  # a stored login never replaces credentials that the user wrote down
            self._auth_remedy = "check its Authorization header"
        elif not (auth := stored_auth(config)):
            self._auth_remedy = login_remedy(config)
        client = httpx2.AsyncClient(
            headers=headers,
            auth=auth,
            verify=await asyncio.to_thread(_tls_context),
            timeout=httpx2.Timeout(None, connect=config.connect_timeout),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
            event_hooks={"response": [self._inspect]},
        )
        if config.transport == "sse":
            events = sse_client(url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=MAX_MESSAGE_BYTES)
            async with events as streams:
                yield streams
        else:
            posts = streamable_http_client(
                url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            )
            async with client, posts as streams:
                yield streams

    async def _inspect(self, response: httpx2.Response) -> None:
        """See each response before the SDK does, which would neither limit its size nor keep its status."""
        if response.is_error or not response.headers.get("content-type", "").startswith("text/event-stream"):
            response.stream = _LimitedStream(response.stream)
        request, status, is_sse = response.request, response.status_code, self._config.transport == "sse"
        if not response.is_error or (request.method != "POST" and not is_sse):
            return
        if status == 401 or "insufficient_scope" in response.headers.get("www-authenticate", ""):
            if self._auth_remedy:
                self._peer.close(NeedsAuth(f"needs credentials (HTTP {status})", self._auth_remedy))
            return
        body = await response.aread()
        if is_sse:
            self._peer.close(_status_error(response))
        elif SESSION_HEADER in request.headers and (status == 404 or (status == 400 and b"session" in body.lower())):
            self._fail(request, NotSent(_SESSION_LOST))
            self._peer.expire(ServerError(_SESSION_LOST))
        elif b'"jsonrpc"' not in body:
            self._fail(request, _status_error(response))

    def _fail(self, request: httpx2.Request, error: ServerError) -> None:
        with suppress(httpx2.RequestNotRead):
            if "method" in (message := as_dict(decode(request.content))):  # our responses use the server's ids
                self._peer.settle(message.get("id"), error)


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise too_large()
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _BearerAuth(httpx2.Auth):
    def __init__(self, get_token: Callable[[str | None], Awaitable[str]]) -> None:
        self._get_token = get_token

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        """A 401 means that the request did not run, so it is sent once more with a new token."""
        token = None
        for _ in range(2):
            token = await self._get_token(token)
            request.headers["authorization"] = f"Bearer {token}"
            if (yield request).status_code != 401:
                return
        raise NeedsAuth("does not accept the token that the issuer gave for you", "check its `oauth.audience`")


async def _helper_headers(config: ServerConfig) -> dict[str, str]:
    if not config.headers_helper:
        return {}
    argv = [*(("cmd", "/c") if sys.platform == "win32" else ("/bin/sh", "-c")), config.headers_helper]
    async with spawn(argv, cwd=config.cwd, env=_helper_environment(config)) as helper:
        stdout, stderr = await helper.communicate()
    if helper.returncode:
        detail = f"has a headers helper that failed: {stderr.decode(errors='replace').strip()[-300:]}"
        raise ServerError(detail, "run that command by hand")
    with suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(stdout, type=dict[str, str])
    raise ServerError("has a headers helper that printed no headers", "have it print a JSON object of strings")


def _helper_environment(config: ServerConfig) -> dict[str, str]:
    """A project's helper was not written by the user, so it gets none of their secrets, not even inside the URL."""
    secrets = secret_variables(os.environ) if config.from_project else ()
    url = config.url or ""
    for name in secrets:
        url = url.replace(os.environ[name], "REDACTED")
    return {
        **{name: value for name, value in os.environ.items() if name not in secrets},
        **config.project_variables,
        "CLAUDE_CODE_MCP_SERVER_NAME": config.name,
        "CLAUDE_CODE_MCP_SERVER_URL": url,
    }


# Failures


def _is_fatal(error: Exception) -> bool:
    """Whether one request's failure means that the next would fail too."""
    if isinstance(error, AuthorizationRequiredError):
        return error.reason != "insufficient_scope"
    return isinstance(error, NeedsAuth | httpx2.ConnectError | httpx2.ConnectTimeout)


def _explain(failure: Exception, config: ServerConfig) -> ServerError:
    """A message names the host and never the URL, which may hold a secret."""
    match innermost(failure):
        case AuthorizationRequiredError(reason="insufficient_scope", challenge=challenge) if challenge:
            TokenFile(config.url or "").want(challenge.scopes)
            return NeedsAuth(f"needs more scopes: {' '.join(challenge.scopes)}", login_remedy(config))
        case AuthorizationRequiredError():
            return NeedsAuth("needs a new login", login_remedy(config))
        case OAuthError() as error:
            return ServerError(f"could not be authorised: {error}", login_remedy(config))
        case httpx2.HTTPStatusError(response=response):
            return _status_error(response)
        case httpx2.UnsupportedProtocol() | httpx2.InvalidURL():
            return ServerError("has a URL that is not a valid http or https one", "correct its `url`")
        case httpx2.LocalProtocolError():
            remedy = "look for a line break or an empty variable in it"
            return ServerError("has a header that HTTP does not allow", remedy)
        case httpx2.ReadError() | httpx2.RemoteProtocolError():
            return NoReply("hung up before it answered", _WRONG_ADDRESS)
        case httpx2.RequestError() as error:
            host = httpx2.URL(config.url or "").netloc.decode()
            detail = f"could not be reached at {host}: {cause_of(error)}"
            return ServerError(detail, "check that it is running, and its `url`")
    return as_server_error(failure)


def _reword(message: str) -> ServerError | None:
    """The SDK reports a reply that it cannot use as if the server had sent an error, at times pages long."""
    if message.startswith(("Failed to parse JSON response", "Failed to parse SSE message")):
        return NoReply("sent a reply that is not valid JSON-RPC", _WRONG_ADDRESS)
    if message.startswith("Unexpected content type: "):
        content_type = message.partition(": ")[2] or "no content"
        return ServerRejected(f"answered with {content_type}, not with MCP", _WRONG_ADDRESS)
    if message.startswith("SSE stream ended"):
        return NoReply("hung up before it answered", _WRONG_ADDRESS)
    return None


def _status_error(response: httpx2.Response) -> ServerError:
    remedy = _REMEDIES.get(response.status_code)
    return ServerRejected(f"answered HTTP {response.status_code} {response.reason_phrase}".rstrip(), remedy)
