"""Delegation: what an Agent call starts, and what its caller hears back."""

from contextlib import ExitStack

from capgraph.agents import roster
from capgraph.agents.actor import Actor
from capgraph.agents.definitions import FORK
from capgraph.agents.job import Job
from capgraph.agents.runtime import UnknownAgent
from capgraph.core.agents import AgentDefinition, Role
from capgraph.core.events import Warned
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.tools.coordination.delegation import Spawn


async def spawn(parent: Actor, request: Spawn, graph: ToolGraph) -> ToolResult:
    """`graph` is the one that the parent was sent in the turn of this call."""
    definition = _definition(parent, request)
    role = _role(parent, definition, request)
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


def _definition(parent: Actor, request: Spawn) -> AgentDefinition:
    if request.agent_type == FORK:
        why = roster.cannot_fork(parent)
        if not why and parent.tree.models.named(request.model, parent=parent.model).id != parent.model.id:
            why = "a fork must use its parent's model"
        if why:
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
    if role == "background" and parent.in_background:  # R26, R28
        cause = "run_in_background is set" if request.background else f"{definition.name} is a background agent"
        raise ToolError(f"From the background you can delegate only in the foreground, and {cause}.")
    return role
