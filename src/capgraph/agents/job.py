"""The life of one child, from its servers' start to their end, and the report that its parent gets."""

from collections.abc import Callable

from capgraph.agents import starting
from capgraph.agents.actor import Actor
from capgraph.agents.loop import Conversation
from capgraph.core.events import AgentFinished, CallStarted, Event, Replied, Warned
from capgraph.core.messages import Text, ToolResult
from capgraph.core.tools import ServerStatus
from capgraph.tools.coordination.delegation import Spawn

_MAX_TURNS = 200
"""For a fork, and for a child whose definition sets none."""

_FORKED = """\
You are now a fork of the agent above, which goes on without you. Do only the job below, and start no agents. Your \
last message is all that it will see.

"""


class Job:
    """What one Agent call runs, in the foreground or as a background task."""

    def __init__(self, actor: Actor, request: Spawn, conversation: Conversation) -> None:
        self._actor = actor
        self._request = request
        self._conversation = conversation
        self._idle = False

    @classmethod
    async def open(cls, actor: Actor, request: Spawn) -> "Job":
        """Connect the child's servers and begin its conversation. A failure leaves nothing behind."""
        actor.tree.models.provider(actor.model)  # fails without a model, before any server starts
        await actor.open()
        try:
            if actor.role == "fork" and actor.parent and actor.parent.thread:
                return cls(actor, request, starting.fork(actor, actor.parent.thread, request.description))
            return cls(actor, request, starting.begin(actor, request.description))
        except BaseException:
            await actor.aclose()
            raise

    def is_busy(self) -> bool:
        return not self._idle or bool(self._actor.inbox)

    async def run(self, write: Callable[[str], None] | None = None) -> ToolResult:
        """`write` is given a line for each thing that the child says or calls."""
        actor = self._actor
        try:
            absent = [_absence(server) for server in actor.own.servers if server.state != "connected"]
            for note in absent:  # R34: never dropped silently
                actor.emit(Warned(actor.id, note))
            if write:
                actor.listeners.append(lambda event: write(_activity(event)))
            return _report(await self._work(), *absent)
        finally:
            await actor.aclose()

    async def _work(self) -> AgentFinished:
        actor, prompt = self._actor, self._request.prompt
        max_turns = actor.definition.max_turns or _MAX_TURNS
        if actor.role == "fork":
            prompt, max_turns = _FORKED + prompt, _MAX_TURNS
        finished = await self._conversation.run(prompt, max_turns=max_turns)
        while actor.role == "teammate" and finished.outcome == "done":
            await self._rest(finished)
            finished = await self._conversation.run(None, max_turns=max_turns)
        return finished

    async def _rest(self, finished: AgentFinished) -> None:
        """A teammate reports, and sleeps until it has mail."""
        self._idle = True
        if lead := self._actor.parent:
            lead.inbox.post(f"Teammate {self._request.name} is idle, and said:\n{_report(finished).text}")
        await self._actor.inbox.wait()
        self._idle = False


def _absence(server: ServerStatus) -> str:
    detail = ": ".join(filter(None, (server.condition, server.detail)))
    remedy = f" ({server.remedy})" if server.remedy else ""
    return f"It ran without its server {server.name}, which {detail}{remedy}"


def _report(finished: AgentFinished, *notes: str) -> ToolResult:
    parts = [finished.text or "It ended without a report.", *notes]
    if finished.refused:
        parts.append("\n- ".join(["These calls were refused:", *finished.refused]))
    return ToolResult((Text("\n\n".join(parts)),), is_error=finished.outcome != "done")


def _activity(event: Event) -> str:
    match event:
        case Replied(reply=reply) if reply.text:
            return f"{reply.text}\n"
        case CallStarted(call=call):
            return f"[{call.name}]\n"
    return ""
