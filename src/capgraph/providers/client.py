"""A streaming client for each of the three model APIs. It sends bytes that are already prepared."""

import asyncio
import os
import random
from collections.abc import Callable
from typing import TYPE_CHECKING

from capgraph.core.diagnostics import cause_of
from capgraph.core.messages import Reply
from capgraph.core.settings import Format
from capgraph.providers.connections import Connections
from capgraph.providers.errors import ContextFull, ProviderError, refusal
from capgraph.providers.reading import Reading, decoded
from capgraph.providers.settings import ENDPOINTS, TOKEN_VARIABLE
from capgraph.wire.thread import Prepared

if TYPE_CHECKING:
    import httpx2

__all__ = ["ContextFull", "Provider", "ProviderError"]

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8.0
_LONGEST_RETRY_AFTER = 300.0
_LINGER = 1.0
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
        headers = self._headers()
        attempt = 0
        while True:
            reading = Reading(self.format, self._connections.address, self._key_variable, on_text)
            try:
                return await self._attempt(prepared.body, headers, reading, attempt)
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

    async def _attempt(self, body: bytes, headers: dict[str, str], reading: Reading, number: int) -> Reply:
        import httpx2

        try:
            async with self._connections.post(body, headers) as response:
                if response.status_code != 200:
                    raise self._refusal(response, await response.aread())
                if "event-stream" not in response.headers.get("content-type", ""):
                    return reading.whole(await response.aread())
                await _drain(response, reading)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            remedy = "check --base-url, and that the server is running"
            message = f"cannot reach {self._connections.address}: {cause_of(error)} ({remedy})"
            raise ProviderError(message, retry=number < _CONNECT_RETRIES) from None
        except (httpx2.HTTPError, TimeoutError) as error:
            if not reading.done:
                raise ProviderError(f"the connection to the provider broke: {cause_of(error)}", retry=True) from None
        return reading.finish()

    def _refusal(self, response: "httpx2.Response", body: bytes) -> ProviderError:
        try:
            payload = decoded(body)
        except (ValueError, RecursionError):
            payload = body.decode(errors="replace")
        return refusal(response.status_code, payload, response.headers, self._connections.address, self._key_variable)


async def _drain(response: "httpx2.Response", reading: Reading) -> None:
    """Read to the end, so that the connection can be used again, but not for long once the reply is whole."""
    async with asyncio.timeout(None) as deadline:
        async for chunk in response.aiter_bytes():
            reading.feed(chunk)
            if reading.done and deadline.when() is None:
                deadline.reschedule(asyncio.get_running_loop().time() + _LINGER)


def _credentials(format: Format, key: str, named_variable: str | None) -> dict[str, str]:
    key = key.strip()
    if format == "anthropic" and key:
        return {"x-api-key": key}
    if format == "anthropic" and not named_variable:
        key = os.environ.get(TOKEN_VARIABLE, "").strip()
    return {"authorization": f"Bearer {key}"} if key else {}


def _backoff(attempt: int) -> float:
    return min(_FIRST_DELAY * 2.0**attempt, _LONGEST_DELAY) * random.uniform(0.75, 1)
