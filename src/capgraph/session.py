"""The library's way in. A session checks what a program gives it, and hands out agents."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self
from uuid import UUID

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.agent import Agent, OnAsk
from capgraph.agents.approvals import Approvals
from capgraph.agents.conversation import Conversation, Owner
from capgraph.agents.delegation import spawn
from capgraph.agents.resume import restore, resume
from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.config.files import ConfigFile, Place
from capgraph.config.load import Config, Overrides, configure
from capgraph.config.rules import also_meant_in_code
from capgraph.core.agents import Role
from capgraph.core.diagnostics import CapgraphError, Diagnostic, Source
from capgraph.core.events import Event
from capgraph.core.facts import Principal
from capgraph.core.ports import Approver, Tool, User
from capgraph.core.rules import Mode
from capgraph.core.settings import ServerConfig
from capgraph.core.text import encodable
from capgraph.executor.responders import Responders
from capgraph.policy.policy import Policy

Path = str | os.PathLike[str]


_NOT_OPEN = {
    "new": "The session is not open. Write `async with Session(...) as session:`, which also ends its servers.",
    "closed": "The session is closed. Use it inside its `async with` block.",
}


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
    files and adds the arguments to them. `sandbox` and `dispatch` switch those on, and never off.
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
        sandbox: bool = False,
        dispatch: bool = False,
        on_ask: OnAsk | None = None,
        store: str | None = None,
        _config: Config | None = None,
    ) -> None:
        self._state: Literal["new", "open", "closed"] = "new"
        config = _with_servers(_config or Config.empty(_folder(root)), servers)
        tools = list(_require_tools(tools))
        if policy is not None:
            config = _with_policy(config, policy, {tool.info.name for tool in tools})
        if store is not None:
            config = replace(config, store=replace(config.store, url=store, url_env=None))
        config = _switched_on(config, sandbox=sandbox, dispatch=dispatch)
        self._runtime = Runtime(Setup.of(config, tools=tools, builtins=builtins, interactive=user is not None), spawn)
        self._runtime.set_responders(Responders(approver=approver, background_approver=background_approver, user=user))
        self._on_ask = on_ask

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
        sandbox: bool = False,
        dispatch: bool = False,
        on_ask: OnAsk | None = None,
        store: str | None = None,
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
            sandbox=sandbox,
            dispatch=dispatch,
            on_ask=on_ask,
            store=store,
            _config=configure(_folder(root), Overrides(), trust=trust),
        )

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Warnings and notes on the configuration and the servers."""
        return self._runtime.setup.diagnostics

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Have `listener` called with each event of every agent, as it happens. It must not raise."""
        self._runtime.listen(listener)

    @property
    def approvals(self) -> Approvals:
        """The approvals that wait in this session's store, whichever process asked for them."""
        return Approvals(self._runtime.store)

    async def agent(
        self,
        name: str | None = None,
        *,
        role: Role = "main",
        mode: Mode | None = None,
        principal: Principal | str | None = None,
        policy: Policy | None = None,
        instructions: str | None = None,
        deps: Any = None,
        conversation_id: str | int | UUID | None = None,
    ) -> Agent:
        """The agent of that definition, or the plain main thread, once the servers have connected or failed.

        `principal`, `policy`, `instructions` and `deps` hold for this conversation alone, subagents included. Agents
        with the same `conversation_id` share their labels and quota use, in any process. If capgraph has a transcript
        of that id, this resumes it.
        """
        if conversation_id is not None:
            conversation_id = _conversation_id(conversation_id)
        owner = await self._owner(principal, policy, instructions, deps)
        conversation = Conversation(self._runtime, conversation_id, owner)
        records = None if conversation_id is None else await self._runtime.store.run(conversation.transcripts.read)
        if records:
            return await self._open(restore(conversation, name=name, mode=mode))
        return await self._open(Actor.named(conversation, name, role, mode))

    async def resume(
        self,
        conversation_id: str | int | UUID,
        *,
        mode: Mode | None = None,
        principal: Principal | str | None = None,
        policy: Policy | None = None,
        instructions: str | None = None,
        deps: Any = None,
    ) -> Agent:
        """The agent of one of the principal's stored conversations, ready to `run` on."""
        owner = await self._owner(principal, policy, instructions, deps)
        return await self._open(resume(self._runtime, str(conversation_id), owner, mode=mode))

    async def _owner(
        self, principal: Principal | str | None, policy: Policy | None, instructions: str | None, deps: Any
    ) -> Owner:
        if self._state != "open":
            raise CapgraphError(_NOT_OPEN[self._state])
        runtime = self._runtime
        await runtime.servers.pool.ready()
        if principal is not None:
            principal = _principal(principal)
            await runtime.store.run(runtime.load_remembered, principal.name)
        if policy is not None:
            alone = replace(runtime.config, policy=Policy(), diagnostics=())
            policy = _with_policy(alone, policy, runtime.setup.tools).policy
        return Owner(principal, policy, instructions, deps)

    async def _open(self, actor: Actor) -> Agent:
        await actor.open()
        return Agent(actor, self._on_ask)

    async def __aenter__(self) -> Self:
        if self._state != "new":
            raise CapgraphError("A session can be entered only once. Make another.")
        self._state = "open"
        self._runtime.servers.pool.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._state = "closed"
        await self._runtime.aclose()

    if not TYPE_CHECKING:  # so that a type checker still reports a plain `with`

        def __enter__(self, *_):
            raise TypeError("Use `async with Session(...)` in an async function, and start that with asyncio.run.")

        __exit__ = __enter__


def _folder(root: Path) -> str:
    """A mistyped project would have no files, and so none of its rules."""
    if not os.path.isdir(root):
        raise CapgraphError(f"{os.fspath(root)} is not a folder. Give the root of the project.")
    return os.fspath(root)


def _conversation_id(given: str | int | UUID) -> str:
    if given == "last":
        raise CapgraphError("To go on with the newest conversation, write session.resume('last').")
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", str(given)):
        raise CapgraphError(f"conversation_id takes up to 128 letters, digits, _ and -, not {given!r}.")
    return str(given)


def _principal(given: Principal | str) -> Principal:
    principal = given if isinstance(given, Principal) else Principal(given)
    if not (isinstance(name := principal.name, str) and name and name == encodable(name)):
        raise CapgraphError(f"principal takes a name or Principal(name, groups, claims), not {given!r}.")
    if isinstance(principal.groups, str):  # `"admin" in groups` would hold for "not-admin"
        raise CapgraphError(f"groups takes a list. Write groups=[{principal.groups!r}].")
    return principal


def _require_tools(tools: Iterable[Tool]) -> Iterator[Tool]:
    if not isinstance(tools, Iterable):
        raise CapgraphError("tools takes a list. Write tools=[...], and decorate each function with @tool.")
    for tool in tools:
        if not isinstance(tool, Tool):
            raise CapgraphError(f"{getattr(tool, '__name__', tool)!r} is not a tool. Decorate the function with @tool.")
        yield tool


def _with_servers(config: Config, servers: Iterable[Server]) -> Config:
    """What code gives takes the place of a configured server of the same name."""
    if not isinstance(servers, Iterable):
        raise CapgraphError("servers takes a list. Write servers=[Server(name, target)].")
    by_name = {server.name: server for server in (*config.servers, *map(_server_config, servers))}
    return replace(config, servers=tuple(by_name.values()))


def _with_policy(config: Config, policy: Policy, tools: Collection[str]) -> Config:
    """A typo in a deny or ask rule is read as it was meant, and reported, as it would be in a file."""
    if not isinstance(policy, Policy):
        raise CapgraphError(f"policy is a {type(policy).__name__}. Write Policy(allow=[...], ask=[...], deny=[...]).")
    grants = policy.allow or policy.flow.trusted_destinations or any(rule.grants for rule in policy.rules)
    if grants and config.managed_rules_only:
        raise CapgraphError("The managed settings admit no allow rules but their own. Leave `allow` out of the Policy.")
    place = Place(config.workspace.root, config.workspace.home)
    code = ConfigFile(path="Policy", scope="code", place=place, diagnostics=[])
    meant = Policy(ask=also_meant_in_code(policy.ask, tools, code), deny=also_meant_in_code(policy.deny, tools, code))
    return replace(
        config,
        policy=config.policy | policy | meant,
        mode=policy.mode or config.mode,
        diagnostics=(*config.diagnostics, *code.diagnostics),
    ).require_sound()


def _switched_on(config: Config, *, sandbox: bool, dispatch: bool) -> Config:
    if sandbox:
        config = replace(config, sandbox=replace(config.sandbox, enabled=True))
    return replace(config, search=replace(config.search, dispatch=True)) if dispatch else config


def _server_config(server: Server) -> ServerConfig:
    if not isinstance(server, Server):
        raise CapgraphError(f"servers holds a {type(server).__name__}. Write servers=[Server(name, target)].")
    config = ServerConfig(
        name=server.name,
        source=Source("code"),
        env=server.env,
        headers=server.headers,
        always_load=server.always_load,
        trust_hints=server.trust_hints,
    )
    if not isinstance(server.target, str | list | tuple):
        if isinstance(server.target, os.PathLike | Mapping):
            raise CapgraphError(f"Server {server.name}: give a command as a list, a URL, or a server of the MCP SDK.")
        return replace(config, transport="in-process", instance=server.target, prefix=server.prefix)
    if not server.prefix:
        raise CapgraphError(f"Server {server.name}: only an in-process server can go without its prefix.")
    if not isinstance(server.target, str):
        return replace(config, command=tuple(map(os.fspath, server.target)))
    if not server.target.startswith(("http://", "https://")):
        raise CapgraphError(f"Server {server.name}: {server.target!r} is not a URL. Give a command as a list.")
    return replace(config, transport="sse" if server.target.endswith("/sse") else "http", url=server.target)
