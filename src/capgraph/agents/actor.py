"""One live agent: its place in the tree, its graph, and what its calls may touch. The executor's `Caller`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from capgraph.agents.modes import Modes
from capgraph.agents.runtime import NO_TOOLS, Runtime
from capgraph.agents.tree import Tree
from capgraph.agents.view import View
from capgraph.assembly.availability import unavailable
from capgraph.core.agents import AgentDefinition, Launch, Role
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.events import Event, ModeChanged
from capgraph.core.facts import Effects, Facts
from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.messages import Usage
from capgraph.core.ports import Approver, Elicitor, Sandbox, Tool, User, Work
from capgraph.core.rules import Mode, Rule
from capgraph.core.settings import Hook, Model
from capgraph.core.tools import Catalogue
from capgraph.core.workspace import Workspace
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy

if TYPE_CHECKING:
    from capgraph.agents.tasks import Inbox, Tasks
    from capgraph.agents.transcript import Record, Transcript
    from capgraph.core.actions import Spawns
    from capgraph.mcp.pool import ServerPool
    from capgraph.wire.thread import Thread

_REFUSALS_KEPT = 50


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
        self.detached = False
        """Runs as a background task. A fork can, without being of the background role."""
        self.model = model
        self.facts = Facts()
        self.listeners: list[Callable[[Event], None]] = []
        """They hear this agent and all its descendants."""
        self.usage = Usage()
        self.refused: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        self.thread: Thread | None = None
        self.transcript: Transcript | None = None
        self._modes = Modes(mode)
        self._inherited: ToolGraph | None = None
        self._view = View()
        self._own_pool: ServerPool | None = None

    @classmethod
    def main(
        cls, runtime: Runtime, definition: AgentDefinition, *, mode: Mode | None = None, tree: Tree | None = None
    ) -> Actor:
        tree = tree or Tree(runtime)
        mode = mode or definition.mode or runtime.config.mode
        return cls(runtime, tree, definition, mode, tree.models.named(definition.model))

    def child(
        self,
        definition: AgentDefinition,
        role: Role,
        *,
        label: str | None = None,
        model: str | None = None,
        graph: ToolGraph | None = None,
    ) -> Actor:
        """An agent below this one, whose id begins with `label`, or else with the name of its definition.

        `graph` is the one that this agent was last sent, which a fork repeats.
        """
        chosen = self.tree.models.named(None if role == "fork" else model or definition.model, parent=self.model)
        child = Actor(self.runtime, self.tree, definition, self.mode, chosen)
        child.id = _new_id(label or definition.name)
        child.role, child.parent = role, self
        child.facts = Facts(cwd=self.cwd, seen=self.facts.seen if role == "fork" else {})
        child._modes = self._modes.below(definition.mode)
        child.detached = role in ("background", "teammate")
        if role == "fork" or self.runtime.environment.roles.confine_children:
            child._inherited = graph or self.graph
        return child

    def lineage(self) -> Iterator[Actor]:
        """This agent, then its ancestors."""
        actor: Actor | None = self
        while actor:
            yield actor
            actor = actor.parent

    # What it may see and do

    @property
    def mode(self) -> Mode:
        return self._modes.effective

    @property
    def launch(self) -> Launch:
        read_only = any(actor.definition.read_only for actor in self.lineage())
        return Launch(self.role, self.mode, read_only, self._inherited, self._modes.never_asks, self.in_background)

    @property
    def context(self) -> AgentContext:
        return AgentContext(
            policy=self.policy,
            workspace=self.workspace,
            definition=self.definition,
            launch=self.launch,
            facts=self.facts,
            environment=self.runtime.environment,
            has_background_approver=self.runtime.background_approver is not None,
        )

    @property
    def cwd(self) -> str:
        return self.facts.cwd or self.workspace.root

    def apply(self, effects: Effects) -> None:
        self.facts = self.facts.after(effects)

    @property
    def policy(self) -> Policy:
        return self.runtime.config.policy

    @property
    def workspace(self) -> Workspace:
        return self.runtime.config.workspace

    @property
    def own(self) -> Catalogue:
        return self._own_pool.catalogue if self._own_pool else NO_TOOLS

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return (*self.runtime.diagnostics, *(self._own_pool.diagnostics if self._own_pool else ()))

    @property
    def graph(self) -> ToolGraph:
        """The graph of the next request (R02)."""
        return self._view.graph(self)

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
        return (*self.runtime.config.hooks, *self.definition.hooks)

    @property
    def in_background(self) -> bool:
        """It is a background task, or works for one. Such an agent may never wait on a dialog (R24)."""
        return any(actor.detached for actor in self.lineage())

    def cannot_start(self, spawn: Spawns) -> str | None:
        from capgraph.agents.roster import cannot_start

        return cannot_start(self, spawn)

    @property
    def approver(self) -> Approver | None:
        if self._modes.never_asks:
            return None
        return self.runtime.background_approver if self.in_background else self.runtime.approver

    @property
    def elicitor(self) -> Elicitor | None:
        """A server's question is a dialog too."""
        return None if self._modes.never_asks or self.in_background else self.runtime.elicitor

    @property
    def user(self) -> User | None:
        return self.runtime.user if self.role == "main" else None

    @property
    def sandbox(self) -> Sandbox | None:
        if not self.runtime.config.sandbox.enabled:
            return None
        return self.runtime.sandbox(self.definition, read_only=self.launch.refuses_writes)

    # What its calls change

    def emit(self, event: Event) -> None:
        for listener in self.runtime.listeners:
            listener(event)
        for actor in self.lineage():
            for listener in actor.listeners:
                listener(event)

    def load(self, names: Iterable[str]) -> None:
        self._view.load(names)

    def switch_mode(self, mode: Mode | None) -> None:
        """It goes on record at once, so that no crash lets a resumed agent out of plan mode."""
        if self._modes.switch(mode):
            if self.transcript:
                self.transcript.write_mode(self.mode)
            self.emit(ModeChanged(self.id, self._modes.own))

    def remember(self, rules: Sequence[Rule]) -> None:
        self.runtime.remember(rules)

    def record(self, record: Record) -> None:
        if self.transcript:
            self.transcript.write(record)

    def start_task(self, description: str, work: Work) -> str:
        return self.tasks.start(description, work).id

    @cached_property
    def inbox(self) -> Inbox:
        from capgraph.agents.tasks import Inbox

        return Inbox(self.record)

    @cached_property
    def tasks(self) -> Tasks:
        from capgraph.agents.tasks import Tasks

        return Tasks(self.inbox, self.record)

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

    async def _open(self) -> None:
        self.runtime.actors[self.id] = self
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
            self.runtime.actors.pop(self.id, None)
            if self._own_pool:
                await self._own_pool.aclose()
            if self.transcript:
                self.transcript.close()


def _new_id(label: str) -> str:
    return f"{plain_name(label)[:32]}-{os.urandom(4).hex()}"
