"""What "always allow" would save: the narrowest rules that let this call through."""

from capgraph.core.actions import Action, Reads
from capgraph.core.rules import Rule
from capgraph.core.tools import ToolInfo
from capgraph.policy.check import CallCheck
from capgraph.policy.decide import apply_rules, apply_rules_to
from capgraph.policy.defaults import BUILT_IN
from capgraph.policy.policy import Policy
from capgraph.policy.rules import MATCHERS, RuleError, parse_rule

_MOST_RULES = 8
"""Nobody reads a longer list before saying yes to it."""


def suggest_rules(check: CallCheck, late: Action | None = None) -> tuple[Rule, ...]:
    """Rules for the call, or for an action that came up `late` in it. Empty unless they parse and would suffice."""
    texts = [_name_of(check.tool)] if late is None and check.tool.access == "unknown" and not check.blanket else []
    for action in [late] if late else check.actions:
        decision = apply_rules_to(check, action)
        if not isinstance(action, Reads) and any(
            each.rule and each.rule.source == BUILT_IN for each in decision.deciding
        ):
            return ()  # one keypress must not open a protected path, or capgraph's own commands, for good
        if decision.verdict == "ask":
            texts += (text for kind in set(MATCHERS.values()) for text in kind.suggest(action, check.workspace))
    try:
        rules = tuple(map(parse_rule, dict.fromkeys(texts)))
    except RuleError:
        return ()
    if not 0 < len(rules) <= _MOST_RULES:
        return ()
    trial = check.under(check.policy | Policy(allow=rules))
    return rules if (apply_rules_to(trial, late) if late else apply_rules(trial)).verdict == "allow" else ()


def _name_of(tool: ToolInfo) -> str:
    """As a person would write it, unless its server has put something in the name that a rule would read as syntax."""
    return tool.readable_name if tool.readable_name.replace("-", "_").isidentifier() else tool.name
