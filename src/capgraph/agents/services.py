"""What a session makes on first use and must close at its end: clients of model APIs, and sandbox hosts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from capgraph.core.settings import Format, ModelSettings, SandboxSettings
from capgraph.core.workspace import Workspace

if TYPE_CHECKING:
    from capgraph.providers.client import Provider
    from capgraph.sandbox.host import SandboxHost


class Services:
    def __init__(self) -> None:
        self._providers: dict[tuple[Format, str | None, str | None, str | None], Provider] = {}
        self._hosts: list[tuple[SandboxSettings, Workspace, SandboxHost]] = []

    def __iter__(self) -> Iterator[Provider | SandboxHost]:
        yield from (host for *_, host in self._hosts)
        yield from self._providers.values()

    def provider(self, format: Format, settings: ModelSettings, api_key: str | None) -> Provider:
        from capgraph.providers.client import Provider

        base_url, variable = settings.base_url, settings.api_key_env
        key = format, base_url, api_key, variable
        if key not in self._providers:
            self._providers[key] = Provider(format, base_url=base_url, api_key=api_key, api_key_env=variable)
        return self._providers[key]

    def sandbox_host(self, settings: SandboxSettings, workspace: Workspace) -> SandboxHost:
        """Edited settings get a new host. The one before stays open, as commands may still be running in it."""
        from capgraph.sandbox.host import SandboxHost

        if not self._hosts or self._hosts[-1][:2] != (settings, workspace):
            self._hosts.append((settings, workspace, SandboxHost(settings, workspace)))
        return self._hosts[-1][2]
