"""Edit: replace exact text in a file, and leave every other byte as it was."""

import re

from capgraph.core.ports import ToolError
from capgraph.core.text import counted
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.encodings import Encoding, detect, is_binary, line_end, with_line_end
from capgraph.tools.files.changes import Change, FileChanger
from capgraph.tools.inputs import boolean, fields, string

_STRAIGHT = str.maketrans("‘’“”", "''\"\"")


class Edit(FileChanger):
    info = ToolInfo(
        spec=ToolSpec(
            "Edit",
            "Replace exact text in a file. old_string must occur once, unless replace_all is set: "
            "add neighbouring lines to make it unique. Copy its indentation exactly, without line numbers.",
            fields(
                "file_path",
                "old_string",
                "new_string",
                file_path=string("Absolute, or relative to the working directory."),
                old_string=string("The text to replace. Empty only for a new or empty file.", empty=True),
                new_string=string("What takes its place.", empty=True),
                replace_all=boolean("Replace every occurrence."),
            ),
        ),
        simple=True,
        access="actions",
        main_field="file_path",
    )

    def change(self, arguments: Json, before: bytes | None) -> Change:
        old, new = arguments["old_string"], arguments["new_string"]
        if before is None:
            if old:
                raise ToolError(f"{arguments['file_path']} does not exist. An empty old_string creates it.")
            return Change(Encoding().encode(new), "created.")
        if old == new:
            raise ToolError("old_string and new_string are the same, so there is nothing to change.")
        if is_binary(before):
            raise ToolError(f"{arguments['file_path']} is a binary file.")
        encoding = detect(before)
        text = encoding.decode(before)
        if text and not old:
            raise ToolError("old_string is empty, but the file is not. Give the text to replace.")

        # A model is shown no carriage returns, so a newline stands for either line end, unless it spells one out.
        literal = "\r" in old
        newline = "\n" if literal or "\r" not in text else r"\r?\n"  # plain text is found in linear time
        pattern = re.compile(newline.join(map(re.escape, old.split("\n"))))
        first = pattern.search(text)
        if not first:
            raise ToolError(f"old_string is not in the file. {_hint(text, old)}")
        if text and not arguments.get("replace_all"):
            _require_unique(pattern, first)
        usual = line_end(text)
        edited, count = pattern.subn(lambda at: new if literal else with_line_end(new, _end_at(at) or usual), text)
        line = _line(text, first.start())
        where = f"at line {line}" if count == 1 else f"the first at line {line}"
        return Change(encoding.encode(edited), f"replaced {counted(count, 'occurrence')}, {where}.")


def _require_unique(pattern: re.Pattern[str], first: re.Match[str]) -> None:
    text = first.string
    # Occurrences that overlap are ambiguous too. One that only drops the CR of a CRLF is the same one.
    step = 2 if first[0].startswith("\r\n") else 1
    second = pattern.search(text, first.start() + step)
    if second:
        raise ToolError(
            f"old_string occurs {max(len(pattern.findall(text)), 2)} times, first at lines "
            f"{_line(text, first.start())} and {_line(text, second.start())}. "
            "Add neighbouring text to pick one, or set replace_all."
        )


def _end_at(match: re.Match[str]) -> str | None:
    """The end of the line that the match starts in, since a file may mix them. None if that is far off or absent."""
    at = match.string.find("\n", match.start(), match.start() + 1_000)
    if at < 0:
        return None
    return "\r\n" if match.string[at - 1 : at] == "\r" else "\n"


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _hint(text: str, old: str) -> str:
    if re.match(r" *\d+\t", old):
        return "It seems to start with a line number, which is not part of the file."
    if (at := text.translate(_STRAIGHT).find(old.translate(_STRAIGHT))) >= 0:
        return f"The text at line {_line(text, at)} differs from it only in curly and straight quotes."
    words = old.split()
    nearly = words and " ".join(words) in " ".join(text.split())
    loose = re.search(r"\s+".join(map(re.escape, words)), text) if nearly else None
    if loose:
        return f"The text at line {_line(text, loose.start())} differs from it only in whitespace."
    return "Read the file again, and copy the text exactly."
