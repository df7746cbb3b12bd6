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
from capgraph.cli.terminal.paint import brief, clipped, hanging, remark
from capgraph.cli.terminal.screen import Screen
from capgraph.cli.terminal.slash_commands import Commands, Leaving, is_command, run_command, undo, waits_its_turn
from capgraph.core import messages
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.text import counted
from capgraph.core.tools import ServerStatus
from capgraph.core.version import __version__
from capgraph.executor.approvers import Responders
from capgraph.system.cancellation import uninterrupted
from capgraph.system.folders import project_folder

_TICK = 0.1
_ROWS_FOR_INPUT = 6
_QUEUED_SHOWN = 3
_ECHOED_LINES = 20
_LEVELS = {"error": ("red", "✗"), "warning": ("yellow", "!"), "note": ("cyan", "·")}
_MODE_STYLES = {"plan": "cyan", "acceptEdits": "yellow", "bypassPermissions": "bold red"}


class Chat:
    def __init__(self, screen: Screen, actor: Actor, max_turns: int | None) -> None:
        self._screen = screen
        self._actor = actor
        self._past = actor.entries
        self._max_turns = max_turns or actor.definition.max_turns
        self._activity = Activity(screen, actor)
        self._dialogs = Dialogs(screen, actor.remember)
        self._queued: deque[str] = deque()
        self._turn: asyncio.Task[bool] | None = None
        self._submitted = asyncio.Event()
        self._left = asyncio.Event()
        self._told: set[object] = set()
        self._wakes_on_mail = False
        """Off after a cancel or a failure, so that the agent stays stopped until the user speaks."""
        history = StoredHistory(project_folder(actor.context.workspace.root, "history.jsonl"), self._warn)
        self._composer = Composer(self, history, Commands(actor), self._live_lines, self._status)

    async def run(self) -> None:
        """Until the user leaves. The servers start behind the prompt."""
        actor, runtime, screen = self._actor, self._actor.runtime, self._screen
        forms = Forms(screen, self._activity.server_calls)
        runtime.set_responders(Responders(approver=self._approve, user=self._dialogs, elicitor=forms.elicit))
        actor.listeners.append(self._activity.on_event)
        runtime.servers.watchers.append(self._report_servers)
        screen.on_interrupt = self._cancel_turn
        screen.print(*self._greeting())
        async with screen.opened(self._composer.rows, self._composer.keys()):
            runtime.servers.pool.start()
            self._report_servers()
            jobs = [asyncio.ensure_future(job) for job in (self._take_turns(), self._animate(), self._left.wait())]
            try:
                ended, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
            finally:
                runtime.servers.watchers.remove(self._report_servers)
                for job in jobs:
                    job.cancel()
                await uninterrupted(asyncio.wait(jobs))
                await actor.aclose()

    # What the user does

    def submit(self, text: str) -> None:
        if waits_its_turn(text):
            self._queued.append(text)
            self._submitted.set()
            return
        self._screen.print(*_echo(text))
        try:
            if page := run_command(self._actor, text, self._screen.width):
                self._screen.print("", *page)
        except Leaving:
            self.leave()

    def interrupt(self) -> None:
        """Ctrl-C stops the most pressing thing that there is to stop."""
        if self._cancel_turn():
            return
        if self._composer.draft:
            self._composer.discard()
        elif tasks := list(self._actor.tasks.running.values()):
            self._wakes_on_mail = False
            for task in tasks:
                task.future.cancel()
            self._warn(f"Stopping {counted(len(tasks), 'background task')}.")
        else:
            self._screen.print(remark("Ctrl-D or /exit leaves."))

    def leave(self) -> None:
        self._left.set()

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
            opening = _echo(prompt) if prompt else ["", remark(cause, "cyan")]
            self._screen.print(*opening)
            paused = False
            self._turn = turn = asyncio.ensure_future(self._converse(prompt))
            try:
                await asyncio.wait([turn])
            finally:
                if turn.cancel():
                    await uninterrupted(asyncio.wait([turn]))
                self._turn = None
                self._screen.refresh()
            self._wakes_on_mail = not turn.cancelled() and turn.result()

    async def _next_prompt(self) -> str | None:
        """None when it is a report from the background that calls for a turn."""
        inbox = self._actor.inbox
        while not self._queued and not (self._wakes_on_mail and inbox):
            self._submitted.clear()
            causes = [self._submitted.wait(), *([inbox.wait()] if self._wakes_on_mail else [])]
            waits = [asyncio.ensure_future(cause) for cause in causes]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
        return self._queued.popleft() if self._queued else None

    async def _converse(self, prompt: str | None) -> bool:
        """Says whether the agent came to its own end."""
        try:
            if prompt and is_command(prompt):
                return await self._run_between_turns(*prompt.split(maxsplit=1))
            finished = await self._agent_loop.run(prompt, max_turns=self._max_turns, wait=False)
        except (CapgraphError, OSError) as error:
            self._screen.print("", remark(str(error), "red", "✗"))
            return False
        return finished.outcome == "done"

    async def _run_between_turns(self, name: str, argument: str = "") -> bool:
        """Says whether mail may start the next turn. The notice of an undo waits for the user's next message."""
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
        """Begun at the first message, so that a mere look does not become the conversation that `last` resumes."""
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
            self._tell_once(diagnostic, _noted(diagnostic))
        offered = Counter(tool.server for tool in catalogue.tools)
        for server in catalogue.servers:
            if server.state in ("connected", "failed", "needs-auth") and not server.recorded:
                self._tell_once((server.name, server.state), _server_news(server, offered[server.name]))
        self._screen.refresh()

    def _tell_once(self, key: object, news: RenderableType) -> None:
        if key not in self._told:
            self._told.add(key)
            self._screen.print(news)

    def _warn(self, message: str) -> None:
        self._screen.print(remark(message, "yellow", "!"))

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


def _noted(diagnostic: Diagnostic) -> RenderableType:
    return remark(str(diagnostic), *_LEVELS[diagnostic.level])


def _server_news(server: ServerStatus, tools: int) -> RenderableType:
    if server.state == "connected":
        return remark(f"server {brief(server.name)}: connected, with {counted(tools, 'tool')}")
    facts = filter(None, (server.state, server.detail, server.remedy))
    return remark(f"server {brief(server.name)}: {'; '.join(facts)}", "yellow", "!")
