"""The wiring of configuration, tools, servers and agents. Nothing is decided here."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.agents.runtime import Runtime
from capgraph.agents.viewpoint import actor_for
from capgraph.config.load import Config, Overrides, load_config
from capgraph.core.agents import Role
from capgraph.core.diagnostics import CapgraphError, Diagnostic, Source
from capgraph.core.events import Event
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Approver, Context, Tool, User
from capgraph.core.rules import Mode
from capgraph.core.settings import Environment, ServerConfig
from capgraph.core.tools import Platform
from capgraph.policy.policy import Policy
from capgraph.sandbox.quarantine import sweep
from capgraph.system.folders import this_platform
from capgraph.tools.builtins import builtin_tools
from capgraph.tools.delegation import AgentTool, Spawn
from capgraph.tools.search import CallTool, ToolSearch
from capgraph.tools.tasks import TaskOutput, TaskStop
from capgraph.tools.team import Member, SendMessage, TaskCreate, TaskList, TaskUpdate

if TYPE_CHECKING:
    from capgraph.agents.agent import Agent

Path = str | os.PathLike[str]


class Server(Struct, frozen=True):
    """An MCP server given in code: a command as a list, a URL, or an in-process server of the MCP SDK."""

    name: str
    target: Any
    env: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    prefix: bool = True
    """False offers an in-process server's tools under their bare names."""
    always_load: bool | None = None
    trust_hints: bool = False


class Session:
    """A project's policy, tools and servers, open for agents to use. Enter it with `async with`.

    `Session(...)` reads no file and is configured by its arguments alone. `Session.from_project` reads the project's
    files and adds the arguments to them.
    """

    def __init__(
        self,
        root: Path = ".",
        *,
        tools: Iterable[Tool] = (),
        servers: Iterable[Server] = (),
        policy: Policy | None = None,
        builtins: bool = True,
        approver: Approver | None = None,
        background_approver: Approver | None = None,
        user: User | None = None,
        _config: Config | None = None,
    ) -> None:
        self._runtime = wire(
            _extended(_config or Config.empty(os.fspath(root)), policy, servers),
            tools=tools,
            builtins=builtins,
            interactive=user is not None,
        )
        self._runtime.approver = approver
        self._runtime.background_approver = background_approver
        self._runtime.user = user

    @classmethod
    def from_project(
        cls,
        root: Path = ".",
        *,
        trust: bool = False,
        tools: Iterable[Tool] = (),
        servers: Iterable[Server] = (),
        policy: Policy | None = None,
        builtins: bool = True,
        approver: Approver | None = None,
        background_approver: Approver | None = None,
        user: User | None = None,
    ) -> Self:
        """`trust` accepts the project's servers, hooks and allow rules without `capgraph trust`."""
        return cls(
            tools=tools,
            servers=servers,
            policy=policy,
            builtins=builtins,
            approver=approver,
            background_approver=background_approver,
            user=user,
            _config=configure(os.fspath(root), Overrides(), trust=trust),
        )

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Warnings and notes on the configuration and the servers."""
        return self._runtime.diagnostics

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Have `listener` called with each event of every agent, as it happens. It must not raise."""
        self._runtime.listeners.append(listener)

    async def agent(self, name: str | None = None, *, role: Role = "main", mode: Mode | None = None) -> Agent:
        """The agent of that definition, or the plain main thread, once the servers have connected or failed."""
        from capgraph.agents.agent import Agent

        await self._ready()
        actor = actor_for(self._runtime, name, role, mode)
        await actor.open()
        return Agent(actor)

    async def resume(self, conversation_id: str) -> Agent:
        """The agent of a stored conversation, ready to `run` on."""
        from capgraph.agents.agent import Agent
        from capgraph.agents.starting import resume

        await self._ready()
        actor, past = resume(self._runtime, conversation_id)
        await actor.open()
        return Agent(actor, past.entries)

    async def _ready(self) -> None:
        self._runtime.start()
        await self._runtime.ready()

    async def __aenter__(self) -> Self:
        self._runtime.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runtime.aclose()


def configure(root: str, overrides: Overrides, *, trust: bool = False, sound: bool = True) -> Config:
    """A project's configuration. With `sound`, one that is too broken to decide by raises `ConfigError`."""
    quarantined = sweep()  # first, so that no file that a sandboxed command planted is ever read
    config = load_config(root, overrides, trusted=trust or None)
    config = replace(config, diagnostics=(*quarantined, *config.diagnostics))
    return config.require_sound() if sound else config


def wire(
    config: Config,
    *,
    tools: Iterable[Tool] = (),
    builtins: bool = True,
    platform: Platform | None = None,
    interactive: bool = True,
    simple: bool = False,
    offline: bool = False,
) -> Runtime:
    environment = Environment(
        platform=platform or this_platform(),
        flags=config.flags,
        interactive=interactive,
        simple=simple,
        search=config.search,
        roles=config.roles,
    )
    runtime = Runtime(config, environment, offline=offline)
    runtime.offer([ToolSearch(config.search), CallTool()])
    if builtins:
        runtime.offer([*builtin_tools(config.programs), *_agent_tools(runtime)])
    runtime.offer(map(_require_tool, tools))
    return runtime


def _agent_tools(runtime: Runtime) -> Sequence[Tool]:
    """The tools that act on other agents, each given its port."""

    async def spawner(request: Spawn, context: Context) -> ToolResult:
        from capgraph.agents.spawner import spawn

        return await spawn(runtime.actors[context.agent_id], request, context.graph)

    def member_of(agent_id: str) -> Member:
        from capgraph.agents.team import Membership

        return Membership(runtime.actors[agent_id])

    return (
        AgentTool(spawner),
        *(kind(lambda agent_id: runtime.actors[agent_id].tasks) for kind in (TaskOutput, TaskStop)),
        *(kind(member_of) for kind in (SendMessage, TaskCreate, TaskList, TaskUpdate)),
    )


def _require_tool(tool: Tool) -> Tool:
    if not isinstance(tool, Tool):
        raise CapgraphError(f"{tool!r} is not a tool. Decorate the function with @tool.")
    return tool


def _extended(config: Config, policy: Policy | None, servers: Iterable[Server]) -> Config:
    """What code gives takes the place of a configured server of the same name."""
    by_name = {server.name: server for server in (*config.servers, *map(_server_config, servers))}
    config = replace(config, servers=tuple(by_name.values()))
    if policy is None:
        return config
    if policy.allow and config.managed_rules_only:
        raise CapgraphError("The managed settings admit no allow rules but their own. Leave `allow` out of the Policy.")
    return replace(config, policy=config.policy | policy, mode=policy.mode or config.mode)


def _server_config(server: Server) -> ServerConfig:
    config = ServerConfig(
        name=server.name,
        source=Source("code"),
        env=server.env,
        headers=server.headers,
        always_load=server.always_load,
        trust_hints=server.trust_hints,
    )
    if not isinstance(server.target, str | list | tuple):
        return replace(config, transport="in-process", instance=server.target, prefix=server.prefix)
    if not server.prefix:
        raise CapgraphError(f"Server {server.name}: only an in-process server can go without its prefix.")
    if not isinstance(server.target, str):
        return replace(config, command=tuple(map(os.fspath, server.target)))
    if not server.target.startswith(("http://", "https://")):
        raise CapgraphError(f"Server {server.name}: {server.target!r} is not a URL. Give a command as a list.")
    return replace(config, transport="sse" if server.target.endswith("/sse") else "http", url=server.target)
