"""The query language: `select:a,b`, or free text in which `+word` is required."""

import re

from msgspec import Struct

MAX_QUERY = 2_000
"""Free text past this many characters is not read."""

_SELECT = re.compile(r"select\s*[:：](.*)", re.IGNORECASE | re.DOTALL)
_SEPARATOR = re.compile(r"[,，、\n]|\s(?=mcp__)")
_REQUIRED = re.compile(r"(?<!\S)\+([^\W\d]\S*|\d+[^\W\d]\S*)")
_QUOTES = "\"'`“”‘’"


class Query(Struct, frozen=True):
    text: str = ""
    required: tuple[str, ...] = ()
    selected: tuple[str, ...] = ()


def parse_query(query: str) -> Query:
    query = bare(query)
    if selection := _SELECT.match(query):
        names = map(bare, _SEPARATOR.split(selection[1].strip().strip("[]")))
        return Query(selected=tuple(dict.fromkeys(filter(None, names))))
    text = query[:MAX_QUERY]
    return Query(text, tuple(_REQUIRED.findall(text)))


def bare(text: str) -> str:
    """Without the quotes that models like to put round a name."""
    return text.strip().strip(_QUOTES).strip()
