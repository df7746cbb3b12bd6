"""One list of rules, indexed by what each is about. An index is built when a call first needs it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from capgraph.core.rules import Rule
from capgraph.core.tools import Json, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.policy.rules.commands import CommandRules
from capgraph.policy.rules.domains import DomainRules
from capgraph.policy.rules.matcher import Advice, Matcher
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parameters import ParameterMatcher, ParameterRules
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.rules.paths import PathRules

Access = Literal["read", "edit"]


class RuleList:
    def __init__(self, rules: Iterable[Rule], *, granting: bool = False, of_agent: bool = False) -> None:
        """In the lists `of_agent`, a bare `Read` or `Edit` is just the tool of that name."""
        self._granting = granting
        self._kinds: dict[str, list[Rule]] = {}
        for rule in rules:
            self._kinds.setdefault(kind_of(rule), []).append(rule)
        self._whole = ToolNames(self.of_kind("whole"), granting=granting)
        self._bare = {} if of_agent else {rule.tool: rule for rule in reversed(self.of_kind("whole"))}
        self._parameter_names = ToolNames(self.of_kind("parameter"), granting=granting)
        self._parameters: dict[tuple[str | None, ...], ParameterRules] = {}
        self._broken: dict[bytes, tuple[Rule, Advice] | None] = {}
        self._commands: dict[str, CommandRules] = {}
        self._paths: dict[tuple[Access, Workspace], PathRules] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def of_kind(self, kind: str) -> list[Rule]:
        return self._kinds.get(kind, [])

    def whole(self, tool: ToolInfo) -> Rule | None:
        """The rule that covers every call of the tool."""
        return self._whole.match(tool)

    def every_path(self, access: Access) -> Rule | None:
        """A bare `Read` or `Edit`, which speaks for every tool that reads or edits."""
        return self._bare.get(access.title())

    def parameter(self, tool: ToolInfo, arguments: Json) -> Rule | None:
        rules = self._parameter_names.matching(tool)
        if not rules:
            return None
        key = (tool.name, tool.server, tool.raw_name, tool.main_field)
        if key not in self._parameters:
            self._parameters[key] = ParameterRules(rules, tool.main_field, granting=self._granting)
        return self._parameters[key].match(arguments)

    def broken(self, tool: ToolInfo) -> tuple[Rule, Advice] | None:
        """A rule on a field of this tool that the tool's schema shows can never match."""
        rules = self._parameter_names.matching(tool)
        if not rules:
            return None
        if tool.spec.content not in self._broken:
            faults = ((rule, ParameterMatcher.of(rule).why_never(tool)) for rule in rules)
            self._broken[tool.spec.content] = next(((rule, fault) for rule, fault in faults if fault), None)
        return self._broken[tool.spec.content]

    def commands(self, shell: str) -> CommandRules:
        if shell not in self._commands:
            self._commands[shell] = CommandRules(rule for rule in self.of_kind("command") if rule.tool == shell)
        return self._commands[shell]

    def paths(self, access: Access, workspace: Workspace) -> PathRules:
        """The rules with a path. `every_path` has the one without."""
        rules = self._paths.get((access, workspace))
        if rules is None:
            rules = self._paths[access, workspace] = PathRules(self.of_kind(access), workspace, granting=self._granting)
        return rules

    @cached_property
    def domains(self) -> DomainRules:
        return DomainRules(self.of_kind("domain"))

    def first(self, kind: type[Matcher], subject: object) -> Rule | None:
        """The first rule that matches, for a kind whose rules are too few to need an index."""
        return next((rule for rule in self.of_kind(kind.kind) if kind.of(rule).matches(subject)), None)
