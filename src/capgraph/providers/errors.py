"""What a provider's failure means: whether to try again, what to change first, and what the user can do about it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import Usage
from capgraph.core.text import flattened

_MAX_SHOWN, _MAX_READ = 600, 8_000
"""How many characters of a provider's error message are shown, and how many are examined."""

_CONTEXT_FULL = (
    r"(?i)context.(length|window|size).{1,12}exceed|exceed_context_size|request_too_large|(prompt|input)( is)?.too.long"
    r"|max(imum)? (context|prompt|model|allowed input) length|(exceed|(long|great|larg)er than).{0,30}context"
    r"|context length of only|`inputs` tokens|max message tokens|total text bytes"  # LM Studio, TGI, Doubao, Bedrock
    r"|model token limit"  # Kimi
    r"|range of input length"  # Qwen
    r"|token count.{0,40}exceeds|number of tokens allowed|input tokens exceed"  # Gemini, Copilot, Bedrock
    r"|reduce the length of the (messages|prompt)"  # Groq, Cerebras
    r"|too many (input )?tokens|prompt exceeds max length"  # Cohere, GLM
)
_OVER_THE_RATE = "Request too large"
"""A 429 that no wait will end: this one request has more tokens than the account may send in a minute."""
_BAD_CALL = r"tool_use_failed|output_parse_failed"
"""Groq's 400 for a call that the model wrote wrongly. The request is sound, and the next sample may be too."""
_OUT_OF_CREDIT = (
    r"(?i)insufficient.(quota|balance|credits)|billing_(error|hard)|(spend|usage).limit|credit.balance"
    r"|exceeded_current_quota"
)
_REJECTED_ANYWAY = (
    r"(?i)image (input|data)|support (image|vision)|multimodal|moderation|flagged|jinja|schema conversion"
)
"""Refusals of content that come with another status: OpenRouter's 403 and 404, and llama.cpp's and Ollama's 500."""
_STATUS_IN_STREAM = {
    400: r"invalid_(request|prompt|argument|image|base64)|bad_?request|image_|content_filter|_policy|data_inspection",
    401: r"authenticat|unauthorized|invalid_api_key",
    403: r"permission|forbidden|data_residency",
    404: r"not_?found",
    429: r"rate_?limit",
}
_REMEDIES = {
    r"/v1/responses": "this model takes tools only through the Responses API: use --provider openai",
    r"tool_reference|defer_loading|tool_search": 'set deferral = "append" for this model under [model.abilities]',
    r"'tools'.*too long": "offer fewer tools, or use --tool-search on",
    r"max_tokens": "set max_output for this model under [model.abilities]",
    r"^3\d\d": "give the address that it redirects to as --base-url",
    r"^401": "check {key}",
    r"^403": "check that {key} may use this model",
    r"^40[45]": "check --model, --provider and --base-url; the request went to {url}",
}


class ProviderError(CapgraphError):
    """A request that failed."""

    usage = Usage()
    """The tokens that the failed attempt used, since a provider charges for a reply that breaks off."""

    def __init__(self, message: str, *, retry: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry = retry
        self.retry_after = retry_after


class Unreachable(ProviderError):
    """Nothing answers at the address."""


class ContextFull(ProviderError):
    """The history has to be compacted before the model will take it."""


class RequestRejected(ProviderError):
    """The provider refuses something in the request, so the same bytes will never pass."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason
        """The provider's own words, without our remedy."""


def error_for(status: int | None, payload: Any, headers: Mapping[str, str], url: str, key: str) -> ProviderError:
    """The error for a response with this body. With no status, it came inside a stream. `key` describes the key."""
    codes, words = _described(payload)
    known = status or _status_of(codes)
    code = known or 500
    lead = [str(status or f"{known or 'an error'} in mid-stream"), *(each for each in codes if not each.isdigit())]
    reason = " ".join(lead) + (f": {words}" if words else "")
    shown = f"the provider answered {reason[:_MAX_SHOWN]}"
    if code == 402 or (code != 413 and re.search(_OUT_OF_CREDIT, reason)):
        return ProviderError(f"{shown} (check the account's credit)")
    if code == 413 or (_OVER_THE_RATE in reason if code == 429 else re.search(_CONTEXT_FULL, reason)):
        remedy = "start a new conversation, or set context_window for this model under [model.abilities]"
        return ContextFull(f"{shown} ({remedy})")
    if re.search(_BAD_CALL, reason):
        return ProviderError(shown, retry=True)
    remedies = (f" ({remedy})" for sign, remedy in _REMEDIES.items() if re.search(sign, reason))
    message = shown + next(remedies, "").format(key=key, url=url)
    told = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    if not told and (code in (400, 415, 422, 451) or (code in (403, 404, 500) and re.search(_REJECTED_ANYWAY, reason))):
        return RequestRejected(message, reason)
    retry = code in (408, 409, 429) or code >= 500
    return ProviderError(message, retry=retry if told is None else told, retry_after=_retry_after(headers))


def _described(payload: Any) -> tuple[list[str], str]:
    """The error's codes and its message. Gemini wraps an error in a list, and OpenRouter the cause in `metadata`."""
    payload = payload[0] if payload and isinstance(payload, list) else payload
    error = (payload.get("error") or payload.get("Error") or payload) if isinstance(payload, dict) else payload
    if not isinstance(error, dict):
        error = {"message": error or ""}
    named = (error.get(key) for key in ("type", "code", "status", "Code"))
    codes = [flattened(str(each)[:80]) for each in named if isinstance(each, str | int) and each != "error"]
    message = str(error.get("message") or error.get("Message") or error.get("detail", error.get("message", error)))
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        message = f"{message}: {metadata['raw']}"
    return codes, flattened(message[:_MAX_READ])


def _status_of(codes: list[str]) -> int | None:
    """The status that an error inside a stream would have had before the stream began."""
    if number := next((each for each in codes if re.fullmatch(r"[45]\d\d", each)), None):
        return int(number)
    text = " ".join(codes).lower()
    return next((status for status, sign in _STATUS_IN_STREAM.items() if re.search(sign, text)), None)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        from email.utils import parsedate_to_datetime

        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
