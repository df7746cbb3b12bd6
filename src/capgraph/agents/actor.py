"""One live agent: everything about it that is not a value. It is the executor's `Caller`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property
from operator import is_not
from types import MethodType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from capgraph.agents.definitions import choose_role
from capgraph.agents.graphs import NO_TOOLS, AgentGraph
from capgraph.agents.records import ModeSet, Released, Turn, Waiting
from capgraph.agents.runtime import Runtime
from capgraph.agents.team import Membership
from capgraph.agents.tree import Tree
from capgraph.assembly.servers import unavailable
from capgraph.core.agents import MAIN, AgentDefinition, Launch, Role
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.events import Event, ModeChanged
from capgraph.core.facts import Effects, Facts, Principal
from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.messages import ToolCall, ToolResult, Usage
from capgraph.core.ports import Approver, Elicitor, Sandbox, SpawnRequest, Tool, ToolError, User, Work
from capgraph.core.rules import MODES, Mode, Rule, stricter_mode
from capgraph.core.settings import Environment, Hook, Model
from capgraph.core.tools import Catalogue
from capgraph.core.workspace import Workspace
from capgraph.executor.prepare import AgentView, prepare, unwrap
from capgraph.policy.conditional_rules import policy_for_sandbox
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy

if TYPE_CHECKING:
    from capgraph.agents.tasks import Inbox, Tasks
    from capgraph.agents.transcript import Past, Record, Transcript
    from capgraph.executor.history import History
    from capgraph.mcp.pool import ServerPool
    from capgraph.wire.message_thread import Thread

_REFUSALS_KEPT = 50
_NO_SPAN = nullcontext()


class Actor:
    def __init__(self, runtime: Runtime, tree: Tree, definition: AgentDefinition, mode: Mode, model: Model) -> None:
        """A main thread. `child` makes every other kind."""
        self.id = _new_id(definition.name)
        self.runtime = runtime
        self.tree = tree
        self.definition = definition
        self.role: Role = "main"
        self.parent: Actor | None = None
        self.children: set[Actor] = set()
        self.call_id: str | None = None
        """The parent's Agent call that started it."""
        self.detached = False
        """Runs as a background task. A fork can, without being of the background role."""
        self.model = model
        self.facts = Facts()
        self.listeners: list[Callable[[Event], None]] = []
        """They get the events of this agent and of all its descendants."""
        self.usage = Usage()
        self.refused: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        self.thread: Thread | None = None
        self.transcript: Transcript | None = None
        self.past: Past | None = None
        """What it was resumed from, until its loop takes that over."""
        self.started_in: str | None = None
        self.turn = Turn()
        self._mode = mode
        self._mode_after_plan: Mode = "default" if mode == "plan" else mode
        self._inherited: ToolGraph | None = None
        self._context: AgentContext | None = None
        self._context_inputs: tuple[object, ...] = ()
        self._graph = AgentGraph(runtime.graphs)
        self._own_pool: ServerPool | None = None

    @classmethod
    def main(
        cls, runtime: Runtime, definition: AgentDefinition, *, mode: Mode | None = None, tree: Tree | None = None
    ) -> Actor:
        tree = tree or Tree(runtime)
        mode = mode or definition.mode or runtime.config.mode
        if tree.owner.policy and tree.owner.policy.mode:
            mode = stricter_mode(mode, tree.owner.policy.mode)
        return cls(runtime, tree, definition, mode, tree.models.named(definition.model))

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
        chosen = self.tree.models.named(None if role == "fork" else model or definition.model, parent=self.model)
        start = self.context.child(definition, role, chosen)
        child = Actor(self.runtime, self.tree, definition, start.mode, chosen)
        child.id = _new_id(label or definition.name)
        child.role, child.parent, child.call_id, child.facts = role, self, call_id, start.facts
        child.detached = detached or role in ("background", "teammate")
        if role == "fork" or self.runtime.environment.roles.confine_children:
            child._inherited = graph or self.graph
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

    # What it may see and do

    @property
    def context(self) -> AgentContext:
        """Made again whenever an input has changed, so a parent that enters plan mode binds its running children."""
        runtime, history = self.runtime, self.history
        facts = history.added_to(self.facts) if history else self.facts
        shared = runtime.config, runtime.catalogue, runtime.background_approver, self.parent and self.parent.context
        own = self.definition, self.written_policy, self.principal, self.environment, self._mode, self.model, facts
        inputs = shared + own
        if self._context is None or any(map(is_not, inputs, self._context_inputs)):
            self._context, self._context_inputs = self._new_context(facts), inputs
        return self._context

    def _new_context(self, facts: Facts) -> AgentContext:
        definition = self.runtime.corrections.definition(self.definition)
        if self.parent:
            below = self.parent.context.child(
                definition, self.role, self.model, graph=self._inherited, mode=self._mode, detached=self.detached
            )
            return replace(below, facts=facts)
        return AgentContext(
            policy=self.policy,
            workspace=self.workspace,
            definition=definition,
            launch=Launch("main", self._mode, self.definition.read_only),
            principal=self.principal,
            facts=facts,
            hooks=self.runtime.config.hooks,
            environment=self.environment,
            model=self.model,
            agent_types=self.runtime.definitions,
            has_background_approver=self.runtime.background_approver is not None,
        )

    @property
    def graph(self) -> ToolGraph:
        """The graph of the next request (R02)."""
        return self._graph.current(self.context, self.catalogue, self.own)

    @property
    def view(self) -> AgentView:
        context = self.context
        graph = self._graph.current(context, self.catalogue, self.own)
        return AgentView(context, graph, self.resolve, lambda: self.sandbox, self.history)

    @property
    def conversation_id(self) -> str:
        return self.tree.id

    @property
    def principal(self) -> Principal | None:
        return self.tree.owner.principal

    @property
    def environment(self) -> Environment:
        return self.runtime.environment

    @property
    def launch(self) -> Launch:
        return self.context.launch

    @property
    def mode(self) -> Mode:
        return self.launch.mode

    @property
    def policy(self) -> Policy:
        return self.runtime.corrections.policy(self.written_policy)

    @property
    def written_policy(self) -> Policy:
        """Before its misspelt tool names are corrected."""
        return self.tree.policy

    @property
    def history(self) -> History | None:
        return self.tree.history if self.tree.policy.uses_history else None

    @property
    def workspace(self) -> Workspace:
        return self.tree.workspace

    @property
    def spill_folder(self) -> str:
        return self.tree.spill_folder

    @property
    def cwd(self) -> str:
        return self.facts.cwd or self.workspace.root

    @property
    def deps(self) -> Any:
        return self.tree.owner.deps

    @property
    def catalogue(self) -> Catalogue:
        return self.runtime.catalogue

    @property
    def own(self) -> Catalogue:
        return self._own_pool.catalogue if self._own_pool else NO_TOOLS

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return (*self.runtime.diagnostics, *(self._own_pool.diagnostics if self._own_pool else ()))

    @property
    def availability(self) -> dict[str, str | None]:
        """Why each agent type is unavailable, or None. Only this agent's inline servers are running."""
        running = None if self.role == "fork" else self.definition
        return {
            name: unavailable(definition, self.runtime.catalogue, self.own if definition is running else None)
            for name, definition in self.runtime.definitions.items()
        }

    @property
    def transcript_path(self) -> str | None:
        return self.transcript.path if self.transcript else None

    def resolve(self, name: str) -> Tool | None:
        if self.role == "fork" and self.parent:
            return self.parent.resolve(name)
        if name in self.runtime.tools:
            return self.runtime.tools[name]
        for pool in (self._own_pool, self.runtime.pool):
            if pool and (tool := pool.tool(name)):
                return tool
        return None

    @property
    def hooks(self) -> Sequence[Hook]:
        return self.runtime.config.hooks + self.definition.hooks

    @property
    def approver(self) -> Approver | None:
        return self.runtime.background_approver if self.launch.in_background else self.runtime.approver

    @property
    def elicitor(self) -> Elicitor | None:
        """A server's question is a dialog too."""
        if self.runtime.elicitor is None:
            return None
        launch = self.launch
        return None if launch.never_asks or launch.mode == "dontAsk" or launch.in_background else self.runtime.elicitor

    @property
    def user(self) -> User | None:
        return self.runtime.user if self.role == "main" else None

    @property
    def sandbox(self) -> Sandbox | None:
        if not self.runtime.config.sandbox.enabled:
            return None
        return self.runtime.sandbox(
            policy_for_sandbox(self.context),
            self.definition,
            read_only=self.launch.refuses_writes,
            principal=self.tree.owner.name,
            workspace=self.tree.workspace,
        )

    # What changes it

    def emit(self, event: Event) -> None:
        for listener in self.runtime.listeners:
            listener(event)
        actor: Actor | None = self
        while actor:
            for listener in actor.listeners:
                listener(event)
            actor = actor.parent

    def apply(self, effects: Effects) -> None:
        self.facts = self.facts.after(effects)
        self.record(effects)
        if effects.labels and (history := self.history):
            history.label(effects.labels)

    def observe(
        self, user_messages: Iterable[str], answered: Iterable[ToolCall], *, has_unseen_part: bool = False
    ) -> None:
        """Take in a history that a program or a framework keeps: the user's messages, and the finished calls."""
        if history := self.history:
            history.vouch_messages(user_messages, has_unseen_part=has_unseen_part)
            for call in (call for call in answered if history.is_new(call.id)):
                with suppress(ToolError):  # it was another's tool, or it never ran
                    history.label_for(prepare(call, self.view, hypothetical=True)[1], self.context)

    def load(self, names: Iterable[str]) -> None:
        self._graph.load(names)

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
            self.record(ModeSet(self.mode))  # at once, so that no crash lets a resumed agent out of plan mode
            self.emit(ModeChanged(self.id, mode))

    def remember(self, rules: Sequence[Rule]) -> None:
        self.tree.remember(rules)

    def start_task(self, description: str, work: Work) -> str:
        return self.tasks.start(description, work).id

    @cached_property
    def inbox(self) -> Inbox:
        from capgraph.agents.tasks import Inbox  # it needs asyncio, which `check` must not load

        return Inbox(self.record)

    @cached_property
    def tasks(self) -> Tasks:
        from capgraph.agents.tasks import Tasks

        return Tasks(self.inbox, self.record)

    @property
    def team(self) -> Membership:
        *_, lead = self.lineage()
        return Membership(self.tree.team, (lead.id, lead.inbox.post), self.id, lead.record)

    async def spawn(self, request: SpawnRequest, call_id: str, graph: ToolGraph) -> ToolResult:
        return await self.runtime.spawn(self, request, call_id, graph)

    # Its transcript

    def record(self, record: Record) -> None:
        if self.transcript:
            self.transcript.write(record)

    def require_transcript(self) -> None:
        if self.transcript:
            self.transcript.require_sound()

    def record_waiting(self, subagents: Mapping[str, str] | None = None) -> None:
        """Note which calls of the turn have not started, here and in each ancestor that waits for this agent."""
        turn = self.turn
        unstarted = (call.id for call in turn.calls if call.id not in turn.started and call.id not in turn.answers)
        waiting = {**dict.fromkeys(unstarted), **turn.waiting, **(subagents or {})}
        if waiting != turn.waiting:
            turn.waiting = waiting
            self.record(Waiting(waiting))
        parent = self.parent
        if parent and not self.detached and self.call_id in parent.turn.started:
            parent.record_waiting({self.call_id: self.id})

    def running(self, call_id: str) -> AbstractContextManager[object]:
        turn = self.turn
        if turn.calls and any(call.id == call_id for call in turn.calls):
            turn.started.add(call_id)
            if call_id in turn.waiting and turn.waiting[call_id] is None:
                del turn.waiting[call_id]
                self.record(Released(call_id))
        self.require_transcript()
        arounds = [
            around
            for listener in self.runtime.listeners
            # A bound method has no `around_call`, and is slow to say so.
            if type(listener) is not MethodType and (around := getattr(listener, "around_call", None))
        ]
        if not arounds:
            return _NO_SPAN
        with ExitStack() as stack:
            for around in arounds:
                stack.enter_context(around(self.id, call_id))
            return stack.pop_all()

    def restore(self, agent_id: str, transcript: Transcript, past: Past) -> None:
        """Become the agent that wrote this transcript."""
        for effects in past.effects:
            self.facts = self.facts.after(effects)
        self.id, self.transcript, self.past, self.turn = agent_id, transcript, past, past.turn
        self.started_in = past.header.cwd if past.header else None
        self.load(past.found)
        self.load(unwrap(call, self.graph).name for call in past.turn.calls if call.id in past.turn.waiting)
        for text in past.undelivered:
            self.inbox.put_back(text)
        for task_id, description in past.unfinished.items():
            self.inbox.post(
                f"Background task {task_id} ({description}) was lost when the last run ended.", ended=task_id
            )

    # Its life

    async def open(self, *, require: bool = True) -> None:
        """Join the session and connect its inline servers. A failure leaves nothing behind."""
        try:
            await self._open()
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

    async def _open(self) -> None:
        self.runtime.actors[self] = None
        if self.parent:
            self.parent.children.add(self)
        if self.definition.inline_servers and self.role != "fork":
            self._own_pool = self.runtime.new_pool(self.definition.inline_servers, "agent-mcp", self.definition.name)
            self._own_pool.start()
            await self._own_pool.ready()

    async def require_servers(self) -> None:
        """Wait for the servers that it declares, and refuse to go on without one that it requires (R33)."""
        if self.role == "fork":
            return
        definition = self.definition
        required = (server.name for server in self.runtime.config.servers if server.required)
        await self.runtime.ready({*required, *definition.required_servers, *definition.shared_servers})
        if why := unavailable(definition, self.runtime.catalogue, self.own):
            raise CapgraphError(f"Agent {definition.name} is not available: {why}. `capgraph show` says more.")

    async def aclose(self) -> None:
        """End its tasks, and so its descendants, then its own servers (R32). Cancelling cannot cut this short."""
        from capgraph.system.cancellation import uninterrupted

        await uninterrupted(self._close())

    async def _close(self) -> None:
        try:
            if "tasks" in vars(self):
                await self.tasks.stop_all()
            for child in list(self.children):  # one whose task was cancelled before its first step
                await child.aclose()
        finally:
            if self.parent:
                self.parent.children.discard(self)
            self.runtime.actors.pop(self, None)
            if self._own_pool:
                await self._own_pool.aclose()
            if self.transcript:
                self.transcript.close()


def actor_for(
    runtime: Runtime, name: str | None, role: Role | None = None, mode: Mode | None = None, *, tree: Tree | None = None
) -> Actor:
    """Without a role, the one that the Agent tool would give it. `mode` is the main thread's."""
    if mode is not None and mode not in MODES:
        raise CapgraphError(f"There is no mode {mode!r}. Choose from {', '.join(MODES)}.")
    definition = runtime.definition(name)
    role = choose_role(definition, role, runtime.environment.flags)
    main = Actor.main(runtime, definition if role in ("main", "fork") else MAIN, mode=mode, tree=tree)
    return main if role == "main" else main.child(definition, role)


def _new_id(label: str) -> str:
    return f"{plain_name(label)[:32]}-{os.urandom(4).hex()}"
