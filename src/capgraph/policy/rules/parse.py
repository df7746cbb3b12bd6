"""The text of a rule: parsing it, and finding the matcher for its argument."""

import re
from functools import cache, lru_cache

from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.rules import Rule, Verdict
from capgraph.core.tools import SHELL_TOOLS
from capgraph.policy.rules.agents import AgentMatcher
from capgraph.policy.rules.commands import CommandMatcher
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.matcher import Advice, Matcher, RuleError
from capgraph.policy.rules.names import WholeToolMatcher
from capgraph.policy.rules.parameters import ParameterMatcher
from capgraph.policy.rules.paths import EditMatcher, ReadMatcher
from capgraph.policy.rules.resources import PromptMatcher, ResourceMatcher

MATCHERS: dict[str, type[Matcher]] = {
    **dict.fromkeys(SHELL_TOOLS, CommandMatcher),
    **dict.fromkeys(("Read", "Grep", "Glob"), ReadMatcher),
    **dict.fromkeys(("Edit", "Write", "MultiEdit", "NotebookEdit"), EditMatcher),
    "WebFetch": DomainMatcher,
    "Agent": AgentMatcher,
    "Resource": ResourceMatcher,
    "Prompt": PromptMatcher,
}
"""How the argument is read, by the name that a rule starts with. For any other tool it is a pattern for a field."""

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

_EVERY_CALL = WholeToolMatcher("*", "*")

_NAME = re.compile(r"[\w*./@-]+")
_MCP_NAME = re.compile(r"mcp__(?!.*\smcp__)(?!.*:\*$)[^(),\x00-\x1f]+")  # servers and tools are named freely


def parse_rule(text: str, source: Source | None = None, base: str | None = None) -> Rule:
    """Raises `RuleError`, with a remedy. `base` is the folder that a path with one leading slash starts at."""
    if not isinstance(text, str) or not text.strip():
        raise RuleError(f"{text!r} is not a rule", "write Tool or Tool(pattern), as a string")
    text = text.strip()
    name, opened, rest = text.partition("(")
    name = name.rstrip()
    if not (_NAME.fullmatch(name) or _MCP_NAME.fullmatch(name)):
        raise RuleError(f"rule {text!r} does not start with a tool's name", _remedy(text))
    argument = _argument(text, name, rest) if opened else None
    rule = Rule(text, "Agent" if name == "Task" else name, argument, source, base)
    if error := matcher_of(rule).syntax_error():
        raise RuleError(f"rule {text!r} {error[0]}", error[1])
    return rule


def matcher_of(rule: Rule) -> Matcher:
    return _EVERY_CALL if rule.argument is None else _matcher(rule.tool, rule.argument)


def kind_of(rule: Rule) -> str:
    return matcher_of(rule).kind


@cache
def kinds_for(action: type) -> tuple[str, ...]:
    """The kinds of rule whose matchers name this type as their `action`."""
    return tuple(dict.fromkeys(matcher.kind for matcher in MATCHERS.values() if matcher.action is action))


def may_open_private_host(rule: Rule) -> bool:
    """A private host is denied until a rule names it, so even an ask rule on one loosens the policy."""
    return kind_of(rule) == "domain" and DomainMatcher.of(rule).may_be_private


def pattern_of(rule: Rule) -> str:
    return matcher_of(rule).pattern


@lru_cache(maxsize=100_000)  # loading a policy asks about each of its rules five times
def _matcher(tool: str, argument: str) -> Matcher:
    usual = MATCHERS.get(tool, ParameterMatcher)
    field, colon, value = argument.partition(":")
    is_timeout = usual is CommandMatcher and field == "timeout" and value.strip().isdecimal()  # not `timeout:*`
    names_a_field = colon and (is_timeout or field.strip() in _FIELDS.get(tool, "").split())
    return (ParameterMatcher if names_a_field else usual).parse(tool, argument)


def _argument(text: str, name: str, rest: str) -> str | None:
    if ")" not in rest:
        raise RuleError(f"rule {text!r} has no closing parenthesis", f"write {text})")
    if not rest.endswith(")"):
        raise RuleError(f"rule {text!r} goes on after its closing parenthesis", "give each rule an entry of its own")
    if "," in text and len(parts := split_rules(text)) > 1 and all(part.endswith(")") for part in parts):
        raise RuleError(f"{text!r} holds several rules", "give each rule an entry of its own")
    argument = rest[:-1].strip()
    if argument in ("", ":*", "!") or "\0" in argument:
        raise RuleError(f"rule {text!r} has no usable pattern", f"write {name} for every call, or give a pattern")
    return None if argument == "*" else argument


def _remedy(text: str) -> str:
    if _NAME.fullmatch(text.partition("（")[0]):  # typed on a Chinese or Japanese keyboard
        return "write " + text.translate(str.maketrans("（）：", "():"))
    if text.endswith(":*") and _NAME.fullmatch(text[:-2]):
        return f"write {text[:-2]} for every call"
    if len(split_rules(text)) > 1:
        return "give each rule an entry of its own"
    spaced = re.fullmatch(r"(\w+)[:\s]+([^()]+)", text)
    if spaced and spaced[1] in MATCHERS:
        return f"write {spaced[1]}({spaced[2]})"
    return "write Tool or Tool(pattern), such as Bash(git status *)"


def split_rules(text: str) -> list[str]:
    """Split at the commas that are outside parentheses."""
    parts, start, depth = [], 0, 0
    for position, char in enumerate(text):
        depth = max(0, depth + (char == "(") - (char == ")"))
        if char == "," and not depth:
            parts.append(text[start:position])
            start = position + 1
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def why_not_granting(rule: Rule) -> Advice | None:
    """Why this rule allows nothing when it stands in an allow list, and the remedy."""
    fixed, star, _ = rule.tool.partition("*")
    if star and not (fixed.startswith("mcp__") and "__" in fixed[6:]):
        return "a glob allows only the tools of one server", "name each tool, or write mcp__SERVER__*"
    return matcher_of(rule).why_not_granting()


def rule_notes(rule: Rule, verdict: Verdict) -> list[Diagnostic]:
    """Warnings for a rule that may not mean what it seems to, each saying how it is read."""
    if rule.tool == "Bash" and ":" not in (
        rule.argument or ""
    ):  # a fast path for the commonest rules, which never warn
        return []
    if verdict == "allow" and (fault := why_not_granting(rule)):
        return [Diagnostic("warning", f"{rule} allows nothing: {fault[0]}", rule.source, fault[1])]
    warnings = matcher_of(rule).warnings(rule, verdict)
    return [Diagnostic("warning", message, rule.source, remedy) for message, remedy in warnings]
