"""The agents' events on the screen. What has ended goes into the transcript, and what still runs has a live row."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import unified_diff

from rich.console import RenderableType
from rich.text import Text

from capgraph.agents.actor import Actor
from capgraph.cli.output import sanitize
from capgraph.cli.render.events import call_detail, warning_of
from capgraph.cli.terminal import markdown
from capgraph.cli.terminal.paint import brief, clipped, failure, hanging, remark, warning
from capgraph.cli.terminal.screen import Screen
from capgraph.core import events
from capgraph.core.events import CallFinished
from capgraph.core.messages import ToolCall
from capgraph.core.text import counted
from capgraph.core.tools import EDIT_TOOLS, Json

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_LIVE_ROWS = 16
_BAR = 10
_DIALOGS = frozenset({"AskUserQuestion", "ExitPlanMode"})
_SHOWN_ELSEWHERE = _DIALOGS | {"Agent", "EnterPlanMode", "TodoWrite"}
_ENDINGS = {"done": "finished", "limit": "stopped at a limit", "error": "failed", "cancelled": "was cancelled"}
_PREVIEW = 4
_DIFF_ROWS = 12
_TODO_STYLES = {"pending": ("☐", ""), "in_progress": ("▸", "bold"), "completed": ("☑", "dim")}


class LiveCall:
    def __init__(self, call: ToolCall) -> None:
        self.call = call
        self.since = time.monotonic()
        self.progress = ""
        self.was_asked = False


class LiveAgent:
    def __init__(self, started: events.AgentStarted) -> None:
        self.name = brief("fork" if started.role == "fork" else started.name)
        self.job = brief(started.description)
        self.parent = started.parent
        self.since = time.monotonic()
        self.calls: dict[str, LiveCall] = {}
        self.calls_made = 0
        self.ended_jobs: set[str] = set()
        """The tasks of the child agents whose end has already been printed."""


class Activity:
    def __init__(self, screen: Screen, main: Actor) -> None:
        self.agents: dict[str, LiveAgent] = {}
        self._screen = screen
        self._main = main
        self._reply = markdown.Blocks()
        self._painted_from = "", 0
        """The unfinished text and the width that `_painted` shows."""
        self._painted: list[str] = []
        self._after_call = False

    def on_event(self, event: events.Event) -> None:
        agent, is_main = self.agents.get(event.agent), event.agent == self._main.id
        match event:
            case events.AgentStarted():
                self._start(event)
            case events.TextDelta(text=text) if is_main:
                for piece in self._reply.feed(text):
                    self._say(*markdown.drawn(piece))
            case events.Replied() if is_main:
                self._end_reply()
                self.agents[event.agent].ended_jobs.clear()
            case events.CallStarted(call=call) if agent:
                agent.calls[call.id] = LiveCall(call)
                agent.calls_made += 1
            case events.CallProgress(call_id=call_id) if agent and call_id in agent.calls:
                agent.calls[call_id].progress = _progress(event)
            case events.CallFinished() if agent:
                self._end_call(agent, event)
            case events.AgentFinished() if agent:
                del self.agents[event.agent]
                if is_main:
                    self._end_turn(event)
                else:
                    self._end_agent(agent, event)
            case _ if notice := warning_of(event):
                if is_main and isinstance(event, events.Retrying):
                    self._reply = markdown.Blocks()
                self._list(warning(f"{agent.name}: {notice}" if agent and not is_main else notice))
        self._screen.refresh()

    def note_question(self, agent_id: str, call_id: str) -> str:
        """Note that the user is being asked about a call. Returns the task of the agent that made it."""
        agent = self.agents.get(agent_id)
        if agent and call_id in agent.calls:
            agent.calls[call_id].was_asked = True
        self._after_call = False
        return agent.job if agent else ""

    def server_calls(self) -> str:
        running = (live.call.name for agent in self.agents.values() for live in agent.calls.values())
        return " or ".join(brief(name) for name in dict.fromkeys(running) if name.startswith("mcp__")) or "a call"

    # The transcript

    def _say(self, *parts: RenderableType) -> None:
        self._screen.print(*parts)
        self._after_call = False

    def _list(self, *parts: RenderableType) -> None:
        """Print an entry in a list of calls. Only the first entry has a blank line above it."""
        if not self._after_call:
            self._screen.print("")
        self._screen.print(*parts)
        self._after_call = True

    def _start(self, event: events.AgentStarted) -> None:
        agent = self.agents[event.agent] = LiveAgent(event)
        actor = next((each for each in self._main.descendants() if each.id == event.agent), None)
        if actor is self._main:
            self._after_call = False
        elif actor and actor.detached:
            self._list(clipped("→ ", (agent.name, "bold magenta"), f" {agent.job}", ("  in the background", "dim")))

    def _end_reply(self) -> None:
        if rest := self._reply.unfinished:
            self._say(*markdown.drawn(rest))
        self._reply = markdown.Blocks()

    def _end_call(self, agent: LiveAgent, event: events.CallFinished) -> None:
        live, name = agent.calls.pop(event.call.id, None), event.call.name
        asked, root = bool(live and live.was_asked), self._main.context.workspace.root
        if name in _DIALOGS:
            self._after_call = False
        if event.agent != self._main.id:
            if asked or name in EDIT_TOOLS or (event.decision and event.decision.verdict != "allow"):
                self._list(*_finished_call(event, root, who=agent.name, seen=asked))
        elif name == "Agent" and brief(event.call.arguments.get("description")) in agent.ended_jobs:
            pass  # the end of the child has been printed already
        elif event.result.is_error or name not in _SHOWN_ELSEWHERE:
            self._list(*_finished_call(event, root, seen=asked))
        elif name == "TodoWrite":
            self._list(clipped(("✓ ", "green"), ("To do", "bold")), *todo_list(self._main.facts.todos))

    def _end_agent(self, agent: LiveAgent, event: events.AgentFinished) -> None:
        mark = ("✓ ", "green") if event.outcome == "done" else ("✗ ", "red")
        tokens = counted(event.usage.input + event.usage.output, "token")
        facts = f"  {_ENDINGS[event.outcome]} · {counted(agent.calls_made, 'call')} · {tokens}{_age(agent.since)}"
        self._list(clipped(mark, (agent.name, "bold magenta"), f" {agent.job}", (facts, "dim")))
        if event.outcome == "error":
            self._list(remark(brief(event.text), "red", " "))
        if parent := self.agents.get(agent.parent or ""):
            parent.ended_jobs.add(agent.job)

    def _end_turn(self, event: events.AgentFinished) -> None:
        self._end_reply()
        if event.outcome == "cancelled":
            self._say("", warning("Cancelled. The conversation is kept."))
        elif event.outcome != "done":
            self._say("", failure(event.text.splitlines()[-1] if event.outcome == "limit" else event.text))

    # The live rows

    def lines(self, room: int) -> list[str]:
        """At most `room` lines: the end of the unfinished reply, then whatever runs."""
        most = max(2, min(_LIVE_ROWS, room - 1))
        rows = list(self._rows(self._main.id, 0, detailed=True))
        if len(rows) > most:
            rows = list(self._rows(self._main.id, 0, detailed=False))
        if len(rows) > most:
            rows[most - 1 :] = [Text(f"  … and {len(rows) - most + 1} more", "dim")]
        running = self._screen.paint("", *rows) if rows else []
        text, width = self._reply.unfinished, self._screen.width
        if (text, width) != self._painted_from:
            self._painted_from, self._painted = (text, width), self._screen.paint(*markdown.drawn(text))
        return [*self._painted, *running][-room:]

    def _rows(self, agent_id: str, depth: int, *, detailed: bool) -> Iterator[Text]:
        """Unless `detailed`, a subagent and a call have one row each."""
        spinner = _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]
        mark = (f"{'  ' * depth}{spinner} ", "cyan")
        agent = self.agents.get(agent_id)
        calls = agent.calls.values() if agent and (detailed or not depth) else ()
        for live in calls:
            if live.call.name != "Agent":
                yield clipped(mark, *_title(live.call, self._main.context.workspace.root), (_age(live.since), "dim"))
                if live.progress and detailed:
                    yield clipped((f"{'  ' * depth}  {live.progress}", "dim"))
        if agent and not depth and not agent.calls:
            yield clipped(mark, (self._status_text() + _age(agent.since), "dim"))
        for child_id, child in self.agents.items():
            if child.parent == agent_id:
                facts = f" · {counted(child.calls_made, 'call')}{_age(child.since)}"
                yield clipped(mark, (child.name, "bold magenta"), f" {child.job}", (facts, "dim"))
                yield from self._rows(child_id, depth + 1, detailed=detailed)

    def _status_text(self) -> str:
        runtime = self._main.runtime
        pending = {server.name for server in runtime.setup.catalogue.servers if server.state == "pending"}
        if awaited := [server.name for server in runtime.config.servers if server.required and server.name in pending]:
            return brief(f"Waiting for {', '.join(awaited)}")
        current = (todo for todo in self._main.facts.todos if todo["status"] == "in_progress")
        return next((brief(todo.get("activeForm") or todo["content"]) for todo in current), "Working")


def _age(since: float) -> str:
    minutes, seconds = divmod(int(time.monotonic() - since), 60)
    if minutes:
        return f" · {minutes} min {seconds} s"
    return f" · {seconds} s" if seconds else ""


def _progress(event: events.CallProgress) -> str:
    message = brief(event.message or "")
    if event.done is None or not event.total or not 0 <= (share := event.done / event.total) <= 1:
        return message or ("" if event.done is None else f"{event.done:g}")
    filled = round(share * _BAR)
    return f"{'█' * filled}{'░' * (_BAR - filled)} {share:.0%} {message}"


# Finished calls


def _title(call: ToolCall, root: str) -> tuple[tuple[str, str], str]:
    return (brief(call.name), "bold"), f" {call_detail(call, root=root)}"


def _finished_call(event: CallFinished, root: str, *, who: str = "", seen: bool = False) -> Iterator[RenderableType]:
    """`who` names an agent other than the main thread. `seen` says that an approval showed the change already."""
    decision, failed = event.decision, event.result.is_error
    mark = ("✗ ", "red") if failed else ("✓ ", "green")
    yield clipped(mark, (f"{who}: " if who else "", "magenta"), *_title(event.call, root))
    if decision and decision.verdict != "allow":
        for reason in () if seen else decision.deciding[:_PREVIEW]:
            yield hanging(Text(" "), Text(brief(f"refused: {reason.cited}"), "red"))
    elif failed:
        yield from _failure(event)
    elif not who:
        preview = _PREVIEWS.get(event.call.name, _head)
        yield from _head(event) if seen and preview is _change else preview(event)


def todo_list(todos: Sequence[Json]) -> Iterator[RenderableType]:
    for todo in todos:
        box, style = _TODO_STYLES[todo["status"]]
        yield hanging(Text(f"  {box}", style), Text(brief(todo["content"]), style))


def _lines(event: CallFinished) -> list[str]:
    return event.result.text.strip("\n").split("\n") if event.result.text.strip() else []


def _row(line: str, style: str = "dim") -> Text:
    return clipped((f"  {sanitize(line[:500].rstrip()).expandtabs(4)}", style))


def _rest(hidden: int) -> list[Text]:
    return [_row(f"… {counted(hidden, 'more line')}")] if hidden > 0 else []


def _head(event: CallFinished) -> list[Text]:
    lines = _lines(event)
    return [*map(_row, lines[:_PREVIEW]), *_rest(len(lines) - _PREVIEW)]


def _failure(event: CallFinished) -> list[RenderableType]:
    """The first line says what went wrong, and the last ones often say why."""
    lines = _lines(event)
    return [hanging(Text(" "), Text(brief(lines[0]), "red")), *_last(lines[1:])] if lines else []


def _tail(event: CallFinished) -> list[Text]:
    return _last(_lines(event))


def _last(lines: Sequence[str]) -> list[Text]:
    return [*_rest(len(lines) - _PREVIEW), *map(_row, lines[-_PREVIEW:])]


def _size(event: CallFinished) -> list[Text]:
    return [_row(counted(len(lines), "line"))] if (lines := _lines(event)) else []


def _change(event: CallFinished) -> list[Text]:
    before, after = (str(event.call.arguments.get(key, "")).split("\n") for key in ("old_string", "new_string"))
    lines = [line for line in list(unified_diff(before, after, n=1, lineterm=""))[2:] if not line.startswith("@@")]
    rows = (_row(line, {"+": "green", "-": "red"}.get(line[0], "dim")) for line in lines[:_DIFF_ROWS])
    return [*rows, *_rest(len(lines) - _DIFF_ROWS)]


def _found(event: CallFinished) -> list[Text]:
    return [_row(f"loaded {', '.join(event.result.found)}")] if event.result.found else _head(event)


_PREVIEWS: Mapping[str, Callable[[CallFinished], list[Text]]] = {
    "Bash": _tail,
    "PowerShell": _tail,
    "Read": _size,
    "WebFetch": _size,
    "Edit": _change,
    "ToolSearch": _found,
}
