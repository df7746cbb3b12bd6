"""The client for the formats that capgraph speaks itself. It posts bytes that are already encoded."""

import asyncio
import os
import re
import ssl
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache, cached_property
from json import loads
from typing import Any

import httpx2
from msgspec import DecodeError, json

from capgraph.core.diagnostics import cause_of
from capgraph.core.messages import Reply
from capgraph.core.settings import Format, ModelSettings
from capgraph.providers import environment
from capgraph.providers.client import ModelClient, OnText, partial_usage
from capgraph.providers.connection import CONNECT_SECONDS, IDLE_SECONDS, SILENCE_SECONDS, Connection
from capgraph.providers.errors import ProviderError, Unreachable, error_for
from capgraph.wire.formats.codec import Stream, encode
from capgraph.wire.formats.registry import CODECS

_TIMEOUTS = {"timeout": {"connect": CONNECT_SECONDS, "read": SILENCE_SECONDS, "write": SILENCE_SECONDS}}
_LINGER = 1.0
"""Seconds to wait for the end of a stream whose reply is complete. Reading to the end keeps the connection."""
_OLLAMA_PORT = 11434
_EVENT_STREAM = re.compile(r"(data|event|id|retry|):")
_EVENT_STREAM_TYPE = httpx2.Headers({"content-type": "text/event-stream"})
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What a codec raises for JSON of another shape."""


class HttpClient(ModelClient):
    """Keeps a stack of idle transports with one connection each.

    One shared pool would scan all its connections for every request, which is quadratic with hundreds of agents.
    """

    def __init__(self, format: Format, settings: ModelSettings, api_key: str | None = None) -> None:
        self._format, self._settings, self._api_key = format, settings, api_key
        self._codec = CODECS[format]
        self._is_ollama = False
        self._idle: list[httpx2.AsyncBaseTransport] = []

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
            raise _broken(error) from None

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
        prefix = self._url.path.removesuffix(self._codec.API.path).removesuffix("/v1")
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
    def _headers(self) -> httpx2.Headers:
        return httpx2.Headers(self._endpoint.headers)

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
        request = httpx2.Request(method, url, content=body, headers=self._headers, extensions=_TIMEOUTS)
        if url.userinfo and "authorization" not in self._headers:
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
        """Read a stream or a JSON answer. Go by the body's start, since servers send the wrong content type."""
        response.encoding = "utf-8-sig"  # JSON and event streams are UTF-8, whatever the header says
        rest, start = response.aiter_text(), ""
        while len(start) < len("event:") and (text := await anext(rest, None)) is not None:
            start = (start + text).lstrip()
        stream: Stream | None = None
        shown = False
        if _EVENT_STREAM.match(start):
            body, stream = "a stream with parts missing", self._codec.stream()
            try:
                shown = await self._gather(stream, _EventStream(start, rest, response.request), on_text)
            except ProviderError as error:
                with suppress(*_MALFORMED):
                    error.usage = partial_usage(self._codec.read_reply, stream.payload())
                raise
        elif not (body := start + "".join([text async for text in rest])):
            raise _cut_short()
        try:
            reply = self._codec.read_reply(stream.payload() if stream else self._checked(_decode(body)))
        except _MALFORMED:
            raise self._garbled(body) from None
        if reply.text and not shown:
            on_text(reply.text)
        return reply

    async def _gather(self, stream: Stream, source: "_EventStream", on_text: OnText) -> bool:
        """Feed the stream to its end, and say whether any of its text was shown on the way."""
        shown = done = False
        try:
            async with asyncio.timeout(None) as deadline:
                async for event in httpx2.EventSource(source, max_event_size=None):
                    data = event.data.strip()
                    if data not in ("", "[DONE]") and (text := self._feed(stream, data, may_be_cut=source.at_end)):
                        shown = True
                        on_text(text)
                    done = done or stream.done or data == "[DONE]"
                    if done and deadline.when() is None:
                        deadline.reschedule(asyncio.get_running_loop().time() + _LINGER)
        except (httpx2.HTTPError, TimeoutError) as error:
            if not done:
                raise _broken(error) from None
        if not done:
            raise _cut_short()
        return shown

    def _feed(self, stream: Stream, data: str, *, may_be_cut: bool) -> str:
        try:
            return stream.feed(self._checked(_decode(data)))
        except _MALFORMED:
            if may_be_cut:
                return ""
            raise self._garbled(data) from None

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

    def _garbled(self, text: str) -> ProviderError:
        problem = f"{self._address} did not answer in the {self._format} format"
        return ProviderError(f"{problem}: {text[:120]!r} (check --provider and --base-url)")


class _EventStream(httpx2.Response):
    """What `httpx2.EventSource` reads: a body whose start is already taken, under the content type that it demands."""

    def __init__(self, start: str, rest: AsyncIterator[str], request: httpx2.Request) -> None:
        super().__init__(200, headers=_EVENT_STREAM_TYPE, stream=httpx2.AsyncByteStream(), request=request)
        self._start, self._rest = start, rest
        self.at_end = False

    async def aiter_text(self, chunk_size: int | None = None) -> AsyncGenerator[str, None]:
        yield self._start
        async for text in self._rest:
            yield text
        self.at_end = True
        yield "\n\n"  # the last event may lack its blank line


def _broken(error: Exception) -> ProviderError:
    return ProviderError(f"the connection to the provider broke: {cause_of(error)}", retry=True)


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


def _transport(url: httpx2.URL) -> httpx2.AsyncBaseTransport:
    try:
        tls = _tls() if url.scheme == "https" else None
        if proxy := _proxy(url):
            limits = httpx2.Limits(keepalive_expiry=IDLE_SECONDS)
            return httpx2.AsyncHTTPTransport(verify=tls or _tls(), proxy=proxy, limits=limits)
        return Connection(tls)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise ProviderError(f"cannot set up a connection: {error} (check HTTPS_PROXY and SSL_CERT_FILE)") from None


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _proxy(url: httpx2.URL) -> str | None:
    unset = sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ)
    if unset or url.host in environment.LOOPBACK:
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
