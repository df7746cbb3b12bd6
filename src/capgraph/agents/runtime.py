"""What the live agents of one session share."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, nullcontext
from typing import Protocol

from msgspec.structs import replace

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.config.load import Config
from capgraph.core.events import Event
from capgraph.core.graph import ToolGraph
from capgraph.core.rules import Rule
from capgraph.core.tools import SEARCH_TOOL
from capgraph.executor.audit import AuditLog
from capgraph.executor.context import Spawner
from capgraph.executor.responders import ApproverLocks, Responders
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.providers.clients import ModelClients
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from capgraph.tools.builtins import ToolSearch
from capgraph.undo.checkpoints import Checkpoints

_RELIST_GRACE_SECONDS = 30
"""Many servers mark their tool list as expired at once. Without a grace period, every turn would fetch it again."""
_NO_SPAN = nullcontext()


class _Closeable(Protocol):
    async def aclose(self) -> None: ...


class Runtime:
    """The executor's `Services`. The constructor opens no file and starts no server."""

    def __init__(self, setup: Setup, spawn: Spawner, *, offline: bool = False) -> None:
        """`spawn` is `delegation.spawn`, passed in because `delegation` imports this module."""
        config, root = setup.config, setup.config.workspace.root
        self.id = os.urandom(6).hex()
        self.config = config
        """Always `setup.config`, kept here because each decision reads it several times."""
        self.limits = config.limits
        self.spawn = spawn
        self.servers = Servers(setup, offline=offline)
        self.store = Store(root, config.store_url, config.store.prefix)
        self.audit = AuditLog(project_folder(root, "audit.jsonl")) if config.audit else None
        self.checkpoints = Checkpoints(root, config.workspace.home)
        self.model_clients = ModelClients()
        self.responders = Responders()
        self.approver_locks = ApproverLocks()
        self.listeners: list[Callable[[Event], None]] = []
        """Each is called with the events of every agent. Use `listen` to add a listener."""
        self.actors: dict[_Closeable, None] = {}
        """The open agents, oldest first."""
        self.closed = False
        self._spans: list[Callable[[str, str], AbstractContextManager[object]]] = []
        self._remembered: dict[str, tuple[Rule, ...]] = {}

    @property
    def setup(self) -> Setup:
        return self.servers.setup

    def reconfigure(self, config: Config) -> None:
        """Apply an edited configuration from the next decision on."""
        self.config = config
        self.servers.reconfigure(config)

    def set_responders(self, responders: Responders) -> None:
        self.responders = responders
        self.servers.use(replace(self.setup, has_background_approver=responders.background_approver is not None))

    def listen(self, listener: Callable[[Event], None]) -> None:
        """A listener may have an `around_call` method: a context manager to hold while each call's tool runs."""
        self.listeners.append(listener)
        if around_call := getattr(listener, "around_call", None):
            self._spans.append(around_call)

    def around_call(self, agent_id: str, call_id: str) -> AbstractContextManager[object]:
        if not self._spans:
            return _NO_SPAN
        with ExitStack() as stack:
            for span in self._spans:
                stack.enter_context(span(agent_id, call_id))
            return stack.pop_all()

    def warm(self, graph: ToolGraph) -> None:
        """Have the graph's deferred tools indexed, and expired tool lists fetched again, while the model thinks."""
        self.servers.pool.refresh(["tools"], grace=_RELIST_GRACE_SECONDS)
        if isinstance(search := self.setup.tools[SEARCH_TOOL], ToolSearch):
            search.warm(graph)

    # Approvals that the user asked to have remembered

    def remember(self, rules: Sequence[Rule], principal: str | None) -> None:
        """Save allow rules for this session and later sessions: for the principal, or else for the project."""
        if principal is None:
            self.config.trust.remember(rules)
            self.config = replace(self.config, policy=self.config.policy | Policy(allow=rules))
            self.servers.use(self.setup.under(self.config))
        else:
            self.store.remembered.add(principal, [rule.text for rule in rules])
            self.load_remembered(principal)

    def load_remembered(self, principal: str) -> None:
        """Read a principal's remembered approvals from the store, where another worker may have added to them."""
        if texts := self.store.remembered.of(principal):
            self._remembered[principal] = tuple(map(parse_rule, texts))
        else:
            self._remembered.pop(principal, None)

    def remembered(self, principal: str) -> tuple[Rule, ...]:
        return self._remembered.get(principal, ())

    async def aclose(self) -> None:
        """End the agents first, and then what they use. One step's failure skips no other."""
        self.closed = True
        async with AsyncExitStack() as stack:
            stack.callback(self.store.close)
            stack.callback(self.checkpoints.close)
            if self.audit:
                stack.callback(self.audit.close)
            for part in (self.model_clients, self.servers, *self.setup.tools.values(), *self.actors):
                if close := getattr(part, "aclose", None):
                    stack.push_async_callback(close)
