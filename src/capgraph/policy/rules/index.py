"""One list of rules, such as a policy's denies, indexed by kind. Each index is built when a call first needs it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from capgraph.core.actions import Action, Runs
from capgraph.core.rules import Rule
from capgraph.core.tools import Json, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.policy.rules.commands import CommandRules
from capgraph.policy.rules.domains import DomainRules
from capgraph.policy.rules.matcher import Advice
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parameters import ParameterMatcher, ParameterRules
from capgraph.policy.rules.parse import kind_of, kinds_for, matcher_of
from capgraph.policy.rules.paths import PathRules

Access = Literal["read", "edit"]


class RuleList:
    """Each look-up gives a rule that matches, or None. A `granting` list reads rules narrowly, and others widely.

    In an agent's own lists (`of_agent`), a bare `Read` or `Edit` means only the tool of that name.
    """

    def __init__(self, rules: Iterable[Rule], *, granting: bool = False, of_agent: bool = False) -> None:
        self.granting = granting
        self._kinds: dict[str, list[Rule]] = {}
        for rule in rules:
            self._kinds.setdefault(kind_of(rule), []).append(rule)
        self._whole = ToolNames(self.of_kind("whole"), granting=granting)
        self._bare = {} if of_agent else {rule.tool: rule for rule in reversed(self.of_kind("whole"))}
        self._on_fields = ToolNames(self.of_kind("parameter"), granting=granting)
        self._parameters: dict[tuple[str | None, ...], ParameterRules] = {}
        self._broken: dict[bytes, tuple[Rule, Advice] | None] = {}
        self._commands: dict[str, CommandRules] = {}
        self._paths: dict[tuple[Access, Workspace], PathRules] = {}

    def of_kind(self, kind: str) -> list[Rule]:
        return self._kinds.get(kind, [])

    def call(self, tool: ToolInfo, arguments: Json) -> Rule | None:
        """A rule on the call as a whole, by its tool or by a field of its input."""
        return self._whole.match(tool) or self.parameter(tool, arguments)

    def whole(self, tool: ToolInfo) -> Rule | None:
        """A rule that covers every call of the tool."""
        return self._whole.match(tool)

    def parameter(self, tool: ToolInfo, arguments: Json) -> Rule | None:
        if not (rules := self._on_fields.matching(tool)):
            return None
        key = (tool.name, tool.server, tool.raw_name, tool.main_field)
        if key not in self._parameters:
            self._parameters[key] = ParameterRules(rules, tool.main_field, granting=self.granting)
        return self._parameters[key].match(arguments)

    def broken(self, tool: ToolInfo) -> tuple[Rule, Advice] | None:
        """A rule on a field of this tool that can never match, as the tool's schema shows."""
        if not (rules := self._on_fields.matching(tool)):
            return None
        if tool.spec.content not in self._broken:
            faults = ((rule, ParameterMatcher.of(rule).why_never(tool)) for rule in rules)
            self._broken[tool.spec.content] = next(((rule, fault) for rule, fault in faults if fault), None)
        return self._broken[tool.spec.content]

    def command(self, run: Runs) -> Rule | None:
        rules = self.commands(run.shell)
        return rules.allowing(run) if self.granting else rules.catching(run)

    def commands(self, shell: str) -> CommandRules:
        if shell not in self._commands:
            self._commands[shell] = CommandRules(rule for rule in self.of_kind("command") if rule.tool == shell)
        return self._commands[shell]

    def paths(self, access: Access, workspace: Workspace) -> PathRules:
        """The Read or Edit rules that have a path. For a bare `Read` or `Edit`, see `every_path`."""
        rules = self._paths.get((access, workspace))
        if rules is None:
            rules = self._paths[access, workspace] = PathRules(self.of_kind(access), workspace, granting=self.granting)
        return rules

    def every_path(self, access: Access) -> Rule | None:
        """A bare `Read` or `Edit`, which speaks for every tool that reads or edits."""
        return self._bare.get(access.title())

    @cached_property
    def domains(self) -> DomainRules:
        return DomainRules(self.of_kind("domain"))

    def match(self, action: Action) -> Rule | None:
        """A rule on the action, among the kinds that have no index of their own."""
        rules = (rule for kind in kinds_for(type(action)) for rule in self.of_kind(kind))
        return next((rule for rule in rules if matcher_of(rule).applies_to(action, granting=self.granting)), None)
