"""Text on its way out to people and models."""

from collections.abc import Sequence
from unicodedata import normalize


def encodable(text: str) -> str:
    """The text with `?` for each lone surrogate, which could be neither stored nor sent."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def redecoded(text: str) -> str:
    """Under an ASCII locale, the bytes of an argument or a file's name arrive as surrogates. Read them as UTF-8."""
    try:
        return text if text.isascii() else text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        return text


def composed(text: str) -> str:
    """One spelling for all the Unicode forms of a text, since editors, keyboards and file systems differ."""
    return text if text.isascii() else normalize("NFC", redecoded(text))


def percent_decoded(text: str) -> str:
    if "%" not in text:
        return text
    from urllib.parse import unquote  # most runs never need it, and it costs `check` two milliseconds

    return unquote(text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Sequence[str], most: int = 5) -> str:
    """`a, b, c and 4 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def escaped(text: str, keep: str = "") -> str:
    """Untrusted text with an escape such as `\\x1b` for each invisible character that is not in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def truncated(text: str, limit: int) -> str:
    """Past the limit, the text loses its end."""
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def elided(text: str, limit: int) -> str:
    """Past the limit, the text loses its middle."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def printable(text: str, limit: int = 600) -> str:
    """Untrusted text, escaped and shortened for one line of a message."""
    return escaped(elided(text, limit))


def flattened(text: str, without: str = "") -> str:
    """Untrusted prose on one line, with a space for what cannot be seen and for the characters `without`."""
    return " ".join("".join(char if char.isprintable() and char not in without else " " for char in text).split())


def shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    """How many characters, or lines, the two have in common at their start."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
