"""Reading words: quotes, escapes, expansions and here-documents.

A word can hold a script and a script holds words, so `BashParser` extends this class and supplies `script`.
Wherever bash's reading depends on its version or its options, the text is refused instead of guessed at.
"""

import re
from abc import ABC, abstractmethod
from typing import NoReturn, Self

from capgraph.core.actions import HOLE
from capgraph.shell.syntax import (
    Arithmetic,
    Node,
    NotUnderstood,
    Parameter,
    Part,
    ProcessSubstitution,
    Quoted,
    Redirect,
    Substitution,
    Word,
    check_depth,
)

# A backslash-newline counts as a blank only where it cannot join two halves of one token.
BLANKS = re.compile(r"(?:[ \t]+|(?<=[ \t\n])\\\n|\\\n(?=[ \t])|(?<=&&|\|\|)\\\n)*(?:#[^\n]*)?")
BARE = re.compile(r"""[^ \t\n;&|()<>'"\\$`]+""")
ORDINARY = re.compile(r"""[^'"\\$`(){}\[\]]+""")
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
BRACED = r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|[0-9]+|[@*#?$!-])"
OPERATOR = r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@]|(?=\})"
DELIMITER = r"""(?:[\w.:+=@%!/-]|\\\w|'[^'\n]*'|"[^"\\$`\n]*")+(?=[ \t\n;&|)<>]|\Z)"""
LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
ESCAPE = r"(?s)\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|U([0-9a-fA-F]{1,8})|(.))"


class Lexer(ABC):
    def __init__(self, source: str, depth: int = 0) -> None:
        self.source = source
        self.at = 0
        self.depth = depth
        self._documents: list[tuple[Redirect, str, bool]] = []
        self._substituting = False
        self._not_arithmetic: set[int] = set()

    @abstractmethod
    def script(self, closer: str = "") -> Node:
        """The commands up to and including `closer`, or up to the end."""

    def refuse(self, what: str = "") -> NoReturn:
        near = self.source[self.at : self.at + 20].partition("\n")[0]
        raise NotUnderstood(what or (f"unexpected `{near}`" if near else "a line or the command ends too soon"))

    def descend(self) -> None:
        self.depth += 1
        check_depth(self.depth)

    def take(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        if found:
            self.at += len(text)
        return found

    def match(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        """Consume a pattern. Rare ones come as text, so that start-up does not pay for compiling them."""
        found = (re.compile(pattern) if isinstance(pattern, str) else pattern).match(self.source, self.at)
        if found:
            self.at = found.end()
        return found

    def blanks(self) -> str:
        """Pass over blanks and a comment, and give the next character without consuming it."""
        if (char := self.source[self.at : self.at + 1]) and char in " \t\\#":
            self.match(BLANKS)
            return self.source[self.at : self.at + 1]
        return char

    def newlines(self) -> str:
        while (char := self.blanks()) == "\n":
            self.at += 1
            documents, self._documents = self._documents, []
            for document in documents:
                self._read_document(*document)
        return char

    def word(self) -> Word:
        """The word that starts here, which is empty if none does."""
        parts: list[Part] = []
        while True:
            if bare := self.match(BARE):
                parts.append(bare[0])
            char = self.source[self.at : self.at + 1]
            if char in ("<", ">") and self.take(char + "("):
                parts.append(ProcessSubstitution(self._substitution()))
            elif char in " \t\n;&|()<>" or self.source.startswith(("\\\n ", "\\\n\t"), self.at):
                return tuple(parts)
            else:
                parts += self._unquoted(char)

    def text(self, closer: str = "", opener: str = "") -> Word:
        """Text in which only `$`, backticks and backslashes are special, up to and including `closer`."""
        parts: list[Part] = []
        unclosed = 0
        while char := self.source[self.at : self.at + 1]:
            if char == closer and not unclosed:
                self.at += 1
                return tuple(parts)
            if char == "$":
                parts += self._dollar(quoted=True)
            elif char == "`":
                parts.append(self._backticks(quoted=True, in_quotes=closer == '"'))
            elif char == "\\":
                parts.append(self._escape_in_text(closer))
            elif char in "'\"" and closer not in ("", '"'):
                parts += self._quotes_in_expansion(char)
            elif ordinary := self.match(ORDINARY):
                parts.append(Quoted(ordinary[0]))
            else:
                unclosed += (char == opener) - (char == closer)
                if char == opener:
                    check_depth(self.depth + 1 + unclosed)  # each open bracket counts as a level
                parts.append(Quoted(char))
                self.at += 1
        return self.refuse(f"a closing {closer} is missing") if closer else tuple(parts)

    def arithmetic(self) -> Arithmetic | None:
        """`((...))`, unless the parentheses turn out to open two subshells."""
        start = self.at
        if start in self._not_arithmetic or not self.take("(("):
            return None
        self.descend()
        expression = self.text(")", "(")
        self.depth -= 1
        if self.take(")"):
            return Arithmetic(expression)
        self._not_arithmetic.add(start)  # or else nested attempts would take exponential time
        self.at = start
        return None

    def expect_document(self, redirect: Redirect) -> None:
        """Read a here-document's delimiter. Its body is filled in at the end of the line."""
        written = (self.match(DELIMITER) or self.refuse("the delimiter of a here-document is unusual"))[0]
        delimiter = re.sub(r"""\\(.)|'([^']*)'|"([^"]*)["]""", r"\1\2\3", written)
        self._documents.append((redirect, delimiter, delimiter == written))

    def _read_document(self, redirect: Redirect, delimiter: str, expands: bool) -> None:
        lines = []
        while self.at < len(self.source):
            found = self.match(r"((?:[^\\\n]+|\\[\s\S]?)*)\n?" if expands else r"(.*)\n?") or self.refuse()
            line = found[1].replace("\\\n", "") if expands else found[1]
            line = line.lstrip("\t") if redirect.operator == "<<-" else line
            if line == delimiter:
                break
            if self._substituting and line.startswith(delimiter) and ")" in line:
                self.refuse("a here-document may end in the middle of a line")
            lines.append(line + "\n")
        body = "".join(lines)
        redirect.target = self._nested(body).text() if expands else (Quoted(body),)

    def _nested(self, source: str) -> Self:
        nested = type(self)(source, self.depth)
        nested.descend()
        return nested

    def _unquoted(self, char: str) -> Word:
        """The quoted text, escape or expansion that starts with `char`, outside double quotes."""
        if char == "$":
            return self._dollar(quoted=False)
        if char == "`":
            return (self._backticks(quoted=False),)
        self.at += 1
        if char == '"':
            return self.text('"') or (Quoted(""),)
        if char == "'":
            return (Quoted((self.match(r"([^']*)'") or self.refuse("a closing ' is missing"))[1]),)
        return (Quoted((self.match(r".") or self.refuse("a backslash splits a word across lines"))[0]),)

    def _escape_in_text(self, closer: str) -> Quoted:
        escaped = self.source[self.at + 1 : self.at + 2]
        self.at += 1 + len(escaped)
        if escaped == "\n":
            return Quoted("")
        return Quoted(escaped if escaped in "$`\\" + closer else "\\" + escaped)

    def _quotes_in_expansion(self, char: str) -> Word:
        if char == '"':
            return self._unquoted(char)
        # Whether single quotes quote here depends on the operator, so accept them only around plain text.
        if not (found := self.match(r"""'[^'"\\$`(){}\[\]]*'""")):
            self.refuse("single quotes inside an expansion are ambiguous")
        return (Quoted(found[0]),)

    def _dollar(self, *, quoted: bool) -> Word:
        self.at += 1
        if name := self.match(NAME):
            if self.source.startswith("\\\n", self.at) and self.match(r"(?=\\\n[\w\\])"):
                self.refuse("a backslash splits a name across lines")
            return (Parameter(name[0], quoted),)
        if arithmetic := self.arithmetic():
            return (arithmetic,)
        if self.take("("):
            return (Substitution(self._substitution(), quoted),)
        if self.take("{"):
            return (self._braced(quoted),)
        if self.source.startswith(("[", "\\\n"), self.at):
            self.refuse()
        if not quoted and self.take("'"):
            body = self.match(r"((?:[^'\\]|\\[\s\S])*)'") or self.refuse("a closing ' is missing")
            return (Quoted(_decode_escapes(body[1])),)
        if not quoted and self.source.startswith('"', self.at):
            return self._unquoted('"')
        return (Quoted("$") if quoted else "$",)

    def _braced(self, quoted: bool) -> Parameter:
        self.descend()
        prefix, name = (self.match(BRACED) or self.refuse()).groups("")
        index = self.text("]", "[") if self.take("[") else None
        operator = (self.match(OPERATOR) or self.refuse())[0]
        start = self.at
        operand = self.text("}") if quoted or operator == ":" else self._operand()
        self.depth -= 1
        bare = not re.search(r"""['"\\]""", self.source[start : self.at])
        return Parameter(name, quoted, True, prefix, index, operator, operand, bare)

    def _operand(self) -> Word:
        parts: list[Part] = []
        while not self.take("}"):
            if bare := self.match(r"""(?:[^'"\\$`}<>]|[<>](?!\())+"""):
                parts.append(bare[0])
            elif (char := self.source[self.at : self.at + 1]) in "<>":
                self.refuse()
            else:
                parts += self._unquoted(char)
        return tuple(parts)

    def _substitution(self) -> Node:
        outer = self._documents, self._substituting
        self._documents, self._substituting = [], True
        self.descend()
        body = self.script(")")
        self.depth -= 1
        if self._documents:
            self.refuse("a here-document starts inside a substitution and ends outside it")
        self._documents, self._substituting = outer
        return body

    def _backticks(self, *, quoted: bool, in_quotes: bool = False) -> Substitution:
        body = (self.match(r"`((?:[^`\\]|\\[\s\S])*)`") or self.refuse("a closing ` is missing"))[1]
        if "\\\n" in body or (quoted and not in_quotes and '\\"' in body):
            self.refuse("a backslash inside these backticks is ambiguous")
        body = re.sub(r'\\([$`\\"])' if in_quotes else r"\\([$`\\])", r"\1", body)
        return Substitution(self._nested(body).script(), quoted)


def _decode_escapes(text: str) -> str:
    """Decode the inside of `$'...'`. Bash's strings end at a NUL. Locale-dependent escapes count as computed."""
    return re.sub(ESCAPE, _decode_escape, text).partition("\0")[0]


def _decode_escape(escape: re.Match[str]) -> str:
    octal, byte, short, long, letter = escape.groups()
    if letter:
        return HOLE if letter in "cx" else LETTERS.get(letter, escape[0])
    code = int(octal, 8) & 0xFF if octal else int(byte or short or long, 16)
    return chr(code) if code < (0x80 if octal or byte else 0xD800) else HOLE
