"""The kinds of value that a field can have. Each reads a node, and says what it expected if it cannot."""

from collections.abc import Callable, Mapping
from typing import Any

from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.variables import spelt_as_place
from capgraph.core.rules import MODES, Mode, Rule, Verdict
from capgraph.policy.expressions import Result, compiled
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import rule_notes

Reader = Callable[[Node, ConfigFile], Any]
"""Gives the value of a node, or None to leave it out. Raises `Malformed`."""

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def mismatch(node: Node, expected: str, remedy: str | None = None) -> Malformed:
    found = "a table" if node.is_table else "a list" if isinstance(node.value, list) else repr(node.value)
    return Malformed(f"expected {expected}, found {found}", node.line, remedy or f"write {expected}")


def subtree(node: Node, file: ConfigFile) -> Node:
    """For what is read later, once the files are merged."""
    return node


def text(node: Node, file: ConfigFile) -> str:
    if isinstance(node.value, bool):
        return str(node.value).lower()
    if isinstance(node.value, str | int | float) and "\0" not in str(node.value):
        return str(node.value)
    raise mismatch(node, "text")


def word(node: Node, file: ConfigFile) -> str | None:
    return text(node, file).strip() or None


def texts(node: Node, file: ConfigFile) -> tuple[str, ...]:
    return tuple(text(item, file) for item in node.items)


def joined(node: Node, file: ConfigFile) -> str:
    return " ".join(texts(node, file))


def names(node: Node, file: ConfigFile) -> tuple[str, ...]:
    """A list, or one text with commas in it."""
    return tuple(name.strip() for item in texts(node, file) for name in item.split(",") if name.strip())


def table(node: Node, file: ConfigFile) -> dict[str, Any]:
    if not node.is_table:
        raise mismatch(node, "a table")
    return dict(node.plain())


def anything(node: Node, file: ConfigFile) -> Any:
    return node.plain()


def path(node: Node, file: ConfigFile, base: str | None = None) -> str | None:
    written = spelt_as_place(text(node, file).strip())
    if written.startswith("$"):
        raise Malformed("a path cannot hold this variable", node.line, "write the path out, or start it with ~/ or ./")
    return file.place.absolute(written, base) if written else None


def boolean(node: Node, file: ConfigFile) -> bool:
    value = _BOOLEANS.get(str(node.value).strip().lower())
    if value is None:
        raise mismatch(node, "true or false")
    return value


def number(node: Node, file: ConfigFile) -> float:
    try:
        if 0 < (value := float(text(node, file))) < 1e15:
            return value
    except (ValueError, Malformed):
        pass
    raise mismatch(node, "a number above 0")


def milliseconds(node: Node, file: ConfigFile) -> float:
    return number(node, file) / 1000


def count(node: Node, file: ConfigFile) -> int:
    digits = str(node.value).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 16):
        raise mismatch(node, "a whole number")
    return int(digits)


def one_of(*values: str, also: Mapping[str, str] | None = None) -> Reader:
    by_folded = {fold(spelling): value for spelling, value in ({v: v for v in values} | dict(also or {})).items()}

    def read(node: Node, file: ConfigFile) -> str:
        given = text(node, file)
        if fold(given) in by_folded:
            return by_folded[fold(given)]
        meant = near_miss(given, values)
        raise mismatch(node, f"one of {', '.join(values)}", meant and f"did you mean {meant}?")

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


def rule_of(verdict: Verdict) -> Reader:
    def read(node: Node, file: ConfigFile) -> Rule:
        if not isinstance(node.value, str):
            raise mismatch(node, "a rule", 'write it as text, such as "Bash(git push *)"')
        rule = read_rule(node.value, node.line, file)
        file.diagnostics.extend(rule_notes(rule, verdict))
        return rule

    return read


def expression_of(result: Result) -> Reader:
    def read(node: Node, file: ConfigFile) -> str:
        source = text(node, file)
        try:
            compiled(source, result)
        except RuleError as error:
            raise Malformed(str(error), node.line, error.remedy) from None
        return source

    return read


def command_pattern(node: Node, file: ConfigFile) -> Rule | None:
    """What goes inside `Bash( )`. A program's bare name stands for every use of it."""
    pattern = text(node, file).strip()
    if not file.is_toml and pattern.endswith("/capgraph exec *"):
        return None  # `install` adds these to let our sandbox out of Claude Code's
    if not pattern.startswith("Bash("):
        pattern = f"Bash({pattern})" if " " in pattern or "*" in pattern or not pattern else f"Bash({pattern} *)"
    return read_rule(pattern, node.line, file)
