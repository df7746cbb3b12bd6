"""`@tool`: a typed Python function as a tool."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from inspect import isasyncgenfunction, isawaitable, iscoroutinefunction, isgeneratorfunction
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import msgspec

from capgraph.core.actions import Action
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import Image, Text, ToolResult
from capgraph.core.ports import Context, InputContext, Tool, ToolError
from capgraph.core.tables import ToolTraits
from capgraph.core.tools import BUILTIN_NAMES, Json, ToolInfo, ToolSpec
from capgraph.policy.policy import traits_from
from capgraph.system.failures import report_failure
from capgraph.tools.signatures import Parameters, parse_docstring, to_json
from capgraph.wire.images import as_image

P = ParamSpec("P")
R = TypeVar("R")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    schema: Json
    read_only: bool
    concurrent: bool
    defer: bool
    background: bool
    reads: Sequence[str]
    writes: Sequence[str]
    sends_to: Sequence[str]
    returns: Sequence[str]
    vouches: Sequence[str]
    irreversible: bool


class FunctionTool(Tool, Generic[P, R]):
    """What `tool` makes. Calling it calls the function, with no policy in between."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        _check_use(function, options)
        named: Any = function
        while isinstance(named, partial) and not hasattr(named, "__name__"):
            named = named.func
        name = _checked_name(options.get("name", getattr(named, "__name__", "")))
        is_spelt_out = "schema" in options and "description" in options  # as tools made by the thousand are
        summary, notes = ("", {}) if is_spelt_out else parse_docstring(function)
        self._parameters = None if "schema" in options else Parameters(function, name, notes)
        schema = self._parameters.schema if self._parameters else _checked_schema(name, options["schema"])
        read_only = options.get("read_only", False)
        self._function = function
        self._is_async = iscoroutinefunction(function)
        self._concurrent = options.get("concurrent", read_only)
        self.info = ToolInfo(
            spec=ToolSpec(name, options.get("description", summary), schema),
            access="reads" if read_only else "unknown",
            should_defer=options.get("defer", False),
            background=options.get("background", False),
            traits=_traits(name, schema, options),
            main_field=_main_field(schema),
        )
        update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.info.name}>"

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        # With defaults spelt out, a rule on an argument cannot be passed by leaving the argument out.
        return self._parameters.defaults | arguments if self._parameters else arguments

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return self._concurrent

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        import asyncio  # defining a tool does not pay for it

        function: Callable[..., Any] = self._function
        try:
            args, kwargs = self._parameters.bind(arguments, context) if self._parameters else ([], arguments)
            if self._is_async:
                return _result(await function(*args, **kwargs))
            value = await asyncio.to_thread(_call_in_thread, function, args, kwargs)
            return _result(await value if isawaitable(value) else value)
        except ToolError as error:
            return ToolResult.error(str(error))
        except (Exception, SystemExit) as error:
            return ToolResult.error(report_failure(f"Tool {self.info.name}", error))


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, sync or async. Its annotations give the schema, and its docstring the description.

    Args:
        name: What the model and the rules call it. By default the function's name.
        description: Used in place of the docstring.
        schema: A JSON schema, used in place of the annotations. The input arrives unconverted, as keyword arguments.
        read_only: It changes nothing, so it runs unasked, and in plan mode.
        concurrent: Calls may run beside others. By default the same as `read_only`.
        defer: The model sees only its name until it searches for it.
        background: Background agents and teammates may have it.
        reads: The parameters that hold paths which it reads, so that Read rules hold for them. Likewise `writes`.
        sends_to: The parameters that name a destination, such as an address or an account.
        returns: The labels that its result puts on the conversation. `[]` says that no outsider writes any of it.
        vouches: The fields of its result that no outsider can write, where the rest is untrusted.
        irreversible: Its effect cannot be undone, so it asks after untrusted text.
    """
    if function is None:
        return lambda function: FunctionTool(function, **options)
    return FunctionTool(function, **options)


def _check_use(function: Any, options: ToolOptions) -> None:
    if unknown := options.keys() - ToolOptions.__optional_keys__:
        raise TypeError(f"tool() has no option {min(unknown)!r}. It takes: {', '.join(ToolOptions.__annotations__)}.")
    if not callable(function):
        raise TypeError(f"tool() takes a function, not {function!r}. To name a tool, write @tool(name=...).")
    if isgeneratorfunction(function) or isasyncgenfunction(function):
        raise CapgraphError(f"{function.__name__} is a generator, and a tool has one result. Return a list.")


def _traits(name: str, schema: Json, options: Mapping[str, Any]) -> ToolTraits | None:
    given = {key: options[key] for key in ToolTraits.__struct_fields__ if key in options}
    traits = traits_from(given, f"tool {name}") if given else None
    fields = schema.get("properties", {})
    for field in (*traits.reads, *traits.writes, *traits.sends_to) if traits and fields else ():
        if field.partition(".")[0] not in fields:
            raise CapgraphError(f"Tool {name} has no parameter {field!r}. It has: {', '.join(fields)}.")
    return traits


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        problem = "is not 1 to 64 ASCII letters, digits, underscores and hyphens"
    elif name in BUILTIN_NAMES or name == "Task":  # rules read Task as Agent
        problem = "is reserved for a built-in tool"
    elif name.startswith("mcp__"):
        problem = "starts with mcp__, which is reserved for the tools of MCP servers"
    else:
        return name
    raise CapgraphError(f"The tool name {name!r} {problem}. Give another with name=.")


def _checked_schema(name: str, schema: Json) -> Json:
    """A copy, since a caller who makes tools in a loop may go on to change the original."""
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise CapgraphError(f'The schema of tool {name} must be a dict with "type": "object".')
    try:
        return {"type": "object", **msgspec.json.decode(msgspec.json.encode(schema))}
    except (TypeError, RecursionError) as error:
        raise CapgraphError(f"The schema of tool {name} is not JSON: {error}") from None


def _main_field(schema: Json) -> str | None:
    """The only required field, when that is a string."""
    match schema:
        case {"required": [str(name)], "properties": dict(properties)}:
            field = properties.get(name)
            return name if isinstance(field, dict) and field.get("type") == "string" else None
    return None


def _call_in_thread(function: Callable[..., Any], args: list[Any], kwargs: Json) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:  # a future cannot carry this exception, so the call would never end
        raise ToolError(f"StopIteration: {error}".removesuffix(": ")) from None


def _result(value: object) -> ToolResult:
    match value:
        case ToolResult():
            return value
        case None:
            return ToolResult.of("Done.")
        case str():
            return ToolResult.of(value)
        case Image() | Text():
            return ToolResult((value,))
        case bytes() if image := as_image(value):
            return ToolResult((image,))
        case [*parts] if any(isinstance(part, Image | Text) for part in parts):
            return ToolResult(tuple(content for part in parts for content in _result(part).content))
    data = to_json(value)
    text = data if isinstance(data, str) else msgspec.json.encode(data).decode()
    return ToolResult((Text(text),), structured=data if isinstance(data, dict) else None)
