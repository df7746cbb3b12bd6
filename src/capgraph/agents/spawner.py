"""Delegation: what an Agent call starts, and what its caller hears back."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from capgraph.agents import roster, starting
from capgraph.agents.actor import Actor
from capgraph.agents.definitions import FORK
from capgraph.agents.loop import Conversation
from capgraph.agents.runtime import UnknownAgent
from capgraph.core.agents import AgentDefinition, Role
from capgraph.core.events import AgentFinished, CallStarted, Event, Replied, Warned
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Text, ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.tools import ServerStatus
from capgraph.tools.delegation import Spawn

_MAX_TURNS = 200
"""For a child whose definition sets none."""

_FORKED = """\
You are now a fork of the agent above, which goes on without you. Do only the job below, and start no agents. Your \
last message is all that it will see.

"""


async def spawn(parent: Actor, request: Spawn, graph: ToolGraph) -> ToolResult:
    """`graph` is the one that the parent was sent in the turn of this call."""
    definition = _definition(parent, request)
    role = _role(parent, definition, request)
    child = parent.child(definition, role, model=request.model, graph=graph)
    child.detached |= request.background
    with ExitStack() as held:
        held.enter_context(parent.tree.budget.seat(depth=len(list(parent.lineage()))))
        if role == "teammate" and request.name:
            held.enter_context(parent.tree.team.place(request.name, child))
        if not child.detached:
            return await Job(child, request).run()
        # Before the call returns: a fork copies the thread as it is now, and an unavailable agent fails the call.
        job = Job(child, request)
        await job.open()
        task = parent.tasks.start(request.description, job.run, task_id=child.id, is_busy=job.is_busy)
        until_it_ends = held.pop_all()
        task.future.add_done_callback(lambda _: until_it_ends.close())
    what = f"Teammate {request.name}" if role == "teammate" else f"Agent {definition.name}"
    return ToolResult.of(f"{what} is running in the background as task {child.id}. You will be told what it reports.")


def _definition(parent: Actor, request: Spawn) -> AgentDefinition:
    if request.agent_type == FORK:
        other_model = parent.tree.model(request.model, parent=parent.model).id != parent.model.id
        if why := roster.cannot_fork(parent) or (other_model and "a fork must use its parent's model"):
            raise ToolError(f"Cannot fork: {why}. The agent types are: {', '.join(roster.startable(parent))}.")
        return parent.definition
    if request.agent_type not in parent.runtime.definitions:
        raise UnknownAgent(request.agent_type, roster.startable(parent))
    return parent.runtime.definitions[request.agent_type]


def _role(parent: Actor, definition: AgentDefinition, request: Spawn) -> Role:
    role: Role = "subagent"
    if request.agent_type == FORK:
        role = "fork"
    elif request.name and "teams" in parent.runtime.environment.flags:
        role = "teammate"
    elif request.background or definition.background:
        role = "background"
    if role == "teammate" and parent.role != "main":  # R28
        raise ToolError("Only the lead can start teammates. Leave out `name` to delegate in the foreground.")
    if role == "background" and any(actor.detached for actor in parent.lineage()):  # R26, R28
        cause = "run_in_background is set" if request.background else f"{definition.name} is a background agent"
        raise ToolError(f"From the background you can delegate only in the foreground, and {cause}.")
    return role


class Job:
    """The life of one child, from its servers' start to their end."""

    def __init__(self, actor: Actor, request: Spawn) -> None:
        self._actor = actor
        self._request = request
        self._conversation: Conversation | None = None
        self._idle = False

    def is_busy(self) -> bool:
        return not self._idle or bool(self._actor.inbox)

    async def open(self) -> Conversation:
        actor, description = self._actor, self._request.description
        actor.tree.provider(actor.model)  # fails without a model, before any server starts
        await actor.open()
        if actor.role == "fork" and actor.parent and actor.parent.thread:
            self._conversation = starting.fork(actor, actor.parent.thread, description)
        else:
            self._conversation = starting.begin(actor, description)
        return self._conversation

    async def run(self, write: Callable[[str], None] | None = None) -> ToolResult:
        actor = self._actor
        conversation = self._conversation or await self.open()
        absent = [_absence(server) for server in actor.own.servers if server.state != "connected"]
        for note in absent:  # R34: never dropped silently
            actor.emit(Warned(actor.id, note))
        if write:
            actor.listeners.append(lambda event: write(_activity(event)))
        own_limit = None if actor.role == "fork" else actor.definition.max_turns

        def work(prompt: str | None) -> Awaitable[AgentFinished]:
            return conversation.run(prompt, max_turns=own_limit or _MAX_TURNS)

        try:
            finished = await work(_FORKED * (actor.role == "fork") + self._request.prompt)
            while actor.role == "teammate" and finished.outcome == "done":
                await self._rest(finished)
                finished = await work(None)
            return _report(finished, *absent)
        finally:
            await actor.aclose()

    async def _rest(self, finished: AgentFinished) -> None:
        """A teammate reports, and sleeps until it has mail."""
        self._idle = True
        if lead := self._actor.parent:
            lead.inbox.post(f"Teammate {self._request.name} is idle, and said:\n{_report(finished).text}")
        await self._actor.inbox.wait()
        self._idle = False


def _absence(server: ServerStatus) -> str:
    detail = ": ".join(filter(None, (server.state, server.detail)))
    return f"It ran without its server {server.name}, which is {detail}" + (
        f" ({server.remedy})" if server.remedy else ""
    )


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
