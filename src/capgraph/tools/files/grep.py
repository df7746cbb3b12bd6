"""Grep: choose the files, search them with ripgrep or `grep_fallback`, and page the output.

The engine is handed the names of the chosen files. So a file that a rule denies is never opened, and nothing in a
result depends on its content.
"""

import asyncio
import os
import re
import sys
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from unicodedata import normalize

from capgraph.core.encoding import Encoding, encoding_of
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, ToolError
from capgraph.core.tools import Json
from capgraph.system.ignores import floating
from capgraph.system.processes import spawn
from capgraph.system.programs import find_program
from capgraph.system.reading import start_of
from capgraph.tools.files.disk import MAX_WHOLE, explained, open_regular, shown, whole_characters
from capgraph.tools.files.glob import Walk

TIME_LIMIT = 60.0
_DEFAULT_ENTRIES = 250
_MOST_ENTRIES = 50_000
_WIDTH = 500
_MOST_CONTEXT = 10_000
BATCH_BYTES = 25_000 if sys.platform == "win32" else 100_000
"""Bytes of file names on one command line."""
_SAMPLE = 64 << 10
_LABELS = {
    **{name: name for name in ("gb18030", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254")},
    "cp932": "ms932",
    "cp949": "korean",
    "cp950": "big5",
    "euc_jp": "euc-jp",
    "koi8_r": "koi8-r",
    "utf_16_le": "utf-16le",
    "utf_16_be": "utf-16be",
}
"""Encodings, under a name that both ripgrep and Python know."""

_PATTERN_PART = (
    r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*+\]|\(\?P?<[^)>]*"
    r"|(?P<letter>[^\W\d_][\u0300-\u036f\u1160-\u11ff\u3099\u309a]*)"
)
"""An escape, a class, a group's name or a look-behind, none of which may hold a choice. Else a letter and its marks."""

_RIPGREP = (
    *("--no-config", "--no-messages", "--no-heading", "--no-context-separator", "--color=never", "--engine=auto"),
    *("--with-filename", "--null", "--line-number", "--text", "--crlf"),
    "--threads=1",  # keeps the order of the files, so that paging is stable and a full page can end the search
    *(f"--max-columns={8 * _WIDTH}", "--max-columns-preview"),
)
_TYPES = {
    "c": "c h",
    "cpp c++": "cpp cc cxx hpp hh hxx h inl",
    "cs csharp": "cs",
    "css": "css scss",
    "elixir": "ex exs eex heex",
    "haskell": "hs lhs",
    "html": "html htm",
    "js javascript": "js jsx mjs cjs vue",
    "kotlin": "kt kts",
    "md markdown": "md markdown mdx",
    "perl": "pl pm t",
    "protobuf": "proto",
    "py python": "py pyi",
    "ruby": "rb gemspec rake",
    "rust": "rs",
    "sh shell bash": "sh bash zsh",
    "ts typescript": "ts tsx mts cts",
    "yaml": "yaml yml",
}
"""Extensions, by the names of a type. Any other type is its own extension."""


async def grep(arguments: Json, context: Context) -> ToolResult:
    files, notes = await _files_to_search(arguments, context)
    ripgrep = find_program("rg", outside=context.workspace.folders)
    return ToolResult.of("\n".join(await _search(arguments, files, context.cwd, ripgrep) + notes))


async def _files_to_search(arguments: Json, context: Context) -> tuple[list[str], list[str]]:
    path = arguments["path"]
    if not os.path.isdir(path):
        with explained("search", path), open_regular(path):
            if not context.may_read(path):
                raise ToolError("The file was withheld: a rule denies it.")
        return [path], []

    words = re.findall(r"(?:\{[^{}]*\}|[^\s,])+", arguments.get("glob", ""))
    patterns = [f"!{floating(word[1:])}" if word.startswith("!") else floating(word) for word in words]
    if all(word.startswith("!") for word in words):
        patterns.append("**")
    walk = Walk(path, patterns, context)
    files = await walk.files()
    if kind := arguments.get("type", "").lower():
        extensions = next((known for names, known in _TYPES.items() if kind in names.split()), kind)
        endings = tuple(f".{extension}" for extension in extensions.split())
        files = [file for file in files if file.lower().endswith(endings)]
    return files, walk.notes


async def _search(arguments: Json, files: Sequence[str], cwd: str, ripgrep: str | None) -> list[str]:
    """The lines of the result."""
    offset = int(arguments.get("offset", 0))
    limit = min(int(arguments.get("head_limit", _DEFAULT_ENTRIES)) or _MOST_ENTRIES, _MOST_ENTRIES)
    listing, seen = _Listing(arguments, cwd), 0
    lines: list[str] = []
    try:
        async with asyncio.timeout(TIME_LIMIT), aclosing(_records(arguments, files, ripgrep)) as records:
            async for path, rest in records:
                if seen == offset + limit:
                    return [*lines, f"[There is more. Continue with offset {seen}.]"]
                seen += 1
                if seen > offset:
                    lines += listing.lines(path, rest)
    except TimeoutError:
        note = f"The search was stopped after {TIME_LIMIT:g} s. Simplify the pattern, or narrow the path."
        raise ToolError("\n".join([note, *lines])) from None
    return lines or [f"offset {offset} is past the last of {seen} entries." if seen else _no_matches(arguments)]


def _no_matches(arguments: Json) -> str:
    spans_lines = "\n" in arguments["pattern"] or r"\n" in arguments["pattern"].replace("\\\\", "")
    if spans_lines and not arguments.get("multiline"):
        return "No matches. A match can span lines only with multiline."
    return "No matches."


def _command(arguments: Json, encoding: str | None, ripgrep: str | None) -> list[str]:
    mode = arguments.get("output_mode", "files_with_matches")
    before, after = _context(arguments)
    options = {
        "--ignore-case": arguments.get("-i"),
        "--multiline": arguments.get("multiline"),
        "--multiline-dotall": arguments.get("multiline"),
        "--only-matching": mode == "content" and arguments.get("-o"),
        "--count": mode != "content",
        "--max-count=1": mode == "files_with_matches",
        f"--before-context={before}": before,
        f"--after-context={after}": after,
        f"--encoding={encoding}": encoding,
    }
    fallback = [sys.executable, "-I", "-S", "-Xutf8", os.path.join(os.path.dirname(__file__), "grep_fallback.py")]
    engine = [ripgrep, *_RIPGREP] if ripgrep else fallback
    pattern = re.sub(_PATTERN_PART, _in_any_form, arguments["pattern"]).replace("\0", r"\x00")
    return [*engine, *(option for option, wanted in options.items() if wanted), f"--regexp={pattern}", "--"]


def _in_any_form(part: re.Match[str]) -> str:
    """A letter with accents matches both composed and decomposed, since a model cannot see which a file has."""
    forms = dict.fromkeys((part[0], normalize("NFC", part[0]), normalize("NFD", part[0])))
    return f"(?:{'|'.join(forms)})" if part["letter"] and len(forms) > 1 else part[0]


def _context(arguments: Json) -> tuple[int, int]:
    if arguments.get("output_mode") != "content" or arguments.get("-o"):
        return 0, 0
    wanted: Json = dict.fromkeys(("-B", "-A"), arguments.get("-C", arguments.get("context", 0))) | arguments
    before, after = (min(int(wanted[side]), _MOST_CONTEXT) for side in ("-B", "-A"))
    return before, after


async def _records(arguments: Json, files: Sequence[str], ripgrep: str | None) -> AsyncGenerator[tuple[str, str], None]:
    """What the engine prints of text files: a path, a NUL, and the rest of a line."""
    last, skip = "", False
    legacy: Encoding | None = None
    for command in await _commands(arguments, files, ripgrep):
        try:
            async with spawn(command, cwd=None, env=os.environ, grace=0) as engine:
                assert engine.stdout and engine.stderr
                while name := await _until(engine.stdout, b"\0"):
                    path, rest = os.fsdecode(name), await _until(engine.stdout, b"\n")
                    if path != last:
                        last, skip, legacy = path, _is_binary(path), None
                    if skip:
                        continue
                    try:
                        line = rest.decode()
                    except UnicodeDecodeError:  # the engine passed on the file's own bytes
                        legacy = legacy or await asyncio.to_thread(_encoding_of_file, path)
                        line = legacy.decode(rest)
                    yield path, line.removesuffix("\r")
                complaint = (await engine.stderr.read()).decode(errors="replace").strip()
                if await engine.wait() not in (0, 1) and complaint:
                    raise ToolError(f"The search failed: {complaint}")
        except OSError as error:
            raise ToolError(f"The search could not start: {error.strerror}.") from None


async def _commands(arguments: Json, files: Sequence[str], ripgrep: str | None) -> list[list[str]]:
    """One command for each encoding and batch. With ripgrep and an ASCII pattern, no encoding is detected."""
    by_encoding: Mapping[str | None, Sequence[str]] = {None: files}
    if not (arguments["pattern"].isascii() and ripgrep):
        by_encoding = await asyncio.to_thread(_by_encoding, files, arguments["pattern"])
    return [
        [*_command(arguments, encoding, ripgrep), *batch]
        for encoding, paths in by_encoding.items()
        for batch in _batches(paths)
    ]


def _by_encoding(files: Iterable[str], pattern: str) -> dict[str | None, list[str]]:
    groups: dict[str | None, list[str]] = {None: []}
    for path in files:
        start = _sample(path, _SAMPLE if pattern.isascii() else MAX_WHOLE)
        if b"\0" not in start and (pattern.isascii() or start.isascii()):  # the encoding cannot change what matches
            groups[None].append(path)
        elif found := encoding_of(start):
            groups.setdefault(_LABELS.get(found.name), []).append(path)
    return groups


def _encoding_of_file(path: str) -> Encoding:
    return encoding_of(_sample(path, MAX_WHOLE)) or Encoding()


def _is_binary(path: str) -> bool:
    start = _sample(path, _SAMPLE)
    return b"\0" in start and encoding_of(start) is None


async def _until(stream: asyncio.StreamReader, end: bytes) -> bytes:
    try:
        return (await stream.readuntil(end))[:-1]
    except asyncio.IncompleteReadError:
        return b""


def _batches(files: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in files:
        batch.append(path)
        size += len(os.fsencode(path)) + 1
        if size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch or not files:
        yield batch or [os.devnull]  # a bad pattern is reported even when no file is left to search


def _sample(path: str, size: int) -> bytes:
    start = start_of(path, size + 1) or b""
    return start if len(start) <= size else whole_characters(start)


class _Listing:
    """Entries as grep prints them, with `--` between runs of lines when there is context."""

    def __init__(self, arguments: Json, cwd: str) -> None:
        self._mode = arguments.get("output_mode", "files_with_matches")
        self._numbered = arguments.get("-n", True)
        self._separated = any(_context(arguments))
        self._cwd = cwd
        self._last: tuple[str, int] | None = None

    def lines(self, path: str, rest: str) -> list[str]:
        name = shown(path, self._cwd)
        if self._mode != "content":
            return [f"{name}:{rest}" if self._mode == "count" else name]
        marked = rest.lstrip("0123456789")
        number, mark, text = int(rest.removesuffix(marked) or 0), marked[:1], marked[1:]
        gap = self._separated and self._last not in (None, (path, number - 1))
        self._last = path, number
        note = " [lines that end in CR alone are searched as one]" * ("\r" in text)
        text = (text if len(text) <= _WIDTH else f"{text[:_WIDTH]} [cut]") + note
        line = f"{name}{mark}{number}{mark}{text}" if self._numbered else f"{name}{mark}{text}"
        return ["--", line] if gap else [line]
