"""Results go to stdout, and diagnostics to stderr. Untrusted text never reaches a terminal as control codes."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import msgspec

from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic, Source
from capgraph.core.rules import Verdict
from capgraph.core.text import encodable
from capgraph.core.tools import Json

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

FAILED, USAGE, WOULD_ASK = 1, 2, 3
STATUS_OF: dict[Verdict, int] = {"allow": 0, "deny": FAILED, "ask": WOULD_ASK}

_CONTROLS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_COLOURS = {"allow": 32, "ask": 33, "deny": 31, "error": 31, "warning": 33, "note": 36}


def prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # untrusted text may not fit the terminal's encoding


@contextmanager
def errors_reported() -> Iterator[None]:
    """Turn an error that the user can mend into a message and an exit status, with no traceback."""
    try:
        yield
        return
    except ConfigError as error:
        eprint(*error.diagnostics)
    except CapgraphError as error:
        eprint(f"error: {error}")
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        eprint(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    sys.exit(USAGE)


def sanitize(text: object) -> str:
    """The text with whatever a terminal would obey spelt out: escape sequences, and changes of direction."""
    plain = str(text).replace("\r\n", "\n")
    return plain if plain.isprintable() else re.sub(_CONTROLS, lambda found: ascii(found[0])[1:-1], plain)


def one_line(text: object) -> str:
    return " ".join(sanitize(text).split())


def has_colour(*, stderr: bool = False) -> bool:
    return (sys.stderr if stderr else sys.stdout).isatty() and not os.environ.get("NO_COLOR")


def can_draw(*, stderr: bool) -> bool:
    """Whether a person is there to ask, at a terminal that can move its cursor."""
    return sys.stdin.isatty() and (sys.stderr if stderr else sys.stdout).isatty() and os.environ.get("TERM") != "dumb"


def coloured(word: str, *, stderr: bool = False) -> str:
    """A verdict or a level in its colour, for commands that cannot afford to import rich."""
    return f"\x1b[1;{_COLOURS[word.strip()]}m{word}\x1b[0m" if has_colour(stderr=stderr) else word


def console(*, stderr: bool = False) -> Console:
    """The console reads no markup: pass `rich.text.Text` for style, and pass untrusted text through `sanitize`."""
    from rich.console import Console

    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        force_terminal=terminal,
        color_system="auto" if has_colour(stderr=stderr) else None,
        markup=False,
        emoji=False,
        highlight=False,
    )


def eprint(*notes: Diagnostic | str) -> None:
    for note in notes:
        level = f"{coloured(note.level, stderr=True)}: " if isinstance(note, Diagnostic) else ""
        print(level + sanitize(note), file=sys.stderr)


def fail(*notes: str) -> NoReturn:
    eprint(*notes)
    sys.exit(FAILED)


def print_json(value: object, *, indent: bool = True) -> None:
    try:
        encoded = msgspec.json.encode(value)
    except UnicodeEncodeError:  # an argument or a path whose bytes are not UTF-8
        encoded = encodable(json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))).encode()
    print_bytes(msgspec.json.format(encoded) if indent else encoded)


def print_bytes(line: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def location(source: Source | None) -> str | None:
    return str(source) if source else None


def diagnostic_json(found: Diagnostic) -> Json:
    return {"level": found.level, "source": location(found.source), "message": found.message, "remedy": found.remedy}


def display(parts: Iterable[RenderableType]) -> None:
    """Print to stdout, without the spaces that rich pads its lines with."""
    screen = console()
    with screen.capture() as captured:
        for part in parts:
            screen.print(part)
    print(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE), end="")
