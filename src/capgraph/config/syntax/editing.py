"""Changing one value in JSON or TOML text, and leaving every comment and all other layout as it is."""

import json
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from capgraph.config.syntax.jsonc import JsonMember, members_of

Keys = Sequence[str | int]
"""The path to a value. An index one past the end of a list adds an item."""


def edit_toml(text: str, keys: Keys, value: Any) -> str:
    """The text with the value at `keys` set, or removed if it is None. Missing tables are made."""
    import tomlkit.items  # slow to import, and `lint` and `doctor` only read the files that `install` edits

    document = tomlkit.parse(text)
    holder: Any = document
    for depth, key in enumerate(keys[:-1]):
        if isinstance(key, str) and key not in holder:
            keys, value = keys[: depth + 1], _nested(keys[depth + 1 :], value)
            break
        holder = holder[key]
    if isinstance(value, dict) and isinstance(keys[-1], str) and keys[-1] not in holder:
        # Append a new table. tomlkit would insert it after its siblings, and part the next table from its comment.
        appended = f"{text.rstrip()}\n\n{tomlkit.dumps(_toml_item(_nested(keys, value)))}".lstrip("\n")
        with suppress(ValueError):  # its parent is an inline table
            tomllib.loads(appended)
            return appended
    if value is None:
        del holder[keys[-1]]
    elif keys[-1] == len(holder):
        holder.append(value)
    elif isinstance(holder, tomlkit.items.InlineTable) and isinstance(value, dict):
        holder[str(keys[-1])] = inline = tomlkit.inline_table()
        inline.update(value)
    else:
        holder[keys[-1]] = _toml_item(value)
    edited = tomlkit.dumps(document)
    return edited if value is not None else _with_comments_of(text, edited, "#")


def _with_comments_of(old: str, new: str, marker: str) -> str:
    """Restore the comment lines that were removed with a value, since the last often describe the next value."""
    if not re.search(rf"(?m)^\s*{marker}", old):
        return new
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    lines: list[str] = []
    for change, start, end, first, last in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        lost = (line for line in before[start:end] if change != "equal" and line not in after[first:last])
        lines += (*(line for line in lost if line.lstrip().startswith(marker)), *after[first:last])
    return "".join(lines)


def _toml_item(value: Any) -> Any:
    if isinstance(value, list) and len(str(value)) > 80:
        import tomlkit

        array = tomlkit.array()
        array.extend(value)
        return array.multiline(True)
    if isinstance(value, dict):
        return {key: _toml_item(item) for key, item in value.items()}
    return value


def edit_json(text: str, keys: Keys, value: Any) -> str:
    """As `edit_toml`."""
    try:
        members, opener, closer = members_of(text, 0)
    except IndexError:  # nothing but comments
        return edit_json(f"{text.rstrip()}\n{{}}\n".lstrip(), keys, value)
    unit = (members and _indent_at(text, members[0].start)) or "  "
    for depth, key in enumerate(keys):
        member = next((each for each in reversed(members) if each.key == key), None)
        if member is None:
            label = "" if isinstance(key, int) else f"{json.dumps(key, ensure_ascii=False)}: "
            added = label + _dumped(_nested(keys[depth + 1 :], value), unit)
            return _inserted(text, members, opener, closer, added, unit)
        if depth < len(keys) - 1:
            members, opener, closer = members_of(text, member.value)
        elif value is None:
            return _with_comments_of(text, _removed(text, members, member, opener, closer), "//")
        else:
            replacement = _dumped(value, unit).replace("\n", "\n" + _indent_at(text, member.start))
            return text[: member.value] + replacement + text[member.end :]
    return text


def _nested(keys: Keys, value: Any) -> Any:
    for key in reversed(keys):
        value = [value] if isinstance(key, int) else {key: value}
    return value


def _dumped(value: Any, unit: str) -> str:
    line = json.dumps(value, ensure_ascii=False)
    if len(line) <= 80 or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        rows = [f"{json.dumps(key, ensure_ascii=False)}: {_dumped(item, unit)}" for key, item in value.items()]
    else:
        rows = [_dumped(item, unit) for item in value]
    return line[0] + ("\n" + ",\n".join(rows)).replace("\n", "\n" + unit) + "\n" + line[-1]


def _indent_at(text: str, at: int) -> str:
    line = text[text.rfind("\n", 0, at) + 1 : at]
    return line[: len(line) - len(line.lstrip())]


def _inserted(text: str, members: list[JsonMember], opener: int, closer: int, added: str, unit: str) -> str:
    outer, last = _indent_at(text, opener), members[-1] if members else None
    end = len(text[:closer].rstrip())  # after any comment that follows the last member
    if last and "\n" not in text[opener:closer]:
        added = " " + " ".join(line.strip() for line in added.split("\n"))
    else:
        is_on_own_line = last and "\n" in text[opener : last.start]
        indent = _indent_at(text, last.start) if last and is_on_own_line else outer + unit
        added = ("\n" + added).replace("\n", "\n" + indent) + ("," if last and last.comma else "")
        if not last and "\n" not in text[end:closer]:
            added += "\n" + outer
    text = text[:end] + added + text[end:]
    return text[: last.end] + "," + text[last.end :] if last and not last.comma else text


def _removed(text: str, members: list[JsonMember], member: JsonMember, opener: int, closer: int) -> str:
    start, end = member.start, member.comma + 1 if member.comma else member.end
    if len(members) == 1 and not (text[opener + 1 : start] + text[end:closer]).strip():
        return text[: opener + 1] + text[closer:]
    before, rest_of_line = text[:start].rstrip(" \t"), text[end:].partition("\n")[0]
    if before.endswith("\n") and not rest_of_line.strip():
        start, end = len(before) - 1, end + len(rest_of_line)
    elif member.comma:
        end += len(rest_of_line) - len(rest_of_line.lstrip())
    elif not before.endswith("\n"):
        start = len(before)
    text = text[:start] + text[end:]
    comma = members[-2].comma if len(members) > 1 and not member.comma else None  # remove a trailing comma
    return text[:comma] + text[comma + 1 :] if comma else text
