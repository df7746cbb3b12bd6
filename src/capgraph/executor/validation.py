"""Checking input against a tool's own schema, in bounded time and memory.

A schema comes from a server and its input from a model, and a few hundred bytes of each can cost a validator
gigabytes. So the work is estimated first. Ordinary input is checked in this process, and the rest in a child process
with limits.
"""

import math
import sys
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import json

from capgraph.core.json_values import referent
from capgraph.core.ports import Tool, ToolError
from capgraph.core.text import elided
from capgraph.core.tools import Json
from capgraph.executor import json_schema

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_FAULT_WIDTH = 300
_STEPS = 20_000
"""The most pairs of a subschema and a value that are checked in this process."""
_LARGEST_SCHEMA = 1 << 18
_MOST_PATTERNS = 100
_MOST_MATCHED = 1 << 14
"""Characters of input to a schema that has patterns."""
TIME_LIMIT = 5
_PLAIN_KEYWORDS = frozenset({"type", "description", "minLength", "minimum"})
_PLAIN_ROOT = frozenset({"type", "description", "properties", "required", "additionalProperties"})
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_ON_MEMBERS = ("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames")
_LISTS = ("enum", "const", "dependentRequired", "dependencies")
_UNESTIMATED = (b'"unevaluatedProperties"', b'"unevaluatedItems"', b'"$dynamicRef"', b'"$recursiveRef"')


class WouldBlock(Exception):
    """The input needs a child process, so validate it again off the event loop."""


def validate(tool: Tool, arguments: Json, *, partial: bool = False, may_block: bool = True) -> None:
    """Raise `ToolError` unless the input fits. With `partial`, required fields may be missing."""
    # A server's schema is always compiled, since a fault anywhere in it must refuse the call.
    if tool.info.server is None and _is_plain_input(tool.schema, arguments, partial):
        return
    name, schema = tool.info.name, json.encode(tool.schema)
    try:
        if validator := _local_validator(schema, arguments):
            faults = json_schema.faults(validator, arguments, partial=partial)
        elif may_block:
            faults = _faults_from_child(schema, arguments, partial)
        else:
            raise WouldBlock
    except json_schema.UnusableSchema as error:
        fault = elided(str(error), _FAULT_WIDTH)
        raise ToolError(f"{name} cannot be called, because its schema is unusable: {fault}") from None
    if faults:  # a message starts with the value and ends with the problem, so shorten it in the middle
        raise ToolError(f"Invalid input for {name}: {'; '.join(elided(fault, _FAULT_WIDTH) for fault in faults)}")


def _is_plain_input(schema: Json, arguments: Json, partial: bool) -> bool:
    """Whether the input is valid beyond doubt. Most input is, and the validator takes 7 MB and 10 ms to load."""
    fields, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(fields, dict) and isinstance(required, list) and isinstance(arguments, dict)):
        return False
    is_whole = all(isinstance(name, str) and name in arguments for name in required)
    # Keywords at the root, such as `oneOf`, are about the whole input, so they cannot judge a part of it.
    root_fits = (schema.get("type") == "object" and schema.keys() <= _PLAIN_ROOT) if is_whole else partial
    return root_fits and all(map(_plainly_fits, arguments.values(), map(fields.get, arguments)))


def _plainly_fits(value: object, schema: object) -> bool:
    """A plain value in a plainly typed field, as a command or a path is."""
    if not isinstance(schema, dict) or not schema.keys() <= _PLAIN_KEYWORDS:
        return False
    kind = schema.get("type")
    if isinstance(value, str):
        return kind == "string" and _at_least(len(value), schema.get("minLength", 0))
    if isinstance(value, bool):
        return kind == "boolean"
    return kind == "integer" and isinstance(value, int) and _at_least(value, schema.get("minimum", value))


def _at_least(number: int, bound: object) -> bool:
    return isinstance(bound, int) and number >= bound


def _local_validator(schema: bytes, arguments: Json) -> "Validator | None":
    size, depth, characters = _measure(arguments)
    if (patterns := schema.count(b'"pattern')) and (patterns > _MOST_PATTERNS or characters > _MOST_MATCHED):
        return None
    return _compiled(schema) if size * _fan_out(schema, depth) <= _STEPS else None


@lru_cache(maxsize=2_048)
def _compiled(schema: bytes) -> "Validator | None":
    """Keyed by content, since a server may change a schema and keep the name. None for a costly pattern."""
    try:
        return json_schema.compiled(json.decode(schema), linear=True)
    except json_schema.UnusableSchema:
        return None


def _faults_from_child(schema: bytes, arguments: Json, partial: bool) -> list[str]:
    import subprocess

    explain = _fan_out(schema, _measure(arguments)[1]) <= _STEPS or any(word in schema for word in _UNESTIMATED)
    try:
        job = json.encode([sys.path, json.decode(schema), arguments, partial, explain])
    except (TypeError, ValueError, RecursionError) as error:
        return [f"it is not JSON: {error}"]
    try:
        command = [sys.executable, "-I", "-S", json_schema.__file__]
        output = subprocess.run(command, input=job, capture_output=True, timeout=TIME_LIMIT, check=False).stdout
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
    answers = [json.decode(line) for line in output.split(b"\n")[:-1]]
    answer = answers[-1] if answers else ["checking it against the schema takes too long. Send less at a time"]
    if isinstance(answer, str):
        raise json_schema.UnusableSchema(answer)
    return list(answer)


def _measure(arguments: Json) -> tuple[int, int, int]:
    """How many values the input has, where a long string counts as several; how deep they lie; and their characters."""
    size, depth, characters = 0, -1, 0
    level: list[Any] = [arguments]
    while level and size <= _STEPS:
        size, depth = size + len(level), depth + 1
        below: list[Any] = []
        for value in level if size <= _STEPS else ():
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict):
                below += value
                below += value.values()
            elif isinstance(value, (list, tuple)):
                below += value
        level = below
    return size + (characters >> 10), depth, characters


@lru_cache(maxsize=4_096)
def _fan_out(schema: bytes, depth: int) -> float:
    """At most how many subschemas apply along one path into an input of this depth. Infinite when that is unknown."""
    rebased = b'"$ref"' in schema and (b'"$id"' in schema or b'"id":"' in schema)
    if rebased or len(schema) > _LARGEST_SCHEMA or any(word in schema for word in _UNESTIMATED):
        return math.inf
    root = json.decode(schema)
    nodes: dict[int, Json] = {}

    def count(node: Any, depth: int) -> float:
        if isinstance(node, list):
            return sum(count(item, depth) for item in node)
        if not isinstance(node, dict) or depth < 0:
            return 0
        nodes[id(node)] = node
        return count_once(id(node), depth)

    @cache
    def count_once(key: int, depth: int) -> float:
        node = nodes[key]
        dependent = [*node.get("dependentSchemas", {}).values(), *node.get("dependencies", {}).values()]
        same = [*map(node.get, _IN_PLACE), dependent, "$ref" in node and referent(root, node["$ref"])]
        members = [*map(node.get, _ON_MEMBERS), *node.get("patternProperties", {}).values()]
        named = max((count(field, depth - 1) for field in node.get("properties", {}).values()), default=0)
        own = 1.0 + len(node.get("required", ())) + len(json.encode([*map(node.get, _LISTS)])) // 64
        return own + count(same, depth) + count(members, depth - 1) + named

    try:
        return count(root, depth) or 1
    except (LookupError, AttributeError, TypeError, ValueError, RecursionError):
        return math.inf
