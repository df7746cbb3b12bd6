"""A streaming client for each of the three model APIs. It sends bytes that are already prepared."""

import asyncio
import os
import random
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import DecodeError, json

from capgraph.core.messages import Reply
from capgraph.core.settings import Format
from capgraph.providers.connections import Connections
from capgraph.providers.errors import ContextFull, ProviderError, refusal
from capgraph.providers.settings import ENDPOINTS, TOKEN_VARIABLE
from capgraph.providers.streams import STREAMS, ServerSentEvents, error_in
from capgraph.wire.dialects import DIALECTS
from capgraph.wire.projection import encode
from capgraph.wire.thread import Prepared

if TYPE_CHECKING:
    import httpx2

__all__ = ["ContextFull", "Provider", "ProviderError"]

_T = TypeVar("_T")

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8.0
_LONGEST_RETRY_AFTER = 300.0
_CONNECT_RETRIES = 2
"""Fewer, because an address that nothing answers at is more often wrong than busy."""


class Provider:
    """One API at one address. Any number of agents may use it at once.

    A key comes from `api_key`, else from the variable `api_key_env`, else from the provider's usual variable.
    """

    def __init__(
        self,
        format: Format,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_env: str | None = None,
        retries: int = 5,
        timeout: float = 600,
    ) -> None:
        endpoint = ENDPOINTS[format]
        self.format = format
        self.base_url = (base_url or os.environ.get(endpoint.url_variable) or endpoint.base_url).rstrip("/")
        self._key_variable = api_key_env or endpoint.key_variable
        self._credentials = _credentials(format, api_key or os.environ.get(self._key_variable, ""), api_key_env)
        self._retries = retries
        self._connections = Connections(self.base_url + endpoint.path, timeout)

    async def complete(
        self,
        prepared: Prepared,
        *,
        on_text: Callable[[str], None] | None = None,
        on_retry: Callable[[str, float], None] | None = None,
    ) -> Reply:
        """The model's reply. `on_retry` gets the cause and the delay; text given to `on_text` before it is void."""
        headers = {**self._headers(), **prepared.headers}
        attempt = 0
        while True:
            try:
                return await self._attempt(prepared.body, headers, on_text or _ignore, attempt)
            except ProviderError as error:
                delay = _backoff(attempt) if error.retry_after is None else error.retry_after
                if not error.retry or attempt >= self._retries:
                    raise
                if delay > _LONGEST_RETRY_AFTER:
                    raise ProviderError(f"{error} (try again in {delay:.0f} s)", status=error.status) from None
                if on_retry:
                    on_retry(str(error), delay)
            await asyncio.sleep(delay)
            attempt += 1

    async def aclose(self) -> None:
        await self._connections.aclose()

    def _headers(self) -> dict[str, str]:
        if not self._credentials and self.base_url == ENDPOINTS[self.format].base_url:
            raise ProviderError(
                f"no API key: set {self._key_variable}, or give --base-url for a server that needs none"
            )
        if not all(value.isascii() and value.isprintable() for value in self._credentials.values()):
            raise ProviderError(f"the key in {self._key_variable} has characters that no key has (copy it again)")
        version = {"anthropic-version": "2023-06-01"} if self.format == "anthropic" else {}
        return {"content-type": "application/json", "user-agent": "capgraph", **version, **self._credentials}

    async def _attempt(
        self, body: bytes, headers: dict[str, str], on_text: Callable[[str], None], number: int
    ) -> Reply:
        import httpx2

        try:
            async with self._connections.post(body, headers) as response:
                if response.status_code == 200 and "event-stream" in response.headers.get("content-type", ""):
                    return await self._streamed(response, on_text)
                return self._whole(response, await response.aread(), on_text)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            remedy = "check --base-url, and that the server is running"
            message = f"cannot reach {self._connections.address}: {_cause(error)} ({remedy})"
            raise ProviderError(message, retry=number < _CONNECT_RETRIES) from None
        except httpx2.HTTPError as error:
            raise ProviderError(f"the connection to the provider broke: {_cause(error)}", retry=True) from None

    async def _streamed(self, response: "httpx2.Response", on_text: Callable[[str], None]) -> Reply:
        import httpx2

        events, stream, ended = ServerSentEvents(), STREAMS[self.format](), False

        def take(chunk: bytes) -> None:
            nonlocal ended
            for data in events.feed(chunk):
                if data == b"[DONE]":
                    ended = self.format == "openai-chat"
                elif data and (text := self._understood(data, stream.feed)):
                    on_text(text)

        try:
            async for chunk in response.aiter_bytes():
                take(chunk)
        except httpx2.HTTPError:
            if not (stream.done or ended):
                raise
        with suppress(_Garbled):
            take(b"\n\n")  # a last event that lacks its blank line, or half of one
        if not (stream.done or ended):
            raise ProviderError("the provider's stream ended before the reply did", retry=True)
        return self._understood(b"{}", lambda _: DIALECTS[self.format].read_reply(stream.payload()))

    def _whole(self, response: "httpx2.Response", body: bytes, on_text: Callable[[str], None]) -> Reply:
        if response.status_code != 200:
            payload: Any = body[:2000].decode(errors="replace")
            with suppress(DecodeError, UnicodeError):
                payload = json.decode(body)
            raise refusal(response.status_code, payload, response.headers, self._key_variable)
        reply = self._understood(body, DIALECTS[self.format].read_reply)
        if reply.text:
            on_text(reply.text)
        return reply

    def _understood(self, data: bytes, read: Callable[[Any], _T]) -> _T:
        try:
            payload = _decoded(data)
            if error := error_in(payload):
                raise refusal(None, error, {}, self._key_variable)
            return read(payload)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            what = f"{self._connections.address} did not answer in the {self.format} format"
            raise _Garbled(f"{what}: {data[:120]!r} (check --provider and --base-url)") from None


class _Garbled(ProviderError):
    """An answer that is not of the format."""


def _decoded(data: bytes) -> Any:
    try:
        return json.decode(data)
    except (DecodeError, UnicodeError):  # half a character is no reason to lose a reply
        from json import loads

        return json.decode(encode(loads(data.decode(errors="replace"))))


def _credentials(format: Format, key: str, named_variable: str | None) -> dict[str, str]:
    key = key.strip()
    if format == "anthropic" and key:
        return {"x-api-key": key}
    if format == "anthropic" and not named_variable:
        key = os.environ.get(TOKEN_VARIABLE, "").strip()
    return {"authorization": f"Bearer {key}"} if key else {}


def _backoff(attempt: int) -> float:
    return min(_FIRST_DELAY * 2.0**attempt, _LONGEST_DELAY) * random.uniform(0.75, 1)


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__


def _ignore(text: str) -> None:
    pass
