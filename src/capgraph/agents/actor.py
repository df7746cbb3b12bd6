"""One live agent: the state that changes as it works, and the resources that it must close.

No verdict reads an actor. `Actor.context` copies the state into an immutable `AgentContext`, and verdicts read that.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from operator import is_not

from msgspec.structs import replace

from capgraph.agents.conversation import Conversation
from capgraph.agents.loaded_tools import ToolLoader
from capgraph.agents.sandboxes import results_folder
from capgraph.agents.servers import offered_by
from capgraph.agents.setup import Setup
from capgraph.agents.tasks import Inbox, Tasks
from capgraph.agents.team import Membership
from capgraph.agents.transcript import ModeSet, Released, Replay, Transcript, Turn
from capgraph.core.agents import AgentDefinition, Role
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import Event, ModeChanged
from capgraph.core.facts import Effects, Facts, Principal
from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.messages import Usage
from capgraph.core.ports import Sandbox, Tool
from capgraph.core.rules import Mode, Rule, stricter_mode
from capgraph.core.settings import Model
from capgraph.core.tools import Catalogue
from capgraph.executor.history import History
from capgraph.executor.prepare import AgentView, unwrap
from capgraph.mcp.pool import ServerPool
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.system.cancellation import uninterrupted
from capgraph.wire.message_thread import Entry, Thread

_REFUSALS_KEPT = 50


class Actor:
    """The executor's `Caller`. The gateway's `ClientActor` overrides the properties that `context` is made from."""

    def __init__(self, conversation: Conversation, definition: AgentDefinition, mode: Mode, model: Model) -> None:
        """Make a main thread. `child` makes an agent of any other role."""
        self.id = _new_id(definition.name)
        self.runtime = conversation.runtime
        self.conversation = conversation
        self.conversation_id = conversation.id
        self.deps = conversation.owner.deps

        self.role: Role = "main"
        self.parent: Actor | None = None
        self.children: set[Actor] = set()
        self.call_id: str | None = None
        """The parent's Agent call that started this agent."""
        self.detached = False
        """Runs as a background task. The role does not tell: a fork can run in the background too."""
        self._parent_graph: ToolGraph | None = None
        self._stand_in_parent: Actor | None = None
        """For a fork that a user started by name: the parent made only to supply its graph. The fork closes it."""

        self.definition = definition
        self.model = model
        self.facts = Facts()
        self._mode = mode
        self._mode_after_plan: Mode = "default" if mode == "plan" else mode
        self._loader = ToolLoader()

        self.transcript = Transcript(conversation.transcripts)
        self.inbox = Inbox(self.transcript)
        self.tasks = Tasks(self.inbox, self.transcript)
        self.pool: ServerPool | None = None
        """The servers that the definition declares inline, which no other agent shares."""
        self.listeners: list[Callable[[Event], None]] = []
        """Each is called with the events of this agent and of all its descendants."""

        self.thread: Thread | None = None
        """The messages exchanged with the model. None unless capgraph's own loop runs the agent."""
        self.turn = Turn()
        self.usage = Usage()
        self.refused: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        """Calls that this agent and its descendants were refused, to list in its report."""
        self.started_in: str | None = None
        """The first working folder, which the system prompt names and must keep naming after a resume."""
        self._restored: Sequence[Entry] = ()

        self._setup: tuple[Setup, Catalogue, Setup] | None = None
        """A cache: the shared setup, the inline servers' catalogue, and the setup made of both."""
        self._context: AgentContext | None = None
        self._context_inputs: tuple[object, ...] = ()

    @classmethod
    def named(cls, conversation: Conversation, name: str | None, role: Role | None, mode: Mode | None) -> Actor:
        """The live counterpart of `Setup.agent`. For any role but `main`, a main thread is made as its parent."""
        setup, own_policy = conversation.runtime.setup, conversation.owner.policy
        main_definition, definition, role = setup.choose(name, role, mode)
        mode = mode or main_definition.mode or setup.config.mode
        if own_policy and own_policy.mode:
            mode = stricter_mode(mode, own_policy.mode)
        main = cls(conversation, main_definition, mode, conversation.models.named(main_definition.model))
        return main if role == "main" else main.child(definition, role)

    def child(
        self,
        definition: AgentDefinition,
        role: Role,
        *,
        label: str | None = None,
        model: str | None = None,
        graph: ToolGraph | None = None,
        call_id: str | None = None,
        detached: bool = False,
    ) -> Actor:
        """Make a child agent. Its id begins with `label`, or else with the name of its definition.

        `graph` is the graph of this agent's latest request, which a fork must repeat.
        """
        wanted = None if role == "fork" else model or definition.model
        chosen = self.conversation.models.named(wanted, parent=self.model)
        start = self.context.child(definition, role, chosen)
        child = Actor(self.conversation, definition, start.mode, chosen)
        child.id = _new_id(label or definition.name)
        child.role, child.parent, child.call_id, child.facts = role, self, call_id, start.facts
        child.detached = detached or role in ("background", "teammate")
        if self.setup.inherits_graph(role):
            child._parent_graph = graph or self.graph
        return child

    def lineage(self) -> Iterator[Actor]:
        """This agent, then its ancestors."""
        actor: Actor | None = self
        while actor:
            yield actor
            actor = actor.parent

    def descendants(self) -> Iterator[Actor]:
        for child in self.children:
            yield child
            yield from child.descendants()

    # The agent as a value

    @property
    def shared_setup(self) -> Setup:
        return self.runtime.servers.setup

    @property
    def setup(self) -> Setup:
        """The shared setup, with the tools of this agent's inline servers. A fork has its parent's."""
        if self.role == "fork" and self.parent:
            return self.parent.setup
        shared, pool = self.shared_setup, self.pool
        if pool is None:
            return shared
        if self._setup is None or self._setup[0] is not shared or self._setup[1] is not pool.catalogue:
            self._setup = shared, pool.catalogue, replace(shared, inline={self.definition.name: offered_by(pool)})
        return self._setup[2]

    @property
    def written_policy(self) -> Policy:
        """The policy before its misspelt tool names are corrected."""
        return self.conversation.policy

    @property
    def principal(self) -> Principal | None:
        return self.conversation.owner.principal

    @property
    def history(self) -> History | None:
        return self.conversation.history if self.conversation.policy.uses_history else None

    @property
    def context(self) -> AgentContext:
        """Rebuilt when an input changes. The parent's context is an input, so its plan mode binds running children."""
        history, parent = self.history, self.parent.context if self.parent else None
        shared = self.setup, self.written_policy, self.principal, history and history.known, parent
        inputs = *shared, self.definition, self._mode, self.model, self.facts
        if self._context is None or any(map(is_not, inputs, self._context_inputs)):
            facts = history.added_to(self.facts) if history else self.facts
            self._context, self._context_inputs = self._new_context(parent, facts), inputs
        return self._context

    def _new_context(self, parent: AgentContext | None, facts: Facts) -> AgentContext:
        setup, definition, mode, model = self.setup, self.definition, self._mode, self.model
        if parent is None:
            policy, principal = self.written_policy, self.principal
            return setup.main(definition, mode, policy=policy, principal=principal, facts=facts, model=model)
        graph, detached = self._parent_graph, self.detached
        context = setup.child(parent, definition, self.role, model=model, graph=graph, mode=mode, detached=detached)
        return replace(context, facts=facts)

    @property
    def graph(self) -> ToolGraph:
        """The graph of the next request (R02)."""
        return self._loader.graph(self.setup, self.context)

    def view(self, graph: ToolGraph | None = None) -> AgentView:
        """For a model's calls, pass the graph that the model was sent (R01)."""
        context = self.context
        graph = graph or self._loader.graph(self.setup, context)
        return AgentView(context, graph, self.resolve, lambda: self.sandbox, self.history)

    def resolve(self, name: str) -> Tool | None:
        return self.setup.tool(name, self.definition)

    # What the executor needs for a call

    @property
    def sandbox(self) -> Sandbox | None:
        setup = self.setup
        return setup.sandboxes.to_run(setup.config, self.context) if setup.config.sandbox.enabled else None

    @property
    def team(self) -> Membership:
        *_, lead = self.lineage()
        return Membership(self.conversation.team, (lead.id, lead.inbox.post), self.id, lead.transcript)

    @property
    def transcript_path(self) -> str | None:
        return self.transcript.path

    @cached_property
    def spill_folder(self) -> str:
        return results_folder(self.runtime.config.workspace.root, self.conversation.owner.name)

    def start_call(self, call_id: str) -> AbstractContextManager[object]:
        if self.turn.calls and self.turn.start(call_id):
            self.transcript.write(Released(call_id))
        self.transcript.require_writable()
        return self.runtime.around_call(self.id, call_id)

    def emit(self, event: Event) -> None:
        for listener in self.runtime.listeners:
            listener(event)
        actor: Actor | None = self
        while actor:
            for listener in actor.listeners:
                listener(event)
            actor = actor.parent

    # Changes to the state

    def apply(self, effects: Effects) -> None:
        self.facts = self.facts.after(effects)
        self.transcript.write(effects)
        if effects.labels and (history := self.history):
            history.label(effects.labels)

    def load(self, names: Iterable[str]) -> None:
        self._loader.add(names)

    def use_model(self, model: Model) -> None:
        self.model = model

    def switch_mode(self, mode: Mode | None) -> None:
        """None leaves plan mode. Each agent has its own mode (R26), and a child can only tighten it."""
        mode = mode or self._mode_after_plan
        if self.parent:
            mode = stricter_mode(mode, self._mode)
        if mode != "plan":
            self._mode_after_plan = mode
        if mode != self._mode:
            self._mode = mode
            # Recorded at once, so that no crash lets a resumed agent out of plan mode.
            self.transcript.write(ModeSet(self.context.mode))
            self.emit(ModeChanged(self.id, mode))

    def remember(self, rules: Sequence[Rule]) -> None:
        self.conversation.remember(rules)

    @property
    def entries(self) -> Sequence[Entry]:
        """The agent's messages so far, including those restored from its transcript."""
        return self.thread.entries if self.thread else self._restored

    def restore(self, agent_id: str, replay: Replay) -> None:
        """Take over the id and the state of the agent whose transcript was replayed."""
        for effects in replay.effects:
            self.facts = self.facts.after(effects)
        self.id, self.turn, self._restored = agent_id, replay.turn, replay.entries
        self.started_in = replay.header.cwd if replay.header else None
        self.load(replay.found)
        self.load(unwrap(call, self.graph).name for call in replay.turn.calls if call.id in replay.turn.waiting)
        for text in replay.undelivered:
            self.inbox.put_back(text)
        for task_id, description in replay.unfinished.items():
            lost = f"Background task {task_id} ({description}) was lost when the last run ended."
            self.inbox.post(lost, ended=task_id)

    # Opening and closing

    async def open(self, *, require: bool = True) -> None:
        """Join the session and connect the inline servers. A failure leaves nothing behind."""
        self.runtime.actors[self] = None
        if self.parent:
            self.parent.children.add(self)
        try:
            if self.role == "fork" and self.parent and not self.parent.is_open:
                self._stand_in_parent = self.parent
                await self.parent.open(require=False)
                self._parent_graph, self._context = self.parent.graph, None
            elif self.definition.inline_servers and self.role != "fork":
                self.pool = self.runtime.servers.new_pool(self.definition.inline_servers, self.definition.name)
                self.pool.start()
                await self.pool.ready()
            if require:
                await self.require_servers()
        except BaseException:
            await self.aclose()
            raise

    @property
    def is_open(self) -> bool:
        return self in self.runtime.actors

    def require_open(self) -> None:
        """A closed agent must do no work, since nothing would stop the processes that it started."""
        if not self.is_open:
            raise CapgraphError("This agent is closed. Use it inside the session's `async with` block.")

    async def require_servers(self) -> None:
        """Wait for the servers that the agent declares, and raise if a required server is missing (R33)."""
        if self.role == "fork":
            return
        definition = self.definition
        required = (server.name for server in self.runtime.config.servers if server.required)
        await self.runtime.servers.pool.ready({*required, *definition.required_servers, *definition.shared_servers})
        self.setup.require_available(definition)

    async def aclose(self) -> None:
        """Stop the agent's tasks and descendants, and then its inline servers (R32), even if cancelled meanwhile."""
        await uninterrupted(self._close())

    async def _close(self) -> None:
        try:
            await self.tasks.stop_all()
            for child in list(self.children):  # a child is left over if its task was cancelled before it started
                await child.aclose()
        finally:
            if self.parent:
                self.parent.children.discard(self)
            self.runtime.actors.pop(self, None)
            if self.pool:
                await self.pool.aclose()
            self.transcript.close()
            if self._stand_in_parent:
                await self._stand_in_parent.aclose()


def _new_id(label: str) -> str:
    return f"{plain_name(label)[:32]}-{os.urandom(4).hex()}"
