"""The conversation between the user and the main thread: whose turn it is, and what starts and ends one."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from functools import cached_property

from rich.console import RenderableType
from rich.text import Text

from capgraph.agents.actor import Actor
from capgraph.agents.loop import AgentLoop
from capgraph.cli.output import sanitize
from capgraph.cli.terminal import markdown
from capgraph.cli.terminal.activity import Activity
from capgraph.cli.terminal.composer import Composer, StoredHistory
from capgraph.cli.terminal.dialogs import Dialogs, Forms
from capgraph.cli.terminal.paint import brief, clipped, failure, hanging, remark, warning
from capgraph.cli.terminal.screen import Screen
from capgraph.cli.terminal.slash_commands import (
    CommandCompleter,
    is_command,
    is_exit,
    run_command,
    undo,
    waits_its_turn,
)
from capgraph.core import messages
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.text import counted
from capgraph.core.tools import ServerStatus
from capgraph.core.version import __version__
from capgraph.executor.responders import Responders
from capgraph.system.cancellation import race, uninterrupted
from capgraph.system.folders import project_folder

_TICK = 0.1
_ROWS_FOR_INPUT = 6
_QUEUED_SHOWN = 3
_ECHOED_LINES = 20
_LEVELS = {"error": ("red", "✗"), "warning": ("yellow", "!"), "note": ("cyan", "·")}
_MODE_STYLES = {"plan": "cyan", "acceptEdits": "yellow", "bypassPermissions": "bold red"}


class Chat:
    def __init__(self, actor: Actor, max_turns: int | None) -> None:
        self._screen = screen = Screen()
        self._actor = actor
        self._past = actor.entries
        self._max_turns = max_turns or actor.definition.max_turns
        self._activity = Activity(screen, actor)
        self._dialogs = Dialogs(screen, actor.remember)
        self._queued: deque[str] = deque()
        self._turn: asyncio.Task[bool] | None = None
        self._submitted = asyncio.Event()
        self._left = asyncio.Event()
        self._reported: set[object] = set()
        self._wakes_on_report = False
        """Whether a background report starts a turn. False after a cancel or a failure, until the user's next turn."""
        history = StoredHistory(project_folder(actor.context.workspace.root, "history.jsonl"), self._warn)
        self._composer = Composer(history, CommandCompleter(actor), self._live_lines, self._status)

    async def run(self) -> None:
        """Runs until the user leaves. The prompt appears at once, while the servers are still starting."""
        actor, runtime, screen = self._actor, self._actor.runtime, self._screen
        forms = Forms(screen, self._activity.server_calls)
        runtime.set_responders(Responders(approver=self._approve, user=self._dialogs, elicitor=forms.elicit))
        actor.listeners.append(self._activity.on_event)
        runtime.servers.watchers.append(self._report_servers)
        screen.on_interrupt = self._cancel_turn
        screen.print(*self._greeting())
        async with screen.opened(
            self._composer.rows, self._composer.keys(self._submit, self._interrupt, self._left.set)
        ):
            runtime.servers.pool.start()
            self._report_servers()
            try:
                await race(self._take_turns(), self._animate(), self._left.wait())
            finally:
                runtime.servers.watchers.remove(self._report_servers)
                await actor.aclose()

    # What the user does

    def _submit(self, text: str) -> None:
        if waits_its_turn(text):
            self._queued.append(text)
            self._submitted.set()
            return
        self._screen.print(*_echo(text))
        if is_exit(text):
            self._left.set()
        elif page := run_command(self._actor, text, self._screen.width):
            self._screen.print("", *page)

    def _interrupt(self) -> None:
        """Ctrl-C cancels the turn, or else clears the draft, or else stops the background tasks."""
        if self._cancel_turn():
            return
        if self._composer.draft:
            self._composer.discard()
        elif tasks := list(self._actor.tasks.running.values()):
            self._wakes_on_report = False
            for task in tasks:
                task.future.cancel()
            self._warn(f"Stopping {counted(len(tasks), 'background task')}.")
        else:
            self._screen.print(remark("Ctrl-D or /exit leaves."))

    def _cancel_turn(self) -> bool:
        if self._turn is None:
            return False
        self._composer.put_back("\n".join(self._queued))
        self._queued.clear()
        return self._turn.cancel()

    async def _approve(self, request: ApprovalRequest) -> Approval:
        return await self._dialogs.approve(request, self._activity.note_question(request.agent_id, request.call_id))

    # Turns

    async def _take_turns(self) -> None:
        await self._actor.open(require=False)
        self._report_servers()
        paused = bool(self._actor.turn.waiting)
        while True:
            prompt = None if paused else await self._next_prompt()
            cause = "Going on from the pause." if paused else "Background work has reported."
            self._screen.print(*(_echo(prompt) if prompt else ["", remark(cause, "cyan")]))
            paused = False
            self._turn = turn = asyncio.ensure_future(self._run_turn(prompt))
            try:
                await asyncio.wait([turn])
            finally:
                if turn.cancel():
                    await uninterrupted(asyncio.wait([turn]))
                self._turn = None
                self._screen.refresh()
            self._wakes_on_report = not turn.cancelled() and turn.result()

    async def _next_prompt(self) -> str | None:
        """The next queued message, or None when a background report starts the turn."""
        inbox = self._actor.inbox
        while not self._queued and not (self._wakes_on_report and inbox):
            self._submitted.clear()
            await race(self._submitted.wait(), *([inbox.wait()] if self._wakes_on_report else []))
        return self._queued.popleft() if self._queued else None

    async def _run_turn(self, prompt: str | None) -> bool:
        """Run one turn. Returns whether it ended normally."""
        try:
            if prompt and is_command(prompt):
                return await self._run_between_turns(*prompt.split(maxsplit=1))
            finished = await self._agent_loop.run(prompt, max_turns=self._max_turns, wait=False)
        except (CapgraphError, OSError) as error:
            self._screen.print("", failure(str(error)))
            return False
        return finished.outcome == "done"

    async def _run_between_turns(self, name: str, argument: str = "") -> bool:
        """Returns False after `/undo`, so that its notice to the model waits for the user's next message."""
        if name == "/undo":
            await undo(self._screen, self._actor, argument)
        elif not (self._actor.thread or self._past) or not self._agent_loop.thread.messages:
            self._screen.print(remark("There is nothing to compact yet."))
        else:
            self._screen.print(remark("Summarising the conversation…"))
            await self._agent_loop.compact()
        return name != "/undo"

    @cached_property
    def _agent_loop(self) -> AgentLoop:
        """Begun at the first message, so that `--resume last` never finds a conversation with no message."""
        return AgentLoop.begin(self._actor)

    # What is shown

    def _greeting(self) -> Iterator[RenderableType]:
        actor = self._actor
        yield Text.assemble(("capgraph", "bold"), (f" {__version__}  ", "dim"), sanitize(actor.context.workspace.root))
        if said := [entry for entry in self._past if isinstance(entry, messages.Prompt | messages.Reply)]:
            yield remark(f"Resumed {actor.conversation.id}, after {counted(len(said), 'message')}.")
            if isinstance(said[-1], messages.Reply):
                yield from markdown.whole(said[-1].text)

    def _report_servers(self) -> None:
        catalogue = self._actor.setup.catalogue
        for diagnostic in self._actor.setup.diagnostics:
            self._report_once(diagnostic, remark(str(diagnostic), *_LEVELS[diagnostic.level]))
        offered = Counter(tool.server for tool in catalogue.tools)
        for server in catalogue.servers:
            if server.state in ("connected", "failed", "needs-auth") and not server.recorded:
                self._report_once((server.name, server.state), _server_news(server, offered[server.name]))
        self._screen.refresh()

    def _report_once(self, key: object, news: RenderableType) -> None:
        if key not in self._reported:
            self._reported.add(key)
            self._screen.print(news)

    def _warn(self, message: str) -> None:
        self._screen.print(warning(message))

    async def _animate(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self._activity.agents and not self._screen.is_asking:
                self._screen.refresh()

    def _live_lines(self) -> list[str]:
        queued = [clipped((f"› {brief(text)}", "dim")) for text in list(self._queued)[-_QUEUED_SHOWN:]]
        room = max(1, self._screen.height - _ROWS_FOR_INPUT - len(queued))
        return [*self._activity.lines(room), *self._screen.paint(*queued), ""]

    def _status(self) -> list[str]:
        actor = self._actor
        pending = [server.name for server in actor.setup.catalogue.servers if server.state == "pending"]
        facts = [
            "a question waits for a pause" if self._screen.wants_to_ask and self._composer.draft else None,
            "Ctrl-C cancels" if self._turn else "/help",
            f"{len(actor.tasks.running)} in the background" if actor.tasks.running else None,
            f"pending: {', '.join(pending)}" if pending else None,
            actor.model.id,
        ]
        mode = f"  {actor.context.mode} mode", _MODE_STYLES.get(actor.context.mode, "dim")
        return self._screen.paint(clipped(mode, *((f" · {brief(fact)}", "dim") for fact in facts if fact)))


def _echo(text: str) -> list[RenderableType]:
    lines = sanitize(text).split("\n")
    shown = Text("\n".join(lines[:_ECHOED_LINES]), "bold")
    if rest := lines[_ECHOED_LINES:]:
        shown.append(f"\n… {counted(len(rest), 'more line')}", "dim")
    return ["", hanging(Text("›", "bold cyan"), shown)]


def _server_news(server: ServerStatus, tools: int) -> RenderableType:
    if server.state == "connected":
        return remark(f"server {brief(server.name)}: connected, with {counted(tools, 'tool')}")
    facts = filter(None, (server.state, server.detail, server.remedy))
    return warning(f"server {brief(server.name)}: {'; '.join(facts)}")
