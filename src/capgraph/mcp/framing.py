"""Finding JSON-RPC messages in a server's standard output, whatever else it prints there."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from capgraph.core.tools import Json
from capgraph.mcp.faults import MAX_MESSAGE_BYTES, too_large

_MAX_FALSE_STARTS = 50
_MAX_DEPTH = 200
_MESSAGE_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error|method|params)"\s*:')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


_strict = msgspec.json.Decoder()
_lenient = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


class Framer:
    def __init__(self, on_message: Callable[[Json], None], on_junk: Callable[[bytes], None]) -> None:
        self._on_message = on_message
        self._on_junk = on_junk
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> None:
        """Raises `Fault` when a line passes the limit."""
        *lines, rest = chunk.split(b"\n")
        if len(self._unfinished) + len(lines[0] if lines else rest) > MAX_MESSAGE_BYTES:
            raise too_large()
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()
        self._unfinished += rest
        for line in lines:
            self._read(line)

    def _read(self, line: bytes) -> None:
        try:
            message = _strict.decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError):
            message = None
        messages = [message] if _is_message(message) else list(_salvage(line))
        for message in messages:
            self._on_message(message)
        if not messages and line.strip():
            self._on_junk(line)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "jsonrpc" in value


def _salvage(line: bytes) -> Iterator[Json]:
    """The messages in a line that also has junk, or is a batch, or has what JSON forbids: NaN, half a character."""
    if b'"jsonrpc"' not in line:
        return
    text = line.decode(errors="replace")
    position = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (start := _MESSAGE_START.search(text, position)):
        try:
            value, position = _lenient.raw_decode(text, start.start())
            if _is_message(value):
                yield json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        except RecursionError:
            text, position, false_starts = _prune(text[start.start() :]), 0, false_starts + 1
        except ValueError:
            position, false_starts = start.end(), false_starts + 1


def _prune(text: str) -> str:
    """Put null for what is nested too deep to parse, so that one such schema does not cost the whole list."""
    kept, depth, start = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == _MAX_DEPTH:
                kept.append(text[start : token.start()] + "null")
        elif token[0] in "]}":
            if depth == _MAX_DEPTH:
                start = token.end()
            depth -= 1
    return "".join(kept) + (text[start:] if depth < _MAX_DEPTH else "")
