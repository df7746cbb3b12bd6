"""What a provider's failure means: whether to try again, and what the user can do about it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import flattened

_MESSAGE_CHARACTERS = 600
_CONTEXT_FULL = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long|maximum context length"
    r"|exceeds? the (available )?context|exceed context limit",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|billing_error|spend limit|usage limit", re.IGNORECASE)
_STATUS_IN_STREAM = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
_REMEDIES = {
    r"tool_reference|defer_loading|tool_search": 'set deferral = "append" for this model under [model.abilities]',
    r"bound to a different conversation": "set binds_thinking = true for this model under [model.abilities]",
    r"'tools'.*too long": "offer fewer tools, or use --tool-search on",
    r"^3\d\d": "give the address that it redirects to as --base-url",
    r"^401": "check the key in {key}",
    r"^402|insufficient_quota": "check the account's credit",
    r"^403": "check that the key in {key} may use this model",
    r"^40[45]": "check --model, --provider and --base-url; the request went to {url}",
}


class ProviderError(CapgraphError):
    """A request that failed."""

    def __init__(
        self, message: str, *, status: int | None = None, retry: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry = retry
        self.retry_after = retry_after


class Unreachable(ProviderError):
    """Nothing answers at the address."""


class ContextFull(ProviderError):
    """The conversation no longer fits the model."""


def error_for(
    status: int | None, payload: Any, headers: Mapping[str, str], url: str, key_variable: str
) -> ProviderError:
    """The error for a response with this body. With no status, it came inside a stream."""
    kinds, message = _described(payload)
    code = status or next((_STATUS_IN_STREAM[kind] for kind in kinds if kind in _STATUS_IN_STREAM), 500)
    text = " ".join((str(status or "an error in mid-stream"), *kinds)) + (f": {message}" if message else "")
    if code == 413 or (code != 429 and _CONTEXT_FULL.search(text)):
        remedy = "start a new conversation, or set context_window for this model under [model.abilities]"
        return ContextFull(f"the provider answered {text} ({remedy})", status=status)
    retry = (code in (408, 409, 429) or code >= 500) and not _OUT_OF_CREDIT.search(text)
    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retry)
    remedies = (f" ({remedy})" for sign, remedy in _REMEDIES.items() if re.search(sign, text))
    message = f"the provider answered {text}" + next(remedies, "").format(key=key_variable, url=url)
    return ProviderError(message, status=status, retry=retry, retry_after=_retry_after(headers))


def _described(payload: Any) -> tuple[list[str], str]:
    error = (payload.get("error") or payload) if isinstance(payload, dict) else payload
    if not isinstance(error, dict):
        error = {"message": error or ""}
    kinds = [each for each in (error.get("type"), error.get("code")) if isinstance(each, str) and each != "error"]
    message = str(error.get("message", error.get("detail", error)))[:_MESSAGE_CHARACTERS]
    return kinds, flattened(message)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        from email.utils import parsedate_to_datetime

        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
