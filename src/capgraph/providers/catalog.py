"""Context windows and prices, from the genai-prices package.

Importing that package costs more than all the rest of a run's start-up. So it is read only once a run needs a figure,
and the answer for each model is kept on disk until the package or the date changes.
"""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from msgspec import MsgspecError, Struct, json

from capgraph.core.settings import Prices
from capgraph.system.files import write_atomic
from capgraph.system.folders import user_folder
from capgraph.wire.models import api_id, base_id, is_pydantic_name

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_VERSION = 1
_PRICE_FIELDS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


class _Cached(Struct, frozen=True):
    stamp: str
    context_window: int | None = None
    prices: Prices | None = None


def look_up(id: str, base_url: str | None) -> dict[str, Any]:
    """The fields of `Abilities` that the package knows for this model. It may block for a fraction of a second."""
    host = re.sub(r":\d+", "", base_url or "")  # a local server's port may differ on every run
    name = sha256(json.encode([api_id(id), host])).hexdigest()[:24]
    path, stamp, found = user_folder("cache", "models", f"v{_VERSION}", f"{name}.json"), _stamp(), None
    with suppress(OSError, MsgspecError), open(path, "rb") as file:
        found = json.decode(file.read(), type=_Cached)
    if found is None or found.stamp != stamp:
        found = _Cached(stamp, *_find(api_id(id), base_url))
        with suppress(OSError):
            write_atomic(path, json.encode(found))
    return {key: value for key in ("context_window", "prices") if (value := getattr(found, key))}


def _stamp() -> str:
    spec = PathFinder.find_spec("genai_prices")
    installed = os.stat(spec.origin).st_mtime_ns if spec and spec.origin else None
    return f"{installed} {datetime.now(UTC).date()}"


def _find(id: str, base_url: str | None) -> tuple[int | None, Prices | None]:
    """Look the model up under the company that serves it, if the address or the id shows that, else its maker."""
    from genai_prices.data_snapshot import get_snapshot

    find = get_snapshot().find_provider_model
    host, _, name = id.partition(":") if is_pydantic_name(id) else ("", "", id)
    host = host.removeprefix("gateway/") or ("aws" if "anthropic.claude" in id or id.endswith(":0") else "")
    guesses = [(name, None, base_url), (name, host or None, None), (base_id(id), None, None)]
    if "/" in name:
        guesses.append((name, "openrouter", None))
    for reference, provider_id, url in guesses:
        with suppress(LookupError):
            provider, info = find(reference, None, provider_id, url)
            window = info.context_window
            with suppress(LookupError):  # OpenRouter's list has some windows that the makers' own lack
                window = window or find(f"{provider.id}/{info.id}", None, "openrouter", None)[1].context_window
            return window, _prices(info)
    return None, None


def _prices(info: "ModelInfo") -> Prices | None:
    """A price may rise for the whole of a request whose input passes a threshold."""
    current = info.get_prices(datetime.now(UTC))
    listed = [getattr(current, field, None) for field in _PRICE_FIELDS]
    if listed[0] is None:
        return None

    def above(start: int) -> tuple[float, float, float | None, float | None]:
        input, output, cached, written = (_price(each, start) for each in listed)
        return input or 0.0, output or 0.0, cached, written

    starts = sorted({tier.start for each in listed for tier in getattr(each, "tiers", ())})
    return Prices(*above(-1), tiers=tuple((start, Prices(*above(start))) for start in starts))


def _price(listed: Any, start: int) -> float | None:
    reached = [tier.price for tier in getattr(listed, "tiers", ()) if tier.start <= start]
    price = reached[-1] if reached else getattr(listed, "base", listed)
    return None if price is None else float(price)
