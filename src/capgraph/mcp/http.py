"""The HTTP client under the SDK's transports: credentials, limits, and failures in a user's terms."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from ssl import SSLContext
from typing import Any

import httpx2
import msgspec
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from capgraph.core.diagnostics import cause_of
from capgraph.core.secrets import secret_variables
from capgraph.core.settings import ServerConfig
from capgraph.core.version import __version__
from capgraph.mcp.faults import (
    MAX_MESSAGE_BYTES,
    Fault,
    NeedsAuth,
    ServerRejected,
    Unanswered,
    Unsent,
    as_fault,
    innermost,
    too_large,
)
from capgraph.mcp.oauth import login_remedy, stored_auth
from capgraph.mcp.peer import RpcPeer
from capgraph.mcp.protocol import SESSION_HEADER, mapping
from capgraph.mcp.tokens import TokenFile
from capgraph.system.processes import spawn

SESSION_LOST = "forgot our session"

# Uncompressed, so that the limit on a message is a limit on memory.
_HEADERS = {"user-agent": f"capgraph/{__version__}", "accept-encoding": "identity"}
_WRONG_ADDRESS = 'check its `url`, and whether its `type` should be "http" or "sse"'
_REMEDIES = {400: _WRONG_ADDRESS, 403: "check its credentials", 404: _WRONG_ADDRESS, 405: _WRONG_ADDRESS}


@asynccontextmanager
async def open_http(config: ServerConfig, peer: RpcPeer) -> AsyncIterator[Any]:
    url = config.url or ""
    headers = httpx2.Headers(_HEADERS)
    headers.update(config.headers)
    headers.update(await _helper_headers(config))
    # Credentials that the user wrote down are never replaced by ours.
    static = "authorization" in headers
    auth = config.auth or (None if static else stored_auth(config))
    remedy = "check its Authorization header" if static else login_remedy(config)
    client = httpx2.AsyncClient(
        headers=headers,
        auth=auth,
        verify=await asyncio.to_thread(_tls),
        timeout=httpx2.Timeout(None, connect=config.connect_timeout),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        event_hooks={"response": [_Inspector(config, peer, None if auth else remedy)]},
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


def is_fatal(error: Exception) -> bool:
    """Whether a request's failure means that the next would fail too."""
    if isinstance(error, NeedsAuth):
        return True
    if isinstance(error, AuthorizationRequiredError):
        return error.reason != "insufficient_scope"
    return isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)


def explain(failure: Exception, config: ServerConfig) -> Fault:
    """It names the host and never the URL, which may hold a secret."""
    match innermost(failure):
        case AuthorizationRequiredError(reason="insufficient_scope", challenge=challenge) if challenge:
            TokenFile(config.url or "").want(challenge.scopes)
            return NeedsAuth(f"needs more scopes: {' '.join(challenge.scopes)}", login_remedy(config))
        case AuthorizationRequiredError():
            return NeedsAuth("needs a new login", login_remedy(config))
        case OAuthError() as error:
            return Fault(f"could not be authorised: {error}", login_remedy(config))
        case httpx2.HTTPStatusError(response=response):
            return _http_fault(response)
        case httpx2.UnsupportedProtocol() | httpx2.InvalidURL():
            return Fault("has a URL that is not a valid http or https one", "correct its `url`")
        case httpx2.LocalProtocolError():
            return Fault("has a header that HTTP does not allow", "look for a line break or an empty variable in it")
        case httpx2.ReadError() | httpx2.RemoteProtocolError():
            return Unanswered("hung up before it answered", _WRONG_ADDRESS)
        case httpx2.RequestError() as error:
            host = httpx2.URL(config.url or "").netloc.decode()
            detail = f"could not be reached at {host}: {cause_of(error)}"
            return Fault(detail, "check that it is running, and its `url`")
    return as_fault(failure)


def reword(complaint: str) -> Fault | None:
    """The SDK reports a reply that it cannot use as if the server had sent an error, at times pages long."""
    if complaint.startswith(("Failed to parse JSON response", "Failed to parse SSE message")):
        return Unanswered("sent a reply that is not valid JSON-RPC", _WRONG_ADDRESS)
    if complaint.startswith("Unexpected content type: "):
        return ServerRejected(
            f"answered with {complaint.partition(': ')[2] or 'no content'}, not with MCP", _WRONG_ADDRESS
        )
    if complaint.startswith("SSE stream ended"):
        return Unanswered("hung up before it answered", _WRONG_ADDRESS)
    return None


@cache
def _tls() -> SSLContext:
    return httpx2.create_ssl_context()


async def _helper_headers(config: ServerConfig) -> dict[str, str]:
    if not config.headers_helper:
        return {}
    argv = [*(("cmd", "/c") if sys.platform == "win32" else ("/bin/sh", "-c")), config.headers_helper]
    async with spawn(argv, cwd=config.cwd, env=_helper_environment(config)) as helper:
        printed, complaint = await helper.communicate()
    if helper.returncode:
        detail = f"has a headers helper that failed: {complaint.decode(errors='replace').strip()[-300:]}"
        raise Fault(detail, "run that command by hand")
    try:
        return msgspec.json.decode(printed, type=dict[str, str])
    except (ValueError, msgspec.DecodeError):
        raise Fault("has a headers helper that printed no headers", "have it print a JSON object of strings") from None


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


def _http_fault(response: httpx2.Response) -> Fault:
    remedy = _REMEDIES.get(response.status_code)
    return ServerRejected(f"answered HTTP {response.status_code} {response.reason_phrase}".rstrip(), remedy)


class _Inspector:
    """Sees each response before the SDK does, which would neither limit its size nor keep its status."""

    def __init__(self, config: ServerConfig, peer: RpcPeer, auth_remedy: str | None) -> None:
        """`auth_remedy` is None when the SDK holds tokens, and so deals with challenges itself."""
        self._streaming = config.transport == "sse"
        self._peer = peer
        self._auth_remedy = auth_remedy

    async def __call__(self, response: httpx2.Response) -> None:
        if response.is_error or not response.headers.get("content-type", "").startswith("text/event-stream"):
            response.stream = _Capped(response.stream)
        request, status = response.request, response.status_code
        if not response.is_error or (request.method != "POST" and not self._streaming):
            return
        if status == 401 or "insufficient_scope" in response.headers.get("www-authenticate", ""):
            if self._auth_remedy:
                self._peer.close(NeedsAuth(f"needs credentials (HTTP {status})", self._auth_remedy))
            return
        body = await response.aread()
        if self._streaming:
            self._peer.close(_http_fault(response))
        elif SESSION_HEADER in request.headers and (status == 404 or (status == 400 and b"session" in body.lower())):
            self._settle(request, Unsent(SESSION_LOST))
            self._peer.expire(Fault(SESSION_LOST))
        elif b'"jsonrpc"' not in body:
            self._settle(request, _http_fault(response))

    def _settle(self, request: httpx2.Request, fault: Fault) -> None:
        with suppress(httpx2.RequestNotRead):
            if "method" in (message := mapping(msgspec.json.decode(request.content))):  # not our answer to the server
                self._peer.settle(message.get("id"), fault)


class _Capped(httpx2.AsyncByteStream):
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
