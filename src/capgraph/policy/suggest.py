"""What "always allow" would save: the narrowest rules that let this call through."""

from capgraph.core.actions import Action, Connects, Reads, Runs, Writes
from capgraph.core.paths import posix, within
from capgraph.core.rules import Rule
from capgraph.core.tools import ToolInfo
from capgraph.policy.case import Case
from capgraph.policy.decide import weigh, weigh_action
from capgraph.policy.domains import canonical_host
from capgraph.policy.globs import escape
from capgraph.policy.paths import shown
from capgraph.policy.policy import Policy
from capgraph.policy.rules import RuleError, parse_rule

_MOST_RULES = 8
"""Nobody reads a longer list before saying yes to it."""


def suggest_rules(case: Case, late: Action | None = None) -> tuple[Rule, ...]:
    """Rules for the call, or for an action that came up `late` in it. Empty unless they parse and would suffice."""
    texts = [_name_of(case.tool)] if late is None and case.tool.access == "unknown" and not case.blanket else []
    for action in [late] if late else case.actions:
        if weigh_action(case, action).verdict == "ask":
            texts += _rules_for(case, action)
    try:
        rules = tuple(map(parse_rule, dict.fromkeys(texts)))
    except RuleError:
        return ()
    if not 0 < len(rules) <= _MOST_RULES:
        return ()
    trial = case.under(case.policy | Policy(allow=rules))
    return rules if (weigh_action(trial, late) if late else weigh(trial)).verdict == "allow" else ()


def _name_of(tool: ToolInfo) -> str:
    """As a person would write it, unless its server has put something in the name that a rule would read as syntax."""
    return tool.readable_name if tool.readable_name.replace("-", "_").isidentifier() else tool.name


def _rules_for(case: Case, action: Action) -> list[str]:
    match action:
        case Runs():
            from capgraph.policy.command_breadth import suggest_command_rule

            text = suggest_command_rule(action)
            return [text] if text else []
        case Reads():
            return [f"Read({pattern})" for pattern in _patterns(case, action.path)]
        case Writes():
            return [f"Edit({pattern})" for pattern in _patterns(case, action.path)]
        case Connects() if "*" not in action.host:
            return [f"WebFetch(domain:{canonical_host(action.host)})"]
    return []


def _patterns(case: Case, path: str) -> list[str]:
    """A grant must cover both a link and its target."""
    workspace = case.workspace
    below = "/**" if workspace.files.kind(path) == "folder" else ""
    patterns = []
    for spelling in (path, workspace.files.real(path)):
        name = escape(posix(shown(spelling, workspace)))
        if within(spelling, workspace.root):
            name = name if name == "." else f"./{name}"
        elif name.startswith("/"):
            name = f"/{name}"
        patterns.append(name.rstrip("/") + below if name != "//" else "//**")
    return patterns
