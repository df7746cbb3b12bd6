"""`/undo`."""

import asyncio
from contextlib import suppress

from rich.text import Text

from capgraph.agents.actor import Actor
from capgraph.cli import undoing
from capgraph.cli.terminal.dialogs import heading
from capgraph.cli.terminal.paint import remark
from capgraph.cli.terminal.screen import Dialog, Dismissed, Screen
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import some
from capgraph.system.cancellation import uninterrupted
from capgraph.undo.restore import UndoPlan, perform, repository_of


async def undo(screen: Screen, actor: Actor, argument: str) -> None:
    checkpoints = actor.runtime.checkpoints
    if argument == "list":
        lines = [undoing.turn_line(turn) for turn in await asyncio.to_thread(undoing.recent, checkpoints)]
        return screen.print(*map(Text, lines or [undoing.nothing_to("undo", checkpoints)]))
    if argument not in ("", "redo") and not argument.isdecimal():
        raise CapgraphError("/undo takes `list`, a number from that list, or `redo`.")
    number, redo = int(argument) if argument.isdecimal() else None, argument == "redo"
    chosen = await asyncio.to_thread(undoing.choose, checkpoints, number, redo=redo)
    if not (chosen and chosen.changes):
        return screen.print(remark(undoing.nothing_to("redo" if redo else "undo", checkpoints)))
    if not (agreed := await _agreed(screen, chosen)) or not agreed.changes:
        return screen.print(remark("Nothing was changed."))
    await uninterrupted(performing := asyncio.ensure_future(asyncio.to_thread(perform, checkpoints, agreed)))
    paths = some(list(dict.fromkeys(repository_of(each.path) or each.path for each in agreed.changes)), 30)
    actor.inbox.put_back(f"The user has changed the project with: {undoing.headline(agreed)}. Affected: {paths}.")
    done = "Done." if chosen.turn.is_undo else "Done. /undo redo takes it back."
    return screen.print(*(remark(failure, "red", "✗") for failure in performing.result()), remark(done))


async def _agreed(screen: Screen, chosen: UndoPlan) -> UndoPlan | None:
    options = {"y": ("yes", chosen)}
    if chosen.later_edits:
        options = {"k": ("keep the later edits", chosen.keeping_edits()), "d": ("discard them", chosen)}
    body = [*heading(f"{undoing.headline(chosen)}?"), *map(Text, undoing.plan_lines(chosen))]
    choices = [*((key, words) for key, (words, _) in options.items()), ("n", "no")]
    with suppress(Dismissed):
        answer = (await screen.ask(Dialog(body, choices, "then Enter", expected=True))).lower()
        return next((plan for key, (words, plan) in options.items() if answer in (key, words.split()[0])), None)
    return None
