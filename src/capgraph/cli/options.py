"""The options that choose a command's agent, role, mode and extra configuration."""

import re
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from functools import wraps
from typing import Any

import click
from msgspec import Struct

from capgraph.agents.actor import Actor, actor_for
from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.agents.runtime import Runtime
from capgraph.agents.tree import Owner, Tree
from capgraph.cli.output import eprint
from capgraph.cli.project import Project
from capgraph.config.current import configure
from capgraph.config.load import Config, Overrides, load_config
from capgraph.config.scopes import find_root
from capgraph.core.agents import ROLES, Role
from capgraph.core.diagnostics import Diagnostic, Topic
from capgraph.core.facts import Effects, Principal
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.rules import MODES, Mode
from capgraph.core.settings import FLAGS
from capgraph.core.tools import PLATFORMS, Platform
from capgraph.wiring import wire

_SURE_PREFIX = 20
"""How much of `mcp__SERVER__` every wire name keeps, however long the server's name is."""


class Options(Struct, frozen=True):
    """The values of those options, and the way from them to a configuration, a runtime and an agent."""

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
        return configure(self.project.root, self.overrides, trust=self.project.trust, sound=sound)

    def as_written(self, config: Config) -> Config:
        """The configuration as if the project were trusted. Use it to inspect, never to run anything."""
        return load_config(self.project.root, self.overrides, trusted=True) if config.trust.pending else config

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


def servers_of(runtime: Runtime, tools: Iterable[str]) -> set[str]:
    """The servers that might offer tools of these names."""
    names = set(map(plain_name, tools))
    return {
        server.name
        for server in runtime.config.servers
        if any(name.startswith(prefix_of(server.name)[:_SURE_PREFIX]) for name in names)
    }


def _agent_names(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    """Tab completion. Bash inserts a name unquoted, so names with shell syntax in them are left out."""
    root = ctx.find_root().params.get("root")
    agents = BUILTIN_AGENTS.keys() | load_config(root if isinstance(root, str) else find_root(".")).agents.keys()
    return sorted(name for name in agents if name.startswith(incomplete) and re.fullmatch(r"[\w.:-]+", name))


_FLAG = click.Choice(tuple(FLAGS))
_OPTIONS = (
    click.option("--agent", metavar="NAME", shell_complete=_agent_names, help="Default: the plain main thread."),
    click.option("--as", "role", type=click.Choice(ROLES), help="Default: subagent with --agent, else main."),
    click.option("--mode", type=click.Choice(MODES), help="The main thread's permission mode."),
    click.option("--platform", type=click.Choice(PLATFORMS), help="Default: this one."),
    click.option("--flag", "flags_on", type=_FLAG, multiple=True, help="Turn a feature on."),
    click.option("--no-flag", "flags_off", type=_FLAG, multiple=True, help="Turn a feature off."),
    click.option("--headless", is_flag=True, help="A run that nobody attends."),
    click.option("--simple", is_flag=True, help="A simplified run: Bash, Read and Edit."),
    click.option("--allow", metavar="RULE", multiple=True, help="One more allow rule."),
    click.option("--deny", metavar="RULE", multiple=True, help="One more deny rule."),
    click.option("--settings", "settings_files", type=click.Path(), multiple=True, help="One more settings file."),
    click.option("--mcp-config", "mcp_files", type=click.Path(), multiple=True, help="One more file of MCP servers."),
    click.option("--tool-search", metavar="on|auto|auto:N|off", help="When tools are deferred. Default: on."),
    click.option("--model", metavar="ID", help="The model, which decides how tools are deferred."),
    click.option("--offline", is_flag=True, help="Start no server: use the snapshot."),
    click.option("--principal", metavar="NAME", help="Whom the agent acts for."),
    click.option("--group", "groups", metavar="NAME", multiple=True, help="A group that the principal is in."),
    click.option("--label", "labels", metavar="WORD", multiple=True, help="A label that the conversation has."),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def with_agent_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the agent options to a command, which receives them as one `Options`, its first argument."""

    @wraps(command)
    def invoke(**given: Any) -> Any:
        ours = {name: given.pop(name) for name in Options.__struct_fields__[1:]}
        project = click.get_current_context().find_object(Project)
        assert project is not None
        return command(Options(project, **ours), **given)

    decorated: Callable[..., Any] = invoke
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
