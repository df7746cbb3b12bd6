"""WebFetch: a GET in which each hop is authorised and goes to the address that was checked. HTML becomes Markdown."""

import asyncio
import os
import re
import socket
import time
import warnings
from collections.abc import Awaitable
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urljoin

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import Connects
from capgraph.core.diagnostics import cause_of
from capgraph.core.encoding import encoding_of
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, ToolError
from capgraph.core.tools import Json
from capgraph.system.addresses import is_private
from capgraph.tools.inputs import Url
from capgraph.wire.images import as_image

if TYPE_CHECKING:
    from ssl import SSLContext

    import httpx2

T = TypeVar("T")

MAX_BYTES = 5 << 20
TIME_LIMIT = 60.0
_CONNECT_LIMIT = 10.0
_CONVERT_LIMIT = 10.0
_MAX_REDIRECTS = 10
_UNSEEN = frozenset({"script", "style", "template", "svg", "noscript", "iframe", "select", "nav"})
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


async def fetch(arguments: Json, context: Context) -> ToolResult:
    url = Url.parse(arguments["url"])
    return await asyncio.to_thread(_result, await _download(url, context), url)


class _NetworkTime:
    """The time limit of one fetch. Waiting for an approval uses none of it."""

    def __init__(self) -> None:
        self._left = TIME_LIMIT

    async def spend(self, work: Awaitable[T], url: Url) -> T:
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._left):
                return await work
        except TimeoutError:
            raise ToolError(f"Fetching {url} timed out after {TIME_LIMIT:g} s.") from None
        except OSError as error:
            raise ToolError(f"Cannot fetch {url}: {cause_of(error)}") from None
        finally:
            self._left -= time.monotonic() - start


async def _download(url: Url, context: Context) -> Page:
    """Follow redirects. The policy has allowed the first URL, but has not seen the addresses of its host."""
    time_left = _NetworkTime()
    for _ in range(_MAX_REDIRECTS + 1):
        addresses = await time_left.spend(_resolve(url.host, url.port), url)
        if not url.private and any(map(is_private, addresses)):
            private = Connects(url.host, url.port, private=True)
            await _require(private, context, f"{url.host} resolves to a private address, which was refused")
        page = await time_left.spend(_get(url, addresses), url)
        if page.location is None:
            return page
        url = _redirected(url, page.location)
        # Authorise before the look-up, which would itself tell the host's name server something.
        await _require(url.connects, context, f"The redirect to {url} was refused")
    raise ToolError(f"Gave up after {_MAX_REDIRECTS} redirects, at {url}.")


async def _resolve(host: str, port: int) -> list[str]:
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


async def _get(url: Url, addresses: list[str]) -> Page:
    """Try each address over a bare transport: no proxy, which would resolve the name again, and no cookies."""
    import httpx2  # slow to import, and every built-in's first call loads this module

    trusted = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    tls = await asyncio.to_thread(_tls_context, *trusted) if url.scheme == "https" else None
    headers = _HEADERS | {"Host": url.authority}
    extensions = {"sni_hostname": url.host, "timeout": {"connect": _CONNECT_LIMIT}}
    for address in addresses:
        try:
            request = httpx2.Request("GET", str(replace(url, host=address)), headers=headers, extensions=extensions)
            async with (
                httpx2.AsyncHTTPTransport(verify=tls or False) as transport,
                aclosing(await transport.handle_async_request(request)) as response,
            ):
                return await _page(url, response)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            failure = error
            if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                break
    raise ToolError(f"Cannot fetch {url}: {cause_of(failure)}")


@lru_cache(maxsize=1)
def _tls_context(cert_file: str | None, cert_dir: str | None) -> "SSLContext":
    """Loading the certificates takes 25 ms, so it is repeated only when the variables that name them change."""
    import httpx2

    return httpx2.create_ssl_context()


async def _page(url: Url, response: "httpx2.Response") -> Page:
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


def _result(page: Page, requested: Url) -> ToolResult:
    succeeded = 200 <= page.status < 300
    if succeeded and (image := as_image(page.body)):
        return ToolResult((image,))
    encoding = encoding_of(page.body, page.charset)
    if not encoding or page.body.startswith(b"%PDF-"):
        kind = page.media_type or "of no stated type"
        raise ToolError(f"{page.url} gave HTTP {page.status} and binary data ({kind}), which cannot be shown.")
    text = encoding.decode(page.body)
    if "html" in page.media_type or (not page.media_type and re.match(r"(?i)\s*<(!doctype html|html)", text)):
        text = _markdown(text, str(page.url))
    if not succeeded:
        return ToolResult.error(f"{page.url} gave HTTP {page.status}.\n{text[:2_000]}".rstrip())
    notes = []
    if page.url != requested:
        notes.append(f"[Redirected to {page.url}]")
    if page.cut:
        notes.append(f"[Only the first {MAX_BYTES >> 20} MB were fetched.]")
    return ToolResult.of("\n".join([*notes, text or "(no text)"]))


def _markdown(html: str, base: str) -> str:
    """The page without what a reader would not see, and with its links made absolute."""
    from bs4 import BeautifulSoup, Tag, UnusualUsageWarning  # slow to import, like httpx2
    from markdownify import MarkdownConverter

    class Converter(MarkdownConverter):
        def process_tag(self, node: Tag, parent_tags: Any = None) -> Any:
            if time.monotonic() > deadline:
                raise TimeoutError
            return super().process_tag(node, parent_tags)  # type: ignore[misc]

        def convert_a(self, el: Tag, text: str, parent_tags: Any) -> Any:
            href = str(el.attrs.pop("href", "")).strip()
            if href and not href.startswith(("#", "javascript:", "data:")):
                with suppress(ValueError):
                    el["href"] = urljoin(base, href)
            return super().convert_a(el, text, parent_tags)  # type: ignore[misc]

        def convert_img(self, el: Tag, text: str, parent_tags: Any) -> str:
            return f"(image: {el['alt']})" if el.get("alt") else ""

        def convert_title(self, el: Tag, text: str, parent_tags: Any) -> str:
            return f"{text}\n\n"

    warnings.filterwarnings("ignore", category=UnusualUsageWarning, module=__name__)  # for XHTML, or a page of one URL
    soup = BeautifulSoup(html, "lxml")  # unlike Python's parser, lxml knows which end tags may be left out
    for tag in soup.find_all(lambda tag: tag.name in _UNSEEN or tag.has_attr("hidden")):
        tag.clear()
    converter = Converter(heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False)
    deadline = time.monotonic() + _CONVERT_LIMIT
    try:
        return converter.convert_soup(soup).strip()
    except (RecursionError, TimeoutError):  # markdownify recurses, and is quadratic in the length of a list
        return soup.get_text(" ").strip()
