"""What an agent is told of its mode and of the agent types that it may start.

Both change during a run, so they go in messages and never in a description or the system prompt (R08). The messages
are also the only record of what was told, which therefore stays true across a fork, a resume and a compaction.
"""

from collections.abc import Iterable, Iterator, Sequence

from capgraph.agents.actor import Actor
from capgraph.assembly.servers import unavailable
from capgraph.core.agents import FORK
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Message, Notice
from capgraph.executor.prepare import describe
from capgraph.policy.decide import decide

_PLAN_ON = "Plan mode is on: whatever might change something is refused. Investigate, then present your plan."
_PLAN_OFF = "Plan mode is off."
_TYPES = "Agent types for the Agent tool:"
_TYPES_GONE = "Agent types that are no longer available: "
_FORK = "A copy of you, with this whole conversation and your tools. It cannot start agents."
_DESCRIPTION_LENGTH = 600


def startable(actor: Actor) -> dict[str, str]:
    """Each type that is available now and that this agent may start, with its description."""
    runtime, view = actor.runtime, actor.view
    types = {
        name: " ".join(definition.description.split())[:_DESCRIPTION_LENGTH]
        for name, definition in runtime.definitions.items()
        if not unavailable(definition, runtime.catalogue)
    }
    if actor.thread is not None:
        types[FORK] = _FORK
    calls = {name: describe(runtime.tools["Agent"], {"subagent_type": name}, view, partial=True) for name in types}
    return {name: types[name] for name, call in calls.items() if decide(call, view.context).verdict != "deny"}


class Briefing:
    def __init__(self, messages: Iterable[Message]) -> None:
        self._planning = False
        self._types: dict[str, None] = {}
        self._types_as_of: ToolGraph | None = None
        for message in messages:
            if isinstance(message, Notice):
                self._note(message.text)

    def news(self, actor: Actor, graph: ToolGraph) -> Sequence[str]:
        """What has changed. It then counts as told."""
        notices = list(self._changes(actor, graph))
        self._types_as_of = graph
        for notice in notices:
            self._note(notice)
        return notices

    def _changes(self, actor: Actor, graph: ToolGraph) -> Iterator[str]:
        if self._planning != (actor.mode == "plan"):
            yield _PLAN_OFF if self._planning else _PLAN_ON
        if graph is self._types_as_of or actor.role == "fork":
            return
        types = startable(actor) if graph.state("Agent") != "removed" else {}
        if joined := [f"- {name}: {description}" for name, description in types.items() if name not in self._types]:
            yield "\n".join([_TYPES, *joined])
        if left := [name for name in self._types if name not in types]:
            yield _TYPES_GONE + ", ".join(left)

    def _note(self, notice: str) -> None:
        title, *lines = notice.split("\n")
        if title in (_PLAN_ON, _PLAN_OFF):
            self._planning = title == _PLAN_ON
        elif title == _TYPES:
            self._types |= dict.fromkeys(line.removeprefix("- ").partition(": ")[0] for line in lines)
        elif title.startswith(_TYPES_GONE):
            for name in title.removeprefix(_TYPES_GONE).split(", "):
                self._types.pop(name, None)
