"""An MCP server's elicitation, as questions at the terminal."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from capgraph.cli.output import sanitize
from capgraph.cli.terminal.dialogs import heading, numbered, picked
from capgraph.cli.terminal.paint import Verbatim, brief, hanging, remark
from capgraph.cli.terminal.screen import Dialog, Dismissed, Screen
from capgraph.core.tools import Json

_BOUNDS: Mapping[str, tuple[Callable[[Any, float], bool], str]] = {
    "minimum": (lambda value, bound: value >= bound, "at least {}"),
    "maximum": (lambda value, bound: value <= bound, "at most {}"),
    "minLength": (lambda value, bound: len(value) >= bound, "at least {} characters"),
    "maxLength": (lambda value, bound: len(value) <= bound, "at most {} characters"),
    "minItems": (lambda value, bound: len(value) >= bound, "at least {} choices"),
    "maxItems": (lambda value, bound: len(value) <= bound, "at most {} choices"),
}


class Forms:
    def __init__(self, screen: Screen, askers: Callable[[], str]) -> None:
        """`askers` names the running calls that a request may belong to, since the protocol does not say."""
        self._screen = screen
        self._askers = askers
        self._one_form = asyncio.Lock()

    async def elicit(self, params: Json) -> Json:
        async with self._one_form:
            try:
                answer = await self._fill(params)
            except Dismissed:
                answer = {"action": "cancel"}
        self._screen.print(remark(answer["action"], "yellow", "  →"))
        return answer

    async def _fill(self, params: Json) -> Json:
        body = [*heading("A server asks", f"  in {self._askers()}"), Verbatim(str(params.get("message", "")))]
        if by_url := params.get("mode") == "url":
            body += [Text("  It wants you to open this address yourself:", "dim"), Verbatim(str(params.get("url")))]
        choices = [("y", "yes, I will open it" if by_url else "yes, answer it"), ("n", "no")]
        if (await self._screen.ask(Dialog(body, choices, "then Enter"))).lower() not in ("y", "yes"):
            return {"action": "decline"}
        if by_url:
            return {"action": "accept"}
        schema = _table(params.get("requestedSchema"))
        content = {}
        for name, field in _table(schema.get("properties")).items():
            value = await self._value(name, _table(field), required=name in _list(schema.get("required")))
            if value is not None:
                content[name] = value
        return {"action": "accept", "content": content}

    async def _value(self, name: str, field: Json, *, required: bool) -> Any:
        about = Text.assemble((brief(field.get("title") or name), "bold"), "  ", sanitize(field.get("description", "")))
        body: list[RenderableType] = [hanging(Text("  •", "dim"), about)]
        default = field.get("default")
        hint = "" if required else "Enter alone: skip it"
        if default is not None:
            hint = f"Enter alone: {brief(default)}"
        labels = [label for _, label in _options(field)]
        while answer := await self._screen.ask(Dialog(body, numbered(labels), hint, required=not hint, expected=True)):
            try:
                value = parsed(answer, field)
            except ValueError as error:
                body = [remark(f"It must be {error}.", "red", "  ✗")]
            else:
                self._screen.print(remark(str(value), "yellow", "    →"))
                return value
        return default


def parsed(answer: str, field: Json) -> Any:
    """Raises `ValueError` with what the answer should have been."""
    value = _converted(answer, field)
    for key, (holds, wanted) in _BOUNDS.items():
        applies = isinstance(value, str | list) == key.endswith(("Length", "Items"))
        if applies and isinstance(bound := field.get(key), int | float) and not holds(value, bound):
            raise ValueError(wanted.format(bound))
    return value


def _converted(answer: str, field: Json) -> Any:
    kind = field.get("type")
    if options := _options(field):
        chosen = [options[at][0] for at in picked(answer, len(options))]
        chosen = chosen or [value for value, label in options if label.lower() == answer.lower()]
        if not chosen or (chosen[1:] and kind != "array"):
            raise ValueError("numbers from the list" if kind == "array" else "a number from the list")
        return chosen if kind == "array" else chosen[0]
    if kind not in ("integer", "number"):
        return answer
    try:
        number = int(answer) if kind == "integer" else float(answer)
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError("a whole number" if kind == "integer" else "a number")


def _options(field: Json) -> list[tuple[Any, str]]:
    """Each value with its label, from any of the ways in which the protocol writes a choice."""
    if field.get("type") == "boolean":
        return [(True, "yes"), (False, "no")]
    field = _table(field.get("items")) or field
    if titled := [_table(option) for option in _list(field.get("oneOf") or field.get("anyOf"))]:
        return [(option.get("const"), str(option.get("title", option.get("const")))) for option in titled]
    values, names = _list(field.get("enum")), _list(field.get("enumNames"))
    return list(zip(values, map(str, names if len(names) == len(values) else values), strict=True))


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
