"""A stand-in for ripgrep that takes the options Grep uses and prints the same records.

It is run as a script, because a regular expression that backtracks for ever can only be stopped with its process.
It imports nothing of capgraph.
"""

import argparse
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TextIO

Hit = tuple[int, str, list[str]]
"""A line's number, its text, and its matching parts."""

_WIDTH = 4_000
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r\f\v",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_SPELLINGS = {f"[:{name}:]": members for name, members in _CLASSES.items()} | {r"\z": r"\Z", "(?<": "(?P<"}


def translate(pattern: str) -> str:
    """Respell what ripgrep writes differently from Python."""

    def respell(token: re.Match[str]) -> str:
        return rf"\U{int(token[1], 16):08x}" if token[1] else _SPELLINGS.get(token[0], token[0])

    return re.sub(r"\\x\{([0-9A-Fa-f]+)\}|\\.|\[:[a-z]+:\]|\(\?<(?=\w)", respell, pattern)


def by_line(file: TextIO, pattern: re.Pattern[str]) -> Iterator[Hit]:
    for number, raw in enumerate(file, 1):
        line = raw.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
        yield number, line, [match[0] for match in pattern.finditer(line)] if pattern.search(line) else []


def across_lines(text: str, pattern: re.Pattern[str]) -> Iterator[Hit]:
    parts: dict[int, list[str]] = {}
    number, position = 1, 0
    for match in pattern.finditer(text):
        number, position = number + text.count("\n", position, match.start()), match.start()
        for later, part in enumerate(match[0].removesuffix("\n").split("\n")):
            parts.setdefault(number + later, []).append(part)
    for number, line in enumerate(text.removesuffix("\n").split("\n") if text else (), 1):
        yield number, line, parts.get(number, [])


def with_context(hits: Iterable[Hit], before: int, after: int) -> Iterator[str]:
    recent: deque[str] = deque(maxlen=before)
    owed = 0
    for number, line, parts in hits:
        if parts:
            yield from recent
            yield f"{number}:{line}"
            recent.clear()
            owed = after
        elif owed:
            yield f"{number}-{line}"
            owed -= 1
        elif before:
            recent.append(f"{number}-{line}")


def records(file: TextIO, pattern: re.Pattern[str], options: argparse.Namespace) -> Iterable[str]:
    text = file.read().removeprefix("\ufeff").replace("\r\n", "\n") if options.multiline else ""
    hits = across_lines(text, pattern) if options.multiline else by_line(file, pattern)
    if options.count:
        found: Iterable[object] = pattern.finditer(text) if text else (hit for hit in hits if hit[2])
        count = sum(1 for _ in islice(found, options.max_count))
        return [str(count)] if count else []
    if options.only_matching:
        return (f"{number}:{part}" for number, _, parts in hits for part in parts)
    return with_context(hits, options.before_context, options.after_context)


def main() -> int:
    parser = argparse.ArgumentParser()
    for flag in ("--ignore-case", "--multiline", "--multiline-dotall", "--only-matching", "--count"):
        parser.add_argument(flag, action="store_true")
    for name, default in (("--max-count", None), ("--before-context", 0), ("--after-context", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--encoding", default="utf-8")
    # The pattern is taken by hand: argparse drops a value of `--`.
    end = sys.argv.index("--")
    options, source = parser.parse_args(sys.argv[1 : end - 1]), sys.argv[end - 1].removeprefix("--regexp=")
    flags = re.MULTILINE
    if options.ignore_case:
        flags |= re.IGNORECASE
    if options.multiline_dotall:
        flags |= re.DOTALL
    try:
        pattern = re.compile(translate(source), flags)
    except (re.error, RecursionError, OverflowError) as error:
        print(f"regex parse error: {error}", file=sys.stderr)
        return 2
    stray = "surrogateescape" if options.encoding == "utf-8" else "replace"  # as ripgrep passes bytes on
    for path in sys.argv[end + 1 :]:
        with suppress(OSError), open(path, encoding=options.encoding, errors=stray, newline="\n") as file:
            for record in records(file, pattern, options):
                sys.stdout.buffer.write(os.fsencode(path) + b"\0" + record[:_WIDTH].encode(errors=stray) + b"\n")
            sys.stdout.buffer.flush()
    return 0


if __name__ == "__main__":
    sys.exit(main())
