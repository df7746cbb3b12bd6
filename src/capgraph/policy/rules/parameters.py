"""`Tool(param:value)` and `Tool(pattern)`: rules on one top-level field of any tool's input."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from capgraph.core.diagnostics import did_you_mean
from capgraph.core.rules import Rule
from capgraph.core.text import composed, some
from capgraph.core.tools import BUILTIN_NAMES, Json, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import WildcardIndex, wildcard_matches
from capgraph.policy.rules.matcher import Advice, Entry, Matcher

_NAMED = re.compile(r"([\w$@.-]+)\s*:(?!//)\s*(.*)", re.DOTALL)
_ADDRESS_FIELD = r"(?i)^(?:to|b?cc)$|recipient|address|mail|phone|channel|host|domain|ur[li]s?$"
_SEPARATORS = r"[\s,;]+"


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

    def why_never(self, tool: ToolInfo) -> Advice | None:
        """Why no input that fits the tool's schema can match. A rule on many tools need not fit each of them."""
        schema = tool.spec.input_schema
        fields = schema.get("properties")
        is_own = self.tool in (tool.name, f"mcp__{tool.server}__{tool.raw_name}") and self.tool not in BUILTIN_NAMES
        if not (is_own and isinstance(fields, dict) and fields):
            return None
        written = None if self.field else re.match(r"(\w+)\s*[<>!=]", self.pattern)  # `amount > 100`
        if written and written[1] in fields:
            remedy = f"write {self.tool}({written[1]}:PATTERN), or use [[rules]] with a `when` on input.{written[1]}"
            return "a pattern is text, and cannot compare", remedy
        field = self.field or tool.main_field
        if field and field in fields:
            return _why_never_value(field, self.pattern, fields[field])
        is_open = schema.get("additionalProperties") or schema.keys() & {"patternProperties", "anyOf", "oneOf", "allOf"}
        if field is None or is_open:
            return None
        if near := did_you_mean(field, fields):
            return f"{tool.readable_name} has no field {field}", f"did you mean {near}?"
        if tool.main_field and _why_never_value(field, f"{field}:{self.pattern}", fields.get(tool.main_field)) is None:
            return None  # `npm:build` may be a value of the main field
        return f"{tool.readable_name} has no field {field}", f"its fields are {some(list(fields), 12)}"


def _why_never_value(field: str, pattern: str, schema: Any) -> Advice | None:
    choices = list(_choices(schema))
    types = {each.get("type") for each in choices} - {"null"}
    if types & {"number", "integer"} and (compared := re.fullmatch(r"([<>]=?|[!=]=)\s*(-?[\d.]+)", pattern)):
        condition = f"input.{field} {compared[1]} {compared[2]}"
        return "a pattern is text, and cannot compare numbers", f'use [[rules]] with when = "{condition}"'
    if types and types <= {"number", "integer"} and not re.fullmatch(r"[\d.e+*-]+", pattern):
        return f"{field} is a number", "write digits and *, or use [[rules]] with a `when`"
    if types == {"object"}:
        return f"{field} is an object", f"use [[rules]] with a `when` on input.{field}"
    values = [each.get("enum", [True, False] if each.get("type") == "boolean" else None) for each in choices]
    if values and all(isinstance(each, list) for each in values):
        texts = [text for each in values for value in each or () if (text := _scalar(value)) is not None]
        if not any(wildcard_matches(pattern, text) for text in texts):
            return f"{field} is never {pattern}", f"it is one of {some(texts, 12)}"
    return None


def _choices(schema: Any) -> Iterator[Json]:
    """The schemas that a value other than null may fit, or an item if the value is a list."""
    if not isinstance(schema, dict):
        yield {}
    elif branches := schema.get("anyOf") or schema.get("oneOf"):
        for branch in branches:
            yield from _choices(branch)
    elif isinstance(schema.get("type"), list):
        yield from _choices({"anyOf": [{**schema, "type": each} for each in schema["type"]]})
    elif schema.get("type") == "array":
        yield from _choices(schema.get("items"))
    elif schema.get("type") != "null":
        yield schema


class ParameterRules:
    """An index over the parameter rules that name one tool. An omitted field matches nothing."""

    def __init__(self, rules: Iterable[Rule], main_field: str | None, *, granting: bool) -> None:
        self._granting = granting
        self._fields: dict[str, WildcardIndex[tuple[str, Rule]]] = {}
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
        self._fields.setdefault(field, WildcardIndex()).add(composed(pattern), (pattern, rule))

    def match(self, arguments: Json) -> Rule | None:
        for field, patterns in self._fields.items():
            value = list(arguments.values()) if field == "*" else arguments.get(field)
            for text in _plain_reading(value) if self._granting else _readings(value):
                for pattern, rule in patterns.matching(composed(text)):
                    if not self._granting or _grants(field, pattern, text):
                        return rule
        return None


def _grants(field: str, pattern: str, text: str) -> bool:
    """In an address, an allow's `*` stays within that address: it spans no list, no `@` and no end of a host."""
    is_address = "@" in pattern or "://" in pattern or re.search(_ADDRESS_FIELD, field)
    if not is_address or not pattern.strip("*") or "*" not in pattern:
        return True
    addresses = [text] if re.search(_SEPARATORS, pattern) else re.split(_SEPARATORS, text.strip())
    if "://" in pattern:  # a URL's path may hold a comma, so a comma separates only where a scheme follows
        addresses = re.split(r"\s+|[,;](?=\w{1,20}://)", text.strip())
    return all(matches_address(pattern, address) for address in addresses)


def matches_address(pattern: str, address: str) -> bool:
    """Match one mail address or URL. The pattern's `*` spans neither an `@` nor the end of a host."""
    if "://" in pattern or pattern.startswith("*."):
        wanted, host = (re.split(r"[/?#\\]", each.split("://", 1)[-1])[0] for each in (pattern, address))
        if "@" in host or not wildcard_matches(wanted, host):
            return False
    elif "@" in pattern and address.count("@") != pattern.count("@"):
        return False
    return wildcard_matches(pattern, address)


def _plain_reading(value: object) -> Iterator[str]:
    """The value as an allow rule sees it. `docs/*` must not grant `docs/../.env`, so `..` matches no allow."""
    text = _scalar(value)
    if text is not None and ".." not in text.replace("\\", "/").split("/"):
        yield text


def _readings(value: object) -> Iterator[str]:
    """The value as a deny or ask sees it. Wrapping it in a list, padding it or respelling a path changes nothing."""
    if isinstance(value, list):
        for item in value:
            yield from _readings(item)
    elif (text := _scalar(value)) is not None:
        yield text
        yield " ".join(text.split())
        if "@" in text:  # any one of a list of addresses
            yield from re.split(r"[\s,;<>]+", text)
        if "/" in text:
            yield posixpath.normpath(text.strip()).replace("//", "/")  # `normpath` keeps two slashes at the start


def _scalar(value: object) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, str | int | float) else None
