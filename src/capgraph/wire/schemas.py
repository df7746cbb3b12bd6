"""Fit a tool's JSON Schema to what every provider takes, because one bad tool fails a whole request.

Fitting only ever loosens what the model is shown: calls are still validated against the original. `fit_schema`
makes a schema valid, and returns a sound one as the very same object. With `portable` it also takes out the patterns
that some providers refuse. `basic_schema` keeps only the few keywords that the strictest providers know.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import json

from capgraph.core.json_values import referent
from capgraph.core.tools import Json

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

_TOO_DEEP = f"its schema is nested deeper than the limit of {MAX_DEPTH} levels"
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_UNPORTABLE = re.compile(r"\(\?[^:]|\\[1-9pPkKcQG0]|\\[ux]\{|\[\^\]")
"""Lookaround, named groups, flags, backreferences, and the escapes on which regex engines differ."""
_UNIONS = ("allOf", "anyOf", "oneOf")
_NOT_AT_ROOT = frozenset({*_UNIONS, "$ref", "not", "enum", "const"})
_TYPES = {
    spelling: name
    for name, others in {
        "string": "str text",
        "integer": "int long",
        "number": "float double",
        "boolean": "bool",
        "array": "list tuple",
        "object": "dict map",
        "null": "none",
    }.items()
    for spelling in (name, *others.split())
}


class Unfit(Exception):
    """No provider would take this schema, however it were fitted."""


def fit_schema(schema: object, *, portable: bool = False) -> Json:
    """A valid draft 2020-12 schema with a plain object at its root. The argument is never changed."""
    if schema is None or schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise Unfit("its schema is not a JSON object")
    original = _encoded(schema)
    fitted = _flat_root(_Fitter(schema, portable).schema(schema, 0))
    if json.encode(fitted) == original:
        return schema
    return _Fitter(fitted, portable).schema(fitted, 0)  # a reference may have pointed at something that has moved


def _encoded(schema: Json) -> bytes:
    try:
        encoded = json.encode(schema)
    except RecursionError:
        raise Unfit(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise Unfit(f"its schema is not valid JSON ({error})") from None
    if len(encoded) > MAX_BYTES:
        raise Unfit("its schema is larger than the limit of 1 MB")
    return encoded


def _resolve(root: Json, reference: object) -> Any:
    """The schema that a `$ref` names within this one, or None."""
    with suppress(LookupError):
        if isinstance(reference, str) and isinstance(target := referent(root, reference), dict | bool):
            return target
    return None


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


def _is(kind: type) -> Callable[[object], bool]:
    return lambda value: isinstance(value, kind)


def _matches(pattern: str) -> Callable[[object], bool]:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value) is not None


_VALUES: dict[str, Callable[[Any], bool]] = {
    keyword: check
    for keywords, check in (
        ("title description format pattern $comment $schema contentEncoding contentMediaType", _is(str)),
        ("uniqueItems deprecated readOnly writeOnly", _is(bool)),
        ("enum examples", _is(list)),
        ("minimum maximum exclusiveMinimum exclusiveMaximum", _is_number),
        ("minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties", _is_count),
        ("multipleOf", lambda value: _is_number(value) and value > 0),
        ("dependentRequired", lambda value: isinstance(value, dict) and all(map(_is_names, value.values()))),
        ("$id", _matches(r"[^#]*#?")),
        ("$anchor $dynamicAnchor", _matches(r"[A-Za-z_][-A-Za-z0-9._]*")),
        ("$dynamicRef $recursiveRef $recursiveAnchor $vocabulary", lambda _: False),
    )
    for keyword in keywords.split()
}
"""Keywords that hold plain values, and what the value must be. A keyword that fails is left out."""

_ONE_SCHEMA = frozenset(
    {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
    | {"unevaluatedItems", "unevaluatedProperties", "contentSchema"}
)
_SCHEMA_LISTS = frozenset({*_UNIONS, "prefixItems"})
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"})


class _Fitter:
    """Copies a schema, mending or leaving out each keyword that draft 2020-12 would refuse."""

    def __init__(self, root: Json, portable: bool = False) -> None:
        self._root = root
        self._portable = portable

    def schema(self, node: Json, depth: int) -> Json:
        if depth >= MAX_DEPTH:
            raise Unfit(_TOO_DEEP)
        fitted: Json = {}
        for keyword, value in _modern(node).items():
            mended = self._keyword(keyword, value, depth + 1)
            if mended is not ...:
                fitted[keyword] = mended
        if "array" in _listed(fitted.get("type")):
            fitted.setdefault("items", {})  # OpenAI refuses an array without it
        if self._portable and _UNPORTABLE.search(fitted.get("pattern", "")):
            _describe(fitted, {"pattern": fitted.pop("pattern")})
        if self._portable and any(map(_UNPORTABLE.search, fitted.get("patternProperties", ()))):
            _describe(fitted, {"patternProperties": fitted.pop("patternProperties")})
            fitted.pop("additionalProperties", None)
        return fitted

    def _keyword(self, keyword: str, value: Any, depth: int) -> Any:
        """The value that the keyword should have, or `...` to leave it out."""
        if keyword in _VALUES:
            return value if _VALUES[keyword](value) else ...
        if keyword == "type":
            return _known_types(value)
        if keyword == "required":
            return _names(value) if isinstance(value, list) else ...
        if keyword == "$ref":
            return ... if _resolve(self._root, value) is None else value
        if keyword in _ONE_SCHEMA:
            return self._child(value, depth) if isinstance(value, dict | bool | str) else ...
        if keyword in _SCHEMA_LISTS:
            return [self._child(each, depth) for each in value] if value and isinstance(value, list) else ...
        if keyword not in _SCHEMA_MAPS and keyword != "dependencies":
            return value
        if not isinstance(value, dict):
            return ...
        lists = keyword == "dependencies"
        return {name: each if lists and _is_names(each) else self._child(each, depth) for name, each in value.items()}

    def _child(self, node: object, depth: int) -> Json | bool:
        if isinstance(node, str):  # a shorthand that some servers use
            node = {"type" if node.lower() in _TYPES else "description": node}
        return node if isinstance(node, bool) else self.schema(node if isinstance(node, dict) else {}, depth)


def _describe(node: Json, constraints: Json) -> None:
    """Move constraints that the provider refuses into the description, so that the model can still obey them."""
    told = (
        f"{keyword}: {each if isinstance(each, str) else json.encode(each).decode()}"
        for keyword, each in constraints.items()
    )
    if text := "; ".join(each[:300] for each in told):
        node["description"] = f"{node.get('description', '')} ({text})".lstrip()


def _modern(node: Json) -> Json:
    """The node with the spellings of older drafts brought up to date."""
    if isinstance(node.get("items"), list):
        node = {**node, "prefixItems": node["items"], "items": node.get("additionalItems", {})}
        node.pop("additionalItems", None)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(flag) is True and bound in node:
            node = {keyword: value for keyword, value in node.items() if keyword != bound} | {flag: node[bound]}
    return node


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names(values: list[Any]) -> list[str]:
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))


def _known_types(value: object) -> Any:
    types = [_TYPES.get(str(each).lower()) for each in _listed(value)]
    if value is None or not types or None in types:
        return ...
    return _names(types) if isinstance(value, list) else types[0]


def _flat_root(root: Json) -> Json:
    """The root as a plain object: its unions and references folded into one set of properties."""
    if "object" not in _listed(root.get("type", "object")):
        raise Unfit(f"its input is of type {root['type']}, and a model can only send an object")
    flat = {keyword: value for keyword, value in root.items() if keyword not in _NOT_AT_ROOT}
    flat["type"] = "object"
    flat.setdefault("properties", {})
    if not _NOT_AT_ROOT.isdisjoint(root):
        fields = _RootProperties(root)
        flat["properties"], required = fields.of(root, 0)
        if required:
            flat["required"] = required
        if hint := fields.choice():
            flat["description"] = f"{flat.get('description', '')} {hint}".lstrip()
    return _legal_names(flat)


class _RootProperties:
    """Gathers the properties that an object may have, and those that it must, through unions and references."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[int, tuple[Json, list[str]]] = {}
        self._work = 0

    def of(self, node: object, depth: int) -> tuple[Json, list[str]]:
        if depth >= MAX_DEPTH:
            raise Unfit(_TOO_DEEP)
        if not isinstance(node, dict):
            return {}, []
        if id(node) not in self._known:
            self._known[id(node)] = {}, []  # ends a cycle of references
            self._known[id(node)] = self._gather(_Fitter(self._root).schema(node, 0), node, depth + 1)
        self._spend(sum(map(len, self._known[id(node)])))
        return self._known[id(node)]

    def choice(self) -> str:
        """A sentence for the description that lists the required fields of each branch of a root union."""
        branches = self._root.get("anyOf") or self._root.get("oneOf") or ()
        choices = list(dict.fromkeys(" and ".join(self.of(branch, 0)[1]) for branch in branches))
        return f"Give one of: {'; '.join(choices)}." if len(choices) > 1 and all(choices) else ""

    def _gather(self, sound: Json, node: Json, depth: int) -> tuple[Json, list[str]]:
        parts = [(sound.get("properties", {}), sound.get("required", []))]
        parts.append(self.of(_resolve(self._root, node.get("$ref")), depth))
        for union in _UNIONS:
            branches = [self.of(branch, depth) for branch in node[union]] if union in sound else []
            parts += branches if union == "allOf" or not branches else [self._either(branches)]
        properties: Json = {}
        for more, _ in parts:
            for name, schema in more.items():
                properties.setdefault(name, schema)
        return properties, _names([name for _, required in parts for name in required])

    def _either(self, branches: list[tuple[Json, list[str]]]) -> tuple[Json, list[str]]:
        forms: dict[str, dict[bytes, Any]] = {}
        for properties, _ in branches:
            for name, schema in properties.items():
                encoded = _encoded(schema)
                self._spend(len(encoded))
                forms.setdefault(name, {})[encoded] = schema
        merged = {
            name: {"anyOf": [*each.values()]} if len(each) > 1 else each.popitem()[1] for name, each in forms.items()
        }
        always = set(branches[0][1]).intersection(*(required for _, required in branches))
        return merged, [name for name in branches[0][1] if name in always]

    def _spend(self, work: int) -> None:
        """Bound the work: a small schema can refer to the same parts often enough to take hours."""
        self._work += work
        if self._work > 2 * MAX_BYTES:
            raise Unfit("the unions at its schema's root come to more than the limit of 1 MB")


def _legal_names(root: Json) -> Json:
    """Anthropic limits the names in the root's `properties`. Each other name becomes a pattern that matches only it."""
    odd = {name: schema for name, schema in root["properties"].items() if not _PROPERTY_NAME.fullmatch(str(name))}
    if not odd:
        return root
    patterns = {"^" + re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", str(name)) + "$": each for name, each in odd.items()}
    return root | {
        "properties": {name: schema for name, schema in root["properties"].items() if name not in odd},
        "patternProperties": root.get("patternProperties", {}) | patterns,
    }


_DESCRIBED = re.compile(r"pattern.*|format|default|enum|const|multipleOf|uniqueItems|(exclusiveM|m)(in|ax).*")
_EXPANDED_DEPTH = 16


def basic_schema(root: Json) -> Json:
    """A fitted schema in the subset that Gemini, Grok and Kimi all take: typed nodes, with no references."""
    return _BasicSchema(root).schema(root, (), 0)


class _BasicSchema:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._room = MAX_BYTES // 8
        """Bytes that references may still expand to."""

    def schema(self, given: object, followed: tuple[str, ...], depth: int) -> Json:
        node = dict(given) if isinstance(given, dict) else {}
        if reference := node.pop("$ref", None):
            target = self._expanded(reference) if reference not in followed and depth < _EXPANDED_DEPTH else None
            return self.schema((target or {"type": "object"}) | node, (*followed, reference), depth + 1)
        for part in [self.schema(each, followed, depth + 1) for each in node.pop("allOf", ())]:
            properties = part.get("properties", {}) | node.get("properties", {})
            required = part.get("required", []) + node.get("required", [])
            node = part | node | ({"properties": properties, "required": required} if properties else {})
        about = {"description": node["description"]} if "description" in node else {}
        branches = node.get("anyOf") or node.get("oneOf") or ()
        branches = [each for each in branches if isinstance(each, dict) and each.get("type") != "null"]
        if branches and "properties" not in node:
            options = [self.schema(each, followed, depth + 1) for each in branches]
            return (options[0] if len(options) == 1 else {"anyOf": options}) | about
        kept = self._typed(node, followed, depth + 1) | about
        _describe(kept, {key: each for key, each in node.items() if key not in kept and _DESCRIBED.fullmatch(key)})
        return kept

    def _expanded(self, reference: str) -> Json | None:
        target = _resolve(self._root, reference) if self._room > 0 else None
        self._room -= len(json.encode(target))
        if not isinstance(target, dict) or self._room <= 0:
            return None
        return _Fitter(self._root, portable=True).schema(target, 0)  # the target may not have been fitted yet

    def _typed(self, node: Json, followed: tuple[str, ...], depth: int) -> Json:
        """The node's one type, and what goes with it. A node that takes anything is shown as a string."""
        choices = [each for each in ([node["const"]] if "const" in node else node.get("enum", ())) if each is not None]
        implied = _TYPES[type(choices[0]).__name__] if choices else "object" if "properties" in node else "string"
        kind = next((each for each in _listed(node.get("type")) if each not in (None, "null")), implied)
        if kind == "array":
            return {"type": kind, "items": self.schema(node.get("items"), followed, depth)}
        if kind == "object":
            properties = {name: self.schema(each, followed, depth) for name, each in node.get("properties", {}).items()}
            required = [name for name in _names(node.get("required", [])) if name in properties]
            return {"type": kind, "properties": properties} | ({"required": required} if required else {})
        is_enum = choices and kind == "string" and all(isinstance(each, str) and each for each in choices)
        return {"type": kind, "enum": choices} if is_enum else {"type": kind}
