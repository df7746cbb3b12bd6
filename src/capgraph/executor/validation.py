"""Checking input against a tool's own schema."""

from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING

from msgspec import json

from capgraph.core.ports import Tool, ToolError
from capgraph.core.text import elided
from capgraph.core.tools import Json

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_FAULTS_SHOWN = 5
_FAULT_WIDTH = 300


def validate_given(tool: Tool, arguments: Json) -> None:
    """As `validate`, except that required fields may be missing."""
    if not isinstance(arguments, dict):
        raise ToolError(f"The input for {tool.info.name} must be a JSON object.")
    fields = tool.schema.get("properties", {})
    if not all(_plainly_fits(value, fields.get(name)) for name, value in arguments.items()):
        validate(tool, arguments, partial=True)


def _plainly_fits(value: object, schema: object) -> bool:
    """A plain value in a plainly typed field, as a command or a path is. It spares `check` and `hook` a slow import."""
    if not isinstance(schema, dict) or not schema.keys() <= {"type", "description", "minLength", "minimum"}:
        return False
    match schema.get("type"), value:
        case "string", str(text):
            return bool(len(text) >= schema.get("minLength", 0))
        case kind, bool():
            return kind == "boolean"
        case "integer", int(number):
            return bool(number >= schema.get("minimum", number))
    return False


def validate(tool: Tool, arguments: Json, *, partial: bool = False) -> None:
    """Raise `ToolError` unless the input fits."""
    name = tool.info.name
    try:
        validator = _compiled(json.encode(tool.schema))
    except ValueError as error:
        raise ToolError(f"{name} cannot be called, because its schema is unusable: {_brief(error)}") from None
    try:
        if validator.is_valid(arguments):
            return
        errors = (error for error in validator.iter_errors(arguments) if not (partial and _is_omission(error)))
        faults = [_describe(error) for error in islice(errors, _FAULTS_SHOWN)]
    except (ValueError, RecursionError) as error:  # not JSON at all
        faults = [_brief(error)]
    if faults:
        raise ToolError(f"Invalid input for {name}: {'; '.join(faults)}")


@lru_cache(maxsize=2_048)
def _compiled(schema: bytes) -> "Validator":
    """Keyed by content, since a server may change a schema and keep the name."""
    import jsonschema_rs

    document = json.decode(schema)
    # `format` is an annotation, and servers accept more than a strict reading of it would.
    try:
        return jsonschema_rs.validator_for(document, offline=True, validate_formats=False)
    except ValueError:
        if not isinstance(document, dict) or document.pop("$schema", None) is None:
            raise
    return jsonschema_rs.validator_for(document, offline=True, validate_formats=False)  # an unknown dialect


def _is_omission(error: "ValidationError") -> bool:
    return not error.instance_path and error.schema_path[-1:] == ["required"]


def _describe(error: "ValidationError") -> str:
    place = ".".join(map(str, error.instance_path))
    return f"{place}: {_brief(error)}" if place else _brief(error)


def _brief(error: Exception) -> str:
    """A message quotes the value first and says what is wrong last, so a long one loses its middle."""
    return elided(str(getattr(error, "message", error)), _FAULT_WIDTH)
