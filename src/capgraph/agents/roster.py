"""Which agent types an agent may start."""

from capgraph.agents.actor import Actor
from capgraph.agents.definitions import FORK
from capgraph.assembly.availability import unavailable
from capgraph.tools.coordination.delegation import AgentTool

_FORK = "A copy of you, with this whole conversation and your tools. It cannot start agents."
_DESCRIPTION_LENGTH = 600


def cannot_fork(actor: Actor) -> str | None:
    """Why not, or None (R21)."""
    if "fork" not in actor.runtime.environment.flags:
        return "the fork flag is off"
    if actor.role != "main":
        return "only the main thread can fork"
    if actor.thread is None:
        return "there is no conversation to fork, as capgraph does not run this agent's loop"
    return None


def startable(actor: Actor) -> dict[str, str]:
    """Each type that is available now and that no rule denies to this agent, with its description."""
    runtime = actor.runtime
    types = {
        name: " ".join(definition.description.split())[:_DESCRIPTION_LENGTH]
        for name, definition in runtime.definitions.items()
        if not unavailable(definition, runtime.catalogue)
    }
    if not cannot_fork(actor):
        types[FORK] = _FORK
    tool = runtime.tools[AgentTool.info.name]
    return {
        name: description
        for name, description in types.items()
        if runtime.executor.check(actor, tool, {"subagent_type": name}).verdict != "deny"
    }
