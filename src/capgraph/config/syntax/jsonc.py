"""JSON as people write it: with comments and trailing commas."""

import re
from collections.abc import Callable, Iterator
from json import JSONDecoder

from msgspec import DecodeError, Struct, json

from capgraph.config.syntax.nodes import Malformed, Node, check_depth

Path = tuple[str, ...]

_BLANK = re.compile(r"(?:\s++|//[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_PLAIN_STRINGS = re.compile(r'\[\s*+(?:"[^"\\\n]*+"\s*+(?:,\s*+|(?=\])))++\]')
_LITERAL = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_REMEDIES = {
    **dict.fromkeys("'“”‘’", 'use straight double quotes: "'),
    "#": "start a comment with //",
    "/": "close the comment with */",
    "`": "remove the Markdown fence",
    "<": "finish resolving the merge conflict",
    "": "the file may be cut short; close every bracket",
}


def parse_json(text: str, wanted: Callable[[Path], bool] | None = None) -> Node:
    """A file with nothing in it is an empty table. Values at paths that are not `wanted` are passed over quickly."""
    parser = _Parser(text, wanted)
    if not parser.peek():
        return Node((), 1)
    node = parser.value((), parser.line)
    if parser.peek():
        raise parser.expected("the end of the file")
    return node


class JsonMember(Struct, frozen=True):
    """Where one entry of a table, or one item of a list, stands in the text."""

    key: str | int
    start: int
    value: int
    end: int
    comma: int | None


def members_of(text: str, at: int) -> tuple[list[JsonMember], int, int]:
    """The members of the table or list that starts at or after `at`, and where its two brackets are."""
    parser = _Parser(text, None)
    parser.at = at
    is_table, opener = parser.peek()[0] == "{", parser.at
    members: list[JsonMember] = []
    for _ in parser.members("}" if is_table else "]"):
        start, key = parser.at, parser.string() if is_table else len(members)
        parser.take(":")
        parser.peek()
        value = parser.at
        if not parser.skip():
            parser.value((), parser.line)
        end = parser.at
        members.append(JsonMember(key, start, value, end, parser.at if parser.peek() == "," else None))
    return members, opener, parser.at - 1


class _Parser:
    def __init__(self, text: str, wanted: Callable[[Path], bool] | None) -> None:
        self.text = text
        self.wanted = wanted
        self.at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character after blanks and comments, or "" at the end."""
        if blank := _BLANK.match(self.text, self.at):
            self.move(blank.end())
        return self.text[self.at : self.at + 1]

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self.at += 1
        return found

    def expected(self, what: str) -> Malformed:
        found = self.peek()
        shown = repr(self.text[self.at : self.at + 20].partition("\n")[0]) if found else "the end of the file"
        remedy = _REMEDIES.get(found, "check the commas, quotes and brackets here and on the line before")
        return Malformed(f"not valid JSON: expected {what}, found {shown}", self.line, remedy)

    def value(self, path: Path, line: int) -> Node:
        check_depth(len(path), line)
        first = self.peek()
        if first == '"':
            return Node(self.string(), line)
        if first == "{":
            return Node(tuple(self.entry(path) for _ in self.members("}")), line)
        if first == "[":
            return Node(self.plain_strings() or [self.value((*path, ""), self.line) for _ in self.members("]")], line)
        literal = _LITERAL.match(self.text, self.at)
        if not literal:
            raise self.expected("a value")
        self.at = literal.end()
        try:
            return Node(json.decode(literal[0]), line)
        except DecodeError:
            raise Malformed("this number is out of range", line, "use a smaller one") from None

    def plain_strings(self) -> list[Node]:
        """A fast path for long lists of rules: read a list of strings without escapes in one step, or return []."""
        listed = _PLAIN_STRINGS.match(self.text, self.at)
        if not listed:
            return []
        pieces, nodes, line = listed[0].split('"'), [], self.line
        for gap, string in zip(pieces[::2], pieces[1::2], strict=False):
            line += gap.count("\n")
            nodes.append(Node(string, line))
        self.move(listed.end())
        return nodes

    def members(self, closer: str) -> Iterator[None]:
        """Stops at the start of each member of a list or table."""
        self.at += 1
        while not self.take(closer):
            yield
            if not self.take(",") and self.peek() != closer:
                raise self.expected(f"',' or '{closer}'")

    def entry(self, path: Path) -> tuple[str, Node]:
        if self.peek() != '"':
            raise self.expected("a key in double quotes")
        line, key = self.line, self.string()
        if not self.take(":"):
            raise self.expected("':'")
        if self.wanted and not self.wanted((*path, key)) and self.skip():
            return key, Node(None, line)
        return key, self.value((*path, key), line)

    def string(self) -> str:
        quoted = _STRING.match(self.text, self.at)
        if not quoted:
            raise Malformed("not valid JSON: a string is not closed", self.line, 'end it with " on the same line')
        self.at = quoted.end()
        if "\\" not in quoted[0]:
            return quoted[0][1:-1]
        try:
            return json.decode(quoted[0].replace("\t", "\\t"), type=str)
        except DecodeError:
            raise Malformed("not valid JSON: a bad escape in a string", self.line, "write \\ as \\\\") from None

    def skip(self) -> bool:
        """Pass over one value at the speed of C, if it is strict JSON."""
        self.peek()
        try:
            self.move(JSONDecoder().raw_decode(self.text, self.at)[1])
        except (ValueError, RecursionError):
            self.wanted = None  # each failure costs a scan from the start of the file
            return False
        return True
