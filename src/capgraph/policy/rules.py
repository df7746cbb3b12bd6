"""The text of a rule: parsing it, telling what its argument is about, and warning of the format's traps."""

import re
from typing import Literal

from capgraph.core.diagnostics import CapgraphError, Diagnostic, Source
from capgraph.core.rules import Rule, Verdict
from capgraph.core.tools import BUILTIN_NAMES

Kind = Literal["whole", "command", "read", "edit", "domain", "agent", "parameter"]

_KINDS: dict[str, Kind] = {
    "Bash": "command",
    "PowerShell": "command",
    "Read": "read",
    "Grep": "read",
    "Glob": "read",
    "Edit": "edit",
    "Write": "edit",
    "MultiEdit": "edit",
    "NotebookEdit": "edit",
    "WebFetch": "domain",
    "Agent": "agent",
}

# A command or a path may hold a colon too, so for these tools only a known field starts `param:value`.
_SHELL_FIELDS = "description run_in_background dangerouslyDisableSandbox"
_FIELDS = {
    "Bash": _SHELL_FIELDS,
    "PowerShell": _SHELL_FIELDS,
    "Read": "offset limit pages",
    "Grep": "pattern glob type output_mode -i -n -o -A -B -C context head_limit offset multiline",
    "Glob": "pattern",
    "Edit": "old_string new_string replace_all",
    "Write": "content",
    "NotebookEdit": "new_source cell_id cell_type edit_mode",
    "WebFetch": "prompt url",
    "Agent": "description prompt subagent_type model run_in_background name isolation",
}
_MAIN_FIELDS = ("command:", "file_path:", "path:", "notebook_path:")
_SYSTEM_FOLDERS = frozenset(
    {"etc", "home", "Users", "usr", "var", "tmp", "opt", "root", "mnt", "private", "proc", "dev", "srv", "Volumes"}
)

_NAME = re.compile(r"[\w*./@-]+")
_MCP_NAME = re.compile(r"mcp__(?!.*\smcp__)(?!.*:\*$)[^(),\x00-\x1f]+")  # servers and tools are named freely
_PARAMETER = re.compile(r"([\w$@.-]+)\s*:(?!//)\s*(.*)", re.DOTALL)


class RuleError(CapgraphError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


def parse_rule(text: str, source: Source | None = None, base: str | None = None) -> Rule:
    if not isinstance(text, str) or not text.strip():
        raise RuleError(f"{text!r} is not a rule", "write Tool or Tool(pattern), as a string")
    text = text.strip()
    name, opened, rest = text.partition("(")
    name = name.rstrip()
    if not (_NAME.fullmatch(name) or _MCP_NAME.fullmatch(name)):
        raise RuleError(f"rule {text!r} does not start with a tool's name", _meant(text))
    argument = _argument(text, name, rest) if opened else None
    rule = Rule(text, "Agent" if name == "Task" else name, argument, source, base)
    kind = kind_of(rule)
    if kind == "command" and text.endswith("：*)") and _in_ascii(text).isascii():
        raise RuleError(f"rule {text!r} ends in a full-width colon", f"write {_in_ascii(text)}")
    if kind == "domain" and not _is_host(host_of(rule)):
        raise RuleError(f"rule {text!r} names no host", "write it as WebFetch(domain:example.com)")
    return rule


def _argument(text: str, name: str, rest: str) -> str | None:
    if ")" not in rest:
        raise RuleError(f"rule {text!r} has no closing parenthesis", f"write {text})")
    if not rest.endswith(")"):
        raise RuleError(f"rule {text!r} goes on after its closing parenthesis", "give each rule an entry of its own")
    if len(parts := split_rules(text)) > 1 and all(part.endswith(")") for part in parts):
        raise RuleError(f"{text!r} holds several rules", "give each rule an entry of its own")
    argument = rest[:-1].strip()
    if argument in ("", ":*", "!") or "\0" in argument:
        raise RuleError(f"rule {text!r} has no usable pattern", f"write {name} for every call, or give a pattern")
    return None if argument == "*" else argument


def _in_ascii(text: str) -> str:
    """With ASCII's marks in the place of those that a Chinese or Japanese keyboard gives."""
    return text.translate(str.maketrans("（）：", "():"))


def _meant(text: str) -> str:
    if _NAME.fullmatch(text.partition("（")[0]):
        return f"write {_in_ascii(text)}"
    if text.endswith(":*") and _NAME.fullmatch(text[:-2]):
        return f"write {text[:-2]} for every call"
    if len(split_rules(text)) > 1:
        return "give each rule an entry of its own"
    spaced = re.fullmatch(r"(\w+)[:\s]+([^()]+)", text)
    if spaced and spaced[1] in _KINDS:
        return f"write {spaced[1]}({spaced[2]})"
    return "write Tool or Tool(pattern), such as Bash(git status *)"


def split_rules(text: str) -> list[str]:
    """Split at the commas that are outside parentheses."""
    if "," not in text:
        return [text.strip()] if text.strip() else []
    parts, start, depth = [], 0, 0
    for position, char in enumerate(text):
        depth = max(0, depth + (char == "(") - (char == ")"))
        if char == "," and not depth:
            parts.append(text[start:position])
            start = position + 1
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def kind_of(rule: Rule) -> Kind:
    """What the argument is about. `parameter` is a pattern for one field of the input, named or main."""
    if rule.argument is None:
        return "whole"
    kind = _KINDS.get(rule.tool, "parameter")
    field, colon, value = rule.argument.partition(":")
    if not colon:
        return kind
    if field.strip() in _FIELDS.get(rule.tool, "").split():
        return "parameter"
    if kind == "command" and field == "timeout" and value.strip().isdecimal():  # `timeout:*` is the program
        return "parameter"
    return kind


def parameter_of(rule: Rule) -> tuple[str | None, str]:
    """The field that a parameter rule looks at (None is the tool's main field), and the pattern for its value."""
    named = _PARAMETER.fullmatch(rule.argument or "")
    return (named[1], named[2]) if named else (None, rule.argument or "*")


def host_of(rule: Rule) -> str:
    """The host pattern of a `WebFetch` rule, which people also write bare or as a URL."""
    host = (rule.argument or "*").removeprefix("domain:").strip()
    return host.split("://", 1)[-1].partition("/")[0]


def _is_host(host: str) -> bool:
    return bool(re.fullmatch(r"[\w*.:\[\]-]+", host) and host.strip(".:[]"))


def pattern_of(rule: Rule) -> str:
    """The argument of a command or path rule, less a needless `command:` or `file_path:`."""
    argument = rule.argument or "*"
    if argument.startswith(_MAIN_FIELDS) and argument != "command:*":  # that one is the shell's `command`
        return argument.partition(":")[2].strip() or argument
    return argument


def why_not_granting(rule: Rule) -> tuple[str, str] | None:
    """Why this rule allows nothing when it stands in an allow list, and the remedy."""
    kind = kind_of(rule)
    fixed, star, _ = rule.tool.partition("*")
    if star and not (fixed.startswith("mcp__") and "__" in fixed[6:]):
        return "a glob allows only the tools of one server", "name each tool, or write mcp__SERVER__*"
    if kind == "parameter" and rule.tool in BUILTIN_NAMES:
        return "one field of a built-in tool's input can only deny or ask", "allow by command, path or domain"
    if kind in ("read", "edit") and pattern_of(rule).startswith("!"):
        return "`!` exempts only in deny and ask lists", "put the path in the deny or ask list"
    if kind == "domain" and _url_path(rule):
        return "rules go by host, which is more than this URL", f"write WebFetch(domain:{host_of(rule)})"
    return None


def _url_path(rule: Rule) -> str:
    return (rule.argument or "").split("://", 1)[-1].partition("/")[2].strip("*")


def rule_notes(rule: Rule, verdict: Verdict) -> list[Diagnostic]:
    """Warnings for a rule that may not mean what it seems to, each saying how it is read."""
    if rule.tool == "Bash" and ":" not in (rule.argument or ""):  # most rules, and never a trap
        return []
    if verdict == "allow" and (fault := why_not_granting(rule)):
        return [Diagnostic("warning", f"{rule} allows nothing: {fault[0]}", rule.source, fault[1])]
    kind, pattern = kind_of(rule), pattern_of(rule)
    notes = []
    if kind in ("command", "read", "edit"):
        usual = f"{rule.tool if kind == 'command' else kind.title()}({pattern})"
        if usual != f"{rule.tool}({rule.argument})":
            notes.append((f"{rule} is read as {usual}; Claude Code never matches it", f"write {usual}"))
    if kind in ("read", "edit") and _looks_absolute(pattern, rule.base):
        reading = "is not an absolute path" if verdict == "allow" else "is also read as an absolute path"
        message = f"{rule} {reading}: a single / starts at {rule.base or 'the project root'}"
        notes.append((message, f"write {kind.title()}(/{pattern}) for the absolute path"))
    if kind == "domain" and rule.argument != f"domain:{host_of(rule)}":
        usual = f"WebFetch(domain:{host_of(rule)})"
        notes.append((f"{rule} is read as {usual}", f"write {usual}"))
    return [Diagnostic("warning", message, rule.source, remedy) for message, remedy in notes]


def _looks_absolute(pattern: str, base: str | None) -> bool:
    top = pattern[1:].partition("/")[0]
    return pattern.startswith("/") and bool(top) and (top in _SYSTEM_FOLDERS or (base or "").startswith(f"/{top}/"))
