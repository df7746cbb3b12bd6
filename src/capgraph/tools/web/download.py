"""An HTTP GET in which every hop is authorised, and goes to the very address that was checked."""

import asyncio
import socket
import ssl
import time
from collections.abc import Awaitable
from functools import cache
from typing import TypeVar
from urllib.parse import urljoin

import httpx2
from msgspec import Struct, structs

from capgraph.core.actions import Connects
from capgraph.core.diagnostics import cause_of
from capgraph.core.ports import Context, ToolError
from capgraph.system.addresses import is_private
from capgraph.tools.web.urls import Url

T = TypeVar("T")

MAX_BYTES = 5 << 20
TIME_LIMIT = 60.0
_CONNECT_LIMIT = 10.0
_MAX_REDIRECTS = 10
_HEADERS = {
    "User-Agent": "capgraph",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8",
    "Accept-Encoding": "gzip",
}


class Page(Struct, frozen=True):
    url: Url
    status: int
    media_type: str = ""
    charset: str | None = None
    body: bytes = b""
    cut: bool = False
    location: str | None = None


class _Budget:
    """Time on the network. Waiting for an approval uses none of it."""

    def __init__(self) -> None:
        self._left = TIME_LIMIT

    async def spend(self, work: Awaitable[T], url: Url) -> T:
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._left):
                return await work
        except TimeoutError:
            raise ToolError(f"Fetching {url} timed out after {TIME_LIMIT:g} s.") from None
        except (OSError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ToolError(f"Cannot fetch {url}: {cause_of(error)}") from None
        finally:
            self._left -= time.monotonic() - start


async def download(url: Url, context: Context) -> Page:
    """The first URL has been authorised as far as its text tells."""
    budget = _Budget()
    for _ in range(_MAX_REDIRECTS + 1):
        addresses = await budget.spend(resolve(url.host, url.port), url)
        if not url.connects.private and any(map(is_private, addresses)):
            private = Connects(url.host, url.port, private=True)
            await _require(private, context, f"{url.host} resolves to a private address, which was refused")
        page = await budget.spend(_get_from_any(url, addresses), url)
        if page.location is None:
            return page
        url = _redirected(url, page.location)
        # Before the look-up, which would itself tell the host's name server something.
        await _require(url.connects, context, f"The redirect to {url} was refused")
    raise ToolError(f"Gave up after {_MAX_REDIRECTS} redirects, at {url}.")


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def _require(action: Connects, context: Context, refusal: str) -> None:
    decision = await context.authorise(action)
    if decision.verdict != "allow":
        raise ToolError(f"{refusal} ({decision}).")


def _redirected(url: Url, location: str) -> Url:
    try:
        return Url.parse(urljoin(str(url), location))
    except (ToolError, ValueError) as error:
        raise ToolError(f"{url} redirects to where it cannot be followed: {error}") from None


async def _get_from_any(url: Url, addresses: list[str]) -> Page:
    for address in addresses[:-1]:
        try:
            return await _get(url, address)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            continue
    return await _get(url, addresses[-1])


async def _get(url: Url, address: str) -> Page:
    """A bare transport: no proxy, which would resolve the name again, and no cookies, credentials or redirects."""
    request = httpx2.Request(
        "GET",
        str(structs.replace(url, host=address)),
        headers=_HEADERS | {"Host": url.authority},
        extensions={"sni_hostname": url.host, "timeout": {"connect": _CONNECT_LIMIT}},
    )
    async with httpx2.AsyncHTTPTransport(verify=await asyncio.to_thread(tls_context)) as transport:
        response = await transport.handle_async_request(request)
        try:
            return await _page(url, response)
        finally:
            await response.aclose()


async def _page(url: Url, response: httpx2.Response) -> Page:
    if response.has_redirect_location:
        return Page(url, response.status_code, location=response.headers["location"])
    body = bytearray()
    async for chunk in response.aiter_bytes():  # decompressed a piece at a time, so a bomb stops at the limit too
        body += chunk
        if len(body) > MAX_BYTES:
            break
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    cut = len(body) > MAX_BYTES
    return Page(url, response.status_code, kind, response.charset_encoding, bytes(body[:MAX_BYTES]), cut)


@cache
def tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
