"""A command's project, agent, role, mode and extra configuration. `parameters` declares the options for them."""

import os
from collections.abc import Collection, Iterable
from typing import Self

from msgspec import Struct

from capgraph.agents.setup import Setup
from capgraph.cli.output import eprint
from capgraph.config.load import Config, Overrides, configure, load_config
from capgraph.config.scopes import find_root
from capgraph.core.agents import Role
from capgraph.core.diagnostics import Diagnostic, Topic
from capgraph.core.facts import Facts, Principal
from capgraph.core.rules import Mode
from capgraph.core.tools import Platform
from capgraph.policy.context import AgentContext


class Project(Struct, frozen=True):
    """The values of the global options."""

    root: str
    trust: bool
    start: str | None = None
    """Where relative paths start: the root, or the folder below it that the command was typed in."""

    @classmethod
    def chosen(cls, folder: str | None, *, trust: bool = False) -> Self:
        """The project that `-C` names, or else the one around the current folder."""
        return cls(os.path.realpath(folder or find_root(".")), trust, os.path.realpath(folder or "."))

    def config(self, overrides: Overrides | None = None, *, sound: bool = True, agent_files: bool = True) -> Config:
        return configure(self.root, overrides or Overrides(), trust=self.trust, sound=sound, agent_files=agent_files)


class Options(Struct, frozen=True):
    """The values of the agent options, and the way from them to a configuration, a setup and a context."""

    project: Project
    agent: str | None = None
    role: Role | None = None
    mode: Mode | None = None
    platform: Platform | None = None
    flags_on: tuple[str, ...] = ()
    flags_off: tuple[str, ...] = ()
    headless: bool = False
    simple: bool = False
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    settings_files: tuple[str, ...] = ()
    mcp_files: tuple[str, ...] = ()
    tool_search: str | None = None
    model: str | None = None
    offline: bool = False
    principal: str | None = None
    groups: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()

    @property
    def overrides(self) -> Overrides:
        return Overrides(
            allow=self.allow,
            deny=self.deny,
            settings_files=self.settings_files,
            mcp_files=self.mcp_files,
            mode=self.mode,
            flags=dict.fromkeys(self.flags_on, True) | dict.fromkeys(self.flags_off, False),
            tool_search=self.tool_search,
            model=self.model,
        )

    def config(self, *, sound: bool = True, agent_files: bool = True) -> Config:
        return self.project.config(self.overrides, sound=sound, agent_files=agent_files)

    def as_written(self, config: Config) -> Config:
        """The configuration as if the project were trusted. Use it to inspect, never to run anything."""
        return load_config(self.project.root, self.overrides, trusted=True) if config.trust.pending else config

    def setup(self, config: Config | None = None, *, builtins: bool = True) -> Setup:
        config, interactive = config or self.config(), not self.headless
        return Setup.of(config, builtins=builtins, platform=self.platform, interactive=interactive, simple=self.simple)

    @property
    def acting_for(self) -> Principal | None:
        return Principal(self.principal or "", self.groups) if self.principal or self.groups else None

    @property
    def facts(self) -> Facts:
        return Facts(cwd=self.project.start, labels={label: f"--label {label}" for label in self.labels})

    def context(self, setup: Setup) -> AgentContext:
        return setup.agent(self.agent, self.role, self.mode, principal=self.acting_for, facts=self.facts)

    def print_relevant(self, diagnostics: Iterable[Diagnostic], servers: Collection[str] | None) -> None:
        """Print only the diagnostics about this agent, these servers (None is all) or trust."""
        eprint(*(found for found in diagnostics if self._is_relevant(found, servers)))

    def _is_relevant(self, found: Diagnostic, servers: Collection[str] | None) -> bool:
        match found.about:
            case Topic("trust"):
                return True
            case Topic("agent", name) if name != self.agent:
                return False
            case Topic("server", name) if servers is not None and name not in servers:
                return False
        return found.level != "note"
