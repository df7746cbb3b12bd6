"""Looking into JSON that somebody else wrote, which may hold anything where an object or a list belongs."""

from hashlib import sha256
from typing import Any

from msgspec import json

from capgraph.core.text import percent_decoded
from capgraph.core.tools import Json


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def referent(root: Any, reference: str) -> Any:
    """What a `$ref` names within `root`. Raises `LookupError` for any other reference: nothing is ever fetched."""
    start, *steps = percent_decoded(reference).split("/")
    if start != "#":
        raise LookupError(reference)
    try:
        for step in steps:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (TypeError, ValueError):
        raise LookupError(reference) from None
    return root


def json_digest(*parts: object) -> str:
    """The same whatever the order of keys. Stored trust and approvals hold these, so it must never change."""
    return sha256(json.encode(parts, order="sorted")).hexdigest()
