"""TOML with line numbers. `tomllib` gives the values, and a scan of the same text says where each one is."""

import re
from collections.abc import Iterator
from typing import Any

from capgraph.config.syntax.nodes import Malformed, Node, check_depth

Path = tuple[str | int, ...]

_TOKEN = r"""(?xs)
      \#[^\n]*+
    | \"{3} (?:[^"\\]++ | \\. | "(?!""))*+ (?:"{3,5})?
    | '{3} (?:[^']++ | '(?!''))*+ (?:'{3,5})?
    | " (?:[^"\\\n]++ | \\.)*+ "?
    | ' [^'\n]*+ '?
    | [^\s\[\]{}=,.\#"']++
    | [\[\]{}=,.\n]
"""
_PLACE = r" \(at (?:line (\d+), column \d+|end of document)\)"
_REMEDIES = {
    "\xa0": "this line has a no-break space; type an ordinary one",
    "```": "remove the Markdown fence",
    "<<<<<<<": "finish resolving the merge conflict",
    "overwrite": "a key may be given once; join the two",
    "twice": "a table may be given once; join the two",
    "Unescaped": "write \\ as \\\\, or use single quotes",
    "Invalid value": "put text in straight quotes, and write true and false in lower case",
}


def parse_toml(text: str) -> Node:
    import tomllib  # takes 4 ms, which a project without a TOML file should not pay

    lines = _Locator(text).locate()  # first, as it refuses the deep nesting that tomllib is slow on
    try:
        values = tomllib.loads(text)
    except ValueError as error:
        place = re.search(_PLACE, str(error))
        line = int(place[1]) if place and place[1] else text.rstrip().count("\n") + 1
        problem = re.sub(_PLACE, "", str(error))
        clues = problem + "".join(text.split("\n")[line - 1 : line])
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in clues)
        raise Malformed(f"not valid TOML: {problem}", line, next(remedies, "check the quotes and brackets")) from None
    return _node(values, (), lines, 1)


def _node(value: Any, path: Path, lines: dict[Path, int], line: int) -> Node:
    line = lines.get(path, line)
    if isinstance(value, dict):
        return Node(tuple((key, _node(item, (*path, key), lines, line)) for key, item in value.items()), line)
    if isinstance(value, list):
        return Node([_node(item, (*path, index), lines, line) for index, item in enumerate(value)], line)
    return Node(value if isinstance(value, str | int | float) else str(value), line)


class _Locator:
    """Finds the first line of every path. It accepts any text, and its answers are right for valid TOML."""

    def __init__(self, text: str) -> None:
        self.tokens = self.scan(text)
        self.token, self.line = "\n", 1
        self.lines: dict[Path, int] = {}
        self.latest: dict[Path, int] = {}
        """The index of the last table in each array of tables."""

    @staticmethod
    def scan(text: str) -> Iterator[tuple[str, int]]:
        line = 1
        for match in re.finditer(_TOKEN, text):
            if match[0][0] != "#":
                yield match[0], line
                line += match[0].count("\n")

    def advance(self) -> None:
        self.token, self.line = next(self.tokens, ("", self.line))

    def take(self, token: str) -> bool:
        found = self.token == token
        if found:
            self.advance()
        return found

    def locate(self) -> dict[Path, int]:
        table: Path = ()
        while self.token:
            if self.take("["):
                table = self.header()
            elif not self.take("\n"):
                self.pair(table)
        return self.lines

    def header(self) -> Path:
        is_array = self.take("[")
        path = self.key(())
        if is_array:
            self.latest[path] = self.latest.get(path, -1) + 1
            path = self.mark((*path, self.latest[path]))
        while self.take("]"):
            pass
        return path

    def mark(self, path: Path) -> Path:
        check_depth(len(path), self.line)
        self.lines.setdefault(path, self.line)
        return path

    def key(self, path: Path) -> Path:
        while True:
            path = self.mark((*path, self.token.strip("\"'")))
            self.advance()
            if not self.take("."):
                return path
            if path in self.latest:
                path = (*path, self.latest[path])

    def pair(self, table: Path) -> None:
        path = self.key(table)
        if self.take("="):
            self.value(path)

    def value(self, path: Path) -> None:
        if self.take("["):
            for index, _ in enumerate(self.members("]")):
                self.value(self.mark((*path, index)))
        elif self.take("{"):
            for _ in self.members("}"):
                self.pair(path)
        else:
            self.advance()
            while self.token not in ("", "\n", ",", "]", "}"):
                self.advance()

    def members(self, closer: str) -> Iterator[None]:
        while self.token and not self.take(closer):
            if not (self.take(",") or self.take("\n")):
                yield
