"""Choosing a definition and its role, and the agents that come with capgraph."""

from collections.abc import Collection, Mapping

from capgraph.core.agents import MAIN, ROLES, AgentDefinition, Role
from capgraph.core.diagnostics import CapgraphError, Source, did_you_mean
from capgraph.core.rules import Rule


class UnknownAgent(CapgraphError):
    def __init__(self, name: str, known: Collection[str]) -> None:
        near = did_you_mean(name, known)
        hint = f" Did you mean {near}?" if near else ""
        super().__init__(f"There is no agent {name!r}.{hint} The agents are: {', '.join(known) or 'none'}.")


def find_definition(definitions: Mapping[str, AgentDefinition], name: str | None) -> AgentDefinition:
    if name is None or (name == MAIN.name and name not in definitions):
        return MAIN
    if name not in definitions:
        raise UnknownAgent(name, definitions)
    return definitions[name]


def choose_role(definition: AgentDefinition, role: Role | None, flags: Collection[str]) -> Role:
    """Validate the requested role. The default is the role that the Agent tool would give this definition."""
    if role is None:
        return "main" if definition is MAIN else "background" if definition.background else "subagent"
    if role not in ROLES:
        raise CapgraphError(f"There is no role {role!r}. Choose from {', '.join(ROLES)}.")
    if role == "fork" and "fork" not in flags:
        raise CapgraphError("There are no forks while the fork flag is off. Pass --flag fork.")
    return role


def _reader(name: str, description: str, prompt: str) -> AgentDefinition:
    """A read-only agent: `disallowed` hides the editing tools (R20), and `read_only` refuses every other write."""
    source = Source(f"built-in {name} agent", scope="builtin")
    hidden = ("Write", "Edit", "NotebookEdit", "ExitPlanMode", "Agent")
    disallowed = tuple(Rule(tool, tool, source=source) for tool in hidden)
    return AgentDefinition(
        name=name, description=description, prompt=prompt, source=source, disallowed=disallowed, read_only=True
    )


_DEFINITIONS = (
    AgentDefinition(
        name="general-purpose",
        description="Does any job of several steps, reading, editing and running commands as needed.",
        prompt="You do one job for another agent. Finish it, check the outcome, and keep to what was asked.",
        source=Source("built-in general-purpose agent", scope="builtin"),
    ),
    _reader(
        "Explore",
        "Finds files and answers questions about the code. Changes nothing.",
        "You answer a question about a codebase, and can change nothing. Search broadly, then read what matters. "
        "Back each claim with a path and a line, and say what you looked for and did not find.",
    ),
    _reader(
        "Plan",
        "Studies the code and designs a change, step by step. Changes nothing.",
        "You design a change that someone else will make, and can change nothing yourself. Read the code that it "
        "touches first. Give the steps in order, the files of each, the risks, and how to tell that it works.",
    ),
)

BUILTIN_AGENTS: Mapping[str, AgentDefinition] = {definition.name: definition for definition in _DEFINITIONS}
"""A user's definition replaces the built-in of the same name."""
