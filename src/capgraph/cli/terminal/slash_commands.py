"""The slash commands. They look at the conversation or steer it, and the model never sees them."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec import Struct
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from capgraph.agents.actor import Actor
from capgraph.cli.render import graph_text, undo_text
from capgraph.cli.render.events import cost_text
from capgraph.cli.terminal.activity import todo_list
from capgraph.cli.terminal.dialogs import heading
from capgraph.cli.terminal.paint import brief, failure, remark
from capgraph.cli.terminal.screen import Dialog, Dismissed, Screen
from capgraph.core.diagnostics import CapgraphError, did_you_mean
from capgraph.core.rules import MODES, Mode
from capgraph.core.text import some
from capgraph.system.cancellation import uninterrupted
from capgraph.undo.restore import UndoPlan, choose_plan, perform, repository_of

Page = Iterable[RenderableType]

_COMMAND = re.compile(r"(/[A-Za-z]*)(?:\s+(.*))?", re.DOTALL)
"""Only letters, since a message may start with a path such as /etc/hosts."""
_BETWEEN_TURNS = ("/undo", "/compact")
_MOST_COMPLETIONS = 200
_MODES: Mapping[Mode, str] = {
    "plan": "refuses whatever might change something",
    "dontAsk": "refuses whatever would ask",
    "default": "asks for what no rule allows",
    "acceptEdits": "also allows edits in the project",
    "bypassPermissions": "allows what no rule denies or asks about",
}
_KEYS = {
    "Enter": "Send. While the agent works, the message waits its turn.",
    "Alt-Enter, Ctrl-J": "A new line. So is \\ before Enter.",
    "Up, Down, Ctrl-R": "Earlier messages.",
    "Tab": "Complete a command.",
    "Ctrl-C": "Cancel the turn and keep the conversation, or clear the input.",
    "Ctrl-D": "Leave.",
}


class SlashCommand(Struct, frozen=True):
    summary: str
    page: Callable[[Actor, str, int], Page] | None = None
    """Takes the main thread, the argument and the screen's width. None for a command that the chat runs itself."""
    argument: str = ""
    values: Callable[[Actor], Iterable[str]] = lambda actor: ()


def is_command(text: str) -> bool:
    return bool(_COMMAND.fullmatch(text))


def is_exit(text: str) -> bool:
    return text.split()[0] in ("/exit", "/quit")


def waits_its_turn(text: str) -> bool:
    """Whether the text is a message, or a command that must not run while the agent works."""
    return not is_command(text) or text.split()[0] in _BETWEEN_TURNS


def run_command(actor: Actor, text: str, width: int) -> list[RenderableType]:
    name, *argument = text.split(maxsplit=1)
    name = "/help" if name == "/" else name
    try:
        if not (page := name in COMMANDS and COMMANDS[name].page):
            near = did_you_mean(name, COMMANDS)
            raise CapgraphError(f"There is no command {name}. " + (f"Did you mean {near}?" if near else "See /help."))
        return list(page(actor, "".join(argument), width))
    except CapgraphError as error:
        return [failure(str(error))]


def _table(rows: Iterable[tuple[str, str]]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return Padding(table, (0, 0, 0, 2), expand=False)


def _tools(actor: Actor, argument: str, width: int) -> Page:
    *sections, _ = graph_text.agent_page(actor.view(), actor.setup.availability, width, unfolded=argument == "all")
    return [*sections, Text("\nToken counts are estimates. /why TOOL says more; /tools all names every tool.", "dim")]


def _why(actor: Actor, argument: str, width: int) -> Page:
    if not argument:
        raise CapgraphError("Name a tool, as in /why Bash. /tools lists them.")
    return graph_text.explanation(actor.graph.explain(argument))


def _agents(actor: Actor, argument: str, width: int) -> Page:
    definitions = actor.setup.definitions
    yield Text("agent types", "bold")
    yield _table(
        (brief(name), brief(f"unavailable: {why}" if why else definitions[name].description))
        for name, why in actor.setup.availability.items()
    )
    running = {other.id: f"{other.role}, {other.context.mode} mode" for other in actor.descendants()}
    running |= {task.id: f"in the background: {brief(task.description)}" for task in actor.tasks.running.values()}
    if running:
        yield Text("\nrunning", "bold")
        yield _table(running.items())
    else:
        yield Text("\nNone is running.", "dim")


def _mode(actor: Actor, argument: str, width: int) -> Page:
    if not argument:
        return [_table((f"{'›' if mode == actor.context.mode else ' '} {mode}", what) for mode, what in _MODES.items())]
    mode = next((mode for mode in MODES if mode.lower() == argument.lower()), None)
    if mode is None:
        raise CapgraphError(f"There is no mode {argument}. Choose from {', '.join(MODES)}.")
    if mode == "bypassPermissions" and actor.context.policy.disable_bypass:
        raise CapgraphError("The settings disable bypassPermissions.")
    if mode == actor.context.mode:
        return [remark(f"already in {mode} mode")]
    actor.switch_mode(mode)  # its event prints the confirmation
    return []


def _cost(actor: Actor, argument: str, width: int) -> Page:
    usage, window = actor.usage, actor.conversation.models.abilities(actor.model).context_window
    cost, unknown = usage.estimated_cost_usd, "not known: give the model's prices under [model.abilities]"
    held = actor.thread.tokens if actor.thread else 0
    rows = {
        "input": f"{usage.input:,} tokens",
        "  from the cache": f"{usage.cached:,} ({usage.cached / (usage.input or 1):.0%})",
        "  into the cache": f"{usage.cache_written:,}",
        "output": f"{usage.output:,} tokens",
        "context": f"~{held:,} of {window:,} tokens ({held / window:.0%})",
        "cost": unknown if cost is None and usage.input else cost_text(cost or 0),
    }
    return [_table(rows.items()), Text("\nAs the provider counted them, for all the agents of this run.", "dim")]


def _todos(actor: Actor, argument: str, width: int) -> Page:
    return list(todo_list(actor.facts.todos)) or [remark("The agent keeps no list now.")]


def _help(actor: Actor, argument: str, width: int) -> Page:
    commands = [(f"{name} {command.argument}", command.summary) for name, command in COMMANDS.items()]
    return [_table([*commands, ("", ""), *_KEYS.items()])]


COMMANDS: Mapping[str, SlashCommand] = {
    "/tools": SlashCommand("Every tool with its state, cost and reason.", _tools, "[all]", lambda actor: ["all"]),
    "/why": SlashCommand(
        "One tool's way through the stages.", _why, "TOOL", lambda actor: (n.name for n in actor.graph.nodes)
    ),
    "/agents": SlashCommand("The agent types, and what is running.", _agents),
    "/mode": SlashCommand("Show or change the permission mode.", _mode, "[MODE]", lambda actor: MODES),
    "/cost": SlashCommand("Tokens used, and their estimated cost.", _cost),
    "/todos": SlashCommand("The agent's checklist.", _todos),
    "/undo": SlashCommand(
        "Take back the latest turn's changes to the project.", None, "[list|N|redo]", lambda actor: ["list", "redo"]
    ),
    "/compact": SlashCommand("Replace the conversation with a summary of it."),
    "/help": SlashCommand("Commands and keys.", _help),
    "/exit": SlashCommand("Leave. The conversation can be resumed."),
}


class CommandCompleter(Completer):
    def __init__(self, actor: Actor) -> None:
        self._actor = actor

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, begun = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for known, command in COMMANDS.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), display_meta=command.summary)
        elif name in COMMANDS:
            values = [value for value in COMMANDS[name].values(self._actor) if begun.lower() in value.lower()]
            yield from (Completion(value, -len(begun)) for value in values[:_MOST_COMPLETIONS])


async def undo(screen: Screen, actor: Actor, argument: str) -> None:
    checkpoints = actor.runtime.checkpoints
    if argument == "list":
        lines = [undo_text.turn_line(turn) for turn in await asyncio.to_thread(undo_text.recent, checkpoints)]
        return screen.print(*map(Text, lines or [undo_text.nothing_to("undo", checkpoints)]))
    if argument not in ("", "redo") and not argument.isdecimal():
        raise CapgraphError("/undo takes `list`, a number from that list, or `redo`.")
    number, redo = int(argument) if argument.isdecimal() else None, argument == "redo"
    chosen = await asyncio.to_thread(choose_plan, checkpoints, number, redo=redo)
    if not (chosen and chosen.changes):
        return screen.print(remark(undo_text.nothing_to("redo" if redo else "undo", checkpoints)))
    if not (agreed := await _agreed(screen, chosen)) or not agreed.changes:
        return screen.print(remark("Nothing was changed."))
    await uninterrupted(performing := asyncio.ensure_future(asyncio.to_thread(perform, checkpoints, agreed)))
    paths = some(list(dict.fromkeys(repository_of(each.path) or each.path for each in agreed.changes)), 30)
    news = f"The user has changed the project with: {undo_text.headline(agreed)}. Affected: {paths}."
    if faults := performing.result():
        actor.inbox.put_back(f"{news} It failed in part: {some(faults)}.")
        return screen.print(*map(failure, faults))
    actor.inbox.put_back(news)
    return screen.print(remark("Done." if chosen.turn.is_undo else "Done. /undo redo takes it back."))


async def _agreed(screen: Screen, chosen: UndoPlan) -> UndoPlan | None:
    options = {"y": ("yes", chosen)}
    if chosen.later_edits:
        options = {"k": ("keep the later edits", chosen.keeping_edits()), "d": ("discard them", chosen)}
    body = [*heading(f"{undo_text.headline(chosen)}?"), *map(Text, undo_text.plan_lines(chosen))]
    choices = [*((key, words) for key, (words, _) in options.items()), ("n", "no")]
    with suppress(Dismissed):
        answer = (await screen.ask(Dialog(body, choices, "then Enter", expected=True))).lower()
        return next((plan for key, (words, plan) in options.items() if answer in (key, words.split()[0])), None)
    return None
