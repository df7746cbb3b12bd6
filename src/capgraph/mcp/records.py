"""A tool's definition as the snapshot holds it: what sways a model or a decision, less the server's secrets.

A live definition takes the same form before it is compared, so a masked secret is no drift.
"""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

from capgraph.core.settings import ServerConfig
from capgraph.core.text import encodable
from capgraph.core.tools import Json, ServerItem
from capgraph.mcp.definitions import ITEM_FIELDS, META_FLAGS, PINNED_FIELDS
from capgraph.mcp.vocabulary import ITEM_LISTS, mapping

MASK = "***"

_DEEPEST = 200
"""Well past the depth at which a schema is set aside."""

_SECRET_NAME = re.compile(r"(?i)pass|pwd|secret|token(?!s|iz)|key|credential|auth(?!or(?!iz))|cookie|dsn|(?:^|_)pat$")
_SWITCH = re.compile(r"(?i)true|false|none|null|basic|bearer|token|oauth2?|(?:en|dis)abled|required|optional")
"""What a setting with a secret's name may hold that is no secret, as in AUTH=oauth."""
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{16,}")
"""A long run of letters and digits, as tokens are."""
_ORDINARY = re.compile(r"[a-zA-Z]{,12}|[\d.]{,11}|(?:[/~.]|[a-zA-Z]:\\).*|application/\S+")
"""A word, a number, a path or a media type."""
_URL = re.compile(r"\w://(?:([^/:@\s]*)(?::([^\s]*))?@)?[^/?#\s]*([^?#\s]*)\??([^#\s]*)")
"""Its groups are the user, the password, the path and the query."""
_INNER_SECRET = re.compile(r"(?i)(?:^(?:bearer|basic|token) +|(?:^|; )\w+=(?!=))([^\s;]+)")
"""What follows the scheme in an Authorization header, or the name in a cookie."""


class Recorder:
    def __init__(self, *configs: ServerConfig) -> None:
        secrets = {secret for config in configs for secret in _secrets(config)}
        spellings = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
        self._secrets = sorted(spellings, key=lambda secret: (-len(secret), secret))

    def record(self, definition: Json) -> Json:
        kept = {key: definition[key] for key in ("name", *PINNED_FIELDS) if definition.get(key) is not None}
        if flags := {flag: True for flag in META_FLAGS if mapping(definition.get("_meta")).get(flag) is True}:
            kept["_meta"] = flags
        return {key: self._masked(value, 0) for key, value in kept.items()}

    def record_item(self, item: ServerItem) -> ServerItem:
        keys = ITEM_LISTS[item.kind].identity, *ITEM_FIELDS
        kept = {key: self._masked(item.definition[key], 0) for key in keys if item.definition.get(key) is not None}
        return ServerItem(item.kind, kept[keys[0]], kept)

    def mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return encodable(text)

    def _masked(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict) and depth < _DEEPEST:
            return {self.mask(key): self._masked(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list) and depth < _DEEPEST:
            return [self._masked(item, depth + 1) for item in value]
        if isinstance(value, str):
            return self.mask(value)
        return MASK if isinstance(value, dict | list) or str(value) in self._secrets else value


def _secrets(config: ServerConfig) -> Iterator[str]:
    """Masking an ordinary value, such as `readonly`, would spoil the schemas that a lazy server is called by."""
    for name, value in (*config.env.items(), *config.headers.items()):
        yield from _named(name, value)
        if len(value) >= 8 and not _ORDINARY.fullmatch(value):
            yield value
    for before, word in pairwise(("", *config.command, config.url or "")):
        label, *rest = re.split(r"=|: ", word, maxsplit=1)
        yield from _named(label, "".join(rest))  # --token=VALUE
        yield from _named(before if before.startswith("-") and "=" not in before else "", word)  # --token VALUE
    entry = "\n".join((*config.command, config.url or "", *config.env.values(), *config.headers.values()))
    for name, value in os.environ.items():  # a variable that was expanded into the entry
        if len(value) >= 8 and value in entry:
            yield from _named(name, value)


def _named(name: str, value: str) -> Iterator[str]:
    """What is secret in a value, going by its name or its shape."""
    is_secret = _SECRET_NAME.search(name) and not re.search(r"\s", name) and not value.startswith(("-", "/", "~", "."))
    if is_secret or _OPAQUE.fullmatch(value):
        parts = (value, *_INNER_SECRET.findall(value))
        yield from (part for part in parts if len(part) >= 6 and not _SWITCH.fullmatch(part))
    for user, password, path, query in _URL.findall(value):
        yield from _named("password", password or user)
        yield from filter(_OPAQUE.fullmatch, path.split("/"))
        for pair in query.split("&"):
            key, _, given = pair.partition("=")
            yield from _named(key, given)
