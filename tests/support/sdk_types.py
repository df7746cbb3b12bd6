"""Checks JSON against the request types of the official SDKs, more strictly than they do: no key may be unknown."""

import collections.abc
import types
import typing
from functools import cache

import typing_extensions as extensions


def check_body(format, body):
    if format == "anthropic":
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
    elif format == "openai-responses":
        from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Params
    else:
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Params
    problem = _problem(body, Params, "body")
    assert problem is None, problem


@cache
def _fields(kind):
    hints = extensions.get_type_hints(kind, include_extras=True)
    return hints, {name for name, hint in hints.items() if typing.get_origin(hint) is extensions.Required}


def _problem(value, kind, path):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "__value__"):
        return _problem(value, kind.__value__, path)
    if origin in (extensions.Required, extensions.NotRequired, typing.Annotated):
        return _problem(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        problems = [_problem(value, each, path) for each in arguments]
        return max(problems, key=lambda problem: problem.split(" ")[0].count(".")) if all(problems) else None
    if origin in (typing.Literal, extensions.Literal):
        return None if value in arguments else f"{path} is not one of {arguments}"
    if extensions.is_typeddict(kind):
        return _object_problem(value, kind, path)
    if origin in (dict, collections.abc.Mapping):
        kind = dict
    elif origin is not None:
        if not isinstance(value, list):
            return f"{path} is not a list"
        return next(filter(None, (_problem(each, arguments[0], f"{path}.{at}") for at, each in enumerate(value))), None)
    return (
        None
        if kind is typing.Any or isinstance(value, int | float if kind is float else kind)
        else f"{path} is no {kind}"
    )


def _object_problem(value, kind, path):
    hints, required = _fields(kind)
    if not isinstance(value, dict):
        return f"{path} is not an object"
    if not required <= set(value) <= set(hints):
        return f"{path} lacks {required - set(value)} or has unknown {set(value) - set(hints)} for {kind.__name__}"
    return next(filter(None, (_problem(each, hints[name], f"{path}.{name}") for name, each in value.items())), None)
