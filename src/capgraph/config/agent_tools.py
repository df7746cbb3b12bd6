"""An agent's `tools` and `disallowedTools`, in all the ways that people write a list."""

import re
from collections.abc import Iterator

from capgraph.config import kinds
from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule
from capgraph.config.spelling import near_miss
from capgraph.config.syntax.nodes import Node
from capgraph.core.rules import Rule
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.policy.rules import rule_notes

_SEPARATORS = frozenset(",;|，、；")
_OTHER_PRODUCTS = frozenset(
    """
    Artifact BashOutput EndConversation EnterWorktree ExitWorktree KillBash KillShell LS LSP ListMcpResourcesTool
    Monitor MultiEdit NotebookRead ReadMcpResourceTool ScheduleWakeup Skill SlashCommand TaskGet TodoRead WebSearch
    Workflow
    """.split()  # noqa: SIM905
)


def allowed_tools(node: Node, file: ConfigFile) -> tuple[Rule, ...] | None:
    """None is every tool. An entry that cannot be read gives nothing, and the others hold."""
    words = list(_words(node, file))
    if any(word == "*" for word, _ in words):
        return None
    rules: dict[str, Rule] = {}
    for word, line in words:
        with file.reporting("warning", "`tools`"):
            rules.setdefault(word, read_rule(word, line, file))
    _report_strangers(list(rules.values()), node.line, file)
    return tuple(rules.values())


def disallowed_tools(node: Node, file: ConfigFile) -> Iterator[Rule]:
    """A misspelt built-in is taken away under its right name too."""
    for word, line in _words(node, file):
        rule = read_rule(word, line, file)
        file.diagnostics.extend(rule_notes(rule, "deny"))
        yield rule
        if meant := _misspelt(rule):
            file.report(
                "warning", f"`{rule.tool}` is not a built-in tool, and is read as {meant}", line, f"write {meant}"
            )
            yield read_rule(meant + word.removeprefix(rule.tool), line, file)


def split_switches(node: Node, file: ConfigFile) -> tuple[Node, Node]:
    """`tools: {write: false}`, as OpenCode has it, as a list of those switched on and one of those switched off."""
    on = [Node(name, switch.line) for name, switch in node.entries if kinds.boolean(switch, file)]
    off = [Node(name, switch.line) for name, switch in node.entries if not kinds.boolean(switch, file)]
    return Node("*" if off and not on else on, node.line), Node(off, node.line)


def _words(node: Node, file: ConfigFile) -> Iterator[tuple[str, int | None]]:
    for item in node.items:
        if item.value is not None and not isinstance(item.value, str):
            raise kinds.mismatch(item, "tool names", "list them like `Read, Grep`")
        words = [word.strip("\"'`“”‘’") for word in _split(item.value or "")]
        yield from ((word, item.line) for word in words if word and word.lower() != "none")


def _split(text: str) -> Iterator[str]:
    """At commas and spaces outside parentheses."""
    depth, start = 0, 0
    for mark in re.finditer(r"\\.|[()]|\s+(?![\s(])|[,;|，、；]", text):
        if mark[0] in "()":
            depth = max(0, depth + (1 if mark[0] == "(" else -1))
        elif not depth and (mark[0] in _SEPARATORS or mark[0].isspace()):
            yield text[start : mark.start()].strip()
            start = mark.end()
    yield text[start:].strip()


def _misspelt(rule: Rule) -> str | None:
    if rule.tool in BUILTIN_NAMES or rule.tool in _OTHER_PRODUCTS or "*" in rule.tool:
        return None
    return near_miss(rule.tool, _SORTED_BUILTINS)


_SORTED_BUILTINS = sorted(BUILTIN_NAMES)


def _report_strangers(rules: list[Rule], line: int | None, file: ConfigFile) -> None:
    """Any other name may be that of a Python tool, which only the session knows."""
    for rule in rules:
        if meant := _misspelt(rule):
            at = rule.source.line if rule.source else line
            file.report("warning", f"`{rule.tool}` is not a built-in tool", at, f"did you mean {meant}?")
    if foreign := [rule.tool for rule in rules if rule.tool in _OTHER_PRODUCTS]:
        message = f"`tools` names what only other products have: {', '.join(foreign)}"
        file.report("note", message, line, "keep them if another tool reads this file")
