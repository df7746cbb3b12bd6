"""What every model client does: send a prepared request, and retry transient failures."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from capgraph.core.messages import Reply, Usage
from capgraph.core.tools import Json, estimate_tokens
from capgraph.providers.errors import ProviderError, Unreachable
from capgraph.wire.formats.codec import GenerationFailed, encode
from capgraph.wire.message_thread import ModelRequest

OnText = Callable[[str], None]

FIRST_DELAY, LONGEST_DELAY = 0.5, 8.0
_LONGEST_RETRY_AFTER = 300.0
_RETRIES = 5
_CONNECT_RETRIES = 2
"""Fewer retries, because an address with no server is more often wrong than busy."""


class ModelClient(ABC):
    """One API at one address. Any number of agents may use it at once."""

    async def complete(
        self,
        request: ModelRequest,
        *,
        on_text: OnText | None = None,
        on_failure: Callable[[ProviderError, float | None], Awaitable[None]] | None = None,
    ) -> Reply:
        """The model's reply. `on_failure` gets each attempt's error, and the delay if a retry follows."""
        attempt = 0
        while True:
            try:
                return await self._attempt(request, on_text or (lambda _: None))
            except ProviderError as error:
                delay = _backoff(attempt) if error.retry_after is None else error.retry_after
                again = error.retry and attempt < (_CONNECT_RETRIES if isinstance(error, Unreachable) else _RETRIES)
                if on_failure:
                    await on_failure(error, delay if again and delay <= _LONGEST_RETRY_AFTER else None)
                if not again:
                    raise
                if delay > _LONGEST_RETRY_AFTER:
                    raise ProviderError(f"{error} (try again in {delay:.0f} s)") from None
            await asyncio.sleep(delay)
            attempt += 1

    async def _attempt(self, request: ModelRequest, on_text: OnText) -> Reply:
        try:
            return await self.send(request.body, on_text)
        except GenerationFailed as failure:
            error = ProviderError(str(failure), retry=True)
            error.usage = failure.usage
            raise error from None
        except ProviderError as error:
            if error.usage.output and not error.usage.input:  # a model that wrote anything has read the whole request
                error.usage = replace(error.usage, input=request.tokens)
            raise

    async def served_context(self, model: str) -> int | None:
        """After a reply: the context that the server gives this model, if it cuts prompts silently. 0 is unknown."""
        return None

    @abstractmethod
    async def send(self, body: bytes, on_text: OnText) -> Reply:
        """One attempt. Raises `ProviderError`."""

    @abstractmethod
    async def aclose(self) -> None: ...


def partial_usage(read_reply: Callable[[Json], Reply], payload: Json) -> Usage:
    """The usage of a stream that broke. Providers count output only at the end, so that is estimated."""
    try:
        reply = read_reply(payload)
    except GenerationFailed as failure:
        return failure.usage
    written = sum(estimate_tokens(encode(block)) for block in reply.content)
    return replace(reply.usage, output=max(reply.usage.output, written))


def _backoff(attempt: int) -> float:
    return min(FIRST_DELAY * 2.0**attempt, LONGEST_DELAY) * random.uniform(0.75, 1)
