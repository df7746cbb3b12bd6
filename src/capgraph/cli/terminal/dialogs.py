"""The `Approver` and the `User`, at a terminal."""

import re
from collections.abc import Callable, Iterator, Sequence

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
from capgraph.core.ports import Approval, ApprovalRequest, Question
from capgraph.core.rules import Reason, Rule
from capgraph.core.tools import EDIT_TOOLS
from capgraph.policy.rules.parse import parse_rule

_KEYS = {"yes": "y", "always": "a", "no": "n"}
_IN_THE_DIFF = frozenset({"content", "old_string", "new_string", "new_source"})
_SHORT_VALUE = 60


def heading(text: str, detail: str = "") -> list[RenderableType]:
    return ["", hanging(Text("?", "bold yellow"), Text.assemble((text, "bold"), (detail, "dim")))]


class Dialogs:
    def __init__(self, screen: Screen, remember: Callable[[Sequence[Rule]], None] | None = None) -> None:
        """With `remember`, "always" on an edit can save a rule for the file's whole folder."""
        self._screen = screen
        self._remember = remember

    async def approve(self, request: ApprovalRequest, job: str = "") -> Approval:
        """`job` is what the agent that asks was started for."""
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
        """The key chosen, and what it means. Only a whole answer approves: other words are a no, for the model."""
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


def _folder_rule(request: ApprovalRequest) -> Rule | None:
    """For an edit of one file in a folder of the project. The project's own folder would be every file in it."""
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
    if reason.rule and reason.rule.source:
        text.append(f" ({spelt_out(str(reason.rule.source))})", "dim")
    return hanging(Text("  why:", "dim"), text)
