"""A command's project, agent, role, mode and extra configuration. `parameters` declares the options for them."""

import os
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Self

from msgspec import Struct

from capgraph.agents.actor import Actor, actor_for
from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.agents.tree import Owner, Tree
from capgraph.cli.output import eprint
from capgraph.config.load import Config, Overrides, configure, load_config
from capgraph.config.scopes import find_root
from capgraph.core.agents import Role
from capgraph.core.diagnostics import Diagnostic, Topic
from capgraph.core.facts import Effects, Facts, Principal
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.rules import Mode
from capgraph.core.tools import Platform
from capgraph.policy.context import AgentContext
from capgraph.wiring import wire

_SURE_PREFIX = 20
"""How much of `mcp__SERVER__` every wire name keeps, however long the server's name is."""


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

    def config(self, overrides: Overrides | None = None, *, sound: bool = True) -> Config:
        return configure(self.root, overrides or Overrides(), trust=self.trust, sound=sound)


class Options(Struct, frozen=True):
    """The values of the agent options, and the way from them to a configuration, a runtime and an agent."""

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

    def config(self, *, sound: bool = True) -> Config:
        return self.project.config(self.overrides, sound=sound)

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

    def runtime(self, config: Config | None = None, *, builtins: bool = True) -> Runtime:
        return wire(
            config or self.config(),
            builtins=builtins,
            platform=self.platform,
            interactive=not self.headless,
            simple=self.simple,
            offline=self.offline,
        )

    def owner(self, runtime: Runtime) -> Owner:
        if self.principal:
            runtime.recall(self.principal)
        return Owner(Principal(self.principal or "", self.groups) if self.principal or self.groups else None)

    def actor(self, runtime: Runtime) -> Actor:
        actor = actor_for(runtime, self.agent, self.role, self.mode, tree=Tree(runtime, owner=self.owner(runtime)))
        if actor.history:
            actor.history.assume({label: f"--label {label}" for label in self.labels})
        actor.apply(Effects(cwd=self.project.start))
        return actor

    def print_relevant(self, diagnostics: Iterable[Diagnostic], servers: Collection[str] | None) -> None:
        """Print what bears on this agent, on these servers (None is all) or on trust. `show` and `lint` print all."""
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

    @asynccontextmanager
    async def opened(
        self, runtime: Runtime | None = None, *, only: Collection[str] | None = None, quiet: bool = False
    ) -> AsyncIterator[Actor]:
        """The agent, once the servers (or `only` those) have connected or failed. Prints diagnostics unless `quiet`."""
        async with self.connected(runtime, only=only) as runtime:
            actor = self.actor(runtime)
            await actor.open(require=False)
            if not quiet:
                self.print_relevant(actor.diagnostics, only)
            yield actor

    @asynccontextmanager
    async def connected(
        self, runtime: Runtime | None = None, *, only: Collection[str] | None = None
    ) -> AsyncIterator[Runtime]:
        """The session, once its servers (or `only` those) have connected or failed."""
        from capgraph.cli.running import connect  # imports asyncio, which `check` does without

        runtime = runtime or self.runtime()
        runtime.definition(self.agent)  # a misspelt name fails before any server starts
        try:
            await connect(runtime, only)
            yield runtime
        finally:
            await runtime.aclose()


def servers_of(setup: Setup | Runtime, tools: Iterable[str]) -> set[str]:
    """The servers that might offer tools of these names."""
    names = set(map(plain_name, tools))
    return {
        server.name
        for server in setup.config.servers
        if any(name.startswith(prefix_of(server.name)[:_SURE_PREFIX]) for name in names)
    }
