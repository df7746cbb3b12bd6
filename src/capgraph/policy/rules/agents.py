"""`Agent(Explore)` and `Agent(a, b)`: rules on the types of agent that may be started."""

from capgraph.core.actions import Spawns
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.matcher import Entry, Matcher


class AgentMatcher(Matcher):
    kind = "agent"
    action = Spawns

    def __init__(self, tool: str, argument: str) -> None:
        super().__init__(tool, argument)
        self.names = [name.strip() for name in argument.split(",")]

    def matches(self, subject: str) -> bool:
        return any(wildcard_matches(name.casefold(), subject.casefold()) for name in self.names)

    def applies_to(self, action: Spawns, *, granting: bool) -> bool:
        return self.matches(action.agent_type)

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        return all(map(cls.of(wide.rule).matches, cls.of(narrow.rule).names))
