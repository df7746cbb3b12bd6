"""Commands that stand for all that a rule matches, each wildcard filled with text that no rule spells out."""

import shlex
from collections.abc import Iterator, Sequence

from capgraph.config.load import Config
from capgraph.core.actions import Action
from capgraph.core.rules import Rule
from capgraph.policy.rules.commands import CommandMatcher
from capgraph.policy.rules.parse import pattern_of
from capgraph.shell.analysis import analyse
from capgraph.shell.powershell import analyse_powershell

FILLER = "zq7any0qz"


def samples(rule: Rule, config: Config) -> Iterator[Sequence[Action]]:
    """The actions of each sample command, most general sample first."""
    pattern = pattern_of(rule)
    pattern = pattern[:-2] + " *" if pattern.endswith(":*") else pattern
    if rule.tool == "Bash" and not _is_balanced(pattern):
        pattern = shlex.join(CommandMatcher.of(rule).words)
    texts = [pattern.replace("*", f"{FILLER} {FILLER}"), pattern.replace("*", FILLER)]
    if pattern.endswith(" *") and pattern.count("*") == 1:
        texts.append(pattern[:-2])
    return (actions_of(rule.tool, text, config) for text in dict.fromkeys(texts))


def actions_of(shell: str, command: str, config: Config) -> Sequence[Action]:
    workspace = config.workspace
    if shell == "Bash":
        return analyse(command, cwd=workspace.root, workspace=workspace, programs=config.programs)
    return analyse_powershell(command, cwd=workspace.root, workspace=workspace)


def _is_balanced(pattern: str) -> bool:
    try:
        shlex.split(pattern)
    except ValueError:
        return False
    return True
