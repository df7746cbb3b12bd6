"""What a session makes on first use and must close at its end: clients of model APIs, and sandbox hosts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from capgraph.core.settings import Format, ModelSettings, SandboxSettings
from capgraph.core.workspace import Workspace

if TYPE_CHECKING:
    from capgraph.providers.client import ModelClient
    from capgraph.sandbox.manager import SandboxManager
    from capgraph.sandbox.session import SandboxSession


class Services:
    def __init__(self) -> None:
        self._providers: dict[tuple[str | None, ...], ModelClient] = {}
        self._hosts: list[tuple[SandboxSettings, Workspace, SandboxManager]] = []
        self._world: SandboxSession | None = None

    def __iter__(self) -> Iterator[ModelClient | SandboxManager]:
        yield from (host for *_, host in self._hosts)
        yield from self._providers.values()

    def provider(self, format: Format, settings: ModelSettings, api_key: str | None, name: str = "") -> ModelClient:
        """`name` is for Pydantic AI, whose clients serve one model each."""
        key = format, settings.base_url, api_key, settings.api_key_env, name
        if key not in self._providers and format == "pydantic-ai":
            from capgraph.providers.pydantic_ai import PydanticClient

            self._providers[key] = PydanticClient(name, settings, api_key)
        elif key not in self._providers:
            from capgraph.providers.http import HttpClient

            self._providers[key] = HttpClient(format, settings, api_key)
        return self._providers[key]

    def world(self, root: str, name: str | None = None) -> SandboxSession:
        """The first call decides. With a name, it is shared with the project's other processes that use that name."""
        from capgraph.sandbox.session import SandboxSession

        self._world = self._world or SandboxSession(root, name)
        return self._world

    def sandbox_host(self, settings: SandboxSettings, workspace: Workspace) -> SandboxManager:
        """Edited settings get a new host. The one before stays open, as commands may still be running in it."""
        from capgraph.sandbox.manager import SandboxManager

        if not self._hosts or self._hosts[-1][:2] != (settings, workspace):
            world = self.world(workspace.root)
            self._hosts.append((settings, workspace, SandboxManager(settings, workspace, session=world)))
        return self._hosts[-1][2]
