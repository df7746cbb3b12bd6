"""Permission rules as the values of fields."""

from capgraph.config import kinds
from capgraph.config.files import ConfigFile
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.rules import Rule, Verdict
from capgraph.policy.rules import RuleError, kind_of, parse_rule, rule_notes

_PASTED = str.maketrans({"\xa0": " ", "\u200b": "", "\u2060": "", "\ufeff": ""})
"""What comes along, unseen, with text copied from a web page."""


def read_rule(text: str, line: int | None, file: ConfigFile) -> Rule:
    visible = (text if text.isascii() else text.translate(_PASTED)).strip()
    try:
        rule = parse_rule(visible, file.at(line), file.base)
        if visible == text.strip():
            return rule
        file.report("warning", f"rule {text!r} holds an invisible character", line, f"type it again as {visible}")
        is_path = kind_of(rule) in ("read", "edit") and visible.partition("(")[0] == text.partition("(")[0]
        return parse_rule(text, file.at(line), file.base) if is_path else rule  # a file's name may really have one
    except RuleError as error:
        raise Malformed(str(error), line, error.remedy) from None


def rule_of(verdict: Verdict) -> kinds.Reader:
    def read(node: Node, file: ConfigFile) -> Rule:
        if not isinstance(node.value, str):
            raise kinds.mismatch(node, "a rule", 'write it as text, such as "Bash(git push *)"')
        rule = read_rule(node.value, node.line, file)
        file.diagnostics.extend(rule_notes(rule, verdict))
        return rule

    return read


def command_pattern(node: Node, file: ConfigFile) -> Rule:
    """What goes inside `Bash( )`. A program's bare name stands for every use of it."""
    pattern = kinds.text(node, file).strip()
    if not pattern.startswith("Bash("):
        pattern = f"Bash({pattern})" if " " in pattern or "*" in pattern or not pattern else f"Bash({pattern} *)"
    return read_rule(pattern, node.line, file)
