"""Input to a command: what is typed for a tool, and files of JSON lines."""

import re
import sys
from contextlib import nullcontext
from typing import TypeVar

import msgspec

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.encoding import decode_document
from capgraph.core.text import redecoded
from capgraph.core.tools import Json

T = TypeVar("T")

_OBJECT = re.compile(r'\s*\{\s*("[^"]*"\s*:|\}\s*$)')
_MISQUOTED = re.compile(r"""\s*\{\s*(\\"\w+\\"|'\w+'|\w+)\s*:(?!.*[;\n]\s*\}).*\}\s*$""", re.DOTALL)
"""An object whose double quotes are single, missing or escaped. Never a shell group such as `{ a:b; }`."""


def tool_input(text: str) -> Json | str:
    """A JSON object, or else plain text. `{ ls; }` and `{a,b}.txt` are plain text; `{a: 1}` is a mistake."""
    if not (_OBJECT.match(text) or _MISQUOTED.match(text)):
        return text
    try:
        return msgspec.json.decode(redecoded(text), type=Json)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise CapgraphError(f"INPUT starts like a JSON object but is not one: {error}. Check its quoting.") from None


def read_lines(file: str, kind: type[T], example: str) -> list[T]:
    """The JSON lines of a file, or of stdin for `-`, however it was saved. Blank lines do not count."""
    name = "stdin" if file == "-" else file
    with nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
        data = stream.read()
    try:
        text = decode_document(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CapgraphError(f"{name}:{line}: this is not {error.encoding} text. Save the file as UTF-8.") from None
    decoder = msgspec.json.Decoder(kind)
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                values.append(decoder.decode(line.strip()))
        except (msgspec.DecodeError, RecursionError) as error:
            raise CapgraphError(f"{name}:{number}: {error}. Each line should look like {example}") from None
    return values
