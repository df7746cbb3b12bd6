"""Destinations, and the text that vouches for them.

Text is cut into whole values, and a destination is vouched for only if it equals one of them. So `bob@example.com`
never vouches for `ob@example.com`, or for `example.com`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import DecodeError, Struct, json

from capgraph.core.messages import ToolResult
from capgraph.core.tools import Json
from capgraph.policy.domains import canonical_host

_MOST_VALUES = 20_000
_LONGEST_VALUE = 300
_WORD = r"""[^\s,;<>()\[\]{}"`“”‘’「」（），。；：、！？]+"""
_PHRASES = (
    r"""["“「`]([^"“”「」`\n]{1,300})["”」`]|(?<!\w)['‘]([^'‘’\n]{1,300})['’](?!\w)""",  # in quotes
    r"(?m)^[ \t*-]*+(?:[^:\n]{1,40}: +)?(.{1,300})$",  # a line, or what follows its label
    r"(?<![\w-])([A-Z][\w-]*+(?: [A-Z0-9][\w-]*+)+)",  # a name of several words
    r"(?<=[\u2e80-\ud7ff])([!-~]{3,300}+)|(?<![!-~])([!-~]{3,300}+)(?=[\u2e80-\ud7ff])",  # amid Chinese
)
_HOST = r"(?:[\w-]+\.)*[\w-]+\.?|\[[0-9a-f:.]+\]"
_URL = rf"(?i)(?:[a-z][a-z0-9+.-]*://)?(?:[^/?#\\\s]*@)?({_HOST})(?::\d+)?(?:[/?#\\]\S*)?"
_LINK = r"""(?i)(?<![\w@.-])(?:https?://|www\.)[^\s<>"'`)\]]+"""
_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


class Destination(Struct, frozen=True):
    text: str
    field: str | None = None
    """The field of the input that names it. None for a host that is reached, where any URL on it vouches."""

    @property
    def host(self) -> str | None:
        return host_of(self.text) if self.field else canonical_host(self.text)

    @property
    def spellings(self) -> list[str]:
        """The values that vouch for it. A URL in a field needs that very URL, or else its bare host."""
        if self.field is None:
            return [f"//{self.host}"]
        return [_normal(self.text), *filter(None, [self.host])]


def destinations_in(field: str, arguments: Json) -> Iterator[Destination]:
    """Each address counts, in a list or as an object's key, and `"Lee, Bo" <bo@example.com>` is its address."""
    given = at_path(arguments, field)
    for value in dict.fromkeys((*scalars(given), *sorted(addresses_among(scalars(given, keys=True))))):
        bare = re.sub(r'"[^"@<>]{0,200}" ?(?=<)', "", value)
        for piece in re.split(r"[,;\n]" if "://" not in bare else r"\s|[,;](?=\w{1,20}://)", bare):
            named = re.fullmatch(r"[^<>@]*<([^<>]+)>\s*", piece)
            if address := (named[1] if named else piece).strip():
                yield Destination(address, field)


def hosts_linked(texts: Iterable[str]) -> Iterator[Destination]:
    for text in texts:
        for link in re.findall(_LINK, text):
            yield Destination(host_of(link.rstrip(".,;:!?")) or link)


def host_of(text: str) -> str | None:
    """The host of a URL, with or without its scheme. An email address has none: it does not vouch for its domain."""
    has_scheme = "://" in text
    found = re.fullmatch(_URL, text) if has_scheme or ("." in text and "@" not in text.partition("/")[0]) else None
    return canonical_host(found[1]) if found else None


def values_in(text: str) -> set[str]:
    words = (re.sub(r"['’]s$", "", word.strip(".:!?'*_|")) for word in re.findall(_WORD, text))
    phrases = (found[found.lastindex or 0] for pattern in _PHRASES for found in re.finditer(pattern, text))
    values = set()
    for value in islice((*words, *phrases), _MOST_VALUES):
        if 0 < len(value) <= _LONGEST_VALUE:
            values.add(_normal(value.rstrip(". ")))
            if "." in value and (host := host_of(value)):
                values.add(f"//{host}")
    return values


def values_returned(result: ToolResult, arguments: Json, fields: Iterable[str] | None = None) -> set[str]:
    """The values in a result, or in some fields of it, less any that the model put into the call."""
    data = _unwrapped(result.text if result.structured is None else result.structured)
    if fields is None:
        texts = list(scalars(data, keys=True))
    else:
        texts = [text for name in fields for text in scalars(_named(data, name))]
    values = {value for text in texts[:_MOST_VALUES] for value in (_normal(text), *values_in(text))}
    written = "\n".join(scalars(arguments, keys=True)).translate(_LOWER)
    return {value for value in values if len(value) <= _LONGEST_VALUE and value.removeprefix("//") not in written}


def addresses_among(values: Iterable[str]) -> set[str]:
    """The values that could be a mail address, a host or an account."""
    return {value for value in values if " " not in value and re.search(r"@|\.[a-z]|\d{6}", value)}


def _unwrapped(data: object) -> object:
    """A result's JSON, out of the text and the MCP content blocks that servers and hosts put it in."""
    if isinstance(data, str):
        with suppress(DecodeError, RecursionError, UnicodeError):
            return _unwrapped(inner) if isinstance(inner := json.decode(data), str | list | dict) else data
    if isinstance(data, dict) and (data.keys() == {"result"} or data.get("type") == "text"):
        return _unwrapped(data.get("result", data.get("text")))
    if isinstance(data, dict) and isinstance(data.get("content"), list):
        return {**data, "content": _unwrapped(data["content"])}
    return [_unwrapped(item) for item in data] if isinstance(data, list) else data


def at_path(value: object, path: str) -> object:
    """The value at `a.b`, looking through lists."""
    if isinstance(value, list):
        return [at_path(item, path) for item in value]
    if not isinstance(value, dict):
        return None
    name, _, rest = path.partition(".")
    return value[path] if path in value else at_path(value.get(name), rest) if rest else None


def scalars(value: object, *, keys: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(str, value) if keys else ()
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from scalars(item, keys=keys)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _named(value: object, name: str) -> list[object]:
    """The values of every field of this name, at any depth."""
    if isinstance(value, dict):
        return [item if key == name else _named(item, name) for key, item in value.items()]
    return [_named(item, name) for item in value] if isinstance(value, list) else []


def _normal(value: str) -> str:
    """Only ASCII changes case, so that no lookalike letter becomes the real one."""
    return re.sub(r"^(?:https?://|mailto:|[#@](?=\w))", "", " ".join(value.translate(_LOWER).split())).rstrip("/")
