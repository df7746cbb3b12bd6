"""The agents that come with capgraph. A user's definition of the same name replaces one."""

from collections.abc import Mapping

from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Source
from capgraph.core.rules import Rule


def _reader(name: str, description: str, prompt: str) -> AgentDefinition:
    """Its denylist hides the editing tools and ExitPlanMode (R20), and `read_only` refuses every other write."""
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
