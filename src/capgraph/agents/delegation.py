"""Delegation: the child that an Agent call starts, its life, and the report that its parent gets."""

from collections.abc import Callable
from contextlib import ExitStack

from capgraph.agents.actor import Actor
from capgraph.agents.loop import AgentLoop
from capgraph.agents.prompts import startable
from capgraph.agents.resume import restore_child
from capgraph.core.actions import Spawns
from capgraph.core.calls import Paused
from capgraph.core.events import AgentFinished, CallStarted, Event, Replied, Warned
from capgraph.core.messages import Text, ToolResult
from capgraph.core.ports import SpawnRequest, ToolError
from capgraph.core.tools import ServerStatus
from capgraph.executor.context import CallContext

_MAX_TURNS = 200
"""For a fork, and for a child whose definition sets none."""

_FORKED = """\
You are now a fork of the agent above, which goes on without you. Do only the job below, and start no agents. Your \
last message is all that it will see.

"""


async def spawn(request: SpawnRequest, call: CallContext) -> ToolResult:
    """Run an Agent call that the policy has allowed."""
    parent, call_id, graph = call.caller, call.call_id, call.graph
    assert isinstance(parent, Actor)  # the executor knows it only as a `Caller`
    role = parent.context.role_for(Spawns(request.agent_type, request.background, request.name))
    if role == "fork" and (why := _cannot_fork(parent, request)):
        raise ToolError(f"Cannot fork: {why}. The agent types are: {', '.join(startable(parent))}.")
    definition = parent.definition if role == "fork" else parent.setup.definition(request.agent_type)
    label = request.name if role == "teammate" else request.agent_type
    child = parent.child(
        definition, role, label=label, model=request.model, graph=graph, call_id=call_id, detached=request.background
    )
    with ExitStack() as held:
        held.enter_context(parent.conversation.budget.live_agent(depth=len(list(parent.lineage()))))
        if role == "teammate" and request.name:
            held.enter_context(parent.conversation.team.joined(request.name, child.id, child.inbox.post))
        asked_for = None if role == "fork" else request.model or definition.model
        if note := parent.conversation.models.stand_in_note(asked_for, child.model):
            parent.emit(Warned(parent.id, note))
        # Open even a background child now: a fork must copy the current thread, and a missing server fail this call.
        job = await _Job.open(child, request, parent.turn.waiting.get(call_id))
        if not child.detached:
            return await job.run(pause=parent.turn.pause and call_id in parent.turn.started)
        parent.tasks.start(request.description, job.run, task_id=child.id, is_busy=job.is_busy)
        until_it_ends = held.pop_all()
        parent.tasks.running[child.id].future.add_done_callback(lambda _: until_it_ends.close())
    what = f"Teammate {label}" if role == "teammate" else f"Agent {label}"
    return ToolResult.of(f"{what} is running in the background as task {child.id}. You will be told what it reports.")


def _cannot_fork(parent: Actor, request: SpawnRequest) -> str | None:
    if parent.thread is None:
        return "there is no conversation to fork, as capgraph does not run this agent's loop"
    if parent.conversation.models.named(request.model, parent=parent.model).id != parent.model.id:
        return "a fork must use its parent's model"
    return None


class _Job:
    """What one Agent call runs, in the foreground or as a background task."""

    def __init__(self, actor: Actor, request: SpawnRequest, loop: AgentLoop, prompt: str | None) -> None:
        self._actor = actor
        self._request = request
        self._loop = loop
        self._prompt = prompt
        self._idle = False

    @classmethod
    async def open(cls, actor: Actor, request: SpawnRequest, paused_as: str | None) -> "_Job":
        """Connect the child's servers and begin its conversation. A failure leaves nothing behind."""
        actor.conversation.models.client(actor.model)  # fails without a model, before any server starts
        await actor.open()
        try:
            if paused_as:
                restore_child(actor, paused_as)
                return cls(actor, request, AgentLoop.begin(actor, request.description), None)
            if actor.role == "fork" and actor.parent and actor.parent.thread:
                forked = AgentLoop.fork(actor, actor.parent.thread, request.description)
                return cls(actor, request, forked, _FORKED + request.prompt)
            return cls(actor, request, AgentLoop.begin(actor, request.description), request.prompt)
        except BaseException:
            await actor.aclose()
            raise

    def is_busy(self) -> bool:
        return not self._idle or bool(self._actor.inbox)

    async def run(self, write: Callable[[str], None] | None = None, *, pause: bool = False) -> ToolResult:
        """`write` is given a line for each thing that the child says or calls."""
        actor = self._actor
        try:
            inline = actor.pool.catalogue.servers if actor.pool else ()
            absent = [_missing_server_note(server) for server in inline if server.state != "connected"]
            for note in absent:  # R34: never dropped silently
                actor.emit(Warned(actor.id, note))
            if write:
                actor.listeners.append(lambda event: write(_activity(event)))
            finished = await self._work(pause)
            if finished.outcome == "paused":
                raise Paused(finished.approvals)
            return _report(finished, *absent)
        finally:
            await actor.aclose()

    async def _work(self, pause: bool) -> AgentFinished:
        actor = self._actor
        max_turns = _MAX_TURNS if actor.role == "fork" else actor.definition.max_turns or _MAX_TURNS
        finished = await self._loop.run(self._prompt, max_turns=max_turns, pause=pause)
        while actor.role == "teammate" and finished.outcome == "done":
            await self._idle_until_mail(finished)
            finished = await self._loop.run(None, max_turns=max_turns)
        return finished

    async def _idle_until_mail(self, finished: AgentFinished) -> None:
        """A teammate reports to its lead, and sleeps until it has mail."""
        self._idle = True
        if lead := self._actor.parent:
            lead.inbox.post(f"Teammate {self._request.name} is idle, and said:\n{_report(finished).text}")
        await self._actor.inbox.wait()
        self._idle = False


def _missing_server_note(server: ServerStatus) -> str:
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
