"""Backslash escapes, as `$'...'` reads them."""

import re

from capgraph.core.actions import HOLE

LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
ESCAPE = r"(?s)\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|U([0-9a-fA-F]{1,8})|(.))"


def decode_escapes(text: str) -> str:
    """Bash's strings end at a NUL. What depends on the locale or the version comes out as computed."""
    return re.sub(ESCAPE, _decode, text).partition("\0")[0]


def _decode(escape: re.Match[str]) -> str:
    octal, byte, short, long, letter = escape.groups()
    if letter:
        return HOLE if letter in "cx" else LETTERS.get(letter, escape[0])
    code = int(octal, 8) & 0xFF if octal else int(byte or short or long, 16)
    return chr(code) if code < (0x80 if octal or byte else 0xD800) else HOLE
