"""Calls that stand for all that a rule matches.

Each wildcard is filled with text that no rule spells out, so another rule matches the specimen only by a wildcard
of its own. Rules are thus compared by the policy's own matchers, at the cost of a few look-ups each.
"""

import posixpath
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from capgraph.config.load import Config
from capgraph.core.actions import Action, Runs
from capgraph.core.rules import Rule
from capgraph.core.tools import ToolInfo
from capgraph.policy.command_patterns import Pattern
from capgraph.policy.lists import Access, RuleList
from capgraph.policy.names import tool_named
from capgraph.policy.paths import PathRules, placements
from capgraph.policy.rules import host_of, kind_of, parameter_of, pattern_of
from capgraph.shell.analysis import analyse
from capgraph.shell.powershell import analyse_powershell

FILLER = "zq7any0qz"

Probe = Callable[[RuleList], Rule | None]
"""Looks one specimen up in one list."""


class Specimens:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._workspace = config.workspace
        self._servers = [server.name for server in config.servers]
        self._analysed: dict[tuple[str, str], Sequence[Action]] = {}
        self._probes: dict[tuple[Rule, bool, bool], list[Probe]] = {}
        restricting = (*config.policy.deny, *config.policy.ask)
        self._exempted = [path for rule in filter(is_exemption, restricting) for path in self._paths(rule, False)]

    def covering(self, rule: Rule, others: RuleList, *, grants: bool, others_grant: bool) -> Rule | None:
        """A rule of `others`, if they match every call that `rule` does. `grants` says that it is an allow rule."""
        key = rule, grants, others_grant
        if key not in self._probes:
            self._probes[key] = list(self._probes_of(*key))
        first = None
        for probe in self._probes[key]:
            if (found := probe(others)) is None:
                return None
            first = first or found
        return first

    def commands(self, rule: Rule) -> Iterator[Sequence[Action]]:
        """What each specimen of a command rule would do, the most general first."""
        pattern = pattern_of(rule)
        pattern = pattern[:-2] + " *" if pattern.endswith(":*") else pattern
        if rule.tool == "Bash" and not _is_balanced(pattern):
            pattern = shlex.join(Pattern(rule).words)
        texts = [pattern.replace("*", f"{FILLER} {FILLER}"), pattern.replace("*", FILLER)]
        if pattern.endswith(" *") and pattern.count("*") == 1:
            texts.append(pattern[:-2])
        return (self.actions(rule.tool, text) for text in dict.fromkeys(texts))

    def actions(self, shell: str, command: str) -> Sequence[Action]:
        if (shell, command) not in self._analysed:
            read = partial(analyse, programs=self._config.programs) if shell == "Bash" else analyse_powershell
            self._analysed[shell, command] = read(command, cwd=self._workspace.root, workspace=self._workspace)
        return self._analysed[shell, command]

    def matched(self, rule: Rule, *, grants: bool) -> list[list[Runs]]:
        """The commands of each specimen that the rule itself matches."""
        alone = RuleList([rule], granting=grants).commands(rule.tool)
        match = alone.allowing if grants else alone.catching
        every = ([each for each in actions if isinstance(each, Runs)] for actions in self.commands(rule))
        return [runs for runs in every if any(map(match, runs))]

    def _probes_of(self, rule: Rule, grants: bool, others_grant: bool) -> Iterator[Probe]:
        kind, tool = kind_of(rule), self._tool(rule)

        def or_whole(probe: Probe) -> Probe:
            return lambda rules: rules.whole(tool) or probe(rules)

        if kind == "whole":
            # A bare Read or Edit speaks for other tools too, so only the like of it covers it.
            bare: Access | None = "read" if rule.tool == "Read" else "edit" if rule.tool == "Edit" else None
            yield partial(_every_path, bare) if bare else or_whole(lambda _: None)
        elif kind in ("read", "edit"):
            access: Access = "read" if kind == "read" else "edit"
            yield from (partial(self._path, access, *path) for path in self._paths_and_exempted(rule, grants))
        elif kind == "command":
            find = _allowing if others_grant else _catching
            yield from (or_whole(partial(find, runs)) for runs in self.matched(rule, grants=grants))
        elif kind == "domain":
            yield from (or_whole(partial(_domain, host)) for host in _hosts(rule))
        elif kind == "agent":
            names = (rule.argument or "").replace("*", FILLER).split(",")
            yield from (or_whole(partial(RuleList.agent, agent_type=name.strip())) for name in names)
        else:
            field, pattern = parameter_of(rule)
            arguments = {field or FILLER: pattern.replace("*", FILLER)}
            yield or_whole(lambda rules: rules.parameter(tool, arguments))

    def _tool(self, rule: Rule) -> ToolInfo:
        name = rule.tool.replace("*", FILLER)
        is_server = name.startswith("mcp__") and name.count("__") == 1 and "*" not in rule.tool
        return tool_named(f"{name}__{FILLER}" if is_server else name, self._servers)

    def _path(self, access: Access, path: str, is_dir: bool, rules: RuleList) -> Rule | None:
        # What may not be read may not be edited either.
        accesses: tuple[Access, ...] = (access, "read") if rules is self._config.policy.denying else (access,)
        found = (
            rules.every_path(each) or rules.paths(each, self._workspace).match(path, is_dir, real=path)
            for each in accesses
        )
        return next(filter(None, found), None)

    def _paths_and_exempted(self, rule: Rule, grants: bool) -> list[tuple[str, bool]]:
        """What a `!` exempts may be all that the rule is there for."""
        alone = PathRules([rule], self._workspace, granting=grants)
        return [path for path in (*self._paths(rule, grants), *self._exempted) if alone.match(*path, real=path[0])]

    def _paths(self, rule: Rule, grants: bool) -> Iterator[tuple[str, bool]]:
        for placed in placements(rule, self._workspace, granting=grants):
            for depth in (3, 1, 0):
                names = [part for name in placed.names for part in (["*"] * depth if name == "**" else [name])]
                filled = (name.replace("*", FILLER).replace("?", "¿") for name in names)
                yield posixpath.normpath(posixpath.join(placed.folder, *filled)), pattern_of(rule).endswith("/")


def is_exemption(rule: Rule) -> bool:
    return kind_of(rule) in ("read", "edit") and pattern_of(rule).startswith("!")


def _is_balanced(pattern: str) -> bool:
    try:
        shlex.split(pattern)
    except ValueError:
        return False
    return True


def _every_path(access: Access, rules: RuleList) -> Rule | None:
    return rules.every_path(access)


def _catching(runs: Sequence[Runs], rules: RuleList) -> Rule | None:
    return next(filter(None, (rules.commands(run.shell).catching(run) for run in runs)), None)


def _allowing(runs: Sequence[Runs], rules: RuleList) -> Rule | None:
    needing = [run for run in runs if run.caveat or not run.wrapper]
    found = [rules.commands(run.shell).allowing(run) for run in needing]
    return found[0] if found and all(found) else None


def _hosts(rule: Rule) -> list[str]:
    host = host_of(rule).removesuffix(":*")
    deeper = [f"{FILLER}.{FILLER}.{host}"] if host == "*" or host.startswith("*.") else []
    return [each.replace("*", FILLER) for each in (*deeper, host)]


def _domain(host: str, rules: RuleList) -> Rule | None:
    name, _, port = host.rpartition(":")
    has_port = port.isdecimal() and (":" not in name or name.endswith("]"))
    return rules.domains.match(name, int(port)) if has_port else rules.domains.match(host)
