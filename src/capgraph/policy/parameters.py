"""`Tool(param:value)` and `Tool(pattern)`: rules on one top-level field of any tool's input."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from capgraph.core.rules import Rule
from capgraph.core.tools import BUILTIN_NAMES, Json
from capgraph.core.workspace import Workspace
from capgraph.policy.matcher import Advice, Entry, Matcher
from capgraph.policy.wildcards import Wildcards

_NAMED = re.compile(r"([\w$@.-]+)\s*:(?!//)\s*(.*)", re.DOTALL)


class ParameterMatcher(Matcher):
    kind = "parameter"

    def __init__(self, tool: str, argument: str) -> None:
        named = _NAMED.fullmatch(argument)
        super().__init__(tool, named[2] if named else argument)
        self.field: str | None = named[1] if named else None
        """None is the tool's main field."""

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        return cls.of(wide.rule).field == cls.of(narrow.rule).field and super().covers(wide, narrow, workspace)

    def why_not_granting(self) -> Advice | None:
        if self.tool in BUILTIN_NAMES:
            return "one field of a built-in tool's input can only deny or ask", "allow by command, path or domain"
        return None


class ParameterRules:
    """An index over the parameter rules that name one tool. An omitted field matches nothing."""

    def __init__(self, rules: Iterable[Rule], main_field: str | None, *, granting: bool) -> None:
        self._granting = granting
        self._fields: dict[str, Wildcards[Rule]] = {}
        for rule in rules:
            matcher = ParameterMatcher.of(rule)
            field, pattern = matcher.field, matcher.pattern
            if field:
                self._add(field, pattern, rule)
            if main_field and not (field and granting):  # `npm:build` may be a value with a colon in it
                self._add(main_field, rule.argument or "*", rule)
            elif not field and not granting:  # with no main field, a bare pattern restricts every field
                self._add("*", pattern, rule)

    def _add(self, field: str, pattern: str, rule: Rule) -> None:
        self._fields.setdefault(field, Wildcards()).add(pattern, rule)

    def match(self, arguments: Json) -> Rule | None:
        for field, patterns in self._fields.items():
            value = list(arguments.values()) if field == "*" else arguments.get(field)
            for text in _plain_reading(value) if self._granting else _readings(value):
                for rule in patterns.matching(text):
                    return rule
        return None


def _plain_reading(value: object) -> Iterator[str]:
    """`docs/*` must not grant `docs/../.env`."""
    text = _scalar(value)
    if text is not None and ".." not in text.replace("\\", "/").split("/"):
        yield text


def _readings(value: object) -> Iterator[str]:
    """Wrapping a value in a list, padding it or respelling a path does not get it past a deny."""
    if isinstance(value, list):
        for item in value:
            yield from _readings(item)
    elif (text := _scalar(value)) is not None:
        yield text
        yield " ".join(text.split())
        if "/" in text:
            yield posixpath.normpath(text.strip()).replace("//", "/")  # `normpath` keeps two slashes at the start


def _scalar(value: object) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, str | int | float) else None
