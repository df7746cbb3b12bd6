"""Which agents an agent may start, and in what role. Announcing, checking and spawning all ask here."""

from capgraph.agents.actor import Actor
from capgraph.assembly.availability import unavailable
from capgraph.core.actions import Spawns
from capgraph.core.agents import FORK, Role
from capgraph.tools.coordination.delegation import AgentTool

_FORK = "A copy of you, with this whole conversation and your tools. It cannot start agents."
_DESCRIPTION_LENGTH = 600


def role_for(parent: Actor, spawn: Spawns) -> Role:
    if spawn.agent_type == FORK:
        return "fork"
    if spawn.name and "teams" in parent.runtime.environment.flags:
        return "teammate"
    definition = parent.runtime.definitions.get(spawn.agent_type)
    return "background" if spawn.background or (definition and definition.background) else "subagent"


def cannot_start(parent: Actor, spawn: Spawns) -> str | None:
    """What the parent's own role and the flags have against it, whatever the rules say (R21, R26, R28)."""
    match role_for(parent, spawn):
        case "fork" if "fork" not in parent.runtime.environment.flags:
            return "the fork flag is off"
        case "fork" if parent.role != "main":
            return "only the main thread can fork"
        case "teammate" if parent.role != "main":
            return "only the lead can start teammates; leave out `name` to delegate in the foreground"
        case "background" if parent.in_background:
            cause = "run_in_background is set" if spawn.background else f"{spawn.agent_type} is a background agent"
            return f"from the background you can delegate only in the foreground, and {cause}"
    return None


def startable(actor: Actor) -> dict[str, str]:
    """Each type that is available now and that this agent may start, with its description."""
    runtime = actor.runtime
    types = {
        name: " ".join(definition.description.split())[:_DESCRIPTION_LENGTH]
        for name, definition in runtime.definitions.items()
        if not unavailable(definition, runtime.catalogue)
    }
    if actor.thread is not None:
        types[FORK] = _FORK
    tool = runtime.tools[AgentTool.info.name]
    return {
        name: description
        for name, description in types.items()
        if runtime.executor.check(actor, tool, {"subagent_type": name}).verdict != "deny"
    }
