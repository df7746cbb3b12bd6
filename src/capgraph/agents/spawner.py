"""Delegation: what an Agent call starts, and what its caller hears back."""

from contextlib import ExitStack

from capgraph.agents import roster
from capgraph.agents.actor import Actor
from capgraph.agents.job import Job
from capgraph.agents.runtime import UnknownAgent
from capgraph.core.actions import Spawns
from capgraph.core.agents import FORK, AgentDefinition
from capgraph.core.events import Warned
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.tools.coordination.delegation import Spawn


async def spawn(parent: Actor, request: Spawn, graph: ToolGraph) -> ToolResult:
    """`graph` is the one that the parent was sent in the turn of this call."""
    action = Spawns(request.agent_type, request.background, request.name)
    definition, role = _definition(parent, request, action), roster.role_for(parent, action)
    label = request.name if role == "teammate" else request.agent_type
    child = parent.child(definition, role, label=label, model=request.model, graph=graph)
    child.detached |= request.background
    with ExitStack() as held:
        held.enter_context(parent.tree.budget.seat(depth=len(list(parent.lineage()))))
        if role == "teammate" and request.name:
            held.enter_context(parent.tree.team.place(request.name, child))
        asked_for = None if role == "fork" else request.model or definition.model
        if note := parent.tree.models.stand_in_note(asked_for, child.model):
            parent.emit(Warned(parent.id, note))
        # Before the call returns: a fork copies the thread as it is now, and an unavailable agent fails the call.
        job = await Job.open(child, request)
        if not child.detached:
            return await job.run()
        task = parent.tasks.start(request.description, job.run, task_id=child.id, is_busy=job.is_busy)
        until_it_ends = held.pop_all()
        task.future.add_done_callback(lambda _: until_it_ends.close())
    what = f"Teammate {label}" if role == "teammate" else f"Agent {label}"
    return ToolResult.of(f"{what} is running in the background as task {child.id}. You will be told what it reports.")


def _definition(parent: Actor, request: Spawn, action: Spawns) -> AgentDefinition:
    why = roster.cannot_start(parent, action)
    if request.agent_type == FORK:
        if why := why or _cannot_copy(parent, request):
            raise ToolError(f"Cannot fork: {why}. The agent types are: {', '.join(roster.startable(parent))}.")
        return parent.definition
    if request.agent_type not in parent.runtime.definitions:
        raise UnknownAgent(request.agent_type, roster.startable(parent))
    if why:
        raise ToolError(f"Cannot start {request.agent_type}: {why}.")
    return parent.runtime.definitions[request.agent_type]


def _cannot_copy(parent: Actor, request: Spawn) -> str | None:
    if parent.thread is None:
        return "there is no conversation to fork, as capgraph does not run this agent's loop"
    if parent.tree.models.named(request.model, parent=parent.model).id != parent.model.id:
        return "a fork must use its parent's model"
    return None
