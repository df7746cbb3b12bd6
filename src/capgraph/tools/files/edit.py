"""Write, which sets a file's whole content, and Edit, which replaces exact text and keeps every other byte."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from capgraph.core.encoding import Encoding, encoding_of
from capgraph.core.ports import Context, ToolError
from capgraph.core.text import composed, counted
from capgraph.core.tools import Json
from capgraph.tools.files.changes import FileChanger, NewContent, encoded, line_end, saved_like, with_line_end

_STRAIGHT = str.maketrans("‘’“”", "''\"\"")


class Write(FileChanger):
    def check_seen(self, arguments: Json, *, changed: bool, context: Context) -> None:
        super().check_seen(arguments, changed=changed, context=context)
        if not context.direct:
            raise ToolError(
                f"{arguments['file_path']} exists, and you have not read it all. Read the rest, or use Edit."
            )

    def change(self, arguments: Json, before: bytes | None) -> NewContent:
        content = arguments["content"]
        size = counted(len(content.splitlines()), "line")
        if before is None:
            return NewContent(encoded(content, Encoding()), f"created with {size}.", whole=True)
        if not (encoding := encoding_of(before)):
            return NewContent(encoded(content, Encoding()), f"replaced binary data with {size}.", whole=True)
        old_size = counted(len(encoding.decode(before).splitlines()), "line")
        return NewContent(saved_like(content, before, encoding), f"replaced {old_size} with {size}.", whole=True)


class Edit(FileChanger):
    def check_seen(self, arguments: Json, *, changed: bool, context: Context) -> None:
        """Only `replace_all` needs a fresh Read. A unique `old_string` is safe even if other lines have changed."""
        if arguments.get("replace_all"):
            super().check_seen(arguments, changed=changed, context=context)

    def change(self, arguments: Json, before: bytes | None) -> NewContent:
        old, new = arguments["old_string"], arguments["new_string"]
        if before is None:
            if old:
                raise ToolError(f"{arguments['file_path']} does not exist. An empty old_string creates it.")
            return NewContent(encoded(new, Encoding()), "created.")
        if old == new:
            raise ToolError("old_string and new_string are the same, so there is nothing to change.")
        if not (encoding := encoding_of(before)):
            raise ToolError(f"{arguments['file_path']} is a binary file.")
        text = _decode_lossless(before, encoding)
        if not old and text.lstrip("\ufeff"):
            raise ToolError("old_string is empty, but the file is not. Give the text to replace.")
        spans = _spans(text, old, every=arguments.get("replace_all", False)) if old else [(len(text), len(text))]

        # The old bytes are copied and never encoded again, since an encoding may have two codes for one character.
        parts, position, offset, usual = [], 0, 0, line_end(text)
        for start, end in spans:
            kept, dropped = (len(encoded(part, encoding)) for part in (text[position:start], text[start:end]))
            replacement = new if "\r" in old else with_line_end(new, _line_end_at(text, start) or usual)
            parts += [before[offset : offset + kept], encoded(replacement, encoding)]
            position, offset = end, offset + kept + dropped
        if old.isascii() and _could_mix(new, before, encoding):
            raise ToolError(
                f"The file was read as {encoding.name}, and if that is wrong, this would mix two encodings. If Read "
                "shows its text outside ASCII correctly, include some of it in old_string. Otherwise use escape "
                "sequences, or convert the file first. Nothing was written."
            )
        where = f"{'the first ' * (len(spans) > 1)}at line {_line(text, spans[0][0])}"
        return NewContent(
            b"".join([*parts, before[offset:]]), f"replaced {counted(len(spans), 'occurrence')}, {where}."
        )


def _could_mix(new: str, before: bytes, encoding: Encoding) -> bool:
    """Whether `new` would be damaged if the file's encoding was misjudged.

    Only a Unicode encoding is certain, with one exception: some GBK words are valid UTF-8 too, as `目录` is `Ŀ¼`.
    """
    if not encoding.is_unicode:
        return not new.isascii()
    may_be_gbk = not before.isascii() and not re.search(rb"[\x80-\xa0\xe0-\xff]", before)
    return may_be_gbk and bool(re.search("[\u4e00-\u9fff]", new))


def _decode_lossless(data: bytes, encoding: Encoding) -> str:
    """Text that accounts for every byte, stray ones included."""
    with suppress(UnicodeError):
        text = data.decode(encoding.name, "surrogateescape")
        if len(text.encode(encoding.name, "surrogateescape")) == len(data):
            return text
    raise ToolError(f"The file is not valid {encoding.name}, so editing it as text would damage it.")


def _spans(text: str, old: str, *, every: bool) -> list[tuple[int, int]]:
    """Where `old` stands. A model is shown no carriage returns, so a newline stands for any line end."""
    plain = text if "\r" in old else text.replace("\r\n" if "\n" in text else "\r", "\n")
    starts = list(_occurrences(plain, old))
    if not starts:
        raise ToolError(f"old_string is not in the file. {_hint(plain, old)}")
    if not every and (second := plain.find(old, starts[0] + 1)) >= 0:  # an overlapping match is ambiguous too
        raise ToolError(
            f"old_string occurs {max(len(starts), 2)} times, first at lines {_line(plain, starts[0])} and "
            f"{_line(plain, second)}. Add neighbouring text to pick one, or set replace_all."
        )
    crlfs = _occurrences(text, "\r\n") if len(plain) < len(text) else ()
    dropped = [at - count for count, at in enumerate(crlfs)]
    return [(at + bisect_left(dropped, at), at + len(old) + bisect_left(dropped, at + len(old))) for at in starts]


def _occurrences(text: str, part: str) -> Iterator[int]:
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + len(part))


def _line_end_at(text: str, offset: int) -> str | None:
    """The end of the line at `offset`, since a file may mix them. None if that is far off or absent."""
    at = text.find("\n", offset, offset + 1_000)
    if at < 0:
        return None
    return "\r\n" if text[at - 1 : at] == "\r" else "\n"


def _line(text: str, offset: int) -> int:
    return text.count("\n" if "\n" in text else "\r", 0, offset) + 1


def _hint(text: str, old: str) -> str:
    if re.match(r" *\d+\t", old):
        return "It seems to start with a line number, which is not part of the file."
    if (at := text.translate(_STRAIGHT).find(old.translate(_STRAIGHT))) >= 0:
        return f"The text at line {_line(text, at)} differs from it only in curly and straight quotes."
    if (at := composed(text).find(composed(old))) >= 0:
        return (
            f"The text at line {_line(composed(text), at)} differs from it only in how accents are encoded (Unicode "
            "NFD or NFC). Use the other form, or text with no accents."
        )
    words = " ".join(text.split())
    if old.strip() and (at := words.find(" ".join(old.split()))) >= 0:
        first = next(islice(re.finditer(r"\S+", text), words.count(" ", 0, at), None))
        return f"The text at line {_line(text, first.start())} differs from it only in whitespace."
    return "Read the file again, and copy the text exactly."
