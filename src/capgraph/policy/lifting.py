"""The default protections that still hold under a policy. Only a rule that names the thing lifts one."""

import posixpath
from collections.abc import Iterator
from functools import cached_property, lru_cache

from msgspec.structs import replace

from capgraph.core.actions import Runs
from capgraph.core.rules import Rule, Verdict
from capgraph.core.workspace import Workspace
from capgraph.policy.commands import CommandMatcher, CommandRules, SortedWords
from capgraph.policy.defaults import ASKED_COMMANDS, ASKED_READS, DENIED_READS, INFORMING_OPTIONS
from capgraph.policy.lists import RuleList
from capgraph.policy.paths import PathMatcher, PathRules, placements
from capgraph.policy.policy import Policy
from capgraph.policy.protected import is_configuration, is_protected

_ASKED_COMMANDS = RuleList(ASKED_COMMANDS)


class Protections:
    def __init__(self, policy: Policy, workspace: Workspace) -> None:
        self._policy = policy
        self._workspace = workspace

    def reading(self, verdict: Verdict) -> PathRules:
        """The default Read rules that deny, or those that ask. Check a match with `lifts_read`."""
        return self._denied if verdict == "deny" else self._asked

    def on_read(self, verdict: Verdict, path: str, is_dir: bool = False, real: str | None = None) -> Rule | None:
        rule = self.reading(verdict).match(path, is_dir, real=real)
        return None if rule is None or self.lifts_read(path, is_dir) else rule

    def lifts_read(self, path: str, is_dir: bool = False) -> bool:
        return self._lifted.match(path, is_dir) is not None

    def lifting_write(self, path: str) -> Rule | None:
        """The allow rule that opens a protected path. For configuration it must name that very file."""
        workspace = self._workspace
        for rule in self._policy.allowing.of_kind("edit"):
            named = list(_without_wildcards(rule, workspace))
            if is_configuration(path, workspace):
                names_it = path in named and "*" not in PathMatcher.of(rule).pattern
            else:
                names_it = any(is_protected(each, workspace) for each in named)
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
        """The Read rules that take a path out of `DENIED_READS` and `ASKED_READS`, to be matched as grants.

        An allow, an ask and a `!` exemption each count, if a default still covers its pattern with the wildcards left
        out. So `Read(.env*)` and `Read(~/.ssh/config)` lift, and `Read(**)` and `Read(~/**)` do not.
        """
        policy = self._policy
        exemptions = [rule for rule in policy.denying.of_kind("read") if PathMatcher.of(rule).exempts]
        own = (*policy.allowing.of_kind("read"), *policy.asking.of_kind("read"), *exemptions)
        plain = (replace(rule, argument=PathMatcher.of(rule).pattern.removeprefix("!")) for rule in own)
        return tuple(rule for rule in plain if any(map(self._is_covered, _without_wildcards(rule, self._workspace))))

    def _is_covered(self, path: str) -> bool:
        return bool(self._asked.match(path) or self._denied.match(path))

    @cached_property
    def _denied(self) -> PathRules:
        return PathRules(DENIED_READS, self._workspace, granting=False)

    @cached_property
    def _asked(self) -> PathRules:
        whole_disk = replace(self._workspace, extra=("/",))  # another project's `.env` is no less secret
        return PathRules(ASKED_READS, whole_disk, granting=False)

    @cached_property
    def _lifted(self) -> PathRules:
        return PathRules(self.lifting, self._workspace, granting=True)


protections = lru_cache(maxsize=64)(Protections)


def lifting(policy: Policy, workspace: Workspace) -> tuple[Rule, ...]:
    return protections(policy, workspace).lifting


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
    return bool(fixed) and SortedWords(fixed).program == wanted.program and wanted.catches(SortedWords(fixed))
