"""HTTP connections to one address, kept for reuse."""

import os
import re
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING

from capgraph.providers.errors import ProviderError

if TYPE_CHECKING:
    import ssl

    import httpx2

_CONNECT_TIMEOUT = 10
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Connections:
    """A stack of idle transports with one connection each.

    A single shared pool would scan all its connections for every request, which is quadratic with hundreds of agents.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self.address = re.sub(r"(?<=//)[^/]*@", "", url)
        """The URL without any password in it."""
        self._timeouts = {"connect": _CONNECT_TIMEOUT, "read": timeout, "write": timeout}
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._generation = 0

    @asynccontextmanager
    async def post(self, body: bytes, headers: Mapping[str, str]) -> AsyncIterator["httpx2.Response"]:
        request, generation = self._request(body, headers), self._generation
        transport = self._idle.pop() if self._idle else _transport(request.url)
        try:
            response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        finally:
            if generation == self._generation:
                self._idle.append(transport)
            else:
                await transport.aclose()

    async def aclose(self) -> None:
        """Close the idle connections now, and each of the others when its request ends."""
        idle, self._idle = self._idle, []
        self._generation += 1
        for transport in idle:
            await transport.aclose()

    def _request(self, body: bytes, headers: Mapping[str, str]) -> "httpx2.Request":
        import httpx2

        try:
            url = httpx2.URL(self._url)
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
            raise ProviderError("the base URL is not an HTTP address (write it like http://127.0.0.1:8080/v1)")
        request = httpx2.Request("POST", url, content=body, headers=headers, extensions={"timeout": self._timeouts})
        if url.userinfo and "authorization" not in headers:
            next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
        return request


def _transport(url: "httpx2.URL") -> "httpx2.AsyncHTTPTransport":
    import httpx2

    try:
        limits = httpx2.Limits(keepalive_expiry=60)
        return httpx2.AsyncHTTPTransport(verify=_tls(url.scheme == "https"), proxy=_proxy(url), limits=limits)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise ProviderError(f"cannot set up a connection: {error} (check HTTPS_PROXY and SSL_CERT_FILE)") from None


@cache
def _tls(needed: bool) -> "ssl.SSLContext":
    """Loading the trusted certificates is slow, so plain HTTP gets a context that trusts nothing."""
    import ssl

    import httpx2

    return httpx2.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _proxy(url: "httpx2.URL") -> str | None:
    unset = sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ)
    if unset or url.host in _LOOPBACK:
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
