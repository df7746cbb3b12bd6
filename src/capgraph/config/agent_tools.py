"""An agent's `tools` and `disallowedTools`, in all the ways that people write a list."""

import re
from collections.abc import Iterator

from capgraph.config import kinds
from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule
from capgraph.config.slips import also_meant, is_known, report_misspelt
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.core.rules import Rule
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.policy.rules import rule_notes

_MARK = re.compile(r"\\.|[()]|[,;|\n，、；]|(?<!\s)[^\S\n]++(?!\()")
_EXCEPTION = re.compile(r"(?i)^[-!^~]|(?:^|\s)(?:except|excluding|but|no|not|never|without|minus)(?:[\s:]|$)")


def allowed_tools(node: Node, file: ConfigFile) -> tuple[Rule, ...] | None:
    """None is every tool. An entry that cannot be read gives nothing, and the others hold."""
    words = list(_words(node, file))
    for word, line in words:
        if _EXCEPTION.search(word.partition("(")[0]):
            raise Malformed(f"{word!r} reads like an exception", line, "list what to leave out in `disallowedTools`")
    is_everything = any(word == "*" for word, _ in words)
    rules: dict[str, Rule] = {}
    for word, line in words:
        with file.reporting("error" if is_everything else "warning", "`tools`"):
            rules.setdefault(word, read_rule(word, line, file))
    _report_strangers(list(rules.values()), node.line, file)
    return None if is_everything else tuple(rules.values())


def disallowed_tools(node: Node, file: ConfigFile) -> Iterator[Rule]:
    for word, line in _words(node, file):
        rule = read_rule(word, line, file)
        file.diagnostics.extend(rule_notes(rule, "deny"))
        yield rule
        yield from also_meant(rule, file)


def split_switches(node: Node, file: ConfigFile) -> tuple[Node, Node]:
    """`tools: {write: false}`, as OpenCode has it, as a list of those switched on and one of those switched off."""
    on = [Node(name, switch.line) for name, switch in node.entries if kinds.boolean(switch, file)]
    off = [Node(name, switch.line) for name, switch in node.entries if not kinds.boolean(switch, file)]
    return Node("*" if off and not on else on, node.line), Node(off, node.line)


def _words(node: Node, file: ConfigFile) -> Iterator[tuple[str, int | None]]:
    for item in node.items:
        if item.value is not None and not isinstance(item.value, str):
            raise kinds.mismatch(item, "tool names", "list them like `Read, Grep`")
        check_length(item.value or "", item.line)
        for part in _split(item.value or "", at_spaces=False):
            # Spaces divide a list only if every piece is a tool. Else `all but Bash` would give Bash.
            pieces = list(_split(part, at_spaces=True))
            words = pieces if all(map(is_known, pieces)) else [part]
            yield from ((word, item.line) for word in words if word.lower() != "none")


def _split(text: str, *, at_spaces: bool) -> Iterator[str]:
    """At commas and their like, outside parentheses."""
    depth, start, parts = 0, 0, []
    for mark in _MARK.finditer(text):
        if mark[0] in ("(", ")"):
            depth = max(0, depth + (1 if mark[0] == "(" else -1))
        elif not depth and mark[0][0] != "\\" and (at_spaces or mark[0] == "\n" or not mark[0].isspace()):
            parts.append(text[start : mark.start()])
            start = mark.end()
    return filter(None, (part.strip().strip("\"'`“”‘’") for part in (*parts, text[start:])))


def _report_strangers(rules: list[Rule], line: int | None, file: ConfigFile) -> None:
    strangers = []
    for rule in rules:
        if report_misspelt([rule.tool], rule.source.line if rule.source else line, file):
            continue
        if rule.tool not in BUILTIN_NAMES and not rule.tool.startswith("mcp__") and "*" not in rule.tool:
            strangers.append(rule.tool)
    if strangers:
        message = f"`tools` names what is not built in: {', '.join(strangers)}"
        file.report("note", message, line, "keep them if your code or another product provides them")
