"""What every adapter needs of an agent: the tools of a request, whether a call must ask, and its result."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary

from msgspec import Struct, json
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.agent import Agent, require_open
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.ports import Approval, ApprovalRequest, Approver, ToolError
from capgraph.core.rules import Decision
from capgraph.core.tools import SEARCH_TOOL, Json, ToolSpec
from capgraph.executor.context import CallContext
from capgraph.executor.lookup import find_tool, unwrap
from capgraph.executor.turns import Turns
from capgraph.wire.announce import announcement
from capgraph.wire.overlay import receipted

_NOT_COVERED = (
    "the approval was for the call as it stood when it was put to the user, and this needs another. "
    "Nobody can be asked once a call is under way"
)

_BRIDGES: WeakKeyDictionary[Agent, Bridge] = WeakKeyDictionary()


class _Question(Struct, frozen=True):
    """All that an approval is an answer to."""

    call: ToolCall
    cwd: str
    decision: Decision


class Bridge:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._sent: ToolGraph | None = None
        self._turns = Turns()
        self._questions: dict[str, _Question] = {}

    @classmethod
    def of(cls, agent: Agent) -> Bridge:
        """One for each agent, so that its calls take turns however many adapters are made of it."""
        if not isinstance(agent, Agent):
            raise CapgraphError(f"Give the result of `await session.agent()`, not a {type(agent).__name__}.")
        return _BRIDGES.setdefault(agent, cls(agent._actor))

    @property
    def graph(self) -> ToolGraph:
        """What calls resolve against: the graph that the model was last sent (R01)."""
        return self._sent or self._actor.graph

    def recall(self, names: Iterable[str]) -> None:
        """Load what the searches in a history found. A name that the agent may not see counts for nothing."""
        self._actor.load(names)

    def offer(self, *, beside: Collection[str] = ()) -> list[ToolSpec]:
        """The tools of the next request: the resident ones, then those loaded, in discovery order.

        `beside` names the framework's own tools. The schemas are copies, which it may change.
        """
        graph = self._sent = self._actor.graph
        if clash := next((name for name in beside if graph.state(name) != "removed"), None):
            raise CapgraphError(f"capgraph and the framework both have a tool named {clash}. Rename one, or deny it.")
        self._actor.runtime.warm(graph)
        tools = graph.resident if graph.deferral == "dispatch" else (*graph.resident, *graph.found)
        return [self._announcing(json.decode(tool.spec.content, type=ToolSpec)) for tool in tools]

    def ask(self, call: ToolCall) -> str | None:
        """Why the call needs approval, if it does. Nothing runs, no hook either."""
        question = self._question(call)
        if question is None:
            return None
        if not self.has_asked(call):
            self._questions[call.id] = question
        return str(question.decision)

    def has_asked(self, call: ToolCall) -> bool:
        return call.id in self._questions and self._questions[call.id].call == call

    async def run(self, call: ToolCall, *, approved: bool) -> ToolResult:
        """Authorise and run it. A refusal is an error result."""
        actor = self._actor
        require_open(actor)
        # The question may have been put by another process, or about input that the approver then replaced.
        question = self._questions.pop(call.id) if self.has_asked(call) else self._question(call) if approved else None
        approver = self._approver(question) if approved and question else None
        graph = self.graph
        async with self._turns.take() as await_turn:
            [outcome] = await actor.runtime.executor.run(actor, graph, [call], approver=approver, await_turn=await_turn)
        return receipted(outcome.result)

    def _announcing(self, spec: ToolSpec) -> ToolSpec:
        """Not every framework lets tools add a message, and servers' words must stay out of the system prompt."""
        if spec.name != SEARCH_TOOL:
            return spec
        names = announcement(self.graph, self._actor.runtime.environment.search.announce_tokens)
        return replace(spec, description=f"{spec.description}\n\n{names}".rstrip())

    def _question(self, call: ToolCall) -> _Question | None:
        actor, meant = self._actor, unwrap(call, self.graph)
        try:
            tool = find_tool(meant.name, self.graph, actor)
        except ToolError:  # the run will say so
            return None
        if meant.malformed is not None:
            return None
        decision = actor.runtime.executor.check(actor, tool, meant.arguments)
        return _Question(call, actor.cwd, decision) if decision.verdict == "ask" else None

    def _approver(self, question: _Question) -> Approver:
        """Says yes to that question alone. Any other is for the session's approver, if it has one."""

        async def answer(request: ApprovalRequest) -> Approval:
            if self._covers(question, request):
                return Approval(True)
            approver = self._actor.approver
            return await approver(request) if approver else Approval(False, message=_NOT_COVERED)

        return answer

    def _covers(self, question: _Question, request: ApprovalRequest) -> bool:
        """A hook may have rewritten the input or added an ask, and another call may have moved what it refers to."""
        return (
            not request.late
            and self._actor.cwd == question.cwd
            and set(request.decision.deciding) <= set(question.decision.deciding)
            and request.arguments == self._normalised(question.call)
        )

    def _normalised(self, call: ToolCall) -> Json:
        meant = unwrap(call, self.graph)
        tool = find_tool(meant.name, self.graph, self._actor)
        return tool.normalise(meant.arguments, CallContext(self._actor, tool, self.graph, call.id))
