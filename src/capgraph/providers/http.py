"""The client for the formats that capgraph speaks itself. It posts bytes that are already encoded."""

import asyncio
import os
import re
import ssl
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, cached_property
from json import loads
from typing import Any

import httpx2
from msgspec import DecodeError, json

from capgraph.core.diagnostics import cause_of
from capgraph.core.messages import Reply
from capgraph.core.settings import Format, ModelSettings
from capgraph.providers import environment
from capgraph.providers.client import ModelClient, OnText
from capgraph.providers.errors import ProviderError, Unreachable, error_for
from capgraph.wire.codec import encode
from capgraph.wire.registry import PROVIDERS, codec_of

_TIMEOUTS = {"timeout": {"connect": 10, "read": 600, "write": 600}}
_LINGER = 1.0
"""Seconds to wait for the end of a stream whose reply is complete. Reading to the end keeps the connection."""
_OLLAMA_PORT = 11434
_EVENT_STREAM = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")


class HttpClient(ModelClient):
    """Keeps a stack of idle transports with one connection each.

    One shared pool would scan all its connections for every request, which is quadratic with hundreds of agents.
    """

    def __init__(self, format: Format, settings: ModelSettings, api_key: str | None = None) -> None:
        self._format, self._settings, self._api_key = format, settings, api_key
        self._codec = codec_of(format)
        self._is_ollama = False
        self._idle: list[httpx2.AsyncHTTPTransport] = []

    async def send(self, body: bytes, on_text: OnText) -> Reply:
        try:
            async with self._exchange(self._request("POST", self._url, body)) as response:
                if response.status_code != 200:
                    raise self._error(_error_body(await response.aread()), response)
                return await self._read(response, on_text)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            remedy = "check --base-url, and that the server is running"
            raise Unreachable(f"cannot reach {self._address}: {cause_of(error)} ({remedy})", retry=True) from None
        except httpx2.HTTPError as error:
            raise ProviderError(f"the connection to the provider broke: {cause_of(error)}", retry=True) from None

    async def aclose(self) -> None:
        """Close the idle connections now, and each of the others when its request ends."""
        idle, self._idle = self._idle, []
        for transport in idle:
            await transport.aclose()

    async def served_context(self, model: str) -> int | None:
        """Ollama drops the start of a prompt that is too long, and only its own API tells how long that is."""
        certain = self._is_ollama or self._url.port == _OLLAMA_PORT
        if not certain and not (":" in model and self._url.host in environment.LOOPBACK):
            return None
        prefix = self._url.path.removesuffix(PROVIDERS[self._format].path).removesuffix("/v1")
        with suppress(httpx2.HTTPError, TimeoutError, ValueError, LookupError, TypeError, AttributeError):
            request = self._request("GET", self._url.copy_with(path=f"{prefix}/api/ps"))
            async with asyncio.timeout(5), self._exchange(request) as response:
                for each in json.decode(await response.aread())["models"]:
                    if (each.get("name") or each["model"]).lower() in (model.lower(), f"{model.lower()}:latest"):
                        return int(each["context_length"])
        return 0 if certain and not model.endswith("cloud") else None

    @cached_property
    def _endpoint(self) -> environment.Endpoint:
        return environment.endpoint(self._format, self._settings, self._api_key)

    @cached_property
    def _url(self) -> httpx2.URL:
        try:
            url = httpx2.URL(self._endpoint.url)
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
            raise ProviderError("the base URL is not an HTTP address (write it like http://127.0.0.1:8080/v1)")
        return url

    @property
    def _address(self) -> str:
        """The URL for messages, without a password or a query, which may hold a key."""
        return str(self._url.copy_with(userinfo=b"", query=None))

    def _request(self, method: str, url: httpx2.URL, body: bytes | None = None) -> httpx2.Request:
        headers = self._endpoint.headers
        request = httpx2.Request(method, url, content=body, headers=headers, extensions=_TIMEOUTS)
        if url.userinfo and "authorization" not in headers:
            next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
        return request

    @asynccontextmanager
    async def _exchange(self, request: httpx2.Request) -> AsyncIterator[httpx2.Response]:
        idle = self._idle
        transport = idle.pop() if idle else _transport(request.url)
        try:
            response = await transport.handle_async_request(request)
            response.request = request
            try:
                yield response
            finally:
                await response.aclose()
        finally:
            if idle is self._idle:
                idle.append(transport)
            else:  # the client was closed meanwhile
                await transport.aclose()

    async def _read(self, response: httpx2.Response, on_text: OnText) -> Reply:
        """The first bytes tell a stream from one JSON answer, because servers label each as the other."""
        chunks, start = response.aiter_bytes(), b""
        while len(start.lstrip()) < len(b"event:") and (chunk := await anext(chunks, b"")):
            start += chunk
        if _EVENT_STREAM.match(start):
            return await self._read_stream(start, chunks, response.request, on_text)
        body = start + b"".join([chunk async for chunk in chunks])
        if not body.strip():
            raise _cut_short()
        with self._parsing(body.decode(errors="replace")) as text:
            reply = self._codec.read_reply(self._checked(_decode(text)))
        if reply.text:
            on_text(reply.text)
        return reply

    async def _read_stream(
        self, start: bytes, rest: AsyncIterator[bytes], request: httpx2.Request, on_text: OnText
    ) -> Reply:
        stream, shown, at_end = self._codec.stream(), False, False

        async def body() -> AsyncIterator[bytes]:
            nonlocal at_end
            yield start.removeprefix(b"\xef\xbb\xbf").lstrip()
            async for chunk in rest:
                yield chunk
            at_end = True
            yield b"\n\n"  # the last event may lack its blank line

        labelled = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body(), request=request)
        try:
            async with asyncio.timeout(None) as deadline:
                async for event in httpx2.EventSource(labelled, max_event_size=None):
                    text, data = "", event.data.strip()
                    if data == "[DONE]":
                        stream.done = True
                    elif data and (data.endswith("}") or not at_end):  # else the stream was cut in mid-event
                        with self._parsing(data, retry=at_end):
                            text = stream.feed(self._checked(_decode(data)))
                    if text:
                        shown = True
                        on_text(text)
                    if stream.done and deadline.when() is None:
                        deadline.reschedule(asyncio.get_running_loop().time() + _LINGER)
        except (httpx2.HTTPError, TimeoutError):
            if not stream.done:
                raise
        if not stream.done:
            raise _cut_short()
        with self._parsing("a stream with parts missing"):
            reply = self._codec.read_reply(stream.payload())
        if reply.text and not shown:  # the text came only in the closing events
            on_text(reply.text)
        return reply

    def _checked(self, payload: Any) -> Any:
        """Raise the error that an event or an unstreamed answer reports, in any format."""
        response = payload.get("response") or payload
        failed = payload.get("type") in ("error", "response.failed") or response.get("status") == "failed"
        if failed or response.get("error"):
            raise self._error(response)
        for choice in payload.get("choices") or ():
            if choice.get("error"):
                raise self._error(choice)
        self._is_ollama |= payload.get("system_fingerprint") == "fp_ollama"
        return payload

    def _error(self, payload: Any, response: httpx2.Response | None = None) -> ProviderError:
        status, headers = (response.status_code, response.headers) if response else (None, {})
        return error_for(status, payload, headers, self._address, self._endpoint.key)

    @contextmanager
    def _parsing(self, text: str, *, retry: bool = False) -> Iterator[str]:
        try:
            yield text
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"{self._address} did not answer in the {self._format} format"
            raise ProviderError(f"{problem}: {text[:120]!r} (check --provider and --base-url)", retry=retry) from None


def _cut_short() -> ProviderError:
    return ProviderError("the provider's stream ended before the reply did", retry=True)


def _decode(text: str) -> Any:
    """Raises `ValueError` for what is not JSON. Half a surrogate pair, which msgspec refuses, becomes `?`."""
    try:
        return json.decode(text)
    except DecodeError:
        return json.decode(encode(loads(text)))


def _error_body(body: bytes) -> Any:
    text = body.decode(errors="replace")
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return text


def _transport(url: httpx2.URL) -> httpx2.AsyncHTTPTransport:
    try:
        limits = httpx2.Limits(keepalive_expiry=60)
        return httpx2.AsyncHTTPTransport(verify=_tls(url.scheme == "https"), proxy=_proxy(url), limits=limits)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise ProviderError(f"cannot set up a connection: {error} (check HTTPS_PROXY and SSL_CERT_FILE)") from None


@cache
def _tls(needed: bool) -> ssl.SSLContext:
    """Loading the trusted certificates is slow, so plain HTTP gets a context that trusts nothing."""
    return httpx2.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _proxy(url: httpx2.URL) -> str | None:
    unset = sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ)
    if unset or url.host in environment.LOOPBACK:
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
