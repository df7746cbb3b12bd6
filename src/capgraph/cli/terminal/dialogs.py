"""Questions to the user: approvals, plans and the model's questions, and the forms of an MCP server's elicitation."""

import asyncio
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import json
from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from capgraph.cli.output import sanitize
from capgraph.cli.terminal import markdown
from capgraph.cli.terminal.paint import Verbatim, brief, hanging, remark, spelt_out
from capgraph.cli.terminal.screen import Dialog, Dismissed, Screen
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.json_values import as_dict, as_list
from capgraph.core.ports import Approval, ApprovalRequest, Question
from capgraph.core.rules import Reason, Rule
from capgraph.core.tools import EDIT_TOOLS, Json
from capgraph.policy.rules.parse import parse_rule

_KEYS = {"yes": "y", "always": "a", "no": "n"}
_IN_THE_DIFF = frozenset({"content", "old_string", "new_string", "new_source"})
_SHORT_VALUE = 60
_BOUNDS: Mapping[str, tuple[Callable[[Any, float], bool], str]] = {
    "minimum": (lambda value, bound: value >= bound, "at least {}"),
    "maximum": (lambda value, bound: value <= bound, "at most {}"),
    "minLength": (lambda value, bound: len(value) >= bound, "at least {} characters"),
    "maxLength": (lambda value, bound: len(value) <= bound, "at most {} characters"),
    "minItems": (lambda value, bound: len(value) >= bound, "at least {} choices"),
    "maxItems": (lambda value, bound: len(value) <= bound, "at most {} choices"),
}


async def ask_once(question: ApprovalRequest | Json, tool: str) -> Approval | Json:
    """Take the terminal for one approval or elicitation, on stderr, for a command that runs a single call."""
    async with (screen := Screen(stderr=True)).opened():
        if isinstance(question, ApprovalRequest):
            return await Dialogs(screen).approve(question)
        return await Forms(screen, lambda: tool).elicit(question)


def heading(text: str, detail: str = "") -> list[RenderableType]:
    return ["", hanging(Text("?", "bold yellow"), Text.assemble((text, "bold"), (detail, "dim")))]


class Dialogs:
    """The terminal's `Approver` and `User`: approvals, plan reviews and the model's questions."""

    def __init__(self, screen: Screen, remember: Callable[[Sequence[Rule]], None] | None = None) -> None:
        """With `remember`, "always" on an edit can save a rule for the file's whole folder."""
        self._screen = screen
        self._remember = remember

    async def approve(self, request: ApprovalRequest, job: str = "") -> Approval:
        """`job` is the task of the agent that asks."""
        folder = _folder_rule(request) if self._remember else None
        offers = {"a": (folder,), "f": request.suggested} if folder else {"a": request.suggested}
        body, always = list(_request(request, job)), []
        for key, rules in offers.items() if request.suggested else ():
            saved = _listed(rules)
            if cell_len(saved) > self._screen.width - len("  a  always, by saving "):  # a choice has one row
                body += [Text(f"  {key} saves:", "dim"), *(Verbatim(rule.text) for rule in rules)]
                saved = "the above"
            always.append((key, f"always, by saving {saved}"))
        key, approval = await self._decide(
            body, [("y", "yes, once"), *always, ("n", "no")], "or say what to do instead"
        )
        if not approval.remember:
            return approval
        note = f"always: {_listed(offers[key])} (`capgraph trust --forget-approvals` undoes it)"
        if self._remember and folder and key == "a":
            approval = Approval(True)
            try:
                self._remember(offers[key])
            except (CapgraphError, OSError) as error:
                note = f"yes, once, since the rule could not be saved: {error}"
        self._echo(note)
        return approval

    async def review_plan(self, plan: str) -> Approval:
        body = [*heading("Go ahead with this plan?"), *(Padding(part, (0, 0, 0, 2)) for part in markdown.whole(plan))]
        choices = [("y", "yes, and leave plan mode"), ("n", "no")]
        return (await self._decide(body, choices, "or say what to change"))[1]

    async def _decide(
        self, body: Sequence[RenderableType], choices: list[tuple[str, str]], hint: str
    ) -> tuple[str, Approval]:
        """The key chosen, and its meaning. Only an exact choice approves. Other text refuses, and goes to the model."""
        try:
            answer = await self._screen.ask(Dialog(body, choices, f"{hint}; then Enter"))
        except Dismissed:
            answer = "n"
        key = _KEYS.get(answer.lower(), answer.lower())
        if key in ("a", "f") and key in dict(choices):
            return key, Approval(True, remember=True)
        if key == "y":
            self._echo("yes")
            return key, Approval(True)
        message = None if key in ("a", "f", "n") else answer
        self._echo(f"no: {message}" if message else "no")
        return "n", Approval(False, message=message)

    async def answer(self, question: Question) -> str:
        labels = [label for label, _ in question.options]
        body = heading(sanitize(question.text))
        for label, meaning in question.options:
            if meaning:
                body.append(
                    hanging(Text("  •", "dim"), Text.assemble(sanitize(label), (f": {sanitize(meaning)}", "dim")))
                )
        hint = "several numbers, or your own words" if question.multiple else "a number, or your own words"
        try:
            answer = await self._screen.ask(Dialog(body, _numbered(labels), hint if labels else ""))
        except Dismissed:
            answer = ""
        if (chosen := _picked(answer, len(labels))) and (question.multiple or len(chosen) == 1):
            answer = ", ".join(labels[at] for at in chosen)
        self._echo(answer or "no answer")
        return answer

    def _echo(self, answer: str) -> None:
        self._screen.print(remark(answer, "yellow", "  →"))


def _numbered(labels: Sequence[str]) -> list[tuple[str, str]]:
    return [(str(number), brief(label)) for number, label in enumerate(labels, 1)]


def _picked(answer: str, count: int) -> list[int]:
    """The positions that an answer such as `1, 3` names. Empty when it is anything else."""
    positions = {str(at + 1): at for at in range(count)}
    words = re.split(r"[\s,，、]+", answer.strip())
    return [positions[word] for word in dict.fromkeys(words)] if set(words) <= positions.keys() else []


def _folder_rule(request: ApprovalRequest) -> Rule | None:
    """A rule for the folder of the one file that is edited. Never for the root, which would cover every file."""
    if len(request.suggested) != 1 or request.tool not in EDIT_TOOLS:
        return None
    folder = request.suggested[0].text.rpartition("/")[0]
    return parse_rule(f"{folder}/**)") if folder.startswith("Edit(./") else None


def _listed(rules: Sequence[Rule]) -> str:
    return ", ".join(spelt_out(rule.text) for rule in rules)


def _request(request: ApprovalRequest, job: str) -> Iterator[RenderableType]:
    agent, tool = spelt_out(request.agent), spelt_out(request.tool)
    asks = f"{agent} asks for more, in a running {tool} call" if request.late else f"{agent} asks to use {tool}"
    yield from heading(asks, f"  {brief(job)}" if job else "")
    arguments = dict(request.arguments)
    command = arguments.pop("command") if isinstance(arguments.get("command"), str) else None
    for name, value in arguments.items():
        if not (request.preview and name in _IN_THE_DIFF):
            yield from _field(spelt_out(name), value)
    if command is not None:
        yield Verbatim(command)
    if request.preview:
        yield Verbatim(request.preview.removesuffix("\n"), diff=True)
    for reason in dict.fromkeys(request.decision.deciding):
        yield _why(reason, obvious=(command, request.tool))


def _field(name: str, value: object) -> Iterator[RenderableType]:
    text = value if isinstance(value, str) else json.format(json.encode(value), indent=0).decode()
    if len(text) > _SHORT_VALUE or "\n" in text:
        yield from (Text(f"  {name}:", "dim"), Verbatim(text))
    else:
        yield Padding(Text.assemble((f"{name}: ", "dim"), spelt_out(text)), (0, 0, 0, 2))


def _why(reason: Reason, obvious: Sequence[str | None]) -> RenderableType:
    text = Text("" if reason.action in obvious else f"{spelt_out(reason.action)}: ")
    text.append(spelt_out(reason.why), "yellow")
    if reason.source:
        text.append(f" ({spelt_out(str(reason.source))})", "dim")
    return hanging(Text("  why:", "dim"), text)


class Forms:
    """The terminal's `Elicitor`: it shows an MCP server's request for input as a form."""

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
        schema = as_dict(params.get("requestedSchema"))
        content = {}
        for name, field in as_dict(schema.get("properties")).items():
            value = await self._value(name, as_dict(field), required=name in as_list(schema.get("required")))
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
        while answer := await self._screen.ask(Dialog(body, _numbered(labels), hint, required=not hint, expected=True)):
            try:
                value = _parsed(answer, field)
            except ValueError as error:
                body = [remark(f"It must be {error}.", "red", "  ✗")]
            else:
                self._screen.print(remark(str(value), "yellow", "    →"))
                return value
        return default


def _parsed(answer: str, field: Json) -> Any:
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
        chosen = [options[at][0] for at in _picked(answer, len(options))]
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
    field = as_dict(field.get("items")) or field
    if titled := [as_dict(option) for option in as_list(field.get("oneOf") or field.get("anyOf"))]:
        return [(option.get("const"), str(option.get("title", option.get("const")))) for option in titled]
    values, names = as_list(field.get("enum")), as_list(field.get("enumNames"))
    return list(zip(values, map(str, names if len(names) == len(values) else values), strict=True))
