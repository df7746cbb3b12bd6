"""The default protections that still hold under a policy. Only an allow rule that names the thing lifts one.

A deny or an ask lifts nothing, since a project may add those without being trusted.
"""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from msgspec.structs import replace

from capgraph.core.actions import Runs
from capgraph.core.paths import within_any
from capgraph.core.rules import Rule, Verdict
from capgraph.core.secrets import is_secret
from capgraph.core.workspace import Workspace
from capgraph.policy.commands import CommandMatcher, CommandRules, SortedWords
from capgraph.policy.defaults import ASKED_COMMANDS, ASKED_READS, BUILT_IN, DENIED_READS, INFORMING_OPTIONS
from capgraph.policy.lists import RuleList
from capgraph.policy.paths import PathMatcher, PathRules, placements
from capgraph.policy.policy import Policy
from capgraph.policy.protected import is_configuration, is_protected
from capgraph.policy.rules import kind_of

OTHER_PRINCIPALS = Rule("the privacy of other principals", "Read", source=BUILT_IN)
_ASKED_COMMANDS = RuleList(ASKED_COMMANDS)


class Protections:
    def __init__(self, policy: Policy, workspace: Workspace) -> None:
        self._policy = policy
        self._workspace = workspace

    def reading(self, verdict: Verdict) -> PathRules:
        """The default Read rules that deny, or those that ask. Check a match with `lifts_read`."""
        return _default_reads(verdict, self._workspace)

    def on_read(self, verdict: Verdict, path: str, is_dir: bool = False, real: str | None = None) -> Rule | None:
        if verdict == "deny" and within_any(real or path, (workspace := self._workspace).private):
            own = (*workspace.folders, *workspace.readable, *filter(None, [workspace.temp]))
            if not within_any(real or path, [*map(workspace.files.real, own)]):
                return OTHER_PRINCIPALS
        rule = self.reading(verdict).match(path, is_dir, real=real)
        return None if rule is None or self.lifts_read(path, is_dir) else rule

    def lifts_read(self, path: str, is_dir: bool = False) -> bool:
        return self._lifted.match(path, is_dir) is not None

    def lifting_write(self, path: str) -> Rule | None:
        """The allow rule that opens a protected path. For configuration it must name that very file."""
        workspace = self._workspace
        for rule in self._policy.allowing.of_kind("edit"):
            if is_configuration(path, workspace):
                names_it = path in _without_wildcards(rule, workspace) and "*" not in PathMatcher.of(rule).pattern
            else:
                names_it = names_a_default(rule, workspace)
            if names_it and PathRules([rule], workspace, granting=True).match(path):
                return rule
        return None

    def on_command(self, run: Runs) -> Rule | None:
        """The default rule that asks about a command which changes what an agent may do."""
        asked = _ASKED_COMMANDS.commands(run.shell)
        rule = asked.catching(run) or asked.might_catch(run)
        if rule is None or (not run.words and _only_informs(run)):
            return None
        allows = (each for each in self._policy.allowing.of_kind("command") if _spells_out(each, rule))
        return None if CommandRules(allows).allowing(run) else rule

    @cached_property
    def lifting(self) -> tuple[Rule, ...]:
        """The allow rules that take a path out of `DENIED_READS` and `ASKED_READS`."""
        return tuple(rule for rule in self._policy.allowing.of_kind("read") if names_a_default(rule, self._workspace))

    @cached_property
    def _lifted(self) -> PathRules:
        return PathRules(self.lifting, self._workspace, granting=True)


protections = lru_cache(maxsize=64)(Protections)


def names_a_default(rule: Rule, workspace: Workspace) -> bool:
    """Whether an allow rule may lift a default protection, which a wider rule would not.

    A path rule does if a default still covers its pattern with the wildcards left out. So `Read(.env*)` and
    `Read(~/.ssh/config)` lift, and `Read(**)` and `Read(~/**)` do not.
    """
    match kind_of(rule):
        case "read":
            defaults = (_default_reads("ask", workspace), _default_reads("deny", workspace))
            return any(rules.match(path) for path in _without_wildcards(rule, workspace) for rules in defaults)
        case "edit":
            return any(is_protected(path, workspace) for path in _without_wildcards(rule, workspace))
        case "command":
            variables = re.findall(r"\b[A-Z][A-Z0-9_]{2,}\b|(?<=[${])\w+", rule.argument or "")
            environment = workspace.files.environment()
            return (
                names_the_environment(rule)
                or any(is_secret(name, environment.get(name, "?")) for name in variables)
                or any(_spells_out(rule, default) for default in ASKED_COMMANDS)
            )
    return False


def names_the_environment(rule: Rule) -> bool:
    """As `Bash(env)` does."""
    return kind_of(rule) == "command" and CommandMatcher.of(rule).words in (["env"], ["printenv"])


@lru_cache(maxsize=16)
def _default_reads(verdict: Verdict, workspace: Workspace) -> PathRules:
    if verdict == "deny":
        return PathRules(DENIED_READS, workspace, granting=False)
    whole_disk = replace(workspace, extra=("/",))  # another project's `.env` is no less secret
    return PathRules(ASKED_READS, whole_disk, granting=False)


def _without_wildcards(rule: Rule, workspace: Workspace) -> Iterator[str]:
    for placed in placements(rule, workspace, granting=True):
        yield posixpath.normpath(posixpath.join(placed.folder, *(name.replace("*", "") for name in placed.names)))


def _only_informs(run: Runs) -> bool:
    options = {word for word in run.argv[1:] if word.startswith("-")}
    return bool(options) and options <= INFORMING_OPTIONS


def _spells_out(allow: Rule, default: Rule) -> bool:
    """`Bash(capgraph trust *)` does, and `Bash(capgraph *)` does not."""
    words, wanted = CommandMatcher.of(allow), CommandMatcher.of(default)
    fixed = words.words[: words.fixed]
    return words.program == wanted.program and wanted.catches(SortedWords(fixed))
