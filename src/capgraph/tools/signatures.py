"""A function's parameters as a JSON schema, and JSON input as its arguments.

msgspec does both, except for a parameter whose type is a Pydantic model, type or validator. Pydantic's objects are
recognised by their attributes, so Pydantic is imported only if the program has imported it already.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike, fspath
from textwrap import dedent
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Generic, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.facts import Principal
from capgraph.core.ports import Context, ToolError
from capgraph.core.tools import Json

Deps = TypeVar("Deps")


class ToolContext(Generic[Deps]):
    """Annotate a parameter with this type to receive it. The model neither sees that parameter nor can set it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.deps: Deps = context.deps
        """What was given to `Session.agent`."""
        self.principal: Principal | None = context.principal
        self.conversation_id = context.conversation_id
        self.call_id = context.call_id
        """The model's id for the call. It stays the same across a pause and a resume."""
        self.framework: Any = context.framework
        """Through an adapter, the framework's own context object."""

    @property
    def idempotency_key(self) -> str:
        """Stable like `call_id`, and also unique across agents and conversations."""
        if self.framework is not None:  # the framework holds the conversation, and may resume it with another agent
            return f"{self.principal.name if self.principal else ''}:{self.call_id}"
        return f"{self.conversation_id}:{self._context.agent_id}:{self.call_id}"

    def progress(self, message: str | None = None, done: float | None = None, total: float | None = None) -> None:
        """Emit a `CallProgress` event. A synchronous tool may call this from its thread."""
        self._context.progress(message, done, total)


Converter = Callable[[Any], Any]

_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")
_ABSENT = inspect.Parameter.empty


class Parameters:
    def __init__(self, function: Callable[..., Any], tool: str, notes: Mapping[str, str]) -> None:
        self.schema: Json = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
        self.defaults: Json = {}
        """The defaults that a rule could match: strings, numbers and booleans."""
        self._converters: dict[str, Converter] = {}
        self._contexts: set[str] = set()
        self._definitions: Json = {}
        self._scopes = _scopes(function)
        # Hide the keywords that `partial` has bound, so that the model cannot override them.
        bound = function.keywords if isinstance(function, partial) else {}
        self._parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in bound]
        for parameter in self._parameters:
            try:
                self._add(parameter, notes.get(parameter.name))
            except Exception as error:  # annotations are arbitrary code, and each library has its own errors
                raise CapgraphError(f"Tool {tool}: parameter {parameter.name} cannot be described: {error}") from None
        if not self.schema["required"]:
            del self.schema["required"]
        if self._definitions:
            self.schema["$defs"] = self._definitions

    def bind(self, arguments: Json, context: Context) -> tuple[list[Any], Json]:
        """The positional and keyword arguments for input that fits the schema."""
        args, kwargs = [], {}
        for parameter in self._parameters:
            name = parameter.name
            if name in self._contexts:
                value: Any = ToolContext(context)
            else:
                value = self._converted(name, arguments[name]) if name in arguments else _default(parameter)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[name] = value
        return args, kwargs

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return self._converters[name](value)
        except (msgspec.ValidationError, ValueError) as error:
            raise ToolError(f"Invalid {name}: {_complaint(error)}") from None

    def _add(self, parameter: inspect.Parameter, note: str | None) -> None:
        name, annotation = parameter.name, self._annotation(parameter)
        if _is_context(annotation):
            self._contexts.add(name)
            return
        if _is_pydantic_field(parameter.default):
            annotation = Annotated[annotation, parameter.default]
        read = self._by_pydantic if _needs_pydantic(annotation) else self._by_msgspec
        schema, self._converters[name] = read(annotation)
        self.schema["properties"][name] = schema
        for said in (*reversed(_extras(annotation)), note):
            if description := said if isinstance(said, str) else getattr(said, "description", None):
                schema.setdefault("description", description)
        default = _default(parameter)
        if default is _ABSENT:
            self.schema["required"].append(name)
            return
        with suppress(TypeError, ToolError):  # a default with no JSON form, such as a sentinel, is not shown
            plain = to_json(default)
            scalar = isinstance(plain, str | int) or (isinstance(plain, float) and math.isfinite(plain))
            if scalar and self._converted(name, plain) == default:
                schema["default"] = self.defaults[name] = plain

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError("*args and **kwargs have no schema. Name each parameter, or give schema=.")
        if parameter.annotation is _ABSENT:
            method = parameter.name in ("self", "cls")
            raise TypeError("for a method, write tool(instance.method)." if method else "it has no annotation.")
        # Resolve this annotation alone, since the function's return type may not be importable.
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(holder, *self._scopes, include_extras=True)["it"]
        except NameError as error:
            raise TypeError(f"{error}. Define or import it before the tool, and not only for type checking.") from None

    def _by_msgspec(self, annotation: Any) -> tuple[Json, Converter]:
        kind = _constrained(annotation)
        (schema,), definitions = msgspec.json.schema_components([kind], schema_hook=self._foreign_schema)
        self._define(definitions)
        _accept_numbers([schema, definitions])
        # Not strict, because JSON Schema counts 2.0 as an integer.
        return dict(schema), partial(msgspec.convert, type=kind, strict=False, str_keys=True, dec_hook=_from_json)

    def _by_pydantic(self, annotation: Any) -> tuple[Json, Converter]:
        from pydantic import TypeAdapter

        adapter = TypeAdapter(annotation)
        schema = adapter.json_schema()
        self._define(schema.pop("$defs", {}))
        return schema, lambda value: adapter.validate_json(msgspec.json.encode(value))

    def _foreign_schema(self, kind: Any) -> Json:
        if issubclass(kind, PathLike) and not inspect.isabstract(kind):
            return {"type": "string"}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} has no JSON form. Use a dataclass, a TypedDict or a model.")
        schema: Json = kind.model_json_schema()
        self._define(schema.pop("$defs", {}))
        return schema

    def _define(self, definitions: Json) -> None:
        for name, definition in definitions.items():
            self._definitions.setdefault(name, definition)
            if _shape(self._definitions[name]) != _shape(definition):
                raise TypeError(f"two different types are named {name}. Rename one.")


def _accept_numbers(schema: Any) -> None:
    """msgspec describes a `Decimal` as text, though it converts numbers too, and a number is what models send."""
    if isinstance(schema, dict) and (schema.get("type"), schema.get("format")) == ("string", "decimal"):
        del schema["type"], schema["format"]
        schema["anyOf"] = [{"type": "number"}, {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?$"}]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _accept_numbers(part)


def to_json(value: object) -> Any:
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_foreign_value)


def _foreign_value(value: object) -> Any:
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__get_pydantic_core_schema__"):
        from pydantic import TypeAdapter

        return TypeAdapter(type(value)).dump_python(value, mode="json")
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


def _from_json(kind: Any, value: Any) -> Any:
    if issubclass(kind, PathLike):
        return kind(value)
    return kind.model_validate_json(msgspec.json.encode(value)) if hasattr(kind, "model_validate_json") else value


def _shape(definition: Json) -> tuple[set[str], set[object]]:
    """Enough of a definition to tell two types apart, though msgspec and Pydantic word the same type differently."""
    return set(definition.get("properties", ())), set(definition.get("enum", ()))


def _scopes(function: Any) -> tuple[Json, Json]:
    """The globals and locals in which to evaluate annotations. Locals exist only while their scope runs."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    outer = getattr(function, "__globals__", vars(module) if module else {})
    parent = getattr(function, "__qualname__", "").rpartition(".<locals>")[0]
    frame = inspect.currentframe() if parent else None
    while frame and not (frame.f_code.co_qualname == parent and frame.f_globals is outer):
        frame = frame.f_back
    return outer, dict(frame.f_locals) if frame else {}


def _is_context(annotation: Any) -> bool:
    """`ToolContext`, with or without its parameter, `Annotated` or `| None`."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(annotation)))
    return ToolContext in (annotation, origin)


def _needs_pydantic(annotation: Any) -> bool:
    """Whether msgspec would refuse part of the type (`HttpUrl`) or ignore part of it (`AfterValidator`)."""
    own = hasattr(annotation, "__get_pydantic_core_schema__") or type(annotation).__name__ == "StringConstraints"
    return own or any(map(_needs_pydantic, get_args(annotation)))


def _extras(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()


def _complaint(error: Exception) -> str:
    """Pydantic's own text takes several lines, and links to its manual."""
    if not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}".removeprefix(": ") for each in error.errors())


def _is_pydantic_field(value: object) -> bool:
    return hasattr(value, "is_required") and hasattr(value, "metadata")


def _default(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    if not _is_pydantic_field(default):
        return default
    return _ABSENT if default.is_required() else default.get_default(call_default_factory=True)


def _constrained(annotation: Any) -> Any:
    """The type, with the constraints of Pydantic's fields restated for msgspec."""
    parts = [
        part for extra in _extras(annotation) for part in (extra.metadata if _is_pydantic_field(extra) else [extra])
    ]
    limits: Json = {
        key: getattr(part, key)
        for part in parts
        for key in _CONSTRAINTS
        if not isinstance(part, msgspec.Meta) and getattr(part, key, None) is not None
    }
    if not limits:
        return annotation
    base = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    meta = msgspec.Meta(**limits)
    match get_args(base):
        case (inner, none) | (none, inner) if none is type(None):  # msgspec constrains no union
            return Annotated[inner, meta] | None
    return Annotated[annotation, meta]


_HEADING = r"(?:Args|Arguments|Parameters|Keyword Args|参数)"
_BLOCK = r"(?:\n*^[ \t]+.*)*"
"""The indented lines that go on from the line before."""

# Compiled on first use, so that importing `tool` stays quick.
_GOOGLE = rf"(?m)^{_HEADING}[:：][ \t]*$({_BLOCK})\n?"
_GOOGLE_ENTRY = rf"(?m)^(\w+)(?: *[(（].*?[)）])?[:：](.*{_BLOCK})"
_NUMPY = rf"(?m)^{_HEADING}\n-{{3,}}$((?:\n(?!.+\n-{{3,}}$).*)*)\n?"
_NUMPY_ENTRY = rf"(?m)^(\w+)(?: *:.*)?$({_BLOCK})"
_SPHINX_ENTRY = rf"(?m)^:param (?:[^:\n]* )?(\w+):(.*{_BLOCK})\n?"
_SPHINX_TYPE = r"(?m)^:r?type\b.*\n?"


def parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """A docstring in Google, NumPy or Sphinx style: its text without the parameters, and each parameter's note."""
    while isinstance(function, partial):
        function = function.func
    text = inspect.getdoc(function) or ""
    entries = re.findall(_SPHINX_ENTRY, text)
    for section, entry in ((_GOOGLE, _GOOGLE_ENTRY), (_NUMPY, _NUMPY_ENTRY)):
        for body in re.findall(section, text):
            entries += re.findall(entry, dedent(body))
    for pattern in (_GOOGLE, _NUMPY, _SPHINX_ENTRY, _SPHINX_TYPE):
        text = re.sub(pattern, "", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip(), {name: " ".join(note.split()) for name, note in entries}
