"""The `Approver` and the `User`, at a terminal."""

import re
from collections.abc import Iterator, Sequence

from msgspec import json
from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from capgraph.cli.output import sanitize
from capgraph.cli.terminal import markdown
from capgraph.cli.terminal.paint import Verbatim, brief, hanging, remark, spelt_out
from capgraph.cli.terminal.screen import Dialog, Dismissed, Screen
from capgraph.core.ports import Approval, ApprovalRequest, Question
from capgraph.core.rules import Reason

_YES, _ALWAYS, _NO = ("y", "yes"), ("a", "always"), ("n", "no")
_IN_THE_DIFF = frozenset({"content", "old_string", "new_string", "new_source"})
_SHORT_VALUE = 60


def heading(text: str, detail: str = "") -> list[RenderableType]:
    return ["", hanging(Text("?", "bold yellow"), Text.assemble((text, "bold"), (detail, "dim")))]


class Dialogs:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    async def approve(self, request: ApprovalRequest, job: str = "") -> Approval:
        """`job` is what the agent that asks was started for."""
        rules = ", ".join(spelt_out(rule.text) for rule in request.suggested)
        body, saved = list(_request(request, job)), rules
        if cell_len(rules) > self._screen.width - len("  a  always, by saving "):  # a choice has one row
            body += [Text("  always saves:", "dim"), *(Verbatim(rule.text) for rule in request.suggested)]
            saved = "the above"
        always = [("a", f"always, by saving {saved}")] if rules else []
        choices = [("y", "yes, once"), *always, ("n", "no")]
        approval = await self._decide(body, choices, "or say what to do instead")
        if approval.remember:
            self._screen.print(
                remark(f"always: {rules} (`capgraph trust --forget-approvals` undoes it)", "yellow", "  →")
            )
        return approval

    async def review_plan(self, plan: str) -> Approval:
        body = [*heading("Go ahead with this plan?"), *(Padding(part, (0, 0, 0, 2)) for part in markdown.whole(plan))]
        return await self._decide(body, [("y", "yes, and leave plan mode"), ("n", "no")], "or say what to change")

    async def _decide(self, body: Sequence[RenderableType], choices: list[tuple[str, str]], hint: str) -> Approval:
        """Only a whole answer of yes or always approves. Any other words are a no, and go to the model."""
        try:
            answer = await self._screen.ask(Dialog(body, choices, f"{hint}; then Enter"))
        except Dismissed:
            answer = "n"
        word = answer.lower()
        if word in _ALWAYS and "a" in dict(choices):
            return Approval(True, remember=True)
        if word in _YES:
            self._echo("yes")
            return Approval(True)
        message = None if word in (*_ALWAYS, *_NO) else answer
        self._echo(f"no: {message}" if message else "no")
        return Approval(False, message=message)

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
            answer = await self._screen.ask(Dialog(body, numbered(labels), hint if labels else ""))
        except Dismissed:
            answer = ""
        if (chosen := picked(answer, len(labels))) and (question.multiple or len(chosen) == 1):
            answer = ", ".join(labels[at] for at in chosen)
        self._echo(answer or "no answer")
        return answer

    def _echo(self, answer: str) -> None:
        self._screen.print(remark(answer, "yellow", "  →"))


def numbered(labels: Sequence[str]) -> list[tuple[str, str]]:
    return [(str(number), brief(label)) for number, label in enumerate(labels, 1)]


def picked(answer: str, count: int) -> list[int]:
    """The positions that an answer such as `1, 3` names. Empty when it is anything else."""
    positions = {str(at + 1): at for at in range(count)}
    words = re.split(r"[\s,，、]+", answer.strip())
    return [positions[word] for word in dict.fromkeys(words)] if set(words) <= positions.keys() else []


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
    if reason.rule and reason.rule.source:
        text.append(f" ({spelt_out(str(reason.rule.source))})", "dim")
    return hanging(Text("  why:", "dim"), text)
