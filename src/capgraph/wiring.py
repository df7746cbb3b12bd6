"""From a configuration to what acts on it: a runtime with the built-in tools, or a view that only judges calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from capgraph.agents.actor import Actor
from capgraph.agents.graphs import graph_of
from capgraph.agents.runtime import Runtime
from capgraph.agents.team import Membership
from capgraph.config.load import Config
from capgraph.config.misspellings import Corrections
from capgraph.core.agents import MAIN, AgentDefinition, Launch
from capgraph.core.facts import Facts
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool
from capgraph.core.rules import Mode
from capgraph.core.settings import Environment
from capgraph.core.tools import Catalogue, Platform
from capgraph.executor.prepare import AgentView
from capgraph.policy.context import AgentContext
from capgraph.system.folders import this_platform
from capgraph.tools.builtins import builtin_tools
from capgraph.tools.coordination.delegation import AgentTool, Spawn
from capgraph.tools.coordination.tasks import TaskOutput, TaskStop
from capgraph.tools.coordination.team import Member, SendMessage, TaskCreate, TaskList, TaskUpdate
from capgraph.tools.search.tool_search import CallTool, ToolSearch

if TYPE_CHECKING:
    from capgraph.config.snapshot import Snapshot
    from capgraph.executor.context import CallContext


def wire(
    config: Config,
    *,
    tools: Iterable[Tool] = (),
    builtins: bool = True,
    platform: Platform | None = None,
    interactive: bool = True,
    simple: bool = False,
    offline: bool = False,
    snapshot: Snapshot | None = None,
) -> Runtime:
    environment = Environment(
        platform=platform or this_platform(),
        flags=config.flags,
        interactive=interactive,
        simple=simple,
        search=config.search,
        roles=config.roles,
    )
    runtime = Runtime(config, environment, offline=offline, snapshot=snapshot)
    runtime.offer([*_standard_tools(config, builtins), *tools])
    return runtime


def inspect(
    config: Config,
    definition: AgentDefinition = MAIN,
    *,
    mode: Mode | None = None,
    facts: Facts | None = None,
    tools: Iterable[Tool] = (),
    platform: Platform | None = None,
) -> AgentView:
    """An agent whose calls another product runs, to be judged with no runtime, server, sandbox or event loop."""
    standard = list(_standard_tools(config, builtins=True))
    offered = {tool.info.name: tool for tool in (*standard, *tools)}
    context = AgentContext(
        policy=Corrections(Catalogue(tuple(tool.info for tool in standard))).policy(config.policy),
        hooks=config.hooks,
        workspace=config.workspace,
        definition=definition,
        launch=Launch("main", mode or definition.mode or config.mode, definition.read_only),
        facts=facts or Facts(),
        environment=Environment(
            platform=platform or this_platform(), flags=config.flags, search=config.search, roles=config.roles
        ),
    )
    return AgentView(context, graph_of(context, Catalogue(tuple(tool.info for tool in offered.values()))), offered.get)


def _standard_tools(config: Config, builtins: bool) -> Iterator[Tool]:
    yield from (ToolSearch(config.search), CallTool())
    if builtins:
        yield from builtin_tools(config.programs)
        yield AgentTool(_spawn)
        yield from (kind(lambda context: _actor_of(context).tasks) for kind in (TaskOutput, TaskStop))
        yield from (kind(_member_of) for kind in (SendMessage, TaskCreate, TaskList, TaskUpdate))


def _actor_of(context: Context) -> Actor:
    """The tools that act on other agents reach their own through ports, so that no tool imports the loop."""
    actor = cast("CallContext", context).caller
    assert isinstance(actor, Actor)
    return actor


async def _spawn(request: Spawn, context: Context) -> ToolResult:
    from capgraph.agents.delegation import spawn  # the agent loop, which `check` and `hook` never need

    return await spawn(_actor_of(context), request, context.call_id, context.graph)


def _member_of(context: Context) -> Member:
    actor = _actor_of(context)
    *_, lead = actor.lineage()
    return Membership(actor.tree.team, (lead.id, lead.inbox.post), actor.id, lead.record)
