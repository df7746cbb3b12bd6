"""One live agent: its changing state, and what it must close. Everything derived from that is in its `context`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from operator import is_, is_not

from msgspec.structs import replace

from capgraph.agents.conversation import Conversation
from capgraph.agents.sandboxes import results_folder
from capgraph.agents.servers import offered_by
from capgraph.agents.setup import Setup
from capgraph.agents.tasks import Inbox, Tasks
from capgraph.agents.team import Membership
from capgraph.agents.transcript import ModeSet, Past, Released, Transcript, Turn
from capgraph.assembly.deferral import load
from capgraph.core.agents import AgentDefinition, Role
from capgraph.core.calls import Outcome
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import Event, ModeChanged
from capgraph.core.facts import Effects, Facts, Principal
from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.messages import Usage
from capgraph.core.ports import Sandbox, Tool
from capgraph.core.rules import Mode, Rule, stricter_mode
from capgraph.core.settings import Model
from capgraph.core.tools import Catalogue, Json
from capgraph.executor.batch import run_calls
from capgraph.executor.context import RunOptions
from capgraph.executor.history import History
from capgraph.executor.prepare import AgentView, as_call, unwrap
from capgraph.mcp.pool import ServerPool
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.system.cancellation import uninterrupted
from capgraph.wire.message_thread import Entry, Thread

_REFUSALS_KEPT = 50


class Actor:
    """The executor's `Caller`. The gateway's subclass overrides the properties that `context` is made from."""

    def __init__(self, conversation: Conversation, definition: AgentDefinition, mode: Mode, model: Model) -> None:
        """A main thread. `child` makes every other kind."""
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
        """Runs as a background task. A fork can, without being of the background role."""
        self._parent_graph: ToolGraph | None = None
        self._own_parent: Actor | None = None
        """The parent that was made only for this fork to repeat, and that closes with it."""

        self.definition = definition
        self.model = model
        self.facts = Facts()
        self._mode = mode
        self._mode_after_plan: Mode = "default" if mode == "plan" else mode
        self._loaded = _LoadedTools()

        self.transcript = Transcript(conversation.transcripts)
        self.inbox = Inbox(self.transcript)
        self.tasks = Tasks(self.inbox, self.transcript)
        self.pool: ServerPool | None = None
        """Its inline servers."""
        self.listeners: list[Callable[[Event], None]] = []
        """They get the events of this agent and of all its descendants."""

        self.thread: Thread | None = None
        """Its messages, once capgraph's own loop runs it."""
        self.turn = Turn()
        self.usage = Usage()
        self.refused: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        self.started_in: str | None = None
        self._restored: Sequence[Entry] = ()

        self._setup: tuple[Setup, Catalogue, Setup] | None = None
        self._context: AgentContext | None = None
        self._context_inputs: tuple[object, ...] = ()

    @classmethod
    def named(cls, conversation: Conversation, name: str | None, role: Role | None, mode: Mode | None) -> Actor:
        """The live counterpart of `Setup.agent`. For any role but `main`, a main thread is made as its parent."""
        setup, own_policy = conversation.runtime.setup, conversation.owner.policy
        top, definition, role = setup.choose(name, role, mode)
        mode = mode or top.mode or setup.config.mode
        if own_policy and own_policy.mode:
            mode = stricter_mode(mode, own_policy.mode)
        main = cls(conversation, top, mode, conversation.models.named(top.model))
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
        """An agent below this one, whose id begins with `label`, or else with the name of its definition.

        `graph` is the one that this agent was last sent, which a fork repeats.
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
        """Made again whenever an input has changed, so a parent that enters plan mode binds its running children."""
        history, above = self.history, self.parent.context if self.parent else None
        shared = self.setup, self.written_policy, self.principal, history and history.known, above
        inputs = *shared, self.definition, self._mode, self.model, self.facts
        if self._context is None or any(map(is_not, inputs, self._context_inputs)):
            facts = history.added_to(self.facts) if history else self.facts
            self._context, self._context_inputs = self._new_context(above, facts), inputs
        return self._context

    def _new_context(self, above: AgentContext | None, facts: Facts) -> AgentContext:
        setup, definition, mode, model = self.setup, self.definition, self._mode, self.model
        if above is None:
            policy, principal = self.written_policy, self.principal
            return setup.main(definition, mode, policy=policy, principal=principal, facts=facts, model=model)
        graph, detached = self._parent_graph, self.detached
        below = setup.child(above, definition, self.role, model=model, graph=graph, mode=mode, detached=detached)
        return replace(below, facts=facts)

    @property
    def graph(self) -> ToolGraph:
        """The graph of the next request (R02)."""
        return self._loaded.graph(self.setup, self.context)

    def view(self, graph: ToolGraph | None = None) -> AgentView:
        """`graph` is the one that the model was sent, if the calls are the model's (R01)."""
        context = self.context
        graph = graph or self._loaded.graph(self.setup, context)
        return AgentView(context, graph, self.resolve, lambda: self.sandbox, self.history)

    def resolve(self, name: str) -> Tool | None:
        return self.setup.tool(name, self.definition)

    # What its calls use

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

    async def call(self, name: str, given: Json | str, *, pause: bool = False) -> Outcome:
        """Run one call that a program or a person makes, loading its tool first if that is deferred."""
        view = self.view()
        call, graph = as_call(view, name, given, f"call_{os.urandom(6).hex()}"), view.graph
        if graph.state(meant := unwrap(call, graph).name) == "deferred":
            self.load([meant])
            graph = self.graph
        [outcome] = await run_calls(self, graph, [call], RunOptions(pause=pause, direct=True))
        return outcome

    def running(self, call_id: str) -> AbstractContextManager[object]:
        if self.turn.calls and self.turn.start(call_id):
            self.transcript.write(Released(call_id))
        self.transcript.require_sound()
        return self.runtime.around_call(self.id, call_id)

    def emit(self, event: Event) -> None:
        for listener in self.runtime.listeners:
            listener(event)
        actor: Actor | None = self
        while actor:
            for listener in actor.listeners:
                listener(event)
            actor = actor.parent

    # What changes it

    def apply(self, effects: Effects) -> None:
        self.facts = self.facts.after(effects)
        self.transcript.write(effects)
        if effects.labels and (history := self.history):
            history.label(effects.labels)

    def load(self, names: Iterable[str]) -> None:
        self._loaded.add(names)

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
        """What it has said and been told so far, in this run or in those that it was restored from."""
        return self.thread.entries if self.thread else self._restored

    def restore(self, agent_id: str, past: Past) -> None:
        """Become the agent whose transcript adds up to `past`."""
        for effects in past.effects:
            self.facts = self.facts.after(effects)
        self.id, self.turn, self._restored = agent_id, past.turn, past.entries
        self.started_in = past.header.cwd if past.header else None
        self.load(past.found)
        self.load(unwrap(call, self.graph).name for call in past.turn.calls if call.id in past.turn.waiting)
        for text in past.undelivered:
            self.inbox.put_back(text)
        for task_id, description in past.unfinished.items():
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
                self._own_parent = self.parent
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
        """Work after the end would start processes that nothing is left to stop."""
        if not self.is_open:
            raise CapgraphError("This agent is closed. Use it inside the session's `async with` block.")

    async def require_servers(self) -> None:
        """Wait for the servers that the agent declares, and refuse to go on without one that it requires (R33)."""
        if self.role == "fork":
            return
        definition = self.definition
        required = (server.name for server in self.runtime.config.servers if server.required)
        await self.runtime.servers.pool.ready({*required, *definition.required_servers, *definition.shared_servers})
        if why := self.setup.unavailable(definition):
            raise CapgraphError(f"Agent {definition.name} is not available: {why}. `capgraph show` says more.")

    async def aclose(self) -> None:
        """End its tasks, and so its descendants, then its own servers (R32). Cancelling cannot cut this short."""
        await uninterrupted(self._close())

    async def _close(self) -> None:
        try:
            await self.tasks.stop_all()
            for child in list(self.children):  # any whose task was cancelled before its first step
                await child.aclose()
        finally:
            if self.parent:
                self.parent.children.discard(self)
            self.runtime.actors.pop(self, None)
            if self.pool:
                await self.pool.aclose()
            self.transcript.close()
            if self._own_parent:
                await self._own_parent.aclose()


class _LoadedTools:
    """The tools that one agent has loaded, and its graph with them, which stays the same object until it changes."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._context: AgentContext | None = None
        self._inputs: tuple[object, ...] = ()
        self._unloaded = ToolGraph()
        self._graph: ToolGraph | None = None
        self._deferring = False
        """Once a server's tools have been deferred they stay so, even if a server leaves and they would now fit."""

    def add(self, names: Iterable[str]) -> None:
        wanted, graph = dict.fromkeys(names), self._graph
        if graph and any(name in self._names and graph.state(name) == "deferred" for name in wanted):
            # The model's limit on tools pushed one of these out, so they become the newest finds.
            self._names = {name: None for name in self._names if name not in wanted}
        if not wanted.keys() <= self._names.keys():
            self._names |= wanted
            self._graph = None

    def graph(self, setup: Setup, context: AgentContext) -> ToolGraph:
        if self._graph and context is self._context:
            return self._graph
        abilities = context.model.abilities
        inputs = setup, context.policy, context.definition, context.principal, abilities, context.mode == "plan"
        if not self._inputs or not all(map(is_, inputs, self._inputs)):
            self._unloaded = setup.graph(context, deferring=self._deferring)
            last = self._unloaded.deferrable[-1:]  # built-ins come first
            self._deferring |= any(tool.origin != "builtin" for tool in last)
            self._inputs, self._graph = inputs, None
        if self._graph is None:
            frozen = context.role == "fork"  # R22
            self._graph = self._unloaded if frozen else load(self._unloaded, list(self._names), abilities.max_tools)
        self._context = context
        return self._graph


def _new_id(label: str) -> str:
    return f"{plain_name(label)[:32]}-{os.urandom(4).hex()}"
