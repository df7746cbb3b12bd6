"""Rules as people write them: in the permission lists, and in an agent's `tools` and `disallowedTools`.

A restriction with a typo is read both as written and as meant, so that a typo never loses a deny.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from capgraph.config.files import ConfigFile
from capgraph.config.spelling import builtin_meant, fold, is_known
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.config.variables import spelt_as_place
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.paths import posix
from capgraph.core.rules import Rule
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import kind_of, parse_rule, pattern_of, rule_notes

_PASTED = str.maketrans({"\xa0": " ", "\u200b": "", "\u2060": "", "\ufeff": ""})
"""Invisible characters that come with text copied from a web page."""

_BARE_PATH = r"\.[\w/]|\*\.\w|/|[\w*-]+/(?:\*\*|\*\.|$)"
"""Such as `.env`, `*.pem` or `secrets/**`, but not `github/*`, which is how VS Code names a server's tools."""
_WINDOWS_SEPARATOR = r"\\++(?=[\w.]|\*\*|\*\.)"
"""A backslash that cannot be meant as an escape: one before a letter, a dot, `**` or `*.`."""

_LIST_MARK = r"\\.|[()]|[,;|\n，、；]|(?<!\s)[^\S\n]++(?!\()"
_EXCEPTION = r"(?i)^[-!^~]|(?:^|\s)(?:except|excluding|but|no|not|never|without|minus)(?:[\s:]|$)"


def read_rule(text: str, line: int | None, file: ConfigFile) -> Rule:
    visible = (text if text.isascii() else text.translate(_PASTED)).strip()
    try:
        rule = parse_rule(visible, file.at(line), file.base)
        if visible == text.strip():
            return rule
        file.report("warning", f"rule {text!r} holds an invisible character", line, f"type it again as {visible}")
        is_path = kind_of(rule) in ("read", "edit") and visible.partition("(")[0] == text.partition("(")[0]
        return parse_rule(text, file.at(line), file.base) if is_path else rule  # a path may really contain it
    except RuleError as error:
        raise Malformed(str(error), line, error.remedy) from None


def report_misspelt(names: Iterable[str], line: int | None, file: ConfigFile) -> list[str]:
    """Warn of each name that is a typo for a built-in, and return those built-ins."""
    typos = {name: meant for name in names if (meant := builtin_meant(name))}
    for name, meant in typos.items():
        file.report("warning", f"`{name}` is not a built-in tool", line, f"did you mean {meant}?")
    return list(typos.values())


def also_meant(rule: Rule, file: ConfigFile, *, keep_builtins: bool = False) -> Iterator[Rule]:
    """The corrected readings of a deny or ask rule, each with a warning. Raises `Malformed`.

    With `keep_builtins`, never guess a whole built-in: in a session's deny list, `Cash` may be a Python tool, not Bash.
    """
    line = rule.source.line if rule.source else None
    if rule.argument and rule.argument.startswith("!"):  # correcting an exemption would allow more
        return
    if rule.argument is None and re.match(_BARE_PATH, rule.tool):
        meant = read_rule(f"Read({rule.tool})", line, file)
        file.report("warning", f"{rule} names no tool, and is read as {meant}", line, f"write {meant}")
        yield meant
        return
    if tool := builtin_meant(rule.tool):
        if keep_builtins and rule.argument is None and fold(tool) != fold(rule.tool):
            file.report("warning", f"{rule} matches no tool", line, f"did you mean {tool}?")
            return
        file.report("warning", f"{rule} names no built-in tool, and is read as {tool}", line, f"write {tool}")
        rule = read_rule(tool + rule.text.removeprefix(rule.tool), line, file)
        yield rule
    if pattern := _meant_path(rule):
        meant = read_rule(f"{rule.tool}({pattern})", line, file)
        message = f"{rule} is also read as {meant}: a path in a rule has no variables, and `/` between its names"
        file.report("warning", message, line, f"write {meant}")
        yield meant


def also_meant_in_code(rules: Iterable[Rule], tools: Collection[str], file: ConfigFile) -> Iterator[Rule]:
    """`also_meant` for the rules that a program gives. `tools` names the program's own tools."""
    for rule in (rule for rule in rules if rule.tool not in tools):
        is_accounted_for = is_known(rule.tool) or "*" in rule.tool or builtin_meant(rule.tool)
        if not is_accounted_for and (near := did_you_mean(rule.tool, tools)):
            file.report("warning", f"{rule} matches no tool", None, f"did you mean {near}?")
        with file.reporting("error"):
            yield from also_meant(rule, file, keep_builtins=True)


def _meant_path(rule: Rule) -> str | None:
    if kind_of(rule) not in ("read", "edit"):
        return None
    written = pattern_of(rule)
    if posix(written) != written:  # a path from a drive is understood as it is
        return None
    meant = spelt_as_place(written if "/" in written else re.sub(_WINDOWS_SEPARATOR, "/", written))
    return meant if meant != written else None


def allowed_tools(node: Node, file: ConfigFile) -> tuple[Rule, ...] | None:
    """An agent's `tools`, or None for every tool. An unreadable entry grants nothing, and the others still hold."""
    words = list(_tool_entries(node))
    for word, line in words:
        if re.search(_EXCEPTION, word.partition("(")[0]):
            raise Malformed(f"{word!r} reads like an exception", line, "list what to leave out in `disallowedTools`")
    is_everything = any(word == "*" for word, _ in words)
    rules: dict[str, Rule] = {}
    for word, line in words:
        with file.reporting("error" if is_everything else "warning", "`tools`"):
            rules.setdefault(word, read_rule(word, line, file))
    _report_unknown_tools(list(rules.values()), node.line, file)
    return None if is_everything else tuple(rules.values())


def disallowed_tools(node: Node, file: ConfigFile) -> Iterator[Rule]:
    for word, line in _tool_entries(node):
        rule = read_rule(word, line, file)
        file.diagnostics.extend(rule_notes(rule, "deny"))
        yield rule
        yield from also_meant(rule, file)


def _tool_entries(node: Node) -> Iterator[tuple[str, int | None]]:
    for item in node.items:
        if item.value is not None and not isinstance(item.value, str):
            raise item.mismatch("tool names", "list them like `Read, Grep`")
        check_length(item.value or "", item.line)
        for part in _split_list(item.value or "", at_spaces=False):
            # Spaces divide a list only if every piece is a tool. Else `all but Bash` would give Bash.
            pieces = list(_split_list(part, at_spaces=True))
            words = pieces if all(map(is_known, pieces)) else [part]
            yield from ((word, item.line) for word in words if word.lower() != "none")


def _split_list(text: str, *, at_spaces: bool) -> Iterator[str]:
    """Split a list at commas and similar separators, outside parentheses."""
    depth, start, parts = 0, 0, []
    for mark in re.finditer(_LIST_MARK, text):
        if mark[0] in ("(", ")"):
            depth = max(0, depth + (1 if mark[0] == "(" else -1))
        elif not depth and mark[0][0] != "\\" and (at_spaces or mark[0] == "\n" or not mark[0].isspace()):
            parts.append(text[start : mark.start()])
            start = mark.end()
    return filter(None, (part.strip().strip("\"'`“”‘’") for part in (*parts, text[start:])))


def _report_unknown_tools(rules: list[Rule], line: int | None, file: ConfigFile) -> None:
    unknown = []
    for rule in rules:
        if report_misspelt([rule.tool], rule.source.line if rule.source else line, file):
            continue
        if rule.tool not in BUILTIN_NAMES and not rule.tool.startswith("mcp__") and "*" not in rule.tool:
            unknown.append(rule.tool)
    if unknown:
        message = f"`tools` names what is not built in: {', '.join(unknown)}"
        file.report("note", message, line, "keep them if your code or another product provides them")
