"""The sandboxes of one session, and the private folders of each principal in it."""

from __future__ import annotations

import os
from functools import lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.core.facts import Principal
from capgraph.core.ports import Sandbox
from capgraph.core.workspace import Workspace
from capgraph.policy.conditional_rules import policy_for_sandbox
from capgraph.policy.context import AgentContext
from capgraph.sandbox.session import SandboxSession
from capgraph.system.folders import project_folder, user_folder

if TYPE_CHECKING:
    from capgraph.sandbox.inspection import SandboxInspector
    from capgraph.sandbox.manager import SandboxManager


class Sandboxes:
    """Nothing is made on disk until a command needs a sandbox, and nothing is imported while the sandbox is off."""

    def __init__(self, root: str = "", name: str | None = None) -> None:
        """With a name, /tmp and the network are shared with the project's other processes that use that name."""
        self._session = SandboxSession(root, name)
        self._inspectors: list[SandboxInspector] = []
        self._manager: SandboxManager | None = None

    def to_inspect(self, config: Config, context: AgentContext, *, relocates: bool = True) -> SandboxInspector:
        """What an agent's sandbox would do with a call. Raises `ToolError` when no backend works."""
        from capgraph.sandbox.inspection import SandboxInspector  # a check with the sandbox off must not pay for it

        inspector = SandboxInspector.of(
            config.sandbox,
            context.workspace,
            policy_for_sandbox(context),
            agent=context.definition,
            read_only=context.launch.refuses_writes,
            session=self._session.of(context.principal.name) if context.principal else self._session,
            relocates=relocates,
        )
        self._inspectors.append(inspector)
        return inspector

    def to_run(self, config: Config, context: AgentContext) -> Sandbox:
        """The sandbox that runs an agent's commands. Edited settings get a new manager."""
        from capgraph.sandbox.manager import SandboxManager  # it needs asyncio, which no check loads

        manager = self._manager
        if manager is None or (manager.settings, manager.workspace) != (config.sandbox, config.workspace):
            index = manager.index if manager else None  # an index holds inotify watches, of which a user has few
            self._manager = manager = SandboxManager(
                config.sandbox, config.workspace, session=self._session, index=index
            )
        return manager.sandbox(
            policy_for_sandbox(context),
            agent=context.definition,
            read_only=context.launch.refuses_writes,
            principal=context.principal.name if context.principal else None,
            workspace=context.workspace,
        )

    def workspace(self, shared: Workspace, principal: Principal | None) -> Workspace:
        """A principal has a /tmp and saved results of its own, and can read nobody else's."""
        return _private(shared, principal.name, self._session.of(principal.name).temp) if principal else shared

    def close(self) -> None:
        for inspector in self._inspectors:
            inspector.close()
        if self._manager:
            self._manager.close()
        self._session.close()


def results_folder(root: str, principal: str | None) -> str:
    """Where results that are too large for a model are saved."""
    if principal is None:
        return project_folder(root, "results")
    return project_folder(root, "principal-results", sha256(ascii(principal).encode()).hexdigest()[:32])


@lru_cache(maxsize=256)
def _private(shared: Workspace, principal: str, temp: str) -> Workspace:
    others = (folder for folder in shared.readable if folder != results_folder(shared.root, None))
    private = tuple(os.path.realpath(user_folder(kind)) for kind in ("state", "cache"))
    return replace(shared, readable=(*others, results_folder(shared.root, principal)), private=private, temp=temp)
