"""An agent of any role, placed as a real launch would place it, for a host to look through or act as."""

from capgraph.agents.actor import Actor
from capgraph.agents.runtime import Runtime
from capgraph.agents.tree import Tree
from capgraph.core.agents import MAIN, ROLES, AgentDefinition, Role
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import MODES, Mode


def actor_for(
    runtime: Runtime, name: str | None, role: Role | None = None, mode: Mode | None = None, *, tree: Tree | None = None
) -> Actor:
    """Without a role, the one that the Agent tool would give it. `mode` is the main thread's."""
    for value, known, what in ((role, ROLES, "role"), (mode, MODES, "mode")):
        if value is not None and value not in known:
            raise CapgraphError(f"There is no {what} {value!r}. Choose from {', '.join(known)}.")
    definition = runtime.definition(name)
    role = role or _usual_role(definition)
    if role == "fork" and "fork" not in runtime.environment.flags:
        raise CapgraphError("There are no forks while the fork flag is off. Pass --flag fork.")
    main = Actor.main(runtime, definition if role in ("main", "fork") else MAIN, mode=mode, tree=tree)
    return main if role == "main" else main.child(definition, role)


def _usual_role(definition: AgentDefinition) -> Role:
    if definition is MAIN:
        return "main"
    return "background" if definition.background else "subagent"
