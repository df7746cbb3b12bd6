"""Readers: each turns one node into a setting's value, or says what it expected.

A setting's type chooses its reader (see `schema`). Where the type is not enough, its `Key` names a function here, as in
`read="sandbox_path"`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import ValidationError, convert

from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule, report_misspelt
from capgraph.config.spelling import COMMENT_KEYS, fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.variables import spelt_as_place
from capgraph.core.rules import MODES, Mode, Rule, Verdict
from capgraph.core.settings import Abilities
from capgraph.policy.expressions import Result, compiled
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import rule_notes

Reader = Callable[[Node, ConfigFile], Any]
"""Returns a node's value, or None to leave the setting out. Raises `Malformed`."""

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def subtree(node: Node, file: ConfigFile) -> Node:
    """Leave a value unread, for a later step that has a schema of its own."""
    return node


def anything(node: Node, file: ConfigFile) -> Any:
    return node.plain()


def table(node: Node, file: ConfigFile) -> dict[str, Any]:
    if not node.is_table:
        raise node.mismatch("a table")
    return dict(node.plain())


def text(node: Node, file: ConfigFile) -> str:
    if isinstance(node.value, bool):
        return str(node.value).lower()
    if isinstance(node.value, str | int | float) and "\0" not in str(node.value):
        return str(node.value)
    raise node.mismatch("text")


def word(node: Node, file: ConfigFile) -> str | None:
    return text(node, file).strip() or None


def texts(node: Node, file: ConfigFile) -> tuple[str, ...]:
    return tuple(text(item, file) for item in node.items)


def joined(node: Node, file: ConfigFile) -> str:
    return " ".join(texts(node, file))


def names(node: Node, file: ConfigFile) -> tuple[str, ...]:
    """A list, or one comma-separated text."""
    return tuple(name.strip() for item in texts(node, file) for name in item.split(",") if name.strip())


def boolean(node: Node, file: ConfigFile) -> bool:
    value = _BOOLEANS.get(str(node.value).strip().lower())
    if value is None:
        raise node.mismatch("true or false")
    return value


def disable_switch(node: Node, file: ConfigFile) -> bool:
    """A boolean that Claude Code writes as "disable"."""
    return str(node.value).strip().lower() in ("disable", "disabled") or boolean(node, file)


def count(node: Node, file: ConfigFile) -> int:
    digits = str(node.value).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 16):
        raise node.mismatch("a whole number")
    return int(digits)


def number(node: Node, file: ConfigFile) -> float:
    with suppress(ValueError, Malformed):
        if 0 < (value := float(text(node, file))) < 1e15:
            return value
    raise node.mismatch("a number above 0")


def number_or_zero(node: Node, file: ConfigFile) -> float:
    return 0 if node.value == 0 and node.value is not False else number(node, file)


def percentage(node: Node, file: ConfigFile) -> float:
    number = text(node, file).strip().removesuffix("%")
    if not (number.replace(".", "", 1).isdecimal() and float(number) <= 100):
        raise node.mismatch("a percentage from 0 to 100")
    return float(number)


def one_of(*values: str, also: Mapping[str, str] | None = None) -> Reader:
    """`also` maps other spellings to values."""
    by_folded = {fold(spelling): value for spelling, value in ({v: v for v in values} | dict(also or {})).items()}

    def read(node: Node, file: ConfigFile) -> str:
        given = text(node, file)
        if fold(given) in by_folded:
            return by_folded[fold(given)]
        meant = near_miss(given, values)
        raise node.mismatch(f"one of {', '.join(values)}", meant and f"did you mean {meant}?")

    return read


_mode = one_of(*MODES, also={"manual": "default", "auto": "default"})


def mode(node: Node, file: ConfigFile) -> Mode | None:
    value: Mode = _mode(node, file)
    if fold(str(node.value)) == "auto":
        message = "mode `auto` is read as `default`: no model judges calls here"
        file.report("note", message, node.line, "allow what should run unasked, or turn the sandbox on")
    if value == "bypassPermissions" and file.needs_trust:
        message = "a project cannot choose `bypassPermissions`, so this is ignored"
        file.report("warning", message, node.line, "pass --mode bypassPermissions if you mean it")
        return None
    return value


def search_mode(node: Node, file: ConfigFile) -> str:
    if text(node, file).strip().lower().partition(":")[0] == "auto":
        auto_threshold(node, file)
        return "auto"
    try:
        return "on" if boolean(node, file) else "off"
    except Malformed:
        raise node.mismatch("on, off, auto or auto:N") from None


def auto_threshold(node: Node, file: ConfigFile) -> float | None:
    """The N of a search mode that is given as `auto:N`."""
    _, colon, percent = text(node, file).partition(":")
    return percentage(Node(percent, node.line), file) if colon else None


def path(node: Node, file: ConfigFile, base: str | None = None) -> str | None:
    written = spelt_as_place(text(node, file).strip())
    if written.startswith("$"):
        raise Malformed("a path cannot hold this variable", node.line, "write the path out, or start it with ~/ or ./")
    return file.place.absolute(written, base) if written else None


def sandbox_path(node: Node, file: ConfigFile) -> str | None:
    """In the user's `settings.json` a relative path starts at that file's folder, as it does for Claude Code."""
    is_users = file.scope == "user" and not file.is_toml and not str(node.value).lstrip().startswith(("$", "%"))
    return path(node, file, file.base if is_users else None)


def hidden_path(node: Node, file: ConfigFile) -> str | None:
    """A path, or Claude Code's `{"path": ..., "mode": ...}`. Every mode hides the file, `mask` included."""
    return sandbox_path(node.get("path") or node, file)


def hidden_variable(node: Node, file: ConfigFile) -> str | None:
    """A name, or Claude Code's `{"name": ..., "mode": ...}`."""
    return word(node.get("name") or node, file)


def abilities(node: Node, file: ConfigFile) -> dict[str, Any]:
    """Some fields of `Abilities`. A dict, because only the fields given replace what capgraph knows of a model."""
    known = {fold(name): name for name in Abilities.__struct_fields__}
    given = {}
    for key, value in node.entries:
        if (name := known.get(fold(key))) in given:
            file.report("warning", f"`{key}` is given twice; the last one counts", value.line, "join the two")
        if name and value.value is not None:
            given[name] = value.plain()
        elif not (name or key.startswith(COMMENT_KEYS)):
            meant = near_miss(key, known.values())
            remedy = f"did you mean `{meant}`?" if meant else f"the keys here are {', '.join(known.values())}"
            file.report("warning", f"unknown key `{key}` is ignored", value.line, remedy)
    try:
        convert(given if node.is_table else node.plain(), Abilities)
    except ValidationError as error:
        raise Malformed(str(error), node.line, "see [model] in docs/reference.md") from None
    return given


def kept_tools(node: Node, file: ConfigFile) -> frozenset[str]:
    tools = names(node, file)
    report_misspelt(tools, node.line, file)
    return frozenset(tools)


def banned_tools(node: Node, file: ConfigFile) -> frozenset[str]:
    """A misspelt built-in is banned under its right name too."""
    tools = names(node, file)
    return frozenset((*tools, *report_misspelt(tools, node.line, file)))


def command_pattern(node: Node, file: ConfigFile) -> Rule | None:
    """What goes inside `Bash( )`. A program's bare name stands for every use of it."""
    pattern = text(node, file).strip()
    if not file.is_toml and pattern.endswith("/capgraph exec *"):
        return None  # `install` adds these to let our sandbox out of Claude Code's
    if not pattern.startswith("Bash("):
        pattern = f"Bash({pattern})" if " " in pattern or "*" in pattern or not pattern else f"Bash({pattern} *)"
    return read_rule(pattern, node.line, file)


def _rule(verdict: Verdict, node: Node, file: ConfigFile) -> Rule:
    if not isinstance(node.value, str):
        raise node.mismatch("a rule", 'write it as text, such as "Bash(git push *)"')
    rule = read_rule(node.value, node.line, file)
    file.diagnostics.extend(rule_notes(rule, verdict))
    return rule


allow_rule = partial(_rule, "allow")
ask_rule = partial(_rule, "ask")
deny_rule = partial(_rule, "deny")


def _expression(result: Result, node: Node, file: ConfigFile) -> str:
    source = text(node, file)
    try:
        compiled(source, result)
    except RuleError as error:
        raise Malformed(str(error), node.line, error.remedy) from None
    return source


condition = partial(_expression, "condition")
amount = partial(_expression, "amount")
